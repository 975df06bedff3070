"""The surrogate of all outputs after some runs: its estimate, its error, and where to run next."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .anova import BAND, Estimate, constant_outputs, criteria, interactions, measures, shares
from .basis import Bases
from .box import Search
from .expansion import Expansion
from .kernel import Kernel, remoteness, tune
from .posterior import DRAWS, Posterior
from .scenarios import Scenarios
from .space import Array

#: Up to this many outputs each get their own kernel and warp. More share one.
SEPARATE = 6
#: The outputs, of the least certain, whose errors are simulated: without and with a box.
WATCHED, WATCHED_IN_BOX = 8, 3


@dataclass(frozen=True)
class _Group:
    """Outputs that share a kernel. Its columns are (layer, output), scaled to [0, 1] for the fit."""

    outputs: Array
    posterior: Posterior
    low: Array
    span: Array


class Surrogate:
    """A fit to outputs ``y`` (runs, members, m) at the coordinates ``t`` (inputs, runs).

    An ensemble is run in full at each point. Its members' outputs are rotated into layers, the
    mean and then the principal deviations, and each layer is fitted like another output. All work
    is done on outputs in units of their spread, about their mean.

    Attributes
    ----------
    expansion, offset, unit
        The outputs are ``offset + unit * expansion``.
    surprise
        (m,), by what factor the newest runs missed the ``previous`` fit's forecast more than that
        fit expected. These runs are the check on what the fit has not seen.
    """

    def __init__(
        self,
        bases: Bases,
        t: Array,
        y: Array,
        resolution: float,
        previous: "Surrogate | None",
        rng: np.random.Generator,
    ) -> None:
        self.bases, self.space, self._y = bases, bases.space, y
        flat = y.reshape(-1, y.shape[2])
        self.constant = constant_outputs(flat, resolution)
        self.offset = flat[0] + np.mean(flat - flat[0], axis=0)
        self.unit = np.where(self.constant, 1, np.ptp(flat, axis=0))
        layers, self._members, self._dropped = _layers(
            (y - self.offset) / self.unit * ~self.constant
        )
        if y.shape[1] == 1:
            self._members = np.ones((self.space.members, 1))

        live = np.flatnonzero(~self.constant)
        alone = len(live) <= SEPARATE and layers.shape[1] == 1
        before = {tuple(g.outputs): g for g in previous._groups} if previous else {}
        self._groups: list[_Group] = []
        for outputs in live[:, None] if alone else [live] * bool(len(live)):
            columns, old = layers[..., outputs].reshape(len(y), -1), before.get(tuple(outputs))
            low, span = columns.min(axis=0), np.maximum(np.ptp(columns, axis=0), 1e-12)
            start = old.posterior.kernel if old else None
            posterior = _fit(bases, t, (columns - low) / span, span, start, alone, rng)
            self._groups.append(_Group(outputs, posterior, low, span))
        self.surprise = np.full(y.shape[2], np.nan)
        if previous is not None:
            seen = len(previous._y)
            self.surprise = previous._miss(t[:, seen:], y[seen:])

    def choose(self, t: Array, count: int) -> list[int]:
        """Pick the candidates at ``t`` that tell most about the least certain output."""
        if not self._groups:
            return list(range(count))
        worst = max(self._groups, key=lambda group: self._doubt[group.outputs].max())
        return worst.posterior.choose(self.bases(t), count)

    @cached_property
    def expansion(self) -> Expansion:
        """The expansion of every output."""
        pieces = [self._expand(g, g.posterior.coefficients * g.span) for g in self._groups]
        every = np.concatenate([np.zeros((1, self.space.d), np.int16), *(p.terms for p in pieces)])
        terms, row = np.unique(every, axis=0, return_inverse=True)
        c, start = np.zeros((len(terms), len(self.unit))), 1
        for group, piece in zip(self._groups, pieces, strict=True):
            c[np.ix_(row[start : start + len(piece.terms)], group.outputs)] = piece.coefficients
            start += len(piece.terms)
        return Expansion(self.bases, terms, c, self._members).pruned(1e-16, 6000)

    @cached_property
    def floor(self) -> Array:
        """The conditional variance (m,) below which indices are noise, and count as undefined."""
        return self._variance * (1e-12 + np.minimum(20 * self._doubt, 1e-5))

    @cached_property
    def plain_error(self) -> float:
        """The error of everything but the bounds."""
        worst = np.zeros(DRAWS)
        for j in self._watched(self._doubt, WATCHED):
            parts = self._simulate(j).parts()
            values = measures(parts, self.space.d, parts[1, 0])
            gaps = np.abs(values[:, 1:] - values[:, :1]).max(axis=0)
            worst = np.fmax(worst, gaps + self._unresolved[j])
        return self._bound(worst)

    @cached_property
    def error(self) -> float:
        """The error of everything."""
        if not self.space.k:
            return self.plain_error
        d, worst = self.space.d, np.zeros(DRAWS)
        parts = self.expansion.parts()
        random = (parts[1] - parts[2 + 2 * d]) / self._variance
        watched = self._watched(self._doubt / np.maximum(random, 1e-5), WATCHED_IN_BOX)
        watched = list(dict.fromkeys(watched + self._watched(self._doubt, 1)))
        if not watched:
            return 0.0
        few = replace(self.expansion, coefficients=self.expansion.coefficients[:, watched])
        places = Search(few, self.floor[watched], ()).extremes(range(2 + 2 * d))
        # What no polynomial resolves is averaged out only as far as the inputs are random.
        sharp = max(self.bases.each[i].sharpness for i in few.lines)
        for j, theta in zip(watched, np.moveaxis(places, 2, 0), strict=True):
            parts = self._simulate(j).given(np.unique(theta.reshape(-1, self.space.k), axis=0))
            defined = parts[1, :, :1] > self.floor[j]
            values = criteria(parts, self._variance[j], np.where(defined, 0, np.inf))
            ends = np.concatenate([np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)])
            gaps = np.fmax.reduce(np.abs(ends[:, 1:] - ends[:, :1]))
            least = parts[1, :, :1].min(where=defined, initial=self._variance[j])
            rest = self._unresolved[j]
            gaps += rest * self._variance[j] / least + 3 * sharp * np.sqrt(rest)
            worst = np.fmax(worst, gaps)
        return max(self.plain_error, self._bound(worst))

    @cached_property
    def extremes(self) -> tuple[Search, Array]:
        """The search of the box, and its θ (2, rows, m, k) for each statistic and band edge."""
        search = Search(self.expansion, self.floor, (-BAND, BAND))
        return search, search.extremes(range(4 + 2 * self.space.d))

    def narrowing(self) -> Array:
        """Return what fixing each interval would take off the band, (k, m)."""
        if not self.space.k:
            return np.zeros((0, len(self.unit)))
        search, theta = self.extremes
        return search.narrowing(theta[0, -2], theta[1, -1])

    def in_physical_units(self, expansion: Expansion) -> Expansion:
        """Undo the outputs' scaling."""
        c = expansion.coefficients * self.unit
        c[0] += self.offset
        return replace(expansion, coefficients=c)

    def estimate(self) -> Estimate:
        """Return every statistic of the surrogate."""
        expansion, d, m = self.in_physical_units(self.expansion), self.space.d, len(self.unit)
        parts, floor = expansion.parts(), self.floor * self.unit**2
        tables = shares(parts, d)[:, None]
        if self.space.k:
            # Each output is tried at all of its θ, which also serves the correlated inputs.
            theta = self.extremes[1].reshape(-1, self.space.k)
            given = expansion.given(theta, np.arange(len(theta)) % m)
            tables = shares(given.reshape(len(given), -1, m), d, floor)
        misfit = np.zeros(m)
        for group in self._groups:
            residuals = np.abs(group.posterior.residuals).max(axis=0) * group.span
            misfit[group.outputs] = residuals.reshape(-1, len(group.outputs)).sum(axis=0)
        return Estimate(
            parts=parts,
            second=interactions(expansion.terms, expansion.coefficients),
            bounds=np.stack([np.fmin.reduce(tables, axis=1), np.fmax.reduce(tables, axis=1)]),
            narrowing=self.narrowing(),
            constant=self.constant,
            error=self.error,
            scenarios=Scenarios(expansion, self._y.reshape(-1, m), misfit * self.unit),
        )

    @cached_property
    def _variance(self) -> Array:
        return np.sum(self.expansion.coefficients[1:] ** 2, axis=0).clip(1e-300)

    @cached_property
    def _inflation(self) -> Array:
        """The factor (m,) on the posterior's spread, which takes its own kernel for granted."""
        return 1.0 * np.clip(np.nan_to_num(self.surprise, nan=3), 1, 4) ** 0.5

    def _share(self, variance_in_sigma: dict[int, float]) -> Array:
        """Return each output's error variance as a share of its own, from one number a group."""
        total = np.zeros(len(self.unit))
        for g, group in enumerate(self._groups):
            squares = (group.posterior.sigma * group.span).reshape(-1, len(group.outputs)) ** 2
            total[group.outputs] = variance_in_sigma[g] * squares.sum(axis=0)
        return total * self._inflation**2 / self._variance

    @cached_property
    def _unresolved(self) -> Array:
        rest = self._share({g: x.posterior.unresolved for g, x in enumerate(self._groups)})
        return rest + self._dropped / self._variance

    @cached_property
    def _doubt(self) -> Array:
        drawn = {g: np.sum(x.posterior.draws**2) / DRAWS for g, x in enumerate(self._groups)}
        return self._share(drawn) + self._unresolved

    def _watched(self, doubt: Array, count: int) -> list[int]:
        return [int(j) for j in np.argsort(-doubt, kind="stable") if not self.constant[j]][:count]

    def _simulate(self, j: int) -> Expansion:
        """Return output j's expansion, followed by the ones that the posterior allows as well."""
        group = next(g for g in self._groups if j in g.outputs)
        posterior, mine = group.posterior, np.flatnonzero(group.outputs == j)[0]
        columns = np.arange(mine, len(group.span), len(group.outputs))
        span = group.span[columns, None]
        turns = (np.arange(DRAWS) + 7 * columns[:, None] + j) % DRAWS
        errors = posterior.draws[:, turns] * posterior.sigma[columns, None] * self._inflation[j]
        c = posterior.coefficients[:, columns, None] + np.pad(errors, [(0, 0), (0, 0), (1, 0)])
        one = replace(
            group, outputs=np.full(1 + DRAWS, j), low=group.low[columns].repeat(1 + DRAWS)
        )
        expansion = self._expand(one, (c * span).reshape(len(c), -1))
        return expansion.pruned(1e-3 * self._doubt[j], 4000) if self.space.k else expansion

    def _expand(self, group: _Group, c: Array) -> Expansion:
        """Make the layers of coefficients (P, layers × outputs) the ensemble's degrees."""
        c[0] += group.low
        layers, own = c.shape[1] // len(group.outputs), group.posterior.terms
        terms = np.zeros((len(c), layers, self.space.d), dtype=np.int16)
        terms[..., self.bases.columns] = own[:, None]
        if self.space.ensemble is not None:
            terms[..., self.space.ensemble] = np.arange(layers)
        terms = terms.reshape(-1, self.space.d)
        return Expansion(self.bases, terms, c.reshape(len(terms), -1), self._members)

    def _miss(self, t: Array, y: Array) -> Array:
        """Return each output's forecast error at new runs, relative to the expected one."""
        phi, miss = self.bases(t), np.full(len(self.unit), np.nan)
        weights = self._members[: y.shape[1]].T / y.shape[1]
        layers = weights @ ((y - self.offset) / self.unit)
        for group in self._groups:
            mean, variance = group.posterior.forecast(phi)
            gaps = layers[..., group.outputs].reshape(mean.shape) - group.low - mean * group.span
            seen, expected = (
                (a.reshape(len(y), -1, len(group.outputs)).sum(axis=1)).clip(1e-300)
                for a in (gaps**2, variance * group.span**2)
            )
            miss[group.outputs] = np.sqrt(np.mean(seen / expected, axis=0))
        return miss

    def _bound(self, errors: Array) -> float:
        return float(np.quantile(errors, 0.95))


