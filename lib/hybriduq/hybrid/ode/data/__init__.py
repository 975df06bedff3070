"""From the user's tables to the numbers of a fit.

`stacked` splits a long table into runs, and `unsplit` notices one that should have been split.
`labels` matches the columns to the model's names. `experiments` reads each run, `starts` gives it
its initial values, and `measurements` collects the measured values of all runs.
"""
