"""Two small networks for what polynomials cannot follow.

Both are built on the softmax, which turns into a plain maximum as its weights grow. So they can
bend as sharply as the runs demand. Inputs ``t`` are (d, n), and of about unit size.
"""

from typing import NamedTuple, TypeVar

import numpy as np

from hybriduq.uncertainty.space import Array

#: The hidden units, and the experts: one for the usual case, and one on either side of it.
HIDDEN, EXPERTS = 12, 3
#: The first so many hidden units are ramps.
RAMPS = 8
#: The planes on each side of a boundary: enough for a window in three inputs.
PLANES = 6
#: A boundary is curved in at most so many inputs, the first ones. More would take too many weights.
MOST_CURVED = 12
#: A share below the exponential of this is as good as zero, and tiny numbers slow a processor.
LOWEST_SCORE = -25


class Experts(NamedTuple):
    """A mixture of experts, for outputs that are continuous but may have kinks.

        h = (1, t, s(W t + b)),    p = softmax(G h),    y = Σ_k p_k F_k h.

    Each expert F_k h is smooth, and the gate G hands over from one to the next. Most units are
    ramps, s(a) = a + √(1 + a²), so that many kinks can add up in one expert. The others are steps,
    s(a) = a / √(1 + a²), for steep fronts. Both take a quarter of the time of tanh.
    """

    hidden: Array  #: (HIDDEN, 1 + d), b and W
    gate: Array  #: (EXPERTS, q), for q = 1 + d + HIDDEN features
    heads: Array  #: (m, EXPERTS, q), the F_k of each output

    @classmethod
    def initial(cls, d: int, y: Array, rng: np.random.Generator) -> "Experts":
        """Return random features, and constant experts spread over the range of ``y`` (m, n)."""
        hidden = rng.standard_normal((HIDDEN, 1 + d)) / np.sqrt(1 + d)
        gate = rng.standard_normal((EXPERTS, 1 + d + HIDDEN)) / (1 + d + HIDDEN)
        heads = np.zeros((len(y), *gate.shape))
        heads[..., 0] = np.linspace(y.min(axis=1), y.max(axis=1), EXPERTS, axis=1)
        return cls(hidden, gate, heads)

    def __call__(self, t: Array) -> Array:
        """Return the outputs (m, n)."""
        h, p = self._features_and_shares(t)
        return np.sum(p * (self.heads @ h), axis=1)

    def gated_features(self, t: Array) -> Array:
        """Return every p_k h, as (EXPERTS × q, n). The outputs are linear in these."""
        h, p = self._features_and_shares(t)
        return (p[:, None] * h).reshape(self.gate.size, -1)

    def jacobian(self, t: Array) -> Array:
        """Return the outputs' derivatives by the weights, (weights, m, n)."""
        h, p = self._features_and_shares(t)
        answers = self.heads @ h
        m, _, n = answers.shape
        by_logits = p * (answers - np.sum(p * answers, axis=1, keepdims=True))
        by_features = self.heads.mT @ p + self.gate.T @ by_logits
        ramps, steps = np.split(h[-HIDDEN:], [RAMPS])
        slopes = np.concatenate([2 * ramps**2 / (1 + ramps**2), np.sqrt(1 - steps**2) ** 3])  # s'
        by_units = by_features[:, -HIDDEN:] * slopes

        by_hidden = by_units.swapaxes(0, 1)[:, None] * h[:-HIDDEN, None]
        by_gate = by_logits.swapaxes(0, 1)[:, None] * h[:, None]
        by_heads = np.zeros((*self.heads.shape, m, n), dtype=t.dtype)
        by_heads[range(m), :, :, range(m)] = p[:, None] * h
        return np.concatenate([by.reshape(-1, m, n) for by in (by_hidden, by_gate, by_heads)])

    def _features_and_shares(self, t: Array) -> tuple[Array, Array]:
        h = np.empty((self.gate.shape[1], t.shape[1]), dtype=t.dtype)
        linear, units = h[:-HIDDEN], h[-HIDDEN:]
        linear[0], linear[1:] = 1, t
        a = self.hidden @ linear
        root = np.sqrt(1 + a * a)
        np.add(a[:RAMPS], root[:RAMPS], out=units[:RAMPS])
        np.divide(a[RAMPS:], root[RAMPS:], out=units[RAMPS:])
        powers, _ = _powers(self.gate @ h)
        return h, powers / powers.sum(axis=0)


class Boundary(NamedTuple):
    """A score that is positive on one side of a jump, and negative on the other.

        f = softmax_k (A_k t) - softmax_k (B_k t) + tᵀ C t

    Here softmax is log Σ exp. Planes joined in this way make the unions and intersections of
    limits that trips are built from, and f grows in step with the distance from the boundary.
    """

    planes: Array  #: (2, PLANES, 1 + d), A and B with their offsets
    curvature: Array  #: C, for the first `MOST_CURVED` inputs

    @classmethod
    def initial(cls, d: int, rng: np.random.Generator) -> "Boundary":
        """Return random planes and no curvature."""
        planes = rng.standard_normal((2, PLANES, 1 + d)) / np.sqrt(d)
        return cls(planes, np.zeros((min(d, MOST_CURVED),) * 2))

    def __call__(self, t: Array) -> Array:
        """Return f, as (1, n)."""
        powers, largest = _powers(self._heights(t))
        above, below = largest + np.log(powers.sum(axis=1, keepdims=True))
        curved = t[: len(self.curvature)]
        return above - below + np.einsum("in,in->n", self.curvature @ curved, curved)

    def jacobian(self, t: Array) -> Array:
        """Return the derivatives of f by the weights, (weights, 1, n)."""
        linear = np.concatenate([np.ones_like(t[:1]), t])
        powers, _ = _powers(self._heights(t))
        shares = powers / powers.sum(axis=1, keepdims=True)
        shares[1] *= -1
        by_planes = (shares[:, :, None] * linear).reshape(self.planes.size, -1)
        curved = t[: len(self.curvature)]
        by_curvature = (curved[:, None] * curved).reshape(self.curvature.size, t.shape[1])
        return np.concatenate([by_planes, by_curvature])[:, None]

    def _heights(self, t: Array) -> Array:
        """Return A t and B t, as (2, PLANES, n)."""
        rows = self.planes.reshape(2 * PLANES, -1)
        heights = rows[:, 1:] @ t
        heights += rows[:, :1]
        return heights.reshape(2, PLANES, -1)


Fitted = TypeVar("Fitted", Experts, Boundary)


def single_precision(network: Fitted) -> Fitted:
    """Return a copy that is about twice as quick on inputs of that precision."""
    return type(network)(*(weights.astype(np.float32) for weights in network))


def _powers(scores: Array) -> tuple[Array, Array]:
    """Return exp(scores - largest) and the largest, taken along the last axis but one.

    SciPy's softmax and logsumexp take several times as long.
    """
    largest = scores.max(axis=-2, keepdims=True)
    scores -= largest
    return np.exp(np.maximum(scores, LOWEST_SCORE, out=scores), out=scores), largest
