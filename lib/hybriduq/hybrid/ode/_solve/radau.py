"""The three-stage Radau IIA method (order 5, L-stable), written for all steps at once.

A step of length h has four nodes: its start y₀, and three stages Y₁, Y₂ and Y₃, of which the last
is its end. The stages solve

    Yᵢ = y₀ + h Σⱼ Aᵢⱼ f(Yⱼ),

which says that the cubic through the four nodes has the slope f at each stage (Hairer and Wanner).
A jump of the timeline is a step with h = 0, in which the states after the jump take y₀'s place.

S is the number of steps, and n the number of states.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hybriduq.hybrid.ode._solve.differences import linearize
from hybriduq.hybrid.ode._solve.safeguards import state_sizes, trial_rates
from hybriduq.hybrid.ode._solve.timeline import Timeline
from hybriduq.hybrid.ode.definition.user_functions import Values, select_points
from hybriduq.hybrid.ode.equations import HybridEquations

#: The nodes, as fractions of a step.
NODES = np.array([0, (4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1])
POWERS = np.arange(1, 4)
#: Maps the stages' rises Yᵢ - y₀ to the coefficients of the cubic's three powers.
CUBIC = np.linalg.inv(NODES[1:, None] ** POWERS)
#: The matrix A. Its inverse maps the rises to the cubic's slopes at the stages.
BUTCHER = np.linalg.inv((POWERS * NODES[1:, None] ** (POWERS - 1)) @ CUBIC)
#: The equations are evaluated this far inside a step, so that a switch in rhs at the time of a row
#: falls between two steps.
INSIDE = 1e-9


@dataclass(frozen=True)
class Solution:
    """The states along a timeline.

    Attributes
    ----------
    edges
        Shape ``(S + 1,)``. The positions at which the steps begin and end.
    nodes
        Shape ``(S, 4, n)``. The states at each step's nodes.
    n_scanned
        The number of times at which a solve nearby has to scan ``rhs`` for pulses.
    """

    edges: np.ndarray
    nodes: np.ndarray
    n_scanned: int = 0

    @property
    def ends(self) -> np.ndarray:
        """The states at the end of each step, of shape ``(S, n)``."""
        return self.nodes[:, -1]

    @cached_property
    def size(self) -> np.ndarray:
        """Each state's magnitude, of shape ``(n, 1)``."""
        return state_sizes(np.abs(self.ends).max(axis=0))[:, None]

    def last_steps(self, segments: np.ndarray) -> np.ndarray:
        """Return the step that ends each of the segments."""
        return np.searchsorted(self.edges, segments + 1) - 1

    def at(self, segments: np.ndarray) -> np.ndarray:
        """Return the states at the end of the segments, of shape ``(n, n_segments)``."""
        return self.ends[self.last_steps(segments)].T

    def on(self, edges: np.ndarray) -> "Solution":
        """Interpolate onto other steps, along each step's cubic."""
        positions = node_positions(edges)
        step = np.clip(np.searchsorted(self.edges, positions) - 1, 0, len(self.nodes) - 1)
        fraction = (positions - self.edges[step]) / np.diff(self.edges)[step]
        weights = fraction[..., None, None] ** POWERS @ CUBIC
        start, stages = np.split(self.nodes[step], [1], axis=-2)
        return Solution(edges, (start + weights @ (stages - start))[..., 0, :])


def node_positions(edges: np.ndarray) -> np.ndarray:
    """Return the position of each node on the timeline, of shape ``(S, 4)``."""
    positions = edges[:-1, None] + np.diff(edges)[:, None] * NODES
    positions[:, -1] = edges[1:]  # exactly, whatever the round-off
    return positions


@dataclass(frozen=True)
class RadauSteps:
    """The equations of S steps, evaluated at given nodes.

    Attributes
    ----------
    h
        Shape ``(S,)``. The steps' lengths in time.
    f
        Shape ``(S, 4, n)``. dy/dt at the nodes; zero in a jump.
    origin
        Shape ``(S, n)``. y₀: the states at the step's start, after any jump.
    """

    h: np.ndarray
    f: np.ndarray
    origin: np.ndarray

    def defect(self, nodes: np.ndarray) -> np.ndarray:
        """Return by how much the nodes miss the stage equations, of shape ``(S, 3, n)``."""
        rises = self.h[:, None, None] * (BUTCHER @ self.f[:, 1:])
        return self.origin[:, None] + rises - nodes[:, 1:]


