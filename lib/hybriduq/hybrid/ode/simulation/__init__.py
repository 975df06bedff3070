"""The fitted model in use.

`prediction` solves an experiment and gives its bands, `rivals` widens those of a rate law for
its rivals, and `inside` says which rows lie near the data. `response` is the model as a function of
uncertain inputs, with its `draws` and their `totals`. `running` reads a batch's samples so far, and
`update` applies Bayes' rule to them.
"""
