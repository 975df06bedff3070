"""Pick-freeze samples that grow row by row, on independently scrambled Sobol' sequences.

Each sequence gives its own estimate, and their scatter gives the error.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from scipy.stats import qmc

from hybriduq.uncertainty import sobol
from hybriduq.uncertainty._sampling.blocks import Blocks
from hybriduq.uncertainty._sampling.weighted_rows import ImportanceDensity
from hybriduq.uncertainty.failures import FillIn
from hybriduq.uncertainty.importance import systematic
from hybriduq.uncertainty.method import Proposal, Proposing, Runs, constant_outputs
from hybriduq.uncertainty.space import SOBOL_OFFSET, Array, Space
from hybriduq.uncertainty.statistics import Decomposition

#: The most input or output values in one proposal, and the most that a sample keeps for quantiles.
PROPOSAL_VALUES, KEPT_VALUES = 2**23, 2**20
#: The first runs that are kept, to fill in for failed ones and to show how outputs are rounded.
FIRST_RUNS = 256
#: Weighted rows are kept as this many times as many equal ones, so that few rare ones are lost.
KEPT_COPIES = 4


@dataclass(frozen=True, kw_only=True)
class RowProposal(Proposal):
    """A proposal of rows, with what it takes to pick some of their runs for the model."""

    weights: Array  #: (n,), those of the runs' rows
    #: (n,), uniform numbers. The same row has the same ones at every θ, so that the luck of the
    #: picks cancels in comparisons too.
    uniforms: Array


@dataclass(frozen=True, kw_only=True)
class EstimatedRuns(Runs):
    """An answer in which only some runs are the model's own, and a stand-in gave the others."""

    picks: Array  #: the rows that the model answered
    correction: Array  #: (len(picks), m), its outputs less the stand-in's
    chance: Array  #: (len(picks),), the probability with which each was picked

    def unbiased(self) -> tuple[Array, Array]:
        """Return outputs that are right on average, and the excess of their squares' average."""
        chance = self.chance[:, None]
        y, excess = self.y.copy(), np.zeros_like(self.y)
        y[self.picks] += self.correction * (1 / chance - 1)
        excess[self.picks] = (self.correction / chance) ** 2 * (1 - chance)
        return y, excess


