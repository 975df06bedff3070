"""A hybrid's response gives a run the same outputs, whatever other runs are in its call."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import hybriduq as hq

CALLS = []
TABLE = pd.DataFrame({"t": np.linspace(0, 4, 9), "F": 0.1})
EVENTS = pd.DataFrame({"t": [2.2], "A": [0.5]})
CROWD = 60  # runs, which are enough to be marched as a batch


def balances(t, y, p):
    CALLS.append(1)
    pulse = p["dose"] * 50 * ((t > 1.21) & (t < 1.23))
    first = p["k"] * y["A"]
    cooling = {"T": -y["T"] * y["T"], "wall": y["T"] - y["wall"], "air": y["wall"] - y["air"]}
    return {"A": p["F"] + pulse - first, "B": first - p["loss"]} | cooling


def observe(t, y, p):
    return {"signal": y["B"] + p["F"] + p["loss"]}


@pytest.fixture(scope="module")
def model():
    initial = {"A": 1.0, "B": 0.0, "T": 1.0, "wall": 0.0, "air": 0.0}
    known, options = {"k": 0.8, "dose": 0.0}, {"inputs": ["F"], "observe": observe}

    def true(t, y, p):
        return balances(t, y, p | {"loss": torch.tanh(y["B"]) / 2})

    plant = hq.HybridODE(true, initial, known, inputs=["F"]).predict(TABLE, events=EVENTS)
    samples = plant[["A", "B"]] + np.random.default_rng(0).normal(0, 0.01, (len(TABLE), 2))
    network = {"learn": ["loss"], "features": ["B"], "hidden": (3,), "positive": ["B"]}
    hybrid = hq.HybridODE(balances, initial, known, estimate=["k", "A"], **options, **network)
    return hybrid.fit(TABLE.join(samples), events=EVENTS, max_iter=5)


@pytest.mark.parametrize("names", ["F k", "F k A network", "k A network_follows"])
def test_a_few_runs_give_what_they_give_in_a_crowd(model, names):
    rng = np.random.default_rng(0)
    choices = {
        "k": rng.uniform(0.75, 0.85, CROWD),
        "A": rng.uniform(0.95, 1.05, CROWD),
        "F": rng.uniform(0, 0.2, (CROWD, 3)),
        "network": rng.integers(200, size=CROWD),
        "network_follows": np.ones(CROWD),
    }
    # The first run has no pulse, and is the guess for the others.
    values = {name: choices[name] for name in names.split()} | {"dose": np.linspace(0, 0.2, CROWD)}
    response, few = model.response(TABLE, events=EVENTS), [0, 30, 59]
    crowd = response(**values)
    alone = response(**{name: value[few] for name, value in values.items()})
    undrawn = response(**{name: x[few] for name, x in values.items() if "network" not in name})
    for name, rows in alone.items():
        # The steps suit the solution, and give a draw's effect on it to half a percent.
        allowed = 2e-5 + 0.005 * np.abs(rows - undrawn[name]).max()
        np.testing.assert_allclose(rows, crowd[name][few], atol=allowed, err_msg=name)


def test_draws_cost_no_calls_of_their_own(model):
    response, counts = model.response(TABLE, events=EVENTS), []
    for n_draws in 1, 1000:
        CALLS.clear()
        response(network=np.arange(n_draws))
        counts.append(len(CALLS))
    assert counts[0] == counts[1] < 50


def test_states_that_no_input_moves_are_not_taken_for_mixed_runs(model):
    """Most columns differ only by the solver's error, and a run alone gets another solver."""
    whole = model.response(TABLE, events=EVENTS)

    def response(B, network):
        return {name: y for name, y in whole(B=B, network=network).items() if name != "signal"}

    inputs = {"B": stats.uniform(0.1, 0.1), "network": model.network_posterior()}
    result = hq.analyze(response, inputs, method="qmc", max_runs=1000)
    np.testing.assert_allclose(result["T"].mean, 1 / (1 + TABLE["t"]), rtol=1e-5)


def series(t, y, p):
    return {"A": -y["A"], "B": y["A"] - p["k"] * y["B"]}


