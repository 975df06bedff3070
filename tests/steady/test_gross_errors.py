"""The rule that tells a gross error from scatter and from misfit."""

import numpy as np
import pytest

from hybriduq.hybrid.outliers import gross_errors

TRUTH = np.exp(-0.3 * np.linspace(0, 10, 21))


def noisy(truth, sd=0.01, seed=0):
    return truth + np.random.default_rng(seed).normal(0, sd, len(truth))


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("wrong", [{8: 3.0}, {4: 0.055}, {2: 0.0}, {3: 999, 8: 3.0, 20: -999}])
def test_slips_and_placeholders_are_found_in_any_unit(wrong, unit):
    measured = noisy(TRUTH)
    measured[list(wrong)] = list(wrong.values())
    assert np.flatnonzero(gross_errors(unit * measured, unit * TRUTH)).tolist() == list(wrong)


def test_999_is_found_among_temperatures_but_a_flicker_is_not():
    steady = np.full(21, 600.0)
    assert gross_errors(np.append(noisy(steady[1:], 1), 999), steady).sum() == 1
    assert not gross_errors(np.append(steady[1:], 600.1), steady).any()


def test_heavy_tails_misfit_and_extrapolation_are_left_alone():
    rng = np.random.default_rng(0)
    alarms = [gross_errors(TRUTH + 0.01 * rng.standard_t(4, 21), TRUTH).any() for _ in range(1000)]
    assert np.mean(alarms) < 0.01
    assert not gross_errors(noisy(TRUTH), TRUTH**2).any()

    predicted = np.append(10.0, TRUTH[1:])
    assert gross_errors(noisy(TRUTH), predicted)[0]
    assert not gross_errors(noisy(TRUTH), predicted, sd=np.append(5, np.full(20, 0.01))).any()
