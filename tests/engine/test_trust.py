"""A fault in a rule gives no wrong number, and the user's own graphs stay as they were."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import gradscope
from gradscope.engine.rows import batching
from gradscope.run import setup
from tests import oracle
from tests.building import classes, classifier, floats, ids
from tests.engine.test_every_form import Own

X, Y = floats(6), classes()
FAULTS = {
    "forward": ("Tanh", lambda op, x: tf.tanh(tf.roll(x.stacked, 1, 0))),
    "backward": ("TanhGrad", lambda op, y, g: (1 - y.stacked**2) * tf.reduce_mean(g.stacked, 0)),
}
USES = {
    "after one row": lambda scope: scope.per_example(X[:1], Y[:1]) and scope.per_example(X, Y),
    "in a function": lambda scope: tf.function(scope.per_example)(X, Y),
}


@pytest.mark.parametrize(("fault", "use"), [*zip(FAULTS, USES, strict=True)])
def test_a_rule_that_mixes_rows_is_caught(fault, use, monkeypatch):
    monkeypatch.setitem(batching.RULES, *FAULTS[fault])
    model = classifier(X, lambda L, x: L.Dense(4, "tanh")(x))
    scope = gradscope.Scope(model)
    got = USES[use](scope)
    oracle.assert_all_close({n: got[n] for n in scope.methods}, oracle.per_example(model, X, Y))
    assert "other numbers in a batch than alone" in scope.slow["head.kernel"]


def test_a_long_run_is_compared_before_it_is_compiled(monkeypatch):
    monkeypatch.setitem(batching.RULES, *FAULTS["backward"])
    monkeypatch.setattr(setup, "_LONG_RUN_BYTES", 0)
    model = classifier(X, lambda L, x: L.Dense(4, "tanh")(x))
    oracle.assert_all_close(gradscope.per_example(model, (X, Y)), oracle.per_example(model, X, Y))


def test_rounding_is_no_disagreement():
    """At an exact fit, every gradient is rounding alone. And a NaN belongs to its own row."""
    x = floats(64, rows=40)
    model = keras.Sequential([keras.Input((64,)), layers.Dense(64, "relu"), layers.Dense(1)])
    y = model(x).numpy()
    scope = gradscope.Scope(model, "mse")
    scope.input_gradients(x, y)
    assert not scope.slow
    scope = gradscope.Scope(classifier(X, lambda _, x: keras.ops.sqrt(x)))
    scope.norms(X, Y)
    assert not scope.slow


def test_a_function_for_any_shape_keeps_its_shapes():
    @tf.function(input_signature=[tf.TensorSpec((None, None))])
    def centred(x):
        return tf.tanh(x - tf.reduce_mean(x, -1, keepdims=True)) * tf.roll(x, 1, -1)

    def shapes():
        graph = centred.get_concrete_function().graph
        return [str(t.shape) for op in graph.get_operations() for t in op.outputs]

    def twice(x):
        return centred(centred(x)[:, 1:])

    model = classifier(X, lambda L, x: Own(twice)(L.Dense(4)(x)))
    want, before = oracle.per_example(model, X, Y), shapes()
    scope = gradscope.Scope(model)
    oracle.assert_all_close(scope.per_example(X, Y), want)
    assert not scope.slow and shapes() == before
    model.train_on_batch(X, Y)


def test_an_export_trains_as_before(tmp_path):
    inner = keras.Sequential([keras.Input((3,)), layers.Dense(3), layers.LayerNormalization()])
    inner.export(tmp_path, verbose=False)
    model = classifier(X, lambda L, x: L.TFSMLayer(str(tmp_path))(L.Dense(3)(x)))
    scope = gradscope.Scope(model)
    got, operator = scope.per_example(X, Y), scope.operator(X, Y)
    assert not scope.slow
    assert np.any(operator @ np.ones(operator.shape[0]))
    oracle.assert_all_close(got, oracle.per_example(model, X, Y))
    assert np.isfinite(model.train_on_batch(X, Y))


def test_an_id_inside_a_function_is_never_clamped():
    look_up = tf.function(lambda x, table: tf.gather(table, tf.cast(tf.abs(x), tf.int32)))
    x, y = floats(3, rows=16), classes(rows=16)
    scope = gradscope.Scope(classifier(x, lambda _, x: Own(look_up, (8, 2))(x)))
    scope.norms(x, y), scope.norms(x, y)
    with pytest.raises(gradscope.GradscopeError, match="failed on this data"):
        scope.norms(x + 20, y)


class Wrapped(layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.function = tf.function(lambda x, training: inner(x, training=training))

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x, training=False):
        return self.function(x, training)


def test_a_function_keeps_no_trace_of_ours():
    """Ours have dropout seeded by the row's number, and statistics that never move."""
    norm, dropout = layers.BatchNormalization(), layers.Dropout(0.5)
    model = classifier(X, lambda L, x: Wrapped(dropout)(L.Dense(64)(Wrapped(norm)(x))))
    gradscope.Scope(model, training=True).norms(X, Y)
    before = norm.moving_mean.numpy()
    assert np.any(model(X[:1], training=True) != model(X[:1], training=True))
    assert np.all(norm.moving_mean.numpy() != before)


@pytest.mark.parametrize("data", [None, ids(4)], ids=["made up", "given"])
def test_shapes_of_a_model_that_takes_only_one_row(data):
    start = keras.Input(batch_shape=(1, 4), dtype="int32")
    flat = keras.ops.reshape(layers.Embedding(12, 2)(start), (1, 8))
    result = gradscope.shapes(keras.Model(start, layers.Dense(2)(flat)), data)
    table, *others = result.records["shapes"]
    assert table["values_shape"] == [4, 2] and [e["shape"] for e in others] == [[8, 2], [2]]
