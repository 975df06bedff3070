"""A fitted model, and its prediction of one experiment with bands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from hybriduq.hybrid.noise import ColumnNoise
from hybriduq.hybrid.ode import _solve
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.data.measurements import collect_measurements
from hybriduq.hybrid.ode.definition.user_functions import Values
from hybriduq.hybrid.ode.estimation.misfit import Misfit
from hybriduq.hybrid.ode.estimation.new_run import NewRun
from hybriduq.hybrid.ode.estimation.run_to_run import RunToRun
from hybriduq.hybrid.ode.estimation.unknowns import Unknowns
from hybriduq.hybrid.ode.inference.laplace import LaplacePosterior
from hybriduq.threads import single_threaded_torch


@dataclass(frozen=True)
class FittedModel:
    """All that a prediction needs. Before a fit, it holds the values as they were given.

    Attributes
    ----------
    unknowns
        The model, and the layout of its vector.
    vector
        Shape ``(K,)``. The fitted values.
    posterior
        Their distribution, or None before a fit.
    seed
        The seed of the draws from it.
    never_negative
        The outputs whose measurements were never negative, even with their noise.
    run_to_run
        How the parameters in ``varies`` differ between runs. The vector holds their means.
    experiments
        Those that it was fitted to, as they were given.
    outliers
        The positions, among their measured values, of those that the fit left out.
    new_run
        How another run may differ from them.
    """

    unknowns: Unknowns
    vector: np.ndarray
    posterior: LaplacePosterior | None = None
    seed: int = 0
    never_negative: tuple[str, ...] = ()
    run_to_run: RunToRun | None = None
    experiments: list[Experiment] = field(default_factory=list)
    outliers: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    new_run: NewRun | None = None

    @property
    def estimates(self) -> np.ndarray:
        """The mechanistic entries of the vector."""
        return self.vector[: len(self.unknowns.names)]

    @property
    def uncertainty(self) -> LaplacePosterior:
        """The posterior, for callers that cannot do without one."""
        if self.posterior is None:
            raise ValueError("The model is not fitted yet. Call fit first.")
        return self.posterior

    @property
    def used_experiments(self) -> list[Experiment]:
        """The fitted experiments, with blanks in place of the outliers."""
        if not len(self.outliers):
            return self.experiments
        measured = collect_measurements(self.unknowns.spec, self.experiments)
        return measured.blanked(
            self.experiments, np.isin(range(len(measured.values)), self.outliers)
        )

    def misfit(self) -> Misfit:
        """Return the misfit to the fitted experiments, with any ``varies`` at their means."""
        return Misfit.of(self.unknowns, self.used_experiments)

    def of_run(self, index: int | None) -> "FittedModel":
        """Return the model of the fitted experiment ``index``, or with None that of a new run."""
        if self.run_to_run is None and self.new_run is None:
            return self
        posterior, vector = self.uncertainty, self.vector.copy()
        if index is None:
            posterior = self._posterior_of_new_run()
        elif self.run_to_run:
            entries, root = self.unknowns.varying_entries, posterior.root.copy()
            vector[entries] += self.run_to_run.deviations[index]
            root[entries, -self.run_to_run.deviations.size :] += self.run_to_run.root[index]
            posterior = replace(posterior, root=root)
        return replace(self, vector=vector, posterior=posterior, run_to_run=None, new_run=None)

    def _posterior_of_new_run(self) -> LaplacePosterior:
        """Return the posterior with a further direction for each quantity that differs by run.

        A new run starts at the mean of the fitted starts, so its direction moves all of those.
        """
        posterior, spread = self.uncertainty, {}
        if self.run_to_run:
            varies = self.unknowns.spec.varies
            spread = dict(zip(varies, self.run_to_run.spread_of_new_run, strict=True))
        if self.new_run:
            spread |= self.new_run.spread
            posterior = replace(
                posterior,
                noise_parts=self.new_run.noise_parts,
                autocorrelation=self.new_run.autocorrelation,
            )
        directions = np.zeros((len(self.vector), len(spread)))
        for column, (name, sd) in enumerate(spread.items()):
            directions[np.flatnonzero(np.array(self.unknowns.names) == name), column] = sd
        return replace(posterior, root=np.hstack([posterior.root, directions]))

    def start_sds(self, experiment: Experiment, index: int | None) -> dict[str, float]:
        """Return the SD of each start that may be a sample, or unlike those of the fitted runs."""
        spread = self.new_run.spread if self.new_run else {}
        sds = {name: spread[name] for name in self.unknowns.spec.states if name in spread}
        for name in sds:
            if index is not None or name in experiment.initial:
                sds[name] = 0.0
        return sds | experiment.initial_sd

    def initial_values(
        self, experiment: Experiment, index: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the initial values, and their derivatives by the vector, ``(n_states, K)``.

        An estimated value is that of the fitted experiment ``index``, or else the mean of all.
        """
        unknowns, spec = self.unknowns, self.unknowns.spec
        sources = unknowns.initial_entries if index is None else unknowns.initial_entries[[index]]
        values = np.array([*(spec.initial | experiment.initial).values()])
        slopes = np.zeros((len(values), len(self.vector)))
        for state, entries in zip(unknowns.free_states, sources.T, strict=True):
            if spec.states[state] not in experiment.initial:
                values[state] = self.vector[entries].mean()
                slopes[state, entries] = 1 / len(entries)
        return values, slopes


