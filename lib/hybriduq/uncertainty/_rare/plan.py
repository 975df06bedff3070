"""Where to run the model at one θ, and the unbiased estimate that those runs give.

The surrogate gives each point z a chance π(z) of failing. Then, exactly,

    P = E[π(z)] + E[fails(z) - π(z)].

The first mean needs no runs, so it is taken over a large pool of weighted points. The second
corrects the surrogate's mistakes. It is taken over a few points of the pool at which the model is
run, most of them where the surrogate is in doubt. This is the difference estimator of survey
sampling, and it is unbiased whatever π is.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from hybriduq.uncertainty.importance import Mixture, fit_mixture, fit_resampled, systematic
from hybriduq.uncertainty.space import HIGHEST_SCORE, Array

#: The points in one pool.
POOL = 8192
#: The steps of each Markov chain, and how many of its states in the second half are kept. Those
#: are taken to be independent.
CHAIN_STEPS, STATES_KEPT = 96, 6
#: The shortest step of a chain. The longest is 1, which forgets the state altogether.
SHORTEST_STEP = 0.1
#: The shares of a pool that come from the mixture fitted to the pool before, from the mixture
#: fitted to the chains, and from φ. The chains cover unlikely modes too, and φ bounds the weights.
REFITTED_SHARE, CHAINS_SHARE, NORMAL_SHARE = 0.7, 0.2, 0.1
#: The shares of the runs that go where the surrogate is in doubt, where it predicts failure, and
#: anywhere in the pool. The first is optimal if π is right. The others show when it is not.
DOUBTFUL_SHARE, FAILING_SHARE, BLIND_SHARE = 0.5, 0.25, 0.25
#: The values among which `fitted_limit_sd` chooses.
LIMIT_SDS = np.geomspace(0.01, 1.5, 50)
#: It takes the largest whose log-likelihood is within this of the best, to err on the safe side.
LIKELIHOOD_SLACK = 1.0
#: The least and the greatest distance β of the limit, for the cap of 1/β on its error.
DISTANCES = (2, 6)
#: Stands for a probability of zero, so that its logarithm and its score are finite.
TINY = 1e-100


@dataclass(frozen=True)
class Pool:
    """Weighted points, and what the surrogate thinks of them."""

    z: Array  #: (n, d)
    weights: Array  #: (n,), φ/q
    depth: Array  #: (n,), how far inside the failure region, in standard deviations
    chance: Array  #: (n,), π

    @classmethod
    def stack(cls, pools: list["Pool"]) -> "Pool":
        """Return the points of all these pools as one."""
        return cls(
            z=np.vstack([pool.z for pool in pools]),
            weights=np.concatenate([pool.weights for pool in pools]),
            depth=np.concatenate([pool.depth for pool in pools]),
            chance=np.concatenate([pool.chance for pool in pools]),
        )

    @property
    def failing(self) -> Array:
        """The terms (n,) whose mean is E[π]."""
        return self.weights * self.chance + TINY

    def selection(self) -> Array:
        """Return the probability (n,) with which each point is chosen for a run."""
        doubtful = self.weights * np.sqrt(self.chance * (1 - self.chance)) + TINY
        return (
            DOUBTFUL_SHARE * doubtful / doubtful.sum()
            + FAILING_SHARE * self.failing / self.failing.sum()
            + BLIND_SHARE / len(self.z)
        )

    def run_variance(self) -> float:
        """Return the variance that one run's correction has if π is right."""
        variances = self.weights**2 * self.chance * (1 - self.chance)
        return float(np.sum(variances / self.selection()) / len(self.z) ** 2)

    def choose(self, n: int, rng: np.random.Generator) -> "Pool":
        """Return ``n`` of the points, weighted so that their means stand for the pool's."""
        selection = self.selection()
        order = np.argsort(self.depth, kind="stable")
        rows = order[systematic(selection[order], n, rng.random())]
        weights = self.weights[rows] / (len(self.z) * selection[rows])
        return Pool(self.z[rows], weights, self.depth[rows], self.chance[rows])


