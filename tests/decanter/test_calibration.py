"""Calibration on data whose true values are known."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

from hybriduq.processes.decanter import INPUTS, OUTPUTS, Decanter, calibrate

DECANTER = Decanter(compartments=10)


def measurements(noise=0.0, **truth):
    rng = np.random.default_rng(1)
    X = rng.uniform([1000, 15, 500, 20, 0.054], [3000, 36, 3000, 30, 0.094], (20, 5))
    y = DECANTER.replace(**truth)(X) + noise * rng.normal(size=(20, 2)) * [1, 2]
    return pd.DataFrame(np.hstack([X, y.clip(0)]), columns=INPUTS + OUTPUTS)


@pytest.mark.parametrize(
    "truth",
    [
        {"settling_factor": 0.3, "gel_point": 0.26},
        {"settling_factor": 5.0, "gel_point": 0.15},
        {"particle_size": 2.5e-6, "yield_stress": 30.0, "yield_exponent": 12.0},
        {"size_spread": 2.0, "transport_efficiency": 0.2},
    ],
)
def test_known_values_are_recovered_despite_blank_cells(truth):
    table = measurements(**truth)
    table.loc[::3, "cake"] = np.nan
    fit = calibrate(DECANTER, table, list(truth))
    assert_allclose(fit.estimates["value"], list(truth.values()), rtol=1e-4)
    assert max(fit.rmse.values()) < 1e-4
    assert not fit.estimates["at_limit"].any()


def test_estimates_and_errors_agree_with_curve_fit():
    table = measurements(0.3, settling_factor=0.6, gel_point=0.24)

    def model(_, factor, gel):
        return DECANTER.replace(settling_factor=factor, gel_point=gel)(table).ravel()

    y, sigma = table[OUTPUTS].to_numpy().ravel(), np.tile([1.0, 2.0], 20)
    values, covariance = curve_fit(model, None, y, (0.7, 0.23), sigma)
    estimates = calibrate(DECANTER, table).estimates
    assert_allclose(estimates["value"], values, rtol=1e-5)
    assert_allclose(estimates["standard_error"], np.diag(covariance) ** 0.5, rtol=1e-3)


def test_the_errors_allow_for_physics_that_the_model_lacks():
    table = measurements(0.01, size_spread=2.0)  # which the calibration cannot change
    estimates = calibrate(DECANTER, pd.concat([table] * 5)).estimates
    shifts = (estimates["value"] - estimates["start"]).abs()
    assert shifts["settling_factor"] > 0.05
    assert (shifts < 2 * estimates["standard_error"]).all()
    # More of the same rows do not make a systematic error smaller.
    more = calibrate(DECANTER, pd.concat([table] * 20)).estimates
    cell = "settling_factor", "standard_error"
    assert more.loc[cell] == pytest.approx(estimates.loc[cell], rel=0.05)


def test_one_output_is_enough_and_a_limit_is_flagged():
    fit = calibrate(
        DECANTER, measurements(gel_point=0.19).drop(columns="centrate"), "cone_efficiency"
    )
    assert list(fit.rmse) == ["cake"]
    assert fit.estimates["at_limit"].all()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["viscosity", "particle_size", "gel_point"], "not determine viscosity and particle_size"),
        (["cone_angle"], "not determine cone_angle"),
        (["gelpoint"], "Unknown name"),
        ([], "needs a value to fit"),
    ],
)
def test_values_that_cannot_be_fitted_are_named(names, message):
    with pytest.raises(ValueError, match=message):
        calibrate(DECANTER, measurements(0.1), names)
