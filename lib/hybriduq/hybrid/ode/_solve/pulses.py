"""Finding the pulses that are written into ``rhs`` as functions of time.

A solver samples ``rhs`` a few times in each step, so it can step over a short pulse and never know.
It cannot overlook a change that lasts. So ``rhs`` is scanned at many times and fixed states, and a
step ends at every *turn*: a time at which some derivative stops rising and starts to fall, or the
reverse. Between two turns nothing can hide, and the solver's error control does the rest.
"""

from dataclasses import dataclass, replace

import numpy as np

from hybriduq.hybrid.ode._solve.differences import PART_SIZE
from hybriduq.hybrid.ode._solve.timeline import Timeline
from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.definition.user_functions import Values, call_rhs, select_points

#: The times in a full scan of an experiment. A pulse that fits between two of them can be missed.
FULL_SCAN = 2**15
#: A later scan is finer by this factor than the coarsest one that showed every turn.
MARGIN = 8
FEWEST_TIMES = 32
ROUND_OFF = 1e-12  # of a derivative's largest value: a smaller change is no rise or fall
GOLDEN = (5**0.5 - 1) / 2  # its multiples avoid round times, and states at which terms cancel
N_MIXED = 2  # probes of a batch that lie between its least and its greatest values


@dataclass(frozen=True)
class Turns:
    """The turns of m members, each in its own experiment.

    Attributes
    ----------
    times
        Shape ``(k, m)``. A member with fewer than k has infinite times for the rest.
    n_needed
        How many times a scan of similar members needs. It is zero if there are no turns.
    """

    times: np.ndarray
    n_needed: int


def find_turns(
    spec: Specification,
    timeline: Timeline,
    p: Values,
    initial: np.ndarray,
    experiment: np.ndarray,
    n_times: int = FULL_SCAN,
) -> Turns:
    """Scan m members at ``n_times`` times each. ``initial`` has shape ``(n, m)``.

    ``experiment`` has each member's experiment, and an entry of ``p`` may have a value for each.
    """
    n_states, n_members = initial.shape
    if not n_times:
        return Turns(np.empty((0, n_members)), 0)

    # A state, an input or a learned term that is zero would hide any pulse that it multiplies.
    factors = 1 + np.arange(1, n_states + 1)[:, None] * GOLDEN % 1 / 10
    largest = np.abs(initial).max() or 1.0
    y = np.where(initial != 0, initial, GOLDEN * largest) * factors
    peaks = np.maximum.reduceat(np.abs(timeline.inputs), timeline.firsts)[experiment]
    p = dict.fromkeys(spec.learn, 1.0) | dict(zip(timeline.input_names, peaks.T, strict=True)) | p
    if not _reads_time(spec, y, p):
        return Turns(np.empty((0, n_members)), 0)

    first = timeline.firsts[experiment]
    fractions = (np.arange(n_times) + GOLDEN) / n_times
    found, n_needed = [], 0
    n_parts = min(np.ceil(initial.size * n_times / PART_SIZE), n_members)
    for part in np.array_split(np.arange(n_members), n_parts):
        t = timeline.start[first[part], None] + timeline.durations[first[part], None] * fractions
        points = part.repeat(n_times)
        rates = call_rhs(spec, t.ravel(), y[:, points], select_points(p, points))
        rates = rates.reshape(n_states, len(part), n_times)
        member, position = _turns(rates)
        is_turn = np.zeros(t.shape, bool)
        is_turn[member, position] = True
        found += [times[marks] for times, marks in zip(t, is_turn, strict=True)]
        if len(member):
            n_needed = max(n_needed, MARGIN * _fewest_times(rates, len(member)))

    times = np.full((max(map(len, found)), n_members), np.inf)
    for column, own in zip(times.T, found, strict=True):
        column[: len(own)] = own
    return Turns(times, min(n_needed, FULL_SCAN))


def turns_of_batch(
    spec: Specification, timeline: Timeline, p: Values, initial: np.ndarray
) -> np.ndarray:
    """Return the turns of a batch in one experiment: ``(k, m)``, or ``(k, 1)`` if they are shared.

    A full scan of every member would cost more than solving it. So a few probes are scanned first,
    which span the batch's values. Only if their turns differ are all the members scanned.
    """

    def probes(values: np.ndarray, index: int) -> np.ndarray:
        shares = np.append([0, 1], (index + 1) * np.arange(1, N_MIXED + 1) * GOLDEN % 1)
        return values.min() + shares * np.ptp(values)

    varied = [name for name, value in p.items() if np.ndim(value)]
    probed_p = p | {name: probes(p[name], i) for i, name in enumerate(varied)}
    probed_initial = np.array([probes(row, i) for i, row in enumerate(initial, len(varied))])
    turns = find_turns(spec, timeline, probed_p, probed_initial, np.zeros(2 + N_MIXED, int))
    if (turns.times == turns.times[:, :1]).all():
        return turns.times[:, :1]
    experiment = np.zeros(initial.shape[1], int)
    return find_turns(spec, timeline, p, initial, experiment, turns.n_needed).times


def _reads_time(spec: Specification, y: np.ndarray, p: Values) -> bool:
    """Return whether ``rhs`` uses its argument ``t``. Most do not, and they need no scan."""
    without_time = replace(spec, rhs=lambda _, y, p: spec.rhs(object(), y, p))
    try:
        call_rhs(without_time, 0.0, y, p)
    except Exception:  # whatever the user's code makes of a time that is no number
        return True
    return False


def _turns(rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the member and the position of each turn in ``rates (n, m, n_times)``.

    The turn of a pulse with a flat top is in the middle of it.
    """
    changes = np.diff(rates)
    least = ROUND_OFF * np.fmax.reduce(np.abs(rates), axis=-1, keepdims=True)
    cells = np.flatnonzero(np.abs(changes) > least)
    is_rising = changes.ravel()[cells] > 0
    reversals = np.flatnonzero(is_rising[1:] != is_rising[:-1])
    series, before = np.divmod(cells[reversals], changes.shape[-1])
    next_series, after = np.divmod(cells[reversals + 1], changes.shape[-1])
    is_turn = series == next_series
    return series[is_turn] % rates.shape[1], (before + 1 + after)[is_turn] // 2


def _fewest_times(rates: np.ndarray, n_turns: int) -> int:
    """Return how few of the times would still show all the turns.

    Two interleaved samples must both show them, since one alone may hit a pulse by luck.
    """
    stride = rates.shape[-1] // FEWEST_TIMES
    while stride > 1:
        samples = rates[..., ::stride], rates[..., stride // 2 :: stride]
        if all(len(_turns(sample)[0]) == n_turns for sample in samples):
            break
        stride //= 2
    return rates.shape[-1] // stride
