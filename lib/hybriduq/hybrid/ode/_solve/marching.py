"""Solving step by step: a batch for a response, and a first guess where Newton's method fails."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import TypeVar

import numpy as np
import torch

from hybriduq.hybrid.ode._solve.pulses import turns_of_batch
from hybriduq.hybrid.ode._solve.radau import Solution, node_positions
from hybriduq.hybrid.ode._solve.safeguards import SMALL, SimulationError, state_sizes
from hybriduq.hybrid.ode._solve.stepping import Batch, Stepper, Stride, present_size
from hybriduq.hybrid.ode._solve.timeline import Timeline
from hybriduq.hybrid.ode.definition.user_functions import Values
from hybriduq.hybrid.ode.equations import HybridEquations

Result = TypeVar("Result")

BATCH_TOLERANCE = 1e-6
#: That of pairs, which measure the effect of a draw. It is far below what the draws leave open.
PAIR_TOLERANCE = 1e-5
MOST_PASSES = 3  # over the timeline, to find the size of a state that starts at zero
FIRST_SIZE = 1 / 3  # of the smallest other state: the guess for that size
STEPS_JOINED = 2  # marching steps that make one Radau step
ROUND_OFF = 1e-11  # of a segment: a step that ends closer to its edge has no position of its own


@np.errstate(all="ignore")
@torch.inference_mode()
def solve_batch(
    equations: HybridEquations, timeline: Timeline, p: Values, initial: np.ndarray
) -> np.ndarray:
    """Return the states at the rows of one experiment, ``(n_rows, n_states, n_members)``.

    ``initial`` has shape ``(n_states, n_members)``. An entry of ``p`` is a number or has a value
    for each member, and takes the place of an input of its name. If the members have weights of
    their own, members 0 and 1, 2 and 3, and so on share their steps, so that the difference within
    a pair is free of solver noise.
    """
    n_states, n_members = initial.shape
    members = partner = np.arange(n_members)
    tolerance = BATCH_TOLERANCE
    if np.ndim(equations.weights) > 1:
        tolerance = PAIR_TOLERANCE
        partner = np.where(members % 2, members - 1, members + 1).clip(max=n_members - 1)
    stops = turns_of_batch(equations.spec, timeline, p, initial)
    experiment = np.zeros_like(members)
    batch = Batch(equations, timeline, p, initial, experiment, stops, tolerance, partner)
    segments, segment_of_row = np.unique(timeline.rows, return_inverse=True)

    def read_rows(strides: Iterator[Stride]) -> np.ndarray:
        states = np.empty((len(segments), n_states, n_members))
        n_read = np.zeros(n_members, int)
        for stride in strides:
            before = n_read[stride.members]
            after = timeline.count_ended(stride.leg, stride.end, among=segments)
            n_read[stride.members] = after
            # List each row that a member has passed in this stride, with that member's entry.
            entries = np.arange(len(after)).repeat(after - before)
            rows = np.arange(len(entries)) + (after - np.cumsum(after - before))[entries]
            elapsed = timeline.ends_in_leg[segments[rows]]
            states[rows, :, stride.members[entries]] = stride.at(entries, elapsed).T
        return states

    return _with_right_sizes(batch, read_rows)[segment_of_row]


def march(
    equations: HybridEquations,
    timeline: Timeline,
    p: Values,
    initial: np.ndarray,
    stops: np.ndarray,
    tolerance: float,
    most_steps: float,
) -> Solution:
    """Solve the experiments side by side, in at most ``most_steps`` steps between them.

    ``initial`` has shape ``(n_experiments, n_states)``. No step crosses the times in ``stops``,
    which has a column for each experiment.
    """
    experiments = np.arange(len(initial))
    batch = Batch(equations, timeline, p, initial.T, experiments, stops, tolerance, experiments)

    def join(strides: Iterator[Stride]) -> Stride:
        """Return one stride that has an entry for each step."""
        kept, n_steps = [], 0
        for stride in strides:
            kept.append(stride)
            n_steps += len(stride.members)
            if n_steps > most_steps:
                raise SimulationError("The solution needs too many steps.")
        columns = ([getattr(stride, field.name) for stride in kept] for field in fields(Stride))
        return Stride(*(np.concatenate(column, axis=-1) for column in columns))

    return _as_solution(timeline, _with_right_sizes(batch, join))


def _with_right_sizes(batch: Batch, collect: Callable[[Iterator[Stride]], Result]) -> Result:
    """Step through the timeline, and return what ``collect`` makes of the strides.

    The size of a state that starts at zero, which sets its absolute tolerance, is a guess. It
    starts low and grows with the state. If the state stays far below it, the pass is repeated.
    """
    start = np.abs(batch.initial)
    smallest = np.where(start > 0, start, np.inf).min(axis=0)
    size = np.where(start > 0, start, FIRST_SIZE * np.nan_to_num(smallest, posinf=1.0))
    for _ in range(MOST_PASSES):
        stepper = Stepper(batch, size)
        result = collect(stepper.strides())
        found = state_sizes(stepper.final_peak)
        if (found > SMALL * present_size(stepper.final_peak, size)).all():
            break
        size = np.minimum(size, found)
    return result


def _as_solution(timeline: Timeline, steps: Stride) -> Solution:
    """Read Radau nodes from the curves of the marched steps."""
    n_ended = timeline.count_ended(steps.leg, steps.end)
    segment = n_ended.clip(max=len(timeline.span) - 1)
    is_within = (n_ended == segment) & (timeline.leg_of[segment] == steps.leg)
    share_left = (timeline.ends_in_leg[segment] - steps.end) / timeline.span[segment]
    fraction = np.where(is_within, 1 - share_left, 0)
    is_clear = (fraction > ROUND_OFF) & (fraction < 1 - ROUND_OFF)
    inner = np.sort((n_ended + fraction)[is_clear])
    edges = np.union1d(inner[::STEPS_JOINED], np.arange(len(timeline.span) + 1))

    segment = edges[:-1, None].astype(int)
    share_left = segment + 1 - node_positions(edges)
    elapsed = timeline.ends_in_leg[segment] - share_left * timeline.span[segment]
    # Complex numbers sort by their real part first, so these keys sort by leg and then by time.
    keys = steps.leg + 1j * steps.end
    order = np.argsort(keys)
    entries = order[np.searchsorted(keys[order], timeline.leg_of[segment] + 1j * elapsed)]
    nodes = steps.at(entries.ravel(), elapsed.ravel()).T.reshape(*elapsed.shape, -1).copy()
    nodes[1:, 0] = nodes[:-1, -1]
    return Solution(edges, nodes)
