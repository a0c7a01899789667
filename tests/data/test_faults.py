"""Bad files are called what they are, quickly and in little memory."""

import contextlib
import io
import os
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradscope.base.errors import GradscopeError
from gradscope.data import is_data
from tests.data.support import X, Y, same, signature, whole

UNLABELLED = signature(labels="unused")


def saved(write, *args, **kwargs):
    buffer = io.BytesIO()
    write(buffer, *args, **kwargs)
    return buffer.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    def write(buffer):
        with zipfile.ZipFile(buffer, "w", method) as archive:
            for name, content in members.items():
                archive.writestr(name, content)

    return saved(write)


def hdf5(fill):
    def write(buffer):
        with h5py.File(buffer, "w") as file:
            fill(file)

    return saved(write)


def header(shape):
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, fields)


SOUND = {
    "npy": saved(np.save, X),
    "stored": saved(np.savez, x=X, y=Y),
    "deflated": saved(np.savez_compressed, x=X, y=Y),
    "csv": saved(np.savetxt, X, delimiter=";", header="a;b;c;d", fmt="%g"),
}
HDF5 = hdf5(lambda file: file.update(x=X, y=Y))

NOT_DATA = {
    "empty": (lambda: b"", "is empty"),
    "noise": (lambda: np.random.default_rng(0).bytes(999), "not a data file"),
    "prose": (lambda: b"# Notes\n\nFirst, load it.\nThen, run 2 tests.\n", "not a data file"),
    "markdown table": (lambda: b"| a | b |\n|---|---|\n| 1 | 2 |\n| 3 | 4 |\n", "not a data file"),
    "code": (lambda: Path(__file__).read_bytes(), "not a data file"),
    "code of numbers": (lambda: b"RGB = [\n" + b"  (1, 2, 3),\n" * 30 + b"]\n", "not a data file"),
    "json": (lambda: b"[[1, 2, 3],\n [4, 5, 6],\n [7, 8, 9]]", "not a data file"),
    "web page": (lambda: b"<!DOCTYPE html><p>404, gone", "not a data file"),
    "pickle": (lambda: pickle.dumps(X), "pickle"),
    "lfs": (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "keras zip": (lambda: zipped({"config.json": "{}", "model.weights.h5": ""}), "Keras model"),
    "keras hdf5": (lambda: hdf5(lambda f: f.attrs.update(model_config="{}")), "Keras model"),
    "weights": (lambda: hdf5(lambda f: f.create_group("vars")), "Keras weights"),
    "old weights": (lambda: hdf5(lambda f: f.attrs.update(layer_names=["a"])), "Keras weights"),
    "result": (lambda: hdf5(lambda f: f.attrs.update(format="gradscope")), "gradscope result"),
    "excel": (lambda: zipped({"xl/workbook.xml": ""}), "as CSV"),
    "other zip": (lambda: zipped({"a.txt": ""}), "no NumPy arrays"),
    "cut npy": (lambda: SOUND["npy"][:-1], "truncated"),
    "cut npz": (lambda: SOUND["stored"][:-30], "truncated"),
    "cut hdf5": (lambda: HDF5[:-30], "truncated"),
    "long header": (lambda: b"\x93NUMPY\x02\x00\xff\xff\xff\xff{}", "limit of 64 KiB"),
    "false shape": (lambda: header((2**40, 2**20)), "promises shape"),
    "negative shape": (lambda: header((-1, 4)), "impossible shape"),
    "many members": (lambda: zipped({f"{i}.npy": "" for i in range(10_001)}, 0), "limit"),
    "long names": (lambda: zipped({f"{i:060000}.npy": "" for i in range(80)}, 0), "limit"),
}
UNUSABLE = {
    "objects": (lambda: saved(np.savez, x=X.astype(object)), "never unpickled"),
    "records": (lambda: saved(np.save, np.zeros(3, "f4,f4")), "records"),
    "flipped bit": (lambda: SOUND["stored"].replace(X[5].tobytes(), X[6].tobytes()), "checksum"),
    "bzip2": (lambda: zipped({"x.npy": SOUND["npy"]}, zipfile.ZIP_BZIP2), "NumPy does not write"),
    "false member": (lambda: zipped({"x.npy": header((2**40, 4))}), "promises shape"),
    "endless nothing": (lambda: header((2**60, 0)), "empty"),
    "huge row": (lambda: hdf5(lambda f: f.create_dataset("x", (2, 2**33), "f4")), "256 MiB"),
    "unwritten": (lambda: hdf5(lambda f: f.create_dataset("x", (9, 4), "f4")), "never written"),
    "external": (
        lambda: hdf5(lambda f: f.create_dataset("x", (9, 4), "f4", external=[("raw", 0, 144)])),
        "other files",
    ),
    "long line": (lambda: b"a,b\n" + b"1,2\n" * 300 + b"1" * 2**25, "limit of 16 MiB"),
    "many columns": (lambda: b"a,b\n" + b"1,2\n" * 300 + b"1," * 300_000, "limit of 200,000"),
}


@pytest.mark.parametrize("name", NOT_DATA | UNUSABLE)
def test_refused_by_name_in_little_memory(tmp_path, name):
    make, message = (NOT_DATA | UNUSABLE)[name]
    path = tmp_path / "data"
    path.write_bytes(make())
    tracemalloc.start()
    try:
        with pytest.raises(GradscopeError, match=message):
            whole(path, signature(None, labels="unused"))
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()
    assert name in UNUSABLE or not is_data(path)


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "saved_model.pb").touch()
    for name, message in {"pipe": "pipe", "gone": "does not exist", "": "SavedModel"}.items():
        assert not is_data(tmp_path / name)
        with pytest.raises(GradscopeError, match=message):
            whole(tmp_path / name)


def test_sound_files_are_data_whatever_their_name(tmp_path):
    for content in (*SOUND.values(), HDF5):
        (tmp_path / "model.keras").write_bytes(content)
        assert is_data(tmp_path / "model.keras")


def test_an_unused_object_array_does_no_harm(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, y=Y, about=np.array({"a": 1}))
    same(whole(tmp_path / "d.npz")[0].x[0], X)


@settings(max_examples=600)
@given(kind=st.sampled_from(list(SOUND)), random=st.randoms(use_true_random=False))
def test_damage_is_refused_or_harmless(tmp_path_factory, kind, random):
    content = bytearray(SOUND[kind])
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(content))
        content[at : at + random.choice([0, 1, 1, 1, 9999])] = random.randbytes(1)
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    path.write_bytes(content)
    with contextlib.suppress(GradscopeError):
        batch, _ = whole(path, UNLABELLED, x=("x",) if kind != "csv" else ())
        assert batch.x[0].shape[1:] == (4,)
        if kind in ("stored", "deflated"):  # these have checksums
            same(batch.x[0], X)


def test_reading_imports_no_tensorflow_and_no_extra(tmp_path):
    (tmp_path / "d.npz").write_bytes(SOUND["stored"])
    code = (
        "import sys; from gradscope import data;"
        "data.open_source(sys.argv[1], data.DataOptions()).example(None);"
        "print({'tensorflow', 'keras', 'pyarrow', 'pandas'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, tmp_path / "d.npz"]
    assert subprocess.check_output(command, text=True) == "set()\n"
