"""Narrow ranges of θ in which the runs depart from a fit, such as a resonance in an interval.

Such a range hardly moves the mean over the box, so it passes every check of averages. But a bound
is the extreme at a single θ, and feels it in full. So the runs are sorted along each interval, and
a window slides over them. Its residuals are an anomaly if their ranks are too high or too low for
chance. Ranks make that test the same for any distribution of the residuals.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from hybriduq.uncertainty.space import Array

#: The runs in a window, and how far their mean rank must lie from the middle, for ranks between
#: 0 and 1. Chance does that in about one window of a hundred million.
LEAST_RANK_SHIFT = {8: 0.46, 32: 0.29}
#: The outputs that are examined, those with the largest residuals first.
MOST_OUTPUTS = 8
#: The most anomalies that are reported, the largest first.
MOST_ANOMALIES = 6


class Anomalies(NamedTuple):
    """Where a search of the box should look as well."""

    #: (n, k). A window fixes one interval, and leaves the others as NaN. The runs with the lowest
    #: and the highest residual follow, as a peak may also need several intervals at once.
    theta: Array
    bias: float  #: the largest median residual of such a window, by which a bound may be off


def find_anomalies(theta: Array, residuals: Array) -> Anomalies:
    """Examine runs at random ``theta`` (n, k), with ``residuals`` (n, m) in their outputs' SDs."""
    k = theta.shape[1]
    worst_first = np.argsort(-np.abs(residuals).max(axis=0), kind="stable")
    residuals = residuals[:, worst_first[:MOST_OUTPUTS]]

    # A peak of the mean raises or lowers the residuals. One of the SD only makes them larger.
    peaks = _high_windows(theta, residuals) + _high_windows(theta, -residuals)
    windows = sorted(peaks + _high_windows(theta, np.abs(residuals)), reverse=True)
    places = np.full((min(len(windows), MOST_ANOMALIES), k), np.nan)
    for place, window in zip(places, windows, strict=False):
        place[window.interval] = window.theta

    extreme_runs = [residuals.min(axis=1).argmin(), residuals.max(axis=1).argmax()]
    bias = max((window.median for window in peaks), default=0.0)
    return Anomalies(np.vstack([places, theta[extreme_runs]]), bias)


class HighWindow(NamedTuple):
    """Neighbouring runs along one interval, whose values are higher than chance allows."""

    median: float
    interval: int
    theta: float


def _high_windows(theta: Array, values: Array) -> list[HighWindow]:
    """Return the highest such window for each interval and length, from ``values`` (n, m)."""
    n = len(values)
    shifts = (stats.rankdata(values, axis=0) - 1 / 2) / n - 1 / 2
    windows = []
    for interval, order in enumerate(np.argsort(theta, axis=0).T):
        sums = np.cumsum(np.pad(shifts[order], [(1, 0), (0, 0)]), axis=0)
        for length, least_shift in LEAST_RANK_SHIFT.items():
            mean_shifts = (sums[length:] - sums[:-length]) / length
            starts, outputs = np.nonzero(mean_shifts > least_shift)
            if len(starts):
                runs = order[starts[:, None] + np.arange(length)]
                medians = np.median(values[runs, outputs[:, None]], axis=1)
                middle = np.median(theta[runs[medians.argmax()], interval])
                windows.append(HighWindow(float(medians.max()), interval, float(middle)))
    return windows
