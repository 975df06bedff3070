"""A fingerprint of a user's model, which tells a store that its code may have been edited.

It is a set of digests, one for each of the user's functions that the model uses. Comments, line
numbers, file names and libraries are no part of it. Nor are the values of variables, since a
parameter cannot be told from a counter or a clock's reading. It only decides how many runs are
repeated, so it need not be complete.
"""

import dis
import gc
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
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
    """Return a text that changes when the code does, and is the same in every process."""
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    parts: list[Any] = [each for each in defaults if type(each) in (bool, int, float)]
    for block in _blocks(function.__code__):
        constants = [each for each in block.co_consts if not isinstance(each, CodeType)]
        ordered = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
        parts += [block.co_code, block.co_names, ordered]
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def _globals_of(function: FunctionType) -> Iterator[Any]:
    """Yield the globals that a function names, and what it takes from the user's modules."""
    for block in _blocks(function.__code__):
        namespace: dict[str, Any] = {}  # that of the module which the last instruction loaded
        for step in dis.get_instructions(block):
            names = function.__globals__ if step.opname == "LOAD_GLOBAL" else namespace
            value = names.get(step.argval) if step.opcode in dis.hasname else None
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
