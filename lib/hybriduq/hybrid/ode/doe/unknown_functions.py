"""A hybrid as a designer of experiments has to see it: with unknown functions for its network.

The fit's posterior says how the present network could change. But the next fit trains new networks,
which can learn shapes that this one cannot take. So each output counts as its fitted function plus
a smooth random function of the features x, a Gaussian process. That is written as a sum of waves,

    δz(x) = √(2 / M) Σ aᵢ cos(ωᵢ·x + φᵢ),

with M random frequencies ω and phases φ, and with standard normal amplitudes a. The model is
linearised in a, and the experiments so far give the posterior of a and of the parameters.
"""

import numpy as np
from scipy import linalg

from hybriduq.covariance import variance_inflation
from hybriduq.hybrid.ode._solve import ChainRule
from hybriduq.hybrid.ode.definition.user_functions import Values
from hybriduq.hybrid.ode.equations import HybridEquations
from hybriduq.hybrid.ode.learned.scaling import ROUND_OFF
from hybriduq.hybrid.ode.simulation.prediction import FittedModel

N_WAVES = 100
#: The correlation length, as a share of the diagonal of the box that the features span.
CORRELATION_LENGTH = 0.4
#: Frequencies from Student's t with these degrees of freedom give Matérn's kernel of order 7/2.
#: Its heavy tail leaves finer shapes to be learned once the coarse ones are known.
FREEDOM = 7


def _waves(equations: HybridEquations, span: np.ndarray) -> ChainRule:
    """Return the chain rule to the amplitudes, for scaled features with the ranges ``span``."""
    network, rng = equations.network, np.random.default_rng(0)
    assert network is not None
    by_branch = []
    for branch in network.branches:
        varied = [i for i in branch.seen if span[i] > ROUND_OFF]
        shape = branch.perceptron.n_outputs, N_WAVES
        lengths = CORRELATION_LENGTH * np.sqrt(len(varied)) * span[varied]
        own = np.zeros((len(span), *shape))
        own[varied] = rng.normal(0, 1 / lengths[:, None, None], own[varied].shape)
        by_branch.append(own / np.sqrt(rng.chisquare(FREEDOM, shape) / FREEDOM))
    frequencies = np.hstack(by_branch)  # (n_features, n_outputs, M)
    phases = rng.uniform(0, 2 * np.pi, (network.n_outputs, N_WAVES))

    def by_amplitudes(t: np.ndarray, y: np.ndarray, p: Values, slopes: np.ndarray) -> np.ndarray:
        x = equations.features(t, equations.physical(y), p)
        waves = np.sqrt(2 / N_WAVES) * np.cos(np.tensordot(x, frequencies, 1) + phases)
        by_outputs = slopes[..., -len(phases) :, None]
        return (by_outputs * waves[:, None]).reshape(*slopes.shape[:2], -1)

    return by_amplitudes


def as_unknown_functions(fitted: FittedModel, features: np.ndarray) -> tuple[np.ndarray, ChainRule]:
    """Return the posterior's root with amplitudes in place of weights, and the chain rule to them.

    ``features (n, d)`` are points of the region of interest, as the network sees them.
    """
    misfit, unknowns = fitted.misfit(), fitted.unknowns
    point = misfit.evaluate(fitted.vector)
    equations, _, _ = unknowns.unpack(fitted.vector)
    span = np.ptp(np.vstack([misfit.features_at_rows(point), features]), axis=0)
    chain_rule = _waves(equations, span)
    jacobian = misfit.jacobian(point, chain_rule)

    # Before any data, a mechanistic entry is uncertain by its own size.
    sizes = np.maximum(np.abs(fitted.estimates), unknowns.usual_sizes(point.solution.size))
    n_amplitudes = jacobian.shape[1] - len(sizes)
    prior_sd = np.append(sizes, np.ones(n_amplitudes))

    measured, posterior = misfit.measurements, fitted.uncertainty
    sd = measured.noise_sd(posterior.noise_parts, point.residuals)
    sd *= np.sqrt(variance_inflation(posterior.autocorrelation))[measured.output]
    _, prior_slopes = unknowns.prior_residuals(np.pad(fitted.estimates, (0, n_amplitudes)))
    slopes = np.vstack([jacobian / sd[:, None], prior_slopes]) * prior_sd
    # With T'T = I + B'B, the root of the posterior covariance is T⁻¹.
    _, triangle = np.linalg.qr(np.vstack([slopes, np.eye(len(prior_sd))]))
    root = prior_sd[:, None] * linalg.solve_triangular(triangle, np.eye(len(prior_sd)))
    return root, chain_rule
