"""The two trainers: Levenberg-Marquardt with Bayesian regularisation, and Adam.

Bayesian regularisation is MacKay's (1992), in the form of Foresee and Hagan (1997), and the
decanter paper trains with it. With n residuals e, their Jacobian J and the weights w, it minimises

    F = β e'e + α w'w,

and sets α and β from the data. Each iteration does three things.

1. It takes a Levenberg-Marquardt step on F, which `hybriduq.hybrid.descent` shows.
2. It counts the weights that the data determine, from the eigenvalues λ of J'J:
   γ = Σ βλ / (βλ + α).
3. It sets α = γ / (2 w'w) and β = (n - γ) / (2 e'e). The noise variance is 1 / (2β).

A prime is a transpose, so e'e is the sum of squares. The evidence is the probability of the data
given α and β. `objective.py` holds F, `curvature.py` computes γ, and `convergence.py` says when
to stop.

Notebook 2.3 builds the textbook method, and writes N for n. Its ``step`` corresponds to `descend`,
and its ``update`` to `reestimate`. It changes the damping μ by factors of ten, whereas `descend`
chooses μ to keep the step within a trust radius, the longest step allowed.

Adam minimises e'e alone. A further trainer would be one more function from a `Problem` to a `Fit`.
docs/development.md lists the places where the models look up their trainers.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from hybriduq.hybrid.convergence import (
    has_reached_minimum,
    has_settled,
    has_stalled,
    is_on_plateau,
    likelihood_gain,
)
from hybriduq.hybrid.curvature import Curvature, ParameterSizes
from hybriduq.hybrid.descent import FIRST_RADIUS, LEAST_RADIUS, descend, try_step
from hybriduq.hybrid.objective import Objective, Point, first_point
from hybriduq.hybrid.problem import Fit, Problem, check_size

#: One iteration may raise α or a noise variance by at most this factor. If they grew faster, they
#: would flatten the network before it had found a weak signal.
PACE = 2.0
#: γ is the number of degrees of freedom that a linear model would use up. A network uses more, as
#: its hidden neurons also adapt to the noise. So the noise estimate subtracts γ (1 + BENDING γ / n)
#: from n, in place of γ. The value was chosen on simulated tables. It keeps γ below about 0.7 n,
#: where otherwise a large network would drift to interpolating the noise.
BENDING = 0.6
#: α stays within these limits, between which the Hessian can be decomposed accurately.
LEAST_ALPHA, MOST_ALPHA = 5e-9, 5e7
#: A new α and noise move the optimum, so after a failed step the radius is reopened to this.
REOPENED_RADIUS = 1e-3
#: The mechanistic parameters move alone for at most this many steps.
MOST_STEPS_ALONE = 50
#: A leverage above this means that a fitted value is just its own measurement.
FULL_LEVERAGE = 1 - 1e-6


@np.errstate(all="ignore")  # trial steps may overflow, and are then rejected
def levenberg_marquardt(
    problem: Problem,
    *,
    max_iter: int = 300,
    tol: float = 2e-3,
    first_noise: float = 0.05,
    warm: Fit | None = None,
) -> Fit:
    """Fit by Levenberg-Marquardt steps, with Bayesian regularisation of the weights.

    Without weights, this is plain least squares within bounds.

    Parameters
    ----------
    problem
        What to fit. An iteration usually calls its ``linearize`` once and its ``residuals`` once
        or twice.
    max_iter
        The most iterations. The best state among them is returned.
    tol
        A fit with weights stops when eight iterations gain less log evidence than this for each
        residual. A fit without weights runs until the parameters stop changing, or, if it is not
        ``batched``, until they only drift along a flat valley.
    first_noise
        The noise that is assumed at first, as a share of the starting residuals. A large share can
        flatten the network before it has found a weak signal.
    warm
        An earlier fit that ended at ``problem.start``. Training goes on with its α and noise.
    """
    point = first_point(problem, problem.start)
    check_size(*point.jacobian.shape)
    objective = Objective.starting_at(problem, point)
    sizes = ParameterSizes(objective, point)
    if warm is not None and warm.alpha and len(warm.noise) == len(objective.noise):
        objective = replace(objective, alpha=warm.alpha).with_noise(warm.noise)
    elif problem.n_weights:
        point = _fit_mechanism_alone(objective, point, sizes)
        objective = Objective.starting_at(problem, point, first_noise)

    history: list[dict[str, float]] = []
    best = _BestState()
    gains: list[float] = []
    radius = FIRST_RADIUS
    is_linear = converged = False
    while not converged and len(history) < max_iter:
        curvature = Curvature(objective, point, sizes.follow(point))
        history.append(progress(objective, point, curvature))
        best.consider(objective, point, curvature)

        # Step 1: move the parameters.
        new_point, radius = descend(objective, point, curvature, radius)
        has_stopped = new_point is None or radius < LEAST_RADIUS
        if new_point is None:
            radius = max(radius, REOPENED_RADIUS)
        else:
            is_linear = np.array_equal(new_point.jacobian, point.jacobian)
            gains.append(likelihood_gain(objective, point, new_point))
            point = new_point

        # Steps 2 and 3: update α and β.
        previous = objective
        pace = PACE if problem.n_weights else np.inf
        objective = reestimate(objective, point, curvature, is_linear=is_linear, pace=pace)

        is_at_rest = has_stopped and has_settled(previous, objective)
        converged = is_at_rest or has_stalled(objective, history, gains, tol)

    best.consider(objective, point, Curvature(objective, point, sizes.follow(point)))
    converged = converged and not is_on_plateau(best.objective, best.point)
    return posterior_at(best.objective, best.point, sizes, history, converged)


class _BestState:
    """The state that training returns, so that more iterations never give a worse answer.

    Without weights every step improves the fit, so that is the last state. A network's evidence
    can pass a peak while α and β still move, so it is the state of highest evidence.
    """

    objective: Objective
    point: Point
    log_evidence = -np.inf

    def consider(self, objective: Objective, point: Point, curvature: Curvature) -> None:
        if objective.problem.n_weights:
            log_evidence = _log_evidence(objective, point, curvature.without_bounds())
            # Another redundancy is another count of the data, whose evidence cannot be compared.
            if log_evidence < self.log_evidence and np.array_equal(
                objective.redundancy, self.objective.redundancy
            ):
                return
            self.log_evidence = log_evidence
        self.objective, self.point = objective, point


def reestimate(
    objective: Objective, point: Point, curvature: Curvature, *, is_linear: bool, pace: float
) -> Objective:
    """Update α, and the noise of each group, by MacKay's rules."""
    problem, n = objective.problem, objective.counts
    # The leverages add up to γ plus the mechanistic parameters, and split that among the groups.
    if len(n) == 1 and not problem.n_mechanistic:
        n_fitted = np.array([curvature.gamma])
    else:
        n_fitted = objective.sum_by_group(curvature.leverages())

    if problem.n_weights:
        weights = point.parameters[problem.n_mechanistic :]
        alpha = curvature.gamma / (2 * weights @ weights + np.finfo(float).tiny)
        alpha = np.clip(min(alpha, pace * objective.alpha), LEAST_ALPHA, MOST_ALPHA)
        objective = replace(objective, alpha=float(alpha))
        if not is_linear:
            n_fitted = n_fitted * (1 + BENDING * n_fitted / np.maximum(n, 1))

    if problem.redundancy is not None:
        redundancy = np.where(np.isnan(problem.sigma), problem.redundancy(point.residuals), 1)
        redundancy = np.minimum(redundancy, pace * objective.redundancy)
        objective = replace(objective, redundancy=redundancy)

    degrees_of_freedom = np.maximum(n - n_fitted, 0.5)
    variance = objective.sum_by_group(point.residuals**2) / degrees_of_freedom  # 1 / (2β)
    variance = np.minimum(variance, pace * objective.noise**2)
    return objective.with_noise(np.sqrt(variance))


