import json
import random
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from click.testing import CliRunner

import gradscope
from gradscope import GradscopeError
from gradscope.cli import main
from gradscope.run.checkpoints import checkpoint_files, find_checkpoints
from tests import oracle
from tests.analysis.training import support

SAMPLES = Path(__file__).parents[3] / "sample_models"


def assert_gradients(result, position, model, data):
    want = support.gradients(model, data)
    oracle.assert_all_close({n: result[f"history/gradient/{n}"][position] for n in result}, want)
    support.assert_record(result, position, want)


@pytest.mark.parametrize("make", [support.dense, support.two_by_two, support.unbuilt])
def test_steps_equal_train_on_batch_and_leave_a_live_model_alone(make):
    model, data = make()
    model.train_on_batch(*data)  # so that the optimiser has a state
    before = support.state(model), random.getstate()
    result = gradscope.track(model, data, steps=2, keep_gradients=True)
    assert (support.state(model), random.getstate()) == before
    assert result["history/step"].tolist() == [0, 1, 2]
    assert_gradients(result, 0, model, data)
    for step in (1, 2):
        old = support.values(model)
        model.train_on_batch(*data)
        assert_gradients(result, step, model, data)
        pairs = zip(old, support.values(model), strict=True)
        ratios = [np.linalg.norm(b - a) / np.linalg.norm(a) for a, b in pairs]
        oracle.assert_close([result[f"history/update_ratio/{n}"][step] for n in result], ratios)


def test_a_keras2_model_takes_steps():
    model, data = support.dense(tf_keras)
    model.layers[2].rate = 0.0  # Keras 2 draws its masks from TensorFlow's global state
    result = gradscope.track(model, data, steps=1, keep_gradients=True)
    assert_gradients(result, 0, model, data)
    model.train_on_batch(*data)
    assert_gradients(result, 1, model, data)


def test_batch_reduction_in_training_is_the_gradient_that_a_step_sees():
    model, (x, y) = support.dense()
    model.layers[2].rate = 0.0
    options = {"reduction": "batch", "training": True, "keep_gradients": True}
    result = gradscope.track(model, (x, y), steps=0, **options)
    with tf.GradientTape() as tape:
        loss = model.compute_loss(x, y, model(x, training=True))
    want = tape.gradient(loss, model.trainable_weights)
    oracle.assert_all_close({n: result[f"history/gradient/{n}"][0] for n in result}, want)


def test_an_unbuilt_model_stays_unbuilt():
    model, data = support.unbuilt()
    assert gradscope.track(model, data, steps=1)["encoder.kernel"].all()
    assert not model.built


def test_the_command_steps_with_the_saved_optimiser_state(tmp_path):
    folder = SAMPLES / "two_inputs"
    files = [str(folder / "model.keras"), str(folder / "data.npz")]
    arguments = ["--steps", "1", "--slice", ":6", "--keep-gradients", "--json"]
    done = CliRunner().invoke(main, ["track", *files, *arguments, "-o", str(tmp_path / "r.h5")])
    assert json.loads(done.stdout)["labels"] == ["step 0", "step 1"]
    model, arrays = keras.models.load_model(files[0]), np.load(files[1])
    data = [{k: arrays[k][:6] for k in keys} for keys in (("series", "features"), ("main", "aux"))]
    model.train_on_batch(*data)
    with gradscope.open(tmp_path / "r.h5") as result:
        assert_gradients(result, 1, model, data)


def test_dropout_in_a_saved_model_follows_the_seed(tmp_path):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.save(tmp_path / "m.keras")
    data = support.plain()[1]
    runs = [gradscope.track(tmp_path / "m.keras", data, steps=1, seed=s) for s in (0, 0, 1)]
    losses = [run["history/loss"][1] for run in runs]
    assert losses[0] == losses[1] != losses[2]


