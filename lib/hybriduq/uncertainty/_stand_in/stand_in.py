"""A fit to all runs so far that predicts the outputs, and says how much it doubts each prediction.

The runs are first sorted into regimes, at the gaps in their outputs. `networks.Boundary` learns
where each jump lies, and `networks.Experts` learn the outputs within each regime. Every network is
trained three times from different starts, and their disagreement is the doubt: an estimate of how
much a prediction's error changes that run's share of the variance.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg

from hybriduq.uncertainty._stand_in.learning import train_boundary, train_experts
from hybriduq.uncertainty._stand_in.networks import Boundary, Experts, single_precision
from hybriduq.uncertainty._surrogate.basis import Rescaling
from hybriduq.uncertainty.space import Array

#: The networks that are trained for each job. `_median_and_half_range` is written for three.
PANEL_SIZE = 3
#: A gap this wide in the asinh of an output's SDs marks a jump. At most this many are followed.
JUMP, MOST_JUMPS = 0.5, 3
#: A panel is trained on this many outputs, and a regime has at most this many panels. The
#: other outputs reuse their features.
LEADING_OUTPUTS, MOST_PANELS = 3, 3
#: Those get a further panel if one's root mean square error exceeds this many SDs, and this
#: many times that of any output that was trained on.
POOR_FIT, NEGLECT = 0.05, 2
#: The most output values that train the experts of one regime. Half are those fitted worst so far.
TRAINING_VALUES = 900
#: The iterations of a fit that continues an earlier one, and the factor for a fresh one.
ITERATIONS, FRESH = 20, 3
#: A fit whose Jacobian has more entries than this makes do with fewer iterations.
USUAL_JACOBIAN = 200_000
#: The ridge penalty of the outputs that reuse features.
RIDGE = 1e-6
#: How far predictions may pass the range of the runs, in the asinh of SDs.
OVERSHOOT = 0.5
#: Outputs are fitted as they are up to about this many SDs, so that sums of kinks stay sums.
#: Beyond that they are compressed, as a logarithm does to heavy tails.
LINEAR_RANGE = 5
#: The ``slope_scale`` at which a fresh boundary finds its shape, and that at which it is pruned.
SHAPING, PRUNING = 3, 0.3
#: A boundary's score is counted in units that put this many runs within one unit of it. So the
#: doubt reaches as far as the runs leave room, however steep the fit has made the score.
DOUBTFUL_RUNS = 12
#: A boundary that puts more runs than this on the wrong side has dropped a plane that it needs.
MOST_WRONG = 8
#: The runs that are predicted together, so that they stay in the cache: at most the first number,
#: and with at most the second number of output values.
CHUNK, CHUNK_VALUES = 8192, 2**16


@dataclass(frozen=True)
class Scales:
    """The maps from a model's inputs and outputs to numbers of about unit size."""

    inputs: dict[int, Rescaling]  #: by the column of each uncertain input
    centre: Array  #: (d,), of the rescaled inputs
    spread: Array  #: (d,)
    mean: Array  #: (m,), of the outputs
    sd: Array  #: (m,); zero for a constant output

    def coordinates(self, x: Array) -> Array:
        """Return t (d, n) for the runs ``x``."""
        rescaled = np.array([scale(x[:, column]) for column, scale in self.inputs.items()])
        return (rescaled - self.centre[:, None]) / self.spread[:, None]

    def standardised(self, y: Array) -> Array:
        """Return the outputs ``y`` (n, m) in SDs from their mean."""
        return (y - self.mean) / np.where(self.sd > 0, self.sd, np.inf)


class Prediction(NamedTuple):
    """The stand-in's answer to n runs."""

    y: Array  #: (n, m)
    doubt: Array  #: (n,), the likely `variance_error` of its error


def variance_error(predicted: Array, error: Array) -> Array:
    """Return about how much an error changes a run's share of the variance, both in SDs."""
    return np.abs(error) * (1 + np.abs(predicted) + np.abs(error))


