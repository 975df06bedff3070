"""Which rows of a laboratory's file are titles, names, units, data and notes."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hybriduq.tables.cells import Grid
from hybriduq.tables.values import MISSING, is_value, unescape

#: The header is looked for in this many filled rows from the top.
HEAD_ROWS = 1000

_UNIT = re.compile(
    r"[\[(].*[\])]|.*[°%℃].*|\w{0,5} ?/ ?[\w/^.() ]{1,9}|-|1"
    r"|(?:[kmµμunc]?(?:[smgLlVAWJM]|mol|Pa|bar[ag]?|Hz|S)[23²³]?|MW|MPa|[hdKCF])(?:[ ·*].*)?"
    r"|(?i:sec|min|hrs?|(?:second|minute|hour|day|volt|watt|gram|lit(?:re|er)|unit)s?|deg ?[cf]?"
    r"|kelvin|celsius|molar|rpm|pp[mb]|psi[ag]?|atm|s?lpm|sccm|a\.?u\.?|percent|(?:milli)?bar"
    r"|stunden|minuten|sekunden|grad)"
)
_DIGIT = re.compile(r"\W{0,2}\d")
_SUMMARY = re.compile(
    r"(?i)(grand )?(totals?|sum|summe|mean|mittelwert|average|avg|median|std?|stdev|sd|min|max)\b"
)


@dataclass
class Structure:
    """A table within a file. ``numbers`` are the data rows' numbers there, from 1."""

    names: list[str]
    units: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Row:
    """A row's number and cells, and the columns in which it holds values and text."""

    number: int
    cells: list[str]

    def __post_init__(self) -> None:
        filled = {j for j, cell in enumerate(self.cells) if not MISSING.fullmatch(cell)}
        self.values = {j for j in filled if is_value(self.cells[j])}
        self.text = filled - self.values
        self.filled = filled

    @property
    def is_units(self) -> bool:
        cells = [cell for cell in self.cells if cell]
        plain = all(self.cells[j] == "1" for j in self.values)
        return plain and 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in cells) > len(cells)

    @property
    def has_units(self) -> bool:
        """Whether, under a row of names, this is a row of units that we know only some of."""
        known = any(cell.islower() and _UNIT.fullmatch(cell) for cell in self.cells)
        return self.is_units or (known and len(self.text) > 2 and not self.values)

    def __str__(self) -> str:
        return " ".join(cell for cell in self.cells if cell)


def find_structure(grid: Grid, header: int | bool | None, last_row: int | None) -> Structure:
    """Return the table in ``grid``. See ``read_table`` for ``header`` and ``last_row``."""
    lines = [
        (number, cells)
        for number, row in enumerate(grid.rows[:last_row], start=1)
        if any(cells := list(map(str.strip, row)) if grid.sep else row)
    ]
    if not lines:
        raise ValueError("it is empty.")
    first = next((i for i, (number, _) in enumerate(lines) if number >= (header or 0)), None)
    if first is None or (header and lines[first][0] != header):
        raise ValueError(f"header={header}, but that row is empty. Rows count from 1.")
    head = [_Row(*line) for line in lines[first : first + HEAD_ROWS]]
    numeric = _numeric_columns(head[1:] if header else head)
    names = None if header is False else head[0] if header else _find_header(head, numeric)

    below = [row for row in head if row.number > (names.number if names else 0)]
    skipped = _above_data(below, numeric, names)
    start = below[len(skipped)].number if len(skipped) < len(below) else len(grid.rows) + 1
    units = next((row for row in reversed(skipped) if row.has_units), None) if names else None
    table = Structure(
        [unescape(" ".join(cell.split())) for cell in names.cells] if names else [],
        [re.sub(r"^[\[(](.*)[\])]$", r"\1", cell) for cell in units.cells] if units else [],
    )
    if names:
        table.names[0] = re.sub(r"^# +", "", table.names[0])
    heading = [row.cells for row in (names, *skipped) if row]
    # A row that has a digit at the start of its first numeric column needs no closer look.
    key = min(numeric, default=0)
    for number, cells in lines:
        if number < start:
            if number not in [row.number for row in (names, units) if row]:
                table.notes.append(" ".join(filter(None, cells)))
        elif (
            not numeric
            or (key < len(cells) and _DIGIT.match(cells[key]) and cells[0][:1] != "#")
            or _is_data(_Row(number, cells), numeric, table, heading)
        ):
            table.rows.append(cells)
            table.numbers.append(number)
    if grid.sep:
        _check_widths(table, grid.sep)
    return table


def _full_rows(rows: Sequence[_Row]) -> list[_Row]:
    """Return the rows with values that are as full as data rows usually are."""
    valued = [row for row in rows if row.values]
    widths = [len(row.filled) for row in valued] or [0]
    # Export details may outnumber the data, but they do not come last.
    usual = max(statistics.median_low(widths), statistics.median_low(widths[-3:]))
    return [row for row in valued if len(row.filled) >= usual]


