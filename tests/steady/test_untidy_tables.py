"""Wild values, noise that grows, and weak factors, in the four models that give a band."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import hybriduq as hq

MODELS = [
    hq.BayesianMLP((5,), max_iter=40),
    hq.ParallelHybrid(lambda X: np.asarray(X)[:, 1], hidden=(5,), max_iter=40),
    hq.SerialHybrid(lambda X, z: z[:, 0] + X[:, 1], hidden=(4,), max_iter=25),
    hq.SoftSensor(),
]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
LINE = hq.BayesianMLP((), max_iter=3)
FRESH = np.random.default_rng(99).uniform(size=(2000, 2))


def curve(x):
    return 2 + np.sin(3 * x[:, 0]) + x[:, 1]


def reloaded(model, folder):
    hq.save(model, folder / "fit.model")
    return hq.load(folder / "fit.model", white_box=getattr(model, "white_box", None))


@each_model
def test_gross_errors_are_left_out_and_named(model, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(size=(40, 2)), index=range(100, 140))
    y = rng.normal(curve(X.to_numpy()), 0.02)
    y[[3, 7, 20]] = y[3] * 10, y[7] / 10, -999
    with pytest.warns(UserWarning, match=r"index \[103, 107, 120\]") as caught:
        model = clone(model).fit(X, y)
    assert caught[0].filename == __file__
    mean, std = model.predict(FRESH, return_std=True)
    assert np.std(mean - curve(FRESH)) < 0.04
    assert np.median(std) < 0.05
    assert reloaded(model, tmp_path).outliers_ == [103, 107, 120]


def test_every_row_is_kept_on_request():
    x, y = FRESH[:30], np.append(curve(FRESH[:29]), 999)
    model = clone(LINE).set_params(keep_outliers=True, max_iter=50).fit(x, y)
    assert model.outliers_ == [] and model.noise_ > 100


@pytest.mark.parametrize(
    "law",
    [
        lambda x: 1.0 * (x[:, 0] > 0.5),
        lambda x: np.exp(8 * x[:, 0] * x[:, 1]),
        lambda x: np.maximum(x.sum(axis=1) - 1.2, 0),
    ],
    ids=["step", "exponential", "hinge"],
)
def test_a_misfit_is_no_gross_error(law):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = rng.uniform(size=(40, 2))
        assert clone(LINE).fit(x, rng.normal(law(x), 0.01)).outliers_ == []


@pytest.mark.parametrize("seed", [2, 6])
def test_a_regime_in_one_corner_is_kept(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(40, 3))
    impurity = rng.normal(0.05 + 20 * np.maximum(x[:, 0] + x[:, 1] - 1.5, 0), 0.01)
    assert clone(LINE).fit(x, impurity).outliers_ == []


def test_a_repeated_placeholder_is_left_out_and_its_dates_are_saved(tmp_path):
    X = pd.DataFrame(FRESH[:30], index=pd.date_range("2026-01-01", periods=30))
    y = np.random.default_rng(0).normal(curve(FRESH[:30]), 0.02)
    y[[4, 9]] = 999
    with pytest.warns(UserWarning, match="gross error"):
        model = clone(LINE).fit(X, y)
    assert model.outliers_ == list(X.index[[4, 9]])
    assert reloaded(model, tmp_path).outliers_ == ["2026-01-05 00:00:00", "2026-01-10 00:00:00"]


def test_a_spike_that_the_white_box_explains_stays():
    def resonance(X):
        return curve(X) + 30 * (X[:, 0] == FRESH[5, 0])

    y = np.random.default_rng(0).normal(resonance(FRESH[:30]), 0.02)
    with warnings.catch_warnings(action="error"):
        assert hq.ParallelHybrid(resonance, hidden=()).fit(FRESH[:30], y).outliers_ == []


@each_model
def test_the_band_follows_noise_that_grows_with_the_value(model, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(120, 2))
    truth, fresh_truth = (np.exp(3 * rows[:, 0]) + rows[:, 1] for rows in (x, FRESH))
    model = clone(model).fit(x, truth * rng.normal(1, 0.05, 120))
    _, std = model.predict(FRESH, return_std=True)
    ratios = std / (0.05 * fresh_truth)
    assert 0.8 < np.median(ratios[fresh_truth > 12]) < 1.5
    assert 0.8 < np.median(ratios[fresh_truth < 2.5]) < 2
    np.testing.assert_array_equal(reloaded(model, tmp_path).predict(FRESH, True)[1], std)


def test_constant_noise_keeps_a_constant_band():
    rng = np.random.default_rng(0)
    model = hq.BayesianMLP(()).fit(FRESH[:100], rng.normal(10 * FRESH[:100, 0], 0.1))
    expected = np.hypot(model.model_std(FRESH), model.noise_)
    np.testing.assert_allclose(model.predict(FRESH, return_std=True)[1], expected)


def test_a_weak_factor_of_a_factorial_design_keeps_its_effect():
    x = np.indices((2, 2, 2, 2)).reshape(4, -1).T
    for seed in range(5):
        y = np.random.default_rng(seed).normal(x @ [20, 10, 6, 2], 0.4)
        low, high = hq.BayesianMLP(()).fit(x, y).predict([[1, 1, 1, 0], [1, 1, 1, 1]])
        assert high - low == pytest.approx(2, abs=0.6)
