"""A fit that sets gross errors aside, by the rule of `hybriduq.hybrid.outliers`.

1. A value that dwarfs the rest of its column is a suspect at once, since it could wreck the fit.
2. The model is fitted without the suspects. If its residuals show further ones, that is repeated.
3. The suspects that this fit does not find gross are put back.

After steps 1 and 3, a suspect is cleared if the model can explain it without harm to the other
values. It may be the only sample of a fast reaction that stands above the noise, and a fit without
it then knows nothing. Data without suspects are fitted once.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from hybriduq.hybrid.ode._solve import SimulationError
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.data.measurements import (
    SOLVER_ERROR,
    TINY,
    Measurements,
    collect_measurements,
)
from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.estimation.fitting import FitOptions, Outcome, fit_briefly, fit_experiments
from hybriduq.hybrid.ode.estimation.training_run import Trained
from hybriduq.hybrid.outliers import CLEAR, SUSPICIOUS, gross_errors

#: The residuals are searched for suspects at most this many times.
MOST_SEARCHES = 3
#: Each attempt to clear a suspect costs a descent, so they end after this many failures.
MOST_FAILURES = 3
#: With fewer values for each estimated quantity, the others cannot contradict a value.
LEAST_VALUES_PER_UNKNOWN = 2
#: A larger leverage counts as this one, so that 1 / (1 - leverage) stays moderate.
MOST_LEVERAGE = 0.95
#: Nothing beyond a run's first or last sample shows whether the model lacks a fast phase there. So
#: that sample must be off by nearly a slipped decimal point, or by this many ranges of its column.
FACTOR_AT_ENDS, RANGES_AT_ENDS = 7.0, 10.0
#: The usual placeholders, 99 to 9,999,999, get no such allowance.
NINES = 10 ** np.arange(2, 8) - 1


def fit_without_gross_values(
    spec: Specification, experiments: list[Experiment], options: FitOptions
) -> Outcome:
    """Fit the model. The outcome's ``outliers`` say which values were left out."""
    measured = collect_measurements(spec, experiments)
    measured.refuse_empty(spec, experiments)
    times = np.concatenate([experiment.times for experiment in experiments])[measured.row]
    is_suspect = _unconfirmed(measured, times, _dwarfing(measured))
    n_unknowns = sum(len(experiments) if name in spec.states else 1 for name in spec.estimate)
    is_too_few = np.sum(~is_suspect) < LEAST_VALUES_PER_UNKNOWN * n_unknowns
    if options.keep_outliers or options.trainer.is_plain or is_too_few:
        return fit_experiments(spec, experiments, options)

    outcomes: dict[bytes, Outcome] = {}
    brief_fits: dict[bytes, Trained] = {}
    first_state = options.rng.bit_generator.state

    def fit_without(is_aside: np.ndarray) -> Outcome:
        if (key := is_aside.tobytes()) not in outcomes:
            options.rng.bit_generator.state = first_state  # so that the result is as for blanks
            outcome = fit_experiments(spec, measured.blanked(experiments, is_aside), options)
            outcomes[key] = replace(outcome, outliers=np.flatnonzero(is_aside))
        return outcomes[key]

    def try_without(is_aside: np.ndarray) -> Trained:
        """Return the fit if it has been made, and otherwise a brief one."""
        if (key := is_aside.tobytes()) in outcomes:
            return outcomes[key].trained
        if key not in brief_fits:
            brief_fits[key] = fit_briefly(spec, measured.blanked(experiments, is_aside), options)
        return brief_fits[key]

    def unexplained(is_suspect: np.ndarray) -> np.ndarray:
        can_move = spec.estimate or spec.learn  # a brief fit has no network
        return _unexplained(measured, times, is_suspect, try_without) if can_move else is_suspect

    is_suspect = unexplained(is_suspect)
    for _ in range(MOST_SEARCHES):
        with_further = is_suspect.copy()
        with_further[~is_suspect] = _suspects(fit_without(is_suspect).trained)
        with_further = is_suspect | _unconfirmed(measured, times, with_further)
        if np.array_equal(with_further, is_suspect):
            break
        is_suspect = with_further
    if is_suspect.any():
        is_suspect &= _gross(fit_without(is_suspect).trained, measured, is_suspect)
    return fit_without(unexplained(is_suspect))


