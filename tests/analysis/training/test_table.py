import numpy as np
import pytest

from gradscope.store import Writer
from gradscope.views.kinds.history import change, sparkline
from gradscope.views.results import print_result


def printed(capsys, monkeypatch, norms, full=False):
    monkeypatch.setenv("COLUMNS", "80")
    overall = np.nansum(list(norms.values()), axis=0)
    writer = Writer(None, rows=len(overall), attrs={"command": "history"})
    writer.put(("history", "step"), np.arange(len(overall)) * 100)
    writer.put(("history", "global_norm"), overall)
    for name, values in norms.items():
        writer.put(("history", "norm", name), np.array(values))
        writer.put(("history", "mean_abs", name), np.array(values) / 10)
    writer.missing(("history", "norm", "base.kernel"), "frozen")
    print_result(writer.commit(), full)
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    return {line.split()[0]: line.split()[1:] for line in lines if line.strip()}


def test_a_row_has_first_peak_last_change_and_trend(capsys, monkeypatch):
    norms = {"[red]a/b": [1, 0.1, 0.01], "thawed": [np.nan, 2, 3]}
    rows = printed(capsys, monkeypatch, norms)
    assert rows["[red]a/b"] == ["1", "1", "0.01", "×0.01", "▇▄▁", "0.001"]
    assert rows["thawed"] == ["2", "3", "+50%", "▂▆", "0.3"]
    assert "base.kernel:" in rows["No"]


def test_a_long_table_keeps_what_stands_out(capsys, monkeypatch):
    norms = {f"w{i}": [1.0, 1.0] for i in range(300)} | {"w99": [1, 1e-9], "w150": [1, np.inf]}
    rows = printed(capsys, monkeypatch, norms)
    assert {"w0", "w99", "w150", "w299"} <= set(rows) and len(rows) < 45
    assert set(norms) <= set(printed(capsys, monkeypatch, norms, full=True))


@pytest.mark.parametrize(
    ("values", "bars"),
    [
        ([1, 1.01, 1.02], "▄▄▄"),
        ([0, 0], "▁▁"),
        ([1, 100, 0], "▁▇▁"),
        ([1, np.inf, np.nan], "▄!!"),
        ([-1, -2, -3], "▇▄▁"),
        ([1] * 50 + [100] + [1] * 49, "▁▁▇▁"),
    ],
)
def test_sparklines(values, bars):
    assert "".join(sparkline(np.array(values, float), 4)) == bars


@pytest.mark.parametrize(
    ("first", "last", "text"),
    [(2, 1, "-50%"), (1, 1.012, "+1.2%"), (1, 250, "×250"), (1, 0, "-100%"), (0, 1, "")],
)
def test_changes(first, last, text):
    assert change(first, last) == text
