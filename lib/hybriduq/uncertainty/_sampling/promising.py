"""The search of the box, by sampling, for the θ at which any statistic may be extreme.

1. A compass search starts from the centre, the corners and a few inner points.
2. Its long steps pass over a narrow peak. So it then tries the θ at which runs have shown an
   anomaly, and goes on from there in short steps if one of them is better.
"""

import numpy as np

from hybriduq.uncertainty._sampling.allocation import FIRST_ROWS, Allocation
from hybriduq.uncertainty._sampling.blocks import Blocks
from hybriduq.uncertainty._sampling.sampler import Sample
from hybriduq.uncertainty.anomalies import find_anomalies
from hybriduq.uncertainty.box import LEADERS, SHORT_STEP, Climb, both_sides, cover, scan_points
from hybriduq.uncertainty.method import Proposal, Proposing
from hybriduq.uncertainty.space import Array

#: The fewest and the most θ that are sampled to the full accuracy.
FEWEST_PLACES, MOST_PLACES = 4, 192
#: The inner points of the first scan of the box, and the search's steps. With nothing random a
#: try costs one run, so there can be many more.
SCAN, STEPS = 4, 0.5 ** np.arange(12)
SCAN_IF_CERTAIN, STEPS_IF_CERTAIN = 128, (2 / 3) ** np.arange(18)
#: The search compares θ on the same rows, so most of the noise cancels. It takes this share of the
#: rows that bring the overall error to twice tol.
SEARCH_ROWS = 1 / 8
#: If no earlier runs can show an anomaly, this many are made for that, given this many times more.
DENSE_SCAN, LEAST_RUNS_PER_SCAN = 1024, 8
#: An anomaly is a peak of its own if it gains this many times the slack. Less may be noise.
PEAK_GAIN = 4


def search_box(
    allocation: Allocation, suspects: Array | None, slack: float, runs: int
) -> Proposing[float]:
    """Add the θ that may hold an extreme to the places, and return what the search may miss.

    It spends about ``runs`` at most. ``suspects`` are as `Anomalies.theta`.
    """
    sampler, k = allocation.sampler, allocation.space.k
    blocks = Blocks(allocation.space, over_box=False)
    cost = sampler.cost(blocks)  # of one row at one θ
    reserve = sampler.spare - runs

    is_certain = blocks.width == 1
    scan, steps = (SCAN_IF_CERTAIN, STEPS_IF_CERTAIN) if is_certain else (SCAN, STEPS)
    most_starts = max(runs // (2 * cost), FEWEST_PLACES)
    starts = scan_points(k, scan)[:most_starts]

    # A step tries every interval from each leader: one way from a corner, and both from inside.
    # In return, a search usually ends after half of its steps.
    likely_tries = len(starts) + len(steps) * k * min(2**k, LEADERS)
    wanted_rows = 1 if is_certain else max(SEARCH_ROWS * allocation.largest.rows, FIRST_ROWS)
    rows = int(np.clip(runs // (cost * likely_tries), 1, wanted_rows))
    tried: list[Sample] = []

    def is_affordable(theta: Array) -> bool:
        return 0 < len(theta) * rows * cost <= sampler.spare - reserve

    def goals_at(theta: Array) -> Proposing[Array]:
        places = [Sample(blocks, point) for point in theta]
        yield from sampler.grow((place, rows) for place in places)
        tried.extend(places)
        return both_sides(allocation.criteria(places).rows().swapaxes(0, 1))

    def climb(search: Climb, at_starts: Array) -> Proposing[Climb]:
        search.tell(at_starts)
        while is_affordable(search.wanted):
            search.tell((yield from goals_at(search.wanted)))
        return search

    # 1. The compass search.
    search = yield from climb(Climb(starts, steps, slack), (yield from goals_at(starts)))
    values = search.values

    # 2. The anomalies, with the intervals that they leave open as at each leader.
    if suspects is None:
        suspects = yield from _scan_densely(allocation, runs)
    leaders = search.theta[cover(values, slack, LEADERS)[0]]
    crossed = np.where(np.isnan(suspects), leaders[:, None], suspects)
    crossed = np.unique(crossed.reshape(-1, k), axis=0)
    if is_affordable(crossed):
        values = np.vstack([values, (yield from goals_at(crossed))])
        gains = np.fmax.reduce(values) - np.fmax.reduce(search.values)
        if np.any(gains > PEAK_GAIN * slack):
            theta = np.vstack([search.theta, crossed])
            finer = Climb(theta, steps[steps < SHORT_STEP], slack, short_step=0)
            search = yield from climb(finer, values)
            values = search.values

    # Noise may have ranked the starts wrongly, so they are all kept.
    picks, missed = cover(values, slack, MOST_PLACES)
    allocation.places = [tried[i] for i in sorted({*range(len(starts)), *picks})]
    return search.doubt + missed


def _scan_densely(allocation: Allocation, runs: int) -> Proposing[Array]:
    """Return the `Anomalies.theta` of single runs at many θ, each at the inputs' medians."""
    sampler, space = allocation.sampler, allocation.space
    if runs < LEAST_RUNS_PER_SCAN * DENSE_SCAN:
        return np.empty((0, space.k))
    theta = scan_points(space.k, DENSE_SCAN)[-DENSE_SCAN:]
    scan = yield Proposal(space.physical(np.zeros((DENSE_SCAN, space.d)), theta), sampler.error)
    sampler.spare -= scan.cost
    if not scan.good.any():
        return np.empty((0, space.k))
    found = allocation.decomposition()
    sd = np.sqrt(np.where(found.variance > 0, found.variance, np.inf))
    return find_anomalies(theta[scan.good], (scan.y[scan.good] - found.mean) / sd).theta
