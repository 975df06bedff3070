"""The multilayer perceptron that every hybrid model shares."""

from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
from scipy.special import expit

# Each activation, and its slope as a function of its own value. Tensors have methods of these
# names, so this module never imports torch.
ACTIVATIONS: dict[str, tuple[Any, Any]] = {
    "tanh": (np.tanh, lambda a: 1 - a * a),
    "sigmoid": (expit, lambda a: a * (1 - a)),
    "relu": (lambda z: np.maximum(z, 0), lambda a: a > 0),
}


@dataclass(frozen=True)
class Network:
    """A fully connected network with a linear last layer, as a function of a flat weight vector.

    It holds no weights, so one call can evaluate many weight vectors, as numpy arrays or as torch
    tensors. Inputs and outputs should be of order one: scaling is the caller's job.

    Parameters
    ----------
    n_inputs, hidden, n_outputs
        Layer widths. ``hidden=()`` is a linear model, and one number is one hidden layer.
    activation
        ``"tanh"``, ``"sigmoid"`` (logistic) or ``"relu"``.
    """

    n_inputs: int
    hidden: tuple[int, ...]
    n_outputs: int
    activation: str = "tanh"

    def __post_init__(self) -> None:
        hidden = tuple(self.hidden) if np.iterable(self.hidden) else (self.hidden,)
        if not all(isinstance(width, Integral) and width > 0 for width in hidden):
            raise ValueError(
                f"hidden={self.hidden!r}: give a positive whole number of neurons for each "
                "hidden layer, such as (8, 8)."
            )
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation={self.activation!r}: choose from {list(ACTIVATIONS)}.")
        object.__setattr__(self, "hidden", tuple(map(int, hidden)))

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Inputs and outputs of each layer."""
        return list(pairwise((self.n_inputs, *self.hidden, self.n_outputs)))

    @property
    def n_weights(self) -> int:
        """Length of the weight vector, biases included."""
        return sum((fan_in + 1) * fan_out for fan_in, fan_out in self.shapes)

    def initial(
        self, rng: np.random.Generator, *, gain: float = 1.0, output_gain: float = 0.1
    ) -> np.ndarray:
        """Draw starting weights, of variance 1 / fan-in times the squared gain.

        ``gain`` sets how curved the hidden layers start. With ``output_gain=0`` the network starts
        as exactly zero, so a hybrid starts as its mechanistic model.
        """
        gains = [gain] * len(self.hidden) + [output_gain]
        return np.concatenate(
            [
                rng.normal(0, g / np.sqrt(fan_in + 1), (fan_in + 1) * fan_out)
                for g, (fan_in, fan_out) in zip(gains, self.shapes, strict=True)
            ]
        )

    def layers(self, weights: Any) -> list[tuple[Any, Any]]:
        """Split weights ``(..., K)`` into matrices ``(..., in, out)`` and biases ``(..., 1, out)``.

        A solver that calls the network at every step splits once and then uses `apply`.
        """
        layers, start = [], 0
        for fan_in, fan_out in self.shapes:
            stop = start + (fan_in + 1) * fan_out
            block = weights[..., start:stop].reshape(*weights.shape[:-1], fan_in + 1, fan_out)
            layers.append((block[..., :-1, :], block[..., -1:, :]))
            start = stop
        return layers

    def apply(self, layers: list[tuple[Any, Any]], x: Any) -> Any:
        """Evaluate split weights on ``x`` of shape ``(..., n, n_inputs)``."""
        return self._signals(layers, x)[-1]

    def __call__(self, weights: Any, x: Any) -> Any:
        """Map weights ``(..., K)`` and inputs ``(..., n, n_inputs)`` to ``(..., n, n_outputs)``."""
        return self.apply(self.layers(weights), x)

    def linearize(
        self, weights: np.ndarray, x: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Backpropagate each output of each row, for one weight vector and ``x (n, n_inputs)``.

        Returns the outputs ``(n, m)``, and their derivatives by the weights ``(n, m, K)`` and by
        the inputs ``(n, m, n_inputs)``.
        """
        layers = self.layers(weights)
        signals = self._signals(layers, x)
        n, m = signals[-1].shape
        jacobian = np.empty((n, m, self.n_weights))
        delta = np.broadcast_to(np.eye(m), (n, m, m))
        for depth, (by_matrix, by_bias) in reversed(list(enumerate(self.layers(jacobian)))):
            np.multiply(signals[depth][:, None, :, None], delta[:, :, None, :], out=by_matrix)
            by_bias[:, :, 0] = delta
            delta = delta @ layers[depth][0].T
            if depth:
                delta *= ACTIVATIONS[self.activation][1](signals[depth])[:, None, :]
        return signals[-1], jacobian, delta

    def _signals(self, layers: list[tuple[Any, Any]], x: Any) -> list[Any]:
        """The input and each layer's output."""
        signals = [x]
        for depth, (matrix, bias) in enumerate(layers):
            z = signals[-1] @ matrix + bias
            if depth < len(self.hidden):
                is_array = isinstance(z, np.ndarray)
                z = (
                    ACTIVATIONS[self.activation][0](z)
                    if is_array
                    else getattr(z, self.activation)()
                )
            signals.append(z)
        return signals
