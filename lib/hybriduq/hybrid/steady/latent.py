"""How a network's outputs, which are of order one, become a white box's latent quantities z.

z may be in any units and may have bounds. Before training, a search finds the constant z that fits
best, and how far z must move to matter. Those become the offset and the scale of a `Link`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import torch
from scipy.optimize import least_squares

from hybriduq.hybrid.magnitudes import LEAST_GAIN, least_noticeable_change, search_magnitudes
from hybriduq.hybrid.network import Network
from hybriduq.hybrid.steady.network_fit import best_of_starts, regression_problem
from hybriduq.hybrid.steady.regressor import Scaling

#: Maps one free value for each latent quantity, the same in all rows, to the residuals.
Residuals = Callable[[np.ndarray], np.ndarray]
#: The lower and the upper bounds of z, each of shape ``(n_latent,)``.
Bounds = tuple[np.ndarray, np.ndarray]

#: The magnitudes that are tried, three in each decade, and the same with those near 1 first.
MAGNITUDES = np.logspace(-12, 12, 73)
MILDEST_FIRST = MAGNITUDES[np.argsort(np.abs(np.arange(73) - 36), kind="stable")]
#: Factors that fill the gaps between the magnitudes. A factor of two is a long way in an exponent.
FINE_FACTORS = np.geomspace(0.45, 2.2, 25)
#: A change of z is noticeable if it moves the outputs by this share of what is left to explain.
NOTICEABLE = 0.7
#: The largest scale of a bounded quantity. A longer shift of its free value saturates g.
MOST_BOUNDED_SCALE = 3
#: A starting value on a bound is moved inside by this share of the largest distance from a bound.
JUST_INSIDE = 1e-3
#: Stands in for a residual where the white box fails, since the least-squares solver needs numbers.
FAILED_RESIDUAL = 1e20
#: A starting curve is imitated roughly, to this share of its SD and in this many iterations. An
#: exact copy would need large weights.
IMITATION_NOISE, IMITATION_ITERATIONS = 0.01, 50
#: An edge of the white box's domain hampers training if it lies within this shift of the network's
#: outputs, which are of order one. Within the second, it has probably stopped the training.
NEAR_EDGE, AT_EDGE = 0.2, 0.03
#: So many bisections find an edge to round-off.
BISECTIONS = 60


@dataclass(frozen=True)
class Link:
    """z = g(offset + scale · output), where g keeps each latent quantity within its bounds.

    g is the logistic function between two bounds, the exponential beside one, and otherwise the
    identity. Its argument is called the free value. All fields have shape ``(n_latent,)``.
    """

    lower: np.ndarray
    upper: np.ndarray
    offset: np.ndarray
    scale: np.ndarray

    def __call__(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return z for the network's outputs ``(n, n_latent)``."""
        return self.bounded(torch.tensor(self.offset) + torch.tensor(self.scale) * outputs)

    def bounded(self, free: torch.Tensor) -> torch.Tensor:
        """Return z = g(free), for free values ``(n, n_latent)``."""
        columns = []
        for u, low, high in zip(free.T, self.lower.tolist(), self.upper.tolist(), strict=True):
            if np.isfinite(high - low):
                z = (low + (high - low) * u.sigmoid()).clamp(low, high)
            elif np.isfinite(low):
                z = low + u.exp()
            elif np.isfinite(high):
                z = high - u.exp()
            else:
                z = u
            columns.append(z)
        return torch.stack(columns, dim=1)

    def free(self, z: np.ndarray) -> np.ndarray:
        """Return the free values for ``z (n, n_latent)``, the inverse of `bounded`."""
        columns = []
        for values, low, high in zip(z.T, self.lower, self.upper, strict=True):
            gaps = np.array([np.abs(values - side) for side in (low, high) if np.isfinite(side)])
            gaps[gaps == 0] = JUST_INSIDE * gaps.max(initial=0) or 1.0
            if len(gaps) == 2:
                columns.append(np.log(gaps[0] / gaps[1]))
            else:
                columns.append(np.log(gaps[0]) if len(gaps) else values)
        return np.column_stack(columns)


