"""The six kinds of model that `SoftSensor` averages, and what their held-out errors decide.

Inputs and output must be standardised.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize, stats
from scipy.special import boxcox1p
from sklearn.linear_model import BayesianRidge
from sklearn.model_selection import KFold

from hybriduq.covariance import variance_inflation
from hybriduq.hybrid.steady.gaussian_process import TUNING_ROWS, ProcessAverage, fit_processes
from hybriduq.hybrid.steady.regressor import Scaling
from hybriduq.hybrid.steady.trees import boosted_trees, extra_trees

#: Extra trees are quicker to grow, so they get more folds, each of which sees more of the rows.
EXTRA_TREE_FOLDS, BOOSTING_FOLDS = 10, 5
#: Yeo-Johnson powers. 1 changes nothing; beyond these limits a few rows would set the transform.
POWERS = np.linspace(-1, 3, 41)
#: The member whose variance says where errors are larger.
ERROR_SHAPE = "Matérn Gaussian process"
#: The intervals are calibrated at this level.
LEVEL = 0.95
#: However correlated the errors are, they are worth this many independent ones.
LEAST_WORTH = 4

#: A fitted model, which has a method ``predict(x)``, and its held-out prediction of each row.
Member = tuple[Any, np.ndarray]


@dataclass(frozen=True)
class FoldAverage:
    """The average of the models that were fitted in the folds of a cross-validation."""

    models: list[Any]

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return the models' mean at each row."""
        return np.mean([model.predict(x) for model in self.models], axis=0)


@dataclass(frozen=True)
class UnskewedProcesses:
    """Gaussian processes on inputs whose skew is taken out, such as a time or a concentration.

    Each input gets a Yeo-Johnson transform with its own power, and is standardised again.
    """

    powers: np.ndarray
    scaling: Scaling
    average: ProcessAverage

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return the mean at each row."""
        return self.average.predict(self.scaling(_unskew(x, self.powers)))


def fit_members(
    x: np.ndarray, y: np.ndarray, rng: np.random.Generator, *, with_folds: bool = True
) -> dict[str, Member]:
    """Fit each kind of model, and predict every row without that row's measurement.

    Parameters
    ----------
    x
        The inputs, ``(n, d)``, with the rows in random order.
    y
        The output, ``(n,)``.
    rng
        The source of the trees' random numbers.
    with_folds
        False fits each model only once. Use it if the held-out predictions are not needed.
    """

    def trees(grow: Callable[..., Any], n_folds: int) -> Member:
        if with_folds:
            return _cross_fit(partial(grow, rng=rng), x, y, n_folds)
        return grow(x, y, rng), np.full(len(y), np.nan)

    matern, held_out = fit_processes(x, y, 2.5, with_folds=with_folds)
    fit_alike = partial(fit_processes, with_folds=with_folds, near=matern)
    return {
        "Bayesian ridge": _fit_ridge(x, y),
        "smooth Gaussian process": fit_alike(x, y, np.inf),
        ERROR_SHAPE: (matern, held_out),
        "rough Gaussian process": _fit_unskewed(partial(fit_alike, smoothness=1.5), x, y),
        "extra trees": trees(extra_trees, EXTRA_TREE_FOLDS),
        "boosted trees": trees(boosted_trees, BOOSTING_FOLDS),
    }


def _cross_fit(fit: Callable[..., Any], x: np.ndarray, y: np.ndarray, n_folds: int) -> Member:
    """Call ``fit(x, y)`` once for each fold, and predict the rows that it did not see."""
    models, held_out = [], np.empty(len(y))
    for kept, held in KFold(min(n_folds, len(y))).split(x):
        models.append(fit(x[kept], y[kept]))
        held_out[held] = models[-1].predict(x[held])
    return FoldAverage(models), held_out


def _fit_ridge(x: np.ndarray, y: np.ndarray) -> Member:
    """Fit a plane. Left out, a row of residual e and leverage h has the error e / (1 - h)."""
    ridge = BayesianRidge().fit(x, y)
    centred = x - x.mean(axis=0)
    leverages = 1 / len(y) + ridge.alpha_ * np.sum((centred @ ridge.sigma_) * centred, axis=1)
    errors = (ridge.predict(x) - y) / (1 - leverages)
    return FoldAverage([ridge]), y + errors


def _fit_unskewed(fit: Callable[..., Member], x: np.ndarray, y: np.ndarray) -> Member:
    """Fit processes to inputs that are made as nearly normal as a power transform allows."""
    powers = _most_normal_powers(x[:TUNING_ROWS])
    unskewed = _unskew(x, powers)
    scaling = Scaling.of(unskewed)
    average, held_out = fit(scaling(unskewed), y)
    return UnskewedProcesses(powers, scaling, average), held_out


def _most_normal_powers(x: np.ndarray) -> np.ndarray:
    """Return each input's power p of greatest likelihood, if the transformed input is normal."""
    sds = np.array([Scaling.of(_unskew(x, power)).unit for power in POWERS])
    # The transform's slope is (1 + |x|)^(±(p - 1)), with the sign of x.
    mean_log_slopes = np.outer(POWERS - 1, np.mean(np.sign(x) * np.log1p(np.abs(x)), axis=0))
    return POWERS[np.argmax(mean_log_slopes - np.log(sds), axis=0)]


def _unskew(x: np.ndarray, powers: np.ndarray) -> np.ndarray:
    """Return Yeo and Johnson's ((1 + x)^p - 1) / p. For x < 0 it is mirrored, with 2 - p."""
    return np.sign(x) * boxcox1p(np.abs(x), np.where(x >= 0, powers, 2 - powers))


def best_shares(errors: np.ndarray) -> np.ndarray:
    """Return the shares w ≥ 0 with Σw = 1 that minimise |E w|², for ``errors`` E ``(n, members)``.

    Non-negative least squares minimises |E v|² + (Σv - 1)². Written with v = c w, that is
    c² |E w|² + (c - 1)², so whatever c is, the best v is a multiple of the best w.
    """
    n_rows, n_members = errors.shape
    smallest = np.linalg.norm(errors, axis=0).min() or 1.0  # so that both terms are of order one
    matrix = np.vstack([errors / smallest, np.ones(n_members)])
    target = np.append(np.zeros(n_rows), 1)
    multiple, _ = optimize.nnls(matrix, target)
    return multiple / multiple.sum()


def error_scale(scores: np.ndarray, correlation: float = 0.0) -> float:
    """Return the factor on the SDs with which a normal interval covers `LEVEL` of the errors.

    ``scores`` are the held-out errors, each divided by its SD. Their quantile is right for any
    distribution, but noisy. Their root mean square is steady, but assumes a normal distribution.
    Errors with a ``correlation`` ρ between neighbours are worth only n (1 - ρ) / (1 + ρ) errors.
    """
    upper_tail = (1 + LEVEL) / 2
    if_normal = np.sqrt(np.mean(scores**2)) * stats.t.ppf(upper_tail, len(scores) - 1)
    observed = np.quantile(np.abs(scores), LEVEL, method="weibull")
    half_width = (if_normal + observed) / 2
    if correlation:
        n = max(len(scores) / variance_inflation(correlation), LEAST_WORTH)
        # Their variance is less certain. The fit has also absorbed their mean, which lowers their
        # variance by a share 1 / n, and raises that of later errors by as much.
        half_width *= stats.t.ppf(upper_tail, n - 1) / stats.t.ppf(upper_tail, len(scores) - 1)
        half_width *= np.sqrt((n + 1) / (n - 1))
    return float(half_width / stats.norm.ppf(upper_tail))
