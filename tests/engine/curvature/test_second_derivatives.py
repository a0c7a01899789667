"""Curvature against finite differences. Nested tapes would drop the same terms as TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from scipy.special import softmax

import gradscope
from gradscope import GradscopeError
from tests import oracle
from tests.building import chain, classes, floats, shaken

X, STEP = floats(3, 3, 2), 3e-3


def resized(*methods, **options):
    def resize(x):
        return sum(tf.image.resize(x, (5, 2), method, **options) for method in methods)

    return resize


def quantised(x):
    ends = -tf.ones(2), tf.ones(2)
    by_channel = tf.quantization.fake_quant_with_min_max_vars_per_channel(x, *ends, num_bits=16)
    return by_channel + tf.quantization.fake_quant_with_min_max_args(x, -3, 3, num_bits=16)


@tf.function
def standardised(x):
    mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 0.1)


def backwards(change):
    return lambda x: tf.custom_gradient(lambda x: (tf.identity(x), lambda g: change(g)))(x)


# What lies between two layers. For each matrix, a word of the refusal, or None if it must be right.
BETWEEN = {
    "resizing": (
        resized("bilinear", "bicubic", "nearest", "lanczos3"),
        {"hessian": None, "ggn": None},
    ),
    "normalisation": (
        keras.Sequential([layers.GroupNormalization(1), layers.LayerNormalization(axis=[2, 3])]),
        {"hessian": None},
    ),
    "moments in a function": (lambda x: standardised(x), {"hessian": None}),
    "true custom gradients": (
        lambda x: tf.recompute_grad(tf.tanh)(ops.silu(x) + ops.logsumexp(x, 1, True)),
        {"hessian": None},
    ),
    "learnt labels": (
        lambda x: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(3 * x[:, ::-1]), x),
        {"hessian": None},
    ),
    "quantisation": (quantised, {"hessian": "FakeQuant", "ggn": None}),
    "straight through": (
        lambda x: x + tf.stop_gradient(tf.round(x) - x),
        {"hessian": "stop_gradient"},
    ),
    "reversed gradient": (backwards(tf.negative), {"hessian": "custom gradient"}),
    "clipped gradient": (backwards(lambda g: tf.clip_by_value(g, -0.1, 0.1)), {"ggn": "Maximum"}),
}


def around(between):
    keras.utils.set_random_seed(0)
    start = keras.Input(X.shape[1:])
    middle = between if isinstance(between, keras.Layer) else layers.Lambda(between)
    end = chain(layers.Dense(2, "tanh"), middle, layers.Flatten(), layers.Dense(2, "tanh"))(start)
    model = keras.Model(start, end)
    model.compile(loss="mse")
    return shaken(model)


def flat(gradients):
    return np.concatenate([oracle.dense(gradient).ravel() for gradient in gradients])


def difference(model, function, vector):
    weights, ends = model.trainable_weights, []
    start = flat([weight.value for weight in weights])
    for shift in (STEP, -STEP, 0):
        parts = np.split(start + shift * vector, np.cumsum([np.prod(w.shape) for w in weights]))
        for weight, part in zip(weights, parts, strict=False):
            weight.assign(part.reshape(weight.shape))
        ends.append(np.asarray(function()))
    return (ends[0] - ends[1]) / (2 * STEP)


def slope(model, function):
    with tf.GradientTape() as tape:
        value = function()
    return flat(tape.gradient(value, model.trainable_weights))


def hessian_times(model, x, y, vector):
    return difference(
        model, lambda: slope(model, lambda: model.compute_loss(x, y, model(x))), vector
    )


def gauss_newton_times(model, x, y, vector):
    """For squared error."""
    pushed = difference(model, lambda: model(x), vector)
    return slope(model, lambda: 2 * tf.reduce_mean(model(x) * pushed))


@pytest.mark.parametrize(
    ("name", "matrix"), [(name, matrix) for name in BETWEEN for matrix in BETWEEN[name][1]]
)
def test_a_product_is_right_or_refused_by_name(name, matrix):
    model, y = around(BETWEEN[name][0]), floats(2, seed=1)
    vector = floats(rows=model.count_params(), seed=2)
    if word := BETWEEN[name][1][matrix]:
        with pytest.raises(GradscopeError, match=word):
            gradscope.Scope(model).operator(X, y, matrix=matrix)
        return
    want = (hessian_times if matrix == "hessian" else gauss_newton_times)(model, X, y, vector)
    oracle.assert_close(gradscope.Scope(model).operator(X, y, matrix=matrix) @ vector, want, 5e-3)


def shared(start):
    logits = layers.Dense(3)(start)
    softmax, sigmoid = (layers.Activation(name)(logits) for name in ("softmax", "sigmoid"))
    reordered = layers.Concatenate()([sigmoid[:, 1:], sigmoid[:, :1]])
    losses = ["sparse_categorical_crossentropy", "mse", "binary_crossentropy"]
    labels = [classes(), floats(3), np.eye(3, dtype="float32")[classes()]]
    return [softmax, logits, reordered], losses, labels


def cut_and_regularised(start):
    logits = layers.Dense(3, activity_regularizer=keras.regularizers.L2(0.1))(start)
    return ops.sigmoid(logits)[:, 2:], "binary_crossentropy", classes(2)[:, None].astype("float32")


@pytest.mark.long
@pytest.mark.parametrize("ends", [shared, cut_and_regularised])
def test_logits_count_once_for_each_loss(ends):
    """With one linear layer, G is the Hessian, and EK-FAC's diagonal has its trace."""
    x, start = floats(1), keras.Input((1,))
    outputs, losses, y = ends(start)
    model = shaken(keras.Model(start, outputs))
    model.compile(loss=losses)
    rows = [oracle.row_of((x, y), row) for row in range(len(x))]
    want = np.mean([[hessian_times(model, *row, v) for v in np.eye(6)] for row in rows], axis=0)
    oracle.assert_close(gradscope.Scope(model).operator(x, y, matrix="ggn") @ np.eye(6), want, 5e-3)
    [damping] = gradscope.rank(model, (x, y), method="ekfac").records["inverse"]["damping"]
    assert damping == pytest.approx(2 * np.trace(want) / 6, 5e-3)


@pytest.mark.parametrize("matrix", ["hessian", "ggn"])
@pytest.mark.parametrize("sparse", [True, False])
def test_a_confident_row_of_huge_inputs_adds_no_rounding(matrix, sparse):
    keras.utils.set_random_seed(1)
    x = (np.random.default_rng(1).normal(size=(40, 3)) + 9).astype("float32")
    x[7] *= 900
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_" * sparse + "categorical_crossentropy")
    rows, y = np.c_[x, np.ones(40)], np.arange(40) % 3
    chances = softmax(rows @ np.vstack(model.get_weights()).astype(float), axis=1)
    pairs = zip(rows, chances, strict=True)
    want = sum(np.kron(np.outer(a, a), np.diag(p) - np.outer(p, p)) for a, p in pairs) / 40
    operator = gradscope.Scope(model).operator(x, y if sparse else np.eye(3)[y], matrix=matrix)
    np.testing.assert_allclose(operator @ np.eye(12), want, atol=1e-3 * np.abs(want).max())
