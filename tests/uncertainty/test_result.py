"""A result's shapes, labels, tables and plots."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import hybriduq as hq

GRID = np.arange(6.0).reshape(2, 3)
HOSTILE = "<b>$x_{$"


@pytest.fixture(scope="module")
def result():
    def model(**x):
        y = x["a"] + 2 * x[HOSTILE] + x["fixed"]
        return {"sum": y, "field": y[:, None, None] * GRID}

    inputs = {"a": hq.PBox(stats.norm, loc=(0, 6), scale=1), "fixed": 1, HOSTILE: stats.norm(0, 2)}
    return hq.analyze(model, inputs)


def test_arrays_take_the_outputs_shape(result):
    field = result["field"]
    np.testing.assert_allclose(field.mean, 4 * GRID, atol=1e-4)
    assert field.first_order.shape == field.total_order_bounds[0].shape == (3, 2, 3)
    assert field.second_order.shape == (3, 3, 2, 3)
    assert field.epistemic_first_order.shape == (1, 2, 3)
    assert field.interval()[0].shape == field.probability_outside(GRID)[0].shape == (2, 3)
    assert field.cdf_bounds(np.zeros(5))[0].shape == (5, 2, 3)
    assert result.mean["sum"] == result["sum"].mean == pytest.approx(4)
    assert list(result) == ["sum", "field"]


def test_rows_answer_to_their_labels(result):
    first = result["sum"].first_order
    assert (first["a"], first["fixed"], first[2]) == pytest.approx((0.2, 0, 0.8), abs=1e-5)
    assert result["sum"].epistemic_first_order["a", "loc"] == pytest.approx(1)
    assert type(first + 1) is type(first[1:]) is np.ndarray
    with pytest.raises(KeyError, match="fixed"):
        first["b"]
    with pytest.raises(KeyError, match="field"):
        result["total"]


def test_tables_are_tidy(result):
    table = result.to_frame()
    assert len(table) == 3 * (1 + 6)
    row = table.query("output == 'field' and index_0 == 1 and index_1 == 2 and input == 'a'")
    assert row[["mean", "first_order", "first_order_upper"]].to_numpy()[0] == pytest.approx(
        [20, 0.2, 1 / 17], abs=1e-4
    )
    assert result.to_frame("outputs").epistemic_variance[0] == pytest.approx(3)
    assert result["sum"].to_frame("intervals").parameter.tolist() == ["loc"]


def test_names_stay_text_in_pages_and_plots(result):
    assert "&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    bars, band, _ = result.plot()
    bars.figure.canvas.draw()
    widths = [patch.get_width() for patch in bars.patches]
    assert widths == pytest.approx([0.8, 0.2] * 2, abs=1e-4)
    np.testing.assert_allclose(band.lines[0].get_ydata(), 4 * GRID.ravel(), atol=1e-4)
    plt.close(bars.figure)


def test_a_result_survives_pickling(result):
    assert pickle.loads(pickle.dumps(result)).to_frame().equals(result.to_frame())


def test_misuse_names_the_remedy(result):
    with pytest.raises(ValueError, match=r"0\.95"):
        result.interval(95)
    with pytest.raises(ValueError, match="interval"):
        result.band(2, 2)
    with pytest.raises(ValueError, match="lower"):
        result.probability_outside(2, 1)
    with pytest.raises(ValueError, match="auto"):
        hq.analyze(lambda x: x, {"x": stats.norm()}, method="pem").cdf_bounds(0)
