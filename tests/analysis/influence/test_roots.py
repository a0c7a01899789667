"""EK-FAC's passes take short cuts, and must still give its explicit construction."""

from functools import reduce

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import gradscope
from gradscope.analysis.influence import roots
from gradscope.analysis.influence.bases import Covariance
from tests import oracle
from tests.building import chain, classes, classifier, floats

ROWS, DAMPING = 7, 0.01
X, Y = floats(7, 7, 1, rows=ROWS), classes(rows=ROWS)


class Tied(keras.Layer):
    """Its kernel has an input on the left in one use, and on the right in the other."""

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 3), name="kernel")

    def call(self, x):
        return tf.matmul(tf.tanh(x @ self.kernel), self.kernel, transpose_b=True)


class Unseeded(keras.Layer):
    def call(self, x):
        return x + tf.raw_ops.RandomUniform(shape=tf.shape(x), dtype=x.dtype)


@pytest.fixture
def shared(monkeypatch):
    """Gets the factors that were computed once for each row."""
    found, step = {}, roots.Roots.step

    def watched(self, batch):
        found.update(self._shared)
        return step(self, batch)

    monkeypatch.setattr(roots.Roots, "step", watched)
    return found


def windows(images, layer):
    sizes, strides = ([1, *pair, 1] for pair in (layer.kernel_size, layer.strides))
    return tf.image.extract_patches(images, sizes, strides, [1] * 4, "VALID")


def explicit_factors(model, layer):
    """(rows, logits, positions, side) for each side of a kernel, and Λ in the logits."""
    head = model.get_layer("head")
    inner = keras.Model(model.input, [layer.input, layer.output, head.input])
    with tf.GradientTape(persistent=True) as tape:
        a, z, features = inner(X)
        logits = features @ head.kernel + head.bias
        each = tf.unstack(logits, axis=1)
    pairs = [(a, tape.gradient(logit, logits if layer is head else z)) for logit in each]
    if isinstance(layer, layers.Conv2D):
        pairs = [(windows(a, layer), g) for a, g in pairs]
    elif isinstance(layer, layers.Conv2DTranspose):
        pairs = [(windows(g, layer), a) for a, g in pairs]
    sides = (np.stack(parts, 1).astype(float) for parts in zip(*pairs, strict=True))
    p = tf.nn.softmax(logits).numpy().astype(float)
    left, right = (side.reshape(ROWS, 3, -1, side.shape[-1]) for side in sides)
    return left, right, p[:, :, None] * (np.eye(3) - p[:, None])


def explicit_scores(model, layer):
    left, right, curved = explicit_factors(model, layer)
    bases = [
        np.linalg.eigh(
            np.einsum("nti,ntj->ij", side[:, 0], side[:, 0])
            if np.array_equal(side[:, 0], side[:, 1])
            else np.einsum("ncti,ncd,ndtj->ij", side, curved, side)
        )[1]
        for side in (left, right)
    ]
    jacobians = np.einsum("ncti,ncto->ncio", left @ bases[0], right @ bases[1])
    diagonal = np.einsum("ncio,ncd,ndio->io", jacobians, curved, jacobians) / ROWS
    [gradients] = oracle.per_example(model, X, Y, weights=[layer.kernel])
    turned = bases[0].T @ gradients.reshape(ROWS, *diagonal.shape) @ bases[1]
    return np.einsum("qio,nio->qn", turned / (diagonal + DAMPING), turned) / ROWS


def test_convolutions_give_the_explicit_construction(shared, monkeypatch):
    monkeypatch.setattr(roots, "_BLOCK", 200)  # so that a batch takes several
    wide = layers.Conv2D(2, 2, name="wide")  # many positions, so it is formed and then turned
    deep = layers.Conv2D(3, 3, 3, name="deep")  # few, so its factors are turned
    back = layers.Conv2DTranspose(2, 2, name="back")  # its input is its right factor
    body = chain(wide, layers.Activation("tanh"), deep, layers.Activation("tanh"), back)
    model = classifier(X, lambda L, x: body(x))
    options = {"method": "ekfac", "damping": DAMPING, "weights": "*.kernel", "batch_size": 3}
    found = gradscope.influence(model, (X, Y), query=(X, Y), **options)
    want = sum(explicit_scores(model, layer) for layer in model.layers if layer.weights)
    oracle.assert_close(found["scores"], want, 1e-4)
    assert shared == {"back.kernel": "right"} | {
        f"{name}.kernel": "left" for name in ("wide", "deep", "head")
    }


@pytest.mark.parametrize(("kind", "want"), [(Tied, {"head.kernel": "left"}), (Unseeded, {})])
def test_a_factor_that_differs_between_columns_is_not_shared(shared, kind, want):
    x = floats(4, rows=ROWS)
    gradscope.rank(classifier(x, lambda L, x: kind()(x)), (x, Y), method="ekfac")
    assert shared == want


@pytest.mark.parametrize("counts", [(2,), (9,), (0, 1, 2), (3, 4, 1), (1, 7, 8, 0, 2)])
def test_a_covariance_counts_each_vector_once_whether_it_waited_or_not(counts):
    vectors = floats(6, rows=sum(counts))
    parts = [Covariance.of(tf.constant(p)) for p in np.split(vectors, np.cumsum(counts)[:-1])]
    for total in (reduce(Covariance.merge, parts), reduce(lambda a, b: b.merge(a), parts)):
        assert sum(map(len, total.waiting)) < 6
        oracle.assert_close(total.settled().value, vectors.T @ vectors, 1e-6)
