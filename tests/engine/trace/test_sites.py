"""Gradients at layers and inputs, under each objective, and the reasons for none."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, ops

import gradscope
from tests import oracle
from tests.building import chain, classes, classifier, floats, ids, shaken

X, Y, IDS = floats(6), classes(), ids(6)


def loss_after(rest, values):
    """The gradient at `values` of the loss of the layers that follow."""
    loss = keras.losses.sparse_categorical_crossentropy
    return oracle.input_gradients(lambda v, n: loss(Y[n : n + 1], rest(v)), np.asarray(values))


def notes(result):
    return {tensor["name"]: tensor.get("note") for tensor in reversed(result.tensors)}


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras 3", "keras 2"])
def test_layers_inside_a_nested_model(library):
    L = library.layers
    first, second = L.Dense(4, "tanh", name="first"), L.Dense(4, "relu", name="second")
    base = library.Sequential([library.Input((6,)), first, second], name="base")
    model = classifier(X, lambda _, x: base(x), library)
    head = model.get_layer("head")
    result = gradscope.intermediate(model, (X, Y), layer=["base/first", "base"], activations=True)
    assert list(result) == ["base", "base.first"]
    oracle.assert_close(result["activation/base.first"], first(X))
    oracle.assert_close(result["base.first"], loss_after(chain(second, head), first(X)))
    oracle.assert_close(result["base"], loss_after(head, base(X)))
    before = gradscope.intermediate(model, (X, Y), layer="base.first", pre_activation=True)
    want = loss_after(chain(tf.tanh, second, head), X @ first.kernel.numpy() + first.bias.numpy())
    oracle.assert_close(before["base.first"], want)


def test_dropout_does_not_share_its_inputs_gradient():
    dense = layers.Dense(4, name="dense")
    model = classifier(X, lambda L, x: (h := dense(x)) + 2 * L.Dropout(0.5, name="drop")(h))
    got = gradscope.Scope(model).intermediate(X, Y, layers=["dense", "drop"])
    after = loss_after(model.get_layer("head"), 3 * dense(X))
    oracle.assert_all_close(got, [3 * after, 2 * after])


def test_calls_and_outputs_are_numbered():
    shared = layers.Dense(6, "tanh", name="shared")
    model = classifier(X, lambda _, x: shared(shared(x)))
    got = gradscope.intermediate(model, (X, Y), layer="shared")
    head = model.get_layer("head")
    assert list(got) == ["shared:0", "shared:1"]
    want = [loss_after(chain(shared, head), shared(X)), loss_after(head, shared(shared(X)))]
    oracle.assert_all_close(got, want)


def test_a_layer_without_a_row_axis_gets_each_rows_own_gradient():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.positions, self.head = layers.Embedding(6, 1), layers.Dense(3, "softmax")

        @tf.function  # its cached graph must not hide the layers
        def call(self, x):
            return self.head(x + self.positions(tf.range(6))[:, 0])

    model = Model()
    model.positions.build(), model.head.build((None, 6))
    shaken(model, X).compile(loss="sparse_categorical_crossentropy")
    got = gradscope.intermediate(model, (X, Y), layer="positions")["positions"]
    want = loss_after(model.head, X + model.positions.embeddings.numpy()[:, 0])
    oracle.assert_close(got, want[..., None])


def test_class_scores_are_taken_before_the_softmax():
    model = classifier(X, lambda _, x: x)
    kernel = model.get_layer("head").kernel.numpy()
    predicted = np.argmax(model(X), axis=1)
    for of, data, chosen in [("predicted", X, predicted), ("true", (X, Y), Y), ("2", X, [2] * 5)]:
        got = gradscope.input_gradients(model, data, of=f"class:{of}")["input"]
        oracle.assert_close(got, kernel.T[chosen])
    assert "sums to 1" in gradscope.input_gradients(model, X, of="output").warnings[0]
    with pytest.raises(gradscope.GradscopeError, match="from 0 to 2"):
        gradscope.input_gradients(model, X, of="class:3")


def test_one_sigmoid_unit_has_two_classes():
    model = keras.Sequential([keras.Input((6,)), layers.Dense(1, "sigmoid")])
    got = gradscope.input_gradients(model, (X, Y % 2), of="class:true")["input"]
    oracle.assert_close(got, np.outer(2 * (Y % 2) - 1, model.weights[0].numpy()))


@pytest.mark.parametrize("ids_as", ["int32", "float32"])
def test_ids_give_way_to_their_embedding(ids_as):
    table, x = layers.Embedding(12, 4, name="table"), IDS.astype(ids_as)
    model = classifier(x, lambda _, x: table(x))
    result = gradscope.input_gradients(model, (x, Y))
    want = loss_after(chain(layers.Flatten(), model.get_layer("head")), table(x))
    oracle.assert_close(result["input"], want)
    assert "output of table" in notes(result)["input"]
    with pytest.raises(gradscope.GradscopeError, match="row 0"):
        gradscope.per_example(model, (x - 1, Y))


def test_integer_pixels_are_differentiated_as_floats():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 6)).astype("uint8")
    model = classifier(pixels, lambda L, x: L.Rescaling(1 / 255)(x))
    want = loss_after(lambda x: model.get_layer("head")(x / 255), pixels.astype("float32"))
    result = gradscope.input_gradients(model, (pixels, Y))
    oracle.assert_close(result["input"], want)
    assert not result.warnings


def test_strings_and_preprocessing_layers():
    x = {"colour": np.array(["red", "blue", "red", "green", "blue"], object), "size": X}
    inputs = {"colour": keras.Input((), dtype="string"), "size": keras.Input((6,))}
    lookup = layers.StringLookup(vocabulary=["red", "blue"], output_mode="one_hot")
    parts = [
        ops.cast(lookup(ops.expand_dims(inputs["colour"], 1)), "float32"),
        layers.Normalization(mean=1.0, variance=4.0)(inputs["size"]),
    ]
    model = keras.Model(inputs, layers.Dense(3, "softmax")(layers.Concatenate()(parts)))
    model.compile(loss="sparse_categorical_crossentropy")
    oracle.assert_all_close(gradscope.per_example(model, (x, Y)), oracle.per_example(model, x, Y))
    result = gradscope.input_gradients(model, (x, Y))
    errors = model(tf.nest.map_structure(tf.constant, x)).numpy() - np.eye(3)[Y]
    oracle.assert_close(result["colour"], errors @ model.layers[-1].kernel.numpy()[:3].T)


@pytest.mark.parametrize(
    ("cut", "reason"),
    [
        (tf.stop_gradient, "stop_gradient in gate"),
        (tf.round, "rounding in gate"),
        (lambda x: tf.one_hot(tf.argmax(x, 1), 4), "argmax in gate"),
        (lambda x: tf.cast(tf.cast(x, tf.int32), tf.float32), "a cast to integers in gate"),
    ],
)
def test_every_none_has_its_reason(cut, reason):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.below, self.gate = layers.Dense(4), layers.Lambda(cut, output_shape=(4,))
            self.frozen, self.aside = layers.Dense(4, trainable=False), layers.Dense(2)
            self.head = layers.Dense(3, "softmax")
            self.spare = self.add_weight(shape=(2,), name="spare")

        def call(self, x):
            self.aside(x)
            return self.head(self.frozen(self.gate(self.below(x))))

    model = shaken(Model(), X)
    model.compile(loss="sparse_categorical_crossentropy")
    result = gradscope.per_example(model, (X, Y))
    assert list(result) == ["head.kernel", "head.bias"]
    assert reason in result.missing["below.kernel"]
    assert "frozen" in result.missing["frozen.bias"]
    assert "never reads" in result.missing["spare"]
    assert "reaches the objective" in result.missing["aside.kernel"]
    entries = gradscope.shapes(model, (X, Y)).records["shapes"]
    assert {e["name"]: e["reason"] for e in entries if e["kind"] == "none"} == result.missing


def test_frozen_weights_on_request():
    model = classifier(X, lambda L, x: L.BatchNormalization(name="norm")(L.Dense(4)(x)))
    want = oracle.per_example(model, X, Y)
    model.trainable = False
    with pytest.raises(gradscope.GradscopeError, match="include_frozen=True"):
        gradscope.per_example(model, (X, Y))
    result = gradscope.per_example(model, (X, Y), include_frozen=True)
    oracle.assert_all_close(result, want)
    assert "statistic" in result.missing["norm.moving_mean"]


def test_zero_and_nan_gradients_are_noted():
    model = classifier(X, lambda L, x: L.Dense(4, "relu", name="dead")(x))
    model.get_layer("dead").bias.assign([-100] * 4)
    assert "all zero" in notes(gradscope.per_example(model, (X, Y)))["dead.kernel"]
    broken = X.copy()
    broken[3, 0] = np.nan
    result = gradscope.per_example(model, (broken, Y), slice="1:")
    assert "NaN or infinite in row 3" in notes(result)["dead.kernel"]
