"""From the user's tables to the numbers of a fit.

`stacked` splits a long table into runs, and `unsplit` notices one that should have been split.
`reader` makes an `Experiment` of each, with `labels` for its columns, `clocks` for its dates and
`schedules` for its inputs. `recognition` tells whether a table to predict is a run of the fit.
`starts` gives a run its initial values, and `measurements` collects the measured values of all.
"""
