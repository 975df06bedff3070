"""The default hybrid on runs that it has not seen: its check of itself, its silence, its bands."""

import numpy as np
import pandas as pd
import pytest

import hybriduq as hq
from hybriduq.compendium import datasets

TIMES = np.linspace(0, 6, 13)
START = {"A": 1.0, "B": 0.0}
NOISE = 0.01


def first_order(t, y, p):
    rate = p["k"] * y["A"]
    return {"A": -rate, "B": rate}


def inhibited(t, y, p):
    return first_order(t, y, {"k": p["k"] / (1 + 4 * y["B"])})


def batches(rhs, constants, seed=0):
    """One noisy batch for each rate constant."""
    rng = np.random.default_rng(seed)
    runs = [hq.HybridODE(rhs, START, {"k": k}).predict(TIMES) for k in constants]
    return [run + rng.normal(0, [0, NOISE, NOISE], run.shape) for run in runs]


def reactor(**options):
    return hq.HybridODE(first_order, START, {"k": 0.5}, **{"estimate": ["k"]} | options)


def rmse(predicted, table):
    return np.sqrt(((predicted - table)[["A", "B"]] ** 2).to_numpy().mean())


TRAINING = batches(inhibited, [0.9, 1.0, 1.1, 0.95, 1.05])
TRUTH = hq.HybridODE(inhibited, START, {"k": 1.0}).predict(TIMES)


@pytest.fixture(scope="module")
def white_box():
    return reactor().fit(TRAINING)


@pytest.fixture(scope="module")
def corrected():
    return reactor(correct=["A", "B"]).fit(TRAINING)


@pytest.fixture(scope="module")
def learned():
    return reactor(learn=["k"], estimate=[], positive=["A", "B", "k"]).fit(TRAINING)


def test_the_hybrid_beats_its_white_box_and_says_so(corrected, white_box):
    assert rmse(corrected.predict(TIMES), TRUTH) < rmse(white_box.predict(TIMES), TRUTH) / 4
    table = corrected.validation_
    assert list(table.index) == ["A", "B"]
    assert (table["hybrid RMSE"] < table["white box RMSE"] / 2).all()
    assert (table["hybrid RMSE"] > NOISE).all()  # held-out runs differ by more than their noise
    assert "improves the prediction of A and B" in repr(corrected)
    assert white_box.validation_ is None


def test_the_white_box_is_scored_on_runs_that_it_was_not_fitted_to(corrected):
    errors = []
    for i, run in enumerate(TRAINING):
        others = TRAINING[:i] + TRAINING[i + 1 :]
        errors.append(reactor().fit(others, sigma="estimate").predict(run) - run)
    expected = np.sqrt((pd.concat(errors)[["A", "B"]] ** 2).mean())
    np.testing.assert_allclose(corrected.validation_["white box RMSE"], expected, rtol=0.02)


@pytest.mark.parametrize("network", [{"correct": ["A", "B"]}, {"learn": ["k"], "estimate": []}])
def test_a_needless_network_does_no_harm_and_is_named(network):
    runs = batches(first_order, [0.45, 0.5, 0.55])
    model = reactor(**network).fit(runs)
    assert "does not help" in repr(model)
    assert rmse(model.predict(TIMES), reactor().fit(runs).predict(TIMES)) < NOISE


def test_bands_include_the_variation_between_runs(corrected):
    new = batches(inhibited, np.linspace(0.88, 1.12, 12), seed=1)
    band = corrected.predict(TIMES, level=0.95, noise=True)
    inside = [run[s].between(band[f"{s}_lower"], band[f"{s}_upper"]) for run in new for s in "AB"]
    assert np.mean(inside) > 0.88
    assert 4 * NOISE < (band["B_upper"] - band["B_lower"]).max() < 15 * NOISE


