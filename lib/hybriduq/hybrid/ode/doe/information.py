"""What experiments that have not been run would teach, and how close they would come to limits.

The fitted vector is uncertain by R ξ, where ξ is standard normal (`laplace`). Let S hold the
sensitivities of the planned samples to that vector, each divided by the SD of its noise. With
G = S R, the samples shrink the covariance of ξ from I to (I + G'G)⁻¹.

Without a network, the gain is the number of times that the confidence region's volume halves,

    ½ log₂ det(I + G'G).

R R' is then the inverse of the Fisher information F so far, so the best experiment has the largest
det(F + S'S): it is D-optimal. A network's weights matter only through its predictions. So if P is
the G of runs all over the ranges, a hybrid's gain is the number of times that their SD halves,

    ½ log₂ [trace(P'P) / trace(P'P (I + G'G)⁻¹)].

The best experiment is then I-optimal. A hybrid's R is that of `unknown_functions`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hybriduq.hybrid.noise import ColumnNoise
from hybriduq.hybrid.ode import _solve
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.simulation.prediction import FittedModel
from hybriduq.uncertainty.specification import Limit

#: Comparing experiments needs less accuracy than a fit.
TOLERANCE = 1e-5
#: An experiment that takes more steps than this counts as one that blows up.
MOST_STEPS = 5000
#: Experiments are solved together until their sensitivities hold this many numbers.
BATCH_ENTRIES = 5_000_000
#: The limits are checked this many times in each of the solver's steps.
CHECKS_PER_STEP = 4
#: A state that dies away may pass zero by this share of its size, which breaks no limit.
SOLVER_NOISE = 1e-7


def gain_in_parameters(effects: np.ndarray) -> float:
    """Return the D-optimal gain of an experiment whose G is ``effects``."""
    return float(np.log2(1 + np.linalg.svdvals(effects) ** 2).sum() / 2)


def gain_in_predictions(effects: np.ndarray, weights: np.ndarray) -> float:
    """Return the I-optimal gain of an experiment whose G is ``effects``. ``weights`` is P'P."""
    _, singular_values, axes = np.linalg.svd(effects, full_matrices=False)
    variances = np.sum(axes @ weights * axes, axis=1)  # that each axis of G causes in predictions
    elsewhere = max(np.trace(weights) - variances.sum(), 0)
    remaining = elsewhere + np.sum(variances / (1 + singular_values**2))
    return float(np.log2(np.trace(weights) / remaining) / 2)


class Outlook(NamedTuple):
    """What the model expects of one experiment.

    Attributes
    ----------
    effects
        G, with a row for each value that is measured.
    informative
        G, less what the unknowns of this run alone could explain, such as an estimated start.
    margins
        Shape ``(n_limits, n_segments)``. How far the band stays inside each limit, over time.
    features
        Shape ``(n_rows, n_features)``. What the network sees, if there is one.
    """

    effects: np.ndarray
    informative: np.ndarray
    margins: np.ndarray
    features: np.ndarray


