"""Bands that allow for the rivals of a rate law, by Bayesian model averaging.

Model j predicts a quantity yⱼ with the SD sⱼ, and has the probability wⱼ of being the right one.
The true value then lies below y with the probability

    P(y) = Σⱼ wⱼ Φ((y - yⱼ) / sⱼ),

where Φ is the standard normal distribution function. A band reaches at least to the quantiles of P.
Near the data the laws agree, and it hardly changes. Beyond them it widens to where the rivals go.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

#: These bisections find a quantile to a billionth of the rivals' disagreement.
BISECTIONS = 30


def averaged_bands(
    tables: Sequence[pd.DataFrame], weights: Sequence[float], level: float
) -> pd.DataFrame:
    """Return the first of some models' predictions, with its bands widened for the others."""
    shares = np.divide(weights, np.sum(weights))
    own, widened = tables[0], tables[0].copy()
    for name in own:
        edges = f"{name}_lower", f"{name}_upper"
        if edges[0] not in own:
            continue
        values, lower, upper = np.array([table[[name, *edges]] for table in tables]).T
        sds = (upper - values) / ndtri((1 + level) / 2)  # the lower edge may have stopped at zero
        widened[edges[0]] = -_upper_edge(-values, sds, -lower, shares, level)
        widened[edges[1]] = _upper_edge(values, sds, upper, shares, level)
    return widened


@np.errstate(all="ignore")  # an SD may be zero or infinite
def _upper_edge(
    values: np.ndarray, sds: np.ndarray, edges: np.ndarray, shares: np.ndarray, level: float
) -> np.ndarray:
    """Solve P(y) = (1 + level) / 2, between the first model's edge and the farthest finite one.

    ``values``, ``sds`` and the models' own ``edges`` have shape ``(n_rows, n_models)``.
    """
    low = edges[:, 0]
    high = np.maximum(low, edges.max(axis=1, where=np.isfinite(edges), initial=-np.inf))
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        is_too_low = ndtr((middle[:, None] - values) / sds) @ shares < (1 + level) / 2
        low, high = np.where(is_too_low, middle, low), np.where(is_too_low, high, middle)
    return low
