"""Wild values, noise that grows, and injection numbers, in the four models that give a band."""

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


@each_model
def test_an_injection_number_does_not_hide_replicates(model):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(20, 2))
    y = rng.normal(rng.normal(curve(x), 0.2).repeat(4), 0.005)
    model = clone(model).fit(np.column_stack([x.repeat(4, axis=0), np.tile([1, 2, 3, 4], 20)]), y)
    mean, std = model.predict(np.column_stack([FRESH, np.ones(2000)]), return_std=True)
    assert np.mean(np.abs(mean - rng.normal(curve(FRESH), 0.2)) < 1.96 * std) > 0.85


def test_a_weak_factor_of_a_factorial_design_is_no_injection_number():
    x = np.indices((3, 3, 3)).reshape(3, -1).T
    y = np.random.default_rng(0).normal(x @ [1, 2, 0.05], 0.005)
    low, high = hq.BayesianMLP(()).fit(x, y).predict([[1, 1, 0], [1, 1, 2]])
    assert high - low == pytest.approx(0.1, abs=0.01)
