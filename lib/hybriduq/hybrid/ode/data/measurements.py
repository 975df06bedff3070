"""The measured values of all experiments as one vector, and statistics of their residuals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from scipy import signal

from hybriduq.covariance import variance_inflation
from hybriduq.hybrid.noise import ColumnNoise
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.definition.arguments import Specification, checked_names, checked_numbers
from hybriduq.hybrid.ode.definition.user_functions import output_names

#: However autocorrelated a long column is, it counts as this many independent measurements.
FEWEST_INDEPENDENT = 40
#: Beside a sparser column it counts as no more than that one, or than this if that is fewer still.
FEWEST_BESIDE_SPARSE = 10
#: A column is a dense log if it has this many values, and this many times those of another.
DENSE_COUNT, DENSE_RATIO = 100, 5
#: Residuals below this share of the values are the solver's error, whose pattern means nothing.
SOLVER_ERROR = 1e-5
#: An autocorrelation counts if it is this many standard errors, 1 / √n, above zero.
SIGNIFICANT = 3
TINY = 1e-300  # keeps 0 / 0 out of ratios


@dataclass(frozen=True)
class Measurements:
    """The n measured values, ordered by output, then by experiment, then by time.

    Attributes
    ----------
    names
        The outputs: the states and observed quantities that have at least one value.
    values
        Shape ``(n,)``.
    output
        For each value, the position of its output in ``names``.
    row
        For each value, its row, counted through all the tables.
    experiment
        For each value, the position of its table.
    weighting
        For each value, its noise SD over that of its output. The mean square of an output's is 1.
    stated_noise
        For each output, the root mean square of the SDs that its rows state, or NaN.
    """

    names: tuple[str, ...]
    values: np.ndarray
    output: np.ndarray
    row: np.ndarray
    experiment: np.ndarray
    weighting: np.ndarray
    stated_noise: np.ndarray

    def of(self, name: str) -> np.ndarray:
        """Return which values belong to ``name``; none, if it was not measured."""
        return (np.array(self.names) == name)[self.output]

    @property
    def counts(self) -> np.ndarray:
        """The number of values of each output."""
        return np.bincount(self.output)

    @property
    def is_lopsided(self) -> bool:
        """Whether a densely logged output stands beside a sparse one."""
        return self.counts.max() >= max(DENSE_COUNT, DENSE_RATIO * self.counts.min())

    @property
    def never_negative(self) -> tuple[str, ...]:
        """The outputs without a negative value."""
        return tuple(compress(self.names, self.mean(self.values < 0) == 0))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Average ``values``, of shape ``(n,)``, over each output."""
        return np.bincount(self.output, values) / self.counts

    def rms(self, values: np.ndarray) -> np.ndarray:
        """Return the root mean square of ``values``, of shape ``(n,)``, for each output."""
        return np.sqrt(self.mean(values**2))

    @property
    def spread(self) -> np.ndarray:
        """The standard deviation of each output's measured values."""
        return self.rms(self.values - self.mean(self.values)[self.output])

    def noise_sd(self, parts: Sequence[ColumnNoise], residuals: np.ndarray) -> np.ndarray:
        """Return each value's SD: as its row states, or its output's noise at the fitted value."""
        fitted, stated = self.values + residuals, self.weighting * self.stated_noise[self.output]
        sd = np.empty(len(fitted))
        for output, part in enumerate(parts):
            own = self.output == output
            sd[own] = part.sd(fitted[own], stated[own])
        return sd

    def weighted_by(self, sd: np.ndarray) -> "Measurements":
        """Return the measurements with each output's values weighted as the SDs ``(n,)`` say."""
        return replace(self, weighting=sd / self.rms(sd)[self.output])

    def blanked(self, experiments: Sequence[Experiment], chosen: np.ndarray) -> list[Experiment]:
        """Return the experiments without the values that are marked in ``chosen (n,)``."""
        ends = np.cumsum([len(experiment.times) for experiment in experiments])
        cells = np.full((ends[-1], len(self.names)), np.nan)
        cells[self.row, self.output] = np.where(chosen, np.nan, self.values)
        return [
            replace(each, table=each.table.assign(**dict(zip(self.names, own.T, strict=True))))
            for each, own in zip(experiments, np.split(cells, ends[:-1]), strict=True)
        ]

    def refuse_empty(self, spec: Specification, experiments: Sequence[Experiment]) -> None:
        """Raise an error if one of the experiments has no value."""
        for i in np.setdiff1d(range(len(experiments)), self.experiment):
            raise ValueError(
                f"{experiments[i].title} holds no measurement. Name a column after one of "
                f"{list(output_names(spec))}; its columns are {list(experiments[i].table)}."
            )

    def autocorrelation(self, residuals: np.ndarray) -> np.ndarray:
        """Return each output's correlation ρ of successive residuals; 0 if it may be chance.

        A slow drift under white noise correlates neighbours only weakly, but reaches far. There ρ
        is that of the first-order autoregressive noise whose correlations have the same sum.
        """
        is_visible = self.rms(residuals) > SOLVER_ERROR * self.rms(self.values)
        rho = np.zeros(len(self.names))
        for output in np.flatnonzero(is_visible):
            own = self.output == output
            by_lag = _correlations((residuals / self.weighting)[own], self.experiment[own])
            if by_lag[0] > SIGNIFICANT / np.sqrt(own.sum()):
                total = by_lag[: np.argmax(by_lag <= 0)].sum()  # later lags are mostly chance
                rho[output] = max(by_lag[0], total / (1 + total))  # ρ + ρ² + ... = ρ / (1 - ρ)
        return rho

    def redundancy(self, residuals: np.ndarray) -> np.ndarray:
        """Return how many of each output's residuals are worth one independent measurement.

        A long record's misfit is mostly the model's own error, which drifts. Counting each row as
        fresh evidence would let the network learn that drift by heart.
        """
        rho = self.autocorrelation(residuals)
        fewest = FEWEST_INDEPENDENT
        if self.is_lopsided:
            fewest = np.clip(self.counts.min(), FEWEST_BESIDE_SPARSE, FEWEST_INDEPENDENT)
        return np.minimum(variance_inflation(rho), self.counts / fewest).clip(min=1)

    def given_noise(self, sigma: Any) -> np.ndarray:
        """Return each output's noise SD from the argument ``sigma``; NaN where it is not given."""
        if sigma is None or (isinstance(sigma, str) and sigma in ("estimate", "equal")):
            sigma = {}
        by_name = sigma if hasattr(sigma, "items") else dict.fromkeys(self.names, sigma)
        columns = checked_names("sigma", sd_columns(sigma), self.names)
        numbers = {name: value for name, value in by_name.items() if name not in columns}
        known = checked_numbers("sigma", numbers, self.names)
        if min(known.values(), default=1) <= 0:
            raise ValueError(f"sigma={sigma!r}: a standard deviation must be above zero.")
        stated = dict(zip(self.names, self.stated_noise, strict=True))
        return np.array([*(stated | known).values()])


