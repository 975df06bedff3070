"""The runs of one search for failures: making them within a budget, and learning from them."""

from collections.abc import Callable

import numpy as np
from scipy.stats import qmc

from hybriduq.uncertainty._rare.estimate import FEWEST_DRAWS
from hybriduq.uncertainty._rare.features import Features, categories
from hybriduq.uncertainty._rare.margins import fit_margins
from hybriduq.uncertainty.importance import Mixture
from hybriduq.uncertainty.method import Proposal, Proposing
from hybriduq.uncertainty.space import HIGHEST_SCORE, Array, Space

#: The surrogate is fitted to at most this many runs for each input, within these limits. Its work
#: grows with their cube.
RUNS_PER_INPUT, CAPACITIES = 25, (500, 1000)
#: This share of those are the first runs, since they show the margins far and wide.
FIRST_RUNS_SHARE = 1 / 3
#: If the last fit's mistakes would fill more than this share, a random part of the new runs stands
#: for them all. Fitted to mistakes alone, the next surrogate would be worse than the last.
MOST_MISTAKES = 1 / 4
#: The runs from which Markov chains start, and how many different ones they are if none failed.
CHAINS, CLOSEST_RUNS = 128, 16
#: A failure is a surprise if the surrogate gave it this margin or more. The usual size is one.
SURPRISING_MARGIN = 0.2


