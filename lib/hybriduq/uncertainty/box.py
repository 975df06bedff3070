"""Searching the box of epistemic parameters θ for the extremes of many goals at once.

A goal is any number that depends on θ, such as the mean of one output or one of its indices. One
try at a θ gives the values of all goals, so they share their tries. Every goal is maximised. NaN
stands for a goal that is undefined at some θ, and numpy's ``fmax`` and ``fmin`` pass over it.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

from hybriduq.uncertainty.space import Array, corners

#: The most points around which one step of `Climb` looks, and the most that it then moves to.
LEADERS = 24
#: From this step length on, a search ends as soon as no gain is worth pursuing.
SHORT_STEP = 1 / 16


def scan_points(k: int, count: int) -> Array:
    """Return the centre, ``count`` corners (or all, if there are fewer) and ``count`` inner θ."""
    centre = np.full((1, k), 0.5)
    inner = qmc.Sobol(k, rng=0).random(count)
    outer = corners(k) if 2**k <= count else inner.round()
    return np.concatenate([centre, outer, inner])


def both_sides(values: Array) -> Array:
    """Turn statistics (n, ...) into goals (n, 2 × size): each one, and then each one negated."""
    return np.stack([values, -values], axis=1).reshape(len(values), -1)


def pinched(theta: Array) -> Array:
    """Return ``theta`` (..., k) with each interval in turn at its midpoint, and then as it is."""
    k = theta.shape[-1]
    at_midpoint = np.eye(k + 1, k, dtype=bool)
    return np.stack([np.where(row, 0.5, theta) for row in at_midpoint])


def narrowing_of(widths: Array) -> Array:
    """Return each interval's relative gain (k, m), from a band's widths at the `pinched` θ."""
    with_midpoint, whole = widths[:-1], widths[-1]
    return 1 - with_midpoint / np.where(whole > 0, whole, np.inf)


def cover(values: Array, slack: float, most: int) -> tuple[list[int], float]:
    """Pick few of n points that come within ``slack`` of every goal's greatest value.

    ``values`` is (n, goals). Each pick is the point that serves most of the goals that are still
    open. Also returns by how much the picks miss a goal, which is more if ``most`` are too few.
    """
    values = values[:, np.isfinite(values).any(axis=0)]
    greatest = np.nanmax(values, axis=0)
    shortfall = np.nan_to_num(greatest - values, nan=1.0)
    serves = shortfall <= slack

    picks: list[int] = []
    missed = np.full(len(greatest), np.inf)  # each goal's least shortfall among the picks
    while len(picks) < most:
        is_open = missed > slack
        if picks and not is_open.any():
            break
        merit = serves[:, is_open] @ np.minimum(missed[is_open], 1)
        picks.append(int(merit.argmax()))
        missed = np.minimum(missed, shortfall[picks[-1]])
    return picks, float(missed.max(initial=0))


class Climb:
    """Maximises every goal over the box, by a compass search.

    For each step length, it tries a step down and a step up in every interval from the leading
    points. Each goal then makes all the moves that helped it, together. Like a method of analysis
    it evaluates nothing itself: `tell` it the values at ``wanted``, for as long as they are
    affordable.

    Parameters
    ----------
    starts
        (n, k), the first points.
    steps
        The step lengths as fractions of the intervals, the longest first.
    slack
        A gain that is not worth pursuing.
    short_step
        The step length from which the search may end early. A narrow peak needs zero.

    Attributes
    ----------
    wanted
        (n, k), the points to try next. There are none at the end.
    theta
        (n, k), the points tried so far, in order.
    values
        (n, goals), their values.
    doubt
        About how much more a goal might gain.
    """

    def __init__(
        self, starts: Array, steps: Iterable[float], slack: float, short_step: float = SHORT_STEP
    ) -> None:
        self.theta = starts[:0]
        self.values = np.empty((0, 0))
        self.doubt = np.inf
        self._slack, self._short_step = slack, short_step
        self._row_of: dict[bytes, int] = {}
        self._search = self._points(starts, steps)
        self.wanted = next(self._search)

    def tell(self, values: Array) -> None:
        """Take in the values (n, goals) at ``wanted``."""
        self.values = np.vstack([self.values, values]) if self.values.size else values
        self.theta = np.vstack([self.theta, self.wanted])
        self._row_of = {point.tobytes(): row for row, point in enumerate(self.theta)}
        self.wanted = next(self._search, self.theta[:0])

    @property
    def _best(self) -> Array:
        """Each goal's greatest value so far."""
        return np.fmax.reduce(self.values)

    def _points(self, starts: Array, steps: Iterable[float]) -> Iterator[Array]:
        """Yield the points to try, batch after batch."""
        yield starts
        spread = np.nan_to_num(self._best - np.fmin.reduce(self.values)).max()
        k = starts.shape[1]
        down_stay_up = np.stack([-np.eye(k), np.zeros((k, k)), np.eye(k)])

        unfinished = left_waiting = 0.0
        for step in steps:
            # If the search ends here: near a smooth peak, a goal changes with the distance squared.
            self.doubt = max(unfinished, spread * step**2)
            best_before = self._best

            # Look around the leaders, one interval at a time.
            picks, _ = cover(self.values, self._slack, LEADERS)
            leaders = self.theta[picks]
            around = np.clip(leaders[:, None, None] + step * down_stay_up, 0, 1)
            yield from self._untried(around)
            moves = _joint_moves(leaders, self._values_at(around), step, self._slack)

            # Move. The goals that hope for most go first, and the others' hopes remain as doubt.
            hope = np.nan_to_num(moves.hoped_value - best_before, neginf=0)
            served, waiting = np.split(_most_hopeful(moves.target, hope), [LEADERS])
            yield from self._untried(moves.target[served])

            # The next step is half as long. It gains about half as much on a slope, and a quarter
            # as much beside a peak.
            gained = np.nan_to_num(self._best - best_before).max()
            left_waiting = hope[waiting].max(initial=0)
            unfinished = max(gained / 2, moves.lopsidedness.max() / 4, left_waiting)
            self.doubt = unfinished
            if step <= self._short_step and unfinished < self._slack:
                return

        # What still varies over the shortest step is sampling noise, which has its own error.
        self.doubt = max(min(self.doubt, self._slack), left_waiting)

    def _untried(self, theta: Array) -> Iterator[Array]:
        """Yield those of the points ``theta`` (..., k) that have not been tried, if any."""
        distinct = np.unique(theta.reshape(-1, theta.shape[-1]), axis=0)
        is_new = [point.tobytes() not in self._row_of for point in distinct]
        if any(is_new):
            yield distinct[is_new]

    def _values_at(self, theta: Array) -> Array:
        """Return the values (..., goals) at points (..., k) that have been tried."""
        *shape, k = theta.shape
        rows = [self._row_of[point.tobytes()] for point in theta.reshape(-1, k)]
        return self.values[rows].reshape(*shape, -1)


