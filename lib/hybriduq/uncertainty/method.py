"""What passes between a method of analysis and whatever runs the model.

A method never calls the model. It is a generator, which proposes runs and is told their results:

    def my_method(space):
        runs = yield Proposal(x)    # as often as it needs
        return Estimate(...)

So the same method serves a Python function, in `analyze`, and a laboratory, in `Campaign`.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from hybriduq.uncertainty.distribution import Distribution
from hybriduq.uncertainty.space import Array
from hybriduq.uncertainty.statistics import Decomposition, Statistics

#: A range within this many units in the last place is round-off. Single precision has too few
#: digits to spare as many.
ROUND_OFF_DOUBLE, ROUND_OFF_SINGLE = 128, 8
#: A balance that cancels to zero leaves values below this size, with at most this many significant
#: bits. An output that is truly tiny uses all of its bits.
CANCELLED_SIZE, CANCELLED_BITS = 1e-6, 10


@dataclass(frozen=True)
class Proposal:
    """The runs that a method wants next."""

    x: Array  #: (n, n_inputs), in physical units, the fixed inputs included
    error: float = np.nan  #: the method's error so far, if it knows it
    #: Whether other runs across the inputs' ranges would serve as well, such as stored ones.
    exchangeable: bool = False


@dataclass(frozen=True)
class Runs:
    """The answer to a `Proposal`, row for row."""

    x: Array  #: (n, n_inputs); the proposal's, unless runs were exchanged
    y: Array  #: (n, m), all outputs side by side; NaN for a failed run that is skipped
    resolution: float  #: the relative round-off of the outputs
    noisy: bool = False  #: whether a repeated run gave other outputs
    reasons: Sequence[str] = ()  #: what each failed run did
    n_extra: int = 0  #: further runs that the checks took, beyond those left to them

    @property
    def good(self) -> Array:
        """Which runs (n,) have outputs."""
        return ~np.isnan(self.y[:, 0])

    @property
    def cost(self) -> int:
        """What the answer took from the method's budget."""
        return len(self.y) + self.n_extra


class Share(NamedTuple):
    """A probability, as its share among so many independent runs at random inputs."""

    value: float
    n: float  #: infinite for an exact value


NO_RUNS = Share(0.0, 0)


class OverBox(Protocol):
    """What a method knows of the extremes over the epistemic box."""

    @property
    def bounds(self) -> tuple[Statistics, Statistics]:
        """The least and the greatest value of each statistic at fixed θ."""

    @property
    def narrowing(self) -> Array:
        """See `Result.narrowing`; (k, m)."""


@dataclass(frozen=True)
class KnownBounds:
    """An `OverBox` that needs no more work."""

    bounds: tuple[Statistics, Statistics]
    narrowing: Array

    @classmethod
    def without_box(cls, found: Decomposition) -> "KnownBounds":
        """Return the bounds of a model with no intervals, which are its own statistics."""
        statistics = found.statistics()
        return cls((statistics, statistics), narrowing=found.by_interval)


@dataclass(frozen=True)
class Estimate:
    """What a method found, for m outputs."""

    decomposition: Decomposition
    second: Array  #: (d, d, m), the variances of the pure interactions
    box: OverBox
    constant: Array  #: (m,), which outputs vary by no more than round-off
    error: float
    n_blind: float  #: how many independent runs at random inputs its runs are worth
    distribution: Distribution | None = None
    #: Eq. 5 of paper 1, from its two betas to the lower and the upper edge.
    band: Callable[[float, float], Iterable[Array]] | None = None
    noise: Array | float = 0.0  #: (m,), the part of the variance that no input explains
    failed: Share = NO_RUNS  #: how likely a run is to fail; `error` does not yet allow for that
    uncovered: float = 0.0  #: nor for the probability of inputs that a table does not reach
    notes: tuple[str, ...] = ()
    draws_error: float = 0.0  #: of an ensemble that is a sample; `error` leaves it out


Found = TypeVar("Found")
#: Work that proposes runs, is told their results, and in the end returns what it found.
Proposing = Generator[Proposal, Runs, Found]


class Budget:
    """The runs that are ``left``, to which each stage of a method is charged."""

    def __init__(self, runs: int) -> None:
        self.left = runs

    def pay_for(self, stage: Proposing[Found]) -> Proposing[Found]:
        """Pass on the proposals of a stage, and subtract what each answer has cost."""
        try:
            proposal = next(stage)
            while True:
                runs = yield proposal
                self.left = max(self.left - runs.cost, 0)
                proposal = stage.send(runs)
        except StopIteration as finished:
            return finished.value


def answered(method: Proposing[Found], answer: Callable[[Proposal], Runs]) -> Found:
    """Return what a method finds when something other than the model answers its proposals."""
    try:
        proposal = next(method)
        while True:
            proposal = method.send(answer(proposal))
    except StopIteration as finished:
        return finished.value


def constant_outputs(y: Array, resolution: float) -> Array:
    """Tell which columns of ``y`` (n, m) vary by no more than round-off."""
    size = np.abs(y).max(axis=0)
    is_double = resolution < np.finfo(np.float32).eps
    round_off = resolution * (ROUND_OFF_DOUBLE if is_double else ROUND_OFF_SINGLE)

    cancelled = size < CANCELLED_SIZE
    mantissa, _ = np.frexp(y[:, cancelled])
    cancelled[cancelled] = np.all(mantissa * 2**CANCELLED_BITS % 1 == 0, axis=0)
    return cancelled | (np.ptp(y, axis=0) <= round_off * size)
