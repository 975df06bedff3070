"""The dynamic form: balances of the steady model's compartments, and of the cone.

The suspension in a compartment is mixed, and the screw moves the sediment from one compartment to
the next. Sediment yields at once to a higher stress but never swells: it keeps the section with
which it arrived if that is smaller than the one in equilibrium. If the screw takes out more than
the feed brings, the pool sinks below the weir and the centrate stops until it has refilled.
"""

from typing import NamedTuple

import numpy as np
from scipy.integrate import RK45

from hybriduq.processes.decanter import steady
from hybriduq.processes.decanter.bowl import Bowl
from hybriduq.processes.decanter.limits import Array

#: Flushes of the fastest compartment that one simulation may span; each takes about 1 ms.
MAX_FLUSHES = 1e6

#: The bowl has settled when no content changes faster than this share of the feed flow.
SETTLED = 1e-11


class State(NamedTuple):
    """Volumes, as shares of one compartment's pool. The cone's cells precede the cylinder's."""

    suspended: Array  # (classes, compartments) solids in suspension
    settled: Array  # (2 * compartments,) solids in the sediment, from the discharge to the weir
    arrived: Array  # (2 * compartments,) the sediment's volume before it yields in this cell
    drawdown: Array  # (1,) what the whole pool lacks of reaching the weir
    discharged: Array  # (4,) so far: solids in centrate and in cake, centrate and cake

    def pack(self) -> Array:
        """Return the solver's flat vector."""
        return np.concatenate([part.ravel() for part in self])


