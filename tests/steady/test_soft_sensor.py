import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.signal import lfilter
from scipy.stats import multivariate_normal
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.linear_model import BayesianRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hybriduq as hq
from hybriduq.compendium.datasets import locate
from hybriduq.hybrid.steady import gaussian_process
from hybriduq.hybrid.steady.gaussian_process import CovarianceFunction, fit_processes
from hybriduq.hybrid.steady.replicates import sample_numbers


@pytest.mark.parametrize("nu", [1.5, 2.5, np.inf])
def test_the_kernel_is_scikit_learns_and_its_gradient_is_right(nu):
    rng = np.random.default_rng(0)
    x, y, logs = rng.normal(size=(15, 3)), rng.normal(size=15), rng.normal(0, 0.5, 6)
    lengths, (curved, trend, noise) = np.exp(logs[:3]), np.exp(2 * logs[3:])
    expected = curved * Matern(lengths, nu=nu)(x) + trend * (x / lengths**2) @ x.T + 1
    kernel = CovarianceFunction.from_logs(logs, nu)
    np.testing.assert_allclose(kernel(x, x), expected)
    np.testing.assert_allclose(kernel.prior_variance(x), expected.diagonal() + noise)

    def likelihood(logs):
        return CovarianceFunction.from_logs(logs, nu).negative_log_likelihood(x, y)

    value, gradient = likelihood(logs)
    density = multivariate_normal(cov=expected + noise * np.eye(15)).logpdf(y)
    assert value == pytest.approx(-density - 15 / 2 * np.log(2 * np.pi))
    numerical = approx_fprime(logs, lambda logs: likelihood(logs)[0])
    np.testing.assert_allclose(gradient, numerical, atol=1e-5)


def test_a_held_out_prediction_does_not_know_its_own_measurement():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 2)), rng.normal(size=30)
    first, second = (fit_processes(x, y + k * np.eye(30)[4], 2.5)[1] for k in (0, 9))
    assert first[4] == pytest.approx(second[4])
    assert not np.allclose(first, second)


def test_a_large_table_is_taken_in_blocks(monkeypatch):
    for name, value in {"BLOCK_ROWS": 100, "MOST_BLOCKS": 3, "TUNING_ROWS": 100}.items():
        monkeypatch.setattr(gaussian_process, name, value)
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (400, 2))
    truth = np.sin(x[:, 0]) * x[:, 1]
    y = truth + rng.normal(0, 0.1, 400)
    processes, held_out = fit_processes(x, y, 2.5)
    assert np.std(processes.predict(x) - truth) < 0.05
    z = (held_out - y) / np.sqrt(processes.on_first_block().held_out_variance(x))
    assert 0.7 < z.std() < 1.4


def test_it_matches_the_right_specialist_for_each_output_and_its_intervals_cover():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(1100, 5))
    truths = [x @ [3, -2, 1, 0.5, 0], np.sin(7 * x[:, 0]) * x[:, 1], 1.0 * (x[:, 0] > 0.4)]
    y = np.column_stack(truths) + rng.normal(0, 0.1, (1100, 3))
    sensor = hq.SoftSensor().fit(x[:100], y[:100])
    mean, std = sensor.predict(x[100:], return_std=True)
    ours = np.std(mean - y[100:], axis=0)
    peers = [
        [np.std(peer.fit(x[:100], v[:100]).predict(x[100:]) - v[100:]) for v in y.T]
        for peer in (BayesianRidge(), ExtraTreesRegressor(random_state=0))
    ]
    assert (ours < 1.03 * np.min(peers, axis=0)).all()
    assert 0.9 < np.mean(np.abs(mean - y[100:]) < 1.96 * std) < 0.99
    np.testing.assert_allclose(sensor.weights_.sum(), 1)
    assert sensor.inside(x[100:]).mean() > 0.98
    assert not sensor.inside(x + 2).any()
    assert (sensor.predict(x[100:] + 5, return_std=True)[1][:, 1] > 2 * std[:, 1].mean()).all()


def drifting_plant(seed):
    """Inputs that wander slowly, and an error that does so too."""
    shocks = np.random.default_rng(seed).normal(size=(260, 7))
    wandering = lfilter([0.3], [1, -0.95], shocks, axis=0)[100:]
    x, drift = wandering[:, :6], wandering[:, 6]
    return x, x[:, 0] - x[:, 1] / 2 + 0.3 * drift


def test_the_band_of_a_record_in_time_order_holds_for_later_rows(tmp_path):
    covered = []
    for seed in range(4):
        x, y = drifting_plant(seed)
        sensor = hq.SoftSensor().fit(x[:80], y[:80])
        assert sensor.later_rmse_ > 1.2 * sensor.held_out_rmse_
        mean, std = sensor.predict(x[80:], return_std=True)
        covered.append(np.abs(mean - y[80:]) < 1.96 * std)
    assert np.mean(covered) > 0.88
    hq.save(sensor, tmp_path / "sensor.model")
    np.testing.assert_array_equal(
        hq.load(tmp_path / "sensor.model").predict(x[80:], True), (mean, std)
    )


