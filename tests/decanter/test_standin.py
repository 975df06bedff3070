"""The simulated plant: its limits, its trends, and the committed table."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hybriduq as hq
from hybriduq.processes.decanter import INPUTS, Decanter

ROOT = Path(__file__).parents[2]
POINT = dict(zip(INPUTS, (2000, 25, 2000, 30, 0.064), strict=True))


@pytest.fixture
def plant(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "notebooks")
    return importlib.import_module("decanter_standin")


def test_the_committed_table_is_what_the_plant_gives(plant):
    table = hq.read_table(ROOT / "data" / "decanter_simulated.csv")
    pd.testing.assert_frame_equal(table, plant.experiments(), check_dtype=False)
    assert len(table) == 62 and set(table["origin"]) == {"simulated"}
    assert_allclose(table[INPUTS].agg(["min", "max"]).T, list(plant.RANGES.values()))


def test_full_mixing_without_resuspension_or_drainage_is_the_white_box(plant, monkeypatch):
    for name, value in {"EDDY": 1e4, "SHIELDS": 1e9, "CONSOLIDATION": 0}.items():
        monkeypatch.setattr(plant, name, value)
    point, grids = pd.DataFrame([POINT]), (Decanter(compartments=n) for n in (100, 200))
    coarse, fine = (plant.standin(point, grid) - grid(point) for grid in grids)
    assert_allclose(2 * fine - coarse, 0, atol=0.005)  # extrapolated to many compartments


def test_it_has_the_two_trends_of_section_2_3_that_the_white_box_lacks(plant):
    deeper = plant.standin(POINT | {"pool_depth": [0.054, 0.064, 0.094]})[:, 0]
    faster = plant.standin(POINT | {"differential_speed": [15, 25, 36]})[:, 0]
    assert np.all(np.diff(deeper) < -0.5) and np.all(np.diff(faster) > 0.5)
