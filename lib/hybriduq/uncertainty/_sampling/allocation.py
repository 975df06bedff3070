"""Adaptive allocation of runs among several samples.

Rows go to the samples whose error could still move a result. So an input whose indices are settled
is no longer exchanged, and a θ that cannot hold an extreme drops out early.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hybriduq.uncertainty import sobol
from hybriduq.uncertainty._criteria import Criteria, at_fixed_theta, overall
from hybriduq.uncertainty._sampling.blocks import Blocks
from hybriduq.uncertainty._sampling.sampler import Sample, Sampler
from hybriduq.uncertainty._terms import TINY
from hybriduq.uncertainty.method import Proposing
from hybriduq.uncertainty.space import Array
from hybriduq.uncertainty.statistics import BAND, Decomposition

#: The rows of each sequence that a sample needs before its spread is trusted.
FIRST_ROWS = 16
#: If the runs end early, the headline figures should have had most of them. So the errors of the
#: indices, and of the moments and the split, count this many times those at a fixed θ.
INDEX_PRIORITY, MOMENT_PRIORITY = 3, 9
#: An input is settled once its error is within this share of tol, or this share of the worst
#: input's, and it has this many rows.
SETTLED_SHARE_OF_TOL, SETTLED_SHARE_OF_WORST, SETTLED_ROWS = 0.9, 1 / 6, 4 * FIRST_ROWS
#: At a fixed θ, indices are undefined where the variance is below this share of the overall one.
FLOOR = 1e-12
#: The band's edges only steer rows to where quantiles need them, so their errors count less.
EDGE_WEIGHT = 1 / 3


class Errors(NamedTuple):
    """The largest errors of one sample over the box, in the results that are taken from it."""

    by_input: Array  #: (d,), of each input's indices and of its intervals' shares
    of_moments: float  #: and of the split

    @property
    def worst(self) -> float:
        """The largest of all."""
        return self.by_input.max(initial=self.of_moments)


class Allocation:
    """The samples of one analysis.

    Attributes
    ----------
    of_indices
        Samples over the whole box. The first exchanges every input, and each later one fewer, on
        more rows.
    of_split
        With a box, one more that exchanges no input, and serves the moments and the split.
    places
        The samples at fixed θ.
    """

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.space = sampler, sampler.space
        self.of_indices = [Sample(Blocks(self.space, over_box=True))]
        self.of_split = []
        if self.space.k:
            self.of_split = [Sample(Blocks(self.space, over_box=True, wanted=False))]
        self.places: list[Sample] = []

    @property
    def over_box(self) -> list[Sample]:
        """The samples over the whole box. The last gives the moments."""
        return self.of_indices + self.of_split

    @property
    def largest(self) -> Sample:
        """The sample over the box that has most rows."""
        return max(self.over_box, key=lambda sample: sample.rows)

    def start(self, runs: int, wanted_rows: int) -> Proposing[None]:
        """Give the samples over the box their first rows, on at most about ``runs`` each."""
        yield from self.sampler.grow(
            (sample, np.clip(runs // self.sampler.cost(sample.blocks), 1, wanted_rows))
            for sample in self.over_box
        )

    def run(self, tol: float, runs: int) -> Proposing[float]:
        """Double the samples that need it, using at most ``runs``, and return the error."""
        reserve = self.sampler.spare - runs
        while True:
            samples = self.over_box + self.places
            costs = np.array([self.sampler.cost(sample.blocks) for sample in samples])
            over_box = self._errors_over_box()
            errors = np.append([each.worst for each in over_box], self._errors_at_places())
            self.sampler.error = float(errors.max())

            needy = self._needy(errors * (costs > 1), tol)  # more of one certain run tell nothing
            new_rows = needy * [sample.rows for sample in samples]
            available, wanted = self.sampler.spare - reserve, new_rows @ costs
            last = len(self.of_indices) - 1
            if wanted > available:
                new_rows = new_rows * available // wanted
                if tol == 0 and not new_rows.any():
                    new_rows[0] = available // costs[0]
            elif new_rows[last] >= SETTLED_ROWS and self._drop_settled(over_box[last], tol):
                samples[last] = self.of_indices[-1]
                new_rows[last] *= 2  # it starts afresh

            if not new_rows.any():
                return self.sampler.error
            yield from self.sampler.grow(zip(samples, new_rows, strict=True))

    def decomposition(self) -> Decomposition:
        """Return the decomposition, with each input's shares from the last sample that has them."""
        *earlier, last = (sample.decomposition() for sample in self.over_box)
        for found, inputs in zip(earlier, self._inputs_served(), strict=False):
            scale = last.variance / found.variance.clip(TINY)
            intervals = inputs[self.space.owner]
            last.first[inputs] = scale * found.first[inputs]
            last.total[inputs] = scale * found.total[inputs]
            last.by_interval[intervals] = scale * found.by_interval[intervals]
        return last

    def criteria(self, places: list[Sample]) -> Criteria:
        """Return the criteria (rows, θ, m) of some samples at fixed θ."""
        return Criteria(*(group[..., 0, :] for group in self._jackknife(places)))

    def _jackknife(self, places: list[Sample]) -> Criteria:
        """Return them as (rows, θ, 1 + sequences, m), with those that leave a sequence out."""
        variance = self.over_box[-1].decomposition().variance.clip(TINY)
        variance = np.where(self.sampler.constant, np.nan, variance)
        found = Decomposition.stack((place.jackknife() for place in places), axis=-3)
        return at_fixed_theta(found, variance, FLOOR * variance, edges=(-BAND, BAND))

    def _needy(self, errors: Array, tol: float) -> Array:
        """Mark the samples whose errors are above ``tol``, and at least half the most urgent."""
        priority = np.repeat(
            [INDEX_PRIORITY, MOMENT_PRIORITY, 1],
            [len(self.of_indices), len(self.of_split), len(self.places)],
        )
        urgency = priority * errors * (errors > tol)
        needy = urgency > urgency.max() / 2
        if tol == 0 and not needy.any():  # the runs must be spent all the same
            needy[0] = True
        return needy

    def _drop_settled(self, errors: Errors, tol: float) -> bool:
        """Add a sample that exchanges only the unsettled inputs. Return whether that pays."""
        limit = max(SETTLED_SHARE_OF_TOL * tol, SETTLED_SHARE_OF_WORST * errors.worst)
        narrower = Blocks(self.space, over_box=True, wanted=errors.by_input > limit)
        # It has to make up for the rows so far, so it must be half as wide.
        pays = 2 * narrower.width <= self.of_indices[-1].blocks.width
        if pays:
            self.of_indices.append(Sample(narrower))
        return pays

    def _inputs_served(self) -> list[Array]:
        """Mark, for each sample over the box, the inputs that it is the last to exchange."""
        # Each sample exchanges some of the inputs of the one before it.
        wanted = [sample.blocks.wanted for sample in self.over_box]
        return [own & ~following for own, following in pairwise(wanted)] + wanted[-1:]

    def _unseen(self, sample: Sample) -> float:
        """Return an allowance for what so few rows may have missed altogether."""
        return 2 / (sample.rows * self.sampler.sequences) if sample.blocks.width > 1 else 0

    def _errors_over_box(self) -> list[Errors]:
        """Return the errors of each sample over the box."""
        errors, varying = [], ~self.sampler.constant
        for sample, inputs in zip(self.over_box, self._inputs_served(), strict=True):
            found = sample.jackknife().map(lambda field: field[..., varying])
            table = overall(found, found.variance[0].clip(TINY))
            # The largest error of each row, over the outputs.
            worst = Criteria(*(_error_bound(group).max(axis=1, initial=0) for group in table))

            by_input = np.maximum(worst.first_order, worst.total_order)
            np.maximum.at(by_input, self.space.owner, worst.by_interval)
            of_moments = max(worst.moments.max(), worst.split.max())
            unseen, is_last = self._unseen(sample), sample is self.over_box[-1]
            errors.append(Errors((by_input + unseen) * inputs, (of_moments + unseen) * is_last))
        return errors

    def _errors_at_places(self) -> Array:
        """Return how far the truth at each θ could lie beyond the present bounds."""
        if not self.places:
            return np.zeros(0)
        table = self._jackknife(self.places)
        values = table.rows()[..., 0, :]  # (row, θ, output)
        unseen = np.array([[self._unseen(place)] for place in self.places])
        margins = _error_bound(table.rows()) + unseen
        margins[table.row_numbers().edges] *= EDGE_WEIGHT

        above = values + margins - np.fmax.reduce(values, axis=1, keepdims=True)
        below = np.fmin.reduce(values, axis=1, keepdims=True) - (values - margins)
        return np.nan_to_num(np.maximum(above, below)).max(axis=(0, 2))


def _error_bound(jackknife: Array) -> Array:
    """Return `sobol.error_bound`. An index that only some sequences define could be anything."""
    return np.nan_to_num(sobol.error_bound(jackknife), nan=1)
