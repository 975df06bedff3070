"""The user's inputs, checked, as a map from standard coordinates to physical values.

Every method sees a run as ``z``, one standard normal score for each uncertain input, and
``theta``, one number in [0, 1] for each epistemic interval. An input's value is the quantile of its
distribution at the probability Φ(z), so no method needs to know which distribution that is. Φ is
the standard normal cumulative distribution function, so z = 0 gives the input's median.

A new scipy distribution therefore needs no code. A new kind of input is a class in `inputs`, a
branch in `Space._add` that checks it, and a branch in `Variable.values` that maps z to its value.
"""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special, stats
from scipy.stats import qmc

from hybriduq.uncertainty.inputs import Choice, Ensemble, PBox, correlation_of
from hybriduq.uncertainty.levels import (
    Levels,
    is_discrete,
    level_numbers,
    levels_of_choice,
    levels_of_distribution,
)

Array = np.ndarray

MAX_INPUTS = 500
MAX_MEMBERS = 100_000
MAX_PBOX_INTERVALS = 4
#: Beyond this score, Φ(z) rounds to one, whose quantile is infinite.
HIGHEST_SCORE = 8
#: The quantiles from which scores are interpolated, for a distribution that has no ``cdf``.
SCORE_TABLE = 16_001
#: Sobol' points are multiples of 2⁻³⁰. Half a step more keeps them off zero, whose score is -∞.
SOBOL_OFFSET = 2.0**-31


@dataclass(frozen=True)
class Variable:
    """One uncertain input."""

    name: str
    source: Any  #: a scipy distribution, `Levels`, a `PBox`, an `Ensemble`, or None for an interval
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def random(self) -> bool:
        """Whether the input still varies once its intervals are fixed."""
        return self.source is not None

    @cached_property
    def support(self) -> tuple[float, float]:
        """The least and the greatest value at any corner of its intervals."""
        return self.range_within(np.inf)

    def range_within(self, score: float) -> tuple[float, float]:
        """Return the same for the values within a normal ``score``."""
        with np.errstate(all="ignore"):
            ends = self.values(np.array([-score, score]), corners(len(self.intervals))[:, None])
        return float(ends.min()), float(ends.max())

    @property
    def bounded(self) -> bool:
        """Whether the input's range is finite."""
        return bool(np.isfinite(self.support).all())

    def distribution(self, theta: Array) -> Any:
        """Return the scipy distribution at ``theta``, of shape (..., n_intervals)."""
        if isinstance(self.source, PBox):
            return self.source.family(**self._parameters(theta))
        return self.source

    def values(self, z: Array, theta: Array) -> Array:
        """Return physical values; ``z`` broadcasts with all but the last axis of ``theta``."""
        if self.source is None:
            return self._parameters(theta)["value"] + np.zeros_like(z)

        z = np.where(np.isinf(z), z, np.minimum(z, HIGHEST_SCORE))
        if (normal := self._normal_parameters(theta)) is not None:
            # The usual case takes a tenth of the time this way. An invalid scale gives NaN.
            loc, scale = normal.get("loc", 0), normal.get("scale", 1)
            return loc + np.where(np.greater(scale, 0), scale, np.nan) * z
        probability = special.ndtr(z)
        if isinstance(self.source, Ensemble):
            size = self.source.size
            return np.minimum(np.floor(probability * size), size - 1)
        if isinstance(self.source, PBox) and isinstance(self.source.family, stats.rv_continuous):
            # Freezing a distribution costs more than most evaluations of it.
            return self.source.family.ppf(probability, **self._parameters(theta))
        law = self.distribution(theta)
        quantile = law.ppf if hasattr(law, "ppf") else law.icdf
        return np.asarray(quantile(probability), dtype=float)

    def scores(self, values: Array) -> Array:
        """Undo `values`, for an input without intervals."""
        if isinstance(self.source, Levels):
            return self.source.scores[level_numbers(values)]
        if hasattr(self.source, "cdf"):
            return special.ndtri(self.source.cdf(values))
        z = np.linspace(-HIGHEST_SCORE, HIGHEST_SCORE, SCORE_TABLE)
        return np.interp(values, self.values(z, np.zeros(0)), z)

    def _normal_parameters(self, theta: Array) -> dict[str, Any] | None:
        """Return the parameters by name if this is scipy's ``norm``, or else None."""
        if getattr(self.source, "family", None) is stats.norm:
            return self._parameters(theta)
        if isinstance(getattr(self.source, "dist", None), type(stats.norm)):
            return dict(zip(["loc", "scale"], self.source.args, strict=False)) | self.source.kwds
        return None

    def _parameters(self, theta: Array) -> dict[str, Any]:
        """Return the parameters by name, each interval at its fraction θ from low to high."""
        parameters = dict(self.source.parameters) if isinstance(self.source, PBox) else {}
        for j, (name, (low, high)) in enumerate(self.intervals.items()):
            parameters[name] = np.clip(low + (high - low) * theta[..., j], low, high)
        return parameters