def test_far_from_the_data_the_physics_answers_with_wider_bands(corrected):
    far = {"A": 5.0, "B": 3.0}
    assert corrected.inside(TIMES).all()
    assert not corrected.inside(TIMES, initial=far).any()
    physics = hq.HybridODE(first_order, far, corrected.parameters_).predict(TIMES)
    outside = corrected.learned(TIMES, initial=far, level=0.95)
    np.testing.assert_allclose(outside[list(physics)], physics, atol=1e-5)

    near = corrected.learned(TIMES, level=0.95)
    widths = [(band["B_upper"] - band["B_lower"]).max() for band in (near, outside)]
    assert widths[1] > 2 * widths[0]
    draws = corrected.response(TIMES, initial=far)(network=np.arange(400))["B"]
    np.testing.assert_allclose(4 * draws.std(axis=0).max(), widths[1], rtol=0.2)


def test_a_learned_term_holds_its_value_just_beyond_the_data(learned):
    k = learned.learned([6.0, 12.0, 30.0])["k"]
    assert not learned.inside([30.0]).any()
    np.testing.assert_allclose(k, 1 / (1 + 4 * TRUTH["B"].iloc[-1]), rtol=0.4)


def test_a_learned_terms_band_opens_along_the_feature_that_decides_it():
    def with_inert(t, y, p):
        return first_order(t, y, p) | {"inert": 0}

    model = hq.HybridODE(with_inert, START | {"inert": 0}, learn=["k"], features=["B", "inert"])
    starts = [{"inert": value} for value in (0.0, 0.5, 1.0)]
    model.fit(batches(inhibited, [1.0] * 3), initial=starts, max_iter=4)

    def width(**start):
        band = model.learned([0.0], initial={"B": 0.5, "inert": 0.5} | start, level=0.95)
        return (band["k_upper"] - band["k_lower"]).item()

    assert 3 * width() < width(B=1.0) < width(B=1.5)
    assert width(inert=2.0) < width(B=1.5) / 3


def test_a_corrections_band_goes_on_opening_where_it_is_silent(corrected):
    def width(B):
        band = corrected.learned([0.0], initial={"A": 1.0, "B": B}, level=0.95)
        assert abs(band["dB/dt"].item()) < 1e-6
        return (band["dB/dt_upper"] - band["dB/dt_lower"]).item()

    assert width(3.0) > 1.1 * width(1.0)


@pytest.mark.parametrize(
    ("heating", "network"),
    [
        (0.0, {"learn": ["k"]}),
        (0.0, {"correct": ["A", "B"], "estimate": ["k"]}),
        (1.0, {"learn": ["k"], "features": ["T"]}),
        (1.0, {"learn": ["k"]}),
    ],
)
def test_an_input_that_never_varied_is_unknown_unless_it_is_there_for_the_physics(heating, network):
    def rhs(t, y, p):
        return first_order(t, y, p) | {"heat": heating * p["T"]}

    runs = [run.assign(T=330.0) for run in batches(first_order, [0.5, 0.5])]
    model = hq.HybridODE(rhs, START | {"heat": 0.0}, {"k": 0.5}, inputs=["T"], **network)
    model.fit(runs, max_iter=2)
    same, warmer = (model.predict(runs[0].assign(T=T), level=0.95) for T in (330.0, 335.0))
    assert (same["A_upper"] - same["A"]).max() < 3 * NOISE
    half_width = warmer["A_upper"] - warmer["A"]
    if heating and "features" not in network:
        assert half_width.max() < 3 * NOISE
    else:
        arrhenius = np.exp(-0.5 * np.exp(4000 * (1 / 330 - 1 / 335)) * TIMES)
        assert (np.abs(arrhenius - warmer["A"]) <= half_width).all()


def test_a_learned_term_does_not_keep_the_bias_of_its_white_box():
    def newton(t, y, p):
        return {"T": -p["k"] * (y["T"] - p["room"])}

    def evaporating(t, y, p):
        return newton(t, y, {"k": 0.015 + 0.03 * ((y["T"] - 25) / 75) ** 2, "room": 25})

    truth = hq.HybridODE(evaporating, {"T": 100}).predict(np.linspace(0, 200, 81))
    record = truth[:40] + np.random.default_rng(0).normal(0, [0, 0.05], (40, 2))
    guess = {"T": 100}, {"k": 0.02, "room": 20}
    white_box = hq.HybridODE(newton, *guess, estimate=["k", "room"]).fit(record)
    hybrid = hq.HybridODE(newton, *guess, estimate=["room"], learn=["k"]).fit(record)
    assert abs(hybrid.parameters_["room"] - 25) < abs(white_box.parameters_["room"] - 25) / 2
    band = hybrid.predict(truth[40:], level=0.95)
    assert truth["T"][40:].between(band["T_lower"], band["T_upper"]).all()


