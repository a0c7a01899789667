"""Ragged, sparse and raw text rows: each gives what it gives alone, with no padding."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import gradscope
from tests import oracle
from tests.building import classes, shaken

ROWS, Y = [[1, 2, 3, 3], [4], [5, 6], [7, 1, 2]], classes(rows=4)
TEXTS = np.array(["a fine film", "dull", "not so very fine", "a dull film"], object)


def pooled(lib, start, *first):
    L = lib.layers
    stack = [L.Embedding(9, 4, name="table"), L.Conv1D(2, 2, padding="same")]
    model = lib.Sequential(
        [start, *first, *stack, L.GlobalAveragePooling1D(), L.Dense(3, "softmax")]
    )
    model.compile(loss="sparse_categorical_crossentropy")
    return shaken(model)


def alone(function, rows):
    return [function(np.array([row]), Y[n : n + 1]) for n, row in enumerate(rows)]


def padded_gradients(model, rows):
    found = alone(lambda x, y: oracle.at_layer(model, model.get_layer("table"), x, y)[0], rows)
    return np.stack([np.pad(g, [(0, 4 - len(g)), (0, 0)]) for g in found])


@pytest.mark.parametrize(
    "data",
    [
        lambda: (ROWS, Y),
        lambda: (tf.ragged.constant(ROWS), Y),
        lambda: tf.data.Dataset.from_tensor_slices((tf.ragged.constant(ROWS), Y)).batch(3),
    ],
    ids=["lists", "tensor", "dataset"],
)
def test_rows_of_different_lengths(data):
    model = pooled(keras, keras.Input((None,), dtype="int32"))
    rows = alone(lambda x, y: oracle.per_example(model, x, y), ROWS)
    want = list(map(np.concatenate, zip(*rows, strict=True)))
    oracle.assert_all_close(gradscope.per_example(model, data(), batch_size=3), want)


def test_sites_of_a_ragged_keras_2_model_are_padded():
    model = pooled(tf_keras, tf_keras.Input((None,), dtype="int32"))
    result = gradscope.input_gradients(model, (np.array(ROWS, object), Y), batch_size=2)
    oracle.assert_all_close(result, [padded_gradients(model, ROWS)])


def test_labels_of_different_lengths():
    stack = [keras.layers.Embedding(9, 4), keras.layers.Dense(9, "softmax")]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    model.compile(loss="sparse_categorical_crossentropy")
    want = [oracle.example_loss(model, *[np.array([row])] * 2) for row in ROWS]
    oracle.assert_close(gradscope.aggregate(model, (ROWS, ROWS))["examples/loss"], want)


def test_a_model_that_takes_only_sparse_rows():
    x = np.float32([[0, 2, 0], [1, 0, 0], [0, 0, 0], [3, 0, 1]])
    start = tf_keras.Input((3,), sparse=True)
    dense = tf_keras.layers.Lambda(lambda x: tf.reshape(tf.sparse.to_dense(x), [-1, 3]))(start)
    model = tf_keras.Model(start, tf_keras.layers.Dense(3, "softmax")(dense))
    model.compile(loss="sparse_categorical_crossentropy")
    errors = model(tf.sparse.from_dense(x)).numpy() - np.eye(3)[Y]
    result = gradscope.per_example(model, (tf.sparse.from_dense(x), Y))
    oracle.assert_all_close(result, [x[:, :, None] * errors[:, None], errors])


def tokeniser(**options):
    layer = keras.layers.TextVectorization(**options)
    layer.adapt(TEXTS)
    return layer


@pytest.mark.long
def test_a_tokeniser_of_no_fixed_length_gives_token_scores():
    model = pooled(keras, keras.Input((), dtype="string"), tokeniser())
    result = gradscope.input_gradients(model, (TEXTS, Y), batch_size=2)
    oracle.assert_all_close(result, [padded_gradients(model, TEXTS)])
    added = gradscope.input_gradients(model, (TEXTS, Y), method="integrated")
    change = added["examples/loss"] - added["examples/baseline_loss"]
    oracle.assert_close(added["tokens/input"].sum(axis=1), change, 1e-2)


def test_raw_text_goes_through_the_models_preprocessor():
    model, convert = (
        pooled(keras, keras.Input((4,), dtype="int64")),
        tokeniser(output_sequence_length=4),
    )
    want = oracle.per_example(model, convert(TEXTS).numpy(), Y)
    vars(model)["preprocessor"] = convert
    oracle.assert_all_close(gradscope.per_example(model, (TEXTS, Y)), want)
    oracle.assert_all_close(gradscope.Scope(model).per_example(list(TEXTS), Y), want)
