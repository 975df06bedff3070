"""From a text file or a workbook to rows of text cells."""

import csv
import datetime
import io
import re
import unicodedata
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chardet
import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook

from hybriduq.tables.values import SUMMARY, Exact

#: The largest file, and the most cells, that are read.
MAX_BYTES, MAX_CELLS = 100_000_000, 20_000_000

# No second one-byte encoding: a lone µ or ³ in a header cannot be told from a Cyrillic letter.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
_ENCODINGS = (*_UNICODE, "cp1252", "cp932", "gb18030")
_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# A number that stands alone between other separators, so that a comma in it cannot be one.
_LONE_NUMBER = re.compile(
    r"""(?mx) ^[ "]*[-+]?[\d.]+(,\d+)?[ "]*[;\t] | (?<!,)[;\t][ "]*[-+]?[\d.]+(,\d+)?[ "]*([;\t]|$)
    | ^[ ]*-?\d+(,\d+)?([ ]+-?\d+(,\d+)?([eE][-+]?\d+)?)+[ ]*$"""
)
_COMMAS = re.compile(r"\d,[\d.]*,|\d,\d+\.\d")  # that cannot be decimal marks
_READING = re.compile(r"[-+<>]?\d*[.,]?\d+(?:[eE][-+]?\d+)?")
_TWO_NUMBERS = re.compile(r"[-+.,\deE]*\d +[-+]?\.?\d(?!\d?:)")
_RULE = re.compile(r"[-=_+|\s]*")  # an empty line, or one that is drawn under the names
# Nulls and byte-order marks are removed, and no-break spaces become plain ones.
_INVISIBLE = str.maketrans("\xa0\u202f", "  ", "\0\ufeff")
_KEPT_SPACE = "\x1f"  # stands for a space inside a name, while the line is split at spaces


@dataclass
class Grid:
    """A file's rows as they were saved, and the separator (None for a workbook)."""

    rows: list[list[str]]
    sep: str | None


def read_cells(
    path: Path, sep: str | None, encoding: str | None, sheet: str | int | None, span: slice
) -> Grid:
    """Return a file's cells. What it holds decides how it is read, not its extension.

    ``span`` holds the lines of the table, as far as the user has said where it starts and ends.
    """
    _check_size(path.stat().st_size, MAX_BYTES, "bytes")
    data = path.read_bytes()
    if data.startswith(_WORKBOOK_MARKS):
        return Grid(_read_workbook(data, sheet), None)
    lines = _decode(data, encoding).split("\n")
    above, inside = lines[: span.start or 0], lines[span]
    sep = sep or _separator("\n".join(inside))
    is_bounded = span.start is not None and span.stop is not None
    rows = _split_aligned(inside) if sep == " " and is_bounded else None
    rows = [list(map(str.strip, line.split(sep))) for line in above] + (
        rows or _split(inside, sep, len(above))
    )
    _check_size(len(rows) * max(map(len, rows), default=0), MAX_CELLS, "cells")
    return Grid(rows, sep)