class Balances:
    """The rates of change of one decanter at one operating point."""

    def __init__(self, bowl: Bowl, compartments: int) -> None:
        self.bowl, self.n = bowl, compartments
        self.unit = (bowl.pool * bowl.step).item()  # m³
        self.capacity = bowl.capacity()
        self.length = np.repeat([bowl.cone_length / compartments, bowl.step], compartments)
        self.turnover = np.repeat([bowl.cone_conveying, bowl.conveying], compartments) / self.length

    def unpack(self, y: Array) -> State:
        """Return views of the solver's flat vector."""
        n, end = self.n, len(self.bowl.rates) * self.n
        sediment = y[end:-5]
        return State(y[:end].reshape(-1, n), sediment[: 2 * n], sediment[2 * n :], y[-5:-4], y[-4:])

    def clear(self) -> State:
        """Return a bowl that is filled with clear liquid."""
        return self.unpack(np.zeros((len(self.bowl.rates) + 4) * self.n + 5))

    def settled(self) -> State:
        """Return the steady state."""
        bowl, n = self.bowl, self.n
        cells = steady.march(bowl, steady.shoot(bowl, n), n)
        load, sediment, inflow, passing = (np.hstack(part) for part in zip(*cells, strict=True))
        outflow = np.append(inflow[1:], inflow[0] - bowl.conveying * sediment[0])
        solids = bowl.flow * bowl.feed * bowl.fractions * passing / outflow
        carried = bowl.conveying * np.append(np.full(n, load[0]), load)
        settled = carried / self.turnover
        leaving = self.turnover * self.length * bowl.section(settled / self.length)
        deposit = carried - _upstream(carried)
        arrived = (_upstream(leaving) + deposit / bowl.gel_point) / self.turnover
        suspended = solids * (1 - sediment / bowl.pool)
        return State(suspended, settled / self.unit, arrived / self.unit, np.zeros(1), np.zeros(4))

    def sediment(self, state: State) -> Array:
        """Return the section of the sediment in each cell, in m²."""
        scale = self.unit / self.length
        yielded = self.bowl.section(np.maximum(state.settled, 0) * scale)
        return np.minimum(np.maximum(state.arrived, 0) * scale, yielded)

    def weir_solids(self, state: State) -> float:
        """Return the solids volume fraction of the suspension at the weir."""
        return max(self._concentrations(state, self.sediment(state)[self.n :])[:, -1].sum(), 0.0)

    def rates(self, state: State) -> State:
        """Return the time derivative of ``state``. Flows in here are in m³/s."""
        bowl, n = self.bowl, self.n
        section = self.sediment(state)
        carried = self.turnover * state.settled * self.unit
        arrived = self.turnover * state.arrived * self.unit
        leaving = self.turnover * self.length * section
        entering = bowl.flow + (arrived - leaving)[:n].sum()  # the cone drains into the pool

        surplus = entering - leaving[n]
        centrate = np.maximum(surplus - state.drawdown * bowl.flow, 0)
        rising = (surplus - centrate) * np.arange(n, -1, -1) / n
        flow = centrate + np.append(leaving[n:], 0) + rising  # through each cut, to the weir

        solids = self._concentrations(state, section[n:])
        feed = bowl.flow * bowl.feed * bowl.fractions
        forward = np.hstack([feed, np.maximum(flow[1:], 0) * solids])
        backward = np.minimum(flow[1:-1], 0) * solids[:, 1:]

        inflow = np.maximum(flow[:-1], 1e-12 * bowl.flow)
        deposit = forward[:, :-1] * bowl.grade_efficiency(
            np.minimum(section[n:], bowl.full), inflow, forward[:, :-1].sum(axis=0) / inflow
        )
        room = np.maximum(self.capacity - _upstream(carried)[n:], 0)
        deposit *= room / np.maximum(deposit.sum(axis=0), np.maximum(room, 1e-300))

        suspended = forward[:, :-1] - forward[:, 1:] - deposit
        suspended[:, :-1] -= backward
        suspended[:, 1:] += backward
        fresh = np.append(np.zeros(n), deposit.sum(axis=0))
        change = (
            suspended,
            _upstream(carried) + fresh - carried,
            _upstream(leaving) + fresh / bowl.gel_point - arrived,
            centrate - surplus,
            np.array([forward[:, -1].sum(), carried[0], centrate[0], leaving[0]]),
        )
        return State(*(part / self.unit for part in change))

    def advance(self, state: State, start: float, times: Array) -> list[State]:
        """Return the states at the rising ``times``, from ``state`` at ``start``."""
        bowl = self.bowl
        deepest = bowl.section(np.minimum(bowl.flow * bowl.feed, self.capacity) / bowl.conveying)
        fastest = max((bowl.flow / (bowl.pool - deepest) / bowl.step).item(), self.turnover.max())
        if (times[-1] - start) * fastest > MAX_FLUSHES:
            raise ValueError(
                f"times must span at most {MAX_FLUSHES / fastest:.3g} s at this operating point; "
                f"got {times[-1] - start:g} s. Use steady_state for the long run."
            )

        def derivative(_: float, y: Array) -> Array:
            return self.rates(self.unpack(y)).pack()

        # Steps at the limit of stability would leave a ripple on a settled solution.
        solver = RK45(
            derivative, start, state.pack(), times[-1], 1.5 / fastest, rtol=1e-6, atol=1e-10
        )
        found: list[Array] = []
        rest = SETTLED * bowl.flow.item() / self.unit
        while solver.t < times[-1] and np.abs(solver.f[:-4]).max() > rest:
            if failure := solver.step():
                raise RuntimeError(f"The simulation failed at {solver.t:g} s: {failure}")
            passed = times[len(found) : np.searchsorted(times, solver.t)]
            found.extend(solver.dense_output()(passed).T if len(passed) else [])
        discharging = np.append(np.zeros(solver.n - 4), solver.f[-4:])  # all that still changes
        found.extend(solver.y + np.outer(times[len(found) :] - solver.t, discharging))
        return [self.unpack(y) for y in found]

    def _concentrations(self, state: State, sediment: Array) -> Array:
        free = 1 - sediment / self.bowl.pool - state.drawdown / self.n
        # Sediment may rise out of a sinking pool; a channel then stays open beside it.
        return state.suspended / np.maximum(free, (1 - self.bowl.full / self.bowl.pool) / 2)


def _upstream(values: Array) -> Array:
    """Return, for each cell, the value of the cell from which the screw feeds it."""
    return np.append(values[1:], 0.0)