class Panel(NamedTuple):
    """Networks that are trained on the same few outputs, from different starts."""

    outputs: Array
    members: list[Experts]  #: none before the first training

    def trained(
        self, t: Array, g: Array, errors: Array, effort: float, aim: float, rng: np.random.Generator
    ) -> "Panel":
        """Return the panel after more training on ``g`` (m, n), whose ``errors`` it had."""
        misfit = np.abs(errors[self.outputs]).max(axis=0)
        half = TRAINING_VALUES // len(self.outputs) // 2
        worst, others = np.split(np.argsort(-misfit, kind="stable"), [half])
        members = []
        for number in range(PANEL_SIZE):
            runs = np.append(worst, rng.permutation(others)[:half])
            targets = g[np.ix_(self.outputs, runs)]
            start = self.members[number] if self.members else Experts.initial(len(t), targets, rng)
            iterations = _iterations(start, targets.size, effort if self.members else FRESH)
            members.append(train_experts(start, t.take(runs, axis=1), targets, iterations, aim))
        return Panel(self.outputs, members)


class Predictor:
    """One member of each panel, whose features together give all outputs ``g`` (m, n)."""

    def __init__(self, panels: list[Panel], number: int, t: Array, g: Array) -> None:
        members = [panel.members[number] for panel in panels]
        self._members = [single_precision(member) for member in members]
        self._order = np.argsort(np.concatenate([panel.outputs for panel in panels]))
        self._heads = None
        if len(self._order) < len(g):
            features = np.concatenate([member.gated_features(t) for member in members])
            gram = features @ features.T + RIDGE * np.eye(len(features))
            heads = np.linalg.solve(gram, features @ g.T).T
            trained = (member.heads.reshape(-1, member.gate.size) for member in members)
            heads[np.concatenate([panel.outputs for panel in panels])] = linalg.block_diag(*trained)
            self._heads = heads.astype(np.float32)

    def __call__(self, t: Array) -> Array:
        """Return the compressed outputs (m, n)."""
        if self._heads is None:
            return np.concatenate([member(t) for member in self._members])[self._order]
        return self._heads @ np.concatenate([member.gated_features(t) for member in self._members])


class Regime:
    """The experts of one regime, fitted to standardised outputs ``u`` (m, n) at ``t`` (d, n)."""

    panels: list[Panel]

    def __init__(
        self, t: Array, u: Array, previous: "Regime | None", aim: float, rng: np.random.Generator
    ) -> None:
        g = _compressed(u)
        lowest = np.sinh(np.arcsinh(u.min(axis=1, keepdims=True)) - OVERSHOOT)
        highest = np.sinh(np.arcsinh(u.max(axis=1, keepdims=True)) + OVERSHOOT)
        self._limits = _compressed(np.array([lowest, highest], dtype=np.float32))
        self.typical = np.median(u, axis=1)
        if previous:
            errors = previous(t)[0] - u
            panels = previous.panels + _for_neglected(previous.panels, errors)
        else:
            errors = g - g.mean(axis=1, keepdims=True)
            panels = [Panel(_most_distinct(errors), [])]

        effort = 1 / np.sqrt(len(panels))
        self.panels = [each.trained(t, g, errors, effort, aim, rng) for each in panels]
        self._predictors = [Predictor(self.panels, i, t, g) for i in range(PANEL_SIZE)]

    def __call__(self, t: Array) -> tuple[Array, Array]:
        """Return the standardised outputs (m, n), and their doubt (n,)."""
        t = t.astype(np.float32)
        members = (predict(t).clip(*self._limits) for predict in self._predictors)
        median, half_range = _median_and_half_range(*members)
        u, slope = _expanded(median)
        return u, variance_error(u, slope * half_range).max(axis=0)