def _log_evidence(objective: Objective, point: Point, curvature: Curvature) -> float:
    """Return the log probability of the data given α and β, in Laplace's approximation."""
    minimum = objective(point.parameters, point.residuals)
    log_normalisation = objective.counts @ np.log(np.sqrt(2 * np.pi) * objective.noise)
    return float(curvature.log_occam_factor - minimum - log_normalisation)


def _fit_mechanism_alone(objective: Objective, point: Point, sizes: ParameterSizes) -> Point:
    """Move the mechanistic parameters alone, while they can remove over half of the misfit.

    Otherwise the error of their starting values would pass for noise, and flatten the network.
    """
    n_mechanistic = objective.problem.n_mechanistic
    is_mechanistic = np.arange(len(point.parameters)) < n_mechanistic
    radius = FIRST_RADIUS
    for _ in range(MOST_STEPS_ALONE if n_mechanistic else 0):
        curvature = Curvature(objective, point, sizes.follow(point) * is_mechanistic)
        misfit = objective.beta @ point.residuals**2
        if curvature.promised_fall() <= misfit / 2 or radius < LEAST_RADIUS:
            break
        new_point, radius = try_step(objective, point, curvature, radius)
        point = new_point or point
    return point


def progress(objective: Objective, point: Point, curvature: Curvature) -> dict[str, float]:
    """Return one row of the history."""
    weights = point.parameters[objective.problem.n_mechanistic :]
    return {
        "mse": np.mean(point.residuals**2),
        "msw": np.mean(weights**2) if len(weights) else 0.0,
        "alpha": objective.alpha,
        "beta": np.mean(objective.beta),
        "gamma": curvature.gamma,
        "log_evidence": _log_evidence(objective, point, curvature),
    }


