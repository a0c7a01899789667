"""A resumed run continues the logger's history, and no run destroys another's."""

import keras
import numpy as np
import pytest
import tf_keras
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import gradscope
from gradscope import GradientLogger
from tests import oracle
from tests.models.helpers import X, Y


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fresh(lib=keras, seed=0):
    """Its layer gets a new name each time, as in a notebook."""
    model = lib.Sequential([lib.Input((4,)), lib.layers.Dense(2)])
    random = np.random.default_rng(seed)
    model.set_weights([random.normal(size=weight.shape) for weight in model.weights])
    model.compile("sgd", "mse")
    return model


def fit(model, *callbacks, epochs=3, **settings):
    """Three steps an epoch."""
    model.fit(X, Y, 2, epochs, verbose=0, shuffle=False, callbacks=list(callbacks), **settings)
    return model


def logger(**options):
    return GradientLogger((X, Y), **{"output": "h.h5"} | options)


def column(name="step", path="h.h5"):
    with gradscope.open(path) as result:
        return result[f"history/{name}"][:].tolist()


def crash_after(lib, epochs):
    return lib.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: 1 / (epoch + 1 - epochs))


@pytest.mark.parametrize(
    ("lib", "order", "every", "steps"),
    [
        (keras, "backup logger crash", "epoch", [0, 3, 6, 9]),
        (keras, "backup crash logger", "epoch", [0, 3, 6, 9]),
        (keras, "logger crash backup", 2, [0, 2, 4, 6, 8]),
        (tf_keras, "logger crash backup", "epoch", [0, 3, 6, 9]),
    ],
)
def test_a_restored_run_has_each_step_once(lib, order, every, steps, tmp_path):
    def run(crash):
        made = {"backup": lib.callbacks.BackupAndRestore("backup"), "crash": crash}
        made["logger"] = logger(every=every, log_dir="logs")
        return fit(fresh(lib), *(made[name] for name in order.split()))

    with pytest.raises(ZeroDivisionError):
        run(crash_after(lib, 2))
    run(lib.callbacks.Callback())
    assert column() == steps and [path.name for path in tmp_path.glob("*.h5")] == ["h.h5"]

    plain, losses, kernels = fresh(), [], []
    for step in range(10):
        losses.append(np.mean((plain(X) - Y) ** 2))
        kernels.append(plain.get_weights()[0])
        plain.train_on_batch(X[step % 3 * 2 :][:2], Y[step % 3 * 2 :][:2])
    oracle.assert_close(column("loss"), np.take(losses, steps))
    with gradscope.open("h.h5") as result:
        [entry] = [
            t for t in result.tensors if "entry_value" in t["group"] and "kernel" in t["name"]
        ]
        want = [[kernels[step][*place] for place in entry["entries"]] for step in steps]
        oracle.assert_close(result[entry["path"]][:], want)
    shown = event_accumulator.EventAccumulator("logs").Reload().Scalars("all_weights/loss")
    assert [event.step for event in shown] == steps
    shown = plugin_event_accumulator.EventAccumulator("logs", {"tensors": 0}).Reload()
    assert [event.step for event in shown.Tensors("all_weights/loss")] == steps


def test_the_same_logger_follows_a_model_that_is_restored():
    model, own, backup = fresh(), logger(every=1), keras.callbacks.BackupAndRestore("backup")
    with pytest.raises(ZeroDivisionError):
        fit(model, own, crash_after(keras, 2), backup)
    fit(model, own, backup)
    assert column() == list(range(10))


def test_initial_epoch_continues_with_the_same_weights_only():
    first, second = fit(fresh(), logger(), epochs=1), fresh()
    second.set_weights(first.get_weights())
    fit(second, logger(), initial_epoch=1)
    assert column() == [0, 3, 6, 9] and column("epoch") == [0, 1, 2, 3]

    with pytest.warns(RuntimeWarning, match=r"now 'h-1\.h5'. This run goes back to step 3"):
        fit(first, logger(), initial_epoch=1, epochs=2)
    assert column() == [0, 3, 6] and column(path="h-1.h5") == [0, 3, 6, 9]

    with pytest.warns(RuntimeWarning, match=r"now 'h-2\.h5'. This run does not continue"):
        fit(fresh(seed=1), logger(), initial_epoch=2)
    assert column() == [0, 3] and column(path="h-2.h5") == [0, 3, 6]


@pytest.mark.parametrize(("x", "options"), [(X + 1, {}), (X, {"weights": "*kernel"})])
def test_other_data_or_weights_begin_another_history(x, options):
    model = fit(fresh(), logger(), epochs=1)
    with pytest.warns(RuntimeWarning, match="does not continue"):
        fit(model, GradientLogger((x, Y), output="h.h5", **options), initial_epoch=1, epochs=2)
    assert column() == [3, 6] and column(path="h-1.h5") == [0, 3]


def test_initial_epoch_keeps_the_records_that_it_replaces():
    fit(fresh(), logger(every=2), epochs=2)
    before = column("loss")
    with pytest.warns(RuntimeWarning, match=r"now 'h-1\.h5'"):
        fit(fresh(seed=1), logger(every=2), initial_epoch=1, epochs=2)
    assert column("loss", "h-1.h5") == before


def test_a_new_optimiser_hides_no_curve_in_tensorboard():
    model = fit(fresh(), logger(output=None, log_dir="logs"), epochs=2)
    model.compile("adam", "mse")
    fit(model, logger(output=None, log_dir="logs"), initial_epoch=2)
    shown = event_accumulator.EventAccumulator("logs").Reload().Scalars("all_weights/loss")
    assert [event.step for event in shown][:3] == [0, 3, 6]


def test_two_loggers_with_one_name_both_keep_their_records():
    with pytest.warns(RuntimeWarning) as said:
        fit(fresh(), logger(every=1), logger(), epochs=2)
    assert any("goes on in 'h-1.h5'" in str(warning.message) for warning in said)
    assert column() == [0, 3, 6] and column(path="h-1.h5") == list(range(7))


def test_a_result_that_takes_the_name_meanwhile_is_left_alone():
    model = fresh()
    other = gradscope.aggregate(model, (X, Y))
    saver = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: other.save("h.h5", force=True))
    with pytest.warns(RuntimeWarning, match=r"goes on in 'h-1\.h5'"):
        fit(model, logger(), saver, epochs=1)
    assert column(path="h-1.h5") == [0, 3]
    with gradscope.open("h.h5") as result:
        assert result.attrs["command"] == "aggregate"
