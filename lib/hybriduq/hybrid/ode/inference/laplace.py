"""What the data leave uncertain about a fitted model: the Laplace approximation and its limits.

Close to the optimum the residuals are linear in the fitted vector, with the Jacobian J. If each row
of J is divided by the SD of its noise, the vector is normally distributed with the covariance

    (J'J + prior)⁻¹,

where the prior is that of the network's weights. The user's priors are further rows of J. The
covariance is kept as a root R, with R R' equal to it, and is built in three steps: the mechanistic
entries alone, then the weights, and then a correction if the residuals contradict the noise that
the fit assumed.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, signal

from hybriduq.covariance import PrincipalAxes, principal_axes, symmetric_root
from hybriduq.hybrid.curvature import weight_posterior
from hybriduq.hybrid.noise import (
    ColumnNoise,
    LinearisedFit,
    differ_in_noise,
    relative_noise,
)
from hybriduq.hybrid.ode.data.measurements import SOLVER_ERROR, TINY, Measurements
from hybriduq.hybrid.ode.estimation.run_to_run import student_factor
from hybriduq.hybrid.ode.estimation.training_run import Trained

#: A direction is undetermined if its singular value, with J's columns of length 1, is below this.
LEAST_SINGULAR_VALUE = 2e-5
#: An entry has no effect if its whole size changes the model by less than this share of the data.
LEAST_EFFECT = 1e-7
#: An entry is part of an undetermined direction from this share of it on.
INVOLVED = 0.02
#: However small its share, it is also part of one that would multiply its standard error by this.
#: The Jacobian's own error cannot, since it raises that direction's singular value as well.
DOMINANT = 1e3
#: A singular value is known no better than this.
RESOLUTION = 1e-10
#: The weight that makes undetermined directions outweigh all others in a correlation.
OVERWHELMING = 1e6
#: Entries that are this close to perfect correlation count as one when they are given.
ROUND_OFF = 1e-9
#: A prediction feels an entry if doubling that entry would change it by this share.
FELT = 1e-4
#: The effects of an undetermined direction's entries cancel if less than this share is left.
CANCELLED = 1e-2
#: A column's noise is at least this share of the pooled noise, so that its logarithm is finite.
LEAST_NOISE = 1e-10


@dataclass(frozen=True)
class LaplacePosterior:
    """A normal distribution about the fitted vector, whose first m of K entries are mechanistic.

    Attributes
    ----------
    root
        ``root @ root.T`` is the covariance, with the undetermined directions held fixed.
    null_directions
        Shape ``(K, n_directions)``. Those directions, long enough to double a parameter.
    undetermined
        Shape ``(m,)``. Which entries lie along them.
    confounded
        Shape ``(m,)``. Which entries owe most of their precision to the prior on the weights,
        because the network can do their work.
    noise
        Each output's noise SD. If that varies, this is its root mean square.
    noise_parts
        Each output's absolute and relative noise.
    autocorrelation
        The correlation of each output's successive residuals, or zero if it is not significant.
    freedom
        The degrees of freedom of a typical noise estimate; infinite if the noise was given.
    residual_sd
        What a mechanistic fit divided each residual by, if that is known.
    student_factor
        How much wider a normal distribution must be to share the 95% interval of Student's t.
    """

    root: np.ndarray
    null_directions: np.ndarray
    undetermined: np.ndarray
    confounded: np.ndarray
    noise: np.ndarray
    noise_parts: list[ColumnNoise]
    autocorrelation: np.ndarray
    freedom: float
    residual_sd: np.ndarray | None = None
    student_factor: float = 1.0

    @property
    def standard_errors(self) -> np.ndarray:
        """Shape ``(m,)``, and infinite where undetermined."""
        sd = np.linalg.norm(self.root[: len(self.undetermined)], axis=1)
        return np.where(self.undetermined, np.inf, sd)

    @property
    def correlation(self) -> np.ndarray:
        """Shape ``(m, m)``. Undetermined entries are perfectly correlated along their direction."""
        m = len(self.undetermined)
        null_directions = OVERWHELMING * self.null_directions[:m] * self.undetermined[:, None]
        rows = np.hstack([self.root[:m], null_directions])
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        correlation = (rows @ rows.T).clip(-1, 1)
        np.fill_diagonal(correlation, 1)
        return correlation

    @property
    def whole_root(self) -> np.ndarray:
        """The root with the undetermined directions, as if each parameter's size were its SD."""
        return np.hstack([self.root, self.null_directions])

    def sd(self, slopes: np.ndarray) -> np.ndarray:
        """Return the SD of quantities whose derivatives by the vector are ``slopes (..., K)``."""
        return np.linalg.norm(slopes @ self.whole_root, axis=-1)

    def is_unbounded(
        self, slopes: np.ndarray, values: np.ndarray, vector: np.ndarray
    ) -> np.ndarray:
        """Return where a quantity changes along a direction that the data do not determine.

        It does if it depends on an undetermined entry, and the other entries do not make up for
        that. Its ``values`` over time have the shape ``(n_rows,)``, and its ``slopes`` by the
        fitted ``vector`` ``(n_rows, K)``.
        """
        if not self.null_directions.size:
            return np.zeros(len(values), bool)
        entries = np.flatnonzero(self.undetermined)
        effects, steps = np.abs(slopes[:, entries]), np.abs(self.null_directions[entries])
        sizes = np.maximum(np.abs(vector[entries]), steps.max(axis=1))
        is_felt = effects @ sizes > FELT * np.abs(values).max()
        one_by_one = np.linalg.norm(effects @ steps, axis=1)
        together = np.linalg.norm(slopes @ self.null_directions, axis=1)
        return is_felt & (together > CANCELLED * one_by_one.max())

    def draws(self, members: np.ndarray, seed: int) -> np.ndarray:
        """Return the members' deviations from the fitted vector. A member's never changes."""
        root = self.whole_root
        normal = np.random.default_rng(seed).standard_normal((members.max() + 1, root.shape[1]))
        return (normal @ root.T)[members]

    def given(self, deviations: np.ndarray, entries: list[int], values: np.ndarray) -> np.ndarray:
        """Condition ``deviations (n_draws, K)`` on some entries' deviations being ``values``."""
        root = self.whole_root
        sd = np.linalg.norm(root[entries], axis=1).clip(min=TINY)
        gain = root @ np.linalg.pinv(root[entries] / sd[:, None], ROUND_OFF)
        surprise = (values - deviations[:, entries]) / sd
        return deviations + surprise @ gain.T


