import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradscope
from gradscope import GradientLogger, GradscopeError
from tests import oracle
from tests.analysis.training import support


def fit(model, data, *callbacks, epochs=2, **settings):
    x, y, weights = (*data, None, None)[:3]
    settings |= {"sample_weight": weights, "batch_size": 3, "epochs": epochs, "verbose": 0}
    model.fit(x, y, callbacks=list(callbacks), **settings)


def column(path, name):
    with gradscope.open(path) as result:
        return result[f"history/{name}"][:].tolist()


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (support.dense, [0, 3, 6]),
        (support.two_by_two, [0, 3, 6]),
        (support.unbuilt, [1, 3, 6]),
        (lambda: support.dense(tf_keras), [0, 3, 6]),
    ],
    ids=["dropout", "two-by-two", "unbuilt", "keras2"],
)
def test_it_logs_the_right_gradient_and_training_is_bit_identical(tmp_path, make, steps):
    def outcome(logged):
        model, data = make()
        probe = tf.data.Dataset.from_tensor_slices(data).batch(5) if len(data) == 3 else data
        random_too = {"reduction": "batch", "training": True, "weights": "last"}
        loggers = [(tmp_path, tmp_path / "h.h5", {}), (tmp_path / "other", None, random_too)]
        fit(model, data, *(GradientLogger(probe, a, b, **c) for a, b, c in loggers if logged))
        draws = random.random(), np.random.random(), float(tf.random.uniform(()))
        return model, data, (support.state(model), draws)

    without = outcome(False)[2]
    model, data, with_logger = outcome(True)
    assert with_logger == without
    with gradscope.open(tmp_path / "h.h5") as result:
        assert result["history/step"][:].tolist() == steps
        support.assert_record(result, -1, support.gradients(model, data))


def test_events_and_file_hold_the_oracles_values_at_every_record(tmp_path):
    model, data = support.two_by_two()
    seen = []

    def look(*_):
        seen.append((support.gradients(model, data), support.values(model)))

    look()
    logger = GradientLogger(data, tmp_path / "logs", tmp_path / "h.h5", batch_size=3)
    fit(model, data, logger, keras.callbacks.LambdaCallback(on_epoch_end=look))
    events = EventAccumulator(str(tmp_path / "logs"), {"histograms": 0}).Reload()

    def scalars(tag):
        return [event.value for event in events.Scalars(tag)]

    with gradscope.open(tmp_path / "h.h5") as result:
        assert result["history/epoch"][:].tolist() == [0, 1, 2]
        assert [event.step for event in events.Scalars("all_weights/loss")] == [0, 3, 6]
        assert scalars("all_weights/gradient_norm") == result["history/global_norm"][:].tolist()
        oracle.assert_close(scalars("all_weights/loss")[-1], oracle.example_loss(model, *data))
        for position, (gradients, _) in enumerate(seen):
            support.assert_record(result, position, gradients)
        places = {e["name"]: e["entries"] for e in result.tensors if "entries" in e}
        for i, name in enumerate(result):
            g, w = (np.stack([record[part][i] for record in seen]) for part in (0, 1))
            ratios = oracle.norms(w[-1:] - w[-2]) / np.linalg.norm(w[-2])
            oracle.assert_close(scalars(f"gradient_norm/{name}"), oracle.norms(g))
            oracle.assert_close(scalars(f"gradient_mean_abs/{name}"), [abs(a).mean() for a in g])
            oracle.assert_close(scalars(f"update_ratio/{name}")[-1:], ratios)
            oracle.assert_close(result[f"history/update_ratio/{name}"][-1:], ratios)
            assert np.isnan(result[f"history/update_ratio/{name}"][0])
            assert len({tuple(place) for place in places[name]}) == min(3, w[0].size)
            for j, place in enumerate(places[name]):
                tag = f"{name}[{','.join(map(str, place))}]"
                assert scalars(f"single_value/{tag}") == w[:, *place].tolist()
                assert result[f"history/entry_value/{name}"][:, j].tolist() == w[:, *place].tolist()
                oracle.assert_close(scalars(f"single_gradient/{tag}"), g[:, *place], floor=1e-7)
            for group, array in (("gradient", g[-1]), ("weight", w[-1])):
                got = events.Histograms(f"{group}_histogram/{name}")[-1].histogram_value
                assert got.num == array.size  # of the table, not of one row for each id
                oracle.assert_close([got.min, got.max], [array.min(), array.max()])
                oracle.assert_close(got.sum_squares, np.square(array).sum())
                counts, edges = np.histogram(array, 30 if array.size > 1 else 1)
                assert got.bucket == counts.tolist()
                if array.size > 1:
                    oracle.assert_close(got.bucket_limit, edges[1:])


