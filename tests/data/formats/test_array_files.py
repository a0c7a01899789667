"""Array files give the rows that NumPy and h5py would, however they were saved."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradscope.base.errors import GradscopeError
from gradscope.data import DataOptions, Input, Output, Signature, open_source
from tests.data.support import X, Y, bound, same, signature, whole

KINDS = ("npy", "stored", "deflated", "hdf5", "gzip")


def save(folder, kind, x):
    path = folder / "data.bin"  # formats are known by content
    if kind in ("hdf5", "gzip"):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=x, compression="gzip" if kind == "gzip" else None)
        return path
    with path.open("wb") as file:
        if kind == "npy":
            np.save(file, x)
        else:
            (np.savez if kind == "stored" else np.savez_compressed)(file, x=x)
    return path


def npz(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


@settings(max_examples=120)
@given(
    kind=st.sampled_from(KINDS),
    rows=st.sampled_from([1, 7, 60, 9000]),
    tail=st.lists(st.integers(1, 4), max_size=3),
    dtype=st.sampled_from(["<f4", ">f4", "<f8", ">f8", "<f2", "u1", ">i2", "<i8", "?"]),
    order=st.sampled_from("CF"),
    step=st.sampled_from([1, 2, 4001]),
    sample=st.none() | st.integers(1, 9),
)
def test_rows_equal_numpys(tmp_path_factory, kind, rows, tail, dtype, order, step, sample):
    x = np.random.default_rng(rows).integers(0, 30, (rows, *tail)).astype(dtype, order=order)
    path = save(tmp_path_factory.mktemp("rows"), kind, x)
    sig = signature(tuple(tail), labels="unused")
    batch, _ = whole(path, sig, slice=f"{rows // 3}::{step}", sample=sample)
    candidates = range(rows // 3, rows, step)
    assert len(batch) == min(sample or rows, len(candidates))
    assert batch.index.tolist() == sorted(set(batch.index.tolist()) & set(candidates))
    same(batch.x[0], x[batch.index].astype(np.float32))
    assert batch.x[0].dtype == np.float32


@pytest.mark.parametrize("kind", ["npy", "stored", "deflated", "hdf5"])
def test_reads_in_any_order_from_threads_in_flat_memory(tmp_path, kind):
    x = np.repeat(np.arange(6000, dtype=np.float32)[:, None], 2000, axis=1)  # 48 MB
    path = save(tmp_path, kind, x)
    tracemalloc.start()
    data = bound(path, signature((2000,), labels="unused"))

    def right(start):
        return (data.read(start, start + 50).x[0] == x[start : start + 50]).all()

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(right, np.random.default_rng(0).permutation(120) * 50))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    data.close()
    assert peak < x.nbytes / 4


def test_slice_of_a_file_larger_than_memory(tmp_path):
    path, shape = tmp_path / "x.npy", (2**30, 64)  # 256 GB, sparse on disk
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.seek((shape[0] - 1) * 256, 1)
        file.write(np.ones(64, "<f4").tobytes())
    sig = signature((64,), labels="unused")
    assert whole(path, sig, slice="-2:")[0].x[0].sum(axis=1).tolist() == [0, 64]
    assert len(whole(path, sig, sample=5)[0]) == 5
    with pytest.raises(GradscopeError, match="limit is 100,000,000"):
        bound(path, sig)
    path.unlink()


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ("x", "y"),
        ("X", "Y"),
        ("x_test", "y_test"),
        ("trainX", "trainY"),
        ("Images", "Labels"),
        ("test_images", "test_labels"),
        ("arr_0", "arr_1"),
        ("in", "out"),
        ("measurements", "target"),
    ],
)
def test_usual_spellings(tmp_path, x, y):
    batch, data = whole(npz(tmp_path, **{y: Y, x: X}))
    same(batch.x[0], X)
    same(batch.y[0], Y)
    assert bool(data.notes) == (x != "x")


@pytest.mark.parametrize(
    ("options", "shift"),
    [
        ({}, 0),
        ({"split": "train"}, 1),
        ({"split": "validation"}, 2),
        ({"x": ("x_train",)}, 1),
        ({"y": ("y_train",)}, 1),
        ({"x": ("x",), "y": ("y",), "split": "val"}, 2),
    ],
)
def test_labels_come_from_the_split_of_the_inputs(tmp_path, options, shift):
    arrays = {}
    for i, split in enumerate(["test", "train", "val"]):
        arrays |= {f"x_{split}": X + i, f"y_{split}": (Y + i) % 3, f"sample_weight_{split}": Y + i}
    batch, _ = whole(npz(tmp_path, **arrays), **options)
    same(batch.x[0], X + shift)
    same(batch.y[0], (Y + shift) % 3)
    same(batch.sample_weight[0], Y + shift)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"a": X, "b": X, "y": Y}, {}, r"cannot tell(.|\n)*a \(12, 4\), b \(12, 4\)"),
        ({"images": X, "features": X, "y": Y}, {}, "could each be the input"),
        ({"x": X, "labels": Y, "targets": Y}, {}, "could each be the labels"),
        ({"x_test": X, "y_train": Y}, {}, "--of class:predicted and --of output need no labels"),
        ({"x": X, "x_test": X, "y": Y}, {"split": "test"}, "labels are needed"),
        ({"x": X, "y": Y}, {"split": "test"}, "split 'test'"),
        ({"x": X, "y": Y}, {"x": ("z",)}, "no array 'z'"),
        ({"x": X, "y": Y}, {"x": ("other=x",)}, "names are: in"),
        ({"x": X[:, :3], "x_wide": X, "y": Y}, {}, r"Other arrays.*x_wide \(12, 4\)"),
    ],
)
def test_unclear_keys_are_listed(tmp_path, arrays, options, message):
    with pytest.raises(GradscopeError, match=message):
        bound(npz(tmp_path, **arrays), **options)


TWO = Signature(
    (Input("b", (4,), "float32"), Input("a", (4,), "float32")),
    (Output("p", (3,), "sparse"), Output("free", (2,)), Output("q", (1,), "elementwise")),
)


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (("b", "a", "p", "q"), {}),
        (("x1", "x2", "y1", "y2"), {}),
        (("arr_0", "arr_1", "arr_2", "arr_3"), {}),
        (("k", "l", "m", "n"), {"x": ("a=l", "b=k"), "y": ("q=n", "p=m")}),
        (("k", "l", "m", "n"), {"x": ("k", "l"), "y": ("m", "n")}),
    ],
)
def test_several_inputs_and_outputs(tmp_path, names, options):
    arrays = dict(zip(names, (X, -X, Y, Y / 2), strict=True))
    batch, _ = whole(npz(tmp_path, **arrays, sample_weight=Y + 1), TWO, **options)
    same(batch.x, (X, -X))
    same(batch.y[0], Y)
    same(batch.y[2], Y[:, None] / 2)
    same(batch.sample_weight[2], Y + 1)
    assert batch.y[1] is None and batch.sample_weight[1] is None


def test_npy_with_labels_beside_it(tmp_path):
    x, y = tmp_path / "x.npy", tmp_path / "y.npy"
    np.save(x, X)
    np.save(y, Y)
    batch, data = whole(x, y=(str(y),))
    same(batch.y[0], Y)
    assert data.files == (x, y)


def test_hdf5_groups_are_splits_and_text_stays_text(tmp_path):
    with h5py.File(tmp_path / "d.h5", "w", userblock_size=512) as file:
        file["train/x"], file["train/y"] = ["é", "b"], ["dog", "cat"]
        file["test/x"], file["test/y"] = ["c"], ["cat"]
    batch, data = whole(tmp_path / "d.h5", signature((), "string", (2,)), split="train")
    assert batch.x[0].tolist() == ["é".encode(), b"b"]
    assert batch.y[0].tolist() == [1, 0]
    assert data.class_names == ("cat", "dog")


def test_example_of_an_undeclared_model_keeps_the_structure(tmp_path):
    path = npz(tmp_path, pixels=np.full((5, 2), 51, "u1"), ids=np.full((5, 3), 7, ">i4"))

    def example(*x):
        source = open_source(path, DataOptions(x=x, scale="1/255"))
        found = source.example(None)
        source.close()
        return found

    same(example("pixels"), np.full((2, 2), 0.2, np.float32))
    pixels, ids = example("pixels", "ids")
    assert (pixels.dtype, ids.dtype, ids[0, 0]) == (np.float32, np.int32, 7)
    assert list(example("b=ids", "a=pixels")) == ["b", "a"]


def test_fingerprint_follows_the_data_and_the_rows(tmp_path):
    def mark(source, **options):
        data = bound(source, **options)
        found = data.fingerprint()
        data.close()
        return found

    x, y = np.tile(X, (9, 1)), np.tile(Y, 9)
    changed = x.copy()
    changed[-1, -1] += 1
    path = npz(tmp_path, x=x, y=y)
    before = mark(path)
    assert before == mark(path) != mark(path, slice="1:")
    assert mark(npz(tmp_path, x=changed, y=y)) != before
    assert mark((x, y)) == mark((x.copy(), y)) != mark((changed, y))
