"""How often ``result.error`` bounds the true error, and how tightly.

Every model of `benchmarks.models` is analysed with several seeds: with the default tolerance, and
with ``max_runs`` so small that it ends the work. The true error is the largest over all that
``error`` covers, against a reference that shares no code with the library. An analysis counts as
covered if the true error is at most the stated one plus the reference's own accuracy. Tightness
is the median of stated over true, among the analyses whose true error the reference can resolve.

The error model was set on these models with seeds below 100.
Run by ``python -m benchmarks.coverage``.
"""

import sys
import time
from typing import Any

import pandas as pd
from benchmarks import models
from benchmarks.details import keep

import hybriduq as hq

#: The accuracy of each family's references, and the rows that they take (as a power of two).
ACCURACY = {"smooth": 2e-4, "hard": 1.5e-3, "boxed": 1.5e-3}
LOG2_ROWS = {"smooth": 16, "hard": 18, "boxed": 0}


def analyses(quick: bool) -> pd.DataFrame:
    """Return one row for each model, setting and seed."""
    rows = []
    for family in ACCURACY:
        for name, model in list(getattr(models, family)().items())[:: 5 if quick else 1]:
            reference, d = model.reference(LOG2_ROWS[family]), len(model.marginals)
            for seed in range(100, 101 if quick else 103):
                # The early ends run from a handful of runs to nearly enough.
                early = [2 * d + 8, 4 * d + 20, 6 * d + 40][seed % 3]
                settings: dict[str, dict[str, Any]] = {"default": {}, "early": {"max_runs": early}}
                if family == "hard":
                    settings["early, sampling"] = {"max_runs": 3000, "method": "qmc"}
                for setting, options in settings.items():
                    start = time.process_time()
                    result = hq.analyze(model, model.inputs, rng=seed, progress=False, **options)
                    seconds = time.process_time() - start
                    true = models.true_error(result, reference)
                    rows.append((family, name, setting, result.n_runs, result.error, true, seconds))
    columns = ["family", "model", "setting", "runs", "stated", "true", "seconds"]
    table = pd.DataFrame(rows, columns=columns)
    accuracy = table.family.map(ACCURACY)
    table["covered"] = table.true <= table.stated + accuracy
    table["ratio"] = (table.stated / table.true).where(table.true > accuracy)
    return table


def summary(table: pd.DataFrame) -> list[dict[str, str]]:
    """Return the rows of the benchmark table."""
    coverage, ratio = table.covered.mean(), table.ratio.median()
    job = f"Coverage of `error`: {table.model.nunique()} models, {len(table)} analyses"
    return [
        {"job": job, "ours": f"{coverage:.1%}"},
        {"job": "Stated over true error, median", "ours": f"{ratio:.1f}"},
    ]


def measure(quick: bool = False) -> list[dict[str, str]]:
    """Measure coverage and tightness."""
    return summary(keep(analyses(quick), "coverage"))


if __name__ == "__main__":
    found = analyses("--quick" in sys.argv)
    groups = found.groupby(["family", "setting"], sort=False)
    medians = groups[["runs", "ratio", "seconds"]].median()
    print(medians.assign(analyses=groups.size(), covered=groups.covered.mean()).round(2))
    print(found[~found.covered].to_string(), *summary(found), sep="\n")
