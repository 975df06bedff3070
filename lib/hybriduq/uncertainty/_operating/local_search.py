"""The search for plain decisions: a scan of their ranges, and local searches from its best points.

A local search is SLSQP on the whole sample, repeated with ever shorter difference steps. The long
steps see past a kink, a plateau or a solver's noise, and the short ones place the optimum. So the
model need not be smooth. This is called implicit filtering.
"""

from contextlib import suppress
from itertools import pairwise

import numpy as np
from scipy import spatial, special
from scipy.stats import qmc

from hybriduq.uncertainty._operating.chance import ChanceConstraint
from hybriduq.uncertainty.decisions import Unit
from hybriduq.uncertainty.runs.ledger import FailedRunsError
from hybriduq.uncertainty.slsqp import Slsqp, central_differences, merit, scales_of, violation
from hybriduq.uncertainty.space import Array

#: The Sobol' points of the scan: for each decision and one more, and at most.
SCAN_PER_DECISION, MOST_SCANNED = 16, 256
#: A point of the scan starts a search if it beats this many nearest ones for each decision. At
#: most the second number of them do.
NEIGHBOURS_PER_DECISION, MOST_STARTS = 4, 2
#: No search starts from there if this many points lead straight down to a known optimum.
POINTS_ON_THE_WAY = 5
#: The difference steps, in the decisions' `units`. Only a narrow valley needs the shortest.
COARSE_STEP, MEDIUM_STEP, FINE_STEPS = 0.05, 0.005, (1e-4, 1e-5, 1e-6)
#: The cost and the constraints are scaled by how much they change over this share of a unit.
PROBE = 0.25
#: With this guess of the cost's curvature, SLSQP's first move is about as long.
CURVATURE = 1 / PROBE**2
#: In that scale, SLSQP's clearance as a share of the step, its tolerance, and its iterations.
CLEARANCE, TOLERANCE, MOST_ITERATIONS = 0.02, 1e-6, 60
#: A search is repeated in a unit this many times smaller, if a decision comes out that small.
ZOOM = 12
#: The edge of the constraints is sought between two points to within this share of the step.
EDGE_SHARE = 0.1
#: A solve that ends outside the constraints retreats by these multiples of the step, in turn.
RETREATS = (1, 4, 16)
#: SLSQP may miss the end of a range by this share of it.
ROUND_OFF = 1e-12


