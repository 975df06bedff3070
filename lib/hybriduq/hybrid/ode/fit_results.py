"""What a fitted `HybridODE` reports: its estimates, their distribution, its summary and figures."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from hybriduq.checks import check_level
from hybriduq.hybrid.noise import ColumnNoise
from hybriduq.hybrid.ode import report
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.definition.arguments import NETWORK_FOLLOWS, Specification
from hybriduq.hybrid.ode.estimation.fitting import Outcome
from hybriduq.hybrid.ode.estimation.new_run import expect_new_run
from hybriduq.hybrid.ode.simulation.prediction import FittedModel
from hybriduq.threads import single_threaded_torch

if TYPE_CHECKING:  # these are slow to import, so the methods that need them do it
    from matplotlib.figure import Figure

    from hybriduq.hybrid.ode.doe.planning import NextExperiment
    from hybriduq.hybrid.ode.inference.profiles import Profile
    from hybriduq.uncertainty.inputs import Ensemble


class FitResults:
    """The part of `HybridODE` that only reads its fit. That class describes the attributes."""

    structure: Specification
    _fitted: FittedModel
    _given_noise: np.ndarray | None = None
    #: For a model from `formulas`: those of the other rows, each with its probability.
    _rivals: Sequence[tuple[Any, float]] = ()
    validation_: pd.DataFrame | None = None
    outliers_: pd.DataFrame
    weighted_ = False

    @property
    def _experiments(self) -> list[Experiment]:
        """The experiments of the fit; none before it."""
        return self._fitted.experiments

    def posterior(self) -> Any:
        """Return the estimates' joint distribution, as inputs for `analyze` of a `response`.

        Each is normal and cut off at its bounds, or log-normal where that follows the misfit
        better, as for a pre-exponential factor. For a hybrid, the fixed input ``network_follows``
        makes the network compensate for each draw, as it does in the fit. A parameter that
        differs between runs has the distribution of a new run's value. If several runs' starts were
        estimated, an input such as ``A_start_error`` stands for the error of a response's start.
        """
        from hybriduq.hybrid.ode.inference.marginals import marginal_distributions, start_errors
        from hybriduq.uncertainty.inputs import Correlated

        errors = self.summary()["standard error"].filter(self._fitted.unknowns.spec.estimate)
        if errors.empty or not np.isfinite(errors).all():
            raise ValueError(f"There is no distribution of parameters. {self.identifiability_}")
        new_run = self._fitted.of_run(None)
        marginals = marginal_distributions(new_run)
        entries = [new_run.unknowns.labels.index(name) for name in marginals]
        joint = Correlated(marginals, new_run.uncertainty.correlation[np.ix_(entries, entries)])
        joint |= start_errors(self._fitted)
        return joint | {NETWORK_FOLLOWS: 1.0} if self.structure.has_network else joint

    def network_posterior(self, size: int = 200) -> "Ensemble":
        """Return posterior draws of the network, as an `Ensemble` for a response's ``network``.

        A draw also moves the estimated quantities that are not given to the response.

        Parameters
        ----------
        size
            The number of draws.
        """
        from hybriduq.uncertainty.inputs import Ensemble

        self._require_fit(network=True)
        return Ensemble(size, is_endless=True)

    @property
    def noise_parts_(self) -> dict[str, ColumnNoise]:
        """The ``absolute`` and the ``relative`` part of the noise, by column."""
        return self._noise_of(self._fitted)

    def _noise_of(self, fitted: FittedModel) -> dict[str, ColumnNoise]:
        return dict(zip(self.noise_, fitted.uncertainty.noise_parts, strict=True))

    def summary(self) -> pd.DataFrame:
        """Return each estimated quantity with its standard error and a remark."""
        return report.parameter_table(self._fitted, self.noise_parts_)

    @single_threaded_torch()
    def profile(self, name: str, level: float = 0.95) -> "Profile":
        """Return an estimate's profile likelihood, with its confidence ``interval``.

        The quantity is moved step by step, and everything else is refitted each time. Unlike a
        standard error, this shows an interval that is lopsided or open on one side.

        Parameters
        ----------
        name
            A row of `summary`: a parameter, or an initial value such as ``"A[2]"``.
        level
            The confidence level of the interval.
        """
        from hybriduq.hybrid.ode.inference.profiles import trace_profile

        self._require_fit(level=level)
        if self.structure.varies:
            raise ValueError("profile needs a model without varies. Use standard_errors_ here.")
        return trace_profile(self._fitted, self.history_, name, level)

    @single_threaded_torch()
    def formulas(self, term: str, *, features: Sequence[str] | None = None) -> pd.DataFrame:
        """Return formulas that could replace a term of the network, each refitted, best first.

        A warning says if none fits as well as the network.

        Parameters
        ----------
        term
            A name in ``learn``, or a correction such as ``"dB/dt"``.
        features
            Up to three states or inputs, or ``"t"``, on which the formulas may depend. By default
            they are those that the term's network sees.

        Returns
        -------
        DataFrame
            ``formula`` is text that sympy parses, and ``model`` the `HybridODE` that has it in
            place of the network. That model's bands allow for the other rows. ``constants`` counts
            the formula's fitted numbers, and ``misfit`` is its RMSE over the network's. ``score``
            weighs fit against simplicity, and is counted from the leader's. ``remark`` marks the
            formulas that the data do not rule out, and those that are worse than the network.
        """
        from hybriduq.hybrid.ode.laws import rank_laws, rivals_by_row

        self._require_fit(network=True)
        noise = self._given_noise
        table = rank_laws(
            self._fitted,
            term,
            features,
            structure=self.structure,
            noise=np.full(len(self.noise_), np.nan) if noise is None else noise,
            effective_weights=self.effective_weights_,
            as_model=self._refitted,
        )
        alone = [copy(model) for model in table["model"]]
        for model, rivals in zip(table["model"], rivals_by_row(table["score"]), strict=True):
            model._rivals = [(alone[row], weight) for row, weight in rivals.items()]
        return table

    def _refitted(self, structure: Specification, outcome: Outcome) -> Self:
        """Return a model of another structure, which was fitted to the same experiments."""
        model = copy(self)
        model.structure = structure
        model._adopt(outcome)
        return model

    @single_threaded_torch()
    def next_experiment(
        self,
        times: Any,
        choices: Mapping[str, Any],
        *,
        measure: Sequence[str] | None = None,
        limits: Mapping[str, tuple[float | None, float | None]] | None = None,
        level: float | None = 0.95,
        events: Any = None,
        rng: int | np.random.Generator | None = 0,
    ) -> "NextExperiment":
        """Return the experiment that would teach most about the parameters and the network.

        Parameters
        ----------
        times
            The times of the samples, or a table of them with the inputs that are not chosen.
        choices
            For inputs, and for states' initial values: the ``(low, high)`` range to choose from,
            `Steps` for an input's profile, or a number that is fixed. Other initial values are
            those that `predict` would take.
        measure
            The columns that will be measured; by default all those of the fit.
        limits
            ``(lower, upper)`` limits on states and observed quantities, with None for no limit.
            They hold during the whole experiment, between the samples too.
        level
            The level of the band that has to stay within the limits. With None, only the
            prediction itself has to.
        events
            As in `fit`. They are not chosen.
        rng
            The seed of the search.
        """
        from hybriduq.hybrid.ode.doe.planning import plan_experiment

        self._require_fit(level=0.5 if level is None else level)
        options: dict[str, Any] = {"measure": measure, "limits": limits, "level": level, "rng": rng}
        return plan_experiment(self._fitted, self.noise_parts_, times, choices, events, **options)

    def plot(self, *, level: float = 0.95, axes: Any = None) -> "Figure":
        """Draw the fit with its bands and the data, one panel per state and observed quantity.

        Parameters
        ----------
        level
            The probability that a band holds the true value, between 0 and 1. The bands leave out
            the measurement noise.
        axes
            The matplotlib axes to draw on, one for each panel. By default a new figure is made.
        """
        from hybriduq.hybrid.ode.figures import draw_fit

        self._require_fit(level=level)
        return draw_fit(self._fitted, level, axes)

    def plot_network(
        self, against: str | None = None, *, level: float = 0.95, axes: Any = None
    ) -> "Figure":
        """Draw each of the network's terms with its band, along the fitted experiments.

        Parameters
        ----------
        against
            What the horizontal axis shows: a state, an input or the time column. The default is a
            term's feature if it has only one, and otherwise the time.
        level
            The probability that a band holds the true value, between 0 and 1.
        axes
            The matplotlib axes to draw on: one for each name in ``learn``, and then one for each in
            ``correct``. By default a new figure is made.
        """
        from hybriduq.hybrid.ode.figures import draw_terms

        self._require_fit(network=True, level=level)
        return draw_terms(self._fitted, against, level, axes)

    def _adopt(self, outcome: Outcome) -> None:
        """Make a fit this model's own, and set the attributes that describe it."""
        trained, given_noise = outcome.trained, self._given_noise
        n_outputs = len(trained.misfit.measurements.names)
        is_given = np.zeros(n_outputs, bool) if given_noise is None else np.isfinite(given_noise)
        self._fitted = replace(
            self._fitted,
            unknowns=trained.misfit.unknowns,
            vector=trained.fit.parameters,
            posterior=outcome.posterior,
            run_to_run=outcome.run_to_run,
            new_run=expect_new_run(trained, outcome.posterior, is_given),
        )
        self._rivals = ()
        self._publish_training(outcome)
        self._publish_estimates()

    def _publish_estimates(self) -> None:
        """Set the attributes that describe the estimated quantities."""
        fitted, spec = self._fitted, self._fitted.unknowns.spec
        unknowns, posterior = fitted.unknowns, fitted.uncertainty

        def by_name(values: np.ndarray) -> dict[str, Any]:
            groups = {name: values[np.array(unknowns.names) == name] for name in spec.estimate}
            return {name: own.item() if len(own) == 1 else own for name, own in groups.items()}

        given = {name: value for name, value in spec.parameters.items() if name not in spec.learn}
        self.parameters_ = given | by_name(fitted.estimates)
        self.standard_errors_ = by_name(posterior.standard_errors)
        self.correlation_ = pd.DataFrame(posterior.correlation, unknowns.labels, unknowns.labels)
        _, _, initial = unknowns.unpack(fitted.vector)
        self.initial_ = [spec.by_state(row) for row in initial.tolist()]
        is_unidentified = posterior.undetermined | posterior.confounded
        self.unidentified_ = list(compress(unknowns.labels, is_unidentified))
        self.identifiability_ = report.identifiability(fitted, self._noise_of(fitted))
        self.run_values_ = report.run_values(fitted)
        spread = fitted.run_to_run.spread.tolist() if fitted.run_to_run else []
        self.spread_ = dict(zip(spec.varies, spread, strict=True))

    def _publish_training(self, outcome: Outcome) -> None:
        """Set the attributes that describe the residuals and the network."""
        fit, measured = outcome.trained.fit, outcome.trained.misfit.measurements
        network = self._fitted.unknowns.network
        noise = self._fitted.uncertainty.noise
        self.noise_ = dict(zip(measured.names, noise.tolist(), strict=True))
        self.weighted_ = len(fit.noise) > 1 or bool(np.ptp(measured.weighting))
        self.rmse_ = dict(zip(measured.names, measured.rms(fit.residuals).tolist(), strict=True))
        self.sse_ = float(fit.residuals @ fit.residuals)
        self.features_ = list(network.features) if network else []
        self.n_weights_ = network.n_weights if network else 0
        self.effective_weights_ = fit.gamma
        self.log_evidence_ = fit.log_evidence
        self.history_ = fit.history
        self.converged_ = fit.converged
        self.validation_ = outcome.validation

    def _require_fit(self, *, network: bool = False, level: float = 0.5) -> None:
        if network and not self.structure.has_network:
            raise ValueError("This model has no network. Give correct or learn.")
        if not self._experiments:
            raise ValueError("The model is not fitted yet. Call fit first.")
        check_level(level)

    def _describe(self) -> report.Summary:
        parts: report.Summary = [report.heading(self._fitted)]
        if self._experiments:
            parts += report.findings(
                self._fitted,
                self.noise_parts_,
                self.rmse_,
                self.effective_weights_,
                self.converged_,
                self.validation_,
            )
            parts += report.treatment_of_data(self._fitted, self.weighted_, self.outliers_)
        return parts

    def __repr__(self) -> str:
        return report.as_text(self._describe())

    def _repr_html_(self) -> str:
        return report.as_html(self._describe())
