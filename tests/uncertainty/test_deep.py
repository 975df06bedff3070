"""P-boxes, intervals and ensembles against closed forms."""

import numpy as np
import pytest
from scipy import stats

import hybriduq as hq
from hybriduq.processes import aminophenol

NORMAL = stats.norm()
both = pytest.mark.parametrize("method", ["auto", "qmc"])


def assert_bounds(result, mean, variance, first=None, total=None):
    atol = result.error
    assert result.converged
    np.testing.assert_allclose(result.mean_bounds, mean, atol=atol * result.sd)
    np.testing.assert_allclose(
        np.sqrt(result.variance_bounds), np.sqrt(variance), atol=atol * result.sd
    )
    for ours, exact in [(result.first_order_bounds, first), (result.total_order_bounds, total)]:
        if exact is not None:
            np.testing.assert_allclose(np.array(ours)[:, 0], exact, atol=atol)


@both
@pytest.mark.parametrize("loc", [(-1, 1), (-0.13, 1)])
def test_bounds_reach_inside_the_box(method, loc):
    box = hq.PBox(stats.norm, loc=loc, scale=(0.5, 1))
    tol = 0.03 if method == "qmc" else 1e-3
    result = hq.analyze(lambda a, b: a * b, {"a": box, "b": box}, method=method, tol=tol)
    assert_bounds(result, [loc[0], 1], [0.0625, 3], first=[0, 0.8], total=[0.2, 1])
    square = (loc[0] ** 2 + loc[0] + 1) / 3
    epistemic, variance = (s**2 - np.mean(loc) ** 4 for s in (square, square + 7 / 12))
    assert result.epistemic_variance == pytest.approx(epistemic, abs=tol * variance)
    assert result.aleatoric_variance == pytest.approx(variance - epistemic, abs=tol * variance)


def test_the_papers_table_4_takes_a_few_hundred_runs():
    model = aminophenol.response(np.linspace(0, 10, 11))
    inputs = {name: hq.PBox(stats.norm, **box) for name, box in aminophenol.INTERVALS.items()}
    ours, nested = hq.analyze(model, inputs, max_runs=400), hq.analyze(model, inputs, method="pem")
    assert ours.converged
    assert ours.n_runs <= 400
    for state in ours:
        for field in ("aleatoric_variance", "epistemic_variance"):
            np.testing.assert_allclose(
                getattr(ours[state], field), getattr(nested[state], field), 0.01
            )
    assert ours.most_worth_narrowing == nested.most_worth_narrowing == ("NB", "loc")
    assert np.isnan(ours["PHA"].total_order_bounds[1][:, 0]).all()


@both
def test_supports_that_move_with_theta(method):
    inputs = {
        "a": hq.PBox(stats.uniform, loc=(0, 5), scale=(1, 3)),
        "b": hq.PBox(hq.lognormal, mean=(1, 2), sd=(0.2, 0.5)),
    }
    result = hq.analyze(lambda a, b: 1e9 + a + b, inputs, method=method, tol=0.02)
    mean = 1e9 + np.array([1.5, 8.5])
    assert result.mean_bounds == pytest.approx(mean, abs=result.error * result.sd, rel=0)
    assert_bounds(result, mean, [1 / 12 + 0.04, 1], first=[0.25, 0.75 / 0.79])
    expected = np.array([25, 1, 1, 0]) / 27
    np.testing.assert_allclose(result.epistemic_first_order, expected, atol=2 * result.error)


@both
@pytest.mark.parametrize("peak", [lambda a: -((a - 0.37) ** 2), lambda a: -abs(a - 0.37)])
def test_bare_intervals_alone(method, peak):
    result = hq.analyze(lambda a, b: peak(a) + b, {"a": (0, 1), "b": (1, 1.5)}, method=method)
    assert_bounds(result, [1 + peak(1), 1.5], [0, 0])
    assert result.aleatoric_variance == pytest.approx(0, abs=1e-12)
    assert np.isnan(result.first_order_bounds).all()
    assert result.interval() == pytest.approx((1 + peak(1), 1.5), abs=0.01)


def test_an_output_that_only_an_interval_moves():
    def decay(start, k):
        return start[:, None] * np.exp(-k[:, None] * np.linspace(0, 2, 9))

    result = hq.analyze(decay, {"start": (1, 2), "k": stats.norm(1, 0.1)}, unseen=1)
    assert result.converged
    assert result.n_runs < 200
    lower = result.first_order_bounds[0]["k"]
    assert np.isnan(lower[0])
    assert lower[1:] == pytest.approx(1, abs=0.01)


