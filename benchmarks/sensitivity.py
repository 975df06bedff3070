"""Runs and time to an index error of 0.005, beside OpenTURNS, chaospy, SALib and scipy.

The index error is the largest absolute error of a first-order or total index, as a geometric mean
over three seeds. Each tool climbs a ladder of budgets until it meets the target, and the crossing
is interpolated. We run ``analyze(tol=0, max_runs=N)``. The chaos expansions get scrambled Sobol'
points and, at each budget, the degree that is best in hindsight: OpenTURNS with LARS and corrected
leave-one-out selection, chaospy with its default least squares on at most 300 terms. A tool that
has not met the target at the top of its ladder (320 runs for the chaos peers, where LARS gets slow)
is credited with that budget.

The ten models of the first row played no part in tuning. GenzCornerPeak has two inputs: with more,
its peak is too rare for the sampled reference.

The trajectory is the 4-aminophenol model, four states at 50 times with 20% SD on six inputs. Its
time is CPU time at the budget that meets the target, first with the closed-form model, then with
the cost of one ``solve_ivp`` call added for each run. Our time includes the error estimate. The
chaos peers are timed at their best degree alone, with the indices read straight off their
coefficients. OpenTURNS fits the outputs one by one, so it gets one seed, every tenth output, and
ten times its time. Run by ``python -m benchmarks.sensitivity``.
"""

import math
import sys
import time
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import chaospy
import numpy as np
import openturns as ot
import pandas as pd
from benchmarks.details import keep
from benchmarks.models import Array, Model, index_error, published
from SALib.analyze import sobol as salib_analyze
from SALib.sample import sobol as salib_sample
from scipy import integrate, stats

import hybriduq as hq
from hybriduq.processes import aminophenol

TARGET = 0.005
SET_ASIDE: list[tuple[Any, ...]] = [
    *((name,) for name in ["Borehole", "WingWeight", "OTLCircuit", "Flood", "Sulfur"]),
    *((name,) for name in ["Friedman6D", "Moon3D", "Welch20D"]),
    ("GenzCornerPeak", 2),
    ("SobolLevitan", 6),
]
#: From a model, a budget, a seed and a degree to the first-order and total indices.
Tool = Callable[[Model, int, int, int], tuple[Array, Array]]


def ours(model: Model, runs: int, seed: int, _: int) -> tuple[Array, Array]:
    result = hq.analyze(model, model.inputs, tol=0, max_runs=runs, rng=seed, progress=False)
    return result.first_order, result.total_order


def _physical(model: Model, u: Array) -> Array:
    return np.array([marginal.ppf(row) for marginal, row in zip(model.marginals, u, strict=True)])


def _sobol_points(model: Model, runs: int, seed: int) -> Array:
    engine = stats.qmc.Sobol(len(model.marginals), rng=seed)
    return engine.random_base2(math.ceil(math.log2(runs)))[:runs].T


def _kind(marginal: Any) -> str:
    return getattr(getattr(marginal, "dist", None), "name", "truncated Gumbel")


def _openturns_law(law: Any) -> Any:
    match _kind(law):
        case "uniform":
            return ot.Uniform(*law.support())
        case "norm":
            return ot.Normal(law.mean(), law.std())
        case "lognorm":
            return ot.LogNormalMuSigma(law.mean(), law.std()).getDistribution()
        case "triang":
            return ot.Triangular(law.ppf(0), law.ppf(law.args[0]), law.ppf(1))
        case "truncnorm":  # its infinite end is given as a huge number
            return ot.TruncatedNormal(*law.args[2:], law.ppf(0), law.ppf(1 - 1e-15))
    mode, scale, low, high = law.parameters
    return ot.TruncatedDistribution(ot.Gumbel(scale, mode), ot.Interval(low, high))


@cache
def _openturns_basis(model: Model) -> tuple[Any, Any]:
    laws = [_openturns_law(marginal) for marginal in model.marginals]
    families = [ot.StandardDistributionPolynomialFactory(law) for law in laws]
    return ot.JointDistribution(laws), ot.OrthogonalProductPolynomialFactory(families)


def openturns(model: Model, runs: int, seed: int, degree: int) -> tuple[Array, Array]:
    x = _physical(model, _sobol_points(model, runs, seed))
    degrees, coefficients, _ = openturns_expansion(model, x, model.function(x), degree)
    return shares_of_terms(degrees, coefficients)


