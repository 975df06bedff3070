"""An importance density for the runs that come closest to the limits, by the cross-entropy method.

At a probability of 0.999, two runs of a plain sample of 2,048 lie beyond the quantile that matters.
So we move the sample there. Each level fits a mixture to the runs with the least margin and draws
from it, until enough runs lie beyond the quantile.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from hybriduq.uncertainty.importance import Mixture, effective_size, fit_mixture
from hybriduq.uncertainty.space import Array

#: The share of a sample to which each limit's mixture is fitted, unless the limits together would
#: take more than the second share, and the fewest runs.
ELITE_SHARE, ALL_ELITES_SHARE, FEWEST_ELITES = 0.08, 0.25, 5
#: Each level moves about one standard deviation, so this is ample for a quantile at 1e-8.
MOST_LEVELS = 12
#: The shares of the fitted mixtures, of φ, and of a wider normal distribution. The last two keep
#: failures in view that lie elsewhere, as they may at other decisions or another θ.
FITTED_SHARE, PLAIN_SHARE, WIDE_SHARE = 0.6, 0.25, 0.15
#: The quantile lies this many of the wide distribution's standard deviations out.
WIDE_SCORE = 2


def lower_quantile(margin: Array, weights: Array, share: float) -> float:
    """Return the greatest margin below which the weighted share of the runs is at most this."""
    order = np.argsort(margin, kind="stable")
    below = np.cumsum(weights[order]) / len(weights)
    return margin[order[np.searchsorted(below[:-1], share, side="right")]]


def tail_density(
    margins_at: Callable[[Array], Array],
    d: int,
    n: int,
    share: float,
    rng: np.random.Generator,
    may_stall: bool = False,
) -> Mixture:
    """Return a density that covers each limit's margins below their quantile at ``share``.

    ``margins_at`` runs the model, from z (n, d) to the margins (n, limits). No density can move
    towards an ensemble's worst members, which lie in no order. With ``may_stall``, the levels
    therefore end when they stop gaining.
    """
    wide_scale = max(-special.ndtri(share) / WIDE_SCORE, 1)
    plain, wide = (PLAIN_SHARE, Mixture.centred(d)), (WIDE_SHARE, Mixture.centred(d, wide_scale))
    fitted = [plain]
    thresholds = np.array(np.inf)
    for _ in range(MOST_LEVELS):
        z, weights = Mixture.join([*fitted, wide]).draw(n, rng)
        margins = margins_at(z)
        n_limits = margins.shape[1]
        n_elites = max(int(n * min(ELITE_SHARE, ALL_ELITES_SHARE / n_limits)), FEWEST_ELITES)

        fitted, arrived, reached = [], True, []
        for margin in margins.T:
            quantile = lower_quantile(margin, weights, share)
            threshold = max(quantile, _elite_threshold(margin, weights, n_elites))
            arrived &= threshold == quantile
            reached.append(threshold)
            # Where the margin is flat, most runs tie with the threshold, and show no direction.
            elite = margin < threshold if margin.min() < threshold else margin == threshold
            mixture = fit_mixture(z[elite], weights[elite], effective_size(weights[elite]), rng)
            fitted.append((FITTED_SHARE / n_limits, mixture.widened()))
        previous, thresholds = thresholds, np.array(reached)
        if arrived or (may_stall and (thresholds > previous).all()):
            break
    return Mixture.join([*fitted, plain, wide])


def _elite_threshold(margin: Array, weights: Array, n_elites: int) -> float:
    """Return the least margin below which the weighted runs are worth ``n_elites`` equal ones.

    Counting runs would not do. With many inputs, most of those furthest out have almost no weight.
    """
    order = np.argsort(margin, kind="stable")
    weights = weights[order]
    sizes = np.cumsum(weights) ** 2 / (np.cumsum(weights**2) + np.finfo(float).tiny)
    return margin[order[np.argmax(sizes >= min(n_elites, sizes.max()))]]
