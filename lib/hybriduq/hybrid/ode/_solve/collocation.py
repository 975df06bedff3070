"""One solution, by Newton's method over all time steps at once.

A call of the user's equations costs about the same for one point as for a thousand, so a solver
that marches pays for every step. Here the Radau equations of all the steps form one system. From
the previous iterate of a fit, Newton's method solves it in two to four calls, however long the
record. Steps are split until Hairer and Wanner's embedded error estimate meets the tolerance. Where
Newton's method fails, a marching solver gives it a better start.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from hybriduq.hybrid.ode._solve.capacity import MOST_KEPT_ENTRIES, MOST_NEWTON_ENTRIES
from hybriduq.hybrid.ode._solve.marching import march
from hybriduq.hybrid.ode._solve.pulses import FULL_SCAN, find_turns
from hybriduq.hybrid.ode._solve.radau import BUTCHER, CUBIC, Mesh, RadauSteps, Solution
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
class _Linearised(Solution):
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
        return _improve(equations, timeline, p, start, tolerance)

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


def _improve(
    equations: HybridEquations, timeline: Timeline, p: Values, solution: Solution, tolerance: float
) -> Solution | None:
    """Improve a solution by Newton's method, and split steps as needed. Return None on failure."""
    spec = equations.spec
    work_left = MOST_WORK * (len(solution.nodes) + SPARE_STEPS)
    initial = np.abs(timeline.add[timeline.firsts])
    seed = np.where(initial > 0, initial, np.inf).min(axis=0)  # a small inoculum must be resolved
    is_amount = solution.ends.min(axis=0) >= -NEGATIVE * solution.size[:, 0]
    is_amount |= spec.mask(spec.positive)
    mesh = Mesh(timeline, solution.edges)
    system = solution.system if isinstance(solution, _Linearised) else None
    n_linearisations = 0
    previous = held_back = 0.0  # the size of the last change, and the part that was not made

    for _ in range(MOST_ITERATIONS):
        nodes, size = solution.nodes, solution.size[:, 0]
        is_fresh = system is None
        if system is None:
            n_linearisations += 1
            work_left -= len(nodes)
            is_too_large = len(nodes) * len(size) ** 2 > MOST_NEWTON_ENTRIES
            if is_too_large or work_left < 0 or n_linearisations > MOST_LINEARISATIONS:
                return None
            system = StageSystem(mesh.linearize(equations, p, nodes, solution.size))
        steps = system.steps if is_fresh else mesh.evaluate(equations, p, nodes)
        small = SMALL * np.clip(seed, LEAST_SEED * size, size)
        allowed = tolerance * (np.abs(nodes[:, -1:]) + small)  # (S, 1, n)

        defect = steps.defect(nodes)
        is_solved = (np.abs(defect) / allowed).sum() < SOLVED
        change = np.zeros_like(nodes) if is_solved else system.newton_change(defect)
        movement = (np.abs(change) / allowed).reshape(len(nodes), -1).max(axis=1)
        largest = movement.max()
        if is_fresh and not np.isfinite(largest):
            return None

        # An old linearisation converges at a steady rate. If that is slow, its change is dropped.
        rate = 0.0
        if not is_fresh:
            unforeseen = (np.abs(change - held_back) / allowed).max()
            rate = unforeseen / previous if previous else SLOWEST_RATE
            is_converging = rate <= SLOWEST_RATE or largest < SOLVED
            if not (is_converging and np.isfinite(largest)):
                system = None
                continue
        previous = largest

        # Rate laws have poles and false solutions at negative amounts: approach zero gradually.
        is_held = is_amount & (nodes > NEAR_ZERO * size)
        aim = nodes + change
        nodes = np.maximum(aim, np.where(is_held, LEAST_REMAINDER * nodes, -np.inf))
        nodes[1:, 0] = nodes[:-1, -1]
        held_back = aim - nodes
        solution = Solution(solution.edges, nodes)

        # Newton's method may fail to converge because the steps are too long, so look now and then.
        is_unsettled = movement * tolerance > UNSETTLED
        if not is_unsettled.any() or (is_fresh and n_linearisations % LOOK_EVERY == 0):
            errors = _step_errors(equations, system, steps, nodes, change)
            errors = np.sqrt(np.mean((errors / allowed[:, 0]) ** 2, axis=1))  # Hairer's norm
            if errors.max() <= 1 and largest < 1 and largest * rate < SOLVED:
                return _Linearised(solution.edges, nodes, system=system)
            errors[is_unsettled & (np.cumsum(is_unsettled) > FIRST_UNSETTLED)] = 0
            if not errors.max() <= 1:
                pieces = _count_pieces(errors)
                if pieces.sum() >= work_left:
                    return None
                solution = solution.on(_split(solution.edges, pieces))
                mesh, system = Mesh(timeline, solution.edges), None
        if largest * tolerance > SMALL_CHANGE and len(size) < MANY_STATES:
            system = None
    return None


def _step_errors(
    equations: HybridEquations,
    system: StageSystem,
    steps: RadauSteps,
    nodes: np.ndarray,
    change: np.ndarray,
) -> np.ndarray:
    """Estimate each step's error, of shape ``(S, n)``, at nodes that have just moved by ``change``.

    The cubic has the right slope at the stages. The estimate is how far it misses at the start.
    """
    h = steps.h[:, None]
    f_y = system.steps.f_y[:, 0]
    true_slope = steps.f[:, 0] + (f_y @ change[:, 0, :, None])[..., 0]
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
    return errors
