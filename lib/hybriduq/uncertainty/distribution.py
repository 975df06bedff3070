"""Probabilities, quantiles and regimes of the outputs, from samples, with their uncertainty.

Each answer is a lower and an upper bound. They span the epistemic box, and allow at 95% confidence
for the size of the samples, for the misfit of the surrogate that made them, and for an ensemble
that is only a sample of draws.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from hybriduq.uncertainty.box import both_sides
from hybriduq.uncertainty.emulator import GoalsOfSamples
from hybriduq.uncertainty.piles import Piles
from hybriduq.uncertainty.space import Array

#: The chance that the truth lies beyond a bound, on each side.
RISK = 0.025
#: The outputs that are sampled together, which bounds the memory.
OUTPUTS_AT_ONCE = 1024
#: Sobol' points beat independent ones, but are credited with at most this many times their number.
MOST_GAIN = 64
#: A gap separates two regimes if it is this wide, in the asinh of SDs from the mean, and has this
#: many samples on each side. The asinh closes the gaps in a long tail.
GAP, LEAST_SAMPLES = 0.5, 8
#: In the search of the box, a sample passes a limit by degrees, over this share of its SD.
BLUR = 0.02
#: Keeps a probability off zero and one, and a width off zero.
NEARLY_ZERO = 1e-12


class OutputRegime(NamedTuple):
    """A range of an output that a gap separates from its other values."""

    lowest: float
    highest: float
    probability: tuple[float, float]  #: the lower and the upper bound


class DrawEffect(NamedTuple):
    """The effect on m outputs of an ensemble that is only a sample of ``n`` draws."""

    n: float
    share: Array  #: (m,), their total index

    def effective_size(self, p: Array) -> Array:
        """Return how many independent runs would tell a probability ``p`` (..., m) as well.

        Two runs with the same draw are taken as jointly normal, with the correlation ρ = share.
        Both fall below the quantile z with the probability p - 2 T(z, √((1 - ρ) / (1 + ρ))), where
        T is Owen's function. That gives the correlation of the two events.
        """
        p = p.clip(NEARLY_ZERO, 1 - NEARLY_ZERO)
        slope = np.sqrt((1 - self.share) / (1 + self.share))
        correlation = 1 - 2 * special.owens_t(special.ndtri(p), slope) / (p * (1 - p))
        return self.n / correlation.clip(NEARLY_ZERO)


@dataclass(frozen=True)
class Distribution:
    """Samples of m outputs at each θ that may hold an extreme quantile."""

    #: From a slice of the outputs to one array (sequences, n, outputs) for each θ. The sequences
    #: are independent. A single sequence is the whole population.
    samples: Callable[[slice], Iterable[Array]]
    misfit: Array  #: (m,), the usual error of a sampled value
    may_have_gaps: bool  #: False for the samples of a polynomial
    unknown: float = 0.0  #: the probability of inputs at which the samples are only guesses
    #: As `Emulator.at_extremes`, if there is a box and a fit on which to search it.
    at_extremes: Callable[[GoalsOfSamples, int, slice], list[Array]] | None = None
    draws: DrawEffect | None = None
    piles: dict[int, Piles] = field(default_factory=dict)  #: by output, if a fit made the samples

    def outside(self, lower: ArrayLike, upper: Array, unseen: float) -> Array:
        """Return the bounds (2, limits, m) of P(y < lower or y > upper), for limits (limits, m).

        The runs cannot rule out a regime of probability ``unseen``, so neither do the bounds.
        """
        lower, upper = np.array(np.broadcast_arrays(lower, upper), float)
        for output, piles in self.piles.items():
            lower[:, output] = piles.cleared(lower[:, output], "lower")
            upper[:, output] = piles.cleared(upper[:, output], "upper")

        bounds = []
        for outputs in self._slices():
            low, high = lower[:, outputs], upper[:, outputs]
            least, greatest = np.full(low.shape, 1 - unseen), np.full(low.shape, unseen)
            misfit, draws = self.misfit[outputs], self._draws_of(outputs)
            for y in self._samples_for(partial(_log_odds, low, high), 2 * low.size, outputs):
                ordered, n = np.sort(y, axis=1), y.shape[1]
                surely = _shares_outside(ordered, low - misfit, high + misfit)
                maybe = _shares_outside(ordered, low + misfit, high - misfit)
                # Samples that crowd against a limit, as a yield's do at 100%, do not pass it.
                maybe *= _shares_outside(ordered, low, high).any(axis=0)
                least = np.minimum(least, _confidence_limits(surely, n, draws)[0])
                greatest = np.maximum(greatest, _confidence_limits(maybe, n, draws)[1])
            bounds.append([least - self.unknown, greatest + self.unknown])
        return np.concatenate(bounds, axis=-1).clip(0, 1)

    def interval(self, level: float, sd: Array) -> Array:
        """Return the outermost ends (2, m) of the central interval, or ±∞ if out of reach.

        The outputs' ``sd`` (m,) sets how closely the box is searched.
        """
        ends, tail = [], (1 - level) / 2
        for outputs in self._slices():
            misfit, draws = self.misfit[outputs], self._draws_of(outputs)
            goals = partial(_reach, tail, sd[outputs])
            each = [
                [_lower_quantile(side * y, tail, misfit, draws) for side in (1, -1)]
                for y in self._samples_for(goals, 2 * len(misfit), outputs)
            ]
            ends.append(np.min(each, axis=0) * [[1], [-1]])
        interval = np.concatenate(ends, axis=-1)
        if self.draws and np.isinf(interval).any():
            # With this many, the chance that none lies in a tail falls to RISK.
            needed = np.ceil(np.log(RISK) / np.log1p(-tail))
            warnings.warn(
                f"The interval is infinite: {self.draws.n:,} draws do not reach so far into the "
                f"tails. Raise the ensemble's size to {needed:,.0f} or more, or lower the level.",
                RuntimeWarning,
                stacklevel=3,
            )
        return interval

    def regimes(self, column: int) -> list[OutputRegime]:
        """Return the separate ranges of one output, or none if it has no gap."""
        if not self.may_have_gaps:
            return []
        samples = list(self.samples(slice(column, column + 1)))
        ordered = np.sort(np.concatenate([y.ravel() for y in samples]))
        compressed = np.arcsinh((ordered - ordered.mean()) / (ordered.std() or 1))
        starts = 1 + np.flatnonzero(np.diff(compressed) > GAP)
        starts = starts[(starts >= LEAST_SAMPLES) & (starts <= len(ordered) - LEAST_SAMPLES)]

        regimes, draws = [], self._draws_of(slice(column, column + 1))
        for values in np.split(ordered, starts) if len(starts) else []:
            inside = ((y >= values[0]) & (y <= values[-1]) for y in samples)
            limits = [
                _confidence_limits(each.mean(axis=1), each.shape[1], draws) for each in inside
            ]
            lower, upper = np.swapaxes(limits, 0, 1)
            probability = float(lower.min()), float(upper.max())
            regimes.append(OutputRegime(float(values[0]), float(values[-1]), probability))
        return regimes

    def _samples_for(self, goals: GoalsOfSamples, n_goals: int, outputs: slice) -> list[Array]:
        """Return the usual samples, and those at the θ where these ``goals`` are greatest."""
        searched = self.at_extremes(goals, n_goals, outputs) if self.at_extremes else []
        return [*self.samples(outputs), *searched]

    def _draws_of(self, outputs: slice) -> DrawEffect | None:
        if self.draws is None:
            return None
        return DrawEffect(self.draws.n, self.draws.share[outputs])

    def _slices(self) -> Iterator[slice]:
        for start in range(0, len(self.misfit), OUTPUTS_AT_ONCE):
            yield slice(start, start + OUTPUTS_AT_ONCE)


def stored(samples: list[Array], outputs: slice) -> list[Array]:
    """Serve as `Distribution.samples`, through ``partial``, for samples that are all in memory."""
    return [y[..., outputs] for y in samples]


def _log_odds(low: Array, high: Array, y: Array) -> Array:
    """Return the log odds of missing the limits (limits, m), both ways, from samples (θ, n, m).

    A count would be flat wherever all samples miss, or none does. A smooth step with long tails
    shows the search which way the limits lie.
    """
    width = BLUR * np.maximum(y.std(axis=1, keepdims=True), BLUR * y.std(axis=(0, 1)))
    log_odds = []
    for own_low, own_high in zip(low, high, strict=True):
        depth = np.minimum(y - own_low, own_high - y) / np.where(width > 0, width, 1)
        depth = depth.clip(-1 / NEARLY_ZERO, 1 / NEARLY_ZERO)
        inside = np.mean(1 + depth / np.sqrt(1 + depth**2), axis=1) / 2
        log_odds.append(-special.logit(inside.clip(NEARLY_ZERO, 1 - NEARLY_ZERO)))
    return both_sides(np.stack(log_odds, axis=1))


def _reach(tail: float, sd: Array, y: Array) -> Array:
    """Return how far out the two quantiles at ``tail`` lie, in ``sd``, from samples (θ, n, m)."""
    lower, upper = np.quantile(y, [tail, 1 - tail], axis=1) / np.where(sd > 0, sd, np.inf)
    return np.hstack([-lower, upper])


def _shares_outside(ordered: Array, low: Array, high: Array) -> Array:
    """Return each sequence's share (sequences, limits, m) of sorted samples outside the limits."""
    sequences, n, m = ordered.shape
    inside = np.empty((sequences, len(low), m))
    for sequence, output in np.ndindex(sequences, m):
        y = ordered[sequence, :, output]
        below = y.searchsorted(low[:, output], side="left")
        inside[sequence, :, output] = y.searchsorted(high[:, output], side="right") - below
    return 1 - inside.clip(min=0) / n


