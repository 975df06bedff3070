"""The runner, on small compendia made for each test."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from matplotlib.image import imread
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from hybriduq.compendium import catalogue

RUN_ALL = Path(__file__).parents[2] / "run_all.py"
OPEN = """
import matplotlib.pyplot as plt, pandas as pd
from hybriduq.compendium.chapter import Chapter
chapter = Chapter("paper")
"""
DRAW = """
figure, ax = plt.subplots()
ax.plot(range(n))
chapter.figure(figure, "fig01", pd.DataFrame({"x": range(n)}))
chapter.claim("Three points", "3", str(n), holds=n == 3)
"""
#: The same, but the environment can move a number, or make the notebook skip its work.
DRAW_OR_SKIP = """
import os
x = [0, 1 + float(os.environ.get("SHIFT", 0)), 2]
if "ABSENT" in os.environ:
    chapter.skip("No file.")
else:""" + DRAW.replace("range(n)", "x").replace("\n", "\n    ")


def empty_compendium(parent):
    root = parent / "a {compendium}"
    for folder in ("notebooks", "data"):
        (root / folder).mkdir(parents=True)
    shutil.copy(RUN_ALL, root)
    return root


@pytest.fixture
def root(tmp_path):
    return empty_compendium(tmp_path)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    root = empty_compendium(tmp_path_factory.mktemp("first"))
    write(root, "1_1_a", DRAW_OR_SKIP)
    assert run(root).returncode == 0
    return root


@pytest.fixture
def published(first_run, tmp_path):
    """A compendium whose one notebook has been run with its defaults."""
    return shutil.copytree(first_run, tmp_path / first_run.name)


def write(root, name, *sources, parameters="n = 3\nseed = 0\nlabel = ''"):
    cells = [
        new_markdown_cell("# A title"),
        new_code_cell(parameters, metadata={"tags": ["parameters"]}),
        *map(new_code_cell, [OPEN, *sources, "chapter.close()"]),
    ]
    metadata = {
        "kernelspec": {"name": "python3", "language": "python", "display_name": "Python 3"},
        "hybriduq": {"smoke": {"n": 2}},
    }
    nbformat.write(new_notebook(cells=cells, metadata=metadata), root / f"notebooks/{name}.ipynb")


def run(root, *arguments, **environment):
    return subprocess.run(
        [sys.executable, root / "run_all.py", *arguments],
        cwd=root.parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def committed(root):
    files = [*root.glob("figures/**/*.*"), *root.glob("notebooks/*.*"), *root.glob("data/**/*.*")]
    return {path: path.read_bytes() for path in files}


def results(done):
    return Path(re.search(r"results are in (.*)", done.stdout)[1])


def test_a_full_run_publishes_the_same_bytes_each_time(published):
    root = published
    first = committed(root)
    assert {path.name for path in first} == {
        *("fig01.pdf", "fig01.png", "fig01.csv", "claims.csv", "manifest.json", "1_1_a.ipynb"),
        *("README.md", "answers.json"),
    }
    assert pd.read_csv(root / "figures/claims.csv").to_dict("records") == [
        {"paper": "paper", "claim": "Three points", "published": 3, "ours": 3}
        | {"verdict": "reproduced"}
    ]
    entry = json.loads(first[root / "figures/manifest.json"])["notebooks"]["1_1_a"]
    assert entry["parameters"]["seed"] == 0
    assert "numpy" in entry["versions"]
    assert b"image/png" in first[root / "notebooks/1_1_a.ipynb"]
    assert b'"Plot."' in first[root / "notebooks/1_1_a.ipynb"]  # the figure's alternative text
    assert b"papermill" not in first[root / "notebooks/1_1_a.ipynb"]
    assert "## What holds" in first[root / "figures/README.md"].decode()
    assert run(root, "--replace").returncode == 0
    assert committed(root) == first


def test_a_conclusion_that_does_not_hold_fails_only_the_default_run(root):
    write(root, "1_1_a", "chapter.expect([True, n > 5], 'n is large')")
    assert "The text says that n is large" in run(root).stderr
    changed = run(root, "-p", "seed", "1")
    assert changed.returncode == 0
    assert "does not hold in this run" in (results(changed) / "notebooks/1_1_a.ipynb").read_text()


def test_a_rerun_replaces_only_what_it_did_not_reproduce(published):
    root = published
    first = committed(root)
    assert re.search(r"1_1_a +1 +0\.05%  reproduced", run(root, SHIFT="0.001").stdout)
    assert committed(root) == first
    assert "5.00%  numbers differ in paper/fig01.csv" in run(root, SHIFT="0.1").stdout
    assert pd.read_csv(root / "figures/paper/fig01.csv").x[1] == 1.1

    drawn = (root / "figures/paper/fig01.png").read_bytes()
    write(root, "1_1_a", DRAW_OR_SKIP.replace("ax.plot", "ax.stairs"))
    assert "0.00%  edited" in run(root, SHIFT="0.1").stdout
    assert (root / "figures/paper/fig01.png").read_bytes() != drawn


@pytest.mark.parametrize(
    ("arguments", "rows", "is_for_print"),
    [(["--smoke"], 2, False), (["-p", "n", "5", "1_1"], 5, True)],
)
def test_smoke_and_overridden_runs_write_elsewhere(root, arguments, rows, is_for_print):
    write(root, "1_1_a", DRAW)
    before = committed(root)
    done = run(root, *arguments)
    assert done.returncode == 0
    assert committed(root) == before
    assert len(pd.read_csv(results(done) / "figures/paper/fig01.csv")) == rows
    assert pd.read_csv(results(done) / "figures/claims.csv").verdict[0] == "differs"
    assert b"image/png" in (results(done) / "notebooks/1_1_a.ipynb").read_bytes()
    pdf, png = (results(done) / f"figures/paper/fig01.{suffix}" for suffix in ("pdf", "png"))
    assert (b"/Type3" not in pdf.read_bytes()) == is_for_print
    assert (imread(png).shape[1] == 3.5 * 300) == is_for_print


def test_failures_are_named_and_the_other_notebooks_finish(root):
    write(root, "1_1_raises", "1 / 0")
    write(root, "1_2_dies", "import os; os._exit(1)")
    write(root, "1_3_leaves", "raise SystemExit(0)")
    write(root, "1_4_good", DRAW)
    before = committed(root)
    done = run(root, "--jobs", "2")
    assert done.returncode == 1
    assert "1_1_raises failed: cell 3 (1 / 0): ZeroDivisionError" in done.stderr
    assert re.search("1_2_dies failed: cell 3 .* kernel died", done.stderr)
    assert "1_3_leaves failed: it ended before" in done.stderr
    assert committed(root) == before
    assert (results(done) / "figures/paper/fig01.pdf").exists()


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_an_interrupted_run_changes_nothing(root):
    write(root, "1_1_a", DRAW, "open('../started', 'w').close(); import time; time.sleep(100)")
    before = committed(root)
    process = subprocess.Popen([sys.executable, root / "run_all.py"], stdout=subprocess.DEVNULL)
    while process.poll() is None and not (root / "started").exists():
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 130
    assert committed(root) == before


KILLED_WHILE_WRITING = """
import os, runpy, sys

