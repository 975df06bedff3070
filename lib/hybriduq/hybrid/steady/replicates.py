"""Finding the rows of a table that measure one sample, such as repeat injections or scans.

Such rows share the sample's error. Each gives the others away, so a model that is judged on one of
them, after training on the rest, seems far better than it will be on a new sample.
"""

import numpy as np
import pandas as pd
from scipy import sparse, stats
from sklearn.neighbors import NearestNeighbors

#: Near-replicates are at least this many times closer to each other than to the next row.
GAP = 3.0
#: Their inputs differ by at most this many SDs, as a root mean square over the inputs.
LARGEST_DIFFERENCE = 0.2
#: The most near-replicates of one row that are looked for. Exact replicates have no limit.
MOST_NEIGHBOURS = 100
#: A table has near-replicates if their number is this many SDs above what chance would give.
SIGNIFICANCE = 3
#: With fewer rows for each sample, replicates are too rare to measure the noise.
WELL_REPLICATED = 1.5
#: Rows that differ in one input are replicates only if their outputs differ by less than this many
#: SDs, and if an effect of that input as large as the one seen has at least this probability.
LARGEST_SCATTER, LEAST_PROBABILITY = 0.3, 1e-3


def sample_numbers(x: np.ndarray, least_samples: int) -> np.ndarray:
    """Return the sample that each row measures, numbered in the order of their first rows.

    Parameters
    ----------
    x
        Standardised inputs, ``(n, d)``.
    least_samples
        Rows are not merged into fewer samples than this.
    """
    points, point_of_row = np.unique(x, axis=0, return_inverse=True)
    if len(points) < least_samples:
        return np.arange(len(x))
    sample_of_point = _tight_groups(points[:, np.ptp(points, axis=0) > 0])
    if len(np.unique(sample_of_point)) < least_samples:
        sample_of_point = np.arange(len(points))
    samples, _ = pd.factorize(sample_of_point[point_of_row])
    return samples


def counter_columns(x: np.ndarray, y: np.ndarray, least_samples: int) -> list[int]:
    """Return the input that only tells replicates apart, such as an injection number, if any does.

    Without it the rows coincide in groups, within which the outputs hardly differ. A factor of a
    factorial design gives such groups too, but it has an effect on the outputs.

    Parameters
    ----------
    x
        Standardised inputs, ``(n, d)``.
    y
        Standardised outputs, ``(n, m)``.
    least_samples
        Rows are not merged into fewer samples than this.
    """
    # Equal rows have equal sums of their cells' hashes, so one subtraction leaves an input out.
    odd_numbers = 2 * np.arange(x.shape[1], dtype=np.uint64) + 1
    hashes = pd.util.hash_array(x.ravel()).reshape(x.shape) * odd_numbers
    row_hashes = hashes.sum(axis=1)
    n_points = len(np.unique(row_hashes))
    for column in range(x.shape[1]):
        samples, distinct = pd.factorize(row_hashes - hashes[:, column])
        hides_replicates = least_samples <= len(distinct) <= n_points / WELL_REPLICATED
        if hides_replicates and _has_no_effect(x, y, column, samples):
            return [column]
    return []


def _has_no_effect(x: np.ndarray, y: np.ndarray, column: int, samples: np.ndarray) -> bool:
    """Whether ``y`` scatters little within the samples, and does not follow that input."""
    deviations = y - sample_means(y, samples)[samples]
    squares = np.sum(deviations**2, axis=0)
    freedom = len(y) - (samples.max() + 1)
    if (squares > LARGEST_SCATTER**2 * freedom).any():
        return False

    # An F test of the input, and of its products with itself and with the others.
    terms = x[:, [column]] * np.column_stack([np.ones(len(x)), x])
    terms = (terms - sample_means(terms, samples)[samples])[:, : max(freedom // 2, 1)]
    slopes, _, n_terms, _ = np.linalg.lstsq(terms, deviations)
    explained = np.sum((terms @ slopes) ** 2, axis=0)
    by_chance = stats.beta.isf(LEAST_PROBABILITY, n_terms / 2, (freedom - n_terms) / 2)
    return bool((explained <= by_chance * squares).all())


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


def _tight_groups(points: np.ndarray) -> np.ndarray:
    """Link each point to the neighbours that come before a wide gap, and number the groups."""
    n_points, n_inputs = points.shape
    search = NearestNeighbors(n_neighbors=min(MOST_NEIGHBOURS + 1, n_points - 1)).fit(points)
    distances, neighbours = search.kneighbors()  # the nearest first, without the point itself
    inner, outer = distances[:, :-1], distances[:, 1:]
    is_close = inner <= LARGEST_DIFFERENCE * np.sqrt(n_inputs)
    before_gap = is_close & (outer >= GAP * inner)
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
