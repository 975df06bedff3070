"""Experiments laid end to end, as segments within which the equations are smooth."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from hybriduq.hybrid.ode.data import schedules
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.definition.user_functions import Values, array_library
from hybriduq.hybrid.ode.equations import HybridEquations

#: The kinds of segment, in the order in which they follow one another at one instant.
START, PULL, EVENT, STRETCH = range(4)
MOST_PULLS = 40  # for each state in an experiment; with more, the model would only copy the data
PULL_STRENGTH = 0.7  # the share of the misfit that a pull removes; less than all smooths the noise
ROUND_OFF = 1e-12  # a relative change of an input that is too small to be a corner


@dataclass(frozen=True)
class Timeline:
    """G segments. Each is a stretch of time, or a jump of no duration: a start, a pull or an event.

    A *position* along it is a segment's index plus the fraction of that segment that has passed.

    Attributes
    ----------
    start
        Shape ``(G,)``. The time at which a segment begins.
    span
        Shape ``(G,)``. How long it lasts.
    is_corner
        Shape ``(G,)``. Whether the states, or an input's value or slope, jump as it begins.
    inputs
        Shape ``(G, n_inputs)``. The inputs as it begins.
    slopes
        Shape ``(G, n_inputs)``. Their rates of change.
    keep
        Shape ``(G, n_states)``. A jump takes y to ``keep * y + add``.
    add
        Shape ``(G, n_states)``.
    calls_on_event
        Shape ``(G,)``. Where the user's ``on_event`` makes the jump instead.
    events
        Shape ``(G, n_event_columns)``. The values that it is called with.
    firsts
        The segment that starts each experiment, by jumping to its initial values.
    rows
        For each row of the tables, the segment at whose end it is read.
    row_times
        The time of each row.
    row_inputs
        Shape ``(n_rows, n_inputs)``.
    input_names
        The names of the columns of ``inputs``.
    event_names
        The names of the columns of ``events``.
    profiles
        Shape ``(G, m)`` each. Inputs that differ among a batch's members. They replace columns.
    """

    start: np.ndarray
    span: np.ndarray
    is_corner: np.ndarray
    inputs: np.ndarray
    slopes: np.ndarray
    keep: np.ndarray
    add: np.ndarray
    calls_on_event: np.ndarray
    events: np.ndarray
    firsts: np.ndarray
    rows: np.ndarray
    row_times: np.ndarray
    row_inputs: np.ndarray
    input_names: tuple[str, ...]
    event_names: tuple[str, ...]
    profiles: Values = field(default_factory=dict)

    def starting_from(self, initial: np.ndarray) -> "Timeline":
        """Return the timeline with initial values of shape ``(n_experiments, n_states)``."""
        add = self.add.copy()
        add[self.firsts] = initial
        return replace(self, add=add)

    def inputs_at(self, segment: Any, elapsed: Any) -> Values:
        """Return the inputs, a time ``elapsed`` after the given segments begin."""
        shared = {
            name: self.inputs[segment, i] + self.slopes[segment, i] * elapsed
            for i, name in enumerate(self.input_names)
        }
        own = {name: x[segment, np.arange(x.shape[1])] for name, x in self.profiles.items()}
        return shared | own

    def event_at(self, segment: Any) -> Values:
        """Return the inputs and the event's columns at the given segments."""
        columns = dict(zip(self.event_names, self.events[segment].T, strict=True))
        return self.inputs_at(segment, 0.0) | columns

    def inputs_of_rows(self) -> Values:
        """Return the inputs at each row of the tables."""
        return dict(zip(self.input_names, self.row_inputs.T, strict=True))

    @cached_property
    def leg_firsts(self) -> np.ndarray:
        """The first segment of each *leg*, which a solver may cross without starting afresh."""
        return np.flatnonzero(self.is_corner)

    @cached_property
    def leg_of(self) -> np.ndarray:
        """The leg in which each segment lies."""
        return np.cumsum(self.is_corner) - 1

    @cached_property
    def ends_in_leg(self) -> np.ndarray:
        """The time at which each segment ends, counted from the start of its leg."""
        return self.start - self.start[self.leg_firsts][self.leg_of] + self.span

    @cached_property
    def leg_spans(self) -> np.ndarray:
        """How long each leg lasts."""
        return np.maximum.reduceat(self.ends_in_leg, self.leg_firsts)

    def count_ended(
        self, leg: np.ndarray, elapsed: np.ndarray, among: Any = slice(None)
    ) -> np.ndarray:
        """Return how many of the segments ``among`` have ended, a time after some legs begin."""
        # Complex numbers sort by their real part first, so these keys sort by leg and then by time.
        keys = self.leg_of[among] + 1j * self.ends_in_leg[among]
        return np.searchsorted(keys, leg + 1j * elapsed, side="right")

    def positions_at(self, times: np.ndarray) -> np.ndarray:
        """Return the positions of the finite ``times``, which have a column for each experiment."""
        positions = []
        for (first, stop), own in zip(pairwise([*self.firsts, None]), times.T, strict=True):
            own = own[np.isfinite(own)]
            segment = first + np.searchsorted(self.start[first:stop], own, side="right") - 1
            positions.append(segment + (own - self.start[segment]) / self.span[segment])
        return np.concatenate(positions)

    def experiment_of(self, positions: Any) -> Any:
        """Return the index of the experiment in which each position lies."""
        return np.searchsorted(self.firsts, positions, side="right") - 1

    @cached_property
    def durations(self) -> np.ndarray:
        """For each segment, the duration of its experiment."""
        of_experiments = np.add.reduceat(self.span, self.firsts)
        return of_experiments[self.experiment_of(np.arange(len(self.span)))]

    def after_jump(self, equations: HybridEquations, segment: Any, y: Any, p: Values) -> Any:
        """Return the states after a pull or an event: one segment, or one for each member."""
        xp = array_library(y)
        each = np.atleast_1d(segment)
        after = xp.asarray(self.keep[each].T) * equations.physical(y) + xp.asarray(self.add[each].T)
        if self.calls_on_event[each].any():
            by_user = equations.after_event(self.start[segment], y, self.event_at(segment) | p)
            after = xp.where(xp.asarray(self.calls_on_event[each]), by_user, after)
        return equations.physical(after)


