"""An expansion's statistics as functions of one input's θ, while the other inputs' θ are held.

Gather the terms into lines that differ only in their degree in that input. Each line has a vector
c of coefficients, one for each of the input's D polynomials φ. At a given θ, the polynomials have
the means μ and the covariance C. The other inputs' polynomials are orthonormal, so

    E y = μᵀ c of the line in this input alone,
    E y² = Σ over all lines of cᵀ (C + μ μᵀ) c.

An index takes the same kind of sum over some of the lines. So once the matrices Σ c cᵀ are known,
a further θ costs D² operations, however many terms the expansion has.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hybriduq.uncertainty._surrogate.expansion import Expansion
from hybriduq.uncertainty.space import Array

#: The ``index_of`` a goal that is no index.
NO_INDEX = -1


class Goals(NamedTuple):
    """Many maximisations, each of one signed statistic of one output. Every field is (n,)."""

    sign: Array
    output: Array
    on_mean: Array  #: with ``on_sd``, the weights of a goal that is no index
    on_sd: Array
    index_of: Array  #: the input whose index the goal is
    is_total: Array  #: whether that is its total index
    floor: Array  #: the variance below which the index is undefined

    def take(self, rows: Array) -> "Goals":
        """Return some of the goals."""
        return Goals(*(field[rows] for field in self))


@dataclass(frozen=True)
class QuadraticForms:
    """The sums of coefficients that n goals need, along one input."""

    goals: Goals
    alone: Array  #: (n, D), c of the line in that input alone
    whole: Array  #: (n, D, D), Σ c cᵀ over all lines
    #: (n, D, D), the same over the lines whose variation in that input the goal's index counts,
    #: and over those whose mean in that input it counts.
    by_variation: Array
    by_mean: Array

    @classmethod
    def along(cls, expansion: Expansion, i: int, c: Array, goals: Goals) -> "QuadraticForms":
        """Return the forms along input i, from each goal's own coefficients ``c`` (P, n)."""
        lines = expansion.lines[i]
        size = lines.degree + 1
        counted = _counted_terms(expansion.terms, i, goals)

        whole, part = np.zeros((2, len(goals.sign), size, size))
        for degree, rows in enumerate(lines.rows):
            # Each term of this degree, times itself and each lower term of its line.
            up_to_here = slice(degree + 1)
            lower, own = c[rows], c[rows[degree]]
            for form, factor in ((whole, own), (part, own * counted[rows[degree]])):
                sums = np.einsum("pn,epn->ne", factor, lower)
                form[:, degree, up_to_here] = form[:, up_to_here, degree] = sums

        singles = expansion.singles(i)
        alone = np.zeros((len(goals.sign), size))
        alone[:, : len(singles)] = c[singles].T

        # An input's own indices count its variation. The first-order index of another input
        # counts its mean, and the total index of another input counts both.
        is_own = (goals.index_of == i)[:, None, None]
        is_total = goals.is_total[:, None, None]
        return cls(goals, alone, whole, part * (is_own | is_total), part * ~is_own)

    def take(self, rows: Array) -> "QuadraticForms":
        """Return the forms of some of the goals."""
        sums = self.alone, self.whole, self.by_variation, self.by_mean
        return QuadraticForms(self.goals.take(rows), *(each[rows] for each in sums))

    def values(self, factors: Array) -> Array:
        """Return the goals' values (n, points), or -∞ where they are undefined.

        ``factors`` (n, points, D, D) are the input's `Expansion.factors` at each goal's points. If
        all goals have the same points, the first axis has the length one.
        """
        means, deviations = factors[..., 0, :], factors[..., 1:, :]
        mean_products = means[..., :, None] * means[..., None, :]  # μ μᵀ
        covariances = deviations.mT @ deviations  # C

        mean = _contract(means, self.alone)
        mean_square = _contract(covariances + mean_products, self.whole)
        variance = np.maximum(mean_square - mean**2, 0)
        explained = _contract(covariances, self.by_variation)
        explained += _contract(mean_products, self.by_mean)

        goals = Goals(*(field[:, None] for field in self.goals))
        level = goals.on_mean * mean + goals.on_sd * np.sqrt(variance)
        index = explained / np.where(variance > goals.floor, variance, np.nan)
        value = goals.sign * np.where(goals.index_of == NO_INDEX, level, index)
        return np.where(np.isnan(value), -np.inf, value)


def _counted_terms(terms: Array, i: int, goals: Goals) -> Array:
    """Mark the terms (P, n) of the lines along input i that each goal's index counts."""
    in_other = terms > 0
    in_other[:, i] = False
    n_others = in_other.sum(axis=1)

    # For another input: the lines in that input alone, or all lines that it takes part in.
    in_first = in_other & (n_others == 1)[:, None]
    in_total = in_other
    # For input i itself: the line in no other input, or all lines.
    in_first[:, i] = n_others == 0
    in_total[:, i] = True
    return np.where(goals.is_total, in_total[:, goals.index_of], in_first[:, goals.index_of])


def _contract(moments: Array, forms: Array) -> Array:
    """Sum the products of ``moments`` (n or 1, points, ...) and ``forms`` (n, ...)."""
    moments = moments.reshape(*moments.shape[:2], -1)
    forms = forms.reshape(len(forms), -1)
    if len(moments) == 1:  # a matrix product is far quicker
        return forms @ moments[0].T
    return np.vecdot(moments, forms[:, None])
