"""Bayes' rule for the model of one run, given some of its samples.

Before any sample, the run's vector is x = x₀ + R u, where u is standard normal and R is the root of
the fit's covariance. That includes how runs differ, and the uncertainty of the initial values.
Bayes' rule then gives the likeliest u as the minimum of

    |u|² + Σ (residual / noise)²,

which is a network's objective with u for its weights, and takes the same steps. With B, the
whitened residuals' derivatives by u, the root shrinks to R (I + B'B)^(-1/2). For a linear model
this is the update of a Kalman filter.

As it stands, that would bend the model to any sample. Three things restrain it.

- If a column's samples stay further from the updated model than chance allows, their excess counts
  as further noise of that column. But the run may be unlike any before. If some u, however
  unlikely, does explain the samples, the band reaches to the forecast that believes them.
- A lone sample can nearly always be explained by some u. If that u is far from what the fit and the
  other samples allow, either the sample is wrong or the run is unlike any before. The forecast is
  then made without it, and its band reaches to the forecast with it.
- R describes the fit only as far as the model is linear. So u takes a single, linear step along
  the axes of which the samples say little. More would lead down a flat valley of the fit, to values
  that the earlier runs have ruled out.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from hybriduq.covariance import variance_inflation
from hybriduq.hybrid.curvature import Curvature
from hybriduq.hybrid.descent import descend
from hybriduq.hybrid.noise import ColumnNoise
from hybriduq.hybrid.objective import Objective, Point
from hybriduq.hybrid.ode.estimation.misfit import Misfit
from hybriduq.hybrid.ode.estimation.reformulation import in_coordinates
from hybriduq.hybrid.ode.estimation.training_run import TrainingRun
from hybriduq.hybrid.ode.simulation.prediction import FittedModel
from hybriduq.hybrid.problem import Problem

#: The most steps, and the length of the first in the SDs of u.
MOST_STEPS, FIRST_STEP = 12, 3.0
#: A step that promises to lower the objective by less than this would move u by a tenth of its SD.
SETTLED = 0.005
#: Samples that the model does explain are taken for noisier than the fit's with this probability.
FALSE_ALARMS = 0.05
#: Their noise and what the update leaves of them depend on each other, and alternate this often.
NOISE_ROUNDS = 8
#: Above this leverage, a sample decides its own fitted value more than all else does.
LONE_LEVERAGE = 0.5
#: Such a sample is in doubt if it lies this many SDs from what all else predicts of it.
DOUBTFUL_SDS = 4.0
#: A 95% band reaches this many SDs from its centre.
BAND_SDS = 1.96


def given_samples(
    fitted: FittedModel, misfit: Misfit, noise: dict[str, ColumnNoise]
) -> FittedModel:
    """Return the model, updated by the samples in ``misfit``. ``noise`` is the fit's, by output."""
    every_sample = np.ones(len(misfit.measurements.values), bool)
    update = _Update(fitted, misfit, noise, every_sample)
    posterior, slopes = fitted.uncertainty, update.run.jacobian
    # Samples like those of the fit leave open what the fit has left open.
    if posterior.is_unbounded(slopes, misfit.measurements.values, fitted.vector).any():
        posterior = replace(posterior, null_directions=posterior.null_directions[:, :0])
    vector, root, is_doubtful = update.result()
    rival = vector if is_doubtful.any() else None
    if update.has_excess:
        believing = _Update(fitted, misfit, noise, every_sample, is_believing=True)
        believed, *_ = believing.result()
        rival = believed if believing.can_explain() else rival
    if is_doubtful.any():
        vector, root, _ = _Update(fitted, misfit, noise, ~is_doubtful).result()
    if rival is not None:
        root = np.column_stack([root, (rival - vector) / BAND_SDS])
    return replace(fitted, vector=vector, posterior=replace(posterior, root=root))


