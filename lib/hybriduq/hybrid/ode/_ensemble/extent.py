"""How far from its data a committee is trusted.

The held-out values lay some distance d from the data that their member saw, and there the hybrid's
error was a share s of the white box's. If the network's error grows in proportion to the distance,
it is the better guess up to d / s. So a network that helped much is trusted far, and one that
hardly helped only on the data.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from hybriduq.hybrid.ode import _solve
from hybriduq.hybrid.ode._ensemble.folds import Fold
from hybriduq.hybrid.ode.estimation.misfit import Evaluation, Misfit
from hybriduq.hybrid.ode.learned.embedding import Branch
from hybriduq.hybrid.ode.learned.scaling import FEATURE_RANGE, ROUND_OFF
from hybriduq.hybrid.ode.learned.vicinity import Vicinity

#: The limits of the radius, as shares of the features' ranges. Distances grow with the root of the
#: number of features, and so does the upper limit if there are more than FEW_FEATURES.
LEAST_REACH, MOST_REACH, FEW_FEATURES = 0.1, 0.5, 4
#: Blocks of a single record lie too close to the rest to show how far a network carries.
LEAST_REACH_OF_RECORD = 0.25
#: A feature that never varied gets this share of its value for a range.
RANGE_IF_CONSTANT = 0.1
#: Each of the solver's steps is sampled this many times, so that a fast change leaves no gap.
SAMPLES_PER_STEP = 4


@dataclass(frozen=True)
class Extent:
    """The scaled features along a fit's trajectories.

    Attributes
    ----------
    branches
        The network's branches, each of which sees some of the d features.
    points
        Shape ``(n_points, d)``. The first are those of the n measured values.
    experiment
        Shape ``(n_points,)``. The position of each point's experiment.
    span
        Shape ``(d,)``. Each feature's range.
    """

    branches: tuple[Branch, ...]
    points: np.ndarray
    experiment: np.ndarray
    span: np.ndarray

    @classmethod
    def of(cls, misfit: Misfit, end: Evaluation) -> Self:
        """Return the extent of the model ``end``."""
        network, timeline, measured = misfit.unknowns.network, misfit.timeline, misfit.measurements
        assert network is not None
        equations, p, _ = misfit.unknowns.unpack(end.vector)
        at_rows = misfit.features_at_rows(end)
        segment, t, y, inputs = _trajectories(misfit, end.solution)
        between = equations.features(t, equations.physical(y), inputs | p)
        points = np.vstack([at_rows[measured.row], between])

        experiment = np.append(measured.experiment, timeline.experiment_of(segment))
        return cls(network.branches, points, experiment, _spans(misfit, points))

    @property
    def has_varied(self) -> np.ndarray:
        """Shape ``(d,)``. Which features have a range of their own."""
        return np.ptp(self.points, axis=0) == self.span

    def reaches(self, folds: Sequence[Fold] = (), error_share: float = 1.0) -> list[float]:
        """Return each branch's radius, as a share of the ranges. ``error_share`` is s."""
        least = LEAST_REACH if self.experiment.any() else LEAST_REACH_OF_RECORD
        reaches = []
        for branch in self.branches:
            scaled = self.points[:, branch.seen] / self.span[branch.seen]
            most = MOST_REACH * np.sqrt(max(len(branch.seen) / FEW_FEATURES, 1))
            tested = _held_out_distance(scaled, folds)
            reaches.append(np.clip(tested / error_share, least, most))
        return reaches

    def vicinities(self, reaches: list[float], without: ArrayLike = ()) -> tuple[Vicinity, ...]:
        """Return each branch's vicinity, leaving out the experiments in ``without``."""
        points = self.points[~np.isin(self.experiment, without)]
        return tuple(
            Vicinity.around(points[:, branch.seen], self.span[branch.seen], reach)
            for branch, reach in zip(self.branches, reaches, strict=True)
        )


def _trajectories(
    misfit: Misfit, solution: _solve.Solution
) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Return segments, times, states and inputs, up to each experiment's last measurement."""
    timeline, measured = misfit.timeline, misfit.measurements
    n_steps = len(solution.edges) - 1
    marks = np.linspace(0, n_steps, SAMPLES_PER_STEP * n_steps + 1)
    edges = np.interp(marks, np.arange(n_steps + 1), solution.edges)
    segment = edges[:-1].astype(int)
    elapsed = (edges[1:] - segment) * timeline.span[segment]

    last_measured = np.zeros(len(misfit.experiments), int)
    np.maximum.at(last_measured, measured.experiment, timeline.rows[measured.row])
    is_seen = segment <= last_measured[timeline.experiment_of(segment)]
    is_seen &= timeline.span[segment] > 0  # the way across a jump is no part of the process
    y = solution.on(edges).ends[is_seen].T
    segment, elapsed = segment[is_seen], elapsed[is_seen]
    return segment, timeline.start[segment] + elapsed, y, timeline.inputs_at(segment, elapsed)


def _spans(misfit: Misfit, points: np.ndarray) -> np.ndarray:
    """Return the range of each scaled feature, or what stands in for it if it never varied."""
    network, spec = misfit.unknowns.network, misfit.unknowns.spec
    assert network is not None
    ranges = np.ptp(points, axis=0)
    size = np.abs(points[0] + network.centre / network.width)
    # Any change of an input that was always zero is new. A state's is judged by its usual size.
    if_zero = np.where(np.isin(network.features, spec.states), RANGE_IF_CONSTANT, ROUND_OFF)
    if_constant = np.where(size > 0, RANGE_IF_CONSTANT * size, if_zero)
    return np.where(ranges > ROUND_OFF * np.maximum(size, FEATURE_RANGE), ranges, if_constant)


def _held_out_distance(points: np.ndarray, folds: Sequence[Fold]) -> float:
    """Return the median distance of the held-out points from the nearest that was trained on."""
    distances = []
    for fold in folds:
        of_values = points[: len(fold.is_held_out)]
        tree = KDTree(of_values[~fold.is_held_out])
        distances.append(tree.query(of_values[fold.is_held_out])[0])
    return float(np.median(np.concatenate(distances))) if any(map(len, distances)) else 0.0
