"""A fitted model, and its prediction of one experiment with bands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from hybriduq.hybrid.ode import _solve
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.definition.user_functions import Values
from hybriduq.hybrid.ode.estimation.misfit import Misfit
from hybriduq.hybrid.ode.estimation.run_to_run import RunToRun
from hybriduq.hybrid.ode.estimation.unknowns import Unknowns
from hybriduq.hybrid.ode.inference.laplace import LaplacePosterior
from hybriduq.hybrid.ode.inference.noise import ColumnNoise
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
        Those that it was fitted to.
    """

    unknowns: Unknowns
    vector: np.ndarray
    posterior: LaplacePosterior | None = None
    seed: int = 0
    never_negative: tuple[str, ...] = ()
    run_to_run: RunToRun | None = None
    experiments: list[Experiment] = field(default_factory=list)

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

    def misfit(self) -> Misfit:
        """Return the misfit to the fitted experiments, with any ``varies`` at their means."""
        return Misfit.of(self.unknowns, self.experiments)

    def of_run(self, index: int | None) -> "FittedModel":
        """Return the model of the fitted experiment ``index``, or with None that of a new run."""
        if self.run_to_run is None:
            return self
        vector, root = self.vector.copy(), self.uncertainty.root.copy()
        entries = self.unknowns.varying_entries
        if index is None:
            own_changes = np.eye(len(vector))[:, entries] * self.run_to_run.spread_of_new_run
            root = np.hstack([root, own_changes])
        else:
            vector[entries] += self.run_to_run.deviations[index]
            root[entries, -self.run_to_run.deviations.size :] += self.run_to_run.root[index]
        posterior = replace(self.uncertainty, root=root)
        return replace(self, vector=vector, posterior=posterior, run_to_run=None)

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
        by_state, by_rest = _solve.sensitivities(
            equations,
            timeline,
            p,
            solution,
            method=method,
            names=list(values),
            free_states=uncertain,
            scales=unknowns.scales,
        )
        by_vector = by_state @ initial_by_vector[uncertain]
        by_vector[..., unknowns.initial_entries.size :] += by_rest
        student_t = stdtrit(fitted.uncertainty.freedom, (1 + level) / 2)
        from_samples = np.linalg.norm(by_state * initial_sd[uncertain], axis=-1)
        sds = np.hypot(fitted.uncertainty.sd(by_vector), from_samples)
        for name, sd in zip(values, sds.T, strict=True):
            if name in noise:
                sd = np.hypot(sd, noise[name].sd(values[name], experiment.stated_sd(name)))
            half_width = student_t * sd
            may_read_negative = name in noise and name not in fitted.never_negative
            least = 0.0 if name in spec.positive and not may_read_negative else -np.inf
            columns[f"{name}_lower"] = np.maximum(values[name] - half_width, least)
            columns[f"{name}_upper"] = values[name] + half_width
    return pd.DataFrame(columns, index=experiment.table.index)
