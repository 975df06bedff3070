"""Gaussian processes with a length scale for each input, for `SoftSensor`.

Measurements y at the rows X are taken as jointly normal, with covariance C = k(X, X) + σ² I. Then

    mean at x                    k(x, X) α,  with α = C⁻¹ y
    variance of a new value      k(x, x) + σ² - k(x, X) C⁻¹ k(X, x)
    mean of y_i given the rest   y_i - α_i / (C⁻¹)_ii,  with variance 1 / (C⁻¹)_ii

scikit-learn's regressor builds an (n, n, d) array for each gradient of the likelihood. Here the
gradient takes two matrix products, which makes it affordable to cross-validate the length scales.
Inputs and outputs must be standardised.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, optimize
from sklearn.model_selection import KFold


class _LogPrior(NamedTuple):
    """A normal prior on the logarithm of an SD, with the optimiser's start and bounds."""

    mean: float
    sd: float
    start: float
    bounds: tuple[float, float]


#: Weak priors for an output of SD 1: curvature probably explains most of it, a trend less, and
#: noise least. The least noise, e⁻⁸, keeps C invertible when the data are exact.
SD_PRIORS = (
    _LogPrior(mean=0, sd=2, start=0, bounds=(-6, 4)),  # the curved part
    _LogPrior(mean=-1, sd=2, start=-1, bounds=(-6, 3)),  # the trend
    _LogPrior(mean=-2, sd=3, start=-1.5, bounds=(-8, 1)),  # the noise
)
#: From a fiftieth of an input's SD to 3,000 times it, at which the input has no effect.
LOG_LENGTH_BOUNDS = (-4, 8)
#: The rate of the exponential prior on 1 / length, which switches idle inputs off.
SPARSITY = 2.5
#: The optimiser stops early, since predictions barely depend on the length scales' last digits.
OPTIMISER_OPTIONS = {"maxfun": 80, "ftol": 1e-4, "gtol": 0.1, "maxcor": 30}
#: n rows fix the noise far more sharply than anything else. So the optimiser measures its logarithm
#: in units of this over √n, which saves steps.
NOISE_UNIT = 2

#: The variance of the unknown constant: that of the standardised output.
CONSTANT_VARIANCE = 1.0
#: This share is added to C's diagonal, so that round-off cannot make C indefinite.
JITTER = 1e-11
#: Beyond this r², exp(-r² / 2) is negligible, and arithmetic on still smaller numbers is slow.
LARGEST_SQUARE = 200

#: Length scales overfit a table with few rows, or with few rows for each input, so there they are
#: cross-validated. Beyond the last limit that takes too long.
FEW_ROWS, FEW_ROWS_PER_INPUT, MOST_CROSS_VALIDATED_ROWS = 250, 10, 600
FOLDS = 5
#: Work grows with the cube of the rows. So length scales are learned from a sample, and a large
#: table is cut into blocks that each make one process.
TUNING_ROWS, BLOCK_ROWS, MOST_BLOCKS = 1000, 2000, 5
#: Rows predicted at once, which bounds the memory for k(x, X).
BATCH_ROWS = 500


