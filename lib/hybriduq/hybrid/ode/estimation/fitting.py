"""The course of a fit, from a user's rough starting values to the trained model.

1. Every mechanistic unknown gets a starting value of a sensible magnitude.
2. A purely mechanistic model is trained from there. `_search` decides how many attempts that
   takes, and `weighting` whether it is repeated with weights.
3. A hybrid is first fitted roughly without its network. `_ensemble` then trains and checks several
   networks, or Adam trains a single one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from hybriduq.checks import check_n_jobs
from hybriduq.hybrid.ode import _ensemble, _search, _solve
from hybriduq.hybrid.ode.data.experiments import Experiment, names_of
from hybriduq.hybrid.ode.data.measurements import collect_measurements
from hybriduq.hybrid.ode.data.starts import first_guesses
from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.estimation.misfit import Evaluation, Misfit
from hybriduq.hybrid.ode.estimation.run_to_run import RunToRun
from hybriduq.hybrid.ode.estimation.training_run import Trained, train_by_adam
from hybriduq.hybrid.ode.estimation.unknowns import Unknowns
from hybriduq.hybrid.ode.estimation.weighting import (
    columns_disagree,
    needed_weights,
    weigh_relative_noise,
)
from hybriduq.hybrid.ode.inference.laplace import LaplacePosterior, laplace_posterior
from hybriduq.hybrid.ode.learned.scaling import count_weights, natural_scale, with_network
from hybriduq.hybrid.ode.learned.supplies import find_supplies
from hybriduq.hybrid.problem import check_size

ADAM_EPOCHS = 600
LAST_ITERATIONS = 60  # of a pass that only adjusts a finished fit
BRIEF_ITERATIONS = 25  # of a descent that only tries whether the model can follow the data
#: A parameter that was given as zero starts at this share of its natural scale.
FIRST_SHARE = 0.3


@dataclass(frozen=True)
class Outcome:
    """A fit, its uncertainty, and any held-out errors and differences between its runs.

    ``outliers`` are the positions, among all the measured values, of those that were left out.
    """

    trained: Trained
    posterior: LaplacePosterior
    validation: pd.DataFrame | None = None
    run_to_run: RunToRun | None = None
    outliers: np.ndarray = field(default_factory=lambda: np.empty(0, int))


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `HybridODE.fit` that steer the fit, and the last one of `best_fit`."""

    sigma: Any
    keep_outliers: bool
    optimizer: str
    max_iter: int | None
    learning_rate: float
    n_jobs: int
    progress: bool
    rng: np.random.Generator
    is_refit: bool = False

    def __post_init__(self) -> None:
        optimizer, max_iter, n_jobs = self.optimizer, self.max_iter, self.n_jobs
        if optimizer not in TRAINERS:
            raise ValueError(f"optimizer={optimizer!r}: choose {' or '.join(map(repr, TRAINERS))}.")
        if max_iter is not None and not (isinstance(max_iter, Integral) and max_iter > 0):
            raise ValueError(f"max_iter={max_iter!r}: give a whole number above zero.")
        check_n_jobs(n_jobs)

    @property
    def trainer(self) -> "Trainer":
        """The trainer that ``optimizer`` names."""
        return TRAINERS[self.optimizer]


@dataclass(frozen=True)
class Trainer:
    """A way to fit.

    Attributes
    ----------
    train
        Takes the misfit, the start, the ``noise`` of `TrainingRun.problem`, and the options.
    is_plain
        Whether it only lowers the sum of squares: without priors, ``varies`` or any checks.
    """

    train: Callable[[Misfit, np.ndarray, np.ndarray | None, FitOptions], Outcome]
    is_plain: bool


def build_misfit(spec: Specification, experiments: list[Experiment]) -> Misfit:
    """Return the misfit of the model as it was given, before any parameter has a scale."""
    measurements = collect_measurements(spec, experiments)
    initial = np.array([first_guesses(spec, experiment) for experiment in experiments])
    timeline = _solve.lay_out(spec, experiments)
    unknowns = Unknowns(spec, initial, {}, experiment_names=names_of(experiments))

    of_network, of_committee = count_weights(spec)
    in_each_run = len(spec.estimate) + max(of_network, of_committee)
    starts_of_other_runs = unknowns.n_initial - len(unknowns.free_states)
    check_size(len(measurements.values), in_each_run + starts_of_other_runs)
    _solve.check_fit(timeline, len(measurements.names), in_each_run)
    _solve.check_weights(len(measurements.values), of_network)
    return Misfit(unknowns, experiments, measurements, timeline)


