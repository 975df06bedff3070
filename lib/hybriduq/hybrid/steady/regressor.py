"""What the steady-state estimators share: reading tables, checking them, and scaling them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    validate_data,
)

from hybriduq.hybrid.outliers import gross_errors
from hybriduq.hybrid.steady.replicates import sample_numbers
from hybriduq.hybrid.steady.suspects import suspect_values
from hybriduq.tables import find_column, numeric_column
from hybriduq.threads import single_threaded

#: A column whose range is below this share of its values differs only by round-off.
LEAST_RANGE = 1e-14
#: Replicate rows are not merged into fewer samples than this, which could not show their noise.
LEAST_SAMPLES = 5


@dataclass(frozen=True)
class Scaling:
    """Centre each column and divide it by its SD. A constant column maps to zero and back.

    scikit-learn's ``StandardScaler`` would give a constant column the scale 1, whose effect
    depends on the units.

    Attributes
    ----------
    mean
        The mean of each column.
    sd
        The SD of each column, which is exactly zero for a constant one.
    """

    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """Return the scaling of the columns of ``values (n, d)``."""
        varies = np.ptp(values, axis=0) > LEAST_RANGE * np.abs(values).max(axis=0)
        return cls(
            mean=np.where(varies, values.mean(axis=0), values[0]),
            sd=np.where(varies, values.std(axis=0), 0.0),
        )

    @property
    def varies(self) -> np.ndarray:
        """Whether each column has more than one value."""
        return self.sd > 0

    @property
    def unit(self) -> np.ndarray:
        """A size for each column that is never zero: its SD, or else its value, or else 1."""
        return np.select([self.varies, self.mean != 0], [self.sd, np.abs(self.mean)], default=1.0)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return the standardised values."""
        return (values - self.mean) / np.where(self.varies, self.sd, np.inf)

    def restore(self, scaled: np.ndarray) -> np.ndarray:
        """Return standardised values to their units."""
        return self.mean + self.sd * scaled


class TableRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A scikit-learn regressor that matches a DataFrame's columns by name.

    After a fit to a DataFrame, a later table may have its columns in any order, in another case or
    with stray spaces, and may have further columns.
    """

    _least_rows = 2

    def _generator(self) -> np.random.Generator:
        # Before version 2.2, numpy takes a RandomState only by way of its bit generator.
        seed = self.random_state
        return np.random.default_rng(getattr(seed, "_bit_generator", seed))

    def _training_data(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Remember the tables' layout, and return inputs ``(n, d)`` and outputs ``(n, m)``."""
        _check_row_order(X, y)
        self._columns = list(X.columns) if isinstance(X, pd.DataFrame) else None
        x, y = validate_data(
            self,
            _numbers(X),
            _numbers(y),
            multi_output=True,
            dtype=float,
            ensure_min_samples=self._least_rows,
            copy=True,
        )
        y = check_array(y, dtype=float, ensure_2d=False, input_name="y")
        self._single = y.ndim == 1
        self.n_outputs_ = 1 if self._single else y.shape[1]
        return x, y.reshape(len(y), -1)

    def _fit_without_outliers(
        self,
        X: Any,
        x: np.ndarray,
        y: np.ndarray,
        fit_rows: Callable[[np.ndarray], None],
        stacklevel: int = 4,
    ) -> None:
        """Call ``fit_rows`` with a mask of the rows that hold no gross error, and name the rest."""
        is_suspect = np.zeros(y.shape, bool)
        if not self.keep_outliers:
            scaled = Scaling.of(x)(x)
            with single_threaded():
                is_suspect = np.column_stack([suspect_values(scaled, column) for column in y.T])
        is_out = np.asarray(is_suspect.any(axis=1))
        fit_rows(~is_out)

        if is_out.any():  # the model has the last word, since its white box may explain a spike
            predicted = self.predict(X).reshape(y.shape)
            is_gross = np.column_stack(list(map(gross_errors, y.T, predicted.T)))
            is_confirmed = np.asarray((is_suspect & is_gross).any(axis=1))
            if not np.array_equal(is_confirmed, is_out):
                is_out = is_confirmed
                fit_rows(~is_out)

        labels = X.index if isinstance(X, pd.DataFrame) else np.arange(len(x))
        self.outliers_ = labels[is_out].tolist()
        if self.outliers_:
            warnings.warn(
                f"y holds a gross error, such as a slipped decimal point, in the rows with index "
                f"{self.outliers_}. The fit leaves them out. If they are right, pass "
                "keep_outliers=True.",
                stacklevel=stacklevel,  # by default past fit and its decorator
            )

    def _as_fitted(self, X: Any) -> Any:
        """Return ``X`` laid out as in `fit`. It is the same object if it already is."""
        check_is_fitted(self)
        if self._columns is None:  # the fit was to an array
            if isinstance(X, pd.DataFrame):
                return _numbers(X).to_numpy()
            return X if isinstance(X, np.ndarray) else check_array(X, dtype=float)

        if isinstance(X, pd.Series) and len(self._columns) > 1:
            X = X.to_frame().T.infer_objects()  # one row of a table
        if not isinstance(X, pd.DataFrame):
            x = check_array(X, dtype=float)
            if x.shape[1] != len(self._columns):
                raise ValueError(f"X has {x.shape[1]} columns, but the fit had {self._columns}.")
            return pd.DataFrame(x, columns=self._columns)
        if list(X.columns) == self._columns:
            return _numbers(X)
        return pd.DataFrame({name: _column(X, name) for name in self._columns}, index=X.index)

    def _inputs(self, X: Any) -> np.ndarray:
        """Return checked inputs ``(n, d)``, in the order of the fit."""
        return validate_data(self, self._as_fitted(X), reset=False, dtype=float)

    def _further_data(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Check further rows against the layout of the fit."""
        _check_row_order(X, y)
        x = self._inputs(X)
        y = check_array(_numbers(y), dtype=float, ensure_2d=False, input_name="y")
        check_consistent_length(x, y)
        return x, y.reshape(len(x), self.n_outputs_)

    def _feature_positions(self, features: Sequence[str | int] | None) -> list[int]:
        """Return the positions of input columns that are given by name or position; None is all."""
        positions = list(range(self.n_features_in_))
        if features is None:
            return positions
        labels: list[Any] = self._columns or positions
        chosen = []
        for feature in [features] if isinstance(features, str | int) else features:
            label = find_column(pd.DataFrame(columns=labels), feature)
            if label is None and feature not in positions:
                raise ValueError(f"features names {feature!r}, but X has {labels}.")
            chosen.append(int(feature) if label is None else labels.index(label))
        return chosen

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        """Return ``values (n, m)`` in the shape that ``y`` had."""
        return values[:, 0] if self._single else values

    def _white_box_output(self, values: Any, n_rows: int) -> Any:
        """Check the shape of a white box's array or tensor, and return it as ``(n, m)``."""
        shape, wanted = tuple(values.shape), (n_rows, self.n_outputs_)
        if shape != wanted and (*shape, 1) != wanted:
            raise ValueError(
                f"white_box returned shape {shape} for {n_rows} rows. It must return y's shape, "
                f"{(n_rows,) if self._single else wanted}."
            )
        return values.reshape(wanted)


def samples_of(X: Any) -> np.ndarray:
    """Return the sample, from 0, that each row measures. Replicate rows have the same one."""
    x = check_array(_numbers(X), dtype=float)
    return sample_numbers(x, Scaling.of(x)(x), LEAST_SAMPLES)


def one_each(value: ArrayLike, count: int, name: str, what: str = "output") -> np.ndarray:
    """Spread an option that is one number, or one per output, over ``count`` outputs."""
    values = np.asarray(value, float)
    if values.shape not in {(), (1,), (count,)} or np.isnan(values).any():
        raise ValueError(f"{name}={value!r}: give one number, or one per {what} ({count}).")
    return np.broadcast_to(values, count)


def bounds_of(bounds: Any, count: int, name: str, what: str) -> tuple[np.ndarray, np.ndarray]:
    """Read lower and upper limits, each ``(count,)``, from either of scipy's two conventions.

    A tuple ``(lower, upper)`` holds numbers, or lists of one number each. Anything nested in
    another way is a sequence of ``(lower, upper)`` pairs.
    """
    sides = (None, None) if bounds is None else bounds
    try:
        if not isinstance(sides, tuple) or any(isinstance(side, tuple) for side in sides):
            sides = np.array(sides, float).T
        lower, upper = (np.broadcast_to(np.array(side, float), count) for side in sides)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name}={bounds!r}: give one (lower, upper) pair, or a list of one pair per {what} "
            f"({count}). None leaves a side open."
        ) from None
    # None has become NaN.
    lower = np.where(np.isnan(lower), -np.inf, lower)
    upper = np.where(np.isnan(upper), np.inf, upper)
    if not (lower < upper).all():
        raise ValueError(f"{name}={bounds!r}: in each pair, lower must be below upper.")
    return lower, upper


def _check_row_order(X: Any, y: Any) -> None:
    """Refuse two pandas tables with the same rows in different orders."""
    if not all(isinstance(table, pd.DataFrame | pd.Series) for table in (X, y)):
        return
    have_same_labels = X.index.is_unique and len(X) == len(y) and X.index.isin(y.index).all()
    if have_same_labels and not X.index.equals(y.index):
        raise ValueError(
            "X and y have the same row labels in different orders. Use y.loc[X.index] to pair "
            "them by label, or y.to_numpy() to pair them by position."
        )


def _column(frame: pd.DataFrame, name: Any) -> np.ndarray:
    """Return a column as finite numbers, or name the first row that is not one."""
    values = numeric_column(frame, name)
    if not np.isfinite(values).all():
        rows = frame.index[~np.isfinite(values)]
        raise ValueError(
            f"Column {find_column(frame, name)!r} is blank, NaN or infinite in {len(rows)} of "
            f"{len(frame)} rows, first in the row with index {rows[0]}. Fill or drop those rows."
        )
    return values


def _numbers(table: Any) -> Any:
    """Make each cell of a pandas object a finite number. Return the same object if it is."""
    if isinstance(table, pd.Series):
        return _numbers(table.to_frame("y" if table.name is None else table.name)).iloc[:, 0]
    if not isinstance(table, pd.DataFrame):
        return table
    repeated = table.columns[table.columns.duplicated()].tolist()
    if repeated:
        raise ValueError(f"More than one column is named {repeated[0]!r}. Rename or drop one.")
    plain = all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in table.dtypes)
    if plain and np.isfinite(table.to_numpy(float)).all():
        return table
    return pd.DataFrame({name: _column(table, name) for name in table}, index=table.index)
