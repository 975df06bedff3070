"""Runs of a hybrid at draws from its posterior.

The posterior describes the model linearised in the fitted vector, and the model itself would leave
the data at such a draw. So a run with the inputs u, at a draw that deviates from the fit by δ, is

    y(u) + J(u) δ,

where y(u) is the fitted model's solution, called the run's *centre*, and J its derivative by the
vector. An analysis mostly tries hundreds of draws at each u. Then y and J are found once, as for a
band, and every draw is a matrix product. If each run has a u of its own, J δ is cheaper as the
difference between two solves, a little to either side of the fit.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from hybriduq.hybrid.ode import _solve
from hybriduq.hybrid.ode.data.measurements import TINY
from hybriduq.hybrid.ode.definition.arguments import NETWORK, NETWORK_FOLLOWS
from hybriduq.hybrid.ode.definition.user_functions import Values, select_points
from hybriduq.hybrid.ode.simulation.prediction import FittedModel
from hybriduq.hybrid.ode.simulation.totals import find_totals, raise_to_zero

#: All draws up to the highest index are generated, so this limits the memory.
MOST_DRAWS = 100_000
#: The share of δ that lies between the fit and each of the two solves. It is wide enough to move a
#: switch in rhs by more than the solver's error, and the curvature enters only with its square.
TANGENT = 0.02
#: The share shrinks, down to this, so that it moves no estimate by more than TANGENT of its value.
LEAST_TANGENT = 5e-4
#: A centre's y and J take about as long as this many solves. A pair of members in a batch takes
#: about as long as one run without a draw, since its tolerance is wider.
SOLVES_PER_CENTRE = 1.5


class DrawnRuns:
    """m runs of a response, each at its own draw.

    Parameters
    ----------
    fitted
        The model.
    course
        The experiment.
    initial_by_vector
        Shape ``(n_states, K)``. How its initial values follow the fitted vector.
    values
        The response's inputs by name, as `Course` takes them.
    given
        The names of those that the caller has set.
    n_runs
        m.

    Attributes
    ----------
    centres
        The values of each run's centre.
    deviations
        Shape ``(m, K)``. Each run's δ.
    initial_moves
        Shape ``(m, n_states)``. What that does to its initial values.
    """

    def __init__(
        self,
        fitted: FittedModel,
        course: _solve.Course,
        initial_by_vector: np.ndarray,
        values: Values,
        given: Collection[str],
        n_runs: int,
    ) -> None:
        self.unknowns, self.course, self.n_runs = fitted.unknowns, course, n_runs
        self.equations, _, _ = fitted.unknowns.unpack(fitted.vector)
        self.centres = dict(values)
        members = self.centres.pop(NETWORK, None)
        follows = self.centres.pop(NETWORK_FOLLOWS, 0.0)
        self.deviations = np.zeros((n_runs, len(fitted.vector)))
        if members is not None:
            self.deviations = fitted.uncertainty.draws(_checked_members(members), fitted.seed)

        # An estimated quantity that is given is a real change of the process, which moves the
        # centre and leaves the network alone. If it is a draw from the same posterior
        # (network_follows=1), it is part of δ, and the network makes up for it as in the fit.
        # A start that is this experiment's own is no draw of the fitted experiment's start.
        drawn = set(given) - course.experiment.initial.keys()
        entries = {label: i for i, label in enumerate(self.unknowns.labels) if label in drawn}
        if entries:
            columns, estimates = [*entries.values()], fitted.vector[[*entries.values()]]
            shifts = np.column_stack([values[name] for name in entries]) - estimates
            in_draw = shifts * np.reshape(follows, (-1, 1))
            self.deviations = fitted.uncertainty.given(self.deviations, columns, in_draw)
            self.deviations[:, columns] = in_draw
            self.centres.update(zip(entries, (estimates + (shifts - in_draw)).T, strict=True))
        is_fixed = self.unknowns.spec.mask([name for name in given if name not in entries])
        self.initial_moves = self.deviations @ initial_by_vector.T * ~is_fixed

    def outputs(self) -> Values:
        """Return the states and the observed quantities by name, each of shape ``(m, n_rows)``."""
        spec = self.unknowns.spec
        groups = self._runs_by_centre()
        if self.course.is_quicker_singly(SOLVES_PER_CENTRE * len(groups), self.n_runs):
            centre, effect = self._by_sensitivities(groups)
        else:
            centre, effect = self._by_differences()

        drawn = {name: centre[name] + effect[name] for name in centre}
        if not spec.has_floor:
            return drawn
        typical = {name: np.median(value) for name, value in self.centres.items()}
        totals = find_totals(self.equations, self.course.timeline, typical, centre)
        return drawn | raise_to_zero(spec, totals, drawn, centre)

    def _runs_by_centre(self) -> list[list[int]]:
        """Return the runs that share each centre."""
        varied = [value for value in self.centres.values() if np.ndim(value)]
        groups: dict[bytes, list[int]] = {}
        for run, row in enumerate(np.column_stack([np.zeros(self.n_runs), *varied])):
            groups.setdefault(row.tobytes(), []).append(run)
        return [*groups.values()]

    def _by_sensitivities(self, groups: list[list[int]]) -> tuple[Values, Values]:
        """Return y and J δ, from one solve for each centre."""
        unknowns, names = self.unknowns, self.course.names
        centre, effect = np.empty((2, len(names), self.n_runs, len(self.course.timeline.rows)))
        solved = self.course.singly(self.equations, self.centres, [runs[0] for runs in groups])
        for runs, single in zip(groups, solved, strict=True):
            centre[:, runs] = single.outputs[:, None]
            by_initial, by_rest = unknowns.sensitivities(
                self.equations, single.timeline, single.p, single.solution, names
            )
            initial_moves = self.initial_moves[runs][:, unknowns.free_states]
            moves = np.hstack([initial_moves, self.deviations[runs, unknowns.n_initial :]])
            slopes = np.concatenate([by_initial, by_rest], axis=-1)  # (n_rows, n_names, n_moves)
            effect[:, runs] = moves @ slopes.transpose(1, 2, 0)
        return dict(zip(names, centre, strict=True)), dict(zip(names, effect, strict=True))

    def _by_differences(self) -> tuple[Values, Values]:
        """Return y and J δ, from one batch with a pair of members for each run."""
        unknowns, spec = self.unknowns, self.unknowns.spec
        pairs = np.arange(self.n_runs).repeat(2)
        tangents = self._tangents()[:, None]
        sides = np.hstack([-tangents, tangents]).reshape(-1, 1)
        deviations = sides * self.deviations[pairs]
        moves = dict(zip(unknowns.names, deviations.T, strict=False))
        moves |= spec.by_state((sides * self.initial_moves[pairs]).T)

        values = select_points(self.centres, pairs)
        values |= {name: values[name] + moves[name] for name in spec.estimate}
        # The network's loops run over the members, so those should be adjacent in memory.
        weights = np.asfortranarray(self.equations.weights + deviations[:, len(unknowns.names) :])
        outputs = self.course.simulate(replace(self.equations, weights=weights), values, len(pairs))

        centre, effect = {}, {}
        for name, rows in outputs.items():
            below, above = rows[::2], rows[1::2]
            centre[name] = (below + above) / 2
            effect[name] = (above - below) / (2 * tangents)
        return centre, effect

    def _tangents(self) -> np.ndarray:
        """Return each run's share of δ. A poorly known estimate must not be taken across zero."""
        shares = np.full(self.n_runs, TANGENT)
        for name, moves in zip(self.unknowns.names, self.deviations.T, strict=False):
            relative = np.abs(moves) / (np.abs(self.centres[name]) + TINY)
            shares = np.minimum(shares, TANGENT / np.maximum(relative, 1))
        return np.maximum(shares, LEAST_TANGENT)


def _checked_members(given: np.ndarray) -> np.ndarray:
    members = given.astype(int)
    if np.any((members != given) | (members < 0) | (members >= MOST_DRAWS)):
        raise ValueError("network takes the index of a draw: use model.network_posterior().")
    return members
