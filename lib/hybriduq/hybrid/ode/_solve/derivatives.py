"""The sensitivities of a solution: its derivatives by initial values, parameters and weights.

Differentiating the Radau equations gives a linear recurrence for the sensitivities s at the end of
each step,

    s[k] = transition[k] s[k - 1] + forcing[k],

where the transition carries earlier changes through step k, and the forcing is what the unknowns
do within it. The result is the exact derivative of the computed solution, and takes no more solves.

The recurrence has a column for each unknown. If few values are wanted of a model with many states
and weights, it is cheaper to run it backwards, with a row for each value. That is the adjoint
method.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from hybriduq.hybrid.ode._solve.capacity import check_slopes
from hybriduq.hybrid.ode._solve.differences import linearize, parameter_steps, parts
from hybriduq.hybrid.ode._solve.radau import LinearSteps, Mesh, Solution
from hybriduq.hybrid.ode._solve.stages import ORIGIN_WEIGHTS, StageSystem, solve_recurrence
from hybriduq.hybrid.ode._solve.switches import Switches, find_switches
from hybriduq.hybrid.ode._solve.timeline import Timeline
from hybriduq.hybrid.ode.definition.user_functions import Values, as_rows
from hybriduq.hybrid.ode.equations import HybridEquations

#: With fewer values than this for each state, and fewer than unknowns, the adjoint is quicker.
FEW_VALUES = 4


@np.errstate(all="ignore")
@torch.inference_mode()
def sensitivities(
    equations: HybridEquations,
    timeline: Timeline,
    p: Values,
    solution: Solution,
    *,
    method: Callable[..., Values],
    names: Sequence[str],
    free_states: np.ndarray,
    scales: dict[str, float],
) -> tuple[np.ndarray, np.ndarray]:
    """Differentiate m quantities at the rows of the tables.

    Parameters
    ----------
    equations
        The model, at given weights.
    timeline
        The experiments.
    p
        The parameters.
    solution
        What `solve` returned for them.
    method
        A method of the equations that returns quantities by name.
    names
        The quantities that are wanted.
    free_states
        The positions of the states whose initial values are estimated.
    scales
        The estimated parameters, each with its usual size.

    Returns
    -------
    by_initial
        Shape ``(n_rows, m, n_free)``. By the initial values of each row's own experiment.
    by_unknowns
        Shape ``(n_rows, m, n_unknowns)``. By the estimated parameters, and then by the weights.
    """
    n_steps, _, n = solution.nodes.shape
    n_free = len(free_states)
    steps = parameter_steps(p, scales)
    network = equations.network
    width = n_free + len(steps) + (len(equations.weights) if network else 0)
    n_values = len(timeline.rows) * len(names)
    check_slopes(timeline, len(names), width)

    # A quantity depends on the unknowns directly, and through the states.
    def quantity(equations: HybridEquations, t: np.ndarray, y: np.ndarray, p: Values) -> np.ndarray:
        return as_rows(method(equations, t, y, p), names, like=y)

    rows = timeline.row_times, solution.at(timeline.rows), timeline.inputs_of_rows() | p
    direct = linearize(quantity, equations, *rows, solution.size, steps)
    slopes = np.zeros((len(timeline.rows), len(names), width))
    slopes[..., n_free : n_free + len(steps)] = direct.by_unknowns[..., : len(steps)]
    by_outputs = direct.by_unknowns[..., len(steps) :]
    if network and by_outputs.any():
        x = _features(equations, *rows)
        slopes[..., n_free + len(steps) :] = network.by_weights(equations.weights, x, by_outputs)

    is_adjoint = n_values < min(width, FEW_VALUES * n)
    n_columns = n + len(steps) + (network.n_outputs if network else 0)
    numbers_per_step = 3 * n * n_columns + n * (n_values if is_adjoint else width)
    spans = parts(n_steps, numbers_per_step)
    sections = (
        _Section(equations, timeline, p, solution, span, free_states, steps)
        for span in (reversed(spans) if is_adjoint else spans)
    )
    add_effects = _add_backwards if is_adjoint else _add_forwards
    add_effects(slopes, direct.by_states, solution.last_steps(timeline.rows), sections)
    return slopes[..., :n_free], slopes[..., n_free:]


class _Section:
    """The recurrence over the S successive steps of ``span``.

    Attributes
    ----------
    transition
        Shape ``(S, n, n)``.
    answer
        Shape ``(S, 3, n, n)``. The derivative of a step's end by each stage's side.
    sides
        Shape ``(S, 3, n, n_parameters + n_outputs)``. The sides' derivatives by the parameters, and
        by the network's outputs at that stage.
    jumps
        Shape ``(S, n, n_free + n_parameters)``. The forcing at a start or a switch.
    x
        Shape ``(S, 3, n_features)``. What the network sees at each stage, if there is one.
    """

    def __init__(
        self,
        equations: HybridEquations,
        timeline: Timeline,
        p: Values,
        solution: Solution,
        span: slice,
        free_states: np.ndarray,
        steps: dict[str, float],
    ) -> None:
        self.equations, self.span, self.n_parameters = equations, span, len(steps)
        mesh = Mesh(timeline, solution.edges[span.start : span.stop + 1])
        nodes = solution.nodes[span]
        n_steps, _, n = nodes.shape
        linear = mesh.linearize(equations, p, nodes, solution.size, steps)
        f = mesh.evaluate(equations, p, nodes).f
        switches = find_switches(equations, p, mesh, nodes, f, solution.size, steps)
        if switches:
            behind = mesh.linearize(equations, p, nodes, solution.size, steps, direction=-1)
            linear = _beside_switches(linear, behind, switches)

        system = StageSystem(linear)
        self.transition, self.answer = system.transition, system.answer.swapaxes(0, 1)
        self.sides = linear.h[:, None, None, None] * linear.f_p
        self.sides[linear.is_event] = ORIGIN_WEIGHTS[:, None, None] * linear.event_p[:, None]
        self.jumps = np.zeros((n_steps, n, len(free_states) + len(steps)))
        is_start = np.isin(mesh.segment, timeline.firsts)
        self.jumps[is_start, :, : len(free_states)] = np.eye(n)[:, free_states]
        if switches:
            at = switches.step
            self.transition[at] += switches.by_states @ self.transition[at]
            self.answer[at] += switches.by_states[:, None] @ self.answer[at]
            self.jumps[at, :, len(free_states) :] = switches.by_parameters

        if equations.network:
            seen = np.where(linear.is_event[:, None, None], nodes[:, :1], nodes)  # before an event
            x = _features(equations, mesh.t, seen.reshape(-1, n).T, mesh.inputs | p)
            self.x = x.reshape(n_steps, 4, -1)[:, 1:]

    def forcing(self) -> np.ndarray:
        """Return the forcing of each step, of shape ``(S, n, width)``."""
        return self._totals(self.jumps, self.answer @ self.sides)

    def total_forcing(self, adjoint: np.ndarray) -> np.ndarray:
        """Return the sum of ``adjoint[k] @ forcing[k]``, without forming the forcing."""
        effects = adjoint[:, None] @ self.answer @ self.sides
        as_one_step = effects.reshape(1, 3 * len(effects), *effects.shape[2:])
        return self._totals((adjoint @ self.jumps).sum(axis=0, keepdims=True), as_one_step)[0]

    def _totals(self, jumps: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Add up the ``effects`` of the stages, which run along their second axis."""
        by_parameters, by_outputs = np.split(effects, [self.n_parameters], axis=-1)
        mechanistic = jumps.copy()
        mechanistic[..., jumps.shape[-1] - self.n_parameters :] += by_parameters.sum(axis=1)
        network = self.equations.network
        if network is None:
            return mechanistic
        x = self.x.reshape(3 * len(self.x), -1)
        of_stages = by_outputs.reshape(len(x), *by_outputs.shape[2:])
        by_weights = network.by_weights(self.equations.weights, x, of_stages)
        by_weights = by_weights.reshape(*effects.shape[:3], -1).sum(axis=1)
        return np.concatenate([mechanistic, by_weights], axis=-1)


