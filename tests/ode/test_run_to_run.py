"""Parameters that differ from run to run, and forecasts from a running batch's samples."""

import numpy as np
import pandas as pd
import pytest

import hybriduq as hq

TIMES = np.linspace(1, 8, 8)
NOISE = 0.3


def filling(t, y, p):
    return {"V": p["q"] + 0 * y["V"]}


@pytest.fixture(scope="module")
def tanks():
    """V = q t is a balanced linear mixed model, which the analysis of variance solves."""
    rng = np.random.default_rng(0)
    volumes = np.outer(rng.normal(2, 0.2, 12), TIMES) + rng.normal(0, NOISE, (12, 8))
    tables = {f"run {i}": pd.DataFrame({"t": TIMES, "V": row}) for i, row in enumerate(volumes)}
    model = hq.HybridODE(filling, {"V": 0.0}, {"q": 1.0}, estimate=["q"], varies=["q"])
    return model.fit(tables, sigma=NOISE), tables, volumes @ TIMES / (TIMES @ TIMES)


def test_the_fit_matches_the_analysis_of_variance(tanks):
    model, _, slopes = tanks
    between = slopes.var(ddof=1) - NOISE**2 / (TIMES @ TIMES)
    shrunk = slopes.mean() + (slopes - slopes.mean()) * between / slopes.var(ddof=1)
    assert model.parameters_["q"] == pytest.approx(slopes.mean(), rel=1e-5)
    assert model.spread_["q"] == pytest.approx(np.sqrt(between), rel=1e-3)
    assert model.standard_errors_["q"] == pytest.approx(slopes.std(ddof=1) / 12**0.5, rel=1e-3)
    np.testing.assert_allclose(model.run_values_.q, shrunk, rtol=1e-4)
    assert "SD between runs" in repr(model)


def test_a_fitted_run_has_its_own_value_and_a_new_one_the_spread(tanks):
    model, tables, _ = tanks
    own, new = model.predict(tables["run 3"], level=0.95), model.predict(TIMES, level=0.95)
    np.testing.assert_allclose(own.V, model.run_values_.q["run 3"] * TIMES, rtol=1e-6)
    sd = np.hypot(model.standard_errors_["q"], model.spread_["q"] * 2.201 / 1.960)
    np.testing.assert_allclose(new.V_upper - new.V, 1.960 * sd * TIMES, rtol=1e-3)
    own_sd = NOISE / np.linalg.norm(TIMES)
    np.testing.assert_allclose(own.V_upper - own.V, 1.96 * own_sd * TIMES, rtol=0.02)
    drawn = hq.analyze(model.response([1.0]), model.posterior(), unseen=1)["V"]
    assert drawn.sd.item() == pytest.approx(sd, rel=0.01)


def test_samples_update_the_forecast_as_bayes_rule_does(tanks):
    model, *_ = tanks
    before = model.predict([10.0], level=0.95).iloc[0]
    samples = pd.DataFrame({"t": [1.0, 2.0], "V": [2.6, 4.7]})
    after = model.predict([10.0], given=samples, level=0.95).iloc[0]
    prior = (10 * 1.960 / (before.V_upper - before.V)) ** 2
    precision = prior + samples.t @ samples.t / NOISE**2
    q = (prior * before.V / 10 + samples.t @ samples.V / NOISE**2) / precision
    assert after["V"] == pytest.approx(10 * q, rel=1e-4)
    assert after.V_upper - after.V == pytest.approx(19.6 / np.sqrt(precision), rel=1e-3)
    unsampled = model.predict([10.0], given=samples[:0], level=0.95).iloc[0]
    np.testing.assert_allclose(unsampled, before)


def test_an_unusual_run_that_the_model_explains_is_followed(tanks):
    model, *_ = tanks
    samples = pd.DataFrame({"t": TIMES, "V": 4 * TIMES})  # ten SDs from the mean rate
    after = model.predict([10.0], given=samples, level=0.95).iloc[0]
    assert after["V"] == pytest.approx(40, rel=0.01)
    assert after.V_upper - after.V == pytest.approx(19.6 * NOISE / np.linalg.norm(TIMES), rel=0.01)


@pytest.mark.parametrize("factor", [0.1, 10, 1000])
def test_a_misplaced_decimal_point_widens_the_band_and_does_not_drag_it_away(tanks, factor):
    model, *_ = tanks
    samples = pd.DataFrame({"t": TIMES[:5], "V": 2.1 * TIMES[:5]})
    mistyped = samples.assign(V=samples.V * [1, 1, 1, 1, factor])
    before, right, wrong = (
        model.predict([10.0], given=given, level=0.95).iloc[0]
        for given in (None, samples, mistyped)
    )
    assert wrong.V_lower < right.V_lower < 21 < right.V_upper < wrong.V_upper
    assert before.V_lower < wrong.V < before.V_upper


