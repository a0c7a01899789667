"""Whole models in every format come back with their weights, loss and optimiser."""

import hashlib
import shutil
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from gradscope.base.errors import GradscopeError
from gradscope.models.loading import is_model, is_weights, open_model
from tests.models.helpers import (
    FORMATS,
    KERAS2,
    SAMPLES,
    X,
    Y,
    assert_same,
    edit_config,
    loss_of,
    opened,
    save,
    small,
)

every_format = pytest.mark.parametrize(("lib", "name"), FORMATS, indirect=["lib"])


@pytest.mark.parametrize("name", ["model.h5", "model.keras", "saved_model"])
@pytest.mark.parametrize(
    "folder", ["cnn-tf2.10.1", "cnn-tf2.15.1", "text-tf2.10.1", "text-tf2.15.1"]
)
def test_keras2_files_give_the_gradients_that_their_version_computed(folder, name):
    data, expected = (np.load(KERAS2 / folder / f) for f in ("data.npz", "expected.npz"))
    assert is_model(KERAS2 / folder / name)
    result = opened(KERAS2 / folder / name, None, optimizer=True)
    model = result.model
    assert result.optimizer_problem is None
    assert model.optimizer.iterations > 0
    weights = [model.weights[int(key)] for key in expected]
    assert len(weights) == len(model.trainable_weights)
    for row in range(5):
        x, y = (tf.constant(data[key][row : row + 1]) for key in "xy")
        with tf.GradientTape() as tape:
            loss = model.compiled_loss(y, model(x, training=False))
        for key, gradient in zip(expected, tape.gradient(loss, weights), strict=True):
            actual = tf.convert_to_tensor(gradient)
            np.testing.assert_allclose(actual, expected[key][row], rtol=1e-4, atol=1e-6)


@every_format
def test_the_next_training_step_is_the_one_the_original_takes(lib, name, tmp_path):
    model = small(lib, lib.layers.BatchNormalization())
    model.compile(lib.optimizers.Adam(0.05), lib.losses.MeanAbsoluteError("sum"), run_eagerly=True)
    model.train_on_batch(X, Y)
    path = save(model, tmp_path / name).rename(tmp_path / "MODEL.BIN")  # content decides
    result = opened(path, optimizer=True)
    assert (result.optimizer_problem, result.loss_problem, result.notes) == (None, None, [])
    assert [x.name for x in result.model.layers] == [x.name for x in model.layers]
    result.model.run_eagerly = True
    for one in (model, result.model):
        one.train_on_batch(X, Y)
    assert_same(result.model, model)


@every_format
def test_loss_weights_survive_a_missing_metric_and_optimiser(lib, name, tmp_path):
    class Mine(lib.optimizers.SGD):
        pass

    def my_metric(y, p):
        return tf.reduce_mean(p)

    inputs = lib.Input((4,))
    model = lib.Model(inputs, {n: lib.layers.Dense(2, name=n)(inputs) for n in "ab"})
    losses = {"a": "mse", "b": lib.losses.MeanAbsoluteError()}
    model.compile(Mine(), losses, loss_weights={"a": 2.0, "b": 0.25}, metrics={"a": [my_metric]})
    result = opened(save(model, tmp_path / name), optimizer=True)
    out = model(X)
    expected = 2 * np.mean((out["a"] - Y) ** 2) + 0.25 * np.mean(abs(out["b"] - Y))
    assert loss_of(result.model, y={"a": Y, "b": Y}) == pytest.approx(expected, rel=1e-5)
    assert "'Mine'" in result.optimizer_problem


