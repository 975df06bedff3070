"""How a new run may differ from the fitted model, judged by how the fitted runs differ.

- Its start is uncertain by the spread of the estimated starts.
- A model without a network or ``varies`` takes all runs to be alike. An F test asks whether they
  would fit far better if each had its own parameters. If so, the linearised model gives the spread
  τ of each parameter, as `mixed_effects` would, and the noise that is left within a run.

The estimates stay as they are.
"""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy import special

from hybriduq.covariance import best_response, column_space
from hybriduq.hybrid.noise import ColumnNoise
from hybriduq.hybrid.ode.data.measurements import SOLVER_ERROR, TINY
from hybriduq.hybrid.ode.estimation.run_to_run import estimate_spread, student_factor
from hybriduq.hybrid.ode.estimation.training_run import Trained
from hybriduq.hybrid.ode.inference.laplace import (
    LEAST_SINGULAR_VALUE,
    LaplacePosterior,
    varying_noise,
)

#: Runs that are alike are taken to differ with this probability.
FALSE_ALARMS = 1e-3
#: A parameter's SD is at most this share of its size, so that 95% of runs keep its sign. Without a
#: limit, one that the data hardly feel could be blamed for any misfit.
MOST_SPREAD = 0.5
#: A parameter counts as varying if its SD is this share of what one run's data can resolve.
NOTICEABLE = 0.5
#: τ and the noise within a run depend on each other, and alternate this many times.
NOISE_ROUNDS = 3
#: No value counts as more exact than this share of its column, or the solver's error would decide.
LEAST_NOISE = 10 * SOLVER_ERROR
#: Residuals with a mean square below this, in units of their SD, are the solver's error too.
NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class NewRun:
    """What is expected of a run that is not among the fitted ones.

    Attributes
    ----------
    spread
        The SD of its value about the estimate, for each start and parameter that differs between
        runs. It is widened by Student's factor, because it comes from a few runs.
    noise_parts
        Each output's noise, without what the spread explains.
    autocorrelation
        That of this noise, for each output.
    """

    spread: dict[str, float]
    noise_parts: list[ColumnNoise]
    autocorrelation: np.ndarray


def expect_new_run(
    trained: Trained, posterior: LaplacePosterior, is_noise_given: np.ndarray
) -> NewRun | None:
    """Return what to expect of a new run, or None if the fit cannot show how runs differ."""
    unknowns = trained.misfit.unknowns
    if len(unknowns.initial) < 2 or np.isnan(posterior.noise).any():
        return None
    starts = _spread_of_starts(trained, posterior)
    alike = NewRun(starts, posterior.noise_parts, posterior.autocorrelation)
    # A hybrid's posterior, and that of `varies`, allow for varying parameters already.
    if unknowns.network or unknowns.spec.varies or not unknowns.scales:
        return alike
    measured, residuals = trained.misfit.measurements, trained.fit.residuals
    sd = measured.noise_sd(posterior.noise_parts, residuals).clip(min=TINY)
    sd *= measured.rms(residuals / sd)[measured.output]  # a pooled or given noise may be off
    if not _LinearisedRuns(trained, sd).differ():
        return alike

    # The fit may have taken the differences for relative noise, so the rounds start without that.
    parts = [ColumnNoise(sd) for sd in posterior.noise.tolist()]
    redundancy = np.ones(len(parts))
    for _ in range(NOISE_ROUNDS):
        sd = measured.noise_sd(parts, residuals) * np.sqrt(redundancy)[measured.output]
        spread, residuals, spare_share = _LinearisedRuns(trained, sd).explained()
        within_runs = replace(trained, fit=replace(trained.fit, residuals=residuals))
        relative = varying_noise(within_runs, is_noise_given)
        estimated = (measured.rms(residuals) / np.sqrt(spare_share)).clip(min=TINY)
        constant = np.where(is_noise_given, posterior.noise, estimated)
        parts = [relative.get(i, ColumnNoise(sd)) for i, sd in enumerate(constant.tolist())]
        redundancy = measured.redundancy(residuals)
    return NewRun(starts | spread, parts, measured.autocorrelation(residuals))