@dataclass(frozen=True)
class CovarianceFunction:
    """k(a, b) = curved_sd² ρ(r) + trend_sd² u·v + 1, with u = a / lengths and v = b / lengths.

    ρ is a correlation that falls with the distance r = |u - v|. The linear trend shares the length
    scales, so an idle input leaves both terms.

    Attributes
    ----------
    lengths
        ``(d,)``: the distance along each input over which the output changes.
    curved_sd
        The size of the curved part.
    trend_sd
        The size of the trend.
    noise_sd
        The size of the measurement noise σ.
    smoothness
        Matérn's ν of ρ: 1.5, 2.5, or infinity for the squared exponential.
    """

    lengths: np.ndarray
    curved_sd: float
    trend_sd: float
    noise_sd: float
    smoothness: float

    @classmethod
    def from_logs(cls, logs: np.ndarray, smoothness: float) -> Self:
        """Take the logarithms of the d lengths and then of the three SDs, as the optimiser does."""
        lengths = np.exp(logs[: -len(SD_PRIORS)])
        curved_sd, trend_sd, noise_sd = np.exp(logs[-len(SD_PRIORS) :])
        return cls(lengths, curved_sd, trend_sd, noise_sd, smoothness)

    def logs(self) -> np.ndarray:
        """Undo `from_logs`."""
        return np.log([*self.lengths, self.curved_sd, self.trend_sd, self.noise_sd])

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return k between the rows of ``a (n, d)`` and of ``b (m, d)``, as ``(n, m)``."""
        u, v = a / self.lengths, b / self.lengths
        curved, _ = self._curved(u, v)
        return self._with_trend(curved, u, v)

    def prior_variance(self, x: np.ndarray) -> np.ndarray:
        """Return k(x, x) + σ² for each row."""
        trend = self.trend_sd**2 * np.sum((x / self.lengths) ** 2, axis=1)
        return self.curved_sd**2 + trend + CONSTANT_VARIANCE + self.noise_sd**2

    def whitening(self, x: np.ndarray) -> np.ndarray:
        """Return the triangular A with A'A = C⁻¹, for measurements at the rows ``x``."""
        inverse_factor, _ = linalg.lapack.dtrtri(self._factor(self(x, x)), lower=True)
        return inverse_factor

    def negative_log_likelihood(self, x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
        """Return L = (y'α + ln det C) / 2, and its gradient in the order of `from_logs`.

        For any parameter θ, dL/dθ = ½ Σ_ij W_ij dC_ij/dθ, with W = C⁻¹ - αα'.
        """
        u = x / self.lengths
        curved, falloff = self._curved(u, u)
        factor = self._factor(self._with_trend(curved, u, u))
        log_determinant = 2 * np.log(factor.diagonal()).sum()
        lower_half, _ = linalg.lapack.dpotri(factor, lower=True, overwrite_c=True)
        W = lower_half + lower_half.T  # so far C⁻¹, but with its diagonal doubled
        np.fill_diagonal(W, lower_half.diagonal())
        alpha = W @ y
        value = (y @ alpha + log_determinant) / 2
        W -= np.outer(alpha, alpha)

        # A term that is proportional to sd² has twice itself as its derivative by ln sd.
        trend_by_input = self.trend_sd**2 * (u * (W @ u)).sum(axis=0)
        by_sds = [np.vdot(W, curved), trend_by_input.sum(), self.noise_sd**2 * W.trace()]

        # By the ln length of one input, dC_ij = falloff_ij (u_i - u_j)² - 2 trend_sd² u_i u_j.
        # With the square multiplied out, the sums for all inputs become matrix products.
        W *= falloff
        from_squares = W.sum(axis=0) @ u**2
        from_products = (u * (W @ u)).sum(axis=0)
        return value, np.concatenate([from_squares - from_products - trend_by_input, by_sds])

    def _curved(self, u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the curved term, and its falloff -(1/r) d/dr."""
        r_squared = -2 * u @ v.T
        r_squared += (u**2).sum(axis=1)[:, None]
        r_squared += (v**2).sum(axis=1)
        np.maximum(r_squared, 0, out=r_squared)

        if self.smoothness == np.inf:  # ρ = exp(-r² / 2)
            curved = self.curved_sd**2 * np.exp(-np.minimum(r_squared, LARGEST_SQUARE) / 2)
            return curved, curved
        s = np.sqrt(2 * self.smoothness * r_squared)
        decay = np.exp(2 * np.log(self.curved_sd) - s)
        first_terms = (1 + s) * decay
        if self.smoothness == 1.5:  # ρ = (1 + s) exp(-s)
            return first_terms, 3 * decay
        curved = first_terms + 5 / 3 * r_squared * decay  # ρ = (1 + s + 5 r² / 3) exp(-s)
        return curved, 5 / 3 * first_terms

    def _with_trend(self, curved: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Return k, which is the curved term plus the trend and the constant."""
        k = self.trend_sd**2 * u @ v.T
        k += curved
        k += CONSTANT_VARIANCE
        return k

    def _factor(self, k: np.ndarray) -> np.ndarray:
        """Add the noise to ``k``, which makes it C, and overwrite it with C's Cholesky factor."""
        np.fill_diagonal(k, (1 + JITTER) * k.diagonal() + self.noise_sd**2)
        # The transpose is the same matrix, in the layout that LAPACK takes without a copy.
        factor, failure = linalg.lapack.dpotrf(k.T, lower=True, overwrite_a=True)
        if failure:
            raise linalg.LinAlgError("The covariance of the rows is not positive definite.")
        return factor


def most_probable_covariance(
    x: np.ndarray, y: np.ndarray, smoothness: float, near: CovarianceFunction | None = None
) -> CovarianceFunction:
    """Return the length scales and SDs that maximise likelihood times prior.

    The search starts from those of ``near``, if that is given.
    """
    n_inputs = x.shape[1]
    prior_mean = np.array([prior.mean for prior in SD_PRIORS])
    prior_sd = np.array([prior.sd for prior in SD_PRIORS])
    units = np.ones(n_inputs + len(SD_PRIORS))
    units[-1] = NOISE_UNIT / np.sqrt(len(y))

    def negative_log_posterior(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        logs = scaled * units
        covariance = CovarianceFunction.from_logs(logs, smoothness)
        value, gradient = covariance.negative_log_likelihood(x, y)
        length_penalties = SPARSITY / covariance.lengths
        sd_scores = (logs[n_inputs:] - prior_mean) / prior_sd
        penalty = length_penalties.sum() + sd_scores @ sd_scores / 2
        penalty_gradient = np.concatenate([-length_penalties, sd_scores / prior_sd])
        return value + penalty, (gradient + penalty_gradient) * units

    # With lengths of √d, two rows are typically at r = √2 whatever the number of inputs.
    log_lengths = np.full(n_inputs, np.log(n_inputs) / 2)
    start = np.append(log_lengths, [prior.start for prior in SD_PRIORS])
    bounds = np.array([LOG_LENGTH_BOUNDS] * n_inputs + [prior.bounds for prior in SD_PRIORS])
    optimum = optimize.minimize(
        negative_log_posterior,
        (near.logs() if near else start) / units,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds / units[:, None],
        options=OPTIMISER_OPTIONS,
    )
    return CovarianceFunction.from_logs(optimum.x * units, smoothness)


@dataclass(frozen=True)
class GaussianProcess:
    """A process that has been given measurements y at ``rows (n, d)``, with ``alpha`` = C⁻¹ y."""

    covariance: CovarianceFunction
    rows: np.ndarray
    alpha: np.ndarray

    @cached_property
    def whitening(self) -> np.ndarray:
        """A with A'A = C⁻¹. It is large, and is kept only once a variance has been asked for."""
        return self.covariance.whitening(self.rows)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return the mean at each row of ``x``."""
        means = [self.covariance(batch, self.rows) @ self.alpha for batch in _batches(x)]
        return np.concatenate(means)

    def variance(self, x: np.ndarray) -> np.ndarray:
        """Return the variance of a new measurement at each row of ``x``."""
        explained = []
        for batch in _batches(x):
            k = self.covariance(batch, self.rows)
            # As a sum of squares, k C⁻¹ k' loses far fewer digits than it does through C⁻¹.
            explained.append(np.sum((k @ self.whitening.T) ** 2, axis=1))
        variance = self.covariance.prior_variance(x) - np.concatenate(explained)
        return np.maximum(variance, self.covariance.noise_sd**2)  # only round-off takes it lower


@dataclass(frozen=True)
class ProcessAverage:
    """The average of a few Gaussian processes."""

    processes: list[GaussianProcess]

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return the mean at each row of ``x``."""
        return np.mean([process.predict(x) for process in self.processes], axis=0)

    def variance(self, x: np.ndarray) -> np.ndarray:
        """Return the variance of a new measurement at each row of ``x``."""
        return np.mean([process.variance(x) for process in self.processes], axis=0)

    def on_first_block(self) -> "ProcessAverage":
        """Return the processes of the first block. All blocks have about the same variance."""
        first_rows = self.processes[0].rows
        return ProcessAverage([p for p in self.processes if np.array_equal(p.rows, first_rows)])

    def held_out_variance(self, x: np.ndarray) -> np.ndarray:
        """Return the variance of each training row, without that row's own measurement.

        The processes must share their rows, and ``x`` must start with those rows.
        """
        precision_diagonals = np.array([np.sum(p.whitening**2, axis=0) for p in self.processes])
        own_rows = np.mean(1 / precision_diagonals, axis=0)
        return np.append(own_rows, self.variance(x[len(own_rows) :]))


def fit_processes(
    x: np.ndarray,
    y: np.ndarray,
    smoothness: float,
    *,
    with_folds: bool = True,
    near: ProcessAverage | None = None,
) -> tuple[ProcessAverage, np.ndarray]:
    """Fit processes. Return their average, and each row's prediction without its own measurement.

    Parameters
    ----------
    x
        The inputs, ``(n, d)``, with the rows in random order.
    y
        The output, ``(n,)``.
    smoothness
        Matérn's ν.
    with_folds
        Whether the length scales of a small table are cross-validated.
    near
        A fit to the same rows with another smoothness. Starting from it halves the search.
    """
    n_rows, n_inputs = x.shape
    starts = [process.covariance for process in near.processes] if near else [None] * FOLDS
    few_rows = max(FEW_ROWS, FEW_ROWS_PER_INPUT * n_inputs)
    if with_folds and n_rows <= min(few_rows, MOST_CROSS_VALIDATED_ROWS):
        return _fit_by_folds(x, y, smoothness, starts)
    return _fit_by_blocks(x, y, smoothness, starts[0])


def _fit_by_folds(
    x: np.ndarray, y: np.ndarray, smoothness: float, starts: Sequence[CovarianceFunction | None]
) -> tuple[ProcessAverage, np.ndarray]:
    """Predict each row from all the others, with length scales that were learned without it."""
    processes, held_out = [], np.empty(len(y))
    for (kept, held), start in zip(KFold(FOLDS).split(x), starts, strict=True):
        covariance = most_probable_covariance(x[kept], y[kept], smoothness, start)
        process, from_other_rows, _ = condition(covariance, x, y)
        processes.append(process)
        held_out[held] = from_other_rows[held]
    return ProcessAverage(processes), held_out


def _fit_by_blocks(
    x: np.ndarray, y: np.ndarray, smoothness: float, start: CovarianceFunction | None
) -> tuple[ProcessAverage, np.ndarray]:
    """Learn one set of length scales, and make a process from each block of rows."""
    covariance = most_probable_covariance(x[:TUNING_ROWS], y[:TUNING_ROWS], smoothness, start)
    n_used = min(len(y), MOST_BLOCKS * BLOCK_ROWS)
    processes, held_out = [], []
    for block in np.array_split(np.arange(n_used), ceil(n_used / BLOCK_ROWS)):
        process, from_other_rows, _ = condition(covariance, x[block], y[block])
        predicted = process.predict(x)
        predicted[block] = from_other_rows
        processes.append(process)
        held_out.append(predicted)
    return ProcessAverage(processes), np.mean(held_out, axis=0)


def condition(
    covariance: CovarianceFunction, x: np.ndarray, y: np.ndarray
) -> tuple[GaussianProcess, np.ndarray, np.ndarray]:
    """Return the process given ``y``, and the mean and variance of each value given the rest."""
    whitening = covariance.whitening(x)
    alpha = whitening.T @ (whitening @ y)
    variances = 1 / np.sum(whitening**2, axis=0)
    return GaussianProcess(covariance, x, alpha), y - alpha * variances, variances


def _batches(x: np.ndarray) -> list[np.ndarray]:
    return np.array_split(x, 1 + len(x) // BATCH_ROWS)
