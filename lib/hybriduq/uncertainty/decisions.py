"""The quantities to choose, as a map from the unit cube to their values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybriduq.checks import read_range
from hybriduq.uncertainty.space import Array

#: A point of a unit cube: the decisions u, or the epistemic parameters θ. It can be a dict's key.
Unit = tuple[float, ...]

#: The most numbers to choose. Each gradient takes a sample for each, and more need more gradients.
MOST_NUMBERS = 100
#: A search measures a decision in a unit of this many times its greatest value, or else of its
#: range. So one that comes out small in a generous range is resolved, down to the second share.
UNIT_PER_VALUE, SMALLEST_UNIT = 4, 1e-5


@dataclass(frozen=True)
class Steps:
    """A decision of `robust_optimum` that is a profile of equal steps, such as a feed rate.

    The model receives an array (n, count), and ``Optimum.point`` holds an array (count,). The
    response of a `HybridODE` takes the former for an input, from its start to its last time.

    Parameters
    ----------
    count
        The number of steps.
    bounds
        The ``(low, high)`` range of every step.
    """

    count: int
    bounds: tuple[float, float]


class Decisions:
    """The user's decisions, checked. The searches see only ``u``, with one number for each step.

    Attributes
    ----------
    names
        The decisions' names.
    profiles
        For each decision that is `Steps`, the labels of its steps: ``T[0]``, ``T[1]`` and so on.
    labels
        The label of each number in ``u``. That of a plain decision is its name.
    owner
        (size,), the decision that each number belongs to.
    low
        (size,), the values at u = 0.
    width
        (size,), the widths of the ranges.
    size
        The length of ``u``.
    """

    def __init__(
        self, given: Mapping[str, tuple[float, float] | Steps], inputs: Mapping[str, Any]
    ) -> None:
        if not given:
            raise ValueError("Give at least one decision, with its range (low, high).")
        self.names = list(given)
        self.profiles: dict[str, list[str]] = {}
        self.labels: list[str] = []
        ranges, counts = [], []
        for name, decision in given.items():
            if name in inputs:
                raise ValueError(f"{name!r} is both an input and a decision.")
            if isinstance(decision, Steps):
                self.profiles[name] = _step_labels(name, decision.count)
                decision = decision.bounds
            ranges.append(_checked_range(name, decision))
            labels = self.profiles.get(name, [name])
            self.labels += labels
            counts.append(len(labels))

        self.size = len(self.labels)
        if self.size > MOST_NUMBERS:
            raise ValueError(f"{self.size} numbers to choose exceed the limit of {MOST_NUMBERS}.")
        self.owner = np.repeat(np.arange(len(counts)), counts)
        self.low, high = np.array(ranges)[self.owner].T
        self.width = high - self.low

    def values(self, u: Unit | Array) -> Array:
        """Return the physical values (..., size) at ``u``."""
        return self.low + np.array(u) * self.width

    def units(self, u: Unit) -> Array:
        """Return the unit (size,) in which to measure each number, as a share of its range."""
        shares = np.abs(self.values(u)) / self.width
        greatest = np.array([shares[self.owner == i].max() for i in self.owner])
        return np.where(greatest > 0, np.clip(UNIT_PER_VALUE * greatest, SMALLEST_UNIT, 1), 1)

    def point(self, u: Unit) -> dict[str, Any]:
        """Return the same values by name: a number, or an array for `Steps`."""
        by_label = dict(zip(self.labels, self.values(u).tolist(), strict=True))
        joined = _join_steps(by_label, self.profiles)
        return {name: joined[name] for name in self.names}


@dataclass(frozen=True)
class SteppedModel:
    """A model of profiles, as a function of their single steps. Runs are stored in that form."""

    model: Callable[..., Any]
    profiles: dict[str, list[str]]

    def __call__(self, /, **by_label: Any) -> Any:
        """Call the model with each profile's steps side by side."""
        return self.model(**_join_steps(by_label, self.profiles))


def _join_steps(by_label: dict[str, Any], profiles: dict[str, list[str]]) -> dict[str, Any]:
    joined = dict(by_label)
    for name, labels in profiles.items():
        joined[name] = np.stack([joined.pop(label) for label in labels], axis=-1)
    return joined


def _step_labels(name: str, count: Any) -> list[str]:
    if not (isinstance(count, int | np.integer) and 1 <= count <= MOST_NUMBERS):
        raise ValueError(
            f"The decision {name!r} needs a whole number of 1 to {MOST_NUMBERS} steps, as in "
            f"Steps(10, (low, high)); got {count!r}."
        )
    return [f"{name}[{i}]" for i in range(count)]


def _checked_range(name: str, span: Any) -> tuple[float, float]:
    complaint = f"The decision {name!r} needs a range (low, high), not {span!r}."
    low, high = read_range(span, complaint)
    if not np.isfinite([low, high]).all():
        raise ValueError(f"{complaint} Both ends must be finite.")
    if low >= high:
        raise ValueError(f"{complaint} This range is empty: low must be less than high.")
    return low, high
