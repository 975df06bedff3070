"""Dates and clock times, which count as hours from an experiment's *origin*."""

from contextlib import suppress
from datetime import date, datetime
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from hybriduq.tables import numeric_column

HOUR = pd.Timedelta(hours=1)


def is_clock(column: pd.Series) -> bool:
    """Whether a column holds dates, or times such as 9:30:00."""
    return column.dtype.kind in "mM"


def are_comparable(first: Any, second: Any) -> bool:
    """Whether two origins are both clock times, or dates with a time zone, or dates without."""
    if isinstance(first, pd.Timestamp) and isinstance(second, pd.Timestamp):
        return (first.tz is None) == (second.tz is None)
    return isinstance(first, pd.Timedelta) and isinstance(second, pd.Timedelta)


def hours_between(first: Any, second: Any) -> float | None:
    """Return how long after one origin another lies, or None if they are not comparable."""
    return (second - first) / HOUR if are_comparable(first, second) else None


def read_t0(t0: Any) -> Any:
    """Return the argument ``t0`` as None, ``"first"``, a number or a timestamp."""
    if t0 in (None, "first") or (isinstance(t0, Real) and np.isfinite(float(t0))):
        return t0
    if isinstance(t0, str):
        with suppress(ValueError):
            t0 = datetime.fromisoformat(t0)
    if not isinstance(t0, date | np.datetime64) or pd.isna(t0):
        raise ValueError(
            f"t0={t0!r}: give a number, a date such as '2026-03-02 09:15', or 'first' for each "
            "table's start."
        )
    return pd.Timestamp(t0)


def check_clock_times(column: pd.Series, *, has_start: bool) -> None:
    """Refuse clock times that pass midnight, or that may as well count from an earlier start."""
    if column.dtype.kind != "m":
        return
    day = pd.Timedelta(days=1)
    if column.max() < day and (column.diff() < -day / 2).any():
        raise ValueError(f"The times in {column.name!r} seem to pass midnight. Add the dates.")
    if not has_start and column.min() != pd.Timedelta(0):
        raise ValueError(
            f"The column {column.name!r} starts at {column.min()}. If these are clock times, "
            "give t0='first'. If they count from the start, convert them to numbers."
        )


def read_times(table: pd.DataFrame, time: str, origin: Any) -> np.ndarray:
    """Return the rows' times. Dates and clock times become hours since ``origin``."""
    if origin is None or not is_clock(table[time]):
        return numeric_column(table, time)
    if isinstance(origin, pd.Timestamp) != (table[time].dtype.kind == "M"):
        raise ValueError("Give dates in both the table and its events, or clock times in both.")
    return ((table[time] - origin) / HOUR).to_numpy(float)