def test_a_lone_sample_of_an_uncommon_run_is_followed(tanks):
    model, *_ = tanks
    rate = model.parameters_["q"] + 3 * model.spread_["q"]
    after = model.predict([10.0], given={"t": [8.0], "V": [8 * rate]}, level=0.95).iloc[0]
    assert 9.5 * rate < after.V_lower < 10 * rate < after.V_upper < 10.5 * rate


def test_an_update_keeps_a_parameter_within_its_bounds(tanks):
    _, tables, _ = tanks
    options = {"estimate": ["q"], "varies": ["q"], "bounds": {"q": (1, 2.5)}}
    model = hq.HybridODE(filling, {"V": 0.0}, {"q": 1.5}, **options).fit(tables, sigma=NOISE)
    samples = pd.DataFrame({"t": TIMES, "V": 2.6 * TIMES})
    assert model.predict([10.0], given=samples).V.item() == pytest.approx(25, rel=1e-3)

    # No q within the bounds explains these, so they must not pin the forecast down.
    before, after = (
        model.predict([10.0], given=given, level=0.95).eval("V_upper - V_lower").item()
        for given in (None, samples.assign(V=4 * TIMES))
    )
    assert after > before / 2


def test_a_first_sample_counts_once(tanks):
    model, *_ = tanks
    samples = pd.DataFrame({"t": [0.0, 2.0], "V": [0.5, 4.7]})
    after = model.predict([10.0], given=samples, initial="measured", level=0.95).iloc[0]
    q_sd = (model.predict([1.0], level=0.95).eval("V_upper - V") / 1.960).item()
    rows = np.array([[1 / NOISE, 0], [1 / NOISE, 2 / NOISE], [0, 1 / q_sd]])
    targets = np.append(samples.V / NOISE, model.parameters_["q"] / q_sd)
    assert after["V"] == pytest.approx(np.linalg.lstsq(rows, targets)[0] @ [1, 10], rel=1e-4)
    variance = [1, 10] @ np.linalg.inv(rows.T @ rows) @ [1, 10]
    assert after.V_upper - after.V == pytest.approx(1.96 * np.sqrt(variance), rel=1e-3)


def test_a_long_table_keeps_its_rows_and_each_run_its_samples(tanks):
    model, tables, _ = tanks
    long = pd.concat(tables, names=["batch"]).reset_index(level=0).reset_index(drop=True)[:16]
    forecast = model.predict(long, experiment="batch", given=long[long.t < 3])
    assert forecast.index.equals(long.index)
    alone = model.predict(TIMES, given=tables["run 1"][:2])
    np.testing.assert_allclose(forecast.V[8:], alone.V)


def test_a_saved_model_keeps_its_runs(tanks, tmp_path):
    model, tables, _ = tanks
    hq.save(model, tmp_path / "tanks.model")
    loaded = hq.load(tmp_path / "tanks.model", rhs=filling)
    assert loaded.spread_ == model.spread_
    for data in tables["run 3"], TIMES:
        pd.testing.assert_frame_equal(*(m.predict(data, level=0.9) for m in (loaded, model)))


def test_a_flat_valley_hides_neither_the_spread_nor_a_new_runs_rate():
    def only_a_ratio(t, y, p):
        return {"V": p["q"] / p["area"] + 0 * y["V"]}

    rng, rates = np.random.default_rng(0), np.linspace(1.6, 2.4, 6)
    tables = [pd.DataFrame({"t": TIMES, "V": rng.normal(rate * TIMES, 0.02)}) for rate in rates]
    options = {"estimate": ["q", "area"], "varies": ["q"], "positive": ["q", "area"]}
    model = hq.HybridODE(only_a_ratio, {"V": 0.0}, {"q": 3.0, "area": 1.0}, **options).fit(tables)
    area = model.parameters_["area"]
    assert "area" in model.unidentified_
    assert model.spread_["q"] / area == pytest.approx(rates.std(ddof=1), rel=0.05)
    np.testing.assert_allclose(model.run_values_.q / area, rates, rtol=0.01)

    samples = pd.DataFrame({"t": TIMES[:3], "V": 2.7 * TIMES[:3]})
    after = model.predict([10.0], given=samples, level=0.95).iloc[0]
    assert 26.7 < after.V_lower < 27 < after.V_upper < 27.3


def pumped(t, y, p):
    return {"V": p["q"] * p["F"] + 0 * y["V"]}


SCHEDULE = pd.DataFrame({"t": np.arange(7.0), "F": [0, 1, 1, 1, 0, 2, 2.0]})
PUMPED = np.array([0, 0, 1, 2, 3, 3, 5.0])  # its integral


@pytest.fixture(scope="module")
def pumps():
    tables = [SCHEDULE.assign(V=q * PUMPED) for q in (1.8, 1.9, 2.0, 2.1, 2.2)]
    options = {"estimate": ["q"], "varies": ["q"], "inputs": ["F"]}
    return hq.HybridODE(pumped, {"V": 0.0}, {"q": 1.0}, **options).fit(tables, sigma=0.001)


