"""The surrogate of runs that exist already, and that nobody placed for it.

No run can be repeated, so noise is told from misfit by its pattern alone: it is much the same in
all rows, and it remains when the fit has nothing left to learn.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import stats

from hybriduq.covariance import variance_inflation
from hybriduq.uncertainty._surrogate.accuracy import (
    LEVEL,
    NO_VARIANCE,
    WATCHED,
    Accuracy,
    WhiteNoise,
)
from hybriduq.uncertainty._surrogate.basis import DEGREE, Bases
from hybriduq.uncertainty._surrogate.explorer import (
    FEWEST_POINTS,
    FURTHEST,
    MOST_VALUES,
    Explorer,
    Given,
)
from hybriduq.uncertainty._surrogate.posterior import MOST_POINTS
from hybriduq.uncertainty._surrogate.summary import estimate_of
from hybriduq.uncertainty._surrogate.surrogate import Surrogate
from hybriduq.uncertainty.coverage import coverage
from hybriduq.uncertainty.method import Estimate, Proposal, Runs, Share, answered
from hybriduq.uncertainty.screening import blind_runs
from hybriduq.uncertainty.space import Array, Space, corners
from hybriduq.uncertainty.twins import random_runs

#: The most rows of a table in one fit, which then takes a few seconds for each output.
MOST_ROWS = 20_000
#: An input's polynomials serve up to this normal score, and run wild beyond it.
REACH = 5
#: Rows beyond that reach are set aside if they are at most this share. More are fitted where they
#: are, and that fit stands in for the model: to this error, with at most so many points.
SET_ASIDE_SHARE, SECOND_TOL, SECOND_POINTS = 0.1, 0.001, 400
#: An input that is positive and spans this factor is widened on a logarithmic scale.
WIDE_FACTOR = 30
#: A fit with less than this error is not tried again with squeezed inputs.
SETTLED = 0.002
#: The error is at least this many standard errors of what the held-out residuals show. That is
#: more than the usual two, since a few large residuals often decide it.
STANDARD_ERRORS = 3
#: A fit whose held-out residuals reach this share of the SD is not trusted at all beyond the
#: outputs that the rows show. So many points measure how much of its variance lies there.
UNTRUSTED, EXTRAPOLATION_POINTS = 1 / 8, 2048
#: Of what is unexplained, this many times the part that more rows could teach may be misfit.
UNLEARNT = 2
#: So may all that exceeds this many times the variance of normal noise with the same quartiles.
OUTLYING = 1.25
#: The highest autocorrelation of successive residuals that is allowed for.
MOST_CORRELATION = 0.99


class TableFit(NamedTuple):
    """A surrogate of some rows, by its posterior's accuracy and by `_held_out_error`."""

    accuracy: Accuracy
    held_out_error: float
    purity: float  #: as in `WhiteNoise`, on average over the outputs

    @property
    def plain_error(self) -> float:
        """The larger error of the two, leaving out the costly bounds over a box."""
        return max(self.accuracy.plain_error, self.held_out_error)


