"""A surrogate of the margins: a kernel model that learns in which directions they change.

Even with many inputs, a margin changes mostly along a few directions. So the kernel measures
distance in a metric that is learned. We fit the runs, take the mean outer product of the fit's
gradients as the new metric, and fit again. Directions that do not matter shrink away. What is left
is a fit in few dimensions, which can follow kinks too.

The surrogate only chooses where to run the model. If it is poor, that costs runs but adds no bias.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize

from hybriduq.uncertainty._rare.planes import fit_planes
from hybriduq.uncertainty.importance import squared_distances
from hybriduq.uncertainty.space import Array

#: How often the metric is learned anew.
METRIC_UPDATES = 6
#: The metric is this power of the gradients' outer product. With a power of one, a weak direction
#: vanishes before the runs can show that it matters. The floor lets it come back.
METRIC_POWER, METRIC_FLOOR = 0.7, 1e-4
#: The kernel's lengths, in units of the runs' spread, and the noise variances among which
#: cross-validation chooses. It costs most of a fit, so it is repeated at every third update only.
LENGTHS = (0.25, 1.0, 4.0, 16.0)
NUGGETS = (1e-10, 1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1)
UPDATES_PER_VALIDATION = 3
#: The same for the classifier. It draws the smoothest boundary that separates all runs.
CLASSIFIER_LENGTH, CLASSIFIER_NUGGET = 8.0, 1e-10
#: A margin jumps if this many runs lie on one side of the limit, and even the nearest of them is
#: at this share of their median distance. A continuous margin would come closer.
JUMP_RUNS, JUMP_SHARE = 8, 0.5
#: A fit with this error needs no improving. A margin's usual size is one.
GOOD_FIT = 0.002
#: The points that are predicted at once, so that their kernel matrix stays in the cache.
CHUNK = 128


@dataclass(frozen=True)
class KernelSum:
    """level + Σ coefficient · kernel(distance to a centre), for c columns at once."""

    offset: Array  #: (f,), the features' mean
    projection: Array  #: (f, f), to coordinates in which the kernel's length is one
    centres: Array  #: (n, f), the runs in those coordinates
    coefficients: Array  #: (n, c)
    level: Array  #: (c,), the value far from every run
    error: float  #: the mean error by cross-validation; zero for a classifier

    def __call__(self, features: Array) -> Array:
        """Return the values (len(features), c)."""
        points = (features - self.offset) @ self.projection
        sums = [
            _kernel(squared_distances(chunk, self.centres)) @ self.coefficients
            for chunk in np.split(points, range(CHUNK, len(points), CHUNK))
        ]
        return self.level + np.vstack(sums)

    def gradient_products(self) -> Array:
        """Return Σ g gᵀ (f, f) over the centres and columns, for the gradients g in features."""
        # The kernel's gradient at a is -(1 + r) exp(-r) (a - b) / 3. Constant factors drop out.
        distances = np.sqrt(squared_distances(self.centres, self.centres))
        slopes = (1 + distances) * np.exp(-distances)
        products = np.zeros_like(self.projection)
        for column in self.coefficients.T:
            pulls = slopes * column
            gradients = pulls @ self.centres - pulls.sum(axis=1)[:, None] * self.centres
            products += gradients.T @ gradients
        return self.projection @ products @ self.projection.T


def fit_margins(features: Array, margins: Array) -> Callable[[Array], Array]:
    """Return a function from features (n, f) to numbers (n,) with the sign of the least margin.

    ``margins`` is (n, c), in units of their usual size, and -∞ for a run without a result. A margin
    that jumps at the limit, or is flat beside it, tells only on which side a run lies. So it is
    classified and not regressed, and so is whether a run has a result.
    """
    has_result = np.isfinite(margins[:, 0])
    jumps = np.array([_jumps(column) for column in margins[has_result].T])
    fits: list[Callable[[Array], Array]] = []
    if jumps.any() or not has_result.all():
        is_safe = has_result & (margins[:, jumps] >= 0).all(axis=1)
        fits.append(_fit(features, np.where(is_safe, 1.0, -1.0)[:, None], classify=True))
    if not jumps.all():
        fits.append(_regress(features[has_result], margins[has_result][:, ~jumps]))
    return lambda points: np.hstack([fit(points) for fit in fits]).min(axis=1)


def _regress(features: Array, margins: Array) -> Callable[[Array], Array]:
    """Return a function from features (n, f) to the arcsinh of the margins (n, c).

    Far from the limit a margin may be huge. The arcsinh keeps such runs from ruling the fit.
    """
    smooth = _fit(features, np.arcsinh(margins), classify=False)
    # A single margin that the kernel cannot follow may hide several failure modes.
    if margins.shape[1] == 1 and smooth.error > GOOD_FIT:
        planes, error = fit_planes(features, margins[:, 0])
        if len(planes.levels) > 1 and error < smooth.error:
            left = np.arcsinh(margins) - np.arcsinh(planes(features))[:, None]
            correction = _fit(features, left, classify=False)
            return lambda points: np.arcsinh(planes(points))[:, None] + correction(points)
    return smooth


def _jumps(margin: Array) -> bool:
    """Tell whether the runs lie on both sides of the limit, and keep away from it on one."""
    sides = [margin[margin >= 0], -margin[margin < 0]]
    return all(len(side) for side in sides) and any(
        len(side) >= JUMP_RUNS and side.min() >= JUMP_SHARE * np.median(side) for side in sides
    )


def _fit(features: Array, targets: Array, classify: bool) -> KernelSum:
    """Fit the targets (n, c), by turns with the metric."""
    offset, spread = features.mean(axis=0), features.std(axis=0)
    spread[spread == 0] = 1
    standard = (features - offset) / spread
    level = np.ones(1) if classify else targets.mean(axis=0)
    length, nugget, error = CLASSIFIER_LENGTH, CLASSIFIER_NUGGET, 0.0

    stretch = np.eye(len(offset))  # the square root of the metric, for the standardised features
    for update in range(METRIC_UPDATES + 1):
        stretch /= np.linalg.norm(standard @ stretch) / np.sqrt(len(standard)) or 1.0
        points = standard @ stretch
        squares = squared_distances(points, points)
        if not classify and update % UPDATES_PER_VALIDATION == 0:
            length, nugget, error = _cross_validate(squares, targets - level)

        matrix = _kernel(squares / length**2) + nugget * np.eye(len(points))
        if classify:
            coefficients = _support_vectors(matrix, targets[:, 0])[:, None]
        else:
            coefficients = linalg.cho_solve(linalg.cho_factor(matrix), targets - level)
        projection = stretch / spread[:, None] / length
        fit = KernelSum(offset, projection, points / length, coefficients, level, error)

        strengths, directions = linalg.eigh(fit.gradient_products() * np.outer(spread, spread))
        if strengths[-1] <= 0:
            break  # The targets are constant.
        relative = np.maximum(strengths / strengths[-1], 0)
        stretch = directions * np.sqrt(relative**METRIC_POWER + METRIC_FLOOR)
    return fit


def _kernel(squares: Array) -> Array:
    """Return Matérn's kernel of order 5/2 at these squared distances."""
    distances = np.sqrt(squares)
    return (1 + distances + squares / 3) * np.exp(-distances)


