"""The kinds of uncertain input that scipy lacks.

They only hold what the user typed. `analyze` checks them, so that an error can name the input.
The checks are in `space.py`, whose opening lines say how to add a new kind of input.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, stats


class PBox:
    """A parametric probability box: a distribution whose parameters are known only to intervals.

    Parameters
    ----------
    family
        A continuous scipy family such as ``stats.norm``, or any function that takes arrays of
        parameters and returns a scipy distribution, such as `lognormal`.
    **parameters
        The family's parameters by name. A pair ``(low, high)`` is an epistemic interval.

    Examples
    --------
    >>> k = PBox(stats.norm, loc=(0.5, 0.7), scale=0.05)
    """

    def __init__(self, family: Callable[..., Any], /, **parameters: Any) -> None:
        self.family = family
        self.parameters = parameters

    def __repr__(self) -> str:
        name = getattr(self.family, "name", None) or getattr(self.family, "__name__", "family")
        return f"PBox({', '.join([name, *(f'{k}={v}' for k, v in self.parameters.items())])})"


def lognormal(mean: ArrayLike, sd: ArrayLike) -> Any:
    """Return a scipy log-normal distribution with a given mean and SD.

    Parameters
    ----------
    mean
        The mean of the quantity itself, not of its logarithm. A positive number, or an array of
        them.
    sd
        The quantity's standard deviation, in the same unit and also positive.
    """
    centre, spread = np.asarray(mean, dtype=float), np.asarray(sd, dtype=float)
    if not (np.all(centre > 0) and np.all(spread > 0)):
        raise ValueError(
            "A log-normal needs a positive mean and a positive sd; "
            f"got mean={centre.min():g} and sd={spread.min():g}."
        )
    log_variance = np.log1p((spread / centre) ** 2)
    return stats.lognorm(s=np.sqrt(log_variance), scale=centre * np.exp(-log_variance / 2))


@dataclass(frozen=True)
class Choice:
    """A categorical input, such as a catalyst. The model receives the values themselves.

    The values have no order, even if they are numbers. For a count with many values, such as a
    number of trays, a discrete scipy distribution takes fewer runs.

    Parameters
    ----------
    values
        The alternatives: texts, numbers or any other objects.
    weights
        How likely each one is, in any unit. By default they are equally likely.

    Examples
    --------
    >>> catalyst = Choice(["Pd", "Pt", "Ni"], weights=[2, 1, 1])
    """

    values: Sequence[Any] | np.ndarray
    weights: ArrayLike | None = None


@dataclass(frozen=True)
class Ensemble:
    """An input that picks one of several equally likely members, such as a network's draws.

    The result's ``network_variance`` is the ensemble's part of the variance.

    Parameters
    ----------
    size
        The number of members. The model receives the member's index, 0 to ``size - 1``, as floats.
    is_sample
        Whether the members are independent draws from a distribution. `analyze` then states their
        sampling error, as ``draws_error``, and `robust_optimum` keeps a margin for it.
    is_endless
        Whether the model makes a new draw for any higher index. `analyze`, `failure_probability`
        and `robust_optimum` then take as many as they need. It implies ``is_sample``.
    """

    size: int
    is_sample: bool = False
    is_endless: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_sample", self.is_sample or self.is_endless)


class Correlated(Mapping[str, Any]):
    """Inputs tied by a Gaussian copula. Pass it to `analyze` in place of the dict of inputs.

    ``correlated | {"T": stats.norm(350, 2)}``, in either order, adds independent inputs.

    A value's normal score is the standard normal value with the same cumulative probability. A
    Gaussian copula makes the scores jointly normal, while each input keeps its own distribution.

    Parameters
    ----------
    marginals
        Each input's own distribution, by name.
    correlation
        The correlation of the inputs' normal scores, which for normal inputs is their ordinary
        correlation. A matrix in the order of ``marginals``, a DataFrame labelled by name, or a
        dict such as ``{("k0", "Ea"): 0.9}`` that lists the pairs that are not zero.
    """

    def __init__(self, marginals: Mapping[str, Any], correlation: Any) -> None:
        self.marginals = dict(marginals)
        self.correlation = _correlation_matrix(list(self.marginals), correlation)

    def __getitem__(self, name: str) -> Any:
        return self.marginals[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.marginals)

    def __len__(self) -> int:
        return len(self.marginals)

    def __or__(self, other: Mapping[str, Any]) -> "Correlated":
        return _join(self, other)

    def __ror__(self, other: Mapping[str, Any]) -> "Correlated":
        return _join(other, self)

    def __repr__(self) -> str:
        return f"Correlated({list(self)}, correlation={self.correlation.round(3).tolist()})"


def correlation_of(inputs: Mapping[str, Any]) -> np.ndarray:
    """Return the copula's matrix of any mapping of inputs: the identity for a plain dict."""
    return inputs.correlation if isinstance(inputs, Correlated) else np.eye(len(inputs))


def _join(left: Mapping[str, Any], right: Mapping[str, Any]) -> Correlated:
    """Join as dicts do: an input named on both sides is the right one, with its correlations."""
    merged = {**left, **right}
    place = {name: i for i, name in enumerate([*left, *right])}
    order = [place[name] for name in merged]
    both = linalg.block_diag(correlation_of(left), correlation_of(right))
    return Correlated(merged, both[np.ix_(order, order)])


def _correlation_matrix(names: list[str], given: Any) -> np.ndarray:
    if isinstance(given, Mapping):
        matrix = np.eye(len(names))
        for pair, value in given.items():
            if not (isinstance(pair, tuple) and len(pair) == 2 and set(pair) <= set(names)):
                raise ValueError(f"The correlation's key {pair!r} is not a pair out of {names}.")
            i, j = map(names.index, pair)
            matrix[i, j] = matrix[j, i] = value
    elif hasattr(given, "columns") and any(isinstance(c, str) for c in given.columns):
        if missing := [n for n in names if n not in given.columns or n not in given.index]:
            raise ValueError(f"The correlation table has no row and column for {missing}.")
        matrix = given.loc[names, names].to_numpy(dtype=float)
    else:
        matrix = np.array(given, dtype=float)
    if matrix.shape != (len(names), len(names)):
        raise ValueError(
            f"The correlation of {names} must be a {len(names)} by {len(names)} matrix; "
            f"got shape {matrix.shape}."
        )
    if not (np.allclose(matrix, matrix.T) and np.allclose(matrix.diagonal(), 1)):
        raise ValueError(
            f"The correlation of {names} must be finite and symmetric, with ones on its diagonal. "
            "Divide a covariance by the two standard deviations first."
        )
    if names and np.linalg.eigvalsh(matrix)[0] < 1e-13:
        raise ValueError(
            f"The correlation of {names} is not positive definite: its entries contradict each "
            "other or reach ±1. Compute an input that the others fix inside the model."
        )
    return (matrix + matrix.T) / 2
