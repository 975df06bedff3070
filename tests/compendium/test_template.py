"""Notebook 4_4 on the files that a new user brings. Its cells run in this process."""

import ast
from pathlib import Path

import matplotlib as mpl
import nbformat
import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

from hybriduq import plots
from hybriduq.compendium.layout import CALLER_VARIABLE, OUTPUT_VARIABLE

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
NOISE = 0.015
#: A model without a network, for the cases that have nothing to do with one.
MECHANISTIC = """
import torch

def balances(t, y, p):
    rate = p["k"] * torch.exp(-p["decay"] * t) * y["A"]
    return {"A": -rate, "B": rate}

guesses = {"k": 0.5, "decay": 0.1}
model = hq.HybridODE(balances, {"A": 1, "B": 0}, guesses, estimate=[*guesses], t0="first")
"""
WITH_HEAT = """
def balances(t, y, p):
    rate = p["k"] * y["A"]
    return {"A": -rate, "T": 10 * rate}

model = hq.HybridODE(balances, {"A": 1, "T": 0}, {"k": 0.5}, estimate=["k"], t0="first")
"""


def deactivating(t, y):
    rate = 0.8 * np.exp(-0.3 * t) * y[0]
    return [-rate, rate]


def with_loss(order):
    return lambda t, y: [-0.8 * y[0] ** order, 0.8 * y[0] ** order - 0.45 * y[1] / (0.3 + y[1])]


def batches(plant, charges=(1.0, 2.4, 2.0), n_rows=19):
    """A long table, with noise on every sample."""
    rng, times, tables = np.random.default_rng(0), np.linspace(0, 6, n_rows), []
    for number, charge in enumerate(charges, start=1):
        y = solve_ivp(plant, (0, 6), [charge, 0], t_eval=times, rtol=1e-8, atol=1e-10).y
        A, B = rng.normal(y, NOISE)
        tables.append(pd.DataFrame({"experiment": number, "t": times, "A": A, "B": B}))
    return pd.concat(tables, ignore_index=True)


