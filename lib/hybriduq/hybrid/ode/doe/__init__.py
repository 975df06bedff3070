"""Design of experiments.

`planning` chooses the next experiment, by the `information` that it would give. For that, a network
counts as `unknown_functions`.
"""