class Jump:
    """The boundaries of one jump, fitted to the ``side`` (n,) of each run at ``t`` (d, n)."""

    is_stuck: Array

    def __init__(
        self, t: Array, side: Array, previous: "Jump | None", rng: np.random.Generator
    ) -> None:
        self._order: Array = previous._order if previous else _most_telling_first(t, side)
        t, signs = t[self._order], np.where(side, 1.0, -1.0)
        self.members: list[Boundary] = []
        for number in range(PANEL_SIZE):
            if previous and not previous.is_stuck[number]:
                start = previous.members[number]
            else:
                start = train_boundary(Boundary.initial(len(t), rng), t, signs, ITERATIONS, SHAPING)
            self.members.append(train_boundary(start, t, signs, ITERATIONS, PRUNING))

        margins = signs * np.concatenate([member(t) for member in self.members])
        units = [_unit(*each) for each in zip(self.members, margins, strict=True)]
        self._units = np.array(units, dtype=np.float32)[:, None]
        self._quick = [single_precision(member) for member in self.members]
        self.is_stuck = np.count_nonzero(margins < 0, axis=1) > MOST_WRONG

    def scores(self, t: Array) -> Array:
        """Return each member's score (members, n)."""
        t = t[self._order]
        return np.concatenate([member(t) for member in self._quick]) / self._units


