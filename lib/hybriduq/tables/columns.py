"""Finding a user's column by name, and taking its numbers."""

import unicodedata
from collections.abc import Hashable
from numbers import Real

import numpy as np
import pandas as pd


def _key(name: Hashable) -> str:
    return "".join(unicodedata.normalize("NFKC", str(name)).split())


def plain_label(label: Hashable) -> Hashable:
    """Return a row's or a run's ``label`` as a file can hold it. A date, say, becomes text."""
    if isinstance(label, tuple):
        return tuple(map(plain_label, label))
    return label if label is None or isinstance(label, str | Real) else str(label)


def find_column(frame: pd.DataFrame, name: Hashable) -> Hashable | None:
    """Return a column's label as the table spells it, or None if there is no such column.

    Parameters
    ----------
    frame
        The table to search.
    name
        The name to look for, whatever its case, spaces and underscores. The closest spelling wins,
        so ``t`` and ``T`` can be two columns. Equally close ones raise a ValueError.
    """
    for spelling in (str, _key, lambda label: _key(label).casefold().replace("_", "")):
        matches = [label for label in frame.columns if spelling(label) == spelling(name)]
        if matches and matches[0] in frame.attrs.get("repeated", []):
            twins = f"{matches[0]} (column "
            matches += [label for label in frame.columns if str(label).startswith(twins)]
        if len(matches) > 1:
            raise ValueError(
                f"{name!r} could be any of the columns {matches}. Rename or drop some."
            )
        if matches:
            return matches[0]
    return None


def numeric_column(frame: pd.DataFrame, name: Hashable) -> np.ndarray:
    """Return a copy of a column as floats, with NaN for blanks.

    Raises a ValueError that lists the columns if there is none of that name, or that names the row
    of a cell that is not a finite number. A column of dates is refused too.

    Parameters
    ----------
    frame
        The table that holds the column.
    name
        The column's name, which is matched as in `find_column`.
    """
    label = find_column(frame, name)
    if label is None:
        raise ValueError(f"The table has no column {name!r}. Its columns are {list(frame)}.")
    column = frame[label]
    if column.dtype.kind in "mM":
        raise ValueError(
            f"Column {label!r} holds dates or clock times. Convert it to a number in your model's"
            " unit, such as (column - column.min()) / pandas.Timedelta(hours=1)."
        )
    values = pd.to_numeric(column, errors="coerce").to_numpy(float, copy=True, na_value=np.nan)
    suspects = np.flatnonzero(~np.isfinite(values) & column.notna().to_numpy())
    bad = [i for i in suspects if str(column.iloc[i]).strip()]
    if bad:
        cell, index = str(column.iloc[bad[0]]), frame.index[bad[0]]
        row = frame.attrs.get("text_rows", {}).get(f"{index}:{cell}")
        where = f"row {row} of the file" if row else f"data row {bad[0] + 1}"
        raise ValueError(
            f"Column {label!r} holds {cell!r} in {where} (index {index}), which is not a number"
            + (f", and {len(bad) - 1} more such cells" if len(bad) > 1 else "")
            + ". Put a number there, or leave it blank."
            + (" Write a time as h:mm:ss, with all three parts." if ":" in cell else "")
        )
    return values