def laplace_posterior(trained: Trained, is_noise_given: np.ndarray) -> LaplacePosterior:
    """Return the posterior of a fit. ``is_noise_given`` has one entry for each output."""
    fit, measured = trained.fit, trained.misfit.measurements
    n = len(measured.values)
    _, prior_slopes = trained.misfit.unknowns.prior_residuals(fit.parameters)
    whitened = np.vstack([trained.jacobian / trained.residual_sd[:, None], prior_slopes])
    m = len(trained.misfit.unknowns.names)
    root, null_directions, undetermined = _mechanistic_part(trained, whitened[:, :m])
    confounded = np.zeros(m, bool)
    if trained.misfit.unknowns.network:
        root, confounded = _add_weights(trained, whitened, root)

    influence = whitened[:n] @ root
    noise = fit.noise
    if len(noise) < len(measured.names):
        noise = _noise_of_columns(trained, leverages=(influence**2).sum(axis=1))
    parts = [ColumnNoise(sd) for sd in noise.tolist()]
    row_sd = noise[measured.output] * measured.weighting
    if varying := varying_noise(trained, is_noise_given):
        parts = [varying.get(output, part) for output, part in enumerate(parts)]
        row_sd = measured.noise_sd(parts, fit.residuals)
        noise = measured.rms(row_sd)

    autocorrelation = measured.autocorrelation(fit.residuals)
    if np.isnan(noise).any():
        root = root * np.nan
    elif autocorrelation.any() or (noise != fit.noise).any():
        excess = row_sd / trained.residual_sd
        root = root @ _sandwich_factor(measured, influence, excess, autocorrelation)

    spare_values = np.bincount(measured.output, 1 - fit.leverages)[~is_noise_given].sum()
    n_estimates = len(np.unique(noise[~is_noise_given]))
    freedom = max(spare_values / n_estimates, 1.0) if n_estimates else np.inf
    return LaplacePosterior(
        root=root,
        null_directions=np.pad(null_directions, [(0, len(root) - m), (0, 0)]),
        undetermined=undetermined,
        confounded=confounded & ~undetermined,
        noise=noise,
        noise_parts=parts,
        autocorrelation=autocorrelation,
        freedom=freedom,
        student_factor=student_factor(freedom),
        residual_sd=None if trained.misfit.unknowns.network else trained.residual_sd,
    )


def varying_noise(trained: Trained, is_noise_given: np.ndarray) -> dict[int, ColumnNoise]:
    """Return the estimated noise by output if some of it is relative, and otherwise nothing."""
    fit, measured = trained.fit, trained.misfit.measurements
    is_visible = measured.rms(fit.residuals) > SOLVER_ERROR * measured.rms(measured.values)
    # A residual of exactly zero belongs to a nominal initial value, which has no noise.
    rows = (is_visible & ~is_noise_given)[measured.output] & (fit.residuals != 0)
    if not rows.any() or np.isnan(fit.noise).any():
        return {}
    if trained.misfit.unknowns.network:
        # A network follows the data locally, so its weighting hardly changes the residuals.
        slopes, spare = np.empty((rows.sum(), 0)), 1 - fit.leverages[rows]
    else:
        slopes, spare = trained.jacobian[rows], np.ones(rows.sum())
    outputs, output = np.unique(measured.output[rows], return_inverse=True)
    linearised = LinearisedFit(measured.values[rows], fit.residuals[rows], output, slopes, spare)
    parts = relative_noise(linearised, measured.redundancy(fit.residuals).max())
    return dict(zip(outputs.tolist(), parts, strict=True)) if parts else {}


