import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import gradscope
from gradscope import GradscopeError
from gradscope.analysis.attribution.gradcam import channels_first, class_map
from gradscope.models.naming import Names
from tests import oracle
from tests.building import chain, classes, classifier, floats, shaken

X, Y = floats(8, 8, 2), classes()


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = layers.Dense(3)  # declared out of order
        self.features = layers.Conv2D(4, 3, activation="tanh")
        self.stem = layers.Conv2D(3, 3, activation="relu")

    def body(self, x):
        return self.features(self.stem(x))

    def logits(self, maps):
        return self.head(tf.reshape(maps, (-1, 64)))

    def call(self, x):
        return tf.nn.softmax(self.logits(self.body(x)))


@pytest.fixture(scope="module")
def net():
    keras.utils.set_random_seed(0)
    model = shaken(Net(), X)
    model.compile(loss="sparse_categorical_crossentropy")
    return model


def textbook(maps, score):
    with tf.GradientTape() as tape:
        tape.watch(maps)
        value = score(maps)
    weights = tf.reduce_mean(tape.gradient(value, maps), (1, 2), keepdims=True)
    heat = tf.nn.relu(tf.reduce_sum(weights * maps, -1))
    assert heat.numpy().any()
    return tf.math.divide_no_nan(heat, tf.reduce_max(heat, (1, 2), keepdims=True))


def test_the_default_is_the_predicted_class_at_the_last_convolution(net):
    result = gradscope.intermediate(net, X, gradcam=True, batch_size=2)
    want = textbook(net.body(X), lambda maps: tf.reduce_max(net.logits(maps), 1))
    oracle.assert_close(result["gradcam/features"], want)
    assert list(result) == ["features"]
    assert "activation/features" not in result
    assert result.attrs["options"]["method"] == "gradcam"
    assert "raise the objective, class:predicted" in result.notes[0]
    np.testing.assert_array_equal(result["examples/class"], np.argmax(net(X), 1))
    np.testing.assert_array_equal(result["samples/index"], range(len(X)))


def test_with_the_loss_it_marks_the_evidence_for_the_label(net):
    result = gradscope.intermediate(net, (X, Y), gradcam=True, of="loss", layer="*")

    def log_probability(maps):
        return tf.gather(tf.nn.log_softmax(net.logits(maps)), Y, batch_dims=1)

    oracle.assert_close(result["gradcam/features"], textbook(net.body(X), log_probability))
    assert "gradcam/stem" in result
    assert "gradcam/head" not in result
    assert any("lower the loss" in note for note in result.notes)


def test_it_follows_a_nested_block_to_its_end():
    start = keras.Input((8, 8, 2))
    x = layers.BatchNormalization()(layers.Conv2D(2, 3, padding="same")(start))
    squeezed = layers.Conv2D(2, 1)(layers.GlobalAveragePooling2D(keepdims=True)(x))
    end = layers.ReLU(name="out")(layers.Add()([start, layers.Multiply()([x, squeezed])]))
    base = keras.Model(start, layers.MaxPooling2D()(end), name="base")
    model = classifier(X, lambda layers, x: base(x))
    head = model.get_layer("head")
    above = chain(base.layers[-1], layers.Flatten(), lambda x: (x @ head.kernel)[:, 1])
    result = gradscope.intermediate(model, X, gradcam=True, of="class:1")
    oracle.assert_close(result["gradcam/base.out"], textbook(keras.Model(start, end)(X), above))


def test_channels_first():
    convolution = layers.Conv1D(2, 3, data_format="channels_first")
    model = keras.Sequential([keras.Input((2, 6)), convolution, layers.ReLU(name="relu")])
    assert channels_first(Names(model), "relu")
    activation = np.array([[[1.0, 2, 4], [3, 0, 0]]])
    gradient = np.array([[[3.0, 0, 0], [-1, -1, -1]]])
    np.testing.assert_allclose(class_map(activation, gradient, True), [[0, 0.5, 1]])


def test_refusals(net):
    with pytest.raises(GradscopeError, match="head has no positions"):
        gradscope.intermediate(net, X, gradcam=True, layer="head")
    with pytest.raises(GradscopeError, match="found no convolution"):
        gradscope.intermediate(classifier(X, lambda layers, x: x), X, gradcam=True)