def test_a_jump_under_a_p_box():
    inputs = {"a": hq.PBox(stats.norm, loc=(-0.4, 1), scale=1), "b": NORMAL}
    result = hq.analyze(lambda a, b: (a > 0) + 0.5 * b, inputs, tol=0.02)
    low, high = NORMAL.cdf([-0.4, 1])
    least = high * (1 - high)
    assert_bounds(result, [low, high], [least + 0.25, 0.5], first=[least / (least + 0.25), 0.5])


@both
def test_a_narrow_dip_in_one_interval_sets_a_bound(method):
    def model(x, v, w):
        return x + v - w / 2 - 2 * np.exp(-(((w - 0.3) / 0.02) ** 2))

    inputs = {"x": NORMAL, "v": (0, 3), "w": (0, 1)}
    result = hq.analyze(model, inputs, method=method, tol=0.03)
    assert result.converged
    assert result.mean_bounds == pytest.approx((-2.15, 3), abs=0.06 * result.sd)


def test_a_dip_too_slight_for_any_average_sets_a_bound():
    def model(x, w):
        return x - 0.3 * np.exp(-(((w - 0.3) / 0.003) ** 2))

    result = hq.analyze(model, {"x": NORMAL, "w": (0, 1)}, tol=0.05)
    assert result.mean_bounds == pytest.approx((-0.3, 0), abs=0.1)


@pytest.mark.parametrize("highest", [10, 100])
def test_a_probability_is_least_in_the_middle_of_its_limits(highest):
    result = hq.analyze(lambda x: x, {"x": hq.PBox(stats.norm, loc=(0, highest), scale=0.5)})
    assert result.probability_outside(1, 4) == pytest.approx((2 * NORMAL.sf(3), 1), rel=0.1)


@both
def test_a_probability_is_greatest_where_no_moment_is(method):
    inputs = {"x": hq.PBox(hq.lognormal, mean=1, sd=(0.3, 3))}
    result = hq.analyze(lambda x: x, inputs, method=method, tol=0.05, max_runs=40_000)
    greatest = hq.lognormal(1, np.linspace(0.3, 3, 100)).sf(1.3).max()  # 0.234; 0.18 at the ends
    assert result.probability_outside(upper=1.3)[1] == pytest.approx(greatest, abs=0.02)


@both
def test_the_outputs_p_box(method):
    inputs = {"x": hq.PBox(stats.norm, loc=(0, 1), scale=(1, 3))}
    result = hq.analyze(lambda x: x, inputs, method=method)
    assert result.interval(0.9) == pytest.approx((-3 * 1.644854, 1 + 3 * 1.644854), abs=0.06)
    lower, upper = result.cdf_bounds([-1, 0.5])
    np.testing.assert_allclose(lower, NORMAL.cdf([-2, -0.5]), atol=0.005)
    np.testing.assert_allclose(upper, NORMAL.cdf([-1 / 3, 0.5]), atol=0.005)
    assert result.probability_outside(upper=2) == pytest.approx(NORMAL.sf([2, 1 / 3]), abs=0.005)
    width = 1 + 2 * 1.96 * 3
    assert result.narrowing.tolist() == pytest.approx([1 / width, 2 * 1.96 / width], abs=0.005)
    assert result.most_worth_narrowing == ("x", "scale")


@pytest.mark.parametrize("rate", [stats.norm(5, 1.2), hq.PBox(stats.norm, loc=(4, 7), scale=1)])
@pytest.mark.parametrize("shape", [lambda x: 1 - np.exp(-x), lambda x: np.minimum(x / 6, 1)])
def test_a_yields_band_stays_below_one(rate, shape):
    inputs = {"k": rate, "tau": stats.uniform(1, 1)}
    result = hq.analyze(lambda k, tau: shape(k * tau), inputs, max_runs=200)
    assert 0.999 < result.interval(0.99)[1] <= 1
    assert result.probability_outside(upper=1) == (0, result.unseen)


