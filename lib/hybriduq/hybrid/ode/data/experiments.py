"""Reading experiments from users' tables: times, inputs, events and measurements."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from hybriduq.hybrid.ode.data.labels import with_model_names
from hybriduq.hybrid.ode.data.stacked import SplitData
from hybriduq.hybrid.ode.data.unsplit import refuse_unsplit
from hybriduq.hybrid.ode.definition.arguments import Specification, checked_names, checked_numbers
from hybriduq.hybrid.ode.definition.user_functions import output_names, refuse_mixing
from hybriduq.tables import find_column, numeric_column

#: In ``initial``, this stands for an experiment's first samples.
MEASURED = "measured"
#: The unit in which dates and clock times are counted.
HOUR = pd.Timedelta(hours=1)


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
    """

    table: pd.DataFrame
    time: str
    t0: float
    times: np.ndarray
    initial: dict[str, float]
    inputs: dict[str, tuple[np.ndarray, np.ndarray]]
    event_times: np.ndarray
    events: dict[str, np.ndarray]
    name: Hashable | None = None
    title: str = "The table"
    sampled: tuple[str, ...] = ()
    initial_sd: dict[str, float] = field(default_factory=dict)
    sd_columns: dict[str, str] = field(default_factory=dict)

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

    def is_like(self, other: "Experiment", outputs: Sequence[str]) -> bool:
        """Whether ``other`` is this run: it has the same data, or the same name and no data."""
        if self.t0 != other.t0:
            return False
        has_same_name = self.name is not None and self.name == other.name
        if has_same_name and not any(name in other.table for name in outputs):
            return True
        if not np.array_equal(self.times, other.times):
            return False
        names = [*self.inputs, *outputs]
        try:
            theirs = other.measured(names)
        except ValueError:  # a table to predict may hold anything in its measured columns
            return False
        return np.array_equal(self.measured(names), theirs, equal_nan=True)


def read_experiments(
    spec: Specification,
    data: SplitData,
    time: str,
    initial: Any,
    events: Any,
    *,
    t0: float | str | None = None,
    sd_columns: Mapping[str, str] | None = None,
) -> list[Experiment]:
    """Read each table with its start and events. The arguments are those of `HybridODE.predict`."""
    if t0 not in (None, "first") and not (isinstance(t0, Real) and np.isfinite(t0)):
        raise ValueError(f"t0={t0!r}: give a number, or 'first' for each table's start.")
    initial = data.one_for_each("initial", initial)
    events = data.one_for_each("events", events)
    outputs = output_names(spec)
    experiments = []
    for i, table in enumerate(data.tables):
        name = data.names[i] if data.names else None
        title = f"Experiment {name!r}" if data.names else f"Table {i + 1} of {len(data.tables)}"
        is_alone = len(data.tables) == 1 and not data.names
        try:
            experiment = _read_experiment(spec, outputs, table, time, initial[i], events[i], t0)
        except ValueError as error:
            if is_alone:
                raise
            raise ValueError(f"{title}: {error}") from error
        experiment = replace(experiment, name=name, sd_columns=dict(sd_columns or {}))
        experiments.append(experiment if is_alone else replace(experiment, title=title))

    # Only now is all of p known, so this is the first chance to try the user's functions.
    typical = {name: values.max() or 1.0 for name, (_, values) in experiments[0].inputs.items()}
    refuse_mixing("rhs", spec, typical)
    if spec.observe:
        refuse_mixing("observe", spec, typical)
    event_columns = {name: 1.0 for experiment in experiments for name in experiment.events}
    if spec.on_event and event_columns:
        refuse_mixing("on_event", spec, typical | event_columns)
    return experiments


def names_of(experiments: Sequence[Experiment]) -> tuple[Hashable, ...]:
    """Return the experiments' names. There are none if they came as a list or a single table."""
    return tuple(experiment.name for experiment in experiments if experiment.name is not None)


def check_tables(
    spec: Specification, experiments: Sequence[Experiment], *, is_fit: bool, is_split: bool
) -> None:
    """Refuse measurements that are no numbers, and a table that holds several experiments.

    A prediction reads no measurements but first samples. ``is_split`` says that the user has told
    the experiments apart.
    """
    outputs = output_names(spec)
    for experiment in experiments:
        table = experiment.table
        read = [name for name in (outputs if is_fit else experiment.sampled) if name in table]
        try:
            measured = {name: experiment.column(name) for name in read}
            if not is_split:
                inputs = {name: experiment.column(name) for name in spec.inputs}
                own = [experiment.time, *inputs, *outputs, *experiment.sd_columns.values()]
                others = table.drop(columns=own, errors="ignore")
                refuse_unsplit(others, experiment.times, inputs, measured)
        except ValueError as error:
            if len(experiments) == 1:
                raise
            raise ValueError(f"{experiment.title}: {error}") from error


