"""A least-squares problem made from another: in other variables, or with a normal prior."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hybriduq.hybrid.problem import Problem


def in_coordinates(
    problem: Problem,
    start: np.ndarray,
    to_vector: Callable[[np.ndarray], np.ndarray],
    slopes: Callable[[np.ndarray], np.ndarray],
) -> Problem:
    """Return the problem in coordinates x, which begin at ``start``. Its bounds are not converted.

    ``to_vector(x)`` is the original vector θ. ``slopes(x)`` is the matrix dθ/dx, or its diagonal if
    each coordinate moves only its own entry.
    """

    def residuals(batch: np.ndarray) -> np.ndarray:
        return problem.residuals(np.array([to_vector(x) for x in batch]))

    def linearize(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert problem.linearize is not None
        own, jacobian = problem.linearize(to_vector(x))
        by_x = slopes(x)
        return own, jacobian @ by_x if by_x.ndim == 2 else jacobian * by_x

    return replace(problem, start=start, residuals=residuals, linearize=linearize)


def with_linear_prior(problem: Problem, centre: np.ndarray, matrix: np.ndarray) -> Problem:
    """Return the problem with the further residuals ``matrix @ (θ - centre)``, whose noise is 1.

    θ is the whole vector, or as many of its first entries as ``centre`` has.
    """
    assert problem.groups is not None
    n_own = len(problem.groups)
    slopes = np.pad(matrix, [(0, 0), (0, len(problem.start) - len(centre))])

    def of_prior(vectors: np.ndarray) -> np.ndarray:
        return (vectors[..., : len(centre)] - centre) @ matrix.T

    def linearize(vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert problem.linearize is not None
        own, jacobian = problem.linearize(vector)
        return np.append(own, of_prior(vector)), np.vstack([jacobian, slopes])

    def redundancy(residuals: np.ndarray) -> np.ndarray:
        assert problem.redundancy is not None
        return np.append(problem.redundancy(residuals[:n_own]), 1.0)

    return replace(
        problem,
        residuals=lambda vectors: np.hstack([problem.residuals(vectors), of_prior(vectors)]),
        linearize=linearize,
        groups=np.append(problem.groups, np.full(len(matrix), np.size(problem.sigma))),
        sigma=np.append(problem.sigma, 1.0),
        noise_floor=np.append(problem.noise_floor, 0.0),
        redundancy=redundancy if problem.redundancy else None,
    )


def only_rows(problem: Problem, is_used: np.ndarray) -> Problem:
    """Return the problem without the first residuals that are not used. Any further ones stay."""
    assert problem.groups is not None
    rows = np.pad(is_used, (0, len(problem.groups) - len(is_used)), constant_values=True)

    def linearize(vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert problem.linearize is not None
        residuals, jacobian = problem.linearize(vector)
        return residuals[rows], jacobian[rows]

    def redundancy(residuals: np.ndarray) -> np.ndarray:
        assert problem.redundancy is not None
        with_gaps = np.zeros(len(rows))
        with_gaps[rows] = residuals
        return problem.redundancy(with_gaps)

    return replace(
        problem,
        residuals=lambda vectors: problem.residuals(vectors)[:, rows],
        linearize=linearize,
        groups=problem.groups[rows],
        redundancy=redundancy if problem.redundancy else None,
    )
