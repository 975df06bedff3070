"""The checks of arguments that several public functions share."""

from numbers import Integral, Real
from typing import Any

import numpy as np


def read_range(given: Any, complaint: str) -> tuple[float, float]:
    """Return a pair ``(low, high)`` as floats, with an infinite end for None."""
    try:
        low, high = given
        return -np.inf if low is None else float(low), np.inf if high is None else float(high)
    except (TypeError, ValueError):
        raise ValueError(complaint) from None


def check_level(level: float) -> None:
    """Refuse the level of a band, unless it is a probability."""
    if not 0 < level < 1:
        raise ValueError(f"level={level!r}: give a probability between 0 and 1, such as 0.95.")


def check_n_jobs(n_jobs: int) -> None:
    """Refuse a number of workers that joblib would not take."""
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs is a number of workers, or -1 for all cores; got {n_jobs=}.")


def check_unseen(unseen: float) -> None:
    """Refuse ``unseen``, unless it is a probability above zero."""
    if not (isinstance(unseen, Real) and 0 < unseen <= 1):
        raise ValueError(f"unseen must be a probability above zero, such as 0.001; got {unseen!r}.")


def check_max_runs(max_runs: int | None, fewest: int) -> None:
    """Refuse ``max_runs``, unless it is None or a whole number of ``fewest`` or more."""
    is_enough = isinstance(max_runs, Real) and max_runs >= fewest and max_runs % 1 == 0
    if max_runs is not None and not is_enough:
        raise ValueError(f"max_runs must be a whole number of {fewest} or more; got {max_runs!r}.")
