"""Calling a simulator: its checks, its workers, the store of its runs, and campaigns.

`runner` answers a method's proposals by running a Python function, and `campaign` by asking a
person. Both look in the `store` first, through `recall`. A request goes from the runner through
`batches` and `workers` to `calls`, and its answers are entered in a `ledger`. `finished` and
`released` give the result of a store that needs no more runs. `repeatability` checks the model,
and `fingerprint` tells when it may have been edited.
"""
