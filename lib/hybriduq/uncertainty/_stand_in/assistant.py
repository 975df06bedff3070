"""Sampling in which a stand-in answers most runs, and the model answers the doubtful ones.

Each run of the sample goes to the model with a chance π that grows with the stand-in's doubt. If
the stand-in said g and the model says y, the run counts as

    g + (y - g) / π,

and a run that stays with the stand-in counts as g. On average that is y, however wrong the stand-in
is (the Horvitz-Thompson estimator). So its errors only add scatter between the sequences, which the
sample's error shows like any other. A good stand-in saves runs, and a bad one does no harm.

The stand-in also shows where the variance comes from. If that is a rare regime, the sample's rows
are drawn there more often (`weighted_rows`), so their number does not grow as it gets rarer.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hybriduq.uncertainty._sampling.blocks import Blocks
from hybriduq.uncertainty._sampling.double_loop import least_runs, sample
from hybriduq.uncertainty._sampling.sampler import EstimatedRuns, RowProposal
from hybriduq.uncertainty._sampling.weighted_rows import ImportanceDensity
from hybriduq.uncertainty._stand_in.stand_in import Scales, StandIn, variance_error
from hybriduq.uncertainty._surrogate.basis import Rescaling
from hybriduq.uncertainty.anomalies import find_anomalies
from hybriduq.uncertainty.distribution import stored
from hybriduq.uncertainty.emulator import Emulator, Scatter
from hybriduq.uncertainty.method import Estimate, Proposal, Proposing, Runs, constant_outputs
from hybriduq.uncertainty.piles import find_piles
from hybriduq.uncertainty.screening import Search
from hybriduq.uncertainty.space import Array, Space

#: The fewest and the most points at which the stand-in is asked in a round. Between the two, they
#: hold at most this many output values, and are at most this share of the planned sample.
CANDIDATES, CANDIDATE_VALUES, CANDIDATE_SHARE = (2**10, 2**17), 2**22, 1 / 8
#: Their θ are stretched towards the faces of the box, where most extremes lie.
THETA_STRETCH = 2
#: The most rounds of learning. Each takes this share of the runs that sampling would take then,
#: within the limits, and no more than the last share of the runs that are left.
ROUNDS, ROUND_SHARE, ROUND_RUNS, SPARE_SHARE = 8, 1 / 12, (48, 500), 1 / 8
#: Experts are good enough once their error is this share of the mean doubt, which then comes from
#: elsewhere, or is below this many SDs, which costs next to no runs.
AIM_SHARE, LEAST_AIM = 0.1, 3e-4
#: This share of the mean doubt is added to every run's, in case the doubt itself is wrong.
DEFENCE = 0.3
#: Student's t of the sample's error, and the least kurtosis that its size is planned for.
STUDENT, LEAST_KURTOSIS = 2.8, 2
#: π is at least this times the doubt over the kurtosis. One run's correction then moves a result by
#: about a fortieth of tol, so the error rests on many corrections and not on a lucky few.
LEAST_RATE = 0.2
#: The fewest independent points of the sample, and the fewest runs of the model in each batch.
LEAST_POINTS, LEAST_RUNS = 2**13, 24
#: If the model would answer more than this share of the sample, it answers all.
MOST_SHARE = 0.4
#: The stand-in answers at most this many runs, or this many for each run that is allowed, and at
#: most this many output values. That is some twenty seconds' work.
MOST_ANSWERS, ANSWERS_PER_RUN, MOST_ANSWERED_VALUES = 2**24, 3, 2**27
#: A box takes about this many further samples for each of its intervals, at fixed θ.
SAMPLES_PER_INTERVAL = 8
#: If a few large corrections put tol out of reach, sampling starts again with a stand-in that has
#: learnt from them. It does so at most this often.
RESTARTS = 2
#: The share of the runs that are left which a plan may expect to use, as their number is random.
PLANNED_SHARE = 0.8
#: Weighted rows are less evenly spread than plain ones, and slower to draw. They are used if they
#: promise to be this many times fewer.
LEAST_SAVING = 2
#: An answer of the stand-in takes about as long as this many terms of a polynomial.
WORK_OF_ANSWER = 128


class Survey(NamedTuple):
    """What a stand-in makes of n random runs."""

    z: Array  #: (n, d)
    x: Array  #: (n, n_inputs)
    squares: Array  #: (n, m), of its outputs' distances from their means, over the variances
    variances: Array  #: (m,), in the units of the doubt
    doubt: Array  #: (n,), the floor included
    floor: float  #: added to every run's doubt


class Plan(NamedTuple):
    """How the model and a stand-in will share a sample."""

    density: ImportanceDensity | None
    floor: float  #: as in `Survey`
    gain: float  #: π = gain × doubt × the row's weight, up to one
    share: float  #: the mean of π
    least_share: float  #: below which the corrections' scatter outweighs the further rows
    answers: float  #: about how many runs the sample will need
    variance: float  #: of the output that needs most of them, in the units of the doubt


class Assistant:
    """Learns a stand-in from a ``search`` and earlier runs ``x`` and ``y``, and samples with it.

    It makes at most ``budget`` runs. ``suspects`` are as for `sample`.
    """

    _stand_in: StandIn
    _mean_doubt: float

    def __init__(
        self,
        space: Space,
        search: Search,
        x: Array,
        y: Array,
        suspects: Array | None,
        budget: int,
        rng: np.random.Generator,
    ) -> None:
        self.space, self.spare, self.rng = space, budget, rng
        self._search, self._x, self._y = search, [search.x, x], [search.y, y]
        self._suspects = suspects
        self._width = Blocks(space, over_box=True).width
        self._misfit = np.zeros(y.shape[1])
        #: The mean square of the `variance_error` over the doubt, at runs that were new to it.
        self._underrating = 1.0

    def estimate(self, tol: float, error: float, is_noisy: bool) -> Proposing[Estimate]:
        """Learn while that saves runs, and then sample until the ``error`` so far meets ``tol``."""
        # With tol=0, plan for the error of a plain sample whose every run gave a whole row.
        aim = tol or 1 / np.sqrt(self.spare)
        survey = self._fit(previous=None, n_answers=np.inf)
        plan = self._plan(survey, aim)
        for round_number in range(ROUNDS):
            wanted = ROUND_SHARE * plan.share * plan.answers
            if round_number and wanted < ROUND_RUNS[0]:
                break
            count = int(min(np.clip(wanted, *ROUND_RUNS), SPARE_SHARE * self.spare))
            yield from self._run_doubtful(survey, count, error)
            survey = self._fit(self._stand_in, plan.answers)
            plan = self._plan(survey, aim)

        restarts = 0
        while plan.share <= MOST_SHARE or self.spare < plan.answers:
            density = ImportanceDensity.fit(survey.z, survey.squares.max(axis=1), self.rng)
            weighted = self._plan(survey, aim, density)
            if LEAST_SAVING * weighted.answers <= plan.answers:
                plan = weighted
            if estimate := (yield from self._sample(plan, tol, restarts < RESTARTS)):
                return self._completed(estimate, plan, tol, is_noisy)
            restarts += 1
            survey = self._fit(self._stand_in, plan.answers)
            plan = self._plan(survey, aim)
        return (
            yield from sample(
                self.space, tol, self.spare, LEAST_POINTS, self.rng, suspects=self._suspects
            )
        )

    def _fit(self, previous: StandIn | None, n_answers: float) -> Survey:
        """Fit the stand-in to all runs so far, and ask it about random ones."""
        x, y = np.concatenate(self._x), np.concatenate(self._y)
        n = min(CANDIDATE_VALUES / max(y.shape[1], self.space.d), CANDIDATE_SHARE * n_answers)
        n = int(np.clip(n, *CANDIDATES))
        scores = self.rng.standard_normal((n, self.space.d + self.space.k))
        scores[:, self.space.d :] *= THETA_STRETCH
        z, candidates = self.space.runs_at(scores)

        constant = constant_outputs(y, self._search.resolution)
        if previous and np.array_equal(constant, previous.scales.sd == 0):
            scales = previous.scales
        else:
            scales, previous = _scales(self.space, candidates, self._search, y, constant), None
        aim = max(AIM_SHARE * self._mean_doubt, LEAST_AIM) if previous else LEAST_AIM
        self._stand_in = StandIn(scales, x, y, previous, aim, self.rng)

        predicted, doubt = self._stand_in(candidates)
        self._mean_doubt = float(doubt.mean())
        floor = DEFENCE * self._mean_doubt + float(np.finfo(np.float32).eps)
        u = scales.standardised(predicted)
        squares = (u - u.mean(axis=0)) ** 2
        variances = squares.mean(axis=0).clip(floor)
        return Survey(z, candidates, squares / variances, variances, doubt + floor, floor)

    def _run_doubtful(self, survey: Survey, count: int, error: float) -> Proposing[None]:
        """Make runs in proportion to their doubt, and see how well that foretold the errors."""
        chances = survey.doubt / survey.doubt.sum()
        picks = self.rng.choice(len(chances), count, replace=False, p=chances)
        runs = yield Proposal(survey.x[picks], error, exchangeable=True)
        predicted, doubt = self._stand_in(runs.x)
        errors = self._record(runs, predicted)
        self._underrating = np.mean((errors / (doubt + survey.floor)) ** 2)

    def _plan(self, survey: Survey, tol: float, density: ImportanceDensity | None = None) -> Plan:
        """Return the size of the sample that ``tol`` needs, and the model's part in it."""
        weights = density.likely_weights(survey.z) if density else np.ones(len(survey.z))
        # An SD from n points has the relative variance (kurtosis - 1) / 4n. Small weights on the
        # tails act as a smaller kurtosis.
        usual = survey.squares.mean(axis=0)  # one, unless the output hardly varies
        kurtoses = usual + weights @ (survey.squares - usual) ** 2 / len(weights)
        kurtosis = max(kurtoses.max(), LEAST_KURTOSIS)
        variance = survey.variances[kurtoses.argmax()]
        rows = max((STUDENT / tol) ** 2 * (kurtosis - 1) / 4, LEAST_POINTS / 2)

        # At this gain, the corrections add about as much variance as the sample has anyway.
        rate = max(self._underrating * survey.doubt.mean() / variance, LEAST_RATE)
        gain = rate / (kurtosis * variance)
        # A run of the weight w is drawn 1 / w times as often as in the survey.
        share = np.average(np.minimum(gain * survey.doubt * weights, 1), weights=1 / weights)
        # A stand-in that misses the share ρ of the variance multiplies a row's variance by
        # (1 + ρ / π)², and the runs pay for rows in proportion to 1 / π. So π = ρ is best.
        missed = np.minimum((survey.doubt - survey.floor) / variance, 1).mean() ** 2
        return Plan(density, survey.floor, gain, share, missed, self._width * rows, variance)

    def _record(self, runs: Runs, predicted: Array) -> Array:
        """Keep runs for the next fit, and return the stand-in's `variance_error` at them."""
        good = runs.good
        self._x.append(runs.x[good])
        self._y.append(runs.y[good])
        self.spare -= runs.cost
        if good.any():
            self._misfit = np.median(np.abs(runs.y - predicted)[good], axis=0)
        y = np.where(good[:, None], runs.y, predicted)
        u, true_u = map(self._stand_in.scales.standardised, (predicted, y))
        return variance_error(u, true_u - u).max(axis=1)

    def _effort(self, plan: Plan, tol: float) -> tuple[float, int, bool]:
        """Return a factor on every π, the most answers, and whether the runs allow the plan."""
        most = max(MOST_ANSWERS, ANSWERS_PER_RUN * self.spare)
        most = min(most, MOST_ANSWERED_VALUES // len(self._misfit))
        runs = PLANNED_SHARE * self.spare
        affordable = runs / (plan.share * min(plan.answers, most))
        # The corrections' error depends on how many there are. So if the stand-in may not answer
        # as often as the plan asks, the same number must come from fewer answers.
        n_samples = 1 + SAMPLES_PER_INTERVAL * self.space.k
        wanted = max(n_samples * plan.answers / most, 1)
        # If runs are short, every π is lowered instead, while that pays. With tol=0 they are to
        # be spent.
        factor = min(wanted, affordable) if tol else affordable
        factor = max(factor, min(plan.least_share / plan.share, 1))
        answers = min(runs / (factor * plan.share), most)
        least = least_runs(self.space) if tol else max(least_runs(self.space), self.spare)
        return factor, int(max(answers, least)), affordable > 1

    def _sample(self, plan: Plan, tol: float, may_restart: bool) -> Proposing[Estimate | None]:
        """Answer the proposals of the sampling method. Return None if it should start again."""
        factor, most_answers, is_affordable = self._effort(plan, tol)
        method = sample(
            self.space, tol, most_answers, LEAST_POINTS, self.rng, plan.density, self._suspects
        )
        proposal, answered, added_variance, n_blind = next(method), 0, 0.0, 0.0
        while True:
            n = len(proposal.x)
            if isinstance(proposal, RowProposal):
                weights, uniforms = proposal.weights, proposal.uniforms
            else:
                weights, uniforms = np.ones(n), self.rng.random(n)
            y, doubt = self._stand_in(proposal.x)

            planned = factor * plan.gain * (doubt + plan.floor) * weights
            if tol:
                picks, chance = _picked_by_chance(planned, uniforms, self.spare)
            else:  # every run is to be spent, so each proposal gets its share of those left
                share = n / max(most_answers - answered, n)
                count = min(max(int(np.ceil(share * self.spare)), LEAST_RUNS), self.spare)
                picks, chance = _picked_by_priority(planned, uniforms, count)
            answered += n
            # Only the runs A and B are independent, and no place is checked less than this.
            n_blind += np.min(chance / weights) * n * 2 / self._width

            chance, predicted = chance[picks], y[picks]
            if len(picks):
                runs = yield Proposal(proposal.x[picks], proposal.error)
                errors = weights[picks] * self._record(runs, predicted)
                added_variance += np.sum((errors / chance) ** 2 * (1 - chance))
                y[picks[runs.good]] = runs.y[runs.good]  # a failed run keeps the prediction

            n_answers = max(answered, min(2 * plan.answers, most_answers))
            added_error = self._added_error(added_variance, n_answers, plan)
            if may_restart and is_affordable and added_error > tol > 0:
                return None

            correction = y[picks] - predicted
            resolution = self._search.resolution
            answer = EstimatedRuns(
                proposal.x, y, resolution, picks=picks, correction=correction, chance=chance
            )
            try:
                proposal = method.send(answer)
            except StopIteration as finished:
                return replace(finished.value, n_blind=n_blind)

    def _added_error(self, added_variance: float, n_answers: float, plan: Plan) -> float:
        """Return the error that the corrections so far leave in a sample of ``n_answers``.

        ``added_variance`` is Σ (error / π)² (1 - π) over them. Four of a row's runs enter an index,
        each with about a quarter of its error.
        """
        rows = n_answers / self._width
        return STUDENT * np.sqrt(added_variance) / (4 * plan.variance * rows)

    def _completed(self, estimate: Estimate, plan: Plan, tol: float, is_noisy: bool) -> Estimate:
        """Add the stand-in's misfit, its search of the box, and the noise that its answers lack."""
        assert estimate.distribution is not None
        blind = slice(self._search.n_blind)
        predicted, _ = self._stand_in(self._search.x[blind])
        residuals = self._search.y[blind] - predicted
        piles = find_piles(self._search.y[blind], predicted)
        distribution = replace(estimate.distribution, misfit=self._misfit, piles=piles)

        if is_noisy:  # the model's own answers have their noise already
            lacking = Scatter(predicted, residuals * np.sqrt(1 - min(plan.share, MOST_SHARE)))
            samples = [lacking.added_to(y, slice(None)) for y in distribution.samples(slice(None))]
            distribution = replace(distribution, samples=partial(stored, samples))
        if not self.space.k:
            return replace(estimate, distribution=distribution)

        scatter = Scatter(predicted, residuals) if is_noisy else None
        emulator = Emulator(self.space, partial(_predict, self._stand_in), WORK_OF_ANSWER, scatter)
        distribution = replace(distribution, at_extremes=emulator.at_extremes)
        error = estimate.error
        if error > tol:  # the runs have ended, and too few may have corrected a bias at some θ
            sd = np.where(self._stand_in.scales.sd > 0, self._stand_in.scales.sd, np.inf)
            error = max(error, find_anomalies(self._search.theta[blind], residuals / sd).bias)
        return replace(estimate, distribution=distribution, error=error)


def _picked_by_chance(planned: Array, uniforms: Array, spare: int) -> tuple[Array, Array]:
    """Return the runs that go to the model, and every run's π.

    π = min(c × ``planned``, 1). The factor c is one, unless that would give fewer than
    `LEAST_RUNS`, or take nearly all of the ``spare`` runs.
    """
    chance = np.minimum(planned * max(1, LEAST_RUNS / planned.sum()), 1)
    chance *= min(1, PLANNED_SHARE * spare / chance.sum())
    return np.flatnonzero(uniforms < chance)[:spare], chance


def _picked_by_priority(planned: Array, uniforms: Array, count: int) -> tuple[Array, Array]:
    """Return the same, for the c at which exactly ``count`` runs are picked.

    That c is the one at which the next run would just be picked. It does not depend on a picked
    run's own uniform number, so the estimate stays unbiased. This is priority sampling.
    """
    if count >= len(planned):
        return np.arange(len(planned)), np.ones(len(planned))
    needed = uniforms / planned
    order = np.argpartition(needed, count)
    return np.sort(order[:count]), np.minimum(needed[order[count]] * planned, 1)


def _predict(stand_in: StandIn, z: Array, x: Array, outputs: slice) -> Array:
    return stand_in(x).y[:, outputs]


def _scales(space: Space, x: Array, search: Search, y: Array, constant: Array) -> Scales:
    """Return the scales of random inputs ``x``, and of the outputs of a search and all runs."""
    typical = search.y[: search.n_blind]
    weights = np.full(len(x), 1 / len(x))
    inputs = {
        column: Rescaling.suited(x[:, column], weights, variable.support[0], variable.random)
        for column, variable in zip(space.positions, space.variables, strict=True)
    }
    rescaled = np.array([scale(x[:, column]) for column, scale in inputs.items()])
    # A regime that only an aimed run has found counts as if one more blind run had found it.
    sd = np.maximum(typical.std(axis=0), np.ptp(y, axis=0) / np.sqrt(len(y)) / 2)
    sd[constant] = 0
    return Scales(inputs, rescaled.mean(axis=1), rescaled.std(axis=1), typical.mean(axis=0), sd)
