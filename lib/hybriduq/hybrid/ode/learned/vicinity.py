"""The neighbourhood of a network's training data, beyond which the network falls silent.

The decanter paper switches its network off outside the trained region. Inside a differential
equation the switch has to be smooth, or the solver would stumble over it. So the fitted
trajectories are covered with a few centres, and a point's distance d from them is a soft minimum,
in units of a radius. The network's weight is

    g(d) = 1 - exp(-HEIGHT exp(-STEEPNESS d²)),

which is 1 on the data, 0.95 at d = 1 and 0.01 at d = 2.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

HEIGHT, STEEPNESS = 20.0, 1.9  # these give g the three values above
#: The weight from which a point counts as inside.
FULL_WEIGHT = 0.95
#: No point inside overshoots a feature's range by more than this share of it.
MARGIN = 0.1
#: Every point of the data is within this share of the radius from a centre.
SPACING = 0.5
#: Each centre costs time in every evaluation. If more would be needed, the radius grows.
MOST_CENTRES = 200
#: A smaller exponent adds nothing to a sum with 1 in it, and its exponential is slow to compute.
NEGLIGIBLE = -40.0


@dataclass(frozen=True)
class Vicinity:
    """The points near some trajectories, in the space of d scaled features.

    Attributes
    ----------
    centres
        Shape ``(n_centres, d)``. Points on the trajectories.
    span
        Shape ``(d,)``. The range of each feature.
    reach
        The radius, as a share of those ranges.
    limits
        Shape ``(2, d)``. The lowest and highest values that count as inside.
    """

    centres: np.ndarray
    span: np.ndarray
    reach: float
    limits: np.ndarray

    @classmethod
    def around(cls, points: np.ndarray, span: np.ndarray, reach: float) -> Self:
        """Return the vicinity of ``points (n, d)``, whose features have the ranges ``span``."""
        # The next centre is always the point that is farthest from those chosen so far.
        chosen = [0]
        gaps = np.linalg.norm((points - points[0]) / span, axis=1)
        while gaps.max() > SPACING * reach and len(chosen) < MOST_CENTRES:
            chosen.append(int(gaps.argmax()))
            to_newest = np.linalg.norm((points - points[chosen[-1]]) / span, axis=1)
            gaps = np.minimum(gaps, to_newest)
        reach = max(reach, gaps.max() / SPACING)
        limits = np.array([points.min(axis=0) - MARGIN * span, points.max(axis=0) + MARGIN * span])
        return cls(points[chosen], span, float(reach), limits)

    @cached_property
    def _scaled_centres(self) -> np.ndarray:
        """The centres in units of the radius, counted from the first."""
        return (self.centres - self.centres[0]) / (self.reach * self.span)

    def squared_distance(self, x: np.ndarray) -> np.ndarray:
        """Return d², of shape ``(n,)``, for points ``x (d, n)``."""
        c = self._scaled_centres
        u = (x - self.centres[0, :, None]) / (self.reach * self.span[:, None])
        # |u - c|² is |u|² - 2 u·c + |c|², and its first term is the same for all centres.
        closeness = np.dot(2 * STEEPNESS * c, u)
        closeness -= STEEPNESS * (c * c).sum(axis=1, keepdims=True)

        # The logarithm of the sum of its exponentials, without overflow.
        greatest = closeness.max(axis=0)
        closeness -= greatest
        torch.from_numpy(closeness).clamp_(min=NEGLIGIBLE).exp_()
        closest = (greatest + np.log(closeness.sum(axis=0))) / STEEPNESS
        return (u * u).sum(axis=0) - closest

    def clamp(self, x: np.ndarray) -> np.ndarray:
        """Return ``x (d, n)`` with each feature held within its limits."""
        lowest, highest = self.limits[..., None]
        return np.minimum(np.maximum(x, lowest), highest)

    def overshoot(self, x: np.ndarray) -> np.ndarray:
        """Return how far each feature of ``x (d, n)`` is beyond the data, up to one range."""
        lowest, highest = self.limits[..., None]
        beyond_limits = np.maximum(lowest - x, x - highest) / self.span[:, None]
        return (beyond_limits + MARGIN).clip(0, 1)

    def contains(self, x: np.ndarray) -> np.ndarray:
        """Return which rows of ``x (n, d)`` are near the data and within the features' limits."""
        is_near = fade(self.squared_distance(x.T)) >= FULL_WEIGHT
        return is_near & (self.clamp(x.T) == x.T).all(axis=0)


def fade(squared_distance: np.ndarray) -> np.ndarray:
    """Return the weight g."""
    return -np.expm1(-HEIGHT * np.exp(-STEEPNESS * squared_distance))
