"""Models for which a batch is not just its rows, one after another."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import gradscope
from tests import oracle
from tests.building import classes, classifier, floats
from tests.engine.test_every_form import SQUARE, VECTOR, Own

SEQUENCE, Y = floats(4, 3), classes()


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
    assert gradscope.input_gradients(model, (text, Y))["input"].shape == (5, 5, 3)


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


def test_a_layer_that_sees_only_some_rows_has_a_reason():
    class Routing(layers.Layer):
        def __init__(self):
            super().__init__(name="moe")
            self.expert = layers.Dense(3, "tanh")

        def call(self, x):
            chosen = x[:, 0] > 0
            return tf.tensor_scatter_nd_add(x, tf.where(chosen), self.expert(x[chosen]))

    x = floats(3)
    model = classifier(x, lambda L, x: Routing()(x))
    result = gradscope.intermediate(model, (x, Y))
    oracle.assert_close(result["moe"], oracle.at_layer(model, model.get_layer("moe"), x, Y))
    assert "differs from row to row, because moe selects" in result.missing["moe.expert"]


def test_watching_a_layer_keeps_what_keras_does_to_masks():
    """Attention removes its input's mask, and Dropout hands on the very same tensor."""
    start = keras.Input((4,), dtype="int32")
    embedded = layers.Embedding(9, 8, mask_zero=True, embeddings_initializer="normal")(start)
    dropped = layers.Dropout(0.1)(embedded)
    attended = layers.MultiHeadAttention(2, 4)(dropped, dropped)
    model = keras.Model(start, layers.Dense(9, "softmax")(layers.Add()([embedded, attended])))
    model.compile(loss="sparse_categorical_crossentropy")
    x = y = np.array([[3, 4, 0, 0], [5, 0, 0, 0]], "int32")
    want = [oracle.example_loss(model, *oracle.row_of((x, y), row)) for row in range(2)]
    oracle.assert_close(gradscope.intermediate(model, (x, y))["examples/loss"], want, 1e-6)


def test_a_kernel_with_a_limit_on_axes_falls_to_the_loop():
    def five_axes(x, w):
        h = tf.reshape(x @ w[:, :8], (2, 1, 2, 1, 2))
        return tf.reshape(h * tf.ones((1, 2, 1, 2, 1)) * tf.reshape(w[0, :8], h.shape), (1, -1))

    model = classifier(VECTOR, lambda _, x: Own(five_axes, SQUARE)(x))
    scope = gradscope.Scope(model)
    oracle.assert_all_close(scope.per_example(VECTOR, Y), oracle.per_example(model, VECTOR, Y))
    assert "refused the rows together" in scope.slow["head.kernel"]
