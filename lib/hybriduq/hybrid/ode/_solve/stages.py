"""The linear algebra of the Radau steps: the sensitivity of their stages to a small change.

With W = A⁻¹, the stage equations say Σⱼ Wᵢⱼ (Yⱼ - y₀) = h f(Yᵢ). Linearised, with Jᵢ = ∂f/∂y at
stage i, they are

    Σⱼ Wᵢⱼ xⱼ - h Jᵢ xᵢ = rᵢ,

for the stages' changes x. The right-hand side r holds the causes: a defect, or a change of y₀ or of
a parameter. With Dᵢ = Wᵢᵢ I - h Jᵢ, this is a system of 3 × 3 blocks,

    [ D₀      W₀₁ I   W₀₂ I ] [ x₀ ]   [ r₀ ]
    [ W₁₀ I   D₁      W₁₂ I ] [ x₁ ] = [ r₁ ]
    [ W₂₀ I   W₂₁ I   D₂    ] [ x₂ ]   [ r₂ ],

in which x₂ is the change of the step's end. Six blocks are multiples of the identity, so Gaussian
elimination block by block takes under half the work of solving it as one matrix.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg.lapack import dtbtrs

from hybriduq.hybrid.ode._solve.differences import CACHE_SIZE, parts
from hybriduq.hybrid.ode._solve.radau import BUTCHER, LinearSteps

W = np.linalg.inv(BUTCHER)
#: A change of y₀ enters each stage's right-hand side with these weights.
ORIGIN_WEIGHTS = W.sum(axis=1)
#: From this many multiplications in a step, a recurrence is quicker as a loop in Python.
WORTH_A_LOOP = 3000


class Elimination(NamedTuple):
    """What Gaussian elimination leaves of the blocks. Each field has shape ``(S, n, n)``.

    Attributes
    ----------
    first_inverse
        The inverse of the first pivot, D₀.
    second_inverse
        The inverse of the second pivot, which is what becomes of D₁.
    end_by_first
        The derivative of x₂ by r₀.
    end_by_second
        That by r₁.
    end_by_third
        That by r₂, which is the inverse of the third pivot.
    """

    first_inverse: np.ndarray
    second_inverse: np.ndarray
    end_by_first: np.ndarray
    end_by_second: np.ndarray
    end_by_third: np.ndarray


def eliminate(h: np.ndarray, jacobians: np.ndarray) -> Elimination:
    """Eliminate x₀ and x₁, in steps of the lengths ``h (S,)`` with ``jacobians (S, 3, n, n)``."""
    identity = np.eye(jacobians.shape[-1])
    D0, D1, D2 = (W[i, i] * identity - h[:, None, None] * jacobians[:, i] for i in range(3))

    # Taking x₀ out changes block (i, j) of the other two equations by -Wᵢ₀ D₀⁻¹ W₀ⱼ.
    first_inverse = invert(D0)
    block_11 = D1 - W[1, 0] * W[0, 1] * first_inverse
    block_12 = W[1, 2] * identity - W[1, 0] * W[0, 2] * first_inverse
    block_21 = W[2, 1] * identity - W[2, 0] * W[0, 1] * first_inverse
    block_22 = D2 - W[2, 0] * W[0, 2] * first_inverse

    # Adding this multiple of the second equation to the third takes x₁ out.
    second_inverse = invert(block_11)
    multiplier = -block_21 @ second_inverse

    # x₂ is all that is left, and the two eliminations say how each r has entered its equation.
    end_by_third = invert(block_22 + multiplier @ block_12)
    end_by_second = end_by_third @ multiplier
    end_by_first = -(W[1, 0] * end_by_second + W[2, 0] * end_by_third) @ first_inverse
    return Elimination(first_inverse, second_inverse, end_by_first, end_by_second, end_by_third)


class StageSystem:
    """The linearised stage equations of S steps, eliminated.

    Attributes
    ----------
    steps
        The linearised equations.
    blocks
        Their `Elimination`.
    end_by_sides
        Shape ``(3, S, n, n)``. Its last three fields as one array: the derivative of x₂ by each r.
    transition
        Shape ``(S, n, n)``. The derivative of a step's end by its start.
    """

    def __init__(self, steps: LinearSteps) -> None:
        n_steps, _, n = steps.f.shape
        stage_jacobians = steps.f_y[:, -3:]
        blocks = np.empty((len(Elimination._fields), n_steps, n, n))
        for part in parts(n_steps, n * n, CACHE_SIZE):
            blocks[:, part] = eliminate(steps.h[part], stage_jacobians[part])
        self.steps = steps
        self.blocks = Elimination(*blocks)
        self.end_by_sides = blocks[-3:]

        self.transition = np.tensordot(ORIGIN_WEIGHTS, self.end_by_sides, axes=1)
        self.transition *= steps.kept[:, None, :]
        self.transition[steps.is_event] = steps.event_y

    def newton_change(self, defect: np.ndarray) -> np.ndarray:
        """Return the change of the nodes that removes the stage equations' ``defect (S, 3, n)``."""
        steps, blocks = self.steps, self.blocks
        sides = (W @ defect).swapaxes(0, 1)[..., None]  # (3, S, n, 1)

        # A step's end moves by its own defect, and by what the step before hands on to its start.
        own_change = (self.end_by_sides @ sides).sum(axis=0)
        end = solve_recurrence(self.transition, own_change)
        start = np.zeros_like(end)
        start[1:] = end[:-1]
        origin = steps.kept[..., None] * start
        origin[steps.is_event] = steps.event_y @ start[steps.is_event]

        # With y₀ and x₂ known, the first two equations give x₁ and then x₀.
        first_side = sides[0] + ORIGIN_WEIGHTS[0] * origin - W[0, 2] * end
        second_side = sides[1] + ORIGIN_WEIGHTS[1] * origin - W[1, 2] * end
        first_alone = blocks.first_inverse @ first_side
        second = blocks.second_inverse @ (second_side - W[1, 0] * first_alone)
        first = first_alone - W[0, 1] * (blocks.first_inverse @ second)
        return np.stack([start, first, second, end], axis=1)[..., 0]

    def damp(self, errors: np.ndarray) -> np.ndarray:
        """Return ``errors (S, n, 1)`` after an implicit Euler step of about a third of h."""
        return W[0, 0] * (self.blocks.first_inverse @ errors)


