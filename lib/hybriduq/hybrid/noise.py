"""Noise that is absolute, relative or both, and how the residuals tell which it is.

A measurement of the true value y has the variance

    σ² = absolute² + (relative · y)².

Both parts are estimated for each output by restricted maximum likelihood, in the model linearised
at the fit. That allows for what the fitted parameters have absorbed, so the answer does not depend
on how the fit itself was weighted. The relative parts count only if they are significant.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from hybriduq.covariance import column_space

#: The ratios of the absolute part to the relative part, at a typical value, that are compared.
RATIOS = np.geomspace(1e-4, 10, 26)
#: The shares of a typical value's variance that are then absolute. The last is constant noise.
ABSOLUTE_SHARES = np.append(RATIOS**2 / (1 + RATIOS**2), 1.0)
#: Constant noise is mistaken for relative noise with this probability.
FALSE_ALARMS = 0.01
#: Columns with equal noise are mistaken for columns that differ with this probability.
SIGNIFICANCE = 1e-3
#: Estimating the noise and refitting with it alternate this many times.
ROUNDS = 5
#: It takes longer to free a precise column from the error that a noisy one has put into the fit.
ROUNDS_FOR_COLUMNS = 20
#: An output needs this many more values than the fit spends on it, for two parts to be told apart.
LEAST_FREEDOM = 4
#: A combination of parameters with a smaller singular value absorbs nothing.
LEAST_SINGULAR_VALUE = 1e-6


@dataclass(frozen=True)
class ColumnNoise:
    """The noise of one measured column.

    Attributes
    ----------
    absolute
        The SD at a value of zero, in the column's units.
    relative
        The SD of large values, as a share of the value.
    """

    absolute: float
    relative: float = 0.0

    def sd(self, values: Any, stated: Any = np.nan) -> np.ndarray:
        """Return the SD of measurements of ``values``. One that is ``stated`` takes precedence."""
        return np.where(np.isnan(stated), np.hypot(self.absolute, self.relative * values), stated)


@dataclass(frozen=True)
class LinearisedFit:
    """The n measurements of the outputs whose noise is in question, beside the fitted model.

    Attributes
    ----------
    values
        Shape ``(n,)``. The measured values.
    residuals
        Shape ``(n,)``. The model minus these.
    output
        Shape ``(n,)``. The output of each, counted from zero.
    slopes
        Shape ``(n, m)``. The residuals' derivatives by the parameters that may be refitted.
    spare
        Shape ``(n,)``. The share of each value that anything else, such as a network, left unspent.
    """

    values: np.ndarray
    residuals: np.ndarray
    output: np.ndarray
    slopes: np.ndarray
    spare: np.ndarray


def relative_noise(fit: LinearisedFit, redundancy: float) -> list[ColumnNoise] | None:
    """Return each output's noise, or None if constant noise explains the residuals as well.

    ``redundancy`` is the number of residuals that are worth one independent measurement.
    """
    _, constant_deviance = _estimate(fit, ABSOLUTE_SHARES[-1:])
    noise, deviance = _estimate(fit, ABSOLUTE_SHARES)
    statistic = max(constant_deviance - deviance, 0.0) / redundancy
    # Under constant noise, each relative part comes out as zero half of the time. So the statistic
    # is χ² with a binomial number of degrees of freedom.
    n_free = np.arange(1, len(noise) + 1)
    chances = special.binom(len(noise), n_free) / 2.0 ** len(noise)
    probability = chances @ special.chdtrc(n_free, statistic)
    return noise if probability < FALSE_ALARMS else None


def refitted_noise(
    values: np.ndarray, residuals: np.ndarray, output: np.ndarray, slopes: np.ndarray
) -> np.ndarray:
    """Return each output's constant noise, as a weighted fit would find it. See `LinearisedFit`."""
    fit = LinearisedFit(values, residuals, output, slopes, spare=np.ones(len(values)))
    noise, _ = _estimate(fit, ABSOLUTE_SHARES[-1:], ROUNDS_FOR_COLUMNS)
    return np.array([column.absolute for column in noise])


def differ_in_noise(variance: np.ndarray, freedom: np.ndarray) -> bool:
    """Whether Bartlett's test finds that these estimates of the columns' variances differ."""
    statistic = freedom @ np.log(np.average(variance, weights=freedom) / variance)
    return bool(special.chdtrc(len(variance) - 1, statistic) < SIGNIFICANCE)


def _estimate(
    fit: LinearisedFit, shares: np.ndarray, rounds: int = ROUNDS
) -> tuple[list[ColumnNoise], float]:
    """Return the likeliest noise among the absolute ``shares``, and -2 ln of its likelihood."""
    basis = column_space(fit.slopes, LEAST_SINGULAR_VALUE)
    outputs = [fit.output == output for output in range(fit.output.max() + 1)]
    floors = [_detection_noise(fit.values[own]) for own in outputs]

    residuals = fit.residuals
    leverages = np.sum(basis**2, axis=1)
    sd = np.empty(len(residuals))
    for _ in range(rounds):
        fitted = fit.values + residuals
        freedom = (fit.spare - leverages).clip(min=0)
        noise = [
            _likeliest(fitted[own], residuals[own], freedom[own], shares, floor)
            for own, floor in zip(outputs, floors, strict=True)
        ]
        for own, column in zip(outputs, noise, strict=True):
            sd[own] = column.sd(fitted[own])

        # Weighted least squares with that noise gives the next residuals.
        axes, triangle = np.linalg.qr(basis / sd[:, None])
        whitened = fit.residuals / sd
        whitened -= axes @ (whitened @ axes)
        residuals = whitened * sd
        leverages = np.sum(axes**2, axis=1)

    log_determinant = 2 * np.log(np.abs(triangle.diagonal())).sum()
    return noise, fit.spare @ np.log(sd**2) + whitened @ whitened + log_determinant


def _detection_noise(values: np.ndarray) -> float:
    """Return the error of an output's readings of zero, or 0 if no two of them follow each other.

    An assay reports what it cannot detect as exactly zero, which looks like a reading without any
    noise. The true value lies anywhere between zero and the least that the assay has reported.
    """
    is_zero = values == 0
    if is_zero.all() or not (is_zero[1:] & is_zero[:-1]).any():
        return 0.0
    detection_limit = np.abs(values[~is_zero]).min()
    return detection_limit / np.sqrt(3)  # the root mean square of a uniform value below it


def _likeliest(
    fitted: np.ndarray, residuals: np.ndarray, freedom: np.ndarray, shares: np.ndarray, floor: float
) -> ColumnNoise:
    """Return one output's noise. ``freedom`` is the share of each value left to judge it by.

    Unless the noise is constant, its absolute part is at least ``floor``.
    """
    typical = np.sqrt(np.mean(fitted**2))
    total_freedom = max(freedom.sum(), 0.5)
    if total_freedom < LEAST_FREEDOM or not typical:
        return ColumnNoise(float(np.sqrt(residuals @ residuals / total_freedom)))

    # Each row is one candidate: its variance at each value, over that at the typical value.
    shapes = shares[:, None] + (1 - shares[:, None]) * (fitted / typical) ** 2
    variances = np.sum(residuals**2 / shapes, axis=1) / total_freedom
    deviances = np.log(shapes) @ freedom + total_freedom * np.log(variances)
    deviances[(variances * shares < floor**2) & (shares < 1)] = np.inf
    best = np.argmin(deviances)
    absolute = np.sqrt(variances[best] * shares[best])
    relative = np.sqrt(variances[best] * (1 - shares[best])) / typical
    return ColumnNoise(float(absolute), float(relative))
