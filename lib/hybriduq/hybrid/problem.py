"""What the trainers take, a `Problem`, and what they return, a `Fit`.

A trainer sees a model only through its residuals: the model's values minus the measurements.
Throughout, n is the number of residuals (N in notebook 2.3), K that of parameters, and B that of
parameter vectors evaluated at once. Mechanistic parameters belong to the physical model, as a rate
constant does. The other parameters are the network's weights w, and e stands for the residuals.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

#: The covariance has this many rows and columns, and then takes 200 MB.
MAX_PARAMETERS = 5_000
#: The most entries of the Jacobian, which then takes 800 MB.
MAX_JACOBIAN = 100_000_000


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Residuals as a function of K parameters: mechanistic ones first, then network weights.

    Attributes
    ----------
    start
        Starting values, of shape ``(K,)``. Mechanistic parameters may be in any units.
    residuals
        Maps a batch of parameter vectors ``(B, K)`` to their residuals ``(B, n)``. A vector at
        which the model blows up gets NaN in its row.
    linearize
        Maps one vector ``(K,)`` to its residuals ``(n,)`` and their Jacobian ``(n, K)``. Without
        it `adam` still runs, but its fit has no noise and no covariance.
    differentiable
        Maps a torch tensor ``(K,)`` to the residuals as a tensor ``(n,)``. Only `adam` needs it.
    n_mechanistic
        How many leading parameters are mechanistic. They are never shrunk towards zero.
    lower
        Lower bounds of the mechanistic parameters.
    upper
        Upper bounds of the mechanistic parameters.
    groups
        The group of each residual, as integers from 0, of shape ``(n,)``. Each group has its own
        noise, which weights it. By default all residuals share one, so the fit is unweighted.
    sigma
        The known noise SD of each group, or NaN where it is to be estimated.
    noise_floor
        The least SD that each group's estimated noise may take.
    redundancy
        For autocorrelated residuals. It maps the residuals to a factor for each group: how many of
        them are worth one independent measurement. The network is regularised as if there were
        that many times fewer.
    batched
        Whether the residuals are cheap array operations, exact to round-off. Give False for those
        of a solver, and the fit stops before its steps get lost in the solver's error.
    is_dimensionless
        Whether the mechanistic parameters are of order one, as logarithms are. Otherwise each step
        is measured relative to the parameter's value.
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
    is_dimensionless: bool = False

    @property
    def n_weights(self) -> int:
        """How many of the parameters are network weights."""
        return len(self.start) - self.n_mechanistic

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper bounds of all K parameters."""
        lower = np.full(len(self.start), -np.inf)
        upper = np.full(len(self.start), np.inf)
        lower[: self.n_mechanistic] = self.lower
        upper[: self.n_mechanistic] = self.upper
        return lower, upper


@dataclass(frozen=True)
class Fit:
    """Trained parameters, and the normal distribution that approximates their posterior.

    Attributes
    ----------
    parameters
        The best parameters found, of shape ``(K,)``.
    residuals
        The residuals there, of shape ``(n,)``.
    noise
        The SD of each group, in the residuals' units. It is NaN if no measurement is spare.
    alpha
        The penalty α on the weights in F = β e'e + α w'w.
    gamma
        The effective number of weights γ: how many the data determine.
    log_evidence
        The log probability of the data. It compares fits to the same measurements.
    leverages
        How far each fitted value follows its own measurement, from 0 to 1, of shape ``(n,)``.
        ``residuals / (1 - leverages)`` approximates the leave-one-out residuals.
    root
        Shape ``(K, K)``. ``root @ root.T`` is the posterior covariance, which ignores bounds. A
        combination of mechanistic parameters that the data do not determine has a huge variance.
    history
        One row for each iteration, with the mean squared residual in the column ``mse``.
    converged
        Whether training met its test of convergence, and was not just cut off. It is false too if
        a parameter of a ``batched`` problem has drifted to where it has no effect.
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
        """β of each group, which is 1 / (2 noise²)."""
        return 0.5 / self.noise**2

    @property
    def covariance(self) -> np.ndarray:
        """The posterior covariance of the parameters, of shape ``(K, K)``."""
        return self.root @ self.root.T

    def variance(self, jacobian: np.ndarray) -> np.ndarray:
        """Return the variance of quantities whose derivatives are ``jacobian (..., K)``."""
        spread = np.tensordot(jacobian, self.root, axes=1)
        return np.sum(spread**2, axis=-1)


def check_size(n_residuals: int, n_parameters: int) -> None:
    """Refuse a problem whose Jacobian or covariance would not fit in memory."""
    if n_parameters > MAX_PARAMETERS or n_residuals * n_parameters > MAX_JACOBIAN:
        raise ValueError(
            f"{n_parameters:,} parameters and {n_residuals:,} measured values are too many: the "
            f"limits are {MAX_PARAMETERS:,} parameters and a product of {MAX_JACOBIAN:,}. Use "
            "smaller hidden layers or fewer rows."
        )
