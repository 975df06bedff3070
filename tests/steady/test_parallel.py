import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hybriduq as hq
from hybriduq.hybrid.width import search_width


def white_box(X):
    X = np.asarray(X)
    return np.column_stack([X[:, 0] - 0.2, 60 + X[:, 1]])


def table(seed, n):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(n, 3))
    missing = np.column_stack([3 + np.sin(3 * x[:, 1]), 0.5 * x[:, 2]])
    return x, white_box(x) + missing + rng.normal(0, 0.05, (n, 2))


@pytest.fixture(scope="module")
def model():
    return hq.ParallelHybrid(white_box, [1, 2], hidden=(10,)).fit(*table(0, 50))


def test_the_trust_interval_is_a_hard_threshold_for_each_output(model):
    x, y = table(1, 1000)
    mean, std = model.predict(x, return_std=True)
    assert np.std(mean[:, 0] - y[:, 0]) < 0.08
    assert abs(np.mean(mean[:, 0] - y[:, 0])) < 0.03
    np.testing.assert_array_equal(mean[:, 1], white_box(x)[:, 1])
    np.testing.assert_allclose(mean, white_box(x) + model.correction(x))
    assert 0.9 < np.mean(np.abs(mean - y)[:, 0] < 1.96 * std[:, 0]) < 0.99
    ignored = np.sqrt(np.mean((mean - y)[:, 1] ** 2))
    assert np.median(std[:, 1]) == pytest.approx(ignored, rel=0.15)


def test_the_hand_over_is_continuous_and_ends_at_the_white_box(model):
    line = np.column_stack([np.linspace(0.5, 2, 3000), np.full((3000, 2), 0.5)])
    correction, inside = model.correction(line)[:, 0], model.inside(line)
    assert inside[:1000].all() and not inside[1500:].any()
    assert np.abs(np.diff(correction)).max() < 0.01 * correction[0]
    mean, std = model.predict(line[2000:], return_std=True)
    np.testing.assert_array_equal(mean, white_box(line[2000:]))
    assert (std[:, 0] > 3).all()


def test_the_band_outside_holds_the_correction_that_has_faded_out(tmp_path):
    rng = np.random.default_rng(0)
    x, beyond = rng.uniform(size=(40, 1)), np.array([[1.1], [1.2], [1.3], [1.5]])
    model = hq.ParallelHybrid(first_input, hidden=(5,))
    model.fit(x, rng.normal(x + x**2 / 2, 0.01).ravel())
    lower, upper = model.interval(beyond)
    truth = (beyond + beyond**2 / 2).ravel()
    assert (lower < truth).all() and (truth < upper).all()
    hq.save(model, path := tmp_path / "grey.model")
    np.testing.assert_array_equal(hq.load(path, white_box=first_input).interval(beyond)[1], upper)


def test_outputs_keep_their_bounds():
    model = hq.ParallelHybrid(white_box, hidden=(3,), output_bounds=[(0, None), (None, 61)])
    np.testing.assert_array_equal(model.fit(*table(0, 30)).predict([[-5, 9, 0]]), [[0, 61]])


def below_first_input(X):
    return np.zeros(len(X)), X[:, 0]


def first_input(X):
    return X[:, 0]


def test_bounds_that_depend_on_the_inputs_hold_for_the_band_and_survive_saving(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, (30, 1))
    y = x[:, 0] + rng.normal(0, 0.1, 30)
    model = hq.ParallelHybrid(first_input, hidden=(), output_bounds=below_first_input).fit(x, y)
    mean, sd = model.predict(x, return_std=True)
    lower, upper = model.interval(x, 0.6827)
    assert (mean <= x[:, 0]).all()
    np.testing.assert_allclose(lower, mean - sd, rtol=1e-4)
    np.testing.assert_array_equal(upper, x[:, 0])
    with pytest.raises(ValueError, match="level=95"):
        model.interval(x, 95)

    hq.save(model, path := tmp_path / "grey.model")
    loaded = hq.load(path, white_box=first_input, output_bounds=below_first_input)
    np.testing.assert_array_equal(loaded.interval(x), model.interval(x))
    with pytest.raises(ValueError, match="output_bounds gives other results"):
        hq.load(path, white_box=first_input, output_bounds=lambda X: below_first_input(2 * X))


