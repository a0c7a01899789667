"""A table gives the same rows however it was saved, or an error that names the line."""

import bz2
import csv
import gzip
import lzma

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradscope.base.errors import GradscopeError
from gradscope.data import Input, Output, Signature, is_data
from gradscope.data.formats import records
from tests.data.support import bound, same, signature, whole

CLEAN = "length,width,mass,kind\n5.1,-3.25,1250.5,oak\n4.9,0.125,980,élm\n6,2.9,4300.75,ash\n"
VALUES = np.array([[5.1, -3.25, 1250.5], [4.9, 0.125, 980], [6, 2.9, 4300.75]], np.float32)
LINES = CLEAN.splitlines(keepends=True)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
THREE = signature((3,))


def read(folder, text, sig=THREE, **options):
    path = folder / "table.csv"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return whole(path, sig, **({"y": ("kind",)} | options))


def indexed(head):
    return head + "".join(f"{i},{line}" for i, line in enumerate(LINES[1:]))


VARIANTS = {
    "clean": (CLEAN, "sorted order"),
    "bom": (CLEAN.encode("utf-8-sig"), ""),
    "crlf": (CLEAN.replace("\n", "\r\n"), ""),
    "cr": (CLEAN.replace("\n", "\r"), ""),
    "no last newline": (CLEAN.rstrip(), ""),
    "utf-16 with no mark": (CLEAN.encode("utf-16-be"), "UTF-16-BE"),
    "utf-32": (CLEAN.encode("utf-32"), "UTF-32"),
    "utf-16 tabs": (CLEAN.replace(",", "\t").encode("utf-16"), "UTF-16"),
    "decomposed accent": (CLEAN.replace("é", "e\u0301"), ""),
    "semicolons": (GERMAN, "decimal marks"),
    "thousands": (GERMAN.replace("1250", "1.250").replace("4300", "4\xa0300"), "semicolons"),
    "quoted thousands": (CLEAN.replace("1250.5", '"1,250.5"'), ""),
    "excel hint": ("sep=;\n" + GERMAN, "semicolons"),
    "title": ("Trees, measured\n\n" + CLEAN, "title"),
    "padded title": ("Trees;;;\nExported;2024;;\n;;;\n" + GERMAN, "2 line(s) of title"),
    "empty rows": (CLEAN.replace("oak\n", "oak\n\n,,,\n") + '"","","",""\n', "3 empty"),
    "capitals and spaces": (CLEAN.replace("kind", "KIND").replace(",", " , "), ""),
    "closing separator": (CLEAN.replace("\n", ",\n"), "left out"),
    "pandas index": (indexed("," + LINES[0]), "index"),
    "pandas index saved twice": (indexed("Unnamed: 0," + LINES[0]), "index"),
    "row names from R": (indexed(LINES[0]), "index"),
    "windows-1252": (CLEAN.encode("cp1252"), "CP1252"),
    "gzip": (gzip.compress(CLEAN.encode("utf-16")), "UTF-16"),
    "bzip2": (bz2.compress(CLEAN.encode(), 1), ""),
    "xz": (lzma.compress(CLEAN.encode()), ""),
    "prices": (CLEAN.replace("1250.5", '"$1,250.50"').replace("-3", "-$3"), ""),
    "debts": (CLEAN.replace("-3.25", "($3.25)").replace("980", "CA$980"), ""),
    "a title that starts like a price": ("$OAK up 5%\n" + CLEAN, "title"),
    "euros and percents": (GERMAN.replace("980", "980 €").replace("4,9", "4,9%"), ""),
    "units": (CLEAN.replace("kind\n", "kind\ncm,-,[kg],\n"), "units"),
    "no units": (CLEAN.replace("kind\n", "kind\n-,-,-,\n"), "units"),
    "groups above the names": ("size,size,weight,tree\n" + CLEAN, "title"),
    "footer": (CLEAN + "\nSource: a survey, 2021\nAll rights reserved\n", "2 line(s) of notes"),
    "padded footer": (GERMAN + "Measured in May;;;\n", "1 line(s) of notes"),
    "code fence": (f"```csv\n{CLEAN}```\n", "notes"),
    "totals": (CLEAN + "Total,-0.225,6531.25,\n", "totals"),
    "id column": (indexed("Id," + LINES[0]), "'Id'"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_equal_the_clean_table(tmp_path, name):
    text, note = VARIANTS[name]
    batch, data = read(tmp_path, text)
    same(batch.x[0], VALUES)
    assert batch.y[0].tolist() == [1, 2, 0]
    assert data.class_names == ("ash", "oak", "élm")
    assert data.fields[0][0].columns == ("length", "width", "mass")
    assert note in "\n".join(data.notes) and not data.warnings
    if "notes" not in note:  # without its name, a file must look regular
        assert is_data((tmp_path / "table.csv").rename(tmp_path / "export.txt"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.125", "#DIV/0!"), r"row 1 .*line 3.*'#DIV/0!' in column 'width'"),
        (CLEAN.replace("5.1", "5.1x"), r"row 0 .*'5.1x'"),
        (CLEAN.replace("980", "9_80"), "'9_80'"),
        (CLEAN.replace("980", '"9,8"'), "decimal mark"),
        ("a;b;c;kind\n1,250;2;3;0\n2,500;2;3;1\n", "could be 1250 or 1.25"),
        ("a;b;c;kind\n1.250;2;3;0\n2.500;2;3;1\n", "could be 1.25 or 1250"),
        ("a,b,c,kind\n1.250 €,2,3,0\n2.500 €,2,3,1\n", "could be 1.25 or 1250"),
        (CLEAN.replace("5.1,-3.25,1250.5", "unknown,missing,Error"), "row 0 .*'unknown'"),
        (CLEAN[:-10], "line 4 .*\n.* truncated"),
        (CLEAN + "See below\n" + LINES[1], "line 5 .* more or fewer cells"),
        ("n,a,b,c,kind\n" + "p,1,2,3,0\n" * 3 + "q", "line 5 .*\n.* truncated"),
        (gzip.compress(CLEAN.encode())[:-12], "truncated"),
        (CLEAN + '1,2,3,"oak\n', "line 5 .* never closed"),
        (CLEAN + "1,2,3,oak,4\n" + LINES[1] * 3, "line 5 .* more or fewer cells"),
        (CLEAN + "1,2\x005,3,oak\n".rjust(5000, "\n"), "zero bytes"),
        (CLEAN + "1,2,3,\n", "row 3 .* no label"),
        (CLEAN + "1,2,3,Oak\n", "names 4 classes, but the model has 3"),
        (CLEAN.replace("width", "kind"), "several columns"),
        (CLEAN.replace("kind", "tree"), "no column 'kind'.\n.*length, width, mass, tree"),
        (indexed("age," + LINES[0]), "takes 3 .* has 4"),
        (LINES[0], "no rows"),
        ("\n \n", "empty"),
    ],
)
def test_unclear_tables_name_the_cause(tmp_path, text, message):
    with pytest.raises(GradscopeError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("separator", [",", " ", "\t"])
@pytest.mark.parametrize("header", ["", "a b c"])
def test_numpy_savetxt_loses_no_row(tmp_path, separator, header):
    path = tmp_path / "t.txt"
    np.savetxt(path, VALUES, delimiter=separator, header=header.replace(" ", separator))
    same(whole(path, signature((3,), labels="unused"))[0].x[0], VALUES)


def test_one_column_of_decimal_commas(tmp_path):
    batch, _ = read(tmp_path, "size\n1,5\n2,25\n", signature((1,), labels="unused"), y=())
    same(batch.x[0], [[1.5], [2.25]])


def test_class_numbers_do_not_depend_on_the_slice(tmp_path):
    batch, _ = read(tmp_path, CLEAN, signature((3,), loss="categorical"), slice="0:1")
    same(batch.y[0], [[0, 1, 0]])


def test_missing_values_warn(tmp_path):
    batch, data = read(tmp_path, CLEAN.replace("2.9", "NA"))
    assert np.isnan(batch.x[0][2, 1]) and "row 2" in data.warnings[0]


def test_a_slice_reads_no_further_than_it_needs(tmp_path):
    text = "a,b,c,kind\n" + "1,2,3,0\n" * 20 + "broken\n"
    assert len(read(tmp_path, text, slice="0:20")[0]) == 20


def test_columns_for_several_inputs_and_a_picture(tmp_path):
    text = 'p0,p1,p2,p3,note,label,sample_weight\n1,2,3,4,"a, ""b""\nc",1,0.5\n5,6,7,8,d,0,2\n'
    inputs = (Input("image", (2, 2, 1), "float32"), Input("words", (), "string"))
    sig = Signature(inputs, (Output("out", (1,), "binary"),))
    batch, _ = read(tmp_path, text, sig, x=("words=note", "image=p*"), y=())
    same(batch.x[0], np.arange(1, 9).reshape(2, 2, 2, 1))
    assert batch.x[1].tolist() == ['a, "b"\nc', "d"]
    same(batch.y[0], [[1], [0]])
    same(batch.sample_weight[0], [0.5, 2])


@settings(max_examples=100)
@given(
    rows=st.lists(st.tuples(*[st.floats(-1e6, 1e6, width=32)] * 3), min_size=1, max_size=8),
    remark=st.text(' ab,;"\n\té', max_size=6),
    separator=st.sampled_from(",;\t"),
    mark=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_written_tables_read_back(
    tmp_path_factory, rows, remark, separator, mark, quoting, encoding
):
    path, rows = tmp_path_factory.mktemp("table") / "t.csv", [*rows, (0.5, 0.5, 0.5)]
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting)
        writer.writerow(["a", "b", "remark", "c", "y"])
        for i, row in enumerate(rows):
            a, b, c = (repr(value).replace(".", mark) for value in row)
            writer.writerow([a, b, f"r{remark}", c, i % 3])
    batch, _ = whole(path, THREE)
    same(batch.x[0], np.array(rows, np.float32))
    same(batch.y[0], np.arange(len(rows)) % 3)


@pytest.mark.parametrize("encoding", ["klingon", "hex", "utf-16"])
def test_an_encoding_that_cannot_be_is_named(tmp_path, encoding):
    with pytest.raises(GradscopeError, match="--encoding"):
        read(tmp_path, CLEAN, encoding=encoding)


def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path):
    text = "a,b,c,kind\n" + "".join(f"1.062,2,3,{name}\n" for name in "✓É→" * 100)
    assert read(tmp_path, text)[1].class_names == ("É", "→", "✓")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_any_rows_can_be_read_across_blocks(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(records, "BLOCK", 40)
    notes = [f'5" nail {n}' if n % 3 else "é,\n\n" * n + "end" for n in range(30)]
    cells = [note if n % 3 else f'"{note}"' for n, note in enumerate(notes)]
    path = tmp_path / "t.csv"
    path.write_text("note,y\n" + "".join(f"{c},{n % 3}\n\n" for n, c in enumerate(cells)), encoding)
    data = bound(path, signature((), "string"), slice="1::2")
    for start in (11, 0, 7):
        assert data.read(start, start + 4).x[0].tolist() == notes[1::2][start : start + 4]
    data.close()


def test_parquet_gives_the_rows_of_the_table(tmp_path):
    frame = pd.DataFrame(VALUES, ["p", "q", "r"], ["length", "width", "mass"])
    path = tmp_path / "trees.bin"
    frame.assign(kind=pd.Categorical(["oak", "élm", "ash"])).to_parquet(path, row_group_size=2)
    batch, data = whole(path, THREE, y=("kind",), slice="1:")
    same(batch.x[0], VALUES[1:])
    assert batch.y[0].tolist() == [2, 0] and data.fields[0][0].columns == (
        "length",
        "width",
        "mass",
    )
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(GradscopeError, match="truncated or damaged"):
        whole(path, THREE)