def most_rows(space: Space, n_outputs: int, limit: int = MOST_ROWS) -> int:
    """Return the most rows that one fit holds in memory."""
    values_per_row = max(space.d * (DEGREE + 1), space.members * n_outputs)
    return int(np.clip(MOST_VALUES // values_per_row, MOST_POINTS, limit))


def fit_at_once(
    bases: Bases, x: Array, y: Array, resolution: float, previous: Surrogate | None = None
) -> Surrogate:
    """Return the surrogate of the outputs ``y`` (points, members, m) at the points ``x``."""
    t = bases.coordinates(bases.space.scores(x), x)
    return Surrogate(bases, t, y, resolution, previous, np.random.default_rng(0), thorough=True)


def noise_by_pattern(surrogate: Surrogate) -> WhiteNoise:
    """Return all that the surrogate leaves unexplained, and how surely that is noise."""
    squares = surrogate.white_squares
    white = squares.mean(axis=0).clip(NO_VARIANCE)
    drawn = surrogate.by_output(lambda group: group.by_output(group.posterior.drawn))
    usual = np.median(squares, axis=0) / stats.chi2.median(1)
    purity = np.minimum(OUTLYING * usual / white, 1) - UNLEARNT * drawn / white
    # Ripples too fine for the rows look like noise. The more is unexplained, the likelier they are.
    purity *= 1 - white / (white + surrogate.expansion.variance)
    # A choice with more levels than polynomials leaves its own effect in the residuals.
    each = surrogate.bases.each.values()
    resolved = all(basis.ordered or len(basis.nodes) <= DEGREE + 1 for basis in each)

    # Plant data drift, so successive residuals have a correlation r.
    residuals = surrogate.by_output(
        lambda group: group.posterior.white_residuals[:, : len(group.outputs)],
        (surrogate.n_points,),
    )
    products = np.mean(residuals[1:] * residuals[:-1], axis=0)
    r = np.clip(products / np.mean(residuals**2, axis=0).clip(NO_VARIANCE), 0, MOST_CORRELATION)
    return WhiteNoise(white * ~surrogate.constant, purity.clip(0) * resolved, variance_inflation(r))


def given_runs(space: Space, runs: Runs) -> Given:
    """Return the runs of a table that an `Explorer` can start from."""
    x, y = _points(space, runs)
    near = _within_reach(space, x).all(axis=1)
    if near.sum() < FEWEST_POINTS:
        raise ValueError(
            f"Only {near.sum()} of the table's {len(x)} rows lie within the inputs' distributions."
        )
    found = coverage(space, x[near])
    n_blind = 0 if found.uncovered else found.n_blind
    return Given(x[near], y[near], runs.resolution, not found.uncovered, n_blind)


def refitted(space: Space, runs: Runs, may_be_noisy: bool = True) -> Estimate:
    """Return the estimate from a finished method's runs, which it placed in the tails too."""
    x, y = _points(space, runs)
    fit = _best_fit(space, x, y, runs.resolution, may_be_noisy)
    return estimate_of(fit.accuracy, coverage(space, x).n_blind)


def table_estimate(space: Space, runs: Runs) -> Estimate:
    """Return the estimate from existing runs. Those that failed only count as such."""
    x, y = _points(space, runs)
    notes = []
    if (n_used := len(x) * space.members) < runs.good.sum():
        notes.append(f"The fit holds {n_used:,} of the {runs.good.sum():,} rows.")

    near = _within_reach(space, x)
    inside = near.all(axis=1)
    if np.mean(~inside) > SET_ASIDE_SHARE:
        wide = _widened(space, x, np.asarray(near.all(axis=0)))
        estimate = _narrowed(space, _best_fit(wide, x, y, runs.resolution).accuracy)
    else:
        x, y = x[inside], y[inside]
        fit = _best_fit(space, x, y, runs.resolution)
        estimate = estimate_of(fit.accuracy, 0)
        estimate = replace(estimate, error=max(estimate.error, fit.held_out_error))
        if not inside.all():
            notes.append(f"{np.sum(~inside):,} rows lie outside the inputs' distributions, unused.")

    found = coverage(space, np.concatenate([x, runs.x[~runs.good]]))
    n_blind = found.n_blind
    if found.uncovered:
        n_blind = min(n_blind, blind_runs(found.uncovered))
        notes.append(
            f"The table does not cover {found.uncovered:.1%} of the inputs' distribution, and the "
            f"error allows for that: {'; '.join(found.notes)}."
        )
    failed = Share(np.mean(~runs.good), found.n_blind)
    return replace(
        estimate, n_blind=n_blind, failed=failed, uncovered=found.uncovered, notes=tuple(notes)
    )


def _best_fit(
    space: Space, x: Array, y: Array, resolution: float, may_be_noisy: bool = True
) -> TableFit:
    """Fit the rows. Few lie in the tails, where polynomials run wild unless they are squeezed."""

    def fit(squeezed: bool) -> TableFit:
        surrogate = fit_at_once(Bases(space, squeezed), x, y, resolution)
        noise = noise_by_pattern(surrogate) if may_be_noisy else None
        accuracy, purity = Accuracy(surrogate, noise), np.mean(noise.purity if noise else 0)
        return TableFit(accuracy, _held_out_error(accuracy, y), float(purity))

    plain = fit(squeezed=False)
    tails = [not variable.bounded for variable in space.variables] & ~space.dependent
    if plain.plain_error < SETTLED or not tails.any():
        return plain
    # Noise hides that squeezing flattens true tails, so it must then halve the error.
    squeezed = fit(squeezed=True)
    return squeezed if (1 + plain.purity) * squeezed.plain_error < plain.plain_error else plain


def _held_out_error(accuracy: Accuracy, y: Array) -> float:
    """Return the error that the rows themselves show, which takes no kernel for granted.

    With held-out residuals r and outputs u, both in SDs, the SD is off by about E[r u]. The rows
    tell that only to a standard error, which is large if a trip shows in a few of them.

    Nor can any row confirm the part of the fit's SD that is due to outputs beyond theirs. That
    part counts as error, unless the small residuals show that the fit has the model's true form.
    """
    surrogate, space, n = accuracy.surrogate, accuracy.space, len(y)
    y = (y - surrogate.offset) / surrogate.unit * ~surrogate.constant
    x = random_runs(space, EXTRAPOLATION_POINTS, np.random.default_rng(0))
    predicted = surrogate.expansion.predict(space.scores(x), x)
    within = predicted.clip(y.min(axis=(0, 1)), y.max(axis=(0, 1)))
    confirmed = np.clip(within.var(axis=0) + accuracy.noise, NO_VARIANCE, accuracy.variance)
    extrapolated = np.sqrt(accuracy.variance / confirmed) - 1

    held_out = surrogate.by_output(lambda group: group.by_output(group.posterior.left_out**2), (n,))
    r_squared = held_out / confirmed
    u_squared = np.mean((y - surrogate.expansion.coefficients[0]) ** 2, axis=1) / confirmed
    standard_error = np.sqrt(np.mean(r_squared * u_squared, axis=0) / n)
    distrust = np.minimum(np.sqrt(r_squared.mean(axis=0)) / UNTRUSTED, 1)
    return float(np.max(STANDARD_ERRORS * standard_error + distrust * extrapolated))


def _points(space: Space, runs: Runs) -> tuple[Array, Array]:
    """Return as many good points as a fit holds, in order, with outputs (points, members, m)."""
    x, y = runs.x[runs.good], runs.y[runs.good, None]
    if space.ensemble is not None:
        x, y = _with_every_member(space, space.positions[space.ensemble], x, y[:, 0])
    if len(x) < FEWEST_POINTS:
        crossing = ", each with every member of the Ensemble" * (space.members > 1)
        raise ValueError(f"The table needs {FEWEST_POINTS} points or more{crossing}; got {len(x)}.")
    kept = np.sort(np.random.default_rng(0).permutation(len(x))[: most_rows(space, y.shape[2])])
    return x[kept], y[kept]


def _with_every_member(space: Space, column: int, x: Array, y: Array) -> tuple[Array, Array]:
    """Gather the runs that differ only in the ensemble's ``column``, where no member is missing."""
    others = np.delete(x, column, axis=1)
    _, first, point, counts = np.unique(others, True, True, True, axis=0)
    rows = np.flatnonzero(counts[point] >= space.members)
    points, place = np.unique(point[rows], return_inverse=True)
    by_member = np.full((len(points), space.members, y.shape[1]), np.nan)
    by_member[place, x[rows, column].astype(int)] = y[rows]
    complete = ~np.isnan(by_member).any(axis=(1, 2))
    return x[first[points[complete]]], by_member[complete]


def _ends(space: Space, i: int, score: float) -> tuple[float, float]:
    """Return the least and the greatest value of variable i within this score, at any θ."""
    variable = space.variables[i]
    values = variable.values(np.array([-score, score]), corners(len(variable.intervals))[:, None])
    return values.min(), values.max()


def _within_reach(space: Space, x: Array) -> Array:
    """Return (n, d), where each input of each row is within the reach of its polynomials."""
    near = np.ones((len(x), space.d), dtype=bool)
    for i, variable in enumerate(space.variables):
        if variable.name not in space.levels:
            low, high = variable.support if variable.bounded else _ends(space, i, REACH)
            near[:, i] = (low <= x[:, space.positions[i]]) & (x[:, space.positions[i]] <= high)
    if space.dependent.any():
        near[:, space.dependent] &= np.abs(space.scores(x)[:, space.dependent]) <= REACH
    return near


def _widened(space: Space, x: Array, suits: Array) -> Space:
    """Return independent inputs that span the rows as well. One that ``suits`` them is kept."""
    inputs: dict[str, object] = {name: space.fixed.get(name) for name in space.names}
    for i, variable in enumerate(space.variables):
        rows = x[:, space.positions[i]]
        low, high = _ends(space, i, FURTHEST)
        low, high = min(low, rows.min()), max(high, rows.max())
        if suits[i] and not (variable.intervals or space.dependent[i]):
            inputs[variable.name] = variable.source
        elif 0 < WIDE_FACTOR * low < high:
            inputs[variable.name] = stats.loguniform(low, high)
        else:
            inputs[variable.name] = stats.uniform(low, high - low)
    return Space(inputs)


def _narrowed(space: Space, wide: Accuracy) -> Estimate:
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
    for j in wide.least_certain(wide.doubt * wide.variance * to_own_units / own.variance, WATCHED):
        each = wide.simulate(j).predict(wide.space.scores(x), x)
        squares = np.quantile(np.mean((each[:, 1:] - each[:, :1]) ** 2, axis=0), LEVEL)
        share = to_own_units[j] / own.variance[j]
        unresolved = wide.remainder[j] * wide.variance[j] * share
        added = max(added, wide.caution[j] * np.sqrt(squares * share) + unresolved)
    return replace(estimate_of(own, 0), error=own.error + added)
