"""Reading a table."""

from pathlib import Path

import pandas as pd


def read_table(path: str | Path) -> pd.DataFrame:
    """Read a CSV file, or a text file of numbers with no header."""
    if Path(path).suffix == ".txt":
        return pd.read_csv(path, sep=r"\s+", header=None).rename(columns=lambda j: f"column {j + 1}")
    return pd.read_csv(path, float_precision="round_trip").dropna(axis=1, how="all")
