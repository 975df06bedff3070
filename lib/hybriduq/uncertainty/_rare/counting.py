"""The failure probability of discrete inputs, from one run for each combination of their levels."""

from collections.abc import Callable

import numpy as np

from hybriduq.uncertainty._rare.estimate import FEWEST_DRAWS, FailureEstimate, FailuresByDraw
from hybriduq.uncertainty.census import scores_and_probabilities
from hybriduq.uncertainty.method import Proposal, Proposing
from hybriduq.uncertainty.space import Array, Space

NO_THETA = np.zeros(0)
#: The most runs in one proposal, so that curves of many values fit into memory.
MOST_AT_ONCE = 16_384


def count_combinations(
    space: Space, margins_of: Callable[[Array], Array]
) -> Proposing[tuple[FailureEstimate | None, int]]:
    """Return the exact probability, or None for a noisy model, and the runs that it took."""
    z, probabilities = scores_and_probabilities(space)
    runs = yield Proposal(space.physical(z, NO_THETA))
    failing = probabilities * _has_failed(margins_of(runs.y))
    likeliest = runs.x[failing.argmax()] if failing.any() else None
    exact = FailureEstimate(failing.sum(), failing.sum(), 0.0, NO_THETA, likeliest, unseen=0.0)
    return None if runs.noisy else exact, runs.cost


def count_draws(
    space: Space, margins_of: Callable[[Array], Array], rtol: float, budget: int
) -> Proposing[FailureEstimate]:
    """Run the other inputs' combinations for more and more draws, until the error is in rtol."""
    assert space.ensemble is not None
    column = space.positions[space.ensemble]
    z, probabilities = scores_and_probabilities(space)
    x = space.physical(z, NO_THETA)
    is_first = x[:, column] == 0
    x, probabilities = x[is_first], probabilities[is_first] * space.members

    failing = np.zeros((0, len(x)))  # (draws, combinations): its probability if it failed, else 0
    sample, wanted = FailuresByDraw(1, 1.0), max(space.members, FEWEST_DRAWS)
    while (n_new := min(wanted - len(failing), min(budget, MOST_AT_ONCE) // len(x))) > 0:
        batch = np.tile(x, (n_new, 1))
        batch[:, column] = len(failing) + np.arange(n_new).repeat(len(x))
        runs = yield Proposal(batch, sample.error or np.nan)
        budget -= runs.cost
        failed = _has_failed(margins_of(runs.y)).reshape(n_new, len(x))
        failing = np.vstack([failing, failed * probabilities])

        by_draw = failing.sum(axis=1)
        shares = by_draw / by_draw.sum() if by_draw.any() else np.ones(1)
        sample = FailuresByDraw(len(by_draw), float(shares @ shares))
        if sample.error <= rtol:
            break
        wanted = sample.size_for(rtol)

    draw, combination = np.unravel_index(failing.argmax(), failing.shape)
    x[combination, column] = draw
    likeliest = x[combination] if failing.any() else None
    probability = failing.sum() / len(failing)
    return sample.generalised(
        FailureEstimate(probability, probability, 0.0, NO_THETA, likeliest, 0.0)
    )


def _has_failed(margins: Array) -> Array:
    """Tell which runs missed a limit, or gave no result."""
    return ~(margins.min(axis=1) >= 0)
