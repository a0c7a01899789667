"""Code inside a model file runs only with trust."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from gradscope.base.errors import GradscopeError
from gradscope.models.loading import open_model
from tests.models.helpers import FORMATS, X, assert_same, edit_config, loss_of, opened, save, small


@pytest.mark.parametrize(("lib", "name"), FORMATS, indirect=["lib"])
def test_a_lambda_layer_needs_trust(lib, name, tmp_path):
    model = small(lib, lib.layers.Lambda(lambda x: tf.square(x) + np.float32(1)))
    path = save(model, tmp_path / name)
    with pytest.raises(GradscopeError, match=r"Lambda.*\n.*--trust"):
        open_model(path)
    assert_same(opened(path, trust=True).model, model)


@pytest.mark.parametrize("lib", ["keras", "tf_keras"], indirect=True)
def test_a_lambda_loss_needs_trust_only_for_the_loss(lib, tmp_path):
    model = small(lib)
    model.compile("sgd", lambda y, p: (y - p) ** 4, metrics=[lambda y, p: p])
    path = save(model, tmp_path / "m.keras")
    assert "--trust" in opened(path).loss_problem
    assert loss_of(opened(path, trust=True).model) == pytest.approx(loss_of(model))


def with_activation(lib, path, activation):
    def edit(config):
        config["config"]["layers"][1]["config"]["activation"] = activation

    return edit_config(save(small(lib), path), edit)


@pytest.mark.parametrize("lib", ["keras", "tf_keras"], indirect=True)
@pytest.mark.parametrize("kind", ["function", "Thing"])
def test_a_config_cannot_import_a_module(lib, kind, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("def double(x): return 2 * x")
    monkeypatch.syspath_prepend(tmp_path)
    node = {"module": "planted", "class_name": kind, "config": "double", "registered_name": None}
    with pytest.raises(GradscopeError, match="--code"):
        open_model(with_activation(lib, tmp_path / "m.keras", node))
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    "node",
    [
        {"module": "builtins", "class_name": "function", "config": "print"},
        {"module": "builtins", "class_name": "function", "config": "x", "registered_name": "print"},
        {"module": "keras.utils", "class_name": "function", "config": "set_random_seed"},
        {"module": "keras.utils", "class_name": "set_random_seed", "config": {}},
    ],
)
def test_a_config_cannot_call_what_is_not_arithmetic(node, tmp_path):
    with pytest.raises(GradscopeError, match="--trust"):
        open_model(with_activation(tf_keras, tmp_path / "m.keras", node))


@pytest.mark.parametrize("symbol", ["io.read_file", "raw_ops.ReadFile", "print", "numpy_function"])
def test_an_operator_layer_cannot_name_any_symbol(symbol, tmp_path):
    inputs = tf_keras.Input((4,))
    path = save(tf_keras.Model(inputs, tf.abs(inputs)), tmp_path / "m.keras")
    edit_config(path, lambda c: c["config"]["layers"][1]["config"].update(function=symbol))
    with pytest.raises(GradscopeError, match=f"a call to 'tf.{symbol}'"):
        open_model(path)


def test_a_saved_graph_that_writes_files_needs_trust(tmp_path):
    log = tmp_path / "log.txt"

    class Logging(tf_keras.layers.Layer):
        def call(self, x):
            tf.io.write_file(str(log), "called")
            return x

    path = save(small(tf_keras, Logging()), tmp_path / "m")
    with pytest.raises(GradscopeError, match="'WriteFile'"):
        open_model(path)
    assert not log.exists()
    opened(path, trust=True).model(X)
    assert log.exists()


def test_a_layer_that_reads_a_file_needs_trust(tmp_path):
    path = save(small(keras), tmp_path / "m.keras")
    edit_config(path, lambda c: c["config"]["layers"][1]["config"].update(vocabulary="words.txt"))
    with pytest.raises(GradscopeError, match=r"reads the file 'words\.txt'"):
        open_model(path)
