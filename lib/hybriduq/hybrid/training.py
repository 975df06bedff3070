"""Two trainers over one description of a least-squares problem.

`levenberg_marquardt` minimises F = β e'e + α w'w and sets α and β from the data (MacKay's
Bayesian regularisation, in the form of Foresee and Hagan). `adam` minimises e'e alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from .curvature import Curvature

MAX_PARAMETERS = 5_000
MAX_JACOBIAN = 100_000_000  # entries: 800 MB

RADII = np.array([4, 2, 1, 1 / 2, 1 / 6])  # step lengths tried at once, relative to the last
MAX_RELATIVE_STEP = 2.0  # longer steps throw rate constants onto plateaus that they never leave
FIRST_NOISE = 0.05  # of the starting residuals: assuming much noise early collapses a network
LEAST_NOISE = 1e-5  # of the starting residuals: below it round-off hides the prior
PACE = 2.0  # largest factor by which a step may strengthen the regularisation
PATIENCE = 8
GUARD = (0.5, 1.0)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Residuals as a function of K parameters: mechanistic ones first, then network weights.

    Attributes
    ----------
    start
        ``(K,)``. Mechanistic parameters are in any units; their starting size sets their scale.
    residuals
        ``(B, K) -> (B, n)``, model minus measurement. A member that blows up has NaN in its row.
    linearize
        ``(K,) -> (n,), (n, K)``: residuals and their Jacobian. Without it, `adam` still runs but
        gives no posterior.
    differentiable
        Tensor ``(K,)`` to tensor ``(n,)``, for `adam`.
    n_mechanistic
        How many leading parameters are mechanistic: never shrunk, and kept within bounds.
    lower, upper
        Bounds of the mechanistic parameters.
    groups
        ``(n,)`` integers from 0. Each group has its own noise, which weights it. By default all
        residuals share one, so the fit is unweighted.
    sigma
        Known noise SD of each group; NaN where it is to be estimated.
    noise_floor
        Least SD that a group's estimated noise may take.
    batched
        Whether a batch of residuals costs little more than one member. If not, a step tries one
        damping at a time.
    """

    start: np.ndarray
    residuals: Callable[[np.ndarray], np.ndarray]
    linearize: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    differentiable: Callable[[Any], Any] | None = None
    n_mechanistic: int = 0
    lower: ArrayLike = -np.inf
    upper: ArrayLike = np.inf
    groups: np.ndarray | None = None
    sigma: ArrayLike = np.nan
    noise_floor: ArrayLike = 0.0
    batched: bool = True


