"""The forecast of a running experiment, from the table of its plan and that of its samples so far.

The two are read as one experiment, which gets the model of a new run. `update` then applies Bayes'
rule to that model.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hybriduq.hybrid.noise import ColumnNoise
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.data.labels import with_model_names
from hybriduq.hybrid.ode.data.reader import checked_tables
from hybriduq.hybrid.ode.data.schedules import as_carried_out, schedule_of, with_past
from hybriduq.hybrid.ode.data.stacked import SplitData
from hybriduq.hybrid.ode.data.starts import start_for_prediction
from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.definition.user_functions import output_names
from hybriduq.hybrid.ode.estimation.misfit import Misfit
from hybriduq.hybrid.ode.simulation.prediction import FittedModel, RunToPredict
from hybriduq.hybrid.ode.simulation.update import given_samples
from hybriduq.threads import single_threaded_torch

#: The column that marks the rows to be predicted, among those of the samples.
IS_WANTED = "is wanted"


def beside_samples(spec: Specification, data: SplitData, given: Any, time: str) -> SplitData:
    """Return a table for each run: the times and inputs to be predicted, and then the samples.

    Either part may hold inputs, so the samples can give those of the past.
    """
    pairs = zip(data.tables, data.one_for_each("given", given), strict=True)
    return replace(data, tables=[_joined(spec, table, samples, time) for table, samples in pairs])


def _joined(spec: Specification, data: Any, samples: Any, time: str) -> pd.DataFrame:
    if not isinstance(samples, pd.DataFrame | dict | None):
        raise TypeError(f"given must be a table of samples, not this {type(samples).__name__}.")
    outputs = output_names(spec)
    wanted = pd.DataFrame(data if isinstance(data, pd.DataFrame | dict) else {time: np.ravel(data)})
    wanted = with_model_names(wanted, time, outputs + spec.inputs).dropna(how="all")
    wanted = wanted.drop(columns=list(outputs), errors="ignore").assign(**{IS_WANTED: True})
    taken = with_model_names(pd.DataFrame(samples), time, outputs + spec.inputs).dropna(how="all")
    if taken.empty:
        return wanted
    if time not in taken or not any(name in taken for name in outputs):
        raise ValueError(
            f"given needs the time column {time!r}, and a column named after one of "
            f"{list(outputs)}. Its columns are {list(taken)}."
        )
    return pd.concat([wanted, taken.assign(**{IS_WANTED: False})])


@single_threaded_torch()
def updated(
    fitted: FittedModel, experiment: Experiment, noise: dict[str, ColumnNoise]
) -> RunToPredict:
    """Return the model of this one run, given its samples, and the rows that are to be predicted.

    ``experiment`` was read from `beside_samples`, and ``noise`` is the fit's, by output.
    """
    spec = fitted.unknowns.spec
    is_wanted = experiment.table[IS_WANTED].to_numpy(bool)
    experiment = _with_inputs_as_carried_out(spec, experiment, is_wanted)
    experiment = start_for_prediction(spec, replace(experiment, index_in_fit=None), noise)
    fitted, experiment = _with_own_start(fitted.of_run(None), experiment)

    def rows(chosen: np.ndarray) -> Experiment:
        return replace(experiment, table=experiment.table[chosen], times=experiment.times[chosen])

    if not np.isnan(experiment.measured(output_names(spec))).all():
        # The solver need not go beyond the last sample.
        past = checked_tables(spec, [rows(~is_wanted)], is_fit=True, is_split=False)
        fitted = given_samples(fitted, Misfit.of(fitted.unknowns, past), noise)
    return RunToPredict(fitted, rows(is_wanted), 0)


def _with_inputs_as_carried_out(
    spec: Specification, experiment: Experiment, is_wanted: np.ndarray
) -> Experiment:
    """Return the experiment with one schedule for each input that stands in both tables."""
    inputs, times = dict(experiment.inputs), experiment.times
    for name in spec.inputs:
        column = experiment.column(name)
        plan, log = (schedule_of(times[rows], column[rows]) for rows in (is_wanted, ~is_wanted))
        if len(plan[0]) and len(log[0]):
            now, is_interpolated = times[~is_wanted].max(), name in spec.interpolate
            joined = as_carried_out(plan, log, now, is_interpolated)
            # A fitted run has also given what came before both tables.
            inputs[name] = with_past(joined, inputs[name], -np.inf, is_interpolated)
    return replace(experiment, inputs=inputs)


def _with_own_start(fitted: FittedModel, experiment: Experiment) -> tuple[FittedModel, Experiment]:
    """Return the model whose vector holds this run's uncertain initial values, and no other's."""
    unknowns, spec, posterior = fitted.unknowns, fitted.unknowns.spec, fitted.uncertainty
    if np.isnan(posterior.root).any():
        raise ValueError("The fit could not judge the noise, so it cannot weigh given. Give sigma.")
    initial, initial_by_vector = fitted.initial_values(experiment, None)

    # A start is as uncertain as its first sample. The root holds how the fitted starts differ.
    sd = np.array([experiment.initial_sd.get(name, 0.0) for name in spec.states])
    is_estimated = initial_by_vector.any(axis=1)
    is_free = is_estimated | (sd > 0)

    def for_this_run(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([initial_by_vector[is_free, : len(rows)] @ rows, rows[shared]])

    shared = slice(unknowns.n_initial, None)
    vector = np.append(initial[is_free], fitted.vector[shared])
    of_own_start = np.eye(len(vector), is_free.sum()) * sd[is_free]

    free = [name for name, chosen in zip(spec.states, is_free, strict=True) if chosen]
    spec = replace(spec, estimate=(*free, *unknowns.scales), priors={})
    unknowns = replace(unknowns, spec=spec, initial=initial[None], experiment_names=())
    posterior = replace(
        posterior,
        root=np.hstack([for_this_run(posterior.root), of_own_start]),
        null_directions=for_this_run(posterior.null_directions),
        undetermined=for_this_run(posterior.undetermined) > 0,
    )
    known = {name: value for name, value in experiment.initial.items() if name not in free}
    fitted = replace(fitted, unknowns=unknowns, vector=vector, posterior=posterior)
    return fitted, replace(experiment, initial=known, initial_sd={})
