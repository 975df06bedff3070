"""Derivatives of the equations by finite differences, all in one call of the user's function.

Differences, unlike automatic differentiation, stay finite where a root's argument is zero.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybriduq.hybrid.ode.definition.user_functions import Values, select_points
from hybriduq.hybrid.ode.equations import HybridEquations

#: A function of (equations, t, y, p) that returns m rows, of shape ``(m, n_points)``.
Quantity = Callable[[HybridEquations, np.ndarray, np.ndarray, Values], np.ndarray]

#: The relative step. It is above the root of the machine precision, since terms in rhs cancel.
STEP = 3e-7
#: A value below this share of its usual size gets the step of that share.
NEAR_ZERO = 1e-4
#: Large jobs are taken in parts, whose arrays hold about this many numbers.
PART_SIZE = 2_000_000
#: Parts that need no call of the equations are smaller, to stay in the processor's cache.
CACHE_SIZE = 40_000


@dataclass(frozen=True)
class Tangent:
    """The values of m quantities at some points, with their derivatives.

    Attributes
    ----------
    values
        Shape ``(n_points, m)``.
    by_states
        Shape ``(n_points, m, n_states)``.
    by_unknowns
        Shape ``(n_points, m, n_unknowns)``: by the estimated parameters, and then by the network's
        outputs.
    """

    values: np.ndarray
    by_states: np.ndarray
    by_unknowns: np.ndarray


def parts(count: int, numbers_each: int, most: int = PART_SIZE) -> list[slice]:
    """Divide ``count`` items into parts of at ``most`` so many numbers, and at least one item."""
    length = max(most // numbers_each, 1)
    return [slice(first, min(first + length, count)) for first in range(0, count, length)]


def parameter_steps(p: Values, scales: dict[str, float]) -> dict[str, float]:
    """Return the step of each parameter in ``scales``, which holds their usual sizes."""
    return {
        name: STEP * max(abs(p[name]) or scale, NEAR_ZERO * scale) for name, scale in scales.items()
    }


def state_steps(y: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return the step of each state at each point, for states of the usual ``size``."""
    return STEP * np.maximum(np.abs(y), NEAR_ZERO * size)


def evaluate_copies(
    quantity: Quantity, equations: HybridEquations, t: np.ndarray, y: np.ndarray, p: Values
) -> np.ndarray:
    """Evaluate copies of some points in few calls, and return ``(m, n_copies, n_points)``.

    ``y`` has shape ``(n_states, n_copies, n_points)``. The times and the entries of ``p`` are
    broadcast to ``(n_copies, n_points)``.
    """
    n_states, n_copies, n_points = y.shape
    own_weights = equations.weights if np.ndim(equations.weights) > 1 else np.empty(0)

    def flat(value: Any, copies: slice) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return np.broadcast_to(value, (n_copies, n_points))[copies].ravel()

    results = []
    for copies in parts(n_copies, n_states * n_points + own_weights.size):
        if own_weights.size:
            equations = replace(equations, weights=np.tile(own_weights.T, len(y[0, copies])).T)
        own_p = {name: flat(value, copies) for name, value in p.items()}
        own_y = y[:, copies].reshape(n_states, -1)
        results.append(quantity(equations, flat(t, copies), own_y, own_p))
    return np.concatenate(results, axis=1).reshape(-1, n_copies, n_points)


def linearize(
    quantity: Quantity,
    equations: HybridEquations,
    t: np.ndarray,
    y: np.ndarray,
    p: Values,
    size: np.ndarray,
    steps: dict[str, float] | None = None,
    direction: int = 1,
) -> Tangent:
    """Differentiate a quantity at the points (t, y, p), for states of the usual ``size``.

    Without the parameters' ``steps``, only the states are moved. The weights are too many to move
    one by one, so the network's outputs are moved, and the chain rule is left to the caller. The
    ``direction`` is 1 for forward differences, and -1 for backward ones.
    """
    n_states, n_points = y.shape
    n_outputs = equations.network.n_outputs if equations.network and steps is not None else 0
    steps = steps or {}
    increments = np.empty((n_states + len(steps) + n_outputs, n_points))
    increments[:n_states] = state_steps(y, size)
    increments[n_states:].T[:] = [*steps.values(), *[STEP] * n_outputs]
    increments *= direction

    for part in parts(n_points, n_states * len(increments)):
        points = t[part], y[:, part], select_points(p, part)
        moved = _evaluate_moved(quantity, equations, *points, list(steps), increments[:, part])
        if part.start == 0:
            values = np.empty((n_points, len(moved)))
            slopes = np.empty((n_points, len(moved), len(increments)))
        values[part] = moved[:, 0].T
        changes = moved[:, 1:]
        changes -= moved[:, :1].copy()
        changes /= increments[:, part]
        slopes[part] = changes.transpose(2, 0, 1)
    return Tangent(values, slopes[..., :n_states], slopes[..., n_states:])


def _evaluate_moved(
    quantity: Quantity,
    equations: HybridEquations,
    t: np.ndarray,
    y: np.ndarray,
    p: Values,
    parameters: list[str],
    increments: np.ndarray,
) -> np.ndarray:
    """Evaluate copies of the points in one call, and return ``(m, n_copies, n_points)``.

    The first copy stays as it is. In each of the others one thing is moved by its row of
    ``increments``: first the states, then the ``parameters``, and then the network's outputs.
    """
    n_states, n_points = y.shape
    first_output = n_states + len(parameters)
    n_moved = len(increments)
    n_copies = 1 + n_moved

    copies: np.ndarray = np.empty((n_moved, n_copies, n_points))
    copies[:n_states] = y[:, None]
    copies[n_states:first_output].T[:] = [p[name] for name in parameters]
    copies[first_output:] = 0
    moved = np.arange(n_moved)
    copies[moved, 1 + moved] += increments
    copies = copies.reshape(n_moved, -1)

    p_copies = {
        name: np.concatenate([value] * n_copies) if isinstance(value, np.ndarray) else value
        for name, value in p.items()
    }
    p_copies.update(zip(parameters, copies[n_states:first_output], strict=True))
    if equations.network:
        shift = copies[first_output:] if n_moved > first_output else equations.output_shift
        equations = replace(equations, output_shift=shift, n_copies=n_copies)
    values = quantity(equations, np.concatenate([t] * n_copies), copies[:n_states], p_copies)
    return values.reshape(-1, n_copies, n_points)
