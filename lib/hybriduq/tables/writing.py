"""Writing a table."""

from pathlib import Path

import pandas as pd


def write_table(frame: pd.DataFrame, path: str | Path, digits: int | None = None) -> None:
    """Write a table's columns as CSV."""
    frame.to_csv(path, index=False, float_format=f"%.{digits}g" if digits else None)
