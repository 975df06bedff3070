"""Machines, materials, size distributions and operating points as users bring them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hybriduq as hq
from hybriduq.processes.decanter import INPUTS, Decanter, Machine, Material, SizeDistribution

POINT = dict(zip(INPUTS, (2500, 25, 2000, 30, 0.064), strict=True))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("speed", 0),
        ("speed", 50),
        ("speed", np.inf),
        ("differential_speed", -5),
        ("flow", np.nan),
        ("flow", "high"),
        ("feed_solids", 50),
        ("pool_depth", 64),
        ("pool_depth", 0.1),
        ("bowl_radius", 200),
        ("discharge_radius", 0.3),
        ("solid_density", 900),
        ("solid_density", 2.7),
        ("gel_point", 0.7),
        ("particle_size", 1.6),
        ("size_spread", 0.3),
    ],
)
def test_an_impossible_value_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        Decanter().response(**POINT | {name: value})


def test_errors_say_which_run_which_name_and_which_shapes():
    with pytest.raises(ValueError, match=r"43.23 wt%.*got 45 at index 1 \(1 of 3"):
        Decanter().steady_state(POINT, feed_solids=[30, 45, 20])
    with pytest.raises(ValueError, match=r"Unknown name 'viscocity'.*viscosity"):
        Decanter().response(**POINT, viscocity=1e-3)
    with pytest.raises(ValueError, match="lacks differential_speed, flow"):
        Decanter().steady_state(speed=2000)
    with pytest.raises(ValueError, match=r"'flow': \(2,\), 'viscosity': \(3,\)"):
        Decanter().replace(viscosity=[1e-3] * 3).steady_state(POINT, flow=[500, 600])
    with pytest.raises(ValueError, match="Expected the columns"):
        Decanter()(np.ones((3, 4)))
    with pytest.raises(TypeError, match="machine must be a Machine"):
        Decanter(Material(), Machine())


def test_a_table_is_read_by_its_column_names():
    table = pd.DataFrame([POINT]).iloc[:, ::-1].rename(columns=lambda name: f" {name.upper()}")
    assert_allclose(Decanter()(table.assign(note="a")), Decanter()([list(POINT.values())]))


@pytest.mark.parametrize(("rows", "tolerance"), [(100, 0.01), (13, 0.1)])
def test_a_measured_curve_gives_the_answer_of_the_distribution_behind_it(rows, tolerance):
    sizes = np.geomspace(0.3e-6, 10e-6, rows)[::-1]
    percent = 100 * stats.lognorm.cdf(sizes, np.log(1.4), scale=1.6e-6).round(4)
    material = Material(sizes=SizeDistribution.measured(sizes, percent))
    assert_allclose(Decanter(material=material)(POINT), Decanter()(POINT), rtol=0, atol=tolerance)


def test_a_bimodal_curve_keeps_its_modes_when_rescaled():
    sizes = np.geomspace(1e-8, 1e-3, 120)
    modes = [stats.lognorm.cdf(sizes, 0.3, scale=median) for median in (0.5e-6, 20e-6)]
    measured = SizeDistribution.measured(sizes, 0.3 * modes[0] + 0.7 * modes[1])
    assert measured.fractions[measured.sizes < 3e-6].sum() == pytest.approx(0.3, abs=1e-6)
    assert measured.particle_size == pytest.approx(0.5e-6**0.3 * 20e-6**0.7, rel=1e-3)
    assert_allclose(
        measured.rescaled(particle_size=2 * measured.particle_size).sizes, 2 * measured.sizes
    )
    assert measured.rescaled(size_spread=3).size_spread == pytest.approx(3)


@pytest.mark.parametrize(
    ("sizes", "undersize", "message"),
    [
        ([1, 2, 5], [0, 50, 100], "1 µm is 1e-6"),
        ([1e-6, 2e-6, 5e-6], [20, 50, 30], "must rise with size"),
        ([1e-6, 2e-6, 5e-6], [10, 50, 100], "first undersize"),
        ([1e-6, 2e-6, 5e-6], [0, 50, 90], "last undersize"),
        ([1e-6, 2e-6, 2e-6], [0, 50, 100], "distinct sizes"),
        ([1e-6, 2e-6, 5e-6], [0, np.nan, 100], "undersize must be"),
    ],
)
def test_a_curve_that_would_be_misread_is_refused(sizes, undersize, message):
    with pytest.raises(ValueError, match=message):
        SizeDistribution.measured(sizes, undersize)


def test_class_fractions_must_account_for_all_solids():
    assert_allclose(SizeDistribution([1e-6, 2e-6], [25, 75]).fractions, [0.25, 0.75])
    with pytest.raises(ValueError, match="sum of fractions"):
        SizeDistribution([1e-6, 2e-6], [50, 100])


def test_analyze_finds_the_indices_that_stokes_law_implies():
    """Size and viscosity act only through size²/viscosity: equal spreads in it share equally."""
    inputs = {
        "particle_size": stats.lognorm(0.02, scale=1.6e-6),
        "viscosity": stats.lognorm(0.04, scale=1e-3),
    }
    result = hq.analyze(Decanter().response, POINT | inputs)["centrate"]
    assert_allclose(np.asarray(result.first_order)[-2:], 0.5, atol=0.01)
