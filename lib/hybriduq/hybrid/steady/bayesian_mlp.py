"""A network trained by Bayesian regularisation, as in the decanter paper.

With N errors e and K weights w, training minimises the paper's

    MSE    = Σ e² / N                     (Eq. 4)
    MSW    = Σ w² / K                     (Eq. 5)
    MSEREG = γp MSW + (1 - γp) MSE.       (Eq. 6)

This is the trainer's F = β e'e + α w'w divided by αK + βN. So the performance ratio is
γp = αK / (αK + βN), and the data set it through α and β.
"""

from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from hybriduq.hybrid.network import Network
from hybriduq.hybrid.problem import check_size
from hybriduq.hybrid.steady.network_fit import (
    best_of_starts,
    posterior_std,
    regression_problem,
    train_on_sample_means,
)
from hybriduq.hybrid.steady.noise_growth import grown_sd, growths_of
from hybriduq.hybrid.steady.regressor import Scaling, TableRegressor, one_each, samples_of
from hybriduq.hybrid.steady.replicates import replicate_scatter, sample_means
from hybriduq.threads import single_threaded


class BayesianMLP(TableRegressor):
    """A multilayer perceptron that sets its own regularisation.

    Inputs and outputs are standardised inside, and each output has its own noise. Replicate rows
    are averaged first. It takes up to 5,000 weights, and 1e8 weights times measured values.

    Parameters
    ----------
    hidden
        The neurons in each hidden layer. ``()`` is Bayesian ridge regression.
    activation
        ``"sigmoid"`` (logistic), ``"tanh"`` or ``"relu"``.
    noise_floor
        The least noise SD to assume, in y's units: one number, or one for each output.
    keep_outliers
        Whether to fit every row. By default a row with a gross error, such as a slipped decimal
        point, is left out with a warning.
    max_iter
        The most iterations from each start.
    random_state
        The seed of the starting weights.

    Attributes
    ----------
    mse_
        The mean squared error of the standardised outputs, the decanter paper's Eq. 4.
    msw_
        The mean squared weight, Eq. 5.
    msereg_
        Their weighted sum, Eq. 6.
    performance_ratio_
        γp, the share of ``msw_`` in that sum.
    n_weights_
        The number of weights, biases included.
    gamma_
        How many of the weights the data determine.
    noise_
        The estimated noise SD of an average row, for each output, in y's units.
    outliers_
        The rows that were left out for a gross error, as a list of their index labels or positions.
    log_evidence_
        The log probability of the standardised data.
    history_
        One row for each iteration from the start that was kept.
    n_iter_
        The number of those iterations.
    """

    def __init__(
        self,
        hidden: tuple[int, ...] = (42,),
        *,
        activation: str = "sigmoid",
        noise_floor: ArrayLike = 0.0,
        keep_outliers: bool = False,
        max_iter: int = 200,
        random_state: Any = 0,
    ) -> None:
        self.hidden = hidden
        self.activation = activation
        self.noise_floor = noise_floor
        self.keep_outliers = keep_outliers
        self.max_iter = max_iter
        self.random_state = random_state

    @single_threaded()
    def fit(self, X: Any, y: Any) -> Self:
        """Train the network, and return the model.

        Parameters
        ----------
        X
            The inputs, of shape ``(n, d)``: a DataFrame or an array, with a row for each
            measurement.
        y
            The measured outputs in the same row order, of shape ``(n,)``, or ``(n, m)`` for m
            outputs.
        """
        x, y = self._training_data(X, y)
        self.network_ = Network(self.n_features_in_, self.hidden, self.n_outputs_, self.activation)
        check_size(y.size, self.network_.n_weights)
        self._fit_without_outliers(X, x, y, lambda kept: self._fit_rows(x[kept], y[kept]))
        return self

    def _fit_rows(self, x: np.ndarray, y: np.ndarray) -> None:
        # Replicate rows may share an error, which the network would take for signal.
        samples = samples_of(x)
        x_means, y_means = sample_means(x, samples), sample_means(y, samples)
        x_scaling, y_scaling = Scaling.of(x_means), Scaling.of(y_means)

        floor = one_each(self.noise_floor, self.n_outputs_, "noise_floor")
        # A constant output is restored exactly. A wide noise keeps it from steering the others.
        floor = np.divide(floor, y_scaling.sd, out=np.ones(len(floor)), where=y_scaling.varies)
        problem = regression_problem(self.network_, x_scaling(x_means), y_scaling(y_means), floor)
        rng = self._generator()
        train = partial(best_of_starts, network=self.network_, rng=rng, max_iter=self.max_iter)
        self.fit_ = train_on_sample_means(train, problem, y_scaling(y), samples)
        self._x_scaling, self._y_scaling = x_scaling, y_scaling

        fitted = self._mean(x)
        scatter = replicate_scatter(fitted - y, samples)
        self.noise_ = np.hypot(self.fit_.noise * y_scaling.sd, scatter)
        self._growths = growths_of(fitted, y, self._model_sd(x), self.noise_, samples)
        self._report_training()

    def _report_training(self) -> None:
        """Set the attributes that describe the training, in the paper's terms."""
        fit = self.fit_
        self.n_weights_ = self.network_.n_weights
        self.gamma_ = fit.gamma
        self.log_evidence_ = fit.log_evidence
        self.history_ = fit.history
        self.n_iter_ = len(fit.history)

        mse_by_output = np.mean(fit.residuals.reshape(-1, self.n_outputs_) ** 2, axis=0)
        self.mse_ = float(mse_by_output.mean())  # Eq. 4
        self.msw_ = float(np.mean(fit.parameters**2))  # Eq. 5
        # Each output has its own β. This average of them leaves F as it is.
        beta = np.average(fit.beta, weights=mse_by_output if self.mse_ else None)
        alpha_k = fit.alpha * self.n_weights_
        self.performance_ratio_ = ratio = float(alpha_k / (alpha_k + beta * len(fit.residuals)))
        self.msereg_ = ratio * self.msw_ + (1 - ratio) * self.mse_  # Eq. 6

    @single_threaded()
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
        sd = grown_sd(self._growths, self._model_sd(x) ** 2 + self.noise_**2, mean)
        return self._shaped(mean), self._shaped(sd)

    def model_std(self, X: Any) -> np.ndarray:
        """Return the SD of the prediction itself, without measurement noise, in y's shape.

        Parameters
        ----------
        X
            The inputs, of shape ``(n, d)``, with the columns and units of the fit.
        """
        return self._shaped(self._model_sd(self._inputs(X)))

    def _mean(self, x: np.ndarray) -> np.ndarray:
        return self._y_scaling.restore(self.network_(self.fit_.parameters, self._x_scaling(x)))

    def _model_sd(self, x: np.ndarray) -> np.ndarray:
        def jacobian_at(rows: np.ndarray) -> np.ndarray:
            _, by_weights, _ = self.network_.linearize(self.fit_.parameters, rows)
            return by_weights

        return posterior_std(self.fit_, jacobian_at, self._x_scaling(x)) * self._y_scaling.sd
