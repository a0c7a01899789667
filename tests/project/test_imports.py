"""Imports go one way, and reading a result never pays for TensorFlow."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from tests.views import results

ROOT = Path(__file__).parents[2]
FOLDERS = ["cli", "api", "views", "analysis", "run", "engine", "data", "store", "models", "base"]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("gradscope/**/*.py")
}


def imported(path):
    """Its modules of gradscope, also those inside functions and for type checkers."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, path
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_those_below_it(folder):
    files = list(ROOT.glob(f"gradscope/{folder}/**/*.py"))
    above = tuple(f"gradscope.{name}." for name in FOLDERS[: FOLDERS.index(folder)])
    wrong = [(f.name, name) for f in files for name in imported(f) if f"{name}.".startswith(above)]
    assert files and not wrong


def test_no_imports_go_round_in_a_circle():
    graph = {name: set(imported(path)) for name, path in MODULES.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_every_module_and_test_lies_in_one_of_the_folders():
    loose = {"__main__", "version"}
    assert {name.split(".")[1] for name in MODULES if "." in name} == {*FOLDERS, *loose}
    for test in ROOT.glob("tests/**/test_*.py"):
        folder = test.parent.relative_to(ROOT / "tests")
        assert folder.name == "project" or (folder.name and (ROOT / "gradscope" / folder).is_dir())


@pytest.mark.parametrize(
    ("arguments", "status", "unwanted"),
    [
        (["-m", "gradscope", "--help"], 0, {"numpy", "h5py", "rich"}),
        (["-m", "gradscope", "show", "r.h5"], 0, set()),
        (["-m", "gradscope", "show", "r.h5", "conv1.kernel"], 0, set()),
        (["-m", "gradscope", "aggregate", "absent.keras"], 2, set()),
        (["-c", "import gradscope; gradscope.open('r.h5')['conv1.kernel'][0]"], 0, {"rich"}),
    ],
)
def test_what_needs_no_model_imports_no_tensorflow(tmp_path, arguments, status, unwanted):
    results.per_example(tmp_path / "r.h5").close()
    command = [sys.executable, "-X", "importtime", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    packages = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == status and "gradscope" in packages
    assert not packages & {"tensorflow", "keras", *unwanted}
