import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import gradscope
from gradscope import GradscopeError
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
    convolution = layers.Conv2D(3, 3, data_format="channels_first")
    x = X.transpose(0, 3, 1, 2)
    model = classifier(x, lambda L, x: L.Activation("tanh", name="maps")(convolution(x)))
    kernel = model.get_layer("head").kernel[:, 1]
    maps = tf.transpose(tf.tanh(convolution(x)), (0, 2, 3, 1))
    want = textbook(maps, lambda m: tf.reshape(tf.transpose(m, (0, 3, 1, 2)), (5, -1)) * kernel)
    got = gradscope.intermediate(model, x, gradcam=True, of="class:1")["gradcam/maps"]
    oracle.assert_close(got, want)


def transformer(pool):
    keras.utils.set_random_seed(0)
    start = keras.Input((8, 12, 2))
    h = layers.Reshape((24, 8))(layers.Conv2D(8, 2, 2, name="patches")(start))
    h = layers.Concatenate(1)([0 * layers.GlobalAveragePooling1D(keepdims=True)(h) + 1, h])
    for n in range(2):
        normed = layers.LayerNormalization(name=f"norm{n}")(h)
        h = layers.Add(name=f"block{n}")([h, layers.MultiHeadAttention(2, 4)(normed, normed)])
    return shaken(keras.Model(start, layers.Dense(3, name="head")(pool(h))))


@pytest.mark.parametrize(
    ("pool", "layer"), [(lambda h: h[:, 0], "norm1"), (layers.GlobalAveragePooling1D(), "block1")]
)
def test_a_transformers_tokens_lie_on_their_grid(pool, layer):
    model, x = transformer(pool), floats(8, 12, 2)
    result = gradscope.intermediate(model, x, gradcam=True, of="class:1")
    both = keras.Model(model.input, [model.get_layer(layer).output, model.output])
    with tf.GradientTape() as tape:
        tokens, logits = both(x)
        score = logits[:, 1]
    heat = np.einsum("ntc,nc->nt", tokens, np.mean(tape.gradient(score, tokens), 1)).clip(0)[:, 1:]
    want = heat / np.maximum(heat.max(1, keepdims=True), 1e-30)
    assert want.any()
    oracle.assert_close(result[f"gradcam/{layer}"], want.reshape(-1, 4, 6))


def test_tokens_that_are_never_read_get_nothing():
    model, x = transformer(lambda h: h[:, 3]), floats(8, 12, 2, rows=16)
    maps = gradscope.intermediate(model, x, gradcam=True, layer="block1")["gradcam/block1"]
    assert np.flatnonzero(maps.any(axis=0)).tolist() == [2]


def test_a_segmenter_is_explained_before_its_output_and_within_reach():
    keras.utils.set_random_seed(0)
    features = layers.Conv2D(6, 3, padding="same", name="features")
    body = [features, layers.ReLU(name="relu"), layers.Conv2D(6, 1, activation="softmax")]
    model = shaken(keras.Sequential([keras.Input((8, 8, 2)), *body]))
    result = gradscope.intermediate(model, X, gradcam=True, of="class:1", at="2:5,4:")
    logits = lambda maps: (maps @ body[-1].kernel[0, 0])[:, 2:5, 4:, 1]  # noqa: E731
    want = np.zeros((5, 8, 8))
    want[:, 2:5, 4:] = textbook(tf.nn.relu(features(X)), logits)[:, 2:5, 4:]
    peaks = np.maximum(want.max((1, 2), keepdims=True), 1e-30)
    oracle.assert_close(result["gradcam/relu"], want / peaks)
    assert result["region"].sum() == 12


def test_neither_a_gate_nor_an_output_of_one_channel_is_chosen():
    start = keras.Input((8, 2))
    h = layers.Conv1D(4, 3, padding="same")(start)
    h = layers.Multiply(name="gated")([h, layers.Conv1D(1, 1, activation="sigmoid")(h)])
    for end in (layers.Dense(1)(layers.Flatten()(h)), layers.Conv1D(1, 1)(h)):
        result = gradscope.intermediate(keras.Model(start, end), X[:, 0], gradcam=True, of="output")
        assert list(result) == ["gated"]


def test_tokens_have_their_channels_last_whatever_the_patches_had():
    start = keras.Input((2, 4, 6))
    h = layers.Conv2D(10, 2, 2, data_format="channels_first")(start)
    h = layers.LayerNormalization(name="norm")(layers.Permute((2, 1))(layers.Reshape((10, 6))(h)))
    model = keras.Model(start, layers.Dense(3)(layers.MultiHeadAttention(2, 4)(h, h)[:, 0]))
    assert gradscope.intermediate(model, floats(2, 4, 6), gradcam=True)["gradcam/norm"].shape == (
        5,
        2,
        3,
    )


def test_a_loss_is_named_as_unused(net):
    [warning] = gradscope.intermediate(net, (X, Y), gradcam=True, loss="mse").warnings
    assert warning.startswith("--loss has no effect")


def test_refusals(net):
    with pytest.raises(GradscopeError, match="head has no positions"):
        gradscope.intermediate(net, X, gradcam=True, layer="head")
    with pytest.raises(GradscopeError, match="found no convolution"):
        gradscope.intermediate(classifier(X, lambda layers, x: x), X, gradcam=True)
