"""Norms where float32 squares would underflow, overflow or cancel."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradscope
from tests import oracle
from tests.building import classes, classifier, floats, ids
from tests.engine.test_every_form import Tied

CASES = {
    "one position": (floats(5000), lambda L, x: L.Dense(8)(x)),
    "gram matrices": (floats(2, 24), lambda L, x: L.Dense(24)(x)),
    "formed": (floats(40, 70), lambda L, x: L.Dense(70)(0.1 * x)),
    "table": (ids(6, 60), lambda L, x: L.Embedding(60, 800)(x) / 100),
    "tied table": (ids(4, 60), lambda L, x: Tied()(x)),
}


@pytest.mark.parametrize("case", CASES)
def test_each_row_is_accurate_at_any_scale(case):
    x, body = CASES[case]
    model, y, scales = classifier(x, body), classes(), np.float32([1e-25, 1, 1e20, 0, 1e-16])
    got = gradscope.Scope(model).norms(x, y, scales)
    for norms, gradient in zip(got.values(), oracle.per_example(model, x, y), strict=True):
        np.testing.assert_allclose(norms, scales * oracle.norms(gradient), rtol=1e-3)


def test_a_shared_layer_on_pairs_that_nearly_cancel():
    a, b, shared = keras.Input((32,)), keras.Input((32,)), layers.Dense(32, use_bias=False)
    model = keras.Model([a, b], ops.sum(shared(a) - shared(b), -1, keepdims=True))
    model.compile(loss="mae")
    first = floats(32)
    second = first + np.float32([1, 1e-2, 1e-3, 1e-4, 0])[:, None] * floats(32, seed=1)
    got = gradscope.Scope(model).norms([first, second], np.full((5, 1), 100.0))
    want = np.linalg.norm(first.astype(float) - second, axis=1) * np.sqrt(32)
    np.testing.assert_allclose(*got.values(), want, rtol=1e-3)
