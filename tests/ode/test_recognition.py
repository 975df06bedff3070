"""A table of a fitted run, or of a part of it, is predicted as that run. Any other is a new one."""

import numpy as np
import pandas as pd
import pytest

import hybriduq as hq

TIMES = np.arange(9.0)
MONDAY = pd.Timestamp("2026-03-02 09:15")
DOSE = pd.DataFrame({"t": [3.5], "A": [2.0]})


def decay(t, y, p):
    return {"A": p.get("F", 0) - p["k"] * y["A"]}


def build(**options):
    return hq.HybridODE(decay, {"A": 1}, {"k": 0.1}, estimate=["k"], **options)


def run(start=1.0, dose=0.0, seed=0):
    exact = np.exp(-0.3 * TIMES) * (start + dose * np.exp(0.3 * 3.5) * (TIMES > 3.5))
    return pd.DataFrame({"t": TIMES, "A": np.random.default_rng(seed).normal(exact, 0.002)})


def dated(table, hours=0.0):
    return table.assign(t=MONDAY + pd.to_timedelta(table["t"] + hours, "h"))


def assert_follows(found, table):
    np.testing.assert_allclose(found["A"], table["A"], atol=0.02)


DOSED = run(start=5, dose=2)


@pytest.fixture(scope="module")
def dosed():
    return build().fit(DOSED[:7], initial={"A": 5}, events=DOSE)


@pytest.mark.parametrize("table", [DOSED[:7], DOSED, DOSED[4:], DOSED[::-1]])
def test_a_fitted_run_keeps_its_start_and_its_events(dosed, table):
    assert_follows(dosed.predict(table), table)
    assert_follows({"A": dosed.response(table)()["A"][0]}, table)


def test_what_the_call_gives_comes_first(dosed):
    assert_follows(dosed.predict(DOSED, events={}), run(start=5))
    assert_follows(dosed.predict(DOSED, initial={"A": 2}), run(start=2, dose=2))
    assert_follows(dosed.predict(DOSED[2:], initial="measured"), DOSED[2:])
    assert_follows(dosed.predict(DOSED[5:], initial="measured"), DOSED[5:])


@pytest.mark.parametrize("table", [TIMES, run(), run(start=5, dose=2, seed=1)])
def test_another_table_is_a_new_run(dosed, table):
    assert_follows(dosed.predict(table), run())


def test_a_few_rounded_values_in_common_do_not_make_it_the_same_run():
    model = build().fit(run(dose=2).round(2), events=DOSE)
    assert_follows(model.predict(TIMES, given=run(seed=1).round(2)[:3]), run())
    assert_follows(model.predict(run(dose=2).round(2)), run(dose=2))


def test_a_corrected_or_rounded_table_is_still_the_fitted_run():
    good = run(start=5)
    mistyped = good.assign(A=good["A"].mask(TIMES == 4, 15.0))
    model = build().fit(mistyped, initial={"A": 5})
    edited = good.assign(A=good["A"] + 0.01 * (TIMES == 2))
    for table in mistyped, good, good[3:6], mistyped.round(2), good.round(1), edited:
        assert_follows(model.predict(table), good.loc[table.index])


def test_a_name_counts_unless_the_samples_speak_against_it():
    old, new = run(start=5).assign(batch=1), run(seed=1).assign(batch=1)
    model = build().fit(old[::2], experiment="batch", initial={"A": 5})
    for table in old[1::2], new[1::2], new:
        assert_follows(model.predict(table), table)


def test_a_fitted_table_with_a_new_input_that_begins_late_is_refused():
    table = run().assign(F=0.0)
    model = build(inputs=["F"]).fit(table)
    with pytest.raises(ValueError, match="'F' is blank until t = 5"):
        model.predict(table.assign(F=np.where(TIMES >= 5, TIMES, np.nan)))


def test_a_named_run_keeps_its_start_and_its_earlier_inputs():
    plan = pd.DataFrame({"t": TIMES + 24, "F": [0, 1, 1, 0, 0, 0, 2, 2, 2.0]})
    plant = hq.HybridODE(decay, {"A": 3}, {"k": 0.3}, inputs=["F"], t0=24)
    table = plan.assign(A=plant.predict(plan)["A"], batch="B1")
    model = build(inputs=["F"]).fit(table[:6], experiment="batch", initial="measured")
    for part in table[:6], table[6:], table[6:].drop(columns="A"):
        assert_follows(model.predict(part), table.loc[part.index])


@pytest.fixture(scope="module")
def monday():
    return build().fit(dated(DOSED[:6]), initial={"A": 5}, events=dated(DOSE))


@pytest.mark.parametrize(
    ("rows", "columns", "options"),
    [
        (slice(6, None), ["t", "A"], {}),
        (slice(6, None), ["t", "A"], {"initial": {"A": 5}, "events": dated(DOSE)}),
        (slice(8, None), ["t", "A"], {}),
        (slice(8, None), ["t"], {"t0": MONDAY}),
        (slice(8, None), ["t"], {"t0": str(MONDAY)}),
        (slice(2, 5), ["t", "A"], {}),
        (slice(None), ["t"], {}),
    ],
)
def test_later_dates_of_a_fitted_run_keep_its_clock(monday, rows, columns, options):
    found = monday.predict(dated(DOSED)[rows][columns], **options)
    assert_follows(found, DOSED[rows])
    np.testing.assert_allclose(found["t"], TIMES[rows])


@pytest.mark.parametrize("hours", [-24, 0.1, 3, 5.5, 12, 24])
def test_a_new_run_has_its_own_clock_whenever_it_starts(hours):
    model, new = build().fit(dated(run()[:6])), run(seed=1)
    assert_follows(model.predict(dated(new, hours)), new)
    assert_follows(model.predict(dated(new, hours)[["t"]], initial={"A": 0.2}), run(start=0.2))
    start = MONDAY + pd.Timedelta(hours=hours)
    assert_follows(model.predict(dated(new, hours)[3:], t0=start), new[3:])


@pytest.mark.parametrize("hours", [3, 6, 8])
def test_dates_that_may_be_either_are_refused_with_advice_that_works(monday, hours):
    later = dated(DOSED, hours)[["t"]]
    with pytest.raises(ValueError, match=f"t0='{MONDAY}' for a fitted run, or t0='first'"):
        monday.predict(later)
    assert monday.predict(later, t0="first")["A"].iloc[0] == 1
    with pytest.raises(ValueError, match="needs dates too"):
        monday.predict(TIMES, t0=MONDAY)


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_a_saved_model_knows_the_dates_of_its_runs(zone, tmp_path):
    runs = [dated(run(start), 24 * day) for day, start in enumerate([1, 3])]
    runs = [each.assign(t=each["t"].dt.tz_localize(zone)) for each in runs]
    model = build().fit([each[:6] for each in runs], initial=[{}, {"A": 3}])
    hq.save(model, tmp_path / "model")
    loaded = hq.load(tmp_path / "model", rhs=decay)
    for each in runs:
        assert_follows(loaded.predict(each[6:]), each[6:])


def test_clock_times_of_a_fitted_run_count_from_its_first(tmp_path):
    table = run().assign(t=pd.to_timedelta(TIMES + 9, "h"))
    hq.save(build(t0="first").fit(table), tmp_path / "model")
    assert_follows(hq.load(tmp_path / "model", rhs=decay).predict(table[4:]), table[4:])
