"""Six common questions, each on its sample and against the oracle."""

import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradscope
from tests import oracle

SAMPLES = Path(__file__).parents[2] / "sample_models"
LOSS = "sparse_categorical_crossentropy"


def sample(name, rows=None, **objects):
    model = keras.saving.load_model(SAMPLES / name / "model.keras", custom_objects=objects)
    with np.load(SAMPLES / name / "data.npz") as data:
        return model, {key: data[key][:rows] for key in data}


@pytest.mark.long
def test_per_example_gradients_of_a_subclassed_lenet():
    twin, data = sample("lenet5", 256)
    folder, picked = SAMPLES / "lenet5_subclassed", slice(None, None, 8)
    want = oracle.per_example(twin, data["x"][picked], data["y"][picked])

    live = runpy.run_path(folder / "lenet.py")["LeNet5"]()
    live(data["x"][:1])
    live.set_weights(twin.get_weights())
    saved = (folder / "lenet.weights.h5", SAMPLES / "lenet5" / "data.npz")
    for got in (
        gradscope.Scope(live, loss=LOSS).per_example(data["x"], data["y"]),
        gradscope.per_example(*saved, code=f"{folder}/lenet.py:LeNet5", loss=LOSS, slice=":256"),
    ):
        assert [len(array) for array in got.values()] == [256] * 10
        assert got["dense1.kernel"].shape == (256, 256, 120)
        oracle.assert_all_close({name: got[name][picked] for name in got}, want)


def test_before_and_after_a_training_step():
    model, data = sample("lenet5", 16)
    x, y, scope = data["x"], data["y"], gradscope.Scope(model)
    seen = []
    for _ in range(2):
        seen.append(scope.aggregate(x, y))
        oracle.assert_all_close(seen[-1], [g.mean(0) for g in oracle.per_example(model, x, y)])
        model.train_on_batch(x, y)
    assert not np.allclose(seen[0]["dense1.kernel"], seen[1]["dense1.kernel"])


def test_each_layers_output_against_the_input():
    model, data = sample("lenet5", 4)
    result = gradscope.input_gradients(model, data["x"], of="layer:*")
    layers = [layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]
    assert [name.partition("@")[2] for name in result] == [layer.name for layer in layers]
    for name, layer in list(zip(result, layers, strict=True))[:-1]:
        part = keras.Model(model.inputs[0], layer.output)
        want = oracle.input_gradients(lambda x, _, part=part: tf.reduce_sum(part(x)), data["x"])
        oracle.assert_close(result[name], want)
    assert "output_layer ends in a softmax" in result.warnings[0]


def test_the_last_layer_alone():
    model, data = sample("mlp")
    result = gradscope.per_example(model, (data["x"], data["y"]), weights="last")
    assert result["head.kernel"].shape == (128, 512, 100)
    want = oracle.per_example(model, data["x"], data["y"], weights=model.weights[-2:])
    oracle.assert_all_close(result, want)


def test_the_last_layer_does_not_differentiate_those_below():
    @tf.custom_gradient
    def trap(x):
        return tf.identity(x), lambda _: pytest.fail("differentiated below the last layer")

    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(3), layers.Lambda(trap), layers.Dense(2)]
    )
    got = gradscope.Scope(model, loss="mse", weights="last").per_example(np.eye(3), np.ones((3, 2)))
    assert [array.shape for array in got.values()] == [(3, 3, 2), (3, 2)]


@pytest.mark.long
def test_an_embeddings_indexed_slices():
    model, data = sample("text_lstm")
    x, y = data["x"], data["y"]
    with tf.GradientTape() as tape:
        loss = oracle.example_loss(model, x, y)
    raw = tape.gradient(loss, model.trainable_weights)
    entry = gradscope.shapes(model, (x, y)).records["shapes"][0]
    assert entry["kind"] == "indexed_slices"
    assert entry["values_shape"] == raw[0].values.shape == [1200, 50]
    assert (entry["shape"], entry["unique_rows"]) == ([2000, 50], len(np.unique(x)))
    assert gradscope.shapes(model).records["shapes"][0]["unique_rows"] is None
    oracle.assert_all_close(gradscope.aggregate(model, (x, y)), map(oracle.dense, raw))


def test_mean_absolute_gradient_with_several_inputs_and_an_auxiliary_loss():
    model, data = sample("two_inputs", 16)
    x, y = ({key: data[key] for key in keys} for keys in (model.input, model.output))
    want = oracle.per_example(model, x, y)
    result = gradscope.aggregate(model, SAMPLES / "two_inputs" / "data.npz", slice=":16")
    got = {name: abs(gradient).mean() for name, gradient in result.items()}
    oracle.assert_all_close(got, [abs(gradient.mean(0)).mean() for gradient in want])


def test_mean_absolute_gradient_with_no_labels():
    folder = SAMPLES / "autoencoder"
    objects = runpy.run_path(folder / "layers.py")
    model, data = sample("autoencoder", 16, **{k: v for k, v in objects.items() if callable(v)})
    paths = folder / "model.keras", folder / "data.npz"
    result = gradscope.aggregate(*paths, code=str(folder / "layers.py"), slice=":16")
    got = {name: abs(gradient).mean() for name, gradient in result.items()}
    want = oracle.per_example(model, data["x"])
    oracle.assert_all_close(got, [abs(gradient.mean(0)).mean() for gradient in want])
