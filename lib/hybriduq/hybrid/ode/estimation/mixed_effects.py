"""The fit of a model whose parameters differ from run to run: a nonlinear mixed-effects model.

In run e a parameter has the value k + η_e, where η_e is normal with the SD τ. The fit alternates:

1. With η held, it is an ordinary fit, in which η_e is one more input of run e.
2. With the model linearised there, the residuals are r + J δx + Z δη, for the common vector x.
   That is a linear mixed model. It gives τ by restricted maximum likelihood, and a step in η.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybriduq.covariance import best_response, symmetric_root
from hybriduq.hybrid.ode import _solve
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.data.measurements import SOLVER_ERROR, TINY
from hybriduq.hybrid.ode.definition.arguments import Specification, UserFunction
from hybriduq.hybrid.ode.estimation.fitting import FitOptions, Outcome, fit_experiments
from hybriduq.hybrid.ode.estimation.gross_values import fit_without_gross_values
from hybriduq.hybrid.ode.estimation.misfit import Evaluation, Misfit
from hybriduq.hybrid.ode.estimation.run_to_run import RunToRun, estimate_spread
from hybriduq.hybrid.ode.estimation.training_run import Trained
from hybriduq.hybrid.ode.estimation.unknowns import Unknowns
from hybriduq.hybrid.ode.inference.laplace import LEAST_SINGULAR_VALUE, LaplacePosterior

#: The most Gauss-Newton steps in η, and the shares of each that are tried in turn.
MOST_STEPS, STEP_SHARES = 15, 0.5 ** np.arange(6)
#: A step that lowers χ² by less than this is the last.
SETTLED = 0.01
#: The limit on E v, since the linear mixed model's time grows with its cube.
MOST_DEVIATIONS = 2000


def fit_varying(spec: Specification, experiments: list[Experiment], options: FitOptions) -> Outcome:
    """Fit a model with ``varies``."""
    _check(spec, len(experiments), options)
    shifted = with_deviations_as_inputs(spec)
    eta = np.zeros((len(experiments), len(spec.varies)))
    pooled = outcome = fit_without_gross_values(shifted, carrying(experiments, spec, eta), options)
    experiments = pooled.trained.misfit.experiments  # without those values
    given_noise = pooled.trained.misfit.measurements.given_noise(options.sigma)
    held = poorly_determined(
        pooled.trained.misfit.unknowns, pooled.trained.end.vector, pooled.posterior
    )

    # The first fit takes the variation for relative noise. A second turn weighs the rows rightly,
    # but would cost a hybrid a third training.
    for _ in range(1 if spec.has_network else 2):
        model = _descend(outcome.trained, eta, given_noise, held)
        eta = model.eta
        if not spec.has_network:
            _, reached, _ = model.misfit.unknowns.unpack(model.point.vector)
            shifted = replace(shifted, parameters=reached)
        runs = carrying(experiments, spec, eta)
        outcome = fit_experiments(shifted, runs, replace(options, is_refit=True))

    outcome = with_spread(outcome, spec, eta, given_noise, held)
    # With η as inputs, the last fit seems to know their scale. And the η of a held-out run came
    # from its own data. So only the first fit can say what is undetermined, and how it predicts.
    undetermined = outcome.posterior.undetermined | pooled.posterior.undetermined
    posterior = replace(outcome.posterior, undetermined=undetermined)
    return replace(
        outcome, posterior=posterior, validation=pooled.validation, outliers=pooled.outliers
    )


def poorly_determined(
    unknowns: Unknowns, vector: np.ndarray, posterior: LaplacePosterior
) -> list[int]:
    """Return the entries of the common parameters whose standard error exceeds their value.

    The steps in η hold them. If only k / K is determined, shrinking both would do the work of any
    η of k at no cost, and τ would collapse.
    """
    errors = posterior.standard_errors
    is_open = errors > np.abs(vector[: len(errors)])
    is_open[: unknowns.n_initial] = is_open[unknowns.varying_entries] = False
    return np.flatnonzero(is_open).tolist()


def _check(spec: Specification, n_runs: int, options: FitOptions) -> None:
    if n_runs < 2:
        raise ValueError(
            f"varies={list(spec.varies)} needs at least two experiments to compare, and better "
            "five. Give a list of tables, or name the column of a long one with experiment=."
        )
    if options.trainer.is_plain:
        raise ValueError(
            f"optimizer={options.optimizer!r} is plain least squares, without varies. Use 'lm'."
        )
    if n_runs * len(spec.varies) > MOST_DEVIATIONS:
        raise ValueError(
            f"varies has {len(spec.varies)} values in each of {n_runs} experiments, over the limit "
            f"of {MOST_DEVIATIONS} in all. Let fewer parameters vary, or use fewer experiments."
        )


def _input_name(parameter: str) -> str:
    return f"deviation of {parameter}"


@dataclass(frozen=True)
class _Shifted:
    """One of the user's functions, which finds k + η in ``p`` under the name k."""

    function: UserFunction
    names: Sequence[str]

    def __call__(self, t: Any, y: dict[str, Any], p: dict[str, Any]) -> Any:
        return self.function(t, y, p | {k: p[k] + p[_input_name(k)] for k in self.names})


