"""The dynamic form against conservation, closed forms and the steady solver."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from hybriduq.processes.decanter import Decanter

POINT = {"speed": 2500, "differential_speed": 25, "flow": 2000, "feed_solids": 30}
POINT["pool_depth"] = 0.064
PRODUCTS = ["centrate", "cake", "centrate_flow", "cake_flow", "fill"]
DECANTER = Decanter(compartments=8)

settings_ = st.fixed_dictionaries(
    {
        "speed": st.floats(1000, 3000),
        "differential_speed": st.floats(1, 36),
        "flow": st.floats(500, 3000),
        "feed_solids": st.floats(0, 30),
    }
)


def settled(**changes):
    return DECANTER.steady_state(POINT, **changes).to_frame()[PRODUCTS].iloc[0]


@pytest.mark.parametrize(("screw", "end"), [(25, 900), (2, 5000)])
def test_start_up_settles_on_the_steady_state_in_overload_too(screw, end):
    run = DECANTER.simulate([0, end], POINT, differential_speed=screw)
    assert run["centrate"][0] == 0 and np.isnan(run["cake"][0])
    assert_allclose(run[PRODUCTS].iloc[-1], settled(differential_speed=screw), rtol=1e-5)


def test_a_steady_start_stays_until_the_step_and_settles_again():
    run = DECANTER.simulate([0, 49, 1200], POINT, start="steady", steps={50: {"speed": 1500}})
    assert_allclose(run[PRODUCTS], [settled(), settled(), settled(speed=1500)], rtol=1e-6)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(settings_, settings_, st.sampled_from(["clear", "steady"]))
def test_solids_and_liquid_are_conserved_through_a_step(before, after, start):
    t = np.linspace(0, 90, 10)
    run = DECANTER.simulate(t, POINT | before, steps={35: after}, start=start)
    volumes = [np.minimum(t, 35) * before["flow"], np.maximum(t - 35, 0) * after["flow"]]
    phi = DECANTER.material.volume_fraction(np.array([before["feed_solids"], after["feed_solids"]]))
    for phase, share in (("solids", phi), ("liquid", 1 - phi)):
        total = run[f"{phase}_held"] + run[f"{phase}_out"]
        assert_allclose(total - total[0], share @ volumes / 3600, rtol=1e-8, atol=1e-9)
    assert (run[["centrate", "centrate_flow", "cake_flow"]] >= 0).all(axis=None)
    assert run["centrate"].max() < 44


def test_a_settled_bowl_keeps_discharging_all_that_it_is_fed():
    end = DECANTER.simulate([8 * 3600], POINT).iloc[0]
    fed = 8 * 2000 * DECANTER.material.volume_fraction(30)
    assert end["solids_held"] + end["solids_out"] == pytest.approx(fed, rel=1e-8)


def test_a_tracer_that_does_not_settle_follows_tanks_in_series():
    t = np.linspace(0, 200, 21)
    run = DECANTER.replace(settling_factor=1e-12).simulate(t, POINT)
    residence = np.pi * (0.2**2 - 0.136**2) * 0.6 / (2000 / 3.6e6)
    phi = DECANTER.material.volume_fraction
    assert_allclose(
        phi(run["centrate"]) / phi(30), stats.gamma.cdf(t * 8 / residence, 8), atol=1e-5
    )


def test_the_cake_does_not_swell_when_the_bowl_slows():
    run = DECANTER.simulate([0, 3], POINT, start="steady", steps={1: {"speed": 1000}})
    assert run["cake"][1] == pytest.approx(run["cake"][0], abs=0.05)
    assert settled(speed=1000)["cake"] < run["cake"][0] - 5


def test_the_centrate_stops_while_the_screw_takes_more_than_the_feed():
    run = DECANTER.simulate(
        [0, 10, 3000], POINT, flow=3000, start="steady", steps={5: {"flow": 500}}
    )
    assert run["centrate_flow"][1] == 0
    assert_allclose(run[PRODUCTS].iloc[-1], settled(flow=500), rtol=1e-5)


def test_a_row_at_a_step_has_the_new_setting_and_later_steps_do_nothing():
    steps = {10: {"flow": 2500}, 99: {"flow": 600}}
    run = DECANTER.simulate([5, 10], POINT, start="steady", steps=steps)
    assert run["centrate_flow"].diff()[1] == pytest.approx(500)


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        ([0, 2, 1], {}, "strictly rising"),
        ([-1, 2], {}, "times must be at least 0"),
        ([1e9], {}, "Use steady_state"),
        ([1], {"start": "empty"}, "start must be"),
        ([1], {"flow": [500, 600]}, "one operating point"),
        ([1], {"steps": {1: {"pool_depth": 0.07}}}, "pool_depth cannot step"),
        ([1], {"steps": {1: {"flow": -1}}}, "flow must be above 0"),
        ([1], {"steps": {1: {"flwo": 500}}}, "Unknown name 'flwo'"),
    ],
)
def test_bad_requests_are_refused(times, options, message):
    with pytest.raises(ValueError, match=message):
        DECANTER.simulate(times, POINT, **options)
