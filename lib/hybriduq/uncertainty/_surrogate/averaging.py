"""The surrogate of a noisy model, which averages the noise out over many runs at random inputs.

The runs that a smooth model needs are few and well placed. With noise, their number is what counts:
a share s of the variance leaves an error of about 3 √(s / n). What the fit leaves unexplained is
called noise only as far as twins, or the rounding of the outputs, bear that out.
"""

from typing import NamedTuple

import numpy as np

from hybriduq.uncertainty._surrogate.accuracy import NO_VARIANCE, Accuracy, WhiteNoise
from hybriduq.uncertainty._surrogate.explorer import Explorer
from hybriduq.uncertainty._surrogate.summary import estimate_of
from hybriduq.uncertainty._surrogate.surrogate import Surrogate
from hybriduq.uncertainty._surrogate.table_fit import fit_at_once, most_rows, noise_by_pattern
from hybriduq.uncertainty.method import Estimate, Proposal, Proposing
from hybriduq.uncertainty.screening import Search, random_runs
from hybriduq.uncertainty.space import Array
from hybriduq.uncertainty.twins import LEAST_PAIRS, Twins, rounding_variance, twins_of

#: Noise or misfit above this share of tol, as a share of the variance, keeps a hundred runs from
#: meeting it. With tol=0, the second number stands for tol.
TELLING_SHARE, USUAL_TOL = 0.03, 0.01
#: The runs that are repeated to look for noise, if they are at most this share of those left.
PROBES, PROBE_SHARE = 4, 1 / 8
#: Twins differ by their nudge as well. Noise begins at the first share of the variance if the
#: checks have seen some, and else at the second, which even a steep model stays below.
FAINT_NOISE, CLEAR_NOISE = 1e-8, 3e-5
#: Rounding is noise only if the fit misses at least this share of it. Else it is exact arithmetic.
MISSED_ROUNDING = 0.3
#: The logarithm of the noise is surely within this many standard errors of what twins show.
SURE_ERRORS = 3.5
#: Twins see only some of the rounding, so the noise may exceed theirs by this share of it.
ROUNDING_MARGIN = 1 / 2
#: The most runs that are averaged: enough for tol=0.01 if nearly all of the variance is noise.
MOST_RUNS = 2**17
#: A round aims at this share of tol, and multiplies the runs by a factor within these limits.
AIM, GROWTH = 0.93, (1.2, 5)
#: The rounds end when the misfit that is not noise exceeds this share of tol, and of the noise.
MISFIT_OF_TOL, MISFIT_OF_NOISE = 1 / 2, 1 / 4


class NoiseSigns(NamedTuple):
    """What the first runs show of noise."""

    twins_differ: bool
    rounding: Array  #: (m,), the variance that rounding adds
    matters: bool  #: whether either keeps a surrogate of few runs from meeting tol

    @property
    def present(self) -> bool:
        """Whether there is noise of either kind."""
        return self.twins_differ or bool(self.rounding.any())


def first_signs_of_noise(explorer: Explorer, tol: float) -> Proposing[NoiseSigns]:
    """If noise could be what the first fit misses, make twins of the runs that it fits worst."""
    surrogate, noisy = explorer.surrogate, explorer.latest.noisy
    variance = np.where(surrogate.constant, np.inf, explorer.accuracy.variance * surrogate.unit**2)
    shares = surrogate.squared_residuals * surrogate.unit**2 / variance
    rounding = rounding_variance(surrogate.runs)
    rounding *= shares.mean(axis=0) >= MISSED_ROUNDING * rounding / variance
    rounding *= rounding / variance > FAINT_NOISE

    least_telling, seen = TELLING_SHARE * (tol or USUAL_TOL), 0.0
    suspect = noisy or (shares.mean(axis=0).max() > least_telling and not explorer.meets(tol))
    if suspect and explorer.spare >= PROBES / PROBE_SHARE:
        worst = np.argsort(-shares.max(axis=1))[:PROBES] * explorer.space.members
        x, y = explorer.runs
        runs = yield Proposal(twins_of(explorer.space, x[worst]))
        explorer.spare -= runs.cost
        seen = np.max(np.nansum((runs.y - y[worst]) ** 2, axis=0) / (2 * PROBES) / variance)
        noisy = seen > (FAINT_NOISE if noisy else CLEAR_NOISE)
    return NoiseSigns(noisy, rounding, max(seen, np.max(rounding / variance)) > least_telling)