def test_a_network_that_misses_when_the_substrate_runs_out_does_not_blame_the_yield():
    def growth(t, y, p):
        rate, dilution = p["mu"] * y["X"], 0.01 / (1 + 0.01 * t)
        return {"X": rate - dilution * y["X"], "S": dilution * (100 - y["S"]) - rate / p["Y"]}

    def monod(t, y, p):
        return growth(t, y, {"mu": 0.4 * y["S"] / (1 + y["S"]), "Y": 0.5})

    def run(S):
        table = hq.HybridODE(monod, {"X": 0.1, "S": S}).predict(np.linspace(0, 14, 15))
        noise = np.random.default_rng(S).normal(0, 0.1, len(table))
        return table.assign(X=table.X + noise, S=table.S + noise)

    network = {"learn": ["mu"], "features": ["S"], "positive": ["mu", "S"]}
    model = hq.HybridODE(growth, {"X": 0.1, "S": 10}, {"Y": 0.3}, estimate=["Y"], **network)
    model.fit([run(6), run(20)], initial=[{"S": 6}, {"S": 20}])
    # Both runs have the same yield, and each gives it to within 0.01. Trained on the poor run
    # alone, a network grows too slowly on the rich one, and has substrate left at its end.
    assert model.standard_errors_["Y"] < 0.02


def test_a_held_out_run_starts_from_its_own_first_sample():
    times, rng = np.linspace(0, 16, 11), np.random.default_rng(0)
    logistic = [5 / (1 + (5 / start - 1) * np.exp(-times / 2)) for start in (0.1, 0.2, 0.3)]
    runs = [pd.DataFrame({"t": times, "N": rng.normal(N, 0.02)}) for N in logistic]
    # An exponential white box puts the starts above 1.
    model = hq.HybridODE(lambda t, y, p: {"N": p["mu"] * y["N"]}, {"N": 0.1}, learn=["mu"])
    table = model.fit(runs, initial="measured").validation_
    assert table["hybrid RMSE"]["N"] < table["white box RMSE"]["N"] / 5


def test_two_runs_at_two_temperatures_cannot_check_a_network():
    runs = [
        run.assign(T=T) for run, T in zip(batches(first_order, [0.2, 1]), (300, 340), strict=True)
    ]
    model = reactor(estimate=[], learn=["k"], inputs=["T"], features=["T"]).fit(runs)
    assert "too few or too unlike" in repr(model)


def test_a_band_does_not_follow_the_first_guess():
    runs = batches(first_order, [0.2, 0.5, 1.2])  # they differ by more than a band allows for

    def width(guess):
        model = hq.HybridODE(first_order, START, {"k": guess}, estimate=["k"], correct=["A", "B"])
        band = model.fit(runs, max_iter=2).predict(TIMES[1:], level=0.95)
        return band["B_upper"] - band["B_lower"]

    np.testing.assert_allclose(width(5.0), width(0.5), rtol=0.05)


def test_a_missing_source_is_learned_beside_right_balances_and_allowed_for_beyond_the_record():
    def rhs(t, y, p):
        return first_order(t, y, p) | {"C": p["source"]}

    start, later = START | {"C": 0.0}, [20.0, 40.0]
    plant = hq.HybridODE(rhs, start, {"k": 0.5, "source": 0.01})
    record = plant.predict(TIMES)
    record[["A", "B", "C"]] += np.random.default_rng(0).normal(0, NOISE / 10, (len(TIMES), 3))
    model = hq.HybridODE(rhs, start, {"k": 0.5, "source": 0.0}, correct=["A", "B", "C"])
    assert model.fit(record).rmse_["C"] < record["C"].std() / 5
    band = model.predict(later, level=0.95)
    assert plant.predict(later)["C"].between(band["C_lower"], band["C_upper"]).all()


