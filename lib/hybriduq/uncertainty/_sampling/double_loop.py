"""The sampling method: pick-freeze over the whole box, and an inner loop at each promising θ.

1. Sample all inputs and θ together, which gives the moments, the indices and the variance split.
2. With a box, search it for the θ at which any statistic is extreme, and start a sample at each
   (`promising`).
3. Add rows wherever the error is still above tol (`allocation`).
"""

from functools import partial

import numpy as np

from hybriduq.uncertainty._sampling.allocation import FIRST_ROWS, FLOOR, Allocation
from hybriduq.uncertainty._sampling.blocks import Blocks
from hybriduq.uncertainty._sampling.promising import FEWEST_PLACES, search_box
from hybriduq.uncertainty._sampling.sampler import Sample, Sampler
from hybriduq.uncertainty._sampling.weighted_rows import ImportanceDensity
from hybriduq.uncertainty.box import LEADERS, both_sides, cover, narrowing_of, pinched
from hybriduq.uncertainty.distribution import Distribution, stored
from hybriduq.uncertainty.method import Estimate, KnownBounds, Proposal, Proposing, Share
from hybriduq.uncertainty.space import Array, Space
from hybriduq.uncertainty.statistics import Decomposition, Statistics
from hybriduq.uncertainty.twins import Twins, credit_noise, rounding_variance

#: The fewest and the most independent sequences.
FEWEST_SEQUENCES, SEQUENCES = 4, 16
#: The shares of the remaining runs that a stage may take, so that the later ones get theirs.
SMALL_SHARE, LARGE_SHARE = 1 / 6, 1 / 3
#: Gains below this share of tol, or below this much, are not pursued.
SLACK_SHARE, LEAST_SLACK = 1 / 8, 1e-4
#: The most θ whose outputs are kept for quantiles though no edge of the band is extreme there.
OTHER_PLACES = 8


def least_runs(space: Space) -> int:
    """Return the runs below which sampling tells little."""
    return SEQUENCES * FIRST_ROWS // 2 * _runs_per_row(space)


def sample(
    space: Space,
    tol: float,
    budget: int,
    n_blind: int,
    rng: np.random.Generator,
    density: ImportanceDensity | None = None,
    suspects: Array | None = None,
) -> Proposing[Estimate]:
    """Sample until the error meets ``tol``, or the ``budget`` of runs ends.

    The sample starts with at least ``n_blind`` independent points, which are its runs A and B.
    ``suspects`` are the `Anomalies.theta` that earlier runs have shown, if there were any runs.
    """
    sequences = _affordable_sequences(space, budget)
    sampler = Sampler(space, budget, sequences, rng, density)
    allocation = Allocation(sampler)

    # 1. The first rows, whose number is a power of two.
    full_rows = max(n_blind - 1, 0) // (2 * sequences)
    first_rows = max(2 ** full_rows.bit_length(), FIRST_ROWS)
    yield from allocation.start(int(SMALL_SHARE * budget) if space.k else budget, first_rows)
    twins = yield from _measure_noise(allocation, tol or 1 / np.sqrt(budget), rng)
    noise_error = twins.error(allocation.decomposition().variance)

    # 2. The search of the box.
    search_error = 0.0
    if space.k:
        yield from allocation.run(2 * tol, int(SMALL_SHARE * sampler.spare))
        slack, runs = max(SLACK_SHARE * tol, LEAST_SLACK), int(LARGE_SHARE * sampler.spare)
        search_error = yield from search_box(allocation, suspects, slack, runs)
        narrowing = yield from _narrowing(allocation)

    # 3. More rows, for what those two errors leave of tol.
    aim = max(tol - search_error - noise_error, tol / 2)
    error = search_error + (yield from allocation.run(aim, sampler.spare))

    found = allocation.decomposition()
    if space.k:
        box, shown = (
            KnownBounds(_bounds(allocation, found), narrowing),
            _outermost(allocation, tol / 2),
        )
    else:
        box, shown = KnownBounds.without_box(found), [allocation.largest]
    if tol == 0 and sampler.spare:
        yield from _spend_on_quantiles(shown[0], sampler.spare, rng)

    noise = twins.variance
    if sampler.first.noisy and not twins.n_pairs:
        # No runs were left for twins. Noise is in every total and in no first-order variance.
        noise = np.min(found.total - found.first, axis=0).clip(min=0)
        noise_error = np.max(noise / np.where(sampler.constant, np.inf, found.variance))
    estimate = summary(allocation, error, box, shown)
    return credit_noise(estimate, noise, noise_error) if noise.any() else estimate


