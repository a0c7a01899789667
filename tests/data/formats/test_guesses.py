"""What a table does not settle is refused, and what it does settle opens."""

import numpy as np
import pandas as pd
import pytest

from gradscope.base.errors import Doubt, GradscopeError
from gradscope.data.lists import read_list
from tests.data.support import same, signature, whole

RANDOM = np.random.default_rng(0)
REAL = RANDOM.normal(4, 1, (12, 4)).round(2)
WHOLE = RANDOM.integers(20, 90, (12, 4))
COUNT = np.arange(1, 13)
TICKETS = RANDOM.permutation(900_000)[:12] + 100_000
NAMES = [f"shop {letter}" for letter in "abcdefghijkl"]


def model(size, labels="required"):
    return signature((size,), out=(1,), loss="elementwise", labels=labels)


@pytest.fixture
def read(tmp_path):
    def call(table, sig, **options):
        path = tmp_path / "t.csv"
        text = table.to_csv(index=False) if isinstance(table, pd.DataFrame) else table
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return whole(path, sig, **options)[0]

    return call


def lines(*rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("first", "body", "is_header"),
    [
        (range(4), REAL, True),
        (range(2), REAL[:, :2], True),
        (range(4), WHOLE, True),
        ([400.5, 410.5, 420.5, 430.5], REAL, True),
        ([2019, 2020, 2021], WHOLE[:, :3], True),
        ([400.5, 410.5, 420.5, "fat"], REAL, True),
        (range(4), WHOLE % 5, None),
        ([30, 40, 50, 60], WHOLE, None),
        ([2019, 2020, 2021], WHOLE[:, :3] * 50, None),
        ([1990, 2004], [[1961, 1999], [1975, 2011], [2001, 2002]], False),
        ([7157, 672, 1956, 4609], REAL, None),
        ([0], REAL[:, :1], None),
        (REAL[0], REAL[1:], False),
        (WHOLE[0], WHOLE[1:], False),
        ([0, 0, 0, 0], REAL, False),
        ([0, 1], WHOLE[:, :2] % 2, False),
        (range(4), np.arange(4, 40).reshape(-1, 4), False),
        ([1, 2, 3], [[2, 3, 4], [3, 4, 5], [4, 5, 6]], False),
    ],
)
def test_a_first_row_of_numbers(read, first, body, is_header):
    text, sig = lines(first, *body), model(len(first), "unused")
    if is_header is None:
        with pytest.raises(Doubt, match="--header or --no-header"):
            read(text, sig)
    else:
        assert len(read(text, sig)) == len(body) + (not is_header)
    same(read(text, sig, header=True).x[0], np.float32(body))
    if "fat" not in first:
        same(read(text, sig, header=False).x[0], np.float32([first, *body]))


def test_text_alone_does_not_lose_its_first_row(read):
    text, sig = "fine,good\nawful,bad\nlovely,good\n", signature((), "string", out=(2,))
    with pytest.raises(Doubt, match="--no-header"):
        read(text, sig, y=("1",))
    assert read(text, sig, y=("1",), header=False).x[0].tolist() == ["fine", "awful", "lovely"]


def test_rows_of_a_double_spaced_file_are_no_footer(read):
    text = "text,label\r\r\n" + "fine film,good\r\r\n" * 3 + "not yet rated,\r\r\n"
    assert len(read(text, signature((), "string", labels="unused"))) == 4


def test_a_sparse_first_row_is_no_title(read):
    assert len(read("a,,,3\nb,1,2,3\nc,4,2,7\n", model(3, "unused"))) == 3


@pytest.mark.parametrize("values", [REAL, WHOLE, REAL - 4])
@pytest.mark.parametrize("title", ["Total", "Yhteensä", "", None])
def test_a_row_of_sums_is_left_out(read, values, title):
    frame = pd.DataFrame([*values, values.sum(0).round(2)], columns=[*"abcy"])
    if title is not None:
        frame.insert(0, "shop", [*NAMES, title])
    for batch in (read(frame, model(3)), whole(frame, model(3), slice="0:99")[0]):
        same(batch.x[0], np.float32(values[:, :3]))


