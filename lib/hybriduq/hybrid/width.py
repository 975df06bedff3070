"""Bayesian optimisation of a hidden layer's width."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import KFold, check_cv, cross_validate


@dataclass(frozen=True)
class WidthSearch:
    """The best width, and a table of each trial's ``width`` and held-out ``rmse``, in order."""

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
    cv
        A number of shuffled folds, a scikit-learn splitter, or one validation split as
        ``[(training_rows, validation_rows)]``.
    widths
        The least and the greatest width.
    n_trials
        The first five are random. A width that comes up again is not fitted again.
    """
    splitter = (
        KFold(cv, shuffle=True, random_state=random_state) if isinstance(cv, int) else check_cv(cv)
    )
    splits = list(splitter.split(X, y))
    scores: dict[int, float] = {}

    def objective(trial: optuna.Trial) -> float:
        width = trial.suggest_int("width", *widths)
        if width not in scores:
            candidate = clone(model).set_params(hidden=(width,))
            folds = cross_validate(
                candidate, X, y, cv=splits, scoring="neg_mean_squared_error", error_score="raise"
            )
            sizes = [len(rows) for _, rows in splits]
            scores[width] = float(np.sqrt(-np.average(folds["test_score"], weights=sizes)))
        return scores[width]

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        sampler = optuna.samplers.GPSampler(seed=random_state, n_startup_trials=5)
        study = optuna.create_study(sampler=sampler)
        study.optimize(objective, n_trials=n_trials)
    finally:
        optuna.logging.set_verbosity(verbosity)
    trials = pd.DataFrame([{"width": t.params["width"], "rmse": t.value} for t in study.trials])
    return WidthSearch(study.best_params["width"], trials.rename_axis("trial"))
