"""Constrained minimisation by SciPy's SLSQP, with derivatives from finite differences.

A further variable s ≥ 0 relaxes all constraints, at a high price:

    minimise cost(x) + PENALTY · s    subject to    slack(x) + s ≥ 0.

That problem always has a solution. If no x meets the constraints, it is the closest one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize

from hybriduq.uncertainty.space import Array

#: The price of a violated constraint. The cost and the slacks should each vary by about one.
PENALTY = 100
#: The search ends if this many points in a row are hardly further apart than a difference step.
#: At the optimum, the error of the differences can keep SLSQP's line search busy for long.
STUCK = 3


def violation(values: Array) -> Array:
    """Return by how much the slacks in ``values`` (..., 1 + c) fall below zero."""
    return -values[..., 1:].min(axis=-1, initial=0)


def merit(values: Array) -> Array:
    """Return the cost in ``values`` (..., 1 + c), with the price of their violation."""
    return values[..., 0] + PENALTY * violation(values)


def scales_of(values: Array) -> Array:
    """Return how much each column varies. That of a constant is its size, or else one."""
    spread, size = np.ptp(values, axis=0), np.abs(values[0])
    return np.where(spread > 0, spread, np.where(size > 0, size, 1))


def central_differences(
    values_at: Callable[[Array], Array], x: Array, step: float, lower: Array, upper: Array
) -> Array:
    """Return the derivatives (1 + c, size) at ``x``. At a bound, the difference is one-sided."""
    steps = step * np.eye(len(x))
    ahead, behind = np.minimum(x + steps, upper), np.maximum(x - steps, lower)
    found_ahead, found_behind = np.split(values_at(np.vstack([ahead, behind])), 2)
    return (found_ahead - found_behind).T / np.diag(ahead - behind)


class SearchEnd(NamedTuple):
    """Where a search ended."""

    x: Array
    change: float  #: the size of the cost's change from the start
    violation: float


@dataclass(frozen=True)
class Slsqp:
    """The settings of a search."""

    step: float  #: of the differences
    tolerance: float  #: the change of the cost at which the search ends
    most_iterations: int
    clearance: float  #: it aims this far inside each constraint, so that it ends on the inside
    curvature: float = 1.0  #: the first guess of the cost's second derivative
    #: Central differences see both sides of a kink. One-sided ones take half the points, and come
    #: in one batch with the point itself, which suits an ODE solver.
    is_central: bool = False

    def minimize(
        self, values_at: Callable[[Array], Array], start: Array, lower: Array, upper: Array
    ) -> SearchEnd:
        """Search from ``start``, between the bounds (size,).

        ``values_at`` turns points (p, size) into rows (p, 1 + c): the cost, and then the slacks.
        It is asked for the same points repeatedly, so it should remember them.
        """
        size, tried = len(start), list[Array]()

        def one_sided(x: Array) -> tuple[Array, Array]:
            """Return the values, and their derivatives (1 + c, size) by steps to the inside."""
            steps = np.where(x < (lower + upper) / 2, self.step, -self.step)
            found = values_at(x + np.vstack([np.zeros(size), np.diag(steps)]))
            return found[0], (found[1:] - found[0]).T / steps

        def values(x: Array) -> Array:
            return values_at(x[None])[0] if self.is_central else one_sided(x)[0]

        def gradients(x: Array) -> Array:
            if self.is_central:
                return central_differences(values_at, x, self.step, lower, upper)
            return one_sided(x)[1]

        first = values(start)
        # A slack may stay at zero whatever x is, as at the start of a batch. It gets no clearance.
        reach = first[1:] + np.abs(gradients(start)[1:]) @ (upper - lower)
        clearance = np.where(np.abs(reach) > self.clearance, self.clearance, 0.0)

        # SLSQP's own variables are x, and then s. It takes the cost's curvature to be one.
        def cost(both: Array) -> float:
            tried.append(both[:-1].copy())
            if len(tried) >= STUCK and np.ptp(tried[-STUCK:], axis=0).max() < 2 * self.step:
                raise StopIteration
            return (values(both[:-1])[0] + PENALTY * both[-1]) / self.curvature

        def cost_gradient(both: Array) -> Array:
            return np.append(gradients(both[:-1])[0], PENALTY) / self.curvature

        def slack(both: Array) -> Array:
            return values(both[:-1])[1:] - clearance + both[-1]

        def slack_gradient(both: Array) -> Array:
            return np.column_stack([gradients(both[:-1])[1:], np.ones_like(clearance)])

        constraint = {"type": "ineq", "fun": slack, "jac": slack_gradient}
        try:
            x = optimize.minimize(
                cost,
                np.append(start, violation(first)),
                jac=cost_gradient,
                method="SLSQP",
                bounds=optimize.Bounds(np.append(lower, 0), np.append(upper, np.inf)),
                constraints=[constraint] if len(clearance) else [],
                options={"ftol": self.tolerance, "maxiter": self.most_iterations},
            ).x[:-1]
        except StopIteration:
            x = tried[-1]
        last = values(x)
        return SearchEnd(x, abs(last[0] - first[0]), float(violation(last)))
