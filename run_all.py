"""Run the notebooks and regenerate their figures.

A run with the default parameters, in which every notebook succeeds, is compared with the committed
results, and replaces those that it did not reproduce. Any other run keeps its results in a new
folder under build/.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from hybriduq.compendium import catalogue, comparison, execution, publication
from hybriduq.compendium.catalogue import Notebook, UsageError
from hybriduq.compendium.execution import Job

ROOT = Path(__file__).resolve().parent


def make_parser() -> argparse.ArgumentParser:
    """Describe the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="notebooks by name or number, such as 1_5 or 2 (default: all)")
    add("--list", action="store_true", help="show the notebooks and their parameters")
    add(
        "-p",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        dest="parameters",
        help="set a parameter in each selected notebook that has it",
    )
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 4), help="notebooks at a time")
    add("--smoke", action="store_true", help="a quick run, on smaller parameters")
    add("--studies", action="store_true", help="recompute the slow studies and simulated data")
    add("--replace", action="store_true", help="replace even the results that were reproduced")
    add("--timeout", type=float, default=7200, help="seconds allowed for each notebook")
    return parser


def plan(notebooks: Sequence[Notebook], options: argparse.Namespace) -> tuple[list[Job], Path]:
    """Give each notebook its parameters, and a place in the run's new folder."""
    typed = catalogue.overrides(notebooks, dict(options.parameters))
    kind = "smoke" if options.smoke else "custom" if options.parameters else "run"
    (ROOT / "build").mkdir(exist_ok=True)
    prefix = time.strftime(f"{kind}-%Y%m%d-%H%M%S-")
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=ROOT / "build"))
    study = {"study": True} if options.studies else {}
    jobs = [
        Job(
            notebook,
            (notebook.smoke if options.smoke else {}) | study | typed[notebook.name],
            folder / "work" / notebook.name,
            is_smoke=options.smoke,
        )
        for notebook in notebooks
    ]
    return jobs, folder


def execute(jobs: Sequence[Job], options: argparse.Namespace) -> None:
    """Run the jobs, with a line for each as it ends."""
    print(f"Running {len(jobs)} notebook(s), {options.jobs} at a time", flush=True)
    with closing(execution.run(jobs, options.jobs, options.timeout)) as ended:
        for count, job in enumerate(ended, start=1):
            state = "FAILED" if job.failure else "ok"
            line = f"[{count:2}/{len(jobs)}] {job.notebook.name:34} {state:6} {job.seconds:5.0f} s"
            print(line, flush=True)
            for reason in [] if job.failure else job.record()["skipped"]:
                print(f"        skipped: {reason}", flush=True)


def keep(jobs: Sequence[Job], folder: Path, origin: dict[str, Any]) -> None:
    """Gather what the successful jobs wrote in the run's own folder."""
    done = [job for job in jobs if not job.failure]
    publication.publish_figures(done, folder, origin)
    if writers := [job for job in done if (job.folder / "data").exists()]:
        publication.publish(writers, folder, "data", origin)
    for job in done:
        publication.publish_notebook(job, folder)
        shutil.rmtree(job.folder)
    print(f"The committed files are unchanged. This run's results are in {folder}")


def commit(jobs: Sequence[Job], origin: dict[str, Any], options: argparse.Namespace) -> None:
    """Say which jobs reproduced the committed results, and replace those of the others."""
    home = ROOT / ("data" if options.studies else "figures")
    entries = publication.read_manifest(home)
    outcomes = [comparison.compare(job, home, entries.get(job.notebook.name, {})) for job in jobs]
    print(f"\n{comparison.report(outcomes)}")
    pairs = zip(jobs, outcomes, strict=True)
    changed = [job for job, outcome in pairs if outcome.difference or options.replace]
    if options.studies:
        publication.publish(changed, ROOT, "data", origin)
    else:
        publication.publish_figures(changed, ROOT, origin)
        for job in changed:
            # A notebook that skipped work would lose the outputs that it was committed with.
            if not job.record()["skipped"]:
                publication.publish_notebook(job, ROOT)
    if not changed:
        print("The committed files are unchanged.")
    elif options.studies:
        print(f"Updated data/ from {len(changed)} notebook(s). Run again without --studies.")
    else:
        print(f"Updated figures/ and notebooks/ from {len(changed)} notebook(s).")


def main() -> int:
    """Run the command line, and return the exit status."""
    parser = make_parser()
    options = parser.parse_intermixed_args()
    try:
        if options.jobs < 1:
            raise UsageError(f"--jobs must be at least 1, not {options.jobs}.")
        notebooks = catalogue.select(ROOT / "notebooks", options.names)
        if options.studies:
            notebooks = [notebook for notebook in notebooks if "study" in notebook.defaults]
            if not notebooks:
                raise UsageError("None of the selected notebooks has a study.")
        if options.list:
            for notebook in notebooks:
                values = ", ".join(f"{name}={value!r}" for name, value in notebook.defaults.items())
                print(f"{notebook.name:34} {notebook.title}\n    {values}")
            return 0
        if not (options.smoke or options.parameters):  # fail now, and not after the run
            publication.read_manifest(ROOT / ("data" if options.studies else "figures"))
        jobs, folder = plan(notebooks, options)
    except UsageError as error:
        parser.error(str(error))

    origin, began = publication.provenance(ROOT), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        execute(jobs, options)
    except KeyboardInterrupt:
        print(f"\nInterrupted. The committed files are unchanged; partial results are in {folder}")
        return 130
    for number in (signal.SIGINT, signal.SIGTERM):  # never leave half of the files replaced
        signal.signal(number, signal.SIG_IGN)

    for job in jobs:
        path = job.notebook.path
        if not job.failure and (not path.exists() or path.read_bytes() != job.notebook.content):
            job.failure = "it was edited during the run, so its outputs are out of date"
    failed = [job for job in jobs if job.failure]
    for job in failed:
        print(f"\n{job.notebook.name} failed: {job.failure}\n", file=sys.stderr)
    seconds = time.monotonic() - began
    print(f"{len(jobs) - len(failed)} succeeded and {len(failed)} failed in {seconds:.0f} s.")
    if failed or options.smoke or options.parameters:
        keep(jobs, folder, origin)
    else:
        commit(jobs, origin, options)
        shutil.rmtree(folder)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
