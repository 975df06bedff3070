"""Whether a table that is to be predicted belongs to one of the fitted runs.

It does if no measured value contradicts that run, and it has the run's name, shares measured values
with it, or goes on with its dates. It then has that run's clock, start, events and earlier inputs.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hybriduq.hybrid.ode.data.clocks import hours_between
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.data.schedules import Schedule, schedule_of, with_past
from hybriduq.hybrid.ode.definition.arguments import Specification

#: Similar runs share a few rounded values by chance, but hardly ever this many digits in all.
TELLING_DIGITS = 12
#: Hours that are counted from different dates are compared to this many decimals, under 1 ms.
DECIMALS_OF_HOURS = 7
#: Dates that begin more than this many durations after a run's end are another run.
LONGEST_PAUSE = 2.0
#: Dates that begin within this many of its usual intervals after the end are its next rows.
NEXT_ROW = 1.5
#: Samples within this share of an interval after its start are those of a parallel reactor.
SAME_ROW = 0.25
#: First samples resemble one of two points of a run if they are this many times nearer to it,
#: and further from the other than noise would put them, which is this share of a column's range.
NEARER, BEYOND_NOISE = 2.0, 0.2

Samples = dict[str, Schedule]


class FittedRuns:
    """The experiments of a fit, among which a table is looked for."""

    def __init__(
        self, spec: Specification, outputs: Sequence[str], runs: Sequence[Experiment]
    ) -> None:
        self.spec, self.outputs, self.runs = spec, outputs, runs

    @cached_property
    def samples(self) -> list[Samples]:
        """Each run's measured values."""
        return [_samples_of(run, self.outputs) for run in self.runs]

    def find(self, table: Experiment, t0: Any) -> int | None:
        """Return the index of a table's run, or None for a new one. ``t0`` is the user's."""
        own = _samples_of(table, self.outputs) if self.runs else {}
        proven, dated = {}, {}
        for i, run in enumerate(self.runs):
            delay = hours_between(run.origin, table.origin)
            shared = _shared_values(own, self.samples[i], delay) if own else np.empty((2, 0))
            if shared is None or (delay or 0) < 0:
                continue
            has_name = table.name is not None and table.name == run.name
            is_later_date = bool(delay) and isinstance(table.origin, pd.Timestamp)
            if (has_name and not is_later_date) or (own and self._is_proof(i, *shared)):
                proven[i] = has_name, shared.size
            elif delay is not None and (has_name or None in (table.name, run.name)):
                dated[i] = delay
        if proven:
            return max(proven, key=proven.__getitem__)
        if isinstance(t0, pd.Timestamp):
            starting = [i for i in dated if self.runs[i].origin == t0]
            return starting[0] if len(starting) == 1 else None
        if t0 is None and not table.sampled and isinstance(table.origin, pd.Timestamp):
            return self._by_dates(table, own, dated)
        return None

    def _is_proof(self, index: int, times: np.ndarray, values: np.ndarray) -> bool:
        """Whether shared values are all of a run's, or too many for chance. Runs start alike."""
        if len(values) >= sum(len(own) for own, _ in self.samples[index].values()):
            return True
        later = np.unique(np.abs(values[times > self.runs[index].t0]))[:TELLING_DIGITS]
        mantissas = [np.format_float_scientific(value).partition("e")[0] for value in later]
        return sum(len(digits.replace(".", "")) for digits in mantissas) >= TELLING_DIGITS

    def _by_dates(self, table: Experiment, own: Samples, delays: dict[int, float]) -> int | None:
        """Return the run that a table goes on with, of those that began ``delays`` before it."""
        # Those in question are the one that began last, and any that were still running then.
        latest = min(delays.values(), default=0.0)
        verdicts = {
            i: self._goes_on(i, table, own, delay)
            for i, delay in delays.items()
            if delay == latest or (latest > 0 and delay - latest < self.runs[i].times.max())
        }
        possible = [i for i, verdict in verdicts.items() if verdict is not False]
        if len(possible) == 1 and verdicts[possible[0]]:
            return possible[0]
        if not any(delays[i] for i in possible):  # then the clock is the same in any case
            return None
        starts = " or ".join(f"t0='{self.runs[i].origin}'" for i in possible)
        raise ValueError(
            f"The dates begin at {table.origin}, which may be a later part of a fitted run, or the "
            f"start of a new one. Give {starts} for a fitted run, or t0='first' for a new one."
        )

    def _goes_on(self, index: int, table: Experiment, own: Samples, delay: float) -> bool | None:
        """Whether a table that begins ``delay`` hours into a run is part of it; None if unclear."""
        run, theirs = self.runs[index], self.samples[index]
        duration = run.times.max()
        pause = delay - duration
        starts_otherwise = not table.initial.items() <= (self.spec.initial | run.initial).items()
        if starts_otherwise or pause >= LONGEST_PAUSE * duration:
            return False
        interval = np.median(np.diff(np.unique(run.times)))
        if own and delay < SAME_ROW * interval:
            return False

        # A new run begins about as the fitted one did, and a later part where that had got to.
        from_start = from_there = 0.0
        for name in own.keys() & theirs.keys():
            (times, values), (their_times, their_values) = own[name], theirs[name]
            if size := np.ptp(np.append(their_values, values[0])):
                start, there = np.interp([times[0], times[0] + delay], their_times, their_values)
                from_start = max(from_start, abs(values[0] - start) / size)
                from_there = max(from_there, abs(values[0] - there) / size)
        if max(from_start, from_there) > max(NEARER * min(from_start, from_there), BEYOND_NOISE):
            return bool(from_there < from_start)

        has_name = table.name is not None and table.name == run.name
        is_next = pause <= NEXT_ROW * interval
        may_be_parallel = own and pause < 0
        return True if has_name or (is_next and not may_be_parallel) else None

    def completed(self, table: Experiment, index: int, *, has_events: bool) -> Experiment:
        """Return the table with what the fit was told of its run, and the prediction was not."""
        run, spec = self.runs[index], self.spec
        inputs = {
            name: with_past(own, run.inputs[name], run.times.max(), name in spec.interpolate)
            for name, own in table.inputs.items()
        }
        table = replace(table, inputs=inputs)
        if not has_events:
            is_due = run.event_times >= table.t0
            events = {name: column[is_due] for name, column in run.events.items()}
            table = replace(table, event_times=run.event_times[is_due], events=events)
        if table.t0 != run.t0:
            return table
        # What the fit was told of an estimated value was only a guess.
        stated = {name: value for name, value in run.initial.items() if name not in spec.estimate}
        return replace(table, initial=stated | table.initial, index_in_fit=index)


def _samples_of(experiment: Experiment, outputs: Sequence[str]) -> Samples:
    samples = {}
    for name in outputs:
        with suppress(ValueError):  # a table to predict may hold anything in its measured columns
            if not np.isnan(column := experiment.column(name)).all():
                samples[name] = schedule_of(experiment.times, column)
    return samples


def _shared_values(own: Samples, theirs: Samples, delay: float | None) -> np.ndarray | None:
    """Return the times and values ``(2, n)`` that two tables share, or None if they contradict."""
    shared = [np.empty((2, 0))]
    for name in own.keys() & theirs.keys():
        (times, values), (their_times, their_values) = own[name], theirs[name]
        if delay is not None:
            times = (times + delay).round(DECIMALS_OF_HOURS)
            their_times = their_times.round(DECIMALS_OF_HOURS)
        # A complex number makes one key of a time and a value, since replicates share a time.
        is_shared = np.isin(times + 1j * values, their_times + 1j * their_values)
        if (np.isin(times, their_times) & ~np.isin(times, times[is_shared])).any():
            return None
        shared.append(np.array([times[is_shared], values[is_shared]]))
    return np.hstack(shared)
