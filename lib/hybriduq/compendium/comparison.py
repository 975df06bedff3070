"""Whether a notebook's run reproduced the committed results."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hybriduq.compendium.answers import Answer, WrongKindError
from hybriduq.compendium.execution import EXECUTED, Job

#: A number may move by this share of its column's range: about the width of a line in a figure.
TOLERANCE = 0.005
#: A nearly constant column counts as having this share of its size for a range, since a table
#: keeps six digits. A column of mere round-off, such as an error of 1e-14, gets the absolute floor.
_SMALLEST_RELATIVE_RANGE, _SMALLEST_RANGE = 0.01, 1e-6

_NUMBER_OR_SPACE = re.compile(r"[-+−]?[\d.,]+(e[-+]?\d+)?|\s|&nbsp;")


@dataclass(frozen=True)
class Comparison:
    """One notebook's run beside the committed one.

    ``change`` is the largest move of a number, as a share of its column's range, and ``table``
    holds it. ``difference`` says why the results are not the same, and is empty if they are.
    """

    notebook: str
    n_tables: int
    change: float
    table: str
    difference: str


def fingerprint(job: Job) -> str:
    """A checksum of the code that draws a notebook's figures: its cells and their modules."""
    sources = ["".join(cell["source"]) for cell in json.loads(job.notebook.content)["cells"]]
    unread = {path.stem: path for path in job.notebook.path.parent.glob("*.py")}
    for source in sources:  # the list grows, since one module may import another
        for name in re.findall(r"^(?:import|from) (\w+)", source, re.MULTILINE):
            if name in unread:
                sources.append(unread.pop(name).read_text(encoding="utf-8"))
    sources.append(files("hybriduq").joinpath("plots.py").read_text(encoding="utf-8"))
    return hashlib.sha256(json.dumps(sources).encode()).hexdigest()[:16]


def compare(job: Job, home: Path, entry: dict[str, Any]) -> Comparison:
    """Compare what a job wrote with the committed folder ``home`` and its manifest's ``entry``."""
    written = job.files(home.name)
    # Timings differ from run to run.
    tables = [name for name in written if name.endswith(".csv") and "timing" not in name]
    changes = {
        name: _largest_change(home / name, job.folder / home.name / name)
        for name in tables
        if (home / name).exists()
    }
    table = max(changes, key=changes.__getitem__, default="")
    change = changes.get(table, 0.0)

    record = job.record()
    kept_files = {name for name in entry.get("files", []) if (home / name).exists()}
    is_whole = not record["skipped"]
    if change > TOLERANCE:
        difference = "numbers differ"
    elif written - kept_files or (is_whole and kept_files - written):
        difference = "other files"
    elif entry.get("code") != fingerprint(job):
        difference = "edited"
    elif home.name == "data":  # a study publishes nothing but its tables
        difference = ""
    elif not _verdicts(record) <= _verdicts(entry):
        difference = "verdicts differ"
    elif not _answers_hold(record["answers"], entry["answers"]):
        difference = "answers differ"
    elif is_whole and _wording(job.notebook.path) != _wording(job.folder / EXECUTED):
        difference = "text differs"
    else:
        difference = ""
    return Comparison(job.notebook.name, len(changes), change, table, difference)


def report(comparisons: Sequence[Comparison]) -> str:
    """Return the comparisons as a table, with a closing sentence."""
    lines = [f"{'Notebook':34} {'Tables':>6} {'Largest change':>14}  Result"]
    for item in comparisons:
        change = f"{item.change:.2%}" if np.isfinite(item.change) else "layout"
        result = item.difference or "reproduced"
        if item.change > TOLERANCE:
            result += f" in {item.table}"
        lines.append(f"{item.notebook:34} {item.n_tables:6} {change:>14}  {result}")
    n_same = sum(not item.difference for item in comparisons)
    lines.append(
        f"{n_same} of {len(comparisons)} reproduced the committed results. A number counts as the"
        f" same if it moved by at most {TOLERANCE:.1%} of its column's range."
    )
    return "\n".join(lines)


def _largest_change(committed: Path, new: Path) -> float:
    """The largest move of a number; infinite if the rows, columns, labels or gaps differ."""
    if committed.read_bytes() == new.read_bytes():
        return 0.0
    try:
        before, after = pd.read_csv(committed), pd.read_csv(new)
    except ValueError:
        return np.inf
    numeric = list(before.select_dtypes("number"))
    if before.shape != after.shape or numeric != list(after.select_dtypes("number")):
        return np.inf
    if not before.drop(columns=numeric).equals(after.drop(columns=numeric)):
        return np.inf
    before, after = (table[numeric].replace([-np.inf, np.inf], np.nan) for table in (before, after))
    if not before.isna().equals(after.isna()):
        return np.inf

    size = before.abs().max()
    floor = np.maximum(_SMALLEST_RELATIVE_RANGE * size, _SMALLEST_RANGE)
    column_range = np.maximum(before.max() - before.min(), floor)
    changes = (after - before).abs() / column_range
    return float(np.max(changes.fillna(0).to_numpy(), initial=0))


def _verdicts(record: dict[str, Any]) -> set[tuple[str, str]]:
    return {(claim["claim"], claim["verdict"]) for claim in record["claims"]}


def _answers_hold(new: dict[str, str], committed: dict[str, str]) -> bool:
    """Whether the committed answers accept this run's solutions."""
    try:
        return all(
            Answer.decode(committed[name]).accepts(Answer.decode(text).value)
            for name, text in new.items()
        )
    except (KeyError, WrongKindError):
        return False


def _wording(notebook: Path) -> str:
    """The text of a notebook's outputs without its numbers, which include timings."""
    texts = []
    for cell in json.loads(notebook.read_bytes())["cells"]:
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            texts += [output.get("text", ""), data.get("text/markdown", data.get("text/plain", ""))]
    return _NUMBER_OR_SPACE.sub("", "".join("".join(text) for text in texts))
