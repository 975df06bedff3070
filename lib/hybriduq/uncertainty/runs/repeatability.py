"""Whether a run gives the same outputs when it is repeated alone.

It does not if the model mixes the runs of a batch, as one written for scalars may do with a maximum
or a sum. Nor does it if the model has changed since the run was stored, or is noisy. Noise is
accepted. It is told from the two faults by the repeats differing among themselves as well.

The repeats also show which outputs no input moves, and only a solver's error does. That happens to
a reactant when only a later reaction is uncertain.
"""

import contextlib
from typing import NamedTuple

import numpy as np

from hybriduq.uncertainty.runs.batches import PILOT, Batches
from hybriduq.uncertainty.runs.calls import ABSOLUTE_BELOW, label

#: A difference matters above this share of the output's standard deviation over the runs.
SPREAD_SHARE = 0.01
#: No solver's error is taken to exceed this share of the output's largest value. It is SciPy's
#: default tolerance. Up to that, a repeated run may differ, since the steps depend on the batch.
SOLVER_SHARE = 1e-3
#: The error that a few runs show, or that a solver states, may be this many times greater over a
#: round of runs, and as many times again far out in the tails.
ERROR_GROWTH = 10
#: Round-off, in units of the outputs' resolution.
ROUND_OFF = 64
#: Noise explains a difference of up to this many standard deviations of the repeats. With the most
#: repeats, normal noise exceeds that once in 100,000 times (Student's t, 11 degrees of freedom).
NOISE_SDS, MOST_REPEATS = 8, 12
#: When no runs are left, this many do. Two repeats of normal noise exceed that once in 100 times.
LAST_SDS = 100
#: Runs that are made one by one may be slow, so this many repeats that all agree rule noise out.
AGREEING_REPEATS = 3
#: An extreme run of a noisy model may be an outlier. So the runs that lie these shares of the way
#: to the other extreme must differ as well.
CONFIRMING_SHARES = (1 / 8, 1 / 4)

_TINY = np.finfo(float).tiny


class Unmoved(NamedTuple):
    """The output columns that show nothing but a solver's error, which would pass for an effect."""

    columns: list[int]
    values: list[float]
    margins: list[float]  #: a run that is farther off than this, such as a trip, is a real effect

    def levelled(self, y: np.ndarray) -> np.ndarray:
        """Return the outputs ``y`` (n, m) without that error."""
        own, y = y[:, self.columns], y.copy()
        y[:, self.columns] = np.where(np.abs(own - self.values) <= self.margins, self.values, own)
        return y


