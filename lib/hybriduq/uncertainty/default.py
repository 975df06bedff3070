"""The default method: fit polynomials, search for what they miss, and sample if they miss much.

1. `_surrogate` fits a polynomial expansion, which settles a smooth model in about a hundred runs.
2. `screening` looks for regimes that those runs have missed.
3. If the model is noisy, the expansion is fitted to as many runs as it takes to average that out.
4. If the expansion stalls or fails the search, the model has jumps, kinks or heavy tails. Then
   `_sampling` takes over, with a network from `_stand_in` that answers most of its runs.
"""

from dataclasses import replace

import numpy as np

from hybriduq.uncertainty import screening
from hybriduq.uncertainty._sampling.double_loop import sample
from hybriduq.uncertainty._stand_in.assistant import Assistant
from hybriduq.uncertainty._surrogate.averaging import Averaging, NoiseSigns, first_signs_of_noise
from hybriduq.uncertainty._surrogate.explorer import FEWEST_POINTS, Explorer, Given, can_cross
from hybriduq.uncertainty.anomalies import find_anomalies
from hybriduq.uncertainty.census import census, combinations
from hybriduq.uncertainty.method import Budget, Estimate, Proposing, constant_outputs
from hybriduq.uncertainty.space import Space
from hybriduq.uncertainty.twins import Twins, credit_noise

#: The fewest runs with which a stand-in can be learnt and used.
STAND_IN_RUNS = 200
#: With tol=0, the surrogate gets all runs up to this many, and half of any more.
SURROGATE_RUNS = 500
#: The most output values that the search keeps.
SEARCH_VALUES = 2**25
#: The fewest blind runs of a search, however many a table has given.
LEAST_BLIND = 16
#: The share of the runs that are left which a stage sets aside for twins, if the model is noisy.
TWIN_SHARE = 1 / 5
#: The error of a surrogate that calls an output constant which is not. Its SD is wholly wrong.
WORST_ERROR = 1


def default_method(
    space: Space,
    tol: float,
    unseen: float,
    max_runs: int,
    rng: np.random.Generator,
    given: Given | None = None,
) -> Proposing[Estimate]:
    """Return the surrogate's estimate if it holds, and otherwise the sampled one."""
    if space.ensemble is not None and not can_cross(space, max_runs):
        return (yield from sample(space, tol, max_runs, screening.blind_runs(unseen), rng))
    if max_runs < FEWEST_POINTS:
        raise ValueError(f"max_runs is too few: give at least {FEWEST_POINTS - max_runs} more.")

    budget = Budget(max_runs)
    stages = Stages(space, tol, budget, rng)
    fitted = yield from budget.pay_for(stages.fit(given))
    fitted = yield from budget.pay_for(stages.search(fitted, unseen, given))
    if stages.can_average:
        fitted = yield from budget.pay_for(stages.average(fitted))
    if stages.needs_sampling(fitted):
        return (yield from budget.pay_for(stages.sample(fitted)))
    return fitted


