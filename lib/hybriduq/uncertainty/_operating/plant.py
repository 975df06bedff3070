"""The user's model with its objective and its limits, as a function of the decisions u."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special
from scipy.stats import qmc

from hybriduq.uncertainty.decisions import Decisions, Unit
from hybriduq.uncertainty.space import SOBOL_OFFSET, Array, Space
from hybriduq.uncertainty.specification import Limit, output_columns

#: A sketch takes this share of ``n_samples`` runs, and at least so many.
SKETCH_SHARE, FEWEST_SKETCHED = 1 / 16, 16
#: Small samples go to the model together, up to this many runs, since each call has its own cost.
RUNS_AT_ONCE = 4096


def batches_of(samples: list[Any], n_runs: int) -> list[list[Any]]:
    """Group the different ones among some samples, of ``n_runs`` each, for one call a group."""
    distinct, size = list(dict.fromkeys(samples)), max(RUNS_AT_ONCE // n_runs, 1)
    return [distinct[first : first + size] for first in range(0, len(distinct), size)]


class Plant:
    """Runs the model for the searches.

    Parameters
    ----------
    run
        Turns the inputs (n, len(space.names)) into the outputs by name.
    space
        The inputs, with the decisions among them as fixed numbers.
    decisions
        The quantities to choose.
    limits
        The specification.
    goal
        The name of the objective.
    n_samples
        The size of the Sobol' sample, a power of two.
    rng
        Scrambles that sample.
    """

    def __init__(
        self,
        run: Callable[[Array], dict[Any, Array]],
        space: Space,
        decisions: Decisions,
        limits: list[Limit],
        goal: str,
        n_samples: int,
        rng: np.random.Generator,
    ) -> None:
        self.run, self.space, self.decisions = run, space, decisions
        self.limits, self.goal, self.n_samples = limits, goal, n_samples
        cube = qmc.Sobol(space.d + space.k, rng=rng).random(n_samples if space.d else 1)
        self._z = special.ndtri(cube[:, : space.d] + SOBOL_OFFSET)
        self._x = space.physical(self._z, cube[:, space.d :])  # each interval is taken as uniform
        # Discrete inputs repeat, and one run serves all their copies.
        self._distinct, self._counts = np.unique(self._x, axis=0, return_counts=True)
        self._columns = [space.names.index(label) for label in decisions.labels]
        self._objectives: dict[Unit, float] = {}

    def objective(self, u: Unit) -> float:
        """Return the objective's mean."""
        return self.objectives([u])[0]

    def objectives(self, points: list[Unit]) -> list[float]:
        """Return the objective's mean at each of the points."""
        if self.goal in self.decisions.labels:
            return [self.decisions.point(u)[self.goal] for u in points]
        new = [u for u in points if u not in self._objectives]
        for batch in batches_of(new, len(self._distinct)):
            goal = self._goal_of(self._outputs(np.array(batch), self._distinct))
            means = goal.reshape(len(batch), -1) @ self._counts / len(self._x)
            self._objectives.update(zip(batch, means.tolist(), strict=True))
        return [self._objectives[u] for u in points]

    def margins(self, u: Unit | Array, z: Array, theta: Unit | Array) -> list[Array]:
        """Return each limit's margins (n, elements). u and θ may have a row for each run."""
        runs = self.space.physical(z, np.array(theta))
        runs[:, self._columns] = self.decisions.values(u)
        return self._margins_of(self.run(runs), len(z))

    def sketch(self, points: Array, cases: list[Unit]) -> tuple[Array, Array]:
        """Run the first few runs of the sample at each of the ``points`` (p, size).

        Return the objective's means (p,), and the margins (p, n, c) to the elements of all limits
        in all ``cases``.
        """
        n = max(int(SKETCH_SHARE * self.n_samples), FEWEST_SKETCHED)
        samples = [self._x[:n]]
        if self.space.k:
            samples += [self.space.physical(self._z[:n], np.array(theta)) for theta in cases]
        outputs = self._outputs(points, np.vstack(samples))
        shape = len(points), len(samples), len(samples[0]), -1

        margins = np.hstack(self._margins_of(outputs, math.prod(shape[:-1]))).reshape(shape)
        of_cases = np.concatenate(margins.swapaxes(0, 1)[-len(cases) :], axis=-1)
        if self.goal in self.decisions.labels:
            column = self.decisions.labels.index(self.goal)
            return self.decisions.values(points)[:, column], of_cases
        return self._goal_of(outputs).reshape(shape)[:, 0].mean(axis=(1, 2)), of_cases

    def _outputs(self, points: Array, x: Array) -> dict[Any, Array]:
        """Run all inputs ``x`` at the first of the ``points``, then at the second, and so on."""
        runs = np.tile(x, (len(points), 1))
        runs[:, self._columns] = self.decisions.values(points).repeat(len(x), axis=0)
        return self.run(runs)

    def _margins_of(self, outputs: dict[Any, Array], n: int) -> list[Array]:
        """Return each limit's margins. Without limits, all ``n`` runs have a margin of one."""
        return [limit.margin(outputs) for limit in self.limits] or [np.ones((n, 1))]

    def _goal_of(self, outputs: dict[Any, Array]) -> Array:
        values = output_columns(outputs, self.goal)
        if values.shape[1] > 1:
            raise ValueError(
                f"The objective {self.goal!r} must be one number for each run, but it has "
                f"{values.shape[1]}. Let the model return the one that counts as well, such as "
                f"the last: outputs[{self.goal!r}][:, -1]."
            )
        return values