def _mechanistic_part(
    trained: Trained, whitened: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return ``root``, ``null_directions`` and ``undetermined``, without the weights."""
    unknowns = trained.misfit.unknowns
    size = np.abs(trained.fit.parameters[: len(unknowns.names)])
    reach = np.maximum(size, unknowns.usual_sizes(trained.end.solution.size))
    size = np.where(size > 0, size, reach)

    # Columns of length 1 make the singular values independent of the units.
    lengths = np.linalg.norm(whitened, axis=0)
    data_length = np.linalg.norm(trained.misfit.measurements.values / trained.residual_sd)
    has_effect = lengths * reach > LEAST_EFFECT * data_length
    unit = 1 / np.where(has_effect, lengths, 1 / size)
    axes = principal_axes(whitened * has_effect * unit)
    determined, directions = axes.split(LEAST_SINGULAR_VALUE)

    # In relative terms the null directions are made orthonormal and scaled together, so that the
    # result does not depend on which of their many bases the decomposition happened to return.
    relative, _ = np.linalg.qr((unit / size)[:, None] * directions)
    shares = np.linalg.norm(relative, axis=1)
    largest = shares.max(initial=TINY)
    undetermined = np.maximum(np.linalg.norm(directions, axis=1), shares / largest) > INVOLVED
    # A curved valley can be nearly level in one entry at the very point where the fit has ended.
    face_value = PrincipalAxes(axes.directions, axes.precisions.clip(min=RESOLUTION**2))
    undetermined |= face_value.standard_errors() > DOMINANT * determined.standard_errors()
    root = unit[:, None] * determined.covariance_root()
    return root, size[:, None] * relative / largest, undetermined


def _add_weights(
    trained: Trained, whitened: np.ndarray, mechanistic_root: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the root for the whole vector, and which mechanistic entries the network imitates.

    A weight is determined only by that part of its effect which the mechanistic entries cannot
    mimic. When the weight moves, they move too, to compensate for the other part.
    """
    fit, m = trained.fit, len(mechanistic_root)
    of_priors, _ = trained.misfit.unknowns.prior_residuals(fit.parameters)
    by_mechanism = whitened[:, :m] @ mechanistic_root
    by_weights = whitened[:, m:]
    mimicry = by_mechanism.T @ by_weights
    weight_root, root_from_prior = weight_posterior(
        by_weights - by_mechanism @ mimicry,
        np.append(fit.residuals / trained.residual_sd, of_priors),
        fit.parameters[m:],
        2 * fit.alpha,
    )
    compensation = -mechanistic_root @ mimicry
    root = linalg.block_diag(mechanistic_root, weight_root)
    root[:m, m:] = compensation @ weight_root
    variance = (root[:m] ** 2).sum(axis=1)
    variance_from_prior = ((compensation @ root_from_prior) ** 2).sum(axis=1)
    return root, variance_from_prior > variance / 2


def _noise_of_columns(trained: Trained, leverages: np.ndarray) -> np.ndarray:
    """Return an unweighted fit's noise by column: pooled, unless Bartlett's test rejects that."""
    measured, fit = trained.misfit.measurements, trained.fit
    pooled = fit.noise.repeat(len(measured.names))
    freedom = np.bincount(measured.output, 1 - leverages).clip(min=0.5)
    variance = np.bincount(measured.output, fit.residuals**2) / freedom
    variance = np.maximum(variance, (LEAST_NOISE * pooled) ** 2)
    return np.sqrt(variance) if differ_in_noise(variance, freedom) else pooled


def _sandwich_factor(
    measured: Measurements, influence: np.ndarray, excess: np.ndarray, autocorrelation: np.ndarray
) -> np.ndarray:
    """Return the factor that turns the root into that of the sandwich covariance.

    With B = J R, the fit's own covariance is R (P + B'B) R', where P = I - B'B is the prior's part.
    If the whitened noise has the covariance L L' and not I, then B'B becomes (L'B)'(L'B). Here each
    residual's SD is ``excess`` times the assumed one, and each output is a first-order
    autoregressive series, so that L' is a filter that runs backwards in time.
    """
    coloured = influence * excess[:, None]
    for output in np.flatnonzero(autocorrelation):
        rho = autocorrelation[output]
        rows = np.flatnonzero(measured.output == output)
        coloured[rows[::-1]] = signal.lfilter([1], [1, -rho], coloured[rows[::-1]], axis=0)
        coloured[rows[1:]] *= np.sqrt(1 - rho**2)
    from_prior = np.eye(influence.shape[1]) - influence.T @ influence
    return symmetric_root(from_prior + coloured.T @ coloured)