def kill_before_renaming(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]) == "manifest.json":
        os._exit(9)

sys.addaudithook(kill_before_renaming)
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


def test_a_kill_while_publishing_leaves_the_manifest_whole(root):
    write(root, "1_1_a", DRAW)
    manifest = root / "figures/manifest.json"
    manifest.parent.mkdir()
    manifest.write_text(old := '{"format": 1, "notebooks": {}}')
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, root / "run_all.py"])
    assert killed.returncode == 9
    assert manifest.read_text() == old
    assert run(root).returncode == 0
    assert "paper/fig01.png" in json.loads(manifest.read_text())["notebooks"]["1_1_a"]["files"]


@pytest.mark.parametrize(
    ("text", "message"), [("", "is damaged"), ('{"format": 2, "notebooks": {}}', "later release")]
)
def test_an_unreadable_manifest_is_refused_before_the_run(root, text, message):
    write(root, "1_1_a", DRAW)
    (root / "figures").mkdir()
    (root / "figures/manifest.json").write_text(text)
    done = run(root)
    assert done.returncode == 2
    assert message in done.stderr
    assert not done.stdout


def test_kernels_start_under_a_long_temporary_folder(root):
    write(root, "1_1_a")
    (folder := root / ("scratch" * 20)).mkdir()
    assert run(root, "--smoke", TMPDIR=str(folder)).returncode == 0


def test_an_edit_made_during_the_run_is_kept(root):
    write(root, "1_1_a", "open('1_1_a.ipynb', 'w').write('edited')")
    done = run(root)
    assert "edited during the run" in done.stderr
    assert (root / "notebooks/1_1_a.ipynb").read_text() == "edited"


def test_skipped_work_keeps_its_figures_claims_and_outputs(published):
    root = published
    before = committed(root)
    assert "skipped: No file." in run(root, ABSENT="1").stdout
    assert committed(root) == before
    run(root, "--replace", ABSENT="1")
    changed = [path.name for path, content in committed(root).items() if content != before[path]]
    assert changed == ["manifest.json"]
    assert committed(root).keys() == before.keys()


def test_studies_publish_data_alone(root):
    study = "chapter.study('slow', lambda: pd.DataFrame({'x': [1.5, 2.5]}), rerun=study)"
    write(root, "1_1_a", DRAW, study, parameters="n = 3\nstudy = False")
    assert run(root, "--studies").returncode == 0
    assert pd.read_csv(root / "data/studies/slow.csv").x.tolist() == [1.5, 2.5]
    assert not (root / "figures").exists()


def test_listing_and_usage_errors(root):
    write(root, "1_1_a", DRAW)
    assert re.search(r"1_1_a +A title\n +n=3", run(root, "--list").stdout)
    for arguments, message in [(["9_9"], "notebook '9_9'"), (["-p", "m", "1"], "parameter 'm'")]:
        done = run(root, *arguments)
        assert done.returncode == 2
        assert f"Unknown {message}" in done.stderr


def test_selection_by_leading_parts(root):
    for name in ("1_1_a", "1_10_b", "2_1_c"):
        write(root, name)

    def names(*words):
        return [notebook.name for notebook in catalogue.select(root / "notebooks", words)]

    assert names("1_1") == names("notebooks/1_1_a.ipynb") == ["1_1_a"]
    assert names("1") == ["1_10_b", "1_1_a"]


def test_values_take_the_kind_of_their_default(root):
    write(root, "1_1_a", parameters="x = 1.0\nname = ''\non = False\nsizes = [1]")
    notebooks = catalogue.select(root / "notebooks", [])
    typed = {"x": "1e-3", "name": "007", "on": "true", "sizes": "(8, 8)"}
    expected = {"x": 0.001, "name": "007", "on": True, "sizes": [8, 8]}
    assert catalogue.overrides(notebooks, typed) == {"1_1_a": expected}
    with pytest.raises(catalogue.UsageError, match=r"'x' takes a value such as 1\.0, not '0,5'"):
        catalogue.overrides(notebooks, {"x": "0,5"})
