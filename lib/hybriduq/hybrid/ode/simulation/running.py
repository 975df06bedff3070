"""The forecast of a running experiment, updated by its samples so far.

Before any sample, the run's vector is x = x₀ + R u, where u is standard normal and R is the root of
the fit's covariance. That includes how runs differ, and any doubt about the initial values. Bayes'
rule then gives the likeliest u as the minimum of

    |u|² + Σ (residual / noise)²,

which is a network's objective with u for its weights, and takes the same steps. With B, the
whitened residuals' derivatives by u, the root shrinks to R (I + B'B)^(-1/2). For a linear model
this is the update of a Kalman filter.

As it stands, that would bend the model to any sample. Two things restrain it.

- If a column's samples stay further from the updated model than chance allows, their excess counts
  as further noise of that column.
- R describes the fit only as far as the model is linear. So u takes a single, linear step along
  the axes of which the samples say little. More would lead down a flat valley of the fit, to values
  that the earlier runs have ruled out.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from hybriduq.covariance import variance_inflation
from hybriduq.hybrid.curvature import Curvature
from hybriduq.hybrid.descent import descend
from hybriduq.hybrid.objective import Objective, Point
from hybriduq.hybrid.ode.data.experiments import Experiment, check_tables
from hybriduq.hybrid.ode.data.labels import with_model_names
from hybriduq.hybrid.ode.data.stacked import SplitData
from hybriduq.hybrid.ode.data.starts import start_for_prediction
from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.definition.user_functions import output_names
from hybriduq.hybrid.ode.estimation.misfit import Misfit
from hybriduq.hybrid.ode.estimation.training_run import Run
from hybriduq.hybrid.ode.inference.noise import ColumnNoise
from hybriduq.hybrid.ode.simulation.prediction import FittedModel, RunToPredict
from hybriduq.hybrid.problem import Problem
from hybriduq.threads import single_threaded_torch

#: The most steps, and the length of the first in the SDs of u.
MOST_STEPS, FIRST_RADIUS = 12, 3.0
#: A step that promises to lower the objective by less than this would move u by a tenth of its SD.
SETTLED = 0.005
#: Samples that the model does explain are taken for noisier than the fit's with this probability.
FALSE_ALARMS = 0.05
#: Their noise and what the update leaves of them depend on each other, and alternate this often.
NOISE_ROUNDS = 8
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
    experiment, _ = start_for_prediction(fitted.unknowns.spec, experiment, [], noise)
    fitted, experiment = _with_own_start(fitted.of_run(None), experiment)
    is_wanted = experiment.table[IS_WANTED].to_numpy(bool)
    forecast = replace(
        experiment, table=experiment.table[is_wanted], times=experiment.times[is_wanted]
    )
    unknowns = fitted.unknowns
    if np.isnan(experiment.measured(output_names(unknowns.spec))).all():
        return RunToPredict(fitted, forecast, 0)

    # The solver need not go beyond the last sample.
    past = replace(experiment, table=experiment.table[~is_wanted])
    past = replace(past, times=experiment.times[~is_wanted])
    check_tables(unknowns.spec, [past], is_fit=True, is_split=False)
    misfit = Misfit.of(unknowns, [past])
    return RunToPredict(_update(fitted, misfit, noise), forecast, 0)


def _with_own_start(fitted: FittedModel, experiment: Experiment) -> tuple[FittedModel, Experiment]:
    """Return the model whose vector holds this run's uncertain initial values, and no other's."""
    unknowns, spec, posterior = fitted.unknowns, fitted.unknowns.spec, fitted.uncertainty
    root = np.hstack([posterior.root, posterior.loose])
    if np.isnan(root).any():
        raise ValueError("The fit could not judge the noise, so it cannot weigh given. Give sigma.")
    initial, initial_by_vector = fitted.initial_values(experiment, None)

    # A start is as uncertain as its first sample, or else as the fitted runs' starts differ.
    sd = np.array([experiment.initial_sd.get(name, 0.0) for name in spec.states])
    is_estimated = initial_by_vector.any(axis=1)
    if len(unknowns.initial) > 1:
        _, _, starts = unknowns.unpack(fitted.vector)
        sd = np.where(is_estimated, starts.std(axis=0, ddof=1), sd)
    is_free = is_estimated | (sd > 0)

    shared = slice(unknowns.n_initial, None)
    vector = np.append(initial[is_free], fitted.vector[shared])
    own_doubt = np.eye(len(vector), is_free.sum()) * sd[is_free]
    root = np.hstack([np.vstack([initial_by_vector[is_free] @ root, root[shared]]), own_doubt])

    free = [name for name, chosen in zip(spec.states, is_free, strict=True) if chosen]
    spec = replace(spec, estimate=(*free, *unknowns.scales), priors={})
    unknowns = replace(unknowns, spec=spec, initial=initial[None], experiment_names=())
    posterior = replace(posterior, root=root, loose=root[:, :0])
    known = {name: value for name, value in experiment.initial.items() if name not in free}
    fitted = replace(fitted, unknowns=unknowns, vector=vector, posterior=posterior)
    return fitted, replace(experiment, initial=known, initial_sd={})


def _update(fitted: FittedModel, misfit: Misfit, noise: dict[str, ColumnNoise]) -> FittedModel:
    """Apply Bayes' rule to the samples in ``misfit``."""
    run = Run(misfit, misfit.evaluate(fitted.vector))
    residuals, jacobian = run.linearize(fitted.vector)
    sd, worth = _sample_noise(fitted, misfit, run.accepted.residuals, noise)
    whitened = run.jacobian * (np.sqrt(worth) / sd)[:, None]
    root, is_informed = _informed_axes(fitted.uncertainty.root, whitened)

    def vector_at(u: np.ndarray) -> np.ndarray:
        return fitted.unknowns.within_limits(fitted.vector + root @ u)

    def step_within_limits(u: np.ndarray, step: np.ndarray) -> np.ndarray:
        if np.array_equal(vector_at(u + step), fitted.vector + root @ (u + step)):
            return step
        return np.linalg.lstsq(root, vector_at(u + step) - vector_at(u))[0]

    def linearize(u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals, jacobian = run.linearize(vector_at(u))
        return residuals, jacobian @ root

    problem = Problem(
        start=np.zeros(root.shape[1]),
        residuals=lambda batch: run.residuals(np.array([*map(vector_at, batch)])),
        linearize=linearize,
        groups=np.arange(len(misfit.measurements.values)),  # each sample has its own noise
        batched=False,
    )
    point, radius = Point(problem.start, residuals, jacobian @ root), FIRST_RADIUS
    every_axis = np.ones(len(problem.start))
    for step in range(MOST_STEPS):
        objective = Objective.starting_at(problem, point)  # whose prior on u is standard normal
        objective = _allowing_for_misfit(objective, point, misfit, sd, worth, step_within_limits)
        curvature = Curvature(objective, point, every_axis * is_informed if step else every_axis)
        if curvature.promised_fall() < SETTLED:
            break
        moved, radius = descend(objective, point, curvature, radius)
        if moved is None:
            break
        point = moved
        sd, worth = _sample_noise(fitted, misfit, run.accepted.residuals, noise)

    shrunk = root @ Curvature(objective, point, every_axis).covariance_root()
    posterior = replace(fitted.uncertainty, root=shrunk)
    return replace(fitted, vector=vector_at(point.parameters), posterior=posterior)


def _informed_axes(root: np.ndarray, whitened: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the root turned to the axes of B, and on which the samples say more than the fit."""
    slopes = whitened @ root
    _, strengths, axes = np.linalg.svd(slopes, full_matrices=len(slopes) < root.shape[1])
    return root @ axes.T, np.pad(strengths > 1, (0, len(axes) - len(strengths)))


def _allowing_for_misfit(
    objective: Objective,
    point: Point,
    misfit: Misfit,
    sd: np.ndarray,
    worth: np.ndarray,
    step_within_limits: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> Objective:
    """Return the objective whose noise also covers what the linearised model cannot explain.

    A column that is worth n independent samples should be left with a χ² of about n. Each further n
    beyond the most that chance allows adds its variance once more. The rounds start from the fit's
    noise, so an unusual run keeps its full weight as long as some u explains it.
    """
    measured = misfit.measurements
    n_independent = np.maximum(np.bincount(measured.output, worth), 1)
    by_chance = special.chdtri(n_independent, FALSE_ALARMS)
    precision = worth / sd**2
    excess = np.zeros(len(measured.names))
    for _ in range(NOISE_ROUNDS):
        with np.errstate(divide="ignore"):
            variance = (1 + excess[measured.output]) / precision
        objective = replace(objective, noise=np.sqrt(variance) / measured.weighting)
        curvature = Curvature(objective, point, sizes=np.ones(len(point.parameters)))
        step = -curvature.solve(curvature.gradient, damping=0.0)
        step = step_within_limits(point.parameters, step)
        left_over = (point.residuals + point.jacobian @ step) * measured.weighting
        chi_square = np.bincount(measured.output, precision * left_over**2)
        excess = np.maximum(chi_square - by_chance, 0) / n_independent
        if not excess.any():
            break
    return objective


def _sample_noise(
    fitted: FittedModel, misfit: Misfit, residuals: np.ndarray, noise: dict[str, ColumnNoise]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's SD, and its worth as a share of an independent sample."""
    measured, [run] = misfit.measurements, misfit.experiments
    rho = dict(zip(noise, fitted.uncertainty.autocorrelation, strict=True))
    sd, worth = np.ones(len(residuals)), np.zeros(len(residuals))
    for name in measured.names:
        own = measured.of(name)
        # A first sample has already given the start. For a volume, say, it is the only sample.
        is_start = own & (run.times[measured.row] == run.t0) & (name in run.sampled)
        if (is_start == own).all():
            continue
        if name not in noise:
            raise ValueError(
                f"given has samples of {name!r}, which the fit had none of, so their noise is "
                f"unknown. Drop that column, or fit with it. The fit measured {list(noise)}."
            )
        modelled = (measured.values + residuals)[own]
        sd[own] = noise[name].sd(modelled, run.stated_sd(name)[measured.row[own]])
        worth[own & ~is_start] = 1 / min(variance_inflation(rho[name]), own.sum())
    return sd, worth
