"""The search for the experiment that would teach most, as `information` measures it.

A space-filling sample of experiments is screened, and the best few are improved by sequential
quadratic programming. The limits on the states are its constraints.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from hybriduq.covariance import variance_inflation
from hybriduq.hybrid.noise import ColumnNoise
from hybriduq.hybrid.ode import _solve
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.data.reader import checked_tables, read_experiments
from hybriduq.hybrid.ode.data.stacked import split_data
from hybriduq.hybrid.ode.definition.arguments import checked_names, checked_numbers
from hybriduq.hybrid.ode.definition.user_functions import output_names
from hybriduq.hybrid.ode.doe.information import (
    Appraisal,
    Outlook,
    gain_in_parameters,
    gain_in_predictions,
)
from hybriduq.hybrid.ode.doe.unknown_functions import as_unknown_functions
from hybriduq.hybrid.ode.simulation.prediction import FittedModel
from hybriduq.uncertainty.decisions import Decisions, Steps
from hybriduq.uncertainty.slsqp import Slsqp
from hybriduq.uncertainty.specification import read_specification

N_SCREENED = 64
#: Good experiments tend to be extreme, so this share of the screened values lies on each bound.
SHARE_ON_BOUND = 0.2
#: A hybrid's predictions are judged on this many runs, spread evenly over the ranges.
N_TYPICAL = 32
N_STARTS = 3
MOST_ITERATIONS = 15
#: A search ends when an iteration gains less than this many bits.
SETTLED = 1e-3
#: The step of the finite differences, as a share of a range. It is far above the solver's error.
DIFFERENCE = 1e-3
#: The search aims this far inside a limit, as a share of a typical margin, and so ends inside.
SLACK = 1e-3
#: If there are limits, the band is computed at this many times besides those of the samples.
N_CHECKS = 21
NO_SOLUTION = "The model has no solution in these ranges. Try one experiment with predict."


@dataclass(frozen=True)
class NextExperiment:
    """The experiment to run next. ``predict(table, initial=initial)`` says what to expect of it.

    Attributes
    ----------
    point
        The chosen values by name. A profile is an array with one value for each step.
    table
        The times and the inputs. It has a row for each sample, and one for each step that begins
        between two samples. With the measurements as further columns, it is ready for `fit`.
    initial
        The initial values of all states.
    gain
        The expected gain, in bits. One bit halves the volume of the parameters' confidence region.
        For a hybrid, it halves the SD of the predictions over the ranges.
    """

    point: dict[str, Any]
    table: pd.DataFrame = field(repr=False)
    initial: dict[str, float]
    gain: float


class _Judged(NamedTuple):
    """A point of the unit cube, with its experiment's gain and its margins to the limits."""

    u: np.ndarray
    gain: float
    margins: np.ndarray


def plan_experiment(
    fitted: FittedModel,
    noise: Mapping[str, ColumnNoise],
    times: Any,
    choices: Mapping[str, Any],
    events: Any,
    *,
    measure: Sequence[str] | None,
    limits: Mapping[str, Any] | None,
    level: float | None,
    rng: int | np.random.Generator | None,
) -> NextExperiment:
    """Choose the experiment. The arguments are the model's, and those of `next_experiment`."""
    spec, time = fitted.unknowns.spec, fitted.experiments[0].time
    decisions, fixed = _read_choices(fitted, choices)
    base = _read_base(fitted, times, time, decisions.point((0.0,) * decisions.size), fixed, events)
    checked_names("limits", limits, output_names(spec))
    appraisal = Appraisal(
        fitted,
        root=fitted.uncertainty.whole_root,
        chain_rule=None,
        noise=_planned_noise(fitted, noise, measure),
        n_samples=len(base.times),
        limits=read_specification(limits) if limits else [],
        band_factor=special.stdtrit(fitted.uncertainty.freedom, (1 + (level or 0)) / 2),
    )
    checks = np.linspace(base.t0, base.times.max(), N_CHECKS if limits else 0)

    def planned(units: np.ndarray) -> list[Experiment]:
        runs = [_at_point(base, decisions.point(u), spec.interpolate) for u in units]
        return [replace(each, times=np.append(each.times, checks)) for each in runs]

    sample = stats.qmc.Sobol(decisions.size, rng=np.random.default_rng(rng)).random(N_SCREENED)
    gain: Callable[[np.ndarray], float] = gain_in_parameters
    if spec.has_network:
        typical = planned(sample[:N_TYPICAL])
        features = np.vstack([each.features for each in _of_interest(appraisal, typical)])
        root, chain_rule = as_unknown_functions(fitted, features)
        appraisal = replace(appraisal, root=root, chain_rule=chain_rule)
        weights = sum(each.effects.T @ each.effects for each in _of_interest(appraisal, typical))
        gain = partial(gain_in_predictions, weights=np.asarray(weights))

    def judge(units: np.ndarray) -> list[_Judged]:
        outlooks = zip(units, appraisal(planned(units)), strict=True)
        return [_Judged(u, gain(each.informative), each.margins) for u, each in outlooks if each]

    best = _search(judge, sample)
    point, margins = decisions.point(tuple(best.u)), best.margins.min(axis=1)
    if (margins < 0).any():
        limit, excess = appraisal.limits[margins.argmin()], -margins.min()
        reached = limit.value - excess if limit.is_lower else limit.value + excess
        what = f"the {level:.0%} band of " if level else ""
        raise ValueError(
            f"No experiment was found that keeps {what}{limit.output!r} "
            f"{'above' if limit.is_lower else 'below'} {limit.value:g}. The closest, at {point}, "
            f"reaches {reached:.4g}. Widen the ranges or the limit"
            + (", or lower the level." if level else ".")
        )
    chosen = _at_point(base, point, spec.interpolate)
    table = pd.DataFrame({time: chosen.times} | _solve.lay_out(spec, [chosen]).inputs_of_rows())
    return NextExperiment(
        point, table.sort_values(time, ignore_index=True), chosen.initial, best.gain
    )