def posterior_at(
    objective: Objective,
    point: Point,
    sizes: ParameterSizes,
    history: list[dict[str, float]],
    converged: bool,
) -> Fit:
    """Return the fit at ``point``, with Laplace's covariance (2β J'J + 2α I)⁻¹."""
    problem = objective.problem
    curvature = Curvature(objective, point, sizes.follow(point), hold_bounds=False)
    noise, root, leverages = objective.noise, curvature.covariance_root(), curvature.leverages()
    noise_is_estimated = np.isnan(problem.sigma).all()
    if noise_is_estimated and not problem.n_weights and (leverages > FULL_LEVERAGE).all():
        # With as many parameters as measurements, nothing is left to estimate the noise from.
        noise, root = noise * np.nan, root * np.nan
    return Fit(
        parameters=point.parameters,
        residuals=point.residuals,
        noise=noise,
        alpha=objective.alpha,
        gamma=curvature.gamma,
        log_evidence=_log_evidence(objective, point, curvature),
        leverages=leverages,
        root=root,
        history=pd.DataFrame(history).rename_axis("iteration"),
        converged=converged,
    )


#: After Adam, α and the noise are updated at most this many times, with the parameters held.
MOST_UPDATES = 20


def adam(
    problem: Problem,
    *,
    epochs: int = 1000,
    learning_rate: float = 0.01,
    validation: Callable[[np.ndarray], float] | None = None,
    patience: int | None = None,
) -> Fit:
    """Minimise the mean squared residual by full-batch Adam, and keep the best parameters.

    Adam keeps running means m of the gradient and v of its square, and moves each parameter by
    ``-learning_rate * m / √v``. So each moves by about the learning rate in an epoch, whatever the
    size of its gradient. An epoch that blows up returns to the best parameters, with half the rate.

    Parameters
    ----------
    problem
        What to fit. Its residuals are divided by ``sigma`` where that is known, and are otherwise
        unweighted.
    epochs
        The most steps.
    learning_rate
        The length of a step. For a mechanistic parameter it is relative to the starting value.
    validation
        Maps a parameter vector to its loss on held-out data. That loss then decides which
        parameters are best, and is recorded in the history's column ``validation``.
    patience
        Stop after this many epochs without better parameters.

    Returns
    -------
    Fit
        It has converged if the validation loss stopped the training, or if a minimum was reached.
    """
    import torch

    if problem.differentiable is None:
        raise ValueError("Adam needs the problem's `differentiable` residuals.")
    start = np.asarray(problem.start, float)
    is_mechanistic = np.arange(len(start)) < problem.n_mechanistic
    units = np.where(is_mechanistic & (start != 0), np.abs(start), 1.0)
    lower, upper = (torch.tensor(bound / units) for bound in problem.bounds())
    sigma = np.nan_to_num(np.atleast_1d(problem.sigma), nan=1.0)
    residual_units = torch.tensor(sigma[problem.groups] if len(sigma) > 1 else sigma)

    scaled = torch.tensor(start / units).clamp(lower, upper).requires_grad_()
    optimizer = torch.optim.Adam([scaled], lr=learning_rate)
    history: list[dict[str, float]] = []
    best, best_score, best_epoch = scaled.detach().clone(), np.inf, 0
    first_loss = None
    has_lost_patience = False
    for epoch in range(epochs + 1):
        optimizer.zero_grad()
        with torch.enable_grad():
            residuals = problem.differentiable(scaled * torch.from_numpy(units))
            loss = (residuals / residual_units).square().mean()
            # Relative to the first loss, the small constant that Adam adds to √v suits any units.
            first_loss = first_loss or loss.item() or 1.0
            if loss.isfinite():
                (loss / first_loss).backward()

        has_blown_up = scaled.grad is None or not scaled.grad.isfinite().all()
        if has_blown_up:
            if epoch == 0:
                raise ValueError("The model or its derivatives are not finite at the start.")
            history.append({"mse": np.nan})
            learning_rate /= 2
            scaled = best.clone().requires_grad_()
            optimizer = torch.optim.Adam([scaled], lr=learning_rate)
            continue

        history.append({"mse": residuals.detach().square().mean().item()})
        score = loss.item()
        if validation is not None:
            score = history[-1]["validation"] = validation(scaled.detach().numpy() * units)
        if score < best_score:
            best, best_score, best_epoch = scaled.detach().clone(), score, epoch
        elif patience is not None and epoch - best_epoch >= patience:
            has_lost_patience = True
            break

        optimizer.step()
        if problem.n_mechanistic:
            scaled.detach().clamp_(lower, upper)

    parameters = best.numpy() * units
    if has_lost_patience and validation is not None:
        converged = True  # early stopping is meant to end before the minimum
    else:
        converged = has_reached_minimum(problem, parameters, history)
    return _fit_at(problem, parameters, history, converged)


@np.errstate(all="ignore")
def _fit_at(
    problem: Problem, parameters: np.ndarray, history: list[dict[str, float]], converged: bool
) -> Fit:
    """Return the fit at Adam's parameters, with the α and noise that best explain them."""
    if problem.linearize is None:
        unknown = np.empty(0)
        return Fit(
            parameters=parameters,
            residuals=problem.residuals(parameters[None])[0],
            noise=unknown,
            alpha=0.0,
            gamma=np.nan,
            log_evidence=np.nan,
            leverages=unknown,
            root=unknown,
            history=pd.DataFrame(history).rename_axis("iteration"),
            converged=converged,
        )
    point = first_point(problem, parameters)
    objective = Objective.starting_at(problem, point)
    sizes = ParameterSizes(objective, point)
    for _ in range(MOST_UPDATES):
        curvature = Curvature(objective, point, sizes.follow(point), hold_bounds=False)
        previous = objective
        objective = reestimate(objective, point, curvature, is_linear=False, pace=np.inf)
        if has_settled(previous, objective):
            break
    return posterior_at(objective, point, sizes, history, converged)
