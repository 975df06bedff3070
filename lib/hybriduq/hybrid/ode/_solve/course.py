"""One experiment, to be run with other parameters, initial values and inputs than its own.

Marching serves a whole batch with each call of the equations, but needs about a thousand calls.
Newton's method needs a few calls for each run. A network makes every call costly, so a few runs of
a hybrid are quicker one by one. But only marching gives a run the same last digits in any batch,
which an analysis needs for outputs that hardly vary. A search for a recipe does not.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hybriduq.hybrid.ode._solve.collocation import solve
from hybriduq.hybrid.ode._solve.differences import evaluate_copies
from hybriduq.hybrid.ode._solve.marching import solve_batch
from hybriduq.hybrid.ode._solve.pulses import FULL_SCAN
from hybriduq.hybrid.ode._solve.radau import Solution
from hybriduq.hybrid.ode._solve.safeguards import SimulationError
from hybriduq.hybrid.ode._solve.timeline import Timeline, lay_out
from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.definition.user_functions import (
    Values,
    as_rows,
    output_names,
    select_points,
)
from hybriduq.hybrid.ode.equations import HybridEquations

#: Times that differ by less than this share of the experiment are the same, like 0.3 and 3 × 0.1.
SAME_TIME = 1e-9
#: The estimate of `solve` is cautious: it is far more accurate than this, except at a jump in rhs.
SINGLE_TOLERANCE = 1e-5
#: A batch's calls cost as much as this many more runs in it. A single run costs as much as one in a
#: batch for each state, and more if it has to end a step at more than the second number of rows.
RUNS_PER_BATCH, USUAL_STEPS = 128, 100
#: A run with fewer states is no quicker, since its time goes to the calls themselves.
FEWEST_STATES = 4


class SingleRun(NamedTuple):
    """A run that was solved alone. Its ``outputs`` have shape ``(n_outputs, n_rows)``."""

    timeline: Timeline
    p: Values
    solution: Solution
    outputs: np.ndarray


class Course:
    """The times, inputs and events of an experiment.

    Its methods take the ``values`` of m runs by name. Each is a number or has shape ``(m,)``. An
    input may also have shape ``(m, steps)``: for each run, a profile of equal steps.
    """

    def __init__(self, spec: Specification, experiment: Experiment) -> None:
        self.spec, self.experiment = spec, experiment
        self.timeline = lay_out(spec, [experiment])
        self.names = output_names(spec)

    def simulate(self, equations: HybridEquations, values: Values, n_runs: int) -> Values:
        """Return the states and the observed quantities by name, each of shape ``(m, n_rows)``."""
        has_one_network = np.ndim(equations.weights) == 1
        is_recipe = any(np.ndim(value) == 2 for value in values.values())
        if has_one_network and is_recipe and self.is_quicker_singly(n_runs, n_runs):
            with suppress(SimulationError):  # if one run has to march, so may all
                runs = self.singly(equations, values, range(n_runs), most_marching_steps=0)
                outputs = np.stack([run.outputs for run in runs], axis=1)
                return dict(zip(self.names, outputs, strict=True))

        timeline, p, initial = self._set_up(values, n_runs)
        solved = solve_batch(equations, timeline, p, initial)
        # Each row is one copy of the runs.
        inputs = {name: column[:, None] for name, column in timeline.inputs_of_rows().items()}
        for name in timeline.profiles:
            inputs[name] = self._profile_at(timeline.row_times, values[name])
        rows = timeline.row_times[:, None], solved.swapaxes(0, 1), inputs | p
        outputs = evaluate_copies(self._observed, equations, *rows)
        return dict(zip(self.names, outputs.swapaxes(1, 2).copy(), strict=True))

    def is_quicker_singly(self, n_solves: int, n_runs: int) -> bool:
        """Return whether so many single solves of a hybrid take less time than such a batch."""
        timeline = self.timeline
        density = max(len(timeline.span) / (USUAL_STEPS + len(timeline.leg_firsts)), 1)
        cost_of_one = max(len(self.spec.states), FEWEST_STATES) * density
        return n_solves * cost_of_one <= RUNS_PER_BATCH + n_runs

    def singly(
        self,
        equations: HybridEquations,
        values: Values,
        runs: Iterable[int],
        most_marching_steps: float = np.inf,
    ) -> Iterator[SingleRun]:
        """Solve some of the runs by Newton's method, with the first as the guess for the others."""
        guess = None
        for run in runs:
            timeline, p, initial = self._set_up(select_points(values, [run]), 1)
            p = {name: np.asarray(value).item() for name, value in p.items()}
            solution = solve(
                equations,
                timeline,
                p,
                initial.T,
                tolerance=SINGLE_TOLERANCE,
                guess=guess,
                most_marching_steps=most_marching_steps,
            )
            guess = guess or replace(solution, n_scanned=FULL_SCAN)  # others may have other pulses
            rows = timeline.row_times, solution.at(timeline.rows), timeline.inputs_of_rows() | p
            yield SingleRun(timeline, p, solution, self._observed(equations, *rows))

    def _observed(self, equations: HybridEquations, t: Any, y: Any, p: Values) -> np.ndarray:
        return as_rows(equations.observed(t, y, p), self.names, like=y)

    def _set_up(self, values: Values, n_runs: int) -> tuple[Timeline, Values, np.ndarray]:
        """Return what a solver takes: a timeline, the parameters and initial values ``(n, m)``."""
        states = self.spec.states
        initial = np.array([np.broadcast_to(values[name], n_runs) for name in states])
        p = {name: value for name, value in values.items() if name not in states}
        profiles = {name: p.pop(name) for name in list(p) if np.ndim(p[name]) == 2}
        return self._following(profiles) if profiles else self.timeline, p, initial

    def _following(self, profiles: Values) -> Timeline:
        """Return the timeline on which each run follows its own profiles."""
        experiment, times = self.experiment, self.experiment.times

        # Further rows make each step begin with a segment. They are not read.
        counts = [steps.shape[1] for steps in profiles.values()]
        shares = np.unique(np.concatenate([np.arange(count) / count for count in counts]))
        edges = experiment.t0 + self._duration * shares
        known = np.append(times, experiment.event_times)
        edges = edges[np.abs(edges[:, None] - known).min(axis=1) > SAME_TIME * self._duration]
        timeline = lay_out(self.spec, [replace(experiment, times=np.append(times, edges))])

        # The table's own columns give way to the profile that is largest, which is the only one if
        # there is one run. Otherwise it serves the search for a pulse that the input multiplies.
        inputs, slopes = timeline.inputs.copy(), timeline.slopes.copy()
        row_inputs, is_corner = self.timeline.row_inputs.copy(), timeline.is_corner.copy()
        by_segment = {}
        for name, steps in profiles.items():
            column, largest = self.spec.inputs.index(name), np.abs(steps).max(axis=1).argmax()
            by_segment[name] = self._profile_at(timeline.start, steps)
            inputs[:, column], slopes[:, column] = by_segment[name][:, largest], 0
            row_inputs[:, column] = self._profile_at(times, steps[[largest]])[:, 0]
            is_corner[1:] |= np.diff(self._step_at(timeline.start, steps.shape[1])) != 0
        return replace(
            timeline,
            is_corner=is_corner,
            inputs=inputs,
            slopes=slopes,
            profiles=by_segment,
            rows=timeline.rows[: len(times)],
            row_times=times,
            row_inputs=row_inputs,
        )

    @property
    def _duration(self) -> float:
        """The time that a profile's steps divide: from the start to the last row."""
        return self.experiment.times.max() - self.experiment.t0 or 1.0

    def _step_at(self, times: np.ndarray, count: int) -> np.ndarray:
        """Return the step at each time. A row at which one begins shows it, as in a table."""
        shares = (times - self.experiment.t0) / self._duration + SAME_TIME
        return np.minimum(shares * count, count - 1).astype(int)

    def _profile_at(self, times: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the profiles ``steps (m, count)`` at some times, of shape ``(n_times, m)``."""
        return steps.T[self._step_at(times, steps.shape[1])]
