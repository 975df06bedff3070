"""Magnitudes read from the data and the equations, so that a model works in any units."""

from itertools import combinations, groupby

import numpy as np
from scipy import linalg

from hybriduq.hybrid.magnitudes import least_noticeable_change
from hybriduq.hybrid.network import Network
from hybriduq.hybrid.ode import _solve
from hybriduq.hybrid.ode.data.measurements import TINY
from hybriduq.hybrid.ode.definition.arguments import CORRECTIONS, Specification
from hybriduq.hybrid.ode.definition.user_functions import Values, as_rows
from hybriduq.hybrid.ode.equations import HybridEquations
from hybriduq.hybrid.ode.estimation.misfit import Evaluation, Misfit
from hybriduq.hybrid.ode.learned.committee import count_joined_weights, count_members
from hybriduq.hybrid.ode.learned.embedding import (
    Branch,
    EmbeddedNetwork,
    LearnedTerm,
    silent_weights,
    weights_in_use,
)

# A parameter's natural scale is found by trying these changes of it at a few states.
CHANGES = np.geomspace(1e-30, 1e30, 121)
N_PROBES = 4
GOLDEN = 0.618  # its multiples spread the probes unevenly, off equilibria where nothing changes
DEPTH = 0.9  # of a state's range: the probes stay above zero

FEATURE_RANGE = 3  # the network sees a feature's range as -1.5 to 1.5, where tanh bends
ROUND_OFF = 1e-9  # a feature whose relative range is below this has not varied
LEAST_COEFFICIENT = 1e-12  # a state with a smaller one takes no part in a reaction
GATE = 0.02  # of a positive state's size: below it, the network's demand on that state fades out
LEAST_START = 0.1  # of its natural scale: a positive learned term that starts lower could not rise
# Of its natural scale: the limits on the change of a learned term for each unit of output.
LEAST_UNIT, MOST_UNIT = 0.5, 10

# A series swings when it goes from clearly below its mean to clearly above it, or back.
NOISE_IN_MEDIAN = 1.65  # the median size of white noise's second differences, in SDs
CLEAR_OF_NOISE = 2.5  # SDs


def probe_points(misfit: Misfit) -> tuple[float, np.ndarray, Values]:
    """Return a time, a few states ``(n_states, N_PROBES)`` and inputs, of the data's magnitude."""
    timeline = misfit.timeline
    size, ranges = _sizes_and_ranges([*_measured_states(misfit).values()])
    fractions = (np.arange(1, 1 + N_PROBES * len(size)) * GOLDEN % 1).reshape(-1, N_PROBES)
    probes = size[:, None] - DEPTH * ranges.clip(max=size)[:, None] * fractions
    inputs = {key: np.abs(values).max() for key, values in timeline.inputs_of_rows().items()}
    return timeline.row_times.mean(), probes, inputs


@np.errstate(all="ignore")
def natural_scale(misfit: Misfit, p: Values, name: str) -> float:
    """Return the least change of the parameter ``name`` that would alter the record noticeably.

    That is a change which moves a state by its range within one experiment, or an observed
    quantity by its range. The equations are probed at a few states of the data's magnitude.
    """
    spec, measured, timeline = misfit.unknowns.spec, misfit.measurements, misfit.timeline
    _, ranges = _sizes_and_ranges([*_measured_states(misfit).values()])
    observed = [output for output in measured.names if output not in spec.states]
    observed_ranges = [np.ptp(measured.values[measured.of(output)]) or 1.0 for output in observed]
    noticeable = np.append(ranges / (timeline.durations.max() or 1.0), observed_ranges)

    t, probes, inputs = probe_points(misfit)
    changes = np.append(0, CHANGES)
    y = np.tile(probes, len(changes))
    p = p | inputs | {name: p[name] + changes.repeat(N_PROBES)}

    equations = HybridEquations(spec)
    results = [equations.derivatives(t, y, p), as_rows(equations.observed(t, y, p), observed, y)]
    results_by_change = (np.vstack(results) / noticeable[:, None]).reshape(
        -1, len(changes), N_PROBES
    )
    effects = np.abs(results_by_change[:, 1:] - results_by_change[:, :1])
    largest = np.nan_to_num(effects, posinf=0).max(axis=(0, 2))
    return least_noticeable_change(CHANGES, largest, noticeable=1)


def with_network(misfit: Misfit, fitted: Evaluation, rng: np.random.Generator) -> Misfit:
    """Return the misfit with a silent network, whose units come from the ``fitted`` white box."""
    unknowns = misfit.unknowns
    _, p, initial = unknowns.unpack(fitted.vector)
    network = _embed_network(misfit.changed(initial=initial), fitted.solution, p, rng)
    # The learned terms were the last entries of the vector. The network now takes their place.
    scales = {
        name: size for name, size in unknowns.scales.items() if name not in unknowns.spec.learn
    }
    return misfit.changed(scales=scales, network=network)


