"""Both solvers against closed forms and independent integrations."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, stats
from scipy.integrate import solve_ivp

import hybriduq as hq
from hybriduq.hybrid.ode._solve.stages import solve_recurrence


def decay(t, y, p):
    rate = p["k"] * y["A"]
    return {"A": -rate, "B": rate}


@pytest.fixture(params=["predict", "response"])
def simulate(request):
    """One trajectory by collocation or by marching, as a mapping of arrays."""

    def run(model, data, **options):
        if request.param == "predict":
            return model.predict(data, **options)
        return {name: rows[0] for name, rows in model.response(data, **options)().items()}

    return run


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.lists(st.floats(-2, 4), min_size=6, max_size=6), st.integers(-9, 9), st.integers(-6, 6))
def test_linear_networks_match_the_matrix_exponential_in_any_units(exponents, amount, clock):
    matrix = np.zeros((3, 3))
    matrix[~np.eye(3, dtype=bool)] = 10.0 ** np.array(exponents)
    matrix = (matrix - np.diag(matrix.sum(axis=0))) / 10.0**clock

    def rhs(t, y, p):
        return {
            a: sum(k * y[b] for k, b in zip(row, y, strict=True))
            for a, row in zip(y, matrix, strict=True)
        }

    times, size = np.array([0.01, 0.3, 2, 30]) * 10.0**clock, 10.0**amount
    exact = np.array([linalg.expm(matrix * t)[:, 0] for t in times])
    model = hq.HybridODE(rhs, {"A": size, "B": 0, "C": 0})
    for found in (
        model.predict(times)[list("ABC")].T,
        np.vstack([*model.response(times)().values()]),
    ):
        np.testing.assert_allclose(np.asarray(found).T / size, exact, rtol=2e-5, atol=1e-9)


def test_robertson_matches_radau(simulate):
    def rhs(t, y, p):
        first, second = 0.04 * y["A"] - 1e4 * y["B"] * y["C"], 3e7 * y["B"] ** 2
        return {"A": -first, "B": first - second, "C": second}

    def plain(t, y):
        return list(rhs(t, dict(zip("ABC", y, strict=True)), {}).values())

    times = np.geomspace(1e-3, 1e5, 9)
    exact = solve_ivp(plain, (0, 1e5), [1, 0, 0], "Radau", times, rtol=1e-8, atol=1e-13).y
    found = simulate(hq.HybridODE(rhs, {"A": 1, "B": 0, "C": 0}), times)
    np.testing.assert_allclose([found[name] for name in "ABC"], exact, rtol=1e-4, atol=1e-11)


def test_one_hard_member_among_many_is_held_to_the_tolerance():
    k = np.append(np.full(3000, 0.01), 8.0)
    times = np.linspace(0, 1, 6)
    found = hq.HybridODE(decay, {"A": 1, "B": 0}, {"k": 1}).response(times)(k=k, A=2)
    np.testing.assert_allclose(found["A"], 2 * np.exp(-np.outer(k, times)), atol=1e-6)


def test_a_tiny_inoculum_takes_off_on_time(simulate):
    model = hq.HybridODE(lambda t, y, p: {"X": y["X"] * (1 - y["X"])}, {"X": 1e-9})
    times = np.array([10, 20.7, 40])
    np.testing.assert_allclose(
        simulate(model, times)["X"], 1 / (1 + 1e9 * np.exp(-times)), rtol=1e-4
    )


def test_times_may_repeat_and_come_in_any_order(simulate):
    times = np.array([3, 0, 1, 3, 0.5])
    found = simulate(hq.HybridODE(decay, {"A": 1, "B": 0}, {"k": 0.7}), times)
    np.testing.assert_allclose(found["A"], np.exp(-0.7 * times), rtol=1e-5)


@pytest.mark.parametrize(
    ("interpolate", "area"), [([], [0, 0, 1, 1, 1]), (["F"], [0, 25000, 25000.5, 25000.5, 25000.5])]
)
def test_a_short_pulse_of_an_input_is_not_stepped_over(simulate, interpolate, area):
    table = pd.DataFrame({"t": [0, 50, 50.001, 70, 100], "F": [0, 1000, 0, np.nan, 0]})
    model = hq.HybridODE(
        lambda t, y, p: {"V": p["F"]}, {"V": 0}, inputs=["F"], interpolate=interpolate
    )
    np.testing.assert_allclose(simulate(model, table)["V"], area, rtol=1e-6, atol=1e-9)


def test_a_switch_in_rhs_is_found(simulate):
    model = hq.HybridODE(lambda t, y, p: {"V": torch.where(t > 3.3, 2.0, 0.0)}, {"V": 1})
    np.testing.assert_allclose(simulate(model, [2, 10])["V"], [1, 14.4], rtol=1e-5)


PULSES = {  # each has an area of one, from about the time start
    "square": lambda t, start, width: ((t > start) & (t < start + width)).double() / width,
    "triangle": lambda t, start, width: (1 - (t - start).abs() / width).clamp(min=0) / width,
    "bell": lambda t, start, width: torch.exp(-np.pi * ((t - start) / width) ** 2) / width,
}


@pytest.mark.parametrize("shape", PULSES)
@pytest.mark.parametrize(("start", "width"), [(3.3, 0.2), (4.6, 0.02), (6.1, 0.001)])
def test_a_short_pulse_in_rhs_is_not_stepped_over(simulate, shape, start, width):
    def rhs(t, y, p):
        pulse = PULSES[shape](t, start, width)
        return {"A": pulse + 0.1 * t, "B": 1.0, "C": -pulse * y["C"]}

    found = simulate(hq.HybridODE(rhs, {"A": 1, "B": 0, "C": 1}), [10.0])
    np.testing.assert_allclose([found["A"][0], found["C"][0]], [7, np.exp(-1)], rtol=1e-4)


def test_every_dose_of_a_periodic_pulse_arrives(simulate):
    model = hq.HybridODE(lambda t, y, p: {"A": torch.where(t % 1 > 0.99, 100.0, 0.0)}, {"A": 1})
    np.testing.assert_allclose(simulate(model, [2.5, 6.5])["A"], [3, 7], rtol=1e-4)


def test_each_member_meets_its_own_pulse():
    def rhs(t, y, p):
        return {"A": PULSES["square"](t, p["start"], p["width"])}

    rng = np.random.default_rng(0)
    start, width = rng.uniform(1, 15, 40), rng.uniform(0.005, 0.05, 40)
    response = hq.HybridODE(rhs, {"A": 1}, {"start": 1, "width": 1}).response([10.0])
    dose = np.clip((10 - start) / width, 0, 1)
    np.testing.assert_allclose(response(start=start, width=width)["A"][:, 0], 1 + dose, rtol=1e-4)


@pytest.mark.parametrize("optimizer", ["lm", "adam"])
def test_a_fit_sees_a_short_pulse(optimizer):
    def rhs(t, y, p):
        return {"A": p["dose"] * PULSES["bell"](t, 4.6, 0.02)}

    table = pd.DataFrame({"t": [2.0, 8, 10], "A": [1.0, 3, 3]})
    model = hq.HybridODE(rhs, {"A": 1}, {"dose": 1.9}, estimate=["dose"])
    model.fit(table, optimizer=optimizer, max_iter=6)
    assert model.parameters_["dose"] == pytest.approx(2, abs=0.03)


def test_a_fit_moves_a_short_pulse_to_its_time():
    def rhs(t, y, p):
        return {"A": PULSES["square"](t, p["start"], 0.01) - 0.3 * y["A"]}

    t = np.array([2.0, 8, 9, 10])
    table = pd.DataFrame({"t": t, "A": (t > 5) * np.exp(-0.3 * (t - 5.005))})
    model = hq.HybridODE(rhs, {"A": 0}, {"start": 3.5}, estimate=["start"]).fit(table)
    assert model.parameters_["start"] == pytest.approx(5, abs=1e-3)


def test_members_that_have_finished_cost_nothing_more():
    points = []

    def oscillator(t, y, p):
        points.append(y["x"].numel())
        return {"x": p["w"] * y["v"], "v": -p["w"] * y["x"]}

    response = hq.HybridODE(oscillator, {"x": 1, "v": 0}, {"w": 1}).response([0, 3, 10])
    w = np.append(np.linspace(0.1, 1, 99), 10)
    np.testing.assert_allclose(response(w=w)["x"], np.cos(np.outer(w, [0, 3, 10])), atol=1e-4)
    assert np.median(points) == 1


def test_a_substrate_that_dies_away_needs_no_marching():
    calls = []

    def monod(t, y, p):
        calls.append(1)
        growth = y["X"] * y["S"] / (0.1 + y["S"])
        return {"X": growth, "S": -2 * growth}

    model = hq.HybridODE(monod, {"X": 0.1, "S": 10}, positive=["S"])
    for end in 8, 18.4:
        calls.clear()
        last = model.predict(np.linspace(0, end, 30)).iloc[-1]
        np.testing.assert_allclose(last[["X", "S"]], [5.1, 0], atol=1e-5)
        assert len(calls) < 60  # marching takes hundreds


@pytest.mark.parametrize("half_saturation", [0, 0.01])
def test_members_that_run_out_at_their_own_times_take_few_more_steps(half_saturation):
    calls = []

    def culture(t, y, p):
        saturation = y["S"] / (half_saturation + y["S"]) if half_saturation else 1
        growth = p["mu"] * saturation * y["X"]
        return {"X": growth, "S": 0.2 - 2 * growth}

    def counted(t, y, p):
        calls.append(1)
        return culture(t, y, p)

    times = np.linspace(0, 20, 21)
    model = hq.HybridODE(counted, {"X": 0.1, "S": 10}, {"mu": 0.4}, positive=["S"])
    model.response(times)()
    alone = len(calls)
    mu = np.linspace(0.3, 0.5, 64)
    found = model.response(times)(mu=mu)
    assert len(calls) - alone < 2 * alone

    def plain(t, y):
        return [*culture(t, dict(zip("XS", y, strict=True)), {"mu": mu[7]}).values()]

    exact = solve_ivp(plain, (0, 20), [0.1, 10], "Radau", times, rtol=1e-8, atol=1e-11).y
    np.testing.assert_allclose([found["X"][7], found["S"][7]], exact.clip(0), rtol=1e-4, atol=1e-6)


def test_a_stiff_state_is_right_between_the_steps(simulate):
    model = hq.HybridODE(lambda t, y, p: {"y": -1e7 * (y["y"] - torch.exp(-t))}, {"y": 1})
    times = np.linspace(0, 5, 60)
    np.testing.assert_allclose(simulate(model, times)["y"], np.exp(-times), rtol=2e-5)


def test_boluses_add_up_and_rows_are_read_before_them(simulate):
    events = pd.DataFrame({"t": [2, 1, 9], "A": [3, 1, 5], "B": [np.nan, -0.1, 0], "note": "feed"})
    model = hq.HybridODE(decay, {"A": 1, "B": 0}, {"k": 1})
    found = simulate(model, [1, 2, 3], events=events)
    np.testing.assert_allclose(
        found["A"], np.cumsum([1, np.e, 3 * np.e**2]) * np.exp([-1, -2, -3]), rtol=1e-5
    )
    np.testing.assert_allclose(found["A"] + found["B"], [1, 1.9, 4.9], rtol=1e-7)


def test_on_event_mixes_a_feed_and_takes_a_sample(simulate):
    def mix(t, y, p):
        full = y["V"] + p["feed"]
        return {"S": (y["S"] * y["V"] + 100 * p["feed"]) / full, "V": full - p["sample"]}

    model = hq.HybridODE(lambda t, y, p: {"S": 0, "V": 0}, {"S": 10, "V": 1}, on_event=mix)
    events = pd.DataFrame({"t": [0, 2], "feed": [1, np.nan], "sample": [np.nan, 0.5]})
    found = simulate(model, [0, 1, 3], events=events)
    np.testing.assert_allclose([found["S"], found["V"]], [[10, 55, 55], [1, 2, 1.5]])


def test_a_positive_state_rests_at_zero_and_rises_again(simulate):
    model = hq.HybridODE(lambda t, y, p: {"S": t - 3}, {"S": 2.5}, positive=["S"])
    np.testing.assert_allclose(simulate(model, [0.5, 2, 5])["S"], [1.125, 0, 2], atol=1e-5)


def test_a_tank_drains_to_empty_without_being_declared_positive(simulate):
    model = hq.HybridODE(lambda t, y, p: {"h": -y["h"].sqrt()}, {"h": 1})
    np.testing.assert_allclose(simulate(model, [1, 5])["h"], [0.25, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("rate", "message"),
    [
        (torch.square, "blows up"),
        (lambda y: -y.sign(), "switches"),
        (lambda y: -1 - y.sqrt(), "not finite"),
    ],
)
def test_a_solution_that_ends_is_an_error(simulate, rate, message):
    calls = []

    def rhs(t, y, p):
        calls.append(1)
        return {"y": rate(y["y"])}

    with pytest.raises(RuntimeError, match=message):
        simulate(hq.HybridODE(rhs, {"y": 1}), [5.0])
    assert len(calls) < 5000


def test_a_sudden_ignition_is_no_stall():
    """The flame takes off after a time of 1 / y₀, within a hundred-millionth of that."""
    model = hq.HybridODE(lambda t, y, p: {"y": y["y"] ** 2 * (1 - y["y"])}, {"y": 1e-9})
    np.testing.assert_allclose(model.response([5e8, 2e9])()["y"], [[2e-9, 1]], rtol=1e-4)


@pytest.mark.parametrize("share", [1e-3, 1e-9])
def test_a_trace_that_starts_at_zero_is_resolved(share):
    def rhs(t, y, p):
        return {"A": 0, "B": share * y["A"] - y["B"]}

    times = np.array([0.1, 1, 4])
    found = hq.HybridODE(rhs, {"A": 1, "B": 0}).response(times)()["B"][0]
    np.testing.assert_allclose(found, share * (1 - np.exp(-times)), rtol=1e-5)


def test_the_member_that_blows_up_is_named():
    model = hq.HybridODE(lambda t, y, p: {"y": p["k"] * y["y"] ** 2}, {"y": 1}, {"k": 0})
    with pytest.raises(RuntimeError, match=r"k = 0\.75"):
        model.response([2.0])(k=[0.1, 0.75, -1])


def test_rhs_may_change_its_arguments_in_place(simulate):
    def rhs(t, y, p):
        p["k"] *= 60
        y["A"] *= -p["k"]
        return y

    found = simulate(hq.HybridODE(rhs, {"A": 1}, {"k": 0.01}), [2.0])
    np.testing.assert_allclose(found["A"], np.exp(-1.2), rtol=1e-5)


def test_a_state_named_like_the_time_column_is_not_read_from_it():
    table = pd.DataFrame({"t": [101.0, 103, 105], " a ": np.exp([0, -1.0, -2])})
    model = hq.HybridODE(
        lambda t, y, p: {"A": -p["k"] * y["A"], "T": 0},
        {"A": 1, "T": 300},
        {"k": 1},
        estimate=["k"],
        t0="first",
    ).fit(table)
    assert list(model.rmse_) == ["A"]
    assert model.parameters_["k"] == pytest.approx(0.5, rel=1e-5)


def test_a_response_goes_into_analyze_with_any_names():
    model = hq.HybridODE(
        lambda t, y, p: {"4AP": p["F"] - p["k"] * y["4AP"]},
        {"4AP": 1},
        {"k": 0.1},
        inputs=["F"],
        observe=lambda t, y, p: {"signal": 2 * y["4AP"]},
    )
    response = model.response(pd.DataFrame({"t": [2.0], "F": [5.0]}))
    inputs = {"k": stats.norm(0.5, 0.01), "4AP": stats.norm(3, 0.1), "F": 0.0}
    result = hq.analyze(response, inputs, method="pem")
    np.testing.assert_allclose(result["signal"].mean, 6 * np.exp(-1 + 0.0002), rtol=1e-5)
    with pytest.raises(TypeError, match="kk"):
        response(kk=1.0)


def test_a_state_that_no_input_moves_is_constant_in_an_analysis():
    def series(t, y, p):
        first = p["k1"] * y["A"] ** 2
        return {"A": -first, "B": first - p["k2"] * y["B"]}

    model = hq.HybridODE(series, {"A": 1.0, "B": 0.0}, {"k1": 1.0, "k2": 0.5})
    result = hq.analyze(model.response([1, 3]), {"k2": hq.lognormal(2, 1)}, max_runs=5000)
    np.testing.assert_allclose(result["A"].mean, [1 / 2, 1 / 4], rtol=1e-5)
    assert not result["A"].variance.any()
    assert result.converged


@pytest.mark.parametrize("n_unknowns", [0, 1, 3])
def test_the_recurrence_of_sensitivities_equals_a_loop(n_unknowns):
    rng = np.random.default_rng(0)
    transition, forcing = rng.normal(0, 0.5, (100, 2, 2)), rng.normal(size=(100, 2, n_unknowns))
    expected = forcing.copy()
    for k in range(1, 100):
        expected[k] += transition[k] @ expected[k - 1]
    np.testing.assert_allclose(solve_recurrence(transition, forcing), expected, atol=1e-10)
