"""The members of a `SoftSensor` as records, and back.

scikit-learn's fitted models can be rebuilt only by the version that made them. So a file holds
their coefficients and trees, and two small classes here predict from those.
"""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from sklearn.linear_model import BayesianRidge

from hybriduq.hybrid.saving.keys import Keys
from hybriduq.hybrid.steady.gaussian_process import (
    CovarianceFunction,
    GaussianProcess,
    ProcessAverage,
)
from hybriduq.hybrid.steady.learners import FoldAverage, UnskewedProcesses
from hybriduq.hybrid.steady.noise_growth import NoiseGrowth
from hybriduq.hybrid.steady.regressor import Scaling
from hybriduq.hybrid.steady.stack import Stack
from hybriduq.hybrid.steady.time_order import LaterRows
from hybriduq.hybrid.steady.trees import TreeSum

Record = dict[str, Any]

#: The child that a leaf has.
NO_CHILD = -1

# These keys are part of the format, and so are the fields of the two classes below.
_SCALING = Keys(Scaling, "mean", "sd")
_COVARIANCE = Keys(CovarianceFunction, "lengths", "curved_sd", "trend_sd", "noise_sd", "smoothness")


@dataclass(frozen=True)
class StoredLine:
    """The prediction x · slopes + intercept."""

    slopes: np.ndarray
    intercept: float

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return the prediction at each row."""
        return x @ self.slopes + self.intercept


@dataclass(frozen=True)
class StoredTrees:
    """The prediction (start + the sum of the values of the leaves that a row reaches) / divisor.

    Attributes
    ----------
    sizes
        The number of nodes in each tree. The other arrays list the nodes of one tree after another.
    feature
        The input that each node tests.
    threshold
        A row goes to the node's left child if that input is at most this.
    left
        The left child, counted from the tree's own first node, which is its root.
    right
        The right child, counted likewise.
    value
        What a leaf adds.
    single_precision
        Whether inputs are rounded to 32 bits first, as they were when the trees were grown.
    """

    sizes: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    left: np.ndarray
    right: np.ndarray
    value: np.ndarray
    start: float
    divisor: int
    single_precision: bool

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return the prediction at each row."""
        x = x.astype(np.float32) if self.single_precision else x
        total = np.full(len(x), self.start)
        for root in np.cumsum(self.sizes) - self.sizes:
            node = np.full(len(x), root)
            while len(rows := np.flatnonzero(self.left[node] != NO_CHILD)):
                split = node[rows]
                goes_left = x[rows, self.feature[split]] <= self.threshold[split]
                node[rows] = root + np.where(goes_left, self.left[split], self.right[split])
            total += self.value[node]
        return total / self.divisor


def stack_record(stack: Stack) -> Record:
    """Return the record of one output's members."""
    members: Record = {}
    for name, member in stack.members.items():
        if isinstance(member, FoldAverage):
            members[name] = {"folds": [fold_record(model) for model in member.models]}
        elif isinstance(member, UnskewedProcesses):
            members[name] = {
                "powers": member.powers,
                "scaling": _SCALING.write(member.scaling),
                "processes": _process_records(member.average),
            }
        else:
            members[name] = {"processes": _process_records(member)}
    return {
        "members": members,
        "weights": stack.weights,
        "held_out_rmse": stack.rmse,
        "error_shape": _process_records(stack.error_shape),
        "error_scale": stack.error_scale,
        "replicate_sd": stack.replicate_sd,
        "setting_offsets": stack.setting_offsets,
        "noise_growth": asdict(stack.growth),
        "zero": stack.zero,
        "later_rows": asdict(stack.later) if stack.later else None,
    }


def build_stack(record: Record) -> Stack:
    """Undo `stack_record`."""
    members: dict[str, Any] = {}
    for name, member in record["members"].items():
        if "folds" in member:
            members[name] = FoldAverage([_build_fold(fold) for fold in member["folds"]])
        elif "powers" in member:
            scaling, average = _SCALING.read(member["scaling"]), _build_average(member["processes"])
            members[name] = UnskewedProcesses(member["powers"], scaling, average)
        else:
            members[name] = _build_average(member["processes"])
    return Stack(
        members=members,
        weights=record["weights"],
        rmse=record["held_out_rmse"],
        error_shape=_build_average(record["error_shape"]),
        error_scale=record["error_scale"],
        replicate_sd=record["replicate_sd"],
        setting_offsets=record["setting_offsets"],
        growth=NoiseGrowth(**record.get("noise_growth", {})),
        zero=record.get("zero", 0.0),
        later=LaterRows(**record["later_rows"]) if record.get("later_rows") else None,
    )


def fold_record(model: Any) -> Record:
    """Return the fields of the `StoredLine` or `StoredTrees` that predicts as ``model`` does."""
    if isinstance(model, BayesianRidge):
        return {"slopes": model.coef_, "intercept": model.intercept_}
    if isinstance(model, TreeSum):
        return _nodes(model.trees, model.rate) | {"start": model.start, "divisor": model.divisor}
    return asdict(model)  # it was loaded from a file


def _nodes(trees: list[Any], factor: float) -> Record:
    return {
        "sizes": np.array([tree.node_count for tree in trees]),
        "feature": np.concatenate([tree.feature for tree in trees]),
        "threshold": np.concatenate([tree.threshold for tree in trees]),
        "left": np.concatenate([tree.children_left for tree in trees]),
        "right": np.concatenate([tree.children_right for tree in trees]),
        "value": factor * np.concatenate([tree.value.ravel() for tree in trees]),
        "single_precision": True,
    }


def _build_fold(record: Record) -> StoredLine | StoredTrees:
    return StoredLine(**record) if "slopes" in record else StoredTrees(**record)


def _process_records(average: ProcessAverage) -> list[Record]:
    return [
        _COVARIANCE.write(process.covariance) | {"rows": process.rows, "row_weights": process.alpha}
        for process in average.processes
    ]


def _build_average(records: list[Record]) -> ProcessAverage:
    processes = [
        GaussianProcess(_COVARIANCE.read(record), record["rows"], record["row_weights"])
        for record in records
    ]
    return ProcessAverage(processes)