def fit_experiments(
    spec: Specification, experiments: list[Experiment], options: FitOptions
) -> Outcome:
    """Fit the model to all the measured values of these experiments."""
    misfit = build_misfit(spec, experiments)
    noise = _noise_to_weigh_by(misfit, options.sigma)
    misfit, start = _first_guess(misfit)

    if options.trainer.is_plain and misfit.unknowns.priors:
        raise ValueError(
            f"optimizer={options.optimizer!r} is plain least squares, without priors. Use 'lm'."
        )
    n_values = len(misfit.measurements.values)
    if not spec.has_network and n_values + len(misfit.unknowns.priors) < len(start):
        raise ValueError(
            f"{n_values} measured values cannot determine the {len(start)} unknowns "
            f"{misfit.unknowns.labels}. Estimate fewer, or add data."
        )
    return options.trainer.train(misfit, start, noise, options)


def fit_briefly(spec: Specification, experiments: list[Experiment], options: FitOptions) -> Trained:
    """Descend once from the guess, without any network, other starts or checks."""
    misfit = build_misfit(spec, experiments)
    noise = _noise_to_weigh_by(misfit, options.sigma)
    misfit, start = _first_guess(misfit)
    return _search.descend_from(misfit, misfit.evaluate(start), noise, BRIEF_ITERATIONS)


def _noise_to_weigh_by(misfit: Misfit, sigma: Any) -> np.ndarray | None:
    """Return the ``noise`` of `TrainingRun.problem` with which the fit begins."""
    spec, measured = misfit.unknowns.spec, misfit.measurements
    # A penalty, or a spread between runs, is weighed against the noise of each column.
    needs_noise = spec.has_network or spec.varies
    if isinstance(sigma, str) and sigma == "equal":
        if needs_noise:
            raise ValueError(
                "sigma='equal' is for a model without a network or varies. Leave sigma out, or "
                "give one number as the noise SD of all columns."
            )
        return None
    is_weighted = needs_noise or sigma is not None or measured.is_lopsided
    return measured.given_noise(sigma) if is_weighted else None


def _fit_mechanism(
    misfit: Misfit, start: np.ndarray, noise: np.ndarray | None, options: FitOptions
) -> Trained:
    """Return the best fit without a network. Without ``noise`` it is ordinary least squares."""
    trained = _search.best_fit(misfit, start, noise, options.max_iter, options.is_refit)
    if noise is None:
        return trained
    return weigh_relative_noise(trained, noise, options.max_iter or LAST_ITERATIONS)


def _by_levenberg_marquardt(
    misfit: Misfit, start: np.ndarray, noise: np.ndarray | None, options: FitOptions
) -> Outcome:
    """Search for a mechanistic model's best fit, or train and check a hybrid's networks."""
    spec, max_iter = misfit.unknowns.spec, options.max_iter
    given_noise = misfit.measurements.given_noise(options.sigma)
    if not spec.has_network:
        trained = _fit_mechanism(misfit, start, noise, options)
        weights = needed_weights(trained) if noise is None and options.sigma is None else None
        if weights is not None:
            weighted = _fit_mechanism(misfit, start, weights, options)
            if not columns_disagree(trained, weighted):
                trained = weighted
        return Outcome(trained, laplace_posterior(trained, np.isfinite(given_noise)))

    _, p, _ = misfit.unknowns.unpack(start)
    misfit = misfit.changed(spec=replace(spec, supplies=find_supplies(misfit, p)))
    checked = _ensemble.fit_ensemble(
        misfit,
        _fit_roughly(misfit, start).vector,
        given_noise,
        max_iter=max_iter,
        rng=options.rng,
        n_jobs=options.n_jobs,
        progress=options.progress,
    )
    return Outcome(*checked)


def _by_adam(
    misfit: Misfit, start: np.ndarray, noise: np.ndarray | None, options: FitOptions
) -> Outcome:
    """Descend by plain least squares, with a single network if the model has one."""
    if misfit.unknowns.spec.has_network:
        rough = _fit_roughly(misfit, start)
        hybrid = with_network(misfit.pulled(), rough, options.rng)
        misfit = replace(misfit, unknowns=hybrid.unknowns)
        start = misfit.unknowns.silent(rough.vector)
    epochs = options.max_iter or ADAM_EPOCHS
    trained = train_by_adam(misfit, start, noise, epochs, options.learning_rate)
    given_noise = misfit.measurements.given_noise(options.sigma)
    return Outcome(trained, laplace_posterior(trained, np.isfinite(given_noise)))


#: The values of the argument ``optimizer``.
TRAINERS = {
    "lm": Trainer(_by_levenberg_marquardt, is_plain=False),
    "adam": Trainer(_by_adam, is_plain=True),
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
