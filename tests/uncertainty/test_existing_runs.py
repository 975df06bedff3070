"""`analyze_runs`, and campaigns that start from a table. All tables are simulated."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import hybriduq as hq

pytestmark = pytest.mark.filterwarnings("error")
INPUTS = dict.fromkeys("abc", stats.norm())


def table_of(x, noise=0.0):
    a, b, c = x.T
    return pd.DataFrame({"a": a, "b": b, "c": c, "y": a + 2 * b + a * c + noise})


def random(*shape):
    return np.random.default_rng(0).normal(size=shape)


def true_error(result, noise=0):
    one, variance = result["y"], 6 + noise
    moments = np.array([one.mean, one.sd - variance**0.5]) / variance**0.5
    first, total = np.array([[1, 4, 0], [2, 4, 1]]) / variance
    return np.abs([*moments, *(one.first_order - first), *(one.total_order - total)]).max()


def test_a_file_of_random_runs(tmp_path):
    table = table_of(random(100, 3)).assign(run=range(100), remark="ok", feed=2.5)
    hq.write_table(
        table.assign(twice=2 * table.y).rename(columns={"a": "A"}), tmp_path / "runs.csv"
    )
    result = hq.analyze_runs(tmp_path / "runs.csv", INPUTS | {"feed": 2.5, "absent": 1})
    assert (result.outputs, result.n_runs, result.uncovered) == (["y", "twice"], 100, 0)
    assert result["twice"].variance == pytest.approx(24, rel=1e-3)
    assert result.converged
    assert 0.02 < result.unseen < 0.06


@pytest.mark.parametrize("n", [200, 3000])
def test_noise_is_credited_to_no_input(n):
    x = random(n, 4)
    result = hq.analyze_runs(table_of(x[:, :3], x[:, 3]), INPUTS)
    assert true_error(result, 1) <= result.error < 3.5 / n**0.5
    assert result["y"].noise_variance == pytest.approx(1, abs=5 / n**0.5)


def test_a_fit_to_a_jump_does_not_run_wild_in_the_tails():
    a, b = random(2, 300)
    result = hq.analyze_runs(
        {"a": a, "b": b, "y": 1.0 * (a + b > 0)}, {"a": stats.norm(), "b": stats.norm()}
    )
    assert result["y"].sd == pytest.approx(0.5, rel=min(result.error, 0.15))
    np.testing.assert_allclose(result["y"].first_order, 1 / 3, atol=result.error)


@pytest.mark.parametrize("seed", range(4))
def test_a_trip_that_few_rows_show_is_within_the_error(seed):
    a, b, c = np.random.default_rng(seed).normal(size=(3, 100))
    c[0] = 2.5  # at least one row has tripped
    result = hq.analyze_runs({"a": a, "b": b, "c": c, "y": a + b - 6 * (c > 2)}, INPUTS)["y"]
    p = stats.norm.sf(2)
    variances = np.array([1, 1, 36 * p * (1 - p)])
    assert result.sd == pytest.approx(variances.sum() ** 0.5, rel=min(result.error, 0.5))
    np.testing.assert_allclose(result.total_order, variances / variances.sum(), atol=result.error)


def test_a_trip_that_few_rows_of_a_wide_table_show_is_within_the_error():
    a, b, c = np.random.default_rng(0).uniform(-6, 6, (3, 100))
    a[0] = b[0] = c[0] = 0
    trips = a**2 + b**2 + c**2 < 1  # a fifth of the inputs' probability, in a row or two
    result = hq.analyze_runs({"a": a, "b": b, "c": c, "y": a + b - 3 * trips}, INPUTS)["y"]
    assert result.mean == pytest.approx(-3 * stats.chi2.cdf(1, 3), abs=result.error * result.sd)


def test_a_file_is_read_with_options_and_its_run_numbers_are_no_output(tmp_path):
    table = table_of(random(60, 3)).assign(metal=["Pd", "PT", "pt "] * 20)
    table.sample(45, random_state=0).to_csv(tmp_path / "runs.csv")
    with (tmp_path / "runs.csv").open("a") as file:
        file.write("% RSD,1,2,3,4,\n")
    inputs = INPUTS | {"metal": hq.Choice(["Pd", "Pt"])}
    with pytest.raises(ValueError, match="last_row=46"):
        hq.analyze_runs(tmp_path / "runs.csv", inputs)
    result = hq.analyze_runs(tmp_path / "runs.csv", inputs, last_row=46)
    assert (result.outputs, result.n_runs) == (["y"], 45)
    assert result["y"].variance == pytest.approx(6, rel=0.01)
    assert hq.Campaign(inputs, tmp_path).add(tmp_path / "runs.csv", last_row=46) == 45


def test_a_campaign_takes_no_row_index_for_an_output(tmp_path):
    campaign = hq.Campaign(INPUTS, tmp_path)
    runs = campaign.ask()
    runs.assign(y=runs.a).sample(frac=1, random_state=0).to_csv(tmp_path / "told.csv")
    campaign.tell(tmp_path / "told.csv")
    with pytest.warns(RuntimeWarning, match="not finished"):
        assert campaign.result().outputs == ["y"]


def test_nor_does_it_in_a_first_table_of_five_runs(tmp_path):
    campaign = hq.Campaign(INPUTS, tmp_path)
    runs = campaign.ask()
    finished = runs.assign(y=runs.a)
    finished[:5].to_csv(tmp_path / "told.csv")
    campaign.tell(tmp_path / "told.csv", partial=True)
    campaign.tell(finished[5:])
    with pytest.warns(RuntimeWarning, match="not finished"):
        assert campaign.result().outputs == ["y"]


def test_drifting_plant_data_tell_less_than_their_number():
    x = signal.lfilter([(1 - 0.8**2) ** 0.5], [1, -0.8], random(400, 4), axis=0)
    table = table_of(x[:, :3], x[:, 3])
    in_order = hq.analyze_runs(table, INPUTS)
    assert true_error(in_order, 1) <= in_order.error
    assert in_order.error > 1.5 * 3 * (1 / 7 / 400) ** 0.5


@pytest.mark.parametrize("width", [4, 7])
def test_the_result_is_for_the_inputs_however_wide_the_table(width):
    x = np.random.default_rng(0).uniform(-width, width, (120, 3))
    result = hq.analyze_runs(table_of(x), INPUTS)
    assert true_error(result) <= result.error + 1e-4 < 0.01


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (random(200, 3).clip(-9, [9, 0.5, 9]), r"b runs from -\d.\d+ to 0.5, which leaves out 3\d"),
        (random(200, 3) * [1, 1, 0], "c runs from -?0 to -?0"),
        (random(200, 3) @ [[1, 0.99, 0], [0, 0.14, 0], [0, 0, 1]], r"a and b .* of 0\.99"),
        (random(200, 3) + np.sign(random(200, 3)) * [1, 0, 0], "no row between -1"),
    ],
)
def test_a_table_that_leaves_inputs_out_says_so_and_allows_for_it(x, message):
    with pytest.warns(RuntimeWarning, match=message):
        result = hq.analyze_runs(table_of(x), INPUTS)
    assert true_error(result) <= result.error
    assert result.error > result.uncovered > 0.25
    assert "does not cover" in repr(result)


def test_a_factorial_design_of_four_levels_covers_its_ranges():
    x = np.indices((4, 4, 4)).reshape(3, -1).T / 1.5 - 1
    result = hq.analyze_runs(table_of(x), dict.fromkeys("abc", stats.uniform(-1, 2)))
    assert result.uncovered == 0
    assert result["y"].variance == pytest.approx(5 / 3 + 1 / 9, rel=0.01)


def test_correlated_columns_cover_correlated_inputs():
    x = random(150, 3) @ [[1, 0.8, 0], [0, 0.6, 0], [0, 0, 1]]
    result = hq.analyze_runs(table_of(x), hq.Correlated(INPUTS, {("a", "b"): 0.8}))["y"]
    assert result.variance == pytest.approx(9.2, rel=1e-3)
    assert result.total_order["b"] == pytest.approx(4 * 0.36 / 9.2, abs=1e-3)


def test_bounds_over_a_box_from_a_table():
    inputs = INPUTS | {"b": hq.PBox(stats.norm, loc=(-0.3, 0.3), scale=1)}
    result = hq.analyze_runs(table_of(random(120, 3)), inputs)["y"]
    assert result.mean_bounds == pytest.approx((-0.6, 0.6), abs=1e-3)


def test_blanks_are_an_error_unless_they_are_skipped():
    table = table_of(random(150, 3))
    table.loc[table.a > 1.3, "y"] = np.nan
    with pytest.raises(hq.FailedRunsError, match="has no 'y'"):
        hq.analyze_runs(table, INPUTS)
    table.loc[7, "c"] = np.nan
    with pytest.raises(ValueError, match="'c' at index 7"):
        hq.analyze_runs(table, INPUTS)
    with pytest.warns(RuntimeWarning, match="left out"):
        result = hq.analyze_runs(table, INPUTS, failed="skip")
    assert result.failures.region.startswith("a ≥ 1.3")
    assert true_error(result) <= result.error


@pytest.mark.parametrize(
    ("change", "inputs", "message"),
    [
        (lambda t: t.drop(columns="b"), {}, "no column 'b'"),
        (lambda t: t.drop(columns="y"), {}, "no output"),
        (lambda t: t[:0], {}, "no rows"),
        (lambda t: t[:3], {}, "4 points or more"),
        (lambda t: t.to_numpy(), {}, "columns have names"),
        (lambda t: t.assign(a="high"), {}, "not a number"),
        (lambda t: t, {"c": 1.0}, "not its fixed value"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(change, inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hq.analyze_runs(change(table_of(random(20, 3))), INPUTS | inputs)


def finish(campaign):
    asked = 0
    while len(runs := campaign.ask()):
        asked += campaign.tell(runs.assign(y=table_of(runs[list(INPUTS)].to_numpy()).y))
    return asked


def test_a_campaign_asks_only_for_what_a_table_leaves_open(tmp_path):
    campaign = hq.Campaign(INPUTS, tmp_path, unseen=0.03)
    table = table_of(random(150, 3))
    assert (campaign.add(table), campaign.add(table)) == (150, 0)
    with pytest.warns(RuntimeWarning, match="not finished"):
        assert campaign.result().n_runs == 150
    asked = finish(campaign)
    result = campaign.result()
    assert result.n_runs - 150 == asked < 40
    assert true_error(result) < 0.01


def test_a_campaign_fills_in_what_a_narrow_table_misses(tmp_path):
    campaign = hq.Campaign(INPUTS, tmp_path, unseen=1)
    campaign.add(table_of(0.3 * random(30, 3)))
    assert 60 < finish(campaign) < 150
    assert true_error(campaign.result()) < 0.01