class _Update:
    """The search for the likeliest u, given the samples that are marked in ``is_used``.

    With ``is_believing`` they keep the fit's noise, whatever is left of them.
    The bounds of x are no box in u, so the trainer cannot keep to them. `vector_at` does.
    """

    def __init__(
        self,
        fitted: FittedModel,
        misfit: Misfit,
        noise: dict[str, ColumnNoise],
        is_used: np.ndarray,
        is_believing: bool = False,
    ) -> None:
        self.is_believing, self.has_excess = is_believing, False
        self.fitted, self.misfit, self.noise, self.is_used = fitted, misfit, noise, is_used
        self.run = TrainingRun(misfit, misfit.evaluate(fitted.vector))
        residuals, jacobian = self.run.linearize(fitted.vector)
        sd, worth = self.sample_noise()
        whitened = self.run.jacobian * (np.sqrt(worth) / sd)[:, None]
        self.root, self.is_informed = _informed_axes(fitted.uncertainty.whole_root, whitened)

        in_x = Problem(
            start=fitted.vector,
            residuals=self.run.residuals,
            linearize=self.run.linearize,
            groups=np.arange(len(is_used)),  # each sample has its own noise
            batched=False,
        )
        origin = np.zeros(self.root.shape[1])
        self.problem = in_coordinates(in_x, origin, self.vector_at, lambda u: self.root)
        self.point = Point(origin, residuals, jacobian @ self.root)
        self.every_axis = np.ones(len(origin))

    def vector_at(self, u: np.ndarray) -> np.ndarray:
        """Return x = x₀ + R u, held within its bounds."""
        return self.fitted.unknowns.within_limits(self.fitted.vector + self.root @ u)

    def result(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the likeliest x, the root of its covariance, and which samples are in doubt."""
        radius, axes = FIRST_STEP, self.every_axis
        for _ in range(MOST_STEPS):
            objective = self.objective()
            curvature = Curvature(objective, self.point, axes)
            if curvature.promised_fall() < SETTLED:
                break
            moved, radius = descend(objective, self.point, curvature, radius)
            if moved is None:
                break
            self.point, axes = moved, self.every_axis * self.is_informed

        # A residual e with the leverage h lies e / (σ √(1 - h)) SDs from what all else predicts.
        curvature = Curvature(objective, self.point, self.every_axis)
        leverages = curvature.leverages()
        sd = objective.noise * self.misfit.measurements.weighting
        is_far = np.abs(self.left_over(curvature)) / sd > DOUBTFUL_SDS * np.sqrt(1 - leverages)
        shrunk = self.root @ curvature.covariance_root()
        return self.vector_at(self.point.parameters), shrunk, is_far & (leverages > LONE_LEVERAGE)

    def can_explain(self) -> bool:
        """Whether the samples would be within their noise, if the fit did not hold u back."""
        sd, worth = self.sample_noise()
        weights = np.sqrt(worth) / sd
        informed = self.run.jacobian @ self.root[:, self.is_informed]
        basis, _ = np.linalg.qr(informed * weights[:, None])
        residuals = self.run.accepted.residuals * weights
        left_over = residuals - basis @ (basis.T @ residuals)
        return bool(left_over @ left_over < special.chdtri(max(worth.sum(), 1), FALSE_ALARMS))

    def left_over(self, curvature: Curvature) -> np.ndarray:
        """Return the residuals that the linearised model would have after a full step."""
        u = self.point.parameters
        step = -curvature.solve(curvature.gradient, damping=0.0)
        change = self.vector_at(u + step) - self.vector_at(u)
        return self.run.accepted.residuals + self.run.jacobian @ change

    def objective(self) -> Objective:
        """Return the objective whose noise also covers what the linearised model cannot explain.

        A column that is worth n independent samples should be left with a χ² of about n. Each
        further n beyond the most that chance allows adds its variance once more. The rounds start
        from the fit's noise, so an unusual run keeps its full weight as long as some u explains it.
        """
        measured = self.misfit.measurements
        objective = Objective.starting_at(self.problem, self.point)  # u's prior is standard normal
        sd, worth = self.sample_noise()
        n_independent = np.maximum(np.bincount(measured.output, worth), 1)
        by_chance = special.chdtri(n_independent, FALSE_ALARMS)
        precision = worth / sd**2
        excess = np.zeros(len(measured.names))
        for _ in range(NOISE_ROUNDS):
            with np.errstate(divide="ignore"):
                variance = (1 + excess[measured.output]) / precision
            objective = replace(objective, noise=np.sqrt(variance) / measured.weighting)
            left_over = self.left_over(Curvature(objective, self.point, self.every_axis))
            chi_square = np.bincount(measured.output, precision * left_over**2)
            excess = np.maximum(chi_square - by_chance, 0) / n_independent
            self.has_excess = bool(excess.any())
            if self.is_believing or not self.has_excess:
                break
        return objective

    def sample_noise(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's SD, and its worth as a share of an independent sample."""
        measured, [run], noise = self.misfit.measurements, self.misfit.experiments, self.noise
        modelled = measured.values + self.run.accepted.residuals
        rho = dict(zip(noise, self.fitted.uncertainty.autocorrelation, strict=True))
        sd, worth = np.ones(len(modelled)), np.zeros(len(modelled))
        for name in measured.names:
            own = measured.of(name)
            # A first sample has already given the start. For a volume, say, it is the only sample.
            is_start = own & (run.times[measured.row] == run.t0) & (name in run.sampled)
            if (is_start == own).all():
                continue
            if name not in noise:
                raise ValueError(
                    f"given has samples of {name!r}, which the fit had none of, so their noise is "
                    f"unknown. Drop that column, or fit with it. The fit measured {list(noise)}."
                )
            sd[own] = noise[name].sd(modelled[own], run.stated_sd(name)[measured.row[own]])
            worth[own & ~is_start] = 1 / min(variance_inflation(rho[name]), own.sum())
        return sd, worth * self.is_used


def _informed_axes(root: np.ndarray, whitened: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the root turned to the axes of B, and on which the samples say more than the fit."""
    slopes = whitened @ root
    _, strengths, axes = np.linalg.svd(slopes, full_matrices=len(slopes) < root.shape[1])
    return root @ axes.T, np.pad(strengths > 1, (0, len(axes) - len(strengths)))
