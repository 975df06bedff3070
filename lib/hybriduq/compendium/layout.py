"""Where a compendium keeps its files, and how the runner tells a notebook where to write."""

from pathlib import Path

#: Environment variables that ``run_all.py`` sets: the notebook's output folder, and the folder
#: that the command was typed in.
OUTPUT_VARIABLE, CALLER_VARIABLE = "HYBRIDUQ_OUTPUT", "HYBRIDUQ_CALLER"
#: This one is "1" if the run keeps every default parameter, and otherwise empty.
DEFAULTS_VARIABLE = "HYBRIDUQ_DEFAULTS"
#: This one is "1" in a smoke run, whose figures are drafts, and otherwise empty.
DRAFT_VARIABLE = "HYBRIDUQ_DRAFT"

#: The file in the output folder that holds a finished notebook's claims and answers.
RECORD = "record.json"


def find_root(start: Path) -> Path:
    """Return the nearest folder at or above ``start`` with ``notebooks/`` and ``data/`` in it.

    A notebook that was copied out of the compendium gets its own folder.
    """
    for folder in (start, *start.parents):
        if (folder / "notebooks").is_dir() and (folder / "data").is_dir():
            return folder
    return start
