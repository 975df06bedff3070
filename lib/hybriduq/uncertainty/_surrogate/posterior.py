"""The Gaussian process after some runs, as an explicit expansion with draws of its error."""

from functools import cached_property

import numpy as np

from hybriduq.uncertainty import _terms
from hybriduq.uncertainty._surrogate.basis import Bases
from hybriduq.uncertainty._surrogate.gram import FullGram, TermGram
from hybriduq.uncertainty._surrogate.kernel import JITTER, Kernel, remoteness
from hybriduq.uncertainty._surrogate.warp import (
    ROUND_OFF,
    MainEffects,
    Unwarping,
    unwarped,
    warped,
)
from hybriduq.uncertainty.space import Array

#: Draws of the coefficients' error: enough for about five to lie beyond their 95% point.
DRAWS = 96
#: The most points whose covariance is factorised in full. For more, the fewest terms stand for it.
MOST_POINTS = 2048
#: The terms that are written out: this many, two more for each run, and no more than the limit.
LEAST_TERMS, MOST_TERMS = 800, 3000
#: The most values of all terms at all runs.
MOST_TERM_VALUES = 2**24
#: A warp below this changes nothing, and would divide by nearly zero.
SLIGHT_WARP = 1e-3
#: The degrees of freedom that the mean and the scale take from the runs.
SPENT_FREEDOM = 3
#: A fit whose variance is over this many times that of its runs is wild somewhere between them.
WILD_VARIANCE = 3
#: The coefficients that the choice of runs attends to.
TARGETS = 200
#: A coefficient may be this many variances larger than it looks, when runs are chosen.
OPTIMISM = 3
#: The weight of the mean among the targets: as that of a term with a quarter of the variance.
MEAN_SHARE = 1 / 4
#: The choice divides by small differences of variances, and needs more jitter than the fit.
CHOICE_JITTER = 10 * JITTER


