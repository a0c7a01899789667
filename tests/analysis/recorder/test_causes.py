"""Each fault is planted at a known step and row."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops, optimizers

import gradscope
from tests.analysis.recorder.support import (
    BATCH,
    X,
    Y,
    applying,
    fly,
    logarithm,
    message,
    net,
    noisy,
    spoilt,
    told,
)

ROW = 1100  # position 12 of step 68


def test_a_code_in_a_logarithm_and_doctor_finds_it_again(tmp_path):
    x, model = spoilt(X, ROW, -999), net(logarithm)
    recorder, said = fly(model, tmp_path, x, Y, rows=(x, Y), epochs=3)
    assert told(recorder) == ("non-finite", 68, "non-finite", "own", [ROW])
    assert "forward pass of own, where a logarithm" in said[0] and "-999" in said[0]
    assert len(said) == 1 and model.optimizer.iterations < 101

    plain = net(logarithm)
    plain.fit(x[: 68 * BATCH], Y[: 68 * BATCH], batch_size=BATCH, shuffle=False, verbose=0)
    plain_weights, kept = plain.get_weights(), net(logarithm)
    kept.load_weights(tmp_path / "failure.keras")
    np.testing.assert_equal(kept.get_weights(), plain_weights)
    again = gradscope.doctor(kept, tmp_path / "failure.npz").records["findings"][0]
    assert (again["code"], again["where"], again["examples"]) == ("non-finite", "own", [12])


def test_a_nan_in_a_weight_that_the_loss_hides(tmp_path):
    def hiding(lib):
        relu = applying(lambda x: tf.where(x > 0, x, 0), lib)
        return [layers.Lambda(tf.math.log, name="log"), layers.Dense(4), relu]

    recorder, _ = fly(net(hiding), tmp_path, spoilt(X, ROW, -999), Y, epochs=2)
    assert told(recorder) == ("non-finite", 68, "non-finite", "log", [12])
    assert np.isfinite(recorder.result["history/loss"][:]).all()


def test_a_learnt_variance_that_crosses_zero(tmp_path):
    class Spread(layers.Layer):
        def build(self, shape):
            self.variance = self.add_weight((), "ones", name="variance")

        def call(self, x):
            self.add_loss(0.01 * ops.log(self.variance))
            return x

    model = net(lambda _: [Spread(name="spread")], lambda: optimizers.Adam(0.008))
    seen = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: seen.append(float(model.weights[0].numpy()))
    )
    recorder, _ = fly(model, tmp_path, X, Y, epochs=4, callbacks=[watch])
    crossing = int(np.argmax(np.array(seen) <= 0))
    assert told(recorder) == ("non-finite", crossing, "non-finite", "spread", []) and crossing > 64
    assert f"spread.variance went from 1 at step 0 to {seen[crossing]:.3g}" in message(recorder)


@pytest.mark.parametrize("xla", [False, True])
def test_dropout_that_empties_a_vector(tmp_path, xla):
    def front(lib):
        unit = applying(lambda x: x / tf.norm(x, axis=1, keepdims=True))
        return [layers.Dropout(0.2, seed=3, name="drop"), unit]

    recorder, _ = fly(net(front, jit_compile=xla), tmp_path, X, Y, epochs=9)
    drop = layers.Dropout(0.2, seed=3)
    draw = tf.function(lambda: drop(tf.ones((BATCH, 4)), training=True), jit_compile=xla)
    step, rows = next(
        (n, rows) for n in range(999) if (rows := np.flatnonzero(~np.any(draw(), 1)).tolist())
    )
    assert told(recorder) == ("non-finite", step, "non-finite", "own", rows)
    assert "a division" in message(recorder) and "needs dropout" in message(recorder)


def test_one_huge_label_whose_nan_comes_later(tmp_path):
    y = spoilt(Y, ROW, 1e9)
    recorder, _ = fly(net(lambda _: [layers.Dense(8)]), tmp_path, X, y, rows=(X, y))
    assert told(recorder) == ("non-finite", 68, "outlier-examples", "output", [ROW])
    assert recorder.result.records["failure"]["seen_at"] > 68 and "1e+09" in message(recorder)
    files = tmp_path / "failure.keras", tmp_path / "failure.npz"
    again = gradscope.doctor(*files, budget=0).records["findings"][0]
    assert (again["code"], again["examples"]) == ("outlier-examples", [12])


def test_a_root_at_zero(tmp_path):
    def front(lib):
        return [layers.Dense(4, use_bias=False), applying(lambda x: tf.sqrt(tf.abs(x)))]

    x = X.copy()
    x[ROW] = 0
    recorder, _ = fly(net(front), tmp_path, x, Y)
    assert told(recorder) == ("non-finite", 68, "non-finite", "own", [12])
    assert "only in the backward pass" in message(recorder)


def test_a_spike_lets_training_go_on_unchanged(tmp_path):
    y, adam = spoilt(Y, ROW, 300), lambda: optimizers.Adam(0.01)
    model, plain = net(noisy, adam), net(noisy, adam)
    recorder, said = fly(model, tmp_path, X, y, epochs=2)
    assert told(recorder) == ("spike", 68, "outlier-examples", "output", [12]) and len(said) == 1
    plain.fit(X, y, batch_size=BATCH, epochs=2, shuffle=False, verbose=0)
    np.testing.assert_equal(model.get_weights(), plain.get_weights())


@pytest.mark.parametrize("by_callback", [True, False])
def test_a_rate_that_a_schedule_raised(tmp_path, by_callback):
    steps = optimizers.schedules.PiecewiseConstantDecay([79], [0.02, 3.0])
    epochs = [keras.callbacks.LearningRateScheduler(lambda n: 3.0 if n else 0.02)] * by_callback
    model = net(lambda _: [layers.Dense(8)], None if by_callback else lambda: optimizers.SGD(steps))
    recorder, _ = fly(model, tmp_path, X, Y, epochs=3, callbacks=epochs)
    assert told(recorder)[1:] == (80, "learning-rate", "the optimiser", [])
    assert "rose from 0.02 to 3 at step 80" in message(recorder)
    assert recorder.result.records["failure"]["epoch"] == 2


def test_a_collapse(tmp_path):
    y = spoilt(Y + 8, ROW, -3e4)  # every unit is active, until that step pushes all below zero
    model = net(optimizer=lambda: optimizers.SGD(0.02, clipnorm=3000))
    model.layers[1].kernel.assign(np.full((8, 1), 0.3))
    model.layers[0].bias.assign(np.full(8, 3.0))
    model.layers[1].trainable = False
    recorder, said = fly(model, tmp_path, X, y, epochs=2)
    assert np.ptp(model(X)) == 0 and len(said) == 1
    assert told(recorder) == ("collapse", 68, "outlier-examples", "output", [12])


def test_a_failure_that_the_replay_cannot_repeat_says_so(tmp_path):
    model = net()
    bias = model.layers[-1].bias
    spoil = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda n, logs: n == 40 and bias.assign([np.nan])
    )
    recorder, _ = fly(model, tmp_path, X, Y, callbacks=[spoil])
    assert told(recorder)[:2] == ("non-finite", 40) and "does not reproduce" in message(recorder)


@pytest.mark.parametrize("earlier", ["one label", "all labels"])
def test_an_earlier_rise_is_not_blamed_for_a_nan(tmp_path, earlier):
    y = spoilt(Y, 990, 60) if earlier == "one label" else np.concatenate([Y[:320], 30 * Y[320:]])
    model = net(logarithm, lambda: optimizers.Adam(0.003))
    recorder, _ = fly(model, tmp_path, spoilt(X, ROW, -999), y)
    assert told(recorder) == ("non-finite", 68, "non-finite", "own", [12])


def test_two_huge_labels_of_unequal_size(tmp_path):
    y = spoilt(spoilt(Y, ROW, 1e7), ROW + 1, 2e5)
    recorder, _ = fly(net(lambda _: [layers.Dense(8)]), tmp_path, X, y)
    assert told(recorder) == ("non-finite", 68, "outlier-examples", "output", [12, 13])


def test_doctor_sees_a_nan_loss_that_has_a_gradient():
    model = net()
    model.compile("sgd", lambda y, out: ops.mean(ops.log(out - 99), -1))
    assert gradscope.doctor(model, (X[:32], Y[:32])).records["findings"][0]["code"] == "non-finite"
