"""Measuring a model's noise, which is a part of the variance that belongs to no input.

A run's twin has all but the same inputs, so half the square of their difference estimates the
variance of the noise. The slight nudge lets a store keep both. It also shows the noise of a solver
that repeats itself exactly, but stops at another iteration for the next input.

Rounding gives twins the same outputs, and is read off the digits instead.

Twins cost runs, so they are made only after a cheaper sign of noise, and are not always possible:

- `runs.repeatability` repeats a run or two exactly, as a check. `Runs.noisy` says if they differed.
- `_surrogate.averaging.first_signs_of_noise` makes four twins, if the first fit misses its runs.
- `Twins` then measures how large the noise is.
- `census` has no inputs to nudge, and repeats whole combinations instead.
- A table cannot be run again, so `_surrogate.table_fit.noise_by_pattern` judges its residuals.
"""

from dataclasses import replace

import numpy as np

from hybriduq.uncertainty.method import Estimate, KnownBounds, Proposal, Proposing, Runs
from hybriduq.uncertainty.screening import random_runs
from hybriduq.uncertainty.space import Array, Space

#: A twin lies this share of the way to another run.
NUDGE = 1e-5
#: The fewest pairs that give a useful variance.
LEAST_PAIRS = 16
#: The noise's standard error should be within this share of tol. The error counts two of them.
SHARE_OF_TOL, STANDARD_ERRORS = 1 / 6, 2
#: Outputs count as rounded if they take this many values, the largest is this many steps, and their
#: SD is this many. Coarser steps are taken for jumps of the model itself.
LEAST_VALUES, LEAST_SIZE, LEAST_SD = 4, 10, 0.7
#: The numbers of significant digits that are tried. Rounding to more is too slight to matter.
DIGITS = (2, 3, 4)
#: A value is on a step if it is within this share of one. That allows for single precision.
ON_STEP = 5e-3


def twins_of(space: Space, x: Array) -> Array:
    """Return a twin of each run ``x`` (n, n_inputs), for n of two or more."""
    twins = x + NUDGE * (np.roll(x, 1, axis=0) - x)
    for column, name in enumerate(space.names):
        if name in space.levels:
            twins[:, column] = x[:, column] + NUDGE
    if space.ensemble is not None:
        member = space.positions[space.ensemble]
        twins[:, member] = x[:, member]
    return twins


def rounding_variance(y: Array) -> Array:
    """Return the variance (m,) that rounding has added to outputs ``y`` (n, m): step² / 12."""
    size = np.abs(y).max(axis=0)
    gaps = np.diff(np.sort(y, axis=0), axis=0)
    least_gap = np.where(gaps > 0, gaps, size).min(axis=0, initial=np.inf)
    # A value at a limit, such as a flow of zero, has not been rounded.
    within_limits = (np.sum((y > y.min(axis=0)) & (y < y.max(axis=0)), axis=0) + 2) / len(y)
    varied = np.count_nonzero(gaps, axis=0) + 1 >= LEAST_VALUES

    def on_steps(step: Array) -> Array:
        return np.all(np.abs(y / step - np.rint(y / step)) < ON_STEP, axis=0)

    variance = np.zeros(y.shape[1])
    with np.errstate(all="ignore"):
        first_digit = 10 ** np.floor(np.log10(np.where(y == 0, least_gap, np.abs(y))))
        for step in [least_gap[None], *(first_digit / 10 ** (count - 1) for count in DIGITS)]:
            rms = np.sqrt(np.mean(step**2, axis=0))
            fine = (size >= LEAST_SIZE * rms) & (y.std(axis=0) >= LEAST_SD * rms)
            rounded = varied & fine & on_steps(step) & ~on_steps(10 * step)
            variance = np.maximum(variance, np.where(rounded, rms**2 / 12, 0))
    return variance * within_limits


class Twins:
    """The pairs of runs made so far, and the ``rounding`` variance (m,) of their outputs."""

    def __init__(self, space: Space, rounding: Array, rng: np.random.Generator) -> None:
        self.space, self.rounding, self.rng = space, rounding, rng
        self._halved_squares = np.empty((0, len(rounding)))

    @property
    def n_pairs(self) -> int:
        """The pairs in which both runs have outputs."""
        return len(self._halved_squares)

    @property
    def variance(self) -> Array:
        """The variance (m,) of the noise. Noise that is wider than the rounding includes it."""
        return np.maximum(self._halved_squares.sum(axis=0) / max(self.n_pairs, 1), self.rounding)

    @property
    def standard_error(self) -> Array:
        """That of `variance`: as the pairs scatter, and no less than for normal noise."""
        if not self.n_pairs:
            return np.zeros_like(self.rounding)
        squares = self._halved_squares
        return np.sqrt(
            np.maximum(squares.var(axis=0), 2 * squares.mean(axis=0) ** 2) / self.n_pairs
        )

    def error(self, whole: Array) -> float:
        """Return the error that the noise's own uncertainty causes, in outputs of this variance."""
        return STANDARD_ERRORS * float(np.max(self.standard_error / np.where(whole, whole, np.inf)))

    def wanted(self, whole: Array, tol: float) -> int:
        """Return how many more pairs would make that error a small part of ``tol``."""
        if self.n_pairs < LEAST_PAIRS:
            return LEAST_PAIRS
        excess = self.error(whole) / (STANDARD_ERRORS * SHARE_OF_TOL * tol)
        return int(self.n_pairs * max(excess**2 - 1, 0))

    def measure(self, count: int, error: float) -> Proposing[Runs]:
        """Make ``count`` more pairs at random inputs, and return their runs."""
        x = random_runs(self.space, count, self.rng)
        runs = yield Proposal(np.concatenate([x, twins_of(self.space, x)]), error)
        halved_squares = (runs.y[:count] - runs.y[count:]) ** 2 / 2
        both_good = runs.good[:count] & runs.good[count:]
        self._halved_squares = np.concatenate([self._halved_squares, halved_squares[both_good]])
        return runs

    def refine(self, whole: Array, tol: float, budget: int, error: float) -> Proposing[int]:
        """Make the pairs that ``tol`` needs, within the ``budget``. Return the runs spent."""
        spent = 0
        while (count := min(self.wanted(whole, tol), (budget - spent) // 2)) >= LEAST_PAIRS:
            spent += (yield from self.measure(count, error)).cost
        return spent


def credit_noise(sampled: Estimate, noise: Array, noise_error: float) -> Estimate:
    """Take the ``noise`` out of what sampling has credited to the inputs.

    Two runs that differ in one input also differ by their noise, so every total variance includes
    it. ``noise_error`` is added to the error.
    """
    found, (lower, upper) = sampled.decomposition, sampled.box.bounds
    noise = np.clip(noise, 0, found.variance.clip(min=0))
    epistemic = np.minimum(found.epistemic, found.variance - noise)
    found = found._replace(total=found.total - noise, epistemic=epistemic)

    # At a fixed θ, the noise's share lies between these two.
    variances = np.maximum([lower.variance, upper.variance], noise)
    most, least = noise / np.where(variances > 0, variances, np.inf)
    lower = lower._replace(variance=variances[0], total_order=lower.total_order - most)
    upper = upper._replace(variance=variances[1], total_order=upper.total_order - least)
    has_indices = np.isfinite(upper.total_order).any(axis=0)
    return replace(
        sampled,
        decomposition=found,
        box=KnownBounds((lower, upper), sampled.box.narrowing),
        noise=noise,
        error=sampled.error + noise_error + float(np.max((most - least) * has_indices)),
    )
