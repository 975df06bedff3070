"""Profiles as decisions, against known optima and closed forms."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import hybriduq as hq


def test_the_batch_reactor_reaches_its_published_yield():
    """2 A → B → C. With a continuous profile the best yield is 0.6108 (DYNOPT's example 6)."""

    def rhs(t, y, p):
        first = 4000 * torch.exp(-2500 / p["T"]) * y["A"] ** 2
        second = 620_000 * torch.exp(-5000 / p["T"]) * y["B"]
        return {"A": -first, "B": first - second}

    model = hq.HybridODE(rhs, initial={"A": 1, "B": 0}, inputs=["T"])
    response = model.response(pd.DataFrame({"t": [1.0], "T": 350}), time="t")
    best = hq.robust_optimum(response, {}, {"T": hq.Steps(20, (298, 398))}, maximize="B")
    assert 0.6104 < best.objective < 0.6108
    assert best.point["T"].shape == (20,)
    assert np.all(np.diff(best.point["T"][:10]) < 0)


def cart(push, drift=0.0):
    """A mass that starts at a speed of 1 + drift, and is pushed for one unit of time."""
    push = np.atleast_2d(push)
    dt = 1 / push.shape[1]
    speed = 1 + np.reshape(drift, (-1, 1)) + dt * push.cumsum(axis=1)
    position = dt * (speed - dt * push / 2).cumsum(axis=1)
    effort = 0.5 * np.mean(push**2, axis=1)
    return {"effort": effort, "position": position, "end": position[:, -1], "speed": speed[:, -1]}


@pytest.mark.parametrize("strongest", [10, 1000])
def test_bryson_and_denhams_problem_with_its_limit_along_the_path(strongest):
    """Turn the mass round within 1/9. The least effort is 4, and the middle third takes none."""
    best = hq.robust_optimum(
        cart,
        {},
        {"push": hq.Steps(18, (-strongest, strongest))},
        specification={"position": (None, 1 / 9), "end": (0, 1e-4), "speed": (-1.0001, -1)},
        minimize="effort",
    )
    assert 4 < best.objective < 4.04
    assert best.point["push"][7:11] == pytest.approx(0, abs=0.15)
    assert cart(best.point["push"])["position"].max() <= 1 / 9


@pytest.mark.parametrize("probability", [0.9, 0.9999])
@pytest.mark.parametrize("in_box", [False, True])
def test_a_limit_along_the_path_holds_as_often_as_promised(probability, in_box):
    drift = hq.PBox(stats.norm, loc=(-0.2, 0), scale=0.1) if in_box else stats.norm(0, 0.1)
    problem = {
        "decisions": {"push": hq.Steps(10, (-20, 20))},
        "specification": {"position": (None, 0.3)},
        "minimize": "effort",
    }
    best = hq.robust_optimum(cart, {"drift": drift}, probability=probability, **problem)

    # Every position rises with the drift, so one value of it divides the runs.
    def excess(drift):
        return cart(best.point["push"], drift)["position"].max() - 0.3

    failing = stats.norm(0, 0.1).sf(optimize.brentq(excess, -1, 1))
    assert 0.8 < failing / (1 - probability) < 1.02
    at_quantile = hq.robust_optimum(cart, {"drift": 0.1 * stats.norm.ppf(probability)}, **problem)
    assert best.objective == pytest.approx(at_quantile.objective, rel=0.02)


def test_the_profile_keeps_away_from_where_the_model_is_unsure():
    """The members agree on the first step's load and not on the second's, whose gain is higher."""
    doubts = stats.norm.ppf((np.arange(100) + 0.5) / 100)

    def plant(feed, member):
        load = feed.sum(axis=1) + doubts[member.astype(int)] * feed[:, 1] ** 2
        return {"load": load, "gain": feed @ [1, 1.5]}

    best = hq.robust_optimum(
        plant,
        {"member": hq.Ensemble(100)},
        {"feed": hq.Steps(2, (0, 1))},
        specification={"load": (None, 1)},
        maximize="gain",
    )
    assert best.point["feed"][1] == pytest.approx(0.25 / doubts[94], rel=0.03)
    assert best.probability == pytest.approx(0.95)


@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(
    count=st.integers(1, 6),
    unit=st.sampled_from([1e-6, 1, 1e6]),
    vectorized=st.booleans(),
)
def test_profiles_and_plain_decisions_mix_in_any_unit(count, unit, vectorized):
    target = np.linspace(0.2, 1.2, count)

    def plant(a, b, c):
        misfit = np.sum((a / unit - target) ** 2, axis=-1) + np.sum((c + 1) ** 2, axis=-1)
        return {"cost": unit * (misfit + (b - 2) ** 2)}

    decisions = {"a": hq.Steps(count, (0, unit)), "b": (0, 5), "c": hq.Steps(2, (-2, 2))}
    best = hq.robust_optimum(plant, {}, decisions, minimize="cost", vectorized=vectorized)
    assert best.point["a"] / unit == pytest.approx(target.clip(max=1), abs=0.01)
    assert [best.point["b"], *best.point["c"]] == pytest.approx([2, -1, -1], abs=0.01)


def test_a_call_holds_one_value_of_a_plain_decision_and_repeats_no_batch():
    calls = []

    def plant(a, b):
        calls.append(np.column_stack([a, b]).round(12))
        return {"cost": np.sum((a - [0.2, 0.7]) ** 2, axis=1) + (b[0] - 2) ** 2}

    best = hq.robust_optimum(plant, {}, {"a": hq.Steps(2, (0, 1)), "b": (0, 5)}, minimize="cost")
    assert [*best.point["a"], best.point["b"]] == pytest.approx([0.2, 0.7, 2], abs=0.01)
    gradients = [call.tobytes() for call in calls if len(call) > 1]
    assert len(set(gradients)) == len(gradients)


def test_a_store_resumes_the_search(tmp_path):
    calls = []

    def counted(push):
        calls.append(len(push))
        return cart(push)

    problem = {"specification": {"end": (None, 0)}, "minimize": "effort", "store": tmp_path / "s"}
    first = hq.robust_optimum(counted, {}, {"push": hq.Steps(4, (-9, 9))}, **problem)
    calls.clear()
    second = hq.robust_optimum(counted, {}, {"push": hq.Steps(4, (-9, 9))}, **problem)
    np.testing.assert_array_equal(first.point["push"], second.point["push"])
    assert sum(calls) < 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decisions": {"push": hq.Steps(0, (-1, 1))}}, "'push' needs a whole number of 1 to 100"),
        ({"decisions": {"push": hq.Steps((-1, 1), 5)}}, "whole number"),
        ({"decisions": {"push": hq.Steps(5, (1, 1))}}, "'push' needs a range.*is empty"),
        ({"decisions": {"push": hq.Steps(5, (0, None))}}, "'push' needs a range"),
        ({"decisions": {"pull": hq.Steps(5, (0, 1))}}, "no input named 'pull'"),
        ({"minimize": "push"}, "'push' is a profile"),
        ({"minimize": "position"}, r"one number for each run.*\[:, -1\]"),
        ({"specification": {"end": (None, 0)}}, r"No point.*\[-1\., -1\., -1\., -1\., -1\.\]"),
    ],
)
def test_bad_problems_are_refused(change, message):
    problem = {"decisions": {"push": hq.Steps(5, (-1, 1))}, "minimize": "effort"} | change
    with pytest.raises(ValueError, match=message):
        hq.robust_optimum(cart, {"drift": stats.norm(0, 0.1)}, **problem)


