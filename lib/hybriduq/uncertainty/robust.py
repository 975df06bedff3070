"""The best operating point that meets a specification under every distribution in a p-box.

    minimise over u   E[J(u, x)]
    subject to        P(y(u, x) misses a limit | θ) ≤ 1 - probability   for every θ in the box

That is one constraint for each of infinitely many θ, but only a few of them bind. `_optimize` finds
those few one at a time, by turns with the best u for the θ that it has. A search
profits from the errors of its own sample, so a point is returned only once fresh runs confirm it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybriduq.uncertainty._operating.back_off import ProfileSearch
from hybriduq.uncertainty._operating.chance import ChanceConstraint, Check
from hybriduq.uncertainty._operating.local_search import LocalSearch
from hybriduq.uncertainty._operating.plant import Plant
from hybriduq.uncertainty._operating.worst_case import worst_case
from hybriduq.uncertainty.decisions import Decisions, SteppedModel, Steps, Unit
from hybriduq.uncertainty.inputs import Ensemble
from hybriduq.uncertainty.runs.calls import check_signature
from hybriduq.uncertainty.runs.runner import Runner
from hybriduq.uncertainty.space import Array, Space
from hybriduq.uncertainty.specification import Limits, read_specification

#: The most times that the decisions are optimised before the search gives up.
MOST_ROUNDS = 12
#: The search gives up when it has ended outside the constraints this often. The first time, its
#: sample may have been drawn for a very different point.
MOST_INFEASIBLE = 2
#: Within this factor of the allowed probability of failure, a point needs only a small adjustment.
FAR_OFF = 2
#: A case is checked if it fails at least this share as often there as the worst one does.
RIVAL_SHARE = 0.7
#: In standard errors of the check below the allowed probability: where a point counts as safe, what
#: the search aims at so that the next check passes, and how far in it may stay.
SAFE_ERRORS, AIMED_ERRORS, TIGHT_ERRORS = 3, 4.5, 6
#: It may also leave this much of the allowed probability unused: 0.01 standard deviations or less.
TIGHT_SHARE = 0.98
#: A safe point is taken after this many checks in any case, since the constraint may not bind.
ENOUGH_CHECKS = 3
#: With this relative slack, one member in ten may fail at a probability of 0.9.
ROUND_OFF = 1e-12
#: The default ``n_samples`` without and with a profile.
USUAL_SAMPLES, PROFILE_SAMPLES = 2048, 512
#: The least allowed probability of failure, and the smallest sample.
LEAST_ALLOWED, FEWEST_SAMPLES = 1e-9, 20
#: Of a posterior's draws, enough are taken for so many to fail, which measures their share to 5%.
FAILING_DRAWS, MOST_DRAWS = 400, 20_000


@dataclass(frozen=True)
class Optimum:
    """An operating point.

    Attributes
    ----------
    point
        The decisions' values: a number, or an array for `Steps`.
    objective
        The mean of the quantity that was minimised or maximised.
    probability
        The probability of meeting the whole specification in the worst case, from a larger sample
        than the search's.
    worst_case
        That case: a distribution for each p-box and a number for each interval.
    n_runs
        The model runs of the whole search, without the batches in which a run failed.
    """

    point: dict[str, Any]
    objective: float
    probability: float
    worst_case: dict[str, Any]
    n_runs: int


def robust_optimum(
    model: Callable[..., Any],
    inputs: Mapping[str, Any],
    decisions: Mapping[str, tuple[float, float] | Steps],
    *,
    specification: Mapping[str, Limits] | None = None,
    minimize: str | None = None,
    maximize: str | None = None,
    probability: float = 0.95,
    n_samples: int | None = None,
    rng: int | np.random.Generator | None = 0,
    **options: Any,
) -> Optimum:
    """Optimise a mean, subject to min over θ of P(specification is met | θ) ≥ ``probability``.

    The searches scan the decisions' ranges and the box, and refine the best points. Together they
    evaluate some hundred samples, so give a slow model a surrogate.

    Parameters
    ----------
    model
        As in ``analyze``, of the inputs and the decisions. It returns a dict of outputs.
    inputs
        As in ``analyze``. With fixed numbers alone, the result is the nominal optimum.
    decisions
        The ``(low, high)`` range of each quantity to choose, or `Steps` for a profile.
    specification
        ``(lower, upper)`` limits by output, with None for no limit. All must hold together, and at
        every element of an output that is a curve. Leave it out if there are no limits.
    minimize
        The name of the scalar output or of the decision whose mean is the objective.
    maximize
        The same, for an objective that should be large. Give one of the two.
    probability
        The least probability with which the specification must be met, up to 1 - 1e-9.
    n_samples
        The size of a Sobol' sample, which is rounded up to a power of two. By default 2,048, or
        512 with `Steps`, whose models are usually slower.
    rng
        A seed or generator. The same call gives the same point.
    **options
        ``vectorized``, ``n_jobs``, ``timeout``, ``store``, ``model_id`` and ``progress``, as in
        ``analyze``.

    Raises
    ------
    ValueError
        If no point is found that meets the specification. The message gives the closest.
    """
    goal = minimize or maximize
    if goal is None or (minimize and maximize):
        raise ValueError("Name the objective with either minimize= or maximize=.")
    limits = read_specification(specification) if specification else []
    choices = Decisions(decisions, inputs)
    if n_samples is None:
        n_samples = PROFILE_SAMPLES if choices.profiles else USUAL_SAMPLES
    _check_options(probability, n_samples)
    inputs = _with_enough_draws(inputs, probability)
    space = Space(inputs | dict.fromkeys(choices.labels, 0.0))  # type: ignore[operator]
    if goal in choices.profiles:
        raise ValueError(
            f"The objective {goal!r} is a profile. Let the model return one number for it, such as "
            f"{goal}.sum(axis=1), and name that output."
        )
    if choices.profiles:
        check_signature(model, [*inputs, *choices.names])
        model = SteppedModel(model, choices.profiles)
    generator = np.random.default_rng(rng)
    n_samples = 2 ** int(np.ceil(np.log2(n_samples)))

    with Runner(model, space, failed="raise", level_unmoved=False, **options) as runner:

        def run(x: Array) -> dict[Any, Array]:
            y = runner(x)
            return runner.layout.unflatten(y)

        plant = Plant(run, space, choices, limits, goal, n_samples, generator)
        sign = 1 if minimize else -1
        u, theta, reached = _optimize(plant, sign, probability, generator)
        return Optimum(
            point=choices.point(u),
            objective=plant.objective(u),
            probability=reached,
            worst_case=space.case(np.array(theta)),
            n_runs=runner.n_runs,
        )


def _with_enough_draws(inputs: Mapping[str, Any], probability: float) -> Mapping[str, Any]:
    """Enlarge an endless ensemble. A point would otherwise suit its few members."""
    needed = min(round(FAILING_DRAWS / (1 - probability)), MOST_DRAWS)
    for name, given in inputs.items():
        if isinstance(given, Ensemble) and given.is_endless and given.size < needed:
            inputs = inputs | {name: Ensemble(needed, is_endless=True)}  # type: ignore[operator]
    return inputs


def _optimize(
    plant: Plant, sign: int, probability: float, rng: np.random.Generator
) -> tuple[Unit, Unit, float]:
    """Minimise ``sign`` × objective. Return the decisions, the worst θ and its probability."""
    constraint = ChanceConstraint(plant, (1 - probability) * (1 + ROUND_OFF), rng)
    allowed = constraint.allowed
    u, theta = (0.5,) * plant.decisions.size, (0.5,) * plant.space.k
    constraint.focus(u, [theta])
    cases = [worst_case(constraint, u, [theta], scan=False)]
    kind = ProfileSearch if plant.decisions.profiles else LocalSearch
    search = kind(constraint, cases, sign, rng)

    confirmed, is_near = None, False
    n_checks = n_infeasible = 0
    ceilings: dict[Unit, float] = {}
    for _ in range(MOST_ROUNDS):
        # 1. The best decisions for the cases so far.
        u = search.adjust(u) if is_near else search.minimize(u)
        is_feasible = search.is_feasible(u)

        # 2. The worst case for those decisions.
        if not is_near:
            constraint.focus(u, cases)
            ceilings.clear()
        theta = worst_case(constraint, u, cases, scan=not is_near)
        if theta not in cases:
            cases.append(theta)
        in_sample = max(constraint.at(u, case).failing for case in cases)
        n_infeasible += not is_feasible and (in_sample > allowed or not is_near)
        is_near = allowed / FAR_OFF <= in_sample <= FAR_OFF * allowed

        # 3. Fresh runs confirm the point, or show by what factor the search's sample errs.
        if in_sample <= FAR_OFF * allowed:
            checks = _check_rivals(constraint, u, cases)
            theta, check = max(checks.items(), key=lambda item: item[1].upper(SAFE_ERRORS))
            n_checks += 1
            if check.upper(SAFE_ERRORS) <= allowed:
                confirmed = u, theta, 1 - check.failing
                is_tight = check.upper(TIGHT_ERRORS) >= TIGHT_SHARE * allowed
                if is_tight or n_checks >= ENOUGH_CHECKS or constraint.is_exact:
                    break
            if is_near and not constraint.is_exact:
                constraint.set_levels(_corrected_levels(constraint, u, checks, ceilings))
        if n_infeasible >= MOST_INFEASIBLE:
            break

    if confirmed is None:
        failing = min(constraint.check(u, theta).failing, 1)
        with np.printoptions(precision=4, linewidth=1000):
            closest = str(plant.decisions.point(u))
        raise ValueError(
            f"No point was found that meets the specification with probability {probability:.10g}."
            f" The closest, {closest}, reaches {1 - failing:.3f}: it fails with"
            f" probability {failing:.3g}. Widen the decisions' ranges, narrow the inputs or relax"
            " the specification."
        )
    return confirmed


def _check_rivals(constraint: ChanceConstraint, u: Unit, cases: list[Unit]) -> dict[Unit, Check]:
    """Check each case that may be the worst."""
    in_sample = {theta: constraint.at(u, theta).failing for theta in cases}
    least = RIVAL_SHARE * max(in_sample.values())
    return {theta: constraint.check(u, theta) for theta in cases if in_sample[theta] >= least}


def _corrected_levels(
    constraint: ChanceConstraint, u: Unit, checks: dict[Unit, Check], ceilings: dict[Unit, float]
) -> dict[Unit, float]:
    """Return the share of the search's sample that may fail in each case, for its check to pass.

    The level of a case that fails its check is added to the ``ceilings``, and never rises again.
    Otherwise the point could swing between two cases, and fail in each by turns.
    """
    levels = dict(ceilings)
    for theta, check in checks.items():
        if check.failing > 0:
            correction = constraint.allowed / check.upper(AIMED_ERRORS)
            level = correction * constraint.at(u, theta).failing
            levels[theta] = min(level, ceilings.get(theta, np.inf))
            if check.upper(SAFE_ERRORS) > constraint.allowed:
                ceilings[theta] = levels[theta]
    return levels


def _check_options(probability: float, n_samples: int) -> None:
    if not 0.5 < probability <= 1 - LEAST_ALLOWED:
        raise ValueError(
            f"probability must lie between 0.5 and 1 - {LEAST_ALLOWED:g}, not {probability!r}."
        )
    if not n_samples >= FEWEST_SAMPLES:
        raise ValueError(f"n_samples must be {FEWEST_SAMPLES} or more, not {n_samples!r}.")