@pytest.mark.parametrize("lib", ["keras", "tf_keras"], indirect=True)
def test_a_model_saved_without_a_loss_stays_uncompiled(lib, tmp_path):
    result = opened(save(small(lib), tmp_path / "m.keras"), optimizer=True)
    assert not getattr(result.model, "loss", None)
    assert result.loss_problem is None
    assert "no optimiser" in result.optimizer_problem


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "m"])
def test_keras2_operator_layers_and_nested_bases_need_no_trust(name, tmp_path):
    base = small(tf_keras, tf_keras.layers.BatchNormalization())
    base.compile("sgd", lambda y, p: p)  # an inner model's loss is of no concern
    base.trainable = False
    inputs = tf_keras.Input((4,))
    x = base(inputs / 2.0 - 1, training=False)
    x = tf.concat([tf.nn.gelu(x), tf.reduce_mean(x[:, :1] ** 2, 1, keepdims=True)], axis=1)
    x = tf.reshape(tf.cast(tf.clip_by_value(x, -1, 1), "float32"), [tf.shape(x)[0], 3])
    x = tf.stack([tf_keras.activations.relu(x), tf_keras.backend.exp(x)], 1)[:, 0, :]
    model = tf_keras.Model(inputs, tf_keras.layers.Dense(2)(tf.convert_to_tensor(x)))
    assert_same(opened(save(model, tmp_path / name)).model, model)


def test_a_tensorflow_function_as_activation(tmp_path):
    model = small(keras, keras.layers.Dense(3, activation=tf.nn.leaky_relu))
    assert_same(opened(save(model, tmp_path / "m.keras")).model, model)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_precision_is_kept(policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    try:
        model = small(keras)
        model.compile("adam", "mse", run_eagerly=True)
        model.train_on_batch(X, Y)
    finally:
        keras.config.set_dtype_policy("float32")
    result = opened(save(model, tmp_path / "m.keras"), optimizer=True)
    assert result.optimizer_problem is None
    assert result.model.layers[1].dtype_policy.name == policy
    np.testing.assert_array_equal(result.model(X), model(X))
    pairs = zip(result.model.optimizer.variables, model.optimizer.variables, strict=True)
    assert all(np.array_equal(ours, theirs) for ours, theirs in pairs)


@pytest.mark.parametrize(("lib", "name"), FORMATS[::2], indirect=["lib"])
def test_adapted_preprocessing_with_string_and_dict_inputs(lib, name, tmp_path):
    x = {"text": tf.constant([["a b"], ["b c"]]), "size": tf.constant(X[:2])}
    words, scale = lib.layers.TextVectorization(output_mode="count"), lib.layers.Normalization()
    words.adapt(x["text"])
    scale.adapt(X * 3 + 1)
    inputs = {"text": lib.Input((1,), dtype="string"), "size": lib.Input((4,))}
    counts = lib.layers.Dense(2)(lib.layers.Flatten()(words(inputs["text"])))
    model = lib.Model(inputs, lib.layers.Concatenate()([counts, scale(inputs["size"])]))
    np.testing.assert_allclose(opened(save(model, tmp_path / name)).model(x), model(x))


def test_an_unzipped_model(tmp_path):
    model = small(keras)
    model.save(tmp_path / "m", zipped=False)
    assert is_model(tmp_path / "m") and not is_weights(tmp_path / "m")
    assert_same(opened(tmp_path / "m").model, model)


def test_a_saved_model_with_nothing_to_call(tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path))
    with pytest.raises(GradscopeError, match="has no endpoint"):
        open_model(tmp_path)


def test_missing_packages_are_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tf_keras", None)
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    for name in ("model.h5", "model.keras", "saved_model"):
        with pytest.raises(GradscopeError, match="pip install 'tf-keras=="):
            open_model(KERAS2 / "cnn-tf2.15.1" / name)
    path = shutil.copy(SAMPLES / "mlp" / "model.keras", tmp_path)
    edit_config(path, lambda config: config.update(module="keras_hub.src.models"))
    with pytest.raises(GradscopeError, match="pip install keras-hub"):
        open_model(path)


def test_the_digest_covers_the_model_and_the_code():
    files = SAMPLES / "autoencoder" / "model.keras", SAMPLES / "autoencoder" / "layers.py"
    result = open_model(files[0], code=str(files[1]))
    assert result.files == files
    assert result.digest == hashlib.sha256(b"".join(f.read_bytes() for f in files)).hexdigest()


def test_live_models():
    model = keras.Sequential([keras.layers.Dense(2)])
    with pytest.raises(GradscopeError, match="needs data"):
        opened(model, None)
    result = opened(model)
    assert result.model is model and model.built and result.digest is None
    assert "freshly initialised" in result.notes[0]
    assert opened(model, None).notes == []
    with pytest.raises(GradscopeError, match="not a Dense"):
        open_model(keras.layers.Dense(2))
