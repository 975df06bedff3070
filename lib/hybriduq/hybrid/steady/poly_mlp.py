"""The distillation paper's soft sensor: a scaler, quadratic features and a ReLU network.

The inputs are standardised, and then joined by their squares and their products in pairs. That
turns the paper's seven inputs into 35 features. A network is trained on them by Adam, and a
validation set decides when to stop.
"""

from math import comb
from typing import Any, Self

import numpy as np
import torch
from sklearn.preprocessing import PolynomialFeatures

from hybriduq.hybrid.network import Network
from hybriduq.hybrid.problem import Problem
from hybriduq.hybrid.steady.regressor import Scaling, TableRegressor, samples_of
from hybriduq.hybrid.training import adam
from hybriduq.threads import single_threaded_torch

#: The most entries of the table of features, which then takes 400 MB.
MAX_FEATURE_VALUES = 50_000_000
#: A smaller table counts as this many rows, since the first layer grows with the features too.
LEAST_COUNTED_ROWS = 1000
#: With this gain, the starting weights have about the variance that ``torch.nn.Linear`` gives.
TORCH_GAIN = 3**-0.5


class PolyMLP(TableRegressor):
    """Standardise, expand to polynomial features, and train a ReLU network by full-batch Adam.

    The weights with the lowest validation loss are kept. The scalers see the training rows alone.
    It takes up to 5e7 features times rows. `SoftSensor` is usually the better choice.

    Parameters
    ----------
    hidden
        The neurons in each hidden layer.
    degree
        The degree of the features. 1 gives the network the standardised inputs alone.
    epochs
        The most steps of Adam.
    learning_rate
        The length of Adam's steps.
    patience
        Stop after this many epochs without a lower validation loss. None runs them all.
    validation_fraction
        The share of the rows given to `fit` that is held out for early stopping. A sample's
        replicate rows are held out together.
    random_state
        The seed of that split and of the starting weights.

    Attributes
    ----------
    history_
        The mean squared error of the standardised outputs at each epoch, in the columns ``train``
        and ``validation``.
    best_epoch_
        The epoch whose weights were kept.
    """

    def __init__(
        self,
        hidden: tuple[int, ...] = (64, 32),
        *,
        degree: int = 2,
        epochs: int = 2000,
        learning_rate: float = 1e-3,
        patience: int | None = 200,
        validation_fraction: float = 0.2,
        random_state: Any = 0,
    ) -> None:
        self.hidden = hidden
        self.degree = degree
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.patience = patience
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    @single_threaded_torch()
    def fit(self, X: Any, y: Any, validation: tuple[Any, Any] | None = None) -> Self:
        """Train the network, and return the model.

        Parameters
        ----------
        X
            The inputs, of shape ``(n, d)``: a DataFrame or an array, with a row for each
            measurement.
        y
            The measured outputs in the same row order, of shape ``(n,)``, or ``(n, m)`` for m
            outputs.
        validation
            A pair ``(X, y)`` of further rows that decide when training stops. They are then no
            longer a fair test. By default ``validation_fraction`` of the rows is held out for this.
        """
        x, y = self._training_data(X, y)
        network = Network(self._count_features(x), self.hidden, self.n_outputs_, "relu")
        rng = self._generator()
        if validation is None:
            held_out, kept = self._split(samples_of(x), rng)
            x_validation, y_validation = x[held_out], y[held_out]
            x, y = x[kept], y[kept]
        else:
            x_validation, y_validation = self._further_data(*validation)

        self._x_scaling, self._y_scaling = Scaling.of(x), Scaling.of(y)
        features = torch.tensor(self._features(x))
        targets = torch.tensor(self._y_scaling(y))
        validation_features = self._features(x_validation)
        validation_targets = self._y_scaling(y_validation)

        def residuals(weights: torch.Tensor) -> torch.Tensor:
            return (network(weights, features) - targets).flatten(start_dim=-2)

        def validation_loss(weights: np.ndarray) -> float:
            errors = network(weights, validation_features) - validation_targets
            return np.mean(errors**2)

        problem = Problem(
            start=network.initial(rng, gain=TORCH_GAIN, output_gain=TORCH_GAIN),
            residuals=lambda batch: residuals(torch.tensor(batch)).numpy(),
            differentiable=residuals,
        )
        fit = adam(
            problem,
            epochs=self.epochs,
            learning_rate=self.learning_rate,
            validation=validation_loss,
            patience=self.patience,
        )
        self.network_, self.weights_ = network, fit.parameters
        self.history_ = fit.history.rename(columns={"mse": "train"}).rename_axis("epoch")
        self.best_epoch_ = int(self.history_["validation"].idxmin())
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the outputs, in y's shape and units.

        Parameters
        ----------
        X
            The inputs, of shape ``(n, d)``, with the columns and units of the fit. After a fit to a
            DataFrame, a table's columns are matched by name.
        """
        features = self._features(self._inputs(X))
        outputs = self.network_(self.weights_, features)
        return self._shaped(self._y_scaling.restore(outputs))

    def _features(self, x: np.ndarray) -> np.ndarray:
        expansion = PolynomialFeatures(self.degree, include_bias=False)
        return np.asarray(expansion.fit_transform(self._x_scaling(x)))

    def _count_features(self, x: np.ndarray) -> int:
        """Count the products of up to ``degree`` inputs, and refuse too many."""
        n_rows, n_inputs = x.shape
        n_features = comb(n_inputs + self.degree, self.degree) - 1
        if n_features * max(n_rows, LEAST_COUNTED_ROWS) > MAX_FEATURE_VALUES:
            raise ValueError(
                f"degree={self.degree} makes {n_features:,} features, too many for {n_rows:,} "
                "rows. Use fewer inputs or a lower degree."
            )
        return n_features

    def _split(
        self, samples: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw which rows are held out, and which are kept for training."""
        if not 0 < self.validation_fraction < 1:
            raise ValueError(f"validation_fraction={self.validation_fraction!r} is not in (0, 1).")
        # Replicate rows stay together, since each gives the others away.
        n_samples = samples.max() + 1
        n_held_out = np.clip(round(self.validation_fraction * n_samples), 1, n_samples - 1)
        is_held_out = np.isin(samples, rng.permutation(n_samples)[:n_held_out])
        return is_held_out, ~is_held_out
