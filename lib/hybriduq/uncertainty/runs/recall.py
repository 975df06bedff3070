"""Answering a method's proposals from a store, so that no run is made or asked for twice."""

from functools import cached_property
from typing import Any

import numpy as np

from hybriduq.uncertainty.method import Proposal, Runs
from hybriduq.uncertainty.runs.ledger import Ledger
from hybriduq.uncertainty.runs.matching import NearRuns
from hybriduq.uncertainty.runs.store import Store


class Recall:
    """The runs that a store held when an analysis began, and which of them it has used."""

    def __init__(self, store: Store) -> None:
        self.store = store
        _, self._x, self._exchangeable = store.listing()
        self._used = np.zeros(len(self._x), dtype=bool)

    @cached_property
    def _near(self) -> NearRuns:
        return NearRuns(self._x)

    def ledger(self, proposal: Proposal) -> Ledger:
        """Return the runs that answer a proposal, with the results that the store has of them.

        A proposed run is answered by the stored one that equals it within round-off. If there is
        none and the proposal is exchangeable, the oldest unused exchangeable run takes its place.
        A new run is made only when those are used up, so a resumed call exchanges the same ones.
        """
        x = np.array(proposal.x, dtype=float)
        if len(self._x):
            known, places = self._near.find(x)
            used_before = np.flatnonzero(known)[self._used[places]]
            x[known], self._used[places] = self._x[places], True
            if proposal.exchangeable:
                # A run that was used before would tell nothing new, so those are replaced first.
                rows = np.concatenate([used_before, np.flatnonzero(~known)])
                spare = np.flatnonzero(self._exchangeable & ~self._used)[: len(rows)]
                x[rows[: len(spare)]], self._used[spare] = self._x[spare], True
        return self.store.ledger(x, proposal.exchangeable)

    def replay(self, analysis: Any) -> Ledger | None:
        """Tell an `Analysis` the stored runs. Return the first round that lacks some, if any."""
        layout, n_extra = self.store.layout, self.store.fact("extra_runs") or 0
        noisy = bool(self.store.fact("differs"))
        while (proposal := analysis.proposal) is not None:
            ledger = self.ledger(proposal)
            if len(ledger.open_rows) or not layout or (ledger.reasons and not analysis.skips):
                return ledger
            y = self.store.unmoved.levelled(ledger.outputs(sum(layout.sizes)))
            analysis.tell(Runs(ledger.x, y, layout.resolution, noisy, ledger.failures, n_extra))
            n_extra = 0
        return None
