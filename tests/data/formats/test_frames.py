"""DataFrames, Parquet and JSON Lines give the numbers and the classes that they hold."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from gradscope.base.errors import GradscopeError
from gradscope.data import is_data
from tests.data.support import X, Y, same, signature, whole

FRAME = pd.DataFrame(X, columns=["a", "b.c", "d", "e"]).assign(y=Y)
SIZES = ["small", "medium", "large"]
ORDERED = pd.Categorical.from_codes(Y, SIZES, ordered=True)
REGRESSION = signature(out=(1,), loss="elementwise")


@pytest.fixture(params=["frame", "parquet", "jsonl"])
def stored(request, tmp_path):
    def store(frame):
        path = tmp_path / f"t.{request.param}"
        if request.param == "parquet":
            frame.to_parquet(path, row_group_size=5)
        elif request.param == "jsonl":
            frame.to_json(path, orient="records", lines=True, default_handler=str)
        return frame if request.param == "frame" else path

    return store


@pytest.mark.parametrize("kind", [float, Decimal, str])
def test_numbers_held_as_objects_stay_numbers(stored, kind):
    frame = FRAME.assign(y=Y * 4.5).map(lambda value: kind(float(value))).astype(object)
    for data in (stored(frame), (frame.iloc[:, :4], frame.y))[: 1 if kind is str else 2]:
        batch, _ = whole(data, REGRESSION)
        same(batch.x[0], X)
        same(batch.y[0][:, 0], Y * 4.5)


def test_digits_held_as_text_are_ids_or_classes_where_they_must_be(stored):
    frame = FRAME.assign(code=[f"{n:03}" for n in range(12)], y=(Y + 1).astype(str))
    batch, data = whole(stored(frame))
    same(batch.x[0], X)
    same(batch.y[0], Y)
    assert data.class_names == ("1", "2", "3")
    same(whole(stored(FRAME.assign(y=(Y * 5).astype(str))), signature(out=(11,)))[0].y[0], Y * 5)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_long_decimals_are_exact(tmp_path, name):
    cells = ["0.00000000000000000012345678901234", "0.1234567890123456789", "-7.000000000000001"]
    rows = [f'{{"a": {cell}}}' for cell in cells] if "json" in name else ["a", *cells]
    (tmp_path / name).write_text("\n".join(rows))
    batch, _ = whole(tmp_path / name, signature((1,), "float64", labels="unused"))
    assert batch.x[0].ravel().tolist() == [*map(float, cells)]


def test_json_keys_keep_their_order_though_nested_or_omitted(tmp_path):
    path = tmp_path / "t.jsonl"
    path.write_text('{"c": 3, "y": 0}\n{"size": {"a": 1, "b": 2}, "c": 3, "y": 1}\n')
    same(whole(path, signature((3,)), slice="1:")[0].x[0], [[1, 2, 3]])


def test_an_ordered_categorical_keeps_its_order(tmp_path):
    frame = FRAME.assign(y=ORDERED).sort_values("y")[:8]  # no row is large
    frame.to_parquet(path := tmp_path / "t.parquet", row_group_size=3)
    for source in (frame, path, (X[:8], frame.y), {"x": X[:8], "y": frame.y.array}):
        batch, data = whole(source)
        same(batch.y[0], frame.y.cat.codes)
        assert data.class_names == tuple(SIZES) and data.fields[1][0].ordered
    with pytest.raises(GradscopeError, match=r"row 0 .* no label"):
        whole(FRAME.assign(y=ORDERED.remove_categories("small")), signature(out=(2,)))


def test_columns_of_lists(stored):
    def frame(x):
        return stored(pd.DataFrame({"n": 0.5, "pixels": x, "y": np.eye(3)[Y].tolist()}))

    for rows, shape in ((X, (4,)), (X, (2, 2)), (X.reshape(-1, 2, 2), (2, 2))):
        batch, _ = whole(frame(rows.tolist()), signature(shape, loss="categorical"), slice="3:")
        same(batch.x[0], X[3:].reshape(-1, *shape))
        same(batch.y[0], np.eye(3)[Y[3:]])
    same(whole(frame(X.tolist()), signature((5,), labels="unused"))[0].x[0][:, 1:], X)
    uneven = frame([[1] * (n % 3 + 1) for n in range(12)])
    same(whole(uneven, signature((None,), labels="unused"))[0].x[0].sum(1), Y + 1)
    with pytest.raises(GradscopeError, match=r"row 1 .* shape \(1,\)"):
        whole(uneven, signature((1,), labels="unused"))


def test_a_folder_of_parquet_parts(tmp_path):
    for name in ("spark", "hive", "splits", "mixed"):
        (tmp_path / name).mkdir()
    for name in ("_SUCCESS", ".part-0.parquet.crc"):
        (tmp_path / "spark" / name).write_bytes(b"crc")
    FRAME[:0].to_parquet(tmp_path / "spark/part-0.parquet")
    FRAME[:5].to_parquet(tmp_path / "spark/part-1.parquet")
    FRAME[5:].iloc[:, ::-1].to_parquet(tmp_path / "spark/part-2.parquet")
    FRAME.to_parquet(tmp_path / "hive", partition_cols=["y"])
    for name, rows in (("spark", np.arange(12)), ("hive", np.argsort(Y, kind="stable"))):
        batch, _ = whole(tmp_path / name)
        same(batch.x[0], X[rows])
        same(batch.y[0], Y[rows])
        assert is_data(tmp_path / name)
    for name in ("splits/train", "splits/test", "mixed/a"):
        FRAME.to_parquet(tmp_path / f"{name}.parquet")
    FRAME.drop(columns="d").to_parquet(tmp_path / "mixed/b.parquet")
    for name, message in (("splits", "several splits"), ("mixed", "not one table.*'d'")):
        with pytest.raises(GradscopeError, match=message):
            whole(tmp_path / name)


def test_json_lines_go_by_key_and_name_a_bad_line(tmp_path):
    text = '{"a": 1, "b": 2}\r\n\r\n{"b": 4, "a": 3}\r\n'
    (path := tmp_path / "export").write_text(text, "utf-8-sig")
    same(whole(path, signature((2,), labels="unused"))[0].x[0], [[1, 2], [3, 4]])
    path.write_text(text + '{"a": 5,')
    with pytest.raises(GradscopeError, match="line 4 "):
        whole(path)
    path.write_text('{"rate": 0.1}\n')
    assert not is_data(path)