class Averaging:
    """Fits the runs of the ``explorer`` and of a ``search``, and at most ``budget`` more."""

    def __init__(
        self, explorer: Explorer, search: Search | None, twins: Twins, budget: int
    ) -> None:
        self.explorer, self.twins, self.spare = explorer, twins, budget
        self.x, self.y = explorer.runs
        if search:
            self.x, self.y = np.concatenate([self.x, search.x]), np.concatenate([self.y, search.y])

    def estimate(self, tol: float, twins_differ: bool, n_blind: float) -> Proposing[Estimate]:
        """Add runs until ``tol`` is met, they end, or noise is no longer what the fit misses.

        Twins are made if ``twins_differ``. ``n_blind`` is that of the runs so far.
        """
        explorer, twins, surrogate = self.explorer, self.twins, None
        error, n_single = np.nan, 0
        n_pairs = min(2 * LEAST_PAIRS, self.spare // 2) if twins_differ else 0
        while True:
            yield from self._add(n_single, n_pairs if n_pairs > 1 else 0, error)
            n_blind += n_single + n_pairs
            self._surrogate = surrogate = fit_at_once(
                explorer.bases, self.x, self.y[:, None], explorer.latest.resolution, surrogate
            )
            measured = twins.n_pairs >= LEAST_PAIRS or not twins_differ
            accuracy = Accuracy(
                surrogate, self._noise(surrogate) if measured else noise_by_pattern(surrogate)
            )

            error, n = accuracy.error, len(self.y)
            room = min(self.spare, most_rows(explorer.space, self.y.shape[1], MOST_RUNS) - n)
            if error <= tol or room < 1 or self._misses_more_than_noise(accuracy, tol):
                return estimate_of(accuracy, n_blind)
            growth = np.clip((error / (AIM * tol)) ** 2, *GROWTH) if tol else max(GROWTH)
            count = min(int(n * (growth - 1)), room)
            wanted = twins.wanted(accuracy.variance * surrogate.unit**2, error / np.sqrt(growth))
            n_pairs = min(wanted, count // 3)
            if not twins_differ or n_pairs < 2:  # a twin is nudged towards the run of another pair
                n_pairs = 0
            n_single = count - 2 * n_pairs

    def residuals_at(self, search: Search) -> Array:
        """Return the latest fit's residuals (n, m) at the runs of a search, in the outputs' SDs."""
        predicted = self._surrogate.physical.predict(search.z, search.x)
        sd = np.where(self._surrogate.constant, np.inf, self.y.std(axis=0))
        return (search.y - predicted) / sd

    def _add(self, n_single: int, n_pairs: int, error: float) -> Proposing[None]:
        rounds = []
        if n_single:
            x = random_runs(self.explorer.space, n_single, self.twins.rng)
            rounds.append((yield Proposal(x, error, exchangeable=True)))
        if n_pairs:
            rounds.append((yield from self.twins.measure(n_pairs, error)))
        for runs in rounds:
            self.x = np.concatenate([self.x, runs.x[runs.good]])
            self.y = np.concatenate([self.y, runs.y[runs.good]])
            self.spare -= runs.cost

    def _most_noise(self) -> Array:
        twins = self.twins
        relative_error = twins.standard_error / np.where(twins.variance, twins.variance, np.inf)
        most = twins.variance * np.exp(SURE_ERRORS * relative_error)
        return most + ROUNDING_MARGIN * twins.rounding

    def _noise(self, surrogate: Surrogate) -> WhiteNoise:
        """Return the noise, which the residuals tell more closely than twins if the two agree."""
        twins, square_unit = self.twins, surrogate.unit**2
        white = surrogate.white_squares.mean(axis=0) * square_unit
        least = np.maximum(twins.variance - twins.standard_error, twins.rounding)
        variance = np.where(white <= self._most_noise(), white, twins.variance)
        purity = np.minimum(least / white.clip(NO_VARIANCE * square_unit), 1)
        return WhiteNoise(variance / square_unit, purity)

    def _misses_more_than_noise(self, accuracy: Accuracy, tol: float) -> bool:
        surrogate = accuracy.surrogate
        misfit = surrogate.white_squares.mean(axis=0) - self._most_noise() / surrogate.unit**2
        allowed = np.maximum(
            MISFIT_OF_TOL * tol * accuracy.variance, MISFIT_OF_NOISE * accuracy.noise
        )
        return bool(tol and np.any(misfit > allowed))
