"""Models on which a rule, or one pass over the batch, would give a wrong number."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import gradscope
from gradscope.engine import rules
from gradscope.engine.rules.base import Rule
from tests import oracle
from tests.building import chain, classes, classifier, floats, ids

X, SEQUENCE, IDS, Y = floats(6), floats(4, 3), ids(6), classes()


class Doubled(layers.Dense):
    def call(self, x):
        return super().call(2 * x)


class Scale(layers.Layer):
    def build(self, shape):
        self.factor = self.add_weight(shape=shape[-1:])

    def call(self, x):
        return x * self.factor


class Tied(layers.Layer):
    def __init__(self):
        super().__init__(name="odd")
        self.table = layers.Embedding(12, 4)

    def call(self, x):
        return ops.matmul(ops.tanh(self.table(x)), ops.transpose(self.table.embeddings))


class Positions(layers.Layer):
    def __init__(self):
        super().__init__(name="odd")
        self.table = layers.Embedding(4, 3)

    def call(self, x):
        return ops.tanh(x + self.table(ops.arange(4)))


class Folded(layers.Layer):
    """Its Dense sees the steps as rows, in example order or in time order."""

    def __init__(self, time_major):
        super().__init__(name="odd")
        self.order = (1, 0, 2) if time_major else (0, 1, 2)
        self.inner = layers.Dense(3, "tanh")

    def call(self, x):
        x = ops.transpose(x, self.order)
        y = self.inner(ops.reshape(x, (-1, 3)))
        return ops.transpose(ops.reshape(y, ops.shape(x)), self.order)


def lora(_, x):
    layer = layers.Dense(5, name="odd")
    layer.build(x.shape)
    layer.enable_lora(2)
    return layer(x)


def patched(_, x):
    layer = layers.Dense(5, name="odd")
    y = layer(x)
    layer.call = lambda inputs, training=None: layers.Dense.call(layer, inputs**2)
    return y


CASES = {
    "overridden call": (X, lambda _, x: Doubled(5, name="odd")(x), "vectorized"),
    "call patched on the instance": (X, patched, "vectorized"),
    "custom layer": (X, lambda _, x: Scale(name="odd")(x), "vectorized"),
    "tied embedding": (IDS, lambda _, x: Tied()(x), "vectorized"),
    "lora": (X, lora, "vectorized"),
    "position embedding": (SEQUENCE, lambda _, x: Positions()(x), "vectorized"),
    "steps as rows": (SEQUENCE, lambda _, x: Folded(False)(x), "rule: Dense"),
    "steps as rows, time major": (SEQUENCE, lambda _, x: Folded(True)(x), "vectorized"),
    "generic rnn": (SEQUENCE, lambda L, x: L.RNN(L.LSTMCell(3), name="odd")(x), "loop"),
    "custom below an lstm": (SEQUENCE, lambda L, x: L.LSTM(2)(Scale(name="odd")(x)), "loop"),
    "transposed convolution": (
        SEQUENCE,
        lambda L, x: L.Conv1DTranspose(2, 2, name="odd")(x),
        "vectorized",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_only_the_odd_weights_fall_back(case):
    x, body, method = CASES[case]
    model = classifier(x, body)
    want = oracle.per_example(model, x, Y)
    scope = gradscope.Scope(model)
    oracle.assert_all_close(scope.per_example(x, Y), want)
    assert {how for name, how in scope.methods.items() if name.startswith("odd")} == {method}
    assert scope.methods["head.kernel"] == "rule: Dense"
    oracle.assert_all_close(scope.norms(x, Y), [oracle.norms(gradient) for gradient in want])


def test_a_wrong_rule_is_caught(monkeypatch):
    right = rules.RULES["Dense"]
    wrong = Rule(lambda call, x, g: right.shares(call, x * 1.02, g))
    monkeypatch.setitem(rules.RULES, "Dense", wrong)
    model = classifier(X, lambda L, x: L.Dense(4)(x))
    scope = gradscope.Scope(model)
    oracle.assert_all_close(scope.per_example(X, Y), oracle.per_example(model, X, Y))
    assert scope.methods["head.kernel"] == "vectorized"


def mixing(function):
    return classifier(X, lambda L, x: chain(L.Dense(4), L.Lambda(function, output_shape=(4,)))(x))


MIXERS = {
    "strongly": lambda x: x - 0.5 * tf.reduce_mean(x, 0),
    "faintly": lambda x: x + 2e-3 * tf.reduce_max(x, 0),
    "by the batch's size": lambda x: x / tf.cast(tf.shape(x)[0], x.dtype),
}


@pytest.mark.parametrize("how", MIXERS)
def test_a_layer_that_mixes_rows_is_run_a_row_at_a_time(how):
    model = mixing(MIXERS[how])
    want = oracle.per_example(model, X, Y)
    result = gradscope.per_example(model, (X, Y))
    oracle.assert_all_close(result, want, 1e-5)
    assert any("mixes rows" in warning for warning in result.warnings)
    oracle.assert_all_close(gradscope.aggregate(model, (X, Y)), [g.mean(0) for g in want], 1e-5)
    want = oracle.input_gradients(lambda x, n: oracle.example_loss(model, x, Y[n : n + 1]), X)
    oracle.assert_close(gradscope.input_gradients(model, (X, Y))["input"], want, 1e-5)


def test_rows_that_mix_only_on_the_way_back():
    @tf.custom_gradient
    def clipped(x):
        return tf.identity(x), lambda g: g * (1 + 0.03 * tf.reduce_max(g))

    model = mixing(clipped)
    want = oracle.per_example(model, X, Y)
    oracle.assert_all_close(gradscope.per_example(model, (X, Y)), want)
    oracle.assert_all_close(gradscope.aggregate(model, (X, Y)), [g.mean(0) for g in want])


@pytest.mark.parametrize("warm_up", [X[:1], np.zeros_like(X)], ids=["one row", "equal rows"])
def test_a_first_batch_that_cannot_show_mixing_is_not_trusted(warm_up):
    model = mixing(MIXERS["strongly"])
    scope = gradscope.Scope(model)
    scope.per_example(warm_up, Y[: len(warm_up)])
    oracle.assert_all_close(scope.per_example(X, Y), oracle.per_example(model, X, Y))


def test_a_model_that_needs_a_known_batch_size():
    class Fixed(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(3, "softmax")

        def call(self, x):
            return self.dense(tf.reshape(x, (x.shape[0], 12)))

    model = Fixed()
    model(SEQUENCE)
    model.compile(loss="sparse_categorical_crossentropy")
    got = gradscope.per_example(model, (SEQUENCE, Y))
    oracle.assert_all_close(got, oracle.per_example(model, SEQUENCE, Y))


def test_a_tokeniser_that_pads_to_the_batch():
    text = np.array(["a b", "b a", "c c", "a b c a b", "c"], dtype=object)
    tokenise = layers.TextVectorization(vocabulary=["a", "b", "c"])
    pool = layers.GlobalAveragePooling1D()
    model = classifier(text, lambda L, x: pool(L.Embedding(5, 3)(tokenise(x))))
    got = gradscope.per_example(model, (text, Y))
    oracle.assert_all_close(got, oracle.per_example(model, text, Y))
    assert "output_sequence_length" in gradscope.input_gradients(model, (text, Y)).missing["input"]


def test_batch_normalization_that_is_always_in_training():
    class Always(layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = layers.BatchNormalization()

        def call(self, x):
            return self.norm(x, training=True)

    model = classifier(SEQUENCE, lambda L, x: Always()(L.Dense(3, "tanh")(x)))
    before = model.get_weights()
    got = gradscope.per_example(model, (SEQUENCE, Y))
    assert all(map(np.array_equal, model.get_weights(), before))
    oracle.assert_all_close(got, oracle.per_example(model, SEQUENCE, Y))
