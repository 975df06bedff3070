"""Tuning a kernel's hyperparameters to the runs, by the evidence (the marginal likelihood).

With covariance K, and each output's scale at its best value, n centred outputs g have

    -log evidence = ½ log det K + ½ (n - 1) log(gᵀ K⁻¹ g) + constant.
"""

import numpy as np
from scipy import linalg, optimize

from hybriduq.uncertainty._surrogate import kernel as prior
from hybriduq.uncertainty._surrogate.kernel import OWN, SHARED, Hyperparameters, Kernel
from hybriduq.uncertainty._surrogate.warp import warped
from hybriduq.uncertainty.space import Array

#: The degrees of freedom of each hyperparameter's prior, a Student's t that data can overrule.
FREEDOM = 4
#: How far they may go. A stronger warp would put its pole right beside the lowest run.
LIMIT, WARP_LIMIT = 10, 4
#: The optimiser's steps along the nugget and the warp, as for `kernel.Effect.step`.
NUGGET_STEP, WARP_STEP = 0.4, 0.15
#: The relative gain at which the optimiser stops, and the steps that it remembers.
TOLERANCE, MEMORY = 1e-4, 20
#: The step of the central difference by the warp.
WARP_DIFFERENCE = 1e-4
#: The loss of a covariance that is not positive definite.
REJECTED = 1e10


def tune(phi: Array, y: Array, start: Kernel, warp: bool, evaluations: int) -> Kernel:
    """Return the most probable kernel for outputs ``y`` (runs, m) in [0, 1].

    ``warp`` says whether the output may be warped, and ``evaluations`` limits the work.
    """
    if not y.size:
        return Kernel.initial(start.degrees)
    hyperparameters = start.hyperparameters if warp else start.hyperparameters._replace(warp=0.0)
    origin = hyperparameters.vector()
    own_steps = np.tile(OWN.step, (len(phi), 1))
    steps = Hyperparameters(
        np.array(SHARED.step), NUGGET_STEP, WARP_STEP * warp, own_steps
    ).vector()
    limits = (
        Hyperparameters.from_vector(np.full_like(origin, LIMIT))._replace(warp=WARP_LIMIT).vector()
    )

    factors = np.empty((len(phi), len(y), len(y)))

    def kernel_at(move: Array) -> Kernel:
        return Kernel(Hyperparameters.from_vector(origin + move * steps), start.degrees)

    def objective(move: Array) -> tuple[float, Array]:
        value, gradient = loss(kernel_at(move), phi, y, factors)
        return value, gradient * steps

    per_step = np.where(steps > 0, steps, 1)
    found = optimize.minimize(
        objective,
        np.zeros(len(steps)),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds((-limits - origin) / per_step, (limits - origin) / per_step),
        options={"maxfun": evaluations, "ftol": TOLERANCE, "maxcor": MEMORY},
    )
    return kernel_at(found.x)


def loss(kernel: Kernel, phi: Array, y: Array, factors: Array) -> tuple[float, Array]:
    """Return the negative log posterior of the hyperparameters, and its gradient.

    Many outputs of one model tell little more than one, so they count as one together.
    ``factors`` (inputs, runs, runs) is room to work in, which is slow to get afresh each time.
    """
    hyperparameters, n = kernel.hyperparameters.vector(), len(y)
    nugget = kernel.nugget * prior.remoteness(phi)
    phi = phi[:, : kernel.highest_degree + 1]
    variances = np.insert(kernel.v[:, : kernel.highest_degree], 0, 1, axis=1)
    product = np.matmul(phi.mT * variances[:, None], phi, out=factors).prod(axis=0)
    covariance = product + kernel.additive(phi, phi)
    covariance.flat[:: n + 1] += nugget + prior.JITTER * covariance.diagonal()
    root, failed = linalg.lapack.dpotrf(covariance.T, lower=True, overwrite_a=True)
    if failed or not np.isfinite(root[-1, -1]):
        return REJECTED, np.zeros_like(hyperparameters)

    g, log_jacobian = _centred(y, kernel.warp)
    alpha = linalg.cho_solve((root, True), g, check_finite=False)
    misfit = np.einsum("nm,nm->m", g, alpha)
    value = np.log(root.diagonal()).sum() + (n - 1) / 2 * np.log(misfit).mean() - log_jacobian

    # The loss's derivatives by g and by K, and from those by log v and log w.
    by_g = alpha * (n - 1) / (len(misfit) * misfit)
    inverse = linalg.lapack.dpotri(root, lower=True, overwrite_c=True)[0]  # its lower half
    by_covariance = (inverse.T + np.tril(inverse, -1) - by_g @ alpha.T) / 2
    by_v, by_w = np.zeros((2, *kernel.v.shape))
    product *= by_covariance
    by_factors = np.divide(product, factors, out=factors)
    by_v[:, : kernel.highest_degree] = _quadratic_forms(phi[:, 1:], by_factors)
    i, degree = np.nonzero(kernel.w > prior.NEGLIGIBLE_VARIANCE)
    by_w[i, degree] = _quadratic_forms(phi[i, degree + 1], by_covariance)
    by_v, by_w = kernel.degrees.gather(by_v * kernel.v), kernel.degrees.gather(by_w * kernel.w)

    gradient = Hyperparameters(
        shared=SHARED.on_v @ by_v.sum(axis=0) + SHARED.on_w @ by_w.sum(axis=0),
        nugget=prior.NUGGET_SCALE * by_covariance.diagonal() @ nugget,
        warp=prior.WARP_SCALE * _by_warp(y, kernel.warp, by_g),
        own=by_v @ OWN.on_v.T + by_w @ OWN.on_w.T,
    )

    penalty = (FREEDOM + 1) / 2 * np.log1p(hyperparameters**2 / FREEDOM).sum()
    penalty_gradient = (FREEDOM + 1) * hyperparameters / (FREEDOM + hyperparameters**2)
    return value + penalty, gradient.vector() + penalty_gradient


def _by_warp(y: Array, warp: float, by_g: Array) -> float:
    """Return the loss's derivative by the warp. Outputs that share a kernel have no warp."""
    if y.shape[1] > 1:
        return 0.0
    g_up, log_jacobian_up = _centred(y, warp + WARP_DIFFERENCE)
    g_down, log_jacobian_down = _centred(y, warp - WARP_DIFFERENCE)
    change = np.vdot(by_g, g_up - g_down) - log_jacobian_up + log_jacobian_down
    return float(change / (2 * WARP_DIFFERENCE))


def _centred(y: Array, warp: float) -> tuple[Array, float]:
    """Return the warped outputs less their mean, and the log Jacobian of the warp."""
    g = warped(y, warp)
    mean_log_slope = np.log(np.expm1(warp) / warp) - warp * g.mean() if warp else 0.0
    return g - g.mean(axis=0), len(y) * mean_log_slope


def _quadratic_forms(vectors: Array, matrix: Array) -> Array:
    return np.vecdot(vectors @ matrix, vectors)
