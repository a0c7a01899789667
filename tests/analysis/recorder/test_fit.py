"""The recorder takes what `fit` takes, and changes nothing."""

import errno

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from click.testing import CliRunner
from keras import layers, optimizers

import gradscope
from gradscope.analysis.recorder.tape import Tape
from gradscope.cli import main
from tests.analysis.recorder.support import (
    BATCH,
    ROWS,
    X,
    Y,
    fly,
    logarithm,
    net,
    noisy,
    spoilt,
    told,
)

ROW = 700  # position 12 of step 43
BAD = spoilt(X, ROW, -1)
slow = pytest.mark.slow


class Batches(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__()
        self.x = x

    def __len__(self):
        return ROWS // BATCH

    def __getitem__(self, n):
        return self.x[n * BATCH : (n + 1) * BATCH], Y[n * BATCH : (n + 1) * BATCH]


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0], training=True) - data[1]) ** 2)
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": loss}


def own_step(front):
    model = OwnStep([keras.Input((4,)), *net(front).layers])
    model.compile(optimizers.SGD(0.02))
    return model


def unknown_length(x):
    rows = tf.data.Dataset.from_tensor_slices((x, Y)).filter(lambda *_: True)
    return (rows.batch(BATCH),)


def arrays(x):
    return x, Y


def accumulating():
    return optimizers.Adam(0.01, gradient_accumulation_steps=3)


WAYS = [
    pytest.param(lambda f: net(f, steps_per_execution=7), unknown_length, id="strides"),
    pytest.param(lambda f: net(f, lib=tf_keras), arrays, id="keras 2"),
    pytest.param(own_step, lambda x: (Batches(x),), id="own step, PyDataset"),
    pytest.param(lambda f: net(f, accumulating, declared=False), arrays, id="accumulating"),
    pytest.param(lambda f: net(f, jit_compile=True), arrays, id="xla", marks=slow),
    pytest.param(
        lambda f: net(f, lib=tf_keras, steps_per_execution=7),
        arrays,
        id="keras 2 in strides",
        marks=slow,
    ),
]


@pytest.mark.parametrize(("build", "given"), WAYS)
def test_a_healthy_run_is_bit_identical_and_leaves_nothing(build, given, tmp_path):
    model = build(noisy)
    recorder, said = fly(model, tmp_path, *given(X), epochs=2)
    plain, data = build(noisy), given(X)
    plain.fit(*data, batch_size=BATCH if data[1:] else None, epochs=2, shuffle=False, verbose=0)
    np.testing.assert_equal(model.get_weights(), plain.get_weights())
    assert (recorder.result, said, list(tmp_path.iterdir())) == (None, [], [])
    assert "FlightRecorder" not in repr(model.train_function)


@pytest.mark.parametrize(("build", "given"), WAYS)
def test_the_row_is_found(build, given, tmp_path):
    model = build(lambda lib: [*logarithm(lib), *noisy(lib)])
    recorder, _ = fly(model, tmp_path, *given(BAD), rows=(BAD, Y))
    assert told(recorder) == ("non-finite", 43, "non-finite", "own", [ROW])


@pytest.mark.parametrize("declared", [True, False])
def test_a_failure_in_the_first_step_keeps_the_weights_before_it(tmp_path, declared):
    def build():
        return net(optimizer=optimizers.Adagrad, declared=declared)

    recorder, _ = fly(build(), tmp_path, spoilt(X, 3, np.nan), Y)
    assert told(recorder)[:3] == ("non-finite", 0, "non-finite") and told(recorder)[4] == [3]
    fresh, kept = build(), keras.saving.load_model(tmp_path / "failure.keras")
    fresh(X)
    np.testing.assert_equal(kept.get_weights(), fresh.get_weights())
    np.testing.assert_allclose(kept.optimizer.variables[-1], 0.1)


