"""Answering proposals by running a user's model, with checks, a store and a progress bar."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from hybriduq.threads import single_threaded
from hybriduq.uncertainty.method import Proposal, Runs
from hybriduq.uncertainty.runs.batches import PILOT, Batches
from hybriduq.uncertainty.runs.calls import SCALAR_REMEDY, CallOutcome, Layout, check_signature
from hybriduq.uncertainty.runs.fingerprint import fingerprint
from hybriduq.uncertainty.runs.ledger import Ledger, attach_good_runs, failure_report
from hybriduq.uncertainty.runs.recall import Recall
from hybriduq.uncertainty.runs.repeatability import Repeats, Unmoved
from hybriduq.uncertainty.runs.store import Store
from hybriduq.uncertainty.runs.workers import Workers
from hybriduq.uncertainty.space import Space

#: Failed runs that end in an error are searched for by halving at most this many batches.
MOST_HALVED = 1_000
#: The most values of earlier requests that are kept in memory, for an error to hand over.
KEPT_VALUES = 10_000_000
#: The stored runs among which two are chosen to be repeated.
COMPARED_RUNS = 256
#: After an edit of the model, this share of the stored runs is repeated, within these limits. 300
#: find an edit that changes one run in a hundred.
SHARE_AFTER_EDIT, REPEATS_AFTER_EDIT = 0.1, (16, 300)
#: A stored run may differ by this many times the jitter that the model showed when it was stored,
#: but always by the least share of the tolerance, and never by more than all of it.
JITTER_MARGIN, LEAST_SHARE = 1e3, 1e-3
#: A repeat that differs by this share of the tolerance may show noise; twins will tell.
NOTICEABLE_JITTER = 3e-3
#: Seconds before the progress bar appears.
PATIENCE = 3.0


def usual_check_runs(vectorized: bool) -> int:
    """Return how many runs the check repeats of a sound model."""
    return 2 if vectorized else 1


def skips_failed(failed: str) -> bool:
    """Check the option ``failed``, and return whether it asks to go on without failed runs."""
    if failed not in ("raise", "skip"):
        raise ValueError(f"failed must be 'raise' or 'skip'; got {failed!r}.")
    return failed == "skip"


class Runner:
    """Turns rows of input values (n, d) into rows of outputs (n, m). Use it in a ``with`` block.

    The columns are the inputs of ``space``. The other arguments are those of `analyze`.

    A failed run raises `FailedRunsError`. With ``failed="skip"`` its outputs are NaN instead,
    unless the first runs all fail. The checks keep within ``max_runs`` if they can. With
    ``level_unmoved``, an output that shows nothing but a solver's error comes back as a constant.

    Attributes
    ----------
    n_check_runs
        The runs that were repeated as a check. A resumed call counts those of the first call.
    noisy
        Whether those repeats gave other outputs.
    failures
        What each skipped run did.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        space: Space,
        *,
        vectorized: bool = True,
        n_jobs: int = 1,
        timeout: float | None = None,
        failed: str = "raise",
        max_runs: int | None = None,
        store: str | os.PathLike[str] | None = None,
        model_id: str | None = None,
        progress: bool = True,
        level_unmoved: bool = True,
    ) -> None:
        check_signature(model, space.names)
        self.space, self.vectorized, self._skip = space, vectorized, skips_failed(failed)
        workers = Workers(model, n_jobs, timeout, bundle=store is None)
        self._batches = Batches(model, space, vectorized, workers)
        self.n_check_runs, self.noisy = 0, False
        self.failures: list[str] = []
        self._n_answered = self._n_rounds = 0
        self._ledgers: list[Ledger] = []
        self._solver_tolerance = getattr(model, "solver_tolerance", 0.0)
        self._unmoved, self._level_unmoved = Unmoved([], [], []), level_unmoved
        self._checked, self._max_runs, self._n_charged = False, max_runs or np.inf, 0

        self.store: Store | None = None
        with contextlib.ExitStack() as resources:
            if store is not None:
                self.store = Store(store, space, model_id)
                resources.callback(self.store.close)
                self._fingerprint = fingerprint(model)
                self._check_store(self.store)
                self._recall = Recall(self.store)
            # Left unset, `disable` follows the TQDM_DISABLE variable.
            silence: dict[str, Any] = {} if progress else {"disable": True}
            self._bar = tqdm(total=0, unit="run", delay=PATIENCE, miniters=1, **silence)
            resources.callback(self._bar.close)
            self._resources = resources.pop_all()

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._resources:
            if self.store and error is None:
                self.store.note(fingerprint=sorted(self._fingerprint))
        if isinstance(error, KeyboardInterrupt) and self._ledgers:
            n_good = attach_good_runs(error, self._ledgers, self.space, self._batches.layout)
            resume = "The same call resumes" if self.store else "With store=, a call would resume"
            error.add_note(
                f"{n_good} finished runs are kept in this exception's `inputs` and `outputs`. In a"
                f" notebook, the exception is `sys.last_value`. {resume} from them."
            )

    @property
    def layout(self) -> Layout:
        """The shapes and the round-off of the outputs, once a run has shown them."""
        return self._batches.layout or Layout({})

    @property
    def n_runs(self) -> int:
        """The runs so far, with the checks and those read from the store."""
        return self._n_answered + self.n_check_runs

    def show_error(self, error: float, tol: float) -> None:
        """Put the error so far on the progress bar, whose total is only that of the round."""
        if not np.isnan(error):
            self._bar.set_postfix_str(f"error {error:.2g}, tol {tol:g}", refresh=False)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return the outputs (n, m) of the runs ``x`` (n, d)."""
        return self.answer(Proposal(x)).y

    def answer(self, proposal: Proposal) -> Runs:
        """Return the runs that a method proposes, from the store or else from the model."""
        if self.store:
            ledger = self._recall.ledger(proposal)
            if not self._skip:
                ledger.reasons.clear()  # the model may have been mended
        else:
            ledger = Ledger(np.array(proposal.x, dtype=float), proposal.exchangeable)
        self._ledgers.append(ledger)

        new = ledger.open_rows
        if len(new):
            self._run(ledger, new)
        if ledger.reasons and (not self._skip or self._never_worked(ledger)):
            report = failure_report(self._ledgers, self.space, self.layout, bool(self.store))
            raise report from ledger.cause
        good = new[ledger.done[new]]
        if not self._checked and len(good) > 1:
            allowed = self._max_runs - self._n_answered - len(ledger.x)
            self._check_model(ledger.x[good], ledger.y[good], allowed)

        self.failures += ledger.failures
        self._n_answered += len(ledger.x)
        y = ledger.outputs(sum(self.layout.sizes))
        if self._level_unmoved:
            y = self._unmoved.levelled(y)
        if self._n_answered * (len(self.space.names) + y.shape[1]) > KEPT_VALUES:
            self._ledgers.pop()
        n_extra = self._n_extra_checks - self._n_charged
        self._n_charged += n_extra
        return Runs(ledger.x, y, self.layout.resolution, self.noisy, ledger.failures, n_extra)

    @property
    def _n_extra_checks(self) -> int:
        return max(self.n_check_runs - usual_check_runs(self.vectorized), 0)

    def _never_worked(self, ledger: Ledger) -> bool:
        return not (self._n_answered or ledger.y.size)

    @single_threaded(False)
    def _run(self, ledger: Ledger, rows: np.ndarray) -> None:
        """Make runs, until all are settled or an error is certain and more would be a waste."""
        if self.store and not self._n_rounds:
            # If this call breaks off, the model may need mending, which must cost no repeats.
            self.store.note(fingerprint=[])
        self._n_rounds += 1
        self._bar.total += len(rows)
        self._bar.set_description(f"Model runs to round {self._n_rounds}", refresh=False)
        first_rows, halved_before = rows[:PILOT].tolist(), self._batches.n_halved
        with contextlib.closing(self._batches.run(ledger.x, rows)) as outcomes:
            for outcome in outcomes:
                self._enter(ledger, outcome)
                self._bar.update(len(outcome.rows))
                if not ledger.reasons:
                    continue
                if self._never_worked(ledger) and all(row in ledger.reasons for row in first_rows):
                    return
                if not self._skip and self._batches.n_halved - halved_before > MOST_HALVED:
                    return

    def _enter(self, ledger: Ledger, outcome: CallOutcome) -> None:
        """Enter an outcome in the ledger and the store."""
        rows, y = outcome.rows, self._batches.flatten(outcome, ledger.x)
        good = np.zeros(len(rows), dtype=bool) if y is None else np.isfinite(y).all(axis=1)
        if y is not None and good.any():
            if self.store:
                if not ledger.y.size:
                    self.store.layout = self.layout
                self.store.add(ledger.x[rows[good]], y[good], ledger.exchangeable)
            ledger.finish(rows[good], y[good])
        if not good.all():
            reason = outcome.reason or "returned NaN or infinity"
            ledger.reasons.update(dict.fromkeys(rows[~good].tolist(), reason))
            ledger.cause = ledger.cause or outcome.error
            if self.store and self._skip:
                self.store.add_failed(ledger.x[rows[~good]], reason, ledger.exchangeable)

    @single_threaded(False)
    def _check_model(self, x: np.ndarray, y: np.ndarray, allowed: float) -> None:
        """Refuse a model that mixes the runs of a batch, and note whether it is noisy."""
        repeats = Repeats(
            self._batches, x, y, bool(self.store and self.store.fact("noisy")), allowed
        )
        if not self.vectorized:
            repeats.look_for_noise()
        elif difference := repeats.difference(usual_runs=usual_check_runs(True)):
            raise ValueError(
                f"The model mixes the runs of a batch: {difference} when run alone. Look for a max,"
                " sum, mean or sort over a whole input array (np.max([a, b]) should be"
                f" np.maximum(a, b)), or a loose tolerance. {SCALAR_REMEDY}"
            )

        self._checked = True
        self.noisy |= repeats.noisy or repeats.jitter > NOTICEABLE_JITTER
        if not self.n_check_runs:  # a resumed call keeps what the first call found
            self.n_check_runs = repeats.n_runs
            self._unmoved = repeats.unmoved(self._solver_tolerance)
        if self.store:
            self.store.note(unmoved=self._unmoved)
            self.store.note(jitter=repeats.jitter, noisy=repeats.noisy, differs=self.noisy)
            self.store.note(check_runs=self.n_check_runs, extra_runs=self._n_extra_checks)

    @single_threaded(False)
    def _check_store(self, store: Store) -> None:
        """Refuse a store whose runs the model does not repeat."""
        x, y = store.finished(COMPARED_RUNS)
        if not len(x):
            store.forget_failures()  # a model that never worked had some plain mistake
            return
        self._batches.layout = store.layout
        jitter = store.fact("jitter")
        limit = 1.0 if jitter is None else np.clip(JITTER_MARGIN * jitter, LEAST_SHARE, 1.0)
        noisy = bool(store.fact("noisy"))
        # A function that only wraps the model adds to the fingerprint, and takes nothing from it.
        is_edited = not self._fingerprint.issuperset(store.fact("fingerprint") or [])
        try:
            difference = Repeats(self._batches, x, y, noisy).difference(limit)
            if is_edited and not difference:
                count = int(np.clip(SHARE_AFTER_EDIT * store.n_settled()[0], *REPEATS_AFTER_EDIT))
                many = Repeats(self._batches, *store.scattered(count), noisy)
                difference = many.difference_anywhere(limit)
        except ValueError as error:  # the outputs have other names or shapes
            raise store.refusal(f"a model that has changed. {error} ") from error
        if difference:
            raise store.refusal(f"a model that has changed, or mixes runs: {difference}. ")

        self.noisy = bool(store.fact("differs"))
        self._unmoved = store.unmoved
        if len(x) > 1:
            self._checked = not self.vectorized  # a batch of new runs is still to be checked
            self.n_check_runs = store.fact("check_runs") or usual_check_runs(self.vectorized)
