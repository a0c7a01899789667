"""All four kinds of gradient from files that Keras 2 saved."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import gradscope
from tests import oracle
from tests.building import classes, classifier, floats

FOLDERS = sorted((Path(__file__).parents[2] / "fixtures" / "keras2").glob("*-tf*"))


@pytest.mark.parametrize("file", ["model.h5", "model.keras", "saved_model"])
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_saved_files_give_their_expected_gradients(folder, file):
    result = gradscope.per_example(folder / file, folder / "data.npz")
    tensors = [tensor for tensor in result.tensors if tensor["group"] == "per_example"]
    with np.load(folder / "expected.npz") as expected:
        assert {str(tensor["weight_index"]) for tensor in tensors} == set(expected)
        oracle.assert_all_close(result, [expected[str(t["weight_index"])] for t in tensors])
    assert all(tensor["method"].startswith("rule") for tensor in tensors)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*HDF5 file")
@pytest.mark.parametrize("file", ["model.h5", "saved_model"])
def test_bare_operators_around_a_frozen_base(tmp_path, file):
    x, y, L = floats(6, 6, 2), classes(), tf_keras.layers
    inner = [L.Conv2D(3, 3, name="conv1/conv"), L.BatchNormalization(name="norm")]
    base = tf_keras.Sequential([tf_keras.Input((6, 6, 2)), *inner], name="base")
    model = classifier(x, lambda _, x: tf.nn.relu(base(x / 2 - 1, training=False))[:, 1:], tf_keras)
    inner[1].trainable = False
    model.save(tmp_path / file)
    path, want = tmp_path / file, oracle.per_example(model, x, y)

    oracle.assert_all_close(gradscope.per_example(path, (x, y)), want)
    oracle.assert_all_close(gradscope.aggregate(path, (x, y)), [g.mean(0) for g in want])
    at_conv = gradscope.intermediate(path, (x, y), layer="base.conv1/conv")["base.conv1/conv"]
    oracle.assert_close(at_conv.sum(axis=(1, 2)), want[1])
    labels = tf.constant(y)[:, None]
    at_input = oracle.input_gradients(lambda x, n: oracle.example_loss(model, x, labels[n]), x)
    oracle.assert_all_close(gradscope.input_gradients(path, (x, y)), [at_input])


def test_a_subclassed_model_with_python_control_flow():
    class Model(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.head = tf_keras.layers.Dense(4), tf_keras.layers.Dense(3, "softmax")

        def call(self, x):
            x = self.first(x)
            if tf.reduce_sum(x) > 0:
                x = 2 * x
            self.add_loss(tf.reduce_mean(x**2))
            return self.head(x)

    x, y, model = floats(6), classes(), Model()
    model(x)
    model.compile(loss="sparse_categorical_crossentropy")
    result = gradscope.per_example(model, (x, y))
    assert list(result) == ["first.kernel", "first.bias", "head.kernel", "head.bias"]
    oracle.assert_all_close(result, oracle.per_example(model, x, y))
