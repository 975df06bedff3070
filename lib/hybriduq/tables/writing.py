"""Writing a table that a spreadsheet opens safely."""

import os
import re
from pathlib import Path
from typing import Any

import pandas as pd

from hybriduq.tables.values import is_number


def _as_text(cell: Any) -> Any:
    formula = isinstance(cell, str) and re.match(r"'*\s*[-+=@]|'*[\t\r]", cell)
    return f"'{cell}" if formula and not is_number(cell) else cell


def write_table(
    frame: pd.DataFrame, path: str | os.PathLike[str], digits: int | None = None
) -> None:
    """Write a table's columns, not its index, as UTF-8 CSV.

    Numbers keep ``digits`` significant digits, or all of them. A name or text that a spreadsheet
    would run as a formula gets a leading apostrophe, which ``read_table`` removes.
    """
    safe = frame.rename(columns=_as_text)
    for j, dtype in enumerate(safe.dtypes):
        if dtype.kind == "O":
            safe.isetitem(j, safe.iloc[:, j].astype(object).map(_as_text))
    number_format = f"%.{digits}g" if digits else None
    safe.to_csv(
        Path(path).expanduser(), index=False, float_format=number_format, lineterminator="\n"
    )