def test_the_white_box_gets_the_users_frame_and_its_outputs_are_matched_by_name():
    x, y = table(0, 30)
    X, Y, seen = pd.DataFrame(x, columns=["a", "b", "c"]), pd.DataFrame(y, columns=["u", "v"]), []

    def by_name(frame):
        seen.append(frame)
        return pd.DataFrame({"V": 60 + frame["b"], "U": frame["a"] - 0.2})

    model = hq.ParallelHybrid(by_name, hidden=(3,)).fit(X, Y)
    assert seen[0] is X
    expected = hq.ParallelHybrid(white_box, hidden=(3,)).fit(x, y).predict(x)
    np.testing.assert_allclose(model.predict(X.rename(columns=str.upper).iloc[:, ::-1]), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"white_box": lambda X: X[:, 0]}, "y's shape"),
        ({"white_box": lambda X: white_box(X) * np.nan}, "NaN or infinity for 30 of 30"),
        ({"output_bounds": lambda X: (0, X[:, 0])}, "two arrays of y's shape"),
        ({"output_bounds": lambda X: (X[:, :2] + 1, X[:, :2])}, "lower at most upper"),
        ({"trust_interval": -1}, "negative"),
        ({"trust_interval": [1, 2, 3]}, "one per output"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        hq.ParallelHybrid(**{"white_box": white_box} | options).fit(*table(0, 30))


def trained_on(x):
    """A hybrid whose correction is 1 wherever it applies in full."""
    return hq.ParallelHybrid(lambda X: np.zeros(len(X)), hidden=(), max_iter=1).fit(
        x, np.ones(len(x))
    )


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(40, 400), st.integers(1, 12), st.integers(-6, 6))
def test_the_region_holds_the_training_range_and_nothing_far_from_it(n, d, exponent):
    rng = np.random.default_rng(n)
    units = 10.0 ** (exponent * rng.uniform(size=d))
    x, fresh = rng.uniform(5, 6, (n, d)), rng.uniform(5, 6, (500, d))
    hybrid = trained_on(x * units)
    assert hybrid.inside(x * units).all()
    assert hybrid.inside(fresh * units).mean() > 0.95
    fresh[:, 0] = 6.5
    assert not hybrid.correction(fresh * units).any()


def test_the_region_follows_the_data_and_not_their_box():
    rng = np.random.default_rng(0)
    t = np.concatenate([rng.uniform(0, 0.2, 40), rng.uniform(0.8, 1, 40)])
    hybrid = trained_on(np.column_stack([t, t + rng.normal(0, 0.01, 80), np.full(80, 5)]))
    points = np.array([[0.1, 0.1, 5], [0.5, 0.5, 5], [0.1, 0.9, 5], [0.1, 0.1, 6]])
    np.testing.assert_array_equal(hybrid.correction(points), [1, 0, 0, 0])


def test_replicates_do_not_shrink_the_region():
    rng = np.random.default_rng(0)
    x = np.repeat(rng.uniform(size=(30, 4)), 3, axis=0) + rng.normal(0, 0.003, (90, 4))
    assert trained_on(x).inside(rng.uniform(size=(500, 4))).mean() > 0.95


def test_the_width_search_scores_held_out_rows_and_avoids_too_few_neurons():
    x = np.random.default_rng(0).uniform(-1, 1, (150, 1))
    y, split = np.sin(8 * x[:, 0]), (np.arange(120), np.arange(120, 150))
    model = hq.BayesianMLP(max_iter=40)
    search = search_width(model, x, y, cv=[split], widths=(1, 8), n_trials=7)
    assert len(search.trials) == 7 and search.best > 3
    errors = (
        model.set_params(hidden=(search.best,)).fit(x[:120], y[:120]).predict(x[120:]) - y[120:]
    )
    assert search.trials["rmse"].min() == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_a_broken_correlation_is_outside_however_many_other_inputs_there_are():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(600, 7))
    x[:, 6] = x[:, 0] + rng.normal(0, 0.02, 600)
    hybrid = trained_on(x[:100])
    assert hybrid.inside(x[100:]).mean() > 0.98
    assert not hybrid.inside(np.array([[0.5] * 6 + [0.75]]))[0]
