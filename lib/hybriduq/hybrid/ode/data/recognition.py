"""Whether a table that is to be predicted belongs to one of the fitted runs.

The measurements decide: a table is a fitted run if most of its values at that run's times are the
run's. Where they cannot, a name counts unless they speak against it. Dates that may as well begin a
new run are refused. A fitted run's table gets that run's clock, start, events and earlier inputs.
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

#: "Most" values. The rest may have been corrected since the fit.
MOST = 0.8
#: Similar runs share a few rounded values by chance, but hardly ever this many digits in all.
TELLING_DIGITS = 12
#: Rounding changes a value by at most this share of its column's largest. So 1.0 is not 1.4.
COARSEST_ROUNDING = 0.01
#: Hours that are counted from different dates are compared to this many decimals, under 1 ms.
DECIMALS_OF_HOURS = 7
#: Dates that begin more than this many durations after a run's end are another run.
LONGEST_PAUSE = 2.0
#: Samples within this share of an interval after its start are those of a parallel reactor.
SAME_ROW = 0.25
#: First samples resemble one of two points of a run if they are this many times nearer to it,
#: and further from the other than noise would put them, which is this share of a column.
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
        proven, delays = {}, {}
        for i, (run, theirs) in enumerate(zip(self.runs, self.samples, strict=True)):
            delay = hours_between(run.origin, table.origin)
            n_compared, times, values = _agreeing(own, theirs, delay)
            if (delay or 0) < 0 or len(values) < MOST * n_compared:
                continue
            has_name = table.name is not None and table.name == run.name
            is_later_date = bool(delay) and isinstance(table.origin, pd.Timestamp)
            name_counts = has_name and not is_later_date and not _lies_apart(own, theirs, delay)
            if name_counts or _is_beyond_chance(values, times > run.t0, theirs):
                proven[i] = has_name, len(values)
            elif delay is not None and (has_name or None in (table.name, run.name)):
                delays[i] = delay
        if proven:
            return max(proven, key=proven.__getitem__)
        if isinstance(t0, pd.Timestamp):
            starting = [i for i in delays if self.runs[i].origin == t0]
            return starting[0] if len(starting) == 1 else None
        if t0 is None and not table.sampled and isinstance(table.origin, pd.Timestamp):
            return self._by_dates(table, own, delays)
        return None

    def _by_dates(self, table: Experiment, own: Samples, delays: dict[int, float]) -> int | None:
        """Return the run that a table goes on with, of those that began ``delays`` before it."""
        # Those in question are the one that began last, and any that were still running then.
        latest = min(delays.values(), default=0.0)
        possible = [
            i
            for i, delay in delays.items()
            if delay == latest or (latest > 0 and delay - latest < self.runs[i].times.max())
            if not self._is_ruled_out(i, table, own, delay)
        ]
        if len(possible) == 1:
            [i] = possible
            has_name = table.name is not None and table.name == self.runs[i].name
            goes_on = _resembles(own, self.samples[i], at=delays[i], rather_than=0.0)
            if has_name or goes_on or not delays[i]:
                return i
        if not any(delays[i] for i in possible):  # then the clock is the same in any case
            return None
        starts = " or ".join(f"t0='{self.runs[i].origin}'" for i in possible)
        raise ValueError(
            f"The dates begin at {table.origin}, which may be a later part of a fitted run, or the "
            f"start of a new one. Give {starts} for a fitted run, or t0='first' for a new one."
        )

    def _is_ruled_out(self, index: int, table: Experiment, own: Samples, delay: float) -> bool:
        """Whether a table that begins ``delay`` hours into a run is clearly no part of it."""
        run = self.runs[index]
        duration = run.times.max()
        starts_otherwise = not table.initial.items() <= (self.spec.initial | run.initial).items()
        if starts_otherwise or delay - duration >= LONGEST_PAUSE * duration:
            return True
        is_parallel = bool(own) and delay < SAME_ROW * np.median(np.diff(np.unique(run.times)))
        return is_parallel or _resembles(own, self.samples[index], at=0.0, rather_than=delay)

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


def _agreeing(
    own: Samples, theirs: Samples, delay: float | None
) -> tuple[int, np.ndarray, np.ndarray]:
    """Return how many values lie at a run's times, and the times and values of those that agree."""
    n_compared, agreeing = 0, [np.empty((2, 0))]
    for name in own.keys() & theirs.keys():
        (times, values), (their_times, their_values) = own[name], theirs[name]
        if delay is not None:
            times = (times + delay).round(DECIMALS_OF_HOURS)
            their_times = their_times.round(DECIMALS_OF_HOURS)
        first = np.searchsorted(their_times, times)
        n_replicates = np.searchsorted(their_times, times, side="right") - first
        n_compared += int(np.count_nonzero(n_replicates))

        gap = np.full(len(values), np.inf)  # to the nearest replicate
        for i in range(n_replicates.max()):
            difference = np.abs(values - their_values.take(first + i, mode="clip"))
            gap = np.where(i < n_replicates, np.minimum(gap, difference), gap)
        agrees = gap <= COARSEST_ROUNDING * np.abs(their_values).max()
        agrees[agrees] = gap[agrees] <= _last_digits(values[agrees])[1] / 2
        agreeing.append(np.array([times[agrees], values[agrees]]))
    times, values = np.hstack(agreeing)
    return n_compared, times, values


def _last_digits(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's number of digits, and the unit of its last: 3 and 0.01 for 1.25."""
    first_unit = 10 ** np.floor(np.log10(np.abs(values) + (values == 0)))
    decimals = np.arange(TELLING_DIGITS - 1)[:, None]
    shifted = values / first_unit * 10.0**decimals
    n_digits = 1 + np.sum(~np.isclose(shifted, shifted.round(), rtol=1e-14, atol=0), axis=0)
    return n_digits, first_unit / 10.0 ** (n_digits - 1)


def _is_beyond_chance(values: np.ndarray, is_after_start: np.ndarray, theirs: Samples) -> bool:
    """Whether agreeing values are most of a run's, or have many digits. Runs often start alike."""
    if not len(values):
        return False
    n_digits, _ = _last_digits(np.unique(values[is_after_start]))
    n_theirs = sum(len(times) for times, _ in theirs.values())
    return len(values) >= MOST * n_theirs or n_digits.sum() >= TELLING_DIGITS


def _lies_apart(own: Samples, theirs: Samples, delay: float | None) -> bool:
    """Whether a column's first two samples within a run miss its curve by far."""
    for name in own.keys() & theirs.keys():
        (times, values), (their_times, their_values) = own[name], theirs[name]
        curve = np.interp(times + (delay or 0), their_times, their_values, np.nan, np.nan)
        misses = np.abs(values - curve)[~np.isnan(curve)][:2]
        between_samples = np.abs(np.diff(their_values)).max(initial=0) / 2
        allowed = max(between_samples, BEYOND_NOISE * np.abs(their_values).max())
        if len(misses) and misses.min() > allowed:
            return True
    return False


def _resembles(own: Samples, theirs: Samples, at: float, rather_than: float) -> bool:
    """Whether the first samples are clearly like a run's ``at`` some hours, and not at others."""
    distances = np.zeros(2)
    for name in own.keys() & theirs.keys():
        (times, values), (their_times, their_values) = own[name], theirs[name]
        if size := np.ptp(np.append(their_values, values[0])):
            points = np.interp([times[0] + at, times[0] + rather_than], their_times, their_values)
            distances = np.maximum(distances, np.abs(values[0] - points) / size)
    near, far = distances
    return bool(far > max(NEARER * near, BEYOND_NOISE))
