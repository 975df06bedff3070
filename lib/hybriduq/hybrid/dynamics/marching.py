"""Solving step by step: scipy's LSODA for batches, and torchdiffeq where gradients are needed."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.integrate import LSODA
from torchdiffeq import odeint

from .system import SimulationError, System, Values
from .terms import namespace
from .timeline import Timeline

RTOL = 1e-7
FLOOR = 1e-2  # of a state's size: below it, errors count as absolute
LEAST_STEPS = 24  # per experiment, so that a solver at rest does not step over a pulse in rhs
CUSHION = 1e-7  # of a positive state's size: the depth below zero at which it comes to rest
HUGE = 1e50  # growth that counts as blowing up
WINDOW, MOST_STEPS = 1000, 1e6  # a solve has stalled if its recent pace would take this many steps


class _StalledError(SimulationError):
    """The steps became too short, although the solution is not large."""


def magnitudes(peak: np.ndarray) -> np.ndarray:
    """Return each state's size from its largest value. One that stays at zero takes the others'."""
    largest = peak.max(axis=0, keepdims=True)
    return np.where(peak > 0, np.maximum(peak, 1e-14 * largest), np.where(largest > 0, largest, 1))


def simulate(system: System, timeline: Timeline, p: Values, y0: np.ndarray) -> np.ndarray:
    """Solve one experiment for a batch, and return ``(n_rows, n_states, n_members)``.

    Members share their steps. LSODA's norm is a maximum, so each is held to the tolerance, and it
    turns to a stiff method, with a banded Jacobian, when the hardest member needs one.
    """
    wanted, where = np.unique(timeline.rows + 1.0, return_inverse=True)
    try:
        return march(system, timeline, p, y0[None], RTOL, set(wanted))[1][where]
    except _StalledError:
        if y0.shape[1] == 1:
            raise
    # Members that each need short steps at a time of their own do better apart.
    parts = []
    for half in np.array_split(np.arange(y0.shape[1]), 2):
        some = {n: v[half] if isinstance(v, np.ndarray) else v for n, v in p.items()}
        drawn = None if system.deviations is None else system.deviations[half]
        parts.append(simulate(replace(system, deviations=drawn), timeline, some, y0[:, half]))
    return np.concatenate(parts, axis=-1)


@np.errstate(all="ignore")
@torch.inference_mode()
def march(
    system: System,
    timeline: Timeline,
    p: Values,
    initial: np.ndarray,
    rtol: float,
    wanted: set[float] | None = None,
    budget: float = np.inf,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ``wanted`` positions (by default all steps) and the states there, within ``budget`` steps.

    ``initial`` is ``(n_experiments, n_states, n_members)``. The absolute tolerance of a state that
    starts at zero is a guess; if the state proves far smaller, the solve is repeated.
    """
    start = np.abs(initial).max(axis=0)
    smallest = np.where(start > 0, start, np.inf).min(axis=0)
    size = np.where(start > 0, start, np.where(np.isfinite(smallest), smallest, 1.0) / 10)
    for _ in range(3):
        positions, states, peak = [], [], start.copy()
        for position, y in _steps(system, timeline, p, initial, size, rtol):
            if (budget := budget - 1) < 0:
                raise SimulationError("The solution needs too many steps.")
            np.maximum(peak, np.abs(y), out=peak)
            if wanted is None or position in wanted:
                positions.append(position)
                states.append(y)
        if (magnitudes(peak) > FLOOR * size).all():
            break
        size = np.minimum(size, magnitudes(peak))
    return np.array(positions), np.array(states)


def _braked(system: System, t: Any, y: Any, p: Values, size: np.ndarray) -> Any:
    """Return dy/dt, with a positive state's drain fading out just below zero, but continuously."""
    xp, f = namespace(y), system.rates(t, y, p)
    if system.positive is None:
        return f
    # A stiff solver is helped by a push back from below; an explicit one is not.
    brake = (1 + y / xp.asarray(CUSHION * size)).clip(min=None if xp is np else 0, max=1)
    return xp.where(xp.asarray(system.positive) & (f < 0), f * brake, f)


def _jump(system: System, timeline: Timeline, segment: int, y: Any, p: Values) -> Any:
    if timeline.is_event[segment]:
        values = {**p, **timeline.event_at(segment)}
        return system.physical(system.after_event(timeline.start[segment], y, values))
    xp = namespace(y)
    keep, add = (xp.asarray(a[segment, :, None]) for a in (timeline.keep, timeline.add))
    return system.physical(keep * system.physical(y) + add)


