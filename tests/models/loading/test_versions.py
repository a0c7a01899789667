"""A file means what it meant in the Keras that saved it, or says which Keras it needs."""

import io
import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

import gradscope
from gradscope import GradscopeError
from gradscope.models import runtime
from gradscope.models.loading import libraries
from tests import oracle
from tests.building import classes, classifier, ids, shaken
from tests.models import helpers
from tests.models.helpers import SAMPLES, X, Y, members, opened, save, small, write_archive


def saved_by(version, model, path):
    metadata = {"metadata.json": json.dumps({"keras_version": version})}
    return write_archive(path, members(save(model, path)) | metadata)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize(("version", "masked"), [("3.10.0", True), ("3.16.0", False)])
def test_masks_reach_as_far_as_they_did(tmp_path, version, masked):
    x, y = ids(6), classes()
    stack = [
        layers.Embedding(12, 4, mask_zero=True),
        layers.Bidirectional(layers.GRU(2, return_sequences=True)),
        layers.LSTM(3, return_sequences=True),
        layers.TimeDistributed(layers.Dense(3)),
        layers.GlobalAveragePooling1D(),
    ]
    model = shaken(keras.Sequential([keras.Input((6,), dtype="int32"), *stack]))
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    default = layers.LSTM(1).supports_masking
    result = gradscope.per_example(saved_by(version, model, tmp_path / "m.keras"), (x, y))

    values = tf.identity(stack[1](stack[0](x), mask=tf.constant(x != 0)))
    for layer in stack[2:]:
        values = tf.identity(layer(values, mask=tf.constant(x != 0) if masked else None))
    oracle.assert_close(result["examples/loss"], model.loss.call(y, values))
    assert any("their mask" in note for note in result.notes) == (masked != default)
    assert layers.LSTM(1).supports_masking == default


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer["config"]["kernel_initializer"]["config"].update(axes=None),
        lambda layer: layer.update(class_name="FutureDense"),
    ],
)
def test_a_newer_keras_is_named(tmp_path, change):
    path = saved_by("3.99.1", small(keras), tmp_path / "m.keras")
    helpers.edit_config(path, lambda config: change(config["config"]["layers"][1]))
    with pytest.raises(GradscopeError, match=rf"3\.99\.1.* {keras.__version__}.*pip") as error:
        opened(path)
    assert "code" not in str(error.value).replace(str(path), "")


def test_keras_1_is_named_and_its_way_out_works(tmp_path):
    model, path = small(tf_keras), tmp_path / "old.h5"
    with h5py.File(save(model, path), "r+") as file:
        file.attrs["keras_version"] = file["model_weights"].attrs["keras_version"] = "1.2.2"
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": []})
    with pytest.raises(GradscopeError, match=r"Keras 1\.2\.2.*\n.*--code FILE.py:Name"):
        opened(path)
    source = "import keras\nfrom tests.models.helpers import small\nmake = lambda: small(keras)"
    (tmp_path / "net.py").write_text(source)
    helpers.assert_same(opened(path, code=f"{tmp_path / 'net.py'}:make").model, model)


def test_keras_2_on_windows(tmp_path):
    model = small(tf_keras, tf_keras.layers.Reshape((3, 1)), tf_keras.layers.GRU(2))
    contents = members(save(model, tmp_path / "m.keras"))
    with h5py.File(io.BytesIO(contents["model.weights.h5"])) as file:
        file.visit((names := []).append)
        with h5py.File(windows := io.BytesIO(), "w") as target:
            for name in (name for name in names if name.endswith("vars")):
                owner = name.removesuffix("vars").rstrip("/").replace("/", "\\")
                file.copy(name, target, f"{owner}/vars")
    path = write_archive(tmp_path / "w.keras", contents | {"model.weights.h5": windows.getvalue()})
    helpers.assert_same(opened(path).model, model)


def test_the_advice_for_tf_keras_keeps_this_tensorflow(tmp_path, monkeypatch):
    path = save(small(tf_keras), tmp_path / "m.h5")
    monkeypatch.setattr(libraries, "has_keras2", lambda: False)
    with pytest.raises(GradscopeError, match=rf"tf-keras=={tf.__version__[:4]}\.\*"):
        opened(path)


def test_an_older_keras_is_refused(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.9.2")
    with pytest.raises(GradscopeError, match=r"Keras 3\.9\.2, and gradscope needs 3\.10"):
        runtime.import_tensorflow()


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*/*.keras")), ids=lambda p: p.parent.name)
def test_the_samples_come_from_the_oldest_keras(path):
    assert json.loads(members(path)["metadata.json"])["keras_version"].startswith("3.10.")


@pytest.mark.parametrize("mode", ["r", "a"])
def test_files_that_the_caller_has_open(tmp_path, mode):
    model, path = small(keras), tmp_path / "data.h5"
    with h5py.File(path, "w") as file:
        file["x"], file["y"] = X, Y * (mode == "r")
    with h5py.File(save(model, tmp_path / "m.h5")), h5py.File(path, mode) as file:
        if mode == "a":
            del file["y"]
            file["y"] = Y
        loss = gradscope.aggregate(tmp_path / "m.h5", path, loss="mse")["examples/loss"]
        assert file["x"].shape == X.shape
    oracle.assert_close(loss, np.mean((model(X) - Y) ** 2, axis=1))


def test_a_masked_functional_model_opens_from_h5(tmp_path):
    x = ids(6)
    model = classifier(x, lambda L, x: L.LSTM(3)(L.Embedding(12, 4, mask_zero=True)(x)))
    helpers.assert_same(opened(save(model, tmp_path / "m.h5")).model, model, x)