def _embed_network(
    misfit: Misfit, solution: _solve.Solution, p: Values, rng: np.random.Generator
) -> EmbeddedNetwork:
    """Give a network its units, from the data and from the model without it.

    Parameters
    ----------
    misfit
        The model without its network.
    solution
        That model's solution.
    p
        Its parameters, and a constant value for each learned term.
    rng
        Draws the hidden layers.
    """
    spec, timeline = misfit.unknowns.spec, misfit.timeline
    states, speed = _typical_states(misfit, solution, p)
    size, ranges = _sizes_and_ranges([*states.values()])
    speed = np.maximum(speed, ranges / (timeline.durations.max() or 1.0))

    seen = {"t": timeline.row_times} | p | timeline.inputs_of_rows() | states
    low = np.array([np.min(seen[name]) for name in spec.features])
    high = np.array([np.max(seen[name]) for name in spec.features])
    has_varied = high - low > ROUND_OFF * np.abs(high)
    magnitudes = dict(zip(spec.features, np.abs(high), strict=True)) | spec.by_state(size)
    width_if_constant = [magnitudes[name] or 1.0 for name in spec.features]

    learned = []
    for name in spec.learn:
        scale = natural_scale(misfit, p, name)
        is_positive = name in spec.positive
        start = max(p[name], LEAST_START * scale) if is_positive else p[name]
        typical = _typical_scale(misfit, solution, p, name, scale, speed)
        unit = max(abs(start), np.clip(typical, LEAST_UNIT * scale, MOST_UNIT * scale))
        learned.append(LearnedTerm(name, start, unit, is_positive))

    one_by_one = np.diag(speed)[:, spec.mask(spec.correct)]
    directions = _directions(spec, one_by_one, speed)
    # The closure spreads what is lost of the totals over the corrected states, by least squares.
    closure = None
    if spec.closed:
        closure = -one_by_one @ np.linalg.pinv(spec.totals @ one_by_one) @ spec.totals
    is_gated = spec.mask(spec.positive) & directions.any(axis=1)
    branches = _branches(spec, n_rates=directions.shape[1])
    return EmbeddedNetwork(
        branches=branches,
        features=spec.features,
        centre=(low + high) / 2,
        width=np.where(has_varied, (high - low) / FEATURE_RANGE, width_if_constant),
        learned=tuple(learned),
        directions=directions,
        closure=closure,
        gates=(GATE * size * is_gated)[:, None],
        anchor=silent_weights(branches, rng) * weights_in_use(branches, has_varied),
    )


@np.errstate(all="ignore")
def _typical_scale(
    misfit: Misfit, solution: _solve.Solution, p: Values, name: str, step: float, speed: np.ndarray
) -> float:
    """Return the change of a term that alters a state's rate by its ``speed``, at a typical row.

    ``step`` is its natural scale, which is set where the term acts most. For a rate per cell that
    is the end of a culture, while most of what is to be learned may happen among few cells.
    """
    timeline, equations = misfit.timeline, HybridEquations(misfit.unknowns.spec)
    t, y, p = timeline.row_times, solution.at(timeline.rows), p | timeline.inputs_of_rows()
    moved = equations.derivatives(t, y, p | {name: p[name] + step})
    effect = np.median(np.abs(moved - equations.derivatives(t, y, p)), axis=1) / speed
    return float(np.nan_to_num(step / effect.max(), nan=0, posinf=0))


def _measured_states(misfit: Misfit) -> dict[str, np.ndarray]:
    """Return each state's measured values and its initial ones."""
    measured = misfit.measurements
    initial = misfit.unknowns.spec.by_state(misfit.unknowns.initial.T)
    return {name: np.append(measured.values[measured.of(name)], initial[name]) for name in initial}


