"""The search for a profile: a gradient method on a few runs, with a back-off from each limit.

A gradient of the whole sample would take that sample again for each step of the profile. So the
search sees only a few dozen runs. On those, each element of each limit must keep

    mean(margin) - k · SD(margin) + shift ≥ 0.

The back-off k · SD grows where the model is unsure, which keeps the search away from there. Between
two solves, the whole sample sets k and the shift so that the left side is the true quantile of the
margin. So at the end the constraint is exact, whatever the margin's distribution is.
"""

from dataclasses import dataclass

import numpy as np
from scipy.stats import qmc

from hybriduq.uncertainty._operating.chance import ChanceConstraint
from hybriduq.uncertainty.decisions import Unit
from hybriduq.uncertainty.slsqp import Slsqp, merit, scales_of
from hybriduq.uncertainty.space import Array

#: The greatest k. A quantile further out is a rare regime, of which the few runs' SD says nothing.
GREATEST_FACTOR = 8
#: The constant profiles, for each decision, among which the best start is sought.
STARTS_PER_DECISION = 8
#: The cost and the constraints are scaled by how much they change over this share of their `units`.
PROBE = 0.25
#: The step of a finite difference, in those units. It is long, to stay above an ODE solver's noise.
DIFFERENCE_STEP = 3e-4
#: The search aims this far inside a constraint, so that it ends on the inside: in SDs of the
#: margin, and on the constraint's scale.
CLEARANCE_IN_SD, CLEARANCE = 2e-3, 1e-5
#: SLSQP stops at this change of the scaled cost, or after so many iterations.
TOLERANCE, MOST_ITERATIONS = 1e-6, 60
#: The search ends when a solve changes the scaled cost by less than this, or after so many solves.
SETTLED, MOST_SOLVES = 3e-4, 8
#: If it ends outside a constraint twice, it goes back these shares of the way to a point inside.
RETREATS = 0.5 ** np.arange(10, -1, -1)
#: Points that agree to this many digits differ only by round-off, and share their runs.
DIGITS = 12


@dataclass(frozen=True)
class Moments:
    """What the few runs show at p points, for the c elements of all limits in all cases."""

    cost: Array  #: (p,)
    mean: Array  #: (p, c), of the margins
    sd: Array  #: (p, c)


@dataclass(frozen=True)
class BackOff:
    """The constraints' constants, (c,) each."""

    factor: Array
    shift: Array

    def cost_and_slack(self, moments: Moments) -> Array:
        """Return (p, 1 + c): the cost, and then the numbers that must not be negative."""
        slack = moments.mean - (self.factor + CLEARANCE_IN_SD) * moments.sd + self.shift
        return np.column_stack([moments.cost, slack])


@dataclass(frozen=True)
class SolveScaling:
    """What makes all numbers of a solve about one in size."""

    units: Array  #: (size,), of the decisions, as shares of their ranges
    scales: Array  #: (1 + c,), of the cost and the constraints


