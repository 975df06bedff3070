"""What the Laplace approximation of a committee leaves out.

1. The members disagree, in ways that the data cannot settle.
2. Runs differ from one another (`variation`).
3. Beyond the data, nothing shows what the network's outputs should be (`extrapolation`).

Each adds columns to the root R of the fitted vector's covariance R R', so bands and draws share
them.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybriduq.hybrid.ode._ensemble.extent import Extent
from hybriduq.hybrid.ode._ensemble.extrapolation import Extrapolation
from hybriduq.hybrid.ode._ensemble.held_out import HeldOut
from hybriduq.hybrid.ode._ensemble.variation import variation_between_runs
from hybriduq.hybrid.ode._ensemble.white_box_prior import WhiteBoxPrior
from hybriduq.hybrid.ode.estimation.training_run import Trained
from hybriduq.hybrid.ode.inference.laplace import LaplacePosterior
from hybriduq.hybrid.ode.learned.committee import Committee


class Widened(NamedTuple):
    """The wider posterior, its committee, and the SD that it gives each held-out error."""

    posterior: LaplacePosterior
    committee: Committee
    held_out_sd: np.ndarray


def widen(
    posterior: LaplacePosterior,
    trained: Trained,
    prior: WhiteBoxPrior,
    members: np.ndarray,
    held_out: HeldOut,
    extent: Extent,
) -> Widened:
    """Add the three parts to a posterior.

    Parameters
    ----------
    posterior
        The Laplace approximation.
    trained
        The committee's fit to all the data.
    prior
        The prior that its mechanistic entries had.
    members
        Shape ``(n_members, K)``. The vector at which the committee equals each member.
    held_out
        The errors from which the variation is learned.
    extent
        Where the data lie.
    """
    committee = trained.misfit.unknowns.network
    assert isinstance(committee, Committee)
    linearised = _Linearised(trained, prior)
    root = np.hstack([posterior.root, linearised.disagreement(members)])
    extrapolation = Extrapolation(trained, committee, root, held_out)

    # This much of the held-out errors' variance is to be expected even if all runs are alike.
    noise_sd = trained.misfit.measurements.noise_sd(posterior.noise_parts, trained.end.residuals)
    from_noise = noise_sd[held_out.positions] ** 2
    from_fit = linearised.held_out_variance(held_out)
    from_silence = held_out.by_missing_physics**2 @ extrapolation.missing_physics**2
    expected = from_noise + from_fit + from_silence

    variation = variation_between_runs(trained, committee, held_out, expected)
    from_variation = np.sum((held_out.slopes @ variation) ** 2, axis=1)
    return Widened(
        replace(posterior, root=extrapolation.added_to(np.hstack([root, variation]))),
        replace(committee, drift=extrapolation.drift(extent)),
        np.sqrt(expected + from_variation),
    )


class _Linearised:
    """The fit in units of its prior's SD.

    The prior's covariance is then I, and the posterior's is (I + B'B)⁻¹, where B holds the slopes
    of the residuals divided by their noise.
    """

    def __init__(self, trained: Trained, prior: WhiteBoxPrior) -> None:
        self.n_entries = len(prior.centre)
        self.to_units, self.from_units = prior.matrix, np.linalg.inv(prior.matrix)
        self.weight_sd = 1 / np.sqrt(2 * trained.fit.alpha)
        self.B = self._in_units(trained.jacobian) / trained.residual_sd[:, None]

    def disagreement(self, members: np.ndarray) -> np.ndarray:
        """Return (I + B'B)⁻¹ D, where D D' is the members' covariance, in the vector's units."""
        deviations = (members - members.mean(axis=0)).T / np.sqrt(len(members) - 1)
        entries, weights = np.vsplit(deviations, [self.n_entries])
        in_units = np.vstack([self.to_units @ entries, weights / self.weight_sd])
        entries, weights = np.vsplit(_covariance_times(self.B, in_units), [self.n_entries])
        return np.vstack([self.from_units @ entries, weights * self.weight_sd])

    def held_out_variance(self, held_out: HeldOut) -> np.ndarray:
        """Return s'(I + B'B)⁻¹ s for the slopes s of each value, with its fold's rows out of B."""
        stops = np.cumsum([fold.is_held_out.sum() for fold in held_out.folds])
        by_fold = np.split(self._in_units(held_out.slopes), stops[:-1])
        variances = [
            np.sum(slopes.T * _covariance_times(self.B[~fold.is_held_out], slopes.T), axis=0)
            for fold, slopes in zip(held_out.folds, by_fold, strict=True)
        ]
        return np.concatenate(variances).clip(min=0)

    def _in_units(self, slopes: np.ndarray) -> np.ndarray:
        by_entries, by_weights = np.hsplit(slopes, [self.n_entries])
        return np.hstack([by_entries @ self.from_units, by_weights * self.weight_sd])


def _covariance_times(B: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return (I + B'B)⁻¹ v: the part of each column v that the data do not settle."""
    _, singular_values, axes = np.linalg.svd(B, full_matrices=False)
    settled = singular_values**2 / (1 + singular_values**2)
    return vectors - axes.T @ (settled[:, None] * (axes @ vectors))
