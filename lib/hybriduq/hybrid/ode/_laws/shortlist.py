"""A search of the family for the forms that fit best, in the linearised fit.

A form is scored by χ² + (number of constants) ln n + (cost of its factors). That is Schwarz's
Bayesian information criterion, with a preference for usual forms. The search starts from the
commonest products, and tries all the neighbours of the best forms until none is left unexplored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.optimize import leastsq

from hybriduq.hybrid.ode._laws.forms import SYMBOLS, Family, Form, is_signed, symbols_in
from hybriduq.hybrid.ode._laws.influence import LinearFit
from hybriduq.hybrid.ode.definition.formula import as_function

#: The search ends when this many of the best forms have been explored, or this many in all.
BEAM, MOST_EXPLORED = 4, 14
#: A form's fit starts from the best of this many guesses, within this range of u (see `_FormFit`).
N_GUESSES, GUESS_RANGE = 16, 3.0
MOST_EVALUATIONS = 25  # of one form's fit
FURTHEST = 10.0  # a positive constant stays within exp(±FURTHEST) of its usual size
STEP = 1e-6  # in u, for finite differences
#: Two forms are one law in two spellings if their values differ by less than this share.
SAME_LAW = 1e-3
#: A form with a weaker constant than this only imitates a simpler one. It may still be right beyond
#: the data, so down to the second value it stays on as a rival, once there is a leader.
LEAST_EFFECT, LEAST_EFFECT_IN_RIVAL = 1.0, 0.1
FAILED = 1e50  # stands for a residual that is not finite


@dataclass(frozen=True)
class Candidate:
    """A form, as it was fitted in the screening.

    Attributes
    ----------
    form
        Its factors.
    constants
        The fitted values, by their symbols.
    values
        The law at the anchors.
    chi_square
        Its misfit, up to a constant.
    complexity
        The charge for its constants and its factors.
    weakest_effect
        How far an e-fold change of its weakest positive constant moves the fit, in SDs of the
        noise. It vanishes as a constant runs towards zero or infinity.
    """

    form: Form
    constants: dict[str, float]
    values: np.ndarray
    chi_square: float
    complexity: float
    weakest_effect: float

    @property
    def score(self) -> float:
        return self.chi_square + self.complexity


@np.errstate(all="ignore")
def screen(
    family: Family, linear: LinearFit, starts: Sequence[Candidate], count: int
) -> list[Candidate]:
    """Return the ``count`` best distinct laws, best first. The search also begins at ``starts``."""
    found: dict[Form, Candidate] = {}
    explored: set[Form] = set()

    def visit(form: Form, hints: dict[str, float]) -> None:
        if form not in found:
            found[form] = _FormFit(form, family, linear).best(hints)

    for start in starts:
        visit(start.form, start.constants)
    for form in family.usual_forms():
        visit(form, {})
    while len(explored) < MOST_EXPLORED:
        leaders = _distinct(found, BEAM, LEAST_EFFECT)
        parent = next((each for each in leaders if each.form not in explored), None)
        if parent is None:
            break
        explored.add(parent.form)
        for form in family.neighbours(parent.form):
            visit(form, parent.constants)
    return _distinct(found, count, LEAST_EFFECT_IN_RIVAL if starts else LEAST_EFFECT)


def _distinct(found: dict[Form, Candidate], count: int, least_effect: float) -> list[Candidate]:
    """Return the best candidates, without those that only repeat or embellish a better one.

    ``least_effect`` is what the constants of all but the first must have.
    """

    def repeats(candidate: Candidate, better: Candidate) -> bool:
        gap = np.linalg.norm(candidate.values - better.values)
        is_same = gap < SAME_LAW * np.linalg.norm(better.values)
        return bool(is_same) or set(better.form.factors) < set(candidate.form.factors)

    kept: list[Candidate] = []
    for candidate in sorted(found.values(), key=lambda each: each.score):
        if len(kept) == count or candidate.score >= FAILED:
            break
        is_degenerate = candidate.weakest_effect < (least_effect if kept else LEAST_EFFECT)
        if not (is_degenerate or any(repeats(candidate, better) for better in kept)):
            kept.append(candidate)
    return kept


class _FormFit:
    """Least squares for one form's constants.

    The law is linear in k and c, so they are solved for. Any other constant is its usual size times
    u if it may have either sign, and times exp(u) if it is positive.
    """

    def __init__(self, form: Form, family: Family, linear: LinearFit) -> None:
        self.form, self.features, self.linear = form, family.values, linear
        self.product = as_function(form.product)
        self.names = [name for name in symbols_in(form.product) if name not in SYMBOLS]
        self.sizes = np.array([family.size(name) for name in self.names])
        self.is_signed = np.array([is_signed(name) for name in self.names], bool)
        self.moves = STEP * np.eye(len(self.names) + 1)[:, 1:]  # none, and one for each constant

        self.ones = np.ones(linear.matrix.shape[1])
        self.addend = self.ones * as_function("0" + form.addend)(self.features | {"c": 1.0})
        effect = linear.matrix @ self.addend
        self.effect, self.solves_for_c = effect, effect / (effect @ effect or 1.0)

    def constants(self, u: np.ndarray) -> np.ndarray:
        return self.sizes * np.where(self.is_signed, u, np.exp(u.clip(-FURTHEST, FURTHEST)))

    def solve(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the residuals, k, c and the product's values, for each row of ``u``."""
        constants = dict(zip(self.names, self.constants(u).T[..., None], strict=True))
        products = np.atleast_2d(self.ones * self.product(self.features | constants))
        effects, target = products @ self.linear.matrix.T, self.linear.target
        # With an addend, k has to explain only what that cannot.
        own = effects - (effects @ self.solves_for_c)[:, None] * self.effect
        k = own @ target / (own * own).sum(axis=1)
        residuals = k[:, None] * effects - target
        c = -residuals @ self.solves_for_c
        residuals += c[:, None] * self.effect
        return np.where(np.isfinite(residuals), residuals, FAILED), k, c, products

    def best(self, hints: dict[str, float]) -> Candidate:
        """Fit the form. ``hints`` are the constants of a similar one."""
        u = self._descend(self._first_guess(hints)) if self.names else np.empty(0)
        [residuals], [k], [c], [product] = self.solve(u[None])
        _, slopes = self._linearised(u)
        effects = np.linalg.norm(slopes, axis=0)[~self.is_signed]
        constants = {"k": k} | dict(zip(self.names, self.constants(u), strict=True))
        if self.form.addend:
            constants["c"] = c
        return Candidate(
            form=self.form,
            constants={name: float(value) for name, value in constants.items()},
            values=k * product + c * self.addend,
            chi_square=float(residuals @ residuals),
            complexity=len(constants) * np.log(self.linear.n_values) + self.form.cost,
            weakest_effect=float(effects.min(initial=np.inf)),
        )

    def _first_guess(self, hints: dict[str, float]) -> np.ndarray:
        ratios = np.array([hints.get(name, np.nan) for name in self.names]) / self.sizes
        hinted = np.where(self.is_signed, ratios, np.log(ratios))
        fresh = _scattered(len(self.names))
        # A hint from a form in which the constant had no effect would be a poor start.
        is_useful = self.is_signed & ~np.isnan(hinted) | (np.abs(hinted) < FURTHEST / 2)
        guesses = np.vstack([fresh, np.where(is_useful, hinted, fresh)])
        residuals, *_ = self.solve(guesses)
        return guesses[np.argmin((residuals**2).sum(axis=1))]

    def _linearised(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the residuals, and their derivatives by u."""
        residuals, *_ = self.solve(u + self.moves)
        return residuals[0], (residuals[1:] - residuals[0]).T / STEP

    def _descend(self, start: np.ndarray) -> np.ndarray:
        @cache
        def linearised(*change: float) -> tuple[np.ndarray, np.ndarray]:
            return self._linearised(start + change)

        # MINPACK's own interface takes a fraction of the time of `least_squares` on so small a fit.
        change, *_ = leastsq(
            lambda change: linearised(*change)[0],
            np.zeros(len(start)),
            Dfun=lambda change: linearised(*change)[1],
            full_output=True,
            ftol=1e-4,
            maxfev=MOST_EVALUATIONS,
            diag=np.ones(len(start)),
            factor=1.0,
        )
        return start + change


@cache
def _scattered(n_constants: int) -> np.ndarray:
    """Return the same guesses of u every time."""
    return np.random.default_rng(0).uniform(-GUESS_RANGE, GUESS_RANGE, (N_GUESSES, n_constants))
