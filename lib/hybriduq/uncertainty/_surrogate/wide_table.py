"""A table whose rows reach far beyond the inputs' distributions.

The polynomials of those inputs would run wild at such rows. So the rows are fitted under wider
inputs, and that fit is then analysed, in place of the model, under the real ones.
"""

from dataclasses import replace

import numpy as np
from scipy import stats

from hybriduq.uncertainty._surrogate.accuracy import LEVEL, WATCHED, Accuracy, WhiteNoise
from hybriduq.uncertainty._surrogate.explorer import FURTHEST, Explorer
from hybriduq.uncertainty._surrogate.summary import estimate_of
from hybriduq.uncertainty.method import Estimate, Proposal, Runs, answered
from hybriduq.uncertainty.screening import random_runs
from hybriduq.uncertainty.space import Array, Space

#: An input's polynomials serve up to this normal score, and run wild beyond it.
REACH = 5
#: The second analysis is made to this error, with at most so many points.
SECOND_TOL, SECOND_POINTS = 0.001, 400
#: An input that is positive and spans this factor is widened on a logarithmic scale.
WIDE_FACTOR = 30


def within_reach(space: Space, x: Array) -> Array:
    """Return (n, d), where each input of each row is within the reach of its polynomials."""
    near = np.ones((len(x), space.d), dtype=bool)
    for i, variable in enumerate(space.variables):
        if variable.name not in space.levels:
            low, high = variable.support if variable.bounded else variable.range_within(REACH)
            near[:, i] = (low <= x[:, space.positions[i]]) & (x[:, space.positions[i]] <= high)
    if space.dependent.any():
        near[:, space.dependent] &= np.abs(space.scores(x)[:, space.dependent]) <= REACH
    return near


def widened(space: Space, x: Array, suits: Array) -> Space:
    """Return independent inputs that span the rows as well. One that ``suits`` them is kept."""
    inputs: dict[str, object] = {name: space.fixed.get(name) for name in space.names}
    for i, variable in enumerate(space.variables):
        rows = x[:, space.positions[i]]
        low, high = variable.range_within(FURTHEST)
        low, high = min(low, rows.min()), max(high, rows.max())
        if suits[i] and not (variable.intervals or space.dependent[i]):
            inputs[variable.name] = variable.source
        elif 0 < WIDE_FACTOR * low < high:
            inputs[variable.name] = stats.loguniform(low, high)
        else:
            inputs[variable.name] = stats.uniform(low, high - low)
    return Space(inputs)


def narrowed(space: Space, wide: Accuracy) -> Estimate:
    """Analyse a surrogate over wider inputs as if it were the model, and add its own error."""
    surrogate, rng = wide.surrogate, np.random.default_rng(0)
    explorer = Explorer(space, SECOND_POINTS * space.members, rng)

    def predict(proposal: Proposal) -> Runs:
        y = surrogate.physical.predict(wide.space.scores(proposal.x), proposal.x)
        return Runs(proposal.x, y, np.finfo(float).eps)

    answered(explorer.fit_alone(SECOND_TOL), predict)
    to_own_units = (surrogate.unit / explorer.surrogate.unit) ** 2
    own = Accuracy(explorer.surrogate, WhiteNoise(wide.noise * to_own_units, purity=0))

    # A change of the surrogate moves no statistic by much more than its root mean square, in SDs.
    x, added = random_runs(space, SECOND_POINTS, rng), 0.0
    for j in wide.least_certain(
        wide.error_variance * wide.variance * to_own_units / own.variance, WATCHED
    ):
        each = wide.simulate(j).predict(wide.space.scores(x), x)
        squares = np.quantile(np.mean((each[:, 1:] - each[:, :1]) ** 2, axis=0), LEVEL)
        share = to_own_units[j] / own.variance[j]
        unresolved = wide.remainder[j] * wide.variance[j] * share
        added = max(added, wide.caution[j] * np.sqrt(squares * share) + unresolved)
    return replace(estimate_of(own, 0, of_runs=wide), error=own.error + added)
