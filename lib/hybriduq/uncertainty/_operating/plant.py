"""The user's model with its objective and its limits, as a function of the decisions u."""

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


class Plant:
    """Runs the model for the searches.

    A call of the model holds one value of each plain decision, so the model may read it as one
    number, such as the end of an integration.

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
        self._distinct, self._copies = np.unique(self._x, axis=0, return_inverse=True)
        self._columns = [space.names.index(label) for label in decisions.labels]
        self._is_plain = np.isin(decisions.labels, decisions.names)
        self._objectives: dict[Unit, float] = {}

    def objective(self, u: Unit) -> float:
        """Return the objective's mean."""
        if self.goal in self.decisions.labels:
            return self.decisions.point(u)[self.goal]
        if u not in self._objectives:
            outputs = self._shared_outputs(np.array([u]), self._distinct, self._copies)
            self._objectives[u] = float(self._goal_of(outputs).mean())
        return self._objectives[u]

    def margins(self, u: Unit, z: Array, theta: Unit | Array) -> list[Array]:
        """Return each limit's margins (n, elements). θ may have a row for each run."""
        outputs = self._outputs(np.array([u]), self.space.physical(z, np.array(theta)))
        return self._margins_of(outputs, len(z))

    def sketch(self, points: Array, cases: list[Unit]) -> tuple[Array, Array]:
        """Run the first few runs of the sample at each of the ``points`` (p, size).

        Return the objective's means (p,), and the margins (p, n, c) to the elements of all limits
        in all ``cases``.
        """
        n = min(max(int(SKETCH_SHARE * self.n_samples), FEWEST_SKETCHED), len(self._x))
        for_objective = self._x[:n]
        for_cases = [self.space.physical(self._z[:n], np.array(theta)) for theta in cases]
        x = np.vstack([for_objective, *for_cases])
        distinct, copies = np.unique(x, axis=0, return_inverse=True)
        outputs = self._shared_outputs(points, distinct, copies)

        # The runs are in the order of the points, then of those samples.
        shape = len(points), 1 + len(cases), n, -1
        margins = np.hstack(self._margins_of(outputs, len(points) * len(x))).reshape(shape)
        of_cases = np.concatenate([margins[:, 1 + case] for case in range(len(cases))], axis=-1)
        if self.goal in self.decisions.labels:
            column = self.decisions.labels.index(self.goal)
            return self.decisions.values(points)[:, column], of_cases
        objectives = self._goal_of(outputs).reshape(shape)[:, 0]
        return objectives.mean(axis=(1, 2)), of_cases

    def _shared_outputs(self, points: Array, distinct: Array, copies: Array) -> dict[Any, Array]:
        """Return `_outputs` of ``distinct[copies]``, with one run for all copies of a row.

        Discrete inputs repeat, and without intervals a sketch's samples are all the same.
        """
        firsts = len(distinct) * np.arange(len(points))
        rows = np.add.outer(firsts, copies.ravel()).ravel()
        return {name: runs[rows] for name, runs in self._outputs(points, distinct).items()}

    def _outputs(self, points: Array, x: Array) -> dict[Any, Array]:
        """Run all inputs ``x`` at the first of the ``points``, then at the second, and so on."""
        runs = np.tile(x, (len(points), 1))
        runs[:, self._columns] = self.decisions.values(points).repeat(len(x), axis=0)
        plain = points[:, self._is_plain]
        changes = 1 + np.flatnonzero(np.diff(plain, axis=0).any(axis=1))
        calls = [self.run(part) for part in np.split(runs, changes * len(x))]
        return {name: np.concatenate([call[name] for call in calls]) for name in calls[0]}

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
