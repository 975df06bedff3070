"""The numbers of a result: named inputs, and arrays in the shape of the model's outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from hybriduq.checks import check_level
from hybriduq.threads import single_threaded
from hybriduq.uncertainty.distribution import Distribution
from hybriduq.uncertainty.failures import Failures
from hybriduq.uncertainty.method import Estimate
from hybriduq.uncertainty.screening import unseen_after
from hybriduq.uncertainty.space import Array, Space
from hybriduq.uncertainty.statistics import Decomposition, Statistics, clip_indices

#: A part of the variance below this share of it is round-off.
ROUND_OFF = 1e-12


class Labelled(np.ndarray):
    """An array whose first axis also answers to ``labels``, as in ``first_order["k"]``."""

    labels: Sequence[Any] = ()

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if parts and all(isinstance(part, str) for part in parts):
            wanted = [key] if key in self.labels else parts
            if not all(label in self.labels for label in wanted):
                raise KeyError(f"{key!r} is not one of {list(self.labels)}.")
            key = tuple(self.labels.index(label) for label in wanted)
        return np.asarray(self)[key]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __repr__(self) -> str:
        return f"{np.asarray(self)!r}" + (f"\nrows: {list(self.labels)}" if self.labels else "")


@dataclass(frozen=True, repr=False, eq=False)
class Findings:
    """Every field of a `Result`, which adds the tables and the plots."""

    method: str
    tol: float
    n_runs: int
    n_check_runs: int
    failures: Failures | None
    _space: Space
    _estimate: Estimate
    _columns: dict[Any, Array]  # each output's flat positions, in its shape; None for a bare array

    @property
    def error(self) -> float:
        """A 95% bound on the error of every index, and of every mean and SD in units of the SD.

        It covers the variance split and the bounds, allows for `failures` and for what is
        `uncovered`, and leaves out constant outputs. It assumes a finite fourth moment, and no
        regime smaller than `unseen`. It leaves out `draws_error`. NaN for the PEM.
        """
        return float(self._estimate.error)

    @property
    def draws_error(self) -> float:
        """A further error, in the units of `error`, if an `Ensemble` is only a sample of draws.

        `error` is that of the result for these very draws. This is a 95% bound on how far they
        differ from the distribution that they were drawn from. It is zero for a plain `Ensemble`.
        """
        return self._estimate.draws_error

    @property
    def unseen(self) -> float:
        """The probability of the largest regime that every run could have missed, at 95%.

        `error` does not allow for such a regime. It is 1 for the PEM, whose points are not random.
        """
        return unseen_after(self._estimate.n_blind)

    @property
    def uncovered(self) -> float:
        """The probability of the inputs that the table of `analyze_runs` does not reach.

        It is zero unless the table leaves out more than as many random rows would.
        """
        return self._estimate.uncovered

    @property
    def notes(self) -> list[str]:
        """Remarks on what a table does not cover, and on which of its rows were not used."""
        return list(self._estimate.notes)

    @property
    def converged(self) -> bool:
        """Whether ``error <= tol``."""
        return bool(self.error <= self.tol)

    @property
    def inputs(self) -> list[str]:
        """The inputs' names, in the order of the indices."""
        return list(self._space.names)

    @property
    def fixed(self) -> dict[str, Any]:
        """The values of the inputs that are not uncertain."""
        space = self._space
        values = space.one_run(np.array([space.fixed.get(name, 0.0) for name in space.names]))
        return {name: values[name] for name in space.fixed}

    @property
    def intervals(self) -> list[tuple[str, str]]:
        """``(input, parameter)`` of each epistemic interval; ``"value"`` for a bare pair."""
        return list(self._space.declared)

    @property
    def outputs(self) -> list[Any]:
        """The keys of a dict of outputs; empty for a bare array."""
        return [name for name in self._columns if name is not None]

    @property
    def correlated(self) -> list[str]:
        """The inputs whose indices are the measures for dependent inputs."""
        space = self._space
        return [v.name for v, tied in zip(space.variables, space.dependent, strict=True) if tied]

    def __getitem__(self, name: Any) -> Self:
        if name not in self.outputs:
            raise KeyError(f"No output is named {name!r}; the named outputs are {self.outputs}.")
        return replace(self, _columns={None: self._columns[name]})

    def __iter__(self) -> Iterator[Any]:
        return iter(self.outputs)

    @property
    def mean(self) -> Any:
        """The mean over every kind of uncertainty, each interval taken as uniform."""
        return self._shaped(self._found.mean)

    @property
    def variance(self) -> Any:
        """The variance over every kind of uncertainty."""
        return self._shaped(self._found.variance)

    @property
    def sd(self) -> Any:
        """The square root of `variance`."""
        return self._shaped(np.sqrt(self._found.variance))

    @property
    def aleatoric_variance(self) -> Any:
        """E[Var(y | θ)]; with an ensemble, E[Var(y | θ, member)]."""
        return self._shaped(self._found.aleatoric)

    @property
    def epistemic_variance(self) -> Any:
        """Var(E[y | θ])."""
        return self._shaped(self._found.epistemic)

    @property
    def network_variance(self) -> Any:
        """The variance of E[y | θ, member] over an ensemble's members, averaged over θ."""
        return self._shaped(self._found.network)

    @property
    def noise_variance(self) -> Any:
        """The part of `variance` that no input explains, from a model's noise and rounding.

        It counts as aleatoric, and is in no input's index.
        """
        noise, variance = self._estimate.noise, self._found.variance
        return self._shaped(np.minimum(noise, variance) * (noise > ROUND_OFF * variance))

    @property
    def first_order(self) -> Any:
        """Var(E[y | x_i]) / Var(y), as (n_inputs, ...). NaN where the output is constant.

        For a correlated input this is the full index: it includes what x_i tells of the others.
        """
        return self._indices(self._found.statistics().first_order)

    @property
    def total_order(self) -> Any:
        """E[Var(y | all but x_i)] / Var(y), as (n_inputs, ...).

        For a correlated input this is the independent index: what no other input can tell.
        """
        return self._indices(self._found.statistics().total_order)

    @property
    def second_order(self) -> Any:
        """Each pair's pure interaction, (n_inputs, n_inputs, ...). NaN for correlated inputs."""
        space, variance = self._space, self._found.variance
        second = np.zeros((len(space.names), len(space.names), len(variance)))
        tied = (space.dependent | space.dependent[:, None])[..., None]
        place = np.array(space.positions, dtype=int)
        second[np.ix_(place, place)] = np.where(tied, np.nan, self._estimate.second)
        return self._shaped(second / np.where(variance > 0, variance, np.nan), space.names)

    @property
    def epistemic_first_order(self) -> Any:
        """Each interval's share of `epistemic_variance`, as (len(intervals), ...)."""
        epistemic = self._found.epistemic
        real = epistemic > ROUND_OFF * self._found.variance
        rows = self._by_interval(self._found.by_interval) / np.where(real, epistemic, np.nan)
        return self._shaped(rows, self.intervals)

    @property
    def narrowing(self) -> Any:
        """What knowing each interval would gain, as (len(intervals), ...).

        It is the fraction by which the outermost band, mean ± 1.96 SD, shrinks when the interval
        is fixed at its midpoint. Unlike `epistemic_first_order`, it values an unknown SD too.
        """
        return self._shaped(self._by_interval(self._narrowing), self.intervals)

    @property
    def most_worth_narrowing(self) -> tuple[str, str] | None:
        """The interval with the largest `narrowing` summed over the outputs, if there is one."""
        columns = np.concatenate([c.ravel() for c in self._columns.values()])
        gain = self._narrowing[:, columns].sum(axis=1)
        return self._space.labels[gain.argmax()] if gain.any() else None

    @property
    def mean_bounds(self) -> tuple[Any, ...]:
        """The least and greatest E[y | θ] over the box. All four bounds are NaN for the PEM."""
        return tuple(self._shaped(side.mean) for side in self._bounds)

    @property
    def variance_bounds(self) -> tuple[Any, ...]:
        """The least and greatest Var(y | θ) over the box."""
        return tuple(self._shaped(side.variance) for side in self._bounds)

    @property
    def first_order_bounds(self) -> tuple[Any, ...]:
        """The least and greatest first-order index at fixed θ."""
        return tuple(self._indices(side.first_order) for side in self._bounds)

    @property
    def total_order_bounds(self) -> tuple[Any, ...]:
        """The least and greatest total index at fixed θ."""
        return tuple(self._indices(side.total_order) for side in self._bounds)

    def interval(self, level: float = 0.95) -> tuple[Any, ...]:
        """Return the lower and upper end of the central interval, the outermost over the box.

        The ends are quantiles of the output. Each is widened by its own uncertainty, and is
        infinite if the sample does not reach so far into the tail.

        Parameters
        ----------
        level
            The probability that the output lies in the interval, between 0 and 1. For the PEM the
            interval is `band`, with both betas the normal quantile for this level: 1.96 for 0.95.
        """
        check_level(level)
        if self._estimate.band is not None:
            beta = special.ndtri((1 + level) / 2)
            return self.band(beta, beta)
        sd = np.sqrt(self._found.variance)
        with single_threaded():
            return tuple(map(self._shaped, self._distribution.interval(level, sd)))

    def band(self, beta_aleatoric: float, beta_epistemic: float) -> tuple[Any, ...]:
        """Return the lower and upper edge of the PEM's band, Eq. 5 of paper 1.

        Parameters
        ----------
        beta_aleatoric
            How many of the output's SDs each edge lies from the mean, at a fixed θ. For a normal
            output, 1.96 covers 95%.
        beta_epistemic
            How far each edge is then moved outwards from its mean over θ, in units of its own SD
            over θ. With 0, the band is the average over θ.
        """
        if self._estimate.band is None:
            raise ValueError("band is the PEM's Eq. 5. Use interval, or method='pem'.")
        return tuple(map(self._shaped, self._estimate.band(beta_aleatoric, beta_epistemic)))

    @single_threaded()
    def cdf_bounds(self, values: ArrayLike) -> tuple[Any, ...]:
        """Return the output's p-box: the least and the greatest P(y <= value).

        They allow for their own uncertainty, as in `probability_outside`.

        Parameters
        ----------
        values
            Where to evaluate the cumulative probability, in the output's unit: a number or an
            array. Each bound has this shape, followed by the output's.
        """
        at = np.asarray(values, dtype=float)
        limits = np.broadcast_to(at.reshape(-1, 1), (at.size, len(self._found.mean)))
        least, greatest = self._distribution.outside(-np.inf, limits, self.unseen)
        return tuple(self._shaped(1 - above.reshape(*at.shape, -1)) for above in (greatest, least))

    @single_threaded()
    def probability_outside(
        self, lower: ArrayLike = -np.inf, upper: ArrayLike = np.inf
    ) -> tuple[Any, ...]:
        """Return the least and the greatest probability of missing a specification.

        The two span the box, and the 95% uncertainty of the estimate itself. The greatest is never
        below `unseen`; use `failure_probability` for smaller probabilities.

        Parameters
        ----------
        lower
            The lowest acceptable value, in the output's unit: a number, or an array that broadcasts
            to the output's shape. By default there is no lower limit.
        upper
            The highest acceptable value, in the same form. Both limits apply to every output of a
            dict, so choose one first, as in ``result["purity"]``.
        """
        low, high = np.zeros((2, 1, len(self._found.mean)))
        for columns in self._columns.values():
            low[0, columns], high[0, columns] = lower, upper
        if not np.all(low <= high):
            raise ValueError(f"lower must not exceed upper; got {lower!r} and {upper!r}.")
        return tuple(self._shaped(p[0]) for p in self._distribution.outside(low, high, self.unseen))

    @property
    def regimes(self) -> Any:
        """The separate ranges of a scalar output, each with the bounds of its probability.

        The list is empty if no gap divides the output's values. For an output that is an array,
        they are those of its last element, such as the end of a batch.
        """
        distribution = self._estimate.distribution
        found = {
            name: distribution.regimes(int(columns.flat[-1])) if distribution else []
            for name, columns in self._columns.items()
        }
        return found.get(None, found)

    @property
    def _found(self) -> Decomposition:
        return self._estimate.decomposition

    @property
    @single_threaded()
    def _bounds(self) -> list[Statistics]:
        varying = ~self._estimate.constant
        sides = []
        for side in self._estimate.box.bounds:
            indices = clip_indices(side.first_order, side.total_order, 1, self._space.dependent)
            first_order, total_order = np.where(varying, indices, np.nan)
            variance = np.maximum(side.variance, 0) * varying
            sides.append(Statistics(side.mean, variance, first_order, total_order))
        return sides

    @property
    @single_threaded()
    def _narrowing(self) -> Array:
        return np.clip(self._estimate.box.narrowing, 0, 1) * ~self._estimate.constant

    @property
    def _distribution(self) -> Distribution:
        if self._estimate.distribution is None:
            raise ValueError("The PEM gives moments, not probabilities. Use method='auto'.")
        return self._estimate.distribution

    def _indices(self, of_variables: Array) -> Any:
        """Add the fixed inputs' indices: zero, unless the output has no indices at all."""
        space = self._space
        rows = np.zeros((len(space.names), of_variables.shape[1]))
        rows[space.positions] = of_variables
        rows[:, np.isnan(of_variables).all(axis=0)] = np.nan
        return self._shaped(rows, space.names)

    def _by_interval(self, flat: Array) -> Array:
        rows = np.zeros((len(self.intervals), flat.shape[1]))
        rows[[self.intervals.index(label) for label in self._space.labels]] = flat
        return rows

    def _shaped(self, flat: Array, labels: Sequence[Any] | None = None) -> Any:
        shaped: dict[Any, Any] = {}
        for name, columns in self._columns.items():
            shaped[name] = flat.take(columns, axis=-1)
            if labels is not None:
                shaped[name] = shaped[name].view(Labelled)
                shaped[name].labels = labels
        return shaped.get(None, shaped)
