"""Refitting a model with one of its estimates held at another value."""

from dataclasses import dataclass, replace

import numpy as np

from hybriduq.covariance import principal_axes
from hybriduq.hybrid.ode import _search
from hybriduq.hybrid.ode._solve import SimulationError
from hybriduq.hybrid.ode.data.measurements import SOLVER_ERROR, TINY
from hybriduq.hybrid.ode.estimation.misfit import Evaluation
from hybriduq.hybrid.ode.estimation.reformulation import with_linear_prior
from hybriduq.hybrid.ode.estimation.training_run import TrainingRun
from hybriduq.hybrid.ode.inference.laplace import LEAST_SINGULAR_VALUE
from hybriduq.hybrid.ode.simulation.prediction import FittedModel
from hybriduq.hybrid.problem import Problem

MOST_ITERATIONS = 50  # of one refit
#: The solver's tolerance. It is finer than a fit's, since differences of χ² are wanted.
TOLERANCE = 1e-5


@dataclass(frozen=True)
class Refit:
    """The best ``point`` of a refit, and its ``chi_square``."""

    point: Evaluation
    chi_square: float


class Refitter:
    """Minimises χ², the sum of the squared residuals with the fit's weights and priors.

    A hybrid's fit is not the minimum of any one χ². So there χ² measures how far the refitted
    model departs from the fitted one, and how far its network's weights do.

    Parameters
    ----------
    fitted
        The model.
    alpha
        The penalty on the network's weights.

    Attributes
    ----------
    fitted_point
        The model at its estimates.
    is_exact
        Whether the fit is closer than the solver can resolve.
    """

    def __init__(self, fitted: FittedModel, alpha: float) -> None:
        misfit, posterior = fitted.misfit(), fitted.uncertainty
        measured = misfit.measurements
        rough = misfit.evaluate(fitted.vector)
        sd = posterior.residual_sd
        if sd is None:
            sd = measured.noise_sd(posterior.noise_parts, rough.residuals)
        least_sd = SOLVER_ERROR * np.abs(measured.values)
        self.is_exact = bool((sd < least_sd).any())
        weighted = replace(measured, weighting=np.maximum(sd, least_sd))
        self._misfit = replace(misfit, measurements=weighted)

        self.fitted_point = self._misfit.evaluate(
            fitted.vector, near=replace(rough, tolerance=min(rough.tolerance, TOLERANCE))
        )
        residuals, jacobian = TrainingRun(self._misfit, self.fitted_point).linearize(fitted.vector)
        self._offset = residuals if fitted.unknowns.network else np.zeros_like(residuals)
        self._penalty = np.sqrt(2 * alpha) * np.eye(len(fitted.vector))[len(fitted.estimates) :]
        self._jacobian = np.vstack([jacobian, self._penalty])

    def linear_error(self, entry: int) -> float:
        """Return the change of an entry that would raise χ² by 1, if the model were linear."""
        lengths = np.linalg.norm(self._jacobian, axis=0).clip(min=TINY)
        determined, _ = principal_axes(self._jacobian / lengths).split(LEAST_SINGULAR_VALUE)
        return float(np.linalg.norm(determined.covariance_root()[entry]) / lengths[entry])

    def holding(self, entry: int, value: float, near: Evaluation) -> Refit | None:
        """Refit from ``near`` with an entry held at ``value``. Return None if that fails."""
        vector = near.vector.copy()
        vector[entry] = value
        of_priors, _ = self._misfit.unknowns.prior_residuals(vector)
        start = self._misfit.try_evaluate(vector, near) if np.isfinite(of_priors).all() else None
        return self.minimised(start, held=[entry]) if start else None

    def minimised(self, start: Evaluation, held: list[int]) -> Refit | None:
        """Refit all but the ``held`` entries. Return None if that fails."""
        coordinates = _search.choose_coordinates(self._misfit, start)
        coordinates.limits[:, held] = start.vector[held]
        try:
            run = TrainingRun(self._misfit, start)
            fit = _search.minimise(self._problem(run), coordinates, MOST_ITERATIONS)
        except SimulationError:
            return None
        return Refit(run.accepted, float(fit.residuals @ fit.residuals))

    def _problem(self, run: TrainingRun) -> Problem:
        """Return the least-squares problem, in which the penalty is one more residual a weight."""

        def linearize(vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            residuals, jacobian = run.linearize(vector)
            return residuals - self._offset, jacobian

        of_data = Problem(
            start=run.accepted.vector,
            residuals=lambda vectors: run.residuals(vectors) - self._offset,
            linearize=linearize,
            n_mechanistic=len(run.accepted.vector),
            groups=np.zeros(len(self._offset), int),
            sigma=1.0,
            batched=False,
        )
        return with_linear_prior(of_data, self.fitted_point.vector, self._penalty)
