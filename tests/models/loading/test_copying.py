"""A copy trains exactly as the original would, and the original does not notice."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from gradscope.models.loading import copy_model, load_weights_into
from tests.models.helpers import X, Y, assert_same, opened, save, small


def nested(lib):
    shared = lib.layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")
    inputs = lib.Input((4,))
    inner = small(lib, lib.layers.BatchNormalization())
    return lib.Model(inputs, inner(shared(shared(inputs)) * 2))


def recurrent(lib):
    layers = lib.layers
    return lib.Sequential([layers.Reshape((2, 2)), layers.GRU(3, unroll=True), layers.Dense(2)])


def mixed(lib):
    return small(lib, lib.layers.Dense(3, dtype="mixed_bfloat16"))


def subclassed(lib):
    class Net(lib.Model):
        def __init__(self, factor):
            super().__init__()
            self.parts = {"in": [lib.layers.Dense(4, name="in")], "out": (lib.layers.Dense(2),)}
            self.tied = lambda x: factor * x @ tf.transpose(self.parts["in"][0].kernel)

        def call(self, x):
            return self.parts["out"][0](self.tied(self.parts["in"][0](x)))

    return Net(0.5)


@pytest.mark.parametrize("lib", ["keras", "tf_keras"], indirect=True)
@pytest.mark.parametrize("make", [nested, recurrent, mixed, subclassed])
def test_a_copy_takes_the_same_step_alone(lib, make):
    model = make(lib)
    optimizer = lib.optimizers.AdamW(0.05, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])  # not part of its config
    model.compile(optimizer, lambda y, p: (y - p) ** 2, run_eagerly=make is not nested)
    model.train_on_batch(X, Y)
    state = [*model.weights, *optimizer.variables]
    before = [variable.numpy() for variable in state]

    copied = copy_model(model)
    copied.train_on_batch(X, Y)
    assert all(np.array_equal(v.numpy(), old) for v, old in zip(state, before, strict=True))
    model.train_on_batch(X, Y)
    assert_same(copied, model)
    assert [layer.name for layer in copied.layers] == [layer.name for layer in model.layers]


@pytest.mark.parametrize("lib", ["keras", "tf_keras"], indirect=True)
def test_a_checkpoint_goes_into_the_copy_alone(lib, tmp_path):
    model, other = nested(lib), nested(lib)
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    before = model(X)
    copied = copy_model(model)
    load_weights_into(copied, tf.train.Checkpoint(other).write(str(tmp_path / "c")))
    assert_same(copied, other)
    np.testing.assert_array_equal(model(X), before)


def test_a_deep_copy_is_a_whole_model(tmp_path):
    model = small(keras, *(keras.layers.Identity() for _ in range(150)))
    copied = copy_model(model)
    assert copied.layers[1].activation is keras.activations.tanh
    assert_same(opened(save(copied, tmp_path / "m.keras")).model, model)
