"""Reading experiments from users' tables: times, inputs, events and measurements."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hybriduq.hybrid.ode.data import clocks
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.data.labels import with_lookalikes, with_model_names
from hybriduq.hybrid.ode.data.recognition import FittedRuns
from hybriduq.hybrid.ode.data.schedules import Schedule, begins_late, schedule_of
from hybriduq.hybrid.ode.data.stacked import SplitData
from hybriduq.hybrid.ode.data.unsplit import refuse_unsplit
from hybriduq.hybrid.ode.definition.arguments import Specification, checked_names, checked_numbers
from hybriduq.hybrid.ode.definition.user_functions import output_names, refuse_mixing
from hybriduq.tables import numeric_column

#: In ``initial``, this stands for an experiment's first samples.
MEASURED = "measured"


def read_experiments(
    spec: Specification,
    data: SplitData,
    time: str,
    initial: Any,
    events: Any,
    *,
    t0: Any = None,
    sd_columns: Mapping[str, str] | None = None,
    fitted: Sequence[Experiment] = (),
) -> list[Experiment]:
    """Read each table with its start and events. The arguments are those of `HybridODE.predict`.

    A table that belongs to one of the ``fitted`` runs is completed from it.
    """
    t0, outputs = clocks.read_t0(t0), output_names(spec)
    starts, event_tables = (
        data.one_for_each("initial", initial),
        data.one_for_each("events", events),
    )
    known = FittedRuns(spec, outputs, fitted)
    experiments = []
    for i, table in enumerate(data.tables):
        name = data.names[i] if data.names else None
        title = f"Experiment {name!r}" if data.names else f"Table {i + 1} of {len(data.tables)}"
        is_alone = len(data.tables) == 1 and not data.names
        with _naming(None if is_alone else title):
            experiment = _read_table(spec, outputs, table, time, starts[i], name)
            index = known.find(experiment, t0)
            experiment = _with_start(spec, experiment, t0, None if index is None else fitted[index])
            experiment = _with_events(spec, experiment, event_tables[i])
            experiment = replace(experiment, inputs=_read_inputs(spec, experiment))
        if index is not None:
            experiment = known.completed(experiment, index, has_events=events is not None)
        experiment = replace(experiment, sd_columns=dict(sd_columns or {}))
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


def checked_tables(
    spec: Specification, experiments: Sequence[Experiment], *, is_fit: bool, is_split: bool
) -> list[Experiment]:
    """Return the experiments, once nothing that is going to be read of their tables is in doubt.

    A prediction reads no measurements but first samples. ``is_split`` says that the user has told
    the experiments apart.
    """
    outputs = output_names(spec)
    checked = []
    for experiment in experiments:
        read = outputs if is_fit else experiment.sampled
        with _naming(experiment.title if len(experiments) > 1 else None):
            experiment = with_lookalikes(spec, experiment, read, outputs)
            measured = {name: experiment.column(name) for name in read if name in experiment.table}
            if not is_split:
                inputs = {name: experiment.column(name) for name in spec.inputs}
                own = [experiment.time, *inputs, *outputs, *experiment.sd_columns.values()]
                others = experiment.table.drop(columns=own, errors="ignore")
                refuse_unsplit(others, experiment.times, inputs, measured)
            _refuse_late_inputs(spec, experiment)
        checked.append(experiment)
    return checked


@contextmanager
def _naming(title: str | None) -> Iterator[None]:
    """Put an experiment's title, if there is one, before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        if title is None:
            raise
        raise ValueError(f"{title}: {error}") from error


def _read_table(
    spec: Specification,
    outputs: tuple[str, ...],
    data: Any,
    time: str,
    initial: Any,
    name: Hashable | None,
) -> Experiment:
    """Return the experiment that starts at the table's first row, without inputs or events."""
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
    table = _timed_rows(table, time, outputs + spec.inputs, "table")
    if table.empty:
        raise ValueError("The table has no rows.")
    origin = table[time].min() if clocks.is_clock(table[time]) else None
    times = clocks.read_times(table, time, origin)
    return Experiment(
        table, time, times.min(), times, initial, name=name, sampled=sampled, origin=origin
    )


