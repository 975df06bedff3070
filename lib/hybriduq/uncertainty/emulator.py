"""Samples of the outputs at any θ, from a fit that answers in place of the model.

The θ at which a probability is extreme depends on its limits, so it can only be sought once they
are known. By then the model may be gone, but its fit is still there, and is quick.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import isqrt

import numpy as np
from scipy import ndimage

from hybriduq.uncertainty.box import LEADERS, Climb, cover, scan_points
from hybriduq.uncertainty.space import Array, Space, sobol_scores

#: The independent sequences of a sample, and the fewest and most points of each, as powers of two.
SEQUENCES, LOG2_POINTS = 8, (9, 13)
#: The work of one search, in evaluations of a polynomial term: about half a second. An input's
#: quantile, and a goal at one point, count as this many.
MOST_WORK, WORK_OF_INPUT, WORK_OF_GOAL = 2**27, 32, 4
#: The corners and the inner θ from which a search starts, and its steps.
SCAN, STEPS = 16, 0.5 ** np.arange(1, 15)
#: A gain that is not pursued: of a probability, relative to itself, or of a quantile, in SDs.
SLACK = 0.002
#: The residuals that give the noise's SD at some output: √n of n, and at least this many.
LEAST_NEIGHBOURS = 64

#: From samples (θ, n, m) to the values (θ, goals) that are to be maximised.
GoalsOfSamples = Callable[[Array], Array]


class Scatter:
    """Noise as the ``residuals`` (n, m) of runs show it, around their ``predicted`` outputs.

    The noise of a sample has the SD of the residuals of runs with a similar prediction. So it grows
    with the output if it does so in the runs. Its shape is that of all residuals, each over its own
    such SD. Each sequence draws from other runs, so their scatter shows what few runs leave open.
    """

    def __init__(self, predicted: Array, residuals: Array) -> None:
        order = np.argsort(predicted, axis=0, kind="stable")
        self._predicted = np.take_along_axis(predicted, order, axis=0)
        residuals = np.take_along_axis(residuals, order, axis=0)
        neighbours = max(LEAST_NEIGHBOURS, isqrt(len(order)))
        self._sds = np.sqrt(ndimage.uniform_filter1d(residuals**2, neighbours, axis=0).clip(0))
        shapes = residuals / np.where(self._sds > 0, self._sds, np.inf)
        self._shapes = shapes / np.sqrt(np.where(shapes.any(axis=0), np.mean(shapes**2, axis=0), 1))

    def added_to(self, y: Array, outputs: slice) -> Array:
        """Return samples ``y`` (..., sequences, n, outputs) with noise."""
        predicted, sds = self._predicted[:, outputs], self._sds[:, outputs]
        n_runs, (sequences, n) = len(predicted), y.shape[-3:-1]
        own_run = np.random.default_rng(0).integers(
            max(n_runs // sequences, 1), size=(sequences, n)
        )
        runs = (own_run * sequences + np.arange(sequences)[:, None]) % n_runs

        noisy = y.copy()
        for j in np.flatnonzero(sds.any(axis=0)):
            shapes = self._shapes[:, outputs][runs, j]
            noisy[..., j] += np.interp(y[..., j], predicted[:, j], sds[:, j]) * shapes
        return noisy


@dataclass(frozen=True)
class Emulator:
    """A fit of the model, with its noise."""

    space: Space
    predict: Callable[[Array, Array, slice], Array]  #: from z, x and some outputs to their values
    work: int  #: of one prediction, in evaluations of a polynomial term
    scatter: Scatter | None

    def sample(self, theta: Array, log2_points: int, outputs: slice) -> Array:
        """Return samples (θ, sequences, points, outputs), on the same z at each ``theta``."""
        z = _scores(self.space.d, log2_points)
        y = np.array([self.predict(z, self.space.physical(z, own), outputs) for own in theta])
        y = y.reshape(len(theta), SEQUENCES, -1, y.shape[-1])
        return self.scatter.added_to(y, outputs) if self.scatter else y

    def at_extremes(self, goals: GoalsOfSamples, n_goals: int, outputs: slice) -> list[Array]:
        """Search the box, and return samples (sequences, n, outputs) where the goals are greatest.

        There are none if even a first scan would be too slow, as it is for very many goals.
        """
        fewest, most = LOG2_POINTS
        work_of_point = self.work + WORK_OF_INPUT * self.space.d + WORK_OF_GOAL * n_goals
        affordable = MOST_WORK // (work_of_point * SEQUENCES)  # points of a sequence, over all θ

        search = Climb(scan_points(self.space.k, SCAN), STEPS, SLACK)
        while 0 < len(search.wanted) <= affordable / 2**fewest - len(search.theta):
            y = self.sample(search.wanted, fewest, outputs)
            search.tell(goals(y.reshape(len(y), -1, y.shape[-1])))
        if not len(search.theta):
            return []
        picks, _ = cover(search.values, SLACK, LEADERS)
        log2_points = int(np.clip(np.log2(affordable / len(picks)), fewest, most))
        return list(self.sample(search.theta[picks], log2_points, outputs))


@lru_cache(maxsize=2)
def _scores(d: int, log2_points: int) -> Array:
    """Return the z of all sequences, one after another."""
    return np.concatenate([sobol_scores(2**log2_points, d, seed) for seed in range(SEQUENCES)])
