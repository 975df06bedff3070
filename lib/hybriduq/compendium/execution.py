"""Running notebooks through papermill, each in a process of its own."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybriduq.compendium.catalogue import Notebook
from hybriduq.compendium.layout import (
    CALLER_VARIABLE,
    DEFAULTS_VARIABLE,
    DRAFT_VARIABLE,
    OUTPUT_VARIABLE,
    RECORD,
)

EXECUTED, _SOURCE, _LOG, _FAILURE = "executed.ipynb", "source.ipynb", "log.txt", "failure.txt"

#: The longest folder, in bytes, for a kernel's sockets. Their paths may have about 100 in all.
_LONGEST_SOCKET_FOLDER = 70

_ENVIRONMENT = {
    # One thread a notebook: the figures then do not depend on --jobs or on the number of cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "JUPYTER_PREFER_ENV_PATH": "1",
    "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    "TQDM_DISABLE": "1",
}

#: Each kernel runs this first. The libraries make a great many objects, which Python would
#: search for garbage many times while they load, and again at the exit: over a second in all.
_LESS_COLLECTING = (
    "import atexit, gc; gc.set_threshold(50_000); atexit.register(gc.freeze); del atexit, gc"
)


@dataclass
class Job:
    """One notebook's run: the parameters that replace its defaults, and where it writes."""

    notebook: Notebook
    parameters: dict[str, Any]
    folder: Path
    is_smoke: bool = False
    seconds: float = 0.0
    failure: str = ""

    def record(self) -> dict[str, Any]:
        """The finished notebook's claims, its exercises' answers, and what it skipped."""
        return json.loads((self.folder / RECORD).read_text(encoding="utf-8"))

    def files(self, folder: str) -> set[str]:
        """The names of the files that the notebook wrote under ``figures`` or ``data``."""
        written = self.folder / folder
        paths = filter(Path.is_file, written.rglob("*"))
        return {path.relative_to(written).as_posix() for path in paths}


def run(jobs: Sequence[Job], workers: int, timeout: float) -> Generator[Job, None, None]:
    """Run up to ``workers`` jobs at a time and yield each as it ends. A failure stops no other."""
    waiting = list(jobs)
    running: list[tuple[Job, subprocess.Popen[bytes], float]] = []
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                running.append((waiting[0], _start(waiting.pop(0)), time.monotonic()))
            time.sleep(0.05)
            for entry in list(running):
                job, process, began = entry
                job.seconds = time.monotonic() - began
                if process.poll() is not None:
                    job.failure = _diagnose(job, process.returncode)
                elif job.seconds > timeout:
                    job.failure = f"still running after {timeout:g} s; --timeout allows more"
                    _stop(process)
                else:
                    continue
                running.remove(entry)
                yield job
    finally:
        for _, process, _ in running:
            _stop(process)


def _start(job: Job) -> subprocess.Popen[bytes]:
    job.folder.mkdir(parents=True)
    (job.folder / _SOURCE).write_bytes(job.notebook.content)
    folders = {OUTPUT_VARIABLE: str(job.folder), CALLER_VARIABLE: str(Path.cwd())}
    flags = {
        DEFAULTS_VARIABLE: "" if job.parameters else "1",
        DRAFT_VARIABLE: "1" if job.is_smoke else "",
    }
    arguments = [str(job.notebook.path.parent), json.dumps(job.parameters)]
    with (job.folder / _LOG).open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-m", __name__, *arguments],
            cwd=job.folder,
            env=os.environ | _ENVIRONMENT | folders | flags,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()  # the kernel watches its parent, and follows
    process.wait()


def _diagnose(job: Job, status: int) -> str:
    """Say why an ended job failed, or nothing if it did not."""
    if (job.folder / _FAILURE).exists():
        return (job.folder / _FAILURE).read_text(encoding="utf-8")
    if status:
        log = job.folder / _LOG
        last_line = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
        return f"its process ended with status {status}; see {log}\n{last_line}".strip()
    if not (job.folder / RECORD).exists():
        return "it ended before chapter.close()"
    return ""


def _execute(working_directory: str, parameters: dict[str, Any]) -> None:
    """Run the notebook in the current folder, and write down the cause if it fails."""
    import nbformat
    import papermill
    from nbclient.exceptions import DeadKernelError
    from traitlets.config import Config

    logging.disable(logging.WARNING)
    config = Config()
    started: list[str] = []  # the source of each code cell that has begun
    is_posix = os.name == "posix"
    is_too_long = is_posix and len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_FOLDER
    with tempfile.TemporaryDirectory(dir="/tmp" if is_too_long else None) as sockets:
        if is_posix:  # kernels that start together can pick the same TCP port
            config.KernelManager.transport = "ipc"
            config.KernelManager.ip = str(Path(sockets, "kernel"))
        try:
            node = papermill.execute_notebook(
                _SOURCE,
                EXECUTED,
                parameters,
                kernel_name="python3",
                cwd=working_directory,
                progress_bar=False,
                request_save_on_cell_execute=False,
                on_cell_execute=lambda cell, cell_index: started.append(cell.source),
                extra_arguments=[f"--IPKernelApp.exec_lines={_LESS_COLLECTING}"],
                config=config,
                coalesce_streams=True,
                store_widget_state=False,
                start_timeout=300,
            )
            nbformat.write(_without_timings(node), EXECUTED)
            return
        except papermill.PapermillExecutionError as error:
            cause = f"{error.ename}: {error.evalue}"
        except DeadKernelError:
            cause = "the kernel died, as it does when memory runs out"
    first_line = started[-1].partition("\n")[0]
    Path(_FAILURE).write_text(f"cell {len(started)} ({first_line}): {cause}", encoding="utf-8")


def _without_timings(node: Any) -> Any:
    """Remove what would differ between two runs of the same notebook."""
    node.metadata.pop("papermill", None)
    node.metadata["language_info"] = {"name": "python", "pygments_lexer": "ipython3"}
    for cell in node.cells:
        for key in ("papermill", "execution"):
            cell.metadata.pop(key, None)
        if not cell.metadata.get("tags"):
            cell.metadata.pop("tags", None)
    return node


if __name__ == "__main__":
    # nbformat's validator loads this optional URL grammar if it can. That takes over two seconds,
    # and notebooks are validated without it.
    sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]
    _execute(sys.argv[1], json.loads(sys.argv[2]))
