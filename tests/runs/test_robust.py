import numpy as np
import pytest
from scipy import stats

import hybriduq as hq

LOAD = hq.PBox(stats.norm, loc=(9, 10), scale=(1, 2))


def plant(load, size):
    return {"reserve": size - load, "cost": 3 * size + load}


def test_a_one_sided_limit_is_met_at_the_worst_quantile():
    best = hq.robust_optimum(
        plant,
        {"load": LOAD},
        {"size": (5, 30)},
        specification={"reserve": (0, None)},
        minimize="cost",
    )
    assert best.point["size"] == pytest.approx(10 + 2 * stats.norm.ppf(0.95), abs=0.02)
    assert best.objective == pytest.approx(3 * best.point["size"] + 9.5, abs=0.02)
    assert best.probability == pytest.approx(0.95, abs=0.003)
    assert (best.worst_case["load"].mean(), best.worst_case["load"].std()) == (10, 2)


def test_the_worst_case_may_be_interior_and_move_with_the_point():
    def resonant(load, frequency, size):
        return {"reserve": size - load - 4 * np.exp(-(((frequency - size / 20) / 0.3) ** 2))}

    best = hq.robust_optimum(
        resonant,
        {"load": stats.norm(10, 1), "frequency": (0, 1)},
        {"size": (5, 18)},
        specification={"reserve": (0, None)},
        minimize="size",
    )
    assert best.point["size"] == pytest.approx(14 + stats.norm.ppf(0.95), abs=0.03)
    assert best.worst_case["frequency"] == pytest.approx(best.point["size"] / 20, abs=0.03)


def test_correlated_inputs_stay_correlated():
    loads = hq.Correlated({"a": stats.norm(), "b": stats.norm()}, {("a", "b"): 0.8})
    best = hq.robust_optimum(
        lambda a, b, size: {"reserve": size - a - b},
        loads,
        {"size": (0, 10)},
        specification={"reserve": (0, None)},
        minimize="size",
    )
    assert stats.norm(0, 3.6**0.5).cdf(best.point["size"]) == pytest.approx(0.95, abs=0.005)


@pytest.mark.parametrize("vectorized", [True, False])
def test_fixed_inputs_give_the_nominal_optimum_in_any_units(vectorized):
    best = hq.robust_optimum(
        lambda demand, a, b: {"cost": 1e9 * (a + 4 * b), "output": 1e-8 * a * b / demand},
        {"demand": 4.0},
        {"a": (0.1, 10), "b": (0.1, 10)},
        specification={"output": (1e-8, np.inf)},
        minimize="cost",
        vectorized=vectorized,
    )
    assert best.point == pytest.approx({"a": 4, "b": 1}, rel=0.03)
    assert best.objective == pytest.approx(8e9, rel=2e-3)
    assert best.probability == 1


def test_several_limits_hold_together():
    best = hq.robust_optimum(
        lambda e, f, rate: {"x": rate * e, "curve": np.outer(rate * f, [0.5, 1])},
        {"e": stats.norm(), "f": stats.norm()},
        {"rate": (0.1, 2)},
        specification={"x": (-1, 1), "curve": (None, 1)},
        maximize="rate",
        probability=0.9,
    )
    inside = stats.norm.cdf(1 / best.point["rate"])
    assert (2 * inside - 1) * inside == pytest.approx(0.9, abs=0.01)


PROBLEM = {
    "decisions": {"size": (5, 11)},
    "specification": {"reserve": (0, None)},
    "minimize": "size",
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, r"closest, \{'size': 11.0\}, reaches 0\.[78]"),
        ({"decisions": {"size": (11, 5)}}, "'size' needs a range"),
        ({"decisions": {"volume": (5, 11)}}, "no input named 'volume'"),
        ({"decisions": {"load": (5, 11)}}, "both an input and a decision"),
        ({"specification": {"reserve": 0}}, "'reserve' needs limits"),
        ({"specification": {"purity": (0, None)}}, "output 'purity'"),
        ({"maximize": "cost"}, "either minimize"),
        ({"probability": 95}, "between 0.5 and 1"),
    ],
)
def test_bad_problems_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        hq.robust_optimum(plant, {"load": stats.norm(10, 1.2)}, **PROBLEM | change)


@pytest.mark.parametrize(
    ("output", "high", "exact"),
    [
        (lambda k, tau: k * tau / (1 + k * tau), 1e3, lambda k: 4 / k),
        (lambda k, tau: k * tau / (1 + k * tau), 1e5, lambda k: 4 / k),
        (lambda k, tau: np.clip(k * (tau - 16), 0, 1), 20, lambda k: 16 + 0.8 / k),
        (lambda k, tau: 1 / (1 + (tau * k - 3) ** 2 / 16), 60, lambda k: 1 / k),
    ],
)
def test_a_generous_range_or_a_flat_margin_does_not_hide_the_optimum(output, high, exact):
    law = stats.norm(0.5, 0.07)
    best = hq.robust_optimum(
        lambda k, tau: {"y": output(k, tau)},
        {"k": law},
        {"tau": (1, high)},
        specification={"y": (0.8, None)},
        minimize="tau",
    )
    assert best.point["tau"] == pytest.approx(exact(law.ppf(0.05)), rel=4e-3)


