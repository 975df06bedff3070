"""A default `HybridODE` beside its own white box, on runs that neither has seen.

`hybrid_cases` and `classic_cases` have the processes. Both models are fitted to the training runs
with the defaults, and simulate the test runs from their inputs and initial values alone. The ratio
is the hybrid's test RMSE over the white box's, as a geometric mean over the measured columns, so
below 1 the hybrid is better. The held-out ratio is the same from ``validation_``, which sees only
the training runs. The coverage is the share of the test measurements within the 95% band for a new
measurement.

The classic cases were set aside while the predictions were designed, but not while the bands were.
All the others were seen.
"""

import time
from typing import Any

import numpy as np
import pandas as pd
from benchmarks.classic_cases import CLASSIC
from benchmarks.hybrid_cases import CUT_SHORT, FITTED_SHARE, MEASURED, SIMULATED, Case
from scipy.stats import gmean

import hybriduq as hq
from hybriduq.compendium.datasets import locate

N_QUICK = 10
#: These measured cases have a single record, so they are also fitted with other seeds.
BY_SEED = ("Cascaded tanks", *(name for name in MEASURED if name.startswith("Heater")))
FURTHER_SEEDS = (1, 2)


def fit(case: Case, **changes: Any) -> hq.HybridODE:
    """Fit the white box, with these changes to its arguments."""
    tables, initial = zip(*case.training, strict=True)
    return hq.HybridODE(**case.white_box | changes).fit(tables, initial=initial)


def score(model: hq.HybridODE, case: Case) -> tuple[pd.Series, float]:
    """Return each column's test RMSE, and the coverage of the band."""
    tables, initial = zip(*case.test, strict=True)
    predicted = pd.concat(model.predict(tables, initial=initial, level=0.95, noise=True))
    measured = pd.concat(tables)[case.columns]
    values = measured.to_numpy()
    lower, upper = (
        predicted[[f"{name}_{edge}" for name in case.columns]].to_numpy()
        for edge in ("lower", "upper")
    )
    is_covered = ((lower <= values) & (values <= upper))[~np.isnan(values)]
    rmse = ((predicted[case.columns] - values) ** 2).mean() ** 0.5
    return rmse, float(is_covered.mean())


def compare(case: Case, seed: int = 0) -> dict[str, Any]:
    """Return the scores of the hybrid beside those of its white box."""
    white_rmse, _ = score(fit(case), case)
    start = time.process_time()
    hybrid = fit(case, **case.network, rng=seed)
    seconds = time.process_time() - start
    rmse, coverage = score(hybrid, case)
    held_out = hybrid.validation_
    return {
        "rmse": rmse,
        "white_rmse": white_rmse,
        "ratio": gmean(rmse / white_rmse),
        "held_out": gmean(held_out["hybrid RMSE"] / held_out["white box RMSE"]),
        "coverage": coverage,
        "seconds": seconds,
    }


def measure(quick: bool = False) -> list[dict[str, str]]:
    """Return a row for each process and for each part. ``quick`` takes a few simulated ones."""
    names = list(SIMULATED)[:N_QUICK] if quick else SIMULATED
    parts = {"simulated": {name: SIMULATED[name].case(name) for name in names}}
    if not quick and locate("yeast/metadata.xlsx"):
        parts["measured"] = {name: read() for name, read in MEASURED.items()}
    if not quick:
        parts["simulated, beyond the record"] = {
            name: process.case(name).beyond(FITTED_SHARE) for name, process in CUT_SHORT.items()
        }
        parts["measured, classic"] = {name: read() for name, read in CLASSIC.items()}

    def listed(rmse: pd.Series) -> str:
        return ", ".join(f"{value:.3g}" for value in rmse)

    rows = []
    for part, cases in parts.items():
        ratios = []
        for name, case in cases.items():
            scores = compare(case)
            ratios.append(scores["ratio"])
            rows.append(
                {
                    "job": f"{name} ({part}; {len(case.training)} to train on)",
                    "ours": f"RMSE {listed(scores['rmse'])}; covers {scores['coverage']:.0%}; "
                    f"{scores['seconds']:.1f} s",
                    "peers": f"White box {listed(scores['white_rmse'])}",
                    "ratio": f"{scores['ratio']:.2f}; held out {scores['held_out']:.2f}",
                }
            )
        rows.append({"job": f"Geometric mean ({part})", "ratio": f"{gmean(ratios):.2f}"})
    for name in BY_SEED if "measured" in parts else ():
        ratios = [compare(parts["measured"][name], seed)["ratio"] for seed in FURTHER_SEEDS]
        shown = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        rows.append({"job": f"{name}, with the seeds {FURTHER_SEEDS}", "ratio": shown})
    return rows
