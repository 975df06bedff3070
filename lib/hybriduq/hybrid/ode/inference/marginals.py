"""The shape of each estimate's distribution, for handing a fit on to `analyze`."""

from typing import Any

import numpy as np
from scipy import stats

from hybriduq.hybrid.ode.definition.arguments import START_ERROR
from hybriduq.hybrid.ode.simulation.prediction import FittedModel

FAR = 8  # standard errors beyond which a bound does not matter
TEST_MOVE = 1.5  # standard errors by which an estimate is moved to compare the two scales
CLEAR_GAIN = 0.5  # in χ², for the logarithm to be preferred


def marginal_distributions(fitted: FittedModel) -> dict[str, Any]:
    """Return a scipy distribution for each estimate that all experiments share.

    If the noise was estimated, a band uses Student's t. With few values t has no finite variance,
    which an analysis needs. So these distributions are widened to the same 95% interval instead.
    """
    unknowns, values = fitted.unknowns, fitted.estimates
    errors = _widened_errors(fitted)
    is_lognormal = np.zeros(len(values), bool)
    # A hybrid's response is linearised in these quantities, so there they are normal exactly.
    if not unknowns.network:
        is_lognormal = _prefers_logarithm(fitted)

    lower, upper = (unknowns.limits - values) / errors
    distributions = {}
    for i, name in enumerate(unknowns.labels):
        if name not in unknowns.spec.estimate:
            continue
        if is_lognormal[i]:
            distributions[name] = stats.lognorm(errors[i] / values[i], scale=values[i])
        elif lower[i] > -FAR or upper[i] < FAR:
            distributions[name] = stats.truncnorm(lower[i], upper[i], values[i], errors[i])
        else:
            distributions[name] = stats.norm(values[i], errors[i])
    return distributions


def _widened_errors(fitted: FittedModel) -> np.ndarray:
    """Return the standard errors, with Student's factor on the part that is not from priors."""
    posterior = fitted.uncertainty
    errors, root = posterior.standard_errors, posterior.root
    _, prior_slopes = fitted.unknowns.prior_residuals(fitted.vector)
    from_priors = np.sum((prior_slopes @ root @ root[: len(errors)].T) ** 2, axis=0)
    from_noise = (errors**2 - from_priors).clip(min=0)
    return np.sqrt(errors**2 + (posterior.student_factor**2 - 1) * from_noise)


def start_errors(fitted: FittedModel) -> dict[str, Any]:
    """Return a response's input for the error of each start that differed between the runs."""
    spread = fitted.new_run.spread if fitted.new_run else {}
    names = [name for name in fitted.unknowns.spec.states if name in spread]
    sd = fitted.uncertainty.student_factor
    return {START_ERROR.format(name): stats.norm(0, sd) for name in names}


@np.errstate(all="ignore")
def _prefers_logarithm(fitted: FittedModel) -> np.ndarray:
    """Return which estimates are nearer to normal in their logarithm.

    The valley of good fits is straight in ln k0 and E, and curved in k0 and E, so normal draws of
    k0 would leave it. Each estimate is moved along its valley both ways, on either scale.
    """
    unknowns, values, posterior = fitted.unknowns, fitted.estimates, fitted.uncertainty
    errors = posterior.standard_errors
    misfit = fitted.misfit()
    optimum = misfit.evaluate(values)
    noise = misfit.measurements.noise_sd(posterior.noise_parts, optimum.residuals)

    def chi_square(move: np.ndarray, is_logarithmic: np.ndarray) -> float:
        total = 0.0
        for shift in move, -move:
            vector = np.where(is_logarithmic, values * np.exp(shift / values), values + shift)
            trial = misfit.try_evaluate(vector, near=optimum)
            total += np.sum((trial.residuals / noise) ** 2) if trial else np.inf
            total += np.sum(unknowns.prior_residuals(vector)[0] ** 2)
        return np.nan_to_num(total, nan=np.inf)

    lower, upper = np.log(unknowns.limits.clip(min=0) / values) * values / errors
    is_shared = np.isin(unknowns.labels, unknowns.spec.estimate)
    chosen = np.zeros(len(values), bool)
    for i in np.flatnonzero(is_shared & (values > 0) & (lower < -FAR) & (upper > FAR)):
        along_valley = TEST_MOVE * posterior.root @ posterior.root[i] / errors[i]
        tried = chosen.copy()
        tried[i] = True
        chosen[i] = chi_square(along_valley, tried) < chi_square(along_valley, chosen) - CLEAR_GAIN
    return chosen