@pytest.mark.parametrize(("allowed", "seed"), [(0.05, 0), (1e-3, 1), (1e-7, 2)])
def test_the_point_really_meets_its_probability_and_gives_little_away(allowed, seed):
    best = hq.robust_optimum(
        lambda size, **loads: {"reserve": size - sum(loads.values())},
        {f"load{i}": stats.gamma(2) for i in range(6)},
        {"size": (0, 100)},
        specification={"reserve": (0, None)},
        minimize="size",
        probability=1 - allowed,
        rng=seed,
    )
    exact = stats.gamma(12).isf(allowed)
    assert 0.999 * exact <= best.point["size"] <= 1.02 * exact
    assert 1 - best.probability == pytest.approx(stats.gamma(12).sf(best.point["size"]), rel=0.2)


def test_two_limits_with_opposite_worst_cases_hold_at_a_high_probability():
    best = hq.robust_optimum(
        lambda e, centre, rate: {"x": centre + rate * e},
        {"e": hq.PBox(stats.norm, loc=(-0.5, 1), scale=(0.8, 1))},
        {"rate": (0.01, 2), "centre": (-1, 1)},
        specification={"x": (-1, 1)},
        maximize="rate",
        probability=0.9999,
    )
    x = stats.norm(best.point["centre"] + best.point["rate"] * np.array([-0.5, 1]), best.objective)
    assert 0.85e-4 <= np.max(x.cdf(-1) + x.sf(1)) <= 1.01e-4


@pytest.mark.parametrize("seed", range(3))
def test_the_better_of_two_peaks_is_found_far_from_the_centre(seed):
    def reactor(T, k):
        peaks = 0.5 * np.exp(-(((T - 345) / 15) ** 2)) + 0.9 * np.exp(-(((T - 390) / 8) ** 2))
        return {"yield": k * peaks}

    inputs, ranges = {"k": stats.norm(1, 0.05)}, {"T": (300, 400)}
    best = hq.robust_optimum(reactor, inputs, ranges, maximize="yield", rng=seed)
    assert best.point["T"] == pytest.approx(390, abs=0.1)


def test_the_cheaper_of_two_operating_windows_is_found():
    best = hq.robust_optimum(
        lambda e, T: {"reserve": np.maximum(0.6 - abs(T - 1), 2 - abs(T - 6)) + e},
        {"e": stats.norm(0, 0.1)},
        {"T": (0, 10)},
        specification={"reserve": (0, None)},
        minimize="T",
    )
    assert best.point["T"] == pytest.approx(0.4 + 0.1 * stats.norm.ppf(0.95), abs=0.005)


def heated_tank(k, tau, T):
    damkoehler = k * np.exp((T - 350) / 20) * tau
    return {
        "conversion": damkoehler / (1 + damkoehler),
        "cost": tau + ((T - 330) / 10) ** 2 + 0 * k,
    }


def cheapest_tank(model, k, **options):
    ranges, limit = {"tau": (1, 50), "T": (320, 380)}, {"conversion": (0.9, None)}
    return hq.robust_optimum(
        model, {"k": k}, ranges, specification=limit, minimize="cost", **options
    )


def least_cost(k):
    T = np.linspace(320, 380, 6001)
    return heated_tank(k, 9 / k / np.exp((T - 350) / 20), T)["cost"].min()


def test_a_model_may_read_a_plain_decision_as_one_number():
    law = stats.norm(1, 0.1)
    best = cheapest_tank(lambda k, tau, T: heated_tank(k, tau[0], T.max()), law)
    assert best.objective == pytest.approx(least_cost(law.ppf(0.05)), rel=0.005)


@pytest.mark.parametrize("vectorized", [True, False])
def test_a_model_may_fail_in_a_far_corner_of_the_ranges(vectorized):
    failures = []

    def fragile(k, tau, T):
        if np.any((T > 365) & (tau > 35)):
            failures.append(T)
            raise RuntimeError("No steady state.")
        return heated_tank(k, tau, T)

    best = cheapest_tank(fragile, hq.Choice([0.9, 1, 1.1]), vectorized=vectorized)
    assert best.objective == pytest.approx(least_cost(0.9), rel=0.005)
    assert failures


def test_failed_runs_on_the_way_from_the_centre_are_reported():
    with pytest.raises(hq.FailedRunsError):
        cheapest_tank(lambda k, tau, T: heated_tank(k, np.where(tau < 15, np.nan, tau), T), 1.0)


def test_the_scan_runs_each_value_of_a_discrete_input_once():
    assert cheapest_tank(heated_tank, hq.Choice([0.9, 1, 1.1])).n_runs < 1_000


