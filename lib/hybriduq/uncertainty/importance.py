"""Importance sampling from mixtures of round normal distributions, which draw rare runs often.

If z is drawn from a density q in place of the standard normal density φ, the weight φ(z)/q(z) makes
every mean unbiased again.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.stats import qmc

from hybriduq.uncertainty.space import SOBOL_OFFSET, Array

#: The numbers of components among which a fit chooses, and its steps of expectation-maximisation.
COMPONENT_COUNTS, FITTING_STEPS = (1, 2, 4, 8, 16), 8
#: A component's variance is fitted as if it had this many more points, of unit variance. So it
#: cannot collapse onto a few points.
PRIOR_POINTS = 1.0
#: The points that `fit_resampled` picks. More would slow the fit, and hardly improve it.
RESAMPLED_POINTS = 1024
#: Keeps a ratio of densities, and its square, from overflowing.
LARGEST_LOG = 300


@dataclass(frozen=True)
class Mixture:
    """The density q(z) = Σ share · N(z; mean, scale² I), with c components in d dimensions."""

    shares: Array  #: (c,), which sum to one
    means: Array  #: (c, d)
    scales: Array  #: (c,)

    @classmethod
    def centred(cls, d: int, scale: float = 1.0) -> "Mixture":
        """Return one component at the origin. With a unit scale that is φ itself."""
        return cls(np.ones(1), np.zeros((1, d)), np.array([scale]))

    @classmethod
    def join(cls, parts: Iterable[tuple[float, "Mixture"]]) -> "Mixture":
        """Return the mixture of these mixtures, each in proportion to the number beside it."""
        amounts, mixtures = zip(*parts, strict=True)
        shares = np.concatenate([a * m.shares for a, m in zip(amounts, mixtures, strict=True)])
        means = np.vstack([mixture.means for mixture in mixtures])
        scales = np.concatenate([mixture.scales for mixture in mixtures])
        return cls(shares / shares.sum(), means, scales)

    def widened(self) -> "Mixture":
        """Return a mixture that draws half of each narrow component's points at a unit scale.

        Far from a component narrower than φ, the weights φ/q would grow without bound.
        """
        wide = Mixture(self.shares, self.means, np.maximum(self.scales, 1))
        return Mixture.join([(1, self), (1, wide)])

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return ``n`` scrambled Sobol' points z (n, d), and their weights φ(z)/q(z)."""
        d = self.means.shape[1]
        cube = qmc.Sobol(d + 1, rng=rng).random_base2(int(np.ceil(np.log2(n))))[:n] + SOBOL_OFFSET
        z = self.from_normal(special.ndtri(cube[:, 1:]), uniform=cube[:, 0])
        return z, 1 / self.over_normal(z)

    def from_normal(self, z: Array, uniform: Array) -> Array:
        """Turn points ``z`` (n, d) of φ into points of q. ``uniform`` (n,) picks the components."""
        component = np.searchsorted(np.cumsum(self.shares)[:-1], uniform)
        return self.means[component] + self.scales[component, None] * z

    def over_normal(self, z: Array) -> Array:
        """Return q(z)/φ(z) at the points ``z`` (n, d)."""
        return self.shares @ self._ratios(z)

    def memberships(self, z: Array) -> Array:
        """Return each component's part (n, c) of q(z)."""
        terms = self.shares * self._ratios(z).T
        return terms / terms.sum(axis=1, keepdims=True)

    def _ratios(self, z: Array) -> Array:
        """Return each component's density over φ, (c, n).

        With the mean μ and the variance v, the logarithm of that ratio is

            μᵀz / v + |z|² (1 - 1/v) / 2 - (|μ|² / v + d log v) / 2.
        """
        variances = self.scales[:, None] ** 2
        slopes = np.hstack([self.means / variances, (1 - 1 / variances) / 2])
        squared_means = np.sum(self.means**2, axis=1, keepdims=True)
        offsets = (squared_means / variances + z.shape[1] * np.log(variances)) / 2
        logarithms = slopes @ np.column_stack([z, np.vecdot(z, z)]).T - offsets
        return np.exp(logarithms.clip(-LARGEST_LOG, LARGEST_LOG))


def squared_distances(a: Array, b: Array) -> Array:
    """Return |a - b|² for all pairs of rows, as (len(a), len(b))."""
    squares = a @ (-2 * b.T)  # One matrix product is many times faster than the differences.
    squares += np.sum(a**2, axis=1)[:, None]
    squares += np.sum(b**2, axis=1)
    return np.maximum(squares, 0, out=squares)


def fit_mixture(z: Array, weights: Array, n_points: float, rng: np.random.Generator) -> Mixture:
    """Fit a mixture to the weighted points ``z`` (n, d), with as many components as they support.

    Schwarz's criterion chooses that number. ``n_points`` is how many independent points of equal
    weight the sample is worth.
    """
    weights = weights / weights.sum()
    d = z.shape[1]

    def criterion(mixture: Mixture) -> float:
        log_likelihood = n_points * weights @ np.log(mixture.over_normal(z))  # less a constant
        n_parameters = mixture.shares.size * (d + 2)
        return 0.5 * n_parameters * np.log(n_points + 1) - log_likelihood

    fits = [_fit_components(z, weights, n_points, count, rng) for count in COMPONENT_COUNTS]
    return min(fits, key=criterion)


def fit_resampled(
    z: Array, weights: Array, rng: np.random.Generator, most_counted: int = RESAMPLED_POINTS
) -> Mixture:
    """Return a widened mixture, fitted to some of many points ``z`` (n, d), picked by weight.

    They count as at most ``most_counted`` independent points, which limits the components.
    """
    picked = z[systematic(weights, RESAMPLED_POINTS, rng.random())]
    n_points = min(effective_size(weights), most_counted)
    return fit_mixture(picked, np.ones(len(picked)), n_points, rng).widened()


def effective_size(weights: Array) -> float:
    """Return how many points of equal weight would give a mean of the same variance."""
    relative = weights / weights.max()
    return float(relative.sum() ** 2 / np.sum(relative**2))


def systematic(amounts: Array, n: int, offset: float) -> Array:
    """Return ``n`` rows in proportion to ``amounts``, evenly spaced along their running sum.

    The first lies at the fraction ``offset`` of that spacing.
    """
    running = np.cumsum(amounts)
    return np.searchsorted(running[:-1], (np.arange(n) + offset) / n * running[-1])


def _fit_components(
    z: Array, weights: Array, n_points: float, count: int, rng: np.random.Generator
) -> Mixture:
    """Fit at most ``count`` components by expectation-maximisation."""
    # As in k-means++, each further start is likely to lie far from the earlier ones.
    means = z[[rng.choice(len(z), p=weights)]]
    for _ in range(count - 1):
        chances = weights * squared_distances(z, means).min(axis=1) + np.finfo(float).tiny
        means = np.vstack([means, z[rng.choice(len(z), p=chances / chances.sum())]])
    mixture = Mixture(np.full(count, 1 / count), means, np.ones(count))

    d = z.shape[1]
    for _ in range(FITTING_STEPS):
        points = mixture.memberships(z) * (n_points * weights[:, None])  # (n, c)
        points = points[:, points.sum(axis=0) > np.finfo(float).eps]
        sizes = points.sum(axis=0)
        means = points.T @ z / sizes[:, None]
        scatter = np.sum(points * squared_distances(z, means), axis=0) / d
        variances = (scatter + PRIOR_POINTS) / (sizes + PRIOR_POINTS)
        mixture = Mixture(sizes / sizes.sum(), means, np.sqrt(variances))
    return mixture
