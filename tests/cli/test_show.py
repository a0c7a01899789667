import csv
import io
import json
import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

import gradscope
from gradscope.cli import main
from tests.views import results

LABELS = ["=1+1", " @x", "a;-2", 'say "hi", ok', "two\nlines", "猫"]
PROGRAM = [sys.executable, "-m", "gradscope", "show"]


@pytest.fixture
def path(tmp_path):
    """With labels that are hard to print, a wide tensor and a NaN."""
    attrs = {"conv1.kernel": {"norm": float("nan")}}
    results.per_example(tmp_path / "r.h5", labels=LABELS, attrs=attrs).close()
    return tmp_path / "r.h5"


def show(*arguments, status=0):
    done = CliRunner().invoke(main, ["show", *map(str, arguments)])
    assert done.exit_code == status, done.output
    return done.stderr if status else done.stdout


def test_json_is_strict_and_lists_the_main_tensors_first(path):
    found = json.loads(show(path, "--json"), parse_constant=pytest.fail)
    names = [tensor["name"] for tensor in found["tensors"]]
    assert names[:5] == [*results.LENET, "examples/loss"]
    assert (found["tensors"][0]["shape"], found["tensors"][0]["norm"]) == ([6, 5, 5, 1, 6], None)
    assert (found["output"], found["warnings"]) == (str(path), ["The pixels look unscaled."])
    assert found["missing"] == {"base.bias": "its layer is frozen."}


def test_shapes_are_the_tensors_of_their_json():
    with gradscope.open(results.RELEASED / "shapes.h5") as result:
        assert json.loads(show(result.path, "--json"))["tensors"] == result.records["shapes"]
    assert "IndexedSlices" in show(result.path)
    assert "indexed_slices,12×2" in show(result.path, "--csv")


def test_csv_is_exact_and_safe_in_a_spreadsheet(path):
    rows = list(csv.DictReader(io.StringIO(show(path, "--csv"))))
    assert list(rows[0])[:4] == ["index", "loss", "label", "norms/conv1.kernel"]
    assert (rows[1]["index"], rows[1]["loss"]) == ("6", "0.1")
    labels = ["'=1+1", "' @x", "a;'-2", 'say "hi", ok', r"two\nlines", "猫"]
    assert [row["label"] for row in rows] == labels
    with gradscope.open(path) as result:
        norms = np.float32([row["norms/dense1.kernel"] for row in rows])
        np.testing.assert_array_equal(norms, result["norms/dense1.kernel"])
        text = io.StringIO(show(path, "conv1.kernel", "--csv"))
        values = np.loadtxt(text, "f", delimiter=",", skiprows=1)
        np.testing.assert_array_equal(values, result["conv1.kernel"][:].reshape(6, -1))
    assert "30,720 columns" in show(path, "dense1.kernel", "--csv", status=2)


def test_one_tensor():
    with gradscope.open(path := results.RELEASED / "per-example.h5") as result:
        values = result["conv.kernel"][:]
    text = show(path, "conv/kernel")
    assert "4×3×3×1×2, float32, 72 values" in text and "█" in text
    assert f"{values.max():.4g}" in text
    assert json.loads(show(path, "conv.kernel", "--json"))["std"] == pytest.approx(values.std())
    assert "Nearest names: conv.kernel" in show(path, "conv.kernal", status=2)
    assert "trainable=False" in show(path, "frozen.bias", status=2)


def test_a_tensor_of_text_stays_text(path):
    assert r"two\nlines" in show(path, "examples/label")


def test_no_table_imports_a_library_for_charts_frames_or_models():
    script = """if True:
        import sys, gradscope, gradscope.cli
        for path in sys.argv[1:]:
            for form in ([], ["--json"], ["--csv"]):
                gradscope.cli.main(["show", path, *form], standalone_mode=False)
            gradscope.open(path)._repr_html_()
        assert not {"matplotlib", "pandas", "tensorflow", "keras"} & set(sys.modules)
    """
    command = [sys.executable, "-c", script, *results.RELEASED.glob("*.h5")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Diagnosis" in done.stdout, done.stderr


def test_a_reader_that_leaves_is_no_error(path):
    for arguments in ([], ["--csv"]):
        reader, writer = os.pipe()
        os.close(reader)
        done = subprocess.run([*PROGRAM, path, *arguments], stdout=writer, stderr=subprocess.PIPE)
        os.close(writer)
        assert (done.returncode, done.stderr) == (0, b"")


def test_a_terminal_without_unicode(path):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*PROGRAM, path, "examples/label"], capture_output=True, env=environment)
    assert done.returncode == 0 and rb"\u732b" in done.stdout and b"###" in done.stdout


@pytest.mark.parametrize("edit", ["rows", "attribute"])
def test_an_edited_result_is_called_damaged(path, edit):
    with h5py.File(path, "r+") as file:
        if edit == "rows":
            file["examples/index"] = file.pop("examples/index")[:-1]
        else:
            file["per_example/conv1.kernel"].attrs["source_shape"] = 3
    assert "damaged" in show(path, status=2)
