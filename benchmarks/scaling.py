"""Time the public interface on a small input, a usual one and one ten times larger.

The models here serve no other purpose, and no constant was tuned on them, though the slowest cases
were profiled. Each job has a fresh process, and runs each size once, after one small case that
loads the modules. Time is wall time, and memory is the process's peak, libraries included (POSIX
only).
"""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import hybriduq as hq

Work = Callable[[], object]

COLD = {"T": 0.0, "sensor": 0.0}
GUESS = {"h": 0.5, "radiation": 0.0, "lag": 1.0}


def cascade(**volumes: np.ndarray) -> np.ndarray:
    """The conversion of a first-order reaction in stirred tanks of falling size."""
    passed = [1 / (1 + volume / (i + 1)) for i, volume in enumerate(volumes.values())]
    return 1 - np.prod(passed, axis=0)


def tanks(n: int, *, boxes: bool = False) -> dict[str, Any]:
    """The uncertain volumes of ``n`` tanks."""
    each = hq.PBox(stats.norm, loc=(0.9, 1.1), scale=(0.05, 0.1)) if boxes else stats.norm(1, 0.1)
    return {f"v{i}": each for i in range(n)}


def by_inputs(n: int, *, boxes: bool = False, **options: Any) -> Work:
    """Analyse ``n`` tanks."""
    return partial(hq.analyze, cascade, tanks(n, boxes=boxes), **options)


def by_outputs(m: int) -> Work:
    """Analyse a cooling curve at ``m`` times, and ask for its band."""
    times = np.linspace(0.1, 3, m)
    return lambda: hq.analyze(
        lambda **v: v["v0"][:, None] * np.exp(-cascade(**v)[:, None] * times), tanks(6)
    ).interval(0.95)


def campaign(n: int) -> Work:
    """Analyse ``n`` tanks by ask and tell."""

    def work() -> None:
        with tempfile.TemporaryDirectory() as folder:
            study = hq.Campaign(tanks(n), Path(folder, "runs"))
            while len(runs := study.ask()):
                study.tell(runs.assign(y=cascade(**runs[list(tanks(n))])))

    return work


def robust(n: int) -> Work:
    """Size a cascade of ``n`` tanks to a specification."""

    def model(size: np.ndarray, **volumes: np.ndarray) -> dict[str, np.ndarray]:
        return {"x": cascade(**{name: size * volume for name, volume in volumes.items()})}

    options: dict[str, Any] = {"specification": {"x": (0.8, None)}, "minimize": "size"}
    return partial(hq.robust_optimum, model, tanks(n, boxes=True), {"size": (0.1, 9)}, **options)


def with_trip(n: int) -> Work:
    """Analyse ``n`` tanks, whose product is dumped in the 2% of cases where the first overflows."""

    def model(**volumes: np.ndarray) -> np.ndarray:
        return np.where(volumes["v0"] > 1.2, 0, cascade(**volumes))

    return partial(hq.analyze, model, tanks(n))


def rare_failure(n: int) -> Work:
    """Find how often ``n`` tanks convert less than their mean by four standard deviations."""
    plain = hq.analyze(cascade, tanks(n), method="pem")
    limits = {"x": (float(plain.mean - 4 * plain.sd), None)}
    return partial(hq.failure_probability, lambda **v: {"x": cascade(**v)}, tanks(n), limits)


def existing_runs(rows: int) -> Work:
    """Analyse a table of random runs of five tanks."""
    volumes = np.random.default_rng(0).normal(1, 0.1, (rows, 5))
    table = pd.DataFrame(volumes, columns=list(tanks(5)))
    return partial(hq.analyze_runs, table.assign(x=cascade(**table)), tanks(5))


def heater(t: Any, y: Any, p: Any) -> dict[str, Any]:
    """A heated block with a sensor that lags."""
    loss = p["h"] * y["T"] + p["radiation"] * y["T"] ** 2
    return {"T": p["power"] - loss, "sensor": (y["T"] - y["sensor"]) / p["lag"]}


