"""The result of an analysis: its `Findings`, with the views that `display` makes of them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hybriduq.uncertainty import display
from hybriduq.uncertainty.distribution import DrawEffect
from hybriduq.uncertainty.failures import FailureLog, harm_of_region
from hybriduq.uncertainty.findings import Findings
from hybriduq.uncertainty.method import Estimate
from hybriduq.uncertainty.runs.calls import Layout
from hybriduq.uncertainty.space import Space
from hybriduq.uncertainty.statistics import feasible

if TYPE_CHECKING:
    import pandas as pd

#: The standard errors in `Result.draws_error`: 95% for the mean and the SD together.
DRAWS_STANDARD_ERRORS = 2.25


class Result(Findings):
    """Moments, Sobol indices and bounds of a model's outputs.

    Arrays end in the output's shape. For a dict of outputs, ``result["name"]`` is one output's
    result, and each field of the whole is a dict by name. θ stands for the epistemic intervals.

    Attributes
    ----------
    method
        The method that was passed to `analyze`, or ``"table"`` for `analyze_runs`.
    tol
        The error that was asked for.
    n_runs
        Every model run made. Where the method fixes the count, as the PEM does, it leaves out
        ``n_check_runs``.
    n_check_runs
        The runs that were repeated, to check that each depends on its own inputs alone.
    failures
        The runs that ``failed="skip"`` went on without, or None.
    """

    def to_frame(self, table: str = "inputs") -> "pd.DataFrame":
        """Return the result as a tidy table.

        Parameters
        ----------
        table
            ``"inputs"`` gives the Sobol indices, with one row per output element and input.
            ``"outputs"`` gives the moments alone, with one row per output element. ``"intervals"``
            gives `epistemic_first_order` and `narrowing`, with one row per output element and
            epistemic interval.
        """
        return display.frame(self, table)

    def plot(self, x: ArrayLike | None = None, *, ax: Any = None) -> Any:
        """Plot the indices of a scalar, or the band and the indices of a curve. Return the axes.

        Parameters
        ----------
        x
            The horizontal axis of a curve, such as the times, with one value for each output
            element. By default the elements are numbered from 0.
        ax
            The matplotlib axes to draw on: one for each scalar output and two for each curve, in
            the order of the outputs. By default a new figure is made.
        """
        return display.plot(self, x, ax)

    def __repr__(self) -> str:
        return display.text(self)

    def _repr_html_(self) -> str:
        return display.html(self)


def conclude(
    estimate: Estimate,
    log: FailureLog,
    layout: Layout,
    method: str,
    tol: float,
    n_runs: int,
    n_check_runs: int = 0,
    n_draws: int | None = None,
) -> Result:
    """Turn a method's estimate into a result, whose error allows for what no run could show.

    ``n_draws`` is given if the method took more of an ensemble's draws than the inputs name.
    """
    failures, distribution = log.summary(estimate.failed), estimate.distribution
    error, unknown = estimate.error + harm_of_region(estimate.uncovered), estimate.uncovered
    if failures:
        error, unknown = error + failures.error, unknown + failures.probability[1]

    found = estimate.decomposition
    found = found._replace(variance=found.variance * ~estimate.constant)
    estimate = replace(
        estimate,
        decomposition=feasible(found, log.space.dependent),
        second=np.maximum(estimate.second, 0),
        error=error,
        distribution=distribution and replace(distribution, unknown=unknown),
    )
    if log.space.has_draws:
        estimate = _allowing_for_draws(estimate, log.space, n_draws or log.space.members)
    positions = layout.unflatten(np.arange(sum(layout.sizes))[None])
    columns = {name: rows[0] for name, rows in positions.items()}
    return Result(method, tol, n_runs, n_check_runs, failures, log.space, estimate, columns)


def _allowing_for_draws(estimate: Estimate, space: Space, n_draws: int) -> Estimate:
    """Add what follows if the ensemble's members are only n draws from a distribution.

    If they have the total index T, the standard error of the mean is at most √(T / n), in SDs. For
    normal draws, so is that of the SD and of each index. And no number of runs finds a regime that
    only other draws have.
    """
    share = np.nan_to_num(estimate.decomposition.statistics().total_order[space.ensemble])
    distribution = estimate.distribution
    return replace(
        estimate,
        draws_error=float(DRAWS_STANDARD_ERRORS * np.sqrt(share.max() / n_draws)),
        n_blind=min(estimate.n_blind, n_draws),
        distribution=distribution and replace(distribution, draws=DrawEffect(n_draws, share)),
    )