class Posterior:
    """Outputs ``y`` (runs, m) in [0, 1] that share a kernel, seen at coordinates ``t``.

    With the runs' covariance K, a term ψ of prior variance s gets the coefficient s ψᵀ K⁻¹ y.

    Attributes
    ----------
    terms
        (P, inputs), the terms of the expansion of y.
    coefficients
        (P, m), their coefficients.
    sigma
        (m,), each output's scale.
    unresolved
        The variance that lies in none of the terms, in units of sigma².
    """

    def __init__(
        self, bases: Bases, t: Array, y: Array, kernel: Kernel, rng: np.random.Generator
    ) -> None:
        self.kernel, self._y, self._rng = kernel, y, rng
        self._phi = phi = bases(t)
        self._gram: FullGram | TermGram
        if few_runs := len(y) <= MOST_POINTS:
            self._gram = FullGram(kernel, phi)
        else:
            self._write_out(kernel.v)

        self._warp = kernel.warp if abs(kernel.warp) > SLIGHT_WARP else 0.0
        g = warped(y, self._warp)
        centre = g.mean(axis=0)
        alpha = self._gram.solve(g - centre)
        misfit = np.abs(np.vecdot((g - centre).T, alpha.T))
        self.sigma = np.sqrt(misfit / max(len(y) - SPENT_FREEDOM, 1))

        effects = None
        if self._warp:
            main = (kernel.v + kernel.w) * (phi[:, 1:] @ alpha[:, 0])
            effects = MainEffects(bases, t, phi, main, centre + alpha.sum(), self._warp)
            self._write_out(np.maximum(kernel.v, effects.shapes[:, 1:] ** 2))
            alpha = self._gram.solve(effects.linearised(g) - centre)
        elif few_runs:
            self._write_out(kernel.v)

        self.coefficients = self._variances[:, None] * (self._psi @ alpha)
        self.coefficients[0] += centre
        of_all_terms = np.prod(1 + kernel.v.sum(axis=1)) + kernel.w.sum()
        left_out = of_all_terms - self._variances.sum() - ROUND_OFF * of_all_terms
        self.unresolved = max(left_out, 0) + kernel.nugget

        self._unwarping = Unwarping(effects, self.terms) if effects else None
        if self._unwarping:
            self.coefficients = self._unwarping.coefficients(self.coefficients)
            self.unresolved = self._unwarping.unresolved(self.unresolved, self.sigma[0])

    @cached_property
    def draws(self) -> Array:
        """Draws (P, DRAWS) of the coefficients' error, in units of sigma.

        By Matheron's rule: draw a model from the prior, fit its runs, and see what the fit misses.
        """
        variances = self._variances[:, None]
        truth = np.sqrt(variances) * self._rng.standard_normal((len(variances), DRAWS))
        rest = np.sqrt(self._beyond_terms)
        runs = self._psi.T @ truth + rest[:, None] * self._rng.standard_normal((len(rest), DRAWS))
        fitted = variances * (self._psi @ self._gram.solve(runs))
        return self._in_output(truth - fitted)

    @cached_property
    def left_out(self) -> Array:
        """The leave-one-out residuals (runs, m).

        Without run j, its prediction would be off by (K⁻¹ g)_j / (K⁻¹)_jj.
        """
        g = warped(self._y, self._warp)
        predicted = g - self._gram.solve(g - g.mean(axis=0)) / self._gram.precision[:, None]
        return self._y - unwarped(predicted, self._warp)

    @cached_property
    def residuals(self) -> Array:
        """The same, scaled down in the tails."""
        return self.left_out / remoteness(self._phi)[:, None]

    @property
    def white_residuals(self) -> Array:
        """The same, scaled to the part that lies in no term, and so acts as white noise."""
        share = np.clip(self._beyond_terms * self._gram.precision, 0, 1)
        return self.left_out * np.sqrt(share)[:, None]

    @cached_property
    def drawn(self) -> Array:
        """The summed variance (m,) of the coefficients."""
        return self.sigma**2 * np.sum(self.draws**2) / DRAWS

    @property
    def misfit(self) -> Array:
        """A score (m,) to choose a fit by: residuals, posterior variance, wildness between runs."""
        variance = np.sum(self.coefficients[1:] ** 2, axis=0)
        wildness = np.maximum(variance - WILD_VARIANCE * self._y.var(axis=0), 0)
        return np.mean(self.residuals**2, axis=0) + self.drawn / 2 + wildness

    def choose(self, phi: Array, count: int) -> list[int]:
        """Pick, one by one, the candidate runs that most reduce the coefficients' variance.

        A run reduces a coefficient's variance by their covariance squared, over the run's own
        variance. Large coefficients count more, because an index is a sum of squares.
        """
        assert isinstance(self._gram, FullGram)
        whitened = self._gram.whiten(self.kernel(self._phi, phi))
        covariance = self.kernel(phi, phi) - whitened.T @ whitened
        noise = self.kernel.noise(phi, CHOICE_JITTER)
        links = _terms.products(self.terms, phi) - self._gram.whiten(self._psi.T).T @ whitened
        links = self._in_output(self._variances[:, None] * links)  # (coefficient, candidate)

        error_variance = np.mean(self.draws**2, axis=1)
        squares = self.coefficients**2 + OPTIMISM * np.outer(error_variance, self.sigma**2)
        variance = np.sum(self.coefficients[1:] ** 2, axis=0).clip(_terms.TINY)
        share = np.mean(squares / variance, axis=1)
        share[0] = MEAN_SHARE
        importance = np.sqrt(share)
        targets = np.argsort(-importance * error_variance, kind="stable")[:TARGETS]
        links = links[targets] * np.sqrt(importance[targets, None])

        # Each pick is a step of a pivoted Cholesky factorisation of the candidates' covariance.
        remaining = covariance.diagonal() + noise
        columns = np.zeros((count, len(noise)))
        picks: list[int] = []
        for j in range(count):
            gain = np.einsum("tc,tc->c", links, links) / np.maximum(remaining, noise)
            gain[picks] = -1
            best = int(gain.argmax())
            picks.append(best)
            pivot = np.sqrt(max(remaining[best], noise[best]))
            columns[j] = (covariance[best] - columns[:j, best] @ columns[:j]) / pivot
            links -= np.outer(links[:, best] / pivot, columns[j])
            remaining -= columns[j] ** 2
        return picks

    def _write_out(self, weights: Array) -> None:
        """Choose the terms with the largest products of ``weights``, and evaluate them."""
        kernel, n = self.kernel, len(self._y)
        count = min(LEAST_TERMS + 2 * n, MOST_TERMS)
        if n > MOST_POINTS:
            count = min(LEAST_TERMS, MOST_TERM_VALUES // n)
        self.terms = _terms.largest(weights, count, np.maximum(weights, kernel.v + kernel.w))
        self._variances = _prior_variances(kernel, self.terms)
        self._psi = _terms.products(self.terms, self._phi)
        if n > MOST_POINTS:
            self._gram = TermGram(kernel, self._phi, self._psi, self._variances)

    @cached_property
    def _beyond_terms(self) -> Array:
        """Each run's prior variance that lies in none of the terms."""
        return np.maximum(self._gram.prior - self._variances @ self._psi**2, 0)

    def _in_output(self, change: Array) -> Array:
        return self._unwarping.change(change) if self._unwarping else change


def _prior_variances(kernel: Kernel, terms: Array) -> Array:
    """Return each term's product of v, plus w for a term in a single input."""
    variances = _terms.products(terms, np.insert(kernel.v, 0, 1, axis=1))
    single = np.count_nonzero(terms, axis=1) == 1
    variances[single] += kernel.w[terms[single].argmax(axis=1), terms[single].max(axis=1) - 1]
    return variances
