"""The search of the box for the θ at which given decisions have the least margin.

A quantile moves as the runs around it do: its derivative by θ is the mean of theirs. So a search
needs only those few runs, and their mean is smoother than the quantile, which follows one run at a
time. It holds only nearby, so the whole sample must confirm each move.
"""

import numpy as np

from hybriduq.uncertainty._operating.chance import ChanceConstraint
from hybriduq.uncertainty._operating.tail import lower_quantile
from hybriduq.uncertainty.box import Climb, scan_points
from hybriduq.uncertainty.decisions import Unit
from hybriduq.uncertainty.space import Array

#: The corners of the box, and as many inner points, that the whole sample scans, and that the few
#: runs scan.
SCANNED, FINELY_SCANNED = 8, 32
#: The few runs' share of the sample, and their least number.
NEAR_SHARE, FEWEST_NEAR = 1 / 16, 32
#: The steps, as shares of each interval. The worst case is usually a corner, so the first two go
#: to the next corners and just inside them. The others follow only if it is not.
CORNER_STEPS, INNER_STEPS = (1.0, 0.5**6), 0.5 ** np.arange(1, 9)
#: The most moves, and the shares of each that are tried in turn.
MOST_MOVES, MOVE_SHARES = 4, (1, 0.5, 0.25)
#: A move is not worth making if it gains less than this share of what doubles the failures.
NEGLIGIBLE_GAIN = 0.005


def worst_case(constraint: ChanceConstraint, u: Unit, cases: list[Unit], scan: bool) -> Unit:
    """Return the θ at which the decisions ``u`` have the least margin.

    The search starts from the known ``cases``, and with ``scan`` from all over the box too.
    """
    k = constraint.plant.space.k
    if k == 0:
        return ()
    starts = [*cases, *map(tuple, scan_points(k, SCANNED))] if scan else cases
    # Each limit may have a worst corner of its own, so each slack gets a search.
    slacks = np.array([constraint.slack(u, theta) for theta in starts])
    found = [
        _descend(constraint, u, starts[row], column, scan)
        for column, row in enumerate(slacks.argmin(axis=0))
    ]
    return min([*cases, *found], key=lambda theta: constraint.at(u, theta).joint)


def _descend(constraint: ChanceConstraint, u: Unit, theta: Unit, column: int, scan: bool) -> Unit:
    """Move ``theta`` for as long as that lowers one of the constraint's slacks."""

    def slack(theta: Unit) -> float:
        return constraint.slack(u, theta)[column]

    for _ in range(MOST_MOVES):
        move = _proposed(constraint, u, theta, column, scan) - theta
        way = (tuple((theta + share * move).tolist()) for share in MOVE_SHARES)
        worse = next((each for each in way if slack(each) < slack(theta)), theta)
        if worse == theta and not scan:
            break
        theta, scan = worse, False
    return theta


def _proposed(constraint: ChanceConstraint, u: Unit, theta: Unit, column: int, scan: bool) -> Array:
    """Return the θ that is worst for the runs that lie around a slack's quantile at ``theta``."""
    margins, weights = constraint.at(u, theta).margins[:, column], constraint.weights
    quantile = constraint.slack(u, theta)[column]
    count = max(int(NEAR_SHARE * len(margins)), FEWEST_NEAR)
    first = max(np.sum(margins < quantile) - count // 2, 0)
    near = np.argsort(margins, kind="stable")[first : first + count]
    doubling = lower_quantile(margins, weights, 2 * constraint.allowed) - quantile
    negligible = NEGLIGIBLE_GAIN * max(doubling, 0)

    def climb(starts: Array, steps: Array | tuple[float, ...]) -> tuple[Array, float]:
        """Return the θ with the least mean margin, and its gain on the first start."""
        search = Climb(starts, steps, negligible)
        while len(search.wanted):
            own = constraint.margins_over_box(u, near, search.wanted)[..., column]
            search.tell(-np.average(own, axis=1, weights=weights[near])[:, None])
        return search.theta[search.values.argmax()], search.values.max() - search.values[0, 0]

    start = np.array([theta])
    starts = np.vstack([start, scan_points(len(theta), FINELY_SCANNED)]) if scan else start
    worst, gain = climb(starts, CORNER_STEPS)
    if not np.isin(worst, [0, 1]).all():
        worst, further = climb(worst[None], INNER_STEPS)
        gain += further
    return worst if gain > negligible else start[0]