@np.errstate(all="ignore")  # the search visits values at which the white box overflows
def find_link(
    residuals_of: Callable[[torch.Tensor], torch.Tensor],
    bounds: Bounds,
    n_rows: int,
    z_start: np.ndarray | None,
) -> Link:
    """Choose the link, so that outputs of order one cover the values of z that matter.

    Parameters
    ----------
    residuals_of
        Maps ``z (n_rows, n_latent)`` to the white box's standardised residuals.
    bounds
        The lower and the upper bounds of z, each of shape ``(n_latent,)``.
    n_rows
        The number of training rows.
    z_start
        The user's starting values, of shape ``(n_rows, n_latent)``, or None.
    """
    lower, upper = bounds
    is_bounded = np.isfinite(lower) | np.isfinite(upper)
    link = Link(lower, upper, offset=np.zeros(len(lower)), scale=np.ones(len(lower)))

    def residuals(free: np.ndarray) -> np.ndarray:
        z = link.bounded(torch.tensor(np.tile(free, (n_rows, 1))))
        return residuals_of(z).detach().numpy()

    if z_start is None:
        offset = _best_constant(residuals, is_bounded)
        return replace(link, offset=offset, scale=_natural_scales(residuals, offset, is_bounded))

    if not ((lower <= z_start) & (z_start <= upper) & np.isfinite(z_start)).all():
        raise ValueError("initial_latent must be finite and lie within latent_bounds.")
    start = Scaling.of(link.free(z_start))
    scale = np.where(start.varies, start.sd, _natural_scales(residuals, start.mean, is_bounded))
    return replace(link, offset=start.mean, scale=scale)


