"""The Gauss-Newton Hessian of a regularised least-squares problem, decomposed once.

One decomposition serves every damping of a Levenberg-Marquardt step, the effective number of
parameters, the evidence and the Laplace posterior.
"""

import numpy as np
from scipy import linalg, special

EPS = np.finfo(float).eps


class Curvature:
    """H = A'A + prior on the weights, for a Jacobian A that is already divided by the noise.

    With more weights than residuals, only the span of A's rows is decomposed. Everywhere else H
    is the prior, so the cost is of order n K min(n, K) for either shape.

    Parameters
    ----------
    jacobian
        ``(n, K)``, mechanistic parameters first.
    n_mechanistic
        How many leading columns have no prior.
    prior
        Precision of each weight.
    """

    def __init__(self, jacobian: np.ndarray, n_mechanistic: int, prior: float) -> None:
        n, size = jacobian.shape
        m = n_mechanistic
        self.jacobian, self.prior = jacobian, prior
        if size == m:
            # Without a prior to bound the condition number, squaring it would lose digits.
            padded = np.vstack([jacobian, np.zeros((max(m - n, 0), m))])
            _, singular, rows = np.linalg.svd(padded, full_matrices=False)
            values, vectors, resolution = singular**2, rows.T, 1e-24
        else:
            reduced, basis = jacobian, None
            if size - m > n:
                basis, triangle = linalg.qr(jacobian[:, m:].T, mode="economic", check_finite=False)
                reduced = np.hstack([jacobian[:, :m], triangle.T])
            hessian = reduced.T @ reduced
            weights = np.arange(m, len(hessian))
            hessian[weights, weights] += prior
            values, vectors = np.linalg.eigh(hessian)
            if basis is not None:
                vectors = np.vstack([vectors[:m], basis @ vectors[m:]])
            resolution = EPS
        self.vectors = vectors
        share = (vectors[m:] ** 2).sum(axis=0)
        smallest = resolution * values.max(initial=EPS)
        self.values = np.maximum(values, np.maximum(prior * share, smallest))
        self.partial = len(values) < size
        #: Effective number of weights: those that the data determine, rather than the prior.
        self.gamma = max(float((share * (1 - prior / self.values)).sum()), 0.0)
        #: log det(H / prior): twice what the evidence pays for the parameters.
        self.complexity = float(np.log(self.values).sum() - (len(values) - m) * np.log(prior))

    def solve(self, gradients: np.ndarray, dampings: np.ndarray) -> np.ndarray:
        """(H + μ I)⁻¹ g, shape ``(B, K)``, for dampings ``(B,)`` and one gradient or one each."""
        along = gradients @ self.vectors
        steps = (along / (self.values + dampings[:, None])) @ self.vectors.T
        if self.partial:
            steps += (gradients - along @ self.vectors.T) / (self.prior + dampings[:, None])
        return steps

    def leverages(self) -> np.ndarray:
        """How far each fitted value follows its own measurement, from 0 to 1; shape ``(n,)``."""
        return np.minimum((self.jacobian @ self.vectors) ** 2 @ (1 / self.values), 1)

    def root(self) -> np.ndarray:
        """The symmetric square root of H⁻¹, shape ``(K, K)``."""
        rest = self.prior**-0.5 if self.partial else 0.0
        root = (self.vectors * (self.values**-0.5 - rest)) @ self.vectors.T
        return root + rest * np.eye(len(root))


def weight_posterior(
    jacobian: np.ndarray, residuals: np.ndarray, weights: np.ndarray, prior: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return roots of the weights' covariance and of the part of it that the prior leaves.

    The best prior alone would give a network that found no signal no uncertainty either, although
    the data only say that its output is small. So the linearised posterior is averaged over the
    prior's SD, taken as uniform, by the evidence.
    """
    values, vectors = np.linalg.eigh(jacobian.T @ jacobian)
    values = values.clip(min=0)
    pull = values * (weights @ vectors) - residuals @ jacobian @ vectors
    sd = prior**-0.5 * np.geomspace(1 / 3, max(3, prior**0.5), 80)[:, None]
    variances = 1 / (values + sd**-2)
    evidence = (pull**2 * variances - np.log1p(values * sd**2)).sum(axis=1, keepdims=True) / 2
    shares = special.softmax(evidence + np.log(sd))
    shifts = pull * (variances - 1 / (values + prior))
    covariance = np.diag((shares * variances).sum(axis=0)) + (shares * shifts).T @ shifts
    size = np.sqrt(np.diag(covariance))
    root = size[:, None] * np.linalg.cholesky(
        covariance / size / size[:, None] + 1e-12 * np.eye(len(size))
    )
    return vectors @ root, vectors * np.sqrt((shares * variances**2 / sd**2).sum(axis=0))
