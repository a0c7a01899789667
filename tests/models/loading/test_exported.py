"""SavedModels from `model.export()`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradscope
from gradscope import GradscopeError
from tests import oracle
from tests.building import chain, classes, classifier, floats

X, Y, LOSS = floats(6, 2), classes(), "sparse_categorical_crossentropy"


@pytest.mark.parametrize(
    ("make", "method"),
    [
        (lambda L: chain(L.Conv1D(3, 2, name="first"), L.BatchNormalization()), "rule"),
        (lambda L: L.LSTM(3, name="first"), "rule"),
    ],
)
def test_weights_and_inputs_have_the_models_gradients(tmp_path, make, method):
    model = classifier(X, lambda L, x: make(L)(x))
    model.get_layer("head").bias.assign([30, 0, 0])  # a clipped loss would have no gradient
    model.export(tmp_path, verbose=False)
    result = gradscope.per_example(tmp_path, (X, Y), loss=LOSS)
    names = list(gradscope.Scope(model).norms(X, Y))
    assert sorted(result) == sorted(names)
    oracle.assert_all_close({name: result[name] for name in names}, oracle.per_example(model, X, Y))
    assert all(t["method"].startswith(method) for t in result.tensors if "method" in t)
    want = oracle.input_gradients(lambda x, n: oracle.example_loss(model, x, Y[n : n + 1]), X)
    oracle.assert_all_close(gradscope.input_gradients(tmp_path, (X, Y), loss=LOSS), [want])
    with pytest.raises(GradscopeError, match="no layers to look at"):
        gradscope.intermediate(tmp_path, (X, Y), loss=LOSS)


def test_a_graph_that_writes_a_file_needs_trust(tmp_path):
    def writing(x):
        tf.io.write_file(str(tmp_path / "written"), "")
        return 2 * x

    archive = keras.export.ExportArchive()
    archive.add_endpoint("serve", writing, [tf.TensorSpec((None, 6, 2))])
    archive.write_out(tmp_path / "model", verbose=False)
    with pytest.raises(GradscopeError, match="WriteFile"):
        gradscope.input_gradients(tmp_path / "model", X, of="output")
    assert not (tmp_path / "written").exists()
    result = gradscope.input_gradients(tmp_path / "model", X, of="output", trust=True)
    oracle.assert_all_close(result, [np.full_like(X, 2)])
