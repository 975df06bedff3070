"""Where an experiment starts, when its initial values are estimated or are its first samples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hybriduq.hybrid.noise import ColumnNoise
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.definition.arguments import Specification


def starts_for_fit(spec: Specification, experiments: Sequence[Experiment]) -> list[Experiment]:
    """Decide what ``initial="measured"`` means for each state.

    A first sample is as noisy as the rest, so it stays a measurement, and the initial value is
    estimated. That also covers a first sample that is missing. But a state that is only ever given
    at the start, such as a volume, has no noise to judge it by, and counts as known.
    """
    experiments = list(experiments)
    for name in spec.states:
        if not any(name in experiment.sampled for experiment in experiments):
            continue
        sample_times = [_sample_times(experiment, name) for experiment in experiments]
        is_followed = any(
            (times > experiment.t0).any()
            for times, experiment in zip(sample_times, experiments, strict=True)
        )
        is_given = any(map(len, sample_times))
        for i, experiment in enumerate(experiments):
            if is_followed or name in spec.estimate:
                if name not in experiment.sampled:
                    raise ValueError(
                        f"{experiment.title} does not start {name!r} from its measurement, as "
                        "another does. Give 'measured' for a state in all experiments or in none."
                    )
            elif name in experiment.sampled:
                known = {name: _first_sample(spec, experiment, name)} if is_given else {}
                experiments[i] = replace(
                    experiment,
                    table=experiment.table.drop(columns=name, errors="ignore"),
                    initial=experiment.initial | known,
                    sampled=tuple(other for other in experiment.sampled if other != name),
                )
    return experiments


def estimating_starts(spec: Specification, experiments: Sequence[Experiment]) -> Specification:
    """Return the model that also estimates the initial values which `starts_for_fit` left open."""
    return replace(spec, estimate=tuple(dict.fromkeys(spec.estimate + experiments[0].sampled)))


def first_guesses(spec: Specification, experiment: Experiment) -> list[float]:
    """Return a fit's initial values. An unknown one starts at its measurement, if there is one."""
    values = dict(spec.initial)
    for name in values.keys() & set(spec.estimate) - spec.priors.keys():
        times = _sample_times(experiment, name)
        if experiment.t0 in times or (len(times) and name in experiment.sampled):
            earliest = experiment.column(name)[experiment.times == times.min()]
            values[name] = np.clip(np.nanmean(earliest), *spec.limits(name))
    return list((values | experiment.initial).values())


def start_for_prediction(
    spec: Specification, experiment: Experiment, noise: Mapping[str, ColumnNoise]
) -> Experiment:
    """Return the experiment with its first samples as initial values. ``noise`` is the fit's."""
    initial, initial_sd = dict(experiment.initial), {}
    for name in experiment.sampled:
        if experiment.index_in_fit is not None and name in spec.estimate:
            continue  # the fit knows this value better than one sample does
        if name in noise or len(_sample_times(experiment, name)):
            initial[name] = _first_sample(spec, experiment, name)
        if name in noise:
            is_first = (experiment.times == experiment.t0) & ~np.isnan(experiment.column(name))
            sds = noise[name].sd(initial[name], experiment.stated_sd(name)[is_first])
            initial_sd[name] = float(np.linalg.norm(sds) / len(sds))  # that of their mean
    return replace(experiment, initial=initial, initial_sd=initial_sd)


def _sample_times(experiment: Experiment, name: str) -> np.ndarray:
    return experiment.times[~np.isnan(experiment.column(name))]


def _first_sample(spec: Specification, experiment: Experiment, name: str) -> float:
    """Return the mean of a state's samples at the start."""
    if experiment.t0 not in _sample_times(experiment, name):
        raise ValueError(
            f"{experiment.title} has no sample of {name!r} at its start, {experiment.time} = "
            f"{experiment.t0:g}. Fill in that cell, or give the value beside those that are "
            f"measured, as in initial={{{name!r}: 0.0, ...: 'measured'}}."
        )
    value = np.nanmean(experiment.column(name)[experiment.times == experiment.t0])
    return float(max(value, 0.0) if name in spec.positive else value)
