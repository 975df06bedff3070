"""A fit that sets gross errors aside, by the rule of `hybriduq.hybrid.outliers`.

1. A value that dwarfs the rest of its column is a suspect at once, since it could wreck the fit.
2. The model is fitted without the suspects. If its residuals show further ones, that is repeated.
3. The suspects that this fit does not find gross are put back.

Data without suspects are fitted once.
"""

from dataclasses import replace

import numpy as np

from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.data.measurements import Measurements, collect_measurements
from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.estimation.fitting import FitOptions, Outcome, fit_experiments
from hybriduq.hybrid.ode.estimation.training_run import Trained
from hybriduq.hybrid.outliers import SUSPICIOUS, gross_errors

#: The residuals are searched for suspects at most this many times.
MOST_SEARCHES = 3
#: With fewer values for each estimated quantity, the others cannot contradict a value.
LEAST_VALUES_PER_UNKNOWN = 2
#: A larger leverage counts as this one, so that 1 / (1 - leverage) stays moderate.
MOST_LEVERAGE = 0.95


def fit_without_gross_values(
    spec: Specification, experiments: list[Experiment], options: FitOptions
) -> Outcome:
    """Fit the model. The outcome's ``outliers`` say which values were left out."""
    measured = collect_measurements(spec, experiments)
    measured.refuse_empty(spec, experiments)
    n_unknowns = sum(len(experiments) if name in spec.states else 1 for name in spec.estimate)
    is_too_few = len(measured.values) < LEAST_VALUES_PER_UNKNOWN * n_unknowns
    if options.keep_outliers or options.trainer.is_plain or is_too_few:
        return fit_experiments(spec, experiments, options)

    outcomes: dict[bytes, Outcome] = {}
    first_state = options.rng.bit_generator.state

    def fit_without(is_aside: np.ndarray) -> Outcome:
        if (key := is_aside.tobytes()) not in outcomes:
            options.rng.bit_generator.state = first_state  # so that the result is as for blanks
            outcome = fit_experiments(spec, measured.blanked(experiments, is_aside), options)
            outcomes[key] = replace(outcome, outliers=np.flatnonzero(is_aside))
        return outcomes[key]

    times = np.concatenate([experiment.times for experiment in experiments])[measured.row]
    is_suspect = _unconfirmed(measured, times, _dwarfing(measured))
    for _ in range(MOST_SEARCHES):
        with_further = is_suspect.copy()
        with_further[~is_suspect] = _suspects(fit_without(is_suspect).trained)
        with_further = is_suspect | _unconfirmed(measured, times, with_further)
        if np.array_equal(with_further, is_suspect):
            break
        is_suspect = with_further
    if is_suspect.any():
        is_suspect &= _gross(fit_without(is_suspect).trained, measured, is_suspect)
    return fit_without(is_suspect)


def _dwarfing(measured: Measurements) -> np.ndarray:
    """Return which values are gross errors even beside the median of their column."""
    is_gross = np.zeros(len(measured.values), bool)
    for own in map(measured.of, measured.names):
        values = measured.values[own]
        is_gross[own] = gross_errors(values, np.median(values), measured.weighting[own])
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
    is_suspect = np.zeros(len(sd), bool)
    for own in map(measured.of, measured.names):
        worst = np.argmax(np.where(own, studentised, -1))
        pull = fit.residuals[worst] / (sd[worst] ** 2 * spare[worst])
        move = fit.root @ (fit.root.T @ jacobian[worst]) * pull
        predicted = measured.values + fit.residuals + jacobian @ move
        variance = spare.copy()
        variance[worst] = 1 / spare[worst]
        is_suspect[own] = gross_errors(
            measured.values[own],
            predicted[own],
            _relative_sd(measured, variance)[own],
            gap=SUSPICIOUS,
        )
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

    predicted, sd = measured.values + point.residuals, _relative_sd(measured, variance)
    is_gross = np.zeros(len(is_aside), bool)
    for own in map(measured.of, measured.names):
        is_gross[own] = gross_errors(measured.values[own], predicted[own], sd[own])
    return is_gross


def _relative_sd(measured: Measurements, variance: np.ndarray) -> np.ndarray:
    """Return the SD of each residual in a unit of its column, with any SD that its row states.

    Relative noise plays no part: it may have been estimated from the very value in question.
    """
    is_stated = np.isfinite(measured.stated_noise)[measured.output]
    return np.sqrt(variance) * np.where(is_stated, measured.weighting, 1.0)


def _unconfirmed(measured: Measurements, times: np.ndarray, is_odd: np.ndarray) -> np.ndarray:
    """Return the odd values that no others confirm as something that the process really did.

    Odd values confirm each other if they are neighbours in a run, or if most runs have one at that
    time. But a number other than zero that merely repeats is a placeholder, such as 999.
    """
    is_alone = is_odd.copy()
    for i in np.flatnonzero(is_odd):
        in_column = measured.output == measured.output[i]
        in_run = measured.experiment == measured.experiment[i]
        is_near = in_run & (np.abs(np.arange(len(times)) - i) == 1)
        at_that_time = in_column & (times == times[i])
        is_witness = is_odd & in_column
        is_witness[i] = False
        if measured.values[i]:
            is_witness &= measured.values != measured.values[i]
        is_recurrent = 2 * np.sum(is_witness & at_that_time) >= at_that_time.sum()
        is_alone[i] = not (is_recurrent or np.any(is_witness & is_near))
    return is_alone
