"""The inputs as the surrogate of the margins sees them.

Some margins are nearly linear in the inputs' values, such as a sum of impurities. Others are nearly
linear in their normal scores, such as a product of log-normal factors. The surrogate gets both, and
learns which matter. Both are functions of the physical value alone, so a run made at one θ of a
p-box teaches the surrogate about every θ.
"""

import numpy as np
from scipy import special

from hybriduq.uncertainty.levels import Levels
from hybriduq.uncertainty.space import HIGHEST_SCORE, Array, Space, Variable, corners

#: The scores at which quantiles are tabulated. The surrogate is asked about a million points, for
#: which scipy's own quantile functions would take too long.
GRID = np.linspace(-HIGHEST_SCORE, HIGHEST_SCORE, 641)
#: A score that is correlated with the value more closely than this adds nothing to it.
SAME_FEATURE = 0.9995


def categories(space: Space, members: int) -> dict[int, Array]:
    """Return the levels' probabilities of each variable that is an `Ensemble` or a `Choice`."""
    found = {}
    for i, variable in enumerate(space.variables):
        if i == space.ensemble:
            found[i] = np.full(members, 1 / members)
        elif isinstance(variable.source, Levels) and not variable.source.ordered:
            found[i] = variable.source.weights
    return found


class Features:
    """Maps ``z`` and ``theta`` to the model's inputs, and to the surrogate's f features.

    Parameters
    ----------
    space
        The inputs.
    members
        The members of the `Ensemble` that are in use. A sample of draws may have grown.
    level_margins
        For some of the `categories`, the margin of each level with the other inputs held fixed. A
        level's number says nothing about its outputs, so this stands for it. The levels are also
        sorted by it, so that those that fail first lie together at one end of their z. Without it,
        the rarest lie there.
    """

    def __init__(self, space: Space, members: int, level_margins: dict[int, Array]) -> None:
        self.space = space
        self._weights = categories(space, members)
        self._level_margins = self._weights | level_margins
        #: For each category, its sorted levels, and the z at which each gives way to the next.
        self._sorted_levels = {}
        for i, weights in self._weights.items():
            order = np.lexsort((weights, self._level_margins[i]))
            self._sorted_levels[i] = (
                order,
                special.ndtri(np.cumsum(weights[order])[:-1].clip(max=1)),
            )
        tables = {
            i: _score_table(space.variables[i]) for i in space.scattered if i not in self._weights
        }
        self._score_tables = {i: table for i, table in tables.items() if table is not None}
        #: (f,), the variable that each feature comes from.
        self._source = np.repeat(
            np.arange(space.d), [1 + (i in self._score_tables) for i in range(space.d)]
        )
        self._grids: dict[tuple[int, bytes], Array] = {}

    def physical(self, z: Array, theta: Array) -> Array:
        """Return the model's inputs, as `Space.physical` does but with the levels sorted."""
        x = self.space.physical(z, theta)
        for i in self._weights:
            x[:, self.space.positions[i]] = self.level_at(i, z[:, i])
        return x

    def of_runs(self, x: Array) -> Array:
        """Return the features (n, f) of the model's inputs ``x``."""
        columns = enumerate(self.space.positions)
        return np.vstack([self._of_variable(i, x[:, column]) for i, column in columns]).T

    def table(self, theta: Array) -> Array:
        """Return the features (f, len(GRID)) at each score of the grid, for `look_up`."""
        rows = []
        for i, variable in enumerate(self.space.variables):
            own = theta[self.space.owner == i]
            if (key := (i, own.tobytes())) not in self._grids:
                values = (
                    self.level_at(i, GRID) if i in self._weights else variable.values(GRID, own)
                )
                self._grids[key] = self._of_variable(i, values)
            rows.append(self._grids[key])
        return np.vstack(rows)

    def look_up(self, table: Array, z: Array) -> Array:
        """Return the features (n, f) at ``z`` (n, d), by linear interpolation in a `table`."""
        scores = z @ self.space.mixing[self._source].T
        position = (scores.clip(GRID[0], GRID[-1]) - GRID[0]) / (GRID[1] - GRID[0])
        cell = np.minimum(position.astype(int), len(GRID) - 2)
        flat_index = cell + len(GRID) * np.arange(len(table))
        left, right = table.take(flat_index), table.take(flat_index + 1)
        features = left + (position - cell) * (right - left)
        for i in self._weights:  # Interpolation would blur the edge of a rare level.
            features[:, self._source == i] = self._of_variable(i, self.level_at(i, z[:, i])).T
        return features

    def level_at(self, i: int, z: Array) -> Array:
        """Return the levels of the categorical variable i at the scores ``z``."""
        order, edges = self._sorted_levels[i]
        return order[np.searchsorted(edges, z)]

    def _of_variable(self, i: int, values: Array) -> Array:
        """Return the one or two features (1 or 2, n) of variable i."""
        if i in self._weights:
            return self._level_margins[i][None, values.astype(int)]
        if i in self._score_tables:
            return np.array([values, np.interp(values, *self._score_tables[i])])
        return values[None]


def _score_table(variable: Variable) -> tuple[Array, Array] | None:
    """Return a variable's values and their normal scores, or None if the two are proportional.

    The score of a p-box is that of the mean of its corners' distributions.
    """
    quantiles = variable.values(GRID, corners(len(variable.intervals))[:, None])
    quantiles = np.atleast_2d(quantiles)  # (corners, grid)
    if all(np.corrcoef(row, GRID)[0, 1] > SAME_FEATURE for row in quantiles):
        return None
    values = np.unique(quantiles)
    below = np.mean([special.ndtr(np.interp(values, row, GRID)) for row in quantiles], axis=0)
    return values, special.ndtri(below)
