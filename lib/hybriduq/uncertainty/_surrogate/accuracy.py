"""The error of the statistics that a surrogate gives.

The posterior offers other expansions that fit the runs as well. With Δ as the largest change that
one of them makes to any criterion, and all variances as shares of the output's,

    error = 95% point over the draws of (caution × Δ + remainder) + allowances.

caution
    The posterior takes its own kernel for granted, so its changes are enlarged (`_caution`).
remainder
    The variance that no polynomial resolves may belong to any index (`_unresolved_variance`). At a
    fixed θ it is not all averaged out, which adds 2 × sharpness × √remainder for the bounds.
allowances
    For what no draw can show: very few runs, the tails beyond them, and the quadrature (`_bound`).

The constants were set on the models of ``benchmarks/models.py``, so that the error holds in 95% of
analyses. ``python -m benchmarks.coverage`` checks that on other seeds.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from hybriduq.uncertainty._criteria import at_fixed_theta, overall
from hybriduq.uncertainty._surrogate.expansion import Expansion
from hybriduq.uncertainty._surrogate.extremes import RESOLUTION, BoxSearch
from hybriduq.uncertainty._surrogate.posterior import DRAWS
from hybriduq.uncertainty._surrogate.surrogate import Surrogate
from hybriduq.uncertainty.space import Array
from hybriduq.uncertainty.statistics import Decomposition

LEVEL = 0.95
#: The factor on the posterior's errors, since the kernel was tuned on the same runs.
CAUTION = 2.0
#: The factor if the misfit is all noise, whose effect the posterior knows well.
CAUTION_IN_NOISE = 1.3
#: At this warp the factor doubles, as the fit then leans on a pole just beyond the runs.
RISKY_WARP = 6
#: How many of the least certain outputs have their errors simulated, without and with a box.
WATCHED, WATCHED_IN_BOX = 5, 2
#: A rough kernel expects wild tails. The draws' variance is held to twice the misfit that was
#: seen, plus this share of the output's variance.
UNSEEN_MISFIT = 0.005
#: The draws drop terms that hold a hundredth of their own variance, within these limits.
DRAWS_DROPPED_SHARE, DRAWS_MOST_TERMS = 1e-5, 2500
#: Layers reuse the same draws. Each takes them in another order, shifted by this many.
DRAW_SHIFT = 7
#: If a few runs hold the misfit, more such places may be unseen. The misfit grows by its kurtosis
#: over the first number, but by no more than the second, and less as runs pass the third.
USUAL_KURTOSIS, MOST_OUTLIER_FACTOR, OUTLIER_RUNS = 5, 8, 2000
#: With this few runs the error is about one. The allowance ends at the second number of runs.
HOPELESS_RUNS, ENOUGH_RUNS = 8, 64
#: Even a near-perfect fit is a guess in the tails beyond the runs, by so many of its SDs, up to
#: the second number.
TAIL_SDS, TAIL_ALLOWANCE = 3, 2e-4
#: Indices at fixed θ count as undefined where the variance is below this many times the error's
#: variance, within these limits, all as shares of the overall variance.
FLOOR_FACTOR, LOWEST_FLOOR, HIGHEST_FLOOR = 20, 1e-12, 1e-5
#: Stands in for the variance of a constant output, and the relative round-off of a variance.
NO_VARIANCE, ROUND_OFF = 1e-30, 1e-14


class WhiteNoise(NamedTuple):
    """How much of what a surrogate leaves unexplained is noise. Each field is (m,) or a number."""

    variance: Array  #: in the expansion's own units
    purity: Array | float  #: the share of the unexplained part that is surely noise
    memory: Array | float = 1.0  #: how many successive runs share their noise


class Accuracy:
    """How far a surrogate may be off. Its arrays are (m,), as shares of each output's variance.

    Attributes
    ----------
    noise
        The variance that belongs to no input, in the expansion's own units.
    variance
        The expansion's and the noise together, in those units too.
    caution
        The factor on the posterior's errors; a plain number for each output.
    drawn
        The posterior variance of all coefficients together.
    remainder
        The variance that the expansion does not hold, and that may belong to any index.
    error_variance
        Both together, which ranks the outputs.
    floor
        The variance at fixed θ below which indices are noise, in the expansion's own units.
    """

    def __init__(self, surrogate: Surrogate, noise: WhiteNoise | None = None) -> None:
        self.surrogate, self.space = surrogate, surrogate.space
        self.noise, purity, memory = noise or WhiteNoise(np.zeros_like(surrogate.unit), 0.0)
        self.variance = (surrogate.expansion.variance + self.noise).clip(NO_VARIANCE)
        self.caution = _caution(surrogate, purity, memory)

        drawn = surrogate.by_output(lambda group: group.by_output(group.posterior.drawn))
        self.drawn = drawn / self.variance
        unresolved = self._unresolved_variance()
        if noise:
            unresolved = _without_noise(unresolved, surrogate.white_squares.mean(axis=0), purity)
        self.remainder = unresolved / self.variance
        self.error_variance = self.drawn * (self.caution / CAUTION) ** 2 + self.remainder
        floor = LOWEST_FLOOR + np.minimum(FLOOR_FACTOR * self.error_variance, HIGHEST_FLOOR)
        self.floor = floor * self.variance

    @cached_property
    def plain_error(self) -> float:
        """The error of everything but the bounds over the box."""
        worst = np.zeros(DRAWS)
        for j in self.least_certain(self.error_variance, WATCHED):
            found = self._with_noise(self.simulate(j).decomposition(), j)
            change = _largest_change(overall(found, found.variance[0]).rows())
            worst = np.maximum(worst, self.caution[j] * change + self.remainder[j])
        return self._bound(worst)

    @cached_property
    def error(self) -> float:
        """The error of everything."""
        if not (self.space.k and self.surrogate.groups):
            return self.plain_error
        expansion = self.surrogate.expansion
        # Indices at a fixed θ are shares of the random variance, which may be the lesser part.
        random = self.variance - expansion.decomposition().epistemic
        of_indices = (
            self.error_variance * self.variance / np.where(random > self.floor, random, np.inf)
        )
        watched = sorted(
            {
                *self.least_certain(of_indices, WATCHED_IN_BOX),
                *self.least_certain(self.error_variance, 1),
            }
        )
        search = BoxSearch(expansion.of(watched), self.floor[watched], quick=True)
        places = search.extremes(search.rows.rows())
        # What no polynomial resolves is averaged out only as far as the inputs are random.
        sharpness = max(expansion.bases.each[i].sharpness for i in expansion.lines)
        unresolved = self.remainder + 2 * sharpness * np.sqrt(self.remainder)

        worst = np.zeros(DRAWS)
        for j, own in zip(watched, np.moveaxis(places, 2, 0), strict=True):
            theta = np.unique(own.reshape(-1, self.space.k), axis=0)
            found = self._with_noise(self.simulate(j).given(theta), j)
            # The draws have indices at just those θ where the surrogate itself has them.
            floor = np.where(found.variance[:, :1] > self.floor[j], 0, np.inf)
            values = at_fixed_theta(found, self.variance[j], floor).rows()  # (row, θ, draw)
            ends = np.concatenate([np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)])
            worst = np.maximum(worst, self.caution[j] * _largest_change(ends) + unresolved[j])
        return max(self.plain_error, self._bound(worst) + RESOLUTION)

    def _unresolved_variance(self) -> Array:
        """Return max(expected misfit, seen misfit) + unseen outliers + dropped terms, as (m,)."""
        surrogate = self.surrogate
        expected = surrogate.by_output(
            lambda group: group.by_output(group.posterior.unresolved * group.posterior.sigma**2)
        )
        seen = surrogate.squared_residuals.mean(axis=0)
        return np.maximum(expected, seen) + _unseen_outliers(surrogate) + _dropped(surrogate)

    def _bound(self, errors: Array) -> float:
        """Return the draws' 95% point, plus allowances for what they cannot show."""
        surrogate = self.surrogate
        drawn = np.nan_to_num(np.quantile(errors, LEVEL), nan=np.inf, posinf=np.inf)
        few_runs = _few_runs(surrogate.n_points) if surrogate.groups else 0.0
        quadrature = max(basis.rule_error for basis in surrogate.bases.each.values())
        tails = min(TAIL_SDS * np.sqrt(self.error_variance.max()), TAIL_ALLOWANCE)
        return float(drawn + few_runs + quadrature + tails)

    def least_certain(self, variance: Array, count: int) -> list[int]:
        """Return the ``count`` varying outputs whose errors have the greatest ``variance`` (m,)."""
        ranking = np.argsort(-variance, kind="stable")
        return ranking[~self.surrogate.constant[ranking]][:count].tolist()

    def _with_noise(self, found: Decomposition, j: int) -> Decomposition:
        """Add output j's noise to the variances of `simulate`, with its own error in each draw."""
        if not self.noise[j]:
            return found
        squares = self.surrogate.white_squares[:, j]
        relative_error = squares.std() / squares.mean().clip(NO_VARIANCE) / np.sqrt(len(squares))
        scores = np.append(0, special.ndtri((np.arange(DRAWS) + 1 / 2) / DRAWS))
        return found._replace(
            variance=found.variance + self.noise[j] * np.exp(relative_error * scores)
        )

    def simulate(self, j: int) -> Expansion:
        """Return output j's expansion, followed by `DRAWS` others that the runs allow as well."""
        surrogate = self.surrogate
        group = next(group for group in surrogate.groups if j in group.outputs)
        posterior = group.posterior
        columns = np.flatnonzero(np.resize(group.outputs, len(group.span)) == j)  # by layer
        c = group.coefficients()[..., group.outputs == j]

        misfit = surrogate.squared_residuals[:, j].mean() / self.variance[j]
        credible = 2 * misfit + UNSEEN_MISFIT
        shrinkage = np.sqrt(credible / max(self.drawn[j], credible))
        scale = posterior.sigma[columns] * shrinkage * group.span[columns]

        squares = c**2 + np.outer(posterior.draws.var(axis=1), scale**2)[..., None]
        share = min(self.drawn[j] / 100, DRAWS_DROPPED_SHARE)
        term, layer = surrogate.select(group, squares, share, DRAWS_MOST_TERMS)
        order = (np.arange(DRAWS) + DRAW_SHIFT * columns[layer, None] + j) % DRAWS
        errors = scale[layer, None] * posterior.draws[term[:, None], order]
        coefficients = c[term, layer] + np.pad(errors, [(0, 0), (1, 0)])
        return surrogate.expand(group, term, layer, coefficients)


