"""One run of a trainer on a misfit, from one starting point.

The trainers know only vectors and residuals. Between their calls, a run remembers the point that
was last accepted, from which each trial is solved. That memory ends with the run.

The residuals that a trainer sees are those of the measurements, each divided by its weighting, and
then those of the priors, as one more group with a known noise of 1.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from hybriduq.hybrid.ode._solve import SimulationError
from hybriduq.hybrid.ode.data.measurements import SOLVER_ERROR
from hybriduq.hybrid.ode.estimation.misfit import Evaluation, Misfit
from hybriduq.hybrid.problem import Fit, Problem
from hybriduq.hybrid.training import adam, levenberg_marquardt

#: The least noise of a mechanistic fit, as a share of the values. Without a floor, a column that is
#: fitted exactly would get all the weight. A network's floor is higher, or it would learn the
#: solver's error.
LEAST_NOISE = 1e-9


@dataclass(frozen=True)
class Trained:
    """The outcome of training.

    Attributes
    ----------
    misfit
        What was minimised.
    fit
        The trainer's result.
    end
        The model at the fitted vector.
    jacobian
        Shape ``(n, K)``. The derivatives of the residuals there.
    """

    misfit: Misfit
    fit: Fit
    end: Evaluation
    jacobian: np.ndarray

    @property
    def residual_sd(self) -> np.ndarray:
        """What the fit divides each residual by: its noise, widened for autocorrelation."""
        measured = self.misfit.measurements
        sd = np.nan_to_num(self.fit.noise, nan=1.0) * np.ones(len(measured.names))
        # A single noise for several outputs is an unweighted fit.
        if _counts_redundancy(self.misfit) and len(self.fit.noise) == len(sd):
            sd *= np.sqrt(measured.redundancy(self.fit.residuals))
        return sd[measured.output] * measured.weighting


def _counts_redundancy(misfit: Misfit) -> bool:
    """Whether autocorrelated residuals count for less: beside a network, or a sparse output."""
    return bool(misfit.unknowns.network or misfit.measurements.is_lopsided)


def train_further(earlier: Trained, noise: np.ndarray | None, max_iter: int) -> Trained:
    """Go on from where a fit stopped, with the noise and the prior that it had reached."""
    run = TrainingRun(earlier.misfit, earlier.end)
    warm = replace(earlier.fit, noise=run.with_priors(earlier.fit.noise, 1.0))
    fit = levenberg_marquardt(run.problem(noise), max_iter=max_iter, warm=warm)
    history = pd.concat([earlier.fit.history, fit.history], ignore_index=True)
    return run.outcome(replace(fit, history=history))


def train_by_adam(
    misfit: Misfit, start: np.ndarray, noise: np.ndarray | None, epochs: int, learning_rate: float
) -> Trained:
    """Train by Adam, without regularisation. ``noise`` is that of `TrainingRun.problem`."""
    run = TrainingRun(misfit, misfit.evaluate(start))
    return run.outcome(adam(run.problem(noise), epochs=epochs, learning_rate=learning_rate))


class TrainingRun:
    """Answers a trainer's calls. After ``most_failures`` trials without a solution, all fail."""

    def __init__(self, misfit: Misfit, start: Evaluation, most_failures: float = np.inf) -> None:
        if not np.isfinite(start.residuals).all():
            raise SimulationError("observe gave a value that is not finite.")
        self.misfit = misfit
        self.accepted = start
        self.jacobian = np.empty(0)
        self.trials: dict[bytes, Evaluation | None] = {start.vector.tobytes(): start}
        self.weighting = misfit.measurements.weighting
        self.n_priors = len(misfit.unknowns.priors)
        self.failed = np.full(len(start.residuals) + self.n_priors, np.nan)
        self.has_begun = False
        self.failures_left = most_failures

    def problem(self, noise: np.ndarray | None) -> Problem:
        """Return what a trainer takes.

        ``noise`` has each output's SD, or NaN where it is to be estimated. None leaves the fit
        unweighted.
        """
        measured, network = self.misfit.measurements, self.misfit.unknowns.network
        lower, upper = self.misfit.unknowns.limits
        floor = (SOLVER_ERROR if network else LEAST_NOISE) * measured.rms(measured.values)
        groups, redundancy = measured.output, self.redundancy
        if noise is None:
            groups, noise, floor = (
                np.zeros_like(groups),
                np.array([np.nan]),
                floor.max(keepdims=True),
            )
        is_by_output = len(noise) == len(measured.names)
        return Problem(
            start=self.accepted.vector,
            residuals=self.residuals,
            linearize=self.linearize,
            differentiable=self.differentiable,
            n_mechanistic=len(lower),
            lower=lower,
            upper=upper,
            groups=np.append(groups, np.full(self.n_priors, len(noise))),
            sigma=self.with_priors(noise, 1.0),
            noise_floor=self.with_priors(floor, 0.0),
            redundancy=redundancy if is_by_output and _counts_redundancy(self.misfit) else None,
            batched=False,
        )

    def with_priors(self, by_group: np.ndarray, value: float) -> np.ndarray:
        """Append the ``value`` of the priors' group, if there is one."""
        return np.append(by_group, value) if self.n_priors else by_group

    def redundancy(self, residuals: np.ndarray) -> np.ndarray:
        unweighted = residuals[: len(self.weighting)] * self.weighting
        return self.with_priors(self.misfit.measurements.redundancy(unweighted), 1.0)

    def residuals(self, vectors: np.ndarray) -> np.ndarray:
        rows = []
        for vector in vectors:
            of_priors, _ = self.misfit.unknowns.prior_residuals(vector)
            is_possible = np.isfinite(of_priors).all() and self.failures_left > 0
            trial = (
                self.misfit.try_evaluate(vector.copy(), self.nearest(vector))
                if is_possible
                else None
            )
            self.trials[vector.tobytes()] = trial
            if is_possible and not trial:
                self.failures_left -= 1
            rows.append(
                np.append(trial.residuals / self.weighting, of_priors) if trial else self.failed
            )
        return np.array(rows)

    def nearest(self, vector: np.ndarray) -> Evaluation:
        """Return the accepted point, or a trial that lies closer, as one before a bend does."""
        if not self.jacobian.size:
            return self.accepted
        known = [self.accepted, *filter(None, self.trials.values())]
        effects = np.linalg.norm(self.jacobian, axis=0)
        return min(known, key=lambda point: np.linalg.norm(effects * (point.vector - vector)))

    def linearize(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the residuals and their Jacobian. The trainer moves there if they are finite."""
        point = self.trials.get(vector.tobytes()) or self.misfit.evaluate(vector, self.accepted)
        self.trials = {}
        jacobian = self.misfit.jacobian(point)
        if np.isfinite(jacobian).all():
            self.accepted, self.jacobian = point, jacobian
        elif not self.jacobian.size:
            raise SimulationError("The model's derivatives are not finite at the start.")
        of_priors, prior_slopes = self.misfit.unknowns.prior_residuals(vector)
        slopes = np.vstack([jacobian, prior_slopes])
        slopes[: len(jacobian)] /= self.weighting[:, None]
        return np.append(point.residuals / self.weighting, of_priors), slopes

    def differentiable(self, vector: torch.Tensor) -> torch.Tensor:
        try:
            residuals = self.misfit.differentiable(vector, self.accepted)
        except SimulationError:
            if not self.has_begun:
                raise
            return torch.from_numpy(self.failed)  # Adam then goes back, with shorter steps
        self.has_begun = True
        return residuals / torch.from_numpy(self.weighting)

    def outcome(self, fit: Fit) -> Trained:
        """Return the result, with the measurements' residuals alone and in their own units."""
        if not np.array_equal(fit.parameters, self.accepted.vector):  # an earlier state was best
            self.linearize(fit.parameters)
        n = len(self.weighting)
        fit = replace(
            fit,
            residuals=fit.residuals[:n] * self.weighting,
            leverages=fit.leverages[:n],
            noise=fit.noise[:-1] if self.n_priors else fit.noise,
            log_evidence=fit.log_evidence - np.log(self.weighting).sum(),
        )
        return Trained(self.misfit, fit, self.accepted, self.jacobian)
