"""A Gaussian prior on the coefficients of a polynomial expansion.

A term's prior variance is a product of one factor v[i, g] for each input i that it has in degree
g. The whole expansion is then a Gaussian process with the kernel

    Π_i (1 + Σ_g v[i, g] φ_g(x_i) φ_g(x'_i)) + Σ_i Σ_g w[i, g] φ_g(x_i) φ_g(x'_i).

The second sum lets an input have a main effect without interactions. Arrays named ``phi`` hold the
polynomials φ at some runs, as (inputs, degrees, runs).

log v and log w are linear in a few hyperparameters, which `evidence` tunes. Each is counted in
units of its own prior scale. The centres and scales below are rounded from fits to the smooth
models of ``benchmarks/models.py``.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from hybriduq.uncertainty._surrogate.basis import DEGREE
from hybriduq.uncertainty.space import Array

#: How log variances fall with the degree: a little slower than a straight line, as for a model
#: that is smooth but has a singularity not far off.
DECAY = (np.arange(1, DEGREE + 1) ** 0.7 - 1) / 0.7
LEVEL, NOTHING = np.ones(DEGREE), np.zeros(DEGREE)
#: A strong input is also more curved, so its strength slows its decay.
STRENGTH = 2.5 * (1 + DECAY / 4)
#: Turns the decay towards a straight line.
BEND = 0.15 * (np.arange(DEGREE) - DECAY)
#: A free step at each of the first four degrees, for effects that are purely odd or even.
STEPS = 0.7 * np.eye(DEGREE)[:4]
#: log v and log w with every hyperparameter at zero.
CENTRE_V, CENTRE_W = -4 - 4 * DECAY, -3.5 - 4 * DECAY


class Effect(NamedTuple):
    """What one unit of a hyperparameter adds to log v and log w, and the optimiser's step."""

    on_v: Array
    on_w: Array
    step: Array | float  #: smaller where the evidence is more curved


SHARED_EFFECTS = {
    "strength": Effect(2 * LEVEL, 2 * LEVEL, step=0.4),
    "decay": Effect(DECAY, DECAY, step=0.4),
    "bend": Effect(BEND, BEND, step=0.4),
    "strength of main effects": Effect(NOTHING, 2 * LEVEL, step=0.4),
}
EFFECTS_OF_EACH_INPUT = {
    "strength": Effect(STRENGTH, STRENGTH, step=0.4),
    "decay": Effect(0.7 * DECAY, 0.7 * DECAY, step=0.6),
    "strength of main effect": Effect(NOTHING, 2 * LEVEL, step=0.8),
    "decay of main effect": Effect(NOTHING, 0.5 * DECAY, step=1),
    **{f"degree {g}": Effect(step, step, step=1) for g, step in enumerate(STEPS, 1)},
}
SHARED = Effect(*map(np.array, zip(*SHARED_EFFECTS.values(), strict=True)))
OWN = Effect(*map(np.array, zip(*EFFECTS_OF_EACH_INPUT.values(), strict=True)))

#: The centre and the scale of the log nugget, and the scale of the warp.
NUGGET_CENTRE, NUGGET_SCALE, WARP_SCALE = -15, 6, 2
#: A rough start has these values of the decay and of the nugget.
ROUGH_DECAY, ROUGH_NUGGET = 3, 1.2
#: With this value of the nugget, the noise is about as large as one input's effect.
NOISY_NUGGET = 1.9
#: Beyond this many inputs, each starts weaker, so that their product stays of the same size.
FEW_INPUTS = 8
#: Limits of log variances that prevent overflow. v is held lower, because it is multiplied up.
LOWEST_LOG, HIGHEST_LOG_V, HIGHEST_LOG = -80, 8, 20
#: A variance below this is skipped, as it is lost in round-off.
NEGLIGIBLE_VARIANCE = 1e-18
#: The share of a run's prior variance that is added to it, to keep the covariance positive.
JITTER = 1e-12
#: The share of the nugget that grows into the tails, as the first few polynomials do.
TAIL_SHARE, TAIL_DEGREE = 0.7, 4


class Hyperparameters(NamedTuple):
    """The settings of a kernel, or anything else that has one number for each of them."""

    shared: Array  #: in the order of `SHARED_EFFECTS`
    nugget: float
    warp: float
    own: Array  #: (inputs, len(EFFECTS_OF_EACH_INPUT))

    def vector(self) -> Array:
        """Return all hyperparameters in one row, for the optimiser."""
        return np.concatenate([np.ravel(field) for field in self])

    @classmethod
    def from_vector(cls, vector: Array) -> "Hyperparameters":
        """Undo `vector`."""
        n_shared = len(SHARED_EFFECTS)
        nugget, warp = vector[n_shared : n_shared + 2]
        own = vector[n_shared + 2 :].reshape(-1, len(EFFECTS_OF_EACH_INPUT))
        return cls(vector[:n_shared], nugget, warp, own)