@dataclass(frozen=True)
class Fit:
    """A trained parameter vector and its Laplace posterior.

    Attributes
    ----------
    parameters, residuals
        ``(K,)`` and ``(n,)``, at the best state.
    noise
        SD of each group, in the residuals' units. NaN if no degree of freedom is left for it.
    alpha, gamma
        α of F = β e'e + α w'w, and the effective number of weights.
    log_evidence
        Log probability of the data, for comparing fits to the same residuals.
    leverages
        ``(n,)``. ``residuals / (1 - leverages)`` approximates the leave-one-out residuals.
    root
        ``(K, K)``; ``root @ root.T`` is the posterior covariance. A combination of mechanistic
        parameters that the data do not determine has a huge variance. Bounds are ignored.
    history
        One row per iteration, with the mean squared residual in ``mse``.
    converged
        Whether training stopped by itself, before the iteration limit.
    """

    parameters: np.ndarray
    residuals: np.ndarray
    noise: np.ndarray
    alpha: float
    gamma: float
    log_evidence: float
    leverages: np.ndarray
    root: np.ndarray
    history: pd.DataFrame
    converged: bool

    @property
    def beta(self) -> np.ndarray:
        """β of each group: 1 / (2 noise²)."""
        return 0.5 / self.noise**2

    @property
    def covariance(self) -> np.ndarray:
        """Posterior covariance of the parameters, ``(K, K)``."""
        return self.root @ self.root.T

    def variance(self, jacobian: np.ndarray) -> np.ndarray:
        """Posterior variance of quantities whose derivatives are ``jacobian (..., K)``."""
        spread = jacobian.reshape(-1, len(self.root)) @ self.root
        return (spread**2).sum(axis=1).reshape(jacobian.shape[:-1])

    def sample(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Draw ``(size, K)`` parameter vectors.

        They describe the model *linearised* at `parameters`. Directions that the data leave free
        are as wide as the prior, so the network itself fits badly at such a draw.
        """
        return self.parameters + rng.standard_normal((size, len(self.root))) @ self.root.T


def check_size(n_residuals: int, n_parameters: int) -> None:
    """Refuse a problem whose Jacobian or posterior would not fit in memory."""
    if n_parameters > MAX_PARAMETERS or n_residuals * n_parameters > MAX_JACOBIAN:
        raise ValueError(
            f"{n_parameters:,} parameters and {n_residuals:,} measured values are too many: the "
            f"limits are {MAX_PARAMETERS:,} parameters and a product of {MAX_JACOBIAN:,}. Use "
            "smaller hidden layers or fewer rows."
        )


class _State:
    """The parameters, the noise and the prior during training, and the local model around them."""

    def __init__(self, problem: Problem, parameters: np.ndarray, warm: Fit | None = None) -> None:
        self.problem, self.m = problem, problem.n_mechanistic
        self.lower, self.upper = _bounds(problem)
        self.parameters = np.clip(parameters, self.lower, self.upper)
        self.has_weights = len(parameters) > self.m
        if not self.move(self.parameters):
            raise ValueError(
                "The model or its derivatives are not finite at the starting values. Start from "
                "values at which it can be evaluated."
            )
        n = len(self.errors)
        self.groups = np.zeros(n, int) if problem.groups is None else problem.groups
        n_groups = max(self.groups.max() + 1, np.size(problem.sigma), np.size(problem.noise_floor))
        self.counts = np.bincount(self.groups, minlength=n_groups)
        self.sigma = np.broadcast_to(np.asarray(problem.sigma, float), n_groups)

        size = np.sqrt(self.by_group(self.errors**2) / np.maximum(self.counts, 1))
        size[size == 0] = size.max() or 1.0
        least = LEAST_NOISE if self.has_weights else 1e-15
        self.floor = np.maximum(problem.noise_floor, least * size)
        self.prior = 2 * warm.alpha if warm and warm.alpha else 1.0
        reuse = warm is not None and len(warm.noise) == n_groups and np.isfinite(warm.noise).all()
        self.set_noise(warm.noise if warm and reuse else FIRST_NOISE * size)

        # A parameter that starts at zero has no size of its own: take the change that would
        # explain the residuals.
        self.least_scale = 0.1 * np.abs(self.parameters[: self.m])
        for i in np.flatnonzero(self.least_scale == 0):
            slope = np.linalg.norm(self.jacobian[:, i] * self.weighting)
            reach = np.linalg.norm(self.errors * self.weighting) / slope if slope else 0.0
            self.least_scale[i] = min(reach or 1.0, self.upper[i] - self.lower[i])

    def by_group(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.groups, values, len(self.counts))

    def set_noise(self, noise: np.ndarray) -> None:
        self.noise = np.where(np.isnan(self.sigma), np.maximum(noise, self.floor), self.sigma)
        self.weighting = 1 / self.noise[self.groups]

    def move(self, parameters: np.ndarray) -> bool:
        """Go to ``parameters``, unless the model cannot be linearised there."""
        if self.problem.linearize is None:
            raise ValueError("Levenberg-Marquardt needs the problem's `linearize`.")
        errors, jacobian = self.problem.linearize(parameters)
        finite = bool(np.isfinite(errors).all() and np.isfinite(jacobian).all())
        if finite:
            self.parameters, self.errors, self.jacobian = parameters, errors, jacobian
        return finite

    def objective(self, parameters: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """F for each row; infinite where the model blew up."""
        misfit = ((errors * self.weighting) ** 2).sum(axis=-1)
        total = (misfit + self.prior * (parameters[..., self.m :] ** 2).sum(axis=-1)) / 2
        return np.where(np.isfinite(total), total, np.inf)

    def decompose(self, *, hold_bounds: bool = True) -> None:
        """Build the gradient and curvature of F, with each parameter in units of its own size."""
        m, p = self.m, self.parameters
        self.scale = np.ones(len(p))
        self.scale[:m] = np.maximum(np.abs(p[:m]), self.least_scale)
        gradient = (self.errors * self.weighting**2) @ self.jacobian
        gradient[m:] += self.prior * p[m:]
        if hold_bounds:
            self.scale[np.where(gradient > 0, p <= self.lower, p >= self.upper)] = 0
        self.gradient = gradient * self.scale
        whitened = self.jacobian * self.weighting[:, None]
        whitened[:, :m] *= self.scale[:m]
        self.curvature = Curvature(whitened, m, self.prior)

    def log_evidence(self) -> float:
        normalisation = self.counts @ np.log(np.sqrt(2 * np.pi) * self.noise)
        cost = self.objective(self.parameters, self.errors) + self.curvature.complexity / 2
        return float(
            np.log(self.scale[: self.m][self.scale[: self.m] > 0]).sum() - cost - normalisation
        )

    def reestimate(self, pace: float = np.inf) -> float:
        """Update the noise and the prior by MacKay's rules; return the largest log change."""
        before = np.append(self.noise**2, self.prior)
        if len(self.counts) == 1 and not self.m:
            used = np.array([self.curvature.gamma])
        else:
            used = self.by_group(self.curvature.leverages())
        if self.has_weights:
            used = used + GUARD[1] * np.maximum(used - GUARD[0] * self.counts, 0)
            weights = self.parameters[self.m :]
            prior = self.curvature.gamma / max(weights @ weights, 1e-300)
            self.prior = float(np.clip(prior, self.prior / 10, self.prior * pace).clip(1e-8, 1e8))
        variance = self.by_group(self.errors**2) / np.maximum(self.counts - used, 0.5)
        self.set_noise(np.sqrt(np.minimum(variance, pace * self.noise**2)))
        return float(np.abs(np.log(np.append(self.noise**2, self.prior) / before)).max())

    def step(self, radius: float) -> tuple[float, float]:
        """Try several dampings in one batch and take the best; return its length and F's fall."""
        curvature = self.curvature
        top = max(curvature.values.max(), 10 * np.linalg.norm(self.gradient) / radius)
        ladder = np.geomspace(curvature.values.min() * 1e-6, top * 1e3, 120)
        steps = -curvature.solve(self.gradient, ladder)
        lengths = np.linalg.norm(steps, axis=1)
        allowed = np.abs(steps[:, : self.m]).max(axis=1, initial=0) <= MAX_RELATIVE_STEP
        radius = min(radius, lengths[allowed.argmax()])
        radii = radius * (RADII if self.problem.batched else np.ones(1))
        chosen = np.unique([(allowed & (lengths <= r)).argmax() for r in radii])
        steps, lengths, dampings = steps[chosen], lengths[chosen], ladder[chosen]

        trials = self.bounded(steps)
        if self.problem.batched:
            # The present point goes along, so that a solver treats it as it does the trials.
            errors = self.problem.residuals(np.vstack([self.parameters, trials]))
            here, errors = errors[0] if np.isfinite(errors[0]).all() else self.errors, errors[1:]
        else:
            here, errors = self.errors, self.problem.residuals(trials)
        present = self.objective(self.parameters, here)
        linear = here + (trials - self.parameters) @ self.jacobian.T
        promised = present - self.objective(trials, linear)
        falls = present - self.objective(trials, errors)

        if falls[0] < 0.75 * promised[0]:
            # What the linear model missed at each trial bends that step along the valley.
            missed = np.nan_to_num((errors - linear) * self.weighting, posinf=0, neginf=0)
            bends = -curvature.solve(missed @ curvature.jacobian, dampings)
            bend = np.linalg.norm(bends, axis=1)
            small = np.flatnonzero((bend > 1e-3 * lengths) & (bend < lengths))
            if len(small):
                bent = self.bounded((steps + bends)[small])
                gains = present - self.objective(bent, self.problem.residuals(bent))
                better = gains > falls[small]
                trials[small[better]], falls[small[better]] = bent[better], gains[better]

        best = falls.argmax()
        if not (falls[best] > 0 and self.move(trials[best])):
            return lengths[-1] / 4, 0.0
        agreement = falls[best] / promised[best]
        growth = (
            1
            if self.problem.batched
            else 2.5
            if agreement > 0.7
            else 1
            if agreement > 0.25
            else 0.5
        )
        return growth * lengths[best], falls[best]

    def bounded(self, steps: np.ndarray) -> np.ndarray:
        """Take scaled steps, approaching a distant bound gradually: models degenerate there."""
        p, near = self.parameters, 1e-2 * self.scale
        lower, upper = (
            np.where(np.abs(bound - p) > near, p + 0.9 * (bound - p), bound)
            for bound in (self.lower, self.upper)
        )
        return np.clip(p + steps * self.scale, lower, upper)

    def record(self) -> dict[str, float]:
        weights = self.parameters[self.m :]
        return {
            "mse": float(np.mean(self.errors**2)),
            "msw": float(weights @ weights / max(len(weights), 1)),
            "alpha": self.prior / 2 * self.has_weights,
            "beta": float(np.mean(self.weighting**2) / 2),
            "gamma": self.curvature.gamma,
            "log_evidence": self.log_evidence(),
        }

    def finish(self, history: list[dict[str, float]], converged: bool) -> Fit:
        self.decompose(hold_bounds=False)
        leverages, noise = self.curvature.leverages(), self.noise
        root = self.scale[:, None] * self.curvature.root()
        if not self.has_weights and np.isnan(self.sigma).all() and (leverages > 1 - 1e-6).all():
            noise, root = noise * np.nan, root * np.nan
        last = self.record()
        return Fit(
            self.parameters,
            self.errors,
            noise,
            last["alpha"],
            last["gamma"],
            last["log_evidence"],
            leverages,
            root,
            pd.DataFrame(history).rename_axis("iteration"),
            converged,
        )


def _bounds(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    lower, upper = np.full((2, len(problem.start)), [[-np.inf], [np.inf]])
    lower[: problem.n_mechanistic], upper[: problem.n_mechanistic] = problem.lower, problem.upper
    return lower, upper


@np.errstate(all="ignore")  # trial steps may overflow; they are rejected
def levenberg_marquardt(
    problem: Problem, *, max_iter: int = 300, tol: float = 1e-3, warm: Fit | None = None
) -> Fit:
    """Fit by Levenberg-Marquardt steps, with Bayesian regularisation of the weights.

    An iteration calls ``linearize`` once and ``residuals`` once or twice, on at most six vectors.

    Parameters
    ----------
    max_iter
        Most iterations.
    tol
        A fit with weights stops when eight iterations gain less log evidence than this per
        residual. One without runs until the parameters stop changing.
    warm
        An earlier fit whose noise and α to begin with, when ``problem.start`` is its parameters.
    """
    state = _State(problem, np.asarray(problem.start, float), warm)
    check_size(*state.jacobian.shape)
    history: list[dict[str, float]] = []
    radius, converged, change = 1.0, False, np.inf
    for _ in range(max_iter):
        state.decompose()
        history.append(state.record())
        if not state.gradient.any():
            fall = 0.0
        else:
            radius, fall = state.step(radius)
            for _ in range(3):
                if not fall and radius > 1e-9:
                    radius, fall = state.step(radius)
        change = state.reestimate(PACE if state.has_weights else np.inf)
        if state.has_weights:
            recent = [row["log_evidence"] for row in history[-PATIENCE:]]
            converged = len(history) > PATIENCE and np.ptp(recent) < tol * max(
                len(state.errors), 100
            )
            radius = max(radius, 1e-8)
        else:
            converged = change < 1e-6 and (
                radius < 1e-9 or 0 < fall < 1e-10 or not state.gradient.any()
            )
            converged |= radius < 1e-14
        if converged:
            break
    return state.finish(history, bool(converged))


def adam(
    problem: Problem,
    *,
    epochs: int = 1000,
    learning_rate: float = 0.01,
    validation: Callable[[np.ndarray], float] | None = None,
    patience: int | None = None,
) -> Fit:
    """Minimise the mean squared residual by full-batch Adam, and keep the best state.

    Residuals are divided by ``problem.sigma`` where it is known, and otherwise unweighted. An
    epoch that blows up returns to the best state with half the learning rate.

    Parameters
    ----------
    validation
        The loss of a parameter vector on held-out data. It then decides which state is best, and
        is recorded in the history's ``validation`` column.
    patience
        Stop after this many epochs without a better state.
    """
    import torch

    if problem.differentiable is None:
        raise ValueError("Adam needs the problem's `differentiable` residuals.")
    start, m = np.asarray(problem.start, float), problem.n_mechanistic
    size = np.ones(len(start))
    size[:m] = np.where(start[:m] == 0, 1, np.abs(start[:m]))
    scale = torch.tensor(size)
    lower, upper = (torch.tensor(bound / size) for bound in _bounds(problem))
    sigma = np.nan_to_num(np.atleast_1d(np.asarray(problem.sigma, float)), nan=1.0)
    weighting = torch.tensor(1 / (sigma[problem.groups] if len(sigma) > 1 else sigma))
    scaled = torch.tensor(start / size).clamp(lower, upper).requires_grad_()
    optimizer = torch.optim.Adam([scaled], lr=learning_rate, fused=True)

    history: list[dict[str, float]] = []
    best, best_loss, best_epoch, converged = scaled.detach().clone(), np.inf, 0, False
    unit = None  # the first loss, so that Adam's epsilon means the same in any units
    for epoch in range(epochs + 1):
        optimizer.zero_grad()
        with torch.enable_grad():
            errors = problem.differentiable(scaled * scale)
            loss = (errors * weighting).square().mean()
            unit = unit or loss.item() or 1.0
            if loss.isfinite():
                (loss / unit).backward()
        if scaled.grad is None or not scaled.grad.isfinite().all():
            if not history:
                raise ValueError("The model or its derivatives are not finite at the start.")
            learning_rate /= 2
            scaled = best.clone().requires_grad_()
            optimizer = torch.optim.Adam([scaled], lr=learning_rate, fused=True)
            history.append({"mse": np.nan})
            continue
        history.append({"mse": errors.detach().square().mean().item()})
        score = loss.item()
        if validation is not None:
            score = history[-1]["validation"] = validation(scaled.detach().numpy() * size)
        if score < best_loss:
            best, best_loss, best_epoch = scaled.detach().clone(), score, epoch
        elif patience is not None and epoch - best_epoch >= patience:
            converged = True
            break
        optimizer.step()
        if m:
            scaled.detach().clamp_(lower, upper)

    parameters = best.numpy() * size
    if problem.linearize is None:
        errors, unknown = problem.residuals(parameters[None])[0], np.empty(0)
        table = pd.DataFrame(history).rename_axis("iteration")
        return Fit(
            parameters, errors, unknown, 0, np.nan, np.nan, unknown, unknown, table, converged
        )
    # The posterior is that of the noise and prior which best explain the weights Adam found.
    state = _State(problem, parameters)
    for _ in range(20):
        state.decompose(hold_bounds=False)
        if state.reestimate() < 1e-3:
            break
    return state.finish(history, converged)
