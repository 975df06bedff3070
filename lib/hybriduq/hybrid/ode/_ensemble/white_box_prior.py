"""A prior that keeps a hybrid's mechanistic quantities near those of its white box.

A network can make up for almost any parameter values. If they drifted to suit it, the physics would
be wrong wherever a correction is silent. So the white box's own fit serves as a weak prior: a
quantity moves only as far as the data demand, and not to spare the network some work.

A model with learned terms alone is different. Its physics never answers without them, and its white
box has bent the parameters to make up for terms that are wrongly constant. Held to those values, a
network would learn to undo that bias on the data, and the bias would return beyond them. There the
prior only keeps each quantity within about its own size.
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
class WhiteBoxPrior:
    """The further residuals ``matrix @ (θ - centre)``, for the first entries θ of a vector."""

    centre: np.ndarray
    matrix: np.ndarray

    @classmethod
    def of_hybrid(cls, white_box: WhiteBox, n_entries: int) -> Self:
        """Return the prior of the first entries, which are those that the hybrid estimates."""
        has_corrections = bool(white_box.misfit.unknowns.spec.correct)
        return cls.worth(WORTH if has_corrections else 0, white_box, n_entries)

    @classmethod
    def worth(cls, n_values: float, white_box: WhiteBox, n_entries: int) -> Self:
        """Return the prior that says as much as ``n_values`` measurements of each output."""
        measured = white_box.misfit.measurements
        least_error = SOLVER_ERROR * measured.rms(measured.values) + TINY
        error = np.maximum(measured.rms(white_box.end.residuals), least_error)
        weight = np.sqrt(np.minimum(n_values / measured.counts, 1)) / error
        slopes = white_box.jacobian[:, :n_entries] * weight[measured.output, None]
        within_size = np.diag(1 / white_box.sizes[:n_entries])
        _, triangle = np.linalg.qr(np.vstack([slopes, within_size]))
        return cls(white_box.end.vector[:n_entries], triangle)

    def applied(self, problem: Problem, is_used: np.ndarray) -> Problem:
        """Return the problem with these residuals, and only the measurements that are used."""
        return with_linear_prior(only_rows(problem, is_used), self.centre, self.matrix)

    def removed_from(self, fit: Fit) -> Fit:
        """Return the fit of a problem that this was applied to, without the further residuals."""
        n_rows = len(fit.residuals) - len(self.centre)
        residuals, leverages = fit.residuals[:n_rows], fit.leverages[:n_rows]
        return replace(fit, residuals=residuals, leverages=leverages, noise=fit.noise[:-1])