class Repeats:
    """Repeats runs among ``x`` (n, d), whose outputs were ``y`` (n, m).

    More than the ``allowed`` runs are made only if the model would otherwise be refused.

    Attributes
    ----------
    n_runs
        The runs made so far.
    noisy
        Whether the model is known to give different outputs for the same call.
    jitter
        The largest first difference so far, in units of the tolerance.
    """

    def __init__(
        self, batches: Batches, x: np.ndarray, y: np.ndarray, noisy: bool, allowed: float = np.inf
    ) -> None:
        assert batches.layout is not None
        self.batches, self.layout, self.x, self.y = batches, batches.layout, x, y
        self.n_runs, self.noisy, self.jitter = 0, noisy, 0.0
        self._allowed, self._failure = allowed, ""

        size = np.maximum(np.abs(y).max(axis=0), _TINY)
        self._round_off = ROUND_OFF * self.layout.resolution * size
        self._tolerance = SPREAD_SHARE * size * (y / size).std(axis=0) + self._round_off
        by_output = self.layout.unflatten(size[None]).values()
        largest = np.concatenate([np.full(sizes.size, sizes.max()) for sizes in by_output])
        self._largest, self._solver_error = largest, SOLVER_SHARE * largest
        self._largest_gap = np.zeros_like(size)
        self._noted_errors: list[list[float]] = []  # of each repeat's columns, by their solver

        # The rows from the lowest outputs to the highest, with each column in units of its range.
        level = (y - y.mean(axis=0)) / np.maximum(np.ptp(y, axis=0), _TINY)
        self._order = np.argsort(level.sum(axis=1), kind="stable")

    def difference(self, limit: float = 1.0, usual_runs: float = np.inf) -> str:
        """Describe how the highest or the lowest run differs by more than ``limit`` tolerances.

        Returns an empty text if neither does. If measuring noise on the first takes up the
        ``usual_runs``, the second is left out.
        """
        for order in self._order[::-1], self._order:
            found = self._confirmed_difference(order, limit)
            if found or (self.noisy and self.n_runs >= usual_runs):
                return found
        return ""

    def difference_anywhere(self, limit: float) -> str:
        """Repeat every run. Describe how the worst differs by more than ``limit`` tolerances."""
        differences = np.full(len(self.x), np.inf)
        with contextlib.closing(self.batches.run(self.x, np.arange(len(self.x)))) as outcomes:
            for outcome in outcomes:
                if (again := self.batches.flatten(outcome, self.x)) is not None:
                    gaps = np.abs(again - self.y[outcome.rows])
                    differences[outcome.rows] = [self._in_tolerances(gap) for gap in gaps]
        differences[np.isnan(differences)] = np.inf
        if differences.max() <= limit:
            return ""
        return self._confirmed_difference(np.argsort(-differences, kind="stable"), limit)

    def look_for_noise(self) -> None:
        """Repeat one run, of a model that cannot mix runs. Any difference is then noise."""
        row = self._order[len(self._order) // 2]
        if (again := self._run(self.x[[row]])) is not None:
            self.jitter = self._in_tolerances(np.abs(again[0] - self.y[row]))
            self.noisy = self.jitter > 0

    def unmoved(self, solver_tolerance: float) -> Unmoved:
        """Return the columns that the inputs change by hardly more than the solver's error.

        That is what the repeats so far have shown, or the relative tolerance that the model states,
        or the error of a solver inside the model whose very values a column held in each repeat.
        """
        size = np.maximum(np.abs(self.y).max(axis=0), ABSOLUTE_BELOW * self._largest)
        error = np.maximum(self._largest_gap, solver_tolerance * size)
        if self._noted_errors:
            error = np.maximum(error, np.min(self._noted_errors, axis=0))
        margins = np.minimum(ERROR_GROWTH**2 * error, self._solver_error)
        is_explained = np.ptp(self.y, axis=0) <= margins / ERROR_GROWTH
        columns = np.flatnonzero(is_explained & (error > self._round_off))
        return Unmoved(columns.tolist(), self.y[0, columns].tolist(), margins[columns].tolist())

    def _confirmed_difference(self, order: np.ndarray, limit: float) -> str:
        """Describe how the first of these rows differs. With noise, some later ones must too."""
        found = self._difference_of(order[0], limit)
        for share in CONFIRMING_SHARES:
            if found and self.noisy:
                found = self._difference_of(order[int(share * len(order))], limit)
        return found

    def _difference_of(self, row: int, limit: float) -> str:
        """Repeat a run until it agrees to within its noise, or else describe how it differs."""
        first, repeats = self.y[row], list[np.ndarray]()
        for attempt in range(1, MOST_REPEATS + 1):
            if (again := self._run(self.x[[row]])) is not None:
                repeats.append(again[0])
                gap = np.abs(np.mean(repeats, axis=0) - first)
                noise = np.std(repeats, axis=0, ddof=min(len(repeats) - 1, 1))
                if len(repeats) == 1:
                    self.jitter = max(self.jitter, self._in_tolerances(gap))
                    self._largest_gap = np.maximum(self._largest_gap, gap)
                self.noisy |= bool(np.any(noise > self._round_off))
                sds = NOISE_SDS if self.n_runs < self._allowed else LAST_SDS
                if self._in_tolerances(gap - sds * noise) <= limit:
                    return ""
            if attempt >= AGREEING_REPEATS and not (self.noisy or self.batches.vectorized):
                break

        run = self.batches.space.describe_run(self.x[row])
        if not repeats:
            return f"at {run}, it worked and then {self._failure}"
        # Noise that the repeats have shown needs no further search.
        may_be_rare = self.batches.vectorized and not self.noisy
        if may_be_rare and self._in_tolerances(gap - self._rare_noise()) <= limit:
            self.noisy = True
            return ""
        column = int(np.argmax(gap / np.maximum(self._tolerance + self._solver_error, _TINY)))
        name = np.repeat(np.array(list(self.layout.shapes), object), self.layout.sizes)[column]
        values = f"{first[column]:.10g} and then {repeats[0][column]:.10g}"
        return f"at {run}, its {label(name)} was {values}"

    def _run(self, x: np.ndarray) -> np.ndarray | None:
        """Return the outputs of one call, or None if any of its runs failed."""
        outcome = self.batches.call(x)
        self.n_runs += len(x)
        if outcome.error and self.batches.vectorized and len(x) == 1:
            return self._run(x[[0, 0]])  # some models cannot take a batch of one
        y = self.batches.flatten(outcome, x)
        self._failure = outcome.reason or "returned NaN or infinity"
        if y is None or not np.isfinite(y).all():
            return None
        self._noted_errors.append([outcome.solver_errors.get(value, 0.0) for value in y[0]])
        return y

    def _rare_noise(self) -> np.ndarray | float:
        """Return the largest change when one batch is run twice.

        This finds noise that spares most runs, as in outputs that are rounded or counted.
        """
        once, twice = (self._run(self.x[: 2 * PILOT + 1]) for _ in range(2))
        return 0.0 if once is None or twice is None else np.abs(once - twice).max(axis=0)

    def _in_tolerances(self, gap: np.ndarray) -> float:
        """Return the size of a difference (m,) between two answers. Above 1 it matters."""
        gap = np.maximum(gap - self._round_off, 0)
        with np.errstate(over="ignore"):
            strict = gap / np.maximum(self._tolerance, _TINY)
            lenient = gap / np.maximum(self._tolerance + self._solver_error, _TINY)
        # Solver error cannot excuse most of the columns, or a large offset would hide anything.
        # Columns that vary by more than that error speak for the rest, which may show nothing else.
        spread = np.ptp(self.y, axis=0)
        is_clear = spread > self._solver_error
        varying = strict[is_clear if is_clear.any() else (spread > 0) | (gap > 0)]
        typical = np.quantile(varying, 0.5, method="lower") if len(varying) else 0.0
        return float(max(lenient.max(), typical))
