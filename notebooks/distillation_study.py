"""The slow studies of notebooks 3_1 to 3_3, and the paper's figures that they are set beside."""

from __future__ import annotations  # so that naming hq.PolyMLP does not load torch

import warnings
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from distillation_data import RANGES, Points
from scipy import stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import RepeatedKFold, ShuffleSplit, train_test_split

import hybriduq as hq
from hybriduq.compendium import datasets
from hybriduq.processes import distillation as dist

STAGES = ["reactive_stages", "total_stages"]
MEASURED_FILES = ["distillation_tower.csv", "concrete.txt"]
#: The tower's source trains on this many rows. The paper trains on 96.
TOWER_TRAINING_ROWS, PAPERS_TRAINING_ROWS = 159, 96
#: A fitted network is cheap, so its Sobol indices get enough runs for three decimals.
EMULATOR_RUNS = 2**20

#: The paper's Fig. 4: the change in purity, in %, for one standard deviation.
PUBLISHED_CHANGES = {
    "feed_ratio": 0.72,
    "reactive_stages": 0.49,
    "holdup": 0.41,
    "bottom_temperature": 0.36,
    "total_stages": 0.22,
    "pressure": 0.21,
    "reflux_ratio": 0.15,
}


def cold_starts(designs: pd.DataFrame) -> pd.DataFrame:
    """Solve each design from a cold start. One that fails gets blanks."""
    kept = ("purity", "bottom_temperature", "steps", "balance_error")
    outcomes = []
    for design in designs.to_dict("records"):
        try:
            state = dist.simulate(**design)
        except dist.ConvergenceError:
            outcomes.append({})
        else:
            outcomes.append({name: getattr(state, name) for name in kept})
    return designs.join(pd.DataFrame(outcomes)).assign(origin="simulated")


def leak(points: Points, model: hq.PolyMLP, n_splits: int, seed: int) -> pd.DataFrame:
    """Return the test RMSE when training stops on validation rows, and when on the test rows."""
    results = []
    for split in range(n_splits):
        X_rest, X_test, y_rest, y_test = train_test_split(
            points.X, points.y, test_size=0.2, random_state=seed + split
        )
        X_train, X_validation, y_train, y_validation = train_test_split(
            X_rest, y_rest, test_size=0.2, shuffle=False
        )
        runs = {
            "fair": (X_train, y_train, (X_validation, y_validation)),
            "leak": (X_train, y_train, (X_test, y_test)),
            "leak_all_rows": (X_rest, y_rest, (X_test, y_test)),
        }
        model.set_params(random_state=split)
        predictions = {name: model.fit(*run).predict(X_test) for name, run in runs.items()}
        results.append({k: root_mean_squared_error(y_test, y) for k, y in predictions.items()})
    return pd.DataFrame(results).assign(origin="simulated")


def _score(model: Any, table: Points, train: np.ndarray, test: np.ndarray) -> dict[str, float]:
    """Return the test RMSE and, for our own models, the coverage of their 95% intervals."""
    X, y = table.X, table.y
    with warnings.catch_warnings():  # a length scale at its bound only marks an idle input
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(X.iloc[train], y.iloc[train])
    if isinstance(model, hq.SoftSensor | hq.BayesianMLP | hq.ParallelHybrid):
        mean, sd = model.predict(X.iloc[test], return_std=True)
        coverage = np.mean(abs(mean - y.iloc[test]) <= 1.96 * sd)
    else:
        mean, coverage = model.predict(X.iloc[test]), np.nan
    if table.has_simulator:
        mean = mean.clip(max=100)
    return {"rmse": root_mean_squared_error(y.iloc[test], mean), "coverage": coverage}


def compare(name: str, table: Points, splits: Iterable, models: Mapping[str, Any]) -> pd.DataFrame:
    """Score every model on the same splits of one table."""
    return pd.DataFrame(
        {"table": name, "split": number, "model": label, **_score(model, table, *split)}
        for number, split in enumerate(splits)
        for label, model in models.items()
    )


def has_measured_tables() -> bool:
    """Whether the tower and concrete files have been fetched."""
    return all(datasets.locate(name) for name in MEASURED_FILES)


def compare_on_all_tables(
    column: Points,
    rivals: Callable[[int], dict[str, Any]],
    hybrids: Mapping[str, Any],
    folds: RepeatedKFold,
) -> pd.DataFrame:
    """Score ``rivals(n_inputs)`` on our column and two measured tables, and hybrids on ours."""
    tower_file, concrete_file = (str(datasets.locate(name)) for name in MEASURED_FILES)
    tower = Points(column.chapter, tower_file, "VapourPressure", [])
    concrete = Points(column.chapter, concrete_file, "column 9", [])
    in_time_order = [np.split(np.arange(len(tower.X)), [TOWER_TRAINING_ROWS])]
    few_rows = ShuffleSplit(
        folds.get_n_splits(), train_size=PAPERS_TRAINING_ROWS, random_state=folds.random_state
    )
    tests = [
        ("Column (simulated)", column, folds.split(column.X), hybrids),
        ("Tower, shuffled", tower, folds.split(tower.X), {}),
        ("Tower, in time order", tower, in_time_order, {}),
        ("Concrete", concrete, few_rows.split(concrete.X), {}),
    ]
    return pd.concat(
        compare(name, table, splits, rivals(table.X.shape[1]) | dict(more))
        for name, table, splits, more in tests
    )


