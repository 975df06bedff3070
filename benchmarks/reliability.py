"""Runs for a failure probability within 10%, beside two methods of OpenTURNS.

The problems are those of ``EARLY`` and ``FRESH`` in `benchmarks.reliability_problems`. We run
``failure_probability`` at its defaults, and count every run. The peers see the least margin as a
function of standard normal scores. They give no bounds over a box, so those problems count only
for our own figures.

An error of 10% at 95% confidence is a root-mean-square error of 5.1%. Subset simulation takes 2,000
runs a level, and its runs are scaled by the square of its measured error over that one. FORM takes
the cheaper of two solvers that converge, and importance sampling around its design point goes on
until it states that error. It counts as reliable on a problem if its measured error is within 1.5
times the stated one. The better reliable peer is chosen in hindsight for each problem. Run by
``python -m benchmarks.reliability``, which also prints each problem.
"""

import sys
import time
from typing import Any

import numpy as np
import openturns as ot
import pandas as pd
from benchmarks.details import keep
from benchmarks.reliability_problems import EARLY, FRESH, Array, Reliability
from scipy import stats

import hybriduq as hq
from hybriduq.uncertainty.space import Space
from hybriduq.uncertainty.specification import read_specification

RMS_ERROR = 0.1 / 1.96
RELIABLE_ERROR = 1.5 * RMS_ERROR
SEEDS, QUICK_SEEDS, PEER_SEEDS = 3, 1, 10
RUNS_PER_LEVEL, CHAINS = 2_000, 200
GRID = np.linspace(-8, 8, 16_001)
#: Importance sampling looks at its error after each block, and gives up after so many.
BLOCK, MOST_BLOCKS = 100, 300


class PeerEvent:
    """A problem as an event of OpenTURNS, with a count of its runs."""

    def __init__(self, problem: Reliability) -> None:
        self.problem, self.space, self.n_runs = problem, Space(problem.inputs), 0
        d = self.space.d
        # Tables of the quantiles spare the peers' many runs the time of scipy's own functions.
        self.quantiles = [v.values(GRID, np.zeros(0)) for v in self.space.variables]
        margin = ot.PythonFunction(d, 1, func_sample=self._margin)
        # Forward differences take half the runs of the default, central ones.
        margin.setGradient(ot.NonCenteredFiniteDifferenceGradient(1e-5, margin.getEvaluation()))
        output = ot.CompositeRandomVector(margin, ot.RandomVector(ot.Normal(d)))
        self.event = ot.ThresholdEvent(output, ot.Less(), 0.0)

    def _margin(self, z: Any) -> Array:
        scores = np.array(z) @ self.space.mixing.T
        self.n_runs += len(scores)
        inputs = zip(self.space.names, scores.T, self.quantiles, strict=True)
        outputs = self.problem(**{name: np.interp(z, GRID, table) for name, z, table in inputs})
        limits = read_specification(self.problem.specification)
        return np.hstack([limit.margin(outputs) for limit in limits]).min(axis=1, keepdims=True)


def rms_error(estimates: list[float], exact: float) -> float:
    return float(np.sqrt(np.mean((np.array(estimates) / exact - 1) ** 2)))