class ProfileSearch:
    """Minimises ``sign`` × the objective, subject to the chance constraint in all ``cases``.

    The caller may add to the list of cases, and change the constraint's sample, between calls.
    """

    def __init__(
        self, constraint: ChanceConstraint, cases: list[Unit], sign: int, rng: np.random.Generator
    ) -> None:
        self.constraint, self.cases, self.sign, self.rng = constraint, cases, sign, rng
        self.plant, self.decisions = constraint.plant, constraint.plant.decisions
        self._known: dict[tuple[bytes, int], Moments] = {}
        self._visited: list[Unit] = []
        self._n_misses = 0

    def minimize(self, u: Unit) -> Unit:
        """Return the best point, or the least infeasible one, from ``u`` or a constant profile."""
        n_decisions = len(self.decisions.names)
        exponent = int(np.ceil(np.log2(STARTS_PER_DECISION * n_decisions)))
        levels = qmc.Sobol(n_decisions, rng=self.rng).random_base2(exponent)
        starts = np.vstack([u, levels[:, self.decisions.owner]])

        moments = self._moments(starts)
        values = self._back_off(u).cost_and_slack(moments)
        values /= scales_of(values)
        safest = values[:, 1:].mean(axis=1).argmax()
        self._visited = [tuple(starts[safest].tolist())]
        return self.adjust(tuple(starts[merit(values).argmin()].tolist()))

    def adjust(self, u: Unit) -> Unit:
        """Set the back-offs and solve, by turns, until the point stays where it is."""
        was_blocked, scaling = False, None
        for _ in range(MOST_SOLVES):
            self._visited.append(u)
            back_off = self._back_off(u)
            scaling = scaling or self._scaling(u, back_off)
            u, change, is_blocked = self._solve(u, scaling, back_off)
            if np.any(self.decisions.units(u) < scaling.units / 2):
                scaling = None  # The solve was too coarse for so small a value.
            elif (is_blocked and was_blocked) or (change < SETTLED and self.is_feasible(u)):
                break
            was_blocked = is_blocked
        if self.is_feasible(u):
            return u
        # A second search usually gets inside, at a better point than a retreat would.
        self._n_misses += 1
        return self._retreat(u) if self._n_misses > 1 else u

    def _retreat(self, u: Unit) -> Unit:
        """Return the first feasible point on the way back to the last one, if there has been one.

        At a kink of the model, the solves can end just outside a constraint time after time.
        """
        inside = next(filter(self.is_feasible, reversed(self._visited)), None)
        if inside is None:
            return u
        way = np.array(u) + np.outer(RETREATS, np.subtract(inside, u))
        return next(filter(self.is_feasible, map(tuple, way.tolist())), inside)

    def is_feasible(self, u: Unit) -> bool:
        """Whether ``u`` meets the constraint on the whole sample."""
        return bool(self._quantiles(u).min() >= 0)

    def _quantiles(self, u: Unit) -> Array:
        return np.concatenate([self.constraint.by_element(u, theta) for theta in self.cases])

    def _back_off(self, u: Unit) -> BackOff:
        """Return the constants with which the few runs give the whole sample's quantiles at u."""
        moments, quantiles = self._moments(np.array([u])), self._quantiles(u)
        mean, sd = moments.mean[0], moments.sd[0]
        factor = np.divide(mean - quantiles, sd, out=np.zeros_like(sd), where=sd > 0)
        factor = factor.clip(0, GREATEST_FACTOR)
        return BackOff(factor, shift=quantiles - (mean - factor * sd))

    def _moments(self, points: Array) -> Moments:
        """Run the model at the ``points`` (p, size).

        The last batch of a solve also serves the next back-off, and the start of the next solve.
        """

        def key(points: Array) -> tuple[bytes, int]:
            return points.round(DIGITS).tobytes(), len(self.cases)

        if key(points) not in self._known:
            objective, margins = self.plant.sketch(points, self.cases)
            cost, mean, sd = self.sign * objective, margins.mean(axis=1), margins.std(axis=1)
            self._known[key(points)] = Moments(cost, mean, sd)
            self._known[key(points[:1])] = Moments(cost[:1], mean[:1], sd[:1])
        return self._known[key(points)]

    def _solve(self, u: Unit, scaling: SolveScaling, back_off: BackOff) -> tuple[Unit, float, bool]:
        """Return the best point, the change of the scaled cost, and whether a limit is broken."""
        start, units = np.array(u), scaling.units

        def values_at(moves: Array) -> Array:
            points = np.clip(start + units * moves, 0, 1)
            return back_off.cost_and_slack(self._moments(points)) / scaling.scales

        # A single step has about 1 / size of the whole effect.
        curvature = 1 / (len(u) * PROBE)
        slsqp = Slsqp(DIFFERENCE_STEP, TOLERANCE, MOST_ITERATIONS, CLEARANCE, curvature)
        no_move, lower, upper = np.zeros(len(u)), -start / units, (1 - start) / units
        found = slsqp.minimize(values_at, no_move, lower, upper)
        best = np.clip(start + units * found.x, 0, 1)
        return tuple(best.tolist()), found.change, found.violation > 2 * CLEARANCE

    def _scaling(self, u: Unit, back_off: BackOff) -> SolveScaling:
        """Raise and lower all steps together, and then the early ones against the late ones."""
        units = self.decisions.units(u)
        patterns = np.array([np.ones(len(u)), np.linspace(-1, 1, len(u))])
        moves = PROBE * np.vstack([np.zeros(len(u)), patterns, -patterns])
        probes = self._moments(np.clip(u + units * moves, 0, 1))
        return SolveScaling(units, scales_of(back_off.cost_and_slack(probes)))
