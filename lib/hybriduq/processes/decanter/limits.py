"""Range checks that name the variable, for single values and for one value per run."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

#: One number, or one per run of a batch.
Value = float | Array


@dataclass(frozen=True)
class Range:
    """A quantity's allowed values: above ``low`` (from it, if ``closed``) and up to ``high``."""

    low: float
    high: float
    unit: str = ""
    closed: bool = False

    def check(self, name: str, value: Any) -> Value:
        """Return ``value`` as a float or as an array of floats, or raise an error naming it."""
        numbers = as_numbers(name, value)
        above = numbers >= self.low if self.closed else numbers > self.low
        start = "at least" if self.closed else "above"
        rule = f"{start} {self.low:g} and at most {self.high:g} {self.unit}".strip()
        require(above & (numbers <= self.high), name, numbers, rule)
        return float(numbers) if numbers.ndim == 0 else numbers


def as_numbers(name: str, value: Any) -> Array:
    """Return a copy of ``value`` as an array of floats."""
    try:
        return np.array(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None


def require(holds: Any, name: str, value: Any, rule: str, limit: Any = np.nan) -> None:
    """Raise unless ``holds`` in every run. ``rule`` may quote that run's ``limit`` as ``{}``."""
    if np.all(holds):
        return
    holds, value, limit = np.broadcast_arrays(holds, value, limit)
    first = int(np.argmin(holds))
    where = f" at index {first} ({np.sum(~holds)} of {holds.size} fail)" if holds.size > 1 else ""
    rule = rule.format(f"{limit.flat[first]:.4g}")
    raise ValueError(f"{name} must be {rule}; got {value.flat[first]:g}{where}.")


def common_shape(values: dict[str, Any]) -> tuple[int, ...]:
    """Return the shape of the batch that the named values describe."""
    shapes = {name: np.shape(value) for name, value in values.items() if np.ndim(value)}
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(f"Give one number or one value per run; got shapes {shapes}.") from None