def test_a_row_of_means_under_the_totals_goes_too(read):
    rows = [*REAL, REAL.mean(0), REAL.sum(0)]
    frame = pd.DataFrame(rows, [*NAMES, "Mean", "Sum"], [*"abcy"])
    assert len(whole(frame, model(3))[0]) == len(read(frame.to_csv(), model(3))) == 12


def test_a_slice_settles_a_doubtful_last_row(read):
    frame = pd.DataFrame([*REAL, REAL.mean(0)], [*NAMES, "Average"], [*"abcy"]).to_csv()
    with pytest.raises(Doubt, match=r"--slice 0:12.*--slice 0:13"):
        read(frame, model(3))
    assert [len(read(frame, model(3), slice=s)) for s in ("0:12", "0:13")] == [12, 13]


def test_a_total_is_found_above_other_summaries(read):
    def table(*titles):
        rows = [*REAL, REAL.sum(0), REAL.min(0), REAL.max(0)]
        return pd.DataFrame(rows, [*NAMES, *titles], [*"abcy"]).to_csv()

    assert len(read(table("Total", "Min", "Max"), model(3))) == 12
    with pytest.raises(Doubt, match="--slice 0:12"):
        read(table("Yhteensä", "Pienin", "Suurin"), model(3))
    people = pd.DataFrame(REAL, [*NAMES[1:], "Max"], [*"abcy"])
    assert len(read(people.to_csv(), model(3))) == 12


@pytest.mark.parametrize(("row", "summed"), [(0, REAL), (5, REAL[:5])])
def test_a_total_among_the_rows_is_refused(read, row, summed):
    def table(values):
        titles = [*NAMES[:row], "Total", *NAMES[row:]]
        return pd.DataFrame(np.insert(REAL, row, values, 0), titles, [*"abcy"]).to_csv()

    with pytest.raises(Doubt, match=rf"row {row} .* sums(.|\n)*--slice"):
        read(table(summed.sum(0)), model(3))
    assert len(read(table(summed.sum(0)), model(3), slice="1:")) == 12
    assert len(read(table(REAL[0] + 1), model(3))) == 13  # an oil company


def test_a_mark_for_a_missing_label_is_no_class(read):
    def table(*names):
        return lines("ay", *((0.5, name) for name in names))

    for gap in ("NA", "?"):
        with pytest.raises(Doubt, match=r"missing label(.|\n)*--classes"):
            read(table("ash", gap, "oak"), signature((1,)))
        stated = read(table("ash", gap, "oak"), signature((1,)), classes=["ash", "oak", gap])
        same(stated.y[0], [0, 2, 1])
    same(read(table("EU", "NA", "AS"), signature((1,))).y[0], [1, 2, 0])


def test_ordinary_tables_keep_every_row(read):
    random = np.random.default_rng(1)
    tables = [[[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]], [[1, 2, 3], [2, 4, 6], [3, 6, 9]]]
    for rows in (3, 5, 10, 40) * 5:
        tables += [random.normal(size=(rows, 3)), random.integers(-2, 3, (rows, 3))]
        tables += [random.lognormal(0, 2, (rows, 3)).round(2)]
    for table in tables:
        assert len(read(lines("aby", *table), model(2))) == len(table)
    ratings = pd.DataFrame({"rating": ["average", "good"] * 3 + ["average"], "a": 1.5, "y": 2})
    assert len(read(ratings, model(1))) == 7


