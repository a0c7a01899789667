"""Bad files are called what they are, quickly. Most of this needs no TensorFlow."""

import io
import json
import pickle
import shutil

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradscope.base.errors import GradscopeError
from gradscope.models.loading import is_model, is_weights, limits, open_model
from gradscope.models.loading.saved import read_saved
from tests.models.helpers import KERAS2, SAMPLES, members, write_archive

ARCHIVE = SAMPLES / "two_inputs" / "model.keras"
HDF5 = KERAS2 / "cnn-tf2.15.1" / "model.h5"


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def hdf5(**attrs):
    def write(buffer):
        with h5py.File(buffer, "w") as file:
            file["x"] = np.zeros(3)
            file.attrs.update(attrs)

    return written(write)


FOREIGN = {
    "is empty": b"",
    "a text file": b"a,b\r\n1,2\r\n",
    "a Python pickle": pickle.dumps([1]),
    "a NumPy array": written(lambda f: np.save(f, np.zeros(3))),
    "a file of NumPy arrays": written(lambda f: np.savez(f, x=np.zeros(3))),
    "a PyTorch file": written(lambda f: write_archive(f, {"m/data.pkl": b""})),
    "a zip archive of 'notes.txt'": written(lambda f: write_archive(f, {"notes.txt": b""})),
    "an HDF5 file of other arrays": hdf5(),
    "a gradscope result": hdf5(format="gradscope"),
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "a web page": b"<!DOCTYPE html><html>",
    "a TensorFlow Lite model": b"\x1c\0\0\0TFL3\0",
    "a JSON file": b'{"class_name": "Sequential"}',
    "of an unknown kind": bytes(100),
}


@pytest.mark.parametrize("what", FOREIGN)
def test_a_foreign_file_is_named(what, tmp_path):
    path = tmp_path / "model.keras"
    path.write_bytes(FOREIGN[what])
    assert not is_model(path) and not is_weights(path)
    with pytest.raises(GradscopeError, match=what):
        open_model(path)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("nowhere.keras", "does not exist"),
        ("nul\0.keras", "does not exist"),
        ("hf://example/model", "downloads nothing"),
        (SAMPLES / "mlp", "a folder holding .*model.keras"),
    ],
)
def test_a_path_that_is_no_model(path, message):
    assert not is_model(path)
    with pytest.raises(GradscopeError, match=message):
        open_model(path)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "model"


@given(source=st.sampled_from([ARCHIVE, HDF5]), fraction=st.floats(0, 0.999))
def test_any_truncation_is_called_that(scratch, source, fraction):
    content = source.read_bytes()
    scratch.write_bytes(content[: 1 + int(fraction * len(content))])
    with pytest.raises(GradscopeError, match="truncated or damaged"):
        open_model(scratch)


@settings(max_examples=150)
@given(position=st.integers(-400, 9000), flip=st.integers(1, 255))
def test_a_changed_byte_is_refused_or_changes_nothing(scratch, position, flip):
    content = bytearray(ARCHIVE.read_bytes())
    content[position] ^= flip
    scratch.write_bytes(content)
    try:
        saved = read_saved(scratch)
        weights = saved.hdf5().getvalue()
    except GradscopeError as error:
        assert str(error).count("\n") <= 1
    else:
        assert saved.config == read_saved(ARCHIVE).config
        assert weights == members(ARCHIVE)["model.weights.h5"]


KEYS = st.sampled_from(["class_name", "config", "module", "compile_config", "layers", "function"])
LEAVES = st.none() | st.integers(-2, 3) | st.sampled_from(["Dense", "function", "keras.layers"])
JSON = st.recursive(LEAVES, lambda x: st.lists(x, max_size=3) | st.dictionaries(KEYS, x))


@given(config=JSON | st.fixed_dictionaries({"class_name": st.just("Sequential"), "config": JSON}))
def test_any_config_that_is_not_the_models_is_an_error(scratch, config):
    write_archive(scratch, members(ARCHIVE) | {"config.json": json.dumps(config)})
    with pytest.raises(GradscopeError):
        open_model(scratch).finish(np.zeros((1, 2), "float32"))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda: {f"assets/{n}": b"" for n in range(limits.MAX_MEMBERS)}, "over 10,000 members"),
        (lambda: {"assets/zeros": bytes(limits.FREE_EXPANSION_BYTES)}, "would expand"),
        (lambda: {"config.json": b" " * (limits.MAX_CONFIG_BYTES + 1)}, "over 32 MiB"),
        (lambda: {"config.json": b"[" + b"[]," * 2_000_001}, "over 4,000,000 values"),
        (lambda: {"config.json": b"[" * 129 + b"]" * 129}, "nested over 128"),
        (lambda: {"config.json": b"[" * 100_000}, "nested over 128"),
    ],
)
def test_archive_limits(contents, message, tmp_path):
    with pytest.raises(GradscopeError, match=message):
        open_model(write_archive(tmp_path / "m.keras", members(ARCHIVE) | contents()))


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lambda f: f.create_dataset("a", (1 << 40,), "f4", chunks=(8,)), "would expand"),
        (lambda f: f.update(a=h5py.ExternalLink("other.h5", "/")), "is a link"),
        (lambda f: f.create_dataset("a", (1,), "f4", external="other.bin"), "in another file"),
    ],
)
def test_hdf5_limits(plant, message, tmp_path):
    path = shutil.copy(HDF5, tmp_path)
    with h5py.File(path, "a") as file:
        plant(file)
    with pytest.raises(GradscopeError, match=message):
        open_model(path)


@pytest.mark.parametrize(
    "part",
    [
        "saved_model.pb",
        "keras_metadata.pb",
        "variables/variables.index",
        "variables/variables.data-00000-of-00001",
    ],
)
def test_a_truncated_part_of_a_saved_model(part, tmp_path):
    folder = shutil.copytree(KERAS2 / "cnn-tf2.15.1" / "saved_model", tmp_path / "m")
    (folder / part).write_bytes((folder / part).read_bytes()[:999])
    with pytest.raises(GradscopeError, match="truncated or damaged"):
        open_model(folder)
