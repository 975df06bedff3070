"""When the trainers stop, and whether they have then found a minimum."""

from dataclasses import replace

import numpy as np

from hybriduq.hybrid.curvature import Curvature, ParameterSizes
from hybriduq.hybrid.objective import Objective, Point, first_point
from hybriduq.hybrid.problem import Problem

#: α and the noise have settled when their logarithms change by less than this in an iteration.
SETTLED_WITH_WEIGHTS, SETTLED_WITHOUT_WEIGHTS = 1e-4, 1e-6
#: The number of iterations over which a network's evidence must be flat.
PATIENCE = 8
#: In judging whether the evidence is flat, a small table counts as this many residuals.
LEAST_COUNT = 100
#: A costly fit without weights has stalled if this many steps gain less log likelihood than this,
#: which is the gain of a move by a tenth of a standard error.
STALLED_STEPS, STALLED_GAIN = 5, 5e-3
#: A move by one standard error should raise F by 1/2. On a plateau it raises F by less than this.
PLATEAU_RISE = 0.05
#: Adam's error is level if the last tenth of the epochs changed it by less than this share.
LEVEL = 0.01
#: Mechanistic parameters are at their optimum if it is within this many standard errors.
NEAR_OPTIMUM = 0.3
#: A fit is exact if its mean squared residual has fallen to this share of the first.
EXACT_FIT = 1e-12


def has_stalled(
    objective: Objective, history: list[dict[str, float]], gains: list[float], tol: float
) -> bool:
    """Whether Levenberg-Marquardt still moves, but gains too little to go on.

    A network is judged by its evidence, and a costly model by the ``gains`` of its last steps. A
    cheap model without weights never stalls, and so runs until its parameters stop changing.
    """
    if objective.problem.n_weights:
        return _evidence_is_flat(history, objective, tol)
    if objective.problem.batched or len(gains) < STALLED_STEPS:
        return False
    return sum(gains[-STALLED_STEPS:]) < STALLED_GAIN


def is_on_plateau(objective: Objective, point: Point) -> bool:
    """Whether a mechanistic parameter has lost its effect, so that F has no minimum in it.

    A peak that has moved out of the data is an example. Only a parameter that is uncertain by more
    than its value is tried, and only in a cheap model.
    """
    problem = objective.problem
    present = objective(point.parameters, point.residuals)
    lower, upper = problem.bounds()
    for i in range(problem.n_mechanistic if problem.batched else 0):
        # This is the standard error with all other parameters held.
        standard_error = 1 / np.sqrt(2 * objective.beta @ point.jacobian[:, i] ** 2)
        if np.isinf(standard_error):
            return True
        if standard_error <= abs(point.parameters[i]):
            continue
        for shift in (-standard_error, standard_error):
            moved = point.parameters.copy()
            moved[i] += shift
            if lower[i] <= moved[i] <= upper[i]:
                rise = objective(moved, problem.residuals(moved[None])[0]) - present
                if rise < PLATEAU_RISE:
                    return True
    return False


def likelihood_gain(objective: Objective, before: Point, after: Point) -> float:
    """Return a step's gain in log likelihood, if the residuals are what sets the noise."""
    fallen_to = objective(after.parameters, after.residuals)
    share_left = fallen_to / objective(before.parameters, before.residuals)
    return float(-np.log(share_left) * len(after.residuals) / 2)


def has_settled(previous: Objective, objective: Objective) -> bool:
    """Whether α and the noise have stopped changing."""
    ratios = (objective.noise / previous.noise) ** 2
    tolerance = SETTLED_WITHOUT_WEIGHTS
    if objective.problem.n_weights:
        ratios = np.append(ratios, objective.alpha / previous.alpha)
        tolerance = SETTLED_WITH_WEIGHTS
    return bool(np.abs(np.log(ratios)).max() < tolerance)


def _evidence_is_flat(history: list[dict[str, float]], objective: Objective, tol: float) -> bool:
    """Whether the last iterations changed the log evidence by less than ``tol`` a residual."""
    recent = [row["log_evidence"] for row in history[-PATIENCE:]]
    # Autocorrelated residuals make the evidence jitter more, so they count for more.
    count = max(objective.counts @ np.sqrt(objective.redundancy), LEAST_COUNT)
    return len(history) > PATIENCE and bool(np.ptp(recent) < tol * count)


@np.errstate(all="ignore")
def has_reached_minimum(
    problem: Problem, parameters: np.ndarray, history: list[dict[str, float]]
) -> bool:
    """Whether Adam's error has levelled off, with the mechanistic parameters at their optimum."""
    mse = np.array([row["mse"] for row in history])
    least_mse = np.nanmin(mse)
    if least_mse <= EXACT_FIT * mse[0]:
        return True
    # Too short a step also changes the error little, but it never changed it much either.
    recent_change = np.ptp(mse[-2 - len(mse) // 10 :])
    is_level = bool(recent_change < LEVEL * min(least_mse, mse[0] - least_mse))
    if problem.linearize is None or not problem.n_mechanistic:
        return is_level

    # In a narrow valley the error is level far from the optimum, but a Gauss-Newton step sees that.
    point = first_point(problem, parameters)
    objective = Objective.starting_at(problem, point)
    objective = replace(objective, least_noise=np.zeros(1)).with_noise(
        np.ones(len(objective.noise))
    )
    is_mechanistic = np.arange(len(parameters)) < problem.n_mechanistic
    sizes = ParameterSizes(objective, point).follow(point) * is_mechanistic
    misfit_per_residual = np.mean(objective.beta * point.residuals**2)
    promised_fall = Curvature(objective, point, sizes).promised_fall()
    is_at_optimum = bool(promised_fall < NEAR_OPTIMUM**2 * misfit_per_residual)
    return is_at_optimum and (is_level or not problem.n_weights)
