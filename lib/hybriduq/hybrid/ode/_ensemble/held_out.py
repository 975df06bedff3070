"""Predictions of the held-out values, made as the finished model would make them.

A member is trained and scored without fading. The finished model falls silent away from
its data, so a member does that too when it predicts a whole experiment. A block is another matter:
it leaves a gap in the record that a new run would not meet.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hybriduq.hybrid.ode._ensemble.extent import Extent
from hybriduq.hybrid.ode._ensemble.folds import Fold
from hybriduq.hybrid.ode._ensemble.members import Member
from hybriduq.hybrid.ode._solve import SimulationError
from hybriduq.hybrid.ode.learned.committee import Committee


@dataclass(frozen=True)
class HeldOut:
    """The h held-out values of some folds, one fold after another.

    Attributes
    ----------
    folds
        Those folds.
    errors
        Shape ``(h,)``. The hybrid's residuals.
    white_box_errors
        Shape ``(h,)``. Those of the white box.
    by_missing_physics
        Shape ``(h, n_outputs)``. The residuals' derivatives by the committee's c, which is what
        the physics lacks away from the data.
    """

    folds: Sequence[Fold]
    errors: np.ndarray
    white_box_errors: np.ndarray
    by_missing_physics: np.ndarray

    @property
    def positions(self) -> np.ndarray:
        """Where each held-out value stands among the measurements."""
        return np.concatenate([np.flatnonzero(fold.is_held_out) for fold in self.folds])


def predict_held_out(members: Sequence[Member], reaches: list[float]) -> HeldOut:
    """Let each member predict its fold."""
    errors, slopes = zip(*(_predict(member, reaches) for member in members), strict=True)
    return HeldOut(
        folds=[member.fold for member in members],
        errors=np.concatenate(errors),
        white_box_errors=np.concatenate([member.white_box_errors for member in members]),
        by_missing_physics=np.nan_to_num(np.vstack(slopes)),
    )


def _predict(member: Member, reaches: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """Return a member's held-out residuals, and their derivatives by c."""
    unknowns, is_held_out = member.misfit.unknowns, member.fold.is_held_out
    assert unknowns.network is not None
    errors = member.end.residuals[is_held_out]
    without_fading = errors, np.zeros((len(errors), unknowns.network.n_outputs))
    if not member.fold.is_whole:
        return without_fading

    unseen = member.misfit.measurements.experiment[is_held_out]
    vicinities = Extent.of(member.misfit, member.end).vicinities(reaches, without=unseen)
    equations, _, _ = unknowns.unpack(member.end.vector)
    alone = replace(Committee.of(unknowns.network, equations.weights[None]), vicinities=vicinities)
    misfit = member.misfit.overdrawn().changed(network=alone)

    n_entries = len(unknowns.names)
    vector = np.append(member.end.vector[:n_entries], alone.single_members())
    try:
        end = misfit.evaluate(vector, near=member.end)
    except SimulationError:  # the physics alone may have no solution where the network had one
        return without_fading
    by_weights = misfit.jacobian(end)[is_held_out, n_entries:]
    return end.residuals[is_held_out], by_weights[:, alone.entries_of_c]
