"""Prior distributions of estimated quantities, as further residuals of the fit.

A value θ with the prior distribution function F has the *normal score*

    z = Φ⁻¹(F(θ)),

which is a standard normal variable, as a measurement's residual divided by its noise is. So each
prior adds z² to the sum of squares. For a normal prior z is (θ - mean) / SD, and for a log-normal
one it is the same in ln θ. Without data, the estimate is the prior's median.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

#: A prior of these families prefers no value within its range, so it only sets bounds.
FLAT = ("uniform", "loguniform")


def separate_priors(argument: str, given: Any) -> tuple[Any, dict[str, Any]]:
    """Return the values by name, with its median in place of each distribution, and those."""
    if not hasattr(given, "items"):
        return given, {}
    priors = {}
    for name, value in given.items():
        if hasattr(value, "cdf"):
            priors[name] = _as_frozen(value)
            if not (hasattr(priors[name], "dist") and hasattr(priors[name], "pdf")):
                raise TypeError(
                    f"{argument}[{name!r}] is {value!r}. A prior is a continuous distribution "
                    "with its parameters, such as stats.norm(1, 0.1) or hq.lognormal(1, 0.1)."
                )
    return dict(given.items()) | {name: prior.median() for name, prior in priors.items()}, priors


def _as_frozen(distribution: Any) -> Any:
    """Turn scipy's newer normal and uniform distributions into the classic ones."""
    from scipy import stats  # slow to import, and only needed with priors

    if isinstance(distribution, stats.Normal):
        return stats.norm(distribution.mean(), distribution.standard_deviation())
    if isinstance(distribution, stats.Uniform):
        lower, upper = distribution.support()
        return stats.uniform(lower, upper - lower)
    return distribution


def informative(priors: Mapping[str, Any]) -> dict[str, Any]:
    """Return the priors that do more than set bounds."""
    return {name: prior for name, prior in priors.items() if prior.dist.name not in FLAT}


@np.errstate(all="ignore")
def normal_score(prior: Any, value: float) -> tuple[float, float]:
    """Return z and dz/dθ. At the ends of the prior's range, z is infinite."""
    # The logarithm of the nearer tail stays accurate where F itself would round to 0 or 1.
    log_below, log_above = prior.logcdf(value), prior.logsf(value)
    z = special.ndtri_exp(log_below) if log_below < log_above else -special.ndtri_exp(log_above)
    log_normal_density = -(z**2 + np.log(2 * np.pi)) / 2
    return z, np.exp(prior.logpdf(value) - log_normal_density)
