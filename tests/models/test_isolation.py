"""The model is never changed, and no result depends on the batch size."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

import gradscope
from gradscope.models import private
from tests import oracle
from tests.building import chain, classes, classifier, floats

X, Y = floats(6), classes()
LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras 3", "keras 2"])


def noisy(library):
    def body(L, x):
        return chain(L.Dense(64), L.BatchNormalization(), L.Dropout(0.5, seed=1, name="drop"))(x)

    return classifier(X, body, library)


def snapshot(model):
    attributes = [{k: id(v) for k, v in vars(layer).items()} for layer in model._flatten_layers()]
    return attributes, [variable.numpy().tobytes() for variable in model.variables]


@LIBRARIES
def test_nothing_in_the_model_changes(library):
    model = noisy(library)
    model(X)
    before = snapshot(model)
    gradscope.per_example(model, (X, Y))
    gradscope.intermediate(model, (X, Y), training=True)
    gradscope.aggregate(model, (X, Y), reduction="batch", training=True)
    assert snapshot(model) == before


@LIBRARIES
def test_dropout_masks_follow_the_row_and_the_seed(library):
    model, x = noisy(library), np.repeat(X[:1], 5, axis=0)

    def run(**options):
        options |= {"layer": "drop", "activations": True, "training": True}
        return gradscope.intermediate(model, (x, Y), **options)

    whole = run()
    kept = whole["activation/drop"]
    assert len({(row != 0).tobytes() for row in kept}) == 5
    oracle.assert_close(run(batch_size=2, slice="1:")["activation/drop"], kept[1:])
    assert ((run(seed=1)["activation/drop"] == 0) != (kept == 0)).any()
    assert any("moving statistics" in note for note in whole.notes)
    # The same masks serve the weights, and BatchNormalization stays in inference.
    plain = library.Model(model.input, model.get_layer("drop").output)(x).numpy()
    oracle.assert_close(kept, 2 * plain * (kept != 0))
    errors = model.get_layer("head")(kept).numpy() - np.eye(3)[Y]
    got = gradscope.per_example(model, (x, Y), training=True)["head.kernel"]
    oracle.assert_close(got, np.einsum("ni,no->nio", kept, errors))


def test_a_scope_does_not_replay_its_masks():
    scope = gradscope.Scope(noisy(keras), weights="last", training=True)
    first, second = (scope.per_example(X, Y)["head.kernel"].numpy() for _ in range(2))
    assert ((first == 0) != (second == 0)).any()


def test_batch_statistics_under_reduction_batch():
    model = classifier(X, lambda L, x: L.BatchNormalization()(L.Dense(4, "tanh")(x)))
    got = gradscope.aggregate(model, (X, Y), reduction="batch", training=True)
    with tf.GradientTape() as tape:
        loss = model.compute_loss(X, Y, model(X, training=True))
    oracle.assert_all_close(got, tape.gradient(loss, model.trainable_weights))


@LIBRARIES
def test_a_stateful_rnn_starts_afresh_for_each_row(library):
    x = floats(4, 3)

    def build(stateful):
        start = library.Input((4, 3), batch_size=2 if stateful else None)
        hidden = library.layers.LSTM(3, stateful=stateful)(start)
        model = library.Model(start, library.layers.Dense(3, "softmax")(hidden))
        model.compile(loss="sparse_categorical_crossentropy")
        return model

    model, twin = build(True), build(False)
    twin.set_weights(model.get_weights())
    model(x[:2])
    before = [state.numpy() for state in model.layers[1].states]
    result = gradscope.per_example(model, (x, Y))
    oracle.assert_all_close(result, oracle.per_example(twin, x, Y))
    assert "stateful" in result.warnings[0]
    np.testing.assert_array_equal([state.numpy() for state in model.layers[1].states], before)


@pytest.mark.long
def test_draws_from_tensorflow_follow_the_row_and_the_seed():
    generator = tf.random.Generator.from_seed(0)
    draws = [
        lambda: tf.random.normal([4]),
        lambda: tf.random.truncated_normal([4]),
        lambda: tf.nn.dropout(tf.ones(40), 0.5),
        lambda: tf.random.uniform([4], 0, 999, tf.int32),
        lambda: tf.random.categorical(tf.zeros((1, 999)), 4)[0],
        lambda: tf.random.shuffle(tf.range(20)),
        lambda: tf.random.gamma([4], 2.0),
        lambda: tf.random.poisson([4], 999.0),
        lambda: generator.normal([4]),
    ]

    class Drawing(layers.Layer):
        def call(self, x):
            drawn = [tf.cast(draw(), "float32") for draw in draws]
            sums = [tf.reduce_sum(v * tf.sqrt(tf.range(1.0, v.shape[0] + 1))) for v in drawn]
            return 0 * x[:, :1] + tf.stack(sums)

    model = classifier(X, lambda L, x: Drawing(name="drawn")(x))
    state = generator.state.numpy()

    def run(**options):
        result = gradscope.intermediate(model, (X, Y), layer="drawn", activations=True, **options)
        assert not result.warnings
        return np.asarray(result["activation/drawn"])

    drawn = run()
    assert all(len(set(column)) == len(X) for column in drawn.T)
    oracle.assert_close(run(batch_size=2, slice="1:"), drawn[1:])
    np.testing.assert_array_equal(generator.state.numpy(), state)


def test_a_private_name_that_keras_drops_stops_the_run(monkeypatch):
    model = classifier(X, lambda L, x: x)
    with monkeypatch.context() as patch:
        patch.delattr(layers.Layer, "_get_regularization_losses")
        with pytest.raises(gradscope.GradscopeError, match="no `_get_regularization_losses`"):
            gradscope.aggregate(model, (X, Y))
    for name in private._HOMES:
        assert private.known(name) == name
    monkeypatch.setitem(private._HOMES, "_keras_mask", ("utils.io_utils", None))
    with pytest.raises(gradscope.GradscopeError, match="no `_keras_mask`"):
        gradscope.aggregate(model, (X, Y))


def test_a_scope_traces_once_and_reads_the_current_weights():
    traces = []

    class Traces(layers.Layer):
        def call(self, x):
            traces.append(not tf.executing_eagerly())
            return x

    model = classifier(X, lambda L, x: Traces()(L.Dense(4, "tanh")(x)))
    scope = gradscope.Scope(model)
    scope.per_example(X, Y)
    model.train_on_batch(X, Y)
    traces.clear()
    got = scope.per_example(X[:3], Y[:3]), scope.per_example(X[:1], Y[:1])
    assert not traces
    oracle.assert_all_close(got[0], oracle.per_example(model, X[:3], Y[:3]))
    oracle.assert_all_close(got[1], oracle.per_example(model, X[:1], Y[:1]))


def test_a_scope_takes_sequences_of_any_length():
    model = keras.Sequential([keras.Input((None, 3)), layers.GRU(3), layers.Softmax()])
    model.compile(loss="sparse_categorical_crossentropy")
    scope = gradscope.Scope(model)
    for x in (floats(2, 3), floats(5, 3)):
        oracle.assert_all_close(scope.per_example(x, Y), oracle.per_example(model, x, Y))