def _read_experiment(
    spec: Specification,
    outputs: tuple[str, ...],
    data: Any,
    time: str,
    initial: Any,
    events: Any,
    t0: Any,
) -> Experiment:
    if isinstance(data, pd.DataFrame):
        table = data.copy()
    elif isinstance(data, Mapping):
        table = pd.DataFrame(data, copy=True)
    elif np.ndim(data) > 1 or isinstance(data, str) or hasattr(data, "__fspath__"):
        raise TypeError(
            "Give a DataFrame (hq.read_table reads one from a file), a list of them, or a "
            f"one-dimensional array of times, not this {type(data).__name__}."
        )
    else:
        table = pd.DataFrame({time: np.atleast_1d(data)})

    initial, sampled = _read_initial(spec, initial)
    if t0 is None:
        t0 = "first" if sampled else spec.t0
    table = _timed_rows(table, time, outputs + spec.inputs, "table")
    if table.empty:
        raise ValueError("The table has no rows.")
    origin = _origin(table[time], t0)
    times = _read_times(table, time, origin)
    t0 = float(times.min() if t0 == "first" else t0)
    if times.min() < t0:
        raise ValueError(
            f"The time {times.min():g} lies before t0={t0:g}, where the initial values hold. Set "
            "t0 to an earlier time, or to 'first'."
        )

    by_time = np.argsort(times, kind="stable")
    inputs = {}
    for name in spec.inputs:
        if name not in table or np.isnan(values := numeric_column(table, name)).all():
            raise ValueError(
                f"The input {name!r} needs a column with at least one value. The table has "
                f"{list(table)}."
            )
        filled = by_time[~np.isnan(values[by_time])]
        inputs[name] = times[filled], values[filled]

    event_times, events = _read_events(spec, events, time, origin)
    if (event_times < t0).any():
        raise ValueError(f"The event at {event_times.min():g} lies before the start, t0={t0:g}.")
    return Experiment(table, time, t0, times, initial, inputs, event_times, events, sampled=sampled)


def _read_initial(spec: Specification, initial: Any) -> tuple[dict[str, float], tuple[str, ...]]:
    """Return the initial values that are given as numbers, and the states that are "measured"."""
    if isinstance(initial, str):
        if initial != MEASURED:
            raise ValueError(f"initial={initial!r}: give values by name, or {MEASURED!r}.")
        return {}, spec.states
    sampled: tuple[str, ...] = ()
    if isinstance(initial, Mapping):
        marked = [name for name, value in initial.items() if str(value) == MEASURED]
        sampled = checked_names("initial", marked, spec.states)
        initial = {name: value for name, value in initial.items() if name not in sampled}
    numbers = checked_numbers("initial", {} if initial is None else initial, spec.states)
    spec.check_initial(numbers)
    return numbers, sampled


def _read_events(
    spec: Specification, events: Any, time: str, origin: Any
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the events' times, and their columns with zero for a blank."""
    if events is None or not len(events):
        return np.empty(0), {}
    added_to = () if spec.on_event else spec.states
    table = _timed_rows(pd.DataFrame(events), time, added_to, "events table")
    times = _read_times(table, time, origin)
    table = table.drop(columns=time)
    numeric = table.select_dtypes("number")  # text may be a remark

    if spec.on_event:
        names = list(numeric)
        if twice := [name for name in names if name in (*spec.parameters, *spec.inputs)]:
            raise ValueError(f"The events table's columns {twice} are already in p. Rename them.")
    else:
        names = [name for name in spec.states if name in table]
        # A column of numbers that nothing reads would be a lost feed.
        unused = [label for label in numeric.dropna(axis=1, how="all") if label not in names]
        if unused or not names:
            raise ValueError(
                f"The events table's columns {unused or list(table)} are not states. Name each "
                f"after the state that it adds to, {list(spec.states)}, or give on_event."
            )
    return times, {name: np.nan_to_num(numeric_column(table, name)) for name in names}


def _timed_rows(table: pd.DataFrame, time: str, names: Sequence[str], what: str) -> pd.DataFrame:
    """Return the table with the model's names and without its empty rows. Each needs a time."""
    if time in names:
        raise ValueError(f"time={time!r} is also the name of a state or an input.")
    table = with_model_names(table, time, names).dropna(how="all")
    if time not in table:
        raise ValueError(
            f"The {what} has no time column {time!r}. Its columns are {list(table)}: name one "
            "with time=."
        )
    is_blank = (
        table[time].isna() if _is_clock(table[time]) else np.isnan(numeric_column(table, time))
    )
    if is_blank.any():
        row = table.index[is_blank][0]
        raise ValueError(f"Row {row} of the {what} has no finite time in {time!r}.")
    return table


def _is_clock(column: pd.Series) -> bool:
    """Whether a column holds dates, or times such as 9:30:00."""
    return column.dtype.kind in "mM"


def _origin(column: pd.Series, t0: Any) -> Any:
    """Return the date or clock time from which an experiment's hours count; None for numbers."""
    if not _is_clock(column):
        return None
    if column.dtype.kind == "m":
        day = pd.Timedelta(days=1)
        if column.max() < day and (column.diff() < -day / 2).any():
            raise ValueError(f"The times in {column.name!r} seem to pass midnight. Add the dates.")
        if t0 != "first" and column.min() != pd.Timedelta(0):
            raise ValueError(
                f"The column {column.name!r} starts at {column.min()}. If these are clock times, "
                "give t0='first'. If they count from the start, convert them to numbers."
            )
    return column.min()


def _read_times(table: pd.DataFrame, time: str, origin: Any) -> np.ndarray:
    """Return the rows' times. Dates and clock times become hours since ``origin``."""
    if origin is None or not _is_clock(table[time]):
        return numeric_column(table, time)
    if isinstance(origin, pd.Timestamp) != (table[time].dtype.kind == "M"):
        raise ValueError("Give dates in both the table and its events, or clock times in both.")
    return ((table[time] - origin) / HOUR).to_numpy(float)
