"""Gradients that are None, and gradients that are zero."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from tests.analysis.doctor.support import (
    ROWS,
    alarms,
    constant,
    data,
    dense,
    facts,
    findings,
    head,
    only,
    stack,
    wired,
)
from tests.building import classes, ids


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (ops.stop_gradient, "stop_gradient"),
        (lambda x: ops.one_hot(ops.argmax(x, -1), 16), "argmax"),
        (ops.round, "rounding"),
        (lambda x: ops.cast(ops.cast(3 * x, "int32"), "float32"), "a cast to integers"),
    ],
)
def test_a_cut_is_named(function, reason):
    model = stack(lambda: [dense("a"), layers.Lambda(function, name="cut"), head()])
    finding = only(findings(model, data()), "no-gradient")
    assert facts(finding) == ("error", "a", [])
    assert f"cut by {reason} in cut" in finding["message"]


def test_unused_and_frozen_layers():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.base, self.spare, self.top = dense("a", trainable=False), dense("b"), head()

        def call(self, x):
            self.spare(x)
            return self.top(self.base(x))

    model = Model()
    model(data()[0])
    model.compile(loss="sparse_categorical_crossentropy")
    unused, frozen = findings(model, data())
    assert facts(unused) == ("warning", "spare", []) and "unused" in unused["message"]
    assert facts(frozen) == ("note", "base", []) and "frozen" in frozen["message"]
    model.trainable = False
    assert facts(only(findings(model, data()), "no-gradient")) == ("error", "base, spare, top", [])


@pytest.mark.parametrize(
    ("middle", "severity", "where", "reason"),
    [
        (
            lambda: dense("b", bias_initializer=constant(-50)),
            "warning",
            "a, b, head.kernel",
            "b are dead",
        ),
        (
            lambda: dense("b", "tanh", bias_initializer=constant(50)),
            "warning",
            "a, b",
            "b is saturated",
        ),
        (
            lambda: dense("b", kernel_initializer="zeros"),
            "error",
            "a, b, head.kernel",
            "b.kernel is all zero",
        ),
        (
            lambda: layers.Lambda(lambda x: ops.clip(x, 50, 60), name="b"),
            "warning",
            "a",
            "clipping in b",
        ),
        (lambda: layers.Lambda(ops.sign, name="b"), "warning", "a", "Sign in b"),
    ],
)
def test_the_reason_for_a_zero(middle, severity, where, reason):
    finding = only(findings(stack(lambda: [dense("a"), middle(), head()]), data()), "zero-gradient")
    assert facts(finding) == (severity, where, []) and reason in finding["message"]


def test_a_zero_layer_that_will_train_is_only_a_note():
    model = stack(lambda: [dense("a"), dense("head", "softmax", 3, kernel_initializer="zeros")])
    (finding,) = findings(model, data())
    assert facts(finding) == ("note", "a", []) and "head.kernel is all zero" in finding["message"]


def test_an_input_of_zeros():
    x, y = data()
    model = stack(lambda: [dense("a", "tanh", bias_initializer="ones"), head()])
    finding = only(findings(model, (0 * x, y)), "zero-gradient")
    assert finding["where"] == "a.kernel" and "input 'x' is all zero" in finding["message"]


def test_zero_sample_weights():
    model, weights = stack(lambda: [dense("a"), head()]), np.ones(ROWS, "float32")
    weights[[2, 30]] = 0
    assert facts(only(findings(model, (*data(), weights)), "zero-gradient")) == (
        "note",
        "sample weights",
        [2, 30],
    )
    finding = only(findings(model, (*data(), 0 * weights)), "zero-gradient")
    assert facts(finding) == ("error", "a, head", list(range(ROWS)))
    assert "sample weights" in finding["message"]


def test_a_mask_that_keeps_nothing():
    model = stack(
        lambda: [
            layers.Embedding(12, 4, mask_zero=True, name="table"),
            layers.GRU(4, name="gru"),
            head(),
        ],
        shape=(6,),
        dtype="int32",
    )
    finding = only(findings(model, (0 * ids(6, rows=8), classes(rows=8))), "zero-gradient")
    assert facts(finding) == ("warning", "table, gru, head.kernel", [])
    assert "masked in gru" in finding["message"]


def test_rows_that_are_all_padding():
    x = ids(6, rows=8)
    x[5] = 0
    model = stack(
        lambda: [layers.Embedding(12, 4, mask_zero=True), head()], shape=(6,), dtype="int32"
    )
    (finding,) = findings(model, (x, x % 3))
    assert facts(finding) == ("note", "the loss", [5]) and "masked" in finding["message"]


def test_clipping_in_the_loss_silences_confident_mistakes():
    x, _ = data()
    x[[4, 9], 0] = 20
    first = dense("a", "sigmoid", 1, kernel_initializer=constant([[1]] + [[0]] * 7))
    model = wired(lambda x: first(x) * 1.0, "binary_crossentropy")  # the product hides the logits
    (finding,) = alarms(findings(model, (x, np.zeros(ROWS))))
    assert facts(finding) == ("warning", "the loss", [4, 9])
    assert "clipping in the loss" in finding["message"]