def _decode(data: bytes, encoding: str | None) -> str:
    encoding = encoding or chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS
    ).get("encoding")
    if encoding is None:
        raise ValueError("it is neither text nor a workbook. If it is text, pass encoding=.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeError as error:
        raise ValueError(f"it is not {encoding} text. Pass encoding=, such as 'cp1252'.") from error
    return unicodedata.normalize("NFC", text).translate(_INVISIBLE)


def _split(lines: list[str], sep: str, lines_above: int) -> list[list[str]]:
    """Split lines at a separator. A row that spans several lines is followed by empty ones."""
    text = "\n".join(lines)
    if sep == " ":
        text = _join_names(re.sub(r"(?m)^ +| +$", "", text))
    reader = csv.reader(io.StringIO(text), delimiter=sep, skipinitialspace=True)
    open_quote = "row {} opens a quote that is not closed in that row. Close or remove the quote."
    next_row = re.compile(rf"\n.*\d{re.escape(sep)} *-?\d")
    rows: list[list[str]] = []
    try:
        for row in reader:
            extra_lines = reader.line_num - len(rows) - 1
            if extra_lines and any(cell.count(sep) > 1 and next_row.search(cell) for cell in row):
                raise csv.Error
            if sep == " ":
                row = [cell.replace(_KEPT_SPACE, " ") for cell in row]
            rows += [list(map(str.strip, row)), *[[]] * extra_lines]
    except csv.Error:
        raise ValueError(open_quote.format(lines_above + len(rows) + 1)) from None
    return rows


def _split_aligned(lines: list[str]) -> list[list[str]] | None:
    """Split a fixed-width report where all lines have a space. Return None if it is not one."""
    # Rules and totals run across the gaps between columns.
    filled = {
        i: line
        for i, line in enumerate(lines)
        if not (_RULE.fullmatch(line) or (SUMMARY.match(line.lstrip()) and i > 0))
    }
    if len({len(line.split()) for line in filled.values()}) < 2:
        return None  # no cell is blank or has a space in it
    text = io.StringIO("\n".join(filled.values()))
    cells = pd.read_fwf(text, header=None, dtype=str, na_filter=False, infer_nrows=len(filled))
    rows = dict(zip(filled, cells.to_numpy().tolist(), strict=True))
    if any(_TWO_NUMBERS.match(cell) for row in rows.values() for cell in row):
        return None
    return [rows.get(i, [line.strip()]) for i, line in enumerate(lines)]


def _separator(text: str) -> str:
    if _is_one_column(text):
        return ";"
    # The end of the file is data, however long the export details at its top.
    lines = [line.strip(" ") for line in text[-50_000:].splitlines() if line.strip(" \t,;")][-40:]
    numeric = [line for line in lines if re.search(r"\d", line)]
    lone = [line for line in numeric if _LONE_NUMBER.search(line) and not _COMMAS.search(line)]
    commas_in_numbers = lone and 2 * len(lone) >= len(numeric)
    sample = re.sub(" +", " ", "\n".join(lines))
    candidates = ";\t" if commas_in_numbers else ",;\t|"
    if not all("\t" in line for line in numeric or lines):  # between tabs, spaces are padding
        candidates += " "
    import clevercsv  # here, since it is slow to load and few files need it

    dialect = clevercsv.Detector().detect(sample, candidates)
    if dialect is None:
        raise ValueError("its separator is unclear. Pass sep=, such as ',' or ';' or ' '.")
    return dialect.delimiter or ";"  # one column, in which a comma is a decimal mark


def _is_one_column(text: str) -> bool:
    """Return whether a name stands over lone numbers, in which a comma is then a decimal mark."""
    lines = [line for line in map(str.strip, text[:50_000].splitlines()) if line]
    first = next((i for i, line in enumerate(lines) if _READING.fullmatch(line)), 0)
    others = (line for line in lines[first:] if not _READING.fullmatch(line))
    if not first or any(re.search(r"[,;\t|]|\d +-?\d", line) for line in others):
        return False
    if re.fullmatch(r"[^,;\t|]+, [^,;\t|]+", name := lines[first - 1]):
        raise ValueError(
            f"{name!r} could name one column or two. Pass sep=';' for one, whose commas are decimal"
            " marks, or sep=',' for two."
        )
    # A lone quote closes a name of several lines, and other columns may stand before it.
    return not re.search(r"[,;\t|]|^[-+\d]", name) and name.count('"') != 1


def _join_names(text: str) -> str:
    """Protect the spaces inside the names of aligned columns, as in ``Conc A (g/L)``."""
    width = len(text.rstrip().rpartition("\n")[2].split())

    def join(line: re.Match[str]) -> str:
        text = line[0]
        if len(text.split()) != width:  # a comment's mark, as numpy and COMSOL write, is no column
            text = re.sub("^[#%] +", "#" + _KEPT_SPACE, text)
        names = re.split("  +", text)
        if len(names) == width:
            return " ".join(name.replace(" ", _KEPT_SPACE) for name in names)
        return re.sub(r"(?<=[^\s\])]) (?=[\[(])", _KEPT_SPACE, text)

    return re.sub(r'(?m)^[^-+.\d"\n][^"\n]*$', join, text)


def _check_size(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise ValueError(f"it holds {size:,} {unit}; the limit is {limit:,}. Export a part of it.")


def _read_workbook(data: bytes, sheet: str | int | None) -> list[list[str]]:
    try:
        if zipfile.is_zipfile(io.BytesIO(data)):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                unpacked = sum(part.file_size for part in archive.infolist())
            _check_size(unpacked, 4 * MAX_BYTES, "bytes when unpacked")
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = book.sheet_names
        if sheet is not None:
            if sheet not in (*names, *range(len(names))):
                raise ValueError(f"it has no sheet {sheet!r}. Its sheets are {names}.")
            return _read_sheet(book, sheet if isinstance(sheet, str) else names[sheet])
        sheets = {name: _read_sheet(book, name) for name in names}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise ValueError(f"it cannot be opened as a workbook ({error}).") from error
    numeric = [n for n, rows in sheets.items() if any(Exact in map(type, row) for row in rows)]
    if len(numeric) > 1:
        raise ValueError(f"the sheets {numeric} all hold numbers. Choose one with sheet=.")
    return sheets[numeric[0]] if numeric else max(sheets.values(), key=len)


def _read_sheet(book: CalamineWorkbook, name: str) -> list[list[str]]:
    sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    _check_size((sheet.total_height + 1) * (sheet.total_width + 1), MAX_CELLS, "cells")
    return [[_text(value) for value in row] for row in sheet.to_python(skip_empty_area=False)]


def _text(value: Any) -> str:
    if type(value) in (int, float):
        return Exact(repr(value).removesuffix(".0"))
    if isinstance(value, datetime.timedelta):
        hours, seconds = divmod(value.total_seconds(), 3600)
        return f"{hours:.0f}:{seconds // 60:02.0f}:{seconds % 60:09.6f}"
    return unicodedata.normalize("NFC", str(value)).replace("\xa0", " ").strip()
