"""The committed notebooks and figures, and a smoke run of every notebook."""

import ast
import json
import re
import runpy
import shutil
import signal
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest

from hybriduq.compendium import catalogue, datasets, student

ROOT = Path(__file__).parents[2]
HAS_MEASURED_DATA = all(map(datasets.locate, datasets.SOURCES))
every_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)


def tagged(path, tag):
    return [cell for cell in nbformat.read(path, 4).cells if tag in cell.metadata.get("tags", [])]


@pytest.fixture
def smoke_run(monkeypatch, capsys):
    """Runs run_all.py in this process, which has its imports already. The notebook gets its own."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # Ctrl-C must go on reaching pytest

    def run(root, name):
        """Return what the run printed, and the folder of its results."""
        monkeypatch.setattr(sys, "argv", ["run_all.py", "--smoke", name])
        status = runpy.run_path(str(root / "run_all.py"))["main"]()
        printed, errors = capsys.readouterr()
        assert status == 0, errors
        return printed, Path(re.search("results are in (.*)", printed)[1])

    return run


@every_notebook
def test_smoke_run(smoke_run, path):
    if path.stem == "4_2_measured_data" and HAS_MEASURED_DATA:
        pytest.skip("it runs after `make data` in the next test")
    _, folder = smoke_run(ROOT, path.stem)
    shutil.rmtree(folder)


@pytest.mark.skipif(not HAS_MEASURED_DATA, reason="the measured files have not been fetched")
def test_make_data_gives_4_2_all_its_files(smoke_run, server, tmp_path, monkeypatch):
    address, served = server
    for name, source in datasets.SOURCES.items():
        (served / source.address).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(datasets.locate(name), served / source.address)
    checkout = tmp_path / "checkout"
    for folder in ("notebooks", "data"):
        shutil.copytree(
            ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("downloads")
        )
    shutil.copy(ROOT / "run_all.py", checkout)
    monkeypatch.chdir(checkout)
    monkeypatch.delenv(datasets.FOLDER_VARIABLE, raising=False)

    assert datasets.main(address) == 0
    printed, folder = smoke_run(checkout, "4_2")
    assert "skipped" not in printed
    assert list(folder.glob("figures/beyond/measured_tanks*.pdf"))


@every_notebook
def test_a_notebook_teaches(path):
    notebook = catalogue.load(path)
    assert "learning goals" in nbformat.read(path, 4).cells[0].source.lower()
    assert notebook.smoke.keys() <= notebook.defaults.keys()
    counts = {len(tagged(path, tag)) for tag in ("exercise", "solution", "check")}
    assert counts in ({2}, {3}, {4})


def assigned(cell):
    """The names that a cell binds at its top level."""
    body = ast.parse(cell.source).body
    functions = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    statements = [node for node in body if not isinstance(node, ast.FunctionDef)]
    names = (n for node in statements for n in ast.walk(node) if isinstance(n, ast.Name))
    return functions | {name.id for name in names if isinstance(name.ctx, ast.Store)}


def test_no_solution_overwrites_an_answer_and_no_check_shows_one():
    answers, asked = json.loads((ROOT / "notebooks/answers.json").read_bytes()), []
    for path in ROOT.glob("notebooks/*.ipynb"):
        checks = "\n".join(cell.source for cell in tagged(path, "check"))
        own = re.findall(r"chapter\.check\(\s*(\w+),", checks)
        assert len(own) == len(tagged(path, "exercise"))
        assert set(own) <= set().union(*map(assigned, tagged(path, "exercise")))
        assert not set(own) & set().union(*map(assigned, tagged(path, "solution")))
        for cell in tagged(path, "check"):
            assert [output.text for output in cell.outputs] == ["Not answered yet.\n"]
        asked += re.findall(r'chapter\.check\(\s*(\w+),\s*"\1"', checks)
    assert sorted(asked) == sorted(answers)


@every_notebook
def test_a_notebook_links_to_its_module_and_no_link_is_broken(path):
    text = "\n".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "markdown")
    targets = re.findall(r"\]\(([\w./-]+\.(?:py|md|ipynb))[)#]", text)
    assert any(target.startswith("../lib/") for target in targets)
    assert not [target for target in targets if not (path.parent / target).exists()]


@every_notebook
def test_committed_outputs_are_whole_small_and_clean(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert path.stat().st_size < 1_000_000
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [output for output in outputs if output.get("name") == "stderr"]
    for output in outputs:
        output.get("data", {}).pop("image/png", None)
    assert not re.search(r"/(home|Users|root|tmp)/|site-packages| at 0x", json.dumps(outputs))


@pytest.mark.parametrize(
    ("paper", "count"), [("electrosynthesis", 10), ("decanter", 10), ("distillation", 4)]
)
def test_each_paper_has_its_figures_and_claims(paper, count):
    for number in range(1, count + 1):
        for suffix in ("pdf", "png"):
            assert (ROOT / f"figures/{paper}/fig{number:02}.{suffix}").exists()
    claims = pd.read_csv(ROOT / "figures/claims.csv").query("paper == @paper")
    assert len(claims)
    assert set(claims.verdict) <= {"reproduced", "differs", "stand-in"}


def test_the_manifest_accounts_for_every_figure():
    entries = json.loads((ROOT / "figures/manifest.json").read_bytes())["notebooks"].values()
    listed = {ROOT / "figures" / name for entry in entries for name in entry["files"]}
    assert listed == set(ROOT.glob("figures/*/*.*"))


def test_the_student_edition_has_exercises_but_no_solutions(tmp_path):
    target = tmp_path / "course"
    student.write_edition(ROOT, target)
    for source in ROOT.glob("notebooks/*.ipynb"):
        path = target / "notebooks" / source.name
        assert not tagged(path, "solution")
        assert len(tagged(path, "exercise")) == len(tagged(source, "solution"))
        assert not any(cell.outputs for cell in tagged(path, "check"))
    assert (target / "notebooks/../lib/hybriduq/uncertainty/pem.py").exists()  # 1_4 links to it
    with pytest.raises(FileExistsError):
        student.write_edition(ROOT, target)