def test_what_a_function_computes_beside_a_response_is_not_taken_for_its_error():
    response = hq.HybridODE(series, {"A": 1, "B": 0}, {"k": 2.0}).response([3.0])

    def reactor(k, gauge):
        outlet = response(k=k)["B"][:, 0]
        return np.column_stack([101_325 + gauge, outlet, 1e-3 * outlet, 1 - 1e-5 * outlet])

    inputs = {"k": stats.uniform(2, 6), "gauge": stats.norm(0, 0.2)}
    result = hq.analyze(reactor, inputs, unseen=1)
    k = inputs["k"].ppf((np.arange(1000) + 0.5) / 1000)
    sd = np.std((np.exp(-3) - np.exp(-3 * k)) / (k - 1))
    np.testing.assert_allclose(result.sd, [0.2, sd, 1e-3 * sd, 1e-5 * sd], rtol=0.02)


def test_a_state_that_no_input_moves_is_constant_inside_a_function_too(tmp_path):
    response = hq.HybridODE(series, {"A": 1, "B": 0}, {"k": 2.0}).response([1.0, 3.0])

    def reactor(k):
        y = response(k=k)
        return {"left": y["A"][:, -1], "B": y["B"]}

    for _ in ("made", "stored"):
        result = hq.analyze(reactor, {"k": stats.uniform(2, 6)}, store=tmp_path / "runs")
        np.testing.assert_array_equal(result["left"].variance, 0)
        assert (result["B"].variance > 0).all() and result.n_runs < 4_000


def test_a_run_without_draws_has_the_same_digits_in_any_batch(model):
    response, starts = model.response(TABLE, events=EVENTS), np.linspace(0.1, 0.2, CROWD)
    np.testing.assert_allclose(response(B=starts[5])["B"][0], response(B=starts)["B"][5], 1e-10)


def test_a_response_follows_the_samples_that_it_is_given(model):
    options = {"events": EVENTS, "given": TABLE[:3].assign(A=[1.1, 0.8, 0.6])}
    updated = model.predict(TABLE, **options)["A"]
    assert (updated - model.predict(TABLE, events=EVENTS)["A"]).abs().max() > 1e-3
    np.testing.assert_allclose(model.response(TABLE, **options)()["A"][0], updated, atol=1e-5)


def delayed(t, y, p):
    CALLS.append(1)
    return {"A": -0.4 * y["A"] * (t > p["lag"])}


def true_lag(T):
    return 3.7 - 0.05 * (T - 300)


def after_lag(t, T):
    return np.exp(-0.4 * np.clip(t - true_lag(T), 0, None))


@pytest.fixture(scope="module")
def lagging():
    """A hybrid of one state, whose network sets the time of a switch."""
    t, rng = np.linspace(0, 8, 9), np.random.default_rng(0)
    runs = [
        pd.DataFrame({"t": t, "T": T, "A": rng.normal(after_lag(t, T), 0.005)})
        for T in (300.0, 310.0, 320.0, 330.0)
    ]
    options = {"inputs": ["T"], "learn": ["lag"], "features": ["T"], "hidden": ()}
    return hq.HybridODE(delayed, {"A": 1.0}, {"lag": 2.5}, **options).fit(runs, max_iter=8)


def test_a_learned_term_can_set_the_time_of_a_switch(lagging):
    for T in 305.0, 325.0:
        row = lagging.learned(pd.DataFrame({"t": [5.0], "T": T}), level=0.95).iloc[0]
        assert row["lag"] == pytest.approx(true_lag(T), abs=0.1)
        # A = exp(-0.4 (t - lag)), so dA = 0.4 A d(lag).
        expected = 0.4 * row["A"] * (row["lag_upper"] - row["lag"])
        assert row["A_upper"] - row["A"] == pytest.approx(expected, rel=0.01)


def test_draws_move_a_switch_in_a_crowd_too(lagging):
    response, draws = lagging.response(pd.DataFrame({"t": [5.0], "T": 315.0})), np.arange(100)
    shared = response(network=draws)["A"]
    apart = response(network=draws, A=1 + 1e-10 * draws)["A"]
    assert (apart - shared).std() < 0.2 * shared.std()


def test_many_recipes_for_one_state_are_solved_together(lagging):
    response, counts = lagging.response(pd.DataFrame({"t": [5.0], "T": 315.0})), []
    for n_runs in 100, 400:
        CALLS.clear()
        response(T=np.linspace([310, 310], [320, 320], n_runs))
        counts.append(len(CALLS))
    assert counts[1] < 1.5 * counts[0]
