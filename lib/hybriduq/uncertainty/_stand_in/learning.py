"""Fitting the weights w of the two networks, by Levenberg-Marquardt.

The cost is Σ r² over the runs' residuals r, plus a penalty on the weights. Each step solves

    (J Jᵀ + S + λ) step = -(J r + S w),

where J holds the residuals' derivatives, λ is the damping, and S w is half the penalty's gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg

from hybriduq.uncertainty._stand_in.networks import Boundary, Experts, Fitted, single_precision
from hybriduq.uncertainty.space import Array

#: The penalty on an expert's weight only keeps it from drifting where no run determines it.
EXPERT_PENALTY = 1e-5
#: A fit of experts ends when this many iterations together lower its cost by less than this share.
PATIENCE, LEAST_GAIN = 4, 0.03
#: The c of a boundary's penalty. A slope then costs about as much as one run on the boundary.
BOUNDARY_PENALTY = 0.07
#: An offset has only this share of that c, as it adds no input to the boundary.
OFFSET_SHARE = 1e-3
#: The s of a curvature, over that of a slope. Planes are preferred to curves.
CURVATURE_SCALE = 0.3
#: About so many runs give a boundary's derivatives, nearly all of them close to it.
BOUNDARY_RUNS = 300
#: Levenberg-Marquardt's first damping, its factors after a good and a bad step, and its limit.
DAMPING, EASING, STIFFENING, HIGHEST_DAMPING = 1e-1, 1 / 3, 4, 1e6


class Trial(NamedTuple):
    """A network's cost, and how to get the rest of what a step needs."""

    cost: float
    stiffness: Array  #: S, one number for each weight
    firmness: Array | float  #: multiplies λ, so that large weights may take large steps
    linearised: Callable[[], tuple[Array, Array]]  #: returns J (weights, n) and r (n,)


def train_experts(start: Experts, t: Array, y: Array, iterations: int, aim: float) -> Experts:
    """Fit the outputs ``y`` (m, n), to no less than the root mean square error ``aim``.

    Each weight w has a penalty in proportion to √(1 + w²). That grows like |w|, so it allows the
    few large weights that a sharp bend needs.
    """
    quick_t = t.astype(np.float32)

    def trial(network: Experts, weights: Array) -> Trial:
        residuals = (network(t) - y).ravel()
        sizes = np.sqrt(1 + weights**2)

        def linearised() -> tuple[Array, Array]:
            # Single precision halves the time. A step that it spoils is rejected like any other.
            jacobian = single_precision(network).jacobian(quick_t)
            return jacobian.reshape(len(weights), -1), residuals

        cost = residuals @ residuals + 2 * EXPERT_PENALTY * np.sum(sizes - 1)
        return Trial(cost, EXPERT_PENALTY / sizes, 1.0, linearised)

    def is_finished(costs: list[float]) -> bool:
        has_stalled = len(costs) > PATIENCE and costs[-1] > (1 - LEAST_GAIN) * costs[-1 - PATIENCE]
        return has_stalled or costs[-1] < y.size * aim**2

    return _descend(start, trial, iterations, is_finished)


def train_boundary(
    start: Boundary, t: Array, signs: Array, iterations: int, slope_scale: float
) -> Boundary:
    """Fit a score f to the ``signs`` (n,), which are ±1 on the two sides of a jump.

    A run with the margin m = sign × f has the residual r = √(1 + m²) - m. On the wrong side that
    grows in step with m. On the right side it fades as 1 / 2m, so the fit moves away from all runs.

    Each weight w has the penalty c log(1 + (w / s)²). Once a weight is needed, it may grow at next
    to no cost. So the boundary gets steep, and uses as few inputs and planes as the runs allow.
    ``slope_scale`` is the s of a slope: the smaller, the more weights are dropped for good.
    """
    t = t.astype(np.float32)
    scales = slope_scale * _by_kind(start, offset=1, slope=1, curvature=CURVATURE_SCALE)
    strengths = BOUNDARY_PENALTY * _by_kind(start, offset=OFFSET_SHARE, slope=1, curvature=1)

    def trial(network: Boundary, weights: Array) -> Trial:
        network = single_precision(network)
        margins = signs * network(t)[0]
        roots = np.sqrt(1 + margins**2)
        residuals = roots - margins

        def linearised() -> tuple[Array, Array]:
            by_score = -signs * residuals / roots
            runs, counts = _telling_runs(np.abs(by_score))
            factors = (np.sqrt(counts) * by_score[runs]).astype(np.float32)
            jacobian = network.jacobian(t.take(runs, axis=1))[:, 0] * factors
            # Gauss and Newton's J Jᵀ leaves out r r'', which here is about twice as large again.
            return jacobian * np.float32(np.sqrt(3)), np.sqrt(counts / 3) * residuals[runs]

        cost = residuals @ residuals + strengths @ np.log1p((weights / scales) ** 2)
        return Trial(cost, strengths / (scales**2 + weights**2), 1 / (1 + weights**2), linearised)

    return _descend(start, trial, iterations, is_finished=lambda costs: False)


