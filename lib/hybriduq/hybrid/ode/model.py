"""Differential equations with unknown parameters, unknown terms, or both.

`HybridODE` is what a user holds. Its methods hand their work to the other modules of this package,
so this page shows the whole course: describe the model, fit it, and then predict with it or pass it
on to `analyze`. The differential equation itself is in `equations`, and the methods that report
a fit, or plan the next experiment from it, are in `fit_results`. `predictor` holds the steps that
all predictions share.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybriduq.hybrid.ode import report
from hybriduq.hybrid.ode.data.measurements import sd_columns
from hybriduq.hybrid.ode.data.reader import checked_tables, read_experiments
from hybriduq.hybrid.ode.data.stacked import split_data
from hybriduq.hybrid.ode.data.starts import estimating_starts, starts_for_fit
from hybriduq.hybrid.ode.definition.arguments import UserFunction, specify
from hybriduq.hybrid.ode.equations import HybridEquations
from hybriduq.hybrid.ode.estimation.fitting import FitOptions
from hybriduq.hybrid.ode.estimation.gross_values import fit_without_gross_values
from hybriduq.hybrid.ode.estimation.mixed_effects import fit_varying
from hybriduq.hybrid.ode.estimation.unknowns import Unknowns
from hybriduq.hybrid.ode.predictor import PredictionSteps
from hybriduq.hybrid.ode.simulation.inside import where_inside
from hybriduq.hybrid.ode.simulation.prediction import FittedModel
from hybriduq.hybrid.ode.simulation.response import Response
from hybriduq.threads import single_threaded_torch


class HybridODE(PredictionSteps):
    """dy/dt = rhs(t, y, p) + network(features), fitted to experiments.

    Parameters
    ----------
    rhs
        ``rhs(t, y, p)`` returns each state's derivative by name. ``y`` and ``p`` map names to torch
        tensors that hold many values at once. A state in ``correct`` may be left out.
    initial
        The states' initial values by name. For a state in ``estimate``, a starting guess, or a
        distribution that is its prior.
    parameters
        The parameters' values by name. For one in ``estimate``, a starting guess or a prior.
    estimate
        The parameters to fit, and states whose initial value is unknown (one for each experiment).
    varies
        Estimated parameters that differ from run to run, around a mean and with a fitted spread.
    inputs
        Columns of the tables that ``rhs`` reads from ``p``. Each is held until its next value.
    interpolate
        The inputs whose values are joined by straight lines instead.
    correct
        The states to whose derivatives the network adds.
    learn
        The entries of ``p`` that the network supplies.
    hidden
        The widths of the network's hidden layers.
    features
        What the network sees: states, inputs, parameters or ``"t"``. By default it sees the states
        and inputs.
        ``{"mu": ["S"], "correct": ["X"]}`` gives a learned term, or the corrections, a network with
        features of its own.
    positive
        The states, learned terms and parameters that cannot go negative.
    bounds
        ``(lower, upper)`` for estimated quantities by name, with None for no bound.
    conserve
        Weighted totals that the corrections leave unchanged: ``["A", "B"]``, ``{"A": 1, "B": 2}``
        or a list of such mappings.
    closed
        Whether those totals are constant. The corrected states then take up whatever ``rhs`` loses.
    stoichiometry
        Reactions such as ``[{"A": -1, "B": 2}]``. The network gives the rate of each.
    observe
        ``observe(t, y, p)`` returns measured quantities that are not states, by name.
    on_event
        ``on_event(t, y, p)`` returns the states that an event changes, and finds the columns of the
        events table in ``p``. Without it, those columns are added to the states of their names.
    t0
        The time at which ``initial`` holds, or ``"first"`` for each table's earliest time.
    rng
        The seed of the starting weights and the posterior draws.

    Attributes
    ----------
    parameters_
        The values of all parameters. Estimated initial values go by their state's name, as arrays
        if there are several experiments.
    standard_errors_
        The errors of the estimated ones, which allow for the network's freedom.
    correlation_
        A table of the estimates' correlations.
    initial_
        Each experiment's initial values.
    spread_
        The SD between runs of each parameter in ``varies``. ``parameters_`` has its mean.
    run_values_
        A table of those parameters' values in each experiment.
    unidentified_
        The names that the data do not determine.
    identifiability_
        A sentence that explains them.
    noise_
        The SD of the noise, by column.
    weighted_
        Whether each column was weighted by its noise.
    outliers_
        A table of the gross errors that the fit set aside, with their experiments and rows.
    rmse_
        The root mean squared residual, by column.
    sse_
        The sum of all squared residuals.
    validation_
        For each measured column, the RMSE of the hybrid and of its white box on held-out data, and
        the coverage of the 95% band there. None without a network, and after Adam.
    features_
        What the fitted network sees.
    n_weights_
        The number of weights in each network.
    effective_weights_
        How many of them the data determine.
    log_evidence_
        The log probability of the data, for comparing networks.
    history_
        A table with one row for each iteration of training.
    converged_
        Whether training reached a minimum, and was not cut off or stuck.
    """

    def __init__(
        self,
        rhs: UserFunction,
        initial: Mapping[str, Any],
        parameters: Mapping[str, Any] | None = None,
        *,
        estimate: Sequence[str] = (),
        varies: Sequence[str] = (),
        inputs: Sequence[str] = (),
        interpolate: Sequence[str] = (),
        correct: Sequence[str] = (),
        learn: Sequence[str] = (),
        hidden: Sequence[int] = (8, 8),
        features: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
        positive: Sequence[str] = (),
        bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
        conserve: Any = None,
        closed: bool = False,
        stoichiometry: Any = None,
        observe: UserFunction | None = None,
        on_event: UserFunction | None = None,
        t0: float | str = 0.0,
        rng: int | np.random.Generator | None = 0,
    ) -> None:
        self.structure = specify(
            rhs=rhs,
            initial=initial,
            parameters=parameters,
            estimate=estimate,
            varies=varies,
            inputs=inputs,
            interpolate=interpolate,
            correct=correct,
            learn=learn,
            hidden=hidden,
            features=features,
            positive=positive,
            bounds=bounds,
            conserve=conserve,
            closed=closed,
            stoichiometry=stoichiometry,
            observe=observe,
            on_event=on_event,
            t0=t0,
        )
        self._seed = int(np.random.default_rng(rng).integers(2**32))
        # Until the fit nothing is unknown, so that a model without a network can simulate at once.
        start = np.array([[*self.structure.initial.values()]])
        self._fitted = FittedModel(Unknowns(self.structure, start, {}), np.empty(0))
        self.outliers_ = report.outlier_table(self._fitted)

    @single_threaded_torch()
    def fit(
        self,
        data: Any,
        time: str = "t",
        *,
        experiment: Hashable | None = None,
        initial: Any = None,
        events: Any = None,
        sigma: float | Mapping[str, float | str] | str | None = None,
        keep_outliers: bool = False,
        optimizer: str = "lm",
        max_iter: int | None = None,
        learning_rate: float = 0.01,
        n_jobs: int = 1,
        progress: bool = True,
    ) -> "HybridODE":
        """Estimate the parameters, initial values and network, and return the model.

        The fit minimises the sum of the squared residuals, each divided by the variance of its
        noise, plus a penalty on the network's weights. A hybrid trains five networks, each without
        a part of the data, stops them where they predict that part best, and joins them.

        Parameters
        ----------
        data
            A table, or a list, mapping or groupby with one for each experiment. Columns named
            after states or observed quantities are measurements. Cells may be blank, and rows in
            any order.
        time
            The name of the time column. Dates count as hours from each experiment's first row.
        experiment
            The column that names the experiments in one long table. False says that a table is a
            single experiment, even if it looks like several.
        initial
            For each table, the initial values that differ from the model's. ``"measured"`` starts
            each experiment at its first samples, and allows for their noise.
        events
            For each table, a table of feeds and withdrawals. A row at an event's time is read just
            before the event.
        sigma
            Known noise SD, for all columns or by column; that of other columns is estimated.
            ``{"A": "A_sd"}`` names a column with each row's SD. ``"estimate"`` estimates all, as
            a hybrid does by default. ``"equal"`` is ordinary least squares. That is the default
            without a network, unless the columns differ a lot in their noise or number of values.
        keep_outliers
            Whether to fit gross errors too, such as a slipped decimal point. By default they are
            set aside, and listed in ``outliers_``.
        optimizer
            ``"lm"`` is Levenberg-Marquardt. ``"adam"`` is gradient descent on a single network,
            without a penalty or any of the checks.
        max_iter
            The most iterations from one start; by default 300, for each of a hybrid's networks 40,
            and for Adam 600.
        learning_rate
            The length of Adam's steps.
        n_jobs
            How many networks are trained at once; -1 for all cores. The result is the same.
        progress
            Whether a hybrid's fit shows a progress bar once it has taken a few seconds.
        """
        options = FitOptions(
            sigma=sigma,
            keep_outliers=keep_outliers,
            optimizer=optimizer,
            max_iter=max_iter,
            learning_rate=learning_rate,
            n_jobs=n_jobs,
            progress=progress,
            rng=np.random.default_rng(self._seed),
        )
        split = split_data(data, experiment)
        experiments = read_experiments(
            self.structure, split, time, initial, events, sd_columns=sd_columns(sigma)
        )
        is_split = experiment is False
        experiments = checked_tables(self.structure, experiments, is_fit=True, is_split=is_split)
        experiments = starts_for_fit(self.structure, experiments)
        spec = estimating_starts(self.structure, experiments)
        if not (spec.estimate or spec.has_network):
            raise ValueError("There is nothing to fit. Give estimate, correct or learn.")

        fit = fit_varying if spec.varies else fit_without_gross_values
        outcome = fit(spec, experiments, options)

        measured = outcome.trained.misfit.measurements
        self._experiment_column = experiment
        self._given_noise = measured.given_noise(sigma)
        self._fitted = replace(
            self._fitted,
            seed=self._seed + 1,
            never_negative=measured.never_negative,
            experiments=experiments,
            outliers=outcome.outliers,
        )
        self._adopt(outcome)
        self.outliers_ = report.outlier_table(self._fitted)
        return self

    def predict(
        self,
        data: Any,
        time: str | None = None,
        *,
        experiment: Hashable | None = None,
        initial: Any = None,
        events: Any = None,
        t0: Any = None,
        given: Any = None,
        level: float | None = None,
        noise: bool = False,
    ) -> Any:
        """Simulate the model. One without a network needs no fit.

        Parameters
        ----------
        data
            A table of times and inputs, several as in `fit`, or an array of times. Measured columns
            give the first samples of ``initial="measured"``. By them, by its name or by its dates,
            a table is also recognised as a fitted run, or as a part of one.
        time
            The name of the time column; by default that of the fit.
        experiment
            As in `fit`; by default the fit's column, if the table has it.
        initial
            As in `fit`. Other initial values are those of the fitted run. For a new run they are
            the model's, and an estimated one is the mean over the experiments.
        events
            As in `fit`; by default those of the fitted run. ``{}`` stands for none.
        t0
            The time or date at which the initial values hold, or ``"first"``; by default that of
            the fitted run, or else the model's.
        given
            The samples so far of a running experiment, as a table like those of `fit`, or one for
            each table. They update its forecast, and leave the model as it is.
        level
            With a level such as 0.95, the columns ``<name>_lower`` and ``<name>_upper`` bound the
            true value.
        noise
            Whether they bound a new measurement instead.

        Returns
        -------
        DataFrame
            The time, the states and the observed quantities, row for row. A list of tables gives
            a list of them, and a mapping or groupby a dict.
        """
        if noise and level is None:
            raise ValueError("noise=True widens the bands. Ask for them too, as in level=0.95.")
        run = dict(experiment=experiment, initial=initial, events=events, t0=t0, given=given)
        return self._predict(HybridEquations.observed, data, time, run, level, noise)

    def learned(
        self, data: Any, time: str | None = None, *, level: float | None = None, **run: Any
    ) -> Any:
        """Like `predict`, with the inputs, the learned terms, and corrections such as ``dA/dt``.

        Parameters
        ----------
        data
            A table of times and inputs, several tables, or an array of times, as in `predict`.
        time
            The name of the time column; by default that of the fit.
        level
            With a level such as 0.95, the columns ``<name>_lower`` and ``<name>_upper`` bound the
            true value.
        **run
            ``experiment``, ``initial``, ``events``, ``t0`` and ``given``, which `predict`
            describes.
        """
        return self._predict(HybridEquations.explained, data, time, run, level)

    def inside(self, data: Any, time: str | None = None, **run: Any) -> Any:
        """Return which rows of a prediction lie where the network has seen data.

        Each table gives a boolean Series. Away from these rows the network fades out, the physics
        answers, and the bands widen. A single network, such as Adam trains, does not fade out.

        Parameters
        ----------
        data
            A table of times and inputs, several tables, or an array of times, as in `predict`.
        time
            The name of the time column; by default that of the fit.
        **run
            ``experiment``, ``initial``, ``events``, ``t0`` and ``given``, which `predict`
            describes.
        """
        self._require_fit(network=True)
        split, runs = self._read(data, time, **run)
        tables = self._tabulate(where_inside(self._fitted), runs, level=None)
        return split.join([table["inside"] for table in tables])

    def response(self, data: Any, time: str | None = None, **run: Any) -> Response:
        """Return the model of one experiment as a callable for `analyze`.

        The callable takes parameters and initial values by name, and returns
        ``{name: (n, n_times)}`` for the states and observed quantities. An input's name replaces
        that column with a constant, or with `Steps` if it is given an array (n, steps). See also
        `network_posterior`.

        Parameters
        ----------
        data
            One table of times and inputs, or an array of times. The callable answers at these
            times.
        time
            The name of the time column; by default that of the fit.
        **run
            ``experiment``, ``initial``, ``events``, ``t0`` and ``given``, which `predict`
            describes.
        """
        _, runs = self._read(data, time, **run)
        if len(runs) > 1:
            raise TypeError("A response describes one experiment. Give one table, not several.")
        return Response(*runs[0])