class StandIn:
    """A fit to the runs ``x`` and ``y``, which continues the ``previous`` one where it can.

    Experts whose error is within ``aim`` SDs are trained no further.
    """

    def __init__(
        self,
        scales: Scales,
        x: Array,
        y: Array,
        previous: "StandIn | None",
        aim: float,
        rng: np.random.Generator,
    ) -> None:
        self.scales = scales
        t = scales.coordinates(x)
        u = scales.standardised(y).T
        self.sides = _sides_of_jumps(np.arcsinh(u))
        same_jumps = previous and np.array_equal(
            previous.sides, self.sides[:, : previous.sides.shape[1]]
        )
        previous = previous if same_jumps else None

        self.jumps: list[Jump] = [
            Jump(t, side, previous.jumps[number] if previous else None, rng)
            for number, side in enumerate(self.sides)
        ]

        self.regimes: dict[int, Regime] = {}
        labels = _labels(self.sides)
        for label in np.unique(labels).tolist():
            before = previous.regimes.get(label) if previous else None
            inside = labels == label
            self.regimes[label] = Regime(t.compress(inside, axis=1), u[:, inside], before, aim, rng)
        self._usual = int(np.bincount(labels).argmax())
        typical = np.array([regime.typical for regime in self.regimes.values()])
        self._error_of_jump = variance_error(np.zeros(1), np.ptp(typical, axis=0).max())

    def __call__(self, x: Array) -> Prediction:
        """Predict the runs ``x`` (n, n_inputs)."""
        m = len(self.scales.sd)
        y, doubt = np.empty((len(x), m)), np.empty(len(x))
        size = int(np.clip(CHUNK_VALUES // m, CHUNK // 8, CHUNK))
        for start in range(0, len(x), size):
            runs = slice(start, start + size)
            y[runs], doubt[runs] = self._predict(x[runs])
        return Prediction(y, doubt)

    def _predict(self, x: Array) -> Prediction:
        scales = self.scales
        t = scales.coordinates(x).astype(np.float32)
        sides, doubt = np.zeros((len(self.sides), len(x)), dtype=bool), np.zeros(len(x))
        for jump, learnt in enumerate(self.jumps):
            scores = learnt.scores(t)
            sides[jump] = np.sign(scores).sum(axis=0) > 0
            clearance = np.maximum(np.where(sides[jump], scores, -scores), 0)
            # A slow fall allows for stretches of the boundary that few runs have touched.
            chance = np.mean(1 / (1 + clearance**2), axis=0)
            doubt += chance * self._error_of_jump

        labels = _labels(sides)
        unknown = ~np.isin(labels, list(self.regimes))  # a combination that no run has shown
        labels[unknown] = self._usual
        doubt[unknown] += self._error_of_jump

        u = np.empty((len(x), len(scales.sd)), dtype=np.float32)
        for label, regime in self.regimes.items():
            if len(inside := np.flatnonzero(labels == label)):
                own, own_doubt = regime(t.take(inside, axis=1))
                u[inside] = own.T
                doubt[inside] += own_doubt
        return Prediction(scales.mean + scales.sd * u, doubt)


def _most_telling_first(t: Array, side: Array) -> Array:
    """Order the inputs by how much their mean and SD differ between the two sides of a jump."""
    here, there = t[:, side], t[:, ~side]
    differences = np.hypot(
        here.mean(axis=1) - there.mean(axis=1), here.std(axis=1) - there.std(axis=1)
    )
    return np.argsort(-differences, kind="stable")


def _unit(boundary: Boundary, margins: Array) -> float:
    """Return the score within which `DOUBTFUL_RUNS` lie, and one more for each weight in use.

    A fit can push about as many runs out of its way as it has weights.
    """
    n_weights = sum(np.count_nonzero(np.abs(weights) > 1) for weights in boundary)
    return max(np.sort(np.abs(margins))[: DOUBTFUL_RUNS + n_weights][-1], 1)


def _compressed(u: Array) -> Array:
    return LINEAR_RANGE * np.arcsinh(u / LINEAR_RANGE)


def _expanded(g: Array) -> tuple[Array, Array]:
    """Undo `_compressed`, and give the slope of that too.

    These are sinh and cosh. numpy's own take ten times as long on many processors.
    """
    rising = np.exp(g / LINEAR_RANGE) / 2
    falling = 1 / (4 * rising)
    return LINEAR_RANGE * (rising - falling), rising + falling


def _median_and_half_range(first: Array, second: Array, third: Array) -> tuple[Array, Array]:
    """Return both for three arrays, many times faster than by sorting."""
    lesser, greater = np.minimum(first, second), np.maximum(first, second)
    median = np.maximum(lesser, np.minimum(greater, third))
    return median, (np.maximum(greater, third) - np.minimum(lesser, third)) / 2


def _most_distinct(values: Array) -> Array:
    """Return the few rows of ``values`` that are large and differ most, by a pivoted QR."""
    _, order = linalg.qr(values.T, mode="r", pivoting=True)
    return order[:LEADING_OUTPUTS]


def _for_neglected(panels: list[Panel], errors: Array) -> list[Panel]:
    """Return a new panel if the ``errors`` (m, n) show that some outputs need one."""
    trained = np.concatenate([panel.outputs for panel in panels])
    others = np.delete(np.arange(len(errors)), trained)
    misfit = np.sqrt(np.mean(errors**2, axis=1))
    acceptable = max(POOR_FIT, NEGLECT * misfit[trained].max())
    if len(panels) == MOST_PANELS or not np.any(misfit[others] > acceptable):
        return []
    return [Panel(others[_most_distinct(errors[others])], [])]


def _sides_of_jumps(g: Array) -> Array:
    """Return which runs lie above each of the widest gaps in the outputs ``g``, (jumps, n)."""
    ordered = np.sort(g, axis=1)
    gaps = np.diff(ordered, axis=1)
    outputs, ranks = np.nonzero(gaps > JUMP)
    sides: dict[bytes, Array] = {}
    for widest in np.argsort(-gaps[outputs, ranks], kind="stable"):
        above = g[outputs[widest]] > ordered[outputs[widest], ranks[widest]]
        side = above != above[0]  # one jump may raise one output and lower another
        sides[side.tobytes()] = side
        if len(sides) == MOST_JUMPS:
            break
    return np.array([sides[key] for key in sorted(sides)], dtype=bool).reshape(-1, g.shape[1])


def _labels(sides: Array) -> Array:
    """Number each run's regime, by its sides of the jumps as binary digits."""
    return 2 ** np.arange(len(sides)) @ sides


def _iterations(network: Experts, n_values: int, effort: float) -> int:
    """Return the iterations that keep a fit's time within bounds, however large it is."""
    entries = n_values * sum(weights.size for weights in network)
    share = min(1, USUAL_JACOBIAN / entries)
    return int(np.ceil(ITERATIONS * effort * share))
