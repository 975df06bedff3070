"""The result in a store of release 0.1.0, whatever runs today's method would ask for.

That release fitted a surrogate and, if that stalled, drew a pick-freeze sample. It kept no note of
having finished, so that is judged from its runs.
"""

import warnings
from typing import Any

import numpy as np

from hybriduq.uncertainty._sampling.allocation import Allocation
from hybriduq.uncertainty._sampling.blocks import Blocks
from hybriduq.uncertainty._sampling.double_loop import SEQUENCES, summary
from hybriduq.uncertainty._sampling.sampler import Sample, Sampler
from hybriduq.uncertainty._surrogate.explorer import LEAST_POINTS, can_cross
from hybriduq.uncertainty._surrogate.table_fit import refitted
from hybriduq.uncertainty.method import Estimate, KnownBounds, Proposal, Proposing, Runs, answered
from hybriduq.uncertainty.runs.matching import NearRuns
from hybriduq.uncertainty.runs.store import Store
from hybriduq.uncertainty.space import Space

#: The release's surrogate took this many generators from the seed before sampling took its own.
SURROGATE_GENERATORS = 2
#: Today's fit of the same runs may state an error this many times that which the release stated.
OTHER_FIT = 1.5


def released_estimate(analysis: Any, store: Store, n_check_runs: int) -> Estimate | None:
    """Return the estimate of a store that the release finished, for an `Analysis`; else None."""
    n_runs, n_scattered = store.n_settled()
    spare = analysis.budget - n_check_runs - n_runs
    if store.fact("released_runs") != n_runs or n_runs < LEAST_POINTS or analysis.fixes_count:
        return None
    if analysis.max_runs is not None and spare < 0:
        return None

    space, runs = store.space, store.settled()
    had_surrogate = analysis.method == "auto" and (space.members == 1 or can_cross(space, n_runs))
    rng = np.random.default_rng(analysis.seed)
    rng.spawn(SURROGATE_GENERATORS * had_surrogate)
    sampled = None if space.k else _stored_sample(space, runs, rng)
    has_points = (had_surrogate or space.k) and (n_scattered or space.members > 1)
    fitted = _stored_surrogate(space, runs) if has_points else None
    if not (found := min(filter(None, [sampled, fitted]), key=lambda e: e.error, default=None)):
        return None

    # The release's sample leaned on its surrogate, so its error cannot be told again today.
    went_on = fitted and (sampled or (space.members == 1 and n_scattered < n_runs))
    spent = analysis.max_runs is not None and spare <= 0
    # An error of zero means that no output has varied yet, which is no reason to stop.
    if not (went_on or spent or 0 < found.error <= analysis.tol * (OTHER_FIT if fitted else 1)):
        return None
    if found.error > analysis.tol and not spent:
        warnings.warn(
            f"The {n_runs:,} runs that release 0.1.0 stored give an error of {found.error:.2g} "
            f"today. To make new runs until tol={analysis.tol:g} is met, pass unseen=0.01.",
            RuntimeWarning,
            stacklevel=2,
        )
    return found


def _stored_surrogate(space: Space, runs: Runs) -> Estimate | None:
    """Return the estimate of a surrogate that is fitted to all runs."""
    try:
        return refitted(space, runs, may_be_noisy=False)
    except ValueError:  # no point has every member of the ensemble
        return None


def _stored_sample(space: Space, runs: Runs, rng: np.random.Generator) -> Estimate | None:
    """Return the estimate of the pick-freeze rows from ``rng``, as far as they are in ``runs``."""
    near, sampler = NearRuns(runs.x), Sampler(space, len(runs.y), SEQUENCES, rng)
    allocation = Allocation(sampler)

    def has_row(sample: Sample, row: int) -> bool:
        return bool(near.find(sampler.runs_of(sample, row, row + 1))[0].all())

    def retrace() -> Proposing[float]:
        while True:
            sample, step = allocation.of_indices[-1], 1
            while step:  # ever longer steps up to the last stored row, and then shorter ones
                if has_row(sample, sample.rows + step - 1):
                    yield from sampler.grow([(sample, step)])
                    step *= 2
                else:
                    step //= 2
            # The sample may have gone on without the inputs whose indices were settled.
            alone = (Sample(Blocks(space, True, one)) for one in np.eye(space.d, dtype=bool))
            wanted = np.array([has_row(each, sample.rows) for each in alone]) & sample.blocks.wanted
            narrower = Sample(Blocks(space, True, wanted))
            if narrower.blocks.width == sample.blocks.width or not has_row(narrower, sample.rows):
                return (yield from allocation.run(np.inf, runs=0))
            allocation.of_indices.append(narrower)

    def look_up(proposal: Proposal) -> Runs:
        return Runs(proposal.x, runs.y[near.find(proposal.x)[1]], runs.resolution)

    if not has_row(allocation.of_indices[0], 0):
        return None
    error = answered(retrace(), look_up)
    return summary(
        allocation,
        error,
        KnownBounds.without_box(allocation.decomposition()),
        allocation.of_indices[-1:],
    )
