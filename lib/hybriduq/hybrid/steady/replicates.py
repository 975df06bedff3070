"""Finding the rows of a table that measure one sample, such as repeat injections or scans.

Such rows share the sample's error. Each gives the others away, so a model that is judged on one of
them, after training on the rest, seems far better than it will be on a new sample.
"""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

#: Near-replicates are at least this many times closer to each other than to the next row.
GAP = 3.0
#: Their inputs differ by at most this many SDs, as a root mean square over the inputs.
LARGEST_DIFFERENCE = 0.2
#: An input that is never negative also differs by at most this share of its value. The dense end of
#: a series such as 0.1, 0.2, 0.5, ... 20 is close in SDs, but its steps were meant.
LARGEST_SHARE = 0.2
#: The most near-replicates of one row that are looked for. Exact replicates have no limit.
MOST_NEIGHBOURS = 100
#: A table has near-replicates if their number is this many SDs above what chance would give.
SIGNIFICANCE = 3
#: With fewer rows for each sample, replicates are too rare to measure the noise.
WELL_REPLICATED = 1.5


def sample_numbers(x: np.ndarray, standardised: np.ndarray, least_samples: int) -> np.ndarray:
    """Return the sample that each row measures, numbered in the order of their first rows.

    Parameters
    ----------
    x
        The inputs, ``(n, d)``.
    standardised
        The same in SDs.
    least_samples
        Rows are not merged into fewer samples than this.
    """
    points, first_rows, point_of_row = np.unique(
        standardised, axis=0, return_index=True, return_inverse=True
    )
    if len(points) < least_samples:
        return np.arange(len(x))
    amounts = x[first_rows][:, x.min(axis=0) >= 0]
    sample_of_point = _tight_groups(points[:, np.ptp(points, axis=0) > 0], amounts)
    if len(np.unique(sample_of_point)) < least_samples:
        sample_of_point = np.arange(len(points))
    samples, _ = pd.factorize(sample_of_point[point_of_row])
    return samples


def sample_means(values: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Average ``values``, ``(n,)`` or ``(n, d)``, over the rows of each sample."""
    means = pd.DataFrame(values).groupby(samples).mean()
    return means.to_numpy().reshape(-1, *values.shape[1:])


def replicate_scatter(residuals: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return the RMS deviation of a row from its sample's mean, for each column of ``residuals``.

    One row's error is its sample's mean error plus that deviation. So a model that was fitted to
    the means must add this scatter to its error. It is zero without replicates.
    """
    deviations = residuals - sample_means(residuals, samples)[samples]
    return np.sqrt(sample_means(deviations**2, samples).mean(axis=0))


def _tight_groups(points: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """Link each point to the neighbours that come before a wide gap, and number the groups.

    ``amounts`` are the points' inputs that are never negative, in their own units.
    """
    n_points, n_inputs = points.shape
    search = NearestNeighbors(n_neighbors=min(MOST_NEIGHBOURS + 1, n_points - 1)).fit(points)
    distances, neighbours = search.kneighbors()  # the nearest first, without the point itself
    inner, outer = distances[:, :-1], distances[:, 1:]
    is_close = inner <= LARGEST_DIFFERENCE * np.sqrt(n_inputs)
    for amount in amounts.T:
        own, others = amount[:, None], amount[neighbours[:, :-1]]
        is_close &= np.abs(own - others) <= LARGEST_SHARE * np.maximum(own, others)
    are_all_close = np.logical_and.accumulate(is_close, axis=1)  # up to and with each neighbour
    before_gap = are_all_close & (outer >= GAP * inner)
    has_gap = before_gap.any(axis=1)
    if has_gap.sum() <= _most_by_chance(n_points, n_inputs):
        return np.arange(n_points)

    n_replicates = np.where(has_gap, before_gap.argmax(axis=1) + 1, 0)
    point, rank = np.nonzero(np.arange(neighbours.shape[1]) < n_replicates[:, None])
    links = sparse.lil_array((n_points, n_points), dtype=bool)
    links[point, neighbours[point, rank]] = True
    _, groups = sparse.csgraph.connected_components(links, directed=False)
    return groups


def _most_by_chance(n_points: int, n_inputs: int) -> float:
    """Return how many randomly scattered points may have a gap after their nearest neighbours.

    The j nearest neighbours lie anywhere in the ball that reaches to the next one. They all lie in
    its inner part, of radius 1 / GAP, with probability q^j, where q = GAP^-d is that part's share
    of the volume. The sum over j is q / (1 - q).
    """
    q = GAP**-n_inputs
    chance = q / (1 - q)
    variance = 2 * n_points * chance * (1 - chance)  # twice the binomial's: they come in pairs
    return n_points * chance + SIGNIFICANCE * np.sqrt(variance)
