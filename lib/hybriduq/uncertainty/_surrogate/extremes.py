"""The extremes of an expansion's statistics over the whole epistemic box.

`box.Climb` would try every output at every θ, which is too slow for a trajectory of hundreds of
outputs. An expansion allows better. With the other inputs' θ held, trying one input's θ costs next
to nothing (`quadratic_forms`). So each goal scans the whole box of one input at a time, zooms in on
the best point, and repeats until nothing moves.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hybriduq.uncertainty._criteria import Criteria, at_fixed_theta
from hybriduq.uncertainty._surrogate.basis import CELLS
from hybriduq.uncertainty._surrogate.expansion import BLOCK, Expansion
from hybriduq.uncertainty._surrogate.quadratic_forms import NO_INDEX, Goals, QuadraticForms
from hybriduq.uncertainty._terms import TINY
from hybriduq.uncertainty.box import narrowing_of, pinched, scan_points
from hybriduq.uncertainty.space import Array
from hybriduq.uncertainty.statistics import BAND, Decomposition, Statistics

#: A gain that is not pursued, and how closely an extreme is then found, in the units of ``error``.
NEGLIGIBLE, RESOLUTION = 2e-5, 1e-4
#: The most visits to each input, and the most halvings of a grid cell.
SWEEPS, ZOOMS = 12, 9
#: From this many outputs on, each gets the light search.
MANY_OUTPUTS = 8
#: The least value is the greatest of the negated statistic.
SIDES = np.array([-1.0, 1.0])


class Effort(NamedTuple):
    """How hard a search works. A small error in θ changes an extreme only to second order."""

    dropped_share: float  #: of the variance, in terms that the search leaves out
    most_terms: int
    scan: int  #: the inner points in the first scan of the whole box
    starts: int  #: how many of its best points are improved


THOROUGH = Effort(dropped_share=1e-8, most_terms=3000, scan=128, starts=4)
LIGHT = Effort(dropped_share=1e-6, most_terms=250, scan=16, starts=1)


class BoxSearch:
    """Finds where the `Criteria` of each output are least and greatest.

    ``floor`` (m,) is the variance at fixed θ below which indices count as undefined. A ``quick``
    search stays on each input's grid, which is close enough to judge the extremes' error.
    """

    def __init__(
        self, expansion: Expansion, floor: Array, edges: Sequence[float] = (), quick: bool = False
    ) -> None:
        many = expansion.coefficients.shape[1] >= MANY_OUTPUTS
        self.effort = LIGHT if quick or many else THOROUGH
        self.quick = quick
        self.expansion = expansion.pruned(self.effort.dropped_share, self.effort.most_terms)
        self.expansion.coefficients[0] = 0  # a large mean would swamp the quadratic forms
        self.space, self.floor, self.edges = expansion.bases.space, floor, edges
        self.variance = expansion.variance.clip(TINY)

        self._scan = scan_points(self.space.k, self.effort.scan)
        self._scanned = self.criteria(self._scan)
        #: The rows of each group of criteria.
        self.rows = self._scanned.row_numbers()

    def criteria(self, theta: Array) -> Criteria:
        """Return the criteria at each θ, as (rows, n, m)."""
        return at_fixed_theta(self.expansion.given(theta), self.variance, self.floor, self.edges)

    def extremes(self, rows: Array) -> Array:
        """Return the best θ for each side, row and output, as (2, len(rows), m, k)."""
        # Each goal starts from its best few points of the scan.
        scanned = self._scanned.rows()[rows].swapaxes(0, 1)
        values = scanned[:, None] * SIDES[:, None, None]  # (θ, side, row, output)
        ranking = np.argsort(-np.nan_to_num(values, nan=-np.inf), axis=0, kind="stable")
        starts = ranking[: self.effort.starts]
        theta = self._scan[starts]
        best = np.take_along_axis(values, starts, axis=0)

        # The goals that θ moves at all are improved, in batches that fit in memory.
        varies = np.fmax.reduce(values) - np.fmin.reduce(values) > RESOLUTION
        jobs = np.argwhere(np.broadcast_to(varies, starts.shape))
        batch_size = BLOCK // (2 * len(self.expansion.terms)) + 1
        for first in range(0, len(jobs), batch_size):
            batch = tuple(jobs[first : first + batch_size].T)
            _, side, row, output = batch
            goals = self._goals(SIDES[side], rows[row], output)
            theta[batch], best[batch] = self._improve(goals, theta[batch])

        winner = np.nan_to_num(best, nan=-np.inf).argmax(axis=0)
        return np.take_along_axis(theta, winner[None, ..., None], axis=0)[0]

    def _goals(self, sign: Array, row: Array, output: Array) -> Goals:
        """Say which statistic each ``row`` of the criteria is."""
        rows, n_rows = self.rows, len(self.rows.rows())
        on_mean, on_sd = np.zeros((2, n_rows))
        on_mean[rows.moments] = 1, 0
        on_sd[rows.moments] = 0, 1
        on_mean[rows.edges] = 1
        on_sd[rows.edges] = self.edges
        index_of = np.full(n_rows, NO_INDEX)
        index_of[rows.first_order] = index_of[rows.total_order] = np.arange(self.space.d)

        overall_sd = np.sqrt(self.variance[output])
        return Goals(
            sign=sign,
            output=output,
            on_mean=on_mean[row] / overall_sd,
            on_sd=on_sd[row] / overall_sd,
            index_of=index_of[row],
            is_total=np.isin(row, rows.total_order),
            floor=self.floor[output],
        )

    def _improve(self, goals: Goals, theta: Array) -> tuple[Array, Array]:
        """Improve the starting points (n, k), and return them with their values."""
        expansion, owner = self.expansion, self.space.owner
        inputs = [i for i, lines in expansion.lines.items() if lines.degree]
        factors = {i: expansion.factors(i, theta[:, owner == i]) for i in inputs}
        value = np.full(len(theta), -np.inf)
        # A goal is done when all inputs have been visited since its last gain, or for it.
        visits_since_gain = np.zeros(len(theta), dtype=int)

        for i in inputs * SWEEPS:
            active = np.flatnonzero(visits_since_gain < len(inputs))
            if not len(active):
                break
            # Each goal's coefficients, with the other inputs at that goal's present θ.
            c = expansion.coefficients.take(goals.output[active], axis=1)
            for j in set(inputs) - {i}:
                expansion.lines[j].apply(factors[j][active], c)
            forms = QuadraticForms.along(expansion, i, c, goals.take(active))

            before = forms.values(factors[i][active, None])[:, 0]
            point, after = self._best_point(i, forms)
            value[active] = np.maximum(after, before)
            visits_since_gain[active[after > before + NEGLIGIBLE]] = 0
            visits_since_gain[active] += 1

            if (better := after > before).any():
                theta[np.ix_(active[better], owner == i)] = point[better]
                factors[i][active[better]] = expansion.factors(i, point[better])
        return theta, value

    def _best_point(self, i: int, forms: QuadraticForms) -> tuple[Array, Array]:
        """Return each goal's best θ of input i, and its value there."""
        grid = self.expansion.bases.each[i].grid
        values = forms.values(self.expansion.factors(i, grid)[None])
        point, best = grid[values.argmax(axis=1)], values.max(axis=1)

        # A corner that beats its near neighbours in the grid is the extreme.
        is_corner = np.isin(point, [0, 1]).all(axis=1)
        inside = np.flatnonzero(~is_corner)
        if len(inside) and not self.quick:
            point[inside], best[inside] = self._zoom(i, forms.take(inside), point[inside])
        return point, best

    def _zoom(self, i: int, forms: QuadraticForms, point: Array) -> tuple[Array, Array]:
        """Move each goal's ``point`` (n, intervals of input i) by ever shorter steps."""
        n, k = point.shape
        moves = np.array(list(itertools.product([0, -1, 1], repeat=k))) / CELLS[k]
        for _ in range(ZOOMS):
            moves = moves / 2
            tried = np.clip(point[:, None] + moves, 0, 1)
            factors = self.expansion.factors(i, tried.reshape(-1, k))
            values = forms.values(factors.reshape(n, len(moves), *factors.shape[1:]))
            point = tried[np.arange(n), values.argmax(axis=1)]
            best = values.max(axis=1)
            if np.all(values.min(axis=1) >= best - RESOLUTION):
                break
        return point, best


