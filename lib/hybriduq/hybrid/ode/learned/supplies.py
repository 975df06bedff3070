"""Finding the learned terms that use up a positive state, so that they can stop when it is gone.

A solver stops a positive state at zero. But a learned rate that went on would still feed the other
balances, and cells would grow on no substrate. Which state a term uses is read from ``rhs``: with
that state at zero, the term drives it below zero, in proportion to the term's value.
"""

import numpy as np

from hybriduq.hybrid.ode.definition.arguments import Supply
from hybriduq.hybrid.ode.definition.user_functions import Values
from hybriduq.hybrid.ode.equations import HybridEquations
from hybriduq.hybrid.ode.estimation.misfit import Misfit
from hybriduq.hybrid.ode.learned.scaling import GATE, probe_points

#: A term's effect counts as proportional if doubling the term doubles it to within this share.
PROPORTIONAL = 1e-6


@np.errstate(all="ignore")
def find_supplies(misfit: Misfit, p: Values) -> tuple[Supply, ...]:
    """Return what each learned term uses up. ``p`` has a typical value for each term."""
    spec = misfit.unknowns.spec
    t, probes, inputs = probe_points(misfit)
    # A feed could hide the drain, so each point is also tried with its inputs at zero.
    is_fed = np.repeat([1.0, 0.0], probes.shape[1])
    p = p | {name: value * is_fed for name, value in inputs.items()}
    equations = HybridEquations(spec)

    supplies = []
    for state in np.flatnonzero(spec.mask(spec.positive)).tolist():
        y = np.tile(probes, 2)
        y[state] = 0
        level = GATE * float(probes[state].max())
        for term in spec.learn:
            for sign in (1,) if term in spec.positive else (1, -1):
                value = sign * abs(p[term])
                without, once, twice = (
                    equations.derivatives(t, y, p | {term: factor * value})[state]
                    for factor in (0.0, 1.0, 2.0)
                )
                is_proportional = np.isclose(twice - once, once - without, PROPORTIONAL, atol=0)
                if np.any(is_proportional & (once < without) & (once < 0)):
                    supplies.append(Supply(term, sign, state, level))
    return tuple(supplies)