def _unexplained(
    measured: Measurements,
    times: np.ndarray,
    is_suspect: np.ndarray,
    fit_without: Callable[[np.ndarray], Trained],
) -> np.ndarray:
    """Return the suspects that raise χ² by more than an ordinary value does, if they are fitted.

    The earliest are tried first, and a number that repeats is tried once.
    """
    stated = _stated_weighting(measured)

    def squares(is_aside: np.ndarray) -> np.ndarray:
        residuals = fit_without(is_aside).fit.residuals / stated[~is_aside]
        return np.bincount(measured.output[~is_aside], residuals**2)

    def rise_of_chi_square(is_aside: np.ndarray, fewer: np.ndarray) -> float:
        spare = 1 - fit_without(is_aside).fit.leverages
        freedom = np.bincount(measured.output[~is_aside], spare).clip(min=1)
        least_noise = SOLVER_ERROR * fit_without(fewer).misfit.measurements.spread
        variance = squares(is_aside) / freedom + least_noise**2 + TINY
        return np.sum((squares(fewer) - squares(is_aside)) / variance)

    n_failures = 0
    for number in pd.unique(measured.values[is_suspect][times[is_suspect].argsort()]):
        fewer = is_suspect & (measured.values != number)
        with suppress(SimulationError):
            if rise_of_chi_square(is_suspect, fewer) < CLEAR**2:
                is_suspect = fewer
                continue
        n_failures += 1
        if n_failures == MOST_FAILURES:
            break
    return is_suspect


def _dwarfing(measured: Measurements) -> np.ndarray:
    """Return which values are gross errors even beside the median of their column.

    A placeholder may fill any share of a column, so the distinct values are judged as well.
    """
    is_gross = np.zeros(len(measured.values), bool)
    for own in map(measured.of, measured.names):
        values = measured.values[own]
        distinct, position = np.unique(values, return_inverse=True)
        is_gross[own] = gross_errors(values, np.median(values))
        is_gross[own] |= gross_errors(distinct, np.median(distinct))[position]
    return is_gross


def _suspects(trained: Trained) -> np.ndarray:
    """Return which of a fit's values may be gross errors.

    A wrong value i has drawn the fit towards itself. With the hat matrix H of the linearised fit,
    the whitened residuals without it would be r + H[:, i] r[i] / (1 - H[i, i]). Each column is
    judged so, without its worst value.
    """
    fit, measured = trained.fit, trained.misfit.measurements
    sd, jacobian = trained.residual_sd, trained.jacobian
    spare = 1 - fit.leverages.clip(0, MOST_LEVERAGE)
    studentised = np.abs(fit.residuals) / (sd * np.sqrt(spare))
    is_suspect, stated = np.zeros(len(sd), bool), _stated_weighting(measured)
    for own in map(measured.of, measured.names):
        worst = np.flatnonzero(own)[studentised[own].argmax()]
        pull = fit.residuals[worst] / (sd[worst] ** 2 * spare[worst])
        move = fit.root @ (fit.root.T @ jacobian[worst]) * pull
        predicted = measured.values[own] + fit.residuals[own] + jacobian[own] @ move
        variance = np.where(np.flatnonzero(own) == worst, 1 / spare[worst], spare[own])
        own_sd = stated[own] * np.sqrt(variance)
        is_suspect[own] = gross_errors(measured.values[own], predicted, own_sd, gap=SUSPICIOUS)
    return is_suspect


