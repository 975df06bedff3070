"""Recognising a table that holds several experiments, which must not be taken for one.

Rows may be unsorted and times may repeat, so neither is a sign by itself. What shows is that the
rows fall into groups which each follow a smooth curve, while all together zigzag between them.
Replicates of one experiment do not, and may share a table.
"""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

#: A column of such a name is taken at its word.
NAMING_COLUMN = re.compile(
    r"(exp|experiment|batch|run|trial)[\W_]*(id|no|nr|number|name)?\W*", re.I
)
#: Groups differ if merging them makes a column this many times rougher.
ROUGHER = 3
#: Fewer values between two neighbours could do that by chance.
FEWEST_VALUES = 6
#: Roughness is this quantile of the deviations. A few outliers or steps do not change it.
QUANTILE = 0.75
#: Roughness below this share of a column's range does not matter.
NEGLIGIBLE = 1e-3


def refuse_unsplit(
    others: pd.DataFrame,
    times: np.ndarray,
    inputs: Mapping[str, np.ndarray],
    measured: Mapping[str, np.ndarray],
) -> None:
    """Raise a ValueError if the rows of a table do not belong to one experiment.

    Parameters
    ----------
    others
        The columns that the model does not read.
    times
        The time of each row.
    inputs
        The columns of the inputs, with NaN for blanks.
    measured
        Those of the measurements, if they are going to be used.
    """
    if not (inputs or measured):
        return
    for sign, label in _signs(others, times, inputs, measured):
        example = "experiment='batch'" if label is None else f"experiment={label!r}"
        raise ValueError(
            f"The table seems to hold several experiments: {sign}. Name the column that tells "
            f"them apart, as in {example}, or give a list of tables. If they start from different "
            "values, add initial='measured'. If it is one experiment, give experiment=False."
        )


def _signs(
    others: pd.DataFrame,
    times: np.ndarray,
    inputs: Mapping[str, np.ndarray],
    measured: Mapping[str, np.ndarray],
) -> Iterator[tuple[str, object]]:
    """Yield each sign of several experiments, with the column that names them if it is known."""
    groupings: list[tuple[np.ndarray, str, object]] = []
    for label, column in others.items():
        groups, names = pd.factorize(column.ffill().astype(str))
        if column.nunique() > 1 and len(names) < len(times):
            if NAMING_COLUMN.fullmatch(str(label).strip()):
                yield f"the column {label!r} names {column.nunique()}", label
            groupings.append((groups, f"with the column {label!r}", label))
    if (np.diff(times) > 0).all():
        return

    restarts = np.cumsum(np.diff(times, prepend=times[0]) < 0)
    turns = pd.Series(times).groupby(times).cumcount().to_numpy()
    groupings.append((restarts, "each time that the time starts again", None))
    groupings.append((turns, "between rows of the same time", None))
    for groups, how, label in groupings:
        for name, values in {**inputs, **measured}.items():
            if _groups_differ(times, values, groups):
                yield f"{name!r} follows another curve {how}", label

    # Experiments of one or two rows have no curve, but they contradict each other.
    for name, values in inputs.items():
        if (pd.Series(values).groupby(times).nunique() > 1).all():
            yield f"the input {name!r} has several values at every time", None


def _groups_differ(times: np.ndarray, values: np.ndarray, groups: np.ndarray) -> bool:
    """Whether values lie much closer to their neighbours in their own group than to any others."""
    is_filled = ~np.isnan(values)
    times, values, groups = times[is_filled], values[is_filled], groups[is_filled]
    within_groups = _deviations(times, values, groups)
    merged = _deviations(times, values, np.zeros_like(groups))
    is_compared = ~np.isnan(within_groups + merged)
    if is_compared.sum() < FEWEST_VALUES:
        return False
    own_roughness = np.quantile(within_groups[is_compared], QUANTILE)
    merged_roughness = np.quantile(merged[is_compared], QUANTILE)
    return merged_roughness > ROUGHER * own_roughness + NEGLIGIBLE * np.ptp(values)


def _deviations(times: np.ndarray, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each value's distance from the line through its group's values before and after it."""
    order = np.lexsort((times, groups))
    before, row, after = order[:-2], order[1:-1], order[2:]
    gap = times[after] - times[before]
    share = np.divide(times[row] - times[before], gap, out=np.full(len(row), 0.5), where=gap > 0)
    line = values[before] + share * (values[after] - values[before])
    deviations = np.full(len(values), np.nan)
    deviations[row] = np.where(groups[before] == groups[after], np.abs(values[row] - line), np.nan)
    return deviations
