"""The parallel grey box of the decanter paper: a white box plus a learned correction.

    y_out = y_id + y_cor        (Eq. 3)

y_id is the white box's ideal result. A network learns y_cor from the deviations of the
measurements from it. Far from the region of its training data, only the white box answers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri

from hybriduq.checks import check_level
from hybriduq.hybrid.steady.bayesian_mlp import BayesianMLP
from hybriduq.hybrid.steady.noise_growth import grown_sd, growths_of
from hybriduq.hybrid.steady.region import Region
from hybriduq.hybrid.steady.regressor import TableRegressor, bounds_of, one_each, samples_of
from hybriduq.tables import find_column


class ParallelHybrid(TableRegressor):
    """y = white_box(X) + correction(X), the decanter paper's Eq. 3.

    A `BayesianMLP` learns the deviations of the measurements from the white box. The correction
    applies in full inside the trained region, fades beyond it, and is exactly zero far away.

    Parameters
    ----------
    white_box
        Takes X as it was passed to `fit`, a DataFrame with those columns or an array, and returns
        y's shape. It needs no gradient.
    trust_interval
        Deviations no larger than this count as zero, and larger ones are learned in full. It is in
        y's units: one number, or one for each output.
    hidden
        The neurons in each hidden layer. `hybriduq.hybrid.width.search_width` chooses a width.
    activation
        ``"sigmoid"`` (logistic), ``"tanh"`` or ``"relu"``.
    output_bounds
        One ``(lower, upper)`` pair, or a list of one pair for each output. None leaves a side open.
        Bounds that depend on the inputs, as those of a mass balance do, are a function that takes
        X and returns ``(lower, upper)``, each in y's shape.
    keep_outliers
        Whether to fit every row. By default a row with a gross error, such as a slipped decimal
        point, is left out with a warning.
    max_iter
        The most iterations from each start.
    random_state
        The seed of the starting weights.

    Attributes
    ----------
    network_
        The `BayesianMLP` that learned the correction. It reports Eqs. 4 to 6.
    deviations_
        The measurements minus the white box, of shape ``(n, m)``.
    targets_
        The same, with zero where the deviation is within the trust interval.
    region_
        The trained `Region`.
    noise_
        For each output, the SD of the measurements about the hybrid.
    outliers_
        The rows that were left out for a gross error, as a list of their index labels or positions.
    white_box_rmse_
        For each output, the white box's own error on the training data.
    """

    def __init__(
        self,
        white_box: Callable[[Any], Any],
        trust_interval: ArrayLike = 0.0,
        *,
        hidden: tuple[int, ...] = (42,),
        activation: str = "sigmoid",
        output_bounds: Any = None,
        keep_outliers: bool = False,
        max_iter: int = 200,
        random_state: Any = 0,
    ) -> None:
        self.white_box = white_box
        self.trust_interval = trust_interval
        self.hidden = hidden
        self.activation = activation
        self.output_bounds = output_bounds
        self.keep_outliers = keep_outliers
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Train the correction on the deviations from the white box, and return the model.

        Parameters
        ----------
        X
            The inputs, of shape ``(n, d)``: a DataFrame or an array, with a row for each
            measurement.
        y
            The measured outputs in the same row order, of shape ``(n,)``, or ``(n, m)`` for m
            outputs. They are in the white box's units.
        """
        self._output_names = list(y.columns) if isinstance(y, pd.DataFrame) else []
        x, y = self._training_data(X, y)
        self._training_inputs = x  # at which a saved model checks its white box
        fixed_bounds = None if callable(self.output_bounds) else self.output_bounds
        self._bounds = bounds_of(fixed_bounds, self.n_outputs_, "output_bounds", "output")
        self._bounds_at(X)  # a faulty function fails now, and not after the training
        trust_interval = one_each(self.trust_interval, self.n_outputs_, "trust_interval")
        if (trust_interval < 0).any():
            raise ValueError(f"trust_interval={self.trust_interval!r}: it cannot be negative.")

        self.deviations_ = y - self._ideal(X)
        self.targets_ = np.where(np.abs(self.deviations_) > trust_interval, self.deviations_, 0.0)
        self._counts_faded = True  # in the SD; a saved model keeps the SD that it had
        self._fit_without_outliers(X, x, y, partial(self._fit_rows, x, y), stacklevel=3)
        return self

    def _fit_rows(self, x: np.ndarray, y: np.ndarray, kept: np.ndarray) -> None:
        x, y = x[kept], y[kept]
        deviations, targets = self.deviations_[kept], self.targets_[kept]
        # The exact zeros would pass for measurements without noise. The noise is at least as large
        # as what the trust interval has discarded.
        self.network_ = BayesianMLP(
            self.hidden,
            activation=self.activation,
            noise_floor=_rms(deviations - targets),
            keep_outliers=True,
            max_iter=self.max_iter,
            random_state=self.random_state,
        ).fit(x, targets)
        self.region_ = Region.around(x)
        self.n_iter_ = self.network_.n_iter_
        self.white_box_rmse_ = _rms(deviations)

        # The residuals lack the part of the noise that the network followed, which is its own SD.
        residuals = self.network_.predict(x) - deviations
        model_sd = self.network_.model_std(x)
        self.noise_ = np.maximum(np.hypot(_rms(residuals), _rms(model_sd)), self.network_.noise_)
        self._growths = growths_of(y + residuals, y, model_sd, self.noise_, samples_of(x))

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the outputs, in y's shape and units.

        Parameters
        ----------
        X
            The inputs, of shape ``(n, d)``, with the columns and units of the fit. After a fit to a
            DataFrame, a table's columns are matched by name.
        return_std
            Whether to return ``(prediction, sd)``, where ``sd`` is the SD of a new measurement,
            noise included. Outside the trained region it also holds the white box's error, and the
            correction that has faded out. It takes no account of ``output_bounds``, and `interval`
            does.
        """
        x = self._inputs(X)
        weight = self.region_.weight(x)[:, None]  # 1 inside the region, and 0 far from it
        learned = self.network_.predict(x)
        y_cor = weight * learned
        y_out = self._ideal(X) + y_cor  # Eq. 3
        mean = self._shaped(np.clip(y_out, *self._bounds_at(X)))
        if not return_std:
            return mean

        network_variance = self.network_.model_std(x) ** 2
        sd_inside = grown_sd(self._growths, network_variance + self.noise_**2, y_out)
        sd_outside = np.maximum(self.white_box_rmse_, self.noise_)
        variance = weight * sd_inside**2 + (1 - weight) * sd_outside**2
        if self._counts_faded:  # the white box's error does not end with the data
            variance += (learned - y_cor) ** 2 + (1 - weight) * network_variance
        return mean, self._shaped(np.sqrt(variance))

    def interval(self, X: Any, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper edge of the band for a new measurement, each in y's shape.

        The band is normal, and is cut off at ``output_bounds``.

        Parameters
        ----------
        X
            The inputs, of shape ``(n, d)``, with the columns and units of the fit.
        level
            The probability that a new measurement lies in the band, between 0 and 1.
        """
        check_level(level)
        mean, sd = (values.reshape(-1, self.n_outputs_) for values in self.predict(X, True))
        half_width = ndtri((1 + level) / 2) * sd
        lower, upper = np.clip([mean - half_width, mean + half_width], *self._bounds_at(X))
        return self._shaped(lower), self._shaped(upper)

    def correction(self, X: Any) -> np.ndarray:
        """Return what is added to the white box, before ``output_bounds`` apply, in y's shape.

        Parameters
        ----------
        X
            The inputs, of shape ``(n, d)``, with the columns and units of the fit.
        """
        x = self._inputs(X)
        return self._shaped(self.region_.weight(x)[:, None] * self.network_.predict(x))

    def inside(self, X: Any) -> np.ndarray:
        """Whether each row lies in the trained region, where the correction applies in full.

        Parameters
        ----------
        X
            The inputs, of shape ``(n, d)``, with the columns and units of the fit.
        """
        x = self._inputs(X)
        return self.region_.inside(x)

    def _bounds_at(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs' lower and upper bounds, which broadcast to ``(n, m)``."""
        if not callable(self.output_bounds):
            return self._bounds
        X = self._as_fitted(X)
        sides = self.output_bounds(X)
        shape = (len(X),) if self._single else (len(X), self.n_outputs_)
        if [np.shape(side) for side in sides] != [shape, shape] or not np.less_equal(*sides).all():
            raise ValueError(
                f"output_bounds must return (lower, upper): two arrays of y's shape, {shape}, "
                "with lower at most upper and no NaN."
            )
        lower, upper = np.reshape(sides, (2, len(X), self.n_outputs_))
        return lower, upper

    def _ideal(self, X: Any) -> np.ndarray:
        """Call the white box, and return its checked result y_id, of shape ``(n, m)``."""
        X = self._as_fitted(X)
        values = self.white_box(X)
        if isinstance(values, pd.DataFrame) and self._output_names:
            labels = [find_column(values, name) for name in self._output_names]
            if None not in labels:
                values = values[labels]
        values = self._white_box_output(np.asarray(values, float), len(X))
        failed = np.flatnonzero(~np.isfinite(values).all(axis=1))
        if len(failed):
            raise ValueError(
                f"white_box returned NaN or infinity for {len(failed)} of {len(X)} rows, first at "
                f"position {failed[0]}: {np.asarray(X)[failed[0]]}."
            )
        return values


def _rms(values: np.ndarray) -> np.ndarray:
    """Return the root mean square of each column."""
    return np.sqrt(np.mean(values**2, axis=0))
