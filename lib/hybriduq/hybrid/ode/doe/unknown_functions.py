"""A hybrid as a designer of experiments has to see it: with unknown functions for its network.

The fit's posterior says how the present network could change. But the next fit trains new networks,
which can learn shapes that this one cannot take. So each output counts as its fitted function plus
a smooth random function of the features x, a Gaussian process. That is written as a sum of waves,

    δz(x) = √(2 / M) Σ aᵢ cos(ωᵢ·x + φᵢ),

with M random frequencies ω and phases φ, and with standard normal amplitudes a. The model is
linearised in a, and the experiments so far give the posterior of a and of the parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from scipy import linalg

from hybriduq.covariance import variance_inflation
from hybriduq.hybrid.ode.learned.embedding import EmbeddedNetwork
from hybriduq.hybrid.ode.learned.scaling import ROUND_OFF
from hybriduq.hybrid.ode.simulation.prediction import FittedModel

N_WAVES = 100
#: The correlation length, as a share of the diagonal of the box that the features span.
CORRELATION_LENGTH = 0.4
#: Frequencies from Student's t with these degrees of freedom give Matérn's kernel of order 7/2.
#: Its heavy tail leaves finer shapes to be learned once the coarse ones are known.
FREEDOM = 7


@dataclass(frozen=True, kw_only=True)
class _Waves(EmbeddedNetwork):
    """A network whose weights are the amplitudes. It serves only where they are zero.

    Attributes
    ----------
    fitted_function
        The map from the features to the outputs of the fitted network.
    frequencies
        Shape ``(n_features, n_outputs, M)``.
    phases
        Shape ``(n_outputs, M)``.
    """

    fitted_function: Callable[[Any], Any]
    frequencies: np.ndarray
    phases: np.ndarray

    @classmethod
    def around(cls, network: EmbeddedNetwork, weights: np.ndarray, span: np.ndarray) -> Self:
        """Return the waves about a fitted network, for scaled features with the ranges ``span``."""
        rng = np.random.default_rng(0)
        frequencies = []
        for branch in network.branches:
            varied = [i for i in branch.seen if span[i] > ROUND_OFF]
            shape = branch.perceptron.n_outputs, N_WAVES
            lengths = CORRELATION_LENGTH * np.sqrt(len(varied)) * span[varied]
            own = np.zeros((len(span), *shape))
            own[varied] = rng.normal(0, 1 / lengths[:, None, None], own[varied].shape)
            frequencies.append(own / np.sqrt(rng.chisquare(FREEDOM, shape) / FREEDOM))
        phases = rng.uniform(0, 2 * np.pi, (network.n_outputs, N_WAVES))
        units = {field.name: getattr(network, field.name) for field in fields(EmbeddedNetwork)}
        units["anchor"] = np.zeros(phases.size)
        function = network.bind(weights)
        return cls(
            **units, fitted_function=function, frequencies=np.hstack(frequencies), phases=phases
        )

    def bind(self, weights: Any) -> Callable[[Any], Any]:
        return self.fitted_function

    def by_weights(self, weights: np.ndarray, x: np.ndarray, by_outputs: np.ndarray) -> np.ndarray:
        waves = np.sqrt(2 / N_WAVES) * np.cos(np.tensordot(x, self.frequencies, 1) + self.phases)
        return (by_outputs[..., None] * waves[:, None]).reshape(*by_outputs.shape[:2], -1)


def with_unknown_functions(fitted: FittedModel, features: np.ndarray) -> FittedModel:
    """Return the model that predicts alike, but whose weights are the amplitudes.

    ``features (n, d)`` are points of the region of interest, as the network sees them.
    """
    misfit = fitted.misfit()
    point = misfit.evaluate(fitted.vector)
    equations, _, _ = fitted.unknowns.unpack(fitted.vector)
    span = np.ptp(np.vstack([misfit.features_at_rows(point), features]), axis=0)

    assert equations.network is not None
    waves = _Waves.around(equations.network, equations.weights, span)
    misfit = misfit.changed(network=waves)
    unknowns = misfit.unknowns
    point = replace(point, vector=unknowns.silent(fitted.estimates))

    # Before any data, a mechanistic entry is uncertain by its own size.
    sizes = np.maximum(np.abs(fitted.estimates), unknowns.usual_sizes(point.solution.size))
    prior_sd = np.append(sizes, np.ones(len(waves.anchor)))

    measured, posterior = misfit.measurements, fitted.uncertainty
    sd = measured.noise_sd(posterior.noise_parts, point.residuals)
    sd *= np.sqrt(variance_inflation(posterior.autocorrelation))[measured.output]
    _, prior_slopes = unknowns.prior_residuals(point.vector)
    slopes = np.vstack([misfit.jacobian(point) / sd[:, None], prior_slopes]) * prior_sd
    # With T'T = I + B'B, the root of the posterior covariance is T⁻¹.
    _, triangle = np.linalg.qr(np.vstack([slopes, np.eye(len(prior_sd))]))
    root = prior_sd[:, None] * linalg.solve_triangular(triangle, np.eye(len(prior_sd)))
    posterior = replace(posterior, root=root, null_directions=root[:, :0])
    return replace(fitted, unknowns=unknowns, vector=point.vector, posterior=posterior)