def invert(matrices: np.ndarray) -> np.ndarray:
    """Invert a stack of matrices. Unlike in numpy, a singular one gives NaN and no error."""
    # LAPACK stores columns, so it takes and returns the transposes without copying them.
    return torch.linalg.inv_ex(torch.from_numpy(matrices).mT).inverse.mT.numpy()


def solve_recurrence(transition: np.ndarray, forcing: np.ndarray) -> np.ndarray:
    """Solve x[k] = transition[k] @ x[k - 1] + forcing[k], starting from zero.

    ``transition`` has shape ``(S, n, n)``, and ``forcing`` has ``(S, n, K)`` and is used up.
    """
    n_steps, n, width = forcing.shape
    if width == 0:  # LAPACK's wrapper would write beyond an empty array
        return forcing
    if n * n * width > WORTH_A_LOOP:
        for k in range(1, n_steps):
            forcing[k] += transition[k] @ forcing[k - 1]
        return forcing

    # Many small steps are one triangular system, with ones on its diagonal and the blocks
    # -transition[k] just below. LAPACK stores each of its columns from the diagonal downwards.
    band = np.zeros((n_steps, n, 2 * n))
    row, column = np.indices((n, n))
    below_diagonal = n + row - column
    band[:-1, column, below_diagonal] = -transition[1:]
    x, _ = dtbtrs(band.reshape(-1, 2 * n).T, forcing.reshape(n_steps * n, -1), uplo="L", diag="U")
    return x.reshape(forcing.shape)
