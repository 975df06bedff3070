"""The surrogate of all outputs after some runs, and what is known of its misfit."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from hybriduq.uncertainty._surrogate.basis import Bases
from hybriduq.uncertainty._surrogate.expansion import Expansion
from hybriduq.uncertainty._surrogate.groups import Group, fit_groups, to_layers
from hybriduq.uncertainty._surrogate.posterior import Posterior
from hybriduq.uncertainty._terms import closure, significant
from hybriduq.uncertainty.method import constant_outputs
from hybriduq.uncertainty.space import Array

#: The expansion drops terms that hold this share of the variance, or are beyond this many.
DROPPED_SHARE, MOST_TERMS = 1e-16, 12_000


class Surrogate:
    """A fit to outputs ``y`` (runs, members, m) at the coordinates ``t`` (inputs, runs).

    It starts from the kernels of the ``previous`` fit. The outputs are ``offset + unit *
    expansion``, so that no step depends on their units. For ``thorough``, see `Group`.

    Attributes
    ----------
    constant
        (m,), which outputs did not vary over the runs.
    dropped
        (m,), the variance of an ensemble's layers that were left out.
    """

    groups: list[Group]

    def __init__(
        self,
        bases: Bases,
        t: Array,
        y: Array,
        resolution: float,
        previous: "Surrogate | None",
        rng: np.random.Generator,
        thorough: bool = False,
    ) -> None:
        self.bases, self.space, self.n_points = bases, bases.space, len(y)
        self.runs = runs = y.reshape(-1, y.shape[2])
        self.constant = constant_outputs(runs, resolution)
        self.offset = runs[0] + np.mean(runs - runs[0], axis=0)
        self.unit = np.where(self.constant, 1, np.ptp(runs, axis=0))

        layers = to_layers((y - self.offset) / self.unit * ~self.constant)
        self.dropped = layers.dropped
        self._members = layers.basis if y.shape[1] > 1 else np.ones((self.space.members, 1))
        varying = np.flatnonzero(~self.constant)
        before = previous.groups if previous else []
        self.groups = fit_groups(bases, t, layers.values, varying, before, rng, thorough)

    @cached_property
    def expansion(self) -> Expansion:
        """The expansion of every output, on the terms of all groups together."""
        pieces = []
        for group in self.groups:
            c = group.coefficients()
            term, layer = self.select(group, c**2, DROPPED_SHARE, MOST_TERMS)
            pieces.append(self.expand(group, term, layer, c[term, layer]))

        constant_term = np.zeros((1, self.space.d), np.int16)
        listed = np.concatenate([constant_term, *(piece.terms for piece in pieces)])
        terms, row = np.unique(listed, axis=0, return_inverse=True)
        coefficients, start = np.zeros((len(terms), len(self.unit))), 1
        for group, piece in zip(self.groups, pieces, strict=True):
            stop = start + len(piece.terms)
            coefficients[np.ix_(row[start:stop], group.outputs)] = piece.coefficients
            start = stop
        return Expansion(self.bases, terms, coefficients, self._members)

    @cached_property
    def physical(self) -> Expansion:
        """The expansion in the outputs' own units."""
        coefficients = self.expansion.coefficients * self.unit
        coefficients[0] += self.offset
        return replace(self.expansion, coefficients=coefficients)

    @cached_property
    def squared_residuals(self) -> Array:
        """The squared leave-one-out residuals (runs, m)."""
        return self.by_output(
            lambda group: group.by_output(group.posterior.residuals**2), (self.n_points,)
        )

    @cached_property
    def white_squares(self) -> Array:
        """The part (runs, m) of those squares that no term could explain, however many runs."""
        return self.by_output(
            lambda group: group.by_output(group.posterior.white_residuals**2), (self.n_points,)
        )

    def by_output(
        self, value: Callable[[Group], Array | float], shape: tuple[int, ...] = ()
    ) -> Array:
        """Gather a ``value`` of each group into an array (*shape, m); zero for constant outputs."""
        values = np.zeros((*shape, len(self.unit)))
        for group in self.groups:
            values[..., group.outputs] = value(group)
        return values

    def of_mean_layer(self, residuals: Callable[[Posterior], Array]) -> Array:
        """Gather signed ``residuals`` (runs, m). An ensemble's are those of its members' mean."""
        return self.by_output(
            lambda group: (residuals(group.posterior) * group.span)[:, : len(group.outputs)],
            (self.n_points,),
        )

    def select(self, group: Group, squares: Array, share: float, most: int) -> tuple[Array, ...]:
        """Return the terms and layers that matter in ``squares`` (P, layers, m), a closed set."""
        kept = significant(squares.reshape(-1, squares.shape[2]), share, most)
        inputs = range(len(self.bases.columns))
        return closure(group.posterior.terms, kept.reshape(squares.shape[:2]), inputs).nonzero()

    def expand(self, group: Group, term: Array, layer: Array, coefficients: Array) -> Expansion:
        """Return the expansion in some of a group's terms. A layer is the ensemble's degree."""
        terms = np.repeat(layer[:, None], self.space.d, axis=1).astype(np.int16)
        terms[:, self.bases.columns] = group.posterior.terms[term]
        return Expansion(self.bases, terms, coefficients, self._members)