class Space:
    """All inputs of one analysis.

    Attributes
    ----------
    names
        Every input's name, in the order of a run's columns.
    fixed
        The values of the inputs that are not uncertain.
    levels
        Those of each discrete input. Its column in a run holds the number of a level.
    variables
        The d uncertain inputs.
    positions
        Each variable's place among ``names``.
    labels
        ``(input, parameter)`` of each of the k intervals.
    declared
        The same, with the intervals of zero width as well.
    owner
        (k,), the variable that each interval belongs to.
    ensemble
        The place of the `Ensemble` among the variables, or None.
    members
        The size of that ensemble, or 1.
    has_draws
        Whether its members are only a sample of draws.
    can_draw_more
        Whether the model also makes further draws.
    scattered
        The places of the variables that are random, apart from the ensemble.
    mixing
        (d, d), the Cholesky factor that turns independent scores into the copula's.
    dependent
        (d,), which variables the copula ties to others.
    """

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        if not isinstance(inputs, Mapping) or not inputs:
            raise TypeError(
                "inputs must map each of the model's arguments to a distribution, a PBox, an "
                f"interval or a number; got {inputs!r}."
            )
        if len(inputs) > MAX_INPUTS:
            raise ValueError(f"{len(inputs):,} inputs exceed the limit of {MAX_INPUTS}.")
        self.names = list(inputs)
        self.fixed: dict[str, float] = {}
        self.levels: dict[str, Levels] = {}
        self.variables: list[Variable] = []
        self.declared: list[tuple[str, str]] = []
        for name, given in inputs.items():
            try:
                self._add(name, given)
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"Input {name!r}: {error}") from None

        variables = self.variables
        self.d = len(variables)
        self.positions = [self.names.index(variable.name) for variable in variables]
        self.labels = [(v.name, parameter) for v in variables for parameter in v.intervals]
        self.k = len(self.labels)
        self.owner = np.repeat(np.arange(self.d), [len(v.intervals) for v in variables])

        ensembles = [i for i, v in enumerate(variables) if isinstance(v.source, Ensemble)]
        if len(ensembles) > 1:
            names = [variables[i].name for i in ensembles]
            raise ValueError(f"Inputs {names} are all Ensembles; join their members into one.")
        self.ensemble = ensembles[0] if ensembles else None
        self.members = int(variables[ensembles[0]].source.size) if ensembles else 1
        self.has_draws = any(variables[i].source.is_sample for i in ensembles)
        self.can_draw_more = any(variables[i].source.is_endless for i in ensembles)
        self.scattered = [i for i, v in enumerate(variables) if v.random and i != self.ensemble]

        correlation = correlation_of(inputs)[np.ix_(self.positions, self.positions)]
        self.mixing = np.linalg.cholesky(correlation)
        self.dependent = np.count_nonzero(correlation, axis=0) > 1
        for variable in itertools.compress(variables, self.dependent):
            if variable.intervals or isinstance(variable.source, Ensemble | Levels):
                raise ValueError(
                    f"Input {variable.name!r} is correlated, so it must be a plain continuous "
                    "distribution."
                )

    def physical(self, z: Array, theta: Array) -> Array:
        """Map ``z`` (n, d) and ``theta`` (n, k) or (k,) to the model's inputs (n, len(names))."""
        x = np.tile([self.fixed.get(name, 0.0) for name in self.names], (len(z), 1))
        if self.dependent.any():
            z = z @ self.mixing.T
        for i, variable in enumerate(self.variables):
            x[:, self.positions[i]] = variable.values(z[:, i], theta[..., self.owner == i])
        return x

    def runs_at(self, scores: Array) -> tuple[Array, Array]:
        """Return ``z`` and the model's inputs, from normal scores (n, d + k) of z and then of θ."""
        z, theta_scores = np.hsplit(scores, [self.d])
        return z, self.physical(z, special.ndtr(theta_scores))

    def scores(self, x: Array) -> Array:
        """Return the ``z`` (n, d) of the runs ``x``, for the plain distributions; else zero.

        The value of a p-box does not tell its z apart from its θ.
        """
        z = np.zeros((len(x), self.d))
        for i in self.scattered:
            if not self.variables[i].intervals:
                z[:, i] = self.variables[i].scores(x[:, self.positions[i]])
        return np.linalg.solve(self.mixing, z.clip(-HIGHEST_SCORE, HIGHEST_SCORE).T).T

    def arguments(self, x: Array) -> dict[str, Array]:
        """Return the runs ``x`` (n, len(names)) as a model takes them: a new array by name."""
        columns = {name: column.copy() for name, column in zip(self.names, x.T, strict=True)}
        for name, levels in self.levels.items():
            columns[name] = levels.values[level_numbers(columns[name])]
        return columns

    def one_run(self, x: Array) -> dict[str, Any]:
        """Return the inputs of one run (len(names),) by name, as plain Python values."""
        run = dict(zip(self.names, x.tolist(), strict=True))
        for name, levels in self.levels.items():
            run[name] = levels.values.item(round(run[name]))
        return run

    def describe_run(self, x: Array) -> str:
        """Return the inputs of one run as ``k=0.5, catalyst=Pd``."""
        return ", ".join(
            f"{name}={self.levels[name].labels[round(value)]}"
            if name in self.levels
            else f"{name}={value:.8g}"
            for name, value in zip(self.names, x.tolist(), strict=True)
        )

    def case(self, theta: Array) -> dict[str, Any]:
        """Return the distribution of each p-box and the value of each interval at ``theta``."""
        case = {}
        for i, variable in enumerate(self.variables):
            own = theta[self.owner == i]
            if variable.intervals and variable.random:
                case[variable.name] = variable.distribution(own)
            elif variable.intervals:
                case[variable.name] = float(variable.values(np.zeros(()), own))
        return case

    def member_scores(self) -> Array:
        """Return the ``z`` that selects each member of the ensemble."""
        return special.ndtri((np.arange(self.members) + 0.5) / self.members)

    def is_uniform(self, i: int) -> bool:
        """Whether variable i is independent of the others, and uniform at every θ."""
        variable = self.variables[i]
        law = variable.distribution(np.zeros(len(variable.intervals)))
        family = getattr(getattr(law, "dist", None), "name", None)
        return (family == "uniform" or isinstance(law, stats.Uniform)) and not self.dependent[i]

    def directions(self, i: int) -> tuple[Array, Array]:
        """Return the unit vectors in ``z`` that input i measures, and that move input i alone."""
        alone = np.linalg.inv(self.mixing)[:, i]
        return self.mixing[i], alone / np.linalg.norm(alone)

    def describe(self) -> str:
        """Return a text that changes when the inputs do, however they were spelled."""
        z = np.linspace(-2, 2, 5)
        described: dict[str, Any] = {name: self.fixed.get(name) for name in self.names}
        for i, variable in enumerate(self.variables):
            values = variable.values(z, corners(len(variable.intervals))[:, None])
            quantiles = [f"{value:.12g}" for value in values.ravel()]
            ties = self.mixing[i].round(10).tolist() if self.dependent[i] else []
            members = self.members if i == self.ensemble else 1
            described[variable.name] = [*quantiles, *ties, members]
        for name, levels in self.levels.items():
            described[name] = {"values": levels.labels, "weights": levels.weights.tolist()}
        return json.dumps(described)

    def _add(self, name: str, given: Any) -> None:
        """Check one input, and enter it as a variable or as a fixed value."""
        if not isinstance(name, str):
            raise TypeError("its name must be a string.")
        if isinstance(given, Ensemble):
            self._add_ensemble(name, given)
        elif isinstance(given, PBox):
            self._add_pbox(name, given)
        elif isinstance(given, Choice):
            self._add_levels(name, levels_of_choice(given))
        elif isinstance(given, Levels):  # those of another Space
            self._add_levels(name, given)
        elif hasattr(given, "ppf") or hasattr(given, "icdf"):
            self._add_distribution(name, given)
        elif not isinstance(given, tuple) and np.ndim(given) == 1:
            raise TypeError(
                f"{given!r} is ambiguous. Write an interval as a tuple (low, high), and "
                "alternatives as hq.Choice([...])."
            )
        else:
            low, high = self._range(name, "value", given)
            if low == high:
                self.fixed[name] = low
            else:
                self.variables.append(Variable(name, None, {"value": (low, high)}))

    def _add_distribution(self, name: str, given: Any) -> None:
        variable = _checked(Variable(name, given))
        if levels := levels_of_distribution(given):
            self._add_levels(name, levels)
        else:
            self.variables.append(variable)

    def _add_levels(self, name: str, levels: Levels) -> None:
        self.levels[name] = levels
        if len(levels.values) == 1:
            self.fixed[name] = 0.0
        else:
            self.variables.append(Variable(name, levels))

    def _add_ensemble(self, name: str, given: Ensemble) -> None:
        if not (isinstance(given.size, int | np.integer) and 1 <= given.size <= MAX_MEMBERS):
            raise ValueError(f"an Ensemble has 1 to {MAX_MEMBERS:,} members; got {given.size}.")
        if given.size == 1:
            self.fixed[name] = 0.0
        else:
            self.variables.append(Variable(name, given))

    def _add_pbox(self, name: str, given: PBox) -> None:
        if not callable(given.family) or hasattr(given.family, "dist"):
            raise TypeError("PBox takes a family such as stats.norm, without its parameters.")
        ranges = {key: self._range(name, key, value) for key, value in given.parameters.items()}
        lows = {key: low for key, (low, _) in ranges.items()}
        intervals = {key: (low, high) for key, (low, high) in ranges.items() if low < high}
        if len(intervals) > MAX_PBOX_INTERVALS:
            raise ValueError(f"a PBox is limited to {MAX_PBOX_INTERVALS} intervals.")
        if not intervals:
            self._add_distribution(name, given.family(**lows))
            return
        variable = _checked(Variable(name, PBox(given.family, **lows), intervals))
        if is_discrete(variable.distribution(np.full(len(intervals), 0.5))):
            raise TypeError(
                "a PBox needs a continuous family. Give the discrete distribution fixed parameters."
            )
        self.variables.append(variable)

    def _range(self, name: str, parameter: str, given: Any) -> tuple[float, float]:
        """Read a number or a pair as (low, high)."""
        ends = np.asarray(given)
        if ends.dtype.kind not in "biuf" or ends.shape not in [(), (2,)]:
            others = ", a scipy distribution, a Choice, a PBox" if parameter == "value" else ""
            raise TypeError(
                f"its {parameter} must be a number{others} or a pair (low, high); got {given!r}."
            )
        if not np.isfinite(ends).all():
            raise ValueError(f"its {parameter} must be finite; got {given!r}.")
        low, high = float(ends.flat[0]), float(ends.flat[-1])
        if low > high:
            raise ValueError(
                f"the interval ({low:g}, {high:g}) of its {parameter} is reversed; "
                "write (low, high)."
            )
        if ends.ndim:
            self.declared.append((name, parameter))
        return low, high