def _spread_of_starts(trained: Trained, posterior: LaplacePosterior) -> dict[str, float]:
    """Return the SD of each estimated start between runs, less what its own errors explain."""
    entries = trained.misfit.unknowns.initial_entries  # (E, n_free)
    n_runs = len(entries)
    observed = trained.fit.parameters[entries].var(axis=0, ddof=1)
    from_errors = posterior.root[entries].var(axis=0, ddof=1).sum(axis=-1)
    between = np.maximum(observed - from_errors, 0)
    # The mean of E runs misses the mean of all by a further 1 / E of that variance.
    sd = np.sqrt(between * (1 + 1 / n_runs))
    # Student's factor is 6.5 for two runs. It must not be what takes a start across zero.
    most = MOST_SPREAD * np.abs(trained.fit.parameters[entries].mean(axis=0))
    sd = np.clip(most / posterior.student_factor, sd, sd * student_factor(n_runs - 1))
    return dict(zip(trained.misfit.unknowns.names, sd.tolist(), strict=False))


class _LinearisedRuns:
    """The residuals r + J η of each run, if its parameters deviate from the common ones by η.

    Rows are divided by their ``sd``. Whatever a run's estimated start can imitate is taken out of
    both r and J, and whatever the common parameters can is taken out of r.
    """

    def __init__(self, trained: Trained, sd: np.ndarray) -> None:
        self.unknowns, self.measured = trained.misfit.unknowns, trained.misfit.measurements
        measured, residuals = self.measured, trained.fit.residuals
        self.values = trained.fit.parameters[self.unknowns.n_initial :]
        self.sd = sd + LEAST_NOISE * measured.rms(measured.values)[measured.output] + TINY

        whitened = np.column_stack([trained.jacobian, residuals]) / self.sd[:, None]
        shared = whitened[:, self.unknowns.n_initial :]
        self.rows = [
            np.flatnonzero(measured.experiment == e) for e in np.unique(measured.experiment)
        ]
        # A residual of exactly zero belongs to a nominal initial value, which has no noise.
        self.freedom = np.count_nonzero(residuals)
        for rows in self.rows:
            by_start = column_space(whitened[rows, : self.unknowns.n_initial], LEAST_SINGULAR_VALUE)
            shared[rows] -= by_start @ (by_start.T @ shared[rows])
            self.freedom -= by_start.shape[1]
        self.slopes = shared[:, :-1]
        move = best_response(self.slopes, shared[:, -1:], LEAST_SINGULAR_VALUE)
        self.residuals = shared[:, -1] + self.slopes @ move[:, 0]
        self.n_common = column_space(self.slopes, LEAST_SINGULAR_VALUE).shape[1]

    def differ(self) -> bool:
        """Whether parameters of each run's own would explain more than chance allows."""
        left_over, n_own = self.residuals.copy(), 0
        for rows in self.rows:
            basis = column_space(self.slopes[rows], LEAST_SINGULAR_VALUE)
            left_over[rows] -= basis @ (basis.T @ left_over[rows])
            n_own += basis.shape[1]
        n_added, n_spare = n_own - self.n_common, self.freedom - n_own
        if n_added < 1 or n_spare < 1 or np.mean(self.residuals**2) < NEGLIGIBLE:
            return False

        # Errors that drift within a run explain more by chance than independent ones do.
        redundancy = self.measured.redundancy(left_over * self.sd).max()
        by_chance = redundancy * (left_over @ left_over) / n_spare
        explained = (self.residuals @ self.residuals - left_over @ left_over) / n_added
        return bool(explained > by_chance * special.fdtri(n_added, n_spare, 1 - FALSE_ALARMS))

    def explained(self) -> tuple[dict[str, float], np.ndarray, float]:
        """Return a new run's spread, the residuals that η leaves, and their share of freedom."""
        n_runs = len(self.rows)
        sizes = np.where(self.values, np.abs(self.values), list(self.unknowns.scales.values()))
        most = MOST_SPREAD * sizes
        curvature = np.array([self.slopes[rows].T @ self.slopes[rows] for rows in self.rows])
        pull = np.array([-self.residuals[rows] @ self.slopes[rows] for rows in self.rows])
        effects = estimate_spread(curvature, pull, sizes, most=most)
        left_over = self.residuals.copy()
        for rows, eta in zip(self.rows, effects.deviations, strict=True):
            left_over[rows] += self.slopes[rows] @ eta

        # The deviations are from a mean of the same runs, which leaves E - 1 of them free.
        free_share = (n_runs - 1) / n_runs
        widened = effects.spread / np.sqrt(free_share) * student_factor(n_runs - 1)
        spread = dict(zip(self.unknowns.scales, np.minimum(widened, most).tolist(), strict=True))
        varying = compress(spread, effects.spread > NOTICEABLE * effects.resolution)
        n_spare = self.freedom - self.n_common - free_share * effects.n_determined
        spare_share = max(n_spare, 1) / len(left_over)
        return {name: spread[name] for name in varying}, left_over * self.sd, spare_share
