"""How well the rows of a table cover the inputs' distributions.

The rows are compared with many runs drawn from those distributions. A draw is uncovered if it lies
beyond the rows in some input, or in a combination of inputs that the rows never show.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from hybriduq.uncertainty.levels import level_numbers
from hybriduq.uncertainty.screening import FURTHEST
from hybriduq.uncertainty.space import Array, Space, sobol_scores

#: The runs that are drawn.
DRAWS = 2**13
#: n random rows leave about 2 / n of an input beyond their ends, and this many over n once in
#: 5,000 times. Only more than that is reported, and nothing below the second number.
BY_CHANCE, LEAST_REPORTED = 11, 0.02
#: A gap between two rows is reported if it holds more than this probability. A fit bridges less,
#: as between the levels of a factorial design with four or more.
WIDEST_GAP = 0.4
#: The rows' density is compared with the inputs' in so many bins, to so many standard errors.
BINS, STANDARD_ERRORS = 4, 2.5
#: Keeps the covariance of the rows' scores positive if two columns are the same.
RIDGE = 1e-6


class Coverage(NamedTuple):
    """What a table leaves out."""

    uncovered: float  #: the probability of the inputs that it does not reach, if it is reported
    n_blind: float  #: how many runs at random inputs its rows are worth, where they are thinnest
    notes: list[str]


def coverage(space: Space, x: Array) -> Coverage:
    """Compare the rows ``x`` (n, n_inputs) with the inputs of ``space``."""
    _, draws = space.runs_at(sobol_scores(DRAWS, space.d + space.k, np.random.default_rng(0)))
    # Rows that repeat one another's values, as those of a grid do, count once.
    continuous = [i for i in space.positions if space.names[i] not in space.levels]
    n_blind = float(max((len(np.unique(x[:, i])) for i in continuous), default=len(x)))
    reported = max(BY_CHANCE / len(x), LEAST_REPORTED)

    outside, notes, scores = np.zeros(DRAWS, dtype=bool), [], {}
    for i, column in enumerate(space.positions):
        if i == space.ensemble:
            continue
        name, rows, drawn = space.names[column], x[:, column], draws[:, column]
        beyond, extent = _beyond(space, name, rows, drawn, reported)
        if beyond.any():
            outside |= beyond
            notes.append(f"{name} {extent}, which leaves out {beyond.mean():.1%} of it")
        if column in continuous:
            ordered = np.sort(drawn)
            below = np.searchsorted(ordered, np.append(rows, drawn)) / DRAWS
            scores[name] = special.ndtri(below).clip(-FURTHEST, FURTHEST)
            n_blind *= _least_density(below[: len(x)])

    if len(scores) > 1 and len(x) > 2 * len(scores):
        of_rows, of_draws = np.split(np.transpose(list(scores.values())), [len(x)])
        apart = _outside_ellipsoid(of_rows, of_draws) & ~outside
        if apart.mean() > reported:
            outside |= apart
            notes.append(_on_combinations(list(scores), of_rows, of_draws, apart.mean()))
    return Coverage(float(outside.mean()), n_blind, notes)


def _beyond(
    space: Space, name: str, rows: Array, drawn: Array, reported: float
) -> tuple[Array, str]:
    """Return which draws of one input the rows do not reach, and a text on what they do reach."""
    levels = space.levels.get(name)
    if levels and not levels.ordered:
        missing = np.setdiff1d(np.arange(len(levels.values)), level_numbers(rows))
        return np.isin(drawn, missing), f"is never {' or '.join(np.take(levels.labels, missing))}"

    edges = np.unique(level_numbers(rows) if levels else rows)
    shown = levels.values[edges] if levels else edges
    beyond = (drawn < edges[0]) | (drawn > edges[-1])
    beyond &= beyond.mean() > reported
    text = f"runs from {shown[0]:.4g} to {shown[-1]:.4g}"

    gap = np.searchsorted(edges, drawn)  # gap g lies below edge g
    between = (gap > 0) & (gap < len(edges)) & ~np.isin(drawn, edges)
    for g in np.flatnonzero(np.bincount(gap, between) > max(WIDEST_GAP, reported) * DRAWS):
        beyond |= between & (gap == g)
        text += f" with no row between {shown[g - 1]:.4g} and {shown[g]:.4g}"
    return beyond, text


def _least_density(probabilities: Array) -> float:
    """Return the rows' least density over the input's, from the probabilities below each row."""
    counts, _ = np.histogram(probabilities, BINS, range=(0, 1))
    expected = len(probabilities) / BINS
    return min((counts.min() + STANDARD_ERRORS * np.sqrt(counts.min() + 1)) / expected, 1)


def _outside_ellipsoid(rows: Array, draws: Array) -> Array:
    """Return which draws lie further from the rows, by Mahalanobis's distance, than any row."""
    n, d = rows.shape
    inverse = np.linalg.inv(np.cov(rows.T) + RIDGE * np.eye(d))
    of_rows, of_draws = (
        np.vecdot((each - rows.mean(axis=0)) @ inverse, each - rows.mean(axis=0))
        for each in (rows, draws)
    )
    # A row helps to shape the ellipsoid, and a draw does not. Without it, it would be further out.
    furthest = of_rows.max() / max(1 - of_rows.max() * n / (n - 1) ** 2, 1 / n)
    return of_draws > furthest


def _on_combinations(names: list[str], rows: Array, draws: Array, share: float) -> str:
    with np.errstate(invalid="ignore"):  # a constant column has no correlation
        seen, stated = np.nan_to_num(np.corrcoef(rows.T)), np.corrcoef(draws.T)
    i, j = np.unravel_index(np.argmax(np.triu(np.abs(seen - stated), 1)), seen.shape)
    return (
        f"{share:.1%} are combinations unlike any row: {names[i]} and {names[j]} have a correlation"
        f" of {seen[i, j]:.2f} in the table, and {stated[i, j]:z.2f} as"
        " inputs (see hq.Correlated)"
    )
