"""The single cases behind a topic's summary."""

from pathlib import Path

import pandas as pd

FOLDER = Path(__file__).parents[1] / "build" / "bench"


def keep(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """Write the table to ``build/bench/<name>.csv``, and hand it on."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    table.to_csv(FOLDER / f"{name}.csv")
    return table
