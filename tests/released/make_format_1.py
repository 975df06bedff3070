"""Write the saved models whose parts release 0.1.0 did not have, with the results that they gave.

Its files are kept as they are (see README.md). The tests read it with `runpy`, for
the user's function and for `results`. All data here are simulated.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import hybriduq as hq

FOLDER = Path(__file__).parent / "format_1"
TIMES = np.linspace(0, 6, 9)
CULTURE = {"X": 0.2, "S": 4.0}


def growth(t, y, p):
    return {"X": p["mu"] * y["X"], "S": -p["mu"] * y["X"] / p["Y"]}


def monod(t, y, p):
    return growth(t, y, p | {"mu": 0.8 * y["S"] / (1 + y["S"])})


def models():
    rng, tables = np.random.default_rng(0), {}
    for name, biomass_yield in {"low": 0.42, "middle": 0.5, "high": 0.6}.items():
        tables[name] = hq.HybridODE(monod, CULTURE, {"Y": biomass_yield}).predict(TIMES)
        tables[name][["X", "S"]] += rng.normal(0, 0.02, (len(TIMES), 2))
    hybrid = hq.HybridODE(
        growth,
        CULTURE,
        {"Y": hq.lognormal(0.5, 0.2), "mu": 0.5},
        estimate=["Y"],
        varies=["Y"],
        learn=["mu"],
        features=["S"],
        positive=["mu", "S", "X"],
        hidden=(3,),
    ).fit(tables)
    return {"ode_default_hybrid.model": hybrid, "ode_law.model": hybrid.formulas("mu")["model"][0]}


def results(model):
    """Return what a model answers for one of its runs, as lists by name."""
    run = {"high": pd.DataFrame({"t": TIMES})}
    found = model.learned(run)["high"].to_dict("list")
    found |= model.predict(run, level=0.9, noise=True)["high"].to_dict("list")
    found |= {"spread": model.spread_["Y"], "run_values": model.run_values_["Y"].tolist()}
    if model.n_weights_:
        found["inside"] = model.inside(TIMES, initial={"S": 6.0}).tolist()
    return found


if __name__ == "__main__":
    from hybriduq.hybrid.saving import ode_records

    ode_records.MOST_POINTS = 20  # a few probes of rhs keep the files small
    expected = {}
    for name, model in models().items():
        hq.save(model, FOLDER / name)
        expected[name] = results(model)
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")