class Sample:
    """The running estimate over the whole box or, if ``blocks`` are for that, at one ``theta``.

    Attributes
    ----------
    rows
        The rows so far, in each sequence.
    kept
        Some of the outputs, as arrays (sequences, n, m), for quantiles.
    failed_rows
        The sum over the rows of the share of their runs that failed.
    """

    def __init__(self, blocks: Blocks, theta: ArrayLike = ()) -> None:
        self.blocks, self.theta = blocks, np.asarray(theta)
        self.rows = 0
        self.kept: list[Array] = []
        self.failed_rows = 0.0
        self._centre = np.zeros(())
        # The sums over the rows, of each sequence's estimates and of the interactions.
        self._sums = Decomposition(*np.zeros(len(Decomposition._fields)))
        self._interaction_sums = np.zeros(())

    def add(self, weights: Array, y: Array, unbiased: Array, excess: Array | None = None) -> None:
        """Take in further rows, with ``weights`` (sequences, rows, 1).

        The outputs ``y`` are (width, sequences, rows, m). ``unbiased`` and ``excess`` are as in
        `EstimatedRuns.unbiased`, or just ``y`` again.
        """
        rows = y.shape[2]
        if not self.rows:
            self._centre = np.sum(weights * y[0], axis=(0, 1)) / weights.sum()
        self.rows += rows

        # A variance is a mean product of two outputs, so each gets the root of its row's weight.
        roots = np.sqrt(weights)
        deviations = roots * (unbiased - self._centre)
        found = self.blocks.decomposition(deviations, None if excess is None else weights * excess)
        found = found._replace(mean=self._centre + np.mean(roots * deviations, axis=(0, 2)))
        sums = (old + rows * new for old, new in zip(self._sums, found, strict=True))
        self._sums = Decomposition(*sums)

        if self.blocks.over_box and self.blocks.wanted.all():
            second = self.blocks.interactions(roots * y)
            self._interaction_sums = self._interaction_sums + rows * second
        if sum(kept.size for kept in self.kept) < KEPT_VALUES:
            self._keep(y, weights[..., 0])

    def jackknife(self) -> Decomposition:
        """Return the estimate and those that each leave a sequence out, (..., 1 + sequences, m)."""
        return self._sums.map(lambda sums: sobol.leave_one_out(sums / self.rows))

    def decomposition(self) -> Decomposition:
        """Return the estimate from all sequences."""
        return self._sums.map(lambda sums: sums.mean(axis=-2) / self.rows)

    def interactions(self) -> Array:
        """Return the variances (d, d, m) of the pure interactions."""
        return self._interaction_sums / self.rows

    def _keep(self, y: Array, weights: Array) -> None:
        width, sequences, rows, m = y.shape
        if width == 1:  # nothing is random, so one sequence is the whole population
            sequences = 1
        copies = KEPT_COPIES if np.ptp(weights) else 1
        # Later rows tell more than further blocks of these, so leave room for them.
        n_blocks = max(2, KEPT_VALUES // (4 * copies * y[0].size))
        kept = y[:n_blocks, :sequences].swapaxes(0, 1)
        if copies > 1:  # each row is then kept about as often as it weighs
            picks = np.array([systematic(own, copies * rows, 1 / 2) for own in weights])
            kept = np.take_along_axis(kept, picks[:, None, :, None], axis=2)
        self.kept.append(kept.reshape(sequences, -1, m).copy())


class Request(NamedTuple):
    """Further rows of a sample."""

    sample: Sample
    x: Array  #: the model's inputs, block after block
    weights: Array  #: (len(x),)
    uniforms: Array  #: (len(x),)


class Sampler:
    """Adds rows to samples, in few large proposals, within ``budget`` runs.

    All samples use the same points, so their errors move together and cancel in comparisons.
    With an importance ``density``, the rows are moved to where the outputs vary most, and weighted.

    Attributes
    ----------
    spare
        The runs that are left.
    constant
        Which outputs have not varied so far.
    error
        The error so far, which goes out with each proposal.
    first
        Some good runs of the first round.
    """

    def __init__(
        self,
        space: Space,
        budget: int,
        sequences: int,
        rng: np.random.Generator,
        density: ImportanceDensity | None = None,
    ) -> None:
        self.space, self.spare, self.sequences = space, budget, sequences
        self.density = density
        self.constant = np.array(True)
        self.error = np.nan
        self.first = Runs(x=np.empty((0, 0)), y=np.empty((0, 0)), resolution=0)
        # A point holds each coordinate twice in a row: for A, and for B. A density takes
        # one more number, which comes last.
        size = 2 * (space.d + space.k) + bool(density)
        self._engines = [qmc.Sobol(size, rng=child) for child in rng.spawn(sequences)]
        self._points = np.empty((sequences, 0, size))
        self._seed_of_uniforms = int(rng.integers(2**63))

    def cost(self, blocks: Blocks) -> int:
        """Return the runs in one row of every sequence. Without randomness, one run serves all."""
        return 1 if blocks.width == 1 else blocks.width * self.sequences

    def grow(self, wanted: Iterable[tuple[Sample, int]]) -> Proposing[None]:
        """Add the given number of rows to each sample."""
        values_per_run = max(self.first.y.shape[1], len(self.space.names))
        most_runs = PROPOSAL_VALUES // values_per_run
        batch: list[Request] = []
        n_runs = 0
        for sample, rows in wanted:
            most_rows = max(most_runs // self.cost(sample.blocks), 1)
            end = sample.rows + rows
            for start in range(sample.rows, end, most_rows):
                batch.append(self._request(sample, start, min(start + most_rows, end)))
                n_runs += len(batch[-1].x)
                if n_runs >= most_runs // 2:
                    yield from self._run(batch)
                    batch, n_runs = [], 0
        if batch:
            yield from self._run(batch)

    def runs_of(self, sample: Sample, start: int, stop: int) -> Array:
        """Return the model's inputs for some rows of a sample."""
        return self._request(sample, start, stop).x

    def _request(self, sample: Sample, start: int, stop: int) -> Request:
        blocks, points = sample.blocks, self._rows(start, stop)
        if blocks.width == 1:
            points = points[:1]
        end = 2 * (self.space.d + self.space.k)
        a, b, weights = points[:, 0:end:2], points[:, 1:end:2], np.ones(len(points))
        if self.density and blocks.width > 1:
            a, b, weights = self.density.move(blocks, a, b, picker=points[:, end])
        x = blocks.runs(a, b, sample.theta)
        uniforms = np.random.default_rng([self._seed_of_uniforms, start]).random(len(x))
        return Request(sample, x, np.tile(weights, blocks.width), uniforms)

    def _rows(self, start: int, stop: int) -> Array:
        """Return the points of some rows, one sequence after another."""
        in_z = slice(2 * self.space.d)
        while (n_drawn := self._points.shape[1]) < stop:
            # Sobol' points are balanced in powers of two, so their number is doubled.
            more = np.stack([engine.random(n_drawn or 1) for engine in self._engines])
            more += SOBOL_OFFSET
            more[..., in_z] = special.ndtri(more[..., in_z])
            self._points = np.concatenate([self._points, more], axis=1)
        return np.concatenate(self._points[:, start:stop])

    def _run(self, batch: list[Request]) -> Proposing[None]:
        """Propose the runs of a batch at once, and give each sample its own."""
        _, *fields = zip(*batch, strict=True)
        x, weights, uniforms = map(np.concatenate, fields)
        runs = yield RowProposal(x, self.error, weights=weights, uniforms=uniforms)
        self.spare = max(self.spare - runs.cost, 0)
        if not self.first.y.size:
            good = np.flatnonzero(runs.good)[:FIRST_RUNS]
            self.first = Runs(runs.x[good], runs.y[good], runs.resolution, runs.noisy)

        failed = ~runs.good
        if failed.any():
            fill_in = FillIn(self.first.x, self.first.y)
            runs = replace(runs, y=fill_in(runs))
        constant = np.resize(self.constant, runs.y.shape[1])
        with_first = np.concatenate([self.first.y[:1, constant], runs.y[:, constant]])
        constant[constant] = constant_outputs(with_first, runs.resolution)
        self.constant = constant

        unbiased = runs.unbiased() if isinstance(runs, EstimatedRuns) else [runs.y]
        start = 0
        for sample, x, _, _ in batch:
            own, blocks = slice(start, start + len(x)), sample.blocks
            row_weights = self._by_block(weights[own, None], blocks)[0]
            outputs = (self._by_block(y[own], blocks) for y in (runs.y, *unbiased))
            sample.add(row_weights, *outputs)
            sample.failed_rows += weights[own] @ failed[own] / self.cost(blocks)
            start += len(x)

    def _by_block(self, y: Array, blocks: Blocks) -> Array:
        """Arrange the outputs of one request as (width, sequences, rows, m)."""
        if blocks.width == 1:
            y = y.repeat(self.sequences, axis=0)
        return y.reshape(blocks.width, self.sequences, -1, y.shape[1])
