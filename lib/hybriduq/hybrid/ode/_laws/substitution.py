"""Putting a law in the place of one of the network's terms, and refitting the model with it.

If the network has other terms, it keeps its hidden layers, and its last layer is refitted with a
penalty on leaving the hybrid's. The output that the law replaces is still computed, to no effect.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np

from hybriduq.hybrid.objective import FIRST_ALPHA
from hybriduq.hybrid.ode._ensemble.regularisation_path import RegularisationPath
from hybriduq.hybrid.ode._laws.forms import SYMBOLS, is_signed
from hybriduq.hybrid.ode._search.logarithms import descend_from
from hybriduq.hybrid.ode.data.measurements import TINY
from hybriduq.hybrid.ode.definition.arguments import CORRECTIONS, Specification, checked_names
from hybriduq.hybrid.ode.definition.formula import Law
from hybriduq.hybrid.ode.estimation.misfit import Evaluation, Misfit
from hybriduq.hybrid.ode.estimation.training_run import Trained, TrainingRun
from hybriduq.hybrid.ode.estimation.unknowns import Unknowns
from hybriduq.hybrid.ode.learned.committee import Committee
from hybriduq.hybrid.ode.learned.scaling import LEAST_COEFFICIENT
from hybriduq.hybrid.ode.simulation.prediction import FittedModel
from hybriduq.hybrid.training import MOST_ALPHA, posterior_at

#: The most iterations of a refit. The screening has brought it close already.
MOST_ITERATIONS, MOST_BESIDE_NETWORK = 40, 8
#: It also ends after this many trials without a solution, each of which is slow with a network.
MOST_FAILURES = 4


@dataclass(frozen=True)
class Target:
    """The term for which a law is sought.

    Attributes
    ----------
    term
        Its name, as a column of `HybridODE.learned`.
    features
        What the law may depend on.
    seen
        Those, and whatever else the term's network sees.
    direction
        For a correction, what it adds to each state's derivative. Empty for a learned term.
    output
        The position of the network's output that supplies it.
    network
        The network, as it is with the term.
    """

    term: str
    features: tuple[str, ...]
    seen: tuple[str, ...]
    direction: dict[str, float]
    output: int
    network: Committee

    @classmethod
    def named(
        cls, term: str, features: Sequence[str] | None, spec: Specification, network: Committee
    ) -> Self:
        """Check the arguments of `HybridODE.formulas`. A state's name stands for its correction."""
        corrections = {f"d{state}/dt": state for state in spec.correct}
        term = f"d{term}/dt" if term in spec.correct else term
        direction: dict[str, float] = {}
        if term in spec.learn:
            view = spec.views[term]
            output = [each.name for each in network.learned].index(term)
        elif term in list(corrections):
            view = spec.views[CORRECTIONS]
            column, direction = _reaction_of(corrections[term], spec, network)
            output = len(network.learned) + column
        else:
            raise ValueError(
                f"The network has no term {term!r}. Its terms are {[*spec.learn, *corrections]}."
            )

        known = dict.fromkeys([*spec.states, *spec.inputs, *view, "t"])
        features = view if features is None else checked_names("features", features, known)
        if not 0 < len(features) <= len(SYMBOLS):
            raise ValueError(
                f"A formula can have one to three features, but {term!r} has {list(features)}. "
                f"Choose among them, as in formulas({term!r}, features={list(view[:2])})."
            )
        seen = tuple(dict.fromkeys(features + view))
        return cls(term, features, seen, direction, output, network)

    @property
    def rest(self) -> Committee:
        """The network without the term."""
        directions = self.network.directions.copy()
        if self.direction:
            directions[:, self.output - len(self.network.learned)] = 0
        return replace(self.network, directions=directions)

    def own_entries(self, unknowns: Unknowns) -> np.ndarray:
        """Return which entries of a model's vector shape the term: constants, or weights."""
        names = unknowns.names
        laws = [law for law in unknowns.spec.laws if law.term == self.term]
        constants = [name for law in laws for s, name in law.names.items() if s not in SYMBOLS]
        weights = np.zeros(len(unknowns.network.anchor) if unknowns.network else 0, bool)
        weights[self.network.columns[self.output]] = True
        return np.append(np.array([name in constants for name in names], bool), weights)

    def in_model(
        self, spec: Specification, template: str, constants: Mapping[str, float]
    ) -> Specification:
        """Return the model with a law for the term, whose ``constants`` are to be estimated."""
        features = dict(zip(SYMBOLS, self.features, strict=False))
        names = self._names(constants, features, {*spec.states, *spec.parameters, *spec.inputs})
        used = {symbol: name for symbol, name in features.items() if f"{{{symbol}}}" in template}
        law = Law(self.term, template, used | names, self.direction, self.term in spec.positive)

        learn = tuple(name for name in spec.learn if name != self.term)
        correct = tuple(name for name in spec.correct if name not in self.direction)
        reactions = spec.reactions
        if self.direction and len(reactions):
            is_replaced = reactions[:, spec.states.index(self.state)] != 0
            reactions = reactions[~is_replaced]
            correct = tuple(compress(spec.states, reactions.any(axis=0)))
        terms = (*learn, CORRECTIONS) if correct else learn
        parameters = {name: value for name, value in spec.parameters.items() if name != self.term}
        positive = [name for name in spec.positive if name != self.term]
        return replace(
            spec,
            laws=(*spec.laws, law),
            parameters=parameters | {names[symbol]: constants[symbol] for symbol in names},
            estimate=(*spec.estimate, *names.values()),
            positive=(*positive, *(names[symbol] for symbol in names if not is_signed(symbol))),
            learn=learn,
            correct=correct,
            reactions=reactions,
            totals=spec.totals if correct else spec.totals[:0],
            views={name: spec.views[name] for name in terms},
            supplies=tuple(supply for supply in spec.supplies if supply.term != self.term),
        )

    @property
    def state(self) -> str:
        """The state whose correction the term is."""
        return self.term.removeprefix("d").removesuffix("/dt")

    def _names(
        self, constants: Mapping[str, float], features: Mapping[str, str], taken: set[str]
    ) -> dict[str, str]:
        """Name each constant after the term, its kind and its feature, as in ``mu_K_S``."""
        names: dict[str, str] = {}
        for symbol in constants:
            kind, _, of = symbol.partition("_")
            parts = [self.state if self.direction else self.term, kind, *map(features.get, of[:1])]
            name = "_".join(map(str, parts))
            while name in taken or name in names.values():
                name += "_"
            names[symbol] = name
        return names


