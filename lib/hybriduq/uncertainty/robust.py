"""The best operating point that meets a specification under every distribution in a p-box."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize

from hybriduq.uncertainty.analysis import analyze
from hybriduq.uncertainty.calls import as_outputs, check_signature
from hybriduq.uncertainty.result import Result

Limits = tuple[float | None, float | None]


@dataclass(frozen=True)
class Optimum:
    """An operating point.

    Attributes
    ----------
    point
        The decisions' values.
    objective
        The mean of the quantity that was minimised or maximised.
    probability
        That of meeting the whole specification, under the worst distribution in the p-boxes.
    n_runs
        The model runs of the whole search.
    """

    point: dict[str, float]
    objective: float
    probability: float
    n_runs: int


def robust_optimum(
    model: Callable[..., Any],
    inputs: Mapping[str, Any],
    decisions: Mapping[str, tuple[float, float]],
    *,
    specification: Mapping[str, Limits],
    minimize: str | None = None,
    maximize: str | None = None,
    probability: float = 0.95,
    **options: Any,
) -> Optimum:
    """Optimise a mean, subject to min over θ of P(specification is met | θ) ≥ ``probability``.

    Each trial point is one ``analyze`` of the margin, the distance to the nearest limit. COBYQA
    keeps its worst lower quantile above zero. The search is local, from the centre of the ranges.

    Parameters
    ----------
    model
        As in ``analyze``, of the inputs and the decisions. It returns a dict of outputs.
    inputs
        As in ``analyze``. With fixed numbers alone, the result is the nominal optimum.
    decisions
        The ``(low, high)`` range of each quantity to choose.
    specification
        ``(lower, upper)`` limits by output, with None for no limit. All must hold together, and at
        every element of an output that is a curve.
    minimize, maximize
        The name of an output or of a decision. Give one of the two.
    **options
        For ``analyze``, but for ``store``.

    Raises
    ------
    ValueError
        If no point that was tried meets the specification. The message gives the closest.
    """
    goal = minimize or maximize
    if goal is None or (minimize and maximize):
        raise ValueError("Name the objective with either minimize= or maximize=.")
    _check_problem(inputs, decisions, specification, probability, options)
    check_signature(model, [*inputs, *decisions])
    low, high = np.array(list(decisions.values()), dtype=float).T
    trials: dict[tuple[float, ...], tuple[float, float, Result]] = {}

    def point(u: Any) -> dict[str, float]:
        return dict(zip(decisions, (low + np.clip(u, 0, 1) * (high - low)).tolist(), strict=True))

    def judged(**values: Any) -> dict[str, Any]:
        outputs = values | as_outputs(model(**values))
        if unknown := [name for name in (*specification, goal) if name not in outputs]:
            raise KeyError(f"the model must return a dict with the output {unknown[0]!r}")
        runs = np.shape(next(iter(values.values())))
        margins = [
            np.reshape(sign * (outputs[name] - limit) / (abs(limit) or 1), (*runs, -1))
            for name, limits in specification.items()
            for sign, limit in zip((1, -1), limits, strict=True)
            if limit is not None and np.isfinite(limit)
        ]
        margin = np.concatenate(margins, axis=-1).min(axis=-1)
        return {"objective": np.reshape(outputs[goal], runs), "margin": margin}

    def trial(u: Any) -> tuple[float, float, Result]:
        """Return the cost and the worst margin at the point ``u`` of the unit cube."""
        if (key := tuple(u)) not in trials:
            result = analyze(judged, inputs | point(u), **options)  # type: ignore[operator]
            cost = float(result["objective"].mean) * (1 if minimize else -1)
            trials[key] = cost, float(result["margin"].interval(2 * probability - 1)[0]), result
        return trials[key]

    # These are COBYQA's own first points, so scaling by their spread costs no analysis.
    centre, steps = np.full(len(low), 0.5), 0.25 * np.eye(len(low))
    first = np.array([trial(u)[:2] for u in (centre, *(centre + steps), *(centre - steps))])
    cost_scale, margin_scale = np.where(np.ptp(first, axis=0) > 0, np.ptp(first, axis=0), 1)
    optimize.minimize(
        lambda u: trial(u)[0] / cost_scale,
        centre,
        method="COBYQA",
        bounds=[(0, 1)] * len(low),
        # The search closes in on the limit from both sides; a hair's clearance ends it inside.
        constraints=optimize.NonlinearConstraint(
            lambda u: trial(u)[1] / margin_scale, 1e-4, np.inf
        ),
        options={"initial_tr_radius": 0.25, "final_tr_radius": 1e-3, "maxfev": 40 * len(low)},
    )
    best = min(trials, key=lambda u: (max(-trials[u][1], 0), trials[u][0]))
    _, margin, result = trials[best]
    reached = 1 - float(result["margin"].probability_outside(lower=0)[1])
    if margin < 0:
        raise ValueError(
            f"No point was found that meets the specification with probability {probability:g}. The"
            f" closest, {point(best)}, reaches {reached:.3f}. Widen the decisions' ranges, narrow"
            " the inputs or relax the specification."
        )
    n_runs = sum(analysis.n_runs for *_, analysis in trials.values())
    return Optimum(point(best), float(result["objective"].mean), reached, n_runs)


def _check_problem(
    inputs: Mapping[str, Any],
    decisions: Mapping[str, tuple[float, float]],
    specification: Mapping[str, Limits],
    probability: float,
    options: Mapping[str, Any],
) -> None:
    if not 0.5 < probability < 1:
        raise ValueError(f"probability must lie between 0.5 and 1, not {probability!r}.")
    if not decisions or not specification:
        raise ValueError("Give at least one decision and one specification.")
    for name, span in decisions.items():
        if name in inputs:
            raise ValueError(f"{name!r} is both an input and a decision.")
        if np.shape(span) != (2,) or not -np.inf < span[0] < span[1] < np.inf:
            raise ValueError(f"The decision {name!r} needs a range (low, high), not {span!r}.")
    for name, limits in specification.items():
        pair = np.array(limits, dtype=float)  # None becomes NaN
        if pair.shape != (2,) or not np.isfinite(pair).any() or pair[0] >= pair[1]:
            raise ValueError(
                f"{name!r} needs limits (lower, upper) or None for one, not {limits!r}."
            )
    if options.get("store") is not None or options.get("method") == "pem":
        raise ValueError("robust_optimum takes no store, and needs quantiles, which PEM lacks.")
