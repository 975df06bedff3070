"""The result of a store, without a new run.

A method that is told its stored runs again usually retraces its steps. On another processor it may
not: a network trains a little differently, or an error falls on the other side of ``tol``, and
other runs are proposed. So a store notes that its analysis has finished. Sampling's result is kept
with that note, and a surrogate is fitted anew to all stored runs.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hybriduq.threads import single_threaded
from hybriduq.uncertainty._surrogate.table_fit import refitted, table_estimate
from hybriduq.uncertainty.distribution import Distribution, stored
from hybriduq.uncertainty.failures import FailureLog
from hybriduq.uncertainty.method import Estimate, KnownBounds, Runs, Share
from hybriduq.uncertainty.piles import Piles
from hybriduq.uncertainty.result import Result, conclude
from hybriduq.uncertainty.runs.calls import Layout
from hybriduq.uncertainty.runs.recall import Recall
from hybriduq.uncertainty.runs.released import released_estimate
from hybriduq.uncertainty.runs.store import Store
from hybriduq.uncertainty.statistics import Decomposition, Statistics

#: The sampled output values that are kept for quantiles, and the fewest points of a sequence.
KEPT_VALUES, LEAST_POINTS = 2**16, 16

#: Starts an `Analysis` afresh. It takes ``max_runs=`` in place of the user's.
Begin = Callable[..., Any]


def note_finished(analysis: Any, store: Store) -> None:
    """Note that an `Analysis` has finished. That holds until an option or a result changes."""
    if analysis.fixes_count or _is_finished(analysis, store):  # a fixed design is always retraced
        return
    estimate = analysis.estimate
    note = {"n_runs": analysis.n_runs, "n_blind": estimate.n_blind, "failed": estimate.failed}
    if estimate.distribution.may_have_gaps:  # and so comes from sampling
        note["sampled"] = _as_fact(estimate)
    store.note(result=note, finished=analysis.settings)


def stored_result(begin: Begin, store: Store, n_check_runs: int) -> Result | None:
    """Return the result of a store that is finished under these options, or else None."""
    analysis = begin()
    if _is_finished(analysis, store) and Recall(store).replay(analysis) is None:
        return analysis.result(store.layout, n_check_runs)
    return result_without_replay(analysis, store, n_check_runs, analysis.unseen is None)


@single_threaded()
def result_without_replay(
    analysis: Any, store: Store, n_check_runs: int, may_be_released: bool
) -> Result | None:
    """Return the result of a finished store whose runs do not answer today's proposals."""
    if _is_finished(analysis, store):
        note, runs = store.fact("result"), store.settled()
        estimate = _from_fact(note["sampled"]) if "sampled" in note else refitted(store.space, runs)
        estimate = replace(estimate, n_blind=note["n_blind"], failed=Share(*note["failed"]))
        return _result(analysis, store, estimate, runs, note["n_runs"], n_check_runs)
    if may_be_released and (found := released_estimate(analysis, store, n_check_runs)):
        runs = store.settled()
        return _result(analysis, store, found, runs, len(runs.y), n_check_runs)
    return None


@single_threaded()
def result_so_far(begin: Begin, store: Store) -> Result | None:
    """Return the result of all runs so far, if there are enough."""
    analysis = begin()
    if analysis.fixes_count or store.layout is None:
        return None
    runs = store.settled()
    try:
        if analysis.method == "qmc":
            shorter = begin(max_runs=len(runs.y))
            if Recall(store).replay(shorter) is None:
                return shorter.result(store.layout, 0)
        return _result(analysis, store, table_estimate(store.space, runs), runs, len(runs.y), 0)
    except ValueError:  # too few runs
        return None


def _is_finished(analysis: Any, store: Store) -> bool:
    return store.fact("finished") == analysis.settings


def _result(
    analysis: Any, store: Store, estimate: Estimate, runs: Runs, n_runs: int, n_check_runs: int
) -> Result:
    log = FailureLog(store.space)
    log.add(runs)
    layout, n_runs = store.layout or Layout({}), n_runs + n_check_runs
    return conclude(estimate, log, layout, analysis.method, analysis.tol, n_runs, n_check_runs)


def _as_fact(sampled: Estimate) -> dict[str, Any]:
    """Return the numbers of a sampled estimate as a store notes them."""
    assert sampled.distribution is not None
    samples = list(sampled.distribution.samples(slice(None)))
    n = max(KEPT_VALUES // sum(y[:, 0].size for y in samples), LEAST_POINTS)
    return {
        "decomposition": sampled.decomposition,
        "second": sampled.second,
        "bounds": sampled.box.bounds,
        "narrowing": sampled.box.narrowing,
        "constant": sampled.constant,
        "error": sampled.error,
        "noise": sampled.noise,
        "samples": [y[:, :n] for y in samples],
        "misfit": sampled.distribution.misfit,
        "piles": list(sampled.distribution.piles.items()),
    }


def _from_fact(kept: dict[str, Any]) -> Estimate:
    """Undo `_as_fact`."""
    found, m = Decomposition(*map(np.array, kept["decomposition"])), len(kept["constant"])
    lower, upper = (Statistics(*map(np.array, side)) for side in kept["bounds"])
    samples = partial(stored, [np.array(y) for y in kept["samples"]])
    piles = {output: Piles(*map(np.array, fields)) for output, fields in kept["piles"]}
    return Estimate(
        decomposition=found._replace(by_interval=found.by_interval.reshape(-1, m)),
        second=np.array(kept["second"]),
        box=KnownBounds((lower, upper), np.reshape(kept["narrowing"], (-1, m))),
        constant=np.array(kept["constant"]),
        error=kept["error"],
        n_blind=0,
        distribution=Distribution(
            samples, np.array(kept["misfit"]), may_have_gaps=True, piles=piles
        ),
        noise=np.array(kept["noise"]),
    )
