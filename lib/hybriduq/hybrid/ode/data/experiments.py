"""One run of the process, as a fit and a prediction take it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from hybriduq.tables import find_column, numeric_column


@dataclass(frozen=True)
class Experiment:
    """One run of the process.

    Attributes
    ----------
    table
        The user's table, without its empty rows, and with the model's names on its columns.
    time
        The name of the time column.
    t0
        The time at which the initial values hold.
    times
        The time of each row. They may come in any order.
    initial
        The initial values that were given for this run.
    inputs
        For each input, the times of its samples in rising order, and its values.
    event_times
        The time of each event.
    events
        The other columns of the events table, each with one value for each event.
    name
        The user's name for the run, if it has one.
    title
        What a message calls it.
    sampled
        The states that start from their first samples.
    initial_sd
        In a prediction, the SD of each initial value that is such a sample.
    sd_columns
        For some outputs, the column that holds the SD of each row.
    origin
        The date or clock time from which the hours count, if the table has such times.
    index_in_fit
        In a prediction, which of the fitted runs this is.
    """

    table: pd.DataFrame
    time: str
    t0: float
    times: np.ndarray
    initial: dict[str, float]
    inputs: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    event_times: np.ndarray = field(default_factory=lambda: np.empty(0))
    events: dict[str, np.ndarray] = field(default_factory=dict)
    name: Hashable | None = None
    title: str = "The table"
    sampled: tuple[str, ...] = ()
    initial_sd: dict[str, float] = field(default_factory=dict)
    sd_columns: dict[str, str] = field(default_factory=dict)
    origin: pd.Timestamp | pd.Timedelta | None = None
    index_in_fit: int | None = None

    def column(self, name: Hashable | None) -> np.ndarray:
        """Return the numbers in a column, with NaN for blanks, or if there is no such column."""
        if name not in self.table:
            return np.full(len(self.times), np.nan)
        return numeric_column(self.table, name)

    def measured(self, outputs: Sequence[str]) -> np.ndarray:
        """Return shape ``(n_rows, n_outputs)``, with NaN for whatever was not measured."""
        return np.column_stack([self.column(name) for name in outputs])

    def stated_sd(self, output: str) -> np.ndarray:
        """Return the SD that each row states for its value of ``output``, or NaN."""
        if output not in self.sd_columns:
            return self.column(None)
        return self.column(find_column(self.table, self.sd_columns[output]))


def names_of(experiments: Sequence[Experiment]) -> tuple[Hashable, ...]:
    """Return the experiments' names. There are none if they came as a list or a single table."""
    return tuple(experiment.name for experiment in experiments if experiment.name is not None)
