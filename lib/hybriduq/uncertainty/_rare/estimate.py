"""What an estimate of a failure probability holds, and the error that a sample of draws adds.

A posterior has endless draws, of which M are run. If draw j fails with the probability Pⱼ, their
mean P has the relative variance

    Σ (Pⱼ / Σ P)² - 1 / M.

The first term is one over the number of draws that effectively carry the failures.
"""

from dataclasses import dataclass, replace

import numpy as np

from hybriduq.uncertainty.screening import unseen_after
from hybriduq.uncertainty.space import MAX_MEMBERS, Array

#: The stated error in standard errors. It is more than 1.96, since the runs' terms are skewed and
#: since we stop when the error looks small.
COVERAGE_FACTOR = 2.3
#: A lower bound below this is given as zero, and gets no runs of its own.
NEGLIGIBLE = 1e-10
#: A sample starts with at least this many draws, since fewer could not show how they differ.
FEWEST_DRAWS = 200
#: Fewer draws than this cannot carry an estimate, and give only a confidence limit.
FEWEST_FAILING_DRAWS = 10
#: The least and the greatest factor by which a sample grows at once.
GROWTH = (1.2, 16)


@dataclass(frozen=True)
class FailureEstimate:
    """What a method found."""

    lower: float
    upper: float
    error: float  #: relative, of both bounds; infinite if ``upper`` is only a confidence limit
    theta: Array  #: (k,), of the upper bound
    likeliest: Array | None  #: (n_inputs,), a run that failed at that θ
    unseen: float  #: the probability of the largest failure region that the runs could have missed


@dataclass(frozen=True)
class FailuresByDraw:
    """The M draws that have been run, and how the failures are shared among them."""

    size: int
    concentration: float  #: Σ (Pⱼ / Σ P)², or 1 if none fails

    @property
    def error(self) -> float:
        """The relative error of taking these draws for all."""
        return COVERAGE_FACTOR * np.sqrt(max(self.concentration - 1 / self.size, 0))

    def size_for(self, error: float) -> int:
        """Return the size to try next, for this smaller error. It falls with the size's root."""
        growth = np.clip(GROWTH[0] * (self.error / error) ** 2, *GROWTH)
        return min(int(growth * self.size), MAX_MEMBERS)

    def generalised(self, among_these: FailureEstimate) -> FailureEstimate:
        """Return the estimate for all draws, from that for these."""
        unseen_draws = unseen_after(self.size)
        found = replace(among_these, unseen=max(among_these.unseen, unseen_draws))
        error = np.hypot(found.error, self.error)
        if np.isfinite(error) and self.concentration <= 1 / FEWEST_FAILING_DRAWS:
            return replace(found, error=error)
        highest = found.upper * (1 + error) if np.isfinite(error) else found.upper
        return replace(found, lower=0.0, upper=min(highest + unseen_draws, 1.0), error=np.inf)
