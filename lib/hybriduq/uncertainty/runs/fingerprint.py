"""A fingerprint of a user's model, which tells a store that it may have been edited.

It is a set of digests, one for each of the user's functions that the model uses, with the plain
numbers that it reads, such as those of a notebook's first cell. Comments, line numbers, file names
and libraries are no part of it. Nor are the contents of tables and objects, where a parameter
cannot be told from a counter or a cache. It only decides how many runs are repeated, so it need not
be complete.
"""

import dis
import gc
import hashlib
import sys
import sysconfig
from collections.abc import Container, Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]), "<frozen")
#: What may hold a function of the user's, beside callables and the user's own objects.
HOLDERS = (dict, list, tuple, CellType, property, classmethod)


def fingerprint(model: Any) -> set[str]:
    """Return the digests of the user's functions that can be reached from a model."""
    digests, seen, waiting = set(), set(), [model]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is FunctionType:
            waiting += value.__closure__ or ()
            if _is_users(value.__code__.co_filename):
                digests.add(_digest(value))
                waiting += _globals_of(value)
        elif _may_hold_functions(value):
            # The garbage collector lists an object's parts without running any of its code.
            # It does not track plain data, such as numbers and arrays.
            waiting += filter(gc.is_tracked, gc.get_referents(value))
    return digests


def _digest(function: FunctionType) -> str:
    """Return a text that changes when the function does, and is the same in every process."""
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    values = [*defaults, *_only_read_by(function)]
    parts: list[Any] = [each for each in values if issubclass(type(each), int | float)]
    for block in _blocks(function.__code__):
        constants = [each for each in block.co_consts if not isinstance(each, CodeType)]
        ordered = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
        parts += [block.co_code, block.co_names, ordered]
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def _only_read_by(function: FunctionType) -> Iterator[Any]:
    """Yield the values of a function's outside variables, except the counters that it sets."""
    steps = [step for block in _blocks(function.__code__) for step in dis.get_instructions(block)]
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    yield from _globals_of(function, without=assigned)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name not in assigned:
            yield from gc.get_referents(cell)  # its value, unless it has none yet


def _globals_of(function: FunctionType, without: Container[str] = ()) -> Iterator[Any]:
    """Yield the globals that a function names, and what it takes from the user's modules."""
    for block in _blocks(function.__code__):
        namespace: dict[str, Any] = {}  # that of the module which the last instruction loaded
        for step in dis.get_instructions(block):
            names = function.__globals__ if step.opname == "LOAD_GLOBAL" else namespace
            is_wanted = step.opcode in dis.hasname and step.argval not in without
            value = names.get(step.argval) if is_wanted else None
            namespace = vars(value) if _is_users_module(value) else {}
            yield value


def _blocks(code: CodeType) -> Iterator[CodeType]:
    """Yield some code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _blocks(constant)


def _may_hold_functions(value: Any) -> bool:
    if issubclass(type(value), type):
        return _is_users_class(value)
    return callable(value) or issubclass(type(value), HOLDERS) or _is_users_class(type(value))


def _is_users(file: str) -> bool:
    is_installed = "site-packages" in file or "dist-packages" in file
    return not (is_installed or file.startswith(LIBRARY_FOLDERS))


def _is_users_module(module: Any) -> bool:
    if type(module) is not ModuleType:
        return False
    file = vars(module).get("__file__")
    return _is_users(str(file)) if file else module.__name__ == "__main__"  # as in a notebook


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(getattr(kind, "__module__", ""))
    return module is None or _is_users_module(module)
