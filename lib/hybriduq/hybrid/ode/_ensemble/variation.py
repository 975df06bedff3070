"""What the Laplace approximation of a committee leaves out, as further directions of its root.

1. The members disagree, in ways that the data cannot settle.
2. Runs differ from one another, and the model misses effects that no feature explains. So each
   parameter, and each output's offset and gain, gets a random change for the length of a run. The
   variances of these changes are the ones that explain the held-out errors best.
3. Away from the data, the physics may lack as much as the network had to supply near them.

All three are directions in the space of the fitted vector, so bands and draws share them.
"""

from dataclasses import replace

import numpy as np
from scipy import linalg

from hybriduq.hybrid.ode._ensemble.folds import N_BLOCKS
from hybriduq.hybrid.ode._ensemble.tether import Tether
from hybriduq.hybrid.ode._ensemble.trials import Trials
from hybriduq.hybrid.ode.data.measurements import TINY
from hybriduq.hybrid.ode.estimation.run_to_run import student_factor
from hybriduq.hybrid.ode.estimation.training_run import Trained
from hybriduq.hybrid.ode.inference.laplace import LaplacePosterior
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
#: Away from the data, the white box may be this many times as wrong as it is on held-out values.
MOST_IGNORANCE = 3.0
#: The size of an output is averaged over at most this many rows.
MOST_ROWS = 50


def widen(
    posterior: LaplacePosterior,
    trained: Trained,
    tether: Tether,
    members: np.ndarray,
    trials: Trials,
) -> tuple[LaplacePosterior, np.ndarray]:
    """Return the widened posterior, and the SD that it gives each held-out error.

    Parameters
    ----------
    posterior
        The Laplace approximation.
    trained
        The committee's fit to all the data.
    tether
        The prior that its mechanistic entries had.
    members
        Shape ``(n_members, K)``. The vector at which the committee equals each member.
    trials
        The held-out errors, from which the variation is learned.
    """
    n_entries, n_unknowns = len(tether.centre), len(trained.end.vector)
    # The prior is the identity for a vector in units of this root.
    weight_sd = np.eye(n_unknowns - n_entries) / np.sqrt(2 * trained.fit.alpha)
    prior_root = linalg.block_diag(np.linalg.inv(tether.matrix), weight_sd)
    slopes = trained.jacobian @ prior_root
    whitened = slopes / trained.residual_sd[:, None]

    deviations = (members - members.mean(axis=0)).T / np.sqrt(len(members) - 1)
    disagreement = prior_root @ _left_open(whitened, np.linalg.solve(prior_root, deviations))
    root = np.hstack([posterior.root, disagreement])

    signals = _signals(trained)
    ignorance = _ignorance(trained, signals, root, trials)

    # Without a fold, the model would have been less sure of it. That much is no variation.
    unsure = []
    for fold in trials.folds:
        own = slopes[fold.is_held_out].T
        unsure.append(
            np.sum(own * _left_open(whitened[~fold.is_held_out], own), axis=0).clip(min=0)
        )
    noise_sd = trained.misfit.measurements.noise_sd(posterior.noise_parts, trained.end.residuals)
    expected = noise_sd[trials.positions] ** 2 + np.concatenate(unsure)
    expected += trials.by_unknown_physics**2 @ ignorance**2

    changes = _possible_changes(trained)
    effects = (trained.jacobian[trials.positions] @ changes) ** 2
    variances = _likeliest_variances(trained, trials, expected, effects)
    root = np.hstack([root, (changes * np.sqrt(variances))[:, variances > 0]])

    # What a draw adds to a correction on average over the data, it also adds away from them. So the
    # network goes on making up for a parameter that it can imitate. A learned term is held there,
    # and does that by itself.
    entries_of_c = n_entries + np.array(_committee(trained).entries_of_c)
    corrections = slice(len(_committee(trained).learned), None)
    root[entries_of_c[corrections]] = signals[:, corrections].mean(axis=0) @ root
    root = np.hstack([root, np.eye(n_unknowns)[:, entries_of_c] * ignorance])
    return replace(posterior, root=root), np.sqrt(expected + effects @ variances)


def _committee(trained: Trained) -> Committee:
    assert isinstance(trained.misfit.unknowns.network, Committee)
    return trained.misfit.unknowns.network