def _steps(
    system: System,
    timeline: Timeline,
    p: Values,
    initial: np.ndarray,
    size: np.ndarray,
    rtol: float,
) -> Iterator[tuple[float, np.ndarray]]:
    """Yield the position and the states after every step, and at the end of every segment."""
    starts = dict(zip(timeline.firsts.tolist(), initial, strict=True))
    y, durations = initial[0], timeline.durations()
    n, members = y.shape
    first, begin = 0, 0.0

    def rates(elapsed: float, flat: np.ndarray) -> np.ndarray:
        y, inputs = flat.reshape(members, n).T, timeline.inputs_at(first, elapsed)
        f = _braked(system, begin + elapsed, y, {**p, **inputs}, size)
        if not np.isfinite(f).all():
            raise _failure(system, begin + elapsed, y, p, size, f)
        return f.T.ravel()

    for first, stop in timeline.legs():
        begin = timeline.start[first]
        if timeline.span[first] == 0:
            y = starts[first] if first in starts else _jump(system, timeline, first, y, p)
            if not np.isfinite(y).all():
                raise SimulationError(f"on_event gave a value that is not finite at t = {begin:g}.")
            yield first + 1.0, y
            continue
        spans = timeline.span[first:stop]
        ends = timeline.start[first:stop] - begin + spans
        band = {"lband": n - 1, "uband": n - 1} if members > 1 else {}
        solver = LSODA(
            rates,
            0.0,
            y.T.ravel(),
            ends[-1],
            max_step=durations[first] / LEAST_STEPS,
            rtol=rtol,
            atol=(rtol * FLOOR * size).T.ravel(),
            **band,
        )
        passed, count, mark = 0, 0, 0.0
        while passed < len(ends):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "lsoda")  # its failure is reported below
                solver.step()
            y, count = solver.y.reshape(members, n).T, count + 1
            stalled = solver.status == "failed" or (
                count % 50 == 0 and (np.abs(y) > HUGE * size).any()
            )
            if count % WINDOW == 0:
                # Going by elapsed time lets a solve that spans many decades start slowly.
                stalled |= (solver.t - mark) / WINDOW <= solver.t / MOST_STEPS
                stalled |= count >= 100 * WINDOW
                mark = solver.t
            if stalled:
                error = _failure(system, begin + solver.t, y, p, size, None)
                # Many members' kinks slow a batch down, but not to a standstill.
                crawling = solver.status != "failed" and solver.step_size > 1e-9 * solver.t
                raise error if crawling else SimulationError(*error.args)
            reached = (
                len(ends)
                if solver.status == "finished"
                else np.searchsorted(ends, solver.t, "right")
            )
            if reached > passed:
                between = solver.dense_output()(ends[passed:reached]).T.reshape(-1, members, n)
                yield from ((first + i + 1.0, row.T) for i, row in enumerate(between, passed))
                passed = reached
            if (
                passed < len(ends)
                and (left := (ends[passed] - solver.t) / spans[passed]) < 1 - 1e-11
            ):
                yield first + passed + min(1 - left, 1 - 1e-11), y


def _failure(
    system: System, t: float, y: np.ndarray, p: Values, size: np.ndarray, f: np.ndarray | None
) -> SimulationError:
    """Describe the member at fault, whose derivatives ``f`` are not finite or whose steps stall."""
    states, growth = system.structure.states, np.nan_to_num(np.abs(y) / size, nan=np.inf)
    blame = growth if f is None else ~np.isfinite(f)
    i, member = np.unravel_index(blame.argmax(), y.shape)
    values = dict(zip(states, y[:, member], strict=True))
    values |= {n: v[member] if isinstance(v, np.ndarray) else v for n, v in p.items()}
    where = f"t = {t:.6g}, with " + ", ".join(f"{n} = {v:.4g}" for n, v in values.items())
    if growth[:, member].max() > 1e6:
        return SimulationError(
            f"The solution blows up: {states[growth[:, member].argmax()]!r} grows without bound "
            f"near {where}. Check the signs in rhs and the parameters' values."
        )
    if f is not None:
        return SimulationError(
            f"The derivative of {states[i]!r} is not finite at {where}. Look in rhs for a division "
            "by zero, or a root or logarithm of a negative state; positive=[...] stops one at zero."
        )
    return _StalledError(
        f"The solver stalls at {where}. Either the solution blows up there, or rhs switches back "
        "and forth: replace a sharp switch with a smooth one, such as torch.sigmoid."
    )


def differentiable(
    system: System, timeline: Timeline, p: Values, initial: torch.Tensor, size: np.ndarray
) -> torch.Tensor:
    """Return the states at the rows, ``(n_states, n_rows)``, with gradients by torchdiffeq.

    The method is explicit, so a stiff system raises `SimulationError`.
    """
    starts = dict(zip(timeline.firsts.tolist(), initial[..., None], strict=True))
    y, states, first = initial[0, :, None], [], 0
    durations = timeline.durations()
    atol = torch.from_numpy(1e-5 * size)

    def rates(elapsed: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        inputs = timeline.inputs_at(first, float(elapsed.detach()))
        t = timeline.start[first] + elapsed
        return _braked(system, t, y, {**p, **inputs}, size)

    for first, stop in timeline.legs():
        if timeline.span[first] == 0:
            y = starts[first] if first in starts else _jump(system, timeline, first, y, p)
            states.append(y[None])
            continue
        times = torch.from_numpy(np.append(0, np.cumsum(timeline.span[first:stop])))
        options = {
            "max_num_steps": 500,
            "first_step": min(times[-1], durations[first] / 8),
            "step_t": times[-1:],
        }
        try:
            states.append(odeint(rates, y, times, rtol=1e-5, atol=atol, options=options)[1:])
        except AssertionError as error:
            raise SimulationError(
                "Adam's explicit solver cannot go on: the solution blows up, or the system is "
                "stiff. Use optimizer='lm'."
            ) from error
        y = states[-1][-1]
    return torch.cat(states)[timeline.rows, :, 0].T
