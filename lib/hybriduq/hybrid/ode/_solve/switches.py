"""Sensitivities across a jump in the equations, such as a lag time or a threshold.

On either side of a switch, the derivatives of ``rhs`` know nothing of it. Yet a change that delays
it by dτ moves the states by (f before - f after) dτ. Here the switches are found, and dτ measured.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hybriduq.hybrid.ode._solve.differences import STEP
from hybriduq.hybrid.ode._solve.radau import Mesh
from hybriduq.hybrid.ode._solve.safeguards import SMALL, trial_rates
from hybriduq.hybrid.ode.definition.user_functions import Values, select_points
from hybriduq.hybrid.ode.equations import HybridEquations

SUDDEN = 0.95  # a jump is suspected if this share of f's change in a step lies between two nodes
NEGLIGIBLE = 1e-4  # unless it would move the state by less than this share in the whole experiment
MARGIN = 1e-3  # of the experiment's duration: how far beyond its step a switch is looked for
SECTIONS = 16  # each round narrows a switch's time to one of this many sections
ROUNDS = 6
BOLDER = 100  # times the usual difference step, so that the delay is well above the resolution


class Suspects(NamedTuple):
    """For each apparent jump in f: its step, the node before it, its state and its sign."""

    step: np.ndarray
    node: np.ndarray
    state: np.ndarray
    sign: np.ndarray


@dataclass(frozen=True)
class Switches:
    """How C switches move the states.

    Attributes
    ----------
    step
        Shape ``(C,)``. The step in which each switch lies.
    by_states
        Shape ``(C, n, n)``. The move for each unit of change in a state before the switch.
    by_unknowns
        Shape ``(C, n, n_unknowns)``. The same for each estimated parameter, and then for each of
        the network's outputs.
    """

    step: np.ndarray
    by_states: np.ndarray
    by_unknowns: np.ndarray


def find_switches(
    equations: HybridEquations,
    p: Values,
    mesh: Mesh,
    nodes: np.ndarray,
    f: np.ndarray,
    size: np.ndarray,
    steps: dict[str, float],
) -> Switches | None:
    """Return the switches whose times depend on the states or the unknowns, if there are any.

    ``nodes`` and ``f`` hold the states and their derivatives, of shape ``(S, 4, n)``. ``size`` has
    the states' magnitudes, and ``steps`` the difference steps of the estimated parameters.
    """
    n = len(size)
    suspects = _suspects(mesh, f, size)
    if len(suspects.step):
        # Most suspects are only steep slopes. They are sorted out before the costly part.
        _, jump = _locate(equations, p, mesh, nodes, f, suspects, np.zeros((n, 1, 1)), [])
        suspects = Suspects(*(field[jump.any(axis=0)] for field in suspects))
    if not len(suspects.step):
        return None

    # Each switch is timed once as it is, and once with each state, parameter or output moved.
    y = nodes[suspects.step, suspects.node].T
    n_outputs = equations.network.n_outputs if equations.network else 0
    increments = np.empty((n + len(steps) + n_outputs, len(suspects.step)))
    increments[:n] = BOLDER * STEP * np.maximum(np.abs(y), SMALL * size)
    increments[n:].T[:] = BOLDER * np.array([*steps.values(), *[STEP] * n_outputs])
    moves = np.eye(1 + len(increments))[1:, :, None] * increments[:, None]
    delays, jump = _locate(equations, p, mesh, nodes, f, suspects, moves, list(steps))

    delay_per_unit = (delays[1:] - delays[0]) / increments
    effects = -jump.T[:, :, None] * delay_per_unit.T[:, None, :]
    return Switches(suspects.step, effects[..., :n], effects[..., n:]) if effects.any() else None


def _locate(
    equations: HybridEquations,
    p: Values,
    mesh: Mesh,
    nodes: np.ndarray,
    f: np.ndarray,
    suspects: Suspects,
    moves: np.ndarray,
    parameters: list[str],
) -> tuple[np.ndarray, np.ndarray]:
    """Narrow down the times of C suspects, in several copies.

    The rows of ``moves`` have shape ``(n_copies, C)``. They are added to the states, then to the
    ``parameters``, and any further ones to the network's outputs. The arrays below have an axis for
    the copies, one for the suspects, and one for the times tried.

    Returns
    -------
    delays
        Shape ``(n_copies, C)``. The time from the suspect's node to the switch.
    jump
        Shape ``(n, C)``. The jump of f in the first copy; zero where f proves to be continuous.
    """
    step, node, state, sign = suspects
    n, n_copies = nodes.shape[-1], moves.shape[1]
    y, slope = nodes[step, node].T, f[step, node].T  # (n, C)
    shape = (n_copies, len(step), SECTIONS + 1)
    point_of_trial = np.broadcast_to((4 * step + node)[:, None], shape).ravel()
    p_trials = select_points(mesh.inputs, point_of_trial) | p
    by_trial = moves[n:].repeat(SECTIONS + 1, axis=-1).reshape(-1, len(point_of_trial))
    of_parameters, of_outputs = np.split(by_trial, [len(parameters)])
    p_trials |= {name: p[name] + move for name, move in zip(parameters, of_parameters, strict=True)}
    if len(of_outputs):
        equations = replace(equations, output_shift=of_outputs)

    is_within_step = node < 3
    reach = mesh.h[step] * is_within_step + MARGIN * mesh.timeline.durations[mesh.segment[step]]
    earliest = np.tile(-reach, (n_copies, 1))
    width = 2 * reach
    each = np.arange(len(step))
    height = np.zeros(len(step))
    for _ in range(ROUNDS):
        width = width / SECTIONS
        delays = earliest[..., None] + width[:, None] * np.arange(SECTIONS + 1)
        t_trials = mesh.t[point_of_trial] + delays.ravel()
        y_trials = y[:, None, :, None] + slope[:, None, :, None] * delays + moves[:n, ..., None]
        rates = trial_rates(equations, t_trials, y_trials.reshape(n, -1), p_trials)
        changes = np.nan_to_num(np.diff(rates.reshape(n, *shape)))
        # The sign tells the two edges of a short pulse apart.
        section = (sign[:, None, None] * changes[state, :, each]).argmax(axis=-1).T
        earliest = earliest + section * width
        jump = changes[:, 0, each, section[0]]  # (n, C)
        # A true jump keeps its height as the sections shrink, and a steep slope does not.
        previous, height = height, np.abs(jump[state, each])
        is_real = height > previous / 2
        if not is_real.any():
            break
    return earliest, jump * is_real


def _suspects(mesh: Mesh, f: np.ndarray, size: np.ndarray) -> Suspects:
    """Return the apparent jumps in f, at most one in each step."""
    following = mesh.segment[1:]
    runs_on = (following == mesh.segment[:-1]) | ~mesh.timeline.is_corner[following]
    changes = np.zeros(f.shape)  # from each node to the next
    changes[:, :-1] = np.diff(f, axis=1)
    changes[:-1, -1] = (f[1:, 0] - f[:-1, -1]) * runs_on[:, None]
    heights = np.abs(changes)
    usual_rate = size.T / mesh.timeline.durations[mesh.segment, None, None]
    least = SUDDEN * heights.sum(axis=1, keepdims=True) + NEGLIGIBLE * usual_rate
    step, node, state = np.nonzero(heights > least)
    step, first = np.unique(step, return_index=True)
    node, state = node[first], state[first]
    return Suspects(step, node, state, np.sign(changes[step, node, state]))
