"""The hybrid differential equation: the user's balances with a neural network inside.

The states y follow

    dy/dt = f(t, y, p, λ) + N r

where f is the user's ``rhs``, and p holds the parameters and inputs. The network supplies the rest.
It sees scaled features x, which are some of the states, inputs and parameters, and returns

    z = network(x; w).

Its first outputs give the *learned terms* λ, such as a growth rate that f reads by name. That is
the serial form of a hybrid model. Its other outputs give the rates r of the *correction* N r, which
is added to f. That is the parallel form. Each column of N is a direction in which the states may
change. It is a single state by default, and otherwise a reaction, so that mass is conserved.
Both kinds of rate stop when a positive state that they use has run out (`depletion`).

Everything here works on numpy arrays, and on torch tensors when Adam needs gradients. ``xp`` stands
for whichever of the two libraries the arguments belong to.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.definition.user_functions import (
    Values,
    added_by_laws,
    array_library,
    as_rows,
    call_observe,
    call_on_event,
    call_rhs,
    on_copies,
    with_laws,
)
from hybriduq.hybrid.ode.learned.depletion import availability, slowed_terms
from hybriduq.hybrid.ode.learned.embedding import EmbeddedNetwork


@dataclass(frozen=True)
class HybridEquations:
    """A model's equations at given network weights.

    Each method takes the times ``t``, the states ``y`` of shape ``(n_states, n_points)``, and the
    parameters and inputs ``p`` by name.

    Attributes
    ----------
    spec
        The user's functions, and the names of everything in them.
    network
        The network with its units. If it is None, the learned terms are constants in ``p``.
    weights
        Shape ``(n_weights,)``, or ``(n_points, n_weights)`` to give each point its own network.
    output_shift
        Added to the network's outputs. Only the solver's finite differences set it.
    n_copies
        They also pass this many copies of the points, each with one thing moved. On a first
        reading, take the shift as zero and ``on_copies(f, x, 1)`` as ``f(x)``.
    """

    spec: Specification
    network: EmbeddedNetwork | None = None
    weights: Any = None
    output_shift: Any = 0.0
    n_copies: int = 1

    def derivatives(self, t: Any, y: Any, p: Values) -> Any:
        """Return dy/dt = f(t, y, p, λ) + N r, of shape ``(n_states, n_points)``."""
        mechanistic, added, _ = self._parts(t, y, p)
        return mechanistic + added

    def _parts(self, t: Any, y: Any, p: Values) -> tuple[Any, Any, Values]:
        """Return f, the correction N r, and ``p`` with the learned terms λ in it."""
        y = self.physical(y)
        z, p = self._ask_network(t, y, p)
        mechanistic = call_rhs(self.spec, t, y, p)
        if self.network is None or not self.spec.correct:
            return mechanistic, 0.0, p
        return mechanistic, correction(self.network, z, y, mechanistic), p

    def _ask_network(self, t: Any, y: Any, p: Values) -> tuple[Any, Values]:
        """Return the network's outputs z, and ``p`` with the learned terms λ in it."""
        z = None
        if self.network is not None:
            x = self.features(t, y, p)
            z = on_copies(self._network_function, x, self.n_copies) + self.output_shift
            p = p | learned_terms(self.network, z)
        return z, slowed_terms(self.spec, y, p)

    def features(self, t: Any, y: Any, p: Values) -> Any:
        """Return x = (feature - centre) / width, of shape ``(n_points, n_features)``."""
        assert self.network is not None
        xp = array_library(y)
        known = {"t": t} | p | self.spec.by_state(y)
        features = as_rows(known, self.network.features, like=y).T
        return (features - xp.asarray(self.network.centre)) / xp.asarray(self.network.width)

    @cached_property
    def _network_function(self) -> Callable[[Any], Any]:
        assert self.network is not None
        return self.network.bind(self.weights)

    def physical(self, y: Any) -> Any:
        """Return the states, with those that cannot be negative raised to zero."""
        if not self.spec.has_floor:
            return y
        xp = array_library(y)
        return xp.where(xp.asarray(self.spec.stops_at_zero), y.clip(min=0), y)

    def after_event(self, t: Any, y: Any, p: Values) -> Any:
        """Return the states just after a feed or a withdrawal, whose size is in ``p``."""
        y = self.physical(y)
        _, p = self._ask_network(t, y, p)
        return call_on_event(self.spec, t, y, p)

    def observed(self, t: Any, y: Any, p: Values) -> Values:
        """Return all that can be measured, by name: the states, and what ``observe`` derives."""
        y = self.physical(y)
        states = self.spec.by_state(y)
        if self.spec.observe is None:
            return states
        _, p = self._ask_network(t, y, p)
        return states | call_observe(self.spec, t, y, p)

    def explained(self, t: Any, y: Any, p: Values) -> Values:
        """Return `observed`, the inputs, the learned terms, and corrections such as ``"dB/dt"``."""
        _, added, p = self._parts(t, y, p)
        columns = self.observed(t, y, p)
        for name in self.spec.inputs + self.spec.learn:
            columns[name] = p[name]
        for name in self.spec.correct:
            columns[f"d{name}/dt"] = added[self.spec.states.index(name)]

        # A term that has become a formula keeps its column.
        p = with_laws(self.spec, t, self.physical(y), p)
        columns |= {law.term: p[law.term] for law in self.spec.laws if not law.direction}
        for name, by_laws in added_by_laws(self.spec, t, self.physical(y), p).items():
            columns[f"d{name}/dt"] = columns.get(f"d{name}/dt", 0) + by_laws
        return columns


def learned_terms(network: EmbeddedNetwork, z: Any) -> Values:
    """Turn the network's first outputs into the learned terms λ, in the user's units.

    A term is λ = λ₀ + unit z. One that must stay positive is λ = λ₀ ln(1 + exp(2z)) / ln 2, which
    is a softplus. Either equals λ₀ at z = 0, so training starts from the best constant.
    """
    xp = array_library(z)
    values = {}
    for term, output in zip(network.learned, z, strict=False):
        if term.positive:
            softplus = xp.logaddexp(2 * output, xp.zeros_like(output))
            values[term.name] = term.start / np.log(2) * softplus
        else:
            values[term.name] = term.start + term.unit * output
    return values


def correction(network: EmbeddedNetwork, z: Any, y: Any, mechanistic: Any) -> Any:
    """Return N r, which is added to the ``mechanistic`` derivatives f.

    The rates r are the outputs that follow the learned terms. In a closed system the correction
    also has a part C f, which puts back whatever f loses of the conserved totals.
    """
    xp = array_library(z)
    rates = z[len(network.learned) :]
    if network.gates.any():
        rates = rates * availability(network, rates, y)
    added = xp.asarray(network.directions) @ rates
    if network.closure is not None:
        added = added + xp.asarray(network.closure) @ mechanistic
    return added