class RunToPredict(NamedTuple):
    """An experiment, its model, and the fitted experiment that it stands for, if any."""

    fitted: FittedModel
    experiment: Experiment
    index_in_fit: int | None


@single_threaded_torch()
def predict_experiment(
    fitted: FittedModel,
    experiment: Experiment,
    index: int | None,
    method: Callable[..., Values],
    level: float | None,
    noise: Mapping[str, ColumnNoise],
) -> pd.DataFrame:
    """Solve the model, and tabulate some quantities at the experiment's rows.

    Parameters
    ----------
    fitted
        The model.
    experiment
        The times, inputs and events.
    index
        The fitted experiment whose estimated initial values apply, or None for their mean.
    method
        The method of the equations that returns the quantities by name.
    level
        The probability of the bands, or None for no bands. They linearise the solution in the
        fitted vector.
    noise
        The measurement noise that a quantity's band is to include.
    """
    fitted = fitted.of_run(index)
    unknowns, spec = fitted.unknowns, fitted.unknowns.spec
    equations, p, _ = unknowns.unpack(fitted.vector)
    initial, initial_by_vector = fitted.initial_values(experiment, index)
    timeline = _solve.lay_out(spec, [experiment])
    solution = _solve.solve(equations, timeline, p, initial[None])
    y = solution.at(timeline.rows)
    values = method(equations, experiment.times, y, timeline.inputs_of_rows() | p)
    columns = {experiment.time: experiment.times} | values

    if level is not None:
        # A start that is a first sample is as uncertain as that sample.
        initial_sd = np.array([experiment.initial_sd.get(name, 0.0) for name in spec.states])
        uncertain = np.union1d(unknowns.free_states, np.flatnonzero(initial_sd))
        by_state, by_rest = unknowns.sensitivities(
            equations, timeline, p, solution, list(values), method=method, free_states=uncertain
        )
        by_vector = by_state @ initial_by_vector[uncertain]
        by_vector[..., unknowns.initial_entries.size :] += by_rest
        student_t = stdtrit(fitted.uncertainty.freedom, (1 + level) / 2)
        from_samples = np.linalg.norm(by_state * initial_sd[uncertain], axis=-1)
        sds = np.hypot(fitted.uncertainty.sd(by_vector), from_samples)
        for name, sd, slopes in zip(values, sds.T, by_vector.swapaxes(0, 1), strict=True):
            sd[fitted.uncertainty.is_unbounded(slopes, values[name], fitted.vector)] = np.inf
            if name in noise:
                sd = np.hypot(sd, noise[name].sd(values[name], experiment.stated_sd(name)))
            half_width = student_t * sd
            may_read_negative = name in noise and name not in fitted.never_negative
            least = 0.0 if name in spec.positive and not may_read_negative else -np.inf
            columns[f"{name}_lower"] = np.maximum(values[name] - half_width, least)
            columns[f"{name}_upper"] = values[name] + half_width
    return pd.DataFrame(columns, index=experiment.table.index)