def with_deviations_as_inputs(spec: Specification) -> Specification:
    """Return the model in which each η is an input, to be supplied by `carrying`."""
    functions: dict[str, Any] = {
        role: _Shifted(function, spec.varies)
        for role in ("rhs", "observe", "on_event")
        if (function := getattr(spec, role))
    }
    return replace(spec, **functions, inputs=(*spec.inputs, *map(_input_name, spec.varies)))


def carrying(
    experiments: Sequence[Experiment], spec: Specification, eta: np.ndarray
) -> list[Experiment]:
    """Return the experiments, each with its row of ``eta`` as constant inputs."""
    carrying = []
    for experiment, row in zip(experiments, eta, strict=True):
        start = np.array([experiment.t0])
        own = {_input_name(name): (start, row[[i]]) for i, name in enumerate(spec.varies)}
        carrying.append(replace(experiment, inputs=experiment.inputs | own))
    return carrying


class _MixedModel:
    """The linear mixed model at one x and η. All its rows are divided by their SD.

    ``given`` is each output's noise SD, or NaN, and the ``held`` entries of x do not move.

    Attributes
    ----------
    noise
        Each output's noise SD.
    effects
        τ, the best η, and its covariance.
    x_by_eta
        Shape ``(K, E v)``. How far the best x moves for a unit change of each η.
    """

    def __init__(
        self,
        misfit: Misfit,
        point: Evaluation,
        eta: np.ndarray,
        alpha: float,
        given: np.ndarray,
        held: Sequence[int],
    ) -> None:
        self.misfit, self.point, self.eta, self.alpha = misfit, point, eta, alpha
        unknowns, measured = misfit.unknowns, misfit.measurements
        own_noise = measured.rms(point.residuals / measured.weighting)
        least_noise = SOLVER_ERROR * measured.rms(measured.values) + TINY
        self.noise = np.where(np.isnan(given), np.maximum(own_noise, least_noise), given)
        widened = self.noise * np.sqrt(measured.redundancy(point.residuals))
        self.sd = widened[measured.output] * measured.weighting

        # J, with a row for each prior and each weight's penalty below those of the measurements.
        by_x = misfit.whitened_jacobian(point, self.sd, alpha)

        # Z: a run's η acts as the parameter itself does, on that run's rows alone.
        by_eta = np.zeros((len(by_x), *eta.shape))
        rows = np.arange(len(self.sd))
        by_eta[rows, measured.experiment] = by_x[rows][:, unknowns.varying_entries]
        by_eta = by_eta.reshape(len(by_x), -1)

        # Whatever x can imitate says nothing of η. Taking it out makes the likelihood restricted.
        by_x[:, list(held)] = 0
        changes = np.column_stack([misfit.whitened_residuals(point, self.sd, alpha), by_eta])
        moves = best_response(by_x, changes, LEAST_SINGULAR_VALUE)
        left_over = changes + by_x @ moves
        residuals, slopes = left_over[:, 0], left_over[:, 1:]
        self.x_by_eta = moves[:, 1:]

        guesses = [unknowns.scales[name] for name in unknowns.spec.varies]
        self.effects = estimate_spread(
            curvature=slopes.T @ slopes,
            pull=-slopes.T @ (residuals - slopes @ eta.ravel()),
            sizes=np.maximum(np.abs(point.vector[unknowns.varying_entries]), guesses),
            first=np.abs(eta).max(axis=0),
        )
        self.eta_step = self.effects.deviations - eta
        self.x_step = moves[:, 0] + self.x_by_eta @ self.eta_step.ravel()

    def chi_square(self, point: Evaluation, eta: np.ndarray) -> float:
        """Return what the step minimises, with this model's noise and τ."""
        residuals = self.misfit.whitened_residuals(point, self.sd, self.alpha)
        return residuals @ residuals + np.sum((eta / self.effects.spread) ** 2)


