"""Imports go one way, and reading a result never pays for TensorFlow."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

from tests.views import results

ROOT = Path(__file__).parents[2]
LAYERS = """
    cli display analysis run scope symbolic operators coupling caveats binding engine
    data store models hdf5 device machine spec public progress text options errors
""".split()  # noqa: SIM905


def imported(path):
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    files = [*ROOT.glob(f"gradscope/{layer}/**/*.py"), *ROOT.glob(f"gradscope/{layer}.py")]
    above = tuple(f"gradscope.{name}." for name in LAYERS[: LAYERS.index(layer)])
    wrong = [(f.name, name) for f in files for name in imported(f) if f"{name}.".startswith(above)]
    # A result draws and prints itself, so its methods reach up when they are called.
    wrong = [pair for pair in wrong if pair[0] != "result.py" or ".display." not in pair[1]]
    assert files and not wrong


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
