"""Noise and rounding are a share of the variance that no input is credited with."""

import numpy as np
import pytest
from scipy import stats

import hybriduq as hq

INPUTS = dict.fromkeys(["a", "b", "idle"], stats.norm())


def outlet(a, b, idle):
    return 316 + 3 * a + 2.7 * b


def noisy(sd):
    rng = np.random.default_rng(0)
    return lambda **x: outlet(**x) + rng.normal(0, sd, np.shape(x["a"]))


def assert_is_outlet(result, noise, rel):
    variance, allowed = 9 + 7.29 + noise, 1.5 * result.error
    assert result.noise_variance == pytest.approx(noise, rel=rel)
    assert (result.mean, result.sd) == pytest.approx((316, variance**0.5), abs=allowed * result.sd)
    for indices in (result.first_order, result.total_order):
        np.testing.assert_allclose(indices, np.array([9, 7.29, 0]) / variance, atol=allowed)


@pytest.mark.parametrize("vectorized", [True, False])
def test_slight_solver_noise_is_measured_at_little_cost(vectorized):
    result = hq.analyze(noisy(0.03), INPUTS, vectorized=vectorized, unseen=0.01)
    assert_is_outlet(result, 0.03**2, rel=0.3)
    assert result.converged
    assert result.n_runs < 500


@pytest.mark.parametrize(("method", "most_runs"), [("auto", 8000), ("qmc", 100_000)])
def test_large_noise_is_in_no_total_index(method, most_runs):
    result = hq.analyze(noisy(2), INPUTS, method=method, tol=0.03)
    assert_is_outlet(result, 4, rel=0.15)
    assert result.converged
    assert result.n_runs < most_runs
    assert result.interval(0.9) == pytest.approx(stats.norm(316, 20.29**0.5).interval(0.9), abs=0.6)
    assert "noise_variance" in repr(result)


def test_noise_that_grows_with_the_output_leaves_its_low_tail_short():
    rng = np.random.default_rng(0)

    def model(x):
        return np.exp(x / 2 + rng.normal(0, 0.2, len(x)))

    result = hq.analyze(model, {"x": stats.norm()}, tol=0.05)
    exact = stats.lognorm(np.hypot(1 / 2, 0.2))
    # Noise of one SD everywhere would put 1.5% of the outputs below zero.
    assert result.probability_outside(lower=0) == (0, pytest.approx(0, abs=0.005))
    lower, upper = result.probability_outside(lower=0.3)
    assert lower <= exact.cdf(0.3) <= upper


def test_a_model_without_noise_has_none():
    assert hq.analyze(outlet, INPUTS, unseen=1).noise_variance == 0
    inputs = {"a": stats.randint(10, 30), "b": stats.randint(0, 10), "idle": stats.norm()}
    assert hq.analyze(lambda a, b, idle: a + b, inputs, unseen=1).noise_variance == 0


def test_a_solver_that_repeats_itself_can_still_be_noisy():
    result = hq.analyze(lambda **x: outlet(**x) + np.sin(1e9 * x["a"]), INPUTS, tol=0.04, unseen=1)
    assert_is_outlet(result, 1 / 2, rel=0.25)


def test_noise_beside_a_jump():
    rng = np.random.default_rng(0)

    def model(a, b, idle):
        return a + 4 * (b > 0) + rng.normal(0, 0.5, len(a))

    result = hq.analyze(model, INPUTS, tol=0.04, unseen=0.01)
    assert result.noise_variance == pytest.approx(0.25, abs=result.error * 5.25)
    np.testing.assert_allclose(result.total_order, [1 / 5.25, 4 / 5.25, 0], atol=result.error)
    lower, upper = result.probability_outside(upper=6.5)
    assert lower <= stats.norm.sf(2.5 / 1.25**0.5) / 2 <= upper


def test_noise_over_discrete_inputs_alone(tmp_path):
    inputs = {"a": hq.Choice([-1, 1]), "b": hq.Choice([-1, 1]), "idle": hq.Choice(["x", "y"])}
    assert_is_outlet(hq.analyze(noisy(1), inputs, tol=0.03, store=tmp_path), 1, rel=0.25)


@pytest.mark.parametrize(
    ("written", "noise"),
    [(lambda **x: outlet(**x).round(), 1 / 12), (noisy(0.3), 0.09)],
    ids=["whole kelvin", "measured"],
)
def test_a_campaign_allows_for_how_its_results_were_read(tmp_path, written, noise):
    campaign = hq.Campaign(INPUTS, tmp_path, tol=0.04, unseen=0.1)
    while len(runs := campaign.ask()):
        campaign.tell(runs.assign(y=written(**runs[list(INPUTS)])))
    result = campaign.result()["y"]
    assert_is_outlet(result, noise, rel=0.4)
    assert result.n_runs < 500


@pytest.mark.parametrize(("method", "max_runs"), [("auto", 40), ("auto", 130), ("qmc", 1000)])
def test_checks_and_twins_keep_within_max_runs(method, max_runs):
    for seed in range(2):
        result = hq.analyze(noisy(1 + seed), INPUTS, method=method, max_runs=max_runs, rng=seed)
        assert result.n_runs <= max_runs
        assert result.total_order["idle"] <= result.error


def test_a_batch_solvers_error_is_no_effect_of_the_inputs(tmp_path):
    def model(a, b, idle):
        solver_error = 1e-8 * np.sin(1e3 * np.max(a))  # the runs of a batch share their steps
        tripped = b > 2.3  # 1% of the runs
        return {
            "outlet": outlet(a, b, idle),
            "feed": 2 + solver_error + 0 * a,
            "level": 1 - tripped,
        }

    result, resumed = (hq.analyze(model, INPUTS, tol=0.1, store=tmp_path / "runs") for _ in "12")
    assert result["feed"].variance == resumed["feed"].variance == 0
    assert resumed.n_runs == result.n_runs
    assert result["level"].mean == pytest.approx(stats.norm.cdf(2.3), abs=0.01)


def test_a_trip_is_kept_in_an_output_that_otherwise_shows_only_the_solvers_error():
    def model(a, b, idle):
        return 1 + 1e-7 * np.sin(1e3 * a) - (b > 2.6)

    model.solver_tolerance = 1e-6
    result = hq.analyze(model, INPUTS, tol=0.1)
    p = stats.norm.sf(2.6)
    assert result.sd == pytest.approx(np.sqrt(p * (1 - p)), rel=0.3)
