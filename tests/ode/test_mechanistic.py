"""Fits without a network, against certified values and closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit

import hybriduq as hq
from hybriduq.compendium import datasets

# Fuguitt and Hawkins (1947), as analysed by Box, Hunter, MacGregor and Erjavec (1973).
PINENE = pd.DataFrame(
    {
        "t": [1230, 3060, 4920, 7800, 10680, 15030, 22620, 36420],
        "y1": [88.35, 76.4, 65.1, 50.4, 37.5, 25.9, 14.0, 4.5],
        "y2": [7.3, 15.6, 23.1, 32.9, 42.7, 49.1, 57.4, 63.1],
        "y3": [2.3, 4.5, 5.3, 6.0, 6.0, 5.9, 5.1, 3.8],
        "y4": [0.4, 0.7, 1.1, 1.5, 1.9, 2.2, 2.6, 2.9],
        "y5": [1.75, 2.8, 5.8, 9.3, 12.0, 17.0, 21.0, 25.7],
    }
)
BOX_BOD = pd.DataFrame({"t": [1, 2, 3, 5, 7, 10], "y": [109, 149, 149, 191, 213, 224]})
TIMES = np.linspace(0.25, 6, 24)


def decay(t, y, p):
    rate = p["k"] * y["A"]
    return {"A": -rate, "B": rate}


def noisy_decay(seed, start=1.0, sd=0.01, k=0.5):
    noise = sd * np.random.default_rng(seed).standard_normal(len(TIMES))
    return pd.DataFrame({"t": TIMES, "A": start * np.exp(-k * TIMES) + noise})


@pytest.mark.parametrize("start", [1e-4, 0, 1e-8, 1e-2])
def test_alpha_pinene(start):
    def rhs(t, y, p):
        to_2, to_3, to_4 = p["k1"] * y["y1"], p["k2"] * y["y1"], p["k3"] * y["y3"]
        to_5 = p["k4"] * y["y3"] - p["k5"] * y["y5"]
        return {"y1": -to_2 - to_3, "y2": to_2, "y3": to_3 - to_4 - to_5, "y4": to_4, "y5": to_5}

    guess = {f"k{i}": start for i in range(1, 6)}
    initial = {"y1": 100, "y2": 0, "y3": 0, "y4": 0, "y5": 0}
    model = hq.HybridODE(rhs, initial, guess, estimate=list(guess)).fit(PINENE)
    assert model.sse_ == pytest.approx(19.872, abs=5e-4)
    published = np.array([5.926, 2.963, 2.047, 27.45, 3.998]) * 1e-5
    np.testing.assert_allclose(list(model.parameters_.values()), published, rtol=5e-4)


@pytest.mark.parametrize("start", [(1, 1), (100, 0.75), (0, 0), (1e4, 300)])
def test_box_bod(start):
    guess = dict(zip(["b1", "b2"], start, strict=True))
    model = hq.HybridODE(
        lambda t, y, p: {"y": p["b2"] * (p["b1"] - y["y"])}, {"y": 0}, guess, estimate=list(guess)
    ).fit(BOX_BOD)
    assert model.parameters_ == pytest.approx({"b1": 213.80940889, "b2": 0.54723748542}, rel=5e-5)
    assert model.standard_errors_ == pytest.approx(
        {"b1": 12.354515176, "b2": 0.10455993237}, rel=1e-4
    )
    assert not model.unidentified_


def test_each_experiment_gets_its_own_initial_value():
    tables = [noisy_decay(1, 1.0), noisy_decay(2, 3.0)]
    tables[1].loc[::3, "A"] = np.nan
    model = hq.HybridODE(decay, {"A": 2, "B": 0}, {"k": 0.1}, estimate=["k", "A"])
    model.fit([tables[0].sample(frac=1, random_state=0), tables[1]])

    joined = pd.concat(tables, keys=[0, 1]).dropna()
    second = joined.index.get_level_values(0) == 1
    values, covariance = curve_fit(
        lambda t, a, b, k: np.where(second, b, a) * np.exp(-k * t), joined["t"], joined["A"]
    )
    errors = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(model.summary()["estimate"], values, rtol=1e-5)
    np.testing.assert_allclose(model.summary()["standard error"], errors, rtol=1e-3)
    np.testing.assert_allclose(model.correlation_, covariance / np.outer(errors, errors), atol=1e-3)
    np.testing.assert_allclose(
        model.predict(tables[1])["A"], values[1] * np.exp(-values[2] * TIMES), rtol=1e-4
    )


def test_known_noise_sets_the_standard_error_and_the_band():
    model = hq.HybridODE(decay, {"A": 1, "B": 0}, {"k": 1}, estimate=["k"])
    model.fit(noisy_decay(0), sigma={"A": 0.05})
    slope = TIMES * np.exp(-model.parameters_["k"] * TIMES)
    error = 0.05 / np.linalg.norm(slope)
    assert model.standard_errors_["k"] == pytest.approx(error, rel=1e-4)
    band = model.predict(TIMES, level=0.95, noise=True)
    np.testing.assert_allclose(
        band["A_upper"] - band["A"], 1.96 * np.hypot(slope * error, 0.05), rtol=1e-3
    )
    result = hq.analyze(model.response(TIMES), model.posterior(), method="pem")
    np.testing.assert_allclose(np.sqrt(result["B"].variance), slope * error, rtol=0.02)


def test_an_unweighted_fit_allows_for_columns_of_unequal_noise():
    table = noisy_decay(0, sd=0.05).assign(B=1 - noisy_decay(1, sd=0.001)["A"])
    model = hq.HybridODE(decay, {"A": 1, "B": 0}, {"k": 1}, estimate=["k"])
    unweighted = model.fit(table, sigma="equal").standard_errors_["k"]
    assert model.noise_["A"] == pytest.approx(0.05, rel=0.3)
    assert model.fit(table, sigma="estimate").standard_errors_["k"] < unweighted / 10


def test_bounds_hold_in_the_fit_and_in_the_posterior():
    model = hq.HybridODE(
        decay, {"A": 1, "B": 0}, {"k": 0.1}, estimate=["k"], bounds={"k": (0, 0.4)}
    )
    assert model.fit(noisy_decay(0)).parameters_["k"] == 0.4
    assert "At a bound" in model.identifiability_
    assert model.posterior()["k"].support()[1] == pytest.approx(0.4)


def test_a_product_and_an_unused_parameter_are_not_identifiable():
    guess = {"a": 1, "b": 2, "unused": 3}
    model = hq.HybridODE(
        lambda t, y, p: {"A": -p["a"] * p["b"] * y["A"]}, {"A": 2}, guess, estimate=[*guess, "A"]
    ).fit(noisy_decay(0))
    assert model.unidentified_ == ["a", "b", "unused"]
    assert model.standard_errors_["a"] == np.inf
    assert model.standard_errors_["A"] < 0.02
    assert "only 2 combinations" in model.identifiability_
    band = model.predict(TIMES, level=0.95)
    assert (band["A_upper"] - band["A_lower"]).max() < 0.05
    with pytest.raises(ValueError, match="cannot be identified"):
        model.posterior()


def test_arrhenius_constants_from_experiments_at_three_temperatures():
    def rhs(t, y, p):
        return {"A": -p["k0"] * (-p["E"] / (8.314 * p["T"])).exp() * y["A"]}

    tables = [
        noisy_decay(i, sd=0.01, k=1e10 * np.exp(-6e4 / 8.314 / T)).assign(T=T)
        for i, T in enumerate([290, 305, 320])
    ]
    model = hq.HybridODE(
        rhs, {"A": 1}, {"k0": 1e7, "E": 5e4}, estimate=["k0", "E"], inputs=["T"]
    ).fit(tables)
    assert abs(model.parameters_["E"] - 6e4) < 3 * model.standard_errors_["E"] < 3000
    assert model.correlation_.loc["k0", "E"] > 0.999
    response = model.response(tables[1][::6])
    band = model.predict(tables[1][::6], level=0.6827)
    result = hq.analyze(response, model.posterior(), method="qmc", tol=0.02)
    np.testing.assert_allclose(result["A"].sd, band["A_upper"] - band["A"], rtol=0.05)


def test_a_stiff_equilibrium_beside_a_slow_step():
    def rhs(t, y, p):
        fast, slow = 1e4 * y["A"] - p["back"] * y["B"], p["k"] * y["B"]
        return {"A": -fast, "B": fast - slow, "C": slow}

    initial, true = {"A": 1, "B": 0, "C": 0}, {"back": 5e3, "k": 1e-2}
    table = hq.HybridODE(rhs, initial, true).predict(np.linspace(0, 300, 16))
    model = hq.HybridODE(rhs, initial, {"back": 1e3, "k": 0.1}, estimate=list(true)).fit(table)
    assert model.parameters_ == pytest.approx(true, rel=1e-4)


@pytest.mark.parametrize(("A", "E"), [(1, 1), (1e10, 5e4), (1e13, 1e4)])
def test_an_arrhenius_law_and_its_order_are_found_from_any_guess(A, E):
    def outlet(T, log_A, E, n):
        return (1 + (n - 1) * np.exp(log_A - E / (8.314 * T)) * 20) ** (1 / (1 - n))

    def rhs(t, y, p):
        return {"c": -p["A"] * (-p["E"] / (8.314 * p["T"])).exp() * y["c"] ** p["n"]}

    T, true = np.linspace(335, 445, 8), [19.5, 7.2e4, 1.5]
    c = outlet(T, *true) + np.random.default_rng(3).normal(0, 0.01, len(T))
    guess = {"A": A, "E": E, "n": 1}
    model = hq.HybridODE(rhs, {"c": 1}, guess, estimate=list(guess), inputs=["T"], positive=["c"])
    model.fit(pd.DataFrame({"t": 20.0, "T": T, "c": c}), experiment="T")
    _, *expected = curve_fit(outlet, T, c, true)[0]
    assert [model.parameters_["E"], model.parameters_["n"]] == pytest.approx(expected, rel=1e-3)
    assert model.converged_


@pytest.mark.parametrize("guess", [-2.0, -1e-6])
def test_a_guess_may_have_the_wrong_sign(guess):
    model = hq.HybridODE(decay, {"A": 1, "B": 0}, {"k": guess}, estimate=["k"])
    assert model.fit(noisy_decay(0, sd=0)).parameters_["k"] == pytest.approx(0.5, rel=1e-5)


def test_a_constant_that_collapses_on_the_way_is_recovered():
    def rhs(t, y, p):
        growth = p["mu"] * y["S"] / (p["K"] + y["S"]) * y["X"]
        return {"X": growth - p["kd"] * y["X"], "S": -growth / p["Y"]}

    initial, true = {"X": 0.1, "S": 10}, {"mu": 0.5, "K": 1.0, "Y": 0.5, "kd": 0.03}
    table = hq.HybridODE(rhs, initial, true).predict(np.linspace(0, 24, 17))
    guess = {"mu": 3.9, "K": 0.52, "Y": 1.9, "kd": 0.046}
    model = hq.HybridODE(rhs, initial, guess, estimate=list(true), positive=["S"]).fit(table)
    assert model.parameters_ == pytest.approx(true, rel=1e-3)


@pytest.mark.parametrize("optimizer", ["lm", "adam"])
def test_a_fit_that_is_cut_off_says_so(optimizer):
    model = hq.HybridODE(decay, {"A": 1, "B": 0}, {"k": 0.01}, estimate=["k"])
    assert not model.fit(noisy_decay(0), optimizer=optimizer, max_iter=1).converged_
    assert "not converged" in repr(model)


@pytest.mark.parametrize("max_iter", [None, 1000])
def test_an_oscillator_escapes_its_false_minima(max_iter):
    def rhs(t, y, p):
        return {"x": y["v"], "v": -p["w2"] * y["x"]}

    times = np.linspace(0, 20, 101)
    model = hq.HybridODE(rhs, {"x": 1, "v": 0}, {"w2": 1}, estimate=["w2"])
    table = pd.DataFrame({"t": times, "x": np.cos(2 * times), "v": -2 * np.sin(2 * times)})
    model.fit(table, max_iter=max_iter)
    assert model.parameters_["w2"] == pytest.approx(4, rel=1e-5)


def test_predators_and_prey_are_fitted_through_trials_that_fail():
    def rhs(t, y, p):
        meetings = y["x"] * y["z"]
        return {"x": p["a"] * y["x"] - p["b"] * meetings, "z": p["c"] * meetings - p["d"] * y["z"]}

    initial, true = {"x": 2, "z": 1}, {"a": 1.1, "b": 0.6, "c": 0.4, "d": 0.9}
    table = hq.HybridODE(rhs, initial, true).predict(np.linspace(0, 20, 50))
    guess = {"a": 2.2, "b": 0.3, "c": 0.2, "d": 1.8}
    model = hq.HybridODE(rhs, initial, guess, estimate=list(true)).fit(table)
    assert model.parameters_ == pytest.approx(true, rel=1e-4)


def test_a_start_that_blows_up_is_recovered():
    model = hq.HybridODE(
        lambda t, y, p: {"y": p["k"] * y["y"] ** 2}, {"y": 1}, {"k": 20}, estimate=["k"]
    )
    model.fit(pd.DataFrame({"t": TIMES, "y": 1 / (1 - 0.1 * TIMES)}))
    assert model.parameters_["k"] == pytest.approx(0.1, rel=1e-5)


@pytest.mark.parametrize("sensor_size", [1, 1e-3])  # a tiny sensor leaves CpH nearly level
def test_the_temperature_lab_has_three_identifiable_combinations(sensor_size):
    if (path := datasets.locate("tclab_sine_test_5min_period.csv")) is None:
        pytest.skip("needs the measured data")

    def rhs(t, y, p):
        passed = p["Ub"] * (y["TH"] - y["T1"])
        kept = p["Ua"] * (22.2 - y["TH"]) - passed + 0.032 * p["Q1"]
        return {"TH": kept / p["CpH"], "T1": passed / p["CpS"]}

    guess = {"Ua": 0.05, "Ub": 0.02 * sensor_size, "CpH": 5, "CpS": sensor_size}
    model = hq.HybridODE(rhs, {"TH": 22.2, "T1": 22.2}, guess, estimate=list(guess), inputs=["Q1"])
    model.fit(hq.read_table(path), time="Time")
    assert model.parameters_["Ua"] == pytest.approx(0.0417, abs=1e-4)
    assert model.rmse_["T1"] < 0.27
    assert model.unidentified_ == ["Ub", "CpH", "CpS"]


@pytest.mark.parametrize(
    ("switched", "true"),
    [(lambda t, y, p: t > p["at"], 2.6), (lambda t, y, p: y["A"] < p["at"], 1.24)],
)
def test_a_lag_time_or_a_threshold_can_be_estimated(switched, true):
    def rhs(t, y, p):
        return {"A": -p["k"] * (1 + 2 * switched(t, y, p))}

    def exact(t, k, at):
        lag = at if true == 2.6 else (1.5 - at) / k
        return 1.5 - k * t - 2 * k * (t - lag).clip(min=0)

    measured = exact(TIMES, 0.1, true) + np.random.default_rng(0).normal(0, 0.01, len(TIMES))
    model = hq.HybridODE(rhs, {"A": 1.5}, {"k": 0.15, "at": 1.0}, estimate=["k", "at"])
    table = model.fit(pd.DataFrame({"t": TIMES, "A": measured})).summary()
    # Each row that the switch passes puts a corner into the misfit, so compare the nearest optimum.
    values, covariance = curve_fit(exact, TIMES, measured, table["estimate"])
    np.testing.assert_allclose(table["estimate"], [0.1, true], rtol=0.05)
    np.testing.assert_allclose(table["estimate"], values, rtol=2e-3)
    np.testing.assert_allclose(table["standard error"], np.sqrt(np.diag(covariance)), rtol=0.02)
