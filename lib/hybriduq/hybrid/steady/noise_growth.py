"""Bands for a steady-state model whose errors grow with the value, as an assay's often do."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hybriduq.hybrid.noise import LinearisedFit, relative_noise


@dataclass(frozen=True)
class NoiseGrowth:
    """The variance at a value y, over the mean variance: absolute² + (relative · y)².

    The defaults are noise that does not grow. The fields' names are keys of saved files.

    Attributes
    ----------
    absolute
        The part that every value has.
    relative
        The part that grows, in one over y's units.
    least_value
        The least size of a fitted value. The data do not show that the noise falls below it.
    usual_variance
        The mean variance that the model states for its training rows.
    """

    absolute: float = 1.0
    relative: float = 0.0
    least_value: float = 0.0
    usual_variance: float = 0.0

    @classmethod
    def of(
        cls,
        predicted: np.ndarray,
        errors: np.ndarray,
        variance: np.ndarray,
        rows_per_sample: float = 1.0,
    ) -> Self:
        """Test whether one output's errors grow with its predictions, and estimate by how much.

        Parameters
        ----------
        predicted
            The prediction of each training row, ``(n,)``.
        errors
            Its held-out error.
        variance
            The variance that the model states for that error.
        rows_per_sample
            How many rows are worth one independent measurement.
        """
        if not (errors.any() and variance.all()):
            return cls()
        scores = errors * np.sqrt(variance.mean() / variance)
        n = len(scores)
        fit = LinearisedFit(
            values=predicted - scores,
            residuals=scores,
            output=np.zeros(n, int),
            slopes=np.empty((n, 0)),  # nothing is refitted
            spare=np.ones(n),
        )
        found = relative_noise(fit, rows_per_sample)
        if found is None:
            return cls()
        mean_sd = np.sqrt(np.mean(found[0].sd(predicted) ** 2))
        return cls(
            absolute=found[0].absolute / mean_sd,
            relative=found[0].relative / mean_sd,
            least_value=np.abs(predicted).min(),
            usual_variance=variance.mean(),
        )

    def ratio(self, predicted: np.ndarray) -> np.ndarray:
        """Return the variance at each prediction, over the mean variance."""
        size = np.maximum(np.abs(predicted), self.least_value)
        return self.absolute**2 + (self.relative * size) ** 2

    def apply(self, variance: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Rescale the usual part of a variance. What comes from a lack of data stays as it is."""
        return variance + (self.ratio(predicted) - 1) * np.minimum(variance, self.usual_variance)


def growths_of(
    predicted: np.ndarray,
    measured: np.ndarray,
    model_sd: np.ndarray,
    noise: np.ndarray,
    samples: np.ndarray,
) -> list[NoiseGrowth]:
    """Return each output's growth, from a network's fit to the ``measured`` values ``(n, m)``.

    A row's leverage is about h = model_sd² / variance, and its held-out error is e / (1 - h).
    """
    variance = model_sd**2 + noise**2
    errors = (predicted - measured) * variance / np.where(noise > 0, noise**2, np.inf)
    rows_per_sample = len(samples) / (samples.max() + 1)
    columns = zip(predicted.T, errors.T, variance.T, strict=True)
    return [NoiseGrowth.of(*column, rows_per_sample) for column in columns]


def grown_sd(growths: list[NoiseGrowth], variance: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the SD ``(n, m)`` of predictions whose ``variance`` is that of constant noise."""
    columns = zip(growths, variance.T, predicted.T, strict=True)
    return np.sqrt(np.column_stack([growth.apply(*column) for growth, *column in columns]))
