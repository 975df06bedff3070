import warnings

import numpy as np
import pandas as pd
import pytest
import torch

import hybriduq as hq

RNG = np.random.default_rng(0)
X = np.column_stack([RNG.uniform(300, 350, 260), RNG.uniform(0.5, 3, 260)])  # K, h
RATE = 0.6 * np.exp((X[:, 0] - 325) / 25)
MEASURED = 1 - np.exp(-RATE * X[:, 1]) + RNG.normal(0, 0.01, 260)


def conversion(X, z):
    return 1 - torch.exp(-z[:, 0] * X[:, 1])


@pytest.mark.parametrize("unit", [1e-7, 1, 1e6])
@pytest.mark.parametrize("bounds", [None, (0, None)])
def test_the_rate_constant_is_recovered_in_any_units(unit, bounds):
    model = hq.SerialHybrid(lambda X, z: conversion(X, z / unit), latent_bounds=bounds)
    model.fit(X[:60], MEASURED[:60])
    z, z_std = model.latent(X[60:], return_std=True)
    assert np.median(np.abs(z[:, 0] / unit / RATE[60:] - 1)) < 0.02
    assert np.mean(np.abs(z[:, 0] - unit * RATE[60:]) < 3 * z_std[:, 0]) > 0.9
    mean, std = model.predict(X[60:], return_std=True)
    assert 0.88 < np.mean(np.abs(mean - MEASURED[60:]) < 1.96 * std) < 0.995


def test_adam_fits_too_and_bounds_hold_far_from_the_data():
    model = hq.SerialHybrid(conversion, 1, (0, 3), optimizer="adam", max_iter=400)
    mean, std = model.fit(X[:60], MEASURED[:60]).predict(X[60:], return_std=True)
    assert np.std(mean - MEASURED[60:]) < 0.02
    assert 0.005 < np.median(std) < 0.03
    far = model.latent(X * [[5, -40]])
    assert ((far >= 0) & (far <= 3)).all()


@pytest.mark.parametrize("rising", [True, False])
def test_a_starting_curve_picks_the_branch(rising):
    x = np.linspace(-2, 2, 25)[:, None]
    z = 1 / (1 + np.exp(-1.3 * x[:, 0] + 0.2))
    y = 4 * z * (1 - z) + np.random.default_rng(1).normal(0, 0.005, 25)
    model = hq.SerialHybrid(
        lambda X, z: 4 * z * (1 - z),
        latent_bounds=(0, 1),
        initial_latent=lambda X: torch.sigmoid(X if rising else -X),
    )
    np.testing.assert_allclose(model.fit(x, y).latent(x)[:, 0], z if rising else 1 - z, atol=0.02)


def test_two_latent_quantities_of_different_sizes():
    x = np.linspace(0, 1, 40)[:, None]
    z = np.column_stack([1e-4 * (1 + x[:, 0] ** 2), 300 - 80 * np.sin(2 * x[:, 0])])

    def white_box(X, z):
        return torch.stack([z[:, 0] * z[:, 1], z[:, 1] + X[:, 0]], dim=1)

    y = white_box(torch.tensor(x), torch.tensor(z)).numpy()
    y *= np.random.default_rng(0).normal(1, 0.002, y.shape)
    model = hq.SerialHybrid(white_box, 2, [(0, None), (None, None)], (6,)).fit(x, y)
    np.testing.assert_allclose(model.latent(x), z, rtol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"white_box": lambda X, z: z.detach().numpy()}, "torch operations"),
        ({"white_box": lambda X, z: z * X[:, 1]}, r"shape \(260, 260\)"),
        ({"latent_bounds": (1, 0)}, "lower must be below"),
        ({"latent_bounds": (0, 1, 2)}, "one pair per"),
        ({"latent_bounds": (0, 1), "initial_latent": 2}, "within latent_bounds"),
        ({"optimizer": "sgd"}, "'lm' or 'adam'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hq.SerialHybrid(**{"white_box": conversion} | options).fit(X, MEASURED)


@pytest.mark.parametrize(
    "bounds", [[(0, 9), (1, None)], ((0, 9), (1, np.inf)), ([0, 1], [9, None])]
)
def test_both_of_scipys_ways_to_write_bounds(bounds):
    model = hq.ParallelHybrid(lambda X: X, hidden=(), output_bounds=bounds).fit(X, X)
    np.testing.assert_equal(model.predict([[-1e6, -1e6], [1e6, 1e6]]), [[0, 1], [9, 1e6]])


@pytest.mark.parametrize("features", [["t "], [0]])
def test_the_network_sees_only_its_features(features):
    frame = pd.DataFrame(X, columns=["T", "tau"])
    model = hq.SerialHybrid(conversion, features=features).fit(frame[:60], MEASURED[:60])
    np.testing.assert_array_equal(model.latent(frame), model.latent(frame.assign(tau=9.0)))
    np.testing.assert_allclose(model.latent(frame)[:, 0], RATE, rtol=0.06)


def test_a_constant_latent_quantity_keeps_its_uncertainty():
    y = np.random.default_rng(0).normal(5, 1, 100)
    z, std = hq.SerialHybrid(lambda X, z: z).fit(X[:100], y).latent(X, return_std=True)
    np.testing.assert_allclose(z, y.mean(), atol=0.05)
    np.testing.assert_allclose(std, y.std() / 10, rtol=0.35)


@pytest.mark.parametrize("bounds", [None, (0, None)])
@pytest.mark.parametrize("energy", [3e3, 1e4, 3e4])
def test_a_latent_temperature_in_an_exponent_is_found(energy, bounds):
    temperature = 330 + 3 * X[:60, 1]
    y = np.exp(energy / 335 - energy / temperature)
    model = hq.SerialHybrid(
        lambda X, z: torch.exp(energy / 335 - energy / z), 1, bounds, max_iter=40
    )
    np.testing.assert_allclose(model.fit(X[:60], y).latent(X[:60])[:, 0], temperature, atol=0.2)


@pytest.mark.parametrize(("edge", "sign"), [(0, 1), (5, -1)])
def test_the_edge_of_the_white_boxs_domain_becomes_a_bound(edge, sign):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(40, 1))
    model = hq.SerialHybrid(lambda X, z: (sign * (z - edge)).sqrt(), hidden=(3,), max_iter=60)
    with warnings.catch_warnings(action="error"):
        model.fit(x, rng.normal(x[:, 0] ** 2, 0.01))
    np.testing.assert_allclose(model.predict(x), x[:, 0] ** 2, atol=0.03)
    assert np.isfinite(model.predict(np.linspace(-9, 9, 50)[:, None])).all()


def test_a_fit_that_ends_against_an_edge_that_no_bound_describes_says_so():
    model = hq.SerialHybrid(lambda X, z: (z - X[:, 1:]).sqrt(), hidden=())
    with pytest.warns(UserWarning, match="latent_bounds") as caught:
        model.fit(X[:60], X[:60, 1] - 1)
    assert caught[0].filename == __file__
