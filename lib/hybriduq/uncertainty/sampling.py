"""Interim."""

from functools import partial

import numpy as np
from scipy.stats import qmc

from .anova import Estimate, measures, shares, in_error_units
from .pickfreeze import Design, Layout, Sampler, Sequences, margin


def sample(space, runner, tol, budget, rng):
    d, k = space.d, space.k
    sampler = Sampler(runner, Sequences(space, 16, rng), None)
    whole = Design(Layout(space, True), None)
    inner = Layout(space, False)
    thetas = qmc.Sobol(k, rng=rng).random(32) if k else np.zeros((0, 0))
    thetas[:16] = thetas[:16].round()
    others = [Design(inner, t) for t in thetas]
    designs = [whole, *others]
    cost = sum(sampler.cost(x.layout) for x in designs)
    error = np.inf
    while error > tol:
        rows = min(whole.rows or 16, (budget - runner.n_runs - runner.overhead) // cost)
        if rows < 1:
            break
        sampler.grow([(x, rows) for x in designs])
        parts = whole.jackknife()
        live = ~sampler.constant
        error = margin(measures(parts[..., live], d, parts[1, 0, live])).max(initial=0)
    tables = np.array([shares(x.jackknife()[:, 0], d) for x in others or [whole]])
    return Estimate(
        parts[:, 0],
        whole.second,
        np.stack([tables.min(0), tables.max(0)]),
        np.zeros((k, len(live))),
        sampler.constant,
        error,
        partial(list, [np.concatenate(x.kept) for x in others or [whole]]),
    )
