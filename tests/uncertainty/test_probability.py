"""`failure_probability` against closed forms.

A stated error holds 95% of the time, so a single estimate is held to twice that error.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import hybriduq as hq

NORMAL = stats.norm()
PAIR = {"a": NORMAL, "b": NORMAL}
POSITIVE = {"y": (0, None)}


def estimate(margin, inputs, specification=POSITIVE, **options):
    return hq.failure_probability(
        lambda **x: {"y": margin(**x)}, inputs, specification=specification, **options
    )


def assert_close(found, upper, lower=None, runs=2_000):
    assert found.converged and found.error <= 0.1
    assert found.bounds == pytest.approx((lower or upper, upper), rel=2 * found.error, abs=0)
    assert found.n_runs <= runs


@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(exponent=st.floats(-8, -0.1), d=st.integers(1, 5), unit=st.sampled_from([1e-9, 1, 1e9]))
def test_a_flat_limit_at_any_distance_and_in_any_unit(exponent, d, unit):
    distance = NORMAL.isf(10**exponent)
    inputs = {f"x{i}": stats.norm(0, unit) for i in range(d)}
    found = estimate(lambda **x: distance * unit - sum(x.values()) / np.sqrt(d), inputs)
    assert_close(found, 10**exponent)


def test_the_likeliest_failure_fails_and_is_the_design_point():
    found = estimate(lambda a, b, c: c - 3 * a - 4 * b, PAIR | {"c": 25})
    point = found.likeliest_failure
    assert point == pytest.approx({"a": 3, "b": 4, "c": 25}, abs=0.2)
    assert 3 * point["a"] + 4 * point["b"] > 25
    assert f"{found.probability:.3g}" in repr(found)


def test_fifty_skewed_inputs():
    inputs = {f"x{i}": stats.gamma(3) for i in range(50)}
    limit = stats.gamma(150).isf(1e-6)
    assert_close(estimate(lambda **x: limit - sum(x.values()), inputs), 1e-6)


def test_a_mode_that_does_not_show_at_the_centre_is_found():
    inputs = PAIR | {"c": NORMAL, "d": NORMAL}
    found = estimate(lambda a, b, c, d: np.minimum(6 - a - b, 10 * (5.6 + c - d)), inputs)
    assert_close(found, 1 - NORMAL.cdf(np.array([6, 5.6]) / np.sqrt(2)).prod())


def test_the_weakest_of_five_parts_as_one_output():
    inputs = {f"x{i}": NORMAL for i in range(5)}
    found = estimate(lambda **x: 4 + np.min(list(x.values()), axis=0), inputs)
    assert_close(found, 1 - NORMAL.cdf(4) ** 5, runs=1_500)


def test_every_limit_counts_at_every_element_of_a_curve():
    found = hq.failure_probability(
        lambda a, b: {"level": a, "curve": np.outer(b, np.sin(np.linspace(0, np.pi, 101)))},
        PAIR,
        {"level": (-4, 4), "curve": (None, 3.8)},
    )
    assert_close(found, 1 - (1 - 2 * NORMAL.sf(4)) * NORMAL.cdf(3.8))


@pytest.mark.parametrize(
    "output",
    [np.sign, lambda gap: np.minimum(gap, 0), lambda gap: np.where(gap > 0, 9 + gap, -300)],
)
def test_an_output_may_be_flat_or_jump(output):
    assert_close(estimate(lambda a, b: output(6 - a - b), PAIR), NORMAL.sf(6 / np.sqrt(2)))


def test_correlated_inputs_stay_correlated():
    inputs = hq.Correlated(dict.fromkeys("ab", stats.lognorm(0.5)), {("a", "b"): 0.8})
    exact = NORMAL.sf(np.log(100) / (0.5 * np.sqrt(3.6)))
    assert_close(estimate(lambda a, b: 100 - a * b, inputs), exact)


def test_the_members_of_an_ensemble_are_averaged():
    limits = np.array([5, 3.5, 6, 4, 3.6])
    inputs = {"a": NORMAL, "member": hq.Ensemble(5)}
    found = estimate(lambda a, member: limits[member.astype(int)] - a, inputs)
    assert_close(found, NORMAL.sf(limits).mean())


def test_discrete_inputs_alone_are_counted():
    inputs = {"member": hq.Ensemble(4), "leaks": stats.poisson(0.5)}
    found = estimate(lambda member, leaks: 5.5 + member - leaks, inputs)
    assert found.probability == pytest.approx(inputs["leaks"].sf([5, 6, 7, 8]).mean())
    assert (found.error, found.likeliest_failure) == (0, {"member": 0, "leaks": 6})


DRAWS = np.random.default_rng(0).standard_normal(100_000)
POSTERIOR = {"draw": hq.Ensemble(200, is_endless=True)}


def test_a_posterior_gets_as_many_draws_as_its_probability_needs():
    found = estimate(lambda draw: 2.3 - DRAWS[draw.astype(int)], POSTERIOR)
    assert_close(found, NORMAL.sf(2.3), runs=100_002)
    assert found.error > 0.05
    assert DRAWS[int(found.likeliest_failure["draw"])] > 2.3


@pytest.mark.parametrize("limit", [3.2, 9])
def test_draws_that_hardly_fail_give_a_confidence_limit(limit):
    found = estimate(lambda draw: limit - DRAWS[draw.astype(int)], POSTERIOR, max_runs=3_000)
    assert (found.bounds[0], found.error, found.n_runs) == (0, np.inf, 3_000)
    assert max(NORMAL.sf(limit), 2.9 / 3_000) < found.probability < 0.01


def test_draws_beside_a_random_input_stand_for_the_whole_posterior():
    # The first 200 draws end at 2.0, and alone would give a third too little.
    found = estimate(
        lambda a, draw: 3.5 - a - 0.7 * DRAWS[draw.astype(int)], POSTERIOR | {"a": NORMAL}
    )
    assert_close(found, NORMAL.sf(3.5 / np.hypot(1, 0.7)), runs=50_000)


def test_a_fixed_sample_is_run_at_its_own_members_only():
    fits, inputs = DRAWS[:100], {"draw": hq.Ensemble(100, is_sample=True)}
    alone = estimate(lambda draw: 1 - fits[draw.astype(int)], inputs)
    assert alone.probability == pytest.approx(np.mean(fits > 1))
    beside = estimate(lambda a, draw: 3 - a - fits[draw.astype(int)], inputs | {"a": NORMAL})
    assert_close(beside, NORMAL.sf(3 - fits).mean(), runs=5_000)


def test_a_narrow_peak_inside_an_interval_is_found():
    def margin(a, w):
        return 4.5 - a - 0.5 * w - 2 * np.exp(-(((w - 0.3) / 0.03) ** 2))

    found = estimate(margin, {"a": NORMAL, "w": (0, 1)}, rng=1, max_runs=600, rtol=0.3)
    assert found.worst_case["w"] == pytest.approx(0.3, abs=0.04)
    assert found.probability > 3 * NORMAL.sf(4)


def test_an_isolated_failure_region_is_within_unseen_or_else_counted():
    def margin(a, b):
        return 4.5 - a - 20 * (np.abs(b - 1.2) < 0.025)

    island = NORMAL.cdf(1.225) - NORMAL.cdf(1.175)
    hasty = estimate(lambda a, b: 4.5 - a, PAIR)
    assert island < hasty.unseen <= 0.05
    assert f"{hasty.unseen:.2g}" in repr(hasty)
    found = estimate(margin, PAIR, unseen=0.001, rtol=0.3, max_runs=12_000)
    assert found.probability == pytest.approx(island, rel=2 * found.error)
    assert found.unseen <= 0.001


def test_the_checks_of_a_noisy_model_keep_within_max_runs():
    rng = np.random.default_rng(0)
    found = estimate(lambda a, b: 3 - a - b + rng.normal(0, 0.3, len(a)), PAIR, max_runs=100)
    assert found.n_runs <= 100


def test_a_choice_beside_a_continuous_input():
    inputs = {"a": NORMAL, "metal": hq.Choice(["Pd", "Ni", "Pt"], weights=[0.6, 0.01, 0.39])}
    found = estimate(lambda a, metal: np.where(metal == "Ni", 2.5, 4.5) - a, inputs)
    assert_close(found, 0.01 * NORMAL.sf(2.5) + 0.99 * NORMAL.sf(4.5))
    assert found.likeliest_failure["metal"] == "Ni"


def test_the_bounds_of_a_p_box_may_lie_inside_it():
    inputs = {"a": hq.PBox(stats.norm, loc=(-0.5, 0.2), scale=(0.9, 1))}
    found = estimate(lambda a: a, inputs, {"y": (-4, 4)})
    assert_close(found, NORMAL.sf(3.5) + NORMAL.sf(4.5), lower=2 * NORMAL.sf(4 / 0.9))
    assert found.worst_case["a"].mean() == pytest.approx(-0.5, abs=0.02)


def test_the_lower_bound_is_zero_if_part_of_an_interval_is_safe():
    found = estimate(lambda a, limit: limit - a, {"a": stats.uniform(), "limit": (0.99, 1.5)})
    assert found.converged
    assert found.bounds == pytest.approx((0, 0.01), rel=2 * found.error, abs=0)


@pytest.mark.parametrize("margin", [lambda a, b: 3 - np.sin(a) - np.cos(b), lambda a, b: 0 * a])
def test_no_failure_gives_a_confidence_limit(margin):
    found = estimate(margin, PAIR, max_runs=400)
    assert found.bounds[0] == 0
    assert 3 / 400 < found.probability < 0.05
    assert (found.converged, found.error, found.likeliest_failure) == (False, np.inf, None)
    assert "below" in repr(found)


def test_certain_failure():
    assert_close(estimate(lambda a, b: -1 - a**2, PAIR), 1)


@pytest.mark.parametrize(("a", "max_runs"), [(NORMAL, 130), (hq.PBox(stats.norm, loc=(0, 1)), 50)])
def test_max_runs_caps_the_calls(a, max_runs):
    calls = []

    def margin(a, b):
        calls.append(a)
        return 5 - a - b

    found = estimate(margin, {"a": a, "b": NORMAL}, max_runs=max_runs, rtol=0.01, vectorized=False)
    assert len(calls) == found.n_runs <= max_runs
    assert found.probability > 0 and not found.converged


def test_a_store_resumes(tmp_path):
    sizes = []

    def margin(a, b):
        sizes.append(len(a))
        return 5 - a - b

    first = estimate(margin, PAIR, store=tmp_path / "runs")
    sizes.clear()
    assert estimate(margin, PAIR, store=tmp_path / "runs") == first
    assert sum(sizes) < 10


def test_a_run_without_a_result_raises_or_counts_as_a_failure():
    def margin(a, b):
        return np.where(b > 3, np.nan, 3 - a)

    with pytest.raises(hq.FailedRunsError):
        estimate(margin, PAIR)
    found = estimate(margin, PAIR, failed="skip")
    assert_close(found, 1 - NORMAL.cdf(3) ** 2, runs=5_000)
    assert found.n_skipped > 0


def test_scattered_crashes_are_counted_plainly_once_learning_stalls(monkeypatch):
    def margin(a, b):
        return np.where(1e6 * a % 1 < 0.1, np.nan, 6 - a - b)

    # A small surrogate stalls sooner, which keeps this test quick.
    monkeypatch.setattr("hybriduq.uncertainty._rare.training_set.CAPACITIES", (60, 60))
    found = estimate(margin, PAIR, failed="skip", max_runs=2_000)
    assert found.probability == pytest.approx(0.1, rel=2 * found.error)
    assert found.error < 0.27  # as from 650 plain runs


def test_a_default_limit_that_is_too_low_for_unseen_warns(monkeypatch):
    monkeypatch.setattr("hybriduq.uncertainty.probability.SLOW_MODEL_RUNS", 600)
    with pytest.warns(RuntimeWarning, match="unseen=0.01 needs max_runs=1197"):
        found = estimate(lambda a: 3 - a, {"a": NORMAL}, unseen=0.01, vectorized=False)
    assert found.unseen > 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"specification": {}}, "at least one output"),
        ({"specification": {"y": (2, 1)}}, "'y' needs limits"),
        ({"specification": {"y": (None, None)}}, "'y' needs limits"),
        ({"specification": {"z": (0, None)}}, r"output 'z'.*\['y'\]"),
        ({"rtol": 10}, "rtol is a relative error"),
        ({"unseen": 0}, "unseen must be a probability"),
        ({"max_runs": 10}, "50 or more"),
        ({"inputs": {"a": 1, "b": 2}}, "1 to 100 uncertain inputs"),
    ],
)
def test_bad_problems_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        estimate(lambda a, b: a + b, **{"inputs": PAIR} | change)
