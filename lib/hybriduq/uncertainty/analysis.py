"""`analyze`: from a model and its uncertain inputs to a `Result`.

An `Analysis` holds one method, which proposes runs and is told their results. The loop at the end
of `analyze` is the only place where a model is run for it.
"""

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from hybriduq.checks import check_max_runs, check_unseen
from hybriduq.threads import single_threaded
from hybriduq.uncertainty._sampling.double_loop import sample
from hybriduq.uncertainty._surrogate.explorer import LEAST_POINTS
from hybriduq.uncertainty._surrogate.table_fit import given_runs
from hybriduq.uncertainty.census import MOST_COMBINATIONS, census, combinations
from hybriduq.uncertainty.default import default_method
from hybriduq.uncertainty.failures import FailureLog
from hybriduq.uncertainty.inputs import Ensemble
from hybriduq.uncertainty.method import Estimate, Proposal, Runs
from hybriduq.uncertainty.pem import pem
from hybriduq.uncertainty.result import Result, conclude
from hybriduq.uncertainty.runs.calls import Layout
from hybriduq.uncertainty.runs.finished import note_finished, stored_result
from hybriduq.uncertainty.runs.runner import Runner, skips_failed, usual_check_runs
from hybriduq.uncertainty.screening import blind_runs
from hybriduq.uncertainty.space import Space

#: The most runs that may be asked for.
MAX_RUNS = 50_000_000


class Defaults(NamedTuple):
    """The options whose defaults depend on what a run costs."""

    unseen: float
    max_runs: int


#: A vectorised model is taken to be quick. Any other run may take minutes, or be made by hand.
QUICK_MODEL, SLOW_MODEL = Defaults(unseen=0.001, max_runs=2**23), Defaults(0.01, 5_000)


def analyze(
    model: Callable[..., Any],
    inputs: Mapping[str, Any],
    *,
    method: Literal["auto", "pem", "qmc"] = "auto",
    tol: float = 0.01,
    unseen: float | None = None,
    max_runs: int | None = None,
    rng: int | np.random.Generator | None = 0,
    vectorized: bool = True,
    n_jobs: int = 1,
    timeout: float | None = None,
    failed: Literal["raise", "skip"] = "raise",
    store: str | os.PathLike[str] | None = None,
    model_id: str | None = None,
    progress: bool = True,
) -> Result:
    """Propagate the inputs' uncertainty through a model, and find which inputs matter.

    Parameters
    ----------
    model
        Takes one keyword per input, each an array of n runs. Returns an array of shape (n, ...)
        or a dict of such arrays.
    inputs
        Maps each name to a scipy distribution, a `Choice`, a `PBox`, an interval
        ``(low, high)``, an `Ensemble` or a number. `Correlated` is such a mapping, for dependent
        inputs.
    method
        ``"auto"`` fits a surrogate, and samples what that cannot resolve. ``"pem"`` is the point
        estimate method of paper 1, which cannot know its error. ``"qmc"`` is the sampling
        reference.
    tol
        Runs are added until ``result.error <= tol``. Zero spends all of ``max_runs``.
    unseen
        How small a regime, such as a trip, must be found with 95% confidence. It takes about
        3 / unseen runs. By default 0.001, or 0.01 with ``vectorized=False``. 1 asks for no search.
    max_runs
        The most model runs, checks included. By default about eight million, or 5,000 with
        ``vectorized=False``.
    rng
        A seed or generator. The same call gives the same result.
    vectorized
        False for a model that takes the plain numbers of one run.
    n_jobs
        The most runs at once, on joblib's workers or a Dask cluster; -1 for all cores.
    timeout
        The seconds allowed for one call of the model. A run that takes longer has failed.
    failed
        A run that raises, hangs, crashes or returns NaN is a `FailedRunsError`. With ``"skip"``
        the analysis goes on without it, reports it in ``result.failures`` and widens ``error``.
    store
        A path that keeps each finished run, so that the same call resumes.
    model_id
        A version of the model, which a store must match.
    progress
        Whether long work shows a progress bar.

    Examples
    --------
    >>> from scipy import stats
    >>> result = analyze(lambda a, b: a + 2 * b, {"a": stats.norm(), "b": stats.norm()})
    >>> result.first_order.round(3)
    array([0.2, 0.8])
    """
    begin = partial(
        Analysis,
        inputs,
        method,
        tol,
        unseen,
        max_runs=max_runs,
        seed=seed_of(rng),
        failed=failed,
        reserved=usual_check_runs(vectorized),
        defaults=QUICK_MODEL if vectorized else SLOW_MODEL,
    )
    analysis = begin()
    with Runner(
        model,
        analysis.space,
        vectorized=vectorized,
        n_jobs=n_jobs,
        timeout=timeout,
        failed="skip" if analysis.skips else "raise",
        max_runs=None if analysis.fixes_count else analysis.budget,
        store=store,
        model_id=model_id,
        progress=progress,
    ) as runner:
        if runner.store and (result := stored_result(begin, runner.store, runner.n_check_runs)):
            return result
        while (proposal := analysis.proposal) is not None:
            runner.show_error(np.minimum(proposal.error, 1), tol)
            analysis.tell(runner.answer(proposal))
        if runner.store:
            note_finished(analysis, runner.store)
        return analysis.result(runner.layout, runner.n_check_runs)


