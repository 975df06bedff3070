"""The time that a feed profile takes for the yeast hybrid of notebook 5_5, a mildly stiff system.

The hybrid is fitted to the five measured runs. `robust_optimum` then grows the most yeast in six
hours, with the ethanol below 2 g/L in 95% of the cases. That share is checked on fresh draws of the
same hybrid. Times are CPU seconds, without the fit.
"""

import time
from typing import Any

import numpy as np
import pandas as pd
import torch
from benchmarks.hybrid_cases import yeast_run
from scipy import stats

import hybriduq as hq
from hybriduq.compendium.datasets import locate

GUESS = {"c": 0.4, "k": 0.5, "Yr": 0.5, "Ye": 0.48, "m": 0.01}
INITIAL = {"X": 1.8, "S": 2.0, "E": 0.0, "V": 0.5}
INOCULUM = stats.norm(1.8, 0.1)
MOST_FEED, MOST_ETHANOL = 0.014, 2.0
#: These lie beyond the 20,000 draws that a search may see.
FRESH_DRAWS = np.arange(20_000, 24_000)


def balances(t: torch.Tensor, y: dict, p: dict) -> dict:
    respired = p["c"] * torch.tanh(p["q"] / p["c"])
    fermented = p["q"] - respired
    on_ethanol = p["k"] * (p["c"] - respired) * y["E"] / (0.1 + y["E"])
    growth = p["Yr"] * respired + 0.05 * fermented + 0.7 * on_ethanol - p["m"]
    dilution = p["F"] / y["V"]
    return {
        "X": (growth - dilution) * y["X"],
        "S": dilution * (200 - y["S"]) - p["q"] * y["X"],
        "E": (p["Ye"] * fermented - on_ethanol) * y["X"] - dilution * y["E"],
        "V": p["F"],
    }


def fitted() -> hq.HybridODE:
    """Return the hybrid with a learned uptake rate."""
    tables, initial = zip(*map(yeast_run, ("F4", "F5", "F6", "F7", "F8")), strict=True)
    network: dict[str, Any] = {"learn": ["q"], "features": ["S"], "positive": ["q", "S", "E"]}
    model = hq.HybridODE(balances, INITIAL, GUESS, estimate=list(GUESS), inputs=["F"], **network)
    return model.fit(tables, initial=initial)


def recipe(model: hq.HybridODE, n_steps: int, inputs: dict[str, Any]) -> dict[str, str]:
    """Return the row of one search, with these uncertain ``inputs`` beside the network."""
    response = model.response(pd.DataFrame({"t": np.linspace(0, 6, 41), "F": MOST_FEED / 2}))

    def batch(F: np.ndarray, network: np.ndarray, X: np.ndarray | None = None) -> dict:
        y = response(F=F, network=network, X=X)
        return {"E": y["E"], "yeast": y["X"][:, -1] * y["V"][:, -1]}

    start = time.process_time()
    best = hq.robust_optimum(
        batch,
        inputs | {"network": model.network_posterior()},
        {"F": hq.Steps(n_steps, (0, MOST_FEED))},
        specification={"E": (None, MOST_ETHANOL)},
        maximize="yeast",
    )
    seconds = time.process_time() - start

    fresh = {name: law.rvs(len(FRESH_DRAWS), random_state=1) for name, law in inputs.items()}
    ethanol = batch(best.point["F"][None], FRESH_DRAWS, **fresh)["E"]
    held = np.mean(ethanol.max(axis=1) <= MOST_ETHANOL)
    return {
        "job": f"A feed of {n_steps} steps" + (", with an uncertain inoculum" if inputs else ""),
        "ours": f"{seconds:.0f} s for {best.n_runs:,} runs; the limit holds in {held:.1%}",
    }


def measure(quick: bool = False) -> list[dict[str, str]]:
    """Return a row for each search, or none without the measured data."""
    if not locate("yeast/metadata.xlsx"):
        return []
    model = fitted()
    searches = [(10, {}), (20, {}), (10, {"X": INOCULUM})]
    return [recipe(model, *search) for search in searches[: 1 if quick else None]]