class ExpansionBounds:
    """An expansion's bounds and narrowing, found when they are first asked for.

    The variance of the ``noise`` (m,) is added at every θ.
    """

    def __init__(self, expansion: Expansion, floor: Array, noise: Array) -> None:
        self._expansion, self._floor, self._noise = expansion, floor, noise

    @cached_property
    def search(self) -> BoxSearch:
        """The search, with the two edges of the band."""
        return BoxSearch(self._expansion, self._floor, edges=(-BAND, BAND))

    @cached_property
    def theta(self) -> Array:
        """The places (2, rows, m, k) of all extremes."""
        return self.search.extremes(self.search.rows.rows())

    @cached_property
    def bounds(self) -> tuple[Statistics, Statistics]:
        """The least and the greatest value of each statistic."""
        # Each output is tried at all of its θ, which also serves the correlated inputs.
        found = _at_own_theta(self._expansion, self.theta)
        found = found._replace(variance=found.variance + self._noise)
        return found.statistics(self._floor).extremes()

    @cached_property
    def narrowing(self) -> Array:
        """The band's relative gain (k, m) from fixing each interval at its midpoint."""
        reaches = []
        for side, places, edge in zip(SIDES, self.theta, self.search.rows.edges, strict=True):
            found = _at_own_theta(self.search.expansion, pinched(places[edge]))
            sd = np.sqrt(found.variance + self._noise)
            reaches.append(side * found.mean + BAND * sd)
        return narrowing_of(np.sum(reaches, axis=0))


def _at_own_theta(expansion: Expansion, theta: Array) -> Decomposition:
    """Return the decomposition (..., n, m) of each output at its own ``theta`` (..., m, k)."""
    m, k = theta.shape[-2:]
    outputs = np.resize(np.arange(m), theta.size // k)
    jobs = np.column_stack([theta.reshape(-1, k), outputs])
    distinct, row = np.unique(jobs, axis=0, return_inverse=True)  # most extremes share corners
    found = expansion.given(theta=distinct[:, :k], outputs=distinct[:, k].astype(int))
    rows = row.reshape(-1, m)
    return found.map(lambda field: field[..., rows, 0])