def _sizes_and_ranges(series: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the states' sizes and ranges from some of their values. No range is zero."""
    size = _solve.state_sizes(np.array([np.abs(values).max() for values in series]))
    ranges = np.array([np.ptp(values) for values in series])
    return size, np.where(ranges > 0, ranges, size)


def _typical_states(
    misfit: Misfit, solution: _solve.Solution, p: Values
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return values that each state takes, and the mean size of its rate of change.

    The measurements are trusted where there are more than two for each experiment. Elsewhere the
    solution of the model without its network has to serve.
    """
    measured, timeline = misfit.measurements, misfit.timeline
    is_stretch = timeline.span[solution.edges[:-1].astype(int)] > 0
    distance = np.abs(solution.ends - solution.nodes[:, 0])[is_stretch].sum(axis=0)
    states = _measured_states(misfit)
    for i, name in enumerate(states):
        own = measured.of(name)
        values = measured.values[own]
        if len(values) > 2 * len(misfit.experiments):
            runs = np.split(values, np.flatnonzero(np.diff(measured.experiment[own])) + 1)
            distance[i] = max(distance[i], sum(np.ptp(run) * _count_swings(run) for run in runs))
            continue
        states[name] = np.append(solution.ends[:, i], values)
        if not len(values) and not np.ptp(states[name]):
            states[name][0] += _visible_change(misfit, solution, p, i)
    return states, distance / (timeline.span.sum() or 1.0)


def _count_swings(values: np.ndarray) -> int:
    """Count the passages of a series from low to high or back, ignoring its noise. At least 1."""
    noise = np.median(np.abs(np.diff(values, 2))) / NOISE_IN_MEDIAN if len(values) > 2 else 0.0
    centred = values - values.mean()
    is_clear = np.abs(centred) > max(values.std() / 2, CLEAR_OF_NOISE * noise)
    return int(np.count_nonzero(np.diff(np.sign(centred[is_clear])))) or 1


def _visible_change(misfit: Misfit, solution: _solve.Solution, p: Values, state: int) -> float:
    """Return the change of an unmeasured state that moves an observed quantity by its range."""
    measured, timeline = misfit.measurements, misfit.timeline
    outputs = _solve.linearize(
        lambda equations, t, y, p: as_rows(equations.observed(t, y, p), measured.names, y),
        HybridEquations(misfit.unknowns.spec),
        timeline.row_times,
        solution.at(timeline.rows),
        timeline.inputs_of_rows() | p,
        solution.size,
    )
    ranges = [np.ptp(measured.values[measured.of(name)]) or np.inf for name in measured.names]
    slope = np.max(np.abs(outputs.by_states[..., state]).mean(axis=0) / ranges)
    return 1 / slope if slope > 0 else 0.0


def count_weights(spec: Specification) -> tuple[int, int]:
    """Return the number of weights of one network, and of the committee that joins several."""
    speed = np.ones(len(spec.states))
    directions = _directions(spec, np.diag(speed)[:, spec.mask(spec.correct)], speed)
    branches = _branches(spec, directions.shape[1])
    if not branches:
        return 0, 0
    of_one = sum(branch.perceptron.n_weights for branch in branches)
    return of_one, count_joined_weights(branches, count_members(branches))


def _branches(spec: Specification, n_rates: int) -> tuple[Branch, ...]:
    """Give the outputs a perceptron each. Neighbours with the same features share one."""
    views = [spec.views[name] for name in spec.learn]
    views += [spec.views.get(CORRECTIONS, ())] * n_rates
    branches = []
    for view, sharing in groupby(views):
        perceptron = Network(len(view), spec.hidden, len(list(sharing)))
        branches.append(Branch(perceptron, [spec.features.index(name) for name in view]))
    return tuple(branches)


def _directions(spec: Specification, one_by_one: np.ndarray, speed: np.ndarray) -> np.ndarray:
    """Return the directions of the correction as columns, for states that change at ``speed``.

    ``one_by_one`` holds the directions that change each corrected state alone.
    """
    is_corrected = spec.mask(spec.correct)
    if len(spec.reactions):
        reactions = spec.reactions.T
    elif not len(spec.totals):
        return one_by_one
    elif spec.mask(spec.positive)[is_corrected].any():
        reactions = _simplest_reactions(spec.totals, np.flatnonzero(is_corrected))
    else:
        totals = spec.totals @ one_by_one
        basis = linalg.null_space(totals / np.abs(totals).max(axis=1, keepdims=True).clip(TINY))
        # Any rotation of this basis is as good, and which one comes out depends on the processor.
        # Turning it towards a fixed, arbitrary matrix gives the same one everywhere.
        reference = np.random.default_rng(0).standard_normal(basis.shape)
        rotation, _ = linalg.polar(basis.T @ reference)
        return one_by_one @ basis @ rotation
    return reactions / (np.abs(reactions) / speed[:, None]).max(axis=0)


def _simplest_reactions(totals: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Return the reactions, as columns, among the fewest ``states`` that leave ``totals`` alone.

    Any conserving change is a sum of these that uses up no state but those that it lowers itself
    (they are the elementary vectors of the null space), so each can stop when its reactant is gone.
    """
    reactions = []
    for n_members in range(1, np.linalg.matrix_rank(totals[:, states]) + 2):
        for members in map(list, combinations(states, n_members)):
            basis = linalg.null_space(totals[:, members])
            if basis.shape[1] == 1 and np.abs(basis).min() > LEAST_COEFFICIENT:
                reaction = np.zeros(totals.shape[1])
                reaction[members] = basis[:, 0] * np.sign(basis[0, 0])  # one sign on any processor
                reactions.append(reaction)
    return np.transpose(reactions)
