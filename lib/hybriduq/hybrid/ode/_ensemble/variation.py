"""How much runs differ from one another, as the held-out errors show it.

Runs differ, and the model misses effects that no feature explains. So each parameter, and each
network output's offset and gain, gets a random change for the length of a run. If change j has the
variance v_j and moves the held-out value i by e_ij, then that value's error has the variance

    expected_i + Σ_j e_ij² v_j,

where the first term is what noise and the fit's own uncertainty explain. The v_j are the ones under
which the held-out errors are likeliest.
"""

import numpy as np

from hybriduq.hybrid.ode._ensemble.folds import N_BLOCKS
from hybriduq.hybrid.ode._ensemble.held_out import HeldOut
from hybriduq.hybrid.ode.data.measurements import TINY
from hybriduq.hybrid.ode.estimation.run_to_run import student_factor
from hybriduq.hybrid.ode.estimation.training_run import Trained
from hybriduq.hybrid.ode.learned.committee import Committee

#: The held-out errors are taken as Student's t with these degrees of freedom, so that a few
#: outliers do not set the variances.
FREEDOM = 8
#: The model is taken to vary if that raises the log likelihood of the held-out errors by this much.
SIGNIFICANT_GAIN = 3.0
#: The variances start equal in effect, and are updated this many times. Many more updates would
#: lay all the blame on one change, which a few runs cannot justify.
ROUNDS = 10
#: A change's SD is at most this share of the quantity, so that 95% of runs keep its sign. Without a
#: limit, a quantity that the held-out values hardly feel could be blamed for any error.
MOST_CHANGE = 0.5


def variation_between_runs(
    trained: Trained, committee: Committee, held_out: HeldOut, expected: np.ndarray
) -> np.ndarray:
    """Return, as columns, the change of the fitted vector for one SD of each random change."""
    changes = _possible_changes(trained, committee)
    effects = (held_out.slopes @ changes) ** 2
    squares = held_out.errors**2
    # A densely logged output must not decide for the sparse ones.
    measured = trained.misfit.measurements
    weights = 1 / measured.redundancy(trained.end.residuals)[measured.output[held_out.positions]]
    variances = _likeliest_variances(squares, weights, expected, effects)

    # Variances from a few samples are themselves uncertain, so they get Student's factor.
    if held_out.folds[0].is_whole:
        # The textbook's E - 1 would widen the band of two runs 6.5-fold. The changes are not only
        # those between runs, and E + 1 was chosen on the benchmark's cases.
        freedom = len(trained.misfit.experiments) + 1
    else:
        # Real runs always differ. Within one record, the held-out errors have to show that much.
        freedom = N_BLOCKS
        with_changes = _log_likelihood(squares, expected + effects @ variances)
        variances *= with_changes - _log_likelihood(squares, expected) > SIGNIFICANT_GAIN
    sd = np.minimum(np.sqrt(variances) * student_factor(freedom), MOST_CHANGE)
    return (changes * sd)[:, sd > 0]


def _possible_changes(trained: Trained, committee: Committee) -> np.ndarray:
    """Return, as columns, changes by their own size: of parameters, and outputs' offsets and gains.

    An offset's size is one unit of the network's output.
    """
    unknowns, vector = trained.misfit.unknowns, trained.end.vector
    first_weight = len(unknowns.names)

    def change(entries: int | np.ndarray, amounts: float | np.ndarray) -> np.ndarray:
        column = np.zeros(len(vector))
        column[entries] = amounts
        return column

    changes = [change(i, abs(vector[i])) for i in range(unknowns.n_initial, first_weight)]
    for column, entry_of_b in zip(committee.columns, committee.entries_of_b, strict=True):
        own = first_weight + np.arange(column.start, column.stop)
        offset, gain = change(first_weight + entry_of_b, 1.0), change(own, vector[own])
        changes += [offset, gain]
    return np.transpose(changes)


def _log_likelihood(squares: np.ndarray, variance: np.ndarray) -> float:
    """Return that of Student's t for errors with these squares, up to a constant."""
    tails = (FREEDOM + 1) * np.log1p(squares / (FREEDOM * variance))
    return -np.sum(np.log(variance) + tails) / 2


def _likeliest_variances(
    squares: np.ndarray, weights: np.ndarray, expected: np.ndarray, effects: np.ndarray
) -> np.ndarray:
    """Return v ≥ 0 for which ``expected + effects @ v`` explains the weighted squares best."""
    # Each change starts out as large as the errors.
    mean_effect = (effects / (expected + squares)[:, None]).sum(axis=0) / max(len(squares), 1)
    variances = np.where(mean_effect > TINY, 1 / mean_effect.clip(min=TINY), 0) / len(mean_effect)
    for _ in range(ROUNDS):
        # The log likelihood's slope by v is (upwards - downwards) / 2, so their ratio tends to 1.
        variance = expected + effects @ variances
        surprise = (FREEDOM + 1) * squares / (FREEDOM * variance + squares)
        upwards = (weights * surprise / variance) @ effects
        downwards = (weights / variance) @ effects
        variances *= np.sqrt(upwards / downwards.clip(min=TINY))
        variances = variances.clip(max=MOST_CHANGE**2)
    return variances
