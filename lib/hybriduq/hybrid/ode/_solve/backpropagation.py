"""Solving through torchdiffeq, so that gradients flow back through every step."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torchdiffeq import odeint

from hybriduq.hybrid.ode._solve.pulses import find_turns
from hybriduq.hybrid.ode._solve.safeguards import SimulationError
from hybriduq.hybrid.ode._solve.timeline import Timeline
from hybriduq.hybrid.ode.definition.user_functions import Values
from hybriduq.hybrid.ode.equations import HybridEquations

GRADIENT_TOLERANCE = 1e-5  # Adam's own steps are far coarser than this
MOST_STEPS = 500  # between two rows; a system that needs more is stiff
FIRST_STEP = 1 / 8  # of the experiment's duration
CUSHION = 1e-7  # of its size: a positive state comes to rest this far below zero


def solve_with_gradients(
    equations: HybridEquations,
    timeline: Timeline,
    p: Values,
    initial: torch.Tensor,
    size: np.ndarray,
) -> torch.Tensor:
    """Return the states at the rows, of shape ``(n_states, n_rows)``.

    ``initial`` has shape ``(n_experiments, n_states)``, and the states' magnitudes ``size`` have
    ``(n_states, 1)``. The method is explicit, so a stiff system raises `SimulationError`.
    """
    spec = equations.spec

    def rates(first: int, elapsed: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        inputs = timeline.inputs_at(first, elapsed.item())
        f = equations.derivatives(timeline.start[first] + elapsed, y, inputs | p)
        if not spec.has_floor:
            return f
        # The drain of a positive state fades out smoothly, so that it has a gradient.
        brake = (1 + y / torch.from_numpy(CUSHION * size)).clip(0, 1)
        return torch.where(torch.from_numpy(spec.stops_at_zero) & (f < 0), f * brake, f)

    numbers = {
        name: torch.as_tensor(value, dtype=torch.float64).item() for name, value in p.items()
    }
    experiments = np.arange(len(initial))
    turns = find_turns(spec, timeline, numbers, initial.numpy(force=True).T, experiments)

    at_ends: list[torch.Tensor] = []  # of each segment
    for first, stop in pairwise([*timeline.leg_firsts, len(timeline.span)]):
        experiment = timeline.experiment_of(first)
        if first in timeline.firsts:
            at_ends.append(initial[experiment, :, None])  # a batch of one
        elif timeline.span[first] == 0:
            at_ends.append(timeline.after_jump(equations, first, at_ends[-1], p))
        else:
            times = torch.from_numpy(np.append(0, np.cumsum(timeline.span[first:stop])))
            stops = torch.from_numpy(turns.times[:, experiment] - timeline.start[first])
            options = {
                "max_num_steps": MOST_STEPS,
                "first_step": min(times[-1], FIRST_STEP * timeline.durations[first]),
                "step_t": torch.cat([stops[(stops > 0) & (stops < times[-1])], times[-1:]]),
            }
            try:
                states = odeint(
                    partial(rates, first),
                    at_ends[-1],
                    times,
                    rtol=GRADIENT_TOLERANCE,
                    atol=torch.from_numpy(GRADIENT_TOLERANCE * size),
                    options=options,
                )
            except AssertionError as error:  # torchdiffeq's way to report a failure
                raise SimulationError(
                    "Adam's explicit solver cannot go on: the solution blows up, or the system is "
                    "stiff. Use optimizer='lm'."
                ) from error
            at_ends.extend(states[1:])
    return torch.stack(at_ends)[timeline.rows, :, 0].T
