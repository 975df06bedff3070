"""How the fit would change if one term of the model took other values.

A few hundred *anchors* lie along the fitted trajectories. If the term's values there move from v₀
to v, and the other unknowns by δ, the weighted residuals become, to first order,

    r + G (v - v₀) + J δ.

G is found as the sensitivities to a network's weights are, with one weight for each anchor. The
best δ is linear in v, and can be eliminated. That leaves χ² = |A v - b|², so that a formula is
judged against the measurements, through the balances, at the cost of one matrix product.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.interpolate import RBFInterpolator

from hybriduq.covariance import best_response
from hybriduq.hybrid.ode import _solve
from hybriduq.hybrid.ode._laws.substitution import Target
from hybriduq.hybrid.ode._solve.radau import Mesh
from hybriduq.hybrid.ode.definition.formula import Law
from hybriduq.hybrid.ode.definition.user_functions import Values, as_rows
from hybriduq.hybrid.ode.estimation.misfit import Evaluation, Misfit
from hybriduq.hybrid.ode.inference.laplace import LEAST_SINGULAR_VALUE

MOST_ANCHORS = 160
#: Points are the same if their features agree to this many decimals of their ranges.
DECIMALS = 5
NUDGE = " nudge"  # the entry of p that is added to the term


@dataclass(frozen=True)
class LinearFit:
    """χ² = |matrix @ v - target|² plus a constant, for the term's values v at the M anchors.

    Attributes
    ----------
    anchors
        Each feature's values there, by name.
    matrix
        A, with M columns.
    target
        b.
    origin
        Shape ``(K,)``. The best vector of the other unknowns is ``origin + response @ v``.
    response
        Shape ``(K, M)``.
    n_values
        The number of measurements.
    """

    anchors: dict[str, np.ndarray]
    matrix: np.ndarray
    target: np.ndarray
    origin: np.ndarray
    response: np.ndarray
    n_values: int


def linearised_fit(
    target: Target, misfit: Misfit, point: Evaluation, sd: np.ndarray, alpha: float
) -> LinearFit:
    """Linearise a model in which a network or a law supplies the target.

    ``sd`` is the noise of each measurement, and ``alpha`` the penalty on a network's weights.
    """
    unknowns, vector = misfit.unknowns, point.vector
    anchors, values = _anchors(target, misfit, point)
    by_values = _by_values(target, misfit, point, anchors, np.abs(values).max() or 1.0)

    # The priors and the penalty are further residuals, on which the term has no direct effect.
    residuals = misfit.whitened_residuals(point, sd, alpha)
    by_values = np.pad(by_values / sd[:, None], [(0, len(residuals) - len(sd)), (0, 0)])
    at_zero = residuals - by_values @ values

    jacobian = misfit.whitened_jacobian(point, sd, alpha)
    jacobian[: len(sd), target.own_entries(unknowns)] = 0  # the values take the place of these
    moves = best_response(jacobian, np.column_stack([at_zero, by_values]), LEAST_SINGULAR_VALUE)
    move, response = moves[:, 0], moves[:, 1:]

    # A triangular factor gives the same χ² with no more rows than there are anchors.
    system = np.column_stack([by_values + jacobian @ response, -at_zero - jacobian @ move])
    triangle = np.asarray(np.linalg.qr(system, mode="r"))
    return LinearFit(anchors, triangle[:, :-1], triangle[:, -1], vector + move, response, len(sd))


def _anchors(
    target: Target, misfit: Misfit, point: Evaluation
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the features at some of the solver's nodes, by name, and the term's values there."""
    equations, p, _ = misfit.unknowns.unpack(point.vector)
    mesh = Mesh(misfit.timeline, point.solution.edges)
    y = equations.physical(point.solution.nodes.reshape(len(mesh.t), -1).T)
    known = {"t": mesh.t} | p | equations.explained(mesh.t, y, mesh.inputs | p)
    rows = as_rows(known, [*target.seen, target.term], like=y)
    rows = rows[:, np.repeat(~mesh.is_jump, len(mesh.t) // len(mesh.h))]

    spans = np.ptp(rows[:-1], axis=1, keepdims=True)
    rounded = np.round(rows[:-1] / np.where(spans > 0, spans, np.inf), DECIMALS)
    distinct = np.sort(np.unique(rounded, axis=1, return_index=True)[1])
    evenly = np.linspace(0, len(distinct) - 1, min(len(distinct), MOST_ANCHORS))
    *features, values = rows[:, distinct[evenly.round().astype(int)]]
    return dict(zip(target.seen, features, strict=True)), values


def _by_values(
    target: Target, misfit: Misfit, point: Evaluation, anchors: dict[str, np.ndarray], unit: float
) -> np.ndarray:
    """Return G, of shape ``(n, M)``. ``unit`` is the term's usual size."""
    equations, p, _ = misfit.unknowns.unpack(point.vector)
    if target.direction:
        nudge = Law(target.term, "{c}", {"c": NUDGE}, target.direction)
    else:
        nudge = Law(target.term, "{x} + {c}", {"x": target.term, "c": NUDGE}, {})
    spec = replace(equations.spec, laws=(*equations.spec.laws, nudge))
    interpolation = _Interpolation(anchors)

    def by_anchors(t: np.ndarray, y: np.ndarray, p: Values, slopes: np.ndarray) -> np.ndarray:
        known = {"t": t} | p | spec.by_state(equations.physical(y))
        features = as_rows(known, target.seen, like=y).T
        return slopes[..., :1] * interpolation.shares(features)[:, None]

    measured = misfit.measurements
    _, slopes = _solve.sensitivities(
        replace(equations, spec=spec),
        misfit.timeline,
        p | {NUDGE: 0.0},
        point.solution,
        names=measured.names,
        free_states=np.empty(0, int),
        scales={NUDGE: unit},
        chain_rule=by_anchors,
    )
    return slopes[measured.row, measured.output, 1:]  # the first is by a nudge that is constant


class _Interpolation:
    """Spreads the values at the anchors over the space of the features."""

    def __init__(self, anchors: dict[str, np.ndarray]) -> None:
        points = np.column_stack([*anchors.values()])
        self.levels = [np.unique(column) for column in points.T]
        self.of_ranks = RBFInterpolator(self._ranks(points), np.eye(len(points)), kernel="linear")

    def shares(self, x: np.ndarray) -> np.ndarray:
        """Return each anchor's share of the value at the points ``x (n, d)``, as ``(n, M)``."""
        return self.of_ranks(self._ranks(x))

    def _ranks(self, x: np.ndarray) -> np.ndarray:
        """Return each feature's rank among the anchors, which spreads out where they crowd."""
        ranks = [
            np.interp(column, levels, np.linspace(0, 1, len(levels)))
            for column, levels in zip(x.T, self.levels, strict=True)
        ]
        return np.column_stack(ranks)