def corners(k: int) -> Array:
    """Return the 2ᵏ corners of the box of k intervals, as rows of θ."""
    return np.array(list(itertools.product([0.0, 1.0], repeat=k)))


def sobol_scores(n: int, dimensions: int, rng: np.random.Generator | int) -> Array:
    """Return scrambled Sobol' points (n, dimensions) as standard normal scores."""
    points = qmc.Sobol(dimensions, rng=rng).random_base2(int(n - 1).bit_length())
    return special.ndtri(points[:n] + SOBOL_OFFSET)


def _checked(variable: Variable) -> Variable:
    """Refuse a distribution that is not scalar, or is invalid at a corner of its box."""
    law = variable.distribution(np.zeros(len(variable.intervals)))
    if isinstance(law, stats.rv_continuous | stats.rv_discrete) and (
        type(law).__name__.endswith("_gen")
    ):
        raise TypeError(f"give the distribution its parameters, as in stats.{law.name}(...).")
    for corner in corners(len(variable.intervals)):
        with np.errstate(all="ignore"):
            median = variable.values(np.zeros(()), corner)
            if median.ndim:
                raise ValueError("its distribution must have scalar parameters.")
            if not np.isfinite(median):
                law = variable.distribution(corner)
                given = [*map(str, getattr(law, "args", ()))]
                given += [f"{p}={value}" for p, value in getattr(law, "kwds", {}).items()]
                raise ValueError(
                    f"its distribution's parameters ({', '.join(given)}) are invalid. A scale or "
                    "standard deviation must be positive; give a fixed input as a number."
                )
    return variable
