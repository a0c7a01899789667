"""The installed command, as a user types it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

from gradscope.store import Writer
from tests import oracle

SAMPLE = Path(__file__).parents[2] / "sample_models" / "lenet5"


@pytest.fixture
def folder(tmp_path):
    for name in ("model.keras", "data.npz"):
        shutil.copy(SAMPLE / name, tmp_path)
    return tmp_path


def command(folder, line):
    arguments = [sys.executable, "-m", "gradscope", *line.split()]
    return subprocess.run(arguments, cwd=folder, capture_output=True, text=True)


def test_the_main_job_writes_plain_hdf5(folder):
    done = command(folder, "per-example model.keras data.npz")
    assert done.returncode == 0
    assert done.stderr == "Computing 512 examples; the result will take about 91 MB.\n"
    assert "512×256×120" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80

    model, data = keras.saving.load_model(folder / "model.keras"), np.load(folder / "data.npz")
    rows = [0, 300, 511]
    want = oracle.per_example(model, data["x"][rows], data["y"][rows])
    with h5py.File(folder / "model.per-example.h5") as file:
        assert (file.attrs["format"], file.attrs["format_version"]) == ("gradscope", 1)
        assert [d.attrs["weight_index"] for d in file["per_example"].values()] == list(range(10))
        oracle.assert_all_close({k: d[rows] for k, d in file["per_example"].items()}, want)


def test_the_model_and_the_data_are_found(folder):
    report = json.loads(command(folder, "intermediate --layer dense1 --sample 9 --json").stdout)
    assert report["output"] == "model.intermediate.h5"
    assert (report["tensors"][0]["name"], report["tensors"][0]["shape"]) == ("dense1", [9, 120])
    tensors = json.loads(command(folder, "shapes --json").stdout)["tensors"]
    assert [tensor["kind"] for tensor in tensors] == ["dense"] * 10


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("intermediate model.keras dta.npz", ["dta.npz", "data.npz"]),
        ("intermediate model.keras large.npz", ["(28, 28, 1)", "(32, 32, 3)"]),
        ("intermediate model.keras data.npz --layer dens1", ["dens1", "dense1"]),
        ("intermediate bare.keras data.npz", ["no loss", "--loss sparse_categorical_crossentropy"]),
    ],
)
def test_a_mistake_gets_a_few_lines_and_harms_nothing(folder, line, words):
    np.savez(folder / "large.npz", x=np.zeros((2, 32, 32, 3)), y=[0, 1])
    keras.saving.load_model(folder / "model.keras", compile=False).save(folder / "bare.keras")
    Writer(folder / "earlier.h5", rows=0, attrs={"command": "intermediate"}).commit().close()
    before = {path: path.read_bytes() for path in folder.iterdir()}

    done = command(folder, f"{line} -o earlier.h5")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("Error: ")
    assert len(done.stderr.splitlines()) <= 4
    assert all(word in done.stderr for word in words)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