def _cross_validate(squares: Array, targets: Array) -> tuple[float, float, float]:
    """Return the length and the nugget with the least mean leave-one-out error, and that error.

    Leaving out run i gives the residual (A⁻¹ y)ᵢ / (A⁻¹)ᵢᵢ, where A is the kernel matrix with the
    nugget on its diagonal. One eigendecomposition gives A⁻¹ for every nugget.
    """
    errors = {}
    for length in LENGTHS:
        eigenvalues, vectors = linalg.eigh(_kernel(squares / length**2), driver="evd")
        rotated_targets, squared_vectors = vectors.T @ targets, vectors**2
        for nugget in NUGGETS:
            inverses = 1 / (np.maximum(eigenvalues, 0) + nugget)
            coefficients = vectors @ (inverses[:, None] * rotated_targets)
            diagonal = squared_vectors @ inverses
            errors[length, nugget] = np.abs(coefficients / diagonal[:, None]).mean()
    best = min(errors, key=errors.__getitem__)
    return *best, errors[best]


def _support_vectors(matrix: Array, sides: Array) -> Array:
    """Return the coefficients (n,) of a support vector machine whose level is +1, the safe side.

    It is the smoothest function f with side · f ≥ 1 at every run. With S = diag(sides), its dual
    problem is to minimise ½ aᵀ S K S a - (1 - sides)ᵀ a over a ≥ 0. The Cholesky factor of S K S
    turns that into non-negative least squares.
    """
    factor = linalg.cholesky(matrix * np.outer(sides, sides), lower=True)
    right_side = linalg.solve_triangular(factor, 1 - sides, lower=True)
    multipliers, _ = optimize.nnls(factor.T, right_side, maxiter=len(sides) ** 2)
    return sides * multipliers
