"""Rows that look like data, but are a statistic of the rows above them."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from hybriduq.tables.pattern import TEXT, Row
from hybriduq.tables.structure import listed
from hybriduq.tables.values import SUMMARY

#: The statistic that each label announces, by its name in pandas.
LABEL = re.compile(
    r"(?i)(?:grand )?(?:(?P<sum>totals?|sum|summe)|(?P<mean>mean|mittelwert|average|avg|overall)"
    r"|(?P<median>median)|(?P<std>std?|stdev|sd)|(?P<min>min|minimum)|(?P<max>max|maximum))\b"
)
#: The labels of these are also the names of people, of settings and of standards.
MAY_BE_NAMES = {"min", "max", "std"}
#: A closing row with such a label, as "Max" or "Std 2", needs more than one number that agrees.
LIKE_A_SAMPLE = re.compile(r"(?i)min|max|\w+\W*\d")
#: A summary under any other label is looked for in this many closing rows.
CLOSING_ROWS = 6
#: Rounding of the rows above may move a statistic by this share.
ROUNDING = 5e-3
#: Such a row is a summary if data would agree so well less often than this.
COINCIDENCE = 1e-3
#: The significant digits in which a column's step is looked for.
DIGITS = 9


def check_summaries(frame: pd.DataFrame, rows: Sequence[Row]) -> None:
    """Refuse a table with a row that sums up those above it."""
    numbers = frame.select_dtypes(["floating", "int64"])
    with np.errstate(all="ignore"):  # a column may be constant, or hold infinities
        found = _labelled_summaries(frame, numbers)
        if found and len(found) < len(rows) - found[0]:  # other rows follow
            first, summaries = rows[found[0]], listed([rows[i] for i in found])
            raise ValueError(
                f"row {first.number} ({first.text}) seems to sum up the rows above it. Pass"
                f" skip={summaries} to leave out such rows, or last_row={rows[-1].number} to keep"
                " them."
            )
        for end in range(min([max(len(rows) - CLOSING_ROWS, 2), *found]), len(rows)):
            row = rows[end]
            is_labelled = TEXT in row.kinds or not row.cells[0]
            shown = numbers.iloc[end].dropna()
            if end in found or (is_labelled and _is_closing(row, shown, numbers[:end])):
                raise ValueError(
                    f"row {row.number} ({row.text}) seems to start a summary. Pass"
                    f" last_row={row.number - 1} to leave that out, or last_row={rows[-1].number}"
                    " to keep it."
                )


def _labelled_summaries(frame: pd.DataFrame, numbers: pd.DataFrame) -> list[int]:
    """Return the positions of the rows that are the statistic which their label announces.

    The first row with a label decides for all of them. If it is no such statistic, as "Std 1"
    hardly ever is, the label is a sample's name.
    """
    labelled: dict[str, list[int]] = {}
    for name in frame.columns[[dtype.kind == "O" for dtype in frame.dtypes]]:
        for position, cell in enumerate(frame[name]):
            if isinstance(cell, str) and (label := LABEL.match(cell)):
                labelled.setdefault(str(label.lastgroup), []).append(position)

    found: list[int] = []
    agreeing, is_beyond_chance = set(), False
    for statistic, positions in sorted(labelled.items(), key=lambda item: min(item[1])):
        first = min(positions)
        shown = numbers.iloc[first].dropna()
        above = numbers[:first].drop(index=found, errors="ignore")[shown.index]
        if (above.nunique() > 1).any() and _agrees(statistic, shown, above):
            found += positions
            agreeing.add(statistic)
            is_beyond_chance |= _chance_of_tie(shown, above) < COINCIDENCE
    is_sure = is_beyond_chance or len(agreeing) > 1 or agreeing - MAY_BE_NAMES
    return sorted(set(found)) if is_sure else []


def _agrees(statistic: str, shown: pd.Series, above: pd.DataFrame) -> bool:
    """Whether every number of a row is that statistic of its column, as far as it is printed."""
    expected = above.agg(statistic)
    if statistic in ("min", "max"):
        return bool((expected == shown).all())
    # A whole number is more often a count or a rating than a rounded mean.
    printing = np.where(shown % 1 == 0, 0, _last_digits(shown) / 2)
    return bool((abs(expected - shown) <= printing + ROUNDING * abs(expected)).all())


def _chance_of_tie(shown: pd.Series, above: pd.DataFrame) -> float:
    """Return how often a row of data has given values: each column's step over its reach."""
    chance = 1.0
    for name, value in shown.items():
        column = above[name].dropna()
        reach = abs(value - column.mean()) + column.std()
        if 0 < reach < np.inf:
            unit = 10.0 ** (np.floor(np.log10(column.abs().max() + abs(value))) - DIGITS)
            step = unit * np.gcd.reduce(((column - value) / unit).round().to_numpy(np.int64))
            chance *= min(step / reach, 1)
    return chance


def _is_closing(row: Row, shown: pd.Series, above: pd.DataFrame) -> bool:
    """Whether a row, whatever its label, has the sum, mean, SD or relative SD of those above."""
    if shown.empty:
        return False
    total, mean, sd = above[shown.index].agg(["sum", "mean", "std"]).to_numpy()
    statistics = np.array([total, mean, sd, 100 * sd / mean])
    misfit = np.abs(statistics - shown.to_numpy())
    if any(SUMMARY.match(cell) and not LIKE_A_SAMPLE.match(cell) for cell in row.cells):
        return bool(np.any(misfit < ROUNDING * np.abs(statistics)))
    # The chance that a data row agrees to its last digit is that digit over the data's reach.
    last_digit = _last_digits(shown)
    chance = np.minimum(last_digit / (np.abs(statistics - mean) + sd), 1).prod(axis=1)
    return bool(np.any((misfit < last_digit).all(axis=1) & (chance < COINCIDENCE)))


def _last_digits(shown: pd.Series) -> np.ndarray:
    """Return the value of each number's last decimal place."""
    return np.array([10.0 ** -len(f"{x:.9f}".rstrip("0").partition(".")[2]) for x in shown])