class Stages:
    """The four stages, and what each leaves to the later ones. Each improves the estimate so far.

    Attributes
    ----------
    explorer
        The surrogate and its runs.
    noise
        What those runs show of noise.
    twins
        The pairs of runs that measure it.
    found
        The runs of the search, if there was one.
    suspects
        The θ at which those runs depart from the surrogate, if there is a box.
    """

    noise: NoiseSigns
    twins: Twins

    def __init__(self, space: Space, tol: float, budget: Budget, rng: np.random.Generator) -> None:
        self.space, self.tol, self.budget = space, tol, budget
        self._held_back = 0 if tol else max(budget.left - SURROGATE_RUNS * space.members, 0) // 2
        self.explorer = Explorer(space, budget.left - self._held_back, rng)
        # Later stages have their own random numbers, which do not depend on the fit's round-off.
        self._search_rng, self._sample_rng, self._noise_rng = rng.spawn(3)
        self.found: screening.Search | None = None
        self.suspects: np.ndarray | None = None

    @property
    def can_average(self) -> bool:
        """Whether there is noise that the surrogate can average out."""
        return self.noise.present and self.space.ensemble is None

    def fit(self, given: Given | None) -> Proposing[Estimate]:
        """Stage 1: fit the surrogate until it meets tol, stalls, or meets noise that matters."""
        yield from self.explorer.start(given)
        self.noise = yield from first_signs_of_noise(self.explorer, self.tol)
        self.twins = Twins(self.space, self.noise.rounding, self._noise_rng)
        if not (self.can_average and self.noise.matters):
            yield from self.explorer.explore(self.tol, 2 * STAND_IN_RUNS - self._held_back)
        fitted = self.explorer.estimate()
        return replace(fitted, n_blind=fitted.n_blind + given.n_blind) if given else fitted

    def search(self, fitted: Estimate, unseen: float, given: Given | None) -> Proposing[Estimate]:
        """Stage 2: look for what the surrogate has missed, and judge it by those runs."""
        left, is_trusted = self.budget.left, self.explorer.meets(self.tol)
        if not left or (is_trusted and unseen == 1):
            return fitted

        n_blind = screening.blind_runs(unseen)
        if given:
            n_blind = max(n_blind - int(given.n_blind), LEAST_BLIND)
        most_runs = left - int(TWIN_SHARE * left) if self.noise.twins_differ else left
        if not is_trusted and left >= 2 * STAND_IN_RUNS:
            # Sampling will follow. The search teaches its stand-in, and leaves it half of the runs.
            n_blind, most_runs = max(n_blind, STAND_IN_RUNS), left // 2
        elif not is_trusted:
            n_blind = left
        most_runs = min(most_runs, SEARCH_VALUES // len(fitted.constant))

        self.found = found = yield from screening.search(
            self.space, n_blind, most_runs, fitted.error, self._search_rng
        )
        if self.tol:  # failed runs add more than their share to the error, so less is of no use
            self.tol = max(self.tol, found.failed.value)
        fitted = replace(fitted, failed=found.failed)
        return self._judged(fitted, found) if found.n_blind else fitted

    def average(self, fitted: Estimate) -> Proposing[Estimate]:
        """Stage 3: fit the surrogate to enough runs to average the noise out."""
        averaging = Averaging(self.explorer, self.found, self.twins, self.budget.left)
        averaged = yield from averaging.estimate(self.tol, self.noise.twins_differ, fitted.n_blind)
        if self.space.k and self.found and self.found.n_blind:
            residuals = averaging.residuals_at(self.found)
            averaged = replace(averaged, error=max(averaged.error, self._local_bias(residuals)))
        return replace(averaged, failed=fitted.failed)

    def needs_sampling(self, fitted: Estimate) -> bool:
        """Whether the surrogate falls short of tol, and there are runs to learn a stand-in from."""
        is_met = self.tol > 0 and fitted.error <= self.tol
        has_searched = self.found is not None and self.found.n_blind > 0
        return not is_met and has_searched and self.budget.left >= STAND_IN_RUNS // 2

    def sample(self, fitted: Estimate) -> Proposing[Estimate]:
        """Stage 4: sample, unless every combination of the inputs can be run."""
        space, tol, budget, found = self.space, self.tol, self.budget, self.found
        assert found is not None
        if tol and combinations(space) <= budget.left:
            return (yield from census(space, tol, budget.left))

        variance = found.y[: found.n_blind].var(axis=0)
        if self.noise.twins_differ:
            aim, most_runs = tol or 1 / np.sqrt(budget.left), int(TWIN_SHARE * budget.left)
            yield from self.twins.refine(variance, aim, most_runs, fitted.error)
        noise_error = self.twins.error(variance)

        x, y = self.explorer.runs
        assistant = Assistant(space, found, x, y, self.suspects, budget.left, self._sample_rng)
        aim = max(tol - noise_error, tol / 2)
        sampled = yield from assistant.estimate(aim, fitted.error, self.noise.present)
        if self.noise.present and not np.any(sampled.noise):
            sampled = credit_noise(sampled, self.twins.variance, noise_error)
        sampled = replace(sampled, constant=sampled.constant & fitted.constant)

        best = min(sampled, fitted, key=lambda estimate: estimate.error)
        return replace(best, n_blind=fitted.n_blind + sampled.n_blind, failed=fitted.failed)

    def _judged(self, fitted: Estimate, found: screening.Search) -> Estimate:
        """Return the surrogate's estimate, with the error that the runs of the search show."""
        surrogate = self.explorer.surrogate
        expansion = surrogate.physical
        sd = np.where(fitted.constant, np.inf, np.sqrt(expansion.variance))
        predicted = expansion.predict(found.z, found.x)
        shown = screening.error_shown(predicted, found, expansion.coefficients[0], sd)

        with_first_run = np.vstack([surrogate.runs[0], found.y])
        constant = fitted.constant & constant_outputs(with_first_run, found.resolution)
        shown[fitted.constant & ~constant] = WORST_ERROR
        error = max(fitted.error, shown.max(), self._local_bias((found.y - predicted) / sd))

        if all(not variable.random for variable in self.space.variables):
            # Each run is then the mean at its θ, so one run alone can lie beyond a bound.
            above = found.y.max(axis=0) - predicted.max(axis=0)
            below = predicted.min(axis=0) - found.y.min(axis=0)
            error = max(error, np.max(np.maximum(above, below) / sd))
        n_blind = fitted.n_blind + found.failed.n
        return replace(fitted, error=error, constant=constant, n_blind=n_blind)

    def _local_bias(self, residuals: np.ndarray) -> float:
        """Return how far the search's ``residuals``, in SDs, put the fit off at some θ."""
        if not (self.space.k and self.found):
            return 0.0
        blind = slice(self.found.n_blind)
        self.suspects, bias = find_anomalies(self.found.theta[blind], residuals[blind])
        return bias
