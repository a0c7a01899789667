"""A result reads back as it was written, in memory and from a file."""

import json

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import gradscope
from gradscope import GradscopeError
from gradscope.store import Writer, lazy
from gradscope.store.layout import to_key, to_path

RNG = np.random.default_rng(0)
VALUES = RNG.normal(size=(7, 3, 4)).astype("float32")


@pytest.fixture(params=["memory", "file"])
def path(request, tmp_path):
    return tmp_path / "out.h5" if request.param == "file" else None


def writer(path, command="per-example", rows=7, **attrs):
    return Writer(path, rows=rows, attrs={"command": command, **attrs})


def test_everything_comes_back(path):
    attrs = {"options": {"x": ["a"], "seed": None}, "model": "[1]", "seed": 2**70, "bad": "\udcff"}
    text = np.array(["a", "é", "", "long " * 9, "=1", "層", "z"])
    with writer(path, **attrs) as w:
        w.describe(("per_example", "z.kernel"), source_shape=(3, 4), norm=np.float32(2), note=None)
        for rows in (slice(4, 7), slice(0, 4)):
            batch = {
                ("per_example", "z.kernel"): np.asfortranarray(VALUES[rows]),
                ("per_example", "a.bias"): VALUES[rows, 0].astype(">f8"),
                ("examples", "label"): text[rows],
                ("examples", "flag"): VALUES[rows, 0, 0] > 0,
                ("examples", "empty"): VALUES[rows, :0],
            }
            w.write_rows(rows.start, batch)
        w.put(("penalty", "scale"), np.float16(3))
        w.put(("classes",), [b"cat", b"dog"])
        w.missing(("per_example", "frozen.kernel"), "it is frozen", (2, 2))
        for _ in range(2):
            w.warn("careful")
            w.note("by the way")
        w.record("findings", [{"rows": np.arange(50_000)}])
        result = w.commit()

    assert list(result) == ["z.kernel", "a.bias"]
    np.testing.assert_array_equal(result["z.kernel"], VALUES)
    np.testing.assert_array_equal(result["per_example/a/bias"], VALUES[:, 0])
    np.testing.assert_array_equal(result["examples/flag"], VALUES[:, 0, 0] > 0)
    assert isinstance(result["z/kernel"], np.ndarray) == (path is None)
    assert list(result["examples/label"]) == list(text)
    assert list(result["classes"][:]) == ["cat", "dog"]
    assert result["examples/empty"][:].shape == (7, 0, 4)
    assert result["penalty/scale"][()] == 3 and result["penalty/scale"].dtype == "float32"
    assert (
        result.attrs
        == {"format": "gradscope", "format_version": 1, "command": "per-example"} | attrs
    )
    assert (result.warnings, result.notes) == (["careful"], ["by the way"])
    assert result.missing == {"frozen.kernel": "it is frozen"}
    assert result.records["findings"][0]["rows"] == list(range(50_000))
    assert json.loads(json.dumps(result.tensors))[0] == {
        "name": "z.kernel",
        "group": "per_example",
        "path": "per_example/z.kernel",
        "shape": [7, 3, 4],
        "dtype": "float32",
        "bytes": VALUES.nbytes,
        "source_shape": [3, 4],
        "norm": 2.0,
    }
    with pytest.raises(KeyError, match="no gradient: it is frozen"):
        result["frozen/kernel"]
    with pytest.raises(GradscopeError, match=r"Nearest names: z\.kernel"):
        result["z.kernal"]
    assert "frozen.kernel" not in result and result.get(3) is None


def test_plain_h5py_reads_the_file(tmp_path):
    names = ["z", "a/b", ".", "", "[red]\x1b\0", "層 1", "50%2F"]
    with writer(tmp_path / "out.h5") as w:
        w.write_rows(0, {("per_example", name): VALUES + i for i, name in enumerate(names)})
        w.describe(("per_example", "z"), weight_index=0, source_shape=(3, 4))
        with w.commit() as result:
            assert list(result) == names
            assert [result[name][0, 0, 0] for name in names] == [
                VALUES[0, 0, 0] + i for i in range(len(names))
            ]
    with h5py.File(tmp_path / "out.h5") as file:
        assert (file.attrs["format"], file.attrs["format_version"]) == ("gradscope", 1)
        assert list(file["per_example"])[:3] == ["z", "a%2Fb", "%2E"]
        dataset = file["per_example/z"]
        assert dataset.chunks is None and list(dataset.attrs["source_shape"]) == [3, 4]
        np.testing.assert_array_equal(dataset, VALUES)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(st.characters() | st.sampled_from("%/.2F\udc80")), min_size=1, max_size=3))
def test_escaping_is_reversible(parts):
    assert to_key(to_path(tuple(parts)).encode().decode()) == tuple(parts)


