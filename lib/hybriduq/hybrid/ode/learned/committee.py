"""Several trained networks, joined into one by a common last layer.

The members keep their hidden layers, whose signals h(x) stand side by side. Each output is

    z = g (h(x) W + b) + (1 - g) c,

where g is 1 near the data and 0 far from them (`vicinity`). Only W, b and c are the committee's
weights. The mean of the members is one choice of W and b, and any single member is another, so a
distribution of these weights can hold the members' disagreement. The last term is what the physics
lacks where there are no data: c is zero in a prediction, but it is uncertain, and widens the bands.

Silence means zero for a correction. For a learned term it means the white box's constant, which is
a worse guess just outside the data than the value at their edge. So a learned term first sees its
features held at their limits, and returns to the constant much farther out. While it is held, c
also stands for how the term may go on changing, along the features on which it depends.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from hybriduq.hybrid.network import Layer
from hybriduq.hybrid.ode.data.measurements import TINY
from hybriduq.hybrid.ode.learned.embedding import Branch, EmbeddedNetwork, hidden_signals, share_out
from hybriduq.hybrid.ode.learned.vicinity import Vicinity, fade

#: A learned term is held up to this many of its features' ranges away from the data.
HOLDING_DISTANCE = 3.0
#: Beyond the data, a learned term may go on changing although it is held. Over one more range of
#: a feature that decides it, c's weight grows by twice the rise of a straight line from -1 to 1.
DRIFT = 4.0


@dataclass(frozen=True)
class Committee(EmbeddedNetwork):
    """An `EmbeddedNetwork` whose weights are, output by output, a column of W, then b and c.

    Attributes
    ----------
    members
        Shape ``(n_members, n_weights)``. The weights of the networks that were trained.
    vicinities
        One for each branch. Without them g is 1 everywhere, as it is during training.
    """

    members: np.ndarray
    vicinities: tuple[Vicinity, ...] = ()

    @classmethod
    def of(cls, network: EmbeddedNetwork, members: np.ndarray) -> Self:
        """Return the committee of these weights of ``network``. Its prior is centred on zero."""
        n_weights = sum(
            branch.perceptron.n_outputs * _n_signals(branch, len(members))
            for branch in network.branches
        )
        units: dict[str, Any] = vars(network) | {"anchor": np.zeros(n_weights)}
        return cls(**units, members=members)

    @cached_property
    def columns(self) -> list[slice]:
        """Where each output's weights lie. The last two of them are b and c."""
        lengths = [
            _n_signals(branch, len(self.members))
            for branch in self.branches
            for _ in range(branch.perceptron.n_outputs)
        ]
        stops = np.cumsum(lengths)
        return [slice(stop - length, stop) for stop, length in zip(stops, lengths, strict=True)]

    @property
    def entries_of_c(self) -> list[int]:
        """Where each output's c lies among the weights."""
        return [column.stop - 1 for column in self.columns]

    def single_members(self) -> np.ndarray:
        """Return the weights at which the committee equals each member, one row for each."""
        n_members = len(self.members)
        blocks = []
        for branch, own in share_out(self.branches, self.members):
            matrix, bias = branch.perceptron.layers(own)[-1]
            # The axes are the member that speaks, the output, and each member's signals.
            alone = np.einsum("mk,mho->mokh", np.eye(n_members), matrix) * np.sqrt(n_members)
            bias = bias.swapaxes(1, 2)
            parts = [alone.reshape(*bias.shape[:2], -1), bias, np.zeros_like(bias)]
            blocks.append(np.concatenate(parts, axis=-1).reshape(n_members, -1))
        return np.hstack(blocks)

    def bind(self, weights: Any) -> Callable[[Any], Any]:
        """Return the map from features ``(n_points, n_features)`` to ``(n_outputs, n_points)``."""

        def outputs(features: np.ndarray) -> np.ndarray:
            parts = []
            for own, hidden, g, on_c in self._signals(features):
                last = weights[..., own].reshape(-1, len(g), len(hidden) + 2).T
                matrix, bias, beyond = last[:-2], last[-2], last[-1]  # the last axis is of points
                if weights.ndim == 1:
                    z = matrix[..., 0].T @ hidden
                else:
                    z = np.einsum("hon,hn->on", matrix, hidden)
                parts.append(g * (z * self._scale + bias) + on_c * beyond)
            return np.concatenate(parts)

        return outputs

    def by_weights(self, weights: np.ndarray, x: np.ndarray, by_outputs: np.ndarray) -> np.ndarray:
        """Return derivatives by the weights, in which the outputs are linear."""
        slopes = np.empty((*by_outputs.shape[:2], len(weights)))
        output = 0
        for _, hidden, g, on_c in self._signals(x):
            for own_g, own_on_c in zip(g, on_c, strict=True):
                signals = np.vstack([self._scale * own_g * hidden, own_g, own_on_c]).T
                slopes[..., self.columns[output]] = by_outputs[..., [output]] * signals[:, None]
                output += 1
        return slopes

    @property
    def _scale(self) -> float:
        """The factor on h, with which a prior on W means the same as it does for one member."""
        return len(self.members) ** -0.5

    @cached_property
    def _hidden_layers(self) -> list[list[Layer]]:
        """Each branch's hidden layers, as stacks of all the members'."""
        return [
            branch.perceptron.layers(own)[:-1]
            for branch, own in share_out(self.branches, self.members)
        ]

    def _hidden(self, branch: int, x: np.ndarray) -> np.ndarray:
        """Return the last hidden signals of all members, one below the other, for ``x (d, n)``."""
        if layers := self._hidden_layers[branch]:
            return hidden_signals(layers, x).reshape(-1, x.shape[1])
        return np.tile(x, (len(self.members), 1))

    @cached_property
    def _relevance(self) -> dict[int, np.ndarray]:
        """Each feature's share of a learned term's squared slopes along the data, by branch.

        The shape is ``(n_learned, n_features)``. Branches without a learned term are left out.
        """
        shares, n_left = {}, len(self.learned)
        for i, (branch, members) in enumerate(share_out(self.branches, self.members)):
            if n_left <= 0:
                break
            perceptron, vicinity = branch.perceptron, self.vicinities[i]
            terms = np.tile(np.eye(perceptron.n_outputs)[:n_left], (len(vicinity.centres), 1, 1))
            slopes = [perceptron.linearize(own, vicinity.centres, terms)[2] for own in members]
            squares = np.mean(np.square(slopes), axis=(0, 1)) * vicinity.span**2 + TINY
            shares[i] = squares / squares.sum(axis=1, keepdims=True)
            n_left -= perceptron.n_outputs
        return shares

    def _signals(self, features: np.ndarray) -> Iterator[tuple[slice, Any, Any, Any]]:
        """Yield each branch's weights' positions, h ``(H, n)``, and g and c's weight, by output."""
        first = 0
        for i, branch in enumerate(self.branches):
            count = branch.perceptron.n_outputs
            n_learned = max(len(self.learned) - first, 0)
            x = features.T[branch.seen]
            g = np.ones((count, len(features)))
            drift = np.zeros_like(g)
            if self.vicinities:
                vicinity = self.vicinities[i]
                squared_distance = vicinity.squared_distance(x)
                if n_learned < count:
                    g[n_learned:] = fade(squared_distance)
                if n_learned:
                    overshoot = np.sqrt(self._relevance[i] @ vicinity.overshoot(x) ** 2)
                    drift[:n_learned] = DRIFT * np.minimum(overshoot, 1)
                    x = vicinity.clamp(x)
                    holding_radii = HOLDING_DISTANCE / vicinity.reach
                    g[:n_learned] = fade(squared_distance / holding_radii**2)

            own = slice(self.columns[first].start, self.columns[first + count - 1].stop)
            yield own, self._hidden(i, x), g, 1 - g + drift
            first += count


def _n_signals(branch: Branch, n_members: int) -> int:
    """Return the number of weights of each output: one for each hidden signal, b and c."""
    fan_in, _ = branch.perceptron.shapes[-1]
    return n_members * fan_in + 2
