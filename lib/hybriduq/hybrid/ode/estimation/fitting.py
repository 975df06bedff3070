"""The course of a fit, from a user's rough starting values to the trained model.

1. Every mechanistic unknown gets a starting value of a sensible magnitude.
2. A purely mechanistic model is trained from there. `_search` decides how many attempts that takes.
3. A hybrid is first fitted roughly without its network. `_ensemble` then trains and checks several
   networks, or Adam trains a single one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from hybriduq.hybrid.ode import _ensemble, _search, _solve
from hybriduq.hybrid.ode.data.experiments import Experiment, names_of
from hybriduq.hybrid.ode.data.measurements import collect_measurements
from hybriduq.hybrid.ode.data.starts import first_guesses
from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.estimation.misfit import Evaluation, Misfit
from hybriduq.hybrid.ode.estimation.run_to_run import RunToRun
from hybriduq.hybrid.ode.estimation.training_run import Trained, train_by_adam, train_further
from hybriduq.hybrid.ode.estimation.unknowns import Unknowns
from hybriduq.hybrid.ode.inference.laplace import LaplacePosterior, laplace_posterior, varying_noise
from hybriduq.hybrid.ode.inference.noise import ColumnNoise
from hybriduq.hybrid.ode.learned.scaling import count_weights, natural_scale, with_network
from hybriduq.hybrid.ode.learned.supplies import find_supplies
from hybriduq.hybrid.problem import check_size

ADAM_EPOCHS = 600
LAST_ITERATIONS = 60  # of a pass that only adjusts a finished fit
#: Relative noise depends on the fitted values, so its weights are renewed this many times.
REWEIGHTINGS = 2
#: A parameter that was given as zero starts at this share of its natural scale.
FIRST_SHARE = 0.3


@dataclass(frozen=True)
class Outcome:
    """A fit, its uncertainty, and any held-out errors and differences between its runs."""

    trained: Trained
    posterior: LaplacePosterior
    validation: pd.DataFrame | None = None
    run_to_run: RunToRun | None = None


@dataclass(frozen=True)
class _Options:
    """What a trainer may use of the arguments of `fit_experiments`.

    ``given_noise`` has each output's SD, or NaN where it is to be estimated. ``noise`` is the same,
    or None for an unweighted fit.
    """

    given_noise: np.ndarray
    noise: np.ndarray | None
    max_iter: int | None
    learning_rate: float
    rng: np.random.Generator
    n_jobs: int
    progress: bool
    is_refit: bool


def build_misfit(spec: Specification, experiments: list[Experiment]) -> Misfit:
    """Return the misfit of the model as it was given, before any parameter has a scale."""
    measurements = collect_measurements(spec, experiments)
    initial = np.array([first_guesses(spec, experiment) for experiment in experiments])
    timeline = _solve.lay_out(spec, experiments)
    n_unknowns = len(spec.estimate) + count_weights(spec)
    check_size(len(measurements.values), n_unknowns)
    _solve.check_fit(timeline, len(measurements.names), n_unknowns)
    _solve.check_weights(len(measurements.values), count_weights(spec))
    unknowns = Unknowns(spec, initial, {}, experiment_names=names_of(experiments))
    return Misfit(unknowns, experiments, measurements, timeline)


def fit_experiments(
    spec: Specification,
    experiments: list[Experiment],
    *,
    sigma: Any,
    optimizer: str,
    max_iter: int | None,
    learning_rate: float,
    rng: np.random.Generator,
    n_jobs: int,
    progress: bool,
    is_refit: bool = False,
) -> Outcome:
    """Fit the model. The arguments are those of `HybridODE.fit`, and the last of `best_fit`."""
    misfit = build_misfit(spec, experiments)
    is_weighted = spec.has_network or sigma is not None or misfit.measurements.is_lopsided
    given_noise = misfit.measurements.given_noise(sigma)
    noise = given_noise if is_weighted else None

    misfit, start = _first_guess(misfit)
    n_values = len(misfit.measurements.values)
    if not spec.has_network and n_values + len(misfit.unknowns.priors) < len(start):
        raise ValueError(
            f"{n_values} measured values cannot determine the {len(start)} unknowns "
            f"{misfit.unknowns.labels}. Estimate fewer, or add data."
        )
    check_size(n_values, len(start))
    options = _Options(given_noise, noise, max_iter, learning_rate, rng, n_jobs, progress, is_refit)
    return TRAINERS[optimizer](misfit, start, options)


def _by_levenberg_marquardt(misfit: Misfit, start: np.ndarray, options: _Options) -> Outcome:
    """Search for a mechanistic model's best fit, or train and check a hybrid's networks."""
    spec, noise, max_iter = misfit.unknowns.spec, options.noise, options.max_iter
    if not spec.has_network:
        trained = _search.best_fit(misfit, start, noise, max_iter, options.is_refit)
        if noise is not None:
            trained = _weigh_relative_noise(trained, noise, max_iter or LAST_ITERATIONS)
        return Outcome(trained, laplace_posterior(trained, np.isfinite(options.given_noise)))

    _, p, _ = misfit.unknowns.unpack(start)
    misfit = misfit.changed(spec=replace(spec, supplies=find_supplies(misfit, p)))
    checked = _ensemble.fit_ensemble(
        misfit,
        _fit_roughly(misfit, start).vector,
        options.given_noise,
        max_iter=max_iter,
        rng=options.rng,
        n_jobs=options.n_jobs,
        progress=options.progress,
    )
    return Outcome(*checked)


def _by_adam(misfit: Misfit, start: np.ndarray, options: _Options) -> Outcome:
    """Descend by plain least squares, with a single network if the model has one."""
    if misfit.unknowns.priors:
        raise ValueError("Adam is plain least squares, without priors. Use optimizer='lm'.")
    if misfit.unknowns.spec.has_network:
        rough = _fit_roughly(misfit, start)
        hybrid = with_network(misfit.pulled(), rough, options.rng)
        misfit = replace(misfit, unknowns=hybrid.unknowns)
        start = misfit.unknowns.silent(rough.vector)
        check_size(len(misfit.measurements.values), len(start))
    epochs = options.max_iter or ADAM_EPOCHS
    trained = train_by_adam(misfit, start, options.noise, epochs, options.learning_rate)
    return Outcome(trained, laplace_posterior(trained, np.isfinite(options.given_noise)))


#: The values of the argument ``optimizer``.
TRAINERS: dict[str, Callable[[Misfit, np.ndarray, _Options], Outcome]] = {
    "lm": _by_levenberg_marquardt,
    "adam": _by_adam,
}


def _first_guess(misfit: Misfit) -> tuple[Misfit, np.ndarray]:
    """Return the mechanistic model's misfit, with learned terms as constants, and its start.

    Zero says nothing of a parameter's magnitude, and is a saddle point for a product of two. So it
    is replaced by a value that has a noticeable effect, within the bounds.
    """
    unknowns, spec = misfit.unknowns, misfit.unknowns.spec
    p = dict.fromkeys(spec.learn, 0.0) | spec.parameters
    names = [name for name in spec.estimate + spec.learn if name in p]
    zeros = [name for name in names if p[name] == 0]
    p |= dict.fromkeys(zeros, 1.0)  # until its turn comes, so that it hides no other's effect
    for name in zeros:
        size = FIRST_SHARE * natural_scale(misfit, p | {name: 0.0}, name)
        lower, upper = spec.limits(name)
        p[name] = min(size, upper / 2) if upper > 0 else max(-size, lower / 2)
    start = np.append(unknowns.initial[:, unknowns.free_states], [p[name] for name in names])
    return misfit.changed(scales={name: abs(p[name]) for name in names}), start


def _fit_roughly(misfit: Misfit, start: np.ndarray) -> Evaluation:
    """Fit a hybrid without its network, with its solution pulled towards the measurements."""
    pulled = misfit.overdrawn().pulled()
    return _search.rough_fit(pulled, start).end if len(start) else pulled.evaluate(start)


def _weigh_relative_noise(trained: Trained, noise: np.ndarray, max_iter: int) -> Trained:
    """Train on with a weight for each value, if the estimated noise grows with the values."""
    for _ in range(REWEIGHTINGS):
        parts = varying_noise(trained, is_noise_given=np.isfinite(noise))
        if not parts:
            break
        measured = trained.misfit.measurements
        every_part = [parts.get(i, ColumnNoise(1.0)) for i in range(len(measured.names))]
        sd = measured.noise_sd(every_part, trained.fit.residuals)
        misfit = replace(trained.misfit, measurements=measured.weighted_by(sd))
        trained = train_further(replace(trained, misfit=misfit), noise, max_iter)
    return trained
