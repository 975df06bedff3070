"""Calling the user's ``rhs``, ``observe`` and ``on_event``, and explaining their mistakes.

The library keeps the states as the rows of one array. The user's functions take and return torch
tensors by name. This module translates between the two.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.definition.formula import Law
from hybriduq.hybrid.ode.definition.products import DoubleProducts

#: Quantities by name. Each is a number, or has one value for each point.
Values = dict[str, Any]

# A function is tested for mixing on three points: a typical one, and these multiples of it.
STATE_FACTORS = np.array([1.0, 0.93, 1.05])
INPUT_FACTORS = np.array([1.0, 0.9, 1.1])
ROUND_OFF = 1e-9  # the relative difference that two evaluations of one point may show


def array_library(array: Any) -> Any:
    """Return the module torch for a tensor, and numpy for anything else."""
    return torch if isinstance(array, torch.Tensor) else np


def as_rows(values: Values, names: Sequence[str], like: Any) -> Any:
    """Return the named values as the rows of one array, with as many columns as ``like`` has."""
    rows = array_library(like).empty((len(names), like.shape[1]), dtype=like.dtype)
    for i, name in enumerate(names):
        rows[i] = values[name]
    return rows


def select_points(values: Values, points: Any) -> Values:
    """Return the values at some of the points. A plain number holds at all of them."""
    return {
        name: value[points] if isinstance(value, np.ndarray) else value
        for name, value in values.items()
    }


def on_copies(function: Callable[[Any], Any], x: Any, n_copies: int) -> Any:
    """Return ``function(x)``, which has a column for each row, but skip copies equal to the first.

    Most moves of a finite difference leave a network's features alone.
    """
    if n_copies == 1:
        return function(x)
    copies = x.reshape(n_copies, -1, x.shape[1])
    is_moved = (copies != copies[0]).any(axis=(1, 2))
    distinct = [0, *np.flatnonzero(is_moved)]
    results = function(copies[distinct].reshape(-1, x.shape[1]))
    results = results.reshape(len(results), len(distinct), -1)
    source_of_copy = np.cumsum(is_moved) * is_moved
    return results.take(source_of_copy, axis=1).reshape(len(results), -1)


def call_rhs(spec: Specification, t: Any, y: Any, p: Values) -> Any:
    """Return the mechanistic derivatives. That of a corrected state may be left out, as zero."""
    returned = _call("rhs", spec, t, y, p)
    corrected = {*spec.correct, *(state for law in spec.laws for state in law.direction)}
    missing = [name for name in spec.states if name not in returned and name not in corrected]
    if missing:
        raise ValueError(
            f"rhs returned derivatives of {list(returned)}, but none of {missing}. Return 0 for a "
            "state that does not change."
        )
    rates = _checked_rows("rhs", returned, spec.states, y)
    for name, added in added_by_laws(spec, t, y, p).items():
        rates[spec.states.index(name)] += added
    return rates


def with_laws(spec: Specification, t: Any, y: Any, p: Values) -> Values:
    """Return ``p`` with the terms that a formula supplies."""
    for law in spec.laws:
        if not law.direction:
            p = p | {law.term: _value_of(law, spec, t, y, p)}
    return p


def added_by_laws(spec: Specification, t: Any, y: Any, p: Values) -> Values:
    """Return the corrections that formulas supply, by state."""
    added: Values = {}
    for law in spec.laws:
        if law.direction:
            rate = _value_of(law, spec, t, y, p)
            added |= {name: added.get(name, 0) + n * rate for name, n in law.direction.items()}
    return added


def _value_of(law: Law, spec: Specification, t: Any, y: Any, p: Values) -> Any:
    states = spec.by_state(y)
    if spec.overdraft:
        states |= {name: states[name].clip(min=0) for name in states.keys() & spec.positive}
    return law.value({"t": t} | p | states, like=y[0], xp=array_library(y))


def call_on_event(spec: Specification, t: Any, y: Any, p: Values) -> Any:
    """Return the states after an event. Those that ``on_event`` leaves out keep their values."""
    returned = _call("on_event", spec, t, y, p)
    return _checked_rows("on_event", {**spec.by_state(y), **returned}, spec.states, y)


def call_observe(spec: Specification, t: Any, y: Any, p: Values) -> Values:
    """Return the observed quantities by name, each with one value for each point."""
    returned = _call("observe", spec, t, y, p)
    if twice := [name for name in returned if name in spec.states]:
        raise ValueError(f"observe returned {twice}, which are states. Give it other names.")
    rows = _checked_rows("observe", returned, tuple(returned), y)
    return dict(zip(returned, rows, strict=True))


def output_names(spec: Specification) -> tuple[str, ...]:
    """Return the names of all that can be measured: the states and the observed quantities."""
    if spec.observe is None:
        return spec.states
    # Calling observe once, at any values, tells its names.
    p = dict.fromkeys(spec.learn + spec.inputs, 1.0) | spec.parameters
    y = np.array([*spec.initial.values()])[:, None]
    return spec.states + tuple(call_observe(spec, 0.0, y, p))


def refuse_mixing(role: str, spec: Specification, inputs: Mapping[str, float]) -> None:
    """Refuse a function whose result for one point depends on the other points of its batch.

    Parameters
    ----------
    role
        The function's name in the specification.
    spec
        The model.
    inputs
        A typical value for each input, and for each column of the events table.
    """
    initial = np.array([*spec.initial.values()])[:, None]
    in_place_of_zero = np.abs(initial).max() / 7 or 1.0  # zeros would hide most terms
    states = np.where(initial != 0, initial, in_place_of_zero)

    def first_result(points: list[int]) -> np.ndarray:
        y = states * STATE_FACTORS[points]
        p = dict.fromkeys(spec.learn, 1.0) | spec.parameters
        varied = {name: value * INPUT_FACTORS[points] for name, value in inputs.items()}
        returned = _call(role, spec, np.array(points, float), y, p | varied)
        return _checked_rows(role, returned, tuple(returned), y)[:, 0]

    among_copies = first_result([0, 0, 0])
    among_others = first_result([0, 1, 2])
    if not np.allclose(among_copies, among_others, rtol=ROUND_OFF, atol=0, equal_nan=True):
        raise ValueError(
            f"{role} mixes the points that it is given at once, as .sum(), .max() or "
            "torch.norm do. Reduce over the states alone, as in sum(y.values()) or "
            "torch.stack([...]).sum(dim=0)."
        )


def _call(role: str, spec: Specification, t: Any, y: Any, p: Values) -> Mapping[str, Any]:
    """Call one of the user's functions, if need be with its matrices in double precision."""
    p = with_laws(spec, t, y, p)
    if role not in spec.needs_double:
        with suppress(TypeError):  # any other cause raises it again below
            return _call_as_written(role, spec, t, y, p)
    with DoubleProducts():  # this slows every operation, so it is not the rule
        returned = _call_as_written(role, spec, t, y, p)
    spec.needs_double.add(role)
    return returned


