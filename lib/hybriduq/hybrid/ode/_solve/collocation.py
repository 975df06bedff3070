"""One solution, by Newton's method over all time steps at once.

A call of the user's equations costs about the same for one point as for a thousand, so a solver
that marches pays for every step. Here the Radau equations of all the steps form one system. From
the previous iterate of a fit, Newton's method solves it in two to four calls, however long the
record. Steps are split until Hairer and Wanner's embedded error estimate meets the tolerance. Where
Newton's method fails, a marching solver gives it a better start.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from hybriduq.hybrid.ode._solve.capacity import MOST_KEPT_ENTRIES, MOST_NEWTON_ENTRIES
from hybriduq.hybrid.ode._solve.marching import march
from hybriduq.hybrid.ode._solve.pulses import FULL_SCAN, find_turns
from hybriduq.hybrid.ode._solve.radau import BUTCHER, CUBIC, LinearSteps, Mesh, RadauSteps, Solution
from hybriduq.hybrid.ode._solve.safeguards import SMALL, SimulationError
from hybriduq.hybrid.ode._solve.stages import StageSystem
from hybriduq.hybrid.ode._solve.timeline import Timeline
from hybriduq.hybrid.ode.definition.user_functions import Values
from hybriduq.hybrid.ode.equations import HybridEquations

#: The default relative tolerance of the third-order estimate. The solution is far closer.
TOLERANCE = 1e-6
#: The real eigenvalue of the Butcher matrix, which weights the error estimate.
GAMMA = float(np.linalg.eigvals(BUTCHER).real.max())

# When to give up. The work is the number of steps, summed over the linearisations.
MOST_LINEARISATIONS = 30
MOST_ITERATIONS = 300
MOST_WORK = 200  # times the steps of the first mesh
SPARE_STEPS = 200  # counted as part of the first mesh, so that a small one has room to grow

# Newton's steps.
SOLVED = 1e-3  # tolerances; a total defect, or a change to come, that is not worth another step
LEAST_SEED = 1e-9  # of a state's size: the smallest initial value that is resolved in full
NEGATIVE = 1e-6  # of a state's size: a guess further below zero shows that it may change sign
NEAR_ZERO = 1e-5  # of a state's size: from here it may cross zero
LEAST_REMAINDER = 0.03  # before that, one iteration leaves at least this share of it
LEFTOVER_DRAIN = 0.1  # a drain of which less would be left at zero counts as one of first order

# A linearisation is used again for as long as the changes shrink quickly.
SLOWEST_RATE = 0.2  # of each change to the one before
SMALL_CHANGE = 0.1  # relative; after a larger one it is not worth trying,
MANY_STATES = 30  # except with so many states that trying costs next to nothing

# Splitting the time steps.
UNSETTLED = 0.01  # a relative change of the nodes that makes their error estimate unreliable
LOOK_EVERY = 4  # linearisations between estimates while they are unreliable
FIRST_UNSETTLED = 8  # steps that may be split then; later ones only echo the trouble before them
SPLIT_FROM = 0.5  # tolerances; a step that barely passes would fail on the next iteration
SAFETY = 1.4  # times the pieces that the estimate calls for
MOST_PIECES = 8

# The first guess.
LEAST_STEPS = 12  # in an experiment, so that a solver at rest notices a change in rhs
MARCHING_ACCURACY = 3  # times that of the tolerance


@dataclass(frozen=True, kw_only=True)
class _Reusable(Solution):
    """A solution with the linearisation that found it, which may serve for a solve nearby too."""

    system: StageSystem


@np.errstate(all="ignore")
@torch.inference_mode()
def solve(
    equations: HybridEquations,
    timeline: Timeline,
    p: Values,
    initial: np.ndarray,
    *,
    tolerance: float = TOLERANCE,
    guess: Solution | None = None,
    most_marching_steps: float = np.inf,
) -> Solution:
    """Solve the equations along a timeline.

    Parameters
    ----------
    equations
        The model, at given weights.
    timeline
        The experiments.
    p
        The parameters.
    initial
        Shape ``(n_experiments, n_states)``.
    tolerance
        The relative error that a step may make.
    guess
        A similar solution on the same timeline. Without one, the states start as constants.
    most_marching_steps
        The limit on marching if Newton's method fails. Zero gives up at once.
    """
    timeline = timeline.starting_from(initial)
    n_scanned = guess.n_scanned if guess else FULL_SCAN
    turns = find_turns(equations.spec, timeline, p, initial.T, np.arange(len(initial)), n_scanned)
    n_scanned = max(turns.n_needed, guess.n_scanned if guess else 0)

    def improved(start: Solution) -> Solution | None:
        if len(turns.times):
            start = start.on(np.union1d(start.edges, timeline.positions_at(turns.times)))
        return _Newton(equations, timeline, p, start, tolerance).converge()

    solution = improved(guess or _at_rest(timeline))
    if solution is None:
        if not most_marching_steps:
            raise SimulationError("Newton's method does not converge from this guess.")
        finer = tolerance / MARCHING_ACCURACY
        marched = march(equations, timeline, p, initial, turns.times, finer, most_marching_steps)
        solution = improved(marched) or marched

    # A guess shows that this is one of many solves, so a costly linearisation is worth keeping.
    n_steps, _, n = solution.nodes.shape
    if guess and n >= MANY_STATES and n_steps * n**2 <= MOST_KEPT_ENTRIES:
        return replace(solution, n_scanned=n_scanned)
    return Solution(solution.edges, solution.nodes, n_scanned)


def _at_rest(timeline: Timeline) -> Solution:
    """Return states that stay at their initial values, on the coarsest mesh."""
    share = np.nan_to_num(timeline.span / timeline.durations)
    pieces = np.ceil(share * LEAST_STEPS).clip(min=1)
    edges = _split(np.arange(len(share) + 1), pieces)
    initial = timeline.add[timeline.firsts][timeline.experiment_of(edges[:-1])]
    nodes = initial[:, None].repeat(4, axis=1)
    nodes[1:, 0] = nodes[:-1, -1]
    return Solution(edges, nodes)


def _count_pieces(errors: np.ndarray) -> np.ndarray:
    """Return into how many pieces to cut each step, given its error in tolerances."""
    needed = np.ceil(SAFETY * errors ** (1 / 4))  # the estimate falls with h⁴
    return np.where(errors > SPLIT_FROM, needed.clip(2, MOST_PIECES), 1)


def _split(edges: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """Return the edges after cutting each step into its number of equal pieces."""
    marks = np.append(0, np.cumsum(pieces))
    return np.unique(np.interp(np.arange(marks[-1] + 1), marks, edges))


class _Change(NamedTuple):
    """What one of Newton's iterations asks of the nodes.

    Attributes
    ----------
    steps
        The equations, evaluated at the nodes before the change.
    of_nodes
        Shape ``(S, 4, n)``. The change that would solve them if they were linear.
    allowed
        Shape ``(S, 1, n)``. The error that each state may have in each step.
    by_step
        Shape ``(S,)``. Each step's largest change, in units of that error.
    """

    steps: RadauSteps
    of_nodes: np.ndarray
    allowed: np.ndarray
    by_step: np.ndarray


class _Newton:
    """Newton's method from the guess ``start``, on a mesh that is refined on the way.

    Attributes
    ----------
    solution
        The present iterate.
    system
        The linearisation in use, which may be an earlier iterate's. None calls for a fresh one.
    last_change
        The size of the last change, in units of the allowed error.
    held_back
        The part of that change which was not made.
    """

    def __init__(
        self,
        equations: HybridEquations,
        timeline: Timeline,
        p: Values,
        start: Solution,
        tolerance: float,
    ) -> None:
        self.equations, self.timeline, self.p, self.tolerance = equations, timeline, p, tolerance
        self.solution, self.mesh = start, Mesh(timeline, start.edges)
        self.system = start.system if isinstance(start, _Reusable) else None
        self.n_linearisations = 0
        self.work_left = MOST_WORK * (len(start.nodes) + SPARE_STEPS)
        self.last_change = 0.0
        self.held_back: np.ndarray | float = 0.0

        initial = np.abs(timeline.add[timeline.firsts])
        self.seed = np.where(initial > 0, initial, np.inf).min(axis=0)
        self.is_amount = start.ends.min(axis=0) >= -NEGATIVE * start.size[:, 0]
        self.is_amount |= equations.spec.mask(equations.spec.positive)

    def converge(self) -> Solution | None:
        """Return the solution, or None if it is not found."""
        for _ in range(MOST_ITERATIONS):
            # 1. Linearise the equations, unless the last linearisation still serves.
            is_fresh = self.system is None
            system = self.system = self.system or self._linearise()
            if system is None:
                return None

            # 2. Solve the linear equations. A change from an old linearisation may be dropped.
            change = self._change(system, is_fresh)
            largest = change.by_step.max()
            if is_fresh and not np.isfinite(largest):
                return None
            rate = 0.0 if is_fresh else self._rate_of_convergence(change)
            if not (np.isfinite(largest) and (rate <= SLOWEST_RATE or largest < SOLVED)):
                self.system = None
                continue

            # 3. Move the nodes.
            self._move(change)
            if largest * self.tolerance > SMALL_CHANGE and len(self.seed) < MANY_STATES:
                self.system = None

            # 4. Estimate the errors once the nodes have settled. Steps that are too long may keep
            # them from settling, so look now and then in any case.
            is_unsettled = change.by_step * self.tolerance > UNSETTLED
            is_due = is_fresh and self.n_linearisations % LOOK_EVERY == 0
            if is_unsettled.any() and not is_due:
                continue
            errors = _step_errors(self.equations, system, change, self.solution.nodes)
            if errors.max() <= 1 and largest < 1 and largest * rate < SOLVED:
                return _Reusable(self.solution.edges, self.solution.nodes, system=system)

            # 5. Split the steps whose errors are too large.
            errors[is_unsettled & (np.cumsum(is_unsettled) > FIRST_UNSETTLED)] = 0
            if not errors.max() <= 1:
                pieces = _count_pieces(errors)
                if pieces.sum() >= self.work_left:
                    return None
                self._refine(pieces)
        return None

    def _linearise(self) -> StageSystem | None:
        """Return the linearisation at the present nodes, or None if it is time to give up."""
        nodes, size = self.solution.nodes, self.solution.size
        self.n_linearisations += 1
        self.work_left -= len(nodes)
        is_too_large = len(nodes) * len(size) ** 2 > MOST_NEWTON_ENTRIES
        if is_too_large or self.work_left < 0 or self.n_linearisations > MOST_LINEARISATIONS:
            return None
        steps = self.mesh.linearize(self.equations, self.p, nodes, size)
        if self.equations.spec.has_floor and not steps.kept[steps.h > 0].all():
            steps = replace(steps, kept=np.where(_undershoots(steps, nodes), 1.0, steps.kept))
        return StageSystem(steps)

    def _change(self, system: StageSystem, is_fresh: bool) -> _Change:
        nodes, size = self.solution.nodes, self.solution.size[:, 0]
        steps = system.steps if is_fresh else self.mesh.evaluate(self.equations, self.p, nodes)
        small = SMALL * np.clip(self.seed, LEAST_SEED * size, size)  # resolves a small inoculum
        allowed = self.tolerance * (np.abs(nodes[:, -1:]) + small)

        defect = steps.defect(nodes)
        is_solved = (np.abs(defect) / allowed).sum() < SOLVED
        of_nodes = np.zeros_like(nodes) if is_solved else system.newton_change(defect)
        by_step = (np.abs(of_nodes) / allowed).reshape(len(nodes), -1).max(axis=1)
        return _Change(steps, of_nodes, allowed, by_step)

    def _rate_of_convergence(self, change: _Change) -> float:
        """Return the ratio of a change to the last one. What was held back is bound to return."""
        unforeseen = (np.abs(change.of_nodes - self.held_back) / change.allowed).max()
        return unforeseen / self.last_change if self.last_change else SLOWEST_RATE

    def _move(self, change: _Change) -> None:
        """Make the change, but let amounts approach zero gradually.

        Rate laws have poles and false solutions at negative amounts.
        """
        nodes, size = self.solution.nodes, self.solution.size[:, 0]
        aim = nodes + change.of_nodes
        is_held = self.is_amount & (nodes > NEAR_ZERO * size)
        moved = np.maximum(aim, np.where(is_held, LEAST_REMAINDER * nodes, -np.inf))
        moved[1:, 0] = moved[:-1, -1]
        self.solution = Solution(self.solution.edges, moved)
        self.last_change, self.held_back = change.by_step.max(), aim - moved

    def _refine(self, pieces: np.ndarray) -> None:
        """Cut each step into its number of pieces."""
        self.solution = self.solution.on(_split(self.solution.edges, pieces))
        self.mesh, self.system = Mesh(self.timeline, self.solution.edges), None


def _undershoots(steps: LinearSteps, nodes: np.ndarray) -> np.ndarray:
    """Return which states start a step below zero only by an iterate's error, ``(S, n)``.

    A state that has run out is raised to zero, so its step ignores a change of its start. But one
    that dies away at first order never runs out. If its steps ignored changes too, a correction
    would advance by only one step in each iteration.
    """
    y, f = nodes[:, 0], steps.f[:, 0]
    drain_at_zero = steps.f_y[:, 0].diagonal(axis1=1, axis2=2) * y - f  # along the tangent
    is_gradual = drain_at_zero <= LEFTOVER_DRAIN * np.abs(f)
    last_above_zero = np.maximum.accumulate((y > 0) * np.arange(len(y))[:, None])
    is_undershoot = (y < 0) & np.take_along_axis(is_gradual, last_above_zero, axis=0)

    # What a withdrawal or a drain has just taken below zero has run out in any case.
    is_stretch = (steps.h > 0)[:, None]
    is_undershoot[1:] &= is_stretch[:-1] & (steps.f[:-1, -1] >= 0)
    return is_undershoot & is_stretch


def _step_errors(
    equations: HybridEquations, system: StageSystem, change: _Change, nodes: np.ndarray
) -> np.ndarray:
    """Estimate each step's error over the allowed one, at nodes that have just made the change.

    The cubic has the right slope at the stages. The estimate is how far it misses at the start.
    """
    steps = change.steps
    h = steps.h[:, None]
    f_y = system.steps.f_y[:, 0]
    true_slope = steps.f[:, 0] + (f_y @ change.of_nodes[:, 0, :, None])[..., 0]
    start = equations.physical(nodes[:, 0].T).T
    cubic_rise = CUBIC[0] @ (nodes[:, 1:] - start[:, None])
    estimate = (GAMMA * (h * true_slope - cubic_rise) * (h > 0))[..., None]

    # Stiff components decay within the step, and their error with them.
    is_stiff = steps.h * np.abs(f_y.diagonal(axis1=1, axis2=2)).max(axis=1) > 1
    if is_stiff.any():
        estimate[is_stiff] = system.damp(system.damp(estimate))[is_stiff]
    errors = np.abs(estimate[..., 0])

    if equations.spec.has_floor:
        # A state that rises again within the step should have done so from zero.
        depth = -nodes[:, 1:].min(axis=1).clip(max=0)
        errors += equations.spec.stops_at_zero.T * np.minimum(nodes[:, -1] + depth, depth)
    return np.sqrt(np.mean((errors / change.allowed[:, 0]) ** 2, axis=1))  # Hairer's norm