@dataclass(frozen=True)
class LinearSteps(RadauSteps):
    """The same with its derivatives. In E of the steps, the user's ``on_event`` gives y₀.

    Attributes
    ----------
    f_y
        Shape ``(S, 4, n, n)``, or ``(S, 3, n, n)`` for the stages alone. The derivatives of f by
        the states.
    f_p
        Likewise those by the unknowns: the parameters, and the network's outputs.
    is_event
        Shape ``(S,)``. Marks those E steps.
    event_y
        Shape ``(E, n, n)``. The derivatives of their y₀ by the states before the event.
    event_p
        Shape ``(E, n, n_unknowns)``. Those by the parameters and the network's outputs.
    kept
        Shape ``(S, n)``. In the other steps, the derivative of each state's y₀ by its value before.
    """

    f_y: np.ndarray
    f_p: np.ndarray
    is_event: np.ndarray
    event_y: np.ndarray
    event_p: np.ndarray
    kept: np.ndarray


class Mesh:
    """The steps between given edges, with the times and the inputs at their nodes.

    Attributes
    ----------
    segment
        Shape ``(S,)``. The segment in which each step lies.
    h
        Shape ``(S,)``. The steps' lengths in time.
    is_jump
        Shape ``(S,)``. Which steps take no time.
    is_event
        Shape ``(S,)``. Which of the jumps the user's ``on_event`` makes.
    t
        Shape ``(4 S,)``. The nodes' times.
    inputs
        The inputs by name, each of shape ``(4 S,)``.
    """

    def __init__(self, timeline: Timeline, edges: np.ndarray) -> None:
        self.timeline = timeline
        self.segment = edges[:-1].astype(int)
        span = timeline.span[self.segment]
        self.h = np.diff(edges) * span
        self.is_jump = span == 0
        self.is_event = timeline.calls_on_event[self.segment]
        before_step = (edges[:-1] - self.segment) * span
        elapsed = before_step[:, None] + self.h[:, None] * NODES.clip(INSIDE, 1 - INSIDE)
        self.t = (timeline.start[self.segment, None] + elapsed).ravel()
        self.inputs = timeline.inputs_at(self.segment.repeat(len(NODES)), elapsed.ravel())

    def points(
        self, p: Values, nodes: np.ndarray, first_node: int
    ) -> tuple[np.ndarray, np.ndarray, Values]:
        """Return the (t, y, p) of each step's nodes, from the ``first_node`` on."""
        n_steps, _, n = nodes.shape
        chosen = np.arange(4 * n_steps).reshape(n_steps, 4)[:, first_node:].ravel()
        y = nodes.reshape(-1, n)[chosen].T
        return self.t[chosen], y, select_points(self.inputs, chosen) | p

    def evaluate(self, equations: HybridEquations, p: Values, nodes: np.ndarray) -> RadauSteps:
        """Evaluate the equations at ``nodes``."""
        y = nodes.reshape(-1, nodes.shape[-1]).T
        f = trial_rates(equations, self.t, y, self.inputs | p).T.reshape(nodes.shape)
        f[self.is_jump] = 0
        origin = self._origin(equations, nodes)
        if self.is_event.any():
            origin[self.is_event] = equations.after_event(*self._events(p, nodes)).T
        return RadauSteps(self.h, f, origin)

    def linearize(
        self,
        equations: HybridEquations,
        p: Values,
        nodes: np.ndarray,
        size: np.ndarray,
        steps: dict[str, float] | None = None,
        direction: int = 1,
    ) -> LinearSteps:
        """Linearise about ``nodes``. The other arguments are those of `differences.linearize`.

        Sensitivities, which give ``steps``, need the three stages alone. So the start is left out.
        """
        n_steps, _, n = nodes.shape
        points = self.points(p, nodes, first_node=0 if steps is None else 1)
        rates = linearize(trial_rates, equations, *points, size, steps, direction)
        f = rates.values.reshape(n_steps, -1, n)
        f_y = rates.by_states.reshape(*f.shape, n)
        f_p = rates.by_unknowns.reshape(*f.shape, rates.by_unknowns.shape[-1])
        f[self.is_jump] = f_y[self.is_jump] = f_p[self.is_jump] = 0

        origin = self._origin(equations, nodes)
        is_raised = nodes[:, 0] != equations.physical(nodes[:, 0].T).T
        kept = self.timeline.keep[self.segment] * ~is_raised
        event_y, event_p = f_y[:0, 0], f_p[:0, 0]
        if self.is_event.any():
            events = self._events(p, nodes)
            after = linearize(HybridEquations.after_event, equations, *events, size, steps)
            origin[self.is_event] = after.values
            event_y, event_p = after.by_states, after.by_unknowns
        return LinearSteps(self.h, f, origin, f_y, f_p, self.is_event, event_y, event_p, kept)

    def _origin(self, equations: HybridEquations, nodes: np.ndarray) -> np.ndarray:
        # A positive state may sink below zero within a step; the next one starts it from zero.
        start = equations.physical(nodes[:, 0].T).T
        return self.timeline.keep[self.segment] * start + self.timeline.add[self.segment]

    def _events(self, p: Values, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, Values]:
        """Return the (t, y, p) with which ``on_event`` is called."""
        timeline, segment = self.timeline, self.segment[self.is_event]
        return timeline.start[segment], nodes[self.is_event, 0].T, timeline.event_at(segment) | p
