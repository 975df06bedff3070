"""Every statistic of a surrogate, as the estimate that a method returns."""

import numpy as np

from hybriduq.uncertainty._surrogate.accuracy import NO_VARIANCE, Accuracy
from hybriduq.uncertainty._surrogate.extremes import ExpansionBounds
from hybriduq.uncertainty._surrogate.quantiles import OutputSamples
from hybriduq.uncertainty.distribution import Distribution
from hybriduq.uncertainty.emulator import Scatter
from hybriduq.uncertainty.method import Estimate, KnownBounds
from hybriduq.uncertainty.piles import find_piles
from hybriduq.uncertainty.space import Array
from hybriduq.uncertainty.statistics import interactions


def estimate_of(accuracy: Accuracy, n_blind: float, of_runs: Accuracy | None = None) -> Estimate:
    """Return the statistics of the surrogate that ``accuracy`` judges, in the outputs' units.

    If it was fitted to another surrogate, the noise is in the residuals of that one, ``of_runs``.
    """
    surrogate, expansion = accuracy.surrogate, accuracy.surrogate.physical
    noise, floor = accuracy.noise * surrogate.unit**2, accuracy.floor * surrogate.unit**2
    found = expansion.decomposition()
    found = found._replace(variance=found.variance + noise)

    residuals = np.sqrt(surrogate.squared_residuals) * surrogate.unit
    y, predicted = _runs_and_predictions(of_runs or accuracy)
    scatter = _scatter(of_runs or accuracy, predicted) if noise.any() else None
    samples = OutputSamples(expansion, surrogate.runs, residuals.max(axis=0), scatter)
    at_extremes = samples.at_extremes if surrogate.space.k else None
    # The samples include the noise, so only the fit's own error is left of their misfit.
    misfit = np.median(residuals, axis=0)
    misfit = np.where(
        noise > 0, np.minimum(misfit, np.sqrt(accuracy.error_variance * found.variance)), misfit
    )
    piles = find_piles(y, predicted)
    distribution = Distribution(
        samples, misfit, may_have_gaps=False, at_extremes=at_extremes, piles=piles
    )
    return Estimate(
        decomposition=found,
        second=interactions(expansion.terms, expansion.coefficients),
        box=ExpansionBounds(expansion, floor, noise)
        if surrogate.space.k
        else KnownBounds.without_box(found),
        constant=surrogate.constant,
        error=accuracy.error,
        n_blind=n_blind,
        distribution=distribution,
        noise=noise,
    )


def _scatter(accuracy: Accuracy, predicted: Array) -> Scatter:
    """Return the surrogate's leave-one-out residuals, scaled to the variance of the noise."""
    surrogate = accuracy.surrogate
    white = surrogate.of_mean_layer(lambda posterior: posterior.white_residuals)
    residuals = white * np.sqrt(accuracy.noise / np.mean(white**2, axis=0).clip(NO_VARIANCE))
    return Scatter(predicted, residuals * surrogate.unit)


def _runs_and_predictions(accuracy: Accuracy) -> tuple[Array, Array]:
    """Return the outputs at each point, over all members, and their leave-one-out predictions."""
    surrogate = accuracy.surrogate
    left_out = surrogate.of_mean_layer(lambda posterior: posterior.left_out)
    y = surrogate.runs.reshape(surrogate.n_points, -1, len(surrogate.unit)).mean(axis=1)
    return y, y - left_out * surrogate.unit
