"""A prior that keeps a hybrid's mechanistic quantities near those of its white box.

A network can make up for almost any parameter values. If they drifted to suit it, the physics would
be wrong wherever the network is silent. So the white box's own fit serves as a weak prior: a
quantity moves only as far as the data demand, and not to spare the network some work.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hybriduq.hybrid.ode._ensemble.white_box import WhiteBox
from hybriduq.hybrid.ode.data.measurements import SOLVER_ERROR, TINY
from hybriduq.hybrid.problem import Fit, Problem

#: The prior is worth this many measurements of each output, as noisy as the white box is wrong.
WORTH = 10


@dataclass(frozen=True)
class Tether:
    """The further residuals ``matrix @ (θ - centre)``, for the first entries θ of a vector."""

    centre: np.ndarray
    matrix: np.ndarray

    @classmethod
    def to(cls, white_box: WhiteBox, n_entries: int, worth: float = WORTH) -> Self:
        """Return the prior of a white box's first entries, with an SD of at most their size."""
        measured, unknowns = white_box.misfit.measurements, white_box.misfit.unknowns
        centre = white_box.end.vector[:n_entries]
        usual = unknowns.spec.by_state(white_box.end.solution.size[:, 0]) | unknowns.scales
        size = np.maximum(np.abs(centre), [usual[name] for name in unknowns.names[:n_entries]])

        least_error = SOLVER_ERROR * measured.rms(measured.values) + TINY
        error = np.maximum(measured.rms(white_box.end.residuals), least_error)
        weight = np.sqrt(np.minimum(worth / measured.counts, 1)) / error
        slopes = white_box.jacobian[:, :n_entries] * weight[measured.output, None]
        _, triangle = np.linalg.qr(np.vstack([slopes, np.diag(1 / size)]))
        return cls(centre, triangle)

    def applied(self, problem: Problem, is_used: np.ndarray) -> Problem:
        """Return the problem with these residuals, and only the measurements that are used."""
        assert problem.groups is not None
        n_entries, n_weights = len(self.centre), len(problem.start) - len(self.centre)
        slopes = np.pad(self.matrix, [(0, 0), (0, n_weights)])
        # The residuals of the user's own priors follow those of the measurements.
        rows = np.pad(is_used, (0, len(problem.groups) - len(is_used)), constant_values=True)

        def extended(vector: np.ndarray, residuals: np.ndarray) -> np.ndarray:
            return np.append(residuals[rows], self.matrix @ (vector[:n_entries] - self.centre))

        def residuals(vectors: np.ndarray) -> np.ndarray:
            return np.array([*map(extended, vectors, problem.residuals(vectors))])

        def linearize(vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            assert problem.linearize is not None
            own, jacobian = problem.linearize(vector)
            return extended(vector, own), np.vstack([jacobian[rows], slopes])

        def redundancy(residuals: np.ndarray) -> np.ndarray:
            assert problem.redundancy is not None
            with_gaps = np.zeros(len(rows))
            with_gaps[rows] = residuals[: rows.sum()]
            return np.append(problem.redundancy(with_gaps), 1.0)

        return replace(
            problem,
            residuals=residuals,
            linearize=linearize,
            groups=np.append(problem.groups[rows], np.full(n_entries, np.size(problem.sigma))),
            sigma=np.append(problem.sigma, 1.0),
            noise_floor=np.append(problem.noise_floor, 0.0),
            redundancy=redundancy if problem.redundancy else None,
        )

    def removed_from(self, fit: Fit) -> Fit:
        """Return the fit of a problem that this was applied to, without the further residuals."""
        n_rows = len(fit.residuals) - len(self.centre)
        residuals, leverages = fit.residuals[:n_rows], fit.leverages[:n_rows]
        return replace(fit, residuals=residuals, leverages=leverages, noise=fit.noise[:-1])
