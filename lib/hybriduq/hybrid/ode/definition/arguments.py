"""The arguments of `HybridODE`, checked once and put into one form."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from hybriduq.checks import read_range
from hybriduq.hybrid.network import Network
from hybriduq.hybrid.ode.definition.formula import Law
from hybriduq.hybrid.ode.definition.priors import separate_priors

#: The form of ``rhs``, ``observe`` and ``on_event``: (t, y, p) to values by name.
UserFunction = Callable[[Any, dict[str, Any], dict[str, Any]], Mapping[str, Any]]

#: The input of a response that chooses a draw of the network.
NETWORK = "network"
#: The input of a response that makes the network compensate for the parameters that are given.
NETWORK_FOLLOWS = "network_follows"
#: The input of a response that moves a state's uncertain start, by a number of its SDs.
START_ERROR = "{}_start_error"
#: The key of ``features`` for what the corrections see.
CORRECTIONS = "correct"


@dataclass(frozen=True)
class Supply:
    """A positive state that a learned term uses up.

    Attributes
    ----------
    term
        The term's name.
    sign
        1 if the term uses the state while it is positive, and -1 if it does so while negative.
    state
        The state's position.
    level
        The amount below which the term fades out.
    """

    term: str
    sign: int
    state: int
    level: float


@dataclass(frozen=True, kw_only=True)
class Specification:
    """What the user says about a model. Most fields are `HybridODE`'s arguments of the same name.

    Attributes
    ----------
    priors
        The distributions that were given in ``parameters`` and ``initial``, which hold the medians.
    views
        The features of each learned term, and those of the corrections.
    totals
        Shape ``(n_totals, n_states)``. The weights of each conserved total.
    reactions
        Shape ``(n_reactions, n_states)``. The stoichiometric coefficients.
    overdraft
        Whether positive states may go below zero, as they do during a part of training. The user's
        functions then still see zero.
    supplies
        What the learned terms use up. A fit reads that from ``rhs``.
    laws
        The formulas that have taken the place of some of the network's terms.
    needs_double
        The functions that have turned out to need `DoubleProducts`. A first call finds that out.
    """

    rhs: UserFunction
    observe: UserFunction | None
    on_event: UserFunction | None
    initial: dict[str, float]
    parameters: dict[str, float]
    priors: dict[str, Any]
    estimate: tuple[str, ...]
    varies: tuple[str, ...]
    inputs: tuple[str, ...]
    interpolate: tuple[str, ...]
    correct: tuple[str, ...]
    learn: tuple[str, ...]
    views: dict[str, tuple[str, ...]]
    positive: tuple[str, ...]
    bounds: dict[str, tuple[float, float]]
    totals: np.ndarray
    reactions: np.ndarray
    closed: bool
    hidden: tuple[int, ...]
    t0: float | str
    overdraft: bool = False
    supplies: tuple[Supply, ...] = ()
    laws: tuple[Law, ...] = ()
    needs_double: set[str] = field(default_factory=set, compare=False)

    @cached_property
    def states(self) -> tuple[str, ...]:
        """The states' names, in the order of every array."""
        return tuple(self.initial)

    @property
    def features(self) -> tuple[str, ...]:
        """Everything that some term of the network sees."""
        return tuple(dict.fromkeys(name for view in self.views.values() for name in view))

    @property
    def has_network(self) -> bool:
        """Whether anything is learned."""
        return bool(self.correct or self.learn)

    @cached_property
    def stops_at_zero(self) -> np.ndarray:
        """Which states a solver keeps from going negative, of shape ``(n_states, 1)``."""
        return self.mask(() if self.overdraft else self.positive)[:, None]

    @cached_property
    def has_floor(self) -> bool:
        """Whether any state stops at zero."""
        return bool(self.stops_at_zero.any())

    def mask(self, chosen: Sequence[str]) -> np.ndarray:
        """Return which states are among ``chosen``."""
        return np.array([name in chosen for name in self.states])

    def by_state(self, rows: Any) -> dict[str, Any]:
        """Give each row the name of its state."""
        return dict(zip(self.states, rows, strict=True))

    def limits(self, name: str) -> tuple[float, float]:
        """Return the lower and upper bound of an estimated quantity."""
        lower, upper = self.bounds.get(name, (-np.inf, np.inf))
        if name in self.positive:
            lower = max(lower, 0.0)
        if name in self.priors:
            least, most = self.priors[name].support()
            lower, upper = max(lower, least), min(upper, most)
        return lower, upper

    def check_initial(self, initial: Mapping[str, Any]) -> None:
        """Refuse a negative start for a positive state."""
        for name in self.positive:
            lowest = np.min(initial.get(name, 0))
            if name in self.states and lowest < 0:
                raise ValueError(f"{name!r} is declared positive, but starts at {lowest:g}.")


