"""What every solver needs at a model's limits: states at zero, and the reason for a failure."""

from typing import Any

import numpy as np

from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.definition.user_functions import Values, select_points
from hybriduq.hybrid.ode.equations import HybridEquations

#: Below this share of a state's size, its errors count as absolute and not as relative.
SMALL = 1e-2
#: A state's size is at least this share of the largest state's, since less is round-off.
LEAST_SIZE = 1e-14
#: A failure is blamed on a state that has grown to this many times its size.
BLOWN_UP = 1e6


class SimulationError(RuntimeError):
    """The solution blew up, or the equations could not be evaluated along it."""


def state_sizes(peak: np.ndarray) -> np.ndarray:
    """Return each state's size from its largest value. One that stays at zero takes the others'."""
    largest = peak.max(axis=0, keepdims=True)
    borrowed = np.where(largest > 0, largest, 1)
    return np.where(peak > 0, np.maximum(peak, LEAST_SIZE * largest), borrowed)


def trial_rates(equations: HybridEquations, t: Any, y: Any, p: Values) -> Any:
    """Return dy/dt at points that a solver tries, which may lie a little below zero.

    There ``rhs`` may take the root of a state that has just run out. That is harmless unless the
    equations drive the state on below zero, so such a state is tried at zero.
    """
    rates = equations.derivatives(t, y, p)
    if isinstance(y, np.ndarray) and np.isnan(rates).any():
        has_strayed = (y < 0) & np.isnan(rates).any(axis=0)
        rates = equations.derivatives(t, np.where(has_strayed, 0.0, y), p)
        rates[has_strayed & (rates < 0)] = np.nan
    return rates


def explain_failure(
    spec: Specification,
    t: np.ndarray,
    y: np.ndarray,
    p: Values,
    size: np.ndarray,
    rates: np.ndarray,
    member: int,
) -> SimulationError:
    """Describe a member of a batch that cannot go on from (t, y), where it has the ``rates``."""
    values = spec.by_state(y[:, member]) | select_points(p, member)
    place = f"t = {t[member]:.6g}, with " + ", ".join(f"{n} = {v:.4g}" for n, v in values.items())
    growth = np.nan_to_num(np.abs(y) / size, nan=np.inf)[:, member]
    if growth.max() > BLOWN_UP:
        return SimulationError(
            f"The solution blows up: {spec.states[growth.argmax()]!r} grows without bound "
            f"near {place}. Check the signs in rhs and the parameters' values."
        )
    is_finite = np.isfinite(rates[:, member])
    if not is_finite.all():
        return SimulationError(
            f"The derivative of {spec.states[is_finite.argmin()]!r} is not finite at {place}. Look "
            "in rhs for a division by zero, or a root or logarithm of a negative state; "
            "positive=[...] stops one at zero."
        )
    return SimulationError(
        f"The solver stalls at {place}. Either the solution blows up there, or rhs switches back "
        "and forth: replace a sharp switch with a smooth one, such as torch.sigmoid."
    )