def _add_forwards(
    slopes: np.ndarray, by_states: np.ndarray, step_of_row: np.ndarray, sections: Iterator[_Section]
) -> None:
    """Add to ``slopes`` what the unknowns do through the states, by the recurrence itself."""
    carried = np.zeros((by_states.shape[-1], slopes.shape[-1]))
    for section in sections:
        first, stop = section.span.start, section.span.stop
        forcing = section.forcing()
        forcing[0] += section.transition[0] @ carried
        at_ends = solve_recurrence(section.transition, forcing)
        is_here = (step_of_row >= first) & (step_of_row < stop)
        slopes[is_here] += by_states[is_here] @ at_ends[step_of_row[is_here] - first]
        carried = at_ends[-1]


def _add_backwards(
    slopes: np.ndarray, by_states: np.ndarray, step_of_row: np.ndarray, sections: Iterator[_Section]
) -> None:
    """Do the same by the adjoint, which is the values' derivative by the states at a step's end."""
    n = by_states.shape[-1]
    carried = np.zeros(by_states.shape)
    for section in sections:
        first, stop = section.span.start, section.span.stop
        rows = np.flatnonzero(step_of_row >= first)  # these steps cannot change earlier rows
        current = carried[rows]
        adjoint = np.empty((stop - first, *current.shape))
        for k in reversed(range(stop - first)):
            is_read = step_of_row[rows] == first + k
            current[is_read] = by_states[rows[is_read]]
            adjoint[k] = current
            current = (current.reshape(-1, n) @ section.transition[k]).reshape(current.shape)
        carried[rows] = current
        total = section.total_forcing(adjoint.reshape(len(adjoint), -1, n))
        slopes[rows] += total.reshape(len(rows), *slopes.shape[1:])


def _features(equations: HybridEquations, t: np.ndarray, y: np.ndarray, p: Values) -> np.ndarray:
    return equations.features(t, equations.physical(y), p)


def _beside_switches(ahead: LinearSteps, behind: LinearSteps, switches: Switches) -> LinearSteps:
    """Return derivatives that leave the switches out, since those are counted apart.

    Steps are very short at a switch, so a forward difference at one of their nodes may reach across
    it. The backward difference then does not, and is far smaller.
    """

    def smaller(forward: np.ndarray, backward: np.ndarray, effects: np.ndarray) -> np.ndarray:
        moves_switch = np.zeros(forward.shape[-1], bool)
        moves_switch[: effects.shape[-1]] = effects.any(axis=(0, 1))
        return np.where(moves_switch & (np.abs(backward) < np.abs(forward)), backward, forward)

    f_y = smaller(ahead.f_y, behind.f_y, switches.by_states)
    return replace(ahead, f_y=f_y, f_p=smaller(ahead.f_p, behind.f_p, switches.by_parameters))