@pytest.fixture
def template(tmp_path, monkeypatch):
    """Runs the notebook as JupyterLab would, on a file in the folder where `make lab` is typed."""
    for folder in ("notebooks", "data"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    monkeypatch.syspath_prepend(NOTEBOOKS)
    monkeypatch.setattr(plots, "save", lambda *_, **__: ["", ""])  # drawing takes most of the time
    for name in (CALLER_VARIABLE, OUTPUT_VARIABLE):
        monkeypatch.delenv(name, raising=False)

    def run(table, balances=None, until="## Exercises", **parameters):
        """Return the notebook's variables, and in ``shown`` the text of its cells' results."""
        table.to_csv(tmp_path / "runs.csv", index=False)
        variables = {"shown": ""}
        for cell in nbformat.read(NOTEBOOKS / "4_4_your_own_model.ipynb", 4).cells:
            if cell.cell_type == "markdown":
                if until in cell.source:
                    return variables
                continue
            is_replaced = balances and cell.source.startswith("def balances")
            statements = ast.parse(balances if is_replaced else cell.source).body
            result = statements.pop().value if isinstance(statements[-1], ast.Expr) else None
            exec(compile(ast.Module(statements, []), "cell", "exec"), variables)
            if result:
                variables["shown"] += repr(eval(ast.unparse(result), variables))
            if "parameters" in cell.metadata.get("tags", []):
                variables |= {"data_file": "runs.csv", "n_times": 5, "n_draws": 20} | parameters
        raise AssertionError(f"The notebook has no heading {until!r}.")

    with mpl.rc_context():
        yield run


def test_a_wrong_balance_shows_its_warning_beside_the_white_box(template):
    run = template(batches(with_loss(order=2)), until="## 4.", max_iter=8)
    assert "autocorrelated" in run["shown"]
    assert "white box RMSE" in run["shown"]
    assert run["model"].rmse_["A"] > 3 * NOISE


def test_a_right_model_with_positive_states_passes_in_few_runs(template, tmp_path):
    run = template(batches(with_loss(order=1)), max_iter=15)
    assert run["model"].structure.positive == ("A", "B")
    assert "autocorrelated" not in run["shown"]
    validation = run["model"].validation_.loc["B"]
    assert validation["hybrid RMSE"] < validation["white box RMSE"]
    assert (run["errors"]["held-out RMSE"] < 3 * NOISE).all()
    assert run["result"].converged
    assert run["result"].n_runs < 5000

    numbers = pd.read_csv(tmp_path / "build/interactive/figures/beyond/own_model_sensitivity.csv")
    assert numbers["t"].agg(["min", "max"]).tolist() == [0, 6]
    assert set(numbers["input"]) == {"k", "network", "A"}


def test_batches_on_successive_days_each_count_from_their_own_start(template):
    table = batches(deactivating)
    hours = pd.to_timedelta(24 * table["experiment"] + table["t"], unit="h").dt.round("s")
    run = template(table.assign(t=pd.Timestamp("2024-03-13 08:00") + hours), MECHANISTIC)
    assert run["model"].parameters_["decay"] == pytest.approx(0.3, abs=0.02)
    assert (run["errors"]["held-out RMSE"] < 3 * NOISE).all()
    assert run["units"]["t"] == "h"
    assert "poorly determined" not in run["shown"]  # although B starts within its noise of zero


def test_a_blank_in_a_first_row_is_estimated_and_named(template, capsys):
    table = batches(deactivating, charges=(1.0, 2.4, 3.0))
    table.loc[(table["t"] == 0) & (table["experiment"] > 1), "A"] = np.nan
    run = template(table, MECHANISTIC)
    assert "no first sample of ['A']" in capsys.readouterr().out
    assert run["model"].initial_[1]["A"] == pytest.approx(2.4, abs=3 * NOISE)
    assert run["start"]["A"] == pytest.approx(3.0, abs=5 * NOISE)
    assert (run["errors"]["held-out RMSE"] < 4 * NOISE).all()


def test_the_band_allows_for_a_noisy_first_row(template):
    table = batches(deactivating, n_rows=60)
    table.loc[table["t"] == 0, ["A", "B"]] = np.array([[1, 0], [2.4, 0], [2, 0]]) + 1.2 * NOISE
    run = template(table, MECHANISTIC, until="## 5.")
    # Both errors add up in B, so the band of an exact start would cover less than half of it.
    assert (run["errors"]["coverage"] > 0.75).all()


def test_the_unit_of_a_temperature_changes_nothing(template):
    table = batches(with_loss(order=1))
    rise = 10 * (table.groupby("experiment")["A"].transform("first") - table["A"])
    rise += np.random.default_rng(1).normal(0, 0.1, len(rise))
    indices = []
    for zero, unit in [(25, "°C"), (298.15, "K")]:
        heated = table.drop(columns="B").assign(T=zero + rise)
        run = template(heated, WITH_HEAT, start_error={"T": 0.5}, units={"T": unit})
        assert run["stated"].loc["T", ["uncertainty", "unit"]].tolist() == ["within ± 0.5", unit]
        assert "within ± 0.5" in run["shown"]
        indices.append(run["result"]["T"].total_order)
    np.testing.assert_allclose(*indices, atol=0.02)


def test_a_file_is_found_where_make_lab_was_typed_and_a_missing_one_is_named(template, tmp_path):
    assert len(template(batches(deactivating), until="## 3.")["table"]) == 57
    with pytest.raises(FileNotFoundError, match=r"no file .*notebooks.rnus\.csv or .*rnus\.csv"):
        template(batches(deactivating), data_file="rnus.csv")


def test_a_single_experiment_is_tested_on_its_last_quarter(template):
    table = batches(deactivating, charges=[2.0], n_rows=24).drop(columns="experiment")
    table = table.rename(columns={"t": "Time [h]", "B": "Ester"})[::-1]
    run = template(table, MECHANISTIC, columns={"time [h]": "t", "Ester": "B"})
    assert run["data"].is_new.tolist() == [False] * 18 + [True] * 6
    assert run["units"] == {"t": "h"}
    assert (run["errors"]["held-out RMSE"] < 4 * NOISE).all()


@pytest.mark.parametrize("theirs", [{"t": "Time [h]"}, {"A": "Acid", "B": "Ester"}])
def test_columns_under_other_names_are_listed_beside_the_models(template, theirs):
    table = batches(deactivating).rename(columns=theirs)
    with pytest.raises(ValueError, match=r"model's names \['t', 'A', 'B'\].*columns = "):
        template(table, until="## 3.")


def test_experiments_under_another_heading_are_not_taken_for_one(template):
    table = batches(deactivating).rename(columns={"experiment": "Batch"})
    with pytest.raises(ValueError, match="experiment='Batch'"):
        template(table, MECHANISTIC)
    run = template(table, MECHANISTIC, until="## 3.", experiment="batch", held_out="2")
    assert run["data"].training["Batch"].unique().tolist() == [1, 3]


def test_the_network_does_not_make_up_for_the_charge_of_a_single_experiment(template):
    run = template(batches(with_loss(order=1), charges=[2.0]), max_iter=3, tol=0.3)
    charges = run["start"]["A"] + np.array([0, 0.06])
    follows, alone = run["whole"](A=charges, network_follows=1), run["whole"](A=charges)
    np.testing.assert_allclose(follows["B"], alone["B"], atol=1e-3)


def test_a_state_that_is_only_given_at_the_start_counts_as_known(template):
    table = batches(deactivating)
    table["B"] = (10.0 * table["experiment"]).where(table["t"] == 0)
    run = template(table, MECHANISTIC, until="## 5.")
    assert list(run["errors"]["column"]) == ["A"]
    assert run["predicted"]["B"].iloc[0] == 30