def test_steps_descend_the_loss_that_is_given():
    model, (x, y) = support.plain()
    data = x, np.eye(3, dtype="float32")[y]
    result = gradscope.track(model, data, steps=1, loss="mse", keep_gradients=True)
    model.compile("adam", "mse")
    model.train_on_batch(*data)
    assert_gradients(result, 1, model, data)


def test_checkpoints_go_in_natural_order_on_one_trace(tmp_path):
    calls = []

    class Counted(keras.layers.Layer):
        def call(self, x):
            calls.append(1)
            return x

    first, data = support.plain()
    model = keras.Sequential([keras.Input((4,)), *first.layers, Counted()])
    model.compile("adam", first.loss)
    want = []
    for number in (1, 2, 10):
        model.train_on_batch(*data)
        model.save_weights(tmp_path / f"epoch{number}.weights.h5")
        want.append(support.gradients(model, data))
    model.train_on_batch(*data)
    before, traces = support.state(model), []
    for pattern in ("epoch1.*", "*.h5"):  # the second also matches the first's result
        calls.clear()
        output = tmp_path / f"{len(traces)}.h5"
        result = gradscope.track(model, data, checkpoints=tmp_path / pattern, output=output)
        traces.append(len(calls))
    assert traces[0] == traces[1] and support.state(model) == before
    assert result.records["labels"] == [f"epoch{n}.weights.h5" for n in (1, 2, 10)]
    for position, gradients in enumerate(want):
        support.assert_record(result, position, gradients)
    output = tmp_path / "epoch2.weights.h5"
    with pytest.raises(GradscopeError, match="never overwritten"):
        gradscope.track(model, data, checkpoints=tmp_path / "e*", output=output, force=True)


def test_checkpoints_may_differ_in_their_normalisation(tmp_path):
    keras.utils.set_random_seed(0)
    scaler, (x, y) = keras.layers.Normalization(), support.plain()[1]
    model = keras.Sequential([keras.Input((4,)), scaler, keras.layers.Dense(3, "softmax")])
    model.compile("sgd", support.SPARSE)
    want = []
    for scale in (1, 5):
        scaler.adapt(x * scale)
        model.save(tmp_path / f"{scale}.keras")
        want.append(support.gradients(model, (x, y)))
    result = gradscope.track(tmp_path / "1.keras", (x, y), checkpoints=f"{tmp_path}/*.keras")
    for position, gradients in enumerate(want):
        support.assert_record(result, position, gradients)


def test_tensorflow_checkpoints_are_found_by_their_prefix(tmp_path):
    saver = tf.train.Checkpoint(value=tf.Variable(1.0))
    for _ in range(10):
        saver.save(tmp_path / "ckpt")
    prefixes = [tmp_path / f"ckpt-{n}" for n in range(1, 11)]
    for pattern in ("*", "ckpt-*", "*.index"):
        assert find_checkpoints(tmp_path / pattern) == prefixes
    assert find_checkpoints(tmp_path / "ckpt-?") == prefixes[:9]
    assert find_checkpoints(prefixes[::-1]) == prefixes[::-1]
    assert sorted(checkpoint_files(prefixes[:1])) == sorted(tmp_path.glob("ckpt-1.*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either steps="),
        ({"steps": 1, "checkpoints": "a"}, "either steps="),
        ({"steps": -1}, "whole number"),
        ({"steps": 1, "of": "output"}, "follows the loss"),
        ({"steps": 1, "learning_rate": 0}, "above 0"),
        ({"checkpoints": "absent*"}, "no checkpoint matches"),
        ({"checkpoints": SAMPLES}, "is a folder"),
        ({"checkpoints": SAMPLES / "two_inputs/model.keras"}, "do not fit"),
        ({"steps": 1}, "no optimiser"),
    ],
)
def test_mistakes_are_explained(arguments, message):
    model, data = support.plain()
    model.compile(None, model.loss)
    with pytest.raises(GradscopeError, match=message):
        gradscope.track(model, data, **arguments)