RUNNING = SCHEDULE.assign(V=2.3 * PUMPED)


@pytest.mark.parametrize(
    ("plan", "samples"),
    [
        (SCHEDULE, RUNNING[:5]),
        (SCHEDULE[5:], RUNNING[:5]),  # only the samples have the past
        (SCHEDULE, RUNNING[3:4][["t", "V"]]),  # only the plan has it
        (SCHEDULE, RUNNING[:4:3]),  # the samples note the feed, but not when it changed
        (SCHEDULE.assign(F=[5, 5, 5, 5, 0, 2, 2]), RUNNING[:5]),  # the plan was not kept
        (pd.DataFrame({"t": [0, 0.5, 2.5, 5, 6], "F": [3, 3, 0, 2, 2]}), RUNNING[:5]),
    ],
)
def test_the_inputs_of_the_past_may_stand_in_either_table(pumps, plan, samples):
    assert pumps.predict(plan, given=samples).V.iloc[-1] == pytest.approx(2.3 * 5, rel=1e-3)
    assert pumps.response(plan, given=samples)()["V"][0, -1] == pytest.approx(2.3 * 5, rel=1e-3)


def test_the_plan_takes_over_at_the_last_sample(pumps):
    for times in [0, 6], [4, 6]:
        found = pumps.predict(pd.DataFrame({"t": times, "F": 10.0}), given=RUNNING[:5])
        assert found.V.iloc[-1] == pytest.approx(2.3 * (3 + 20), rel=1e-3)
    with pytest.raises(ValueError, match="'F' is blank until t = 4"):
        pumps.predict(SCHEDULE[4:], given=RUNNING[:4][["t", "V"]])


@pytest.mark.parametrize("factor", [0.1, 10])
def test_a_lone_wild_sample_is_not_believed_and_not_ruled_out(pumps, factor):
    sample = RUNNING[4:5].assign(V=2.0 * 3 * factor)
    before, after = (pumps.predict(SCHEDULE, given=g, level=0.95).iloc[-1] for g in (None, sample))
    assert after["V"] == pytest.approx(before["V"])
    assert after.V_lower < before.V_lower < before.V_upper < after.V_upper
    assert after.V_lower < 2.0 * 5 * factor < after.V_upper

    confirmed = RUNNING[2:5].assign(V=2.0 * factor * PUMPED[2:5])
    after = pumps.predict(SCHEDULE, given=confirmed, level=0.95).iloc[-1]
    np.testing.assert_allclose(after[["V_lower", "V_upper"]], 2.0 * 5 * factor, atol=0.01)


def consecutive(t, y, p):
    rate = p["k"] * y["A"]
    return {"A": -rate, "B": rate}


def batch(k, rng):
    t = np.linspace(0, 8, 9)
    a, b = np.exp(-k * t), k / (k - 0.1) * (np.exp(-0.1 * t) - np.exp(-k * t))
    return pd.DataFrame({"t": t, "A": a, "B": b}) + rng.normal(0, 0.01, (9, 3)) * [0, 1, 1]


def test_a_hybrid_finds_each_runs_rate_and_follows_a_new_one():
    rng = np.random.default_rng(0)
    rates = np.linspace(0.35, 0.65, 5)
    model = hq.HybridODE(
        consecutive, {"A": 1, "B": 0}, {"k": 1}, estimate=["k"], varies=["k"], correct=["B"]
    ).fit([batch(k, rng) for k in rates])
    np.testing.assert_allclose(model.run_values_.k, rates, rtol=0.08)
    new = batch(0.38, rng)
    before, after = (model.predict(new, given=new[:n], level=0.95)[3:] for n in (0, 3))
    assert np.abs(after.A - new.A[3:]).max() < 0.05 < np.abs(before.A - new.A[3:]).max()
    assert (after.A_upper - after.A < (before.A_upper - before.A) / 3).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"varies": ["x"]}, "varies names .'x'"),
        ({"varies": ["V"], "estimate": ["V"]}, "the state 'V'"),
        ({"varies": ["q"]}, "not estimated"),
        ({"varies": ["q"], "estimate": ["q"]}, "at least two experiments"),
    ],
)
def test_bad_variation_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        hq.HybridODE(filling, {"V": 0}, {"q": 1}, **options).fit({"t": TIMES, "V": TIMES})


@pytest.mark.parametrize(
    ("samples", "message"),
    [({"t": [-1.0], "V": [0.0]}, "before t0"), ({"t": [1.0], "W": [0.0]}, "named after one of")],
)
def test_bad_samples_are_refused(tanks, samples, message):
    with pytest.raises(ValueError, match=message):
        tanks[0].predict(TIMES, given=pd.DataFrame(samples))
