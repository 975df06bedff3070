"""A fingerprint of a user's model, which tells a store that it may have been edited.

It is a set of digests: one for the code of each of the user's functions that the model uses, and
one for each number that those read. Comments, line numbers and file names are no part of it, and
neither are libraries. It only decides how many runs are repeated, so it need not be complete.
"""

import contextlib
import dis
import functools
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

#: A list or dict that is longer than this holds data or a log, and no parameters.
LONGEST = 1_000
#: The most objects that are looked at.
MOST_OBJECTS = 20_000
LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]), "<frozen")

#: The parts of an object, each with a name.
Parts = Iterator[tuple[str, Any]]


def fingerprint(model: Any) -> set[str]:
    """Return the digests of a model's code and numbers."""
    texts, seen = set(), set()
    found = [("", model)]
    for path, value in found:  # The list grows as we go.
        if isinstance(value, Number):
            texts.add(f"{path} = {value}".encode())
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            texts.add(path.encode() + value.tobytes())
        elif id(value) not in seen and len(found) < MOST_OBJECTS:
            seen.add(id(value))
            if isinstance(value, FunctionType) and _is_users(value.__code__.co_filename):
                texts.add(_spelled_out(value.__code__).encode())
            # A path starts anew at each function, so that a wrapper does not change it.
            found += [(name if callable(value) else path + name, x) for name, x in _parts(value)]
    return {hashlib.blake2b(text, digest_size=8).hexdigest() for text in texts}


def _parts(value: Any) -> Parts:
    """Yield what an object holds or uses."""
    if isinstance(value, FunctionType):
        yield from _parts_of_function(value)
    elif isinstance(value, MethodType):
        yield from {"function": value.__func__, "self": value.__self__}.items()
    elif isinstance(value, functools.partial):
        yield from {"function": value.func, "args": value.args, **value.keywords}.items()
    elif isinstance(value, list | tuple | dict) and len(value) <= LONGEST:
        # With the length in its name, no entry of a log stays the same as the log grows.
        entries = value.values() if isinstance(value, dict) else value
        yield from ((f"[{i} of {len(value)}]", entry) for i, entry in enumerate(list(entries)))
    elif isinstance(value, type):
        for base in filter(_is_users_class, value.__mro__):
            yield from ((name, x) for name, x in vars(base).items() if name != "__firstlineno__")
    elif callable(value) or _is_users_class(type(value)):
        yield "class", type(value)
        yield from ((f".{name}", x) for name, x in getattr(value, "__dict__", {}).items())


def _parts_of_function(function: FunctionType) -> Parts:
    """Yield a function's closure and, if it is the user's, its defaults and its globals."""
    code = function.__code__
    is_users = _is_users(code.co_filename)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            if is_users or callable(cell.cell_contents):
                yield name, cell.cell_contents
    if not is_users:
        return
    yield "defaults", function.__defaults__
    yield "keyword defaults", function.__kwdefaults__

    for block in _blocks(code):
        namespace: dict[str, Any] = {}  # that of the module which the last instruction loaded
        for step in dis.get_instructions(block):
            names = function.__globals__ if step.opname == "LOAD_GLOBAL" else namespace
            value = names.get(step.argval) if step.opcode in dis.hasname else None
            is_own_module = isinstance(value, ModuleType) and _is_users_module(value)
            namespace = vars(value) if is_own_module else {}
            if value is not None:
                yield step.argval, value


def _blocks(code: CodeType) -> Iterator[CodeType]:
    """Yield some code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _blocks(constant)


def _spelled_out(code: CodeType) -> str:
    """Return a text that changes when the code does, and is the same in every process."""
    parts: list[Any] = []
    for block in _blocks(code):
        constants = [each for each in block.co_consts if not isinstance(each, CodeType)]
        ordered = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
        parts += [block.co_code, block.co_names, ordered]
    return repr(parts)


def _is_users(file: str) -> bool:
    is_installed = "site-packages" in file or "dist-packages" in file
    return not (is_installed or file.startswith(LIBRARY_FOLDERS))


def _is_users_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return _is_users(file) if file else module.__name__ == "__main__"  # as in a notebook


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is None or _is_users_module(module)