def _numeric_columns(rows: Sequence[_Row]) -> set[int]:
    full = _full_rows(rows)
    return {
        j
        for j in set().union(*(row.values for row in full))
        if sum((j in row.values) - (j in row.text) for row in full) >= 0
    }


def _find_header(head: Sequence[_Row], numeric: set[int]) -> _Row | None:
    """Return the fullest row of text above the first complete row of data, if there is one."""
    valued = [row for row in head if row.values & numeric]
    if not valued:
        return max(head, key=lambda row: len(row.filled))
    data = next((row for row in _full_rows(head) if not row.text & numeric), valued[-1])
    used = set().union(*(row.filled for row in valued if row.number >= data.number))
    titles = [set(), {min(used)}] if len(used) > 1 else []
    candidates = [
        row
        for row in head
        if row.number < data.number and row.text & numeric and row.filled & used not in titles
    ]
    if not candidates:
        if data.text or not data.filled >= numeric:
            raise ValueError(_no_names(data))
        return None

    def merit(row: _Row) -> tuple[float, ...]:
        named = len(row.text & used) + len(row.values & used) / 2
        distinct = len({row.cells[j] for j in row.text})
        # Of equals, names come after a blank line, and after the others unless those could be
        # units or labelled data.
        blank_lines = row.number - head.index(row)
        last = not (row.has_units or row.values or row.text & used - numeric)
        return named, not row.is_units, distinct, blank_lines, row.number * (1 if last else -1)

    names = max(candidates, key=merit)
    if min(names.filled) in names.values:
        raise ValueError(_no_names(names))
    above = [row for row in valued if row.number < names.number and not row.text & numeric]
    if any(len(row.values) > 1 for row in above):
        raise ValueError(_two_tables(names))
    return names


def _no_names(row: _Row) -> str:
    return (
        f"row {row.number} ({row}) could be column names or data. Pass header= with the row of"
        " names, or header=False if there are none."
    )


def _two_tables(row: _Row) -> str:
    return (
        f"row {row.number} ({row}) looks like the names of a second table. Pass"
        f" last_row={row.number - 1} for the one above, or header={row.number} for this one."
    )


def _above_data(rows: Sequence[_Row], numeric: set[int], names: _Row | None) -> list[_Row]:
    """Return the leading rows that hold no reading: units, or titles if there are no names."""
    count = 0
    for i, row in enumerate(rows if numeric else []):
        units = bool(row.text & numeric) and row.is_units
        if row.values and not units:
            break
        if units or not names or row.filled <= numeric:
            count = i + 1
    return list(rows[:count])


def _is_data(row: _Row, numeric: set[int], table: Structure, heading: list[list[str]]) -> bool:
    """Return whether a row among the data is data. A remark goes to the table's notes."""
    if not row.filled:
        return True
    first = min(row.filled)
    label = row.cells[first]
    remark = row.filled == {first} and first in numeric and not _DIGIT.match(label)
    summary = first in numeric and _SUMMARY.match(label)
    aside = first in row.text and (remark or summary or re.match(r"# |```", label))
    if aside or row.cells in heading:  # names may be repeated at a page break
        table.notes.append(str(row))
        return False
    after_gap = bool(table.numbers) and row.number > table.numbers[-1] + 1
    if after_gap and not row.values and len(row.text & numeric) > 1:
        raise ValueError(_two_tables(row))
    return True


def _check_widths(table: Structure, sep: str) -> None:
    """Refuse rows whose cells may have slipped into other columns."""
    width = len(table.names) or (statistics.mode(map(len, table.rows)) if table.rows else 0)
    for number, row in zip(table.numbers, table.rows, strict=True):
        if len(row) != width and (sep == " " or any(map(is_value, row[width:]))):
            cause = {
                " ": "Blanks need NA, and names with spaces need wider gaps between them. ",
                ",": "If its commas are decimal marks, pass sep=';' (also for a single column). ",
            }.get(sep, "")
            raise ValueError(
                f"row {number} has {len(row)} cells where {width} are expected, with {sep!r}"
                f" between them. {cause}Mend the row, or pass header= (the row of names) or sep=."
            )


def check_totals(table: Structure, columns: dict[str, Any]) -> None:
    """Refuse closing rows, labelled in a text column, that sum up or average the others."""
    end = len(table.rows)
    while end > 2 and any(map(_SUMMARY.match, table.rows[end - 1])):
        end -= 1
    if end == len(table.rows):
        return
    for values in columns.values():
        if getattr(values, "dtype", np.dtype(object)).kind in "fi":
            above, closing = values[:end], values[end:, None]
            total, count = np.nansum(above), max(np.count_nonzero(~np.isnan(above)), 1)
            if total and np.isclose(closing, [total, total / count], rtol=5e-3, atol=0).any():
                number = table.numbers[end]
                raise ValueError(
                    f"row {number} seems to start a summary. Pass last_row={number - 1} to leave"
                    f" that out, or last_row={table.numbers[-1]} to keep it."
                )
