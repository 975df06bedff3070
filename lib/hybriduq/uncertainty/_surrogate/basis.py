"""Orthonormal polynomials of each input, over all the values that its box allows."""

import itertools
import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from hybriduq.uncertainty.levels import Levels, level_numbers
from hybriduq.uncertainty.space import Array, Space, Variable

#: The highest degree in one input.
DEGREE = 20
#: The quadrature rule reaches this normal score, where the density is 1e-11 of its peak.
REACH = 7
#: Its nodes in z for a plain distribution, and for each member of a p-box.
PLAIN_NODES, MEMBER_NODES = 1025, 101
#: Its Gauss-Legendre nodes along each interval, by the input's number of intervals.
INTERVAL_NODES = {0: 1, 1: 48, 2: DEGREE + 1, 3: 9, 4: 6}
#: The cells along each interval in a scan of the input's box, by its number of intervals.
CELLS = {1: 64, 2: 8, 3: 4, 4: 2}
#: The scan also looks this far inside each face, to see whether an extreme really lies on it.
INSET = 0.004
#: The most θ of one input whose `triangular` is kept.
KNOWN_THETAS = 1024
#: Polynomials converge slowly for an input whose skewness or kurtosis is above these.
SKEWED, HEAVY_TAILED = 0.6, 6
#: Keeps a value at its lower limit from reaching the pole of the logarithm.
NEAR_ZERO = 1e-30


def triangular(values: Array, weights: Array) -> Array:
    """Return R with polynomial g = Σ_e R[e, g] ψ_e, where ψ are orthonormal under ``weights``.

    ``values`` is (..., nodes, degrees). As ψ_0 = 1, the first row of R holds the means.
    """
    r = np.asarray(np.linalg.qr(np.sqrt(weights)[:, None] * values, mode="r"))
    r = r * np.sign(r[..., :1, :1])
    missing_rows = r.shape[-1] - r.shape[-2]
    return np.pad(r, [(0, 0)] * (r.ndim - 2) + [(0, missing_rows), (0, 0)])