class Analysis:
    """One analysis in progress. Its arguments are those of `analyze`, with `seed_of` its rng.

    ``reserved`` runs of ``max_runs`` are left to the checks of whoever runs the model. The default
    method starts from the ``given`` runs, which are no part of ``max_runs``.

    Attributes
    ----------
    proposal
        The runs that are wanted next, or None once `result` is ready.
    estimate
        What the method found, from then on.
    n_runs
        The runs given and told so far.
    budget
        The most runs: ``max_runs`` or its default.
    fixes_count
        Whether the number of runs is known in advance, so that checks are counted apart.
    skips
        Whether failed runs may be told. The PEM needs every one of its points.
    settings
        Every option that the runs depend on.
    """

    estimate: Estimate
    _n_draws: int | None = None

    def __init__(
        self,
        inputs: Mapping[str, Any],
        method: str = "auto",
        tol: float = 0.01,
        unseen: float | None = None,
        max_runs: int | None = None,
        seed: int = 0,
        failed: str = "raise",
        reserved: int = 0,
        defaults: Defaults = SLOW_MODEL,
        given: Runs | None = None,
    ) -> None:
        self.method, self.tol, self.unseen, self.max_runs = method, tol, unseen, max_runs
        unseen = defaults.unseen if unseen is None else unseen
        _check_options(method, tol, unseen, max_runs)
        self.space = space = Space(inputs)
        self.skips = skips_failed(failed) and method != "pem"
        self.budget = defaults.max_runs if max_runs is None else int(min(max_runs, MAX_RUNS))
        self.seed = seed
        self.settings = [method, float(tol), float(unseen), self.budget, self.seed, self.skips]
        self.n_runs, self.log = len(given.y) if given else 0, FailureLog(space)

        # A census runs every combination of discrete inputs, so it is exact. It is made if it takes
        # no more runs than fitting a surrogate and searching for rare events would.
        worth_it = LEAST_POINTS + blind_runs(unseen) if space.scattered else np.inf
        countable = combinations(space) <= min(self.budget, worth_it) and not given
        self.fixes_count = method == "pem" or countable
        generator, budget = np.random.default_rng(self.seed), self.budget - reserved
        if given and method != "auto":
            raise ValueError(f"method={method!r} needs its own points, and cannot use given runs.")

        if method == "pem":
            self._method = pem(space, max_runs)
        elif countable:
            # A quick model's runs would go to the search, had it any other random input.
            runs = min(blind_runs(unseen), self.budget) if defaults is QUICK_MODEL else 0
            counted = _with_further_draws(inputs, space, runs)
            self._method, self._n_draws = census(counted, tol, self.budget), counted.members
        elif method == "qmc":
            self._method = sample(space, tol, budget, blind_runs(unseen), generator)
        else:
            start = given_runs(space, given) if given else None
            self._method = default_method(space, tol, unseen, budget, generator, start)
        self._advance(None)

    def tell(self, runs: Runs) -> None:
        """Give the method the answer to its proposal, and take its next one."""
        self.n_runs += len(runs.y)
        self.log.add(runs)
        self._advance(runs)

    def result(self, layout: Layout, n_check_runs: int) -> Result:
        """Return the result, with the outputs in the shapes of ``layout``."""
        n_runs = self.n_runs if self.fixes_count else self.n_runs + n_check_runs
        result = conclude(
            self.estimate,
            self.log,
            layout,
            self.method,
            self.tol,
            n_runs,
            n_check_runs,
            self._n_draws,
        )
        # No number of runs would take away the error that is due to failed ones.
        error = self.estimate.error
        if self.max_runs is None and error > max(self.tol, result.error - error):
            # The error falls as 1 / n at best, and as 1 / √n for noise or a jump.
            least, likely, most = (
                f"{float(f'{n_runs * ((error / self.tol) ** power - 1):.1g}'):,.0f}"
                for power in (1, 1.5, 2)
            )
            warnings.warn(
                f"The default limit ended the work after {n_runs:,} runs, at an error of "
                f"{error:.2g}. Reaching tol={self.tol:g} may take about {likely} more ({least} to "
                f"{most}): raise max_runs, or tol. If the output has heavy tails, analyse its "
                "logarithm.",
                RuntimeWarning,
                stacklevel=3,
            )
        return result

    @single_threaded()
    def _advance(self, runs: Runs | None) -> None:
        self.proposal: Proposal | None
        try:
            self.proposal = self._method.send(runs) if runs else next(self._method)
        except StopIteration as finished:
            self.proposal, self.estimate = None, finished.value


def seed_of(rng: int | np.random.Generator | None) -> int:
    """Return the seed from which an analysis can be started as often as it is needed."""
    return int(np.random.default_rng(rng).integers(2**63))


def _with_further_draws(inputs: Mapping[str, Any], space: Space, runs: int) -> Space:
    """Return discrete inputs whose endless ensemble, if any, has grown to fill so many ``runs``."""
    if space.ensemble is None or not space.can_draw_more:
        return space
    runs_per_draw = int(combinations(space)) // space.members
    size = max(min(runs, MOST_COMBINATIONS) // runs_per_draw, space.members)
    return Space({**inputs, space.variables[space.ensemble].name: Ensemble(size, is_endless=True)})


def _check_options(method: str, tol: float, unseen: float, max_runs: int | None) -> None:
    if method not in ("auto", "pem", "qmc"):
        raise ValueError(f"method must be 'auto', 'pem' or 'qmc'; got {method!r}.")
    if not (isinstance(tol, Real) and 0 <= tol < np.inf):
        raise ValueError(f"tol must be a number of zero or more, such as 0.01; got {tol!r}.")
    check_unseen(unseen)
    check_max_runs(max_runs, fewest=1)
    if max_runs is None:
        if tol == 0 and method != "pem":
            raise ValueError("tol=0 spends all of max_runs, so max_runs must be given.")
    elif tol == 0 and max_runs > MAX_RUNS:
        raise ValueError(f"tol=0 would spend {max_runs:,} runs, over the limit of {MAX_RUNS:,}.")
