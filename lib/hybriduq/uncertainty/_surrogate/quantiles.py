"""Samples of a surrogate's outputs, for quantiles and probabilities."""

from functools import cached_property

import numpy as np

from hybriduq.uncertainty._surrogate.expansion import Expansion
from hybriduq.uncertainty._surrogate.extremes import MANY_OUTPUTS, BoxSearch
from hybriduq.uncertainty.box import both_sides, cover
from hybriduq.uncertainty.emulator import LOG2_POINTS, SEQUENCES, Emulator, GoalsOfSamples, Scatter
from hybriduq.uncertainty.space import Array

#: The places in the distribution, in SDs from the mean, whose extremes over the box are sampled.
EDGES = (-3.0, -2.0, -1.0, 1.0, 2.0, 3.0)
#: The sampled expansion drops terms that hold this share of the variance, or are beyond this many.
DROPPED_SHARE, MOST_TERMS = 1e-7, 1000
#: The most θ that are sampled for those extremes.
MOST_PLACES = 48
#: The SDs by which those θ may miss an extreme, for few outputs and for many.
SLACK, SLACK_OF_MANY = 0.002, 0.02
#: Over all θ, the most points, output values and evaluated terms: about a second's work.
MOST_POINTS, MOST_VALUES, MOST_PRODUCTS = 2**20, 2**24, 2**26
#: A sample may pass the range of the runs if it does so by more than this many misfits. It may go
#: as far as this many times the range that the outer sixteenth of the runs spans.
MISFITS, TAIL_LENGTHS, TAIL_SHARE = 3, 3, 1 / 16


class OutputSamples:
    """The `Distribution.samples` of an expansion.

    ``runs`` are the model's own outputs, and ``misfit`` (m,) the surrogate's largest error on them.
    """

    def __init__(
        self, expansion: Expansion, runs: Array, misfit: Array, scatter: Scatter | None
    ) -> None:
        self._expansion, self._margin, self._scatter = expansion, MISFITS * misfit, scatter
        self._latest: tuple[slice, list[Array]] | None = None
        ordered = np.sort(runs, axis=0)
        inset = int(TAIL_SHARE * len(runs)) + 1
        self._ends = ordered[[0, -1]]
        self._reach = TAIL_LENGTHS * np.abs(self._ends - ordered[[inset, -1 - inset]])

    def __call__(self, outputs: slice) -> list[Array]:
        if self._latest is None or self._latest[0] != outputs:
            n_terms, m = self._pruned.coefficients.shape
            affordable = min(MOST_POINTS, MOST_VALUES // m, MOST_PRODUCTS // n_terms)
            per_sequence = affordable / (len(self._places) * SEQUENCES)
            log2_points = int(np.clip(np.log2(per_sequence), *LOG2_POINTS))
            self._latest = outputs, list(self._emulator.sample(self._places, log2_points, outputs))
        return self._latest[1]

    def at_extremes(self, goals: GoalsOfSamples, n_goals: int, outputs: slice) -> list[Array]:
        """Serve as `Distribution.at_extremes`."""
        return self._emulator.at_extremes(goals, n_goals, outputs)

    @cached_property
    def _pruned(self) -> Expansion:
        return self._expansion.pruned(DROPPED_SHARE, MOST_TERMS)

    @property
    def _emulator(self) -> Emulator:
        expansion = self._pruned
        return Emulator(expansion.bases.space, self._predict, len(expansion.terms), self._scatter)

    @cached_property
    def _places(self) -> Array:
        """The θ at which the mean, the SD or one of the `EDGES` is extreme."""
        k, m = self._pruned.bases.space.k, len(self._margin)
        if not k:
            return np.zeros((1, 0))
        search = BoxSearch(self._pruned, np.zeros(m), EDGES)
        rows = np.append(search.rows.moments, search.rows.edges)
        found = np.unique(search.extremes(rows).reshape(-1, k), axis=0)
        goals = both_sides(search.criteria(found).rows()[rows].swapaxes(0, 1))
        picks, _ = cover(goals, SLACK if m < MANY_OUTPUTS else SLACK_OF_MANY, MOST_PLACES)
        return found[picks]

    def _predict(self, z: Array, x: Array, outputs: slice) -> Array:
        """Return values that pass the range of the runs only by more than the surrogate's error.

        Where the runs pile up at an end, as a yield's do at 100%, nothing passes.
        """
        y = self._pruned.of(outputs).predict(z, x)
        for side, end, reach in zip(
            (-1, 1), self._ends[:, outputs], self._reach[:, outputs], strict=True
        ):
            beyond = side * (y - end)
            allowed = np.minimum(beyond, reach)
            y = np.where(beyond > 0, end + side * allowed * (allowed > self._margin[outputs]), y)
        return y
