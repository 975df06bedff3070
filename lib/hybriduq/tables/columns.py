"""Finding a column by name."""

from collections.abc import Hashable

import numpy as np
import pandas as pd


def find_column(frame: pd.DataFrame, name: Hashable) -> Hashable | None:
    """Return the label of the column called ``name``, whatever its case and spaces, or None."""
    if name in frame.columns:
        return name
    return next((c for c in frame if str(c).strip().lower() == str(name).strip().lower()), None)


def numeric_column(frame: pd.DataFrame, name: Hashable) -> np.ndarray:
    """Return a column as floats, with NaN for blanks."""
    label = find_column(frame, name)
    if label is None:
        raise ValueError(f"The table has no column {name!r}. Its columns are {list(frame)}.")
    return np.array(frame[label], dtype=float)
