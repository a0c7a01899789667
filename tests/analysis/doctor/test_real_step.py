"""What only the real training step shows. Each test also looks at what `fit` does."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, ops

import gradscope
from tests.analysis.doctor.support import (
    SPARSE,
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
from tests.building import floats

X, Y = data()
OUTSIDE = keras.optimizers.Adam()


def moved(model, weight, x=X, y=Y):
    before = weight.numpy()
    model.train_on_batch(x, y)
    return not np.array_equal(before, weight.numpy())


def test_a_nan_that_needs_dropout_is_traced_to_its_rows():
    unit = layers.Lambda(lambda v: v / ops.norm(v, axis=1, keepdims=True), name="unit")
    model = stack(lambda: [dense("a", None, 3), layers.Dropout(0.5), unit, head()])
    (finding,) = alarms(findings(model, (X[:32], Y[:32]), budget=1))
    assert (finding["code"], finding["where"]) == ("non-finite", "unit")
    assert "a division" in finding["message"]
    order = np.random.default_rng(0).choice(32, 32, False)
    emptied = ~np.asarray(model.layers[1](np.ones((32, 3)), training=True)).any(axis=1)
    assert finding["examples"] == sorted(order[emptied])


def test_stale_statistics_are_named_by_every_command_and_estimated_again():
    x = 3 + 0.05 * X
    y = (x[:, 0] > 3).astype(int)
    model = stack(lambda: [layers.BatchNormalization(name="norm"), dense("a", "tanh"), head()])
    model.compile(keras.optimizers.Adam(0.02), SPARSE)
    assert not gradscope.aggregate(model, (x, y)).warnings
    model.fit(x, y, epochs=25, verbose=0)
    finding = findings(model, (x, y), budget=0.3)[0]
    assert (finding["code"], finding["where"]) == ("stale-statistics", "norm")
    assert finding["repair"]["before"] == np.mean(np.argmax(model(x), 1) == y)
    assert finding["repair"]["after"] > 0.9
    assert (
        "statistics of norm" in gradscope.input_gradients(model, (x, y), of="class:0").warnings[0]
    )
    model.layers[0].momentum = 0.0
    model(x, training=True)
    assert not gradscope.aggregate(model, (x, y)).warnings


@pytest.mark.parametrize("lib", [keras, tf_keras])
@pytest.mark.parametrize(("then", "code"), [(True, "not-updated"), (False, "still-updated")])
def test_trainable_was_changed_with_no_new_compile(lib, then, code):
    base = lib.layers.Dense(4, name="base", trainable=not then)
    model = lib.Sequential([lib.Input((8,)), base, lib.layers.Dense(3, "softmax")])
    model.compile("sgd", SPARSE)
    model.train_on_batch(X, Y)
    base.trainable = then
    (finding,) = findings(model, (X, Y))
    assert (finding["code"], *facts(finding)) == (code, "warning", "base", [])
    assert moved(model, base.kernel) != then
    model.compile("sgd", SPARSE)
    assert not alarms(findings(model, (X, Y))) and moved(model, base.kernel) == then


def test_keras_2s_frozen_discriminator_still_trains():
    model = tf_keras.Sequential([tf_keras.Input((8,)), tf_keras.layers.Dense(3, "softmax")])
    model.compile("sgd", SPARSE)
    model.trainable = False
    (finding,) = findings(model, (X, Y))
    assert (finding["code"], finding["severity"]) == ("still-updated", "note")
    assert moved(model, model.weights[0])


@pytest.mark.parametrize("trainable", [True, False])
def test_a_layer_in_a_lambda_is_not_tracked(trainable):
    hidden = dense("hidden", trainable=trainable)
    hidden.build((None, 8))
    model = stack(lambda: [layers.Lambda(lambda x: hidden(x), name="wrapper"), head()])
    found = findings(model, (X, Y))
    assert [(f["code"], f["where"]) for f in found] == [("untracked", "wrapper")] * trainable
    assert not moved(model, hidden.kernel)


def test_a_term_with_no_gradient():
    def loss(y, out):
        return ops.mean((y - out) ** 2 + 10 * ops.abs(ops.round(out) - y), -1)

    model, x = stack(lambda: [dense("out", "sigmoid", 1)], loss), X[:32]
    y = (x[:, :1] > 0).astype("float32")
    finding = only(findings(model, (x, y)), "idle-term")
    part = 10 * np.abs(np.round(model(x)) - y).mean()
    assert f"makes {part:.3g} of" in finding["message"] and "rounding" in finding["message"]


@pytest.mark.parametrize(
    ("cut", "words"),
    [
        (lambda out: tf.cast(tf.argsort(tf.argsort(out)), tf.float32), "a sort"),
        (lambda out: tf.numpy_function(np.tanh, [out], tf.float32), "NumPy code"),
        (
            lambda out: tf.py_function(lambda v: np.tanh(v.numpy()), [out], tf.float32),
            "py_function",
        ),
    ],
)
def test_what_really_cuts_the_loss_is_named(cut, words):
    def loss(y, out):
        return tf.reduce_mean((tf.ensure_shape(cut(out), out.shape) - y) ** 2, -1)

    model = stack(lambda: [dense("a", None, 4)], loss)
    assert words in findings(model, (floats(8), floats(4)))[0]["message"]


def test_float16_is_named_as_the_cause_of_an_overflow():
    def build(dtype):
        wide = dense("wide", kernel_initializer=constant(100), dtype=dtype)
        return stack(lambda: [wide, dense("out", None, 1, dtype="float32")], "mae")

    rows = 200 + np.abs(X), X[:, :1]
    finding = only(findings(build("mixed_float16"), rows), "non-finite")
    assert finding["where"] == "wide" and "float16's largest" in finding["message"]
    assert np.isfinite(build("float32").evaluate(*rows, verbose=0))


def test_nan_labels_that_the_loss_skips_or_leaks():
    y = X[:, :3].copy()
    y[[4, 9], 1] = np.nan

    def skips(y, out):
        return ops.mean((ops.where(ops.isnan(y), out, y) - out) ** 2, -1)

    def leaks(y, out):
        return ops.mean(ops.where(ops.isnan(y), 0.0, (y - out) ** 2), -1)

    assert not findings(stack(lambda: [dense("a", None, 3)], skips), (X, y), budget=0.2)
    (finding,) = findings(stack(lambda: [dense("a", None, 3)], leaks), (X, y))
    assert facts(finding) == ("error", "the loss", [4, 9]) and "`where`" in finding["message"]


def test_a_model_that_is_far_worse_than_a_guess():
    y = np.arange(60) % 3
    x = np.eye(8, dtype="float32")[y]
    model = stack(
        lambda: [dense("out", "softmax", 3, kernel_initializer=constant(9 * np.eye(8, 3)))]
    )
    assert not findings(model, (x, y))
    (finding,) = findings(model, (x, (y + 1) % 3))
    assert finding["code"] == "worse-than-chance" and "2 for 0, 0 for 1" in finding["message"]


def test_a_slice_of_like_labels_makes_no_guess_look_good():
    y = np.linspace(-9, 9, 64, dtype="float32")[:, None]
    model = stack(lambda: [dense("out", None, 1, kernel_initializer="ones")], "mse", (1,))
    model.layers[0].bias.assign([1.0])
    assert not findings(model, (y, y), slice="10:14")
    assert findings(model, (-y, y))[0]["code"] == "worse-than-chance"


def test_a_stateful_layer_that_takes_one_step_is_not_dead():
    rnn = layers.SimpleRNN(4, stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(4, 1, 3)), rnn, layers.Dense(1)])
    model.compile("sgd", "mse")
    result = gradscope.doctor(model, (floats(1, 3, rows=8), floats(1, rows=8)))
    assert not alarms(result.records["findings"]) and "stateful" in result.notes[-1]


def test_an_optimiser_outside_the_model_is_left_alone():
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
            weights = self.trainable_weights
            OUTSIDE.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return {}

    model = Own([keras.Input((8,)), head()])
    model.compile("sgd", SPARSE)
    assert "does not hold" in gradscope.doctor(model, (X, Y)).notes[-1] and not OUTSIDE.built
