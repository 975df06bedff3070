"""`HybridODE.formulas`, on data from closed forms and from SciPy's solver."""

import json
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import hybriduq as hq
from hybriduq.hybrid.ode.definition.formula import Law

TIMES = np.linspace(0, 8, 13)
SMALL = {"hidden": [4]}


def simulate(derivatives, starts, noise, seed=0):
    """Return a noisy table for each start, whose keys name the states."""
    rng, tables = np.random.default_rng(seed), []
    for start in starts:
        exact = solve_ivp(derivatives, (0, 8), [*start.values()], t_eval=TIMES, rtol=1e-9).y.T
        table = pd.DataFrame(exact + rng.normal(0, noise, exact.shape), columns=[*start])
        tables.append(table.assign(t=TIMES))
    return tables


def value(formula, **features):
    return float(sympy.sympify(formula).subs({sympy.Symbol(n): v for n, v in features.items()}))


def culture(t, y, p):
    return {"X": p["mu"] * y["X"], "S": -p["mu"] * y["X"] / p["Y"]}


def monod(t, y):
    growth = 0.7 * y[1] / (2 + y[1]) * y[0]
    return [growth, -2 * growth]


STARTS = [{"X": 0.5, "S": level} for level in (3.0, 8.0, 15.0)]


@pytest.fixture(scope="module")
def runs():
    return simulate(monod, STARTS, noise=0.01)


def growing(**changes):
    options = {"estimate": ["Y"], "learn": ["mu"], "features": ["S"], "positive": ["S", "mu"]}
    return hq.HybridODE(culture, STARTS[0], {"Y": 0.4}, **SMALL | options | changes)


@pytest.fixture(scope="module")
def hybrid(runs):
    return growing().fit(runs, initial=STARTS, sigma=0.01, max_iter=15)


@pytest.fixture(scope="module")
def table(hybrid):
    return hybrid.formulas("mu")


def test_monod_is_found_and_holds_far_beyond_the_data(table):
    assert table["score"].is_monotonic_increasing
    assert table["constants"][0] == 2
    for level in (0.1, 2.0, 500.0):
        assert value(table["formula"][0], S=level) == pytest.approx(0.7 * level / (2 + level), 0.03)


def test_the_model_is_the_fit_that_the_law_would_get_by_hand(table, runs):
    def by_hand(t, y, p):
        return culture(t, y, p | {"mu": p["mu_k"] * y["S"] / (p["mu_K_S"] + y["S"])})

    guesses = {"Y": 0.4, "mu_k": 0.5, "mu_K_S": 1.0}
    expected = hq.HybridODE(by_hand, STARTS[0], guesses, estimate=[*guesses], positive=["S"])
    expected.fit(runs, initial=STARTS, sigma=0.01)
    model = table["model"][0]
    assert model.parameters_ == pytest.approx(expected.parameters_, rel=1e-3)
    assert model.standard_errors_ == pytest.approx(expected.standard_errors_, rel=0.02)
    assert model.noise_ == {"X": 0.01, "S": 0.01}
    bands = [each.predict(TIMES, level=0.95, noise=True) for each in (model, expected)]
    np.testing.assert_allclose(*bands, atol=1e-3)
    assert "mu = mu_k*S/(mu_K_S + S)" in repr(model)


def test_each_formula_is_the_one_that_its_model_uses(table):
    for row in table.itertuples():
        early = row.model.learned([0.0, 1.0, 2.0])
        expected = [value(row.formula, S=level) for level in early["S"]]
        np.testing.assert_allclose(early["mu"], expected, rtol=1e-4)


def test_the_hybrid_keeps_its_network(hybrid, table):
    assert hybrid.n_weights_ > 0 == table["model"][0].n_weights_
    assert list(hybrid.parameters_) == ["Y"]


def test_a_law_can_be_analysed_and_fitted_again(table, runs):
    model = pickle.loads(pickle.dumps(table))["model"][0]
    outputs = model.response(TIMES)(mu_k=[model.parameters_["mu_k"], 0.0])
    np.testing.assert_allclose(outputs["X"][0], model.predict(TIMES)["X"], rtol=1e-3)
    np.testing.assert_allclose(outputs["X"][1], 0.5)
    assert set(model.posterior()) == {"Y", "mu_k", "mu_K_S"}
    model.fit(runs[1:], initial=STARTS[1:])
    assert model.parameters_["mu_K_S"] == pytest.approx(2, rel=0.1)


