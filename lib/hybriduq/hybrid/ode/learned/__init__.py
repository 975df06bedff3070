"""The network inside the equations.

`scaling` gives the network its units, `supplies` finds the states that it uses up, and `embedding`
holds the result. `committee` joins several networks, whose output fades outside the `vicinity` of
their data.
"""
