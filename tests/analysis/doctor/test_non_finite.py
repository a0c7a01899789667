import keras
import numpy as np
import pytest
from keras import layers, ops

from tests.analysis.doctor.support import (
    ROWS,
    alarms,
    data,
    dense,
    facts,
    findings,
    head,
    only,
    stack,
)
from tests.building import ids


def test_data_is_named_by_its_row_numbers_in_the_file():
    x, y = data()
    x[11, 2], x[40, 0], x[3, 0] = np.nan, np.inf, np.nan
    found = findings(stack(lambda: [dense("a"), head()]), (x, y), slice="10:", batch_size=7)
    assert [facts(finding) for finding in alarms(found)] == [("error", "x", [11, 40])]
    assert "starts in the data" in only(found, "non-finite")["message"]


@pytest.mark.parametrize(
    ("function", "value", "words"),
    [
        (ops.log, -1, ["forward pass of odd", "logarithm"]),
        (ops.sqrt, 0, ["only in the backward pass", "square root", "at zero"]),
        (lambda x: ops.where(x > 0, ops.log(x), 0), 0, ["backward pass", "discarded"]),
    ],
)
def test_a_layer_is_named_with_its_operation(function, value, words):
    x, y = data()
    x = np.abs(x) + 0.1
    x[[5, 17], 3] = value
    model = stack(
        lambda: [
            dense("a", None, 8, kernel_initializer="identity"),
            layers.Lambda(function, name="odd"),
            head(),
        ]
    )
    finding = only(findings(model, (x, y)), "non-finite")
    assert facts(finding) == ("error", "odd", [5, 17])
    assert all(word in finding["message"] for word in words), finding


def test_the_loss_and_the_labels_are_told_apart():
    x, _ = data()
    y = np.ones((ROWS, 1), "float32")
    y[9], y[20] = -1, np.nan
    model = stack(lambda: [dense("out", None, 1)], lambda y, p: ops.square(p - ops.log(y)))
    labels, loss = findings(model, (x, y))
    assert labels["examples"] == [20] and "in the labels" in labels["message"]
    assert facts(loss) == ("error", "the loss", [9]) and "logarithm" in loss["message"]


def test_a_spoilt_weight_spoils_every_row():
    model = stack(lambda: [dense("a"), dense("b", "tanh"), head()])
    kernel = model.get_layer("b").kernel
    kernel.assign(np.where(np.eye(16), np.nan, kernel))
    (finding,) = findings(model, data())
    assert facts(finding) == ("error", "b.kernel", list(range(ROWS)))


def test_a_nan_is_followed_through_a_recurrent_layer():
    x = ids(6, size=10, rows=8)
    x[4, 1] = 11
    model = stack(
        lambda: [layers.Embedding(12, 4, name="table"), layers.LSTM(4), head()],
        shape=(6,),
        dtype="int32",
    )
    table = model.get_layer("table").embeddings
    table.assign(np.where(np.arange(12)[:, None] == 11, np.nan, table))
    finding = only(findings(model, (x, np.arange(8) % 3)), "non-finite")
    assert facts(finding) == ("error", "table.embeddings", [4])


def test_the_penalty():
    def norm(weight):
        return keras.ops.sqrt(ops.sum(ops.square(weight)))

    finding = only(
        findings(stack(lambda: [dense("a", bias_regularizer=norm), head()]), data()), "non-finite"
    )
    assert facts(finding) == ("error", "a.bias", []) and "penalty" in finding["message"]