def _left_open(whitened: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return (I + B'B)⁻¹ v: the part of each column v that the data, with slopes B, leave open."""
    _, singular_values, axes = np.linalg.svd(whitened, full_matrices=False)
    settled = singular_values**2 / (1 + singular_values**2)
    return vectors - axes.T @ (settled[:, None] * (axes @ vectors))


def _signals(trained: Trained) -> np.ndarray:
    """Return the map from the vector to the network's outputs, ``(n_rows, n_outputs, K)``."""
    misfit, network = trained.misfit, _committee(trained)
    equations, _, _ = misfit.unknowns.unpack(trained.end.vector)
    x = misfit.features_at_rows(trained.end)
    rows = np.unique(misfit.measurements.row)
    x = x[rows[:: len(rows) // MOST_ROWS + 1]]
    each_output = np.tile(np.eye(network.n_outputs), (len(x), 1, 1))
    by_weights = network.by_weights(equations.weights, x, each_output)
    return np.pad(by_weights, [(0, 0), (0, 0), (len(misfit.unknowns.names), 0)])


def _ignorance(
    trained: Trained, signals: np.ndarray, root: np.ndarray, trials: Trials
) -> np.ndarray:
    """Return the SD of each output's c: the largest that output was on the data, within a limit.

    Corrections can be large and cancel, so the limit is set by how wrong the white box really is.
    """
    z = signals @ trained.end.vector
    z_variance = np.array([np.sum((own @ root) ** 2, axis=1) for own in signals])
    sizes = np.sqrt(np.max(z**2, axis=0) + np.mean(z_variance, axis=0))

    # On the data, b acts as c would if the network were silent there.
    by_weights = trained.jacobian[trials.positions, len(trained.misfit.unknowns.names) :]
    effects = by_weights[:, [entry - 1 for entry in _committee(trained).entries_of_c]] * sizes
    # The columns are pooled, or one that the physics gets right would forbid any doubt of the rest.
    measured = trained.misfit.measurements
    column_size = np.hypot(measured.spread, trained.fit.noise)
    unit = column_size[measured.output[trials.positions]]
    allowed = MOST_IGNORANCE**2 * np.sum((trials.white_box_errors / unit) ** 2) / len(sizes)
    excess = np.sum((effects / unit[:, None]) ** 2, axis=0) / max(allowed, TINY)
    return sizes / np.sqrt(excess.clip(min=1))


def _possible_changes(trained: Trained) -> np.ndarray:
    """Return, as columns, changes by their own size: of parameters, and outputs' offsets and gains.

    An offset's size is one unit of the network's output.
    """
    unknowns, vector = trained.misfit.unknowns, trained.end.vector
    first_weight = len(unknowns.names)
    identity = np.eye(len(vector))
    parameters = slice(unknowns.n_initial, first_weight)
    sizes = np.maximum(np.abs(vector[parameters]), list(unknowns.scales.values()))
    changes = list(identity[parameters] * sizes[:, None])
    for column in _committee(trained).columns:
        own = identity[first_weight:][column]
        changes.append(own[-2])
        changes.append(own.sum(axis=0) * vector)
    return np.transpose(changes)


def _likeliest_variances(
    trained: Trained, trials: Trials, expected: np.ndarray, effects: np.ndarray
) -> np.ndarray:
    """Return v ≥ 0 for which ``expected + effects @ v`` explains the squared errors best."""
    squares = trials.errors**2
    # A densely logged output must not decide for the sparse ones.
    measured = trained.misfit.measurements
    weights = 1 / measured.redundancy(trained.end.residuals)[measured.output[trials.positions]]

    def log_likelihood(variance: np.ndarray) -> float:
        tails = (FREEDOM + 1) * np.log1p(squares / (FREEDOM * variance))
        return -np.sum(np.log(variance) + tails) / 2

    # Each change starts out as large as the errors, and is scaled as the likelihood pulls on it.
    mean_effect = (effects / (expected + squares)[:, None]).sum(axis=0) / max(len(squares), 1)
    variances = np.where(mean_effect > TINY, 1 / mean_effect.clip(min=TINY), 0) / len(mean_effect)
    for _ in range(ROUNDS):
        variance = expected + effects @ variances
        surprise = (FREEDOM + 1) * squares / (FREEDOM * variance + squares)
        upwards = (weights * surprise / variance) @ effects
        downwards = (weights / variance) @ effects
        variances *= np.sqrt(upwards / downwards.clip(min=TINY))
        variances = variances.clip(max=MOST_CHANGE**2)

    # Real runs always differ. Within one record, the held-out errors have to show that much.
    n_samples = len(trained.misfit.experiments) + 1
    if not trials.folds[0].is_whole:
        n_samples = N_BLOCKS
        gain = log_likelihood(expected + effects @ variances) - log_likelihood(expected)
        variances *= gain > SIGNIFICANT_GAIN
    # Variances from a few samples are themselves uncertain, so they get Student's factor.
    return (variances * student_factor(n_samples) ** 2).clip(max=MOST_CHANGE**2)
