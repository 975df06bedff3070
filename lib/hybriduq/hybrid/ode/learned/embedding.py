"""The network as it is embedded in the equations: its branches, and the units of its two ends."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from hybriduq.hybrid.network import Layer, Network

#: A positive term is not moved below this share of its start, from where it could hardly rise.
LEAST_SHARE = 0.25


@dataclass(frozen=True)
class Branch:
    """One perceptron, and the positions of the features that it sees."""

    perceptron: Network
    seen: list[int]


@dataclass(frozen=True)
class LearnedTerm:
    """The units of an entry of ``p`` that the network supplies.

    Attributes
    ----------
    name
        Its name in ``p``.
    start
        Its value when the network's output is zero.
    unit
        Its change for each unit of output, unless it is positive.
    positive
        Whether it must stay above zero.
    """

    name: str
    start: float
    unit: float
    positive: bool

    def output_for(self, change: float) -> float:
        """Return the output that moves the term from its start, by inverting `learned_terms`."""
        if not self.positive:
            return change / self.unit
        softplus = np.log(2) * max(1 + change / self.start, LEAST_SHARE)
        return (softplus + np.log(-np.expm1(-softplus))) / 2


@dataclass(frozen=True)
class EmbeddedNetwork:
    """A network whose outputs are the learned terms, and then one rate for each direction.

    Attributes
    ----------
    branches
        Perceptrons side by side, so that terms can see different features. Their weights follow
        one another in one vector, and so do their outputs.
    features
        The names of everything that some branch sees.
    centre
        Shape ``(n_features,)``. The value of each feature that the network sees as zero.
    width
        Shape ``(n_features,)``. The change that it sees as one.
    learned
        The units of the learned terms.
    directions
        Shape ``(n_states, n_rates)``. The change of dy/dt for each unit of a rate.
    closure
        Shape ``(n_states, n_states)``. Maps the mechanistic derivatives to the correction that
        makes up for their imbalance. None unless the system is closed.
    gates
        Shape ``(n_states, 1)``. The level at which a positive state starts to run out; zero for
        other states.
    anchor
        Shape ``(n_weights,)``. The centre of the prior on the weights. Its hidden layers are random
        and its last layer is zero. Shrinking towards it turns the network off but keeps it able to
        respond, so that its uncertainty still has a shape. At all-zero weights it would have none.
    """

    branches: tuple[Branch, ...]
    features: tuple[str, ...]
    centre: np.ndarray
    width: np.ndarray
    learned: tuple[LearnedTerm, ...]
    directions: np.ndarray
    closure: np.ndarray | None
    gates: np.ndarray
    anchor: np.ndarray

    @property
    def n_outputs(self) -> int:
        """The number of learned terms and rates."""
        return len(self.learned) + self.directions.shape[1]

    @property
    def n_weights(self) -> int:
        """The number of weights of all the perceptrons."""
        return sum(branch.perceptron.n_weights for branch in self.branches)

    def redrawn(self, rng: np.random.Generator) -> Self:
        """Return the same network with other random hidden layers in its anchor."""
        return replace(self, anchor=silent_weights(self.branches, rng) * (self.anchor != 0))

    def shifted(self, changes: np.ndarray) -> Self:
        """Return the network whose anchor moves each learned term by its entry in ``changes``."""
        outputs = np.zeros(self.n_outputs)
        for i, (term, change) in enumerate(zip(self.learned, changes, strict=True)):
            outputs[i] = term.output_for(change)
        anchor = self.anchor.copy()
        for branch, own in share_out(self.branches, anchor):
            count = branch.perceptron.n_outputs
            own[-count:] = outputs[:count]  # the last layer's bias, in a view of the anchor
            outputs = outputs[count:]
        return replace(self, anchor=anchor)

    def bind(self, weights: Any) -> Callable[[Any], Any]:
        """Return the map from features ``(n_points, n_features)`` to ``(n_outputs, n_points)``.

        ``weights`` has shape ``(n_weights,)``, or ``(n_points, n_weights)``.
        """
        if isinstance(weights, np.ndarray) and weights.ndim == 1:
            return self._bind_array(weights)
        layers = [
            branch.perceptron.layers(own)
            for branch, own in share_out(self.branches, torch.as_tensor(weights))
        ]

        def outputs(features: Any) -> Any:
            x = features[:, None] if weights.ndim > 1 else features
            parts = [
                branch.perceptron.apply(own, torch.as_tensor(x[..., branch.seen]))
                for branch, own in zip(self.branches, layers, strict=True)
            ]
            z: Any = torch.cat(parts, -1)
            if isinstance(features, np.ndarray):
                z = z.numpy()
            return z.reshape(len(features), -1).T

        return outputs

    def _bind_array(self, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Like `bind`, for the solvers' usual case of one network and no gradients."""
        branches = [
            (branch.seen, branch.perceptron.layers(own))
            for branch, own in share_out(self.branches, weights)
        ]

        def outputs(features: np.ndarray) -> np.ndarray:
            parts = []
            for seen, (*hidden, last) in branches:
                signals = hidden_signals(hidden, features.T[seen])
                parts.append(last.matrix.T @ signals + last.bias.T)
            return np.concatenate(parts)

        return outputs

    def by_weights(self, weights: np.ndarray, x: np.ndarray, by_outputs: np.ndarray) -> np.ndarray:
        """Apply the chain rule to get derivatives by the weights, ``(n_points, m, n_weights)``.

        ``x`` holds the scaled features, and ``by_outputs`` has shape ``(n_points, m, n_outputs)``.
        """
        blocks = []
        for branch, own in share_out(self.branches, weights):
            perceptron, seen = branch.perceptron, x[:, branch.seen]
            by_own, by_outputs = np.split(by_outputs, [perceptron.n_outputs], axis=-1)
            # Backpropagate whichever are fewer: the m quantities, or the outputs.
            if by_own.shape[1] <= perceptron.n_outputs:
                blocks.append(perceptron.linearize(own, seen, by_own)[1])
            else:
                blocks.append(by_own @ perceptron.linearize(own, seen)[1])
        return np.concatenate(blocks, axis=-1) if len(blocks) > 1 else blocks[0]