def specify(
    *,
    initial: Any,
    parameters: Any,
    estimate: Any,
    varies: Any,
    inputs: Any,
    interpolate: Any,
    correct: Any,
    learn: Any,
    hidden: Any,
    features: Any,
    positive: Any,
    bounds: Any,
    conserve: Any,
    stoichiometry: Any,
    **as_given: Any,
) -> Specification:
    """Check the arguments of `HybridODE`, and return them as a specification."""
    initial, initial_priors = separate_priors("initial", initial)
    parameters, parameter_priors = separate_priors("parameters", parameters)
    initial = checked_numbers("initial", initial)
    if not initial:
        raise ValueError("initial is empty. Give each state's initial value: {'A': 1.0}.")
    parameters = checked_numbers("parameters", {} if parameters is None else parameters)
    states = tuple(initial)
    inputs = checked_names("inputs", inputs)
    learn = checked_names("learn", learn)
    constants = tuple(name for name in parameters if name not in learn)

    totals = _coefficients("conserve", conserve, states)
    reactions = _coefficients("stoichiometry", stoichiometry, states)
    is_involved = np.abs(np.vstack([totals, reactions])).sum(axis=0) > 0
    correct = checked_names("correct", correct, states) or tuple(compress(states, is_involved))
    terms = (*learn, CORRECTIONS) if correct else learn

    spec = Specification(
        initial=initial,
        parameters=parameters,
        priors=initial_priors | parameter_priors,
        estimate=checked_names("estimate", estimate, constants + states),
        varies=checked_names("varies", varies, constants + states),
        inputs=inputs,
        interpolate=checked_names("interpolate", interpolate, inputs),
        correct=correct,
        learn=learn,
        views=_views(features, terms, states + inputs, (*constants, "t")),
        positive=checked_names("positive", positive, states + learn + constants),
        bounds=_intervals(bounds or {}, constants + states),
        totals=totals,
        reactions=reactions,
        hidden=Network(1, hidden, 1).hidden,
        **as_given,
    )
    _check_names(spec, states + constants + learn + inputs)
    _check_values(spec)
    _check_conservation(spec)
    _check_variation(spec)
    return spec


def checked_names(argument: str, given: Any, known: Iterable[str] | None = None) -> tuple[str, ...]:
    """Return one name or several as a tuple without repeats. They must be ``known``, if given."""
    if isinstance(given, str):
        given = [given]
    names = tuple(dict.fromkeys(() if given is None else given))
    if known is not None and (unknown := [name for name in names if name not in known]):
        raise ValueError(f"{argument} names {unknown}, but can only name {list(known)}.")
    return names


def checked_numbers(
    argument: str, given: Any, known: Iterable[str] | None = None
) -> dict[str, float]:
    """Return a mapping of names to finite floats. The names must be ``known``, if given."""
    if not hasattr(given, "items"):
        raise TypeError(f"{argument} must map names to numbers, such as {{'A': 1.0}}: {given!r}.")
    numbers = {}
    for name, value in given.items():
        try:
            numbers[name] = float(value)
        except (TypeError, ValueError):
            numbers[name] = np.nan
        if not np.isfinite(numbers[name]):
            raise ValueError(f"{argument}[{name!r}] is {value!r}. It must be one finite number.")
    checked_names(argument, numbers, known)
    return numbers


def _coefficients(argument: str, given: Any, states: Sequence[str]) -> np.ndarray:
    """Return one row for each total or reaction. A list of names is one total with weights of 1."""
    if isinstance(given, Mapping):
        has_named_rows = all(isinstance(row, Mapping) for row in given.values())
        given = list(given.values()) if has_named_rows else [given]
    elif given and all(isinstance(name, str) for name in given):
        given = [dict.fromkeys(given, 1.0)]
    rows = [checked_numbers(argument, row, states) for row in given or ()]
    table = [[row.get(name, 0.0) for name in states] for row in rows]
    if not all(map(any, table)):
        raise ValueError(f"Each entry of {argument} needs a coefficient that is not zero.")
    return np.reshape(table, (-1, len(states)))


