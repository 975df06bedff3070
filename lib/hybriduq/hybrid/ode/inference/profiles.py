"""The profile likelihood of an estimate, and the confidence interval that it gives.

An estimate θ is moved in steps, and all else is refitted at each. The *profile t statistic* is

    τ(θ) = √(χ²(θ) - χ²(estimate)) / w,

and the interval holds the values at which τ is below Student's t. The factor w is 1, unless the
standard error was corrected, as for relative or autocorrelated noise; then w is that correction.
So in a linear model τ is the distance from the estimate in standard errors.
"""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, special

from hybriduq.hybrid.objective import FIRST_ALPHA
from hybriduq.hybrid.ode.estimation.misfit import Evaluation
from hybriduq.hybrid.ode.inference.refitting import Refit, Refitter
from hybriduq.hybrid.ode.simulation.prediction import FittedModel

# Each of these is a multiple of the τ at which the interval ends.
RISE = 0.2  # what a step aims to add
FAR_ENOUGH = 1.1  # where the walk ends, so that a figure shows the crossing
FLAT = 0.01  # what a step adds at most where the profile is flat
TOO_FAR = 1.6  # where a step is taken again, shorter

LEAST_GROWTH, MOST_GROWTH = 0.5, 3.0  # of a step's length over the one before
#: A step covers at most this share of the way to zero or to a bound, if the fit is poor there.
MOST_OF_THE_WAY = 0.75
#: An end is open if the profile is flat at this factor beyond both the estimate and the guess.
FURTHEST = 1e4
MOST_STEPS = 100  # on each side
SHORTEST_STEP = 1e-8  # as a share of the value
ACCURACY = 1e-3  # of the interval's ends, as a share of a step
#: A profile that falls by this much in χ² has found a better fit.
BETTER = 1.0
#: It is then traced again about that fit, at most this many times.
MOST_RESTARTS = 3
#: Values that span this factor are drawn on a logarithmic axis.
WIDE = 30


