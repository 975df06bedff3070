"""Pseudo-transient Newton iteration for a banded system with positive unknowns.

Plain Newton rarely reaches a column's steady state from a rough guess. Here each step is one
linearised implicit Euler step of ``holdup du/dt = f(u)``, so the iterates follow a start-up of the
plant. The time step grows as they settle, and the method turns into Newton's.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import LinAlgError, solve_banded

from .components import Array

Residuals = Callable[[Array], Array]

TOLERANCE = 1e-12
MAX_STEPS = 400
#: The largest change of an unknown in one step, in units of its scale: aimed at, and refused.
TARGET_CHANGE, MAX_CHANGE = 0.2, 0.4


class ConvergenceError(RuntimeError):
    """No solution was found. No partial result is returned."""


def banded_jacobian(f: Residuals, u: Array, width: int, scale: Array) -> tuple[Array, Array]:
    """Return f(u) and its Jacobian in ``solve_banded``'s layout, from one batched call of ``f``.

    Unknowns ``2 width + 1`` apart share no equation, so they are perturbed together.
    """
    index = np.arange(u.size)
    colour = index % (2 * width + 1)
    step = 1e-8 * scale
    batch = np.tile(u, (2 * width + 2, 1))
    batch[colour, index] += step
    values = f(batch)
    changes = np.pad(values[:-1] - values[-1], ((0, 0), (width, width)))
    return values[-1], changes[colour, index + np.arange(2 * width + 1)[:, None]] / step


def settle(
    f: Residuals, start: Array, *, width: int, holdup: Array, scale: Array
) -> tuple[Array, int]:
    """Solve f(u) = 0, and return u with the number of steps taken.

    Parameters
    ----------
    f
        Maps unknowns (batch, n) to residuals (batch, n) of order one.
    start
        Positive first guesses, shape (n,).
    width
        Equation i holds no unknown further from i than this.
    holdup
        Shape (n,): 1 where equation i gives du_i/dt, and 0 where it is algebraic.
    scale
        Shape (n,): what counts as a change of order one in each unknown.
    """
    u, dt = start, 1.0
    with np.errstate(all="ignore"):  # an iterate that leaves the correlations' range fails below
        for steps in range(MAX_STEPS):
            residuals, jacobian = banded_jacobian(f, u, width, scale)
            error = np.abs(residuals).max()
            if error < TOLERANCE:
                return u, steps
            if not np.isfinite(jacobian).all():
                break
            diagonal = jacobian[width].copy()
            try:
                for _ in range(4):
                    jacobian[width] = diagonal - holdup / dt
                    step = solve_banded((width, width), jacobian, -residuals, check_finite=False)
                    change = np.abs(step / scale).max()
                    dt *= np.clip(TARGET_CHANGE / change, 0.2, 5.0)
                    if change < MAX_CHANGE:
                        break
            except LinAlgError:
                break
            dt = np.clip(dt, 1e-2, 1e12)
            u = np.maximum(u + step * min(1.0, MAX_CHANGE / change), 0.1 * u)
    raise ConvergenceError(f"the largest residual was {error:.1e} after {steps + 1} steps")