class LocalSearch:
    """Minimises ``sign`` × the objective, subject to the chance constraint in all ``cases``.

    The caller may add to the list of cases, and change the constraint's sample, between calls.
    """

    def __init__(
        self, constraint: ChanceConstraint, cases: list[Unit], sign: int, rng: np.random.Generator
    ) -> None:
        self.constraint, self.cases, self.sign = constraint, cases, sign
        self.plant, self.decisions = constraint.plant, constraint.plant.decisions
        count = min(SCAN_PER_DECISION * (self.decisions.size + 1), MOST_SCANNED)
        exponent = int(np.ceil(np.log2(count)))
        self._scanned = qmc.Sobol(self.decisions.size, rng=rng).random_base2(exponent)
        self._n_scanned_cases = 0

    def minimize(self, u: Unit) -> Unit:
        """Return the best point, or the least infeasible one, from ``u`` or from the scan."""
        if self._n_scanned_cases == len(self.cases):  # The problem has hardly changed.
            u = self._refine(self.adjust(u))
            if self.is_feasible(u):
                return u
        self._n_scanned_cases = len(self.cases)
        found = [self._approach(u)]
        for start in self._starts(found[0]):
            with suppress(FailedRunsError):  # As in the scan.
                if not any(self._is_downhill(start, optimum) for optimum in found):
                    found.append(self._approach(start))
        return self._refine(self._best(found))

    def adjust(self, u: Unit) -> Unit:
        """Follow a small shift of the constraints from the optimum ``u``."""
        u = self._solve(u, self.decisions.units(u), MEDIUM_STEP)
        return u if self.is_feasible(u) else self._refine(u)

    def is_feasible(self, u: Unit) -> bool:
        """Whether ``u`` meets every constraint."""
        return bool(self._rank(u)[0] == 0)

    def _values(self, points: list[Unit]) -> Array:
        """Return a row for each point: the cost, and then the numbers that must not be negative."""
        slacks = [
            np.hstack([self.constraint.slack(u, case) for case in self.cases]) for u in points
        ]
        costs = [self.sign * self.plant.objective(u) for u in points]
        return np.column_stack([costs, slacks])

    def _scan(self) -> Array:
        """Return each scanned point's merit, from a few runs whose margins are taken as normal.

        A model often fails in a corner of generous ranges. The merit there is infinite.
        """
        score = -special.ndtri(self.constraint.allowed)
        rows = {}
        for i, point in enumerate(self._scanned):
            with suppress(FailedRunsError):
                (objective,), (margins,) = self.plant.sketch(point[None], self.cases)
                slack = margins.mean(axis=0) - score * margins.std(axis=0)
                rows[i] = np.append(self.sign * objective, slack)
        merits = np.full(len(self._scanned), np.inf)
        if rows:
            values = np.array(list(rows.values()))
            merits[list(rows)] = merit(values / scales_of(values))
        return merits

    def _starts(self, known: Unit) -> list[Unit]:
        """Return the scanned points that beat their neighbours, away from a ``known`` optimum."""
        merits = self._scan()
        points, with_known = np.vstack([self._scanned, known]), np.append(merits, -np.inf)
        count = min(NEIGHBOURS_PER_DECISION * len(known), len(merits) // 4)
        _, neighbours = spatial.KDTree(points).query(self._scanned, 1 + count)
        is_start = merits < with_known[neighbours[:, 1:]].min(axis=1)
        is_start[merits.argmin()] |= not self.is_feasible(known)
        best_first = [row for row in np.argsort(merits, kind="stable") if is_start[row]]
        return [tuple(self._scanned[row].tolist()) for row in best_first[:MOST_STARTS]]

    def _is_downhill(self, start: Unit, optimum: Unit) -> bool:
        """Tell whether the straight way to a known optimum gets better at every step."""
        way = map(tuple, np.linspace(start, optimum, POINTS_ON_THE_WAY).tolist())
        return all(earlier > later for earlier, later in pairwise(map(self._rank, way)))

    def _approach(self, u: Unit) -> Unit:
        """Solve with the long steps, and again in smaller units if a decision comes out small."""
        units = np.ones(len(u))
        while True:
            u = self._solve(u, units, COARSE_STEP)
            u = self._solve(u, units, MEDIUM_STEP)
            smaller = np.clip(self.decisions.units(u), units / ZOOM, units)
            if np.all(smaller > units / ZOOM):
                return u
            units = smaller

    def _refine(self, u: Unit) -> Unit:
        """Solve with ever shorter steps, for as long as the point still moves far."""
        units = self.decisions.units(u)
        for step in FINE_STEPS:
            u, before = self._solve(u, units, step), u
            if np.all(np.abs(np.subtract(u, before)) < MEDIUM_STEP * units):
                break
        return u

    def _solve(self, u: Unit, units: Array, step: float) -> Unit:
        """Return the best point that SLSQP tries from ``u``."""
        start, tried = np.array(u), list[Unit]()

        def unscaled(moves: Array) -> Array:
            points = np.clip(start + units * moves, 0, 1)
            is_on_bound = np.abs(points - points.round()) < ROUND_OFF
            tried.extend(map(tuple, np.where(is_on_bound, points.round(), points).tolist()))
            return self._values(tried[-len(points) :])

        def scaled(moves: Array) -> Array:
            return unscaled(moves) / scales

        # These are SLSQP's own first points, so the scales cost no further run.
        no_move, lower, upper = np.zeros(len(u)), -start / units, (1 - start) / units
        probes = step * np.vstack([no_move, np.eye(len(u)), -np.eye(len(u))])
        first = unscaled(probes.clip(lower, upper))
        scales = scales_of(first) * np.where(np.ptp(first, axis=0) > 0, PROBE / (2 * step), 1)
        scales[1:] = np.maximum(scales[1:], np.abs(first[0, 1:]))

        slsqp = Slsqp(
            step, TOLERANCE, MOST_ITERATIONS, CLEARANCE * step, CURVATURE, is_central=True
        )
        last = slsqp.minimize(scaled, no_move, lower, upper).x
        outside = tried[-1]

        # At a kink, SLSQP can end just outside a constraint. Then go up the least slack's slope.
        if not self.is_feasible(outside):
            slope = central_differences(
                lambda moves: scaled(moves)[:, 1:].min(axis=1), last, step, lower, upper
            )
            for multiple in RETREATS if slope.any() else ():
                retreat = last + multiple * step * slope / np.linalg.norm(slope)
                if violation(unscaled(retreat[None])) == 0:
                    break
            if self.is_feasible(inside := self._best(tried)):
                tried.append(self._towards(inside, outside, EDGE_SHARE * step * units))
        return self._best(tried)

    def _towards(self, inside: Unit, outside: Unit, within: Array) -> Unit:
        """Move a feasible point towards an infeasible one by bisection, up to the constraints."""
        while np.any(np.abs(np.subtract(inside, outside)) > within):
            middle = tuple((np.add(inside, outside) / 2).tolist())
            if self.is_feasible(middle):
                inside = middle
            else:
                outside = middle
        return inside

    def _best(self, points: list[Unit]) -> Unit:
        """Return the cheapest point that meets the constraints, or else the closest to them."""
        return min(points, key=self._rank)

    def _rank(self, u: Unit) -> tuple[float, float]:
        """Return the violation of the constraints, and then the cost."""
        (values,) = self._values([u])
        return float(violation(values)), values[0]
