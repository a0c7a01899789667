"""The learning rate and the initial weights, on an MLP for real digits."""

import re

import keras
import numpy as np
import pytest
import tf_keras
from keras import initializers, optimizers

import gradscope
from tests.analysis.doctor.support import SPARSE, alarms, findings, only
from tests.models.helpers import SAMPLES

with np.load(SAMPLES / "lenet5" / "data.npz") as file:
    DATA = file["x"][:256].reshape(-1, 784), file["y"][:256]


def mlp(optimizer, start=lambda: "glorot_uniform", lib=keras, head=None):
    lib.utils.set_random_seed(0)
    hidden = [lib.layers.Dense(n, "relu", kernel_initializer=start()) for n in (64, 32, 32)]
    last = lib.layers.Dense(10, "softmax", kernel_initializer=head or start())
    model = lib.Sequential([lib.Input((784,)), *hidden, last])
    model.compile(optimizer, SPARSE)
    return model


def trained(model, epochs=12):
    model.fit(*DATA, epochs=epochs, verbose=0)
    return model


@pytest.mark.parametrize(
    ("lib", "kind", "rate", "verdict"),
    [
        (keras, "SGD", 1e-6, "too low"),
        (keras, "SGD", 50.0, "too high"),
        (tf_keras, "Adam", 0.2, "too high"),
    ],
)
def test_a_bad_rate_is_named_and_the_advised_one_trains(lib, kind, rate, verdict):
    model = mlp(getattr(lib.optimizers, kind)(rate), lib=lib)
    before = model.get_weights()
    finding = only(alarms(findings(model, DATA)), "learning-rate")
    assert finding["severity"] == "warning" and verdict in finding["message"]
    np.testing.assert_equal(model.get_weights(), before)
    assert model.optimizer.iterations.numpy() == 0
    model.optimizer.learning_rate = float(re.search(r"rate of (\S+?)\.? ", finding["advice"])[1])
    assert trained(model).evaluate(*DATA, verbose=0) < 1


def test_a_model_wrecked_by_its_rate(tmp_path):
    model = trained(mlp(optimizers.SGD(50.0)), 2)
    model.weights[0].assign(model.weights[0] * np.nan)
    model.save(tmp_path / "m.keras")
    finding = only(findings(tmp_path / "m.keras", DATA), "learning-rate")
    assert "50 is too high" in finding["message"] and "newly initialised" in finding["message"]


@pytest.mark.parametrize(
    ("start", "verdict"),
    [
        (lambda: initializers.RandomNormal(stddev=1), "too large"),
        (lambda: initializers.RandomNormal(stddev=0.01), "too small"),
        (lambda: initializers.Constant(0.01), "symmetric"),
    ],
)
def test_bad_initial_weights(start, verdict):
    found = findings(mlp(optimizers.SGD(0.05), start), DATA)
    assert verdict in only(alarms(found), "initialization")["message"]
    assert "learning-rate" not in [finding["code"] for finding in found]


def converged():
    model = trained(mlp(optimizers.Adam(3e-3)), 30)
    model.compile(optimizers.Adam(), SPARSE)  # whose first steps raise a tiny loss manyfold
    return model


def adapted():
    model = mlp(optimizers.Adam(1e-5))
    for layer in model.layers:
        layer.enable_lora(2)
    return model


HEALTHY = {
    "converged": converged,
    "warm-up": lambda: mlp(
        optimizers.SGD(optimizers.schedules.CosineDecay(0.0, 9, 0, "s", 0.1, 1e6))
    ),
    "zero head": lambda: mlp(optimizers.SGD(), head="zeros"),
    "LoRA at 1e-5": adapted,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(name):
    result = gradscope.doctor(HEALTHY[name](), DATA)
    assert not alarms(result.records["findings"])
    assert not [note for note in result.notes if "not judged" in note]


def test_it_says_when_it_cannot_judge():
    assert "not judged: the model has no optimiser" in gradscope.doctor(mlp(None), DATA).notes[-1]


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
