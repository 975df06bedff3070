import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from hybriduq.processes import furfural

FACTOR = st.floats(0.1, 10)
COVERAGE = st.floats(1e-3, 1 - 1e-3)


def integrate(p, times):
    def derivative(t, y):
        return list(furfural.rhs(t, dict(zip(furfural.INITIAL, y, strict=True)), p).values())

    start = list(furfural.INITIAL.values())
    tolerance = {"rtol": 1e-9, "atol": [1e-12, 1e-16, 1e-16]}
    solution = solve_ivp(derivative, (0, times[-1]), start, "Radau", times, **tolerance)
    assert solution.success
    return solution.y


@pytest.mark.parametrize(("theta_H", "C"), [(0.2, 1.6e9), (0.6, 1.6e9), (0.6, 1e8), (0.9, 1.6e9)])
def test_steady_yield_is_where_a_stiff_integration_ends(theta_H, C):
    p = {**furfural.PARAMETERS, "theta_H": theta_H, "C": C}
    _, _, FA = integrate(p, [40 * p["tau"]])
    assert FA[-1] / p["FF_in"] == pytest.approx(furfural.steady_yield(theta_H), rel=1e-7)


def test_liquid_and_surface_together_conserve_furan_rings():
    p = {**furfural.PARAMETERS, "theta_H": 0.5}
    y = {"FF_ads": 0.3, "FF": 4e-5, "FA": 2e-5}
    d = furfural.rhs(0, y, p)
    accumulation = p["a"] / p["C"] * d["FF_ads"] + d["FF"] + d["FA"]
    assert accumulation == pytest.approx((p["FF_in"] - y["FF"] - y["FA"]) / p["tau"], rel=1e-9)


@settings(derandomize=True, deadline=None)
@given(COVERAGE, FACTOR, FACTOR, FACTOR)
def test_steady_yield_is_physical_and_stills_the_balances(theta_H, ads, reaction, residence):
    p = {**furfural.PARAMETERS, "theta_H": theta_H}
    p.update(k_ads=ads * p["k_ads"], k_FF=reaction * p["k_FF"], tau=residence * p["tau"])
    Y = furfural.steady_yield(theta_H, k_ads=p["k_ads"], k_FF=p["k_FF"], a_tau=p["a"] * p["tau"])
    rate = Y * p["FF_in"] / (p["a"] * p["tau"])
    coverage = rate / (p["k_FF"] * theta_H**2)
    assert 0 < Y < 1
    assert 0 < coverage < 1 - theta_H
    d = furfural.rhs(0, {"FF_ads": coverage, "FF": (1 - Y) * p["FF_in"], "FA": Y * p["FF_in"]}, p)
    assert abs(d["FF_ads"] / p["C"]) < 1e-4 * rate


def test_bare_and_fully_covered_electrodes_yield_nothing():
    assert furfural.steady_yield(np.array([0.0, 1.0])).tolist() == [0, 0]


def test_sigmoid_is_one_half_at_its_midpoint_and_rises():
    low, middle, high = furfural.sigmoid_coverage(np.array([1.4, 5.15 / 2.55, 2.7]))
    assert middle == pytest.approx(0.5)
    assert (low, high) == pytest.approx((1 / (1 + np.exp(1.58)), 1 / (1 + np.exp(-1.735))))


def test_torch_gives_the_same_yields_and_true_gradients():
    def model(overpotential):
        return furfural.steady_yield(furfural.sigmoid_coverage(overpotential))

    overpotential = np.linspace(1.4, 2.7, 14)
    tensor = torch.tensor(overpotential, requires_grad=True)
    np.testing.assert_allclose(model(tensor).detach(), model(overpotential), rtol=1e-13)
    assert torch.autograd.gradcheck(model, tensor)
