"""Growing a surrogate in batches of runs, each placed by the fit before it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist
from scipy.stats import qmc

from hybriduq.uncertainty._surrogate.accuracy import Accuracy
from hybriduq.uncertainty._surrogate.basis import Bases
from hybriduq.uncertainty._surrogate.posterior import MOST_POINTS
from hybriduq.uncertainty._surrogate.summary import estimate_of
from hybriduq.uncertainty._surrogate.surrogate import Surrogate
from hybriduq.uncertainty._terms import TINY
from hybriduq.uncertainty.method import Estimate, Proposal, Proposing, Runs, Share
from hybriduq.uncertainty.space import SOBOL_OFFSET, Array, Space

#: The fewest points to which a surrogate can be fitted and checked.
FEWEST_POINTS = 4
#: The most points that are chosen one by one.
MOST_CHOSEN = 500
#: The most output values that are kept of all points.
MOST_VALUES = 2**25
#: Fewer points could miss a feature of the model altogether: this many, and four more for each of
#: up to fifty inputs.
LEAST_POINTS, POINTS_PER_INPUT, COUNTED_INPUTS = 64, 4, 50
#: Those first points are run in three batches, which end at these shares of them.
FIRST_BATCHES = (1 / 3, 4 / 7)
#: Later batches multiply the points by (error / tol) to this power, within the limits below.
GROWTH_POWER, LEAST_GROWTH, USUAL_GROWTH = 0.6, 1.25, 1.6
#: From this many points on, fits are slow enough that the points may double.
MANY_POINTS, FAST_GROWTH = 300, 2
#: A batch that would end within this factor of the most points goes all the way.
NEARLY_ALL = 1.15
#: From the first batch that may end the work, this share of the runs ignores the fit.
BLIND_SHARE = 1 / 4
#: Points are stretched outwards, where polynomials are least certain: the blind points by the
#: first factor, and candidates by up to the second.
STRETCH_BOUNDED, STRETCH_UNBOUNDED = (1.3, 2.2), (1.1, 1.6)
#: The fewest candidates, and the candidates for each run that is wanted.
LEAST_CANDIDATES, CANDIDATES_PER_RUN = 512, 3
#: Models tend to fail far out in a tail. Runs keep within the first of these normal scores, and
#: if that does not settle the result, within the second, which sampling would reach too.
FURTHEST_AT_FIRST, FURTHEST = 3.7, 4.4
#: From this many points on, the error's trend is trusted to tell whether the surrogate stalls.
TREND_POINTS = 150
#: Beyond this many times its fewest points, a surrogate costs more than sampling with a stand-in.
WORTH_IT = 5
#: The largest ensemble that is run in full at each point.
MOST_MEMBERS = 500


def can_cross(space: Space, budget: int) -> bool:
    """Whether the budget allows every member of the ensemble at each of enough points."""
    enough_points = budget // space.members >= 3 * (space.d + 2)
    return space.d > 1 and space.members <= MOST_MEMBERS and enough_points


def crossed(space: Space, x: Array) -> Array:
    """Return the runs at the points ``x``: one for each member of an ensemble."""
    if space.ensemble is None:
        return x
    runs = x.repeat(space.members, axis=0)
    runs[:, space.positions[space.ensemble]] = np.tile(np.arange(space.members), len(x))
    return runs


class Given(NamedTuple):
    """Good runs that were made before the analysis began."""

    x: Array  #: (points, n_inputs)
    y: Array  #: (points, members, m)
    resolution: float
    covers: bool  #: whether they reach across the inputs' distributions
    n_blind: float  #: how many runs at random inputs they are worth


class Explorer:
    """Fits a surrogate to at most ``budget`` new runs.

    Attributes
    ----------
    spare
        The runs that are left.
    least
        The fewest points that can be trusted.
    x
        (points, n_inputs), the points that did not fail.
    latest
        The latest runs, which tell their round-off and whether the model is noisy.
    surrogate
        The latest fit.
    accuracy
        Its error.
    """

    latest: Runs
    surrogate: Surrogate
    accuracy: Accuracy

    def __init__(self, space: Space, budget: int, rng: np.random.Generator) -> None:
        self.space, self.spare, self.rng = space, budget, rng
        self.bases = Bases(space)
        self.least = LEAST_POINTS + POINTS_PER_INPUT * min(len(self.bases.columns), COUNTED_INPUTS)
        self.x = np.zeros((0, len(space.names)))
        self._t = self._failed_t = np.zeros((len(self.bases.columns), 0))
        self._y: list[Array] = []
        self._blind_failed: list[bool] = []  # one entry for each blind point
        self._blind, self._candidates = (qmc.Sobol(space.d + space.k, rng=r) for r in rng.spawn(2))
        for engine in self._blind, self._candidates:
            engine.random(1)  # scipy warns unless the first draw is a power of two
        self._bounded = np.ones(space.d + space.k, dtype=bool)
        self._bounded[self.bases.columns] = [basis.bounded for basis in self.bases.each.values()]
        self._choices = [i for i, basis in self.bases.each.items() if not basis.ordered]

    @property
    def n_points(self) -> int:
        """The good points so far. An ensemble makes a run for each member at each."""
        return len(self.x)

    @property
    def runs(self) -> tuple[Array, Array]:
        """The inputs and the outputs of all good runs so far."""
        return crossed(self.space, self.x), self.surrogate.runs

    def meets(self, tol: float) -> bool:
        """Whether the surrogate may be trusted to ``tol``."""
        if not tol or self.n_points < self.least:
            return False
        # The bounds' error is costly, and only matters once the rest is met.
        return self.accuracy.plain_error <= tol and self.accuracy.error <= tol

    def start(self, given: Given | None = None) -> Proposing[None]:
        """Make the fewest runs that can be trusted. ``given`` ones count if they cover enough."""
        uncounted = 0
        if given:
            self.latest = Runs(given.x, given.y[:, 0], given.resolution)
            t = self.bases.coordinates(self.space.scores(given.x), given.x)
            self._fit(given.x, t, given.y, thorough=True)
            uncounted = 0 if given.covers else self.n_points
        first = min(self._affordable - uncounted, self.least)
        self.least += uncounted

        for size in (int(share * first) for share in FIRST_BATCHES):
            if size > len(self.bases.columns) + 2:  # fewer could not even check a plane
                yield from self._grow(uncounted + size)
        yield from self._grow(uncounted + first)
        while self.n_points < FEWEST_POINTS:
            if self._affordable == self.n_points:
                raise ValueError(f"Only {self.n_points} runs have worked: max_runs is too few.")
            yield from self._grow(self.least)

    def explore(self, tol: float, hand_over: float) -> Proposing[None]:
        """Add runs until ``tol`` is met or they end, or it stalls with ``hand_over`` runs left."""
        limit = min(MOST_POINTS, MOST_VALUES * self.n_points // self.surrogate.runs.size)
        history: list[tuple[int, float]] = []
        while (n := self.n_points) < (most := min(self._affordable, limit)) and not self.meets(tol):
            error, growth = np.nan, USUAL_GROWTH
            if not self.surrogate.constant.all() and (tol or self.spare > 4 * MOST_POINTS):
                error = self.accuracy.plain_error
                if error <= tol or n > TREND_POINTS:
                    error = self.accuracy.error
                history.append((n, max(error, TINY)))
                sampling_error = 1 / np.sqrt(self.spare)
                if self.spare > hand_over and self._stalls(history, max(tol, sampling_error)):
                    return
                fastest = USUAL_GROWTH if n < MANY_POINTS else FAST_GROWTH
                growth = FAST_GROWTH
                if tol:
                    growth = np.clip((error / tol) ** GROWTH_POWER, LEAST_GROWTH, fastest)
            size = int(n * growth)
            yield from self._grow(most if size * NEARLY_ALL > most else size, error)

    def fit_alone(self, tol: float) -> Proposing[None]:
        """Add runs until ``tol`` is met or they end, with no other stage to follow."""
        yield from self.start()
        yield from self.explore(tol, hand_over=np.inf)

    def estimate(self) -> Estimate:
        """Return every statistic of the surrogate."""
        # Stretched points are thinnest at the centre, by the product of the stretches.
        stretch = np.where(self._bounded, STRETCH_BOUNDED[0], STRETCH_UNBOUNDED[0])
        for i in self._choices:
            weights = self.bases.each[i].weights
            stretch[i] = len(weights) * weights.max()
        n_blind = len(self._blind_failed) / stretch.prod()
        failed = Share(sum(self._blind_failed) / max(len(self._blind_failed), 1), n_blind)
        return replace(estimate_of(self.accuracy, n_blind), failed=failed)

    @property
    def _affordable(self) -> int:
        """The points that there would be if all runs were spent."""
        return self.n_points + self.spare // self.space.members

    def _grow(self, size: int, error: float = np.nan) -> Proposing[None]:
        """Propose the runs up to ``size`` points, and fit again."""
        space, count = self.space, min(size, self._affordable) - self.n_points
        if count < 1:
            return
        n_blind = count
        if self.n_points >= FEWEST_POINTS and self.surrogate.groups and size <= MOST_CHOSEN:
            n_blind = int(BLIND_SHARE * count) if size >= self.least else 0
        z, x = self._points(self._blind, n_blind, STRETCH_BOUNDED[0], STRETCH_UNBOUNDED[0])
        if n_blind < count:
            z_chosen, x_chosen = self._choose(count, count - n_blind)
            z, x = np.concatenate([z, z_chosen]), np.concatenate([x, x_chosen])

        runs = yield Proposal(crossed(space, x), error, exchangeable=space.ensemble is None)
        self.spare, self.latest = max(self.spare - runs.cost, 0), runs
        if space.ensemble is None and (exchanged := np.any(runs.x != x, axis=1)).any():
            x, z[exchanged] = runs.x, space.scores(runs.x[exchanged])

        t, y = self.bases.coordinates(z, x), runs.y.reshape(count, space.members, -1)
        good = np.count_nonzero(runs.good.reshape(count, space.members), axis=1) > 0
        self._blind_failed += (~good[:n_blind]).tolist()
        self._failed_t = np.concatenate([self._failed_t, t[:, ~good]], axis=1)
        # A member that fails where others work is taken to be like them.
        y = np.where(np.isnan(y[good]), np.nanmean(y[good], axis=1, keepdims=True), y[good])
        self._fit(x[good], t[:, good], y)

    def _fit(self, x: Array, t: Array, y: Array, thorough: bool = False) -> None:
        """Add good points, and fit all of them if there are enough."""
        previous = self.surrogate if self.n_points >= FEWEST_POINTS else None
        self.x, self._t = np.concatenate([self.x, x]), np.concatenate([self._t, t], axis=1)
        self._y.append(y)
        if self.n_points >= FEWEST_POINTS:
            y, resolution = np.concatenate(self._y), self.latest.resolution
            self.surrogate = Surrogate(
                self.bases, self._t, y, resolution, previous, self.rng, thorough
            )
            self.accuracy = Accuracy(self.surrogate)

    def _choose(self, batch: int, count: int) -> tuple[Array, Array]:
        """Return the ``count`` candidates that tell most about the least certain output."""
        n = max(LEAST_CANDIDATES, CANDIDATES_PER_RUN * batch)
        bounded = np.linspace(1, STRETCH_BOUNDED[1], n)[:, None]
        unbounded = np.linspace(1, STRETCH_UNBOUNDED[1], n)[:, None]
        z, x = self._points(self._candidates, n, bounded, unbounded)
        t = self.bases.coordinates(z, x)
        if self._failed_t.size:  # the fit is least certain where runs fail, and would go back there
            unit = np.ptp(t, axis=1, keepdims=True).clip(TINY)
            to_good, to_failed = (
                cdist((t / unit).T, (seen / unit).T).min(axis=1)
                for seen in (self._t, self._failed_t)
            )
            kept = np.argsort(to_good - to_failed)[: max(np.sum(to_good < to_failed), count)]
            z, x, t = z[kept], x[kept], t[:, kept]

        variance = self.accuracy.error_variance
        group = max(self.surrogate.groups, key=lambda group: variance[group.outputs].max())
        picks = group.posterior.choose(self.bases(t), count)
        return z[picks], x[picks]

    def _points(
        self, engine: qmc.Sobol, count: int, bounded: Array | float, unbounded: Array | float
    ) -> tuple[Array, Array]:
        """Return ``z`` and the inputs of new Sobol' points, stretched by the two factors."""
        u = engine.random(count) + SOBOL_OFFSET
        z = special.ndtri(u) * np.where(self._bounded, bounded, unbounded)
        # Points beyond the limit are folded back, not clipped, so that no two runs coincide.
        limit = FURTHEST if self.n_points >= self.least else FURTHEST_AT_FIRST
        folded = np.sign(z) * (limit - (abs(z) - limit) % 1)
        z = np.where(abs(z) < limit, z, folded)
        for i in self._choices:  # no level tells of another, so all are tried equally often
            scores = self.space.variables[i].source.scores
            z[:, i] = scores[(u[:, i] * len(scores)).astype(int)]
        return self.space.runs_at(z)

    def _stalls(self, history: list[tuple[int, float]], target: float) -> bool:
        """Whether the error, at its recent rate, will miss the target with the points worth it."""
        n, _ = history[-1]
        if n < TREND_POINTS or len(history) < 2:
            return False
        error = min(error for _, error in history[-2:])
        n_before, error_before = history[-3:][0]
        rate = max(np.log(error_before / error) / np.log(n / n_before), 0.5)
        # Convergence often quickens once the runs outnumber the terms that matter.
        hoped_rate = rate + 0.5
        # Sampling costs far more for a box, or for many inputs.
        worth_it = MOST_POINTS if self.space.k else min(WORTH_IT * self.least, MOST_POINTS)
        return bool(error * min(n / worth_it, 1) ** hoped_rate > target)