def starting_weights(
    network: Network,
    features: np.ndarray,
    link: Link,
    z_start: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return random weights, or weights that imitate ``z_start`` if that differs between rows."""
    if z_start is None or not Scaling.of(z_start).varies.any():
        return network.initial(rng)
    outputs = (link.free(z_start) - link.offset) / link.scale
    imitation = regression_problem(network, features, outputs, noise_floor=IMITATION_NOISE)
    return best_of_starts(imitation, network, rng, IMITATION_ITERATIONS).parameters


def bounds_at_edges(
    white_box: Callable[[torch.Tensor], torch.Tensor], link: Link, outputs: torch.Tensor
) -> Bounds | None:
    """Return the link's bounds, narrowed to each edge of the white box's domain near the fit.

    Return None if the fit touches an edge that differs between the rows, which no bound describes.

    Parameters
    ----------
    white_box
        Maps ``z (n, n_latent)`` to the result at the training rows, ``(n, m)``.
    link
        The link of the fit.
    outputs
        The trained network's outputs at those rows, ``(n, n_latent)``.
    """
    z = link(outputs)

    def fails(entry: int, values: torch.Tensor) -> torch.Tensor:
        trial = z.clone()
        trial[:, entry] = values
        return ~white_box(trial).isfinite().all(dim=1)

    lower, upper = link.lower.copy(), link.upper.copy()
    for entry, sign in product(range(z.shape[1]), (-1, 1)):
        shifted = link(outputs + sign * NEAR_EDGE)[:, entry]
        failed_rows = fails(entry, shifted).nonzero().ravel()
        if not len(failed_rows):
            continue
        row = failed_rows[0]
        good, bad = z[row, entry], shifted[row]
        for _ in range(BISECTIONS):
            middle = (good + bad) / 2
            good, bad = (good, middle) if fails(entry, middle)[row] else (middle, bad)
        if fails(entry, bad).all() and not fails(entry, good).any():
            (lower if bad < good else upper)[entry] = good.item()
        elif fails(entry, link(outputs + sign * AT_EDGE)[:, entry]).any():
            return None
    return lower, upper


def _best_constant(residuals: Residuals, is_bounded: np.ndarray) -> np.ndarray:
    """Return the free values that fit best, if each is the same in all rows."""

    # The searches multiply, so they work on sizes: the exponential of a bounded free value.
    def free_values(sizes: np.ndarray) -> np.ndarray:
        return np.where(is_bounded, np.log(sizes), sizes)

    def residuals_at(sizes: np.ndarray) -> np.ndarray:
        return residuals(free_values(sizes))

    rough = free_values(_rough_sizes(residuals_at, is_bounded))
    best = _refined(residuals, rough, unit=np.where(is_bounded, 1, np.abs(rough)))

    # The best constant may lie on a bound, where g saturates and training could not start. So a
    # bounded quantity takes the mildest magnitude that fits nearly as well, if there is one.
    cost = partial(_sum_of_squares, residuals_at)
    for i in np.flatnonzero(is_bounded).tolist():
        sizes = np.where(is_bounded, np.exp(best), best)
        least_cost = cost(sizes)
        sizes[i] = 1
        sizes = search_magnitudes(cost, sizes, entries=[i], factors=MILDEST_FIRST)
        if (1 - LEAST_GAIN) * cost(sizes) <= least_cost:
            best = free_values(sizes)
    return best


def _rough_sizes(residuals_at: Residuals, is_bounded: np.ndarray) -> np.ndarray:
    """Find each quantity's sign and magnitude, and then its size to within a few percent."""
    cost = partial(_sum_of_squares, residuals_at)
    signed = np.outer(MILDEST_FIRST, [1, -1]).ravel()
    factors = MILDEST_FIRST if is_bounded.all() else signed
    sizes = search_magnitudes(cost, np.ones(len(is_bounded)), factors=factors)

    # In an exponent, the best magnitude may lie on a plateau, where least squares finds no slope.
    # The optimum is then near the plateau's edge.
    rising = MAGNITUDES[MAGNITUDES > 1]
    for i in range(len(sizes)):
        edge = 1 + _noticeable_shift(residuals_at, sizes, i, sizes[i] * (rising - 1)) / sizes[i]
        factors = np.append(FINE_FACTORS, edge * FINE_FACTORS)
        sizes = search_magnitudes(cost, sizes, entries=[i], factors=factors)
    return sizes


def _refined(residuals: Residuals, free: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """Refine the free values together by least squares, each in its own unit."""

    def finite_residuals(step: np.ndarray) -> np.ndarray:
        values = np.nan_to_num(residuals(free + unit * step), nan=FAILED_RESIDUAL)
        return values.clip(-FAILED_RESIDUAL, FAILED_RESIDUAL)

    return free + unit * least_squares(finite_residuals, np.zeros(len(free))).x


def _sum_of_squares(residuals: Residuals, values: np.ndarray) -> float:
    return np.sum(residuals(values) ** 2)


def _natural_scales(residuals: Residuals, free: np.ndarray, is_bounded: np.ndarray) -> np.ndarray:
    """Return the least shift of each free value, up or down, that has a noticeable effect."""
    scales = []
    for i, bounded in enumerate(is_bounded):
        sizes = MAGNITUDES[MAGNITUDES < MOST_BOUNDED_SCALE] if bounded else MAGNITUDES
        shifts = np.outer(sizes, [1, -1]).ravel()
        scales.append(abs(_noticeable_shift(residuals, free, i, shifts)))
    return np.array(scales)


def _noticeable_shift(
    residuals: Residuals, values: np.ndarray, entry: int, shifts: np.ndarray
) -> float:
    """Return the first of the ``shifts`` of ``values[entry]`` that has a noticeable effect."""
    unshifted = residuals(values)
    direction = np.eye(len(values))[entry]
    effects = [np.linalg.norm(residuals(values + s * direction) - unshifted) for s in shifts]
    noticeable = NOTICEABLE * float(np.linalg.norm(unshifted))
    return least_noticeable_change(shifts, np.array(effects), noticeable)
