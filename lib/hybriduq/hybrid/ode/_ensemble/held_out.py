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
from hybriduq.hybrid.ode.estimation.training_run import Trained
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
    slopes
        Shape ``(h, K)``. The residuals' derivatives by the committee's vector, on the way from the
        member to the fit of all the data. They are the mean of both ends (the trapezoidal rule).
        One end would not do: if a reactant has run out there, the values seem not to depend on any
        rate, and the error of a member that is too slow would be blamed on a yield.
    by_missing_physics
        Shape ``(h, n_outputs)``. The derivatives by the committee's c, which is what the physics
        lacks away from the data. They are left out of ``slopes``.
    """

    folds: Sequence[Fold]
    errors: np.ndarray
    white_box_errors: np.ndarray
    slopes: np.ndarray
    by_missing_physics: np.ndarray

    @property
    def positions(self) -> np.ndarray:
        """Where each held-out value stands among the measurements."""
        return np.concatenate([np.flatnonzero(fold.is_held_out) for fold in self.folds])


def predict_held_out(
    trained: Trained, members: Sequence[Member], vectors: np.ndarray, reaches: list[float]
) -> HeldOut:
    """Let each member predict its fold. The committee ``trained`` equals them at ``vectors``."""
    committee, first_weight = trained.misfit.unknowns.network, len(trained.misfit.unknowns.names)
    assert isinstance(committee, Committee)
    predictions = [
        _predict(trained, member, vector, reaches)
        for member, vector in zip(members, vectors, strict=True)
    ]
    errors, at_members = (np.concatenate(part) for part in zip(*predictions, strict=True))
    at_fit = np.vstack([trained.jacobian[member.fold.is_held_out] for member in members])
    slopes = (at_members + at_fit) / 2
    entries_of_c = first_weight + committee.entries_of_c
    slopes[:, entries_of_c] = 0
    return HeldOut(
        folds=[member.fold for member in members],
        errors=errors,
        white_box_errors=np.concatenate([member.white_box_errors for member in members]),
        slopes=slopes,
        by_missing_physics=at_members[:, entries_of_c],
    )


def _predict(
    trained: Trained, member: Member, vector: np.ndarray, reaches: list[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a member's held-out residuals, and their derivatives by the committee's vector."""
    committee, is_held_out = trained.misfit.unknowns.network, member.fold.is_held_out
    assert isinstance(committee, Committee)
    without_fading = member.end.residuals[is_held_out], trained.jacobian[is_held_out]
    if not member.fold.is_whole:
        return without_fading

    unseen = member.misfit.measurements.experiment[is_held_out]
    vicinities = Extent.of(member.misfit, member.end).vicinities(reaches, without=unseen)
    misfit = member.misfit.overdrawn().changed(network=replace(committee, vicinities=vicinities))
    try:
        end = misfit.evaluate(vector, near=member.end)
    except SimulationError:  # the physics alone may have no solution where the network had one
        return without_fading
    return end.residuals[is_held_out], np.nan_to_num(misfit.jacobian(end)[is_held_out])
