"""Where a call of the model is made: in this process, on joblib's workers, or on a Dask cluster.

Python cannot stop a function that hangs, or survive one that crashes. So a call that has a time
limit is *isolated*: it is made in a child process, which can be killed and replaced without harm to
any other run. Once a worker has crashed, all further calls are isolated too.
"""

import contextlib
import itertools
import multiprocessing
import queue
import traceback
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import cloudpickle
import joblib
import numpy as np
from joblib.externals import loky

from hybriduq.checks import check_n_jobs
from hybriduq.uncertainty.runs.calls import Call, CallOutcome

#: Seconds for which an idle child process waits for another call, before it ends.
IDLE_SECONDS = 10
#: A Dask cluster is looked at after each silence of the first length, in seconds. It is given up
#: if it then stays without any worker for the second.
SILENCE_SECONDS, NO_WORKER_SECONDS = 5, 120

_CRASHED = "crashed its process"
_idle_children: queue.SimpleQueue[loky.ProcessPoolExecutor] = queue.SimpleQueue()

Outcomes = Generator[CallOutcome, None, None]


class Workers:
    """Makes calls of ``model``, on the joblib backend that is active.

    ``n_jobs`` and ``timeout`` are those of `analyze`. ``bundle`` lets joblib send quick calls
    together. They then come back together, so a kill would lose the finished ones.
    """

    def __init__(
        self, model: Callable[..., Any], n_jobs: int, timeout: float | None, bundle: bool
    ) -> None:
        check_n_jobs(n_jobs)
        if timeout is not None and not (isinstance(timeout, Real) and 0 < timeout < np.inf):
            raise ValueError(f"timeout is a positive number of seconds, or None, not {timeout!r}.")
        self.n_jobs, self.timeout, self.bundle = n_jobs, timeout, bundle
        self._isolate = timeout is not None
        self._backend, _ = joblib.parallel.get_active_backend()
        self._on_cluster = type(self._backend).__name__.startswith("Dask")
        self._here = n_jobs == 1 and not (self._isolate or self._on_cluster)

        on_threads = getattr(self._backend, "uses_threads", False) and not self._isolate
        if not (self._here or on_threads):
            try:
                cloudpickle.dumps(model)
            except Exception as error:
                raise TypeError(
                    f"The model cannot be sent to workers ({error}). Open files and connections"
                    " inside the model, or pass n_jobs=1 and no timeout."
                ) from error

    def map(self, calls: list[Call]) -> Outcomes:
        """Yield the outcome of each call as soon as it is ready."""
        if self._here:
            return (call() for call in calls)
        return self._on_dask(calls) if self._on_cluster else self._on_joblib(calls)

    def _on_joblib(self, calls: Iterable[Call]) -> Outcomes:
        unanswered = {call.rows[0]: call for call in calls}
        make = partial(_isolated, timeout=self.timeout) if self._isolate else _portable
        tasks = [joblib.delayed(make)(call) for call in unanswered.values()]
        size = "auto" if self.bundle and not self._isolate else 1
        parallel = joblib.Parallel(self.n_jobs, return_as="generator_unordered", batch_size=size)
        try:
            with warnings.catch_warnings():
                # An error ends the work early, and joblib would warn of the calls that are left.
                warnings.filterwarnings("ignore", r"\d+ tasks ", UserWarning)
                with contextlib.closing(parallel(tasks)) as outcomes:
                    for outcome in outcomes:
                        del unanswered[outcome.rows[0]]
                        yield outcome
        except BrokenExecutor:
            if self._isolate:
                raise
            self._isolate = True  # joblib cannot tell which call crashed
            yield from self._on_joblib(unanswered.values())

    def _on_dask(self, calls: Iterable[Call]) -> Outcomes:
        """Keep ``n_jobs`` calls under way. joblib itself would fill the whole cluster."""
        import distributed

        client, options = self._backend.client, self._backend.submit_kwargs
        at_once = self.n_jobs if self.n_jobs > 0 else self._backend.effective_n_jobs(self.n_jobs)
        waiting, running = iter(calls), set[Any]()
        try:
            while True:
                for call in itertools.islice(waiting, at_once - len(running)):
                    key = f"model-{uuid.uuid4().hex}"
                    task = partial(_dask_task, call, key, self._isolate, self.timeout)
                    running.add(client.submit(task, key=key, **options))
                if not running:
                    return
                try:
                    with self._backend.retrieval_context():
                        done, running = distributed.wait(
                            running, SILENCE_SECONDS, "FIRST_COMPLETED"
                        )
                except TimeoutError:
                    client.wait_for_workers(1, NO_WORKER_SECONDS)
                    continue
                for future in done:
                    outcome = future.result()
                    self._isolate |= outcome.reason == _CRASHED
                    yield outcome
        finally:
            client.cancel(list(running))


def _portable(call: Call) -> CallOutcome:
    """Make a call on a worker. Not every exception survives the way back, but its text does."""
    outcome = call()
    if outcome.error is None:
        return outcome
    return replace(outcome, error=RuntimeError("".join(traceback.format_exception(outcome.error))))


def _dask_task(call: Call, key: str, isolate: bool, timeout: float | None) -> CallOutcome:
    """Make a call on a Dask worker. Dask starts it again if the worker dies: then isolate it."""
    import distributed

    begun = distributed.Event(key)
    try:
        if isolate or begun.is_set():
            multiprocessing.current_process().daemon = False  # a daemon may have no children
            return _isolated(call, timeout)
        begun.set()
        return _portable(call)
    finally:
        begun.clear()


def _isolated(call: Call, timeout: float | None) -> CallOutcome:
    """Make a call in a child process, and kill that and its own children if the time runs out."""
    try:
        child = _idle_children.get_nowait()
    except queue.Empty:
        child = loky.ProcessPoolExecutor(max_workers=1, timeout=IDLE_SECONDS)
    with contextlib.ExitStack() as unless_finished:
        unless_finished.callback(child.shutdown, kill_workers=True)
        # Starting the process and importing the model's modules do not count as the run's time.
        child.submit(callable, call).result()
        try:
            outcome = child.submit(_portable, call).result(timeout)
        except TimeoutError:
            return CallOutcome(call.rows, reason=f"took longer than timeout={timeout:g} s")
        except BrokenExecutor:
            return CallOutcome(call.rows, reason=_CRASHED)
        unless_finished.pop_all()
    _idle_children.put(child)
    return outcome