@pytest.mark.parametrize(
    ("columns", "refused"),
    [
        ({"id": WHOLE[:, 0] % 3}, True),
        ({"PassengerId": TICKETS}, True),
        ({"n": COUNT, "sex": [*"mf"] * 6}, True),
        ({"ticket": TICKETS, "sex": [*"mf"] * 6}, True),
        ({"ticket": TICKETS, "fare": [f"{n} kr" for n in REAL[:, 1]]}, True),
        ({"ticket": TICKETS, "fare": np.nan, "note": NAMES}, True),
        ({"customer": COUNT}, True),
        ({"day sold": [f"2024-05-{n:02}" for n in COUNT], "n": COUNT - 1}, True),
        ({"seat": np.roll(COUNT, 5), "sex": [*"mf"] * 6}, True),
        ({"id_cliente": TICKETS}, True),
        ({"ward_id": COUNT % 4, "dose": [f"{n} mg" for n in REAL[:, 1]]}, True),
        ({"month": COUNT}, False),
        ({"x1": COUNT}, False),
        ({"year": COUNT + 1990}, False),
        ({"user_id": COUNT % 4}, False),
        ({"town": NAMES, "people": TICKETS}, False),
        ({"region": [*"ns"] * 6, "people": TICKETS}, False),
    ],
)
def test_an_id_does_not_fill_in_for_a_feature(read, columns, refused):
    frame = pd.DataFrame(columns | {"a": REAL[:, 0], "y": 1.5})
    [name] = frame.drop(columns=["a", "y"]).dropna(axis=1).select_dtypes("number")
    for run in (read, lambda *given, **options: whole(*given, **options)[0]):
        if refused:
            with pytest.raises(GradscopeError, match="--x"):
                run(frame, model(2))
        batch = run(frame, model(2), x=(name, "a") if refused else ())
        same(batch.x[0], frame[[name, "a"]].to_numpy("float32"))


def test_a_counter_named_like_an_id_gives_way_to_a_price(read):
    frame = pd.DataFrame({"OrderID": COUNT, "a": 0.5, "b": [f"${n}" for n in REAL[:, 0]], "y": 1})
    for batch in (read(frame, model(2)), whole(frame, model(2))[0]):
        same(batch.x[0][:, 1], np.float32(REAL[:, 0]))


@pytest.mark.parametrize(
    ("names", "size", "inputs"),
    [
        ("x y z heat", 3, None),
        ("heat x y", 2, None),
        ("x y", 1, "x"),
        ("x w y", 2, "x w"),
        ("x1 x2 y", 2, "x1 x2"),
        ("x y label", 2, "x y"),
    ],
)
def test_y_may_be_a_coordinate(read, names, size, inputs):
    frame = pd.DataFrame(dict(zip(names.split(), REAL.T, strict=False)))
    if inputs is None:
        with pytest.raises(Doubt, match=r"coordinate(.|\n)*--y"):
            read(frame, model(size))
        same(read(frame, model(size), y=("heat",)).y[0], frame[["heat"]].to_numpy("float32"))
    else:
        same(read(frame, model(size)).x[0], frame[inputs.split()].to_numpy("float32"))


def test_values_or_the_model_can_settle_y(read):
    frame = pd.DataFrame(REAL[:, :3], columns=[*"xyz"])
    same(read(frame, model(3, "unused")).x[0], np.float32(REAL[:, :3]))
    same(read(frame.assign(y=COUNT % 3), signature((2,))).y[0], COUNT % 3)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [("cp1252", "ash élm öak"), ("shift_jis", "犬 猫 鳥"), ("cp1251", "дуб ясень ёлка")],
)
def test_an_encoding_is_asked_for_only_where_it_matters(read, tmp_path, encoding, names):
    # The first character that is not ASCII lies beyond the first block.
    names, filler = sorted(names.split()), "a" * 100_000
    rows = [[1, "a", filler, 0]] * 3 + [[1, name, name, 0] for name in names]
    text = lines(["n", "kind", "note", "y"], *rows).encode(encoding)
    classes, words = signature((1,), out=(4,)), signature((), "string")
    assert len(read(text, classes)) == 6
    for sig, options in ((classes, {"x": ("n",), "y": ("kind",)}), (words, {"x": ("note",)})):
        with pytest.raises(Doubt, match="--encoding"):
            read(text, sig, **options)
        with pytest.raises(GradscopeError, match=r"line \d\) is not valid utf-8"):
            read(text, sig, encoding="utf-8", **options)
        batch = read(text, sig, encoding=encoding, **options)
        assert batch.y[0][3:].tolist() == [1, 2, 3] or batch.x[0][3:].tolist() == names
    (path := tmp_path / "names.txt").write_text("\n".join(names), encoding)
    with pytest.raises(Doubt, match=r"names\.txt is not Unicode"):
        read_list(path)
    assert read_list(path, encoding) == tuple(names)
    path.write_text(" \r\n".join(names), "utf-8-sig")
    assert read_list(path, encoding) == tuple(names)
