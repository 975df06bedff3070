"""Indices from a table of random runs, beside OpenTURNS's chaos expansion and SALib.

Every tool gets the same simulated rows, drawn independently from the inputs' distributions. The
error is the largest absolute error of a first-order or total index, as a geometric mean over the
models. It is taken as no less than the references' own accuracy, which favours the peers.

The models played no part in tuning `analyze_runs`. The smooth ones are those that
`benchmarks.sensitivity` sets aside, once exact and once with normal noise of a tenth of their
variance. The rough ones, with kinks, jumps or heavy tails, are every fifth of
`benchmarks.upsets.set_aside`.

OpenTURNS uses LARS with corrected leave-one-out selection, at the degree that is best in hindsight
among those with at most 700 terms. LARS takes minutes to keep hundreds of terms. So once it has
kept over 100, a higher degree is fitted whole by least squares, if the rows outnumber its terms.
With noise, its indices are shares of its expansion's variance plus its mean squared residual, and
a further row lets it choose its own degree by its leave-one-out error, as a user would have to.
SALib's RBD-FAST and the Sobol estimate of its delta method give first-order indices alone, so
those are compared apart, with the better of the two for each table.
Run by ``python -m benchmarks.existing_runs``.
"""

import math
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import openturns as ot
import pandas as pd
from benchmarks import upsets
from benchmarks.details import keep
from benchmarks.models import Array, Model, index_error, published, true_error
from benchmarks.sensitivity import SET_ASIDE, openturns_expansion, shares_of_terms
from SALib.analyze import delta, rbd_fast
from scipy import stats

import hybriduq as hq

ROWS, NOISY_ROWS, NOISE = (100, 300, 1000), 300, 0.1
ACCURACY = {"smooth": 2e-4, "noisy": 2e-4, "rough": 1.5e-3}
LOG2_REFERENCE_ROWS = 19
MOST_TERMS, MANY_KEPT, HIGHEST_DEGREE = 700, 100, 12
Reference = dict[str, Array]


def chaos(model: Model, x: Array, y: Array, noisy: bool, reference: Reference) -> dict[str, float]:
    """Return OpenTURNS's index error, raising the degree until two in a row have not helped."""
    errors: list[float] = []
    left_out: list[float] = []
    n_kept = 0
    for degree in range(2, HIGHEST_DEGREE + 1):
        if (n_terms := math.comb(len(x) + degree, degree)) > MOST_TERMS:
            break
        select = n_kept <= MANY_KEPT or n_terms >= len(y)
        degrees, coefficients, fit = openturns_expansion(model, x, y, degree, select)
        n_kept = len(coefficients)
        first, total = shares_of_terms(degrees, coefficients)
        explained = np.sum(coefficients[degrees.any(axis=1)] ** 2)
        residual = np.mean((np.ravel(fit.getMetaModel()(x.T)) - y) ** 2) * noisy
        share = explained / max(explained + residual, 1e-300)
        errors.append(index_error(share * first, share * total, reference))
        left_out.append(min(fit.getErrorHistory(), default=np.inf))
        if len(errors) - np.argmin(errors) > 2 or errors[-1] < min(ACCURACY.values()):
            break
    return {"OpenTURNS": min(errors), "OpenTURNS, own degree": errors[np.argmin(left_out)]}


def salib(model: Model, x: Array, y: Array, reference: Reference) -> float:
    """Return the first-order error of the better of SALib's two methods."""
    problem = {"num_vars": len(x), "names": list(model.inputs)}
    found = [
        rbd_fast.analyze(problem, x.T, y, num_resamples=2, seed=1),
        delta.analyze(problem, x.T, y, num_resamples=2, seed=1, method="sobol"),
    ]
    return min(np.abs(np.array(each["S1"]) - reference["first_order"]).max() for each in found)


def compare(model: Model, reference: Reference, n: int, noise: float, seed: int) -> dict[str, Any]:
    """Return each tool's error on one table."""
    rng = np.random.default_rng([seed, n])
    x = np.array([marginal.ppf(rng.random(n)) for marginal in model.marginals])
    y = model.function(x) + rng.normal(0, reference["sd"] * noise**0.5, n)
    reference = reference | {"sd": reference["sd"] * (1 + noise) ** 0.5}
    reference |= {key: reference[key] / (1 + noise) for key in ("first_order", "total_order")}

    start = time.process_time()
    result = hq.analyze_runs(dict(zip(model.inputs, x, strict=True), y=y), model.inputs)["y"]
    seconds = time.process_time() - start
    return {
        "ours": index_error(result.first_order, result.total_order, reference),
        **chaos(model, x, y, noise > 0, reference),
        "ours, first": np.abs(result.first_order - reference["first_order"]).max(),
        "SALib, first": salib(model, x, y, reference),
        "stated": result.error,
        "true": true_error(result, reference),
        "seconds": seconds,
    }


def tables(quick: bool) -> Iterator[dict[str, Any]]:
    """Yield one row for each model, size and noise."""
    ot.Log.Show(ot.Log.NONE)
    ot.ResourceMap.SetAsString("LeastSquaresMetaModelSelection-DecompositionMethod", "Cholesky")
    smooth = [("smooth", name, published(name, *size)) for name, *size in SET_ASIDE]
    rough = [("rough", *item) for item in list(upsets.set_aside().items())[::5]]
    for seed, (kind, name, model) in enumerate((smooth + rough)[:: 5 if quick else 1]):
        reference = model.reference(LOG2_REFERENCE_ROWS)
        cases = [(kind, n, 0.0) for n in ROWS] + [("noisy", NOISY_ROWS, NOISE)] * (kind == "smooth")
        for family, n, noise in cases:
            with warnings.catch_warnings(action="ignore"):
                errors = compare(model, reference, n, noise, seed)
            yield {"family": family, "model": name, "rows": n, **errors}


def summary(table: pd.DataFrame) -> list[dict[str, str]]:
    """Return the rows of the benchmark table."""
    rows = []
    for (family, n), group in table.groupby(["family", "rows"], sort=False):
        errors = group.filter(regex="ours|OpenTURNS|SALib")
        mean = errors.clip(lower=ACCURACY[family]).apply(stats.gmean)
        for index, ours, peer in [
            ("Index", "ours", "OpenTURNS"),
            *[("Index", "ours", "OpenTURNS, own degree")] * (family == "noisy"),
            ("First-order", "ours, first", "SALib, first"),
        ]:
            rows.append(
                {
                    "job": f"{index} error from {n} rows, {len(group)} {family} models",
                    "ours": f"{mean[ours]:.2g}",
                    "peers": f"{peer.removesuffix(', first')} {mean[peer]:.2g}",
                    "ratio": f"{mean[peer] / mean[ours]:.1f}×",
                }
            )
    covered = table.true <= table.stated + table.family.map(ACCURACY)
    return [
        *rows,
        {"job": "Tables whose `error` holds", "ours": f"{covered.sum()} of {len(table)}"},
    ]


def measure(quick: bool = False) -> list[dict[str, str]]:
    """Measure the errors beside the peers."""
    return summary(keep(pd.DataFrame(tables(quick)), "existing_runs"))


if __name__ == "__main__":
    measured = pd.DataFrame(tables("--quick" in sys.argv))
    print(measured.round(4).to_string(), *summary(measured), sep="\n")