def _gross(trained: Trained, measured: Measurements, is_aside: np.ndarray) -> np.ndarray:
    """Return which of all the ``measured`` values are gross, by a fit without those ``is_aside``.

    In units of the noise, the residual of a fitted value has the variance 1 - leverage, and that of
    any other 1 plus the variance of its prediction.
    """
    whole = replace(trained.misfit, measurements=measured)
    point = whole.evaluate(trained.end.vector, near=trained.end)
    noise = trained.misfit.measurements.rms(trained.residual_sd)[measured.output]
    whitened = whole.jacobian(point)[is_aside] / (noise * measured.weighting)[is_aside, None]
    variance = np.empty(len(is_aside))
    variance[is_aside] = 1 + trained.fit.variance(whitened)
    variance[~is_aside] = 1 - trained.fit.leverages.clip(0, MOST_LEVERAGE)

    values, predicted = measured.values, measured.values + point.residuals
    sd = _stated_weighting(measured) * np.sqrt(variance)
    is_gross = np.zeros(len(is_aside), bool)
    for own in map(measured.of, measured.names):
        # A number that was set aside repeatedly is judged once, where it fits best.
        scores = pd.Series(np.abs(point.residuals) / sd)[own & is_aside]
        is_judged = own & ~is_aside
        is_judged[scores.groupby(values[own & is_aside]).idxmin().to_numpy(int)] = True
        found = gross_errors(values[is_judged], predicted[is_judged], sd[is_judged])
        is_gross[own] = np.isin(values[own], values[is_judged][found])
    return is_gross & ~_may_be_fast_phase(measured, predicted, is_aside)


def _may_be_fast_phase(
    measured: Measurements, predicted: np.ndarray, is_aside: np.ndarray
) -> np.ndarray:
    """Return which values begin or end a run, and are not far enough off to be blamed there."""
    is_break = ~_continues(measured)
    is_at_end = np.append(True, is_break) | np.append(is_break, True)
    errors = np.abs(measured.values - predicted)
    size = np.maximum(np.abs(measured.values), np.abs(predicted))
    ranges = [np.ptp(measured.values[measured.of(name) & ~is_aside]) for name in measured.names]
    is_within_factor = errors < (1 - 1 / FACTOR_AT_ENDS) * size
    is_within_ranges = errors < RANGES_AT_ENDS * np.array(ranges)[measured.output]
    return is_at_end & is_within_factor & is_within_ranges & ~np.isin(measured.values, NINES)


def _continues(measured: Measurements) -> np.ndarray:
    """Return, for each value but the first, whether it follows one of its own column and run."""
    return (np.diff(measured.output) == 0) & (np.diff(measured.experiment) == 0)


def _stated_weighting(measured: Measurements) -> np.ndarray:
    """Return the SD that each row states, in a unit of its column, or else 1.

    Relative noise plays no part: it may have been estimated from the very value in question.
    """
    return np.where(np.isnan(measured.stated_noise)[measured.output], 1.0, measured.weighting)


def _unconfirmed(measured: Measurements, times: np.ndarray, is_odd: np.ndarray) -> np.ndarray:
    """Return the odd values that no others confirm as something that the process really did.

    Odd values confirm each other if they are neighbours in a run, or if most runs have one at that
    time. But a number other than zero that merely repeats is a placeholder, such as 999.
    """
    if is_odd.sum() < 2:
        return is_odd
    table = pd.DataFrame({"output": measured.output, "value": measured.values, "time": times})
    is_placeholder = table.duplicated(["output", "value"], keep=False) & (measured.values != 0)
    table["is_witness"] = is_witness = is_odd & ~is_placeholder.to_numpy()

    is_pair = _continues(measured) & is_witness[1:] & is_witness[:-1]
    has_neighbour = np.append(is_pair, False) | np.append(False, is_pair)

    at_that_time = table.groupby(["output", "time"])["is_witness"]
    n_others = at_that_time.transform("sum") - 1
    is_recurrent = is_witness & (2 * n_others >= at_that_time.transform("size")).to_numpy()
    return is_odd & ~has_neighbour & ~is_recurrent
