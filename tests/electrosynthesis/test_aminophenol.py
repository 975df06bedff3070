import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.linalg import expm

from hybriduq.processes import aminophenol

STATES = list(aminophenol.INITIAL)
CONSTANTS = ["k1", "k2", "k3", "k_mNB", "k_mPHA"]
TIMES = np.array([0.0, 1e-3, 1.0, 5.0, 10.0, 200.0])


def exact(**values):
    return np.array(list(aminophenol.response(TIMES)(**values).values()))


def by_matrix_exponential(p, start):
    unit_states = dict(zip(STATES, np.eye(4), strict=True))
    matrix = np.array(list(aminophenol.rhs(0, unit_states, p).values()))
    return (expm(TIMES[:, None, None] * matrix) @ start).T


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.floats(0.01, 100), min_size=5, max_size=5),
    st.lists(st.floats(0, 2), min_size=4, max_size=4),
)
def test_closed_form_is_the_matrix_exponential_and_conserves_mass(factors, start):
    changed = {k: f * aminophenol.PARAMETERS[k] for k, f in zip(CONSTANTS, factors, strict=True)}
    y = exact(**changed, **dict(zip(STATES, start, strict=True)))
    expected = by_matrix_exponential({**aminophenol.PARAMETERS, **changed}, start)
    np.testing.assert_allclose(y, expected, atol=1e-10)
    np.testing.assert_allclose(y.sum(axis=0), sum(start), atol=1e-13)
    assert y.min() > -1e-14


def test_closed_form_matches_an_integration_with_the_film_balances_solved_numerically():
    k1, k2, k3, k_mNB, k_mPHA, alpha1, alpha2, a, E_c, f = aminophenol.PARAMETERS.values()
    c1, c2 = k1 * np.exp(-alpha1 * f * E_c), k2 * np.exp(-alpha2 * f * E_c)

    def per_second(t, y):
        film = [[k_mNB + c1, 0], [-c1, k_mPHA + c2]]
        NB_s, PHA_s = np.linalg.solve(film, [k_mNB * y[0], k_mPHA * y[1]])
        NB_flux, PHA_flux = k_mNB * (y[0] - NB_s), k_mPHA * (y[1] - PHA_s)
        return [-a * NB_flux, -a * PHA_flux - k3 * y[1], k3 * y[1], a * c2 * PHA_s]

    seconds = 3600 * TIMES
    solution = solve_ivp(
        per_second, (0, seconds[-1]), [1, 0, 0, 0], "Radau", seconds, rtol=1e-10, atol=1e-12
    )
    np.testing.assert_allclose(exact(), solution.y, atol=1e-9)


def test_equal_decay_constants_and_a_stable_intermediate_need_no_special_care():
    p = {**aminophenol.PARAMETERS, "k2": 0.0}
    k_NB = aminophenol.rates({"NB": 1.0, "PHA": 0.0}, p)[0]
    for k3 in (k_NB / 3600, 0.0):
        expected = by_matrix_exponential(p | {"k3": k3}, [1, 0, 0, 0])
        np.testing.assert_allclose(exact(k2=0.0, k3=k3), expected, atol=1e-12)


def test_nothing_reacts_at_the_printed_potential():
    assert exact(E_c=0.5)[0, -1] > 1 - 1e-8


def test_known_part_keeps_two_balances_and_forms_no_products():
    y = {"NB": 0.5, "PHA": 0.4, "AP": 0.05, "AN": 0.05}
    full = aminophenol.rhs(0, y, aminophenol.PARAMETERS)
    assert aminophenol.known_rhs(0, y, aminophenol.PARAMETERS) == full | {"AP": 0, "AN": 0}
    assert sum(full.values()) == pytest.approx(0, abs=1e-16)


def test_a_batch_gives_one_row_a_run_for_every_state():
    k3 = np.array([1e-6, 5e-6, 9e-6])
    batch = exact(k3=k3)
    assert batch.shape == (4, 3, len(TIMES))
    np.testing.assert_array_equal(batch[:, 1], exact(k3=k3[1]))


def test_unknown_input_is_named():
    with pytest.raises(TypeError, match="kmNB"):
        exact(kmNB=1e-3)


def test_rate_laws_take_tensors():
    y = {"NB": 0.5, "PHA": 0.4}

    def tensors(values):
        return {k: torch.tensor(v, dtype=torch.float64) for k, v in values.items()}

    rates = aminophenol.rates(tensors(y), tensors(aminophenol.PARAMETERS))
    np.testing.assert_allclose(torch.stack(rates), aminophenol.rates(y, aminophenol.PARAMETERS))
