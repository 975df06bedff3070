"""The chance constraint, as a function of the decisions u and of θ."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special, stats

from hybriduq.uncertainty._operating.plant import Plant
from hybriduq.uncertainty._operating.tail import lower_quantile, tail_density
from hybriduq.uncertainty.census import combinations, scores_and_probabilities
from hybriduq.uncertainty.decisions import Unit
from hybriduq.uncertainty.importance import Mixture
from hybriduq.uncertainty.space import Array

#: The independent samples with which a point is checked. Their scatter gives the standard error.
CHECK_SAMPLES = 8
#: Scores end this far beyond the quantile's own, since a model may break down further out. Less
#: than a thousandth of the allowed probability lies there.
REACH_BEYOND = 2.5
#: With a sample of draws, the share that fails stays this many of that sample's standard errors
#: below the allowed probability.
DRAW_ERRORS = 3


@dataclass(frozen=True)
class Quantiles:
    """The sample at one u and θ. The constraint is ``joint >= 0``."""

    #: (n, limits + 1), to each limit and, of several, to the nearest. They are kept only for a box.
    margins: Array
    values: Array  #: the lower quantile of each of those columns
    failing: float  #: the weighted share of the sample that misses a limit

    @property
    def joint(self) -> float:
        """The quantile of the margin to the nearest limit."""
        return self.values[-1]


@dataclass(frozen=True)
class Check:
    """The probability of missing a limit at one u and θ, with its sampling error."""

    failing: float
    standard_error: float

    def upper(self, errors: float) -> float:
        """Return the estimate plus this many standard errors."""
        return self.failing + errors * self.standard_error


class ChanceConstraint:
    """P(a limit is missed) ≤ ``allowed``, estimated on a weighted sample that `focus` fixes.

    The share that fails is a staircase in u, which no optimiser can follow. The margin's quantile
    at that share changes sign at the same place, and is continuous.

    Attributes
    ----------
    is_exact
        Whether the sample holds every case that can occur at a fixed θ: a single run, or all
        combinations of discrete inputs.
    allowed
        The share that may fail. It is less than was asked if an input is a sample of draws.
    weights
        (n,), those of the sample.
    """

    def __init__(self, plant: Plant, allowed: float, rng: np.random.Generator) -> None:
        self.plant, self.allowed, self.rng = plant, allowed, rng
        space = plant.space
        self._z, self.weights = np.zeros((1, space.d)), np.ones(1)
        self.is_exact = not (plant.limits and any(variable.random for variable in space.variables))
        n_draws = space.members if space.has_draws else 0
        if space.has_draws and not self.is_exact:
            self.allowed = _allowed_among(n_draws, allowed)
        if not self.is_exact and combinations(space) <= max(plant.n_samples, n_draws):
            self._z, probabilities = scores_and_probabilities(space)
            self.weights, self.is_exact = probabilities * len(probabilities), True
        self._levels: dict[Unit, float] = {}
        self._densities: dict[Unit, Mixture] = {}
        self._check_samples: dict[Unit, tuple[Array, Array]] = {}
        self._known: dict[tuple[Unit, Unit], Quantiles] = {}
        self._known_elements: dict[tuple[Unit, Unit], Array] = {}
        self._spreads: Array | None = None

    def focus(self, u: Unit, cases: list[Unit]) -> None:
        """Draw a new sample, mostly from where the decisions ``u`` fail first in these cases."""
        if not self.is_exact:
            self._densities = {theta: self._tail_density(u, theta) for theta in cases}
            density = Mixture.join((1, each) for each in self._densities.values())
            self._z, self.weights = density.draw(self.plant.n_samples, self.rng)
            self._check_samples.clear()
            self.set_levels({})

    def set_levels(self, levels: dict[Unit, float]) -> None:
        """Allow these shares of the sample to fail at these θ, to make up for its error there."""
        self._levels = levels
        self._known.clear()
        self._known_elements.clear()

    def at(self, u: Unit, theta: Unit) -> Quantiles:
        """Return the quantiles for the decisions ``u`` and the distributions at ``theta``."""
        if (u, theta) not in self._known:
            margins = _with_nearest(self._margins(u, self._z, theta))
            weights, level = self.weights, self._level(theta)
            self._known[u, theta] = Quantiles(
                margins=margins if theta else np.empty(0),
                values=np.array([lower_quantile(own, weights, level) for own in margins.T]),
                failing=float(np.mean(weights * (margins[:, -1] < 0))),
            )
        return self._known[u, theta]

    def slack(self, u: Unit, theta: Unit) -> Array:
        """Return the numbers that must not be negative.

        The joint quantile alone would do, but it has a kink where two limits meet. The limits' own
        quantiles show a search that kink in advance.
        """
        values = self.at(u, theta).values
        if len(self._z) == 1:
            return values[: max(len(self.plant.limits), 1)]  # The joint one is the least of these.
        return values

    def by_element(self, u: Unit, theta: Unit) -> Array:
        """Return a number for each element of each limit. The constraint holds if none is negative.

        Each starts as its element's quantile. Different runs fail at different elements, so more
        fail in all than at any one. All move in by the same number of SDs, to make up for that.
        """
        if (u, theta) not in self._known_elements:
            margins = np.hstack(self._by_limit(u, self._z, theta))
            weights, level = self.weights, self._level(theta)
            quantiles = np.array([lower_quantile(own, weights, level) for own in margins.T])

            mean = np.average(margins, axis=0, weights=weights)
            sd = np.sqrt(np.average((margins - mean) ** 2, axis=0, weights=weights))
            if (varies := np.ptp(margins, axis=0) > 0).any():
                nearest = (margins[:, varies] / sd[varies]).min(axis=1)
                least_alone = (quantiles[varies] / sd[varies]).min()
                further = least_alone - lower_quantile(nearest, weights, level)
                quantiles[varies] -= further * sd[varies]
            self._known_elements[u, theta] = quantiles
        return self._known_elements[u, theta]

    def margins_over_box(self, u: Unit, rows: Array, thetas: Array) -> Array:
        """Return the margins (p, rows, slacks) of some of the sample at each θ (p, k)."""
        z = np.tile(self._z[rows], (len(thetas), 1))
        margins = self._margins(u, z, thetas.repeat(len(rows), axis=0))
        return _with_nearest(margins).reshape(len(thetas), len(rows), -1)

    def check(self, u: Unit, theta: Unit) -> Check:
        """Estimate the probability of failure from samples that are independent of the search's.

        They are kept until the next `focus`, so that a small move of ``u`` shows without noise.
        """
        if self.is_exact:
            return Check(self.at(u, theta).failing, 0.0)
        if theta not in self._check_samples:
            density = self._densities.get(theta) or self._tail_density(u, theta)
            samples = [density.draw(self.plant.n_samples, self.rng) for _ in range(CHECK_SAMPLES)]
            z, weights = map(np.concatenate, zip(*samples, strict=True))
            self._check_samples[theta] = z, weights
        z, weights = self._check_samples[theta]
        failed = self._margins(u, z, theta).min(axis=1) < 0
        estimates = (weights * failed).reshape(CHECK_SAMPLES, -1).mean(axis=1)
        return Check(float(estimates.mean()), float(stats.sem(estimates)))

    def _level(self, theta: Unit) -> float:
        """Return the share of the sample that may fail: that of the closest θ that has one."""
        if not self._levels:
            return self.allowed
        return self._levels[min(self._levels, key=partial(math.dist, theta))]

    def _tail_density(self, u: Unit, theta: Unit) -> Mixture:
        margins_at = partial(self._margins, u, theta=theta)
        d, n = self.plant.space.d, self.plant.n_samples
        may_stall = self.plant.space.ensemble is not None
        return tail_density(margins_at, d, n, self.allowed, self.rng, may_stall)

    def _margins(self, u: Unit, z: Array, theta: Unit | Array) -> Array:
        """Return each run's margin to each limit, (n, limits). A curve's is its least.

        The unit is the margin's spread in the first call, so that no limit hides the others.
        """
        margins = np.column_stack([own.min(axis=1) for own in self._by_limit(u, z, theta)])
        if self._spreads is None:
            self._spreads = np.array([np.ptp(own) or abs(own[0]) or 1.0 for own in margins.T])
        return margins / self._spreads

    def _by_limit(self, u: Unit, z: Array, theta: Unit | Array) -> list[Array]:
        reach = REACH_BEYOND - special.ndtri(self.allowed)
        return self.plant.margins(u, z.clip(-reach, reach), theta)


def _with_nearest(margins: Array) -> Array:
    """Add each run's least margin to those (n, limits) of several limits."""
    return np.column_stack([margins, margins.min(axis=1)]) if margins.shape[1] > 1 else margins


def _allowed_among(n_draws: int, allowed: float) -> float:
    """Return the share of some draws that may fail, for the true probability to be ``allowed``."""
    standard_error = np.sqrt(allowed / n_draws)
    if allowed <= DRAW_ERRORS * standard_error:
        raise ValueError(
            f"{n_draws:,} draws cannot confirm a probability of {1 - allowed:.10g}. Ask for less "
            f"than {1 - DRAW_ERRORS**2 / n_draws:.5g}."
        )
    return allowed - DRAW_ERRORS * standard_error