def subset_simulation(problem: Reliability) -> float:
    """Return the runs for the wanted error, or NaN if the method breaks down."""
    peer, estimates = PeerEvent(problem), []
    for seed in range(PEER_SEEDS):
        ot.RandomGenerator.SetSeed(seed)
        method = ot.SubsetSampling(peer.event)
        # A block takes one step of each Markov chain. A larger one would leave the chains short.
        method.setBlockSize(CHAINS)
        method.setMaximumOuterSampling(RUNS_PER_LEVEL // CHAINS)
        try:
            method.run()
        except (RuntimeError, TypeError):
            return np.nan
        estimates.append(method.getResult().getProbabilityEstimate())
    error = rms_error(estimates, problem.exact)
    # A mean that is wrong by half would not improve with more runs.
    is_sound = abs(np.mean(estimates) / problem.exact - 1) < 0.5
    return peer.n_runs / PEER_SEEDS * (error / RMS_ERROR) ** 2 if is_sound else np.nan


def form_with_sampling(problem: Reliability) -> float:
    """Return the mean runs for the wanted error, or NaN if the method is not reliable."""
    searches = []
    for solver in ot.AbdoRackwitz(), ot.Cobyla():
        peer = PeerEvent(problem)
        solver.setStartingPoint([0.0] * peer.space.d)
        solver.setMaximumCallsNumber(2_000)
        form = ot.FORM(solver, peer.event)
        try:
            form.run()
        except (RuntimeError, TypeError):
            continue
        searches.append((peer.n_runs, peer, form.getResult()))
    if not searches:
        return np.nan

    search_runs, peer, design = min(searches, key=lambda search: search[0])
    estimates = []
    for seed in range(PEER_SEEDS):
        ot.RandomGenerator.SetSeed(seed)
        method = ot.PostAnalyticalImportanceSampling(design)
        method.setBlockSize(BLOCK)
        method.setMaximumOuterSampling(MOST_BLOCKS)
        method.setMaximumCoefficientOfVariation(RMS_ERROR)
        method.run()
        estimates.append(method.getResult().getProbabilityEstimate())
    runs = search_runs + (peer.n_runs - search_runs) / PEER_SEEDS
    return runs if rms_error(estimates, problem.exact) <= RELIABLE_ERROR else np.nan


def ours(problem: Reliability, seeds: int) -> dict[str, float]:
    """Return our mean runs and time, our error, and how often the stated error held."""
    start = time.process_time()
    found = [
        hq.failure_probability(problem, problem.inputs, problem.specification, rng=seed)
        for seed in range(seeds)
    ]
    exact = np.array([problem.lower or problem.exact, problem.exact])
    return {
        "runs": np.mean([each.n_runs for each in found]),
        "seconds": (time.process_time() - start) / seeds,
        "rms_error": rms_error([each.probability for each in found], problem.exact),
        "held": sum(np.abs(each.bounds / exact - 1).max() <= each.error for each in found),
        "estimates": seeds,
    }


def table(quick: bool) -> pd.DataFrame:
    """Return a row for each problem."""
    ot.Log.Show(ot.Log.NONE)
    rows = {}
    for name, problem in (EARLY | FRESH).items():
        rows[name] = ours(problem, QUICK_SEEDS if quick else SEEDS)
        if problem.lower is None:
            rows[name] |= {
                "subset": subset_simulation(problem),
                "form": form_with_sampling(problem),
            }
        print(name, *(f"{key} {x:.4g}" for key, x in rows[name].items()), sep=", ", file=sys.stderr)
    return pd.DataFrame(rows).T


def summary(found: pd.DataFrame) -> list[dict[str, str]]:
    """Return the rows of ``docs/benchmarks.md``."""
    peers = {
        "the better reliable peer": found[["subset", "form"]].min(axis=1),
        "subset simulation": found["subset"],
        "FORM with importance sampling": found["form"],
    }
    peers["the better reliable peer, among the fresh ones,"] = peers[
        "the better reliable peer"
    ].where(found.index.isin(FRESH))
    rows = [
        {
            "job": f"Runs for a failure probability, geometric mean of {len(part)} {kind}",
            "ours": f"{stats.gmean(part.runs):,.0f}, in {stats.gmean(part.seconds):.1f} s; the "
            f"stated error held in {part.held.sum():.0f} of {part.estimates.sum():.0f}",
        }
        for kind, part in {"problems": found, "fresh problems": found.loc[list(FRESH)]}.items()
    ]
    for name, runs in peers.items():
        solved = runs.notna()
        own, theirs = stats.gmean(found.runs[solved]), stats.gmean(runs[solved])
        rows.append(
            {
                "job": f"The {solved.sum()} of them that {name} solves",
                "ours": f"{own:,.0f}",
                "peers": f"OpenTURNS {theirs:,.0f}",
                "ratio": f"{theirs / own:.1f}×",
            }
        )
    return rows


def measure(quick: bool = False) -> list[dict[str, str]]:
    """Measure the runs beside the peers'."""
    return summary(keep(table(quick), "reliability"))


if __name__ == "__main__":
    print(*measure("--quick" in sys.argv), sep="\n")
