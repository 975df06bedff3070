"""An input's values in time: between them, before the first, and where two tables give them."""

import numpy as np

#: Times in rising order, and the value at each.
Schedule = tuple[np.ndarray, np.ndarray]

#: An input that begins within this share of the record is as good as known from its start.
NEGLIGIBLE_DELAY = 0.01
#: Two tables give the same value if they differ by less than this share of it.
SAME_VALUE = 1e-9


def schedule_of(times: np.ndarray, column: np.ndarray) -> Schedule:
    """Return the filled cells of a column, in the order of their times."""
    by_time = np.argsort(times, kind="stable")
    filled = by_time[~np.isnan(column[by_time])]
    return times[filled], column[filled]


def follow(
    schedule: Schedule, times: np.ndarray, is_interpolated: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the input and its slope just after ``times``. Both ends of a schedule are held."""
    knots, values = schedule
    following = np.searchsorted(knots, times, side="right")
    left = np.maximum(following - 1, 0)
    right = np.minimum(following, len(knots) - 1)
    slopes = np.zeros(len(times))
    if is_interpolated:
        gap = np.where(right > left, knots[right] - knots[left], 1.0)
        slopes = (values[right] - values[left]) / gap
    return values[left] + slopes * (times - knots[left]), slopes


def changes(schedule: Schedule) -> np.ndarray:
    """Return the times on either side of each change of the value."""
    knots, values = schedule
    is_change = np.diff(values) != 0
    return np.append(knots[:-1][is_change], knots[1:][is_change])


def begins_late(schedule: Schedule, rows: np.ndarray, is_interpolated: bool) -> bool:
    """Whether the first value comes so long after the first of the ``rows`` that it may not hold.

    A temperature was probably about the same before its log began, but a pump was probably off.
    """
    knots, values = schedule
    if len(values) == 1 or values[0] == 0:  # a condition of the run, or off in either case
        return False
    bridged = np.diff(knots).max() if is_interpolated else 0.0
    return knots[0] - rows.min() > max(bridged, NEGLIGIBLE_DELAY * np.ptp(rows))


def with_past(schedule: Schedule, past: Schedule, end: float, is_interpolated: bool) -> Schedule:
    """Put the values of a record that reaches to ``end`` in front, unless the two disagree."""
    knots, _ = schedule
    if not _agrees(_part(schedule, knots <= end), past, is_interpolated):
        return schedule
    return _chained(_part(past, past[0] < knots[0]), schedule)


def as_carried_out(plan: Schedule, log: Schedule, now: float, is_interpolated: bool) -> Schedule:
    """Join the plan of a running experiment and the log of what it has had until ``now``.

    If they agree, each fills the other's gaps. If not, the log holds until now, and then the plan.
    """
    planned, logged = plan[0], log[0]
    if _agrees(log, plan, is_interpolated):
        return schedule_of(*_chained(log, plan))
    parts = [_part(plan, planned < logged[0]), log]
    if now not in planned:
        present = np.array([now])
        parts.append((present, follow(plan, present, is_interpolated)[0]))
    return _chained(*parts, _part(plan, planned >= now))


def _agrees(schedule: Schedule, other: Schedule, is_interpolated: bool) -> bool:
    """Whether each value is what ``other`` gives at its time, once that has begun."""
    knots, values = _part(schedule, schedule[0] >= other[0][0])
    return np.allclose(follow(other, knots, is_interpolated)[0], values, rtol=SAME_VALUE, atol=0)


def _part(schedule: Schedule, chosen: np.ndarray) -> Schedule:
    knots, values = schedule
    return knots[chosen], values[chosen]


def _chained(*parts: Schedule) -> Schedule:
    knots, values = zip(*parts, strict=True)
    return np.concatenate(knots), np.concatenate(values)
