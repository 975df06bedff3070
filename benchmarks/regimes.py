"""The default `analyze` on process models with trips, runaways, phase changes and heavy tails.

The models are those of `benchmarks.upsets.set_aside`. No constant was tuned on them, but the
slowest were seen, and prompted changes to the method. Each is analysed with three seeds at the
default options, and once by ``method="qmc"``. The true error is the largest over all that ``error``
covers, against a pick-freeze reference on 2²⁰ rows that shares no code with the library. That
reference is itself off by up to about 0.003 for the rarest trips, and no allowance is made for
that. Seconds are CPU time, the model's included.
Run by ``python -m benchmarks.regimes``.
"""

import sys
import time
import warnings

import pandas as pd
from benchmarks import models, upsets
from benchmarks.details import keep
from scipy import stats

import hybriduq as hq

TOL = 0.01


def analyses(quick: bool) -> pd.DataFrame:
    """Return one row for each model and seed."""
    rows = []
    for name, model in list(upsets.set_aside().items())[:: 6 if quick else 1]:
        reference = model.reference(20)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The default limit")  # the table shows those cases
            plain = hq.analyze(model, model.inputs, method="qmc", progress=False)
            for seed in range(100, 101 if quick else 103):
                start = time.process_time()
                result = hq.analyze(model, model.inputs, rng=seed, progress=False)
                seconds = time.process_time() - start
                true = models.true_error(result, reference)
                rows.append((name, result.n_runs, plain.n_runs, result.error, true, seconds))
    return pd.DataFrame(rows, columns=["model", "runs", "qmc runs", "stated", "true", "seconds"])


def summary(table: pd.DataFrame) -> list[dict[str, str]]:
    """Return the rows of the benchmark table."""
    runs, plain = stats.gmean(table[["runs", "qmc runs"]])
    held, converged = (table.true <= table.stated).mean(), (table.stated <= TOL).mean()
    return [
        {
            "job": f"Runs on {table.model.nunique()} hard models, geometric mean",
            "ours": f"{runs:,.0f}",
            "peers": f"Plain sampling {plain:,.0f}",
            "ratio": f"{plain / runs:.0f}×",
        },
        {
            "job": f"Of {len(table)} analyses: `error` holds; `tol` is met; the largest true error",
            "ours": f"{held:.0%}; {converged:.0%}; {table.true.max():.3f}",
        },
        {
            "job": "Their seconds, median and longest",
            "ours": f"{table.seconds.median():.1f}; {table.seconds.max():.0f}",
        },
    ]


def measure(quick: bool = False) -> list[dict[str, str]]:
    """Measure runs and coverage."""
    return summary(keep(analyses(quick), "regimes"))


if __name__ == "__main__":
    found = analyses("--quick" in sys.argv)
    print(found.round(4).to_string(), *summary(found), sep="\n")