def test_a_narrow_curved_valley_is_followed_to_its_end():
    best = hq.robust_optimum(
        lambda steep, a, b: {"cost": (1 - a) ** 2 + steep * (b - a**2) ** 2},
        {"steep": 100},
        {"a": (-2, 2), "b": (-1, 3)},
        minimize="cost",
    )
    assert best.point == pytest.approx({"a": 1, "b": 1}, abs=0.03)


def test_a_limit_may_have_a_kink_at_the_optimum():
    best = hq.robust_optimum(
        lambda load, a, b: {"cost": a + b, "reserve": np.minimum(a, b) - load},
        {"load": stats.norm(3, 1)},
        {"a": (0, 20), "b": (0, 8)},
        specification={"reserve": (0, None)},
        minimize="cost",
    )
    assert best.objective == pytest.approx(2 * stats.norm(3, 1).ppf(0.95), rel=0.005)


def test_the_worst_of_many_p_boxes_takes_few_samples():
    shares = 1 / np.arange(1, 21)
    best = hq.robust_optimum(
        lambda size, **loads: {"reserve": size - shares @ list(loads.values())},
        {f"load{i}": LOAD for i in range(20)},
        {"size": (0, 100)},
        specification={"reserve": (0, None)},
        minimize="size",
    )
    worst = stats.norm(10 * shares.sum(), 2 * np.linalg.norm(shares))
    assert 0.045 < worst.sf(best.point["size"]) < 0.0505
    assert best.n_runs < 500_000


def test_a_limit_that_does_not_bind_leaves_the_best_point():
    best = hq.robust_optimum(plant, {"load": LOAD}, **PROBLEM | {"decisions": {"size": (40, 50)}})
    assert (best.point, best.probability) == ({"size": 40}, 1)


@pytest.mark.parametrize(("probability", "size"), [(0.7, 3), (0.9, 5), (0.999, 9)])
def test_discrete_inputs_are_counted_exactly(probability, size):
    best = hq.robust_optimum(
        plant,
        {"load": hq.Choice([9, 3, 5], weights=[0.1, 0.7, 0.2])},
        {"size": (0, 20)},
        specification={"reserve": (0, None)},
        minimize="size",
        probability=probability,
    )
    assert best.point["size"] == pytest.approx(size, abs=0.01)
    assert best.probability >= probability - 1e-12


def test_a_rare_choice_beside_a_continuous_input_is_allowed_for():
    best = hq.robust_optimum(
        lambda pump, load, size: {"reserve": size - load - 6 * (pump == "worn")},
        {"pump": hq.Choice(["new", "worn", "spare"], [0.5, 0.004, 0.496]), "load": stats.norm()},
        {"size": (0, 20)},
        specification={"reserve": (0, None)},
        minimize="size",
        probability=0.999,
    )
    assert 0.25e-3 < 0.004 * stats.norm.sf(best.point["size"] - 6) < 1.02e-3


DRAWS = np.random.default_rng(0).standard_normal(20_000)


def headroom(size, draw):
    return {"spare": size - DRAWS[draw.astype(int)]}


@pytest.mark.parametrize("probability", [0.9, 0.99])
def test_a_few_draws_of_a_posterior_are_not_taken_for_all_of_it(probability):
    best = hq.robust_optimum(
        headroom,
        {"draw": hq.Ensemble(20, is_endless=True)},
        {"size": (0, 5)},
        specification={"spare": (0, None)},
        minimize="size",
        probability=probability,
    )
    assert 0.6 < stats.norm.sf(best.point["size"]) / (1 - probability) < 1


def test_a_fixed_sample_is_run_at_its_own_members_only():
    fits = DRAWS[:1_000]
    best = hq.robust_optimum(
        lambda size, draw: {"spare": size - fits[draw.astype(int)]},
        {"draw": hq.Ensemble(len(fits), is_sample=True)},
        {"size": (0, 5)},
        specification={"spare": (0, None)},
        minimize="size",
        probability=0.9,
    )
    three_errors = 3 * np.sqrt(0.1 / len(fits))
    assert np.mean(fits > best.point["size"]) == pytest.approx(0.1 - three_errors, abs=0.002)


@pytest.mark.parametrize("load", [0.0, stats.norm(0, 1e-3)])
def test_a_probability_beyond_all_draws_is_refused(load):
    inputs, limit = {"draw": hq.Ensemble(20, is_endless=True), "load": load}, {"spare": (0, None)}
    with pytest.raises(ValueError, match=r"20,000 draws cannot confirm.*less than 0\.99955"):
        hq.robust_optimum(
            lambda size, draw, load: headroom(size - load, draw),
            inputs,
            {"size": (0, 5)},
            specification=limit,
            minimize="size",
            probability=0.9999,
        )


def test_draws_beside_a_random_input_keep_the_probability():
    best = hq.robust_optimum(
        lambda size, draw, load: headroom(size - load, draw),
        {"draw": hq.Ensemble(20, is_endless=True), "load": stats.norm(0, 0.3)},
        {"size": (0, 5)},
        specification={"spare": (0, None)},
        minimize="size",
    )
    assert 0.03 < stats.norm.sf(best.point["size"], scale=np.hypot(1, 0.3)) < 0.05