def hidden_signals(layers: list[Layer], x: np.ndarray) -> np.ndarray:
    """Pass ``x (n_inputs, n_points)`` through tanh layers, of one network or of a stack of them.

    A hybrid's solves spend much of their time here. With a column for each point, all loops are
    long. And tanh(z) = 1 - 2 / (exp(2z) + 1), with torch's exp, is twice as fast as any tanh.
    """
    for matrix, bias in layers:
        x = 2 * matrix.swapaxes(-1, -2) @ x
        x += 2 * bias.swapaxes(-1, -2)
        torch.from_numpy(x).exp_()
        x += 1
        np.divide(-2, x, out=x)
        x += 1
    return x


def silent_weights(branches: tuple[Branch, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw weights with random hidden layers and a last layer of zeros."""
    return np.concatenate([branch.perceptron.initial(rng, output_gain=0) for branch in branches])


def weights_in_use(branches: tuple[Branch, ...], is_seen: np.ndarray) -> np.ndarray:
    """Return which weights matter if the network sees only the features marked in ``is_seen``."""
    in_use = np.ones(sum(branch.perceptron.n_weights for branch in branches), bool)
    for branch, own in share_out(branches, in_use):
        first_matrix, _ = branch.perceptron.layers(own)[0]
        first_matrix[~is_seen[branch.seen]] = False  # a view, so this changes in_use
    return in_use


def share_out(branches: tuple[Branch, ...], weights: Any) -> Iterator[tuple[Branch, Any]]:
    """Yield each branch with its own part of the weights."""
    for branch in branches:
        count = branch.perceptron.n_weights
        yield branch, weights[..., :count]
        weights = weights[..., count:]
