"""Extra trees and boosted trees, for `SoftSensor`.

scikit-learn grows each tree, and the two ensembles are assembled here. On a small table its own
ensembles spend most of their time checking and copying each tree's arguments.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.tree import DecisionTreeRegressor, ExtraTreeRegressor

#: Extra trees in one fit. A large table needs fewer, and gets larger leaves to bound the memory.
TREES, TREES_IF_LARGE, LARGE_TABLE, MOST_LEAVES = 20, 10, 1800, 9000
#: Boosting adds a shallow tree for every few rows, since more rows support more detail.
ROWS_PER_STAGE, FEWEST_STAGES, MOST_STAGES = 2.4, 40, 100
BOOSTING_DEPTH, ROWS_FOR_DEEPER_TREES = 3, 400
BOOSTING_RATE, BOOSTING_LEAF_ROWS = 0.15, 3
#: A boosted tree sees at most this many rows, and each split this many inputs, to bound the time.
BOOSTING_ROWS, BOOSTING_INPUTS = 1600, 100


@dataclass(frozen=True)
class TreeSum:
    """The prediction (start + rate · the sum of the trees) / divisor. Each is a ``tree_``."""

    trees: list[Any]
    start: float = 0.0
    rate: float = 1.0
    divisor: int = 1

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return the prediction at each row."""
        x = x.astype(np.float32)
        total = np.full(len(x), self.start)
        for tree in self.trees:
            total += self.rate * tree.predict(x).ravel()
        return total / self.divisor


def extra_trees(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> TreeSum:
    """Average deep trees, each of which splits at random thresholds."""
    n_trees = TREES if len(y) <= LARGE_TABLE else TREES_IF_LARGE
    grower = ExtraTreeRegressor(
        min_samples_leaf=1 + len(y) // MOST_LEAVES, random_state=_random_state(rng)
    )
    x = x.astype(np.float32)
    with config_context(skip_parameter_validation=True):
        trees = [grower.fit(x, y, check_input=False).tree_ for _ in range(n_trees)]
    return TreeSum(trees, divisor=n_trees)


def boosted_trees(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> TreeSum:
    """Start from the mean, and add shallow trees that each remove a share of the residuals."""
    n_rows, n_inputs = x.shape
    n_stages = int(np.clip(n_rows / ROWS_PER_STAGE, FEWEST_STAGES, MOST_STAGES))
    grower = DecisionTreeRegressor(
        max_depth=BOOSTING_DEPTH if n_rows < ROWS_FOR_DEEPER_TREES else BOOSTING_DEPTH + 1,
        min_samples_leaf=BOOSTING_LEAF_ROWS,
        max_features=min(n_inputs, BOOSTING_INPUTS),
        random_state=_random_state(rng),
    )
    x = x.astype(np.float32)
    residuals = y - y.mean()
    is_sampled = n_rows > BOOSTING_ROWS
    trees = []
    with config_context(skip_parameter_validation=True):
        for _ in range(n_stages):
            rows = rng.permutation(n_rows)[:BOOSTING_ROWS] if is_sampled else slice(None)
            trees.append(grower.fit(x[rows], residuals[rows], check_input=False).tree_)
            residuals -= BOOSTING_RATE * trees[-1].predict(x).ravel()
    return TreeSum(trees, start=y.mean(), rate=BOOSTING_RATE)


def _random_state(rng: np.random.Generator) -> np.random.RandomState:
    """Return the same stream of random numbers, in the form that scikit-learn takes."""
    return np.random.RandomState(rng.bit_generator)