def _caution(surrogate: Surrogate, purity: Array | float, memory: Array | float) -> Array:
    """Return the factor (m,) on the posterior's errors. The last two are as in `WhiteNoise`."""
    for_tuning = (1 - purity) * CAUTION + purity * CAUTION_IN_NOISE
    warp = surrogate.by_output(lambda group: group.posterior.kernel.warp)
    for_warp = 1 + (warp / RISKY_WARP) ** 4  # next to nothing for a mild warp
    for_drift = np.sqrt(memory)  # n runs tell as much as n / memory independent ones
    return for_tuning * for_warp * for_drift


def _unseen_outliers(surrogate: Surrogate) -> Array:
    """Return the variance (m,) at places like the few that the fit misses most."""
    squares = surrogate.squared_residuals
    seen = squares.mean(axis=0)
    kurtosis = np.mean(squares**2, axis=0) / seen.clip(NO_VARIANCE) ** 2
    most = min(MOST_OUTLIER_FACTOR, 1 + OUTLIER_RUNS / surrogate.n_points)
    return seen * np.minimum(kurtosis / USUAL_KURTOSIS, most)


def _dropped(surrogate: Surrogate) -> Array:
    """Return the variance (m,) of the fitted terms and layers that the expansion leaves out."""
    fitted = surrogate.by_output(
        lambda group: np.sum(group.coefficients().reshape(-1, len(group.outputs))[1:] ** 2, axis=0)
    )
    kept = surrogate.expansion.variance.clip(NO_VARIANCE)
    return surrogate.dropped + np.maximum(fitted * (1 - ROUND_OFF) - kept, 0)


def _without_noise(unresolved: Array, white: Array, purity: Array | float) -> Array:
    """Return the part of the ``unresolved`` variance that may be misfit, and not noise.

    ``white`` is what the residuals show of it. The excess over that allows for a rough model, so
    it fades faster as more of it is surely noise.
    """
    misfit_share = 1 - purity
    excess = np.maximum(unresolved - white, 0)
    return misfit_share * white + misfit_share**2 * excess


def _few_runs(n: int) -> float:
    """Return the allowance for n runs, which is about one at `HOPELESS_RUNS` and falls steeply."""
    return (HOPELESS_RUNS / n) ** 3 * max(1 - n / ENOUGH_RUNS, 0)


def _largest_change(values: Array) -> Array:
    """Return each draw's largest distance from the surrogate, in ``values`` (rows, 1 + DRAWS)."""
    return np.fmax.reduce(np.abs(values[:, 1:] - values[:, :1]))