class TrainingSet:
    """Proposes runs, keeps the most telling ones, and fits the surrogate to them.

    Parameters
    ----------
    space
        The inputs.
    margins_of
        Turns the outputs (n, m) into margins (n, c). A run without a result has NaN.
    budget
        The most runs.
    rng
        The source of all draws.

    Attributes
    ----------
    n_runs
        The runs so far.
    n_failures
        How many of them missed the specification.
    n_surveyed
        How many of them ranked levels or looked for isolated failures, and so taught little else.
    n_plain
        The runs that were drawn from the inputs' own distributions.
    n_plain_failures
        How many of those missed the specification.
    members
        The members of the `Ensemble` that are in use.
    features
        The inputs as the surrogate sees them.
    capacity
        The most runs to which the surrogate is fitted.
    error
        The latest relative error, for the progress bar.
    """

    def __init__(
        self,
        space: Space,
        margins_of: Callable[[Array], Array],
        budget: int,
        rng: np.random.Generator,
    ) -> None:
        self.space, self.margins_of, self.budget, self.rng = space, margins_of, budget, rng
        self.n_runs = self.n_failures = self.n_surveyed = self.n_plain = self.n_plain_failures = 0
        self.capacity = int(np.clip(RUNS_PER_INPUT * space.d, *CAPACITIES))
        self.error = np.nan
        self.members = max(space.members, FEWEST_DRAWS) if space.can_draw_more else space.members
        self.features = Features(space, self.members, {})
        # Each further point of this sequence falls into one of the widest gaps in the box.
        self._theta_sequence = qmc.Halton(space.k, rng=rng) if space.k else None
        self._usual_sizes: Array | None = None
        self._surrogate: Callable[[Array], Array] | None = None
        self._z: list[Array] = []
        self._theta: list[Array] = []
        self._x: list[Array] = []
        self._margins: list[Array] = []

    @property
    def spare(self) -> int:
        """The runs that are left."""
        return self.budget - self.n_runs

    def physical(self, z: Array, theta: Array) -> Array:
        """Return the model's inputs (n, n_inputs) at ``z`` (n, d) and ``theta`` (k,) or (n, k)."""
        return self.features.physical(z, theta)

    def run(self, z: Array, theta: Array) -> Proposing[Array]:
        """Run the model, keep the runs, and return which of them (n,) failed."""
        x = self.physical(z, theta)
        margins = yield from self._margins_at(x)
        self._z.append(z)
        self._theta.append(np.broadcast_to(theta, (len(z), self.space.k)))
        self._x.append(x)
        self._margins.append(margins)
        failed = margins.min(axis=1) < 0
        self.n_failures += int(failed.sum())
        return failed

    def run_plain(self, n: int, theta: Array | None = None) -> Proposing[None]:
        """Make ``n`` runs from the inputs' own distributions, by default all over the box."""
        z, _ = Mixture.centred(self.space.d).draw(n, self.rng)
        failed = yield from self.run(z, self._spread_theta(n) if theta is None else theta)
        self.count_as_plain(failed)

    def count_as_plain(self, failed: Array) -> None:
        """Note that some runs, of which these (n,) failed, came from the inputs' distributions."""
        self.n_plain += len(failed)
        self.n_plain_failures += int(failed.sum())

    def run_wide(self, n: int, scale: float, reach: float) -> Proposing[None]:
        """Make ``n`` runs all over the box, with z ``scale`` times as wide, up to ``reach``."""
        z, _ = Mixture.centred(self.space.d, scale).draw(n, self.rng)
        reach = min(reach, HIGHEST_SCORE)
        yield from self.run(z.clip(-reach, reach), self._spread_theta(n))

    def follow_surprise(self, reach: float) -> Proposing[bool]:
        """Make runs around the last batch's most surprising failure. Return whether there was one.

        It may belong to a new failure mode. One run cannot show in which of many directions that
        lies, but a run for each input around it can.
        """
        assert self._surrogate is not None
        z, x, margins = self._z[-1], self._x[-1], self._margins[-1]
        expected = self._surrogate(self.features.of_runs(x))
        expected[margins.min(axis=1) >= 0] = -np.inf
        n = min(self.space.d + 1, self.spare // 4)
        if expected.max() < SURPRISING_MARGIN or n == 0:
            return False
        around, _ = Mixture.centred(self.space.d).draw(n, self.rng)
        around += z[expected.argmax()]
        yield from self.run(around.clip(-reach, reach), self._spread_theta(n))
        return True

    def rank_levels(self, most_runs: int) -> Proposing[None]:
        """Run each level of each categorical input, at the run that came nearest to a limit."""
        nearest = np.vstack(self._x)[np.abs(np.vstack(self._margins).min(axis=1)).argmin()]
        level_margins = {}
        for i, weights in categories(self.space, self.members).items():
            if len(weights) <= most_runs:
                most_runs -= len(weights)
                x = np.tile(nearest, (len(weights), 1))
                x[:, self.space.positions[i]] = np.arange(len(weights))
                margins = yield from self._margins_at(x)
                self.n_surveyed += len(x)
                level_margins[i] = _least_on_surrogate_scale(margins)
        self.features = Features(self.space, self.members, level_margins)

    def learn(self) -> None:
        """Fit the surrogate to the runs, and forget those that are beyond its capacity."""
        z, theta, x, margins = map(np.vstack, (self._z, self._theta, self._x, self._margins))
        features = self.features.of_runs(x)

        # The runs that tell most are those that the last surrogate got wrong, or nearly so.
        agreement = np.where(margins.min(axis=1) < 0, -1.0, 1.0)
        if self._surrogate and len(z) > self.capacity:
            agreement *= self._surrogate(features)
            if np.sum(agreement < 0) > MOST_MISTAKES * self.capacity:
                new_runs = self.rng.permutation(np.arange(len(self._z[0]), len(z)))
                agreement[new_runs[self.capacity // 2 :]] = np.inf
        agreement[: int(FIRST_RUNS_SHARE * self.capacity)] = -np.inf
        kept = np.argsort(agreement, kind="stable")[: self.capacity]
        self._z, self._theta = [z[kept]], [theta[kept]]
        self._x, self._margins = [x[kept]], [margins[kept]]

        # A limit that no run has missed would only blur the metric of those that matter.
        margins = margins[kept]
        missed = ((margins < 0) & np.isfinite(margins)).any(axis=0)
        self._is_learnt = missed | ~missed.any()
        self._surrogate = fit_margins(features[kept], margins[:, self._is_learnt])

    def learnt_runs(self) -> tuple[Array, Array, Array]:
        """Return the kept runs' z (n, d) and θ (n, k), and their margins as they were fitted."""
        margins = np.vstack(self._margins)[:, self._is_learnt]
        return np.vstack(self._z), np.vstack(self._theta), _least_on_surrogate_scale(margins)

    def margin_at(self, theta: Array) -> Callable[[Array], Array]:
        """Return the surrogate at ``theta``, as a function from z (n, d) to the margin (n,)."""
        surrogate, features, table = self._surrogate, self.features, self.features.table(theta)
        assert surrogate is not None
        return lambda z: surrogate(features.look_up(table, z))

    def chain_starts(self) -> Array:
        """Return the z (CHAINS, d) of runs that failed, or else of those that came closest."""
        margin = np.vstack(self._margins).min(axis=1)
        rows = np.argsort(margin, kind="stable")[: np.sum(margin < 0) or CLOSEST_RUNS]
        return np.vstack(self._z)[np.resize(self.rng.permutation(rows), CHAINS)]

    def _margins_at(self, x: Array) -> Proposing[Array]:
        """Return the margins (n, c) of the runs ``x``, in units of their size in the first runs."""
        runs = yield Proposal(x, self.error)
        self.n_runs += runs.cost
        margins = self.margins_of(runs.y)
        if self._usual_sizes is None:
            sizes = np.nanmean(np.abs(margins), axis=0)
            self._usual_sizes = np.where(sizes > 0, sizes, 1)
        has_result = ~np.isnan(margins).any(axis=1, keepdims=True)
        return np.where(has_result, margins / self._usual_sizes, -np.inf)  # No result is a failure.

    def _spread_theta(self, n: int) -> Array:
        if self._theta_sequence is None:
            return np.zeros((n, 0))
        # In their order, the points would be tied to the Sobol' points of z.
        return self.rng.permutation(self._theta_sequence.random(n))


def _least_on_surrogate_scale(margins: Array) -> Array:
    """Return each run's least margin (n,). One without a result fails by the usual size."""
    return np.arcsinh(np.nan_to_num(margins.min(axis=1), neginf=-1.0))