def openturns_expansion(
    model: Model, x: Array, y: Array, degree: int, select: bool = True
) -> tuple[Array, Array, Any]:
    """Return the terms' degrees and coefficients, and the fit. LARS may ``select`` the terms."""
    joint, basis = _openturns_basis(model)
    size = basis.getEnumerateFunction().getBasisSizeFromTotalDegree(degree)
    lars = ot.LeastSquaresMetaModelSelectionFactory(ot.LARS(), ot.CorrectedLeaveOneOut())
    solver = ot.LeastSquaresStrategy(lars) if select else ot.LeastSquaresStrategy()
    strategies = ot.FixedStrategy(basis, size), solver
    algorithm = ot.FunctionalChaosAlgorithm(x.T, y.reshape(len(y), -1), joint, *strategies)
    algorithm.run()
    fit = algorithm.getResult()
    degrees = np.array([basis.getEnumerateFunction()(i) for i in fit.getIndices()])
    return degrees, np.array(fit.getCoefficients()).reshape(-1, *y.shape[1:]), fit


def shares_of_terms(degrees: Array, coefficients: Array) -> tuple[Array, Array]:
    """Read the indices off an orthonormal expansion, faster than either peer's own routine."""
    active, energy = (degrees > 0).T, coefficients**2
    variance = np.maximum(active.any(axis=0) @ energy, 1e-300)  # LARS may keep only the constant
    return (active & (active.sum(axis=0) == 1)) @ energy / variance, active @ energy / variance


@cache
def _chaospy_basis(model: Model, degree: int) -> tuple[Any, Any, Array]:
    """Return the standard inputs, their polynomials and these polynomials' degrees."""
    bounded = [
        _kind(marginal) not in ("norm", "lognorm", "truncnorm") for marginal in model.marginals
    ]
    germ = chaospy.J(*(chaospy.Uniform(-1, 1) if b else chaospy.Normal() for b in bounded))
    expansion = chaospy.generate_expansion(degree, germ, normed=True)
    return germ, expansion, chaospy.lead_exponent(expansion, graded=True)


def chaos(model: Model, runs: int, seed: int, degree: int) -> tuple[Array, Array]:
    germ, expansion, degrees = _chaospy_basis(model, degree)
    u = _sobol_points(model, runs, seed)
    y = model.function(_physical(model, u))
    return shares_of_terms(degrees, chaospy.fit_regression(expansion, germ.inv(u), y, retall=1)[1])


def scipy_sobol(model: Model, runs: int, seed: int, _: int) -> tuple[Array, Array]:
    rows = runs // (len(model.marginals) + 2)
    found = stats.sobol_indices(
        func=lambda x: model.function(x).T, n=rows, dists=model.marginals, rng=seed
    )
    return found.first_order.T, found.total_order.T


