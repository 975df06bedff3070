"""A model's misfit to its experiments: the residuals, model minus measurement, and their slopes."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from hybriduq.hybrid.ode import _solve
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.data.measurements import TINY, Measurements, collect_measurements
from hybriduq.hybrid.ode.definition.user_functions import Values, array_library, as_rows
from hybriduq.hybrid.ode.equations import HybridEquations
from hybriduq.hybrid.ode.estimation.unknowns import Unknowns

#: The solver's tolerance while the model is far off.
LOOSE = 1e-3
#: Later it is this share of the relative residuals of the output that is fitted best.
ACCURACY = 0.03
#: A trial may march this many steps in each experiment, and more for each corner of an input.
STEPS_PER_EXPERIMENT = 1000
STEPS_PER_CORNER = 15


@dataclass(frozen=True)
class Evaluation:
    """The model at one vector of unknowns.

    Attributes
    ----------
    vector
        Shape ``(K,)``.
    solution
        The states along the experiments.
    residuals
        Shape ``(n,)``, in the order of the measurements.
    tolerance
        The accuracy that is worth having in a solve nearby.
    """

    vector: np.ndarray
    solution: _solve.Solution
    residuals: np.ndarray
    tolerance: float


@dataclass(frozen=True)
class Misfit:
    """The residuals as a function of the unknowns. No method changes anything.

    Attributes
    ----------
    unknowns
        The model, and the layout of its vector.
    experiments
        The runs that it is compared with.
    measurements
        Their measured values.
    timeline
        The same runs as the solvers take them.
    """

    unknowns: Unknowns
    experiments: list[Experiment]
    measurements: Measurements
    timeline: _solve.Timeline

    @classmethod
    def of(cls, unknowns: Unknowns, experiments: list[Experiment]) -> Self:
        """Return the misfit of a model to all the measured values of these experiments."""
        measurements = collect_measurements(unknowns.spec, experiments)
        return cls(unknowns, experiments, measurements, _solve.lay_out(unknowns.spec, experiments))

    def changed(self, **fields: Any) -> "Misfit":
        """Return the misfit of a model that differs in the given fields of `Unknowns`."""
        return replace(self, unknowns=replace(self.unknowns, **fields))

    def pulled(self, is_hidden: np.ndarray | None = None) -> "Misfit":
        """Return the misfit of solutions that are pulled towards the measurements as they go.

        The values that are marked in ``is_hidden``, of shape ``(n,)``, do not pull.
        """
        experiments = self.experiments
        if is_hidden is not None:
            experiments = self.measurements.blanked(experiments, is_hidden)
        timeline = _solve.lay_out(self.unknowns.spec, experiments, pull=True)
        return replace(self, timeline=timeline)

    def overdrawn(self) -> "Misfit":
        """Return the misfit of solutions whose positive states may go below zero.

        A state that is held at zero hides how far the model is from raising it, and has no slope.
        """
        spec = self.unknowns.spec
        return self.changed(spec=replace(spec, overdraft=True)) if spec.has_floor else self

    def evaluate(
        self,
        vector: np.ndarray,
        near: Evaluation | None = None,
        most_steps: float = np.inf,
        *,
        afresh: bool = False,
    ) -> Evaluation:
        """Solve the model, or raise `SimulationError`.

        An evaluation ``near`` this one makes the solve much quicker, and sets its accuracy.
        With ``afresh`` it only does the latter. ``most_steps`` limits the solver's fallback, which
        is to march step by step.
        """
        equations, p, initial = self.unknowns.unpack(vector)
        tolerance = near.tolerance if near else LOOSE
        solution = _solve.solve(
            equations,
            self.timeline,
            p,
            initial,
            tolerance=tolerance,
            guess=near.solution if near and not afresh else None,
            most_marching_steps=most_steps,
        )
        residuals = self._residuals(equations, p, solution.at(self.timeline.rows))
        measured = self.measurements
        with np.errstate(all="ignore"):  # a trial's residuals may overflow
            relative = measured.rms(residuals) / measured.rms(measured.values).clip(min=TINY)
        worthwhile = np.clip(ACCURACY * relative.min(), _solve.TOLERANCE, tolerance)
        return Evaluation(vector, solution, residuals, worthwhile)

    def try_evaluate(self, vector: np.ndarray, near: Evaluation | None = None) -> Evaluation | None:
        """Like `evaluate`, but return None if the solution is hard to find or does not exist."""

        def attempt(vector: np.ndarray, most_steps: int, afresh: bool = False) -> Evaluation | None:
            try:
                return self.evaluate(vector, near, most_steps, afresh=afresh)
            except _solve.SimulationError:
                return None

        evaluation = attempt(vector, 0)
        # A solution nearby can mislead Newton's method, as when a reactant runs out at another
        # time. Shorter trials would then only creep along, and pass for convergence.
        if not evaluation and near and not self.unknowns.network:
            evaluation = attempt(vector, 0, afresh=True)
        # A shorter trial is cheaper than marching, unless even the known point needs marching.
        if evaluation or not near or attempt(near.vector, 0):
            return evaluation
        n_corners = self.timeline.is_corner.sum()
        return attempt(
            vector, STEPS_PER_EXPERIMENT * len(self.experiments) + STEPS_PER_CORNER * n_corners
        )

    def jacobian(
        self, evaluation: Evaluation, chain_rule: _solve.ChainRule | None = None
    ) -> np.ndarray:
        """Return the derivatives of the residuals by the vector, of shape ``(n, K)``.

        A ``chain_rule`` puts other weights in the place of the network's.
        """
        unknowns, measured = self.unknowns, self.measurements
        equations, p, _ = unknowns.unpack(evaluation.vector)
        by_own_initial, by_rest = unknowns.sensitivities(
            equations, self.timeline, p, evaluation.solution, measured.names, chain_rule=chain_rule
        )
        cells = measured.row, measured.output
        by_initial = np.zeros((len(measured.values), unknowns.initial_entries.size))
        own_entries = unknowns.initial_entries[measured.experiment]
        np.put_along_axis(by_initial, own_entries, by_own_initial[cells], axis=1)
        return np.hstack([by_initial, by_rest[cells]])

    def whitened_residuals(self, point: Evaluation, sd: np.ndarray, alpha: float) -> np.ndarray:
        """Return the terms whose squares sum to χ² = Σ (residual / sd)² + Σ prior² + 2α w'w."""
        of_priors, _ = self.unknowns.prior_residuals(point.vector)
        weights = point.vector[len(self.unknowns.names) :]
        return np.concatenate([point.residuals / sd, of_priors, np.sqrt(2 * alpha) * weights])

    def whitened_jacobian(self, point: Evaluation, sd: np.ndarray, alpha: float) -> np.ndarray:
        """Return the derivatives of `whitened_residuals` by the vector."""
        _, of_priors = self.unknowns.prior_residuals(point.vector)
        of_weights = np.sqrt(2 * alpha) * np.eye(len(point.vector))[len(self.unknowns.names) :]
        return np.vstack([self.jacobian(point) / sd[:, None], of_priors, of_weights])

    def features_at_rows(self, point: Evaluation) -> np.ndarray:
        """Return what the network sees at each row of the tables, ``(n_rows, n_features)``."""
        equations, p, _ = self.unknowns.unpack(point.vector)
        timeline = self.timeline
        y = equations.physical(point.solution.at(timeline.rows))
        return equations.features(timeline.row_times, y, timeline.inputs_of_rows() | p)

    def differentiable(self, vector: torch.Tensor, near: Evaluation) -> torch.Tensor:
        """Return the residuals as a tensor that can be backpropagated."""
        equations, p, initial = self.unknowns.unpack(vector)
        y = _solve.solve_with_gradients(equations, self.timeline, p, initial, near.solution.size)
        return self._residuals(equations, p, y)

    def _residuals(self, equations: HybridEquations, p: Values, y: Any) -> Any:
        xp, measured = array_library(y), self.measurements
        inputs = {name: xp.asarray(u) for name, u in self.timeline.inputs_of_rows().items()}
        observed = equations.observed(xp.asarray(self.timeline.row_times), y, inputs | p)
        outputs = as_rows(observed, measured.names, like=y)
        return outputs[measured.output, measured.row] - xp.asarray(measured.values)
