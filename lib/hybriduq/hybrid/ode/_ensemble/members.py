"""Networks that are trained side by side, each without one fold, and stopped together."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import joblib
import numpy as np
import pandas as pd
from tqdm import tqdm

from hybriduq.hybrid.ode._ensemble.folds import Fold
from hybriduq.hybrid.ode._ensemble.regularisation_path import RegularisationPath
from hybriduq.hybrid.ode._ensemble.stopping import Score, StoppingRule
from hybriduq.hybrid.ode._ensemble.white_box import WhiteBox
from hybriduq.hybrid.ode._ensemble.white_box_prior import WhiteBoxPrior
from hybriduq.hybrid.ode._solve import SimulationError
from hybriduq.hybrid.ode.estimation.misfit import Evaluation, Misfit
from hybriduq.hybrid.ode.estimation.training_run import TrainingRun
from hybriduq.threads import single_threaded_torch

#: The most steps that refit the white box without a fold. It starts from its fit to all the data.
REFIT_STEPS = 3
#: The most steps that are taken with the solution pulled towards the data.
MOST_PULLED_STEPS = 12
#: Seconds before a progress bar appears.
BAR_DELAY = 2.0


@dataclass(frozen=True)
class Member:
    """A network where it was stopped.

    Attributes
    ----------
    misfit
        The hybrid with this network.
    fold
        The values that it has not seen.
    end
        The model at its vector.
    noise
        Each output's noise SD, as training had estimated it.
    white_box_errors
        The held-out residuals of the white box, fitted without the same fold.
    """

    misfit: Misfit
    fold: Fold
    end: Evaluation
    noise: np.ndarray
    white_box_errors: np.ndarray


def train_members(
    white_box: WhiteBox,
    misfits: Sequence[Misfit],
    folds: Sequence[Fold],
    noise: np.ndarray,
    *,
    max_iter: int,
    n_jobs: int,
    progress: bool,
) -> tuple[list[Member], pd.DataFrame, bool]:
    """Return the members, their mean history up to there, and whether training ended by itself.

    The history's column ``held_out`` is the logarithm of the held-out RMSE over the white box's.
    """
    # Left unset, `disable` follows the TQDM_DISABLE variable.
    silence: dict[str, Any] = {} if progress else {"disable": True}
    bar = tqdm(total=max_iter, unit="iteration", delay=BAR_DELAY, **silence)
    with bar, joblib.Parallel(n_jobs, max_nbytes=None) as parallel:
        learners = parallel(
            joblib.delayed(_Learner)(white_box, misfit, noise, fold)
            for misfit, fold in zip(misfits, folds, strict=True)
        )
        n_values = np.mean([np.sum(~fold.is_held_out) for fold in folds])
        rule = StoppingRule()
        rows: list[pd.Series] = []
        while True:
            row = pd.DataFrame([learner.row for learner in learners]).mean()
            rows.append(row)
            if rule.prefers(Score(row["held_out"], -row["log_evidence"] / n_values)):
                members, n_kept = [learner.member for learner in learners], len(rows)
            if rule.has_ended or len(rows) > max_iter:
                return members, pd.DataFrame(rows[:n_kept]), rule.has_ended
            # A lull may be only a plateau, and a leap shows what lies beyond it.
            leaps = rule.waited > 0 or len(rows) == 1
            learners = parallel(joblib.delayed(learner.advanced)(leaps) for learner in learners)
            bar.update()


class _Learner:
    """A member in training. It starts silent, from the white box refitted without its fold."""

    run: TrainingRun
    path: RegularisationPath

    @single_threaded_torch()
    @np.errstate(all="ignore")  # trial steps may overflow, and are then rejected
    def __init__(self, white_box: WhiteBox, misfit: Misfit, noise: np.ndarray, fold: Fold) -> None:
        self.noise, self.fold = noise, fold
        self.white_box_end = white_box.end
        if n_entries := len(white_box.end.vector):
            self.prior = WhiteBoxPrior.worth(0, white_box, n_entries)
            self._begin(white_box.misfit, white_box.end)
            self.path.settle(REFIT_STEPS)
            self.white_box_end = self.run.accepted

        # The white box's last entries are the learned terms, which the silent network now gives.
        network, n_entries = misfit.unknowns.network, len(misfit.unknowns.names)
        assert network is not None
        changes = self.white_box_end.vector - white_box.end.vector
        self.misfit = misfit.changed(network=network.shifted(changes[n_entries:]))
        centre = self.white_box_end.vector[:n_entries]
        self.prior = replace(WhiteBoxPrior.of_hybrid(white_box, n_entries), centre=centre)
        overdrawn = self.misfit.overdrawn()
        silent = overdrawn.evaluate(misfit.unknowns.silent(centre), near=self.white_box_end)
        self._begin(overdrawn, silent)
        self.needs_guiding = white_box.misses_a_state

    @property
    def row(self) -> dict[str, float]:
        measured = self.misfit.measurements
        error = self.fold.log_error(measured, self.run.accepted.residuals)
        baseline = self.fold.log_error(measured, self.white_box_end.residuals)
        return self.path.row | {"held_out": error - baseline}

    @property
    def member(self) -> Member:
        errors = self.white_box_end.residuals[self.fold.is_held_out]
        noise = self.path.objective.noise
        return Member(self.misfit, self.fold, self.run.accepted, noise, errors)

    @single_threaded_torch()
    @np.errstate(all="ignore")
    def advanced(self, leaps: bool) -> Self:
        """Take one iteration. The learner is returned, since a worker has only a copy of it."""
        if self.needs_guiding:
            self.needs_guiding = False
            unguided = self.run, self.path
            with suppress(SimulationError):
                self._guide()
                return self
            self.run, self.path = unguided
        if leaps:
            self.path.leap()
        self.path.step()
        return self

    def _guide(self) -> None:
        """Take the first steps with the solution pulled towards the data.

        A solution that is far from the data shows the network the wrong states, and a cycle that
        is out of phase is best fitted by its mean. Pulling avoids both of these false minima.
        """
        free = self.run.misfit
        pulled = free.pulled(self.fold.is_held_out)
        self._begin(pulled, pulled.evaluate(self.run.accepted.vector))
        self.path.leap()
        for _ in range(MOST_PULLED_STEPS):
            self.path.step()
            if self.path.has_slowed:
                break
        self._begin(free, free.evaluate(self.run.accepted.vector), self.path.objective.alpha)

    def _begin(self, misfit: Misfit, start: Evaluation, alpha: float | None = None) -> None:
        self.run = TrainingRun(misfit, start)
        problem = self.prior.applied(self.run.problem(self.noise), ~self.fold.is_held_out)
        self.path = RegularisationPath(problem, alpha)