def _confidence_limits(
    shares: Array, per_sequence: int, draws: DrawEffect | None
) -> tuple[Array, Array]:
    """Return Clopper and Pearson's limits of a probability, from its share in each sequence."""
    p = shares.mean(axis=0)
    if len(shares) == 1 and not draws:
        return p, p
    n = _effective_size(shares, per_sequence, draws)
    lower = np.where(p > 0, special.betaincinv(n * p, n * (1 - p) + 1, RISK), 0)
    upper = np.where(p < 1, special.betaincinv(n * p + 1, n * (1 - p), 1 - RISK), 1)
    return lower, upper


def _effective_size(shares: Array, n: int, draws: DrawEffect | None) -> Array:
    """Return how many independent samples would scatter as much as the sequences and the draws."""
    of_sequences = _size_of_sequences(shares, n) if len(shares) > 1 else np.inf
    of_draws = draws.effective_size(shares.mean(axis=0)) if draws else np.inf
    return np.asarray(1 / (1 / of_sequences + 1 / of_draws))


def _size_of_sequences(shares: Array, n: int) -> Array:
    """Return how many independent samples would scatter as much as these sequences of n do."""
    sequences = len(shares)
    p = shares.mean(axis=0)
    # Sequences that all hold the same count do so partly by chance: allow each a part of a sample.
    rounding = np.minimum(1 / (4 * n**2), p * (1 - p) / n)
    student = special.stdtrit(sequences - 1, RISK) / special.ndtri(RISK)
    variance = student**2 * np.maximum(shares.var(axis=0, ddof=1), rounding) / sequences
    size = np.divide(
        p * (1 - p), variance, out=np.full(p.shape, 1.0 * sequences * n), where=variance > 0
    )
    return np.minimum(size, MOST_GAIN * sequences * n)


def _lower_quantile(y: Array, tail: float, misfit: Array, draws: DrawEffect | None) -> Array:
    """Return a lower bound (m,) on the quantile at ``tail``, from samples (sequences, n, m)."""
    ordered = np.sort(y.reshape(-1, y.shape[-1]), axis=0)
    quantile = ordered[int(tail * len(ordered))]
    if len(y) == 1 and not draws:
        return quantile
    size = _effective_size(np.mean(y < quantile, axis=1), y.shape[1], draws)
    # The share of the samples that lies below the true quantile may be as small as this.
    share = special.bdtrik(RISK, size, tail) / size
    rank = np.floor(np.nan_to_num(share) * len(ordered)).astype(int)
    bound = np.take_along_axis(ordered, rank[None], axis=0)[0]
    resolved = (1 - tail) ** len(ordered) < RISK
    return np.where(resolved, np.maximum(bound - misfit, ordered[0]), -np.inf)
