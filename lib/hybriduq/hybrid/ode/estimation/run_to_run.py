"""Parameters that differ from run to run: their spread, and their values in the fitted runs."""

from dataclasses import dataclass

import numpy as np
from scipy import special

#: Student's factor is the one for this quantile, which ends a 95% band.
TAIL = 0.975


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
