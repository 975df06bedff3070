"""The signs that a descent has ended at a false minimum."""

import numpy as np
from scipy import special

from hybriduq.hybrid.ode.data.measurements import SIGNIFICANT, TINY
from hybriduq.hybrid.ode.estimation.training_run import Trained

# Each share is of the spread of an output's measured values.
HOPELESS = 0.7  # the share left unexplained in every output
POOR = 0.1  # the share left unexplained in one output, if the residuals follow a pattern
EXACT = 0.01  # the share below which it no longer matters where a descent ends
IDLE = 1e-3  # the share by which doubling a parameter changes the model, on a plateau
#: A few values cannot show a significant correlation, so this one is enough for a pattern.
CORRELATED = 0.4
#: Residuals agree with the noise that was given, unless their χ² lies in a tail of this size.
UNLIKELY = 1e-3
#: A descent is stuck if a further step promises this gain in log likelihood.
PROMISED_GAIN = 0.1


def is_hopeless(trained: Trained) -> bool:
    """Whether the fit explains next to nothing of any output."""
    measured = trained.misfit.measurements
    is_unexplained = measured.rms(trained.fit.residuals) > HOPELESS * measured.spread
    has_varied = measured.spread > 0
    return bool(has_varied.any() and is_unexplained[has_varied].all())


def has_pattern(trained: Trained, noise: np.ndarray | None) -> bool:
    """Whether the residuals are large and autocorrelated, and not just the given ``noise``."""
    measured, residuals = trained.misfit.measurements, trained.fit.residuals
    if noise is not None and np.isfinite(noise).all():
        chi_square = np.sum((residuals / trained.residual_sd) ** 2)
        freedom = max(np.sum(1 - trained.fit.leverages), 1)
        if UNLIKELY < special.chdtr(freedom, chi_square) < 1 - UNLIKELY:
            return False

    # An unweighted fit need not follow its small columns.
    yardstick = measured.spread.max() if noise is None else measured.spread
    is_large = (measured.rms(residuals) > POOR * yardstick) & (measured.spread > 0)
    if not is_large.any():
        return False

    # Neighbours from two experiments count too, since each may have just one row.
    residuals = residuals / measured.weighting
    products = residuals[1:] * residuals[:-1] * (np.diff(measured.output) == 0)
    correlations = measured.mean(np.append(products, 0)) / measured.mean(residuals**2).clip(TINY)
    correlations, counts = correlations[is_large], measured.counts[is_large]
    is_significant = correlations > SIGNIFICANT / np.sqrt(counts)
    return bool(is_significant.any() or np.average(correlations, weights=counts) > CORRELATED)


def is_stuck(trained: Trained) -> bool:
    """Whether the descent ended on a slope: at a kink, or with a parameter shrunk to nothing.

    The gain is that of a Gauss-Newton step, damped so that it changes no value by much more than
    its size. An undamped step would also promise a gain in a valley that runs to infinity.
    """
    fit, unknowns = trained.fit, trained.misfit.unknowns
    # The residuals set the unit, in case the given noise is far off.
    sd = trained.residual_sd * np.sqrt(np.mean((fit.residuals / trained.residual_sd) ** 2))
    sd = np.maximum(sd, EXACT * _spreads(trained))
    residuals, jacobian = fit.residuals / sd, trained.jacobian / sd[:, None]

    # A value may shrink by itself, or grow back to its guess. A bound or a prior holds it.
    values, downhill = fit.parameters, -residuals @ jacobian
    guessed = np.array([unknowns.scales.get(name, 0.0) for name in unknowns.names])
    sizes = np.maximum(np.abs(values), guessed * (downhill * values >= 0))
    lower, upper = unknowns.limits
    sizes = np.minimum(sizes, np.where(downhill > 0, upper - values, values - lower))
    sizes[list(unknowns.priors)] = 0

    slopes = jacobian * sizes
    gradient = residuals @ slopes
    step = np.linalg.lstsq(slopes.T @ slopes + np.eye(len(gradient)), gradient)[0]
    return bool(gradient @ step / 2 > PROMISED_GAIN)


def idle_parameters(trained: Trained) -> np.ndarray:
    """Return which unknowns are parameters that have lost their effect, of shape ``(m,)``."""
    effects = np.abs(trained.jacobian * trained.fit.parameters) / _spreads(trained)[:, None]
    is_idle = effects.max(axis=0) < IDLE
    is_idle[: trained.misfit.unknowns.initial_entries.size] = False
    return is_idle


def _spreads(trained: Trained) -> np.ndarray:
    """Return the spread of each value's output. An output that never varied does not count."""
    measured = trained.misfit.measurements
    return np.where(measured.spread > 0, measured.spread, np.inf)[measured.output]
