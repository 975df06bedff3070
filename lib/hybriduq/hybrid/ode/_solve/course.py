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
SAME_TIME = 1e-7
#: An interpolated input makes its steps within this share of the experiment.
RISE_TIME = 1e-6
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

    def is_quicker_singly(self, n_solves: float, n_runs: int) -> bool:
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
        # The table's own columns give way to the profile that is largest, which is the only one if
        # there is one run. Otherwise it serves the search for a pulse that the input multiplies.
        experiment = self.experiment
        for name, steps in profiles.items():
            experiment = with_steps(experiment, name, steps[np.abs(steps).max(axis=1).argmax()])
        interpolate = tuple(name for name in self.spec.interpolate if name not in profiles)
        timeline = lay_out(replace(self.spec, interpolate=interpolate), [experiment])

        edges = np.concatenate([experiment.inputs[name][0] for name in profiles])
        read = slice(len(self.experiment.times))  # the further rows are not
        return replace(
            timeline,
            is_corner=timeline.is_corner | np.isin(timeline.start, edges),
            profiles={name: self._profile_at(timeline.start, x) for name, x in profiles.items()},
            rows=timeline.rows[read],
            row_times=timeline.row_times[read],
            row_inputs=timeline.row_inputs[read],
        )

    def _profile_at(self, times: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the profiles ``steps (m, count)`` at some times, of shape ``(n_times, m)``."""
        edges = _step_edges(self.experiment, count=steps.shape[1])
        return steps.T[np.searchsorted(edges, times, side="right") - 1]


def with_steps(
    experiment: Experiment, name: str, values: np.ndarray, ramps: bool = False
) -> Experiment:
    """Return the experiment with equal steps for an input, and a row wherever one begins.

    Those rows follow the others. With ``ramps``, there is another just before each, so that the
    steps survive an interpolation between the rows.
    """
    knots = _step_edges(experiment, len(values))
    if ramps:
        knots = np.sort(np.append(knots, knots[1:] - RISE_TIME * _duration(experiment)))
        values = np.repeat(values, 2)[:-1]
    times = np.append(experiment.times, np.setdiff1d(knots[1:], experiment.times))
    return replace(experiment, times=times, inputs=experiment.inputs | {name: (knots, values)})


def _step_edges(experiment: Experiment, count: int) -> np.ndarray:
    """Return when each step begins. One that misses a row or an event by round-off begins there."""
    duration = _duration(experiment)
    edges = experiment.t0 + duration * np.arange(count) / count
    known = np.concatenate([[experiment.t0], experiment.times, experiment.event_times])
    nearest = known[np.abs(edges[:, None] - known).argmin(axis=1)]
    return np.where(np.abs(edges - nearest) < SAME_TIME * duration, nearest, edges)


def _duration(experiment: Experiment) -> float:
    """Return the time that a profile's steps divide: from the start to the last row."""
    return experiment.times.max() - experiment.t0 or 1.0
