"""Profile likelihoods, against Student's intervals and a profile of the closed form."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import optimize, special, stats

import hybriduq as hq

BOX_BOD = pd.DataFrame({"t": [1, 2, 3, 5, 7, 10], "y": [109, 149, 149, 191, 213, 224]})
TIMES = np.linspace(0.5, 8, 16)


def demand(t, y, p):
    return {"y": p["k"] * (p["top"] - y["y"])}


def decay(sd=0.02):
    noise = sd * np.random.default_rng(0).standard_normal(len(TIMES))
    return pd.DataFrame({"t": TIMES, "A": np.exp(-0.3 * TIMES) + noise})


@pytest.mark.parametrize("sigma", [None, 15.0])
def test_a_lopsided_interval_matches_the_closed_form(sigma, tmp_path):
    model = hq.HybridODE(demand, {"y": 0}, {"k": 1, "top": 100}, estimate=["k", "top"])
    hq.save(model.fit(BOX_BOD, sigma=sigma), tmp_path / "model")
    profile = hq.load(tmp_path / "model", rhs=demand).profile("k", level=0.9)

    def sse(k):
        shape = 1 - np.exp(-k * BOX_BOD[["t"]].to_numpy())
        return np.linalg.lstsq(shape, BOX_BOD["y"])[1][0]

    k = model.parameters_["k"]
    variance = sigma**2 if sigma else sse(k) / 4
    limit = sse(k) + variance * (stats.chi2(1) if sigma else stats.f(1, 4)).ppf(0.9)
    expected = [optimize.brentq(lambda k: sse(k) - limit, k, far) for far in (0.01, 10)]
    assert profile.interval == pytest.approx(expected, rel=1e-3)

    table = profile.to_frame()
    assert list(table) == ["k", "delta_chi2", "top"]
    exact = (table["k"].map(sse) - sse(k)) / variance
    np.testing.assert_allclose(table["delta_chi2"], exact, atol=5e-3)
    ax = profile.plot(Figure().subplots())
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), table["k"])


def test_a_linear_model_gives_students_interval_with_the_corrected_error():
    times = np.linspace(0, 10, 60)
    drifting = pd.DataFrame({"t": times, "V": 3 + 0.02 * times + 0.3 * np.sin(2 * times)})
    model = hq.HybridODE(lambda t, y, p: {"V": p["F"]}, {"V": 1}, {"F": 1}, estimate=["F", "V"])
    model.fit(drifting)
    assert "autocorrelated" in repr(model)
    for name, row in model.summary().iterrows():  # that of F crosses zero
        expected = stats.t(58, row["estimate"], row["standard error"]).interval(0.95)
        assert model.profile(name).interval == pytest.approx(expected, rel=1e-3)


def test_an_end_that_the_data_do_not_set_is_open():
    def rhs(t, y, p):
        return {"A": -p["a"] * p["b"] * y["A"]}

    model = hq.HybridODE(rhs, {"A": 1}, {"a": 1, "b": 1}, estimate=["a", "b"], positive=["a"])
    assert model.fit(decay()).profile("a").interval == (0, np.inf)
    with pytest.raises(ValueError, match=r"not estimated.*\['a', 'b'\]"):
        model.profile("A")


def test_an_estimate_that_ran_to_infinity_still_has_a_lower_end():
    def rhs(t, y, p):
        return {"A": -p["V"] * y["A"] / (p["K"] + y["A"])}

    def sse(K):  # the integrated law is K ln A + A = 1 - V t
        def residuals(rate):
            return K * special.wrightomega((1 - rate * K * TIMES) / K - np.log(K)) - table["A"]

        return 2 * optimize.least_squares(residuals, 0.3).cost

    table = decay().assign(A=lambda table: table["A"] + 0.01 * (TIMES - 3))  # slower at the end
    model = hq.HybridODE(rhs, {"A": 1}, {"V": 1, "K": 1}, estimate=["V", "K"], positive=["V", "K"])
    profile = model.fit(table, sigma=0.02).profile("K")
    lower, upper = profile.interval
    assert model.parameters_["K"] > 1e3
    assert upper == np.inf
    assert (sse(lower) - model.sse_) / 0.02**2 == pytest.approx(3.84, abs=0.02)


def test_a_bound_ends_the_interval():
    model = hq.HybridODE(
        demand, {"y": 0}, {"k": 0.1, "top": 100}, estimate=["k", "top"], bounds={"k": (0, 0.5)}
    )
    lower, upper = model.fit(BOX_BOD).profile("k").interval
    assert 0.2 < lower < upper == 0.5


def test_a_hybrids_network_is_refitted_too():
    def rhs(t, y, p):
        return {"A": -p["k"] * y["A"]}

    model = hq.HybridODE(rhs, {"A": 1}, {"k": 0.2}, estimate=["k"], correct=["A"], hidden=(2,))
    lower, upper = model.fit(decay()).profile("k").interval
    assert lower < model.parameters_["k"] < upper
    assert upper - lower == pytest.approx(4.3 * model.standard_errors_["k"], rel=0.5)


def test_a_better_fit_on_the_way_becomes_the_centre():
    def rhs(t, y, p):  # the rate has a low maximum near x = -1, and reaches 0.3 only beyond x = 1
        x = p["x"]
        return {"A": -(0.295 + 0.002 * (x**3 - 3 * x) / 2) * y["A"]}

    worse, better = (
        hq.HybridODE(rhs, {"A": 1}, {"x": guess}, estimate=["x"]).fit(decay(), sigma=0.02)
        for guess in (-1.0, 3.0)
    )
    assert worse.parameters_["x"] < 0 < better.parameters_["x"]
    with pytest.warns(UserWarning, match="found a better fit"):
        profile = worse.profile("x", level=0.99)
    assert profile.estimate == pytest.approx(better.parameters_["x"], rel=1e-3)
    assert profile.interval == pytest.approx(better.profile("x", level=0.99).interval, rel=1e-2)


def test_an_end_where_the_model_fails_is_open():
    def rhs(t, y, p):
        return {"A": -(p["k"] + 0 * (0.32 - p["k"]) ** 0.5) * y["A"]}

    model = hq.HybridODE(rhs, {"A": 1}, {"k": 0.2}, estimate=["k"]).fit(decay(), sigma=0.1)
    with pytest.warns(UserWarning, match="left open"):
        lower, upper = model.profile("k").interval
    assert 0.2 < lower < 0.3 < upper == np.inf