def test_compact_weights_read_back_dense_in_model_order(path):
    left, right = RNG.normal(size=(7, 3, 6)), RNG.normal(size=(7, 3, 2))
    ids = RNG.integers(0, 3, (7, 3))
    with writer(path) as w:
        w.write_rows(0, {("compact", "emb", "ids"): ids, ("compact", "emb", "values"): VALUES})
        w.write_rows(0, {("compact", "conv", "left"): left, ("compact", "conv", "right"): right})
        w.write_rows(0, {("per_example", "bias"): VALUES, ("norms", "bias"): VALUES[:, 0, 0]})
        w.describe(("compact", "emb"), weight_index=0, source_shape=(9, 4))
        w.describe(("per_example", "bias"), weight_index=1)
        w.describe(("compact", "conv"), weight_index=2, source_shape=(2, 3, 2))
        result = w.commit()
    assert list(result) == ["emb", "bias", "conv"]
    dense = np.einsum("nti,nto->nio", left, right).reshape(7, 2, 3, 2)
    np.testing.assert_allclose(result["per_example/conv"], dense)
    np.testing.assert_allclose(result["conv"][[5, 1], 1], dense[[5, 1], 1])
    table = np.einsum("ntv,ntd->nvd", np.eye(9)[ids], VALUES)
    np.testing.assert_allclose(result["emb"][3], table[3], atol=1e-6)
    np.testing.assert_array_equal(result["compact/emb/ids"], ids)
    [entry] = [entry for entry in result.tensors if entry["name"] == "conv"]
    assert (entry["shape"], entry["bytes"]) == ([7, 2, 3, 2], left.nbytes + right.nbytes)


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("aggregate", ("aggregate", "w")),
        ("per-example", ("norms", "w")),
        ("track", ("history", "norm", "w")),
        ("rank", ("scores", "w")),
        ("input", ("input", "w")),
    ],
)
def test_main_group(path, command, key):
    with writer(path, command) as w:
        w.put(("variance", "w"), [1.0])
        w.put(key, [2.0])
        assert {name: array[0] for name, array in w.commit().items()} == {"w": 2}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with writer(tmp_path_factory.mktemp("lazy") / "out.h5") as w:
        w.write_rows(0, {("per_example", "w"): VALUES})
        with w.commit() as result:
            yield result["w"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    hnp.basic_indices(VALUES.shape, allow_newaxis=True)
    | hnp.integer_array_indices(VALUES.shape)
    | hnp.arrays(bool, st.sampled_from([(7,), (7, 3)]))
    | st.lists(st.integers(-7, 6))
    | st.sampled_from([np.s_[::2, [2, 0]], np.s_[1, :, [0, 3]], np.s_[[4, 4], ..., 1]])
)
def test_lazy_indexing_is_numpys(stored, index):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "BLOCK_VALUES", 30)
        np.testing.assert_array_equal(stored[index], VALUES[index], strict=True)


def test_lazy_bounds_and_closing(stored, tmp_path):
    with pytest.raises(IndexError):
        stored[7]
    with writer(tmp_path / "out.h5") as w:
        w.put(("projected",), VALUES)
        with w.commit() as result:
            array = result["projected"]
    with pytest.raises(GradscopeError, match="is closed"):
        array[0]


def test_rows_must_be_whole_and_of_one_shape(path):
    with writer(path) as w:
        w.write_rows(0, {("input", "x"): VALUES[:3]})
        w.write_rows(4, {("input", "x"): VALUES[4:]})
        with pytest.raises(GradscopeError, match="Pad the examples"):
            w.write_rows(3, {("input", "x"): VALUES[:1, :2]})
        with pytest.raises(ValueError, match="outside"):
            w.write_rows(5, {("input", "x"): VALUES[:3]})
        with pytest.raises(ValueError, match=r"row 3 .* never written"):
            w.commit()


def test_too_large_a_result_is_refused(path):
    with writer(path) as w:
        w.check_space(1000, "")
        with pytest.raises(GradscopeError, match=r"(?s)would take 5 PB.*Use norms\.$"):
            w.check_space(5 * 10**15, "Use norms.")


def edit(change):
    def apply(path):
        with h5py.File(path, "r+") as file:
            change(file)

    return apply


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.unlink(), "does not exist"),
        (lambda p: p.write_bytes(b""), "is empty"),
        (lambda p: p.write_text("a,b"), "not a gradscope result"),
        (lambda p: p.write_bytes(p.read_bytes()[:-100]), "truncated"),
        (edit(lambda f: f.attrs.pop("format")), "another program's HDF5"),
        (edit(lambda f: f.attrs.modify("format_version", 2)), "newer gradscope"),
        (edit(lambda f: f.attrs.modify("notes", "{")), "damaged"),
        (edit(lambda f: f.update(out=h5py.ExternalLink("other.h5", "/"))), "is a link"),
    ],
)
def test_bad_files_are_called_what_they_are(tmp_path, spoil, message):
    with writer(tmp_path / "out.h5") as w:
        w.put(("projected",), VALUES)
        w.commit().close()
    spoil(tmp_path / "out.h5")
    with pytest.raises(GradscopeError, match=message):
        gradscope.open(tmp_path / "out.h5")
