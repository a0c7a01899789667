import re

import numpy as np
import pytest

from gradscope.base import progress
from gradscope.store import Writer
from gradscope.views.results import print_result
from tests.views import results


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def print_and_read(result, **options):
        print_result(result, **options)
        return capsys.readouterr().out

    return print_and_read


def row(text, name):
    [line] = [line for line in text.splitlines() if line.startswith(name)]
    return re.split(r"\s{2,}", line.strip())


def test_summary(printed, tmp_path):
    attrs = {"dense1.kernel": {"norm": 0.012345, "method": "vectorized", "note": "Tied."}}
    text = printed(results.per_example(tmp_path / "r.h5", attrs=attrs))
    assert text.startswith(
        "Per-example gradients of model.keras on data.npz\n3 examples, objective: loss, mean 0.1\n"
    )
    expected = ["dense1.kernel", "256×120", "3×256×120", "0.0123", "369 kB", "vectorized", "[1]"]
    assert row(text, "dense1.kernel") == expected
    assert row(text, "base.bias") == ["base.bias", "7", "none", "[2]"]
    for line in ("[1] Tied.", "[2] No gradient: its layer is frozen.", "Warning: The pixels"):
        assert line in text
    assert "Also holds: examples/*, norms/*" in text and "SNR" not in text


def test_signal_to_noise_and_layers(printed):
    for command, heading in [("aggregate", "weight"), ("intermediate", "layer")]:
        with Writer(None, rows=0, attrs={"command": command}) as writer:
            writer.put((command, "scale"), np.float32(1))
            writer.describe((command, "scale"), norm=float("nan"), snr=2.5)
            text = printed(writer.commit())
        assert row(text, heading) == [heading, "gradient", "norm", "SNR", "size"]
        assert row(text, "scale") == ["scale", "scalar", "nan", "2.5", "4 B"]


def test_hundreds_of_weights_keep_what_stands_out(printed):
    weights = {f"block{i}.kernel": (2,) for i in range(300)}
    attrs = {
        "block100.kernel": {"norm": 1e9},
        "block150.kernel": {"norm": float("nan")},
        "block200.kernel": {"method": "loop"},
        "block250.kernel": {"norm": 0.0},
    }
    result = results.per_example(None, weights, attrs=attrs)
    text = printed(result)
    assert len(text.splitlines()) < 55
    assert all(name in text for name in [*attrs, "block0.", "block299.", "base.bias"])
    assert text.count(".kernel") + sum(map(int, re.findall(r"… (\d+) more", text))) == 300
    assert printed(result, full=True).count(".kernel") == 300


def test_long_names_are_broken_never_cut(printed):
    name = "backbone.transformer_layer_11.self_attention_layer.query_dense.kernel"
    text = printed(results.per_example(None, {name: (768, 12, 64)}))
    assert max(map(len, text.splitlines())) <= 80
    assert name in "".join(line.split()[0] for line in text.splitlines() if line.strip())
    assert "3×768×12×64" in text


def test_names_stay_text(printed):
    name = "[red]層:smile:\x1b[2J"
    text = printed(results.per_example(None, {name: (1,)}, attrs={name: {"note": "[/x]\x07"}}))
    assert r"[red]層:smile:\x1b[2J" in text and r"[/x]\x07" in text
    assert "\x1b" not in text


def test_shapes(printed):
    text = printed(results.shapes())
    assert row(text, "embed")[1:] == ["2000×50", "IndexedSlices", "1200×50", "431 of 2000", "[1]"]
    assert row(text, "spare") == ["spare.bias", "3", "None", "[2]"]
    assert "Two." in text and "[2] it is never used" in text
    assert "8 examples would take 3.2 MB, or 64 B with --store norms." in " ".join(text.split())


def test_progress_in_a_log(capsys, monkeypatch):
    with progress.Progress() as bar:
        bar.note("Using [b].")
        bar.start(1000, 2_500_000, 200)
        bar.advance(100)
        monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
        bar.advance(100)
    assert capsys.readouterr() == (
        "",
        "Using [b].\n"
        "Computing 1,000 examples; the result will take about 2.5 MB; resuming after 200.\n"
        "400 of 1,000 done.\n",
    )