@pytest.mark.parametrize(
    ("method", "runs"), [("auto", None), ("auto", 400), ("pem", None), ("qmc", None)]
)
def test_an_ensemble_splits_the_variance_three_ways(method, runs):
    gains = np.random.default_rng(0).normal(1, 0.5, 60)
    inputs = {"x": hq.PBox(stats.norm, loc=(0, 2), scale=1), "member": hq.Ensemble(60)}
    result = hq.analyze(
        lambda x, member: gains[member.astype(int)] * x, inputs, method=method, max_runs=runs
    )
    exact = [np.mean(gains**2), gains.mean() ** 2 / 3, gains.var() * 4 / 3]
    split = [result.aleatoric_variance, result.epistemic_variance, result.network_variance]
    atol = 1e-9 if method == "pem" else result.error
    np.testing.assert_allclose(split, exact, atol=atol * sum(exact))
    assert sum(split) == pytest.approx(result.variance)
    assert result.first_order["member"] == pytest.approx(gains.var() / sum(exact), abs=atol)
    assert runs or method != "auto" or result.n_runs < 100 * 60 + 3100


def test_an_ensemble_alone_is_counted_out():
    result = hq.analyze(lambda member, a: a * member, {"member": hq.Ensemble(7), "a": 2})
    assert (result.n_runs, result.error, result.mean, result.network_variance) == (7, 0, 6, 16)
    assert result.draws_error == result.unseen == 0


DRAWS = np.random.default_rng(0).normal(size=3000)


@pytest.mark.parametrize(("vectorized", "n_draws"), [(True, 2995), (False, 200)])
def test_a_sample_of_draws_is_not_taken_for_the_population(vectorized, n_draws):
    inputs = {"draw": hq.Ensemble(200, is_endless=True)}
    result = hq.analyze(lambda draw: DRAWS[np.int_(draw)], inputs, vectorized=vectorized)
    assert (result.n_runs, result.converged) == (n_draws, True)
    assert result.draws_error == pytest.approx(2.25 / n_draws**0.5)
    assert (result.mean, result.sd) == pytest.approx((0, 1), abs=result.draws_error)
    assert result.unseen == pytest.approx(3 / n_draws, rel=0.02)
    assert "draws_error" in repr(result)
    for limit in 1, 2.5, 4:
        lower, upper = result.probability_outside(upper=limit)
        assert lower <= NORMAL.sf(limit) <= upper


def test_a_fixed_sample_is_run_at_its_own_members_only():
    fits, inputs = DRAWS[:100], {"draw": hq.Ensemble(100, is_sample=True)}
    result = hq.analyze(lambda draw: fits[np.int_(draw)], inputs)
    assert (result.n_runs, result.mean) == (100, pytest.approx(fits.mean()))
    assert result.draws_error == pytest.approx(2.25 / 100**0.5)
    assert np.isfinite(result.interval(0.9)).all()
    with pytest.warns(RuntimeWarning, match="size to 146"):
        assert result.interval(0.95) == (-np.inf, np.inf)


def test_draws_beside_another_input_count_by_their_share_of_the_variance():
    inputs = {"draw": hq.Ensemble(50, is_sample=True), "a": NORMAL}
    result = hq.analyze(lambda draw, a: DRAWS[np.int_(draw)] + 3 * a, inputs, unseen=1)
    assert result.converged
    assert result.draws_error == pytest.approx(2.25 * np.sqrt(result.total_order["draw"] / 50))
    assert result.unseen > 0.05
    lower, upper = result.probability_outside(upper=0)
    assert lower < 0.5 < upper < lower + 0.1


@pytest.mark.parametrize(("method", "runs"), [("auto", 50), ("qmc", 700), ("qmc", 30011)])
def test_every_run_is_spent_under_a_box(method, runs):
    seen = []

    def model(a, b):
        seen.append(len(a))
        return np.abs(a) + b

    inputs = {"a": hq.PBox(stats.norm, loc=(0, 1), scale=1), "b": (0, 1)}
    result = hq.analyze(model, inputs, method=method, tol=0, max_runs=runs)
    assert result.n_runs == sum(seen) == runs
    exact = (stats.foldnorm(0).mean(), stats.foldnorm(1).mean() + 1)
    assert result.mean_bounds == pytest.approx(exact, abs=result.error * result.sd)


def test_correlated_inputs_beside_a_p_box():
    tied = hq.Correlated({"a": NORMAL, "b": NORMAL}, {("a", "b"): 0.5})
    inputs = tied | {"c": hq.PBox(stats.norm, loc=(0, 1), scale=(1, 2))}
    result = hq.analyze(lambda a, b, c: a + b + c, inputs)
    assert_bounds(result, [0, 1], [4, 7], [2.25 / 7, 2.25 / 4], [0.75 / 7, 0.75 / 4])