def test_shuffled_weighted_named_rows_beside_other_callbacks(tmp_path):
    x, y = spoilt(X, ROW, np.inf), (Y[:, 0] > 0).astype(int)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(2, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(ROWS, seed=1).batch(BATCH)
    rows = rows.map(lambda x, y: (x + tf.random.normal(tf.shape(x), stddev=1e-3), y))
    logger = gradscope.GradientLogger((X[:8], y[:8]), output=tmp_path / "h.h5")
    others, weights = [keras.callbacks.TerminateOnNaN(), logger], {0: 1.0, 1: 3.0}
    recorder, _ = fly(model, tmp_path, rows, rows=(x, y), callbacks=others, class_weight=weights)
    assert told(recorder)[2:] == ("non-finite", "input 'input'", [ROW])
    with np.load(tmp_path / "failure.npz") as batch:
        assert batch["sample_weight"].tolist() == [weights[label] for label in batch["y"]]


def test_a_dataset_in_data_is_left_alone_until_training_ends(tmp_path):
    def shuffled():
        rows = tf.data.Dataset.from_tensor_slices((X, spoilt(Y, ROW, 300)))
        return rows.shuffle(ROWS, seed=3).batch(BATCH)

    model, rows = net(optimizer=optimizers.Adam), shuffled()
    recorder, said = fly(model, tmp_path, rows, rows=rows, epochs=3)
    plain = net(optimizer=optimizers.Adam)
    plain.fit(shuffled(), epochs=3, shuffle=False, verbose=0)
    np.testing.assert_equal(model.get_weights(), plain.get_weights())
    assert told(recorder)[4] == [] and "other rows on each pass" in said[-1]


def test_sample_weights_part_rows_that_are_otherwise_the_same(tmp_path):
    x, y, weights = X.round(), X[:, :1].round(), spoilt(np.ones((ROWS, 1)), ROW, 1e9)[:, 0]
    recorder, _ = fly(net(), tmp_path, x, y, rows=(x, y, weights), sample_weight=weights)
    assert told(recorder)[4] == [ROW]


def test_noise_and_skipped_steps_raise_no_alarm(tmp_path):
    heavy = Y + np.random.default_rng(0).standard_t(4, Y.shape).astype("float32")
    recorder = gradscope.FlightRecorder(tmp_path / "f.h5")
    net().fit(X[:400], heavy[:400], batch_size=1, verbose=0, callbacks=[recorder])
    assert recorder.result is None

    def scaler():
        return optimizers.LossScaleOptimizer(optimizers.SGD(0.02), initial_scale=2.0**40)

    model = net(lambda _: [layers.Dense(4, dtype="mixed_float16")], scaler)
    assert fly(model, tmp_path, X, Y)[1] == [] and model.optimizer.inner_optimizer.iterations < 70


def test_it_never_overwrites_and_the_result_is_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "failure.keras").write_text("mine")
    x = spoilt(X, ROW, np.nan)
    model = net()
    fly(model, tmp_path, x, Y, stop=False)
    assert model.optimizer.iterations == 80 and (tmp_path / "failure.keras").read_text() == "mine"
    assert {path.name for path in tmp_path.glob("*-2.*")} == {
        f"failure-2.{e}" for e in ("h5", "keras", "npz")
    }
    shown = CliRunner().invoke(main, ["show", "failure-2.h5"]).stdout
    assert "from step 43 in epoch 1" in shown and "input[0] = nan" in shown
    assert CliRunner().invoke(main, ["doctor", "failure-2.keras", "failure-2.npz"]).exit_code == 1
    page = gradscope.report("failure-2.h5", output="page.html").read_text()
    assert "position 12 of the batch" in page and "<svg" in page


def test_rows_can_be_kept_out_of_the_files(tmp_path):
    recorder = gradscope.FlightRecorder(tmp_path / "f.h5", samples=False)
    with pytest.warns(RuntimeWarning, match="position 3 of the batch"):
        net().fit(spoilt(X, 3, np.nan), Y, shuffle=False, verbose=0, callbacks=[recorder])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["f.h5", "f.keras"]
    assert "samples/index" not in recorder.result


def test_a_full_disk_loses_only_the_files(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.replace", full)
    recorder, said = fly(net(), tmp_path, spoilt(X, ROW, np.nan), Y)
    assert told(recorder)[1] == 43 and not list(tmp_path.iterdir())
    assert sum("the disk is full" in text for text in said) == 3


def test_a_fault_of_its_own_never_stops_training(tmp_path, monkeypatch):
    monkeypatch.setattr(Tape, "keep", lambda *_: 1 / 0)
    model = net()
    _, said = fly(model, tmp_path, X, Y)
    assert model.optimizer.iterations == 80 and "off for the rest" in said[0]


def test_it_says_at_the_start_where_it_cannot_record(tmp_path):
    with tf.distribute.OneDeviceStrategy("/cpu:0").scope():
        model = net()
    assert "distribution strategy" in fly(model, tmp_path, X[:32], Y[:32])[1][0]
    with pytest.raises(gradscope.GradscopeError, match="does not exist"):
        gradscope.FlightRecorder(tmp_path / "absent" / "f.h5")