class JointMoves(NamedTuple):
    """Where each goal should go next."""

    target: Array  #: (goals, k)
    hoped_value: Array  #: (goals,), at the target
    #: (goals, k), the gap between the values on the two sides of the point that the goal leaves.
    #: Such a gap means that a peak lies beside that point, unless the slope leads to a face.
    lopsidedness: Array


def _joint_moves(leaders: Array, seen: Array, step: float, slack: float) -> JointMoves:
    """Return each goal's most promising move from one of the ``leaders`` (n, k).

    ``seen`` is (leader, direction, interval, goal), for the directions down, stay and up.
    """
    _, _, k, n_goals = seen.shape
    comparable = np.where(np.isnan(seen), -np.inf, seen)
    here = comparable[:, 1]
    gains = np.zeros_like(here)
    np.subtract(comparable.max(axis=1), here, out=gains, where=here > -np.inf)
    directions = np.where(gains > slack / k, comparable.argmax(axis=1) - 1, 0)

    # If the intervals act independently, the gains of their moves add up.
    hoped = here[:, 0] + gains.sum(axis=1)
    leader, goal = hoped.argmax(axis=0), np.arange(n_goals)
    origin = leaders[leader]
    target = np.clip(origin + step * directions[leader, :, goal], 0, 1)

    down, up = seen[leader, 0, :, goal], seen[leader, 2, :, goal]
    is_inside = ~np.isin(origin, [0, 1]) & ~np.isin(target, [0, 1])
    gap = np.nan_to_num(np.abs(up - down), posinf=0)
    return JointMoves(target, hoped[leader, goal], gap * is_inside)


def _most_hopeful(targets: Array, hope: Array) -> Array:
    """Return one goal for each distinct target, in the order of falling ``hope``."""
    order = np.argsort(-hope, kind="stable")
    _, firsts = np.unique(targets[order], axis=0, return_index=True)
    return order[np.sort(firsts)]
