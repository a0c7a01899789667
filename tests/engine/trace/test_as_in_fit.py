"""The loss and the gradient that `fit` really uses."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

import gradscope
from gradscope import GradscopeError
from tests import oracle
from tests.building import classes, classifier, floats, shaken

X, Y = floats(4, rows=12), classes(rows=12)


def moved_by_fit(model, *data, **options):
    """With plain SGD at a rate of 1, a step is minus the gradient."""
    start, ends = model.get_weights(), []
    for rate in (0.0, 1.0):  # a layer may itself change a weight as it is called
        model.set_weights(start)
        model.optimizer.learning_rate = rate
        model.fit(*data, batch_size=len(X), shuffle=False, verbose=0, **options)
        ends.append([weight.numpy() for weight in model.trainable_weights])
    return [still - moved for still, moved in zip(*ends, strict=True)]


def compiled(model, loss="sparse_categorical_crossentropy"):
    model.compile(keras.optimizers.SGD(1.0), loss)
    return model


def test_class_weights_are_those_of_fit():
    y, names = np.minimum(Y, 1) * 2, np.array(["ash", "elm", "oak"])
    y[0] = 1
    model = compiled(classifier(X, lambda L, x: x))
    balanced = {n: len(y) / (3 * count) for n, count in enumerate(np.bincount(y))}
    given = np.linspace(1, 2, len(y))
    found = gradscope.per_example(model, (X, y, given), class_weight="balanced", slice="0:4")
    weights = given * [balanced[n] for n in y]
    oracle.assert_all_close(found, oracle.per_example(model, X[:4], y[:4], weights[:4]))
    by_name = gradscope.aggregate(model, (X, names[y]), class_weight="ash=0.5,2=7")
    oracle.assert_all_close(by_name, moved_by_fit(model, X, y, class_weight={0: 0.5, 1: 1, 2: 7}))
    for wrong, message in [("3=1", "no class"), ("0=-1", "from 0 up"), ("even", "'balanced'")]:
        with pytest.raises(GradscopeError, match=message):
            gradscope.aggregate(model, (X, y), class_weight=wrong)


class NoMode(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.head = layers.BatchNormalization(), layers.Dense(3, "softmax")

    def call(self, x):
        return self.head(self.norm(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: shaken(NoMode(), X),
        lambda: classifier(X, lambda L, x: L.SpectralNormalization(L.Dense(5))(x)),
    ],
)
def test_a_batch_in_training_is_a_training_step(make):
    model = compiled(make())
    found = gradscope.aggregate(model, (3 * X + 2, Y), reduction="batch", training=True)
    oracle.assert_all_close(found, moved_by_fit(model, 3 * X + 2, Y))


def triplet(y, z):
    y, distances = tf.reshape(y, [-1]), tf.reduce_sum((z[:, None] - z) ** 2, -1)
    same = tf.cast(y[:, None] == y, "float32")
    pairs, nearest = same - tf.eye(tf.size(y)), tf.reduce_min(distances + 99 * same, 1)
    return tf.reduce_sum(pairs * tf.nn.relu(distances - nearest[:, None] + 1)) / tf.reduce_sum(
        pairs
    )


def test_a_loss_that_needs_a_batch_is_named_and_judged_by_batches():
    model = compiled(classifier(X, lambda L, x: x), triplet)
    with pytest.raises(GradscopeError, match="needs a batch"):
        gradscope.intermediate(model, (X, Y))
    findings = gradscope.doctor(model, (X, Y), budget=0).records["findings"]
    assert [(f["code"], f["severity"]) for f in findings] == [("batch-loss", "note")]
    advised = gradscope.aggregate(model, (X, Y), reduction="batch")
    assert not advised.warnings and "examples/loss" not in advised
    oracle.assert_all_close(advised, moved_by_fit(model, X, Y))


@pytest.mark.parametrize(("size", "copies"), [(1e-9, 1), (3e5, 1), (1e-4, 30_000)])
def test_float16_gradients_neither_vanish_nor_overflow(size, copies):
    def made(policy):
        stack = [layers.Dense(6, "tanh", dtype=policy, name="a"), layers.Dense(3, dtype=policy)]
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((4,)), *stack, layers.RepeatVector(copies, dtype=policy)]
        )
        return compiled(model, lambda y, z: size * tf.reduce_sum(tf.reduce_mean(z, 1), 1))

    full, half = made("float32"), made("mixed_float16")
    half.set_weights(full.get_weights())
    scope, want = gradscope.Scope(half), oracle.per_example(full, X, Y)
    oracle.assert_all_close(scope.per_example(X, Y), want, 1e-2)
    oracle.assert_all_close(
        scope.aggregate(X, Y, reduction="batch"), [g.mean(0) for g in want], 1e-2
    )
    at_layer = oracle.at_layer(full, full.layers[0], X, Y)
    oracle.assert_close(scope.intermediate(X, Y, layers="a")["a"], at_layer, 1e-2)


@pytest.mark.parametrize("y", [Y, np.eye(3)[Y]], ids=["numbers", "one-hot"])
def test_the_name_crossentropy_follows_the_labels(tmp_path, y):
    model = compiled(classifier(X, lambda L, x: x), "crossentropy")
    model.save(tmp_path / "m.keras")
    oracle.assert_all_close(
        gradscope.aggregate(tmp_path / "m.keras", (X, y)), moved_by_fit(model, X, y)
    )


def test_a_keras_2_loss_may_branch():
    def loss(y, z):
        if z[0, 0] > 0.3:
            return z[0, 1]
        return z[0, 2] ** 2

    model = classifier(X, lambda L, x: x, tf_keras)
    model.compile(loss=loss)
    oracle.assert_all_close(
        gradscope.Scope(model).per_example(X, Y), oracle.per_example(model, X, Y)
    )


@pytest.mark.parametrize("ending", ["axis", "permuted", "over time"])
@pytest.mark.parametrize("lib", [keras, tf_keras], ids=["keras 3", "keras 2"])
def test_classes_lie_along_the_softmaxs_axis(lib, ending):
    x, L = floats(5, 4), lib.layers
    dense = L.Dense(3, "softmax" if ending == "over time" else None)
    stack = {
        "axis": [dense, L.Permute((2, 1)), L.Softmax(axis=1)],
        "permuted": [dense, L.Softmax(), L.Permute((2, 1))],
        "over time": [L.TimeDistributed(dense)],
    }[ending]
    model = lib.Sequential([lib.Input((5, 4)), *stack])
    model.compile(loss="sparse_categorical_crossentropy")
    logits = x @ dense.kernel.numpy()
    result = gradscope.input_gradients(model, x, of="class:predicted")
    oracle.assert_close(result["examples/loss"], logits.max(2).sum(1))
    assert result["examples/class"].tolist() == logits.argmax(2).tolist()
    if ending == "over time":
        assert not gradscope.shapes(model, (x, logits.argmax(2))).warnings


MIRRORED = """
import tensorflow as tf
[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from tests.engine.trace.test_as_in_fit import *

plain = classifier(X, lambda L, x: x)
want = [g.mean(0) for g in oracle.per_example(plain, X, Y)]
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = compiled(classifier(X, lambda L, x: x))
    model.set_weights(plain.get_weights())
    oracle.assert_all_close(gradscope.Scope(model).aggregate(X, Y), want)
    model.fit(X, Y, verbose=0, callbacks=[gradscope.GradientLogger((X, Y), output=sys.argv[1])])
oracle.assert_close(gradscope.open(sys.argv[1])["head.kernel"][0], np.linalg.norm(want[0]))
"""


@pytest.mark.slow
def test_a_strategy_scales_nothing(tmp_path, request):
    command = [sys.executable, "-c", MIRRORED, tmp_path / "h.h5"]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


class Slope(keras.Model):
    """Its output holds a derivative of its own, as in a physics-informed network."""

    def __init__(self):
        super().__init__()
        self.inner, self.head = layers.Dense(4, "tanh"), layers.Dense(3, "softmax")

    def call(self, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            inner = self.inner(x)
        return self.head(inner + tape.gradient(inner, x))


def test_a_model_may_open_a_tape_of_its_own():
    model = compiled(shaken(Slope(), X))
    oracle.assert_all_close(gradscope.per_example(model, (X, Y)), oracle.per_example(model, X, Y))
