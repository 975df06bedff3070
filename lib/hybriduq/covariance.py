"""The covariance of parameters that were fitted by least squares.

Let J be the Jacobian of the residuals, with each row divided by the SD of its noise. Close to the
optimum the covariance of the parameters is (J'J)⁻¹. With the singular value decomposition
J = U S V', that is V S⁻² V'. Each column of V is a combination of parameters, and its singular
value says how strongly the residuals respond to that combination.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class PrincipalAxes:
    """Uncorrelated combinations of K parameters, and how well the data determine each.

    Attributes
    ----------
    directions
        Shape ``(K, n_axes)``. Each column is a combination, of length one.
    precisions
        Shape ``(n_axes,)``. One over the variance of each combination.
    """

    directions: np.ndarray
    precisions: np.ndarray

    def covariance_root(self) -> np.ndarray:
        """Return R, of shape ``(K, K)``, such that ``R @ R.T`` is the covariance.

        R is the symmetric root. Unlike the directions, whose signs are arbitrary, it is the same
        on every processor, and so are seeded draws ``R @ z``. A combination that is not among the
        axes is held fixed.
        """
        return (self.directions / np.sqrt(self.precisions)) @ self.directions.T

    def standard_errors(self) -> np.ndarray:
        """Return the SD of each parameter, of shape ``(K,)``."""
        return np.sqrt(self.directions**2 @ (1 / self.precisions))

    def split(self, least_singular_value: float) -> tuple["PrincipalAxes", np.ndarray]:
        """Separate the combinations that the data determine from those that they do not.

        Parameters
        ----------
        least_singular_value
            A combination is undetermined if its singular value is no larger than this.

        Returns
        -------
        determined
            The axes with a larger singular value.
        undetermined
            The directions of the other axes, of shape ``(K, n_undetermined)``.
        """
        is_determined = self.precisions > least_singular_value**2
        determined = PrincipalAxes(
            self.directions[:, is_determined], self.precisions[is_determined]
        )
        return determined, self.directions[:, ~is_determined]


def principal_axes(jacobian: np.ndarray) -> PrincipalAxes:
    """Return the K principal axes of a least-squares fit, the best determined first.

    Parameters
    ----------
    jacobian
        Shape ``(n, K)``, with each row divided by the SD of its noise. Singular values can only
        be compared if the parameters are in comparable units, such as their logarithms.
    """
    n_residuals, n_parameters = jacobian.shape
    # With fewer residuals than parameters, rows of zeros bring out the remaining axes.
    missing_rows = np.zeros((max(n_parameters - n_residuals, 0), n_parameters))
    # Decomposing J itself keeps twice as many digits as decomposing J'J would.
    _, singular_values, rows = np.linalg.svd(
        np.vstack([jacobian, missing_rows]), full_matrices=False
    )
    return PrincipalAxes(directions=rows.T, precisions=singular_values**2)


def column_space(jacobian: np.ndarray, least_singular_value: float) -> np.ndarray:
    """Return orthonormal columns that span the changes which the parameters can make.

    Parameters
    ----------
    jacobian
        Shape ``(n, K)``.
    least_singular_value
        With its columns of length 1, a combination with a smaller singular value is left out.
    """
    lengths = np.linalg.norm(jacobian, axis=0)
    scaled = jacobian[:, lengths > 0] / lengths[lengths > 0]
    basis, singular_values, _ = np.linalg.svd(scaled, full_matrices=False)
    return basis[:, singular_values > least_singular_value]


def best_response(
    jacobian: np.ndarray, changes: np.ndarray, least_singular_value: float
) -> np.ndarray:
    """Return how the best parameters move if the residuals change: δ = -(J'J)⁻¹ J' c.

    What they cannot make up for is c + J δ.

    Parameters
    ----------
    jacobian
        Shape ``(n, K)``. A parameter whose column is zero does not move.
    changes
        Shape ``(n, M)``. Each column is a change c, and gives a column δ of the result.
    least_singular_value
        With J's columns of length 1, a combination is held if its singular value is below this
        share of the largest.
    """
    lengths = np.linalg.norm(jacobian, axis=0)
    units = np.divide(1, lengths, out=np.zeros(len(lengths)), where=lengths > 0)
    return -units[:, None] * np.linalg.lstsq(jacobian * units, changes, least_singular_value)[0]


def variance_inflation(rho: Any) -> Any:
    """Return how many autocorrelated errors are worth one independent error.

    If neighbours have the correlation ρ, and those k apart ρᵏ, the variance of their mean grows by
    1 + 2 (ρ + ρ² + ...) = (1 + ρ) / (1 - ρ).

    Parameters
    ----------
    rho
        ρ, as a number or an array.
    """
    return (1 + rho) / (1 - rho)


def symmetric_root(covariance: np.ndarray) -> np.ndarray:
    """Return the symmetric R with ``R @ R == covariance``, which is the same on every processor.

    Parameters
    ----------
    covariance
        Shape ``(K, K)``. Eigenvalues that round-off has made negative count as zero.
    """
    variances, directions = np.linalg.eigh(covariance)
    return (directions * np.sqrt(variances.clip(min=0))) @ directions.T