class Basis:
    """The polynomials of one input, in a coordinate t with light tails.

    For a plain distribution that is unbounded or correlated, t is the normal score. Otherwise it
    is the physical value, which is all that the model sees of a p-box, or a root or logarithm of a
    very skewed value. If ``squeezed``, an unbounded value is mapped into (0, 1) as well. Its
    polynomials then converge more slowly for a smooth model, but cannot run wild in the tails.

    Attributes
    ----------
    bounded
        Whether the input's range is finite.
    nodes
        The nodes in t of a quadrature rule over θ and z.
    weights
        Their weights.
    degree
        The highest degree that the input has.
    ordered
        Whether its values have an order, so that higher degrees are likely to matter less.
    """

    degree, ordered = DEGREE, True

    def __init__(self, variable: Variable, dependent: bool, squeezed: bool = False) -> None:
        self.variable = variable
        self._known: dict[bytes, Array] = {}
        k = len(variable.intervals)

        points, weights = np.polynomial.legendre.leggauss(INTERVAL_NODES[k])
        theta = np.array(list(itertools.product((points + 1) / 2, repeat=k)))
        self._interval_weights = weights / 2
        self._theta_weights = np.prod(list(itertools.product(weights / 2, repeat=k)), axis=1)
        count = PLAIN_NODES if k == 0 else MEMBER_NODES if variable.random else 1
        self._z = np.linspace(-REACH, REACH, count)
        density = np.exp(-(self._z**2) / 2)
        self._z_weights = density / density.sum()
        self.weights = np.outer(self._theta_weights, self._z_weights).ravel()

        with np.errstate(all="ignore"):
            support = variable.values(np.array([-np.inf, np.inf]), theta[:, None])
        self.bounded = bool(np.isfinite(support).all())
        squeezed = squeezed and not (self.bounded or dependent)
        self.bounded |= squeezed
        self._in_score = k == 0 and (dependent or not self.bounded)
        if self._in_score:  # Hermite's polynomials
            self.nodes = self._z
            self._a, self._b = np.zeros(DEGREE), np.sqrt(np.arange(DEGREE + 1))
        else:
            x = self._values_at_nodes(theta).ravel()
            scale = Rescaling.suited(x, self.weights, support.min(), variable.random)
            self._scale = Squeezing.suited(scale, x, self.weights) if squeezed else scale
            self.nodes = self._scale(x)
            self._a, self._b = _recurrence(self.nodes, self.weights)

    def coordinate(self, z: Array, x: Array) -> Array:
        """Return t from the input's score and its physical value."""
        return z if self._in_score else self._scale(x)

    def __call__(self, t: Array, degree: int = DEGREE) -> Array:
        """Return the polynomials at ``t``, as (degree + 1, *t.shape). See `_recurrence`."""
        phi = np.ones((degree + 1, *t.shape))
        for g in range(degree):
            phi[g + 1] = (t - self._a[g]) * phi[g] - self._b[g] * phi[g - 1]
            phi[g + 1] /= self._b[g + 1]
        return phi

    def given(self, theta: Array, degree: int) -> Array:
        """Return `triangular` for the input's distribution at each ``theta`` (n, n_intervals)."""
        distinct, where = np.unique(theta, axis=0, return_inverse=True)
        if len(distinct) > len(self.grid):
            return self._factors(distinct, degree)[where]
        # Few θ are mostly those of the grid and the first scan, which every search asks for again.
        if len(self._known) > KNOWN_THETAS:
            self._known.clear()
        keys = [point.tobytes() for point in distinct]
        if new := [row for row, key in enumerate(keys) if key not in self._known]:
            factors = self._factors(distinct[new], DEGREE)
            self._known.update(zip((keys[row] for row in new), factors, strict=True))
        return np.array([self._known[key][: degree + 1, : degree + 1] for key in keys])[where]

    @cached_property
    def grid(self) -> Array:
        """Points (n, n_intervals) across the input's box, and just inside its faces."""
        k = len(self.variable.intervals)
        levels = [*np.linspace(0, 1, CELLS[k] + 1), INSET, 1 - INSET]
        return np.array(list(itertools.product(levels, repeat=k)))

    @cached_property
    def table(self) -> Array:
        """The polynomials at the nodes."""
        return self(self.nodes)

    @cached_property
    def rule_error(self) -> float:
        """The quadrature's own error, which matters for a histogram.

        The first two polynomials have mean zero. It is what every second node makes of that.
        """
        phi = self.table[1:3].reshape(2, len(self._theta_weights), -1)
        half = self._z_weights[::2]
        means = phi[..., ::2] @ half @ self._theta_weights / half.sum()
        return float(np.abs(means).max())

    @property
    def sharpness(self) -> float:
        """How much of a fine detail is left in its mean at fixed θ: all for a bare interval."""
        return float(np.linalg.norm(self.epistemic[0][:, -1]))

    @cached_property
    def epistemic(self) -> list[Array]:
        """`triangular` for the polynomials' means given all intervals, and then given each one."""
        k, weights = len(self.variable.intervals), self._interval_weights
        means = (self.table.reshape(DEGREE + 1, -1, len(self._z)) @ self._z_weights).T
        factors = [triangular(means, self._theta_weights)]
        weighted = (means * self._theta_weights[:, None]).reshape(*[len(weights)] * k, -1)
        for j in range(k):
            others = tuple(axis for axis in range(k) if axis != j)
            factors.append(triangular(weighted.sum(axis=others) / weights[:, None], weights))
        return factors

    def _factors(self, theta: Array, degree: int) -> Array:
        phi = self(self._scale(self._values_at_nodes(theta)), degree)
        return triangular(np.moveaxis(phi, 0, -1), self._z_weights)

    def _values_at_nodes(self, theta: Array) -> Array:
        with warnings.catch_warnings():
            # Some of scipy's quantile functions doubt their last digits seven SDs out.
            warnings.simplefilter("ignore", RuntimeWarning)
            return self.variable.values(self._z, theta[:, None])


class DiscreteBasis(Basis):
    """The polynomials of a discrete input, whose coordinate t is the number of its level.

    L levels have L orthonormal polynomials, and any function of the levels is a sum of them. The
    higher degrees are zero.
    """

    bounded, rule_error = True, 0.0

    def __init__(self, levels: Levels) -> None:
        self.weights, self.ordered = levels.weights, levels.ordered
        self.nodes = np.arange(len(levels.weights), dtype=float)
        self.degree = min(len(self.nodes) - 1, DEGREE)
        x = levels.values.astype(float) if levels.ordered else self.nodes
        t = Rescaling.suited(x, self.weights, x[0], random=True)(x)

        # Gram-Schmidt, done twice, since the recurrence loses its digits as the degree nears L.
        root = np.sqrt(self.weights)
        q = np.zeros((DEGREE + 1, len(t)))
        q[0] = root
        for g in range(self.degree):
            following = t * q[g]
            for _ in range(2):
                following -= (q @ following) @ q
            q[g + 1] = following / np.linalg.norm(following)
        self.table = q / root

    def coordinate(self, z: Array, x: Array) -> Array:
        """Return t from the input's column in the runs."""
        return x

    def __call__(self, t: Array, degree: int = DEGREE) -> Array:
        """Return the polynomials at the levels ``t``, as (degree + 1, *t.shape)."""
        return self.table[: degree + 1, level_numbers(t)]


