"""The fit.

Start with `fitting`. `unknowns` lays out the vector that is fitted, `misfit` turns such a vector
into residuals, and `training_run` runs a trainer on them. `validation` scores held-out data.
`reformulation` changes a problem's variables, or adds a prior.

`weighting` decides on weights, and `gross_values` repeats the fit without mistyped values.
`mixed_effects` repeats it for parameters that differ from `run_to_run`, and `new_run` says what the
differences between the fitted runs mean for the next one.
"""
