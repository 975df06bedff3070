"""Rows that repeat one sample must not make a network's errors look small."""

import numpy as np
import pytest
from sklearn.base import clone

import hybriduq as hq
from hybriduq.hybrid.steady.regressor import samples_of
from hybriduq.hybrid.width import search_width

SAMPLE_SD = 0.1
MODELS = [
    hq.BayesianMLP((10,)),
    hq.ParallelHybrid(lambda X: X[:, 1], hidden=(10,)),
    hq.SerialHybrid(lambda X, z: z[:, 0] + X[:, 1], hidden=(6,), max_iter=40),
]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)


def samples(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(n, 3))
    return x, np.sin(3 * x[:, 0]) + x[:, 1] + rng.normal(0, SAMPLE_SD, n)


def in_triplicate(x, y, input_sd=0.0, output_sd=0.0):
    """Return three rows for each sample, which differ by so much."""
    rng = np.random.default_rng(1)
    return rng.normal(x.repeat(3, axis=0), input_sd), rng.normal(y.repeat(3), output_sd)


@each_model
@pytest.mark.parametrize("scatter", [{"input_sd": 0.001}, {"output_sd": 0.005}])
def test_an_error_that_replicates_share_is_still_stated(model, scatter):
    model = clone(model).fit(*in_triplicate(*samples(40), **scatter))
    x, y = samples(1000, seed=1)
    mean, std = model.predict(x, return_std=True)
    assert model.noise_[0] == pytest.approx(SAMPLE_SD, rel=0.5)
    assert np.mean(np.abs(mean - y) < 1.96 * std) > 0.85


@pytest.mark.parametrize("temperatures", [[298], [298, 313], [298, 313, 333]])
@pytest.mark.parametrize(
    "series",
    [
        [0.1, 0.2, 0.5, 1, 2, 5, 10, 20],
        [0.001, 0.01, 0.1, 1, 10],
        [0, 5, 10, 15, 30, 60, 120, 240, 480],
    ],
)
def test_the_dense_end_of_a_series_is_no_group_of_replicates(temperatures, series):
    x = np.array([[T, P] for T in temperatures for P in series])
    assert np.array_equal(samples_of(x), np.arange(len(x)))


@each_model
def test_independent_repeats_give_the_noise_of_one_row(model):
    x, _ = samples(40)
    rows = in_triplicate(x, np.sin(3 * x[:, 0]) + x[:, 1], output_sd=SAMPLE_SD)
    assert clone(model).fit(*rows).noise_[0] == pytest.approx(SAMPLE_SD, rel=0.25)


def test_copies_of_the_rows_leave_the_validation_loss_as_it_is():
    x, y = samples(30)
    once = hq.PolyMLP((8,), epochs=20).fit(x, y)
    thrice = clone(once).fit(*in_triplicate(x, y))
    np.testing.assert_allclose(thrice.history_, once.history_, rtol=1e-6)


def test_copies_of_the_rows_leave_the_score_of_a_width_as_it_is():
    x, y = samples(30)
    options = {"model": hq.BayesianMLP(max_iter=10), "cv": 3, "widths": (4, 4), "n_trials": 1}
    once = search_width(X=x, y=y, **options)
    thrice = search_width(X=x.repeat(3, axis=0), y=y.repeat(3), **options)
    np.testing.assert_allclose(thrice.trials, once.trials, rtol=1e-6)
