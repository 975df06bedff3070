"""Bayesian optimisation of a hidden layer's width."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import optuna
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import KFold, check_cv, cross_val_score

from hybriduq.hybrid.steady.regressor import samples_of

#: The Gaussian process needs some scores before it can propose a width.
RANDOM_TRIALS = 5


@dataclass(frozen=True)
class WidthSearch:
    """The outcome of `search_width`.

    Attributes
    ----------
    best
        The width with the lowest held-out error.
    trials
        Each trial's ``width`` and held-out ``rmse``, in the order in which they were tried.
    """

    best: int
    trials: pd.DataFrame


def search_width(
    model: Any,
    X: Any,
    y: Any,
    *,
    cv: Any = 5,
    widths: tuple[int, int] = (3, 50),
    n_trials: int = 15,
    random_state: int = 0,
) -> WidthSearch:
    """Choose the width of ``model``'s one hidden layer with Optuna's Gaussian-process sampler.

    The score is the held-out RMSE over all outputs, in y's units, as in the decanter paper. Scale
    outputs of different units first. ``model`` is left as it was: refit it with
    ``model.set_params(hidden=(search.best,))``.

    Parameters
    ----------
    model
        An estimator with a ``hidden`` parameter.
    X
        The inputs, of shape ``(n, d)``.
    y
        The outputs, of shape ``(n,)`` or ``(n, m)``.
    cv
        A number of shuffled folds, which keep replicate rows together. A scikit-learn splitter, or
        one validation split as ``[(training_rows, validation_rows)]``, is used as it is.
    widths
        The least and the greatest width.
    n_trials
        How many widths to propose. The first five are random, and a repeated one is not refitted.
    random_state
        The seed of the folds and of the proposals.
    """
    if isinstance(cv, int):
        cv = _folds_of_samples(samples_of(X), cv, random_state)
    splits = list(check_cv(cv).split(X, y))
    fold_sizes = [len(held_out) for _, held_out in splits]

    @cache
    def held_out_rmse(width: int) -> float:
        candidate = clone(model).set_params(hidden=(width,))
        mse_by_fold = -cross_val_score(
            candidate, X, y, cv=splits, scoring="neg_mean_squared_error", error_score="raise"
        )
        return float(np.sqrt(np.average(mse_by_fold, weights=fold_sizes)))

    def objective(trial: optuna.Trial) -> float:
        return held_out_rmse(trial.suggest_int("width", *widths))

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        sampler = optuna.samplers.GPSampler(seed=random_state, n_startup_trials=RANDOM_TRIALS)
        study = optuna.create_study(sampler=sampler)
        study.optimize(objective, n_trials=n_trials)
    finally:
        optuna.logging.set_verbosity(verbosity)
    trials = pd.DataFrame([{"width": t.params["width"], "rmse": t.value} for t in study.trials])
    return WidthSearch(study.best_params["width"], trials.rename_axis("trial"))


def _folds_of_samples(
    samples: np.ndarray, n_folds: int, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each fold's training and held-out rows. Replicate rows would give each other away."""
    numbers = np.unique(samples)
    splitter = KFold(min(n_folds, len(numbers)), shuffle=True, random_state=seed)
    folds = []
    for _, held_out_samples in splitter.split(numbers):
        is_held_out = np.isin(samples, held_out_samples)
        folds.append((np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)))
    return folds