@dataclass(frozen=True)
class Profile:
    """The profile likelihood of one estimate, from `HybridODE.profile`.

    Attributes
    ----------
    name
        The estimated quantity.
    estimate
        Its fitted value, or that of a better fit which the profile has met.
    level
        The confidence level.
    interval
        The lower and the upper end. An end that the data do not set is the quantity's bound, zero
        or infinite.
    threshold
        The rise of χ² at which the interval ends.
    """

    name: str
    estimate: float
    level: float
    interval: tuple[float, float]
    threshold: float = field(repr=False)
    _table: pd.DataFrame = field(repr=False)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each step: the value, ``delta_chi2``, and the refitted estimates."""
        return self._table.copy()

    def plot(self, ax: Any = None) -> Any:
        """Draw the rise of χ² with the threshold and the interval, and return the axes.

        Parameters
        ----------
        ax
            The matplotlib axes to draw on. By default a new figure is made.
        """
        import matplotlib.pyplot as plt

        if ax is None:
            _, ax = plt.subplots(layout="constrained")
        values = self._table[self.name]
        ax.plot(values, self._table["delta_chi2"], marker=".", label="Profile")
        ax.axhline(self.threshold, color="gray", linestyle="--", label="Threshold")
        lower, upper = np.clip(self.interval, values.min(), values.max())
        ax.axvspan(lower, upper, alpha=0.15, linewidth=0, label=f"{100 * self.level:g}% interval")
        if values.min() > 0 and values.max() > WIDE * values.min():
            ax.set_xscale("log")
        elif self.estimate and values.abs().max() > WIDE * abs(self.estimate):
            ax.set_xscale("symlog", linthresh=abs(self.estimate))
            ax.locator_params("x", numticks=7)
        ax.set(xlabel=self.name, ylabel=r"Rise of $\chi^2$")
        ax.legend()
        return ax


def trace_profile(fitted: FittedModel, history: pd.DataFrame, name: str, level: float) -> Profile:
    """Return the profile. The first two arguments describe the fit, and the others the wish."""
    labels = fitted.unknowns.labels
    if name not in labels:
        raise ValueError(f"{name!r} was not estimated. Choose one of {labels}.")
    entry = labels.index(name)
    if np.isnan(fitted.uncertainty.noise).any():
        raise ValueError("No measurement is left over to judge the noise. Give sigma in the fit.")

    alpha = history["alpha"].iloc[-1] if "alpha" in history else FIRST_ALPHA  # Adam has none
    refitter = Refitter(fitted, alpha)
    best = first = refitter.minimised(refitter.fitted_point, held=[entry])
    assert first is not None
    lower, upper = fitted.unknowns.limits[:, entry]
    for _ in range(1 + MOST_RESTARTS):
        if best is None:
            break
        # Estimated noise shrinks with the misfit.
        is_rescaled = best is not first and np.isfinite(fitted.uncertainty.freedom)
        noise_share = np.sqrt(best.chi_square / first.chi_square) if is_rescaled else 1.0
        walk = _Walk(fitted, refitter, best, entry, level, noise_share)
        interval = walk.end(-1, lower), walk.end(+1, upper)
        best = walk.better_fit()

    if walk.best is not first:
        better = dict(zip(labels, walk.best.point.vector.tolist(), strict=False))
        warnings.warn(
            f"The profile found a better fit, and gives the interval about that. Fit the model "
            f"again from {better}.",
            stacklevel=4,
        )
    for value in walk.failures:
        warnings.warn(
            f"The profile of {name!r} cannot be followed beyond {value:.6g}, where the model "
            "cannot be solved. That end of the interval is left open.",
            stacklevel=4,
        )

    table = pd.DataFrame([row.vector[: len(labels)] for row in walk.points.values()], None, labels)
    table.insert(0, "delta_chi2", [walk.rises[value] for value in walk.points])
    table.insert(0, name, table.pop(name))
    table = table.sort_values(name, ignore_index=True)
    return Profile(name, walk.estimate, level, interval, walk.critical**2, table)


class _Walk:
    """Follows the valley of best fits away from an estimate, and remembers where it has been.

    It starts from ``best``, whose noise is ``noise_share`` times that of the ``fitted`` model.
    """

    def __init__(
        self,
        fitted: FittedModel,
        refitter: Refitter,
        best: Refit,
        entry: int,
        level: float,
        noise_share: float,
    ) -> None:
        posterior, unknowns = fitted.uncertainty, fitted.unknowns
        self.refitter, self.best, self.entry = refitter, best, entry
        self.estimate = float(best.point.vector[entry])
        self.critical = float(special.stdtrit(posterior.freedom, (1 + level) / 2))

        error, self.widening = posterior.standard_errors[entry], 1.0
        if np.isfinite(error) and refitter.is_exact:
            error = refitter.linear_error(entry)
        elif np.isfinite(error):
            self.widening = error / refitter.linear_error(entry)
        self.widening *= noise_share
        # An estimate may have run to zero or to infinity, so the guess is a yardstick too.
        usual = unknowns.usual_sizes(refitter.fitted_point.solution.size)[entry]
        size = max(abs(self.estimate), usual / FURTHEST)
        self.shortest, self.longest = min(size, usual) / FURTHEST, max(size, usual) * FURTHEST
        self.first_step = RISE * self.critical * min(error, max(size, usual))

        self.points: dict[float, Evaluation] = {self.estimate: best.point}
        self.rises = {self.estimate: 0.0}
        self.failures: list[float] = []

    def better_fit(self) -> Refit | None:
        """Return the bottom of a deeper valley than the start's, if the walk has entered one."""
        lowest = min(self.rises, key=self.rises.__getitem__)
        if self.rises[lowest] > -BETTER:
            return None
        return self.refitter.minimised(self.points[lowest], held=[])

    def height(self, value: float, origin: float) -> float:
        """Return τ over its critical value, refitting from the point at ``origin`` if need be."""
        if value not in self.points:
            refit = self.refitter.holding(self.entry, value, self.points[origin])
            if refit is None:
                return np.inf
            rise = (refit.chi_square - self.best.chi_square) / self.widening**2
            if rise > (TOO_FAR * self.critical) ** 2:
                return np.sqrt(rise) / self.critical  # perhaps only from too distant a start
            self.points[value], self.rises[value] = refit.point, rise
        return np.sqrt(max(self.rises[value], 0.0)) / self.critical

    def end(self, direction: int, bound: float) -> float:
        """Walk down or up, and return that end of the interval."""
        value, height, step = self.estimate, 0.0, self.first_step
        crossing = None
        is_stop_poor = is_flat = False
        for _ in range(MOST_STEPS):
            # A step stops at zero too, where many models change abruptly.
            stop = 0.0 if value * direction < 0 < bound * direction else bound
            way = abs(stop - value)
            is_far = abs(value) > self.longest or (is_stop_poor and way < self.shortest)
            if value == bound or (is_far and is_flat):
                return float(stop) if crossing is None else crossing
            step = min(step, MOST_OF_THE_WAY * way if is_stop_poor else way)
            next_value = stop if step == way else value + direction * step

            next_height = self.height(next_value, value)
            if next_height > TOO_FAR:
                is_stop_poor |= next_value == stop
                step /= 2
                if crossing is not None or step < (abs(value) or self.shortest) * SHORTEST_STEP:
                    break
                continue
            if crossing is None and next_height >= 1:
                crossing = self._crossing(value, next_value)
            if next_height >= FAR_ENOUGH:
                break
            is_flat = next_height - height < FLAT
            step *= max(RISE / max(next_height - height, RISE / MOST_GROWTH), LEAST_GROWTH)
            value, height = next_value, next_height

        if crossing is not None:
            return crossing
        if TOO_FAR < next_height < np.inf:  # the misfit jumps
            return float(value)
        self.failures.append(float(value))
        return float(bound)

    def _crossing(self, inside: float, outside: float) -> float:
        """Return the value between these two at which τ is critical."""

        def excess(value: float) -> float:
            return min(self.height(value, inside), TOO_FAR) - 1

        tolerance = ACCURACY * abs(outside - inside)
        return float(optimize.brentq(excess, inside, outside, xtol=tolerance))
