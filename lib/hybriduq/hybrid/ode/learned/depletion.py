"""How a network's rates stop when a ``positive`` state runs out.

Declaring a state positive does five things, of which the first two are in this file.

1. A learned term that uses the state up slows to a stop (`slowed_terms`). `supplies` finds out from
   ``rhs`` which terms do.
2. So does a correction of which the state is a reactant (`availability`).
3. The equations never see a value below zero (`HybridEquations.physical`), and the solvers stop the
   state there.
4. While networks are being trained it may go below zero after all, since a state that is held at
   zero gives them no slope to follow (`Misfit.overdrawn`).
5. A draw from the posterior that would be negative is raised to zero (`totals.raise_to_zero`).
"""

from typing import Any

import numpy as np

from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.definition.user_functions import Values, array_library
from hybriduq.hybrid.ode.learned.embedding import EmbeddedNetwork

TINY = 1e-100  # keeps the logarithm of an empty supply finite


def slowed_terms(spec: Specification, y: Any, p: Values) -> Values:
    """Return ``p`` with each learned term slowed by tanh(y / level) for each state that it uses.

    The whole term stops as that state runs out, so it makes no product from nothing.
    """
    xp = array_library(y)
    for supply in spec.supplies:
        term = p[supply.term] * xp.ones_like(y[0])
        available = xp.tanh(y[supply.state].clip(min=0) / supply.level)
        p = p | {supply.term: xp.where(supply.sign * term > 0, term * available, term)}
    return p


def availability(network: EmbeddedNetwork, rates: Any, y: Any) -> Any:
    """Return the factor, from 0 to 1, that stops each reaction as a positive reactant runs out.

    It is the product of tanh(y / gate) over the reactants, computed as a sum of logarithms. Slowing
    the whole reaction, and not only the state that has run out, keeps the totals. A negative rate
    runs the reaction backwards, and then uses up its products.
    """
    xp = array_library(y)
    gated = np.flatnonzero(network.gates)
    supply = xp.tanh(y[gated].clip(min=0) / xp.asarray(network.gates[gated]))
    log_supply = xp.log(supply + TINY)

    signs = xp.asarray(np.sign(network.directions[gated].T))  # (n_rates, n_gated)
    is_reactant = (-signs).clip(min=0)
    is_product = signs.clip(min=0)
    return xp.exp(xp.where(rates > 0, is_reactant @ log_supply, is_product @ log_supply))