def _call_as_written(
    role: str, spec: Specification, t: Any, y: Any, p: Values
) -> Mapping[str, Any]:
    """Call one of the user's functions, on fresh tensors that it may change in place."""
    # Making one tensor of all the plain numbers is much quicker than making one of each.
    plain = {name: value for name, value in p.items() if isinstance(value, float)}
    tensors = dict(zip(plain, _fresh([*plain.values()]).unbind(), strict=True))
    tensors |= {name: _fresh(value) for name, value in p.items() if name not in plain}
    states = spec.by_state(_fresh(y).unbind())
    if spec.overdraft:
        for name in states.keys() & spec.positive:
            states[name] = states[name].clamp(min=0)

    try:
        returned = getattr(spec, role)(_fresh(t), states, tensors)
    except KeyError as error:
        raise ValueError(
            f"{role} asked for {error}, but y holds the states {list(states)} and p holds "
            f"{list(tensors)}. Add it to initial, parameters, inputs or learn."
        ) from error
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise TypeError(
            f"{role}(t, y, p) failed: {error}\nt and the entries of y and p are torch tensors with "
            "many values at once. Use torch.exp, torch.where and torch.clamp in place of math.exp, "
            "numpy, if and max."
        ) from error
    if not isinstance(returned, Mapping):
        raise TypeError(f"{role} must return a dict by name, not {type(returned).__name__}.")
    return returned


def _fresh(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.clone()
    return torch.from_numpy(np.array(value, dtype=float, order="C"))


def _checked_rows(role: str, returned: Mapping[str, Any], names: Sequence[str], like: Any) -> Any:
    """Like `as_rows`, for what a user's function returned. A row that it left out is zero."""
    xp = array_library(like)
    rows = xp.zeros((len(names), like.shape[1]), dtype=like.dtype)
    for name, value in returned.items():
        if name not in names:
            raise ValueError(f"{role} returned {name!r}, but the states are {list(names)}.")
        if xp is np and isinstance(value, torch.Tensor):
            value = value.numpy(force=True)
        try:
            if value is None:  # numpy would take it for NaN
                raise TypeError("it returned None")
            rows[names.index(name)] = value
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{role} must return a number or a tensor shaped like a state for {name!r}: {error}"
            ) from error
    return rows
