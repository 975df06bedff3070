"""Training that frees a network gradually, so that it can be stopped at any complexity.

The steps are those of `training.levenberg_marquardt`. But the penalty α starts so high that the
network is almost silent, and then only falls: quickly while the evidence asks for a lower value,
and slowly after that. The network so learns the plainest patterns first, and the same iteration
means about the same complexity for any seed and any part of the data. The evidence alone would not
do as a guide. It takes a misfit that the network has not yet understood for noise, and gives up.
"""

from dataclasses import replace

import numpy as np

from hybriduq.hybrid.curvature import Curvature, ParameterSizes
from hybriduq.hybrid.descent import FIRST_RADIUS, descend
from hybriduq.hybrid.objective import FIRST_ALPHA, Objective, Point, first_point
from hybriduq.hybrid.problem import Problem
from hybriduq.hybrid.training import MOST_ALPHA, PACE, REOPENED_RADIUS, progress, reestimate

#: α falls by a factor between these in each iteration.
FAST_COOLING, SLOW_COOLING = 4.0, 1.5
#: A leap brings this many more weights into use. The first few see only the patterns that the
#: mechanistic parameters have taken up already.
LEAP = 2.5
#: A fit has settled if a step changes its log evidence by less than this.
SETTLED = 0.1


class RegularisationPath:
    """Training on a problem, one step at a time.

    ``alpha`` is the first penalty, by default one that silences the network.

    Attributes
    ----------
    objective
        F, with the present α and noise.
    point
        The parameters, with their residuals.
    has_slowed
        Whether the evidence has stopped asking for a lower α.
    """

    def __init__(self, problem: Problem, alpha: float | None = None) -> None:
        self.point = first_point(problem, problem.start)
        self.objective = _first_objective(problem, self.point, alpha)
        self.sizes = ParameterSizes(self.objective, self.point)
        self.has_slowed = False
        self._radius = FIRST_RADIUS
        self._curvature = Curvature(self.objective, self.point, self.sizes.follow(self.point))

    @property
    def row(self) -> dict[str, float]:
        """The present row of the history."""
        return progress(self.objective, self.point, self._curvature)

    def step(self, *, cool: bool = True) -> None:
        """Move the parameters, estimate the noise anew and, with ``cool``, lower α."""
        radius = max(self._radius, REOPENED_RADIUS)
        moved, self._radius = descend(self.objective, self.point, self._curvature, radius)
        self.point = moved or self.point

        alpha = self.objective.alpha
        lowest, highest = alpha / FAST_COOLING, alpha / SLOW_COOLING
        asked = reestimate(self.objective, self.point, self._curvature, is_linear=False, pace=PACE)
        self.has_slowed = asked.alpha >= highest
        if asked.alpha <= lowest:
            self._radius = max(self._radius, FIRST_RADIUS)  # a much lower α moves the optimum
        self._set(replace(asked, alpha=np.clip(asked.alpha, lowest, highest) if cool else alpha))

    def settle(self, most_steps: int) -> list[dict[str, float]]:
        """Take steps at the present α until they gain next to nothing, and return their rows."""
        rows = [self.row]
        for _ in range(most_steps):
            self.step(cool=False)
            rows.append(self.row)
            if abs(rows[-1]["log_evidence"] - rows[-2]["log_evidence"]) < SETTLED:
                break
        return rows[1:]

    def leap(self) -> None:
        """Lower α until a few more weights are in use, without a step."""
        wanted = self._curvature.gamma + LEAP
        while self._curvature.gamma < wanted and self.objective.alpha > FIRST_ALPHA:
            self._set(replace(self.objective, alpha=self.objective.alpha / FAST_COOLING))
        self._radius = max(self._radius, FIRST_RADIUS)

    def _set(self, objective: Objective) -> None:
        self.objective = objective
        self._curvature = Curvature(objective, self.point, self.sizes.follow(self.point))


def _first_objective(problem: Problem, point: Point, alpha: float | None) -> Objective:
    """Return F with the starting residuals for its noise."""
    objective = Objective.starting_at(problem, point)
    if problem.redundancy is not None:
        redundancy = np.where(np.isnan(problem.sigma), problem.redundancy(point.residuals), 1)
        objective = replace(objective, redundancy=redundancy)
    if not problem.n_weights:
        return objective
    # At the trace of βJ'J, the data determine less than one weight.
    by_weights = point.jacobian[:, problem.n_mechanistic :]
    silencing = np.clip(np.sum(objective.beta @ by_weights**2), FIRST_ALPHA, MOST_ALPHA)
    return replace(objective, alpha=alpha or float(silencing))
