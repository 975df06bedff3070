"""Reading a table as a laboratory saved it."""

import os
from collections.abc import Sequence
from itertools import islice, zip_longest
from pathlib import Path

import pandas as pd

from hybriduq.tables.cells import read_cells
from hybriduq.tables.structure import Structure, check_totals, find_structure
from hybriduq.tables.values import convert


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | int | None = None,
    header: int | bool | None = None,
    last_row: int | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, text or Excel file of up to 100 MB and 20 million cells.

    Titles, a units row, remarks and empty rows and columns are set aside. Blank and ``NA`` cells
    become NaN, and dates become ``datetime64``. Other text among numbers, such as ``<0.1``, stays
    in its cell and is reported with its row when that column is used. The options are needed only
    for an ambiguous file, whose error names the one to pass.

    Parameters
    ----------
    sheet
        A workbook's sheet, by name or by position from 0.
    header
        The row of column names, counted from 1 as an editor shows it, or False if there is none.
        A column with no name is called ``column 1``, ``column 2``, ... after its position.
    last_row
        The last row to read, counted likewise.
    sep
        The separator. ``" "`` stands for any run of spaces.
    decimal
        The decimal mark, ``"."`` or ``","``.
    dayfirst
        Whether 01/02/2024 is in February.
    encoding
        A text file's encoding.

    Returns
    -------
    pandas.DataFrame
        ``attrs["units"]`` maps columns to the units row's entries, and ``attrs["notes"]`` lists the
        lines that were set aside.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is '.' or ',', not {decimal!r}.")
    if sep is not None and len(sep) != 1:
        raise ValueError(f"sep is one character (' ' for any run of spaces), not {sep!r}.")
    if header is not False and header is not None and header < 1:
        raise ValueError(f"header is a row number from 1, or False for no names, not {header!r}.")
    path = Path(path).expanduser()
    try:
        grid = read_cells(path, sep, encoding, sheet)
        table = find_structure(grid, header, last_row)
        cells, units, repeated = _name_columns(table)
        columns = convert(cells, table.numbers, grid.sep, decimal, dayfirst)
        if last_row is None:
            check_totals(table, columns)
        if sep is None and grid.sep == "," and not table.names and len(cells) == 2:
            _check_one_column(*cells.values())
    except ValueError as error:
        raise ValueError(f"Cannot read {path.name}: {error}") from None
    frame = pd.DataFrame(columns)
    frame.attrs = {
        "units": units,
        "notes": table.notes[:100],
        "repeated": repeated,
        "text_rows": _text_rows(frame, table.numbers),
    }
    return frame


def _name_columns(table: Structure) -> tuple[dict[str, Sequence[str]], dict[str, str], list[str]]:
    """Return the columns and units by name, and the names that the file uses more than once."""
    columns: dict[str, Sequence[str]] = {}
    units, repeated = {}, []
    by_column = zip_longest(table.names, table.units, *table.rows, fillvalue="")
    for position, column in enumerate(by_column, start=1):
        (name, unit), cells = column[:2], column[2:]
        if not name and not any(cells):
            continue
        name = name or f"column {position}"
        if name in columns:
            repeated.append(name)
            name = f"{name} (column {position})"
        columns[name] = cells
        if unit:
            units[name] = unit
    return columns, units, repeated


def _check_one_column(whole: Sequence[str], fraction: Sequence[str]) -> None:
    if all(map(str.isdigit, filter(None, fraction))) and "." not in "".join(whole):
        raise ValueError(
            f"'{whole[0]},{fraction[0]}' could be two columns or a decimal number. Pass sep=',' for"
            " two columns, or sep=';' for one."
        )


def _text_rows(frame: pd.DataFrame, numbers: Sequence[int]) -> dict[str, int]:
    """Return the file's row of the first few text cells in each column, by index and text."""
    rows: dict[str, int] = {}
    for name in frame:
        if frame[name].dtype.kind == "O":
            text = ((i, cell) for i, cell in enumerate(frame[name]) if isinstance(cell, str))
            rows |= {f"{i}:{cell}": numbers[i] for i, cell in islice(text, 3)}
    return rows