@pytest.fixture(scope="module")
def tank():
    """The response of a tank with two inputs, a dose at t = 2 and unsorted times."""
    model = hq.HybridODE(
        lambda t, y, p: {"c": p["feed"] - p["k"] * p["heat"] * y["c"]},
        initial={"c": 1},
        parameters={"k": 0.5},
        inputs=["feed", "heat"],
        observe=lambda t, y, p: {"inflow": p["feed"]},
        t0=1,
    )
    table = pd.DataFrame({"t": [4, 1, 2.5, 2], "feed": 7.0, "heat": [3, 1, 3, 1]})
    return model.response(table, time="t", events=pd.DataFrame({"t": [2], "c": [0.5]}))


@pytest.mark.parametrize("heat", [None, np.array([[1.0, 3.0]])])
def test_a_response_follows_each_runs_own_steps(tank, heat):
    feeds, k = np.random.default_rng(0).random((4, 9)), np.linspace(0.2, 1, 4)
    found = tank(feed=feeds, k=k, heat=heat)

    c, expected, edges = np.ones(4), {1: np.ones(4)}, np.arange(6, 25) / 6
    for i, (start, end) in enumerate(pairwise(edges)):
        inflow, rate = feeds[:, i // 2], k * (1 if start < 2.5 else 3)
        c = inflow / rate + (c + 0.5 * (start == 2) - inflow / rate) * np.exp(-rate / 6)
        expected[end] = c
    np.testing.assert_allclose(found["c"].T, [expected[t] for t in (4, 1, 2.5, 2)], rtol=1e-4)
    np.testing.assert_array_equal(found["inflow"], feeds[:, [8, 0, 4, 3]])


def test_a_response_takes_a_profile_only_for_an_input(tank):
    with pytest.raises(ValueError, match=r"\['k'\] cannot be a profile.*inputs="):
        tank(k=np.ones((3, 5)))
