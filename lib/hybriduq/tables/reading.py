"""Reading a table as a laboratory saved it."""

import os
import re
import warnings
from collections.abc import Collection, Sequence
from itertools import islice, zip_longest
from pathlib import Path

import pandas as pd

from hybriduq.tables.cells import read_cells
from hybriduq.tables.structure import Structure, find_structure, listed
from hybriduq.tables.summaries import check_summaries
from hybriduq.tables.values import convert, unescape

#: Notes beyond this many are only counted, since pandas copies them in most operations.
MAX_NOTES = 1000


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | int | None = None,
    header: int | bool | None = None,
    last_row: int | None = None,
    skip: Collection[int] = (),
    sep: str | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, text or Excel file of up to 100 MB and 20 million cells.

    Titles, a units row, remarks and empty rows and columns are set aside. A row with numbers that
    does not fit the pattern of the others is named in an error or a warning. Blank and ``NA`` cells
    become NaN, and dates become ``datetime64``. Other text among numbers, such as ``<0.1``, stays
    in its cell and is reported with its row when that column is used. The options are needed only
    for an ambiguous file, whose error names the one to pass.

    Parameters
    ----------
    path
        The file.
    sheet
        A workbook's sheet, by name or by position from 0.
    header
        The row of column names, counted from 1 as an editor shows it, or False if there is none.
        A column with no name is called ``column 1``, ``column 2``, ... after its position.
    last_row
        The last row to read, counted likewise.
    skip
        Rows to set aside, counted likewise.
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
    if last_row is not None and last_row < max(header or 0, 1):
        raise ValueError(f"last_row is a row number from 1, below the header, not {last_row!r}.")
    if not isinstance(skip, Collection) or isinstance(skip, str):
        raise TypeError(f"skip is a list of row numbers, such as [2, 3], not {skip!r}.")
    path = Path(path).expanduser()
    try:
        span = slice(header - 1 if header else None, last_row)
        grid = read_cells(path, sep, encoding, sheet, span)
        table = find_structure(grid, header, last_row, skip)
        numbers = [row.number for row in table.rows]
        cells, units, repeated = _name_columns(table)
        frame = pd.DataFrame(convert(cells, numbers, grid.sep, decimal, dayfirst))
        if last_row is None:
            check_summaries(frame, table.rows)
        if sep is None and grid.sep == "," and not table.names and len(cells) == 2:
            _check_one_column(*cells.values())
    except ValueError as error:
        raise ValueError(f"Cannot read {path.name}: {error}") from None
    if table.misfits:
        first = table.misfits[0]
        warnings.warn(
            f"In {path.name}, row {first.number} ({first.text}) does not fit the pattern of the"
            f" data, and is kept. To leave out such rows, add skip={listed(table.misfits)}.",
            stacklevel=2,
        )
    notes = table.notes[:MAX_NOTES]
    if len(table.notes) > MAX_NOTES:
        notes.append(f"... and {len(table.notes) - MAX_NOTES} more rows")
    frame.attrs = {
        "units": units,
        "notes": notes,
        "repeated": repeated,
        "text_rows": _text_rows(frame, numbers),
    }
    return frame


def _name_columns(table: Structure) -> tuple[dict[str, Sequence[str]], dict[str, str], list[str]]:
    """Return the columns and units by name, and the names that the file uses more than once."""
    columns: dict[str, Sequence[str]] = {}
    units, repeated = {}, []
    rows = table.names, table.units, *(row.cells for row in table.rows)
    for position, column in enumerate(zip_longest(*rows, fillvalue=""), start=1):
        name, unit, cells = column[0], column[1], column[2:]
        if not name and not any(cells):
            continue
        name = unescape(" ".join(name.split())) or f"column {position}"
        if position == 1:
            name = name.removeprefix("# ")  # numpy writes the names as a comment
        if name in columns:
            repeated.append(name)
            name = f"{name} (column {position})"
        columns[name] = cells
        if unit:
            units[name] = re.sub(r"^[\[(](.*)[\])]$", r"\1", unit)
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