def _layers(y: Array) -> tuple[Array, Array, Array]:
    """Return the layers (runs, L, m) of ``y``, their basis (members, L), and the variance lost."""
    members, mean = y.shape[1], y.mean(axis=1, keepdims=True)
    flat = np.moveaxis(y - mean, 1, 0).reshape(members, -1)
    vectors = np.linalg.eigh(flat @ flat.T)[1][:, :0:-1] * np.sqrt(members)
    scores = vectors.T @ (y - mean) / members
    lost = np.cumsum(np.mean(scores**2, axis=0)[::-1], axis=0)[::-1]
    lost = np.pad(lost, [(0, 1), (0, 0)])
    count = np.count_nonzero((lost > 1e-5 * y.var(axis=(0, 1))).any(axis=1))
    basis = np.insert(vectors[:, :count], 0, 1, axis=1)
    return np.concatenate([mean, scores[:, :count]], axis=1), basis, lost[count]


def _fit(
    bases: Bases,
    t: Array,
    y: Array,
    span: Array,
    start: Kernel | None,
    warp: bool,
    rng: np.random.Generator,
) -> Posterior:
    """Tune a kernel, and try a rough one without a warp if the first leaves much unexplained."""
    d, n = t.shape
    # Tuning is cubic in the runs, so it sees only the newest of many, and the widest columns.
    rows = slice(-int(np.clip(10 * d, 256, 500)), None)
    columns = np.argsort(-span, kind="stable")[:400]
    sample = y[rows][:, columns[span[columns] >= span.max() / 10]]
    sample = sample[:, np.ptp(sample, axis=0) > 0]
    phi, steps = bases(t[:, rows]), 40 if n <= 160 else 20

    def attempt(kernel: Kernel, warp: bool) -> tuple[float, Posterior]:
        if sample.size:
            kernel = tune(phi, sample, kernel, warp, steps)[0]
        posterior = Posterior(bases, t, y, kernel, rng)
        spread = np.mean(((y - y.mean(axis=0)) * span / remoteness(bases(t))[:, None]) ** 2)
        return np.mean((posterior.residuals * span) ** 2) / max(spread, 1e-300), posterior

    misfit, posterior = attempt(start or Kernel.initial(d), warp)
    if misfit > 0.003 and 3 * d < n <= 400:
        other, rough = attempt(Kernel.initial(d, rough=True), False)
        return rough if other < misfit else posterior
    return posterior