def salib(model: Model, runs: int, seed: int, _: int) -> tuple[Array, Array]:
    d = len(model.marginals)
    problem = {"num_vars": d, "names": list(model.inputs), "bounds": [[0, 1]] * d}
    options = {"calc_second_order": False, "seed": seed + 1}
    y = model.function(_physical(model, salib_sample.sample(problem, runs // (d + 2), **options).T))
    found = [
        salib_analyze.analyze(problem, column, num_resamples=2, **options)
        for column in y.reshape(len(y), -1).T
    ]
    first, total = (
        np.array([one[key] for one in found]).T.reshape(d, *y.shape[1:]) for key in ("S1", "ST")
    )
    return first, total


TOOLS: dict[str, Tool] = {
    "ours": ours,
    "OpenTURNS": openturns,
    "chaospy": chaos,
    "SALib": salib,
    "scipy": scipy_sobol,
}


def climb(
    tool: Tool, model: Model, reference: dict[str, Array], seeds: int = 3
) -> tuple[float, float]:
    """Return the runs at which a tool meets the target, and its CPU seconds at that rung."""
    d, sampler = len(model.marginals), tool in (salib, scipy_sobol)
    top = 2**19 if sampler else 2000 if tool is ours else 320
    runs, degree, last = (d + 2) * 256 if sampler else d + 6, 2, None

    def attempt(degree: int) -> tuple[float, int, float]:
        terms = math.comb(d + degree, d)
        if (tool is chaos and terms > min(runs, 300)) or (tool is openturns and terms > 2000):
            return np.inf, degree, 0.0
        start = time.process_time()
        errors = [index_error(*tool(model, runs, seed, degree), reference) for seed in range(seeds)]
        seconds = (time.process_time() - start) / seeds
        return stats.gmean(np.nan_to_num(errors, nan=1).clip(1e-5)), degree, seconds

    while True:
        best = attempt(degree)
        # The best degree only rises with the budget.
        while tool in (openturns, chaos) and (higher := attempt(best[1] + 1))[0] < best[0]:
            best = higher
        error, degree, seconds = min(best[0], 1), *best[1:]
        if error <= TARGET and last:
            slope = np.log(runs / last[0]) / np.log(last[1] / error)
            return last[0] * (last[1] / TARGET) ** slope, seconds
        if error <= TARGET or runs >= top:
            return runs, seconds
        last = runs, error
        runs = runs * 2 if sampler else min(int(runs * (1.8 if error > 0.02 else 1.35)), top)


def runs_table(quick: bool) -> pd.DataFrame:
    """Return the runs that each tool needs on each model."""
    rows = {}
    for name, *dimension in SET_ASIDE[: 2 if quick else None]:
        model = published(name, *dimension)
        reference = model.reference(16)
        rows[name] = {key: climb(tool, model, reference)[0] for key, tool in TOOLS.items()}
    return pd.DataFrame(rows).T


def trajectory_table(quick: bool) -> pd.DataFrame:
    """Return each tool's runs and seconds on the trajectory."""
    times, names = np.linspace(0.2, 10, 5 if quick else 50), list(aminophenol.INTERVALS)
    response, nominal = (
        aminophenol.response(times),
        {**aminophenol.PARAMETERS, **aminophenol.INITIAL},
    )
    model = Model(
        lambda x: np.hstack(list(response(**dict(zip(names, x, strict=True))).values())),
        [hq.lognormal(nominal[name], 0.2 * nominal[name]) for name in names],
    )
    reference = model.reference(15)
    thin = Model(lambda x: model.function(x)[:, 9::10], model.marginals)
    runs, seconds = climb(openturns, thin, thin.reference(15), seeds=1)
    rows = {
        key: (runs, 10 * seconds) if tool is openturns else climb(tool, model, reference)
        for key, tool in TOOLS.items()
    }
    table = pd.DataFrame(rows, index=["runs", "closed form"]).T

    def slopes(t: float, y: Array) -> list[float]:
        state = dict(zip(aminophenol.INITIAL, y, strict=True))
        return list(aminophenol.rhs(t, state, nominal).values())

    start = time.process_time()
    for _ in range(20):
        integrate.solve_ivp(slopes, (0, 10), [1, 0, 0, 0], t_eval=times, rtol=1e-6, atol=1e-9)
    return table.assign(
        solve_ivp=table["closed form"] + table.runs * (time.process_time() - start) / 20
    )


def summary(runs: pd.DataFrame, trajectory: pd.DataFrame) -> list[dict[str, str]]:
    """Return the rows of the benchmark table."""

    def row(job: str, values: pd.Series, form: str, ratio: float) -> dict[str, str]:
        peers = ", ".join(f"{key} {form.format(v)}" for key, v in values.drop("ours").items())
        return {
            "job": job,
            "ours": form.format(values["ours"]),
            "peers": peers,
            "ratio": f"{ratio:.1f}×",
        }

    means, best = runs.apply(stats.gmean), stats.gmean(runs.drop(columns="ours").min(axis=1))
    job = f"Runs to an index error of {TARGET}, geometric mean of {len(runs)} models"
    rows = [
        row(job, means, "{:,.0f}", best / means["ours"]),
        row(
            "The same, against sampling",
            means[["ours", "scipy"]],
            "{:,.0f}",
            means["scipy"] / means["ours"],
        ),
    ]
    for kind in ("closed form", "solve_ivp"):
        seconds = trajectory[kind]
        ratio = seconds.drop("ours").min() / seconds["ours"]
        rows.append(row(f"Time for a 200-output trajectory, {kind}", seconds, "{:.2f} s", ratio))
    return rows


def tables(quick: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Measure both jobs, with the peers' own warnings silenced."""
    ot.Log.Show(ot.Log.NONE)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="numpoly|chaospy|SALib")
        return runs_table(quick), trajectory_table(quick)


def measure(quick: bool = False) -> list[dict[str, str]]:
    """Measure runs and time beside the peers."""
    runs, trajectory = tables(quick)
    return summary(keep(runs, "sensitivity"), keep(trajectory, "trajectory"))


if __name__ == "__main__":
    measured = tables("--quick" in sys.argv)
    print(measured[0].round().to_string(), measured[1].round(2), *summary(*measured), sep="\n")