def summary(
    allocation: Allocation, error: float, box: KnownBounds, shown: list[Sample]
) -> Estimate:
    """Return what the samples have found. The samples that are ``shown`` give the quantiles."""
    found, largest = allocation.decomposition(), allocation.largest
    n_blind = 2 * allocation.sampler.sequences * largest.rows
    kept = [np.concatenate(each.kept, axis=1) for each in shown]
    # A probability may also be extreme at another θ. The few rows there would make every bound
    # wide, so they count as they are, as one sequence.
    others = [np.concatenate(each.kept, axis=1) for each in allocation.places if each not in shown]
    kept += [y.reshape(1, -1, y.shape[-1]) for y in others[:OTHER_PLACES]]
    return Estimate(
        decomposition=found,
        second=allocation.of_indices[0].interactions(),
        box=box,
        constant=allocation.sampler.constant,
        error=error,
        n_blind=n_blind,
        distribution=Distribution(partial(stored, kept), 0 * found.mean, may_have_gaps=True),
        failed=Share(largest.failed_rows / largest.rows, n_blind),
    )


def _runs_per_row(space: Space) -> int:
    """Return the runs that one row of one sequence takes in the smallest analysis."""
    runs = Blocks(space, over_box=True).width
    if space.k:
        runs += Blocks(space, over_box=True, wanted=False).width
        runs += FEWEST_PLACES * Blocks(space, over_box=False).width
    return runs


def _affordable_sequences(space: Space, budget: int) -> int:
    """Return how many sequences can have two rows each, or refuse too small a ``budget``."""
    runs_per_row = _runs_per_row(space)
    least = FEWEST_SEQUENCES * runs_per_row * (2 if space.k else 1)
    if budget < least:
        raise ValueError(f"max_runs is too few to sample these inputs: give {least - budget} more.")
    return int(np.clip(budget // (2 * runs_per_row), FEWEST_SEQUENCES, SEQUENCES))


def _measure_noise(
    allocation: Allocation, tol: float, rng: np.random.Generator
) -> Proposing[Twins]:
    """Return the rounding of the first runs and, if the model is noisy, some twins."""
    sampler, space = allocation.sampler, allocation.space
    # Whole numbers that come from discrete inputs have not been rounded.
    twins = Twins(space, rounding_variance(sampler.first.y) * (not space.levels), rng)
    if sampler.first.noisy:
        variance, runs = allocation.decomposition().variance, int(SMALL_SHARE * sampler.spare)
        sampler.spare -= yield from twins.refine(variance, tol, runs, sampler.error)
    return twins


def _narrowing(allocation: Allocation) -> Proposing[Array]:
    """Return the band's relative gain (k, m) from fixing each interval at its midpoint."""
    sampler, n_copies = allocation.sampler, allocation.space.k + 1
    blocks = Blocks(allocation.space, over_box=False, wanted=False)
    # The rows that each edge of the band can afford, over all θ and with their pinched copies.
    all_rows = int(SMALL_SHARE * sampler.spare) // (2 * n_copies * sampler.cost(blocks))
    most_leaders = int(np.clip(all_rows, 1, LEADERS))

    reaches = []
    for edge, side in enumerate((-1, 1)):
        reach = side * allocation.criteria(allocation.places).edges[edge]
        outermost, _ = cover(reach, LEAST_SLACK, most_leaders)
        leaders = [allocation.places[i] for i in outermost]
        rows = np.clip(all_rows // len(leaders), 1, leaders[0].rows)

        copies = [Sample(blocks, theta) for leader in leaders for theta in pinched(leader.theta)]
        yield from sampler.grow((copy, rows) for copy in copies)
        reach = side * allocation.criteria(copies).edges[edge]
        by_leader = reach.reshape(len(leaders), n_copies, -1)
        reaches.append(np.nan_to_num(by_leader.max(axis=0)))
    return narrowing_of(np.sum(reaches, axis=0))


def _bounds(allocation: Allocation, found: Decomposition) -> tuple[Statistics, Statistics]:
    """Return the least and the greatest value of each statistic among the sampled θ."""
    by_theta = Decomposition.stack((place.decomposition() for place in allocation.places), axis=-2)
    return by_theta.statistics(FLOOR * found.variance).extremes()


def _outermost(allocation: Allocation, slack: float) -> list[Sample]:
    """Return the samples at the θ where a mean, an SD or an edge of the band is extreme."""
    values = allocation.criteria(allocation.places)
    by_place = np.concatenate([values.moments, values.edges]).swapaxes(0, 1)
    picks, _ = cover(both_sides(by_place), slack, most=len(allocation.places))
    return [allocation.places[i] for i in picks]


def _spend_on_quantiles(sample: Sample, n_runs: int, rng: np.random.Generator) -> Proposing[None]:
    """Make runs that are too few for another row, and keep them with the ``sample``."""
    space = sample.blocks.space
    z = rng.standard_normal((n_runs, space.d))
    runs = yield Proposal(space.physical(z, sample.theta))
    sequences, _, m = sample.kept[0].shape
    y = runs.y[runs.good]
    odd = len(y) % sequences
    sample.kept.append(y[odd:].reshape(sequences, -1, m))
