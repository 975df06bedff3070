"""A fitted model as a vectorised function of its inputs, which is what `analyze` takes."""

import keyword
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from hybriduq.hybrid.ode import _solve
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.definition.arguments import NETWORK, NETWORK_FOLLOWS, START_ERROR
from hybriduq.hybrid.ode.definition.user_functions import Values, select_points
from hybriduq.hybrid.ode.simulation.draws import DrawnRuns
from hybriduq.hybrid.ode.simulation.prediction import FittedModel
from hybriduq.threads import single_threaded_torch
from hybriduq.uncertainty.runs.calls import note_solution

BATCH = 8192  # runs that are solved together; larger batches leave the processor's cache
BATCH_ENTRIES = 10_000_000  # in their matrices of n × n states, which limits the memory


class Response:
    """A model's outputs at fixed times, as a vectorised function of its inputs by name.

    It takes parameters and initial values, each a number or an array of n runs, and returns
    ``{name: (n, n_times)}`` for the states and observed quantities. With numbers only, n is 1.
    An input may also be an array (n, steps): for each run, a profile of equal steps.
    ``A_start_error`` moves A's start by that many SDs, if it is a sample or that of a new run.
    """

    #: So that `analyze` does not take the solver's error for the effect of an input.
    solver_tolerance = _solve.TOLERANCE

    def __init__(self, fitted: FittedModel, experiment: Experiment, index: int | None) -> None:
        spec = fitted.unknowns.spec
        self.start_sds = fitted.start_sds(experiment, index)
        fitted = fitted.of_run(index)
        self.fitted, self.experiment = fitted, experiment
        self.course = _solve.Course(spec, experiment)
        initial, self.initial_by_vector = fitted.initial_values(experiment, index)
        _, p, _ = fitted.unknowns.unpack(fitted.vector)
        values = p | spec.by_state(initial)
        self.defaults = {name: float(values[name]) for name in values if name not in spec.learn}
        self.optional = spec.inputs + ((NETWORK, NETWORK_FOLLOWS) if spec.has_network else ())
        self.optional += tuple(map(START_ERROR.format, self.start_sds))

    @property
    def __signature__(self) -> Signature:
        defaults = self.defaults | dict.fromkeys(self.optional)
        parameters = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=default)
            for name, default in defaults.items()
            if name.isidentifier() and not keyword.iskeyword(name)
        ]
        if len(parameters) < len(defaults):  # for a name such as "4AP"
            parameters.append(Parameter("others", Parameter.VAR_KEYWORD))
        return Signature(parameters)

    def __repr__(self) -> str:
        return f"Response({', '.join(self.defaults)}) at {len(self.experiment.times)} times"

    @single_threaded_torch()
    def __call__(self, /, **given: Any) -> dict[str, np.ndarray]:
        given, n_runs = self._checked(given)
        given = self._with_starts_moved(given)
        n_states = len(self.fitted.unknowns.spec.states)
        batch = np.clip(BATCH_ENTRIES // n_states**2, 1, BATCH)
        parts = []
        for runs in np.array_split(np.arange(n_runs), np.ceil(n_runs / batch)):
            parts.append(self._run_batch(select_points(given, runs), len(runs)))
        outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if n_runs == 1:  # as when `analyze` checks a function that calls this response
            for values in outputs.values():
                note_solution(values, self.solver_tolerance)
        return outputs

    def _checked(self, given: Values) -> tuple[Values, int]:
        """Return the inputs with one value for each run, and the number of runs."""
        known = [*self.defaults, *self.optional]
        if unknown := [name for name in given if name not in known]:
            raise TypeError(f"The response has no input {unknown}. It takes {known}.")
        arrays = {n: np.asarray(v, float) for n, v in given.items() if v is not None}
        profiles = [name for name, x in arrays.items() if x.ndim == 2 and x.shape[1] > 1]
        inputs = self.fitted.unknowns.spec.inputs
        if constant := [name for name in profiles if name not in inputs]:
            raise ValueError(
                f"{constant} cannot be a profile of steps. Only the model's inputs, {list(inputs)},"
                " may change during a run: declare it with inputs=, or give one value per run."
            )
        arrays = {name: x if name in profiles else x.ravel() for name, x in arrays.items()}
        lengths = {name: len(values) for name, values in arrays.items() if len(values) != 1}
        if len(set(lengths.values())) > 1 or 0 in lengths.values():
            raise ValueError(
                f"Give each input one value, or one per run. Their lengths are {lengths}."
            )
        if bad := [name for name, values in arrays.items() if not np.isfinite(values).all()]:
            raise ValueError(f"The inputs {bad} hold values that are not finite.")
        self.fitted.unknowns.spec.check_initial(arrays)
        n_runs = max(lengths.values(), default=1)
        return {n: np.broadcast_to(x, (n_runs, *x.shape[1:])) for n, x in arrays.items()}, n_runs

    def _with_starts_moved(self, given: Values) -> Values:
        """Turn the errors of starts into initial values. One that is given itself has no error."""
        given, positive = dict(given), self.fitted.unknowns.spec.positive
        for name, sd in self.start_sds.items():
            error = given.pop(START_ERROR.format(name), None)
            if error is not None and sd and name not in given:
                start = self.defaults[name] + sd * error
                given[name] = start.clip(min=0) if name in positive else start
        return given

    def _run_batch(self, given: Values, n_runs: int) -> Values:
        """Return the outputs of some runs, with or without draws of the network."""
        fitted, values = self.fitted, self.defaults | given
        if fitted.unknowns.network and given.keys() & {NETWORK, NETWORK_FOLLOWS}:
            drawn = DrawnRuns(fitted, self.course, self.initial_by_vector, values, given, n_runs)
            return drawn.outputs()
        equations, _, _ = fitted.unknowns.unpack(fitted.vector)
        return self.course.simulate(equations, values, n_runs)
