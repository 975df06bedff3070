"""The parts of the data that are held out in turn."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from hybriduq.hybrid.ode.data.measurements import SOLVER_ERROR, TINY, Measurements
from hybriduq.hybrid.ode.estimation.misfit import Misfit

#: A record is cut into this many blocks, of which a fold takes two that lie half a record apart.
N_BLOCKS = 10
#: If initial values are estimated, this share at the start of a record is never held out.
KEPT_START = 0.1
#: In a fold's score, an output counts by its number of held-out values, up to this many.
ENOUGH_VALUES = 5


@dataclass(frozen=True)
class Fold:
    """Which of the n measured values are held out, and whether they are whole experiments."""

    is_held_out: np.ndarray
    is_whole: bool

    def log_error(self, measured: Measurements, residuals: np.ndarray) -> float:
        """Return the logarithm of the held-out RMSE, averaged over the outputs."""
        output, n_outputs = measured.output[self.is_held_out], len(measured.names)
        counts = np.bincount(output, minlength=n_outputs)
        if not counts.any():
            return 0.0
        squares = np.bincount(output, residuals[self.is_held_out] ** 2, n_outputs)
        rmse = np.sqrt(squares / counts.clip(min=1))
        least = SOLVER_ERROR * measured.rms(measured.values) + TINY
        return float(np.average(np.log(rmse + least), weights=counts.clip(max=ENOUGH_VALUES)))


def make_folds(misfit: Misfit, n_folds: int) -> list[Fold]:
    """Hold out whole experiments. The folds that are left over hold out blocks of each record."""
    measured = misfit.measurements
    n_experiments = len(misfit.experiments)
    times = misfit.timeline.row_times[measured.row]
    block = np.empty(len(times), int)
    for experiment in range(n_experiments):
        own = measured.experiment == experiment
        distinct, rank = np.unique(times[own], return_inverse=True)
        # Without its first values, a record would say nothing of an unknown start.
        n_kept = ceil(KEPT_START * len(distinct)) if len(misfit.unknowns.free_states) else 0
        n_others = max(len(distinct) - n_kept, 1)
        block[own] = (rank - n_kept) * min(N_BLOCKS, n_others) // n_others

    folds = []
    if n_experiments > 1:
        group = np.where(block >= 0, measured.experiment % n_folds, -1)
        folds = [Fold(group == i, True) for i in range(min(n_experiments, n_folds))]
    # Shifting the pattern keeps a fold from holding out the same phase of every experiment.
    group = (block + 2 * measured.experiment + 1) % (N_BLOCKS // 2)
    for i in range(n_folds - len(folds)):
        is_held_out = (group == (i + 2) % (N_BLOCKS // 2)) & (block >= 0)
        folds.append(Fold(is_held_out & ~is_held_out.all(), False))
    return folds
