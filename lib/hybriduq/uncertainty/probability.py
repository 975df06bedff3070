"""`failure_probability`: how often a model misses its specification, however rarely that is.

To count failures of probability P within 10%, plain sampling needs about 400 / P runs. Importance
sampling runs the model where it is close to failing, and weights each run by how unlikely that
place is. A few hundred runs are then enough, even at P = 1e-8. `_rare.plan` has the estimator, and
`_rare.rounds` the steps that lead to it.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np

from hybriduq.checks import check_max_runs, check_unseen
from hybriduq.threads import single_threaded
from hybriduq.uncertainty._rare.counting import count_combinations, count_draws
from hybriduq.uncertainty._rare.estimate import FailureEstimate
from hybriduq.uncertainty._rare.rounds import BLIND_BUDGET, FailureSearch
from hybriduq.uncertainty.analysis import seed_of
from hybriduq.uncertainty.census import combinations
from hybriduq.uncertainty.method import Proposal, Proposing, Runs, answered
from hybriduq.uncertainty.runs.runner import Runner, usual_check_runs
from hybriduq.uncertainty.screening import blind_runs
from hybriduq.uncertainty.space import MAX_MEMBERS, Array, Space
from hybriduq.uncertainty.specification import Limit, Limits, read_specification

#: The runs after which work ends when ``max_runs`` is not given: for a vectorised model, which is
#: taken to be quick, and for any other.
QUICK_MODEL_RUNS, SLOW_MODEL_RUNS = 200_000, 5_000
#: The least ``max_runs`` with which every step of the method gets a few runs.
FEWEST_RUNS = 50
#: The least ``rtol``. The method's own work grows with 1 / rtol², to about a minute here.
LEAST_RTOL = 0.002
#: The most uncertain inputs. The surrogate takes too few runs to learn the effects of more.
MOST_INPUTS = 100
#: Up to this many combinations of discrete inputs are all run, and up to the second number for each
#: draw of a sample.
MOST_COUNTED, MOST_PER_DRAW = 2_000, 4
#: The surrogate follows about this many margins. Longer curves are cut into as many pieces.
MOST_MARGINS = 32


@dataclass(frozen=True)
class FailureProbability:
    """The probability that a model misses its specification.

    Attributes
    ----------
    bounds
        The least and the greatest probability over the epistemic box. Without one they are equal.
    error
        The relative error of each bound, at 95% confidence. It is infinite if too few runs failed
        for an estimate. The upper bound is then a 95% confidence limit, and the lower one is zero.
    converged
        Whether ``error <= rtol``.
    unseen
        The probability of the largest isolated failure region that every run could have missed, at
        95% confidence. A region is isolated if the outputs around it give no sign of it.
    n_runs
        The model runs, checks included.
    n_skipped
        How many of them gave no result under ``failed="skip"``, and so counted as failures.
    likeliest_failure
        The inputs of the failed run that is nearest to the inputs' medians, in standard normal
        scores. Reliability engineers call it the design point. None if there is no estimate.
    worst_case
        The distribution of each p-box and the value of each interval at the upper bound.
    """

    bounds: tuple[float, float]
    error: float
    converged: bool
    unseen: float
    n_runs: int
    n_skipped: int
    likeliest_failure: dict[str, Any] | None
    worst_case: dict[str, Any]

    @property
    def probability(self) -> float:
        """The upper bound."""
        return self.bounds[1]

    def __repr__(self) -> str:
        lower, upper = self.bounds
        runs = f"{self.n_runs:,} runs"
        if self.n_skipped:
            runs += f", of which {self.n_skipped:,} gave no result and count as failures"
        if np.isinf(self.error):
            return f"Failure probability below {upper:.2g} at 95% confidence, from {runs}."

        value = f"{upper:.3g}" if lower == upper else f"{lower:.3g} to {upper:.3g}"
        text = f"Failure probability {value} (±{self.error:.1%}), from {runs}."
        if not self.converged:
            text += " It has not converged."
        if self.likeliest_failure:
            inputs = ", ".join(
                f"{name}={x:.4g}" if isinstance(x, float) else f"{name}={x}"
                for name, x in self.likeliest_failure.items()
            )
            text += f"\nLikeliest failure: {inputs}"
        if self.unseen > self.error * upper:
            text += (
                "\nA failure region of which the outputs give no sign may be unseen, if its"
                f" probability is below {self.unseen:.2g}."
            )
        return text


def failure_probability(
    model: Callable[..., Any],
    inputs: Mapping[str, Any],
    specification: Mapping[str, Limits],
    *,
    rtol: float = 0.1,
    unseen: float = 0.05,
    max_runs: int | None = None,
    rng: int | np.random.Generator | None = 0,
    vectorized: bool = True,
    failed: Literal["raise", "skip"] = "raise",
    **running: Any,
) -> FailureProbability:
    """Estimate the probability that a model misses its specification, down to about 1e-8.

    The search follows the outputs towards their limits, and spreads runs widely. So it finds the
    failure modes that persist as the inputs get more extreme. An isolated region, such as a narrow
    resonance, is found only if a run happens to land in it: see ``unseen``.

    Parameters
    ----------
    model
        As in `analyze`. It returns a dict of outputs, and is run far into the inputs' tails.
    inputs
        As in `analyze`. The probability is averaged over the members of an `Ensemble`, and bounded
        over p-boxes and intervals. Of a posterior's draws, as many are taken as ``rtol`` needs.
    specification
        ``(lower, upper)`` limits by output, with None for no limit. A run fails if it is beyond
        any of them, at any element of an output that is a curve.
    rtol
        Runs are added until ``error <= rtol``.
    unseen
        The least probability of an isolated failure region that must be found. That takes
        3 / ``unseen`` runs at random inputs, and at most a quarter of ``max_runs``.
    max_runs
        The most model runs, checks included. By default 200,000, or 5,000 with
        ``vectorized=False``. If no run fails, all of them are spent on a confidence limit.
    rng
        A seed or generator. The same call gives the same result.
    vectorized
        False for a model that takes the plain numbers of one run.
    failed
        With ``"skip"``, a run that raises, times out or returns NaN counts as missing the
        specification. By default it raises `FailedRunsError`.
    **running
        ``n_jobs``, ``timeout``, ``store``, ``model_id`` and ``progress``, as in `analyze`.

    Examples
    --------
    >>> from scipy import stats
    >>> inputs = {"strength": stats.norm(30, 3), "load": stats.norm(5, 4)}
    >>> found = failure_probability(
    ...     lambda strength, load: {"reserve": strength - load}, inputs, {"reserve": (0, None)}
    ... )
    >>> print(f"{found.probability:.0e}")
    3e-07
    """
    limits = read_specification(specification)
    space = Space(inputs)
    _check_options(space, rtol, unseen, max_runs)
    default_runs = QUICK_MODEL_RUNS if vectorized else SLOW_MODEL_RUNS
    budget = int(max_runs or default_runs) - usual_check_runs(vectorized)
    generator = np.random.default_rng(seed_of(rng))

    # The checks of a noisy model repeat runs, and must leave half of them to the estimate.
    running |= {"max_runs": budget // 2, "level_unmoved": False}
    with Runner(model, space, vectorized=vectorized, failed=failed, **running) as runner:

        def margins_of(y: Array) -> Array:
            return _margins(runner.layout.unflatten(y), limits)

        def answer(proposal: Proposal) -> Runs:
            runner.show_error(proposal.error, rtol)
            return runner.answer(proposal)

        with single_threaded():
            estimate = answered(_method(space, margins_of, rtol, unseen, budget, generator), answer)

    likeliest = estimate.likeliest
    result = FailureProbability(
        bounds=(float(estimate.lower), float(estimate.upper)),
        error=float(estimate.error),
        converged=bool(estimate.error <= rtol),
        unseen=float(estimate.unseen),
        n_runs=runner.n_runs,
        n_skipped=len(runner.failures),
        likeliest_failure=(None if likeliest is None else space.one_run(likeliest)),
        worst_case=space.case(estimate.theta),
    )
    if max_runs is None and rtol < result.error < np.inf:
        remedy = f"Raise max_runs to reach rtol={rtol:g}."
        if space.can_draw_more:
            remedy = f"Few of the draws fail, and at most {MAX_MEMBERS:,} are taken. Raise rtol."
        warnings.warn(
            f"The default limit ended the work after {result.n_runs:,} runs, at an error of "
            f"{result.error:.2g}. {remedy}",
            RuntimeWarning,
            stacklevel=2,
        )
    needed = math.ceil(blind_runs(unseen) / BLIND_BUDGET) + usual_check_runs(vectorized)
    if max_runs is None and needed > default_runs and result.unseen > unseen:
        warnings.warn(
            f"unseen={unseen:g} needs max_runs={needed}. Within the default limit of "
            f"{default_runs:,} runs, it is {result.unseen:.2g}.",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


def _margins(outputs: Mapping[Any, Array], limits: list[Limit]) -> Array:
    """Return the margins (n, c): for each limit, the least in each piece of its curve."""
    n_pieces = max(MOST_MARGINS // len(limits), 1)
    columns = []
    for limit in limits:
        margin = limit.margin(outputs)
        pieces = np.array_split(margin, min(n_pieces, margin.shape[1]), axis=1)
        columns += [piece.min(axis=1) for piece in pieces]
    return np.column_stack(columns)


def _method(
    space: Space,
    margins_of: Callable[[Array], Array],
    rtol: float,
    unseen: float,
    budget: int,
    rng: np.random.Generator,
) -> Proposing[FailureEstimate]:
    """Count the failures if the inputs are discrete and few, or else search for them."""
    if space.can_draw_more:
        if combinations(space) <= MOST_PER_DRAW * space.members:
            return (yield from count_draws(space, margins_of, rtol, budget))
    elif combinations(space) <= min(budget // 2, MOST_COUNTED):
        exact, n_runs = yield from count_combinations(space, margins_of)
        if exact:
            return exact
        budget -= n_runs
    return (yield from FailureSearch(space, margins_of, rtol, unseen, budget, rng).propose())


def _check_options(space: Space, rtol: float, unseen: float, max_runs: int | None) -> None:
    if not 1 <= space.d <= MOST_INPUTS:
        raise ValueError(
            f"failure_probability takes 1 to {MOST_INPUTS} uncertain inputs; got {space.d}."
        )
    if not (isinstance(rtol, Real) and LEAST_RTOL <= rtol < 1):
        raise ValueError(
            f"rtol is a relative error from {LEAST_RTOL} to below 1, such as 0.1; got {rtol!r}."
        )
    check_unseen(unseen)
    check_max_runs(max_runs, FEWEST_RUNS)
