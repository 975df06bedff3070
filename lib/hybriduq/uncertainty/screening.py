"""The search for what a fit has missed, such as a trip or a runaway in a small part of the inputs.

n independent runs all miss a regime of probability p with the chance (1 - p)ⁿ, and no fit changes
that. So the search is mostly blind: about 3 / p runs make that chance 5%. A few more runs go where
trips usually lie, in each input's tails and in the corners, and find those far sooner.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from hybriduq.uncertainty.method import Proposal, Proposing, Share
from hybriduq.uncertainty.space import Array, Space, corners, sobol_scores

#: The chance of missing a regime whose probability is ``unseen``.
RISK = 0.05
#: Models tend to fail far out in a tail, so runs stop at this normal score, or further out if the
#: tail beyond it would hold more than this share of ``unseen``.
FURTHEST, TAIL_SHARE = 3.7, 1 / 9
#: The most corners that are tried.
CORNERS = 16
#: At a corner, a bounded input is at this score, within 1% of its end. The unbounded ones together
#: are at the distance `FURTHEST`, and none is further out than the bounded ones.
CORNER_SCORE = 2.4
#: The tails and the corners get at most this share of a budget that is too small for everything.
AIMED_SHARE = 1 / 3
#: A regime that a few runs show may well be twice as large as their share.
CAUTION = 2


class Search(NamedTuple):
    """The good runs of a search. The blind ones come first."""

    z: Array  #: (n, d)
    x: Array  #: (n, n_inputs)
    y: Array  #: (n, m)
    n_blind: int
    resolution: float
    failed: Share  #: among the blind runs
    theta: Array  #: (n, k)


def blind_runs(unseen: float) -> int:
    """Return the independent runs that find a regime of probability ``unseen``."""
    return 0 if unseen >= 1 else int(np.ceil(np.log(RISK) / np.log1p(-unseen)))


def unseen_after(n_blind: float) -> float:
    """Return the probability of the largest regime that so many independent runs could miss."""
    return float(1 - RISK ** (1 / n_blind)) if n_blind else 1.0


def search(
    space: Space, n_blind: int, budget: int, error: float, rng: np.random.Generator
) -> Proposing[Search]:
    """Make ``n_blind`` runs at random, and those in tails and corners, within the ``budget``."""
    furthest = max(FURTHEST, -special.ndtri(TAIL_SHARE * unseen_after(n_blind)))
    aimed = _tails_and_corners(space, furthest, rng)[: int(AIMED_SHARE * budget)]
    n_blind = min(n_blind, budget - len(aimed))
    blind = sobol_scores(n_blind, space.d + space.k, rng).clip(-furthest, furthest)

    scores = np.concatenate([blind, aimed])
    z, x = space.runs_at(scores)
    runs = yield Proposal(x, error)
    good, n_good = runs.good, int(runs.good[:n_blind].sum())
    failed = Share(1 - n_good / n_blind, n_blind)
    theta = special.ndtr(scores[good, space.d :])
    return Search(z[good], x[good], runs.y[good], n_good, runs.resolution, failed, theta)


def random_runs(space: Space, n: int, rng: np.random.Generator) -> Array:
    """Return n runs at random inputs, short of the far tails."""
    _, x = space.runs_at(sobol_scores(n, space.d + space.k, rng).clip(-FURTHEST, FURTHEST))
    return x


def error_shown(predicted: Array, found: Search, mean: Array, sd: Array) -> Array:
    """Return each output's error (m,), as far as the runs of a search show it.

    With residuals r and predictions u, both in SDs, the mean is off by E r, and the SD by about
    E[r u]. The share E r² of the variance may belong to any input. A run in a tail or a corner
    counts as one blind run, since it stands for a regime too small for those to be sure of.
    """
    r = (found.y - predicted) / sd
    u = (predicted - mean) / sd
    blind = slice(found.n_blind)
    bias = np.maximum(np.abs(r[blind].mean(axis=0)), np.abs(np.mean(r[blind] * u[blind], axis=0)))
    return CAUTION * (bias + np.mean(r**2, axis=0))


def _tails_and_corners(space: Space, furthest: float, rng: np.random.Generator) -> Array:
    """Return the scores (n, d + k) of both tails of each input, and of some corners."""
    tails = np.concatenate([furthest * space.mixing, -furthest * space.mixing])

    signs = corners(space.d) if 2**space.d <= CORNERS else rng.integers(2, size=(CORNERS, space.d))
    bounded = np.array([variable.bounded for variable in space.variables])
    shared = min(FURTHEST / np.sqrt(max(np.sum(~bounded), 1)), CORNER_SCORE)
    z = np.concatenate([tails, (2 * signs - 1) * np.where(bounded, CORNER_SCORE, shared)])

    # A p-box reaches furthest when its intervals are at the end on the same side.
    return np.hstack([z, CORNER_SCORE * np.sign(z[:, space.owner])])