def _descend(
    trained: Trained, eta: np.ndarray, given_noise: np.ndarray, held: Sequence[int]
) -> _MixedModel:
    """Take Gauss-Newton steps in x and η together, and return the model where they end."""
    alpha = trained.fit.alpha if trained.misfit.unknowns.network else 0.0
    model = _MixedModel(trained.misfit, trained.end, eta, alpha, given_noise, held)
    for _ in range(MOST_STEPS):
        before = model.chi_square(model.point, model.eta)
        for share in STEP_SHARES:
            misfit, point, eta = _stepped(model, share)
            if point and (gain := before - model.chi_square(point, eta)) > 0:
                break
        else:
            break
        model = _MixedModel(misfit, point, eta, alpha, given_noise, held)
        if gain < SETTLED:
            break
    return model


def _stepped(model: _MixedModel, share: float) -> tuple[Misfit, Evaluation | None, np.ndarray]:
    """Return the misfit, its solution and η after a share of the step, within the bounds."""
    unknowns = model.misfit.unknowns
    limits, entries = unknowns.limits, unknowns.varying_entries
    x = unknowns.within_limits(model.point.vector + share * model.x_step)
    eta = np.clip(model.eta + share * model.eta_step, *(limits[:, entries] - x[entries]))
    experiments = carrying(model.misfit.experiments, unknowns.spec, eta)
    timeline = _solve.lay_out(unknowns.spec, experiments)
    misfit = replace(model.misfit, experiments=experiments, timeline=timeline)
    return misfit, misfit.try_evaluate(x, near=model.point), eta


def with_spread(
    outcome: Outcome,
    spec: Specification,
    eta: np.ndarray,
    given_noise: np.ndarray,
    held: Sequence[int],
) -> Outcome:
    """Return the last fit for the user's own model, with all that the uncertain η add to it."""
    trained, posterior = outcome.trained, outcome.posterior
    alpha = trained.fit.alpha if spec.has_network else 0.0

    # That fit took η as known, and so did not count the values that were spent on it.
    first = _MixedModel(trained.misfit, trained.end, eta, alpha, posterior.noise, held)
    spent = first.effects.n_determined
    spare = np.sum(1 - trained.fit.leverages)
    factors = np.where(np.isnan(given_noise), np.sqrt(spare / max(spare - spent, 1)), 1.0)
    noise = posterior.noise * factors
    noise_parts = [
        replace(part, absolute=factor * part.absolute, relative=factor * part.relative)
        for part, factor in zip(posterior.noise_parts, factors.tolist(), strict=True)
    ]

    model = _MixedModel(trained.misfit, trained.end, eta, alpha, noise, held)
    tau = np.tile(model.effects.spread, len(eta))
    eta_root = tau[:, None] * symmetric_root(model.effects.covariance / np.outer(tau, tau))
    root = np.hstack([factors.max() * posterior.root, model.x_by_eta @ eta_root])
    own_spec = replace(spec, supplies=trained.misfit.unknowns.spec.supplies)
    return Outcome(
        replace(trained, misfit=trained.misfit.changed(spec=own_spec)),
        replace(posterior, root=root, noise=noise, noise_parts=noise_parts),
        run_to_run=RunToRun(model.effects.spread, eta, eta_root.reshape(*eta.shape, -1)),
    )
