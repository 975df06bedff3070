"""`save` and `load`, for all six models."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hybriduq.hybrid.ode.model import HybridODE
from hybriduq.hybrid.saving import ode_checks, ode_records, old_pickles, steady_records
from hybriduq.hybrid.saving.archive import SIGNATURE, LoadError, read_record, write_record
from hybriduq.hybrid.saving.probes import check_probes, record_probes

Functions = Mapping[str, Callable[..., Any]]

#: The models, by the names that files give them.
KINDS: dict[str, type] = {"HybridODE": HybridODE, **steady_records.REGRESSORS}


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model to a file of numbers and names, which later versions can read too.

    The file holds none of your functions. It holds their results at points along the data, so that
    `load` can tell whether it is given the same functions.

    Parameters
    ----------
    model
        A `HybridODE`, `SerialHybrid`, `ParallelHybrid`, `BayesianMLP`, `PolyMLP` or `SoftSensor`.
    path
        The file to write. An existing one is replaced whole or not at all.
    """
    kind = type(model).__name__
    if type(model) is not KINDS.get(kind):
        raise TypeError(f"save(model, path) takes one of {list(KINDS)}, but got a {kind}.")
    record = _adapter(kind).to_record(model)
    checks: Any = ode_checks if kind == "HybridODE" else steady_records
    calls = checks.calls_along_data(model)
    settings, probes = {}, {}
    for name, value in record["settings"].items():
        if callable(value):
            probes[name] = record_probes(name, value, calls.get(name, []))
        else:
            settings[name] = value
    write_record(record | {"settings": settings, "functions": probes}, Path(path))


def load(
    path: str | os.PathLike[str], *, pickle: bool = False, **functions: Callable[..., Any] | None
) -> Any:
    """Read a model that `save` wrote. No code from such a file is run.

    Parameters
    ----------
    path
        The file to read.
    pickle
        Also accept a file from ``pickle.dump`` or ``joblib.dump`` of release 0.1.0. A pickle can
        run any code when it is opened, so open only those that you trust.
    **functions
        The model's functions, by their names in its constructor: ``rhs``, ``observe``,
        ``on_event``, ``white_box``, ``output_bounds`` or ``initial_latent``. A pickle needs them
        only if it cannot find its own.

    Raises
    ------
    ValueError
        If a function is missing or gives other results than at saving, or if the file is damaged,
        is not a model, or comes from a later version.
    """
    given = {name: function for name, function in functions.items() if function is not None}
    for name, function in given.items():
        if not callable(function):
            raise TypeError(f"{name}={function!r}: load takes the model's functions by name.")
    data = Path(path).expanduser().read_bytes()
    try:
        if not data:
            raise LoadError("it is empty.")
        if data.startswith(SIGNATURE):
            return _from_saved(read_record(data), given)
        if pickle:
            return old_pickles.unpickle(data, given, _from_pickled)
        if old_pickles.looks_like_pickle(data):
            raise LoadError(
                "it seems to be a pickle, which can run any code when it is opened. If you trust "
                "it, pass pickle=True, and then write it anew with hq.save."
            )
        raise LoadError("it is not a model that hq.save wrote, or its first bytes are damaged.")
    except LoadError as error:
        raise ValueError(f"Cannot load {path}: {error}") from error.__cause__


def _adapter(kind: str) -> Any:
    """Return the module that turns this kind of model into a record, and back."""
    return ode_records if kind == "HybridODE" else steady_records


def _from_saved(record: dict[str, Any], functions: Functions) -> Any:
    """Check the functions against a file's record, and build its model."""
    try:
        kind = record["kind"]
        if kind not in KINDS:
            raise LoadError(f"this version has no model {kind!r}. Upgrade hybriduq.")
        _check_names(kind, list(record["functions"]), functions)
        for name, probes in record["functions"].items():
            check_probes(name, functions[name], probes)
        return _adapter(kind).from_record(record | {"settings": record["settings"] | functions})
    except (KeyError, IndexError) as error:
        raise LoadError(f"it is damaged: a part of the model is missing ({error}).") from error


def _from_pickled(record: dict[str, Any]) -> Any:
    """Build the model of a pickle's record, which has its functions but no probes of them."""
    model = _adapter(record["kind"]).from_record(record)
    if isinstance(model, HybridODE):
        ode_checks.check_misfit(model)
    return model


def _check_names(kind: str, needed: list[str], functions: Functions) -> None:
    call = ", ".join(["path", *(f"{name}=..." for name in needed)])
    if superfluous := [name for name in functions if name not in needed]:
        raise LoadError(
            f"this {kind} was saved without {' and '.join(superfluous)}. Call hq.load({call})."
        )
    if missing := [name for name in needed if name not in functions]:
        raise LoadError(
            f"this {kind} needs your {' and '.join(missing)}, since a saved model holds no code. "
            f"Call hq.load({call})."
        )
