"""The fit.

Start with `fitting`. `unknowns` lays out the vector that is fitted, `misfit` turns such a vector
into residuals, and `training_run` runs a trainer on them. `validation` scores held-out data.
`mixed_effects` repeats the fit for parameters that differ from `run_to_run`.
"""