def test_every_n_steps_counts_on_through_epochs_fits_and_unfreezing(tmp_path):
    model, data = support.plain()
    model.get_layer("hidden").trainable = False
    model.compile("adam", model.loss)
    path = tmp_path / "h.h5"
    logger = GradientLogger(data, output=path, every=2, entries=0)
    fit(model, data, logger)
    with gradscope.open(path) as result:
        assert list(result.missing) == ["hidden.kernel", "hidden.bias"]
    model.get_layer("hidden").trainable = True
    model.compile("sgd", model.loss, steps_per_execution=2)
    fit(model, data, logger, epochs=1)
    fit(model, data, logger, epochs=1)
    assert column(path, "step") == [0, 2, 4, 6, 8, 9, 11, 12]
    assert np.isnan(column(path, "norm/hidden.kernel")).tolist() == [True] * 4 + [False] * 4
    with gradscope.open(path) as result:
        assert not result.missing
        support.assert_record(result, -1, support.gradients(model, data))
    with h5py.File(path) as file:
        assert list(file["history/norm"]) == list(result)
        assert file["history/norm/head.kernel"].attrs["weight_index"] == 2
    assert [file.name for file in tmp_path.iterdir()] == ["h.h5"]


class Scaled(keras.layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=(), initializer="ones", name="scale")

    def call(self, x):
        return x * self.scale


@pytest.mark.parametrize(
    ("policy", "dtype"), [("float64", "float64"), ("mixed_bfloat16", "float32")]
)
def test_scalar_weights_and_other_precisions(tmp_path, policy, dtype):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(1, dtype=policy), Scaled(name="s", dtype=policy)]
    model = keras.Sequential([keras.Input((4,), dtype=dtype), *layers])
    model.compile("sgd", "mse")
    x, y = support.plain()[1]
    fit(model, (x, y), GradientLogger((x, y), tmp_path, tmp_path / "h.h5"))
    scale = float(model.weights[-1].numpy())
    with gradscope.open(tmp_path / "h.h5") as result:
        assert result["s.scale"].dtype == dtype
        assert result["history/entry_value/s.scale"][-1].tolist() == [scale]
        norms = [np.linalg.norm(g) for g in support.gradients(model, (x, y))]
        oracle.assert_close([result[name][-1] for name in result], norms, 2e-2)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.Scalars("single_value/s.scale[]")[-1].value == np.float32(scale)


def test_a_second_model_starts_a_history_of_its_own(tmp_path):
    model, data = support.plain()
    logger = GradientLogger(data, output=tmp_path / "h.h5")
    fit(model, data, logger)
    other = support.plain()[0]
    with pytest.warns(RuntimeWarning, match=r"earlier history, which is now 'h-1\.h5'"):
        fit(other, data, logger, epochs=1)
    assert column(tmp_path / "h-1.h5", "step") == [0, 3, 6]
    with gradscope.open(tmp_path / "h.h5") as result:
        assert result["history/step"][:].tolist() == [0, 3]
        support.assert_record(result, -1, support.gradients(other, data))


def test_a_non_finite_gradient_is_reported_and_training_goes_on(tmp_path):
    model, data = support.plain()

    def spoil(epoch, logs):
        if epoch == 1:
            model.weights[0].assign(np.full((4, 5), np.nan))

    logger = GradientLogger(data, tmp_path, tmp_path / "h.h5")
    with pytest.warns(RuntimeWarning, match=r"hidden\.kernel.* NaN or infinite at step 6") as said:
        fit(model, data, keras.callbacks.LambdaCallback(on_epoch_begin=spoil), logger, epochs=3)
    assert sum("GradientLogger" in str(warning.message) for warning in said) == 1
    norms = EventAccumulator(str(tmp_path)).Reload().Scalars("gradient_norm/hidden.kernel")
    assert [np.isnan(event.value) for event in norms] == [False, False, True, True]
    with gradscope.open(tmp_path / "h.h5") as result:
        assert len(result["hidden.kernel"]) == 4 and "at step 6" in result.warnings[0]


