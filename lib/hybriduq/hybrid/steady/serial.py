"""The serial hybrid of the electrosynthesis paper: a network feeds a white box.

    z = network(X; w)
    y = white_box(X, z)

The latent quantity z, such as a rate constant, is never measured. So the weights w are trained on
the error in y, through the white box, by the chain rule:

    dy/dw = dy/dz · dz/dw.

torch differentiates the white box, and the network's backpropagation gives the second factor.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from hybriduq.hybrid.network import Network
from hybriduq.hybrid.problem import Fit, Problem, check_size
from hybriduq.hybrid.steady.latent import Bounds, bounds_at_edges, find_link, starting_weights
from hybriduq.hybrid.steady.network_fit import (
    best_of_starts,
    output_groups,
    posterior_std,
    train_on_sample_means,
)
from hybriduq.hybrid.steady.noise_growth import grown_sd, growths_of
from hybriduq.hybrid.steady.regressor import Scaling, TableRegressor, bounds_of, samples_of
from hybriduq.hybrid.steady.replicates import replicate_scatter, sample_means
from hybriduq.hybrid.training import adam, levenberg_marquardt
from hybriduq.threads import single_threaded_torch

#: The most iterations of each trainer, unless ``max_iter`` is given.
LM_ITERATIONS, ADAM_EPOCHS = 200, 2000


class SerialHybrid(TableRegressor):
    """y = white_box(X, z), where a network gives z from X and is trained through the white box.

    z is never measured, and may be in any units. Replicate rows are averaged first. The size limits
    are those of `BayesianMLP`.

    Parameters
    ----------
    white_box
        A torch function of the float64 tensors ``X (n, d)``, in the user's units, and
        ``z (n, n_latent)``. It returns y's shape, and each row depends on that row alone.
    n_latent
        How many quantities the network supplies.
    latent_bounds
        One ``(lower, upper)`` pair, or a list of one pair for each quantity. None leaves a side
        open. If training runs into a value beyond which the white box is undefined, as a square
        root is below zero, that value becomes a bound.
    hidden
        The neurons in each hidden layer.
    activation
        ``"tanh"``, ``"sigmoid"`` (logistic) or ``"relu"``.
    features
        The columns that the network sees, by name or position; by default all. Leave out those
        that z cannot depend on, such as a residence time for a rate constant.
    initial_latent
        Where z starts: a number, one for each quantity, or a function of the tensor X. Where two
        values of z give the same y, this picks the branch. By default z starts as the constant
        that fits best.
    optimizer
        ``"lm"``, Levenberg-Marquardt with Bayesian regularisation, or ``"adam"``, without any.
    keep_outliers
        Whether to fit every row. By default a row with a gross error, such as a slipped decimal
        point, is left out with a warning.
    max_iter
        The most iterations: by default 200 for ``"lm"`` and 2,000 for ``"adam"``.
    learning_rate
        The length of Adam's steps.
    random_state
        The seed of the starting weights.

    Attributes
    ----------
    noise_
        The estimated noise SD of an average row, for each output, in y's units.
    outliers_
        The rows that were left out for a gross error, as a list of their index labels or positions.
    n_weights_
        The number of weights, biases included.
    gamma_
        How many of the weights the data determine.
    history_
        One row for each iteration. Its ``mse`` is that of the standardised outputs.
    n_iter_
        The number of iterations.
    """

    def __init__(
        self,
        white_box: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        n_latent: int = 1,
        latent_bounds: Any = None,
        hidden: tuple[int, ...] = (6, 2),
        *,
        activation: str = "tanh",
        features: Sequence[str | int] | None = None,
        initial_latent: Any = None,
        optimizer: str = "lm",
        keep_outliers: bool = False,
        max_iter: int | None = None,
        learning_rate: float = 0.01,
        random_state: Any = 0,
    ) -> None:
        self.white_box = white_box
        self.n_latent = n_latent
        self.latent_bounds = latent_bounds
        self.hidden = hidden
        self.activation = activation
        self.features = features
        self.initial_latent = initial_latent
        self.optimizer = optimizer
        self.keep_outliers = keep_outliers
        self.max_iter = max_iter
        self.learning_rate = learning_rate
        self.random_state = random_state

    @single_threaded_torch()
    def fit(self, X: Any, y: Any) -> Self:
        """Train the network through the white box, and return the model.

        Parameters
        ----------
        X
            The inputs, of shape ``(n, d)``: a DataFrame or an array, with a row for each
            measurement. The white box gets all its columns, in this order.
        y
            The measured outputs in the same row order, of shape ``(n,)``, or ``(n, m)`` for m
            outputs.
        """
        if self.optimizer not in TRAINERS:
            choices = " or ".join(map(repr, TRAINERS))
            raise ValueError(f"optimizer={self.optimizer!r}: choose {choices}.")
        if self.n_latent < 1:
            raise ValueError(f"n_latent={self.n_latent!r}: the network must supply at least one.")
        x, y = self._training_data(X, y)
        self._training_inputs = x  # at which a saved model checks its white box
        self._seen = self._feature_positions(self.features)
        self.network_ = Network(len(self._seen), self.hidden, self.n_latent, self.activation)
        check_size(y.size, self.network_.n_weights)
        self._fit_without_outliers(X, x, y, lambda kept: self._fit_rows(x[kept], y[kept]))
        return self

    def _fit_rows(self, x: np.ndarray, y: np.ndarray) -> None:
        """Train the network, and train it again within each new bound that it runs into."""
        bounds = bounds_of(self.latent_bounds, self.n_latent, "latent_bounds", "latent quantity")
        for _ in range(1 + 2 * self.n_latent):  # each quantity has two sides
            self._train(x, y, bounds)
            narrower = bounds_at_edges(partial(self._physics, x), self._link, self._outputs(x))
            if narrower is None:
                warnings.warn(
                    "Training stopped where white_box turns NaN or infinite, so the fit may be "
                    "poor. No fixed latent_bounds avoid that: write white_box so that it is "
                    "defined for the same range of z in every row.",
                    ConvergenceWarning,
                    stacklevel=6,  # the caller of fit
                )
            if narrower is None or np.array_equal(narrower, bounds):
                break
            bounds = narrower
        self.n_weights_ = self.network_.n_weights
        self.gamma_ = self.fit_.gamma
        self.history_ = self.fit_.history
        self.n_iter_ = len(self.history_)

    def _train(self, x: np.ndarray, y: np.ndarray, bounds: Bounds) -> None:
        # Replicate rows may share an error, which the network would take for signal.
        samples = samples_of(x)
        x_means, y_means = sample_means(x, samples), sample_means(y, samples)
        self._scaling = Scaling.of(x_means)
        y_unit = Scaling.of(y_means).unit
        rng = self._generator()
        problem = self._problem(x_means, y_means, y_unit, bounds, rng)
        train = partial(TRAINERS[self.optimizer], self, rng=rng)
        self.fit_ = train_on_sample_means(train, problem, y / y_unit, samples)

        fitted = self._mean(x)
        self.noise_ = np.hypot(self.fit_.noise * y_unit, replicate_scatter(fitted - y, samples))
        self._growths = growths_of(fitted, y, self._std(self._physics, x), self.noise_, samples)

    def _problem(
        self,
        x: np.ndarray,
        y: np.ndarray,
        y_unit: np.ndarray,
        bounds: Bounds,
        rng: np.random.Generator,
    ) -> Problem:
        """Choose the link, and describe the residuals in y as a function of the weights."""
        measured, unit = torch.tensor(y), torch.tensor(y_unit)

        def residuals_of(z: torch.Tensor) -> torch.Tensor:
            return ((self._physics(x, z) - measured) / unit).ravel()

        # The link turns the network's outputs, which are of order one, into z in its own units.
        z_start = self._starting_latent(x)
        self._link = find_link(residuals_of, bounds, len(x), z_start)
        features = self._features(x)
        feature_tensor = torch.tensor(features)

        def differentiable(weights: torch.Tensor) -> torch.Tensor:
            return residuals_of(self._link(self.network_(weights, feature_tensor)))

        def residuals(batch: np.ndarray) -> np.ndarray:
            outputs = torch.tensor(self.network_(batch, features))
            return np.stack([residuals_of(self._link(each)).detach() for each in outputs])

        def linearize(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            predicted, jacobian = self._chain_rule(self._physics, weights, x)
            jacobian /= y_unit[:, None]
            return ((predicted - y) / y_unit).ravel(), jacobian.reshape(y.size, -1)

        return Problem(
            start=starting_weights(self.network_, features, self._link, z_start, rng),
            residuals=residuals,
            linearize=linearize,
            differentiable=differentiable,
            groups=output_groups(y),
            batched=False,
        )

    @single_threaded_torch()
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the outputs, in y's shape and units.

        Parameters
        ----------
        X
            The inputs, of shape ``(n, d)``, with the columns and units of the fit. After a fit to a
            DataFrame, a table's columns are matched by name.
        return_std
            Whether to return ``(prediction, sd)``, where ``sd`` is the SD of a new measurement,
            noise included.
        """
        x = self._inputs(X)
        mean = self._mean(x)
        if not return_std:
            return self._shaped(mean)
        sd = grown_sd(self._growths, self._std(self._physics, x) ** 2 + self.noise_**2, mean)
        return self._shaped(mean), self._shaped(sd)

    def latent(self, X: Any, return_std: bool = False) -> Any:
        """Return z, of shape ``(n, n_latent)``, in the units that the white box takes.

        Parameters
        ----------
        X
            The inputs, of shape ``(n, d)``, with the columns and units of the fit.
        return_std
            Whether to return ``(z, sd)``, where ``sd`` is the posterior SD of z.
        """
        x = self._inputs(X)
        z = self._link(self._outputs(x)).numpy()
        if not return_std:
            return z
        return z, self._std(lambda x, z: z, x)

    def _mean(self, x: np.ndarray) -> np.ndarray:
        return self._physics(x, self._link(self._outputs(x))).detach().numpy()

    @torch.enable_grad()
    def _chain_rule(
        self, function: Callable[..., torch.Tensor], weights: np.ndarray, x: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ``function(x, z)``, ``(n, m)``, and its derivatives by the weights."""
        outputs, outputs_by_weights, _ = self.network_.linearize(weights, self._features(x))
        output_tensor = torch.tensor(outputs, requires_grad=True)
        values = function(x, self._link(output_tensor))
        # The rows are independent, so the gradient of a column's sum holds each row's derivatives.
        gradients = [
            torch.autograd.grad(column.sum(), output_tensor, retain_graph=True)[0]
            for column in values.T
        ]
        values_by_outputs = np.stack(gradients, axis=1)  # (n, m, n_latent)
        return values.detach().numpy(), values_by_outputs @ outputs_by_weights

    def _std(self, function: Callable[..., torch.Tensor], x: np.ndarray) -> np.ndarray:
        """Return the posterior SD of ``function(x, z)``."""
        weights = self.fit_.parameters
        return posterior_std(self.fit_, lambda x: self._chain_rule(function, weights, x)[1], x)

    def _features(self, x: np.ndarray) -> np.ndarray:
        """Return what the network sees: its columns of ``x``, standardised."""
        return self._scaling(x)[:, self._seen]

    def _outputs(self, x: np.ndarray) -> torch.Tensor:
        """Return the trained network's outputs, of shape ``(n, n_latent)``."""
        return torch.tensor(self.network_(self.fit_.parameters, self._features(x)))

    def _physics(self, x: np.ndarray, z: torch.Tensor) -> torch.Tensor:
        """Call the white box, and return its checked result, of shape ``(n, m)``."""
        values = self.white_box(torch.tensor(x), z)
        if not isinstance(values, torch.Tensor) or (z.requires_grad and not values.requires_grad):
            raise TypeError(
                "white_box(X, z) must compute its result from z with torch operations, so that "
                "it can be differentiated. ParallelHybrid takes any white box."
            )
        return self._white_box_output(values, len(x)).double()

    def _starting_latent(self, x: np.ndarray) -> np.ndarray | None:
        """Return ``initial_latent`` at each row, of shape ``(n, n_latent)``, if it is given."""
        z = self.initial_latent
        if z is None:
            return None
        if callable(z):
            z = np.asarray(z(torch.tensor(x)), float).reshape(len(x), -1)
        return np.broadcast_to(np.asarray(z, float), (len(x), self.n_latent))


def _by_levenberg_marquardt(model: SerialHybrid, problem: Problem, rng: np.random.Generator) -> Fit:
    max_iter = model.max_iter or LM_ITERATIONS
    if model.initial_latent is None:
        return best_of_starts(problem, model.network_, rng, max_iter)
    return levenberg_marquardt(problem, max_iter=max_iter)  # other starts might change branch


def _by_adam(model: SerialHybrid, problem: Problem, rng: np.random.Generator) -> Fit:
    return adam(problem, epochs=model.max_iter or ADAM_EPOCHS, learning_rate=model.learning_rate)


#: The trainers, by the name that ``optimizer`` gives.
TRAINERS = {"lm": _by_levenberg_marquardt, "adam": _by_adam}
