"""Moving finished runs' figures, notebooks, claims and data into place, with a manifest."""

import json
import platform
import shutil
import subprocess
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from hybriduq.compendium.execution import EXECUTED, Job
from hybriduq.tables import write_table

MANIFEST_FORMAT = 1
CLAIM_COLUMNS = ["paper", "claim", "published", "ours", "verdict"]
_PACKAGES = (
    *("hybriduq", "numpy", "scipy", "torch", "torchdiffeq", "scikit-learn", "pandas"),
    *("matplotlib", "chemicals", "optuna", "papermill"),
)


def provenance(root: Path) -> dict[str, Any]:
    """The commit, marked ``-dirty`` if the checkout differs from it, and the packages' versions."""
    commit = None
    if shutil.which("git") and (root / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()
    versions = {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
    return {"commit": commit, "versions": versions}


def publish_figures(jobs: Sequence[Job], target: Path, origin: dict[str, Any]) -> None:
    """Write ``target/figures``, with the claims of every notebook that has been run there."""
    entries = publish(jobs, target, "figures", origin)
    claims = [claim for entry in entries.values() for claim in entry["claims"]]
    write_table(pd.DataFrame(claims, columns=CLAIM_COLUMNS), target / "figures" / "claims.csv")


def publish(
    jobs: Sequence[Job], target: Path, folder: str, origin: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """Copy what the jobs wrote under ``folder`` to ``target``; return the manifest's entries.

    A file that a notebook no longer writes is removed, unless the notebook skipped part of its
    work: then its earlier files and claims stay.
    """
    home = target / folder
    home.mkdir(parents=True, exist_ok=True)
    manifest = home / "manifest.json"
    entries = json.loads(manifest.read_bytes())["notebooks"] if manifest.exists() else {}
    stale: set[str] = set()
    for job in jobs:
        record, written = job.record(), job.folder / folder
        files = {path.relative_to(written).as_posix() for path in written.rglob("*.*")}
        if files:
            shutil.copytree(written, home, dirs_exist_ok=True)
        before = entries.get(job.notebook.name, {"files": [], "claims": []})
        claims = record["claims"] if folder == "figures" else []
        if record["skipped"]:
            files.update(before["files"])
            claims = list({claim["claim"]: claim for claim in before["claims"] + claims}.values())
        stale.update(before["files"])
        entries[job.notebook.name] = origin | {
            "parameters": job.notebook.defaults | job.parameters,
            "skipped": record["skipped"],
            "files": sorted(files),
            "claims": claims,
        }
    for name in stale.difference(*(entry["files"] for entry in entries.values())):
        (home / name).unlink(missing_ok=True)
    entries = dict(sorted(entries.items()))
    text = json.dumps({"format": MANIFEST_FORMAT, "notebooks": entries}, indent=1)
    manifest.write_text(text + "\n", encoding="utf-8")
    return entries


def publish_notebook(job: Job, target: Path) -> None:
    """Move the executed notebook to ``target/notebooks``."""
    (target / "notebooks").mkdir(exist_ok=True)
    shutil.move(job.folder / EXECUTED, target / "notebooks" / job.notebook.path.name)
