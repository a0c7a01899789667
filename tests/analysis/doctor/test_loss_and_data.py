import keras
import numpy as np
import pytest
from keras import layers

from tests.analysis.doctor.support import (
    ROWS,
    SPARSE,
    alarms,
    data,
    dense,
    facts,
    findings,
    head,
    only,
    stack,
)
from tests.building import classes

LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::SyntaxWarning")
@pytest.mark.parametrize(
    ("top", "loss", "severity", "where", "words"),
    [
        (
            lambda: [head(), layers.Softmax(name="again")],
            SPARSE,
            "error",
            "again",
            "twice: in head",
        ),
        (lambda: [head()], LOGITS, "warning", "head", "from_logits=True"),
        (lambda: [dense("b", None, 3)], SPARSE, "error", "b", "from_logits=False"),
        (lambda: [dense("b", "softmax", 1)], "binary_crossentropy", "error", "b", "over one unit"),
        (lambda: [dense("b", "sigmoid", 3)], SPARSE, "note", "b", "as if for a softmax"),
    ],
)
def test_loss_mismatch(top, loss, severity, where, words):
    model = stack(lambda: [dense("a"), *top()], loss)
    finding = only(findings(model, (data()[0], classes(2, ROWS))), "loss-mismatch")
    assert facts(finding) == (severity, where, []) and words in finding["message"]


def test_a_reshape_hides_the_logits_so_softmax_is_applied_twice():
    model = stack(lambda: [head(), layers.Reshape((1, 3))], LOGITS)
    x, y = data()
    finding = only(findings(model, (x, y[:, None])), "loss-mismatch")
    assert facts(finding) == ("error", "head", []) and "twice" in finding["message"]


def test_pixels_unscaled_scaled_and_scaled_twice():
    pixels = (
        np.random.default_rng(0).integers(0, 256, (8, 6, 6, 1)).astype("uint8"),
        classes(rows=8),
    )
    plain = stack(lambda: [layers.Flatten(), head()], shape=(6, 6, 1))
    finding = only(findings(plain, pixels), "unscaled-input")
    assert facts(finding) == ("warning", "x", []) and "--scale 1/255" in finding["advice"]
    assert not alarms(findings(plain, pixels, scale="1/255"))

    rescaling = stack(
        lambda: [layers.Rescaling(1 / 255), layers.Flatten(), head()], shape=(6, 6, 1)
    )
    assert not alarms(findings(rescaling, pixels))
    assert "twice" in only(findings(rescaling, pixels, scale="1/255"), "unscaled-input")["message"]


def test_a_large_feature_is_named():
    x, y = data()
    x[:, 5] *= 5000
    finding = only(findings(stack(lambda: [dense("a"), head()]), (x, y)), "unscaled-input")
    assert facts(finding) == ("warning", "x", []) and "column 5" in finding["message"]


def test_outliers_are_named_largest_first_and_raise_no_other_alarm():
    x, _ = data()
    y = x[:, :1].copy()
    x[7] *= 100
    x[50] *= 1e5
    y[21] = -999
    found = findings(
        stack(lambda: [dense("a"), dense("out", None, 1)], "mse"), (x, y), batch_size=9
    )
    assert [(f["code"], f["examples"]) for f in alarms(found)] == [
        ("outlier-examples", [50, 7]),
        ("outlier-examples", [21]),
    ]
    assert "Their inputs" in found[0]["message"] and "Their labels" in found[1]["message"]
