"""The weights of a fit without a network: whether its columns need any, and relative noise.

Ordinary least squares is the default, since published estimates are mostly defined by it. But it
follows the column with the largest numbers, such as a temperature beside a concentration. So the
columns are weighted if their noise clearly differs, and if that costs real precision.
"""

from dataclasses import replace

import numpy as np

from hybriduq.covariance import best_response, column_space
from hybriduq.hybrid.noise import ColumnNoise, differ_in_noise, refitted_noise
from hybriduq.hybrid.ode.data.measurements import SOLVER_ERROR
from hybriduq.hybrid.ode.estimation.training_run import Trained, train_further
from hybriduq.hybrid.ode.inference.laplace import LEAST_SINGULAR_VALUE, varying_noise

#: A column's noise is judged if it has this many more values than the fit spends on it.
LEAST_FREEDOM = 2
#: Columns whose RMSEs lie within this factor need no closer look.
ALIKE = 1.5
#: Columns differ a lot if one scatters this many times as much as another from row to row.
LARGE_RATIO = 4.0
#: Weights are worth having if they shrink a standard error by this factor.
WORTHWHILE_GAIN = 2.0
#: Weights have spoiled the fit of a column if they raise its RMSE by this factor.
SPOILED = 1.5
#: Relative noise depends on the fitted values, so its weights are renewed this many times.
REWEIGHTINGS = 2


def needed_weights(unweighted: Trained) -> np.ndarray | None:
    """Return the ``noise`` of `TrainingRun.problem` for a weighted fit, if one is needed.

    A column with too few values keeps the pooled noise. With its own, the fit could pass through
    those values, and take them for exact.
    """
    fit, measured = unweighted.fit, unweighted.misfit.measurements
    freedom = _freedom(unweighted)
    least_noise = SOLVER_ERROR * measured.rms(measured.values)
    rmse = measured.rms(fit.residuals)
    is_judged = (freedom >= LEAST_FREEDOM) & (rmse > least_noise)
    if is_judged.sum() < 2 or rmse[is_judged].max() < ALIKE * rmse[is_judged].min():
        return None

    rows = is_judged[measured.output]
    _, output = np.unique(measured.output[rows], return_inverse=True)
    basis = column_space(unweighted.jacobian[rows], LEAST_SINGULAR_VALUE)
    noise = refitted_noise(measured.values[rows], fit.residuals[rows], output, basis)
    noise = np.maximum(noise, least_noise[is_judged])
    if not (basis.size and differ_in_noise(noise**2, freedom[is_judged])):
        return None

    # A column that the model misses has large residuals too, but they change slowly.
    sd = noise[output, None]
    before = fit.residuals[rows, None]
    after = before + basis @ best_response(basis / sd, before / sd, least_singular_value=0.0)
    scatter = [np.abs(np.diff(after[output == i, 0])).mean() for i in range(len(noise))]
    if max(scatter) < LARGE_RATIO * min(scatter):
        return None

    # Along the basis B, the covariance is B'S²B without weights, and (B'S⁻²B)⁻¹ with them.
    without, precision_with = basis.T @ (basis * sd**2), basis.T @ (basis / sd**2)
    gain = np.sqrt(np.linalg.eigvals(without @ precision_with).real.max())
    if gain < WORTHWHILE_GAIN:
        return None
    return np.where(freedom >= LEAST_FREEDOM, np.nan, fit.noise)


def columns_disagree(unweighted: Trained, weighted: Trained) -> bool:
    """Whether weights have spoiled the fit of a column, as they do if the model is wrong.

    Where a column's residuals are noise, its RMSE is about that noise in either fit.
    """
    fit, measured = unweighted.fit, unweighted.misfit.measurements
    freedom = _freedom(unweighted)
    squares = np.bincount(measured.output, fit.residuals**2)
    noise = np.sqrt(squares / freedom.clip(min=LEAST_FREEDOM))
    is_spoiled = measured.rms(weighted.fit.residuals) > SPOILED * noise
    return bool(np.any(is_spoiled & (freedom >= LEAST_FREEDOM)))


def weigh_relative_noise(trained: Trained, noise: np.ndarray, max_iter: int) -> Trained:
    """Train on with a weight for each value, if the estimated noise grows with the values."""
    for _ in range(REWEIGHTINGS):
        parts = varying_noise(trained, is_noise_given=np.isfinite(noise))
        if not parts:
            break
        measured = trained.misfit.measurements
        every_part = [parts.get(i, ColumnNoise(1.0)) for i in range(len(measured.names))]
        sd = measured.noise_sd(every_part, trained.fit.residuals)
        misfit = replace(trained.misfit, measurements=measured.weighted_by(sd))
        trained = train_further(replace(trained, misfit=misfit), noise, max_iter)
    return trained


def _freedom(trained: Trained) -> np.ndarray:
    """Return each column's number of values, less what the fit spends on them."""
    return np.bincount(trained.misfit.measurements.output, 1 - trained.fit.leverages)