def _read_choices(fitted: FittedModel, choices: Any) -> tuple[Decisions, dict[str, float]]:
    """Return what is to be chosen, and what is fixed."""
    spec = fitted.unknowns.spec
    if not isinstance(choices, Mapping):
        raise TypeError(f"Give the ranges by name, as in {{'T': (300, 340)}}, not {choices!r}.")
    if unknown := [name for name in choices if name not in spec.inputs + spec.states]:
        raise ValueError(
            f"{unknown} cannot be chosen. An experiment sets the inputs, {list(spec.inputs)}, and "
            f"the initial values of {list(spec.states)}."
        )
    if stepped := [name for name in spec.states if isinstance(choices.get(name), Steps)]:
        raise ValueError(f"{stepped} cannot be a profile: of a state, only the start is chosen.")
    fixed = {name: value for name, value in choices.items() if isinstance(value, Real)}
    ranges = {name: value for name, value in choices.items() if name not in fixed}
    return Decisions(ranges, inputs={}), checked_numbers("choices", fixed)


def _read_base(
    fitted: FittedModel,
    times: Any,
    time: str,
    lowest: dict[str, Any],
    fixed: dict[str, float],
    events: Any,
) -> Experiment:
    """Read the experiment at the ``lowest`` choices, and fill in all its initial values."""
    spec = fitted.unknowns.spec
    values = {name: np.min(value) for name, value in (lowest | fixed).items()}
    table = pd.DataFrame(
        times if isinstance(times, pd.DataFrame | Mapping) else {time: np.ravel(times)}
    )
    table = table.dropna(how="all").assign(**{n: values[n] for n in spec.inputs if n in values})
    initial = {name: values[name] for name in spec.states if name in values}
    (base,) = read_experiments(spec, split_data(table, False), time, initial, events)
    checked_tables(spec, [base], is_fit=False, is_split=False)
    if base.times.max() == base.t0:
        raise ValueError(f"The experiment needs a sample after its start, {time} = {base.t0:g}.")
    starts, _ = fitted.initial_values(base, None)
    return replace(base, initial=spec.by_state(starts.tolist()))


def _planned_noise(
    fitted: FittedModel, noise: Mapping[str, ColumnNoise], measure: Sequence[str] | None
) -> dict[str, ColumnNoise]:
    """Return the noise of the columns to be measured, raised if its values are not independent."""
    names = checked_names("measure", noise if measure is None else measure, noise)
    if not names:
        raise ValueError(f"measure is empty. Name some of {list(noise)}.")
    if not (fitted.uncertainty.noise > 0).all():
        raise ValueError("The fit could not judge the noise. Fit again, and give sigma.")
    planned = {}
    for (name, own), rho in zip(noise.items(), fitted.uncertainty.autocorrelation, strict=True):
        factor = np.sqrt(variance_inflation(rho))
        planned[name] = ColumnNoise(factor * own.absolute, factor * own.relative)
    return {name: planned[name] for name in names}


def _at_point(base: Experiment, point: Mapping[str, Any], interpolate: Sequence[str]) -> Experiment:
    """Return the experiment with these choices. Rows for the steps follow those of the samples."""
    starts = {name: value for name, value in point.items() if name in base.initial}
    experiment = replace(base, initial=base.initial | starts)
    for name, value in point.items():
        if name not in starts:
            experiment = _solve.with_steps(experiment, name, np.ravel(value), name in interpolate)
    return experiment


def _of_interest(appraisal: Appraisal, runs: Sequence[Experiment]) -> list[Outlook]:
    """Return the outlooks of the runs whose predictions keep the limits, or of all if none does."""
    solved = [each for each in replace(appraisal, band_factor=0.0)(runs) if each]
    if not solved:
        raise ValueError(NO_SOLUTION)
    return [each for each in solved if (each.margins >= 0).all()] or solved


def _search(judge: Callable[[np.ndarray], list[_Judged]], sample: np.ndarray) -> _Judged:
    """Return the best point of the unit cube. ``judge`` leaves out those without a solution."""
    stretched = (sample - SHARE_ON_BOUND) / (1 - 2 * SHARE_ON_BOUND)
    tried = judge(np.unique(stretched.clip(0, 1), axis=0))
    if not tried:
        raise ValueError(NO_SOLUTION)
    margins = np.array([each.margins for each in tried])
    typical = np.median(np.abs(margins).max(axis=2, keepdims=True), axis=0)
    typical[typical == 0] = 1

    def merit(each: _Judged) -> tuple[float, float]:
        """Keeping the limits comes first, and then the gain."""
        return (each.margins / typical).min(initial=0), each.gain

    remembered: dict[bytes, np.ndarray] = {}

    def cost_and_slacks(points: np.ndarray) -> np.ndarray:
        """Return minus the gain and then the margins. Without a solution, nothing is gained."""
        if (key := points.tobytes()) not in remembered:
            judged = judge(points.clip(0, 1))
            tried.extend(judged)
            remembered[key] = np.zeros((len(points), 1 + margins[0].size))
            if len(judged) == len(points):
                remembered[key][:] = [np.append(-j.gain, j.margins / typical) for j in judged]
        return remembered[key]

    slsqp = Slsqp(DIFFERENCE, SETTLED, MOST_ITERATIONS, clearance=SLACK)
    for start in sorted(tried, key=merit)[-N_STARTS:]:
        slsqp.minimize(cost_and_slacks, start.u, np.zeros_like(start.u), np.ones_like(start.u))
    return max(tried, key=merit)
