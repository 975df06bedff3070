"""What `BayesianMLP` and `SerialHybrid` add to the trainer: starts, replicates and error bars."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from hybriduq.hybrid.curvature import weight_posterior
from hybriduq.hybrid.network import Network
from hybriduq.hybrid.objective import LEAST_NOISE
from hybriduq.hybrid.problem import Fit, Problem
from hybriduq.hybrid.steady.replicates import WELL_REPLICATED, sample_means
from hybriduq.hybrid.training import levenberg_marquardt

#: The gain of the starting weights and the trainer's ``first_noise``, for each start. The bold
#: start finds weak, wiggly signals. The gentler ones do not mistake noise for such a signal.
STARTS = ((1.5, 0.05), (0.3, 0.3), (0.1, 1.0))
#: Beyond this many measured values the starts agree, and the first is enough.
MANY_VALUES = 500
#: A network with fewer effective weights than this has found next to nothing.
FEW_WEIGHTS = 3
#: Replicates count as independent unless the log evidence for a shared error is higher by this:
#: odds of 150 to 1. A few means alone give little evidence of a signal, however precise they are.
STRONG_EVIDENCE = 5
#: Error bars are computed for so few rows at a time that their Jacobian has this many entries.
BATCH_ENTRIES = 2_000_000


def output_groups(y: np.ndarray) -> np.ndarray:
    """Return the output to which each entry of ``y.ravel()`` belongs, for ``y (n, m)``."""
    n_rows, n_outputs = y.shape
    return np.tile(np.arange(n_outputs), n_rows)


def regression_problem(
    network: Network, x: np.ndarray, y: np.ndarray, noise_floor: ArrayLike = 0.0
) -> Problem:
    """Describe the fit of ``network`` to scaled ``x (n, d)`` and ``y (n, m)``."""

    def residuals(batch: np.ndarray) -> np.ndarray:
        return (network(batch, x) - y).reshape(len(batch), y.size)

    def linearize(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs, by_weights, _ = network.linearize(weights, x)
        return (outputs - y).ravel(), by_weights.reshape(y.size, network.n_weights)

    return Problem(
        start=np.zeros(network.n_weights),
        residuals=residuals,
        linearize=linearize,
        groups=output_groups(y),
        noise_floor=noise_floor,
    )


def best_of_starts(
    problem: Problem, network: Network, rng: np.random.Generator, max_iter: int
) -> Fit:
    """Train ``network`` from several random starts, and return the fit of highest evidence."""
    n_values = 0 if problem.groups is None else len(problem.groups)
    one_is_enough = n_values > MANY_VALUES or not network.hidden
    # The logistic function of 2z has the shape of tanh(z).
    steepness = 2 if network.activation == "sigmoid" else 1
    fits = []
    for gain, first_noise in STARTS[:1] if one_is_enough else STARTS:
        problem = replace(problem, start=network.initial(rng, gain=steepness * gain))
        fits.append(levenberg_marquardt(problem, max_iter=max_iter, first_noise=first_noise))
    return max(fits, key=lambda fit: fit.log_evidence)


def train_on_sample_means(
    train: Callable[[Problem], Fit], problem: Problem, y: np.ndarray, samples: np.ndarray
) -> Fit:
    """Fit the means of replicate rows, and let the evidence say whether the rows share an error.

    Repeat injections of one sample share its error, so their scatter says little about the noise
    of their mean, which has to be estimated. Independent repeats of an experiment do give that
    noise, and knowing it lets the network follow a few well-measured means closely.

    Parameters
    ----------
    train
        Maps a problem to its fit.
    problem
        The fit to each sample's mean.
    y
        The outputs of all rows, of shape ``(n, m)``, in the units of the problem's residuals.
    samples
        The sample that each row measures, of shape ``(n,)``.
    """
    fit = train(problem)
    sigma = _noise_of_means(y, samples, problem.noise_floor)
    if not np.isnan(sigma).all():
        independent = train(replace(problem, sigma=sigma))
        evidence_for_shared = fit.log_evidence - independent.log_evidence
        fit = fit if evidence_for_shared > STRONG_EVIDENCE else independent
    return _allow_for_weaker_prior(problem, fit)


def _noise_of_means(y: np.ndarray, samples: np.ndarray, floor: ArrayLike) -> np.ndarray:
    """Return each output's SD of a mean of independent repeats, or NaN if they do not show it."""
    counts = np.bincount(samples)
    if counts.mean() < WELL_REPLICATED:
        return np.full(y.shape[1], np.nan)
    deviations = y - sample_means(y, samples)[samples]
    variance_of_row = np.sum(deviations**2, axis=0) / np.sum(counts - 1)
    sd_of_mean = np.sqrt(variance_of_row * np.mean(1 / counts))
    scatters = sd_of_mean > LEAST_NOISE  # copies of a row say nothing of the noise
    return np.where(scatters, np.maximum(sd_of_mean, floor), np.nan)


def _allow_for_weaker_prior(problem: Problem, fit: Fit) -> Fit:
    """Widen the posterior of a network that found next to nothing, by `weight_posterior`."""
    if fit.gamma >= FEW_WEIGHTS or problem.linearize is None:
        return fit
    noise = fit.noise[problem.groups]
    _, jacobian = problem.linearize(fit.parameters)
    root, _ = weight_posterior(
        jacobian / noise[:, None], fit.residuals / noise, fit.parameters, prior=2 * fit.alpha
    )
    return replace(fit, root=root)


def posterior_std(
    fit: Fit, jacobian_at: Callable[[np.ndarray], np.ndarray], x: np.ndarray
) -> np.ndarray:
    """Return the SD, of shape ``(n, m)``, that the weights' uncertainty gives a prediction.

    Parameters
    ----------
    fit
        The trained weights and their covariance C. The variance of a prediction is j'Cj.
    jacobian_at
        Maps rows of ``x`` to the prediction's derivatives j by the weights, ``(n_rows, m, K)``.
    x
        The inputs, of shape ``(n, d)``.
    """
    batch_size = 1 + BATCH_ENTRIES // (len(fit.parameters) * len(fit.noise))
    batches = np.split(x, range(batch_size, len(x), batch_size))
    return np.sqrt(np.vstack([fit.variance(jacobian_at(rows)) for rows in batches]))
