"""Parameters that differ from run to run: their spread, and their values in the fitted runs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from hybriduq.hybrid.ode.data.measurements import TINY

#: Student's factor is the one for this quantile, which ends a 95% band.
TAIL = 0.975
#: The updates of τ in one linearised model.
SPREAD_ROUNDS = 30
#: τ stays above this share of what one run's data can resolve, so that 1 / τ is finite.
LEAST_SPREAD = 1e-3


def student_factor(freedom: float) -> float:
    """Return how much wider a band must be if its SD was estimated with this much freedom."""
    return float(special.stdtrit(freedom, TAIL) / special.ndtri(TAIL))


@dataclass(frozen=True)
class RunToRun:
    """How v parameters differ among E runs: in run e, k_e = k + η_e with η_e ~ N(0, τ²).

    Attributes
    ----------
    spread
        Shape ``(v,)``. τ, in each parameter's own unit.
    deviations
        Shape ``(E, v)``. The estimates of η.
    root
        Shape ``(E, v, E v)``. The root of their covariance. Its columns belong with the last E v
        of the posterior's root, which say how the common values move when η does.
    """

    spread: np.ndarray
    deviations: np.ndarray
    root: np.ndarray

    @property
    def spread_of_new_run(self) -> np.ndarray:
        """τ, widened by Student's factor because it was itself estimated from a few runs."""
        return self.spread * student_factor(len(self.deviations) - 1)


@dataclass(frozen=True)
class RandomEffects:
    """The deviations η of v parameters in E runs, as a linearised model estimates them.

    Attributes
    ----------
    spread
        Shape ``(v,)``. τ.
    resolution
        Shape ``(v,)``. The change of each parameter that one run's data can just resolve.
    deviations
        Shape ``(E, v)``. The best η.
    covariance
        Theirs, in the shape of the curvature.
    n_determined
        γ, summed over the parameters.
    """

    spread: np.ndarray
    resolution: np.ndarray
    deviations: np.ndarray
    covariance: np.ndarray
    n_determined: float


def estimate_spread(
    curvature: np.ndarray,
    pull: np.ndarray,
    sizes: np.ndarray,
    *,
    first: ArrayLike = 0.0,
    most: ArrayLike = np.inf,
) -> RandomEffects:
    """Find τ and η for the whitened residuals r + Z η.

    τ is found as the penalty of Bayesian regularisation is, by τ² = Σ η² / γ, where γ counts how
    many of the η the data determine. The runs' values are thus drawn towards their mean, the more
    so the less their data say.

    Parameters
    ----------
    curvature
        Z'Z. Its shape is ``(E v, E v)``, or ``(E, v, v)`` if the runs do not affect each other.
    pull
        -Z'r, of shape ``(E v,)`` or ``(E, v)``.
    sizes
        The magnitude of each of the v parameters.
    first
        A guess of τ.
    most
        The largest τ.
    """
    by_run = -1, len(sizes)
    # The prior 1 / size² keeps the resolution of a parameter without any effect finite.
    of_one_run = np.diagonal(curvature, axis1=-2, axis2=-1).reshape(by_run).mean(axis=0)
    resolution = (of_one_run + sizes**-2) ** -0.5
    next_spread = np.maximum(first, resolution)
    for _ in range(SPREAD_ROUNDS):
        spread = np.minimum(next_spread, most)
        tau = np.resize(spread, pull.shape[-1])
        # In units of τ the prior is the identity, and the data can only shrink it.
        units = np.outer(tau, tau)
        covariance = units * np.linalg.inv(units * curvature + np.eye(len(tau)))
        eta = np.reshape(covariance @ pull[..., None], by_run)
        gamma = np.sum(covariance * curvature, axis=-1).reshape(by_run).sum(axis=0)
        next_spread = np.sqrt(np.sum(eta**2, axis=0) / gamma.clip(min=TINY))
        next_spread = np.maximum(next_spread, LEAST_SPREAD * resolution)
    return RandomEffects(spread, resolution, eta, covariance, gamma.sum())
