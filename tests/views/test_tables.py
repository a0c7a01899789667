import re

import numpy as np
import pytest

import gradscope
from gradscope.base import progress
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


def released(name):
    return gradscope.open(results.RELEASED / f"{name}.h5")


def test_summary(printed):
    with released("per-example") as result:
        text, loss = printed(result), np.mean(result["examples/loss"])
        norm = np.linalg.norm(result["conv.kernel"])
    assert text.startswith(
        "Per-example gradients of model.keras on data.npz\n"
        f"4 examples, objective: sparse_categorical_crossentropy, mean {loss:.4g}\n"
    )
    assert row(text, "conv.kernel")[1:] == ["3×3×1×2", "4×3×3×1×2", f"{norm:.3g}", "288 B", "rule"]
    assert row(text, "frozen.bias") == ["frozen.bias", "4", "none", "[1]"]
    assert "[1] No gradient: frozen" in text and "Note: The weight penalty" in text
    assert "Also holds: examples/*, norms/*" in text and "SNR" not in text


def test_signal_to_noise_and_layers(printed):
    with released("aggregate") as mean, released("intermediate") as layers:
        text = printed(mean) + printed(layers, full=True)
    assert row(text, "weight")[3:5] == ["norm", "SNR"]
    assert row(text, "head.bias")[3:5] == ["0.165", "0.199"]
    assert row(text, "layer") == ["layer", "output", "gradient", "norm", "size"]


def test_a_scalar_that_is_not_finite(printed):
    attrs = {"scale": {"norm": np.nan, "method": "vectorized", "note": "Tied."}}
    text = printed(results.per_example(None, {"scale": ()}, attrs=attrs))
    assert row(text, "scale") == ["scale", "scalar", "3", "nan", "12 B", "vectorized", "[1]"]
    for line in ("[1] Tied.", "[2] No gradient: its layer is frozen.", "Warning: The pixels"):
        assert line in text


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
    with released("shapes") as result:
        text, [sparse] = (
            printed(result),
            [e for e in result.records["shapes"] if "values_shape" in e],
        )
    assert row(text, "table")[1:] == ["9×2", "IndexedSlices", "12×2", "8 of 9", "[1]"]
    assert row(text, "frozen.bias") == ["frozen.bias", "4", "None", "[2]"]
    words = " ".join(text.split())
    assert f"[1] {' '.join(sparse['explanation'])} [2] frozen" in words
    assert "4 examples would take 848 B, or 80 B with --store norms." in words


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
