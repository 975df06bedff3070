"""Values on which an output's runs pile up, such as a flow of zero or a whole number of trays.

A fit cannot hit such a value exactly. Its samples scatter around it, and a limit at that very value
would count half of the pile on the wrong side. So each pile claims a range of the fit's values, and
a limit within that range is moved to its edge.

The range comes from ranks. If the pile holds the i-th to the j-th smallest of the runs, it claims
the i-th to the j-th smallest of their predictions.
"""

from typing import Literal, NamedTuple, Self

import numpy as np

from hybriduq.uncertainty.space import Array

#: A pile of this many runs at an end of their range is a floor or a ceiling, which nothing passes.
LEAST_AT_BOUND = 8


class Piles(NamedTuple):
    """The p piles of one output, in rising order. Each field has shape (p,)."""

    values: Array
    lowest: Array  #: the least prediction that stands for each value
    highest: Array  #: and the greatest

    @classmethod
    def of(cls, y: Array, predicted: Array) -> Self:
        """Return the values that runs ``y`` (n,) repeat, which a fit has ``predicted`` so."""
        values, value_of_run, counts = np.unique(y, return_inverse=True, return_counts=True)
        ordered = np.sort(predicted)
        between_ranks = np.concatenate([[-np.inf], (ordered[:-1] + ordered[1:]) / 2, [np.inf]])
        edges = between_ranks[np.append(0, np.cumsum(counts))]

        # A range ends with the fit's error. Two runs that round alike must not claim a wide gap.
        error = np.zeros(len(values))
        np.maximum.at(error, value_of_run, np.abs(predicted - y))
        lowest = edges[:-1].clip(values - error, values)
        highest = edges[1:].clip(values, values + error)
        if counts[0] >= LEAST_AT_BOUND:
            lowest[0] = -np.inf
        if counts[-1] >= LEAST_AT_BOUND:
            highest[-1] = np.inf
        is_pile = counts > 1
        return cls(values[is_pile], lowest[is_pile], highest[is_pile])

    def cleared(self, limits: Array, kind: Literal["lower", "upper"]) -> Array:
        """Return limits that leave each pile whole. A pile at a limit does not pass it."""
        n_below = np.searchsorted(self.values, limits, "left" if kind == "lower" else "right")
        end_of_pile_below = np.append(-np.inf, self.highest)[n_below]
        start_of_pile_above = np.append(self.lowest, np.inf)[n_below]
        return np.minimum(np.maximum(limits, end_of_pile_below), start_of_pile_above)


def find_piles(y: Array, predicted: Array) -> dict[int, Piles]:
    """Return the piles of runs ``y`` (n, m), by the position of each output that has any."""
    has_piles = (np.diff(np.sort(y, axis=0), axis=0) == 0).any(axis=0)
    return {int(j): Piles.of(y[:, j], predicted[:, j]) for j in np.flatnonzero(has_piles)}
