"""What `track` and the logger say of a run."""

import keras
import numpy as np
import pytest
from keras import layers, optimizers

import gradscope
from tests.analysis.doctor.support import DIGITS as DATA
from tests.analysis.doctor.support import SPARSE, data, dense, head, mlp, stack
from tests.building import floats


@pytest.mark.parametrize(("rate", "seen"), [(0.2, ["spikes"]), (1e-9, ["stalls"]), (1e-3, [])])
def test_track_warns_of_a_spike_or_a_stall(rate, seen):
    model = mlp(optimizers.Adam(optimizers.schedules.ExponentialDecay(5.0, 1, 0.5)))
    result = gradscope.track(model, DATA, steps=4, learning_rate=rate)
    assert [text.split()[2] for text in result.warnings if text.startswith("The loss")] == seen
    reference = mlp(optimizers.Adam(rate))
    reference.train_on_batch(*DATA)
    assert result["history/loss"][1] == pytest.approx(reference.evaluate(*DATA, verbose=0), 1e-3)
    assert {"peak", "update"} < set(repr(result).split())


@pytest.mark.parametrize(("factor", "seen"), [(0, "dies"), (100, "explodes")])
def test_the_logger_warns_once_when_a_gradient_dies_or_explodes(tmp_path, factor, seen):
    model = mlp(optimizers.SGD(0.0))

    def spoil(epoch, logs):
        for layer in model.layers[1:3] if epoch == 1 else ():
            layer.kernel.assign(factor * layer.kernel)

    logger = gradscope.GradientLogger(DATA, output=tmp_path / "h.h5")
    with pytest.warns(RuntimeWarning) as caught:
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=spoil), logger]
        model.fit(*DATA, epochs=4, verbose=0, callbacks=callbacks)
    assert len([warning for warning in caught if f"{seen} at step 16" in str(warning.message)]) == 1
    assert not [warning for warning in caught if "step 24" in str(warning.message)]


def test_the_logger_tells_of_a_nan_in_a_weight(tmp_path):
    model = stack(lambda: [dense("a"), head()])
    kernel = model.layers[0].kernel
    spoil = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: kernel.assign(kernel * np.nan))
    logger = gradscope.GradientLogger(data(), output=tmp_path / "h.h5")
    with pytest.warns(RuntimeWarning) as caught:
        model.fit(*data(), epochs=2, verbose=0, callbacks=[spoil, logger])
    told = [str(w.message) for w in caught if "entered the weights" in str(w.message)]
    assert len(told) == 1 and "step 2: a.kernel" in told[0]


def split(rate):
    parts = optimizers.OptimizerMap(optimizers.SGD(rate), {".*head.*": optimizers.SGD(rate)})
    return optimizers.MultiOptimizer(parts)


@pytest.mark.parametrize(
    "make", [lambda: optimizers.SGD(0.01, gradient_accumulation_steps=4), lambda: split(0.01)]
)
def test_a_tracked_step_is_a_whole_update_at_the_given_rate(make):
    if not hasattr(optimizers, "MultiOptimizer"):
        pytest.skip("an older Keras")
    model, plain = (stack(lambda: [dense("a"), head()]) for _ in range(2))
    model.compile(make(), SPARSE)
    plain.compile(optimizers.SGD(0.5), SPARSE)
    plain.train_on_batch(*data())
    result = gradscope.track(model, data(), steps=1, learning_rate=0.5)
    assert result["history/loss"][1] == pytest.approx(plain.evaluate(*data(), verbose=0), 1e-4)


def test_a_stateful_model_is_tracked_a_batch_at_a_time():
    model = keras.Sequential(
        [keras.Input(batch_shape=(4, 1, 3)), layers.SimpleRNN(2, stateful=True), layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    x, y = floats(1, 3, rows=12), floats(1, rows=12)
    result = gradscope.track(model, (x, y), steps=3)
    model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    after = gradscope.aggregate(model, (x, y))["examples/loss"][:].mean()
    assert result["history/loss"][3] == pytest.approx(after, 1e-4)