def test_it_keeps_up_with_ridge_on_the_measured_tower_in_time_order():
    if not (path := locate("distillation_tower.csv")):
        pytest.skip("The measured data have not been fetched.")
    values = hq.read_table(path).drop(columns="Date").to_numpy(float)
    x, y = values[:, :-1], values[:, -1]
    sensor = hq.SoftSensor().fit(x[:159], y[:159])
    mean, std = sensor.predict(x[159:], return_std=True)
    ridge = make_pipeline(StandardScaler(), BayesianRidge()).fit(x[:159], y[:159]).predict(x[159:])
    assert np.linalg.norm(mean - y[159:]) < 1.1 * np.linalg.norm(ridge - y[159:])
    assert np.mean(np.abs(mean - y[159:]) < 1.96 * std) > 0.9
    assert sensor.outliers_ == []


@pytest.mark.parametrize("column", [0, 2], ids=["input", "output"])
def test_a_sorted_table_is_not_taken_for_a_record(column):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(40, 2))
    table = np.column_stack([x, rng.normal(x.sum(axis=1), 0.05)])
    table = table[np.argsort(table[:, column])]
    assert np.isnan(hq.SoftSensor().fit(table[:, :2], table[:, 2]).later_rmse_).all()


def test_sweeps_are_not_taken_for_a_record():
    x = np.indices((4, 12)).reshape(2, -1).T  # four isotherms of twelve pressures
    loading = np.random.default_rng(0).normal(x[:, 1] / (1 + x.sum(axis=1)), 0.01)
    assert np.isnan(hq.SoftSensor().fit(x, loading).later_rmse_).all()


def test_sizes_beyond_the_limits_are_refused():
    with pytest.raises(ValueError, match="too many"):
        hq.SoftSensor().fit(np.ones((100_001, 1)), np.ones(100_001))
    with pytest.raises(ValueError, match="minimum of 5"):
        hq.SoftSensor().fit(np.eye(4), np.ones(4))


def test_copied_rows_and_a_wild_measurement_leave_the_intervals_sensible():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(340, 3))
    y = np.sin(3 * x[:, 0]) + x[:, 1] + rng.normal(0, 0.05, 340)
    both = np.column_stack([y, y + 10 * (np.arange(340) == 3)])
    sensor = hq.SoftSensor(keep_outliers=True).fit(
        np.tile(x[:40], (3, 1)), np.tile(both[:40], (3, 1))
    )
    mean, std = sensor.predict(x[40:], return_std=True)
    assert np.mean(np.abs(mean[:, 0] - y[40:]) < 1.96 * std[:, 0]) > 0.88
    assert np.median(std[:, 1]) < 2 * both[:40, 1].std()


def response(x):
    return np.sin(3 * x[:, 0]) + x[:, 1] ** 2


@pytest.fixture(scope="module")
def samples():
    """30 samples and 500 new ones, each with an error of its own, and a sensor of the 30."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(530, 3))
    y = response(x) + rng.normal(0, 0.05, 530)
    return x[:30], y[:30], x[30:], y[30:], hq.SoftSensor().fit(x[:30], y[:30])


@pytest.mark.parametrize(
    ("repeats", "input_noise", "output_noise"),
    [(3, 0, 0.005), (3, 0.003, 0), (np.resize([1, 2, 8], 30), 0.002, 0.005)],
    ids=["injections", "scans", "uneven"],
)
def test_replicates_count_as_one_sample(samples, repeats, input_noise, output_noise):
    x, y, new_x, new_y, plain = samples
    rng = np.random.default_rng(1)
    x, y = x.repeat(repeats, axis=0), y.repeat(repeats)
    x, y = rng.normal(x, input_noise), rng.normal(y, output_noise)
    sensor = hq.SoftSensor().fit(x, y)
    mean, std = sensor.predict(new_x, return_std=True)
    assert np.std(mean - new_y) < 1.3 * np.std(plain.predict(new_x) - new_y)
    assert 0.7 < sensor.held_out_rmse_[0] / plain.held_out_rmse_[0] < 1.4
    assert 0.7 < np.mean(std) / np.mean(plain.predict(new_x, return_std=True)[1]) < 1.4


def test_the_scatter_of_replicates_is_part_of_the_stated_error(samples):
    x = samples[0].repeat(8, axis=0)
    sensor = hq.SoftSensor().fit(x, np.random.default_rng(1).normal(response(x), 0.3))
    assert sensor.held_out_rmse_[0] == pytest.approx(0.3, rel=0.25)
    assert np.median(sensor.predict(samples[2], return_std=True)[1]) == pytest.approx(0.3, rel=0.3)


def test_repeated_settings_keep_their_own_means_in_a_saved_sensor_too(tmp_path):
    rng = np.random.default_rng(0)
    catalyst, effects = np.arange(8).repeat(10), rng.normal(size=8)
    sensor = hq.SoftSensor().fit(catalyst[:, None], rng.normal(effects[catalyst], 0.1))
    settings = np.arange(8)[:, None]
    np.testing.assert_allclose(sensor.predict(settings), effects, atol=0.15)
    hq.save(sensor, tmp_path / "sensor.model")
    loaded = hq.load(tmp_path / "sensor.model")
    np.testing.assert_array_equal(loaded.predict(settings, True), sensor.predict(settings, True))


@pytest.mark.parametrize("n_inputs", [1, 2, 5])
def test_rows_that_are_close_by_chance_are_not_replicates(n_inputs):
    tables = np.random.default_rng(0).normal(size=(20, 60, n_inputs))
    untouched = [np.array_equal(sample_numbers(x, x, 5), np.arange(60)) for x in tables]
    assert sum(untouched) >= 18
