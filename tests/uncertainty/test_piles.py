"""Probabilities at a limit on which the runs pile up, such as a flow of zero."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hybriduq as hq
from hybriduq.uncertainty.piles import Piles
from hybriduq.uncertainty.runs.recall import Recall

INPUTS = {"a": stats.norm(), "b": stats.norm()}
SUM = stats.norm(0, np.sqrt(2))


def flare(a, b):
    return np.maximum(a + b - 2, 0)


def trays(a, b):
    return np.ceil(20 + 2 * (a + b))


def assert_near(bounds, truth, slack):
    """Counting half of the pile on the wrong side would be off by several times the slack."""
    assert bounds == pytest.approx((truth, truth), abs=slack)


def test_a_floor_is_never_passed_and_a_store_keeps_it(tmp_path, monkeypatch):
    options = {"tol": 0.03, "store": tmp_path / "flare.runs"}
    first = hq.analyze(flare, INPUTS, **options)
    monkeypatch.setattr(Recall, "replay", lambda *_: "the runs were not retraced")
    for result in first, hq.analyze(flare, INPUTS, **options):
        assert_near(result.probability_outside(upper=0), SUM.sf(2), 0.02)
        assert_near(result.probability_outside(lower=0), 0, 0.005)
        assert_near(result.cdf_bounds(0), SUM.cdf(2), 0.02)


def test_whole_numbers_count_on_their_own_side_of_a_limit():
    result = hq.analyze(trays, INPUTS, tol=0.02)
    assert_near(result.probability_outside(upper=20), 0.5, 0.03)
    assert_near(result.probability_outside(lower=20), SUM.cdf(-0.5), 0.03)


def test_a_table_shows_its_piles_too():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["a", "b"])
    result = hq.analyze_runs(table.assign(flare=flare(**table)), INPUTS)["flare"]
    assert_near(result.probability_outside(upper=0), SUM.sf(2), 0.05)
    assert_near(result.probability_outside(lower=0), 0, 0.02)


@pytest.mark.parametrize("seed", range(5))
def test_limits_keep_their_order_and_move_by_no_more_than_the_fits_error(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=200).round(1)
    piles = Piles.of(y, y + rng.uniform(-0.03, 0.03, len(y)))
    limits = np.sort(np.append(np.linspace(-1, 1, 101), y[np.abs(y) < 1]))
    for kind in "lower", "upper":
        moved = piles.cleared(limits, kind)
        assert np.all(np.diff(moved) >= 0)
        assert np.abs(moved - limits).max() <= 0.03
