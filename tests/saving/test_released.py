"""What users stored with release 0.1.0 opens whole."""

import gzip
import json
import pickle
import runpy
import shutil
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import hybriduq as hq
from hybriduq.compendium.catalogue import Notebook
from hybriduq.compendium.execution import Job
from hybriduq.compendium.publication import publish_figures
from hybriduq.hybrid.saving import ode_records, sensor_records
from hybriduq.hybrid.saving.keys import Keys
from hybriduq.processes.decanter import Decanter

RELEASED = Path(__file__).parents[1] / "released"
MODELS = RELEASED / "models"
EXPECTED = json.loads((MODELS / "expected.json").read_text())


def tolerance(name):
    # Trajectories rest on adaptive steps, and their bands on finite differences. The release's
    # soft sensor lost all but five digits of its SDs to round-off.
    return 1e-4 if name.startswith(("ode", "soft_sensor")) else 1e-8


def test_a_pickle_gives_the_results_of_the_release(name, released, script, assert_same):
    assert_same(script.results(name, released(name)), EXPECTED[name], tolerance(name))


@pytest.mark.parametrize("pickled", [name for name in EXPECTED if name != "pipeline.pickle"])
def test_a_file_of_format_1_gives_those_results_too(pickled, script, assert_same):
    functions = script.FUNCTIONS[pickled]
    if "decanter" in pickled:
        functions = {"white_box": Decanter(compartments=10).replace(length=0.7)}
    model = hq.load(RELEASED / "format_1" / Path(pickled).with_suffix(".model"), **functions)
    assert_same(script.results(pickled, model), EXPECTED[pickled], tolerance(pickled))


@pytest.mark.parametrize("file", ["ode_default_hybrid.model", "ode_law.model"])
def test_a_default_hybrid_and_a_law_of_format_1_answer_as_they_did(file, assert_same):
    script = runpy.run_path(str(RELEASED / "make_format_1.py"))
    expected = json.loads((RELEASED / "format_1" / "expected.json").read_text())[file]
    model = hq.load(RELEASED / "format_1" / file, rhs=script["growth"])
    assert_same(script["results"](model), expected, tolerance(file))


def test_every_field_of_a_stored_part_has_a_key():
    names = vars(ode_records) | vars(sensor_records)
    stored = [keys for keys in names.values() if isinstance(keys, Keys)]
    assert stored
    for keys in stored:
        assert set(keys.fields.values()) == {field.name for field in fields(keys.kind)}


def test_a_pickle_finds_the_functions_of_the_running_script(script, monkeypatch, assert_same):
    name = "ode_experiments.pickle"
    for function in script.FUNCTIONS[name].values():
        monkeypatch.setattr(sys.modules["__main__"], function.__name__, function, raising=False)
    model = hq.load(MODELS / name, pickle=True)
    assert_same(script.results(name, model), EXPECTED[name], 1e-4)


def test_a_pickled_decanter_keeps_its_machine(released, script):
    white_box, points = released("parallel_decanter.pickle").white_box, script.decanter_points(3, 0)
    assert isinstance(white_box, Decanter)
    same = Decanter(compartments=10).replace(length=0.7)
    np.testing.assert_allclose(white_box(points), same(points))
    np.testing.assert_allclose(
        white_box.replace(pitch=0.1)(points), same.replace(pitch=0.1)(points)
    )


def test_a_colleague_without_the_script_is_told_what_to_pass():
    with pytest.raises(ValueError, match=r"__main__\.fed.*pickle=True, rhs=\.\.\., observe="):
        hq.load(MODELS / "ode_experiments.pickle", pickle=True)


def test_a_pickle_refuses_a_function_that_does_not_fit_its_data(script):
    def faster(t, y, p):
        return {name: 1.2 * rate for name, rate in script.series(t, y, p).items()}

    path = MODELS / "ode_mechanistic.pickle"
    with pytest.raises(ValueError, match="other results than in the fit"):
        hq.load(path, pickle=True, rhs=faster)
    with pytest.raises(ValueError, match="rhs asked for 'k'"):
        hq.load(path, pickle=True, rhs=script.decay)
    with pytest.raises(ValueError, match=r"no model .* with observe"):
        hq.load(path, pickle=True, rhs=script.series, observe=script.absorbance)


def test_a_pickle_is_opened_only_on_request(name):
    with pytest.raises(ValueError, match="pass pickle=True"):
        hq.load(MODELS / name)


@pytest.mark.parametrize("file", ["ode_unfitted.pickle", "poly_mlp.pickle"])
def test_plain_unpickling_fails_as_the_changelog_says(file):
    with pytest.raises((AttributeError, ModuleNotFoundError), match=r"hybriduq\.hybrid"):
        pickle.loads((MODELS / file).read_bytes())


def test_other_pickles_open_or_are_explained(tmp_path, released):
    path, old = tmp_path / "file", (MODELS / "poly_mlp.pickle").read_bytes()
    for data in gzip.compress(old), pickle.dumps(released("poly_mlp.pickle")):
        path.write_bytes(data)
        assert isinstance(hq.load(path, pickle=True), hq.PolyMLP)
    for data, cause in (old[:-200], "truncated"), (pickle.dumps([1]), "holds no model"):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=cause):
            hq.load(path, pickle=True)


def test_a_manifest_keeps_its_entries_when_another_notebook_is_published(tmp_path):
    shutil.copytree(RELEASED / "figures", tmp_path / "figures")
    manifest = tmp_path / "figures" / "manifest.json"
    before = json.loads(manifest.read_text())["notebooks"]
    (tmp_path / "job").mkdir()
    (tmp_path / "job/record.json").write_text('{"claims": [], "answers": {}, "skipped": []}')
    notebook = Notebook(tmp_path / "2_1_new.ipynb", b'{"cells": []}', "", {}, {})
    publish_figures([Job(notebook, {}, tmp_path / "job")], tmp_path, {})
    after = json.loads(manifest.read_text())["notebooks"]
    assert list(after) == ["1_9_old", "2_1_new"]
    assert after["1_9_old"] == before["1_9_old"]
    assert "An old claim" in (tmp_path / "figures" / "claims.csv").read_text()
