"""The sensitivities of a solution: its derivatives by initial values, parameters and weights.

Differentiating the Radau equations gives a linear recurrence for the sensitivities s at the end of
each step,

    s[k] = transition[k] s[k - 1] + forcing[k],

where the transition carries earlier changes through step k, and the forcing is what the unknowns
do within it. The result is the exact derivative of the computed solution, and takes no more solves.

The recurrence has a column for each unknown. If few values are wanted of a model with many states
and weights, it is cheaper to run it backwards, with a row for each value. That is the adjoint
method.

A network's weights act only through its outputs. So the equations are differentiated by those few
outputs, and a `ChainRule` leads on to the weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from hybriduq.hybrid.ode._solve.capacity import check_slopes
from hybriduq.hybrid.ode._solve.differences import linearize, parameter_steps, parts
from hybriduq.hybrid.ode._solve.radau import LinearSteps, Mesh, Solution
from hybriduq.hybrid.ode._solve.stages import ORIGIN_WEIGHTS, StageSystem, solve_recurrence
from hybriduq.hybrid.ode._solve.switches import Switches, find_switches
from hybriduq.hybrid.ode._solve.timeline import Timeline
from hybriduq.hybrid.ode.definition.user_functions import Values, as_rows, select_points
from hybriduq.hybrid.ode.equations import HybridEquations

#: Takes some points (t, y, p), and derivatives ``(n_points, m, n_parameters + n_outputs)`` by the
#: parameters and the network's outputs there. Returns those by the weights, ``(n_points, m, K)``.
ChainRule = Callable[[np.ndarray, np.ndarray, Values, np.ndarray], np.ndarray]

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
    names: Sequence[str],
    free_states: np.ndarray,
    scales: dict[str, float],
    method: Callable[..., Values] = HybridEquations.observed,
    chain_rule: ChainRule | None = None,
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
    names
        The quantities that are wanted.
    free_states
        The positions of the states whose initial values are estimated.
    scales
        The estimated parameters, each with its usual size.
    method
        A method of the equations that returns the quantities by name.
    chain_rule
        Leads to other weights than the network's, such as the coefficients of functions that are
        added to a term.

    Returns
    -------
    by_initial
        Shape ``(n_rows, m, n_free)``. By the initial values of each row's own experiment.
    by_unknowns
        Shape ``(n_rows, m, n_unknowns)``. By the estimated parameters, and then by the weights.
    """
    n_steps, _, n = solution.nodes.shape
    n_free, steps = len(free_states), parameter_steps(p, scales)
    n_mechanistic = n_free + len(steps)
    n_moved = len(steps) + (equations.network.n_outputs if equations.network else 0)
    if chain_rule is None and equations.network:
        chain_rule = partial(_through_network, equations)

    t, y, p_rows = timeline.row_times, solution.at(timeline.rows), timeline.inputs_of_rows() | p
    width, n_values = n_mechanistic, len(t) * len(names)
    if chain_rule:  # one point shows how many weights there are
        first_row = t[:1], y[:, :1], select_points(p_rows, slice(1))
        width += chain_rule(*first_row, np.zeros((1, 1, n_moved))).shape[-1]
    check_slopes(timeline, len(names), width)

    # A quantity depends on the unknowns directly, and through the states.
    def quantity(equations: HybridEquations, t: np.ndarray, y: np.ndarray, p: Values) -> np.ndarray:
        return as_rows(method(equations, t, y, p), names, like=y)

    direct = linearize(quantity, equations, t, y, p_rows, solution.size, steps)
    slopes = np.zeros((len(t), len(names), width))
    slopes[..., n_free:n_mechanistic] = direct.by_unknowns[..., : len(steps)]
    if chain_rule and direct.by_unknowns.any():
        slopes[..., n_mechanistic:] = chain_rule(t, y, p_rows, direct.by_unknowns)

    is_adjoint = n_values < min(width, FEW_VALUES * n)
    numbers_per_step = 3 * n * (n + n_moved) + n * (n_values if is_adjoint else width)
    spans = parts(n_steps, numbers_per_step)
    sections = (
        _Section(equations, timeline, p, solution, span, free_states, steps, chain_rule)
        for span in (reversed(spans) if is_adjoint else spans)
    )
    add_effects = _add_backwards if is_adjoint else _add_forwards
    add_effects(slopes, direct.by_states, solution.last_steps(timeline.rows), sections)
    return slopes[..., :n_free], slopes[..., n_free:]


