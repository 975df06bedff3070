"""A hybrid's white box: the same model with no corrections, and constants for its learned terms."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from hybriduq.hybrid.ode import _search
from hybriduq.hybrid.ode._ensemble.regularisation_path import RegularisationPath
from hybriduq.hybrid.ode._solve import SimulationError
from hybriduq.hybrid.ode.data.measurements import TINY
from hybriduq.hybrid.ode.estimation.misfit import Evaluation, Misfit
from hybriduq.hybrid.ode.estimation.training_run import TrainingRun

ITERATIONS = 20
#: An output is missed if the residuals are this share of its spread, and are not random.
MISSED = 0.7
#: A state needs this many measured values to show that its balance is right.
LEAST_VALUES = 5
#: Even then, its correction keeps this share of the unit that it would have had.
LEAST_NEED = 0.03


@dataclass(frozen=True)
class WhiteBox:
    """The fitted white box.

    Attributes
    ----------
    misfit
        The model without a network. The learned terms are the last entries of its vector.
    end
        The model at the fitted vector.
    jacobian
        The derivatives of the residuals there.
    """

    misfit: Misfit
    end: Evaluation
    jacobian: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        """The magnitude of each entry of the vector.

        That is its fitted value, unless it lies near zero. Then the first guess stands in for it,
        but no more than the change that would move the outputs by their spread.
        """
        measured = self.misfit.measurements
        spread = np.hypot(measured.spread, measured.rms(self.end.residuals)) + TINY
        effect = np.sqrt(np.mean((self.jacobian / spread[measured.output, None]) ** 2, axis=0))
        guessed = self.misfit.unknowns.usual_sizes(self.end.solution.size)
        return np.maximum(np.abs(self.end.vector), guessed / np.maximum(effect * guessed, 1))

    @property
    def misses_a_state(self) -> bool:
        """Whether it explains next to nothing of a measured state, as of an unmodelled cycle."""
        measured, residuals = self.misfit.measurements, self.end.residuals
        is_state = np.isin(measured.names, self.misfit.unknowns.spec.states)
        is_large = measured.rms(residuals) > MISSED * measured.spread
        return bool(np.any(is_state & is_large & (measured.autocorrelation(residuals) > 0)))

    def need(self, directions: np.ndarray) -> np.ndarray:
        """Return how much each correction is needed, from 0 to 1. ``directions`` has its columns.

        A correction is judged by the worst state that it changes, whose error is a share of its
        spread. A state that was not measured may be as wrong as any. Fitted parameters can hide an
        error, so the need is the square root of that share, over that of the worst correction.
        """
        measured = self.misfit.measurements
        error = measured.rms(self.end.residuals) + TINY
        shares = error / np.maximum(measured.spread, error)
        is_known = measured.counts >= LEAST_VALUES
        known = dict(compress(zip(measured.names, shares, strict=True), is_known))
        worst = max(known.values(), default=1.0)
        by_state = np.array([known.get(name, worst) for name in self.misfit.unknowns.spec.states])
        need = np.max((directions != 0) * by_state[:, None], axis=0)
        return np.sqrt(need / need.max(initial=TINY)).clip(min=LEAST_NEED)


def fit_white_box(misfit: Misfit, start: np.ndarray, noise: np.ndarray) -> WhiteBox:
    """Fit the white box, if it has anything to fit."""
    if not len(start):
        end = misfit.evaluate(start)
        return WhiteBox(misfit, end, np.empty((len(end.residuals), 0)))
    try:
        fitted = _settle(misfit, start, noise)
    except SimulationError:  # the rough fit was pulled towards the data, which can hide a blow-up
        fitted = _settle(misfit, _search.best_fit(misfit, start, noise, None).end.vector, noise)
    # A term that only drains an empty state has no effect, so a network could learn nothing there.
    is_learned = np.isin(misfit.unknowns.names, misfit.unknowns.spec.learn)
    if (is_idle := is_learned & ~fitted.jacobian.any(axis=0)).any():
        return _settle(misfit, np.where(is_idle, 0.0, fitted.end.vector), noise)
    return fitted


@np.errstate(all="ignore")  # trial steps may overflow, and are then rejected
def _settle(misfit: Misfit, start: np.ndarray, noise: np.ndarray) -> WhiteBox:
    """Fit to within a fraction of a standard error, since the network will move the optimum."""
    run = TrainingRun(misfit, misfit.evaluate(start))
    RegularisationPath(run.problem(noise)).settle(ITERATIONS)
    return WhiteBox(misfit, run.accepted, run.jacobian)
