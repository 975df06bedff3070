"""What changes for `SoftSensor` when the rows are a plant's record, in time order.

A row that is held out at random still has the days before and after it in training, and those are
much like it. Next month has no such neighbours. So whole stretches of the record are held out too,
and their errors set the weights and the band for rows that lie as far from the data as they did.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.model_selection import KFold

from hybriduq.hybrid.steady.learners import best_shares, error_scale, fit_members

STRETCHES = 5
#: A longer record is thinned to this many rows, which bounds the time.
MOST_ROWS = 300
#: Neighbouring rows are alike if their correlation exceeds this, and this many standard errors.
LEAST_CORRELATION, SIGNIFICANCE = 0.3, 3
#: Fewer rows than this give stretches that are too short to judge by.
LEAST_ROWS = 25
#: A swept input starts again in at most this share of the rows. Shorter sweeps hardly correlate.
RESTARTS = 0.15


def autocorrelation(values: np.ndarray) -> float:
    """Return the correlation of neighbouring rows of ``values (n, d)``, or 0 if it is slight.

    It is the mean over the columns. One that nearly always moves the same way is left out: the
    table was sorted by it, or the experimenter swept it, as the pressure along each isotherm.
    """
    values = values[:, ~is_sorted(values, exceptions=RESTARTS)]
    if len(values) < LEAST_ROWS or not values.size:
        return 0.0
    deviations = stats.zscore(values)
    correlation = float(np.sum(deviations[1:] * deviations[:-1]) / deviations.size)
    least = max(LEAST_CORRELATION, SIGNIFICANCE / np.sqrt(len(values)))
    return correlation if correlation > least else 0.0


def is_sorted(values: np.ndarray, exceptions: float = 0.0) -> np.ndarray:
    """Whether each column never falls or never rises, but for this share of its steps."""
    steps = np.diff(values, axis=0)
    return np.minimum(np.mean(steps < 0, axis=0), np.mean(steps > 0, axis=0)) <= exceptions


@dataclass(frozen=True)
class LaterRows:
    """The weights and the further error for a stretch of time that the record does not hold.

    The fields' names are keys of saved files.

    Attributes
    ----------
    weights
        Each member's share, by name.
    rmse
        The root mean square of the errors on held-out stretches.
    extra_variance
        By how much the variance of those errors exceeds that of rows held out at random.
    rows
        The training inputs, ``(n, d)``.
    near
        The median distance of a training row from the nearest other row.
    far
        Its median distance from the nearest row outside its own stretch.
    """

    weights: dict[str, float]
    rmse: float
    extra_variance: float
    rows: np.ndarray
    near: float
    far: float

    @classmethod
    def of(
        cls, x: np.ndarray, y: np.ndarray, usual_sd: float, rng: np.random.Generator
    ) -> Self | None:
        """Predict each stretch from the others. Return None if the rows' order means nothing.

        ``usual_sd`` is the calibrated SD of the errors of rows that are held out at random.
        """
        if not autocorrelation(x):
            return None
        chosen = np.unique(np.linspace(0, len(y) - 1, MOST_ROWS).round().astype(int))
        near, far = _spacings(x, chosen)
        if far <= near:
            return None

        errors_by_stretch = []
        for kept, held in KFold(STRETCHES).split(chosen):
            kept, held = chosen[kept], chosen[held]
            fits = fit_members(x[kept], y[kept], rng, with_folds=False)
            predicted = np.column_stack([model.predict(x[held]) for model, _ in fits.values()])
            errors_by_stretch.append(predicted - y[held, None])
        shares, errors = _cautious_shares(errors_by_stretch)
        return cls(
            weights=dict(zip(fits, shares, strict=True)),
            rmse=float(np.sqrt(np.mean(errors**2))),
            extra_variance=max(error_scale(errors) ** 2 - usual_sd**2, 0.0),
            rows=x,
            near=near,
            far=far,
        )

    def share(self, x: np.ndarray) -> np.ndarray:
        """Return how far these weights apply at each row: from 0 at ``near`` to 1 at ``far``."""
        return self._share_at(self._distances(x))

    def variance(self, x: np.ndarray) -> np.ndarray:
        """Return each row's further variance. Beyond ``far``, its SD grows with the distance."""
        distances = self._distances(x)
        growth = np.maximum(distances / self.far, 1) ** 2
        return self._share_at(distances) * growth * self.extra_variance

    def _distances(self, x: np.ndarray) -> np.ndarray:
        return pairwise_distances_argmin_min(x, self.rows)[1]

    def _share_at(self, distances: np.ndarray) -> np.ndarray:
        return np.clip((distances - self.near) / (self.far - self.near), 0, 1)


def _spacings(x: np.ndarray, chosen: np.ndarray) -> tuple[float, float]:
    """Return the ``near`` and ``far`` of `LaterRows`, measured on the ``chosen`` rows."""
    stretch = np.arange(len(x)) * STRETCHES // len(x)
    near, far = [], []
    for row in chosen:
        distances = np.linalg.norm(x - x[row], axis=1)
        distances[row] = np.inf
        near.append(distances.min())
        far.append(distances[stretch != stretch[row]].min())
    return float(np.median(near)), float(np.median(far))


def _cautious_shares(errors_by_stretch: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the members' shares, and the held-out errors of their average.

    A few stretches cannot rank six models, and the first, a plane, is the safest beyond the data.
    So the shares move from it towards the best ones by James and Stein's factor 1 - (s / g)², for a
    mean gain g with the standard error s. Each stretch's gain is that of the others' best shares.
    """
    averaged, gains = [], []
    for i, own in enumerate(errors_by_stretch):
        others = np.vstack(errors_by_stretch[:i] + errors_by_stretch[i + 1 :])
        averaged.append(own @ best_shares(others))
        gains.append(np.mean(own[:, 0] ** 2 - averaged[-1] ** 2))
    gain, standard_error = np.mean(gains), stats.sem(gains)
    trust = 1 - (standard_error / gain) ** 2 if gain > standard_error else 0.0

    errors = np.vstack(errors_by_stretch)
    shares = trust * best_shares(errors)
    shares[0] += 1 - trust
    return shares, trust * np.concatenate(averaged) + (1 - trust) * errors[:, 0]
