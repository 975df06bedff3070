"""What the trainers take and what they return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

MAX_PARAMETERS = 5_000
MAX_JACOBIAN = 100_000_000  # entries: 800 MB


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
        ``(K,) -> (n,), (n, K)``: residuals and their Jacobian. Without it, `adam` still runs, but
        its fit holds only parameters, residuals and history.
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
    redundancy
        Residuals to a factor for each group: how many of them, being correlated, are worth one
        independent measurement. The network is regularised as if there were that many fewer.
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
    redundancy: Callable[[np.ndarray], np.ndarray] | None = None
    batched: bool = True

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper bounds of all K parameters."""
        lower, upper = np.full((2, len(self.start)), [[-np.inf], [np.inf]])
        lower[: self.n_mechanistic], upper[: self.n_mechanistic] = self.lower, self.upper
        return lower, upper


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


def check_size(n_residuals: int, n_parameters: int) -> None:
    """Refuse a problem whose Jacobian or posterior would not fit in memory."""
    if n_parameters > MAX_PARAMETERS or n_residuals * n_parameters > MAX_JACOBIAN:
        raise ValueError(
            f"{n_parameters:,} parameters and {n_residuals:,} measured values are too many: the "
            f"limits are {MAX_PARAMETERS:,} parameters and a product of {MAX_JACOBIAN:,}. Use "
            "smaller hidden layers or fewer rows."
        )