def _with_start(
    spec: Specification, experiment: Experiment, t0: Any, run: Experiment | None
) -> Experiment:
    """Return the experiment on the clock of its fitted ``run``, if any, and starting at ``t0``."""
    origin = experiment.origin
    has_runs_clock = run is not None and clocks.are_comparable(origin, run.origin)
    if run and has_runs_clock:
        origin = run.origin
    if isinstance(t0, pd.Timestamp):
        if not clocks.are_comparable(origin, t0):
            raise ValueError(
                f"t0 is the date {t0}, so the column {experiment.time!r} needs dates too, with a "
                "time zone only if t0 has one."
            )
        origin = origin if has_runs_clock else t0
        t0 = (t0 - origin) / clocks.HOUR
    times = clocks.read_times(experiment.table, experiment.time, origin)

    if t0 is None:
        t0 = "first" if experiment.sampled else spec.t0
        starts_anew = t0 == "first" and (experiment.sampled or experiment.initial)
        if run and not starts_anew and run.t0 <= times.min():
            t0 = run.t0
    has_start = has_runs_clock or t0 == "first"
    clocks.check_clock_times(experiment.table[experiment.time], has_start=has_start)
    t0 = float(times.min() if t0 == "first" else t0)
    if times.min() < t0:
        raise ValueError(
            f"The time {times.min():g} lies before t0={t0:g}, where the initial values hold. Set "
            "t0 to an earlier time, or to 'first'."
        )
    return replace(experiment, t0=t0, times=times, origin=origin)


def _read_inputs(spec: Specification, experiment: Experiment) -> dict[str, Schedule]:
    inputs = {}
    for name in spec.inputs:
        if np.isnan(column := experiment.column(name)).all():
            raise ValueError(
                f"The input {name!r} needs a column of that name with at least one value. The "
                f"table has {list(experiment.table)}."
            )
        inputs[name] = schedule_of(experiment.times, column)
    return inputs


def _refuse_late_inputs(spec: Specification, experiment: Experiment) -> None:
    for name, (knots, values) in experiment.inputs.items():
        if np.isnan(experiment.column(name)).all():
            # These are samples whose plan gives the input. If it is constant, that is a condition.
            is_late = np.ptp(values) > 0 and knots[0] > experiment.times.min()
        else:
            is_late = begins_late((knots, values), experiment.times, name in spec.interpolate)
        if is_late:
            row = experiment.table.index[experiment.times.argmin()]
            raise ValueError(
                f"The input {name!r} is blank until {experiment.time} = {knots[0]:g}. Write its "
                f"earlier value in row {row}: 0 for a feed that starts later, or {values[0]:g} if "
                "it was the same from the start."
            )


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


def _with_events(spec: Specification, experiment: Experiment, events: Any) -> Experiment:
    """Return the experiment with the events' times, and their columns with zero for a blank."""
    if events is None or not len(events):
        return experiment
    time, t0 = experiment.time, experiment.t0
    added_to = () if spec.on_event else spec.states
    table = _timed_rows(pd.DataFrame(events), time, added_to, "events table")
    times = clocks.read_times(table, time, experiment.origin)
    if (times < t0).any():
        raise ValueError(f"The event at {times.min():g} lies before the start, t0={t0:g}.")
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
    columns = {name: np.nan_to_num(numeric_column(table, name)) for name in names}
    return replace(experiment, event_times=times, events=columns)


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
    is_clock = clocks.is_clock(table[time])
    is_blank = table[time].isna() if is_clock else np.isnan(numeric_column(table, time))
    if is_blank.any():
        row = table.index[is_blank][0]
        raise ValueError(f"Row {row} of the {what} has no finite time in {time!r}.")
    return table