class RunPlan:
    """The importance density and the chances π that one surrogate gives at one θ.

    Parameters
    ----------
    margin
        The surrogate, from z (n, d) to the margin (n,).
    starts
        (chains, d), the z of runs that failed or came closest to it.
    limit_sd
        The surrogate's likely error in the place of the limit, in standard deviations.
    rng
        The source of all draws.

    Attributes
    ----------
    chain_ends
        (chains, d), likely points of each failure mode that a start belongs to.
    predicted
        The probability of the surrogate's failure region.
    mixture
        The importance density.
    pool
        A first pool from it, from which the effort can be planned.
    is_plain
        Whether the surrogate has been given up, so that the runs come from `plain_pool`.
    """

    def __init__(
        self,
        margin: Callable[[Array], Array],
        starts: Array,
        limit_sd: float,
        rng: np.random.Generator,
    ) -> None:
        self.margin, self._measured_limit_sd, self.rng = margin, limit_sd, rng
        self.is_plain = False
        states = _markov_chains(margin, starts, rng)
        self.chain_ends = states[-len(starts) :]
        modes = fit_mixture(states, np.ones(len(states)), len(states), rng)
        defence = [
            (CHAINS_SHARE, modes.widened()),
            (NORMAL_SHARE, Mixture.centred(starts.shape[1])),
        ]

        # The chains find the modes, but not how likely each is. A weighted pool tells that.
        self.mixture = Mixture.join(defence)
        pool = self._calibrate()
        refitted = fit_resampled(pool.z, pool.failing, rng)
        self.mixture = Mixture.join([(REFITTED_SHARE, refitted), *defence])
        self.pool = self._calibrate()

    def new_pool(self) -> Pool:
        """Return a pool that is independent of all earlier ones."""
        z, weights = self.mixture.draw(POOL, self.rng)
        return self._judge(z, weights, self.margin(z))

    def plain_pool(self) -> Pool:
        """Return a pool that does without the surrogate: π = 0 and q = φ is plain sampling."""
        z = self.rng.standard_normal(self.pool.z.shape)
        return Pool(z, weights=np.ones(POOL), depth=np.zeros(POOL), chance=np.zeros(POOL))

    def _calibrate(self) -> Pool:
        """Draw a pool, and tabulate from it the depth that belongs to each margin.

        A margin has the model's units, and may jump or level off. The score Φ⁻¹(P(margin ≤ m)) is
        free of all that. For a flat limit it is the distance from the origin.
        """
        z, weights = self.mixture.draw(POOL, self.rng)
        margins = self.margin(z)
        order = np.argsort(margins, kind="stable")
        below = np.cumsum(weights[order]) / weights.sum()
        self.predicted = float(weights[margins < 0].sum() / weights.sum())
        # Beyond a limit at the distance β, the density falls by a factor e within 1/β. With a
        # wider band of doubt, most runs would go to the safe centre, which teaches nothing.
        distance = np.clip(-_score(self.predicted), *DISTANCES)
        self.limit_sd = min(self._measured_limit_sd, 1 / distance)
        self._margins = margins[order]
        self._depths = _score(self.predicted) - _score(below)
        return self._judge(z, weights, margins)

    def _judge(self, z: Array, weights: Array, margins: Array) -> Pool:
        depth = np.interp(margins, self._margins, self._depths)
        return Pool(z, weights, depth, chance=special.ndtr(depth / self.limit_sd))


@dataclass
class Tally:
    """The pools and runs of one plan so far, and the estimate from them."""

    #: Of each pool: the mean of its terms, the variance of that mean, and `Pool.run_variance`.
    pool_means: list[float] = field(default_factory=list)
    pool_variances: list[float] = field(default_factory=list)
    run_variances: list[float] = field(default_factory=list)
    #: Of each run: its weighted correction, its depth, and whether it failed.
    corrections: list[float] = field(default_factory=list)
    depths: list[float] = field(default_factory=list)
    failed: list[bool] = field(default_factory=list)
    #: The z of the runs that failed.
    failing_points: list[Array] = field(default_factory=list)

    def add_pool(self, pool: Pool) -> None:
        """Enter a pool."""
        self.pool_means.append(pool.failing.mean())
        self.pool_variances.append(pool.failing.var() / len(pool.z))
        self.run_variances.append(pool.run_variance())

    def add_runs(self, chosen: Pool, failed: Array) -> None:
        """Enter the points that were chosen from a pool, and which of them failed."""
        self.corrections.extend(chosen.weights * (failed - chosen.chance))
        self.depths.extend(chosen.depth)
        self.failed.extend(failed)
        self.failing_points.extend(chosen.z[failed])

    @property
    def probability(self) -> float:
        """E[π] + E[fails - π]."""
        return float(np.mean(self.pool_means) + np.mean(self.corrections))

    @property
    def relative_sd(self) -> float:
        """The standard error of `probability`, as a share of it. Infinite if no run failed."""
        if self.probability <= 0 or not any(self.failed):
            return np.inf
        # A few runs may by luck show none of the surrogate's mistakes, so its own guess is a floor.
        run_variance = max(np.var(self.corrections), np.mean(self.run_variances))
        of_runs = run_variance / len(self.corrections)
        of_pools = np.mean(self.pool_variances) / len(self.pool_variances)
        return float(np.sqrt(of_runs + of_pools) / self.probability)

    def fitted_limit_sd(self) -> float:
        """Return the error in the limit's place that explains the runs, by a probit regression."""
        agreement = np.where(self.failed, 1, -1) * np.array(self.depths)
        log_likelihood = special.log_ndtr(agreement / LIMIT_SDS[:, None]).sum(axis=1)
        return float(LIMIT_SDS[log_likelihood >= log_likelihood.max() - LIKELIHOOD_SLACK].max())


def _markov_chains(margin: Callable[[Array], Array], z: Array, rng: np.random.Generator) -> Array:
    """Return states of Markov chains that sample φ within the surrogate's failure region.

    The Crank-Nicolson proposal leaves φ unchanged in any dimension, so a step is accepted whenever
    it stays in the region. A chain outside the region accepts any step towards it.
    """
    z, margins, states = z.copy(), margin(z), []
    for _ in range(CHAIN_STEPS):
        step = SHORTEST_STEP ** rng.random((len(z), 1))
        proposed = np.sqrt(1 - step**2) * z + step * rng.standard_normal(z.shape)
        proposed_margins = margin(proposed)
        accepted = proposed_margins < np.maximum(margins, 0)
        z[accepted], margins[accepted] = proposed[accepted], proposed_margins[accepted]
        states.append(z.copy())
    kept = np.linspace(CHAIN_STEPS // 2, CHAIN_STEPS - 1, STATES_KEPT).astype(int)
    return np.vstack([states[i] for i in kept])


def _score(probability: Array | float) -> Array:
    """Return Φ⁻¹(probability), kept finite."""
    return special.ndtri(np.clip(probability, TINY, special.ndtr(HIGHEST_SCORE)))