def _through_network(
    equations: HybridEquations, t: np.ndarray, y: np.ndarray, p: Values, slopes: np.ndarray
) -> np.ndarray:
    """Apply the `ChainRule` of the equations' own network."""
    network = equations.network
    assert network is not None
    x = equations.features(t, equations.physical(y), p)
    return network.by_weights(equations.weights, x, slopes[..., -network.n_outputs :])


class _Section:
    """The recurrence over the S successive steps of ``span``.

    Attributes
    ----------
    transition
        Shape ``(S, n, n)``.
    by_initial
        Shape ``(S, n, n_free)``. The forcing by the initial values, at an experiment's start.
    by_stage
        Shape ``(S, 3, n, n_parameters + n_outputs)``. The derivative of a step's end by the
        parameters and the network's outputs, if those change at one of its stages alone.
    stages
        The 3 S points (t, y, p) of those stages.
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
        chain_rule: ChainRule | None,
    ) -> None:
        self.span, self.n_parameters, self.chain_rule = span, len(steps), chain_rule
        mesh = Mesh(timeline, solution.edges[span.start : span.stop + 1])
        nodes = solution.nodes[span]
        n_steps, _, n = nodes.shape
        linear = mesh.linearize(equations, p, nodes, solution.size, steps)
        f = mesh.evaluate(equations, p, nodes).f
        switches = find_switches(equations, p, mesh, nodes, f, solution.size, steps)
        if switches:
            behind = mesh.linearize(equations, p, nodes, solution.size, steps, direction=-1)
            linear = _beside_switches(linear, behind, switches)

        # The unknowns enter the right-hand sides of the stage equations through f, or through y₀.
        system = StageSystem(linear)
        right_sides = linear.h[:, None, None, None] * linear.f_p
        right_sides[linear.is_event] = ORIGIN_WEIGHTS[:, None, None] * linear.event_p[:, None]
        self.transition = system.transition
        self.by_stage = system.end_by_sides.swapaxes(0, 1) @ right_sides
        self.by_initial = np.zeros((n_steps, n, len(free_states)))
        self.by_initial[np.isin(mesh.segment, timeline.firsts)] = np.eye(n)[:, free_states]
        if switches:  # their steps are so short that a switch counts as being at the end
            at = switches.step
            self.transition[at] += switches.by_states @ self.transition[at]
            self.by_stage[at] += switches.by_states[:, None] @ self.by_stage[at]
            self.by_stage[at, -1] += switches.by_unknowns

        seen = np.where(linear.is_event[:, None, None], nodes[:, :1], nodes)  # before an event
        self.stages = mesh.points(p, seen, first_node=1)

    def forcing(self) -> np.ndarray:
        """Return the forcing of each step, of shape ``(S, n, width)``."""
        return self._totals(self.by_initial, self.by_stage)

    def total_forcing(self, adjoint: np.ndarray) -> np.ndarray:
        """Return the sum of ``adjoint[k] @ forcing[k]``, without forming the forcing."""
        by_initial = (adjoint @ self.by_initial).sum(axis=0, keepdims=True)
        by_stage = adjoint[:, None] @ self.by_stage
        as_one_step = by_stage.reshape(1, 3 * len(by_stage), *by_stage.shape[2:])
        return self._totals(by_initial, as_one_step)[0]

    def _totals(self, by_initial: np.ndarray, by_stage: np.ndarray) -> np.ndarray:
        """Add up the effects of the stages, which run along the second axis of ``by_stage``."""
        columns = [by_initial, by_stage[..., : self.n_parameters].sum(axis=1)]
        if self.chain_rule:
            by_weights = self.chain_rule(*self.stages, by_stage.reshape(-1, *by_stage.shape[2:]))
            columns.append(by_weights.reshape(*by_stage.shape[:3], -1).sum(axis=1))
        return np.concatenate(columns, axis=-1)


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


def _beside_switches(ahead: LinearSteps, behind: LinearSteps, switches: Switches) -> LinearSteps:
    """Return derivatives that leave the switches out, since those are counted apart.

    Steps are very short at a switch, so a forward difference at one of their nodes may reach across
    it. The backward difference then does not, and is far smaller.
    """

    def smaller(forward: np.ndarray, backward: np.ndarray, effects: np.ndarray) -> np.ndarray:
        moves_switch = effects.any(axis=(0, 1))
        return np.where(moves_switch & (np.abs(backward) < np.abs(forward)), backward, forward)

    f_y = smaller(ahead.f_y, behind.f_y, switches.by_states)
    return replace(ahead, f_y=f_y, f_p=smaller(ahead.f_p, behind.f_p, switches.by_unknowns))
