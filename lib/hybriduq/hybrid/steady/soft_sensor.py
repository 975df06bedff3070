"""A default regressor for process tables: several kinds of model, weighted by their errors."""

from typing import Any, Self

import numpy as np
import pandas as pd

from hybriduq.hybrid.steady.region import Region
from hybriduq.hybrid.steady.regressor import Scaling, TableRegressor, samples_of
from hybriduq.hybrid.steady.replicates import sample_means
from hybriduq.hybrid.steady.stack import fit_stack
from hybriduq.threads import single_threaded

MAX_ROWS, MAX_INPUTS, MAX_CELLS = 100_000, 2_000, 3_000_000
LEAST_ROWS = 5  # one for each fold


class SoftSensor(TableRegressor):
    """A regressor for process tables that needs no tuning.

    No one kind of model wins on every table, so this one fits Bayesian ridge regression, three
    Gaussian processes, extra trees and boosted trees. It predicts each row without that row's
    measurement, and averages the models with the weights that make those errors smallest. The same
    errors calibrate its intervals. Rows with the same or nearly the same inputs are replicates of
    one sample, and are averaged first. If the rows are in time order, whole stretches are held out
    too, and their errors apply to new rows that lie away from the data.

    It takes 5 to 100,000 rows, 2,000 inputs and 3e6 cells. Each output is fitted alone.

    Parameters
    ----------
    keep_outliers
        Whether to fit every row. By default a row with a gross error, such as a slipped decimal
        point, is left out with a warning.
    random_state
        Seed of the folds and the trees.

    Attributes
    ----------
    weights_
        Each member's share (rows) in each output (columns).
    held_out_rmse_
        For each output, the RMSE of the held-out predictions, in y's units.
    later_rmse_
        The same for held-out stretches of time, or NaN if the rows' order seems to mean nothing.
    outliers_
        The rows that were left out for a gross error, as a list of their index labels or positions.
    region_
        The trained `Region`.
    """

    _least_rows = LEAST_ROWS

    def __init__(self, *, keep_outliers: bool = False, random_state: Any = 0) -> None:
        self.keep_outliers = keep_outliers
        self.random_state = random_state

    @single_threaded()
    def fit(self, X: Any, y: Any) -> Self:
        """Fit and weight the members, and return the model.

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
        if len(x) > MAX_ROWS or x.shape[1] > MAX_INPUTS or x.size > MAX_CELLS:
            raise ValueError(
                f"{len(x):,} rows of {x.shape[1]:,} inputs are too many: the limits are "
                f"{MAX_ROWS:,} rows, {MAX_INPUTS:,} inputs and {MAX_CELLS:,} cells. Average or "
                "sample the rows."
            )
        self._fit_without_outliers(X, x, y, lambda kept: self._fit_rows(x[kept], y[kept]))
        return self

    def _fit_rows(self, x: np.ndarray, y: np.ndarray) -> None:
        self.region_ = Region.around(x)
        samples = samples_of(x)
        self._x_scaling, self._y_scaling = Scaling.of(sample_means(x, samples)), Scaling.of(y)
        x, y = self._x_scaling(x), self._y_scaling(y)
        zeros = self._y_scaling(np.zeros(self.n_outputs_))
        rng = self._generator()
        self._stacks = stacks = [
            fit_stack(x, column, samples, zero, rng)
            for column, zero in zip(y.T, zeros, strict=True)
        ]
        self.weights_ = pd.DataFrame([stack.weights for stack in stacks]).T
        self.held_out_rmse_ = np.array([stack.rmse for stack in stacks]) * self._y_scaling.sd
        later = [np.hypot(s.later.rmse, s.replicate_sd) if s.later else np.nan for s in stacks]
        self.later_rmse_ = np.array(later) * self._y_scaling.sd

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
        x = self._x_scaling(x)
        means = np.column_stack([stack.predict(x) for stack in self._stacks])
        mean = self._shaped(self._y_scaling.restore(means))
        if not return_std:
            return mean
        outputs = zip(self._stacks, means.T, strict=True)
        stds = np.column_stack([stack.std(x, column) for stack, column in outputs])
        return mean, self._shaped(stds * self._y_scaling.sd)

    def inside(self, X: Any) -> np.ndarray:
        """Whether each row lies in the trained region. Outside it, the intervals are a guess.

        Parameters
        ----------
        X
            The inputs, of shape ``(n, d)``, with the columns and units of the fit.
        """
        x = self._inputs(X)
        return self.region_.inside(x)