class Degrees(NamedTuple):
    """Which polynomials of each input a kernel uses, and how. Both fields are (inputs, 1)."""

    highest: Array
    ordered: Array  #: if not, as for a choice of catalysts, every degree is as likely as the first

    def spread(self, log_variances: Array) -> Array:
        """Return the variances (inputs, DEGREE), given the logarithms for an ordered input."""
        variances = np.exp(np.where(self.ordered, log_variances, log_variances[:, :1]))
        return variances * (np.arange(DEGREE) < self.highest)

    def gather(self, gradient: Array) -> Array:
        """Turn a gradient by the log variances of `spread` into one by its argument."""
        on_first_degree = gradient.sum(axis=1, keepdims=True) * (np.arange(DEGREE) == 0)
        return np.where(self.ordered, gradient, on_first_degree)


class Kernel:
    """The prior at given ``hyperparameters``.

    Attributes
    ----------
    v
        (inputs, DEGREE), the factors of degrees one and up.
    w
        (inputs, DEGREE), the further variances of the main effects.
    highest_degree
        The highest degree at which any of those matters.
    nugget
        The mean variance of what no polynomial resolves.
    warp
        The argument of `warp.warped` at which the prior suits the output best.
    """

    def __init__(self, hyperparameters: Hyperparameters, degrees: Degrees) -> None:
        self.hyperparameters, self.degrees = hyperparameters, degrees
        log_v = CENTRE_V + hyperparameters.shared @ SHARED.on_v + hyperparameters.own @ OWN.on_v
        log_w = CENTRE_W + hyperparameters.shared @ SHARED.on_w + hyperparameters.own @ OWN.on_w
        self.v = degrees.spread(log_v.clip(LOWEST_LOG, HIGHEST_LOG_V))
        self.w = degrees.spread(log_w.clip(LOWEST_LOG, HIGHEST_LOG))
        matters = np.maximum(self.v, self.w).max(axis=0) > NEGLIGIBLE_VARIANCE
        self.highest_degree = int(np.flatnonzero(matters).max(initial=0)) + 1
        self.nugget = np.exp(
            min(NUGGET_CENTRE + NUGGET_SCALE * hyperparameters.nugget, HIGHEST_LOG)
        )
        self.warp = WARP_SCALE * hyperparameters.warp

    @classmethod
    def initial(cls, degrees: Degrees, rough: bool = False) -> "Kernel":
        """Return the prior's centre, or a ``rough`` start whose variances decay slowly."""
        d = len(degrees.highest)
        shared = dict.fromkeys(SHARED_EFFECTS, 0.0)
        shared["strength"] = -np.log(max(d / FEW_INPUTS, 1)) / 2
        shared["decay"] = ROUGH_DECAY * rough
        own = np.zeros((d, len(EFFECTS_OF_EACH_INPUT)))
        return cls(
            Hyperparameters(np.array([*shared.values()]), ROUGH_NUGGET * rough, 0.0, own), degrees
        )

    @classmethod
    def noisy(cls, degrees: Degrees) -> "Kernel":
        """Return a start for a smooth model with much noise."""
        return cls(cls.initial(degrees).hyperparameters._replace(nugget=NOISY_NUGGET), degrees)

    def factors(self, left: Array, right: Array) -> Iterator[Array]:
        """Yield each input's factor of the product, between two sets of runs."""
        for v, phi_left, phi_right in zip(self.v, left, right, strict=True):
            degree = np.flatnonzero(v > NEGLIGIBLE_VARIANCE).max(initial=0) + 1
            variances = np.append(1, v[:degree])
            yield (phi_left[: degree + 1].T * variances) @ phi_right[: degree + 1]

    def additive(self, left: Array, right: Array) -> Array:
        """Return the main effects' own covariance."""
        i, g = np.nonzero(self.w > NEGLIGIBLE_VARIANCE)
        return (left[i, g + 1].T * self.w[i, g]) @ right[i, g + 1]

    def __call__(self, left: Array, right: Array) -> Array:
        """Return the covariance between two sets of runs."""
        product = reduce(np.ndarray.__imul__, self.factors(left, right))
        return product + self.additive(left, right)

    def noise(self, phi: Array, jitter: float = JITTER) -> Array:
        """Return the nugget at each run, plus ``jitter`` times the run's prior variance."""
        squares = phi[:, 1:] ** 2
        product = np.prod(1 + np.einsum("ig,ign->in", self.v, squares), axis=0)
        additive = np.einsum("ig,ign->in", self.w, squares).sum(axis=0)
        return self.nugget * remoteness(phi) + jitter * (product + additive)


def remoteness(phi: Array) -> Array:
    """Return how much larger than usual a residual may be at each run: more in the tails."""
    growth = np.mean(phi[:, 1 : TAIL_DEGREE + 1] ** 2, axis=(0, 1))
    return (1 - TAIL_SHARE) + TAIL_SHARE * growth
