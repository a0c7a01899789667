"""Live objects, and folders of images, against what TensorFlow and Keras make of them."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from gradscope.base.errors import GradscopeError
from gradscope.data import DataOptions, Input, Output, Signature, check_batch, is_data, open_source
from tests.data.support import X, Y, bound, same, signature, whole


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, i):
        return X[5 * i : 5 * i + 5], Y[5 * i : 5 * i + 5]


class Endless(Batches):
    num_batches = None


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


SOURCES = {
    "tensors": lambda: (tf.constant(X), tf.constant(Y)),
    "lists": lambda: (X.tolist(), Y.tolist()),
    "by name": lambda: ({"in": X, "spare": Y}, {"out": Y}),
    "dict": lambda: {"X": X, "labels": Y},
    "rows": rows,
    "batches": lambda: rows().batch(5).prefetch(1),
    "whole batches": lambda: rows().batch(4, drop_remainder=True).map(lambda x, y: (x, y)),
    "dict elements": lambda: rows().map(lambda x, y: {"image": x, "label": y}).batch(5),
    "generator": lambda: tf.data.Dataset.from_generator(
        lambda: zip(X, Y, strict=True),
        output_signature=(tf.TensorSpec(None, tf.float32), tf.TensorSpec(None, tf.int64)),
    ),
    "PyDataset": Batches,
}


@pytest.mark.parametrize("name", SOURCES)
def test_live_sources_give_the_same_rows(name):
    batch, data = whole(SOURCES[name](), slice="1::3")
    same(batch.x[0], X[1::3])
    same(batch.y[0], Y[1::3])
    assert data.files == ()


@pytest.mark.parametrize("size", [None, 4])
def test_fixed_batches_are_told_from_rows_without_a_declared_shape(size):
    pairs = tf.data.Dataset.from_tensor_slices((X, X))
    source = open_source(pairs.batch(size, drop_remainder=True) if size else pairs, DataOptions())
    same(source.example(None), X[:2])
    source.close()


def test_a_reshuffling_dataset_is_read_once():
    data = bound(rows().shuffle(12, seed=1).batch(5))
    first, again = data.read(0, 12), data.read(0, 12)
    data.close()
    order = (first.x[0][:, 0] * 2).astype(int)
    assert sorted(order) == list(range(12)) != order.tolist()
    same(first.y[0], Y[order])
    same(again.x[0], first.x[0])


@pytest.mark.parametrize("make", [lambda: rows().repeat().batch(5), Endless])
def test_endless_datasets_need_a_slice(make):
    with pytest.raises(GradscopeError, match="for ever"):
        bound(make())
    same(whole(make(), slice="2:9")[0].x[0], X[2:9])


def test_a_dataset_that_hides_its_endlessness_is_stopped(monkeypatch):
    monkeypatch.setattr("gradscope.data.limits.STREAM_ROWS", 500)
    with pytest.raises(GradscopeError, match="has not ended"):
        bound(rows().repeat().filter(lambda x, y: y >= 0))


def test_ragged_rows_are_refused_for_an_input_of_one_length():
    with pytest.raises(GradscopeError, match="differ in length"):
        check_batch(signature(), tf.ragged.constant([[1], [2, 3]]), [0, 1])


@pytest.mark.parametrize("make", [list, np.array, tf.constant, tf.data.Dataset.from_tensor_slices])
def test_strings_reach_tensorflow(make):
    batch, _ = whole(make(["né", "b"]), signature((1,), "string", labels="unused"))
    assert tf.convert_to_tensor(batch.x[0]).numpy().tolist() == [["né".encode()], [b"b"]]


def test_a_dict_for_an_undeclared_model_stays_a_dict():
    source = open_source({"tokens": Y, "meta": X, "y": Y}, DataOptions())
    assert list(source.example(None)) == ["tokens", "meta"]
    inputs = (Input("meta", (4,), "float32"), Input("tokens", (), "int32"))
    batch = source.bind(Signature(inputs, (Output("out", (3,), "sparse"),))).read(0, 12)
    same(batch.x[0], X)
    same(batch.y[0], Y)


def test_data_frames():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(X, columns=list("abcd")).assign(kind=np.array(list("pqr"))[Y])
    for batch, _ in (whole(frame, y=("kind",)), whole((frame[list("abcd")], frame["kind"]))):
        same(batch.x[0], X)
        same(batch.y[0], Y)


@pytest.fixture
def folder(tmp_path):
    random = np.random.default_rng(0)
    for name in ("2", "10", "Zebra"):
        (tmp_path / "train" / name).mkdir(parents=True)
        (tmp_path / "train" / name / "._a.png").write_bytes(b"left by macOS")
        for file, shape in {"b.PNG": (20, 13, 3), "a.png": (5, 7), "c.png": (8, 9, 4)}.items():
            pixels = random.integers(0, 256, shape, dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / "train" / name / file)
    return tmp_path / "train"


def test_image_folder_equals_keras(folder):
    batch, data = whole(folder.parent, signature((8, 9, 3), rescales=True))
    for hidden in folder.glob("*/._*"):
        hidden.unlink()
    expected = keras.utils.image_dataset_from_directory(folder, image_size=(8, 9), shuffle=False)
    x, y = next(iter(expected))
    np.testing.assert_allclose(batch.x[0], x, atol=1e-3)
    same(batch.y[0], y)
    assert list(data.class_names) == expected.class_names
    assert any("resized to 8 × 9" in note for note in data.notes)
    assert is_data(folder) and not is_data(folder / "2")


@pytest.mark.parametrize(("colours", "channels"), [("grayscale", 1), ("rgb", 3), ("rgba", 4)])
def test_every_kind_of_image_has_the_pixels_that_keras_reads(tmp_path, colours, channels):
    random = np.random.default_rng(0)
    picture = Image.fromarray(random.integers(0, 256, (19, 14, 4), dtype=np.uint8))
    (folder := tmp_path / "a").mkdir()
    for mode in ("RGBA", "RGB", "LA", "L", "P", "1"):
        picture.convert(mode).save(folder / f"{mode}.png")
    Image.fromarray(random.integers(0, 2**16, (8, 9), dtype=np.uint16)).save(folder / "deep.png")
    for mode in ("RGB", "L", "CMYK")[: {1: 2, 3: 3, 4: 0}[channels]]:
        picture.convert(mode).save(folder / f"{mode}.jpg")
    for suffix in ("gif", "bmp") if channels == 3 else ():
        picture.convert("RGB").save(folder / f"other.{suffix}")
    [(expected, _)] = keras.utils.image_dataset_from_directory(
        tmp_path, color_mode=colours, image_size=(8, 9), shuffle=False, verbose=False
    )
    same(whole(tmp_path, signature((8, 9, channels), labels="unused"))[0].x[0], expected)


def test_what_tensorflow_cannot_decode_still_opens(tmp_path):
    for name in ("a.tiff", "b.gif", "c.jpg", "d.bmp"):
        Image.new("L", (3, 2), 128).save(tmp_path / name)
    for channels in (1, 3, 4):
        x = whole(tmp_path, signature((2, 3, channels), labels="unused"))[0].x[0]
        assert (x[..., :3] == 128).all()


def test_image_layouts(folder):
    def read(shape):
        return whole(folder, signature(shape))[0].x[0]

    same(read((3, 8, 9)), read((8, 9, 3)).transpose(0, 3, 1, 2))
    same(read((8, 9)), read((8, 9, 1))[..., 0])


def test_sixteen_bit_images_are_scaled_not_clipped(tmp_path):
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save(tmp_path / "a.png")
    assert (whole(tmp_path, signature((2, 2, 1), labels="unused"))[0].x[0] == 128).all()


def test_image_faults(folder):
    image = folder / "2" / "b.PNG"
    image.write_bytes(image.read_bytes()[:200])
    with pytest.raises(GradscopeError, match=r"b\.PNG.*truncated"):
        whole(folder, signature((8, 9, 3)))
    image.rename(image.with_suffix(".HEIC"))
    (image.parent / ".DS_Store").touch()
    notes = whole(folder, signature((8, 9, 3)))[1].notes
    assert any(re.search(r"skipped \d file.*\.heic", note) for note in notes)
