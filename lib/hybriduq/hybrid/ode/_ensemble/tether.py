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
from hybriduq.hybrid.ode.estimation.reformulation import only_rows, with_linear_prior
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
        size = np.maximum(
            np.abs(centre), unknowns.usual_sizes(white_box.end.solution.size)[:n_entries]
        )

        least_error = SOLVER_ERROR * measured.rms(measured.values) + TINY
        error = np.maximum(measured.rms(white_box.end.residuals), least_error)
        weight = np.sqrt(np.minimum(worth / measured.counts, 1)) / error
        slopes = white_box.jacobian[:, :n_entries] * weight[measured.output, None]
        _, triangle = np.linalg.qr(np.vstack([slopes, np.diag(1 / size)]))
        return cls(centre, triangle)

    def applied(self, problem: Problem, is_used: np.ndarray) -> Problem:
        """Return the problem with these residuals, and only the measurements that are used."""
        return with_linear_prior(only_rows(problem, is_used), self.centre, self.matrix)

    def removed_from(self, fit: Fit) -> Fit:
        """Return the fit of a problem that this was applied to, without the further residuals."""
        n_rows = len(fit.residuals) - len(self.centre)
        residuals, leverages = fit.residuals[:n_rows], fit.leverages[:n_rows]
        return replace(fit, residuals=residuals, leverages=leverages, noise=fit.noise[:-1])
