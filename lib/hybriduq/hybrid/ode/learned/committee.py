"""Several trained networks, joined into one by a common last layer.

The members keep their hidden layers, whose signals h(x) stand side by side. Each output is

    z = g (h(x) W + b) + (1 - g) c + r(x) d,

where g is 1 near the data and 0 far from them (`vicinity`), and r(x) grows from zero as x leaves
their range. Only W, b, c and d are the committee's weights. The mean of the members is one choice
of W and b, and any single member is another, so a distribution of these weights can hold the
members' disagreement. c and d are zero in a prediction, but they are uncertain, and so they widen
the bands beyond the data.

Silence means zero for a correction. For a learned term it means the white box's constant, which is
a worse guess just outside the data than the value at their edge. So a learned term first sees its
features held at their limits, and returns to the constant much farther out.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from hybriduq.hybrid.network import Layer
from hybriduq.hybrid.ode.learned.embedding import Branch, EmbeddedNetwork, hidden_signals, share_out
from hybriduq.hybrid.ode.learned.vicinity import Vicinity, fade

N_MEMBERS = 5
#: A large model has fewer members, and at least two, to keep the committee's weights near this.
USUAL_WEIGHTS = 1600
#: A learned term is held up to this many of its features' ranges away from the data.
HOLDING_DISTANCE = 3.0
#: Each output has these weights after its column of W: b, c and d.
N_BIASES = 3


@dataclass(frozen=True)
class Committee(EmbeddedNetwork):
    """An `EmbeddedNetwork` whose weights are, output by output, a column of W, then b, c and d.

    Attributes
    ----------
    members
        Shape ``(n_members, n_weights)``. The weights of the networks that were trained.
    drift
        Shape ``(n_outputs, n_features)``. r(x) where a feature lies a whole range beyond the data.
        The features add in squares.
    vicinities
        One for each branch. Without them g is 1 everywhere, as it is during training.
    """

    members: np.ndarray
    drift: np.ndarray
    vicinities: tuple[Vicinity, ...] = ()

    @classmethod
    def of(cls, network: EmbeddedNetwork, members: np.ndarray) -> Self:
        """Return the committee of these weights of ``network``. Its prior is centred on zero."""
        n_weights = count_joined_weights(network.branches, len(members))
        units: dict[str, Any] = vars(network) | {"anchor": np.zeros(n_weights)}
        no_drift = np.zeros((network.n_outputs, len(network.features)))
        return cls(**units, members=members, drift=no_drift)

    @cached_property
    def columns(self) -> list[slice]:
        """Where each output's weights lie. The last of them are b, c and d."""
        lengths = [
            _n_signals(branch, len(self.members))
            for branch in self.branches
            for _ in range(branch.perceptron.n_outputs)
        ]
        stops = np.cumsum(lengths)
        return [slice(stop - length, stop) for stop, length in zip(stops, lengths, strict=True)]

    @property
    def entries_of_b(self) -> np.ndarray:
        """Where each output's b lies among the weights."""
        return np.array([column.stop - N_BIASES for column in self.columns])

    @property
    def entries_of_c(self) -> np.ndarray:
        """The same for c."""
        return self.entries_of_b + 1

    @property
    def entries_of_d(self) -> np.ndarray:
        """The same for d."""
        return self.entries_of_b + 2

    def single_members(self) -> np.ndarray:
        """Return the weights at which the committee equals each member, one row for each."""
        n_members = len(self.members)
        blocks = []
        for branch, own in share_out(self.branches, self.members):
            matrix, bias = branch.perceptron.layers(own)[-1]
            # The axes are the member that speaks, the output, and each member's signals.
            alone = np.einsum("mk,mho->mokh", np.eye(n_members), matrix) * np.sqrt(n_members)
            bias = bias.swapaxes(1, 2)
            c = d = np.zeros_like(bias)
            parts = [alone.reshape(*bias.shape[:2], -1), bias, c, d]
            blocks.append(np.concatenate(parts, axis=-1).reshape(n_members, -1))
        return np.hstack(blocks)

    def bind(self, weights: Any) -> Callable[[Any], Any]:
        """Return the map from features ``(n_points, n_features)`` to ``(n_outputs, n_points)``."""

        def outputs(features: np.ndarray) -> np.ndarray:
            parts = []
            for own, hidden, g, r in self._signals(features):
                last = weights[..., own].reshape(-1, len(g), len(hidden) + N_BIASES).T
                matrix, (b, c, d) = last[:-N_BIASES], last[-N_BIASES:]  # the last axis is of points
                if weights.ndim == 1:
                    z = matrix[..., 0].T @ hidden
                else:
                    z = np.einsum("hon,hn->on", matrix, hidden)
                parts.append(g * (z * self._scale + b) + (1 - g) * c + r * d)
            return np.concatenate(parts)

        return outputs

    def by_weights(self, weights: np.ndarray, x: np.ndarray, by_outputs: np.ndarray) -> np.ndarray:
        """Return derivatives by the weights, in which the outputs are linear."""
        slopes = np.empty((*by_outputs.shape[:2], len(weights)))
        output = 0
        for _, hidden, all_g, all_r in self._signals(x):
            for g, r in zip(all_g, all_r, strict=True):
                signals = np.vstack([self._scale * g * hidden, g, 1 - g, r]).T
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

    def _signals(self, features: np.ndarray) -> Iterator[tuple[slice, Any, Any, Any]]:
        """Yield each branch's weights' positions, h ``(H, n)``, and g and r ``(n_outputs, n)``."""
        first = 0
        for i, branch in enumerate(self.branches):
            count = branch.perceptron.n_outputs
            n_learned = max(len(self.learned) - first, 0)
            x = features.T[branch.seen]
            g = np.ones((count, len(features)))
            r = np.zeros_like(g)
            if self.vicinities:
                vicinity = self.vicinities[i]
                drift = self.drift[first : first + count, branch.seen]
                r = np.sqrt(drift**2 @ vicinity.overshoot(x) ** 2)
                squared_distance = vicinity.squared_distance(x)
                if n_learned < count:
                    g[n_learned:] = fade(squared_distance)
                if n_learned:
                    x = vicinity.clamp(x)
                    holding_radii = HOLDING_DISTANCE / vicinity.reach
                    g[:n_learned] = fade(squared_distance / holding_radii**2)

            own = slice(self.columns[first].start, self.columns[first + count - 1].stop)
            yield own, self._hidden(i, x), g, r
            first += count


def count_members(branches: tuple[Branch, ...]) -> int:
    """Return how many networks of these branches a committee joins."""
    return int(np.clip(USUAL_WEIGHTS // count_joined_weights(branches, 1), 2, N_MEMBERS))


def count_joined_weights(branches: tuple[Branch, ...], n_members: int) -> int:
    """Return the number of a committee's own weights."""
    return sum(branch.perceptron.n_outputs * _n_signals(branch, n_members) for branch in branches)


def _n_signals(branch: Branch, n_members: int) -> int:
    """Return the number of weights of each output: one for each hidden signal, b, c and d."""
    fan_in, _ = branch.perceptron.shapes[-1]
    return n_members * fan_in + N_BIASES