@dataclass(frozen=True)
class Appraisal:
    """A fitted model's judgement of experiments that share their times.

    Attributes
    ----------
    fitted
        The model, whose bands are held to the limits.
    root
        R, the uncertainty that is to be reduced.
    chain_rule
        Leads to the weights that R describes, unless those are the network's own.
    noise
        The noise of each output that is going to be measured.
    n_samples
        The number of rows at which it is. They are each experiment's first rows.
    limits
        The limits on the states and observed quantities.
    band_factor
        The number of SDs by which the prediction has to stay clear of them.
    """

    fitted: FittedModel
    root: np.ndarray
    chain_rule: _solve.ChainRule | None
    noise: Mapping[str, ColumnNoise]
    n_samples: int
    limits: Sequence[Limit]
    band_factor: float

    def __call__(self, experiments: Sequence[Experiment]) -> list[Outlook | None]:
        """Return each experiment's outlook, or None if the model has no solution for it."""
        n_unknowns = max(len(self.fitted.vector), len(self.root))
        n_entries = len(experiments[0].times) * (len(self.noise) + len(self.limits)) * n_unknowns
        size = max(BATCH_ENTRIES // n_entries, 1)
        if len(experiments) <= size:
            try:
                return self._appraise(experiments)
            except _solve.SimulationError:
                size = 1  # to find out which of them fail
        if len(experiments) == 1:
            return [None]
        batches = [experiments[i : i + size] for i in range(0, len(experiments), size)]
        return [outlook for batch in batches for outlook in self(batch)]

    @cached_property
    def _own_priors(self) -> np.ndarray:
        """1 / SD of the priors of a run's own unknowns: its starts, and its changes in SDs."""
        spec = self.fitted.unknowns.spec
        free = [spec.states[i] for i in self.fitted.unknowns.free_states]
        sds = [spec.priors[name].std() if name in spec.priors else np.inf for name in free]
        return np.diag(1 / np.append(sds, np.ones(len(spec.varies))))

    def _appraise(self, experiments: Sequence[Experiment]) -> list[Outlook | None]:
        unknowns, spec = self.fitted.unknowns, self.fitted.unknowns.spec
        equations, p, _ = unknowns.unpack(self.fitted.vector)
        initial = np.array([[each.initial[name] for name in spec.states] for each in experiments])
        timeline = _solve.lay_out(spec, experiments)
        most_steps = MOST_STEPS * len(experiments)
        solution = _solve.solve(
            equations, timeline, p, initial, tolerance=TOLERANCE, most_marching_steps=most_steps
        )
        by_own, slopes = _slopes(self.fitted, timeline, solution, [*self.noise], self.chain_rule)
        if variation := self.fitted.run_to_run:
            by_variation = slopes[..., unknowns.varying_entries] * variation.spread_of_new_run
            by_own = np.concatenate([by_own, by_variation], axis=-1)

        rows = timeline.row_times, solution.at(timeline.rows), timeline.inputs_of_rows() | p
        values = equations.observed(*rows)
        features = equations.features(*rows) if spec.has_network else np.empty((len(rows[0]), 0))
        noise = np.column_stack([self.noise[name].sd(values[name]) for name in self.noise])

        def whitened(derivatives: np.ndarray) -> np.ndarray:
            """Return those of the samples over their noise, ``(n_experiments, n_values, ...)``."""
            scaled = derivatives / noise[..., None]
            sampled = np.array(np.split(scaled, len(experiments)))[:, : self.n_samples]
            return np.concatenate([*sampled.swapaxes(0, 1)], axis=1)

        # A run's own unknowns are fitted to each column of G, with their priors as further rows.
        effects = whitened(slopes) @ self.root
        own = np.hstack([whitened(by_own), np.tile(self._own_priors, (len(effects), 1, 1))])
        informative = np.pad(effects, [(0, 0), (0, len(self._own_priors)), (0, 0)])
        informative -= own @ (np.linalg.pinv(own) @ informative)

        margins = np.hsplit(self._margins(timeline, solution), len(experiments))
        return [*map(Outlook, effects, informative, margins, np.split(features, len(experiments)))]

    def _margins(self, timeline: _solve.Timeline, solution: _solve.Solution) -> np.ndarray:
        """Return the band's least margin in each segment of the timeline, ``(n_limits, G)``.

        The prediction is checked within each of the solver's steps, which resolve a peak between
        two rows. Its SD is interpolated between the rows.
        """
        if not self.limits:
            return np.empty((0, len(timeline.span)))
        _, slopes = _slopes(self.fitted, timeline, solution, [each.output for each in self.limits])
        order = np.argsort(timeline.rows)
        sds = self.fitted.of_run(None).uncertainty.sd(slopes[order])

        equations, p, _ = self.fitted.unknowns.unpack(self.fitted.vector)
        inner = np.linspace(solution.edges[:-1], solution.edges[1:], CHECKS_PER_STEP + 1)[1:-1]
        is_stretch = timeline.span[inner.astype(int)] > 0  # a jump passes no values in between
        solution = solution.on(np.union1d(solution.edges, inner[is_stretch]))
        segment = solution.edges[:-1].astype(int)
        elapsed = (solution.edges[1:] - segment) * timeline.span[segment]
        t, inputs = timeline.start[segment] + elapsed, timeline.inputs_at(segment, elapsed)
        path = equations.observed(t, solution.ends.T, inputs | p)

        margins = np.full((len(self.limits), len(timeline.span)), np.inf)
        for limit, at_rows, least in zip(self.limits, sds.T, margins, strict=True):
            sd = np.interp(solution.edges[1:], timeline.rows[order] + 1, at_rows)
            edge = path[limit.output] + (-1 if limit.is_lower else 1) * self.band_factor * sd
            if limit.output in equations.spec.positive:
                edge = edge.clip(min=0)
            margin = limit.margin({limit.output: edge})[:, 0]
            np.minimum.at(least, segment, margin + SOLVER_NOISE * np.abs(edge).max())
        return margins


def _slopes(
    fitted: FittedModel,
    timeline: _solve.Timeline,
    solution: _solve.Solution,
    names: list[str],
    chain_rule: _solve.ChainRule | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return some outputs' derivatives by each run's own estimated start, and by the vector."""
    unknowns = fitted.unknowns
    equations, p, _ = unknowns.unpack(fitted.vector)
    by_start, by_rest = unknowns.sensitivities(
        equations, timeline, p, solution, names, chain_rule=chain_rule
    )
    if not np.isfinite(by_rest).all():
        raise _solve.SimulationError("The sensitivities are not finite.")
    # The estimated initial values of the earlier experiments have no effect on a new one.
    return by_start, np.pad(by_rest, [(0, 0), (0, 0), (unknowns.n_initial, 0)])
