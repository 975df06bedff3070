import numpy as np
import pytest
from sklearn.linear_model import BayesianRidge
from sklearn.preprocessing import scale

import hybriduq as hq

FRESH = np.random.default_rng(99).uniform(-1, 1, (1000, 3))


def surface(x):
    return np.exp(x[:, 0]) * x[:, 1] + x[:, 2] ** 2


def table(seed, noise, n=50):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (n, 3))
    return x, surface(x) + rng.normal(0, noise, n)


def rmse(errors):
    return np.sqrt(np.mean(errors**2))


def test_more_weights_than_data_neither_interpolate_nor_collapse_and_the_bands_cover():
    covered = []
    for seed in range(5):
        model = hq.BayesianMLP().fit(*table(seed, 0.1))
        assert model.n_weights_ > 200
        assert 10 < model.gamma_ < 37
        assert 0.05 < model.noise_[0] < 0.2
        mean, std = model.predict(FRESH, return_std=True)
        assert rmse(mean - surface(FRESH)) < 0.25 * surface(FRESH).std()
        measured = surface(FRESH) + np.random.default_rng(seed).normal(0, 0.1, len(FRESH))
        covered.append(np.abs(mean - measured) < 1.96 * std)
    assert 0.9 < np.mean(covered) < 0.99


@pytest.mark.parametrize("seed", range(4))
def test_pure_noise_is_not_learned(seed):
    rng = np.random.default_rng(seed)
    model = hq.BayesianMLP().fit(rng.uniform(-1, 1, (50, 3)), rng.normal(size=50))
    assert model.predict(FRESH).std() < 0.35
    assert 0.7 < model.noise_[0] < 1.3


def test_a_wiggly_signal_is_found():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (50, 1))
    model = hq.BayesianMLP().fit(x, np.sin(9 * x[:, 0]) + rng.normal(0, 0.1, 50))
    assert rmse(model.predict(x) - np.sin(9 * x[:, 0])) < 0.1


def test_noise_free_data_are_fitted_closely():
    x = np.linspace(0, 6, 40)[:, None]
    model = hq.BayesianMLP((10,)).fit(x, np.sin(x[:, 0]))
    assert rmse(model.predict(x[:-1] + 0.07) - np.sin(x[:-1, 0] + 0.07)) < 1e-3


def test_outputs_have_their_own_noise_and_a_constant_one_does_no_harm():
    x, precise = table(0, 0.02, 120)
    y = np.column_stack([precise, 1e4 * table(0, 0.3, 120)[1], np.full(120, 7.0)])
    model = hq.BayesianMLP((12,)).fit(x, y)
    np.testing.assert_allclose(model.noise_, [0.02, 3e3, 0], rtol=0.35)
    assert (model.predict(FRESH)[:, 2] == 7).all()


def test_no_hidden_layer_is_bayesian_ridge():
    x, y = table(0, 0.1, 100)
    x = scale(x)
    ours, theirs = hq.BayesianMLP(()).fit(x, y), BayesianRidge().fit(x, y)
    np.testing.assert_allclose(ours.predict(x), theirs.predict(x), atol=0.01)


def test_it_reports_equations_4_to_6():
    x, y = table(0, 0.1)
    model = hq.BayesianMLP((8,)).fit(x, y)
    fit, ratio = model.fit_, model.performance_ratio_
    assert model.mse_ == pytest.approx(np.mean((model.predict(x) - y) ** 2) / y.var())
    objective = fit.beta[0] * 50 * model.mse_ + fit.alpha * fit.parameters @ fit.parameters
    assert model.msereg_ == pytest.approx(objective / (fit.beta[0] * 50 + fit.alpha * 41))
    assert 0 < ratio < 1


def test_too_large_a_network_is_refused():
    with pytest.raises(ValueError, match="too many"):
        hq.BayesianMLP((100, 100)).fit(*table(0, 0.1))
