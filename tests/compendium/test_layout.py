"""Imports run one way, and the lists of dependencies agree."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
LIB = ROOT / "lib"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

MAY_IMPORT = {
    "checks": set(),
    "covariance": set(),
    "files": set(),
    "plots": set(),
    "tables": set(),
    "threads": set(),
    "processes": {"covariance", "tables"},
    "uncertainty": {"covariance", "plots", "tables", "threads"},
    "hybrid": {"covariance", "plots", "tables", "threads", "uncertainty"},
    "compendium": {"plots", "tables"},
}
NEVER_IMPORTS = {
    "uncertainty": {"torch", "torchdiffeq", "sklearn"},
    "processes": {"matplotlib", "sklearn", "optuna"},
}


MODULES = {
    ".".join(path.relative_to(LIB).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in LIB.glob("hybriduq/**/*.py")
}


def imported_by(module):
    names = set()
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = module.rpartition(".")[0]
            source = resolve_name("." * node.level + (node.module or ""), package)
            names.update(f"{source}.{alias.name}" for alias in node.names)
    return names


def imports(part):
    modules = [module for module in MODULES if module.split(".")[1] == part]
    return [name.split(".") for module in modules for name in imported_by(module)]


def distributions(requirements):
    return {re.match(r"[\w.-]+", line)[0].lower().replace("_", "-") for line in requirements}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    names = imports(part)
    assert names
    assert {name[1] for name in names if name[0] == "hybriduq"} <= MAY_IMPORT[part] | {
        part,
        "checks",
        "files",
    }
    assert not {name[0] for name in names} & NEVER_IMPORTS.get(part, set())


@pytest.mark.parametrize("part", sorted(MAY_IMPORT.keys() - {"compendium"}))
def test_the_core_imports_only_its_declared_dependencies(part):
    providers = packages_distributions()
    # Dask is an extra, which is imported only while the user's own cluster is active.
    declared = distributions(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dask"])
    for module in {name[0] for name in imports(part)} - sys.stdlib_module_names - {"hybriduq"}:
        assert distributions(providers[module]) & declared, module


def test_no_imports_run_in_a_circle():
    def home(name):
        parent = name.rpartition(".")[0]
        candidates = [name, f"{name}.__init__", parent, f"{parent}.__init__"]
        return [module for module in candidates if module in MODULES][:1]

    graph = {module: set().union(*map(home, imported_by(module))) - {module} for module in MODULES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_two_modules_or_classes_share_a_name():
    modules = Counter(module.rpartition(".")[2] for module in MODULES)
    assert [name for name, count in modules.items() if count > 1] == ["__init__"]
    nodes = (node for tree in MODULES.values() for node in ast.walk(tree))
    classes = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in classes.items() if count > 1]


def test_no_private_part_of_scipy_is_imported():
    names = [name.split(".") for module in MODULES for name in imported_by(module)]
    assert not [name for name in names if name[0] == "scipy" and "._" in ".".join(name)]


def test_each_parameter_has_its_own_description():
    documented = (ast.ClassDef, ast.FunctionDef)
    nodes = (node for tree in MODULES.values() for node in ast.walk(tree))
    docstrings = [ast.get_docstring(node) or "" for node in nodes if isinstance(node, documented)]
    assert not re.findall(r"^\w+(?:, \w+)+(?: : .*)?(?=\n    )", "\n".join(docstrings), re.M)


def test_an_analysis_loads_neither_torch_nor_jupyter():
    code = (
        "import sys, hybriduq as hq; from scipy import stats;"
        "hq.analyze(lambda x: x, {'x': stats.norm()}); hq.read_table;"
        "print(sorted({'torch', 'IPython', 'sklearn', 'distributed'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_dependency_is_pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    declared = distributions(PROJECT["dependencies"]).union(
        *map(distributions, PROJECT["optional-dependencies"].values())
    )
    assert declared <= distributions(line for line in lines if "==" in line)
    assert "torch==2.13.0" in lines


def test_the_conda_environment_follows_pyproject():
    *conda, pip = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    on_pypi = {"pytorch-cpu": "torch", "matplotlib-base": "matplotlib"}
    names = {on_pypi.get(name, name) for name in distributions(conda)} - {"python", "pip"}
    assert names <= distributions(PROJECT["dependencies"])
    assert "pytorch-cpu=2.13" in conda
    assert pip == {"pip": ["--editable .[notebooks]"]}
