"""The notebooks of a compendium and their parameters."""

import ast
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_WORDS = {"true": True, "false": False, "null": None, "none": None}


class UsageError(ValueError):
    """A notebook, parameter or value that the compendium cannot use."""


@dataclass(frozen=True)
class Notebook:
    """A notebook as it was when the run began.

    ``smoke`` holds the smaller parameters from the notebook's metadata, under ``hybriduq``.
    """

    path: Path
    content: bytes
    title: str
    defaults: dict[str, Any]
    smoke: dict[str, Any]

    @property
    def name(self) -> str:
        """The file's name without ``.ipynb``."""
        return self.path.stem


def load(path: Path) -> Notebook:
    """Read a notebook's title and the literals in its ``parameters`` cell."""
    content = path.read_bytes()
    try:
        node = json.loads(content)  # nbformat takes seconds to import
    except ValueError as error:
        raise UsageError(f"{path.name} is not a readable notebook: {error}") from None
    cells = [("".join(cell["source"]), cell) for cell in node["cells"]]
    headings = (text for text, cell in cells if cell["cell_type"] == "markdown")
    title = next(headings, "").partition("\n")[0].lstrip("# ")
    code = (text for text, cell in cells if "parameters" in cell["metadata"].get("tags", ()))
    try:
        defaults = dict(map(_assignment, ast.parse(next(code, "")).body))
    except (SyntaxError, ValueError):
        raise UsageError(
            f"The parameters cell of {path.name} may hold only lines such as `name = literal`. "
            "Derive other values in the next cell, where they see an override."
        ) from None
    smoke = node["metadata"].get("hybriduq", {}).get("smoke", {})
    return Notebook(path, content, title, defaults, smoke)


def _assignment(line: ast.stmt) -> tuple[str, Any]:
    match line:
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
            ast.Name(name), _, ast.expr() as value
        ):
            return name, ast.literal_eval(value)
    raise ValueError("not an assignment")


def select(folder: Path, names: Sequence[str]) -> list[Notebook]:
    """Return the notebooks that ``names`` pick, or all of them.

    A name is a notebook's file name or its leading parts: ``1_5`` is one section, ``1`` a paper.
    """
    paths = sorted(folder.glob("*.ipynb"))
    chosen = set() if names else set(paths)
    for name in names:
        stem = Path(name).name.removesuffix(".ipynb").rstrip("_")
        exact = [path for path in paths if path.stem == stem]
        matches = exact or [path for path in paths if path.stem.startswith(f"{stem}_")]
        if not matches:
            known = ", ".join(path.stem for path in paths)
            raise UsageError(f"Unknown notebook {name!r}. The notebooks are: {known}.")
        chosen.update(matches)
    return [load(path) for path in sorted(chosen)]


def overrides(notebooks: Sequence[Notebook], typed: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Give each notebook those of the ``typed`` parameters that it has, by notebook name."""
    known = sorted({name for notebook in notebooks for name in notebook.defaults})
    for name in typed:
        if name not in known:
            raise UsageError(
                f"Unknown parameter {name!r}. The selected notebooks take: {', '.join(known)}."
            )
    return {
        notebook.name: {
            name: _convert(name, text, notebook.defaults[name])
            for name, text in typed.items()
            if name in notebook.defaults
        }
        for notebook in notebooks
    }


def _convert(name: str, text: str, default: Any) -> Any:
    """Read ``text`` as a value of the same kind as ``default``."""
    if isinstance(default, str):
        return text
    try:
        value = _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (SyntaxError, ValueError):
        value = text
    if isinstance(value, tuple):  # papermill would pass a tuple as a string
        value = list(value)
    if default is not None and _kind(value) is not _kind(default):
        raise UsageError(f"Parameter {name!r} takes a value such as {default!r}, not {text!r}.")
    return value


def _kind(value: Any) -> type:
    alike: dict[type, type] = {int: float, tuple: list}
    return alike.get(type(value), type(value))