def test_a_heat_loss_that_was_learned_on_a_cycle_holds_at_its_centre():
    paths = [
        datasets.locate(f"tclab_{name}.csv") for name in ("sine_test_5min_period", "step_test")
    ]
    if None in paths:
        pytest.skip("needs the measured data")
    sine, step = (table.assign(TS=table.T1 - table.T1[0]) for table in map(hq.read_table, paths))

    def heater(t, y, p):
        passed = p["Ub"] * (y["TH"] - y["TS"])
        return {"TH": (0.032 * p["Q1"] - p["Ua"] * y["TH"] - passed) / p["CH"], "TS": passed}

    def error(**unknown):
        guess = {"Ua": 0.05, "Ub": 0.02, "CH": 5.0}
        model = hq.HybridODE(heater, {"TH": 0, "TS": 0}, guess, inputs=["Q1"], **unknown)
        predicted = model.fit(sine, time="Time").predict(step)
        return np.linalg.norm(predicted["TS"] - step["TS"])

    assert error(learn=["Ua"], estimate=["Ub", "CH"]) < error(estimate=["Ua", "Ub", "CH"])


def test_draws_and_bands_stay_positive_and_keep_the_total_of_rhs(learned):
    times = np.linspace(0, 60, 7)
    draws = learned.response(times)(network=np.arange(100))
    assert draws["A"].min() == 0  # some draws were overdrawn
    np.testing.assert_allclose(draws["A"] + draws["B"], 1, atol=1e-5)
    band = learned.learned(times, level=0.99)
    assert (band[["A_lower", "B_lower", "k_lower"]] >= 0).all(axis=None)


def test_a_learned_rate_makes_nothing_from_a_substrate_that_has_run_out():
    def rhs(t, y, p):
        return {"A": -p["rate"], "B": p["rate"]}

    model = hq.HybridODE(rhs, START, learn=["rate"], positive=["A"]).fit(TRAINING[0], max_iter=3)
    late = model.predict([100.0, 200.0])
    np.testing.assert_allclose(late["A"], 0, atol=1e-4)
    np.testing.assert_allclose(late["B"], 1, atol=1e-4)


def test_neither_the_seed_nor_the_workers_matter(corrected):
    other = reactor(correct=["A", "B"], rng=1).fit(TRAINING, progress=False)
    assert rmse(other.predict(TIMES), corrected.predict(TIMES)) < NOISE / 2
    shared = reactor(correct=["A", "B"]).fit(TRAINING, n_jobs=2)
    np.testing.assert_allclose(shared.predict(TIMES), corrected.predict(TIMES), atol=1e-5)


def test_a_saved_ensemble_keeps_its_check_and_its_silence(learned, tmp_path):
    hq.save(learned, tmp_path / "reactor.model")
    loaded = hq.load(tmp_path / "reactor.model", rhs=first_order)
    pd.testing.assert_frame_equal(loaded.validation_, learned.validation_)
    new = {"data": TIMES, "initial": {"A": 1.4}}
    pd.testing.assert_series_equal(loaded.inside(**new), learned.inside(**new))
    pd.testing.assert_frame_equal(*(m.learned(**new, level=0.9) for m in (loaded, learned)))


@pytest.mark.parametrize("n_rows", [1, 2, 3])
def test_a_few_measurements_give_a_finite_model(n_rows):
    model = reactor(correct=["B"], estimate=["k", "A"]).fit(TRAINING[0][-n_rows:], sigma=NOISE)
    assert np.isfinite(model.predict(TIMES, level=0.9)).all(axis=None)
    assert ("unchecked" in repr(model)) == (n_rows == 1)


@pytest.mark.parametrize("options", [{"max_iter": 1}, {"max_iter": 3, "optimizer": "adam"}])
def test_a_fit_that_is_cut_short_says_so(corrected, options):
    model = reactor(correct=["A", "B"]).fit(TRAINING[0], **options)
    assert corrected.converged_
    assert not model.converged_
    assert "not converged" in repr(model)
    assert model.inside(TIMES).all()
    assert not model.inside(TIMES, initial={"A": 5.0}).any()
