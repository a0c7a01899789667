"""Vanishing and exploding gradients, and dead and saturated units."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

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
)
from tests.building import classes, floats


def normal(deviation):
    return keras.initializers.RandomNormal(stddev=deviation)


def test_vanishing_is_measured_as_a_plain_tape_measures_it():
    model = stack(lambda: [*(dense(f"d{n}", "sigmoid") for n in range(10)), head()])
    x, y = data()
    finding = only(findings(model, (x, y)), "vanishing")

    ratios = []
    for row in range(0, ROWS, 8):
        with tf.GradientTape() as tape:
            loss = keras.losses.sparse_categorical_crossentropy(y[[row]], model(x[[row]]))
        # A bias's gradient is that at the layer's pre-activation.
        first, last = tape.gradient(loss, [model.layers[0].bias, model.layers[-1].bias])
        ratios.append(np.linalg.norm(first) / np.linalg.norm(last))
    stated = float(finding["message"].split("at d0 it is ")[1].split()[0])
    assert stated == pytest.approx(np.median(ratios), rel=0.5)
    assert finding["severity"] == "warning" and finding["names"][:2] == ["d0", "d1"]
    assert "d7" not in finding["names"]


def test_a_gradient_that_underflows_is_still_vanishing():
    small = {"activation": "tanh", "bias_initializer": "ones"}
    model = stack(
        lambda: [
            *(dense(f"d{n}", kernel_initializer=normal(1e-5), **small) for n in range(6)),
            head(),
        ]
    )
    found = findings(model, data())
    assert found[0]["code"] == "vanishing" and found[0]["severity"] == "error"
    assert not alarms(found[1:])


def test_exploding_layers():
    model = stack(
        lambda: [
            *(dense(f"d{n}", units=64, kernel_initializer=normal(1)) for n in range(8)),
            head(),
        ]
    )
    finding = only(findings(model, data()), "exploding")
    assert finding["severity"] == "warning" and finding["names"][0] == "d0"


def test_exploding_through_time():
    growing = keras.initializers.Orthogonal(gain=1.5)
    model = stack(
        lambda: [
            layers.SimpleRNN(8, None, recurrent_initializer=growing, name="rnn"),
            dense("out", None, 1),
        ],
        "mse",
        (40, 2),
    )
    finding = only(findings(model, (floats(40, 2), floats(1))), "exploding")
    assert finding["severity"] != "note" and "rnn" in finding["names"]


def test_a_dead_layer_is_blamed_and_not_those_after_it():
    model = stack(
        lambda: [dense("a"), dense("b", bias_initializer=constant(-50)), dense("c"), head()]
    )
    finding = only(findings(model, data()), "dead-units")
    assert facts(finding) == ("error", "b", []) and "16 of 16" in finding["message"]


def test_dead_channels_are_counted_where_the_model_applies_relu_itself():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.conv = layers.Conv2D(8, 3, bias_initializer=constant([-50, 0] * 4))
            self.top = head()

        def call(self, x):
            return self.top(tf.reduce_mean(tf.nn.relu(self.conv(x)), (1, 2)))

    x, model = floats(6, 6, 1), Model()
    model(x)
    finding = only(
        findings(model, (x, classes()), loss="sparse_categorical_crossentropy"), "dead-units"
    )
    assert facts(finding) == ("warning", "conv", [])
    assert "4 of 8" in finding["message"] and "units 0, 2, 4, 6." in finding["message"]


@pytest.mark.parametrize(("function", "flat"), [("sigmoid", 6), ("tanh", 3)])
def test_saturated(function, flat):
    model = stack(
        lambda: [
            dense("a", None, kernel_initializer=normal(20)),
            layers.Activation(function, name="b"),
            head(),
        ]
    )
    x, y = data()
    finding = only(findings(model, (x, y), batch_size=10), "saturated")
    share = np.mean(np.abs(x @ model.layers[0].kernel.numpy()) > flat)
    assert facts(finding) == ("warning", "b", [])
    assert finding["message"].startswith(f"{share:.0%} of its {function} values")


def test_an_output_that_is_saturated_and_wrong():
    model = stack(lambda: [dense("out", "sigmoid", 1, bias_initializer=constant(12))], "mse")
    finding = only(findings(model, (data()[0], classes(2, ROWS))), "saturated")
    assert facts(finding) == ("warning", "out", []) and finding["message"].startswith("50%")
