"""A score goes by the names of all the inputs that it belongs to."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import gradscope
from gradscope.views.reading.attributions import explained
from tests import oracle
from tests.building import chain, shaken

X = {"a": np.array([[0], [1], [2]]), "b": np.array([[1], [0], [2]])}


def linear(parts, dtypes=("int64", "int64")):
    inputs = {n: keras.Input((1,), dtype=d, name=n) for n, d in zip(X, dtypes, strict=True)}
    flat = [layers.Flatten()(part) for part in parts(*inputs.values())]
    head = layers.Dense(1, use_bias=False, name="head")
    return shaken(keras.Model(inputs, head(ops.concatenate(flat, -1))))


def crossed(a, b):
    return layers.HashedCrossing(7, output_mode="one_hot")((a, b))


def by_hand(a, b):
    return layers.Lambda(lambda x: tf.one_hot(3 * x[0] + x[1], 9), output_shape=(1, 9))([a, b])


@pytest.mark.parametrize(
    ("parts", "names"),
    [
        (lambda a, b: [layers.Embedding(7, 2)(layers.HashedCrossing(7)((a, b)))], ["a+b"]),
        (lambda a, b: [by_hand(a, b)], ["a+b"]),
        (lambda a, b: [layers.Embedding(3, 2)(b), crossed(a, b)], ["a+b", "b"]),
        (lambda a, b: [ops.cast(a, "float32"), crossed(a, b)], ["a", "a+b"]),
    ],
)
def test_each_place_is_counted_once_under_its_inputs_names(parts, names):
    model = linear(parts)
    result = gradscope.input_gradients(model, X, of="output", method="integrated")
    assert list(result) == names
    assert not result.missing
    total = sum(result[name].reshape(3, -1).sum(1) for name in names)
    oracle.assert_close(total, np.ravel(model(X)))
    assert {f.name: f.value for f in next(explained(result)).features}["a+b"] == "0, 1"


def test_a_feature_space_keeps_a_number_beside_its_cross():
    space = keras.utils.FeatureSpace(
        {"age": "float_discretized", "town": "string_categorical", "size": "float"},
        crosses=[("age", "town")],
        crossing_dim=4,
        num_discretization_bins=2,
    )
    x = {"age": [20.0, 40.0, 60.0], "town": ["x", "y", "x"], "size": [1.0, 2.0, 3.0]}
    space.adapt(tf.data.Dataset.from_tensor_slices(x))
    model = keras.Model(space.get_inputs(), layers.Dense(1)(space.get_encoded_features()))
    x = {name: np.array(values)[:, None] for name, values in x.items()}
    result = gradscope.input_gradients(model, x, of="output", method="times-input")
    assert set(result) == {"age", "town", "size", "age+town"}
    oracle.assert_close(
        sum(result[name].reshape(3, -1).sum(1) for name in result), result["examples/loss"]
    )


def test_a_number_that_is_also_put_in_bins_keeps_both():
    bins = chain(layers.Discretization([0.5]), layers.CategoryEncoding(2, "one_hot"))
    model = linear(lambda a, b: [a, b, bins(a)], ("float32", "float32"))
    result = gradscope.input_gradients(model, X, of="output", method="integrated")
    kernel = model.get_layer("head").kernel.numpy().ravel()
    oracle.assert_close(result["a"], kernel[0] * X["a"])
    oracle.assert_close(np.ravel(result["tokens/a:1"]), kernel[[2, 3, 3]])
