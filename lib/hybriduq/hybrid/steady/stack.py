"""One output of a `SoftSensor`: its weighted members, and the width of its band."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hybriduq.hybrid.steady.gaussian_process import ProcessAverage
from hybriduq.hybrid.steady.learners import ERROR_SHAPE, best_shares, error_scale, fit_members
from hybriduq.hybrid.steady.noise_growth import NoiseGrowth
from hybriduq.hybrid.steady.replicates import replicate_scatter, sample_means
from hybriduq.hybrid.steady.time_order import LaterRows, autocorrelation, is_sorted


@dataclass(frozen=True)
class Stack:
    """The weighted members for one output. Inputs and output are standardised.

    Attributes
    ----------
    members
        The fitted models that have any weight, here or in ``later``, by name.
    weights
        Each member's share, by name. The shares sum to one.
    rmse
        The root mean square of the weighted members' held-out errors.
    error_shape
        Gaussian processes whose variance says where errors are larger.
    error_scale
        The factor on their SD with which intervals cover the held-out errors.
    replicate_sd
        The scatter of one sample's rows about their mean, which a single new row has too.
    setting_offsets
        What is added at inputs that the table repeated exactly, such as the levels of a designed
        experiment: the part of the mean measured there that the members miss.
    growth
        How the errors grow with the output's distance from ``zero``.
    zero
        The standardised output that is zero in the user's units.
    later
        What changes away from the data, if the rows came in time order.
    """

    members: dict[str, Any]
    weights: dict[str, float]
    rmse: float
    error_shape: ProcessAverage
    error_scale: float
    replicate_sd: float = 0.0
    setting_offsets: dict[tuple[float, ...], float] = field(default_factory=dict)
    growth: NoiseGrowth = field(default_factory=NoiseGrowth)
    zero: float = 0.0
    later: LaterRows | None = None

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return the weighted mean of the members at each row."""
        predicted = {name: member.predict(x) for name, member in self.members.items()}
        mean = np.sum([self.weights[name] * each for name, each in predicted.items()], axis=0)
        if self.later:
            weights = self.later.weights
            later = np.sum([weights[name] * each for name, each in predicted.items()], axis=0)
            mean += self.later.share(x) * (later - mean)
        if self.setting_offsets:
            mean += [self.setting_offsets.get(tuple(row), 0.0) for row in x]
        return mean

    def std(self, x: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Return the SD of a new measurement at each row, where `predict` gave ``mean``."""
        value = mean - self.zero
        variance = self.error_scale**2 * self.growth.apply(self.error_shape.variance(x), value)
        variance += self.replicate_sd**2 * self.growth.ratio(value)
        if self.later:
            variance += self.later.variance(x)
        return np.sqrt(variance)


def fit_stack(
    x: np.ndarray, y: np.ndarray, samples: np.ndarray, zero: float, rng: np.random.Generator
) -> Stack:
    """Fit a stack to each sample's mean row, and add the scatter of replicates to its errors."""
    stack = _fit_to_means(sample_means(x, samples), sample_means(y, samples), zero, rng)
    if samples.max() + 1 == len(y):
        return stack
    residuals = y - stack.predict(x)
    replicate_sd = float(replicate_scatter(residuals, samples))
    return replace(
        stack,
        rmse=float(np.hypot(stack.rmse, replicate_sd)),
        replicate_sd=replicate_sd,
        setting_offsets=_setting_offsets(x, y, residuals, stack.rmse),
    )


def _fit_to_means(x: np.ndarray, y: np.ndarray, zero: float, rng: np.random.Generator) -> Stack:
    """Fit and weight the members, for ``x (n, d)`` and ``y (n,)`` in the table's order."""
    order = rng.permutation(len(y))  # folds and blocks are then random samples
    table_order = np.argsort(order)
    fits = fit_members(x[order], y[order], rng)
    held_out = np.column_stack([predicted for _, predicted in fits.values()])[table_order]
    shares = best_shares(held_out - y[:, None])
    predicted = held_out @ shares
    errors = predicted - y

    error_shape = fits[ERROR_SHAPE][0].on_first_block()
    variance = error_shape.held_out_variance(x[order])[table_order]
    growth = NoiseGrowth.of(predicted - zero, errors, variance)
    scores = errors / np.sqrt(growth.apply(variance, predicted - zero))

    # In a table that is sorted by its output, neighbours are alike without any drift.
    later, correlation = None, 0.0
    if not is_sorted(y):
        correlation = autocorrelation(scores[:, None])
        later = LaterRows.of(x, y, error_scale(errors, correlation), rng)

    weights = dict(zip(fits, shares, strict=True))
    used = [name for name in fits if weights[name] > 0 or (later and later.weights[name] > 0)]
    return Stack(
        members={name: fits[name][0] for name in used},
        weights=weights,
        rmse=float(np.sqrt(np.mean(errors**2))),
        error_shape=error_shape,
        error_scale=error_scale(scores, correlation),
        growth=growth,
        zero=zero,
        later=later,
    )


def _setting_offsets(
    x: np.ndarray, y: np.ndarray, residuals: np.ndarray, held_out_rmse: float
) -> dict[tuple[float, ...], float]:
    """Return the mean residual at each repeated row of inputs, less the share that is noise.

    The members are chosen to predict new settings, and may smooth over a setting's own effect. Of
    the variance of their errors, σ² / m is the noise in a mean of m rows. The rest is such effects.
    """
    settings, first_row, setting_of_row, counts = np.unique(
        x, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    only_copies = np.array_equal(y, y[first_row][setting_of_row])  # which say nothing of the noise
    if only_copies or held_out_rmse == 0:
        return {}
    means = sample_means(residuals, setting_of_row)
    noise_variance = np.sum((residuals - means[setting_of_row]) ** 2) / np.sum(counts - 1)
    noise_share = np.minimum(noise_variance / counts / held_out_rmse**2, 1)
    offsets = (1 - noise_share) * means
    repeated = counts > 1
    return dict(zip(map(tuple, settings[repeated].tolist()), offsets[repeated], strict=True))
