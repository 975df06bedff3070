"""A default fit of unequal columns, mistyped values, unequal runs and missing columns."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hybriduq as hq

TIMES = np.linspace(0, 8, 9)


def decay(t, y, p):
    return {"A": -p["k"] * y["A"]}


def heating(t, y, p):
    return {"A": -p["k"] * y["A"], "T": 10 * p["k"] * y["A"]}


def build(estimate=("k",), **options):
    return hq.HybridODE(decay, {"A": 1.0}, {"k": 0.1}, estimate=estimate, **options)


def run(k=0.3, start=1.0, seed=0, times=TIMES):
    noise = np.random.default_rng(seed).normal(0, 0.01, len(times))
    return pd.DataFrame({"t": times, "A": start * np.exp(-k * times) + noise})


def changed(table, cells):
    table = table.copy()
    table.loc[list(cells), "A"] = list(cells.values())
    return table


def half_width(band):
    return (band["A_upper"] - band["A"]).to_numpy()


@pytest.mark.parametrize(("noise_of_T", "same_as"), [(1.0, "estimate"), (0.01, "equal")])
def test_columns_are_weighted_only_if_their_noise_differs_a_lot(noise_of_T, same_as):
    noise = np.random.default_rng(1).normal(0, noise_of_T, len(TIMES))
    table = run().assign(T=310 - 10 * np.exp(-0.3 * TIMES) + noise)
    model = hq.HybridODE(heating, {"A": 1, "T": 300}, {"k": 0.2}, estimate=["k"])
    expected = model.fit(table, sigma=same_as).summary()
    pd.testing.assert_frame_equal(model.fit(table).summary(), expected)
    assert model.weighted_ == ("weighted" in repr(model)) == (same_as == "estimate")


def test_a_column_that_the_model_misses_is_not_taken_for_a_noisy_one():
    times = np.linspace(0, 10, 41)
    table = run(times=times).assign(B=run(0.1, 1.5, 1, times)["A"] - 1.5 * np.exp(-0.3 * times))

    def without_a_loss(t, y, p):
        return {"A": -p["k"] * y["A"], "B": p["k"] * y["A"]}

    model = hq.HybridODE(without_a_loss, {"A": 1, "B": 0}, {"k": 0.2}, estimate=["k"]).fit(table)
    assert not model.weighted_
    assert model.outliers_.empty


def test_weights_that_spoil_a_column_are_dropped():
    times = np.linspace(0, 10, 21)
    noise = np.random.default_rng(0).normal(0, [[0.002], [0.5]], (2, len(times)))
    table = pd.DataFrame({"t": times, "A": np.exp(-0.3 * times) + noise[0]})
    table["T"] = 310 - 10 * np.exp(-0.6 * times) + noise[1]  # twice as fast as A allows
    model = hq.HybridODE(heating, {"A": 1, "T": 300}, {"k": 0.2}, estimate=["k"]).fit(table)
    assert not model.weighted_
    assert model.parameters_["k"] == pytest.approx(0.6, rel=0.25)


def test_an_unweighted_fit_says_what_relative_noise_costs():
    times = np.linspace(0, 30, 31)
    noise = np.random.default_rng(0).normal(1, 0.2, len(times))
    table = pd.DataFrame({"t": times, "A": np.exp(0.3 * times) * noise})
    model = hq.HybridODE(decay, {"A": 1.0}, {"k": -0.25}, estimate=["k", "A"])
    assert 'sigma="estimate"' in repr(model.fit(table))
    assert 'sigma="estimate"' not in repr(model.fit(table, sigma="estimate"))
    assert model.parameters_["k"] == pytest.approx(-0.3, abs=0.02)


def test_a_hybrid_cannot_be_unweighted():
    with pytest.raises(ValueError, match="without a network"):
        build(correct=["A"]).fit(run(), sigma="equal")


@pytest.mark.parametrize("cells", [{4: 3.0}, {0: 0.1}, {8: 0.9}, dict.fromkeys([3, 4, 8], -999)])
def test_gross_errors_give_the_fit_of_blank_cells(cells):
    table = run()
    model = build(["k", "A"]).fit(changed(table, cells))
    blank = build(["k", "A"]).fit(changed(table, dict.fromkeys(cells, np.nan)))
    pd.testing.assert_frame_equal(model.summary(), blank.summary())
    assert dict(zip(model.outliers_["row"], model.outliers_["value"], strict=True)) == cells


def test_an_outlier_is_named_stays_out_and_may_be_kept(tmp_path):
    tables = {"B1": run(), "B2": changed(run(seed=1), {4: 3.0}).set_axis(range(10, 19))}
    hq.save(build().fit(tables), tmp_path / "model")
    model = hq.load(tmp_path / "model", rhs=decay)
    assert "A = 3 in row 14 of experiment 'B2'" in repr(model)
    assert np.ptp(model.profile("k").interval) < 0.02
    assert model.fit(tables, keep_outliers=True).rmse_["A"] > 0.5
    assert model.outliers_.empty


@pytest.mark.parametrize("options", [{"correct": ["A"], "hidden": (2,)}, {"varies": ["k"]}])
def test_hybrids_and_varying_runs_are_protected_too(options):
    first, second = run(0.28), run(0.32, seed=1)
    model = build(**options).fit([first, changed(second, {4: 999})], max_iter=5)
    blank = build(**options).fit([first, changed(second, {4: np.nan})], max_iter=5)
    assert model.outliers_[["experiment", "row"]].to_numpy().tolist() == [[1, 4]]
    pd.testing.assert_frame_equal(*(each.predict(TIMES, level=0.9) for each in (model, blank)))


def test_a_hybrid_without_estimated_parameters_is_protected_too():
    model = build([], correct=["A"], hidden=(2,)).fit(changed(run(), {4: 999}), max_iter=5)
    assert model.outliers_["row"].tolist() == [4]


def test_an_experiment_may_consist_of_its_outlier():
    tables = [row for _, row in changed(run(), {4: 999}).groupby("t")]
    assert build().fit(tables[1:]).outliers_["row"].tolist() == [4]


@pytest.mark.parametrize(
    "tables",
    [
        [changed(run(start=0.3), {0: 1.0})],  # a fast phase is over by the second sample
        [run(k=2.5)],  # its first value dwarfs the others, and the model explains it
        [changed(run(times=np.linspace(0, 8, 21)), {19: 2.1, 20: 1.9})],  # a feed went unrecorded
        [changed(run(seed=seed), {6: 2 + seed / 10}) for seed in range(3)],  # a peak in each run
    ],
)
def test_what_the_process_did_is_not_set_aside(tables):
    assert build(["k", "A"]).fit(tables).outliers_.empty


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("k", "estimate", "first"), [(4, ["k", "A"], 0), (2.5, ["k"], 1)])
def test_the_one_telling_sample_of_a_fast_reaction_is_fitted(k, estimate, first, seed):
    table = run(k, seed=seed)[first:]
    plain = build(estimate).fit(table, keep_outliers=True)
    pd.testing.assert_frame_equal(build(estimate).fit(table).summary(), plain.summary())


def test_a_placeholder_goes_though_a_fast_reactions_first_sample_stays():
    table = changed(run(k=4, times=np.arange(11.0)), {6: 999})
    assert build(["k", "A"]).fit(table).outliers_["row"].tolist() == [6]


def filling(t, y, p):
    return {"V": p["q"] + 0 * y["V"]}


def test_a_new_runs_band_holds_the_spread_that_the_analysis_of_variance_gives(tmp_path):
    rng, times = np.random.default_rng(0), TIMES[1:]
    volumes = np.outer(rng.normal(2, 0.2, 12), times) + rng.normal(0, 0.1, (12, 8))
    tables = [pd.DataFrame({"t": times, "V": row}) for row in volumes]
    slopes = volumes @ times / (times @ times)
    model = hq.HybridODE(filling, {"V": 0.0}, {"q": 1.0}, estimate=["q"]).fit(tables)
    hq.save(model, tmp_path / "model")
    model = hq.load(tmp_path / "model", rhs=filling)
    assert model.parameters_["q"] == pytest.approx(slopes.mean(), rel=1e-6)
    assert "varies=['q']" in repr(model)

    band = model.predict([0.0, 1.0], level=0.95, noise=True)
    at_start, later = band["V_upper"] - band["V"]
    assert at_start == pytest.approx(2 * 0.1, rel=0.2)  # the noise within a run
    of_rate = stats.t(11).ppf(0.975) * slopes.std(ddof=1) * np.sqrt(1 + 1 / 12)
    assert later == pytest.approx(np.hypot(of_rate, at_start), rel=0.05)

    samples = pd.DataFrame({"t": times[:4], "V": 2.3 * times[:4]})
    assert model.predict([10.0], given=samples)["V"].item() == pytest.approx(23, abs=0.1)


def test_the_band_of_a_new_run_does_not_depend_on_the_guess():
    tables = [run(0.09), run(0.12, seed=1)]
    models = (hq.HybridODE(decay, {"A": 1}, {"k": k}, estimate=["k"]) for k in (0.1, 1.0))
    near, far = (model.fit(tables).predict(TIMES, level=0.95) for model in models)
    np.testing.assert_allclose(near, far, atol=1e-3)


def test_two_similar_starts_do_not_suggest_a_negative_one():
    model = build().fit([run(), run(start=1.2, seed=1)], initial="measured")
    assert 0 < model.predict([0.0], level=0.95)["A_lower"].item() < 0.5


@pytest.mark.parametrize("rows", [[2], [1, 2, 3, 4]])
def test_the_band_reaches_a_batch_that_is_unlike_any_before(rows):
    tables = [run(k, seed=seed) for seed, k in enumerate([0.27, 0.3, 0.33, 0.29, 0.31])]
    model = build(varies=["k"]).fit(tables)
    band = model.predict([8.0], given=run(0.6, seed=8).loc[rows], level=0.95).iloc[0]
    assert band["A_lower"] < np.exp(-0.6 * 8) < band["A_upper"]


def test_unfitted_models_share_no_table_of_outliers():
    assert build().outliers_ is not build().outliers_


def test_runs_that_are_alike_keep_the_band_of_the_fit():
    tables = [run(seed=seed) for seed in range(4)]
    model = build().fit(tables)
    new, fitted = (model.predict(data, level=0.95, noise=True) for data in (TIMES, tables[0]))
    pd.testing.assert_frame_equal(new, fitted)


def test_only_a_new_runs_start_is_as_uncertain_as_the_fitted_starts_differ():
    starts = np.array([0.7, 0.9, 1.0, 1.1, 1.3])
    tables = [run(start=start, seed=seed) for seed, start in enumerate(starts)]
    model = build().fit(tables, initial="measured")
    new = model.predict(TIMES, level=0.95)
    expected = stats.t(4).ppf(0.975) * starts.std(ddof=1) * np.sqrt(1 + 1 / 5)
    assert half_width(new)[0] == pytest.approx(expected, rel=0.07)
    pd.testing.assert_frame_equal(model.predict(TIMES, level=0.95, given=pd.DataFrame()), new)
    assert half_width(model.predict(tables[0], level=0.95)).max() < 0.02
    assert half_width(model.predict(TIMES, initial={"A": 1.2}, level=0.95)).max() < 0.02


@pytest.mark.parametrize("start", ["of one short run", "new", "measured", "given"])
def test_an_analysis_of_the_posterior_is_as_wide_as_the_band(start):
    tables = [run(start=value, seed=seed) for seed, value in enumerate([0.8, 1.0, 1.1, 1.2])]
    initial = {"measured": "measured", "given": {"A": 1.2}}.get(start)
    model = build(["k", "A"]).fit(run()[1::2] if start == "of one short run" else tables)
    plan = pd.DataFrame({"t": [0.0, 2.0], "A": [1.2, np.nan]})
    band = model.predict(plan, initial=initial, level=0.95)
    result = hq.analyze(model.response(plan, initial=initial), model.posterior(), method="pem")
    assert 1.96 * result["A"].sd[1] == pytest.approx(half_width(band)[1], rel=0.03)


@pytest.mark.parametrize("guess", [{"k1": 0.01, "k2": 0.3}, {"k1": 0.3, "k2": 1e-5}])
def test_what_rests_on_an_unidentified_parameter_has_no_finite_band(guess):
    def parallel(t, y, p):
        return {"A": -(p["k1"] + p["k2"]) * y["A"], "B": p["k1"] * y["A"]}

    model = hq.HybridODE(parallel, {"A": 1, "B": 0}, guess, estimate=list(guess), positive=["B"])
    band = model.fit(run()).predict([0, 8], level=0.95)
    assert band[["B_lower", "B_upper"]].to_numpy().tolist() == [[0, 0], [0, np.inf]]
    assert model.predict([8], level=0.95, given=run()[:3])["B_upper"].item() == np.inf
    only_the_sum = build().fit(run()).predict([0, 8], level=0.95)
    np.testing.assert_allclose(half_width(band), half_width(only_the_sum), rtol=0.1)
