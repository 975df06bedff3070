"""The method behind `failure_probability`: find failures, learn where they lie, and count them.

1. Spread the runs more and more widely, until some fail. Look blindly for isolated failures.
2. Fit the surrogate, and make a `RunPlan` from it at the θ of each bound.
3. If the plans would need many runs, improve the surrogate with a few and return to step 2.
4. Make the plans' runs. These alone give the estimate, so the learning cannot bias it.
5. If the runs show that the surrogate cannot follow the failures, count them by plain sampling.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from hybriduq.uncertainty._rare import exploration
from hybriduq.uncertainty._rare.estimate import (
    COVERAGE_FACTOR,
    NEGLIGIBLE,
    FailureEstimate,
    FailuresByDraw,
)
from hybriduq.uncertainty._rare.plan import POOL, Pool, RunPlan, Tally
from hybriduq.uncertainty._rare.searches import design_point, extreme_thetas
from hybriduq.uncertainty._rare.training_set import TrainingSet
from hybriduq.uncertainty.method import Proposing
from hybriduq.uncertainty.screening import blind_runs, unseen_after
from hybriduq.uncertainty.space import HIGHEST_SCORE, Array, Space

#: The greatest share of the budget that looks blindly for isolated failures.
BLIND_BUDGET = 0.25
#: The most members of an ensemble and values of a `Choice` that are each run once, to rank them.
RANKED_LEVELS = 500

#: The fewest rounds of learning, and the fewest runs in one from each plan. Later rounds take this
#: share of all runs so far, so that the number of rounds grows only with their logarithm.
FEWEST_ROUNDS, LEARNING_RUNS, LEARNING_SHARE = 2, 24, 0.25
#: If the surrogate is full, and still misplaces the limit by this many standard deviations, each
#: round doubles the runs instead. Its fits take a second each, and no longer gain much.
USELESS = 0.5
#: Up to this many rounds, learning goes on for as long as each brings a surprise.
SURPRISED_ROUNDS = 6
#: After those, a bound keeps its θ if the runs there bore the surrogate out to within this many
#: standard deviations. A further search would only chase the surrogate's errors elsewhere.
CONFIRMED = 0.05
#: A round has about as many runs again that look for other failure modes: two thirds of them widely
#: spread, and the rest at the ends of the Markov chains.
WIDE_SHARE = 2 / 3
#: If the known failures lie β standard deviations out, a mode that adds a tenth to them lies about
#: 0.5 further. The spread puts that at 1.3 of its own deviations, which one run in ten exceeds.
MODE_BEYOND, MODE_SCORE, REACH_BEYOND = 0.5, 1.3, 2.0
#: The steps by which runs stray from a worst case inside the box, to show where its peak lies.
STRAYING = (0.005, 0.1)
#: Learning ends when step 4 would cost less than this share of the runs so far, or when it has
#: used this share of the budget.
READY_SHARE, LEARNING_BUDGET = 0.7, 0.45
#: A sample of draws may grow to this share of the runs that are left for learning.
DRAWS_BUDGET = 0.9

#: Step 4 takes at least this many runs divided by rtol, so that a region that the surrogate has
#: wrong, and that holds rtol of the probability, is likely to be met.
CHECKS = 8
#: It takes this many times the runs that its plan predicts, so that one batch is usually enough.
HEADROOM = 1.2
#: The pools get this share of the allowed variance, but not more than 0.16 / rtol² pools.
POOL_SHARE, MOST_POOLS = 0.2, 0.16
#: The most runs that are chosen from one pool, so that few are chosen twice.
RUNS_PER_POOL = POOL // 8
#: An error within this multiple of rtol is reduced by more runs, and a greater one by learning.
NEARLY_CONVERGED = 1.5
#: The next attempt then takes at least this many times the runs.
RETRY_GROWTH = 1.5
#: The multiples of the surrogate's design point at which the model is run, to find a real failure.
DESIGN_STRETCHES = np.array([1.001, 1.01, 1.03, 1.1])

#: Step 5 may follow once learning has cost this share of what plain sampling would. A stall alone
#: is no reason, since the sharp corner of an interlock is often learned a few rounds later.
PATIENCE = 0.1


class FailureSearch:
    """Estimates the bounds of a failure probability. `propose` is the method.

    Parameters
    ----------
    space
        The inputs.
    margins_of
        Turns the outputs (n, m) into margins (n, c), of which a negative one is a failure.
    rtol
        The relative error at which to stop.
    unseen
        The least probability of an isolated failure region that is to be found.
    budget
        The most runs.
    rng
        The source of all draws.
    """

    def __init__(
        self,
        space: Space,
        margins_of: Callable[[Array], Array],
        rtol: float,
        unseen: float,
        budget: int,
        rng: np.random.Generator,
    ) -> None:
        self.space, self.rng = space, rng
        # The runs share the allowed variance equally with a sample of draws.
        self.rtol = rtol / np.sqrt(2) if space.can_draw_more else rtol
        self.n_blind_wanted = min(blind_runs(unseen), int(BLIND_BUDGET * budget))
        self.n_blind = 0  # the runs that could have met any isolated failure region
        self.training = TrainingSet(space, margins_of, budget - len(DESIGN_STRETCHES), rng)
        self.learning_budget = int(LEARNING_BUDGET * budget)
        self.fewest_runs = int(np.ceil(CHECKS / self.rtol))
        # These lists have an entry for the upper bound, and with a box one for the lower bound.
        self.thetas = [np.full(space.k, 0.5)] * (2 if space.k else 1)
        self.limit_sds = [np.inf] * len(self.thetas)  # see `RunPlan`
        self.plans: list[RunPlan] = []
        self.learning_tallies: list[Tally] = []  # of the last round
        self.rivals = np.zeros((0, space.k))

    def propose(self) -> Proposing[FailureEstimate]:
        """Propose runs until the error is within rtol, or the budget is spent."""
        estimate = yield from self._search()
        if self.space.can_draw_more:
            return self._failures_by_draw().generalised(estimate)
        return estimate

    def _search(self) -> Proposing[FailureEstimate]:
        training = self.training
        yield from exploration.find_failures(training, self.learning_budget)
        yield from self._look_for_islands()
        most_levels = RANKED_LEVELS + (training.members if self.space.can_draw_more else 0)
        yield from training.rank_levels(min(most_levels, self.learning_budget - training.n_runs))

        rounds, was_surprised = 0, False
        while True:
            was_surprised |= self._make_plans(may_settle=rounds >= SURPRISED_ROUNDS)
            can_learn = training.n_runs < self.learning_budget
            is_early = rounds < (SURPRISED_ROUNDS if was_surprised else FEWEST_ROUNDS)
            if not is_early and (yield from self._take_more_draws()):
                continue
            if not training.n_failures and (self._n_guided >= training.capacity or not can_learn):
                yield from exploration.search_blindly(training, self.thetas[0])
                if training.spare < LEARNING_RUNS:
                    return exploration.confidence_limit(self.training, self.thetas[0])
                continue

            if self._is_stalled and self._is_counting_cheaper(self.learning_tallies[0]):
                is_plain = [self._is_counting_cheaper(tally) for tally in self.learning_tallies]
                return (yield from self._count(is_plain))

            needed = max(self._runs_needed(plan) for plan in self._estimated_plans())
            affordable = max(self.fewest_runs, READY_SHARE * self._n_guided)
            if can_learn and (is_early or needed > affordable):
                was_surprised = yield from self._learn()
                rounds += 1
            elif estimate := (yield from self._try_to_finish(can_learn)):
                return estimate

    def _try_to_finish(self, can_learn: bool) -> Proposing[FailureEstimate | None]:
        """Steps 4 and 5. Return None if the surrogate should first learn from their runs."""
        training, runs_before = self.training, self.training.n_runs
        tallies = yield from self._estimate(is_last=not can_learn)
        training.error = max(map(_error, tallies))
        n_spent = training.n_runs - runs_before
        could_repeat = can_learn and training.spare > 2 * n_spent

        upper_error = _error(tallies[0])
        highest = tallies[0].probability * (1 + upper_error) if np.isfinite(upper_error) else 1.0
        is_refuted = exploration.plain_runs_refute(training, highest)
        if is_refuted and training.spare < LEARNING_RUNS:
            return exploration.confidence_limit(self.training, self.thetas[0])
        is_plain = [
            is_refuted or (could_repeat and self._is_counting_cheaper(tally)) for tally in tallies
        ]
        if any(is_plain):
            return (yield from self._count(is_plain))
        if training.error > self.rtol and could_repeat:
            # The plans expect too much of the surrogate, and would try as few runs time and again.
            self.fewest_runs = int(RETRY_GROWTH * min(len(each.failed) for each in tallies))
            return None
        return (yield from self._conclude(tallies))

    def _count(self, is_plain: list[bool]) -> Proposing[FailureEstimate]:
        """Step 5, for the bounds that ``is_plain`` marks. The other keeps to step 4."""
        for plan, gives_up in zip(self.plans, is_plain, strict=False):
            plan.is_plain = gives_up
        tallies = yield from self._estimate(is_last=True)
        return (yield from self._conclude(tallies))

    def _look_for_islands(self) -> Proposing[None]:
        """Make the plain runs that ``unseen`` asks for."""
        training = self.training
        if (n := self.n_blind_wanted - training.n_plain) > 0:
            yield from training.run_plain(n)
            training.n_surveyed += n
        self.n_blind = training.n_plain

    def _take_more_draws(self) -> Proposing[bool]:
        """Enlarge a sample of draws if its error is too large. Return whether it grew."""
        if not self.space.can_draw_more or (sample := self._failures_by_draw()).error <= self.rtol:
            return False
        training = self.training
        affordable = int(DRAWS_BUDGET * (self.learning_budget - training.n_runs))
        size = min(sample.size_for(self.rtol / np.sqrt(2)), affordable)
        if size < 2 * sample.size:  # All draws are ranked anew, so a small gain does not pay.
            return False
        training.members = size
        yield from training.rank_levels(RANKED_LEVELS + size)
        return True

    def _failures_by_draw(self) -> FailuresByDraw:
        """Return how the failures that the surrogate predicts are shared among the draws."""
        training, i = self.training, self.space.ensemble
        assert i is not None
        if not training.n_failures:
            return FailuresByDraw(training.members, concentration=1.0)

        def shares(pool: Pool) -> Array:
            members = training.features.level_at(i, pool.z[:, i])
            return np.bincount(members, pool.failing, training.members) / pool.failing.sum()

        # The squared shares of one pool would include that pool's own scatter.
        products = [shares(plan.pool) @ shares(plan.new_pool()) for plan in self._estimated_plans()]
        return FailuresByDraw(training.members, max(products))

    def _make_plans(self, may_settle: bool) -> bool:
        """Step 2. Return whether the search of the box has changed a bound by more than rtol."""
        training = self.training
        training.learn()

        def plan(theta: Array, limit_sd: float) -> RunPlan:
            return RunPlan(training.margin_at(theta), training.chain_starts(), limit_sd, self.rng)

        gain = 0.0
        is_settled = may_settle & (np.array(self.limit_sds) <= CONFIRMED)
        if self.space.k and not is_settled.all():
            earlier = self.plans or [plan(self.thetas[0], self.limit_sds[0])]
            mixtures = [each.mixture for each in earlier]
            thetas, gain, self.rivals = extreme_thetas(training, mixtures, self.thetas)
            self.thetas = list(np.where(is_settled[:, None], self.thetas, thetas))
        self.plans = list(map(plan, self.thetas, self.limit_sds))
        return gain > self.rtol

    def _learn(self) -> Proposing[bool]:
        """Step 3. Return whether a run failed where the surrogate expected no failure."""
        training, upper = self.training, self.plans[0]
        share = 1 if self._is_stalled else LEARNING_SHARE
        n = max(LEARNING_RUNS, int(share * self._n_guided / len(self.plans)))
        n = min(n, training.spare // (2 * (len(self.plans) + 1)))  # Half is left for step 4.
        self.learning_tallies = [Tally() for _ in self.plans]
        for i, (plan, tally) in enumerate(zip(self.plans, self.learning_tallies, strict=True)):
            yield from self._sample(plan, self.thetas[i], tally, n, n_pools=1)
            self.limit_sds[i] = tally.fitted_limit_sd()

        n = min(n, training.capacity // 4)
        n_wide = int(WIDE_SHARE * n)
        distance = max(-special.ndtri(max(upper.predicted, NEGLIGIBLE)), 1)
        spread = (distance + MODE_BEYOND) / MODE_SCORE
        reach = min(distance + REACH_BEYOND, HIGHEST_SCORE)
        thetas = np.vstack([self._around_worst_case(n - n_wide), self.rivals[: n // 2]])
        yield from training.run(np.resize(upper.chain_ends, (len(thetas), self.space.d)), thetas)
        yield from training.run_wide(n_wide, spread, reach)
        return (yield from training.follow_surprise(reach))

    def _around_worst_case(self, n: int) -> Array:
        """Return ``n`` θ that stray from the worst one, in the intervals where it is at no end."""
        worst = self.thetas[0]
        steps = np.geomspace(*STRAYING, n)[:, None] * self.rng.standard_normal((n, len(worst)))
        return np.clip(worst + steps * ~np.isin(worst, [0, 1]), 0, 1)

    def _estimate(self, is_last: bool) -> Proposing[list[Tally]]:
        """Step 4. Return a tally for the upper bound, and for the lower unless it is negligible."""
        tallies: list[Tally] = []
        plans = self._estimated_plans()
        for i, plan in enumerate(plans):
            tally = Tally()
            share = self.training.spare // (len(plans) - i)
            n = int(min(self._runs_needed(plan), share))
            n_pools = self._pools_needed(plan)
            while n > 0:
                yield from self._sample(plan, self.thetas[i], tally, n, n_pools)
                error, done = _error(tally), len(tally.failed)
                if error <= self.rtol or (error > NEARLY_CONVERGED * self.rtol and not is_last):
                    break
                # The error falls with the square root of the runs. Grow by at most a doubling.
                growth = min(HEADROOM * (error / self.rtol) ** 2 - 1, 1)
                n = min(int(np.ceil(growth * done)), share - done)
            self.limit_sds[i] = tally.fitted_limit_sd()
            tallies.append(tally)
        return tallies

    def _sample(
        self, plan: RunPlan, theta: Array, tally: Tally, n: int, n_pools: int
    ) -> Proposing[None]:
        """Choose ``n`` runs from new pools, make them, and enter both in the tally."""
        n_pools = max(n_pools, int(np.ceil(n / RUNS_PER_POOL)))
        chosen = []
        for rows in np.array_split(np.arange(n), n_pools):
            pool = plan.plain_pool() if plan.is_plain else plan.new_pool()
            tally.add_pool(pool)
            if len(rows):
                chosen.append(pool.choose(len(rows), self.rng))
        runs = Pool.stack(chosen)
        failed = yield from self.training.run(runs.z, theta)
        tally.add_runs(runs, failed)
        if plan.is_plain and plan is self.plans[0]:
            self.training.count_as_plain(failed)
            self.n_blind += 0 if self.space.k else n  # They search a box only at one θ.

    def _conclude(self, tallies: list[Tally]) -> Proposing[FailureEstimate]:
        """Return the estimate, after a few runs for the likeliest failure."""
        upper, theta = tallies[0], self.thetas[0]
        if not np.isfinite(_error(upper)):
            return exploration.confidence_limit(self.training, self.thetas[0])
        resolved = [tally for tally in tallies if np.isfinite(_error(tally))]
        probabilities = [min(tally.probability, 1.0) for tally in resolved]

        plan = self.plans[0]
        nearest = min(upper.failing_points, key=np.linalg.norm)
        likeliest_mode = plan.mixture.means[plan.mixture.shares.argmax()]
        z = np.outer(DESIGN_STRETCHES, design_point(plan.margin, [nearest, likeliest_mode]))
        failed = yield from self.training.run(z, theta)
        nearest = min([nearest, *z[failed]], key=np.linalg.norm)

        return FailureEstimate(
            lower=min(probabilities) if len(resolved) == len(self.plans) else 0.0,
            upper=probabilities[0],
            error=max(map(_error, resolved)),
            theta=theta,
            likeliest=self.training.physical(nearest[None], theta)[0],
            unseen=unseen_after(self.n_blind),
        )

    def _is_counting_cheaper(self, tally: Tally) -> bool:
        """Tell whether plain sampling would reach rtol sooner than this plan or a later one."""
        if not self.rtol < _error(tally) < np.inf:
            return False
        by_counting = (COVERAGE_FACTOR / self.rtol) ** 2 / tally.probability
        by_plan = len(tally.failed) * (_error(tally) / self.rtol) ** 2
        by_later_plan = self._n_guided / PATIENCE
        return by_counting < min(by_plan, by_later_plan)

    @property
    def _is_stalled(self) -> bool:
        """Whether the surrogate is full, and has still misplaced the limit."""
        is_full = self._n_guided > self.training.capacity
        return is_full and bool(self.learning_tallies) and self.limit_sds[0] > USELESS

    @property
    def _n_guided(self) -> int:
        """The runs that have gone into finding and learning the failures."""
        return self.training.n_runs - self.training.n_surveyed

    def _estimated_plans(self) -> list[RunPlan]:
        """Return the plans of step 4."""
        return self.plans if self.plans[-1].predicted >= NEGLIGIBLE else self.plans[:1]

    def _runs_needed(self, plan: RunPlan) -> float:
        """Return the runs that bring a plan's error to rtol, if its chances π are right."""
        if plan.predicted == 0:
            return np.inf
        allowed_variance = (1 - POOL_SHARE) * self._allowed_variance(plan)
        return max(HEADROOM * plan.pool.run_variance() / allowed_variance, self.fewest_runs)

    def _pools_needed(self, plan: RunPlan) -> int:
        """Return the pools that make the error of the surrogate's own mean small."""
        needed = plan.pool.failing.var() / POOL / (POOL_SHARE * self._allowed_variance(plan))
        return int(max(np.ceil(min(needed, MOST_POOLS / self.rtol**2)), 1))

    def _allowed_variance(self, plan: RunPlan) -> float:
        return float(self.rtol * plan.pool.failing.mean() / COVERAGE_FACTOR) ** 2


def _error(tally: Tally) -> float:
    """Return the relative error that holds with the stated confidence."""
    return COVERAGE_FACTOR * tally.relative_sd