def _by_kind(boundary: Boundary, offset: float, slope: float, curvature: float) -> Array:
    """Return one of these three numbers for each weight of a boundary."""
    on_planes = np.full(boundary.planes.shape, slope, dtype=float)
    on_planes[..., 0] = offset
    return _vector(Boundary(on_planes, np.full(boundary.curvature.shape, curvature)))


def _telling_runs(slopes: Array) -> tuple[Array, Array]:
    """Pick runs in proportion to their residuals' ``slopes``; say how many each stands for."""
    chances = slopes + np.finfo(float).eps
    for _ in range(2):  # the second pass hands on what the certain runs could not take
        chances = np.minimum(chances * BOUNDARY_RUNS / chances.sum(), 1)
    runs = np.flatnonzero(np.diff(np.rint(np.cumsum(chances)), prepend=0))
    return runs, 1 / chances[runs]


def _descend(
    start: Fitted,
    trial: Callable[[Fitted, Array], Trial],
    iterations: int,
    is_finished: Callable[[list[float]], bool],
) -> Fitted:
    """Return the network after at most so many steps, each of which lowers its cost."""
    weights, damping = _vector(start), DAMPING
    best = trial(start, weights)
    costs = [best.cost]
    while len(costs) <= iterations and damping < HIGHEST_DAMPING and not is_finished(costs):
        jacobian, residuals = best.linearised()
        gradient = jacobian @ residuals.astype(np.float32) + best.stiffness * weights
        solve = _solver(jacobian)
        while damping < HIGHEST_DAMPING:
            moved = weights - solve(best.stiffness + damping * best.firmness, gradient)
            tried = trial(_with_vector(start, moved), moved)
            if tried.cost < best.cost:
                weights, best, damping = moved, tried, damping * EASING
                costs.append(best.cost)
                break
            damping *= STIFFENING
    return _with_vector(start, weights)


def _solver(jacobian: Array) -> Callable[[Array, Array], Array]:
    """Return the function that gives (J Jᵀ + D)⁻¹ g, from the diagonal D and g."""
    n_weights, n_residuals = jacobian.shape
    if n_weights <= 3 * n_residuals / 2:
        curvature = (jacobian @ jacobian.T).astype(float)
        return lambda diagonal, gradient: _solve_shifted(curvature.copy(), diagonal, gradient)

    def by_woodbury(diagonal: Array, gradient: Array) -> Array:
        """With B = J / √D, solve the smaller system in (B Bᵀ + 1)⁻¹ = 1 - B (Bᵀ B + 1)⁻¹ Bᵀ."""
        root = np.sqrt(diagonal)
        b, u = jacobian / root[:, None], gradient / root
        return (u - b @ _solve_shifted(b.T @ b, 1, b.T @ u)) / root

    return by_woodbury


def _solve_shifted(matrix: Array, diagonal: Array | float, vector: Array) -> Array:
    """Solve with a symmetric ``matrix`` plus a ``diagonal``. The matrix is overwritten."""
    matrix.flat[:: len(matrix) + 1] += diagonal
    return linalg.lapack.dposv(matrix.T, vector, lower=True, overwrite_a=True)[1]


def _vector(network: Experts | Boundary) -> Array:
    return np.concatenate([weights.ravel() for weights in network])


def _with_vector(network: Fitted, vector: Array) -> Fitted:
    pieces, start = [], 0
    for weights in network:
        pieces.append(vector[start : start + weights.size].reshape(weights.shape))
        start += weights.size
    return type(network)(*pieces)
