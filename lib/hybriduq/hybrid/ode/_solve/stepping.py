"""Stepping a batch along a timeline, with each member at its own pace.

Every call of the equations serves all the members, but each has its own time and length of step.
So a batch takes as many steps as its hardest member would alone, and the others leave it as they
finish. The steps are explicit until a member proves stiff, and implicit from then on.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hybriduq.hybrid.ode._solve.differences import evaluate_copies, state_steps
from hybriduq.hybrid.ode._solve.integrators import Attempt, curve_shapes, dormand_prince, rosenbrock
from hybriduq.hybrid.ode._solve.safeguards import (
    SMALL,
    SimulationError,
    explain_failure,
    trial_rates,
)
from hybriduq.hybrid.ode._solve.timeline import Timeline
from hybriduq.hybrid.ode.definition.user_functions import Values, select_points
from hybriduq.hybrid.ode.equations import HybridEquations

# The length of a step, as a share of the experiment. The longest lets a solver that is at rest
# notice a change in rhs.
FIRST_LENGTH = 1e-3
LONGEST = 1 / 8
# The usual control of that length.
SAFETY = 0.9
LEAST_FACTOR = 0.2
MOST_FACTOR = 10

# A member is stiff if stability has limited several steps in a row, and many more lie ahead.
STABILITY_LIMITED = 1.0  # h times the fastest rate constant; accuracy alone keeps it far lower
STIFF_STREAK = 5
STEPS_AHEAD = 80
STEPS_AHEAD_PER_STATE = 8  # since an implicit step needs a derivative by each state
TIME_STEP = 1e-4  # of a step: the difference that gives ∂f/∂t

# When a member has failed. Its pace is the share of the elapsed time that a recent step added,
# which lets a solve that spans many decades start slowly.
SHORTEST = 1e-15  # of the elapsed time, which a shorter step would not change
SHORTEST_FIRST = 1e-40  # of the experiment, before any time has elapsed
WINDOW = 50  # steps over which the pace is measured
LEAST_PACE = 1e-6
# A slow member is stuck if its states stand still too. If they move, it may be in a fast change.
LEAST_MOVE = 1e-3  # of a state's magnitude, in a window
MOST_SLOW_WINDOWS = 40
MOST_STEPS = 100_000  # in one leg
HUGE = 1e50  # growth that counts as blowing up

#: The quartic term of the gap within a pair counts as an error with this weight. More would slow
#: smooth solutions.
GAP_ERROR = 0.3
#: Members that have finished leave the batch once they make up this share of it.
FINISHED_SHARE = 0.1
#: A state that starts at zero has at first this share of the size that was guessed for it.
FIRST_SHARE = 1e-3
#: A step's curve is searched for a dip below zero at these fractions.
DIP_SHAPES = curve_shapes(np.linspace(0, 1, 9)).T


@dataclass(frozen=True)
class Batch:
    """m members, each of which runs through one experiment of a timeline.

    Attributes
    ----------
    equations
        The model. Its weights are shared, or have a row for each member.
    timeline
        The experiments.
    p
        The parameters. Each is a number, or has a value for each member.
    initial
        Shape ``(n, m)``.
    experiment
        Shape ``(m,)``. Each member's experiment.
    stops
        Shape ``(k, m)`` or ``(k, 1)``. Times that no step may cross.
    tolerance
        The relative error that a step may make.
    partner
        Shape ``(m,)``. The member with which each shares its steps, which may be itself.
    """

    equations: HybridEquations
    timeline: Timeline
    p: Values
    initial: np.ndarray
    experiment: np.ndarray
    stops: np.ndarray
    tolerance: float
    partner: np.ndarray

    def select(self, members: np.ndarray) -> "Batch":
        """Return the batch of some members, which are in order and include their partners."""
        equations, timeline = self.equations, self.timeline
        if np.ndim(equations.weights) > 1:
            equations = replace(equations, weights=np.asfortranarray(equations.weights[members]))
        if timeline.profiles:
            profiles = {name: x[:, members] for name, x in timeline.profiles.items()}
            timeline = replace(timeline, profiles=profiles)
        return Batch(
            equations,
            timeline,
            select_points(self.p, members),
            self.initial[:, members],
            self.experiment[members],
            self.stops[:, members] if self.stops.shape[1] > 1 else self.stops,
            self.tolerance,
            partner=np.searchsorted(members, self.partner[members]),
        )


@dataclass(frozen=True)
class Stride:
    """One step or jump of some members. The last axis of each field runs over those members.

    Attributes
    ----------
    members
        Their positions in the batch.
    leg
        The leg of the timeline that each is in.
    start
        The time at which the step begins, counted from the start of that leg.
    end
        The time at which it ends. For a jump, both are zero.
    states
        Shape ``(n, n_members)``. The states at the step's start, or after the jump.
    curve
        Shape ``(4, n, n_members)``. Their rise over the step, as in `Attempt`.
    """

    members: np.ndarray
    leg: np.ndarray
    start: np.ndarray
    end: np.ndarray
    states: np.ndarray
    curve: np.ndarray

    def at(self, entries: np.ndarray, elapsed: np.ndarray) -> np.ndarray:
        """Return the states ``(n, k)`` of k entries, each at a time within its step."""
        start, end = self.start[entries], self.end[entries]
        shapes = curve_shapes(np.where(end > start, (elapsed - start) / (end - start), 0))
        rise = np.einsum("sk,snk->nk", shapes, self.curve.take(entries, axis=-1))
        return self.states.take(entries, axis=-1) + rise


def present_size(peak: np.ndarray, full_size: np.ndarray) -> np.ndarray:
    """Return the size of states that have reached ``peak``. It grows up to their ``full_size``."""
    return np.minimum(np.maximum(peak, FIRST_SHARE * full_size), full_size)


class Stepper:
    """One pass of a batch, whose states have at most the sizes ``full_size`` of shape ``(n, m)``.

    Attributes
    ----------
    final_peak
        Shape ``(n, m)``. After the pass, the largest magnitude that each state has had.
    members
        The positions of those that are still in the batch. The last axis of every other array runs
        over these.
    """

    def __init__(self, batch: Batch, full_size: np.ndarray) -> None:
        timeline = batch.timeline
        self.batch = batch
        self.final_peak = np.empty(full_size.shape)
        self.members = np.arange(len(batch.experiment))
        self.full_size = full_size
        first = timeline.firsts[batch.experiment]
        last = np.append(timeline.firsts[1:], len(timeline.span))[batch.experiment] - 1
        self.last_leg = timeline.leg_of[last]
        self.duration = timeline.durations[first]

        self.leg = timeline.leg_of[first]
        self.segment = first  # the first of that leg
        self.elapsed = np.zeros(len(first))  # since the leg began
        self.is_running = np.ones(len(first), bool)
        self.y = batch.initial
        self.peak = np.abs(self.y)
        self.length = FIRST_LENGTH * self.duration
        self.was_rejected = np.zeros(len(first), bool)
        self.is_explicit = True
        self.stiff_streak = np.zeros(len(first), int)
        self.slope: np.ndarray | None = None  # at the current states, if it is known
        self.steps_in_leg = np.zeros(len(first), int)
        self.window_start = np.zeros(len(first))
        self.window_y = self.y
        self.slow_windows = np.zeros(len(first), int)

    @property
    def size(self) -> np.ndarray:
        """The states' sizes, of shape ``(n, m)``, which set their absolute tolerances."""
        return present_size(self.peak, self.full_size)

    def strides(self) -> Iterator[Stride]:
        """Yield every accepted step and every jump, or raise `SimulationError`."""
        timeline = self.batch.timeline
        yield self._arrive(self.is_running.copy())
        while self.is_running.any():
            if self.is_running.mean() < 1 - FINISHED_SHARE:
                self._drop_finished()
            is_at_jump = self.is_running & (timeline.span[self.segment] == 0)
            yield self._jump(is_at_jump) if is_at_jump.any() else self._step()
        self.final_peak[:, self.members] = self.peak

    def _drop_finished(self) -> None:
        """Go on with only the members that are still running."""
        self.final_peak[:, self.members] = self.peak
        running = np.flatnonzero(self.is_running)
        self.batch = self.batch.select(running)
        for name, values in vars(self).items():
            if isinstance(values, np.ndarray) and values is not self.final_peak:
                setattr(self, name, values.take(running, axis=-1))

    def _jump(self, is_at_jump: np.ndarray) -> Stride:
        batch = self.batch
        after = batch.timeline.after_jump(batch.equations, self.segment, self.y, batch.p)
        self.y = np.where(is_at_jump, after, self.y)
        has_failed = ~np.isfinite(self.y).all(axis=0)
        if has_failed.any():
            time = batch.timeline.start[self.segment[has_failed.argmax()]]
            raise SimulationError(f"on_event gave a value that is not finite at t = {time:g}.")
        return self._arrive(is_at_jump)

    def _arrive(self, has_jumped: np.ndarray) -> Stride:
        """Return the stride of the members that have just jumped, and move them on."""
        instant = np.zeros(has_jumped.sum())
        states = self.y[:, has_jumped]
        curve = np.zeros((4, *states.shape))
        stride = Stride(
            self.members[has_jumped], self.leg[has_jumped], instant, instant, states, curve
        )
        self._leave_leg(has_jumped)
        return stride

    def _leave_leg(self, is_at_end: np.ndarray) -> None:
        self.peak = np.maximum(self.peak, np.abs(self.y))
        self.is_running &= ~is_at_end | (self.leg < self.last_leg)
        goes_on = is_at_end & self.is_running
        if goes_on.any():
            self.leg = self.leg + goes_on
            self.segment = self.batch.timeline.leg_firsts[self.leg]
            self.elapsed[goes_on] = self.window_start[goes_on] = self.steps_in_leg[goes_on] = 0
            self.slope = None

    def _step(self) -> Stride:
        """Attempt a step of every member. One that has finished takes steps of length zero."""
        batch, start = self.batch, self.elapsed
        leg_end = batch.timeline.leg_spans[self.leg]
        stops = batch.stops - batch.timeline.start[self.segment]
        next_stop = np.where(stops > start, stops, np.inf).min(axis=0, initial=np.inf)
        limit = np.minimum(leg_end, np.minimum(next_stop, next_stop[batch.partner]))
        end = np.minimum(start + self.length, limit)
        h = end - start

        attempt = self._explicit(h, leg_end) if self.is_explicit else self._implicit(h)
        y_end = self.y + attempt.curve[0]
        magnitude = np.maximum(np.abs(self.y), np.abs(y_end)) + SMALL * self.size
        errors = attempt.error + self._missed_rise(attempt) + self._roughness_of_gap(attempt)
        own_error = (errors / magnitude).max(axis=0)
        own_error[np.isnan(own_error)] = np.inf
        error = np.maximum(own_error, own_error[batch.partner]) / batch.tolerance
        is_accepted = self.is_running & (error < 1)

        accepted = np.flatnonzero(is_accepted)
        fields = self.members, self.leg, start, end, self.y, attempt.curve
        stride = Stride(*(field.take(accepted, axis=-1) for field in fields))
        self.y = np.where(is_accepted, batch.equations.physical(y_end), self.y)
        self.elapsed = np.where(is_accepted, end, start)
        if self.is_explicit and self.slope is not None:
            self.slope = np.where(is_accepted, self.end_slope, self.slope)
            self.is_explicit = self.stiff_streak.max() < STIFF_STREAK

        most_factor = np.where(self.was_rejected, 1, MOST_FACTOR)
        factor = np.clip(SAFETY * error ** (-1 / attempt.order), LEAST_FACTOR, most_factor)
        was_cut_short = (end == limit) & (factor >= 1)  # which says nothing against its length
        length = np.maximum(h * factor, self.length * was_cut_short)
        self.length = np.minimum(length, LONGEST * self.duration)
        self.was_rejected = ~is_accepted
        self._check_headway(own_error, h)
        self._leave_leg(self.elapsed == leg_end)
        return stride

    def _explicit(self, h: np.ndarray, leg_end: np.ndarray) -> Attempt:
        t, y = self.elapsed, self.y
        self.slope = self._rates(t, y) if self.slope is None else self._held(self.slope, y)
        scale = np.abs(y) + SMALL * self.size
        attempt, self.end_slope, stiffness = dormand_prince(self._rates, t, y, h, self.slope, scale)
        is_far = leg_end - t > h * (STEPS_AHEAD + STEPS_AHEAD_PER_STATE * len(y))
        self.stiff_streak = (self.stiff_streak + 1) * (is_far & (stiffness > STABILITY_LIMITED))
        return attempt

    def _implicit(self, h: np.ndarray) -> Attempt:
        # The equations are evaluated as they are, with each state moved, and a little later.
        n = len(self.y)
        increments = state_steps(self.y, self.size)
        y = self.y[:, None] + np.eye(n, n + 2, k=1)[..., None] * increments[:, None]
        elapsed = self.elapsed + np.eye(n + 2)[-1, :, None] * TIME_STEP * h
        t, p = self._time_and_values(elapsed)
        f = self._held(evaluate_copies(trial_rates, self.batch.equations, t, y, p), y)
        slope = f[:, 0]
        jacobian = ((f[:, 1:-1] - slope[:, None]) / increments).transpose(2, 0, 1)
        drift = (f[:, -1] - slope) / TIME_STEP
        return rosenbrock(self._rates, self.elapsed, self.y, h, slope, jacobian, drift)

    def _time_and_values(self, elapsed: np.ndarray) -> tuple[np.ndarray, Values]:
        timeline = self.batch.timeline
        inputs = timeline.inputs_at(self.segment, elapsed)
        return timeline.start[self.segment] + elapsed, inputs | self.batch.p

    def _rates(self, elapsed: np.ndarray, y: np.ndarray) -> np.ndarray:
        t, p = self._time_and_values(elapsed)
        return self._held(trial_rates(self.batch.equations, t, y, p), y)

    def _held(self, rates: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Stop the drain of the positive states that began this step at zero.

        One that runs out during a step sinks below zero, and is raised when the step ends. Stopping
        it at once would make the equations jump, which takes many more steps to pass.
        """
        spec = self.batch.equations.spec
        if not spec.has_floor:
            return rates
        is_empty = spec.stops_at_zero & (self.y <= 0)
        is_empty = is_empty[:, None] if y.ndim > is_empty.ndim else is_empty
        return np.where(is_empty & (y <= 0) & (rates < 0), 0.0, rates)

    def _missed_rise(self, attempt: Attempt) -> np.ndarray | float:
        """Return the error of a state that sinks and rises again: it should rise from zero."""
        spec = self.batch.equations.spec
        if not spec.has_floor:
            return 0.0
        lowest = self.y + np.tensordot(DIP_SHAPES, attempt.curve, axes=1).min(axis=0)
        rise_at_end = attempt.curve[0] - attempt.curve[2]  # h times the curve's last slope
        return spec.stops_at_zero * np.minimum(-lowest, rise_at_end).clip(min=0)

    def _roughness_of_gap(self, attempt: Attempt) -> np.ndarray | float:
        """Return the error of the gap within a pair, from the quartic term of its curve.

        A draw may have a kink where the fit has none, as at the edge of the data. Each member feels
        too little of that for its own estimate, but their difference is magnified afterwards.
        """
        if np.ndim(self.batch.equations.weights) < 2:
            return 0.0
        quartic = attempt.curve[-1]
        return GAP_ERROR * np.abs(quartic - quartic[:, self.batch.partner])

    def _check_headway(self, error: np.ndarray, h: np.ndarray) -> None:
        """Raise an error if a member cannot go on, or would never arrive."""
        self.steps_in_leg += self.is_running
        is_stuck = self._is_stuck()
        if self.is_explicit and is_stuck.any():
            self.is_explicit = False  # it may be stiff after all
            self.slow_windows[:] = 0
            return

        shortest = np.maximum(SHORTEST * self.elapsed, SHORTEST_FIRST * self.duration)
        has_failed = is_stuck | (self.length < shortest) | (self.steps_in_leg > MOST_STEPS)
        has_failed |= (np.abs(self.y) > HUGE * self.full_size).any(axis=0)
        has_failed &= self.is_running
        if has_failed.any():
            member = int(np.where(has_failed, error, -1).argmax())  # and not its partner
            raise self._failure(member, h)

    def _is_stuck(self) -> np.ndarray:
        """Return which members have just ended a window of steps that has led nowhere."""
        is_due = self.is_running & (self.steps_in_leg % WINDOW == 0)
        if not is_due.any():
            return is_due
        pace = (self.elapsed - self.window_start) / WINDOW
        is_slow = pace <= LEAST_PACE * self.elapsed
        least_move = LEAST_MOVE * (np.abs(self.y) + SMALL * self.size)
        is_still = (np.abs(self.y - self.window_y) < least_move).all(axis=0)

        self.slow_windows = np.where(is_due, (self.slow_windows + 1) * is_slow, self.slow_windows)
        self.window_start = np.where(is_due, self.elapsed, self.window_start)
        self.window_y = np.where(is_due, self.y, self.window_y)
        return is_due & is_slow & (is_still | (self.slow_windows >= MOST_SLOW_WINDOWS))

    def _failure(self, member: int, h: np.ndarray) -> SimulationError:
        """Explain a failure by the rates at the member's states, or an Euler step further on."""
        rates = self._rates(self.elapsed, self.y)
        elapsed, y = self.elapsed, self.y
        if np.isfinite(rates[:, member]).all():
            elapsed, y = elapsed + h, y + h * rates
            rates = self._rates(elapsed, y)
        t, p = self._time_and_values(elapsed)
        return explain_failure(self.batch.equations.spec, t, y, p, self.full_size, rates, member)
