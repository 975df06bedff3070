"""One descent to the nearest minimum, in the logarithms of the parameters.

A guess is usually off by a factor and not by an amount, and the valleys of kinetic models, such as
that of an Arrhenius law, are nearly straight in logarithms. A logarithm cannot reach zero or change
its sign, so the descent ends in the parameters themselves wherever their bounds allow that.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hybriduq.hybrid.ode.estimation.misfit import Evaluation, Misfit
from hybriduq.hybrid.ode.estimation.reformulation import in_coordinates
from hybriduq.hybrid.ode.estimation.training_run import Trained, TrainingRun
from hybriduq.hybrid.problem import Fit, Problem
from hybriduq.hybrid.training import levenberg_marquardt

#: A logarithm moves by no more than this, which is twelve orders of magnitude.
FURTHEST = 12 * np.log(10)
#: After this many trials without a solution, a descent only creeps along the edge of a runaway.
MOST_FAILURES = 20


def descend_from(
    misfit: Misfit, start: Evaluation, noise: np.ndarray | None, max_iter: int
) -> Trained:
    """Fit a model without a network. ``noise`` is that of `TrainingRun.problem`."""
    # Another start may be far larger than the guess, whose size would then be lost in round-off.
    _, p, _ = misfit.unknowns.unpack(start.vector)
    scales = {name: max(size, abs(p[name])) for name, size in misfit.unknowns.scales.items()}
    misfit = misfit.changed(scales=scales)

    run = TrainingRun(misfit, start, MOST_FAILURES)
    coordinates = choose_coordinates(misfit, start)
    return run.outcome(minimise(run.problem(noise), coordinates, max_iter))


def minimise(problem: Problem, logarithmic: "Coordinates", max_iter: int) -> Fit:
    """Descend from the origin of these coordinates, and within their limits."""
    first = logarithmic.fit(levenberg_marquardt(logarithmic.problem(problem), max_iter=max_iter))
    lower, upper = logarithmic.limits
    may_be_zero = logarithmic.is_logarithm & (lower <= 0) & (upper >= 0)
    iterations_left = max_iter - len(first.history)
    if not (may_be_zero.any() and iterations_left):
        return first

    # A parameter that has shrunk keeps its first size as its unit, so that it can pass zero.
    values = first.parameters
    unit = np.maximum(np.abs(values), logarithmic.unit)
    linear = Coordinates(values, np.zeros(len(values), bool), unit, logarithmic.limits)
    second = linear.fit(levenberg_marquardt(linear.problem(problem), max_iter=iterations_left))
    history = pd.concat([first.history, second.history], ignore_index=True)
    return replace(second, history=history.rename_axis("iteration"))


@dataclass(frozen=True)
class Coordinates:
    """Coordinates x of the m unknowns θ, in which either θ = θ₀ exp(x) or θ = θ₀ + unit x.

    Attributes
    ----------
    origin
        Shape ``(m,)``. The starting values θ₀.
    is_logarithm
        Shape ``(m,)``. Which unknowns take the first form.
    unit
        Shape ``(m,)``. The unit of the others.
    limits
        Shape ``(2, m)``. The bounds of θ.
    """

    origin: np.ndarray
    is_logarithm: np.ndarray
    unit: np.ndarray
    limits: np.ndarray

    @np.errstate(all="ignore")
    def of(self, values: np.ndarray) -> np.ndarray:
        """Return x. A value of the other sign is infinitely far away in a logarithm."""
        logarithms = np.log((values / self.origin).clip(min=0))
        return np.where(self.is_logarithm, logarithms, (values - self.origin) / self.unit)

    @np.errstate(all="ignore")
    def values(self, x: np.ndarray) -> np.ndarray:
        """Return θ. At a bound it is that bound exactly, whatever the round-off."""
        values = np.where(self.is_logarithm, self.origin * np.exp(x), self.origin + self.unit * x)
        return np.select(list(x == self.of(self.limits)), list(self.limits), values)

    def slopes(self, x: np.ndarray) -> np.ndarray:
        """Return dθ/dx."""
        return np.where(self.is_logarithm, self.values(x), self.unit)

    def problem(self, original: Problem) -> Problem:
        """Return a problem in θ as one in x."""
        furthest = np.where(self.is_logarithm, FURTHEST, np.inf)
        lower, upper = np.sort(self.of(self.limits), axis=0).clip(-furthest, furthest)
        in_x = in_coordinates(original, np.zeros(len(self.origin)), self.values, self.slopes)
        return replace(in_x, lower=lower, upper=upper, is_dimensionless=True)

    def fit(self, fit: Fit) -> Fit:
        """Return a fit in x as one in θ."""
        slopes = self.slopes(fit.parameters)
        return replace(
            fit,
            parameters=self.values(fit.parameters),
            root=slopes[:, None] * fit.root,
            log_evidence=fit.log_evidence + np.log(np.abs(slopes)).sum(),
        )


def choose_coordinates(misfit: Misfit, start: Evaluation) -> Coordinates:
    """Take the logarithm of each parameter whose guess states a sign.

    The other parameters and the initial values move in units of their usual size, and any weights
    in units of 1.
    """
    unknowns = misfit.unknowns
    values, weights = np.split(start.vector, [len(unknowns.names)])
    guesses = [unknowns.spec.parameters.get(name, 0.0) for name in unknowns.names]
    is_logarithm = (np.array(guesses) != 0) & (values != 0)
    unit = np.where(values != 0, np.abs(values), unknowns.usual_sizes(start.solution.size))
    return Coordinates(
        origin=start.vector,
        is_logarithm=np.append(is_logarithm, np.zeros(len(weights), bool)),
        unit=np.append(unit, np.ones(len(weights))),
        limits=np.hstack([unknowns.limits, np.outer([-np.inf, np.inf], np.ones(len(weights)))]),
    )