def pool(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the RMSE and the coverage over all splits, by table and model."""
    squared = scores.assign(rmse=scores.rmse**2)
    means = squared.groupby(["table", "model"], sort=False)[["rmse", "coverage"]].mean()
    return means.assign(rmse=np.sqrt(means.rmse))


def simulated_purity(designs: pd.DataFrame) -> np.ndarray:
    """Return the simulator's purity, interpolated linearly between whole numbers of stages."""
    below = np.floor(designs[STAGES])
    excess = (designs[STAGES] - below).to_numpy()
    purity = np.zeros(len(designs))
    for added in product([0, 1], repeat=len(STAGES)):
        weight = np.where(added, excess, 1 - excess).prod(axis=1)
        neighbours = designs.assign(**(below + added))[weight > 0]
        purity[weight > 0] += weight[weight > 0] * dist.performance(**neighbours)["purity"]
    return purity


def uniform_inputs(ranges: Mapping[str, tuple[float, float]], whole: list[str]) -> dict[str, Any]:
    """Return uniform inputs. Those to be rounded to ``whole`` numbers reach half a unit further."""
    inputs = {}
    for name, (low, high) in ranges.items():
        margin = 0.5 if name in whole else 0
        inputs[name] = stats.uniform(low - margin, high - low + 2 * margin)
    return inputs


def index_table(model: str, result: Any) -> pd.DataFrame:
    """Return the Sobol indices of an analysis, a row for each input."""
    return pd.DataFrame(
        {
            "model": model,
            "input": result.inputs,
            "first_order": np.asarray(result.first_order),
            "total_order": np.asarray(result.total_order),
            "sd": float(result.sd),
            "error": result.error,
            "n_runs": result.n_runs,
        }
    )


def simulator_indices(known_runs: pd.DataFrame, max_runs: int, seed: int) -> pd.DataFrame:
    """Return the simulator's Sobol indices twice: directly, and from a network that emulates it.

    The network is trained on ``known_runs``, and tested on the runs of the direct analysis.
    """
    network = hq.BayesianMLP((20,), activation="tanh", random_state=seed)
    network.fit(known_runs[list(RANGES)], known_runs.purity)
    misses = []

    def as_designs(columns: dict[str, np.ndarray]) -> pd.DataFrame:
        return pd.DataFrame(columns).round(dict.fromkeys(STAGES, 0))

    def emulator(**columns: np.ndarray) -> np.ndarray:
        return network.predict(as_designs(columns))

    def simulator(**columns: np.ndarray) -> np.ndarray:
        purity = dist.performance(**as_designs(columns))["purity"]
        misses.extend(emulator(**columns) - purity)
        return purity

    inputs, options = uniform_inputs(RANGES, STAGES), {"rng": seed, "progress": False}
    direct = hq.analyze(simulator, inputs, max_runs=max_runs, unseen=1, **options)
    emulated = hq.analyze(emulator, inputs, method="qmc", tol=0, max_runs=EMULATOR_RUNS, **options)
    test_rmse = np.sqrt(np.mean(np.square(misses)))
    both = [
        index_table("Simulator", direct),
        index_table("Emulator", emulated).assign(test_rmse=test_rmse),
    ]
    return pd.concat(both).assign(origin="simulated")


def claim_changes(points: Points, network: pd.Series, simulator: pd.Series) -> None:
    """Set our changes for +1 SD beside those of the paper's Fig. 4."""
    for name, published in PUBLISHED_CHANGES.items():
        ours = f"{network[name]:+.3f} wt% by the network"
        if name == "bottom_temperature":
            ours += "; no column has this step alone"
        elif name == "pressure":
            ours += f"; {simulator[name]:+.3f} in the simulator, where the temperature follows"
        else:
            ours += f"; {simulator[name]:+.3f} in the simulator"
        claim = f"Change in purity for one standard deviation of {points.name(name).lower()}"
        points.claim(claim, f"{published:.2f} %", ours)


def claim_ranking(points: Points, change: pd.Series, total_order: pd.Series) -> None:
    """Set the network's leading steps, and the true total Sobol indices, beside the paper's."""
    by_steps = ", then ".join(points.name(name) for name in change.abs().nlargest(2).index)
    largest = total_order.nlargest(3)
    in_truth = ", ".join(f"{points.name(name)} {value:.2f}" for name, value in largest.items())
    points.claim(
        "The two most influential inputs",
        "feed ratio, then reactive stages",
        f"by the network's steps, {by_steps.lower()}; the simulator's largest total Sobol indices "
        f"are {in_truth.lower()}",
    )
