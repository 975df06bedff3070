"""Limits on a model's outputs, and each run's margin to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybriduq.checks import read_range
from hybriduq.uncertainty.space import Array

#: The ``(lower, upper)`` limits of one output. None stands for no limit.
Limits = tuple[float | None, float | None]


@dataclass(frozen=True)
class Limit:
    """One side of one output's allowed range."""

    output: str
    value: float
    is_lower: bool

    def margin(self, outputs: Mapping[Any, Array]) -> Array:
        """Return how far the runs are inside the limit, (n, elements). Negative is a failure."""
        excess = output_columns(outputs, self.output) - self.value
        return excess if self.is_lower else -excess


def read_specification(specification: Mapping[str, Limits]) -> list[Limit]:
    """Check the user's specification, and return its finite limits one by one."""
    if not isinstance(specification, Mapping) or not specification:
        raise ValueError(
            "specification must give (lower, upper) limits for at least one output, as in "
            f"{{'purity': (0.99, None)}}; got {specification!r}."
        )
    limits = []
    for output, given in specification.items():
        complaint = f"{output!r} needs limits (lower, upper) or None for one, not {given!r}."
        lower, upper = read_range(given, complaint)
        if not lower < upper or (np.isinf(lower) and np.isinf(upper)):
            raise ValueError(complaint)
        if np.isfinite(lower):
            limits.append(Limit(output, lower, is_lower=True))
        if np.isfinite(upper):
            limits.append(Limit(output, upper, is_lower=False))
    return limits


def output_columns(outputs: Mapping[Any, Array], name: str) -> Array:
    """Return one of the model's outputs as (n, elements)."""
    if name not in outputs:
        returned = "a bare array" if None in outputs else f"the outputs {list(outputs)}"
        raise ValueError(
            f"The model must return a dict with the output {name!r}, but it returned {returned}."
        )
    return outputs[name].reshape(len(outputs[name]), -1)
