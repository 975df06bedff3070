"""The runs that no surrogate guides: wide ones that find failures, and plain ones that bound them.

A plain run is drawn from the inputs' own distributions, and a wide one with a greater spread.
"""

import numpy as np
from scipy import stats

from hybriduq.uncertainty._rare.estimate import FailureEstimate
from hybriduq.uncertainty._rare.training_set import TrainingSet
from hybriduq.uncertainty.method import Proposing
from hybriduq.uncertainty.screening import unseen_after
from hybriduq.uncertainty.space import Array

CONFIDENCE = 0.95
#: The fewest runs in a batch of the first search, which has at least one for each input too.
FIRST_BATCH = 16
#: The spreads of its batches, in standard deviations. At 4, one run in twelve crosses a flat limit
#: of probability 1e-8. The narrower ones come again for failure regions that do not reach so far.
SPREADS = (1.5, 2.2, 3.0, 4.0, 3.0, 2.2, 4.0)
#: A model may break down far out, so such a run's scores end at this multiple of its spread.
REACH_PER_SPREAD = 2.5
#: The failures that end the first search.
FIRST_FAILURES = 3
#: An estimate is refuted if the plain runs would fail so often with less than this chance.
REFUTING_CHANCE = 1e-3


def find_failures(training: TrainingSet, most_runs: int) -> Proposing[None]:
    """Spread the runs more and more widely, until some fail."""
    batch = min(max(FIRST_BATCH, training.space.d), most_runs // 4)
    yield from training.run_plain(batch)
    for spread in SPREADS:
        if training.n_failures >= FIRST_FAILURES or training.n_runs >= most_runs:
            return
        yield from training.run_wide(batch, spread, REACH_PER_SPREAD * spread)


def search_blindly(training: TrainingSet, theta: Array) -> Proposing[None]:
    """Run ever larger batches until one fails. The plain ones, at ``theta``, bound it if not."""
    spreads = sorted(set(SPREADS))
    while training.spare > 0 and not training.n_failures:
        yield from training.run_plain(min(training.n_runs, training.spare), theta)
        for spread in spreads:
            n = min(training.n_runs // (4 * len(spreads)), training.spare)
            if n > 0 and not training.n_failures:
                yield from training.run_wide(n, spread, REACH_PER_SPREAD * spread)


def confidence_limit(training: TrainingSet, theta: Array) -> FailureEstimate:
    """Return Clopper and Pearson's upper limit from the plain runs: 3 / n if none failed."""
    plain = stats.binomtest(training.n_plain_failures, training.n_plain, alternative="less")
    limit = plain.proportion_ci(CONFIDENCE).high
    return FailureEstimate(0.0, limit, np.inf, theta, None, unseen_after(training.n_plain))


def plain_runs_refute(training: TrainingSet, probability: float) -> bool:
    """Tell whether far more of the plain runs failed than this probability allows."""
    as_many = stats.binom.sf(training.n_plain_failures - 1, training.n_plain, min(probability, 1))
    return as_many < REFUTING_CHANCE