def records(rows: int, experiments: int) -> list[pd.DataFrame]:
    """Simulated records of the heater under a stepped power."""
    rng = np.random.default_rng(0)
    plant = hq.HybridODE(heater, COLD, {"h": 0.3, "radiation": 0.1, "lag": 0.5}, inputs=["power"])
    tables = []
    for _ in range(experiments):
        power = rng.uniform(0, 3, rows // 10).repeat(10)
        table = pd.DataFrame({"t": 0.2 * np.arange(rows), "power": power})
        tables.append(table.assign(sensor=plant.predict(table).sensor + rng.normal(0, 0.02, rows)))
    return tables


def block(**unknown: Any) -> hq.HybridODE:
    """The heater's model, with first guesses. By default a network supplies the radiation."""
    unknown = unknown or {"estimate": ["lag"], "correct": ["T"], "features": ["T"]}
    return hq.HybridODE(heater, COLD, GUESS, inputs=["power"], **unknown)


def dynamic(rows: int, experiments: int, **unknown: Any) -> Work:
    """Fit the heater, and predict with bands."""
    tables = records(rows, experiments)
    return lambda: block(**unknown).fit(tables).predict(tables[0], level=0.95)


def profile(rows: int) -> Work:
    """Profile the likelihood of the sensor's lag."""
    return partial(block(estimate=list(GUESS)).fit(records(rows, 1)).profile, "lag")


def running_batch(rows: int) -> Work:
    """Forecast a run of the heater from its first third."""
    running, *finished = records(rows, 5)
    model = block(estimate=list(GUESS), varies=["h"]).fit(finished)
    return partial(model.predict, running, given=running[: rows // 3], level=0.95)


def formulas(rows: int) -> Work:
    """Find a law for the heater's correction."""
    return partial(block().fit(records(rows, 1)).formulas, "dT/dt")


def next_experiment(steps: int) -> Work:
    """Choose the power of the next run, in steps."""
    model, power = block().fit(records(50, 2)), hq.Steps(steps, (0, 3))
    return partial(model.next_experiment, np.linspace(0, 10, 41), {"power": power})


def recipe(steps: int) -> Work:
    """Make the sensor as warm as may be on average, without overheating the block."""
    model = block().fit(records(50, 2))
    response = model.response(pd.DataFrame({"t": np.linspace(0, 10, 41), "power": 0.0}))

    def run(power: np.ndarray, network: np.ndarray) -> dict[str, np.ndarray]:
        y = response(power=power, network=network)
        return {"T": y["T"], "warmth": y["sensor"].mean(axis=1)}

    draws, power = {"network": model.network_posterior()}, {"power": hq.Steps(steps, (0, 3))}
    options: dict[str, Any] = {"specification": {"T": (None, 3)}, "maximize": "warmth"}
    return partial(hq.robust_optimum, run, draws, power, **options)


def save_and_load(rows: int) -> Work:
    """Keep the heater's hybrid in a file, and open it again."""
    model = block().fit(records(rows, 1))

    def work() -> None:
        with tempfile.TemporaryDirectory() as folder:
            hq.save(model, Path(folder, "heater.model"))
            hq.load(Path(folder, "heater.model"), rhs=heater)

    return work


def process_table(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """A simulated, noisy table of five inputs and a conversion."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0.2, 2, (rows, 5))
    damkoehler = x[:, 0] * np.exp(x[:, 1] - 1) / (1 + 0.5 * x[:, 2] * x[:, 3])
    return x, damkoehler / (1 + damkoehler) + rng.normal(0, 0.01, rows)


def steady(name: str, rows: int) -> Work:
    """Fit the estimator ``hq.<name>`` to a table, and predict it."""
    arguments = {
        "SerialHybrid": [lambda x, z: x[:, 0] * z[:, 0].exp() / (1 + x[:, 0] * z[:, 0].exp())],
        "ParallelHybrid": [lambda x: x[:, 0] / (1 + x[:, 0])],
    }
    model, (x, y) = getattr(hq, name)(*arguments.get(name, [])), process_table(rows)
    return lambda: model.fit(x, y).predict(x)


def round_trip(rows: int) -> Work:
    """Write a table of five columns, and read it back."""
    table = pd.DataFrame(process_table(rows)[0], columns=list("abcde"))

    def work() -> None:
        with tempfile.TemporaryDirectory() as folder:
            hq.write_table(table, Path(folder, "table.csv"), digits=6)
            hq.read_table(Path(folder, "table.csv"))

    return work


ESTIMATORS = ("BayesianMLP", "SerialHybrid", "ParallelHybrid", "PolyMLP", "SoftSensor")
CASES: dict[str, tuple[Callable[[int], Work], tuple[int, int, int]]] = {
    "`analyze`, inputs": (by_inputs, (2, 5, 50)),
    "`analyze` and `interval`, outputs": (by_outputs, (5, 200, 2000)),
    "`analyze`, p-boxes": (partial(by_inputs, boxes=True), (1, 2, 20)),
    "`analyze` by PEM, inputs": (partial(by_inputs, method="pem"), (2, 5, 50)),
    "`analyze` by QMC, inputs": (partial(by_inputs, method="qmc"), (2, 5, 50)),
    "`analyze` with a trip, inputs": (with_trip, (2, 5, 50)),
    "`failure_probability`, inputs": (rare_failure, (2, 5, 50)),
    "`analyze_runs`, rows": (existing_runs, (50, 500, 5000)),
    "`Campaign`, inputs": (campaign, (1, 3, 30)),
    "`robust_optimum`, p-boxes": (robust, (1, 2, 20)),
    "`HybridODE` without a network, rows": (
        partial(dynamic, experiments=1, estimate=list(GUESS)),
        (30, 300, 3000),
    ),
    "`HybridODE`, rows": (partial(dynamic, experiments=1), (30, 300, 3000)),
    "`HybridODE`, experiments of 50 rows": (partial(dynamic, 50), (1, 4, 40)),
    "`HybridODE` with `varies`, experiments of 50 rows": (
        partial(dynamic, 50, estimate=list(GUESS), varies=["h"]),
        (3, 8, 80),
    ),
    "`profile`, rows": (profile, (30, 300, 3000)),
    "`predict` with `given`, rows": (running_batch, (30, 300, 3000)),
    "`formulas`, rows": (formulas, (30, 300, 3000)),
    "`next_experiment`, steps": (next_experiment, (1, 2, 20)),
    "`robust_optimum` of a hybrid, steps": (recipe, (1, 2, 20)),
    "`save` and `load`, rows": (save_and_load, (30, 300, 3000)),
    **{f"`{name}`, rows": (partial(steady, name), (30, 200, 2000)) for name in ESTIMATORS},
    "`write_table` and `read_table`, rows": (round_trip, (100, 10_000, 100_000)),
}


def run_job(name: str, sizes: tuple[int, ...]) -> str:
    """Return the job's time at each size, and its peak memory."""
    prepare, _ = CASES[name]
    prepare(sizes[0])()
    seconds = []
    for size in sizes:
        work, began = prepare(size), time.perf_counter()
        work()
        seconds.append(f"{time.perf_counter() - began:.2f}")
    units_per_gigabyte = 1e9 if sys.platform == "darwin" else 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_gigabyte
    return f"{' / '.join(seconds)} s; {peak:.1f} GB"


def import_time(name: str) -> str:
    """Return the time that a new interpreter takes to reach ``hq.<name>``."""
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"import hybriduq; hybriduq.{name}"], check=True)
    return f"{time.perf_counter() - began:.2f} s"


def measure(quick: bool = False) -> list[dict[str, str]]:
    """Return a row for each case, with its sizes side by side."""
    imports = map(import_time, ("__version__", "analyze", "HybridODE"))
    found = {"`import hybriduq` / with `analyze` / with `HybridODE`": " / ".join(imports)}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name, (_, sizes) in CASES.items():
            chosen = sizes[:2] if quick else sizes
            job = f"{name}: {' / '.join(f'{size:,}' for size in chosen)}"
            found[job] = pool.submit(run_job, name, chosen).result()
    return [{"job": job, "ours": ours} for job, ours in found.items()]


if __name__ == "__main__":
    for row in measure():
        print(f"{row['job']}: {row['ours']}")