def _reaction_of(
    state: str, spec: Specification, network: Committee
) -> tuple[int, dict[str, float]]:
    """Return the one direction in which a state is corrected, for a unit change of that state."""
    if spec.closed:
        raise ValueError(
            "With closed=True, a correction also holds whatever rhs loses, which is no rate law. "
            "Close the balances in rhs, and fit without it."
        )
    sizes = np.abs(network.directions)
    is_involved = sizes > LEAST_COEFFICIENT * sizes.max(axis=0)
    row = spec.states.index(state)
    [columns] = np.nonzero(is_involved[row])
    if len(columns) > 1 or any(state in law.direction for law in spec.laws):
        raise ValueError(
            f"The correction of {state!r} is a sum of several reactions, and a formula describes "
            "one. Name a state that takes part in just one reaction of stoichiometry, or write "
            "the reaction into rhs and learn its rate."
        )
    [column] = columns.tolist()
    shares = network.directions[:, column] / network.directions[row, column]
    direction = compress(spec.by_state(shares.tolist()).items(), is_involved[:, column])
    return column, dict(direction)


def anchored(fitted: FittedModel, effective_weights: float) -> tuple[Committee, float]:
    """Return the network with its prior centred on its fitted weights, and that prior's penalty α.

    A single network becomes a committee of one, in which each output has weights of its own.
    """
    equations, _, _ = fitted.unknowns.unpack(fitted.vector)
    network, weights = equations.network, equations.weights
    assert network is not None
    if not isinstance(network, Committee):
        network = Committee.of(network, weights[None])
        [weights] = network.single_members()
    # By MacKay's rule, a weight may change by about as much as the weights are large.
    alpha = np.nan_to_num(effective_weights) / (2 * weights @ weights + TINY)
    return replace(network, anchor=weights), float(np.clip(alpha, FIRST_ALPHA, MOST_ALPHA))


@np.errstate(all="ignore")
def refit(misfit: Misfit, start: Evaluation, noise: np.ndarray, alpha: float) -> Trained:
    """Fit a model with a law. ``alpha`` is the penalty on what remains of the network."""
    if not misfit.unknowns.network:
        return descend_from(misfit, start, noise, MOST_ITERATIONS)
    run = TrainingRun(misfit, start, MOST_FAILURES)
    training = RegularisationPath(run.problem(noise), alpha)
    rows = training.settle(MOST_BESIDE_NETWORK)
    has_settled = len(rows) < MOST_BESIDE_NETWORK
    fit = posterior_at(training.objective, training.point, training.sizes, rows, has_settled)
    return run.outcome(fit)
