"""Several experiments in their various forms, and where each of them starts."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import curve_fit

import hybriduq as hq

TIMES = np.linspace(0, 8, 9)
STARTS = {"B7": 1.0, "B2": 3.0, "B5": 2.0}


def decay(t, y, p):
    rate = p["k"] * y["A"]
    return {"A": -rate, "B": rate}


def build(estimate=("k",), **options):
    return hq.HybridODE(decay, {"A": 1, "B": 0}, {"k": 0.1}, estimate=estimate, **options)


def batch(start, seed=0, times=TIMES):
    noise = np.random.default_rng(seed).normal(0, 0.02, len(times))
    return pd.DataFrame({"t": times, "A": start * np.exp(-0.3 * times) + noise})


RUNS = {name: batch(start, seed) for seed, (name, start) in enumerate(STARTS.items())}
LONG = pd.concat([run.assign(reactor=name) for name, run in RUNS.items()], ignore_index=True)


@pytest.fixture(scope="module")
def model():
    return build().fit(LONG, experiment="reactor", initial="measured")


def test_first_samples_are_as_noisy_as_the_rest(model):
    run = pd.factorize(LONG["reactor"])[0]
    values, covariance = curve_fit(
        lambda t, a, b, c, k: np.array([a, b, c])[run] * np.exp(-k * t), LONG["t"], LONG["A"]
    )
    table = model.summary()
    assert list(table.index) == ["A[B7]", "A[B2]", "A[B5]", "k"]
    np.testing.assert_allclose(table["estimate"], values, rtol=1e-5)
    np.testing.assert_allclose(table["standard error"], np.sqrt(covariance.diagonal()), rtol=1e-3)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (RUNS, {}),
        (list(RUNS.values()), {}),
        (LONG.groupby("reactor"), {}),
        (LONG.sample(frac=1, random_state=0), {"experiment": "Reactor"}),
        (LONG.assign(reactor=LONG["reactor"].where(LONG["t"] == 0)), {"experiment": "reactor"}),
        (LONG.assign(t=LONG["t"] + LONG.index // 9 * 24), {"experiment": "reactor"}),
    ],
)
def test_every_form_gives_the_same_fit(model, data, options):
    fitted = build().fit(data, initial="measured", **options)
    assert fitted.parameters_["k"] == pytest.approx(model.parameters_["k"], rel=1e-5)


def test_predictions_come_in_the_form_of_the_data(model):
    by_name = model.predict(RUNS)
    assert list(by_name) == list(STARTS)
    shuffled = LONG.sample(frac=1, random_state=1)
    found = model.predict(shuffled.drop(columns="A"))
    pd.testing.assert_frame_equal(found[["reactor", "t"]], shuffled[["reactor", "t"]])
    np.testing.assert_allclose(found["A"].sort_index(), pd.concat(by_name.values())["A"], rtol=1e-5)


def test_starts_and_events_go_by_name():
    events = pd.DataFrame({"reactor": ["B2"], "t": [1.5], "A": [10.0]})
    initial = {name: {"A": start} for name, start in reversed(STARTS.items())}
    for data, options in (LONG, {"experiment": "reactor"}), (RUNS, {}):
        found = build().predict(data, initial=initial, events=events, **options)
        found = pd.concat(found.values()) if data is RUNS else found
        np.testing.assert_allclose((found["A"] + found["B"])[8::9], [1, 13, 2])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (RUNS | {"B2": RUNS["B2"].assign(A="n.d.")}, {}, "Experiment 'B2'.*n.d."),
        (RUNS | {"B5": RUNS["B5"][["t"]]}, {}, "Experiment 'B5' holds no measurement"),
        (RUNS, {"initial": {"B8": {"A": 1}}}, r"initial names \['B8'\]"),
        (RUNS, {"initial": "first"}, "or 'measured'"),
        (RUNS, {"initial": ["measured", {"A": 3}, "measured"]}, "'B2' does not start 'A'"),
        (LONG, {"experiment": "batch"}, "not one of the columns"),
        (LONG.replace("B7", None), {"experiment": "reactor"}, "Row 0 names no experiment"),
        (LONG.replace("B2", None).groupby("reactor"), {}, "leaves out 9 rows"),
    ],
)
def test_messages_name_the_experiment(data, options, message):
    with pytest.raises(ValueError, match=message):
        build().fit(data, **options)


@pytest.mark.parametrize(
    "table",
    [
        LONG,
        LONG[["t", "A"]],
        LONG[["t", "A"]].sort_values("t", kind="stable"),
        LONG.sample(frac=1, random_state=0),
        LONG.rename(columns={"reactor": "Batch no."}).assign(t=np.arange(27.0)),
        hq.read_table(Path(__file__).parents[2] / "data" / "batch_reactor_simulated.csv"),
    ],
)
def test_stacked_experiments_are_not_fitted_as_one(table):
    with pytest.raises(ValueError, match=r"several experiments.*experiment="):
        build().fit(table)
    assert len(build().fit(table, experiment=False, max_iter=1).initial_) == 1


def test_stacked_conditions_are_split_or_refused():
    def rhs(t, y, p):
        return {"A": -p["k"] * torch.exp(p["b"] * (p["T"] - 300)) * y["A"]}

    T = np.repeat([290, 300, 310], 9)
    t = np.tile(TIMES, 3) + (T - 290) / 100
    table = pd.DataFrame({"t": t, "T": T, "A": np.exp(-0.3 * np.exp(0.05 * (T - 300)) * t)})
    model = hq.HybridODE(rhs, {"A": 1}, {"k": 0.1, "b": 0.01}, estimate=["k", "b"], inputs=["T"])
    assert model.fit(table, experiment="T").parameters_ == pytest.approx(
        {"k": 0.3, "b": 0.05}, rel=1e-4
    )
    for stacked in table, table[4::9].assign(t=4.0):
        for method in model.fit, lambda table: model.predict([table]):
            with pytest.raises(ValueError, match="several experiments"):
                method(stacked)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(4, 30), st.integers(1, 4), st.booleans())
def test_replicates_may_share_a_table_in_any_order(seed, n_rows, n_replicates, is_shuffled):
    times = np.linspace(0, 20, n_rows)
    runs = [batch(1, seed + i, times).assign(vial=i) for i in range(n_replicates)]
    table = pd.concat(runs, ignore_index=True)
    table = table.sample(frac=1, random_state=seed) if is_shuffled else table
    assert len(build().predict(table, initial={"A": "measured"})) == len(table)


def test_dates_count_in_hours_from_each_experiments_start(model):
    first_days = pd.Timestamp("2026-03-02 09:15") + pd.to_timedelta(LONG.index // 9, "D")
    dated = LONG.assign(t=first_days + pd.to_timedelta(LONG["t"], "h"))
    fitted = build().fit(dated, experiment="reactor", initial="measured")
    assert fitted.parameters_["k"] == pytest.approx(model.parameters_["k"])
    events = pd.DataFrame({"t": [pd.Timestamp("2026-03-03 10:45")], "A": [1.0]})
    found = fitted.predict(dated[9:18], initial={"A": 0}, events=events)
    exact = (TIMES > 1.5) * np.exp(-fitted.parameters_["k"] * (TIMES - 1.5))
    np.testing.assert_allclose(found["A"], exact, rtol=1e-5)


def test_a_missing_first_sample_is_estimated_in_a_fit_and_named_in_a_prediction(model):
    gap = LONG.assign(A=LONG["A"].mask(LONG.index == 9))
    fitted = build().fit(gap, experiment="reactor", initial="measured")
    assert fitted.initial_[1]["A"] == pytest.approx(3, abs=0.08)
    assert fitted.predict(gap, initial="measured")["A"][9] == fitted.initial_[1]["A"]
    with pytest.raises(ValueError, match="'B2' has no sample of 'A'"):
        model.predict(gap.assign(A=2 * gap["A"]), initial="measured")


def test_a_state_that_is_only_given_at_the_start_is_known():
    fitted = build().fit(RUNS["B2"].assign(B=[0.5] + [np.nan] * 8), initial="measured")
    assert list(fitted.rmse_) == ["A"]
    assert fitted.initial_[0]["B"] == 0.5


def test_the_band_from_a_first_sample_includes_its_noise(model):
    later = batch(5, times=TIMES[3:])
    band = model.predict(later, initial="measured", level=0.9)
    elapsed = later["t"] - 3
    remaining = np.exp(-model.parameters_["k"] * elapsed)
    np.testing.assert_allclose(band["A"], later["A"][0] * remaining, rtol=1e-5)
    from_k = elapsed * band["A"] * model.standard_errors_["k"]
    sd = np.hypot(from_k, remaining * model.noise_["A"])
    np.testing.assert_allclose(band["A_upper"] - band["A"], stats.t(23).ppf(0.95) * sd, rtol=1e-3)


@pytest.mark.parametrize("t0", [5, "first"])
def test_a_prediction_starts_at_any_time(t0):
    model = hq.HybridODE(lambda t, y, p: {"V": 2 * t}, {"V": 0})
    np.testing.assert_allclose(model.predict([5, 7], initial={"V": 1}, t0=t0)["V"], [1, 25])
    np.testing.assert_allclose(model.response([5, 7], t0=t0)(V=1)["V"], [[1, 25]])


def test_new_tables_do_not_borrow_fitted_starts_by_position():
    model = build(["k", "A"]).fit([RUNS["B7"], RUNS["B2"]])
    starts = [found["A"][0] for found in model.predict([pd.DataFrame({"t": [0.0, 1]})] * 2)]
    assert starts == pytest.approx([model.parameters_["A"].mean()] * 2)
    assert model.predict([RUNS["B2"], RUNS["B7"]])[0]["A"][0] == model.parameters_["A"][1]


def test_a_symbol_in_another_case_is_another_quantity():
    table = pd.DataFrame({"t": TIMES, "A": np.exp(-0.3 * TIMES), "b": 1.013})
    with pytest.warns(UserWarning, match="'b' is not taken for 'B'"):
        assert build().fit(table).parameters_["k"] == pytest.approx(0.3, rel=1e-5)
    for pressure in 1 + TIMES / 4, np.random.default_rng(0).normal(1.013, 0.005, 9):
        with pytest.warns(UserWarning, match="'b' is not taken for 'B'"):
            assert list(build().fit(table.assign(b=pressure)).rmse_) == ["A"]
    lower_case = table.assign(b=1 - table["A"]).rename(columns=str.lower)
    assert list(build().fit(lower_case).rmse_) == ["A", "B"]


def test_a_symbol_in_another_case_that_fits_its_state_is_never_dropped():
    table = pd.DataFrame({"t": TIMES, "A": np.exp(-0.3 * TIMES), "b": 1 - np.exp(-0.3 * TIMES)})
    for options in {}, {"initial": "measured"}:
        with pytest.raises(ValueError, match=r"'b' may be 'B' or another quantity.*Rename"):
            build().fit(table, **options)
    assert len(build().predict(table)) == len(table)  # a prediction does not read it
    fitted = build().fit(table.assign(b=table["b"] + 2), initial={"B": 2})
    assert list(fitted.rmse_) == ["A", "B"]


def filled(feed, **options):
    model = hq.HybridODE(lambda t, y, p: {"V": p["F"]}, {"V": 1}, inputs=["F"], **options)
    return model.predict(pd.DataFrame(feed.items(), columns=["t", "F"]))["V"].iloc[-1]


@pytest.mark.parametrize("options", [{}, {"interpolate": ["F"]}])
@pytest.mark.parametrize("last", [0.2, 0.5])
def test_an_input_that_begins_late_is_not_filled_backwards(options, last):
    with pytest.raises(ValueError, match=r"'F' is blank until t = 6.*in row 0"):
        filled({0: np.nan, 3: np.nan, 6: 0.5, 8: last}, **options)


@pytest.mark.parametrize(
    ("feed", "options", "volume"),
    [
        ({0: np.nan, 6: 0.5, 8: np.nan}, {}, 5),  # a condition
        ({0: np.nan, 2: 0, 6: 0.5, 8: 0}, {}, 2),  # off in either case
        ({0: np.nan, 0.01: 0.5, 6: 1, 8: 1}, {}, 6),  # a log that begins a moment later
        ({2: 0.5, 6: 1, 8: 1}, {}, 6),  # no blank
        ({0: np.nan, 2: 0.5, 4: 0.5, 8: 1}, {"interpolate": ["F"]}, 6),  # one reading is missing
    ],
)
def test_an_input_whose_start_is_in_no_doubt_holds_from_t0(feed, options, volume):
    assert filled(feed, **options) == pytest.approx(volume)


def test_names_and_measured_starts_survive_saving(model, tmp_path):
    hq.save(model, tmp_path / "model")
    new = LONG.assign(A=2 * LONG["A"])
    for other in hq.load(tmp_path / "model", rhs=decay), pickle.loads(pickle.dumps(model)):
        pd.testing.assert_frame_equal(other.summary(), model.summary())
        for table in LONG, new:
            found, expected = (
                m.predict(table, initial="measured", level=0.9) for m in (other, model)
            )
            pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize(
    "matrix", [torch.tensor([[-1.0], [2]]), torch.tensor([[-1], [2]]), np.float32([[-1], [2]])]
)
def test_a_stoichiometric_matrix_may_have_any_type(matrix):
    calls = []

    def rhs(t, y, p):
        calls.append("begun")
        rates = matrix @ torch.stack([p["k"] * y["A"]])
        calls.append("done")
        return dict(zip("AB", rates, strict=True))

    model = hq.HybridODE(rhs, {"A": 1, "B": 0}, {"k": 1}, estimate=["k"])
    model.fit(pd.DataFrame({"t": TIMES, "B": 2 - 2 * np.exp(-0.3 * TIMES)}))
    assert model.parameters_["k"] == pytest.approx(0.3, rel=1e-5)
    assert model.response([2.0])(k=[0.5, 1])["A"][:, 0] == pytest.approx(np.exp([-1, -2]), rel=1e-5)
    assert calls.count("begun") <= calls.count("done") + 1  # it failed only the first time