def test_a_saved_law_predicts_alike_and_may_hold_only_arithmetic(table, tmp_path):
    model, path = table["model"][0], tmp_path / "law.model"
    hq.save(model, path)
    loaded = hq.load(path, rhs=culture)
    pd.testing.assert_frame_equal(*(each.predict(TIMES, level=0.9) for each in (model, loaded)))

    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    contents = json.loads(members["model.json"])
    contents["record"]["settings"]["laws"][0]["template"] = "print({x})"
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"model.json": json.dumps(contents)}).items():
            archive.writestr(name, data)
    with pytest.raises(ValueError, match="is not a formula"):
        hq.load(path, rhs=culture)


def first_order(t, y, p):
    return {"A": -p["k"] * y["A"]}


def test_a_narrow_range_of_kelvin_gives_arrhenius_but_does_not_prove_it():
    rng, tables = np.random.default_rng(0), []
    for kelvin in (330.0, 333.0, 336.0, 339.0):
        exact = np.exp(-0.3 * np.exp(6000 * (1 / 335 - 1 / kelvin)) * TIMES)
        # Errors of alternating sign leave the rate constants almost exact, whatever the draw.
        errors = 0.01 * (-1) ** np.arange(len(TIMES)) + rng.normal(0, 1e-4, len(TIMES))
        tables.append(pd.DataFrame({"t": TIMES, "T": kelvin, "A": exact + errors}))
    model = hq.HybridODE(first_order, {"A": 1.0}, inputs=["T"], learn=["k"], **SMALL)
    table = model.fit(tables, max_iter=10).formulas("k")

    hot, cold = (value(table["formula"][0], T=kelvin) for kelvin in (400, 300))
    assert np.log(hot / cold) / (1 / 300 - 1 / 400) == pytest.approx(6000, rel=0.03)
    assert table["remark"][0] == table["remark"][1] == "the data cannot tell these apart"


@pytest.fixture(scope="module")
def weakly_inhibited():
    """The laws for data that hardly show an inhibition, and the truth at five times their range."""

    def haldane(t, y, p):
        return {"A": -0.8 * y["A"] / (1.5 + y["A"] + y["A"] ** 2 / 60)}

    plant, starts = hq.HybridODE(haldane, {"A": 20.0}), [{"A": a} for a in (4.0, 3.0, 2.0, 1.0)]
    exact = [plant.predict(TIMES, initial=start) for start in starts]
    tables = [run.assign(A=run["A"] + 0.02 * (-1) ** np.arange(len(TIMES))) for run in exact]
    model = hq.HybridODE(consumed, starts[0], learn=["r"], positive=["A", "r"], **SMALL)
    model.fit(tables, initial=starts, sigma=0.03, max_iter=6)
    return model.formulas("r"), plant.predict([10.0])["A"][0], (tables, starts)


def consumed(t, y, p):
    return {"A": -p["r"]}


def test_a_larger_law_that_fits_as_well_is_not_ruled_out(weakly_inhibited):
    table, _, _ = weakly_inhibited
    assert table["constants"][0] == 2
    [remark] = table["remark"][table["formula"].str.contains("A**2/", regex=False)]
    assert remark == "fits too, with more constants"


def test_a_band_allows_for_the_rival_laws_until_one_is_chosen(weakly_inhibited, tmp_path):
    table, truth, (tables, starts) = weakly_inhibited
    hq.save(table["model"][0], tmp_path / "law.model")
    leader = hq.load(tmp_path / "law.model", rhs=consumed)
    far = {"data": [10.0], "initial": {"A": 20.0}, "level": 0.95}
    among_rivals = leader.predict(**far)
    pd.testing.assert_frame_equal(among_rivals, table["model"][0].predict(**far))
    assert among_rivals["A_lower"][0] < truth < among_rivals["A_upper"][0]

    chosen = leader.fit(tables, initial=starts, sigma=0.03).predict(**far)
    assert chosen["A"][0] == pytest.approx(among_rivals["A"][0], rel=1e-3)
    assert chosen["A_upper"][0] < truth


def test_a_warning_says_when_no_formula_matches_the_network():
    def wavy(t, y):
        return -0.4 * (1 + 0.8 * np.sin(2.2 * t)) * y

    starts = [{"A": level} for level in (1.0, 2.0, 3.0)]
    model = hq.HybridODE(first_order, starts[0], learn=["k"], features=["t"], hidden=[10])
    model.fit(simulate(wavy, starts, noise=0.002), initial=starts, max_iter=25)
    with pytest.warns(UserWarning, match="as well as the network"):
        table = model.formulas("k")
    assert (table["remark"] == "worse than the network").all()
    assert (table["misfit"] > 1).all()