def lay_out(
    spec: Specification, experiments: Sequence[Experiment], *, pull: bool = False
) -> Timeline:
    """Chain the experiments. A row is read before the events at its time.

    With ``pull``, measured states jump most of the way to their measurements now and then. A model
    that is still far off then stays near the data, which removes blow-ups and most local minima.
    """
    columns = [name for experiment in experiments for name in experiment.events]
    event_names = tuple(dict.fromkeys(columns)) if spec.on_event else ()
    parts = []
    offset = 0
    for experiment in experiments:
        part = _lay_out_one(spec, experiment, event_names, pull)
        parts.append(replace(part, firsts=part.firsts + offset, rows=part.rows + offset))
        offset += len(part.span)
    joined: dict[str, Any] = {
        field.name: np.concatenate([getattr(part, field.name) for part in parts])
        for field in fields(Timeline)
        if field.type is np.ndarray
    }
    return replace(parts[0], **joined)


def _lay_out_one(
    spec: Specification, experiment: Experiment, event_names: tuple[str, ...], pull: bool
) -> Timeline:
    times = experiment.times
    due = np.argsort(experiment.event_times, kind="stable")
    due = due[experiment.event_times[due] < times.max()]
    event_times = experiment.event_times[due]
    pull_times, targets = _pull_targets(spec, experiment) if pull else (np.empty(0), np.nan)
    # An input may change between the rows, if another table gave it.
    changes = [schedules.changes(experiment.inputs[name]) for name in spec.inputs]
    knots = np.concatenate([[experiment.t0], times, event_times, *changes])
    knots = np.unique(knots.clip(experiment.t0, times.max()))

    starts_by_kind = [knots[:1], pull_times, event_times, knots[:-1]]
    kind = np.repeat([START, PULL, EVENT, STRETCH], [*map(len, starts_by_kind)])
    start = np.concatenate(starts_by_kind)
    order = np.argsort(start, kind="stable")
    start, kind = start[order], kind[order]
    span = np.zeros(len(start))
    span[kind == STRETCH] = np.diff(knots)

    def event_columns(names: Sequence[str]) -> np.ndarray:
        table = np.zeros((len(start), len(names)))
        for i, name in enumerate(names):
            if name in experiment.events:
                table[kind == EVENT, i] = experiment.events[name][due]
        return table

    add = event_columns(spec.states) * (spec.on_event is None)
    add[kind == PULL] = PULL_STRENGTH * np.nan_to_num(targets)
    keep = np.ones_like(add)
    keep[kind == START] = 0
    keep[kind == PULL] -= PULL_STRENGTH * ~np.isnan(targets)

    inputs, slopes = _sample_inputs(spec, experiment, start)
    continued = inputs[:-1] + slopes[:-1] * span[:-1, None]
    is_same_value = np.isclose(inputs[1:], continued, rtol=ROUND_OFF, atol=0)
    is_same_slope = np.isclose(slopes[1:], slopes[:-1], rtol=ROUND_OFF, atol=0)
    is_smooth = (is_same_value & is_same_slope).all(axis=1) & (span[1:] > 0) & (span[:-1] > 0)
    ends_at_knot = np.flatnonzero((kind == START) | (kind == STRETCH))
    return Timeline(
        start=start,
        span=span,
        is_corner=np.append(True, ~is_smooth),
        inputs=inputs,
        slopes=slopes,
        keep=keep,
        add=add,
        calls_on_event=(kind == EVENT) & (spec.on_event is not None),
        events=event_columns(event_names),
        firsts=np.array([0]),
        rows=ends_at_knot[np.searchsorted(knots, times)],
        row_times=times,
        row_inputs=_sample_inputs(spec, experiment, times)[0],
        input_names=spec.inputs,
        event_names=event_names,
    )


def _pull_targets(spec: Specification, experiment: Experiment) -> tuple[np.ndarray, np.ndarray]:
    """Return the times of the pulls, and their targets ``(n_pulls, n_states)``, NaN for none."""
    order = np.argsort(experiment.times, kind="stable")
    measured = experiment.measured(spec.states)[order]
    targets = np.full_like(measured, np.nan)
    for i, column in enumerate(measured.T):
        filled = np.flatnonzero(~np.isnan(column))
        chosen = filled[:: len(filled) // MOST_PULLS + 1]
        targets[chosen, i] = column[chosen]
    is_pulled = ~np.isnan(targets).all(axis=1)
    return experiment.times[order][is_pulled], targets[is_pulled]


def _sample_inputs(
    spec: Specification, experiment: Experiment, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs and their slopes just after ``times``, each ``(n_times, n_inputs)``."""
    inputs, slopes = np.zeros((2, len(times), len(spec.inputs)))
    for i, name in enumerate(spec.inputs):
        schedule = experiment.inputs[name]
        inputs[:, i], slopes[:, i] = schedules.follow(schedule, times, name in spec.interpolate)
    return inputs, slopes