def _recurrence(t: Array, weights: Array) -> tuple[Array, Array]:
    """Return a and b in b[g+1] φ[g+1] = (t - a[g]) φ[g] - b[g] φ[g-1], by Stieltjes's procedure."""
    a, b = np.zeros(DEGREE), np.zeros(DEGREE + 1)
    previous, current = np.zeros_like(t), np.ones_like(t)
    for g in range(DEGREE):
        a[g] = weights @ (t * current**2)
        following = (t - a[g]) * current - b[g] * previous
        b[g + 1] = np.sqrt(weights @ following**2)
        previous, current = current, following / b[g + 1]
    return a, b


@dataclass(frozen=True)
class Rescaling:
    """A Box-Cox power of the distance from ``origin`` in ``unit``; asinh if ``power`` is None."""

    origin: float
    unit: float
    power: float | None

    def __call__(self, x: Array) -> Array:
        t = (x - self.origin) / self.unit
        if self.power is None:
            return np.arcsinh(t)
        return t if self.power == 1 else special.boxcox(np.maximum(t, NEAR_ZERO), self.power)

    @classmethod
    def suited(cls, x: Array, weights: Array, lowest: float, random: bool) -> "Rescaling":
        """Return the rescaling that makes the values ``x`` most like a normal variable."""

        def standard_moment(scale: Rescaling, order: int) -> float:
            t = scale(x)
            t = t - weights @ t
            return weights @ t**order / (weights @ t**2) ** (order / 2)

        mean = weights @ x
        sd = np.sqrt(weights @ (x - mean) ** 2)
        linear = cls(mean, sd, 1)
        if random and np.isfinite(lowest) and standard_moment(linear, 3) > SKEWED:
            # Models are power laws in a positive quantity itself, not in its excess over a limit.
            origin = 0.0 if 0 < lowest < mean / 3 else lowest
            roots = [cls(origin, mean - origin, power) for power in (0, 1 / 3, 1 / 2)]
            return min(roots, key=lambda scale: abs(standard_moment(scale, 3)))
        return cls(mean, sd, None) if standard_moment(linear, 4) > HEAVY_TAILED else linear


@dataclass(frozen=True)
class Squeezing:
    """A `Rescaling`, followed by the normal distribution function."""

    scale: Rescaling
    mean: float
    sd: float

    def __call__(self, x: Array) -> Array:
        return special.ndtr((self.scale(x) - self.mean) / self.sd)

    @classmethod
    def suited(cls, scale: Rescaling, x: Array, weights: Array) -> "Squeezing":
        """Return the map that makes the values ``x`` about uniform."""
        mean = weights @ scale(x)
        return cls(scale, float(mean), float(np.sqrt(weights @ (scale(x) - mean) ** 2)))


class Bases:
    """The polynomials of every uncertain input but an ensemble; ``columns`` are their places."""

    def __init__(self, space: Space, squeezed: bool = False) -> None:
        self.space = space
        self.columns = [i for i in range(space.d) if i != space.ensemble]
        self.each: dict[int, Basis] = {}
        for i in self.columns:
            variable = space.variables[i]
            if isinstance(variable.source, Levels):
                self.each[i] = DiscreteBasis(variable.source)
            else:
                self.each[i] = Basis(variable, space.dependent[i], squeezed)

    def coordinates(self, z: Array, x: Array) -> Array:
        """Return t (len(columns), n) for the runs with scores ``z`` and physical values ``x``."""
        at = self.space.positions
        return np.array([basis.coordinate(z[:, i], x[:, at[i]]) for i, basis in self.each.items()])

    def __call__(self, t: Array, degree: int = DEGREE) -> Array:
        """Return every polynomial at ``t``, as (len(columns), degree + 1, n)."""
        bases = self.each.values()
        return np.array([basis(row, degree) for basis, row in zip(bases, t, strict=True)])