def _views(
    features: Any, terms: Sequence[str], default: tuple[str, ...], others: tuple[str, ...]
) -> dict[str, tuple[str, ...]]:
    """Return each term's features, from one list for all or a mapping of some terms to theirs."""
    known = default + others
    if not isinstance(features, Mapping):
        shared = default if features is None else checked_names("features", features, known)
        return dict.fromkeys(terms, shared)
    checked_names("features", features, terms)
    return {term: checked_names("features", features.get(term, default), known) for term in terms}


def _intervals(bounds: Mapping[str, Any], known: Iterable[str]) -> dict[str, tuple[float, float]]:
    """Return bounds as pairs of floats, with infinity in place of None."""
    pairs = {}
    for name in checked_names("bounds", bounds, known):
        complaint = f"bounds[{name!r}] is {bounds[name]!r}. Give a pair, as in (0, None)."
        pairs[name] = read_range(bounds[name], complaint)
    return pairs


def _check_names(spec: Specification, names: Sequence[str]) -> None:
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(
            f"{twice} can be only one of a state, an input, and a parameter or learned term."
        )
    if spec.has_network and (taken := {NETWORK, NETWORK_FOLLOWS}.intersection(names)):
        raise ValueError(f"The name {taken.pop()!r} is reserved for the response. Rename it.")
    if not all(spec.views.values()):
        raise ValueError("features is empty, but the network needs something to see.")


def _check_values(spec: Specification) -> None:
    for role in ("rhs", "observe", "on_event"):
        function = getattr(spec, role)
        if not callable(function) and (function is not None or role == "rhs"):
            raise TypeError(f"{role} must be a function of (t, y, p), not {function!r}.")
    if spec.t0 != "first" and (isinstance(spec.t0, str) or not np.isfinite(spec.t0)):
        raise ValueError(f"t0={spec.t0!r}: give a number, or 'first' for each table's start.")
    spec.check_initial(spec.initial)
    if fixed := [name for name in spec.priors if name not in spec.estimate]:
        raise ValueError(
            f"A distribution is the prior of an estimated quantity. Add {fixed} to estimate, or "
            "give numbers."
        )
    for name in spec.estimate:
        lower, upper = spec.limits(name)
        start = (spec.parameters | spec.initial)[name]
        if not (lower <= start <= upper and lower < upper):
            raise ValueError(
                f"{name!r} starts at {start:g}, which must lie between its lower and upper "
                f"bounds, {lower:g} and {upper:g}."
            )


def _check_conservation(spec: Specification) -> None:
    is_corrected = spec.mask(spec.correct)
    if len(spec.totals) and len(spec.reactions):
        raise ValueError("Give conserve or stoichiometry, not both: reactions fix the totals.")
    if len(spec.reactions) and (spec.reactions.any(axis=0) != is_corrected).any():
        raise ValueError("The stoichiometry says which states are corrected. Drop correct.")
    if len(spec.totals):
        n_constraints = np.linalg.matrix_rank(spec.totals[:, is_corrected])
        has_no_freedom = n_constraints == is_corrected.sum()
        cannot_close = spec.closed and n_constraints < np.linalg.matrix_rank(spec.totals)
        if has_no_freedom or cannot_close:
            raise ValueError(
                f"The network cannot change {list(spec.correct)} and keep the totals in "
                "conserve. Add the states that it may exchange with to correct."
            )
    elif spec.closed:
        raise ValueError("closed=True keeps the totals in conserve constant. Give conserve.")


def _check_variation(spec: Specification) -> None:
    for name in spec.varies:
        if name in spec.states:
            raise ValueError(
                f"varies names the state {name!r}. Name it in estimate alone: each experiment then "
                "gets its own initial value."
            )
        if name not in spec.estimate:
            raise ValueError(f"varies names {name!r}, which is not estimated. Add it to estimate.")
        if name in spec.features:
            raise ValueError(f"{name!r} cannot both vary and be one of the network's features.")
