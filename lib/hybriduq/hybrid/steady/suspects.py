"""Finding the rows of a table that hold a gross error, before a model is fitted to it.

A flexible model bends to a wild value, and its residuals then hide it. So a Gaussian process
predicts each value from the others, and the rule of `hybriduq.hybrid.outliers` judges those errors.
A value that any other row bears out is kept: to drop a real regime is worse than to miss a slip.
"""

from math import ceil

import numpy as np

from hybriduq.hybrid.outliers import SUSPICIOUS, gross_errors
from hybriduq.hybrid.steady.gaussian_process import condition, most_probable_covariance

#: Length scales are learned from so many rows, and a table is judged in blocks of so many.
TUNING_ROWS, BLOCK_ROWS = 100, 300
#: With fewer rows, a process cannot tell a wild value from a sharp bend.
LEAST_ROWS = 12
#: Two errors within this factor may have one cause. A placeholder such as 999 is usually farther.
COMPARABLE = 30
#: The most fits of the process, and its Matérn ν.
MOST_ROUNDS, SMOOTHNESS = 4, 2.5


def suspect_values(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return which of ``y (n,)`` look like gross errors, for the standardised inputs ``(n, d)``."""
    # Copies of a row would vouch for each other. The rest are shuffled, so that blocks are alike.
    _, first, copy_of = np.unique(np.c_[x, y], axis=0, return_index=True, return_inverse=True)
    rows = np.random.default_rng(0).permutation(first)
    is_suspect = np.zeros(len(y), bool)
    if len(rows) < LEAST_ROWS or np.ptp(y) == 0:
        return is_suspect
    x, y = x[rows], y[rows]

    # The wildest values can hide others, which show once the process is fitted without them.
    stands_out = np.zeros(len(rows), bool)
    for _ in range(MOST_ROUNDS):
        predicted, sd = _predict_from_others(x, y, ~stands_out)
        is_odd = gross_errors(y, predicted, sd, gap=SUSPICIOUS)
        if stands_out[is_odd].all():
            break
        stands_out |= is_odd

    errors = y - predicted
    for i in np.flatnonzero(stands_out & gross_errors(y, predicted, sd)):
        comes_halfway = ~stands_out & ((y - predicted[i]) / errors[i] > 1 / 2)
        ratios = errors / errors[i]
        errs_alike = is_odd & (ratios > 1 / COMPARABLE) & (ratios < COMPARABLE)
        differs = y != y[i]  # a number that merely repeats is a placeholder
        is_suspect[rows[i]] = not (comes_halfway | (errs_alike & differs)).any()
    return is_suspect[first[copy_of]]


def _predict_from_others(
    x: np.ndarray, y: np.ndarray, is_used: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Predict each value from the other used ones. Return that and its SD.

    The process sees asinh(y / typical), which for large values is a logarithm. So a wild value
    hides no other, and the largest value of an exponential law is no surprise.
    """
    typical = np.median(np.abs(y[y != 0]))
    damped = np.arcsinh(y / typical)
    centre, spread = damped[is_used].mean(), damped[is_used].std() or 1.0
    z = (damped - centre) / spread

    used, unused = np.flatnonzero(is_used), np.flatnonzero(~is_used)
    tuning = used[:TUNING_ROWS]
    covariance = most_probable_covariance(x[tuning], z[tuning], SMOOTHNESS)
    mean, variance = np.empty((2, len(y)))
    for block in np.array_split(used, ceil(len(used) / BLOCK_ROWS)):
        process, mean[block], variance[block] = condition(covariance, x[block], z[block])
    mean[unused], variance[unused] = process.predict(x[unused]), process.variance(x[unused])

    mean = centre + spread * mean
    return typical * np.sinh(mean), np.cosh(mean) * np.sqrt(variance)
