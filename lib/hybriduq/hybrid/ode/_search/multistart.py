"""The search for the best fit of a model without a network.

The fit descends from the user's guess. If what it leaves looks like noise, that is the end.
Otherwise the minimum may be a false one, or the model may just be wrong, and only other starts can
tell. There are two kinds:

- A *repair* is the best fit so far, with one suspect parameter put back to its guess, or to the
  size at which the data would show its effect. Each new best fit gets one.
- A *fresh* start is scattered about the guess.

The search ends when the best fit looks sound, when a fresh start arrives at it too, or when
several starts in a row have not improved on it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hybriduq.hybrid.ode._search.false_minima import (
    has_pattern,
    idle_parameters,
    is_hopeless,
    is_stuck,
)
from hybriduq.hybrid.ode._search.logarithms import descend_from
from hybriduq.hybrid.ode._solve import SimulationError
from hybriduq.hybrid.ode.estimation.misfit import Evaluation, Misfit
from hybriduq.hybrid.ode.estimation.training_run import Trained
from hybriduq.hybrid.ode.learned.scaling import natural_scale

MOST_ITERATIONS = 300  # of one descent
PULLED_ITERATIONS = 15  # of the descent that only brings another start near the data
#: The starts in a row that may fail to improve on a fit, and on one that explains nothing.
PATIENCE, PATIENCE_IF_HOPELESS = 3, 6
#: A fresh start is the best of this many draws, each parameter within this factor of its guess.
N_DRAWS, SCATTER = 3, 10.0
#: Descents whose log likelihoods are this close have reached the same minimum.
SAME_MINIMUM = 0.5
#: A repair must change the sum of squares by this share, or it has not left its plateau.
LEAST_CHANGE = 0.01


def best_fit(
    misfit: Misfit,
    guess: np.ndarray,
    noise: np.ndarray | None,
    max_iter: int | None,
    is_refit: bool = False,
) -> Trained:
    """Return the best fit that is found. ``noise`` is that of `TrainingRun.problem`.

    ``max_iter`` limits each descent. If it cuts off the first one, there are no others.
    ``is_refit`` says that the guess came from a search, which has looked into any pattern already.
    """

    def may_be_false(trained: Trained) -> bool:
        if max_iter and not trained.fit.converged:
            return False
        if is_refit:
            return is_hopeless(trained)
        return is_hopeless(trained) or is_stuck(trained) or has_pattern(trained, noise)

    return _search(misfit, guess, noise, max_iter or MOST_ITERATIONS, may_be_false)


def rough_fit(misfit: Misfit, guess: np.ndarray) -> Trained:
    """Fit a hybrid without its network. A pattern in the residuals is then to be expected."""
    # Noise estimated from a model that lacks its network would be misfit, so weigh by spread.
    noise, spec = _spreads(misfit), misfit.unknowns.spec

    # A learned term without a guess can start a thousand times too small. The parameters would run
    # off to make up for it, so it first moves while they are held at their guesses.
    guessed = [name for name in misfit.unknowns.names if spec.parameters.get(name)]
    if guessed and any(name not in guessed for name in spec.learn):
        held = {name: (spec.parameters[name], spec.parameters[name]) for name in guessed}
        alone = misfit.changed(spec=replace(spec, bounds=spec.bounds | held))
        with suppress(SimulationError):
            guess = descend_from(alone, alone.evaluate(guess), noise, PULLED_ITERATIONS).end.vector
    return _search(misfit, guess, noise, MOST_ITERATIONS, is_hopeless)


def _search(
    misfit: Misfit,
    guess: np.ndarray,
    noise: np.ndarray | None,
    max_iter: int,
    may_be_false: Callable[[Trained], bool],
) -> Trained:
    best = failure = None
    try:
        best = descend_from(misfit, misfit.evaluate(guess), noise, max_iter)
    except SimulationError as error:
        failure = error
    if best and not may_be_false(best):
        return best

    starts = _Starts(misfit, guess)
    n_in_vain = 0
    while n_in_vain < (PATIENCE_IF_HOPELESS if not best or is_hopeless(best) else PATIENCE):
        repair = starts.repair(best) if n_in_vain == 0 else None
        latest = None
        if start := repair or starts.fresh():
            with suppress(SimulationError):
                near = descend_from(starts.pulled, start, noise, min(PULLED_ITERATIONS, max_iter))
                latest = descend_from(misfit, misfit.evaluate(near.fit.parameters), noise, max_iter)
        n_in_vain += 1
        if latest is None:
            continue

        gain = _score(best) - _score(latest) if best else np.inf
        if best is None or gain > 0:
            best = latest
        if not may_be_false(best):
            return best
        if gain > SAME_MINIMUM:
            n_in_vain = 0
        # Many starts end on the same plateau, so for a hopeless fit that proves nothing.
        elif gain > -SAME_MINIMUM and not repair and not is_hopeless(best):
            return best

    if best is None:
        raise SimulationError(f"The fit cannot start from these values. {failure}") from failure
    if is_stuck(best) or (is_hopeless(best) and idle_parameters(best).any()):
        return replace(best, fit=replace(best.fit, converged=False))
    return best


class _Starts:
    """Proposes other starts, with the signs and the initial values of the guess.

    They are solved with the states pulled towards the measurements, so that they neither blow up
    nor run out of phase.
    """

    def __init__(self, misfit: Misfit, guess: np.ndarray) -> None:
        unknowns = misfit.unknowns
        self.pulled = misfit.pulled()
        self.guess = guess
        self.is_parameter = np.arange(len(guess)) >= unknowns.initial_entries.size
        self.rng = np.random.default_rng(0)  # a mechanistic fit does not depend on the user's seed
        self.repairs: set[bytes] = set()

    def repair(self, best: Trained | None) -> Evaluation | None:
        """Return the most promising repair. Without any fit so far, the guess is repaired."""
        values = best.fit.parameters if best else self.guess
        is_suspect = self.is_parameter
        if best and not (is_stuck(best) or is_hopeless(best)):
            is_suspect = idle_parameters(best)
        if not is_suspect.any():
            return None

        natural = self._natural_sizes(values, is_suspect)
        # Each row says which values are replaced: one of the suspects, or all of them.
        is_replaced = np.vstack([np.diag(is_suspect)[is_suspect], is_suspect])
        candidates = [np.where(is_replaced, other, values) for other in (self.guess, natural)]
        trials = self._solved(np.vstack(candidates))
        if best and (unchanged := self.pulled.try_evaluate(values)):
            least = LEAST_CHANGE * self._cost(unchanged)
            trials = [t for t in trials if abs(self._cost(t) - self._cost(unchanged)) > least]
        untried = [trial for trial in trials if trial.vector.tobytes() not in self.repairs]
        chosen = min(untried, key=self._cost, default=None)
        if chosen:
            self.repairs.add(chosen.vector.tobytes())
        return chosen

    def fresh(self) -> Evaluation | None:
        """Return the best of a few random starts."""
        powers = self.rng.uniform(-1, 1, (N_DRAWS, len(self.guess)))
        trials = self._solved(self.guess * SCATTER ** (powers * self.is_parameter))
        return min(trials, key=self._cost, default=None)

    def _natural_sizes(self, values: np.ndarray, is_wanted: np.ndarray) -> np.ndarray:
        """Return ``values``, with each wanted one at the size at which it has an effect."""
        unknowns = self.pulled.unknowns
        _, p, _ = unknowns.unpack(values)
        natural = values.copy()
        for i in np.flatnonzero(is_wanted):
            name = unknowns.names[i]
            size = natural_scale(self.pulled, p | {name: 0.0}, name)
            natural[i] = np.copysign(size, self.guess[i])
        return natural

    def _solved(self, candidates: np.ndarray) -> list[Evaluation]:
        """Return the candidates that the priors allow and that are easy to solve."""
        unknowns = self.pulled.unknowns
        trials = []
        for vector in np.unique(candidates.clip(*unknowns.limits), axis=0):
            of_priors, _ = unknowns.prior_residuals(vector)
            trial = self.pulled.try_evaluate(vector) if np.isfinite(of_priors).all() else None
            if trial and np.isfinite(self._cost(trial)):
                trials.append(trial)
        return trials

    @np.errstate(all="ignore")
    def _cost(self, trial: Evaluation) -> float:
        spreads = _spreads(self.pulled)[self.pulled.measurements.output]
        return np.sum((trial.residuals / spreads) ** 2)


def _spreads(misfit: Misfit) -> np.ndarray:
    """Return each output's spread. One that never varied takes the largest."""
    spread = misfit.measurements.spread
    return np.where(spread > 0, spread, spread.max() or 1.0)


def _score(trained: Trained) -> float:
    """Return minus the logarithm of the likelihood times the priors, up to a constant."""
    fit, measured = trained.fit, trained.misfit.measurements
    noise = np.broadcast_to(np.nan_to_num(fit.noise, nan=1.0), len(measured.names))
    sd = noise[measured.output] * measured.weighting
    of_priors, _ = trained.misfit.unknowns.prior_residuals(fit.parameters)
    return np.sum(np.log(sd) + (fit.residuals / sd) ** 2 / 2) + of_priors @ of_priors / 2
