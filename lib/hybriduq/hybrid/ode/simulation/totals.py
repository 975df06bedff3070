"""Keeping the conserved totals of a linearised draw, when it takes a positive state below zero."""

from dataclasses import replace

import numpy as np
from scipy.linalg import null_space

from hybriduq.hybrid.ode._solve import Timeline, state_sizes
from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.definition.user_functions import Values, select_points
from hybriduq.hybrid.ode.equations import HybridEquations

#: The equations are tried at this many more points than there are states.
SPARE_POINTS = 30
#: A weighted total is constant if its rate is below this share of the states' rates.
ROUND_OFF = 1e-6


@np.errstate(all="ignore")
def find_totals(
    equations: HybridEquations, timeline: Timeline, p: Values, solved: Values
) -> np.ndarray:
    """Return the weights ``(n_totals, n_states)`` of the totals that a draw has to keep.

    Those are the ones that the user named, and any others that the equations leave constant
    whatever the network says. They are found at random states, as large as those in ``solved``.
    """
    spec, network = equations.spec, equations.network
    assert network is not None
    named = spec.totals
    if len(spec.reactions):
        named = null_space(spec.reactions).T * spec.mask(spec.correct)

    rng, n_points = np.random.default_rng(0), len(spec.states) + SPARE_POINTS
    size = state_sizes(np.array([[np.abs(solved[name]).max()] for name in spec.states]))
    y = size * rng.uniform(size=(len(size), n_points))
    rows = rng.integers(len(timeline.rows), size=n_points)
    shaken = replace(equations, output_shift=rng.normal(size=(network.n_outputs, n_points)))
    p = select_points(timeline.inputs_of_rows(), rows) | p
    rates = shaken.derivatives(timeline.row_times[rows], y, p)

    rates = rates[:, np.isfinite(rates).all(axis=0)]
    if rates.shape[1] <= len(size):
        return named
    speeds = np.linalg.norm(rates, axis=1)
    speeds[speeds == 0] = 1
    found = null_space(rates.T / speeds, ROUND_OFF).T / speeds
    return np.vstack([named, found / np.abs(found).max(axis=1, keepdims=True)])


def raise_to_zero(spec: Specification, totals: np.ndarray, drawn: Values, centre: Values) -> Values:
    """Return linearised draws of the states, with none that is positive left below zero.

    What a state gains is taken from the others in its ``totals``, in proportion to their
    amounts in the draw and in the solution ``centre``. That may overdraw another state, so the step
    is repeated.
    """
    is_positive = spec.mask(spec.positive)
    states = np.stack([drawn[name] for name in spec.states], axis=-1)
    is_overdrawn = (is_positive & (states < 0)).any(axis=-1)

    y = states[is_overdrawn]  # (n_points, n_states)
    undrawn = np.column_stack([centre[name][is_overdrawn] for name in spec.states])
    freedom = np.sqrt(np.abs(y) + np.abs(undrawn))
    for _ in spec.states:
        shortfall = np.where(is_positive & (y < 0), -y, 0.0)
        if not (shortfall.any() and len(totals)):
            break
        freedom[shortfall > 0] = 0
        created = totals @ shortfall[..., None]
        taken = np.linalg.pinv(totals * freedom[:, None], ROUND_OFF) @ created
        y = y + shortfall - freedom * taken[..., 0]
    states[is_overdrawn] = np.where(is_positive, y.clip(min=0), y)
    return spec.by_state(np.moveaxis(states, -1, 0))