def test_a_failed_write_does_not_stop_training_and_the_next_makes_up_for_it(tmp_path):
    model, data = support.plain()
    folder = tmp_path / "out"
    folder.mkdir()
    actions = {0: lambda: shutil.rmtree(folder), 1: folder.mkdir, 2: lambda: None}
    meddler = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: actions[epoch]())
    with pytest.warns(RuntimeWarning, match=r"cannot write[\s\S]*Training goes on"):
        fit(model, data, meddler, GradientLogger(data, output=folder / "h.h5"), epochs=3)
    assert column(folder / "h.h5", "step") == [0, 3, 6, 9]


def test_an_interrupt_keeps_the_history_and_frees_the_file(tmp_path):
    model, data = support.plain()

    def interrupt(epoch, logs):
        raise KeyboardInterrupt

    path = tmp_path / "h.h5"
    first = GradientLogger(data, output=path)
    with pytest.raises(KeyboardInterrupt):
        fit(model, data, first, keras.callbacks.LambdaCallback(on_epoch_end=interrupt))
    with gradscope.open(path) as held:  # a reader neither blocks the next run nor is disturbed
        fit(model, data, GradientLogger(data, output=path), initial_epoch=1)
        assert held["history/step"][:].tolist() == [0, 3]
    assert column(path, "step") == [0, 3, 6]


KILLED = """
import os, random, signal, sys
import keras, numpy as np
from tests.analysis.training import support
sys.modules["tensorboard"] = None  # only looking at events needs it
model, data = support.plain()
before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
from gradscope import GradientLogger
logger = GradientLogger(data, sys.argv[1], sys.argv[1] + "/h.h5", every=1)
assert before == (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2])
kill = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: os.kill(os.getpid(), signal.SIGKILL))
model.fit(*(np.repeat(a, 10, 0) for a in data), batch_size=1, callbacks=[logger, kill], verbose=0)
"""


@pytest.mark.slow
def test_every_record_survives_kill_9(tmp_path):
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=root, capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr.decode()
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("gradient_norm/head.kernel")
    assert [event.step for event in events] == column(tmp_path / "h.h5", "step") == list(range(81))
    assert [event.value for event in events] == column(tmp_path / "h.h5", "norm/head.kernel")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output": None}, "nowhere to write"),
        ({"every": 0}, "every must be"),
        ({"every": "batch"}, "every must be"),
        ({"entries": -1}, "entries must be"),
        ({"sampel": 2}, "Nearest names: sample"),
        ({"weights": "haed"}, "head"),
        ({"output": "notes.txt"}, "not a gradscope result"),
        ({"log_dir": "notes.txt"}, "cannot write events"),
    ],
)
def test_a_mistake_is_refused_before_any_training(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("mine")
    model, data = support.plain()
    with pytest.raises(GradscopeError, match=message):
        fit(model, data, GradientLogger(data, **{"output": "h.h5"} | arguments))
    assert int(model.optimizer.iterations) == 0 and Path("notes.txt").read_text() == "mine"


def test_steps_in_strides_over_a_dataset_of_unknown_length(tmp_path):
    model, (x, y, *_) = support.dense()
    model.compile("sgd", model.loss, steps_per_execution=4)
    data = tf.data.Dataset.from_tensor_slices((x[:6], y[:6])).batch(1).filter(lambda *_: True)
    model.fit(data, epochs=2, verbose=0, callbacks=[GradientLogger((x, y), output=tmp_path / "h")])
    assert column(tmp_path / "h", "step") == [0, 6, 12]


def test_steps_go_on_from_a_backup_with_gradient_accumulation(tmp_path):
    def run(*callbacks):
        model, data = support.dense()
        model.compile(keras.optimizers.SGD(gradient_accumulation_steps=2), model.loss)
        logger = GradientLogger(data, output=tmp_path / "h")
        fit(
            model,
            data,
            logger,
            keras.callbacks.BackupAndRestore(tmp_path / "b"),
            *callbacks,
            epochs=3,
        )

    with pytest.raises(ZeroDivisionError):
        run(keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch - 2)))
    run()
    assert column(tmp_path / "h", "step") == [0, 3, 6, 9]
