"""No run destroys what it did not write, and no file passes on more than it says."""

import h5py
import keras
import numpy as np
import pytest
from click.testing import CliRunner
from keras import layers

import gradscope
from gradscope import GradscopeError
from gradscope.cli import main
from tests.building import classes, floats
from tests.models.helpers import SAMPLES

REVIEWS = SAMPLES / "reviews" / "model.keras", SAMPLES / "reviews" / "data.csv"
DATA = floats(2), classes()


@pytest.fixture(scope="module")
def model():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def run(*arguments, status=0):
    done = CliRunner().invoke(main, list(map(str, arguments)))
    assert done.exit_code == status, done.stderr
    return done.stdout + done.stderr


def test_only_the_same_command_replaces_a_result(model, tmp_path):
    path = tmp_path / "r.h5"
    for _ in range(2):
        gradscope.aggregate(model, DATA, output=path).close()
    ranked = gradscope.rank(model, DATA)
    for write in (lambda: gradscope.rank(model, DATA, output=path), lambda: ranked.save(path)):
        with pytest.raises(GradscopeError, match="is a result of `aggregate`"):
            write()
    with gradscope.open(ranked.save(path, force=True)) as result:
        assert result.attrs["command"] == "rank"


def test_force_spares_models_and_whatever_the_run_reads(model, tmp_path):
    model.save(tmp_path / "other.keras")
    model.save_weights(tmp_path / "other.weights.h5")
    (tmp_path / "alone").mkdir()
    model.save(tmp_path / "alone" / "unzipped", zipped=False)
    (tmp_path / "layers.json").write_text(model.to_json())
    (names := tmp_path / "names.txt").write_text("a\nb\nc\n")
    np.savez(data := tmp_path / "d.npz", x=DATA[0], y=DATA[1])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    result = gradscope.rank(model, data, classes=names)
    for path in before:
        for write in (
            lambda to: gradscope.rank(model, data, classes=names, output=to, force=True),
            lambda to: result.save(to, force=True),
            lambda to: gradscope.report(result, to, force=True),
        ):
            with pytest.raises(GradscopeError, match="never overwritten"):
                write(path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_rows_of_the_data_are_announced_or_left_out(tmp_path):
    kept, bare, page = tmp_path / "kept.h5", tmp_path / "bare.h5", tmp_path / "r.html"
    command = "input", *REVIEWS, "--rows", "0", "--method", "times-input"
    assert "holds some rows" in run(*command, "-o", kept)
    assert "holds some rows" not in run(*command, "-o", bare, "--no-samples")
    with gradscope.open(kept) as result, gradscope.open(bare) as other, h5py.File(bare) as file:
        word = max(result[f"words/{next(iter(result))}"][0], key=len)
        assert not {"samples", "words"} & set(file) and word.encode() not in bare.read_bytes()
        np.testing.assert_array_equal(*(r[next(iter(r))][:] for r in (result, other)))
    assert "holds some rows" in run("report", kept, "-o", page)
    assert word in page.read_text() and "holds rows of the data" in page.read_text()
    for arguments in ([bare], [kept, "--no-samples"]):
        assert "holds" not in run("report", *arguments, "-o", page)
        assert word not in page.read_text() and "Attributions" in page.read_text()


@pytest.mark.parametrize("relative", [False, True])
def test_a_report_names_files_and_not_their_folders(model, tmp_path, monkeypatch, relative):
    monkeypatch.chdir(tmp_path)
    folders = [tmp_path / f"secret {n}" for n in range(4)]
    for folder in folders:
        folder.mkdir()
    a, b, c, d = (f"./{f.name}" if relative else str(f) for f in folders)
    model.save(f"{a}/m.keras")
    model.save_weights(f"{b}/1.weights.h5")
    model.save_weights(f"{c}/2.weights.h5")
    np.save(f"{c}/x.npy", np.where(DATA[0] > 1, np.nan, DATA[0]).astype(float))
    np.save(f"{d}/y.npy", DATA[1])
    files, y = (f"{a}/m.keras", f"{c}/x.npy"), f"{d}/y.npy"
    results = [
        gradscope.track(*files, y=y, checkpoints=[f"{b}/*.h5", f"{c}/*.h5"]),
        gradscope.influence(*files, y=y, query=files[1], query_y=y, output=f"{b}/r.h5"),
    ]
    page = gradscope.report(results, "r.html").read_text()
    assert "x.npy" in page and "secret" not in page and str(tmp_path) not in page
