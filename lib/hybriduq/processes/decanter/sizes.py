"""Particle size distributions, as classes of equal settling speed."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import PchipInterpolator

from hybriduq.processes.decanter.limits import Array, Range, Value, as_numbers, require

SIZE = Range(0, 5e-3, "m (1 µm is 1e-6)")
SPREAD = Range(1, 10, "(a geometric standard deviation)", closed=True)
MAX_CLASSES = 1000

#: The share of the solids that a table may leave unaccounted for, as rounding does.
ROUNDING = 0.02


@dataclass(frozen=True, eq=False)
class SizeDistribution:
    """Size classes and their shares of the solids' volume (or mass).

    Parameters
    ----------
    sizes
        Stokes diameter of each class in m, shape ``(classes,)`` or ``(*runs, classes)``.
    fractions
        Shape ``(classes,)``, summing to 1 or to 100.
    """

    sizes: Array
    fractions: Array

    def __post_init__(self) -> None:
        sizes = np.atleast_1d(as_numbers("sizes", self.sizes))
        fractions = np.atleast_1d(Range(0, 102, closed=True).check("fractions", self.fractions))
        if fractions.shape != sizes.shape[-1:] or not 0 < fractions.size <= MAX_CLASSES:
            raise ValueError(
                f"Give one fraction per size, for 1 to {MAX_CLASSES} classes; "
                f"got sizes of shape {sizes.shape} and fractions of shape {fractions.shape}."
            )
        _whole("The sum of fractions", fractions.sum())
        fractions = fractions / fractions.sum()
        require(np.isfinite(sizes) & (sizes > 0), "sizes", sizes, "positive and finite")
        object.__setattr__(self, "sizes", sizes)
        object.__setattr__(self, "fractions", fractions)
        SIZE.check("The mean of sizes", self.particle_size)

    @classmethod
    def lognormal(cls, median: Value, spread: Value, *, classes: int = 24) -> Self:
        """Return a log-normal distribution of ``median`` in m and geometric SD ``spread``.

        The classes are evenly spaced in log size over ±5 SD. This trapezoidal rule converges
        exponentially and resolves the fine tail, which sets the centrate.
        """
        _check_classes(classes)
        z = np.linspace(-1, 1, classes) * min(5.0, np.sqrt(2.0 * (classes - 1)))
        weights = np.exp(-(z**2) / 2)
        unit = cls(1e-6 * np.exp(z), weights / weights.sum())
        return unit.rescaled(particle_size=median, size_spread=spread)

    @classmethod
    def measured(cls, sizes: ArrayLike, undersize: ArrayLike, *, classes: int = 60) -> Self:
        """Return the distribution of a cumulative curve, as from laser diffraction or sieving.

        ``undersize`` is the share of the volume finer than each of ``sizes`` (m), from 0 to 1 or
        to 100, with rows in any order. It is interpolated monotonically in log size. Up to 2% may
        lie beyond each end of the table, and is put into the class at that end.
        """
        _check_classes(classes)
        x = np.atleast_1d(Range(0, 0.1, SIZE.unit).check("sizes", sizes))
        share = np.atleast_1d(Range(0, 102, closed=True).check("undersize", undersize))
        if x.ndim != 1 or x.shape != share.shape or not 2 <= len(np.unique(x)) == len(x):
            raise ValueError(
                "Give two or more distinct sizes, each once, and one undersize for each; "
                f"got {len(np.unique(x))} distinct of {x.size} sizes and {share.size} values."
            )
        order = np.argsort(x)
        x, share = x[order], share[order]
        if np.any(falls := np.diff(share) < 0):
            raise ValueError(
                f"undersize must rise with size, but falls after {x[np.argmax(falls)]:g} m. "
                "For shares per class use SizeDistribution(sizes, fractions)."
            )
        _whole("The last undersize", share[-1])
        share = share / share[-1]
        rule = f"at most {ROUNDING:.0%} (the fines set the centrate: add the size where it is 0)"
        require(share[0] <= ROUNDING, "The first undersize", 100 * share[0], rule)
        # Instruments report empty channels at both ends, which would waste classes.
        used = slice(np.flatnonzero(share == share[0])[-1], np.argmax(share == 1) + 1)
        log_x = np.log(x[used])
        edges = np.linspace(log_x[0], log_x[-1], classes + 1)
        inner = PchipInterpolator(log_x, share[used])(edges[1:-1])
        fractions = np.diff(inner, prepend=0, append=1).clip(0)
        return cls(np.exp((edges[:-1] + edges[1:]) / 2), fractions)

    @property
    def particle_size(self) -> Value:
        """The geometric mean size in m, which is a log-normal distribution's median."""
        return np.exp(np.log(self.sizes) @ self.fractions)

    @property
    def size_spread(self) -> Value:
        """The geometric standard deviation."""
        return np.exp(np.sqrt(self._log_deviation() ** 2 @ self.fractions))

    def rescaled(
        self, *, particle_size: Value | None = None, size_spread: Value | None = None
    ) -> Self:
        """Return the same shape, shifted and stretched in log size; per run if given arrays."""
        deviation, centre = self._log_deviation(), self.particle_size
        if particle_size is not None:
            centre = SIZE.check("particle_size", particle_size)
        if size_spread is not None:
            new, old = np.log(SPREAD.check("size_spread", size_spread)), np.log(self.size_spread)
            require((old > 1e-9) | (new == 0), "size_spread", size_spread, "1 for a single size")
            deviation = deviation * np.expand_dims(new / np.maximum(old, 1e-9), -1)
        return type(self)(np.expand_dims(centre, -1) * np.exp(deviation), self.fractions)

    def _log_deviation(self) -> Array:
        return np.log(self.sizes / np.expand_dims(self.particle_size, -1))


def _whole(name: str, total: float) -> None:
    whole = min(abs(total - 1), abs(total / 100 - 1)) <= ROUNDING + 1e-12
    require(whole, name, total, "1 or 100, so that all the solids are accounted for")


def _check_classes(classes: int) -> None:
    if not isinstance(classes, int | np.integer) or not 2 <= classes <= MAX_CLASSES:
        raise ValueError(f"classes must be an integer from 2 to {MAX_CLASSES}; got {classes!r}.")