def test_a_parameter_that_varies_between_runs_keeps_its_spread_in_a_flat_valley():
    def converting(t, y, p):  # shrinking both Y and the scale would do the work of any spread
        return {"A": -p["r"], "B": p["Y"] / p["scale"] * p["r"]}

    yields, starts = (0.7, 0.9, 1.1), [{"A": level, "B": 0.0} for level in (1.0, 3.0, 2.0)]
    tables = [
        simulate(lambda t, y, Y=Y: 0.3 * y[0] ** 2 * np.array([-1, Y]), [start], 0.005, seed)[0]
        for seed, (Y, start) in enumerate(zip(yields, starts, strict=True))
    ]
    options = {"estimate": ["Y", "scale"], "varies": ["Y"], "learn": ["r"], "features": ["A"]}
    model = hq.HybridODE(converting, starts[0], {"Y": 1.0, "scale": 1.0}, **options | SMALL)
    best = model.fit(tables, initial=starts, max_iter=12).formulas("r").iloc[0]
    assert value(best["formula"], A=2.0) == pytest.approx(1.2, rel=0.05)
    scale = best["model"].parameters_["scale"]
    np.testing.assert_allclose(best["model"].run_values_["Y"] / scale, yields, rtol=0.02)
    assert best["model"].spread_["Y"] / scale == pytest.approx(0.2, rel=0.1)
    assert np.isfinite(best["model"].predict(TIMES, level=0.9)).all(axis=None)


def nothing_known(t, y, p):
    return {}


def test_reactions_become_laws_one_after_the_other(tmp_path):
    def series(t, y):
        first, second = 0.6 * y[0], 0.4 * y[1] ** 2
        return [-first, first - second, 2 * second]

    starts = [{"A": a, "B": b, "C": 0.0} for a, b in [(2.0, 0.0), (1.0, 1.5), (3.0, 0.5)]]
    reactions = [{"A": -1, "B": 1}, {"B": -1, "C": 2}]
    model = hq.HybridODE(
        nothing_known, starts[0], stoichiometry=reactions, features=["A", "B"], **SMALL
    )
    model.fit(simulate(series, starts, noise=0.005), initial=starts, max_iter=20)
    with pytest.raises(ValueError, match="sum of several reactions"):
        model.formulas("dB/dt")

    first = model.formulas("dA/dt", features=["A"]).iloc[0]
    assert value(first["formula"], A=2.0) == pytest.approx(-1.2, rel=0.03)
    hq.save(first["model"], tmp_path / "half.model")
    half = hq.load(tmp_path / "half.model", rhs=nothing_known)
    assert half.structure.correct == ("B", "C")
    pd.testing.assert_frame_equal(*(m.predict(TIMES, level=0.9) for m in (half, first["model"])))

    second = half.formulas("C", features=["B"]).iloc[0]
    assert value(second["formula"], B=1.2) == pytest.approx(0.8 * 1.2**2, rel=0.03)
    path = second["model"].learned(TIMES)
    np.testing.assert_allclose(path["A"] + path["B"] + path["C"] / 2, 2.0, rtol=1e-6)
    np.testing.assert_allclose(path["dA/dt"] + path["dB/dt"] + path["dC/dt"] / 2, 0, atol=1e-12)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    name=st.sampled_from([*"SEINOQC", "lambda", "gamma", "pi", "exp", "4-AP", "c A", "µ'"]),
    constants=st.tuples(*[st.floats(-3, 3)] * 3),
)
def test_sympy_reads_a_formula_whatever_its_feature_is_called(name, constants):
    names = {"x": name, "k": "k", "n": "n", "c": "c"}
    law = Law("r", "{k}*{x}**{n}*exp(-{c}/{x}) + {c}", names, {})
    k, n, c = constants
    formula = law.text({"k": k, "n": n, "c": c})
    expected = k * 1.7**n * np.exp(-c / 1.7) + c
    assert value(formula, **{name: 1.7}) == pytest.approx(expected, abs=1e-3)


def test_bad_requests_name_their_cause(hybrid, table):
    with pytest.raises(ValueError, match=r"no term 'nu'. Its terms are \['mu'\]"):
        hybrid.formulas("nu")
    with pytest.raises(ValueError, match=r"features names \['P'\]"):
        hybrid.formulas("mu", features=["P"])
    with pytest.raises(ValueError, match="not fitted yet"):
        growing().formulas("mu")
    with pytest.raises(ValueError, match="has no network"):
        table["model"][0].formulas("mu")


def test_more_than_three_features_are_refused():
    table = pd.DataFrame({"t": TIMES, "A": np.exp(-TIMES / 2), "u": 1.0, "v": 2.0, "w": 3.0})
    model = hq.HybridODE(first_order, {"A": 1.0}, inputs=["u", "v", "w"], learn=["k"], **SMALL)
    model.fit(table, optimizer="adam", max_iter=1)
    with pytest.raises(ValueError, match=r"one to three features.*features=\['A', 'u'\]"):
        model.formulas("k")
    assert value(model.formulas("k", features=["u"])["formula"][0]) == pytest.approx(0.5, 1e-3)