def _correlations(residuals: np.ndarray, experiment: np.ndarray) -> np.ndarray:
    """Return the correlations at lags of 1, 2, ... within the experiments. The last is zero."""
    products = np.zeros(len(residuals) + 1)
    for series in np.split(residuals, np.flatnonzero(np.diff(experiment)) + 1):
        products[: len(series)] += signal.correlate(series, series)[len(series) - 1 :]
    return products[1:] / max(products[0], TINY)


def sd_columns(sigma: Any) -> dict[str, str]:
    """Return the entries of the argument ``sigma`` that name a column of SDs."""
    if not hasattr(sigma, "items"):
        return {}
    if arrays := [name for name, value in sigma.items() if np.size(value) > 1]:
        raise ValueError(
            f"sigma[{arrays[0]!r}] holds several numbers. Put them in a column of the table, and "
            f"name that: sigma={{{arrays[0]!r}: '{arrays[0]}_sd'}}."
        )
    return {name: value for name, value in sigma.items() if isinstance(value, str)}


def collect_measurements(spec: Specification, experiments: Sequence[Experiment]) -> Measurements:
    """Collect the columns that are named after states or observed quantities."""
    outputs = output_names(spec)
    tables = [experiment.measured(outputs) for experiment in experiments]
    table = np.vstack(tables)
    is_measured = ~np.isnan(table).all(axis=0)
    table = table[:, is_measured]

    time_of_row = np.concatenate([experiment.times for experiment in experiments])
    experiment_of_row = np.repeat(np.arange(len(tables)), [*map(len, tables)])
    rows_in_order = np.lexsort((time_of_row, experiment_of_row))
    output, rank = np.nonzero(~np.isnan(table[rows_in_order].T))
    row = rows_in_order[rank]
    names = tuple(compress(outputs, is_measured))

    stated = np.vstack([_stated_sds(experiment, names) for experiment in experiments])[row, output]
    stated_noise = np.sqrt(np.bincount(output, stated**2) / np.bincount(output))
    return Measurements(
        names=names,
        values=table[row, output],
        output=output,
        row=row,
        experiment=experiment_of_row[row],
        weighting=np.nan_to_num(stated / stated_noise[output], nan=1.0),
        stated_noise=stated_noise,
    )


def _stated_sds(experiment: Experiment, names: Sequence[str]) -> np.ndarray:
    """Return shape ``(n_rows, n_outputs)``, with NaN for the outputs without a column of SDs."""
    sds = np.reshape([*map(experiment.stated_sd, names)], (-1, len(experiment.times))).T
    for name, sd in zip(names, sds.T, strict=True):
        if name not in experiment.sd_columns:
            continue
        if (is_lacking := ~np.isnan(experiment.column(name)) & ~(sd > 0)).any():
            raise ValueError(
                f"{experiment.title} needs an SD above zero in the column "
                f"{experiment.sd_columns[name]!r} for each value of {name!r}, and has none in row "
                f"{experiment.table.index[is_lacking][0]}. Its columns are "
                f"{list(experiment.table)}."
            )
    return sds
