"""The surrogate of runs that exist already, and that nobody placed for it.

No run can be repeated, so noise is told from misfit by its pattern alone: it is much the same in
all rows, and it remains when the fit has nothing left to learn.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import stats

from hybriduq.covariance import variance_inflation
from hybriduq.uncertainty._surrogate.accuracy import NO_VARIANCE, Accuracy, WhiteNoise
from hybriduq.uncertainty._surrogate.basis import DEGREE, Bases
from hybriduq.uncertainty._surrogate.explorer import FEWEST_POINTS, MOST_VALUES, Given
from hybriduq.uncertainty._surrogate.posterior import MOST_POINTS
from hybriduq.uncertainty._surrogate.summary import estimate_of
from hybriduq.uncertainty._surrogate.surrogate import Surrogate
from hybriduq.uncertainty._surrogate.wide_table import narrowed, widened, within_reach
from hybriduq.uncertainty.coverage import coverage
from hybriduq.uncertainty.method import Estimate, Runs, Share
from hybriduq.uncertainty.screening import blind_runs, random_runs
from hybriduq.uncertainty.space import Array, Space

#: The most rows of a table in one fit, which then takes a few seconds for each output.
MOST_ROWS = 20_000
#: Rows beyond the reach of the inputs' polynomials are set aside if they are at most this share.
#: More make a `wide_table`.
SET_ASIDE_SHARE = 0.1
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
    residuals = surrogate.of_mean_layer(lambda posterior: posterior.white_residuals)
    products = np.mean(residuals[1:] * residuals[:-1], axis=0)
    r = np.clip(products / np.mean(residuals**2, axis=0).clip(NO_VARIANCE), 0, MOST_CORRELATION)
    return WhiteNoise(white * ~surrogate.constant, purity.clip(0) * resolved, variance_inflation(r))


def given_runs(space: Space, runs: Runs) -> Given:
    """Return the runs of a table that an `Explorer` can start from."""
    x, y = _points(space, runs)
    near = within_reach(space, x).all(axis=1)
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

    near = within_reach(space, x)
    inside = np.asarray(near.all(axis=1))
    if np.mean(~inside) > SET_ASIDE_SHARE:
        wide = widened(space, x, np.asarray(near.all(axis=0)))
        accuracy = _best_fit(wide, x, y, runs.resolution).accuracy
        estimate = narrowed(space, accuracy)
        judging = inside if inside.sum() >= FEWEST_POINTS else np.ones_like(inside)
        held_out_error = _held_out_error_within(accuracy.surrogate, y, judging, estimate)
        estimate = replace(estimate, error=max(estimate.error, held_out_error))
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
    surrogate, space = accuracy.surrogate, accuracy.space
    y = (y - surrogate.offset) / surrogate.unit * ~surrogate.constant
    x = random_runs(space, EXTRAPOLATION_POINTS, np.random.default_rng(0))
    predicted = surrogate.expansion.predict(space.scores(x), x)
    within = predicted.clip(y.min(axis=(0, 1)), y.max(axis=(0, 1)))
    confirmed = np.clip(within.var(axis=0) + accuracy.noise, NO_VARIANCE, accuracy.variance)
    extrapolated = np.sqrt(accuracy.variance / confirmed) - 1

    r_squared = _held_out_squares(surrogate) / confirmed
    u_squared = np.mean((y - surrogate.expansion.coefficients[0]) ** 2, axis=1) / confirmed
    distrust = np.minimum(np.sqrt(r_squared.mean(axis=0)) / UNTRUSTED, 1)
    return float(np.max(_error_of_sd(r_squared, u_squared) + distrust * extrapolated))


def _held_out_error_within(wide: Surrogate, y: Array, inside: Array, narrow: Estimate) -> float:
    """Return the same for a wide table, from the rows ``inside`` the inputs' distributions.

    Their residuals count in SDs of the ``narrow`` result. The rows spread further than that, so
    their outputs count in their own SDs.
    """
    variance = np.where(narrow.constant, np.inf, narrow.decomposition.variance)
    r_squared = _held_out_squares(wide)[inside] * wide.unit**2 / variance
    squares = np.mean((y[inside] - y[inside].mean(axis=(0, 1))) ** 2, axis=1)
    u_squared = squares / np.where(squares.any(axis=0), squares.mean(axis=0), np.inf)
    return float(np.max(_error_of_sd(r_squared, u_squared)))


def _held_out_squares(surrogate: Surrogate) -> Array:
    """Return the squared residuals (rows, m) of predicting each row without it."""
    return surrogate.by_output(
        lambda group: group.by_output(group.posterior.left_out**2), (surrogate.n_points,)
    )


def _error_of_sd(r_squared: Array, u_squared: Array) -> Array:
    """Return `STANDARD_ERRORS` of E[r u] (m,), from the squares of both (rows, m)."""
    return STANDARD_ERRORS * np.sqrt(np.mean(r_squared * u_squared, axis=0) / len(r_squared))


def _points(space: Space, runs: Runs) -> tuple[Array, Array]:
    """Return as many good points as a fit holds, in order, with outputs (points, members, m)."""
    x, y = runs.x[runs.good], runs.y[runs.good, None]
    if space.ensemble is not None:
        x, y = _with_every_member(space, space.positions[space.ensemble], x, y[:, 0])
    if len(x) < FEWEST_POINTS:
        crossing = ", each with every member of the Ensemble" if space.members > 1 else ""
        raise ValueError(f"The table needs {FEWEST_POINTS} points or more{crossing}; got {len(x)}.")
    kept = np.sort(np.random.default_rng(0).permutation(len(x))[: most_rows(space, y.shape[2])])
    return x[kept], y[kept]


def _with_every_member(space: Space, column: int, x: Array, y: Array) -> tuple[Array, Array]:
    """Gather the runs that differ only in the ensemble's ``column``, where no member is missing."""
    others = np.delete(x, column, axis=1)
    _, first, point, counts = np.unique(
        others, return_index=True, return_inverse=True, return_counts=True, axis=0
    )
    rows = np.flatnonzero(counts[point] >= space.members)
    points, place = np.unique(point[rows], return_inverse=True)
    by_member = np.full((len(points), space.members, y.shape[1]), np.nan)
    by_member[place, x[rows, column].astype(int)] = y[rows]
    complete = ~np.isnan(by_member).any(axis=(1, 2))
    return x[first[points[complete]]], by_member[complete]
