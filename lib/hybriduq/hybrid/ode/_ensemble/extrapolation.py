"""How uncertain the network's outputs are beyond the data.

A `Committee` adds two terms to each output there, whose weights c and d are zero on average:

    (1 - g) c    what the physics lacks where the network has fallen silent,
    r(x) d       how the true function may go on changing, the more the farther x lies outside.

The data say nothing of c and d. So the function is taken to be as large and as steep out there as
it was on the data, as a Gaussian process would take it.
"""

import numpy as np

from hybriduq.hybrid.ode._ensemble.extent import Extent
from hybriduq.hybrid.ode._ensemble.held_out import HeldOut
from hybriduq.hybrid.ode.data.measurements import TINY
from hybriduq.hybrid.ode.estimation.training_run import Trained
from hybriduq.hybrid.ode.learned.committee import Committee

#: Where the network is silent, the white box may be this many times as wrong as on held-out values.
MOST_WHITE_BOX_ERROR = 3.0
#: One more range of a feature that decides an output adds this many times the output's size to its
#: SD. A straight line from -1 to 1 would rise by 2, and a rate law may also curve.
DRIFT = 3.0
#: The SD, in units of the output, after a change of a tenth in a feature that never varied. An
#: ordinary Arrhenius rate, with E / RT = 20, changes that fast with the absolute temperature.
UNSEEN_DRIFT = 2.0
#: The size of an output is averaged over at most this many rows.
MOST_ROWS = 50
#: A feature is moved by this share of its range to see how much an output depends on it.
STEP = 0.01


class Extrapolation:
    """The distribution of c and d, for a fit whose vector has the covariance ``root @ root.T``.

    Attributes
    ----------
    missing_physics
        Shape ``(n_outputs,)``. The SD of each c.
    """

    def __init__(
        self, trained: Trained, committee: Committee, root: np.ndarray, held_out: HeldOut
    ) -> None:
        self.trained, self.committee, self.root = trained, committee, root
        self.first_weight = len(trained.misfit.unknowns.names)
        rows = np.unique(trained.misfit.measurements.row)
        self.x = trained.misfit.features_at_rows(trained.end)[rows[:: len(rows) // MOST_ROWS + 1]]

        # On the data, an output is these signals times its own column of the weights.
        every_output = np.ones((len(self.x), 1, committee.n_outputs))
        signals = committee.by_weights(committee.anchor, self.x, every_output)[:, 0]
        self.signals = [signals[:, column] for column in committee.columns]
        self.missing_physics = self._within_white_box_error(self._sizes(), held_out)

    def added_to(self, root: np.ndarray) -> np.ndarray:
        """Return a root of the vector's covariance with this distribution of c and d in it."""
        committee, n_outputs = self.committee, self.committee.n_outputs
        root = np.pad(root, [(0, 0), (0, 2 * n_outputs)])
        of_weights = root[self.first_weight :]  # a view
        c, d = committee.entries_of_c, committee.entries_of_d

        # What a draw adds to a correction on average over the data, it also adds away from them. So
        # the network goes on making up for a parameter that it can imitate. A learned term is held
        # there, and does that by itself.
        for output in range(len(committee.learned), n_outputs):
            mean_signals = self.signals[output].mean(axis=0)
            of_weights[c[output]] = mean_signals @ of_weights[committee.columns[output]]
        of_weights[c, -2 * n_outputs : -n_outputs] = np.diag(self.missing_physics)
        of_weights[d] = 0
        of_weights[d, -n_outputs:] = np.eye(n_outputs)  # `drift` holds the size of r(x) d
        return root

    def drift(self, extent: Extent) -> np.ndarray:
        """Return the SD that each output gains over one more range of each feature."""
        committee = self.committee
        is_learned = np.arange(committee.n_outputs) < len(committee.learned)
        # A learned term that the data show to be flat may still vary as far as its prior allows.
        prior_sd = np.linalg.norm(self.root[self.first_weight + committee.entries_of_c], axis=1)
        sizes = np.hypot(self.missing_physics, prior_sd * is_learned)
        drift = DRIFT * sizes[:, None] * np.sqrt(self._relevance(extent.span))

        # The data say nothing of a feature that never varied. One that the network merely shares
        # with the physics, such as a heater's power, is taken to act mostly through the physics.
        for feature in np.flatnonzero(~extent.has_varied):
            is_for_network = self._is_meant_for_network(committee.features[feature])
            drift[:, feature] = UNSEEN_DRIFT if is_for_network else sizes
        return drift

    def _sizes(self) -> np.ndarray:
        """Return the largest that each output was on the data, with its uncertainty."""
        weights, root = self.trained.end.vector[self.first_weight :], self.root[self.first_weight :]
        sizes = []
        for signals, column in zip(self.signals, self.committee.columns, strict=True):
            z = signals @ weights[column]
            variances = np.sum((signals @ root[column]) ** 2, axis=1)
            sizes.append(np.sqrt(np.max(z**2) + np.mean(variances)))
        return np.array(sizes)

    def _within_white_box_error(self, sizes: np.ndarray, held_out: HeldOut) -> np.ndarray:
        """Limit the sizes by how wrong the white box is, since large corrections can cancel."""
        trained, measured = self.trained, self.trained.misfit.measurements
        # On the data, b acts as c would if the network were silent there.
        entries_of_b = self.first_weight + self.committee.entries_of_b
        effects = trained.jacobian[np.ix_(held_out.positions, entries_of_b)] * sizes

        # The columns are pooled, or one that the physics gets right would leave no room for error.
        column_size = np.hypot(measured.spread, trained.fit.noise)
        unit = column_size[measured.output[held_out.positions]]
        white_box_squares = np.sum((held_out.white_box_errors / unit) ** 2)
        allowed = MOST_WHITE_BOX_ERROR**2 * white_box_squares / len(sizes)
        excess = np.sum((effects / unit[:, None]) ** 2, axis=0) / max(allowed, TINY)
        return sizes / np.sqrt(excess.clip(min=1))

    def _relevance(self, ranges: np.ndarray) -> np.ndarray:
        """Return each feature's share of each output's squared changes, for steps from the data."""
        equations, _, _ = self.trained.misfit.unknowns.unpack(self.trained.end.vector)
        assert equations.network is not None
        outputs = equations.network.bind(equations.weights)
        z = outputs(self.x)
        changes = [outputs(self.x + step) - z for step in np.diag(STEP * ranges)]
        squares = np.mean(np.square(changes), axis=-1).T + TINY
        return squares / squares.sum(axis=1, keepdims=True)

    @np.errstate(all="ignore")
    def _is_meant_for_network(self, name: str) -> bool:
        """Return whether the user chose this feature, or gave it as an input that rhs ignores."""
        misfit, end = self.trained.misfit, self.trained.end
        spec = misfit.unknowns.spec
        by_default = {*spec.states, *spec.inputs}
        if any(name in view and set(view) != by_default for view in spec.views.values()):
            return True
        if name not in spec.inputs:
            return False
        equations, p, _ = misfit.unknowns.unpack(end.vector)
        t, y = misfit.timeline.row_times, end.solution.at(misfit.timeline.rows)
        p = p | misfit.timeline.inputs_of_rows()
        moved = p | {name: p[name] + np.abs(p[name]) + 1}
        return np.array_equal(equations.derivatives(t, y, p), equations.derivatives(t, y, moved))
