"""`--of step`: the gradients that a model's own train_step takes, with nothing updated."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import gradscope
from tests import oracle
from tests.building import classes, floats, shaken
from tests.models.helpers import SAMPLES

X, Y = floats(4), classes()
VAE = SAMPLES / "vae" / "model.keras", SAMPLES / "lenet5" / "data.npz"


def part(lib, inputs, outputs):
    stack = [lib.layers.Dense(6, "tanh", kernel_regularizer="l2"), lib.layers.Dense(outputs)]
    return shaken(lib.Sequential([lib.Input((inputs,)), *stack]))


def gan(lib):
    class GAN(lib.Model):
        def __init__(self):
            super().__init__()
            self.generator, self.critic = part(lib, 4, 4), part(lib, 4, 1)
            self.tracker = lib.metrics.Mean()

        def compile(self):
            super().compile()
            self.first, self.second = lib.optimizers.Adam(), lib.optimizers.Adam()

        def critic_loss(self, x):
            with tf.GradientTape() as inner:
                inner.watch(x)
                real = self.critic(x)
            slope = tf.reduce_sum(inner.gradient(real, x) ** 2, axis=1, keepdims=True)
            return tf.reduce_mean(self.critic(self.generator(tf.sin(x))) - real + slope)

        def generator_loss(self, x):
            return -tf.reduce_mean(self.critic(self.generator(tf.sin(x))))

        def train_step(self, x):
            for loss_of, trained, optimizer in [
                (self.critic_loss, self.critic, self.first),
                (self.generator_loss, self.generator, self.second),
            ]:
                with tf.GradientTape() as tape:
                    loss = loss_of(x)
                weights = trained.trainable_weights
                optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            self.tracker.update_state(loss)
            return {"loss": self.tracker.result()}

    model = GAN()
    model.compile()
    return model


def rows(loss_of, weights, *arrays):
    found = []
    for row in range(len(X)):
        with tf.GradientTape() as tape:
            loss = loss_of(*oracle.row_of(arrays, row))
        found.append(tape.gradient(loss, weights))
    return [np.stack(column) for column in zip(*found, strict=True)]


def state(model):
    parts = model, model.first, model.second, model.tracker
    variables = [v() if callable(v := part.variables) else v for part in parts]
    return [np.array(variable) for own in variables for variable in own]


@pytest.mark.long
@pytest.mark.parametrize("lib", [keras, tf_keras], ids=["keras 3", "keras 2"])
def test_each_half_of_a_gan_gets_its_own_loss_and_nothing_changes(lib):
    model = gan(lib)
    model.fit(X, verbose=0)
    before = state(model)
    want = rows(model.generator_loss, model.generator.weights, X)
    want += rows(model.critic_loss, model.critic.weights, X)

    result = gradscope.per_example(model, (X, Y))
    oracle.assert_all_close(result, want)
    assert not result.warnings and any("no labels" in note for note in result.notes)
    assert not [t for t in result.tensors if t["group"] == "penalty"]  # the step adds none
    batch = gradscope.aggregate(model, X, of="step", reduction="batch")
    oracle.assert_all_close(batch, [g.mean(0) for g in want])
    assert list(gradscope.Scope(model).input_gradients(X)) == ["input@critic", "input@generator"]
    for old, new in zip(before, state(model), strict=True):
        np.testing.assert_array_equal(old, new)


class SelfTaught(keras.Model):
    """Its teacher is itself, called outside the tape."""

    def __init__(self):
        super().__init__()
        self.net = part(keras, 4, 3)

    def call(self, x):
        return self.net(x)

    def train_step(self, data):
        x, y = data
        taught = self(2 * x)
        with tf.GradientTape() as tape:
            logits = self(x)
            loss = self.compute_loss(x, y, logits) + tf.reduce_mean((logits - taught) ** 2)
            scaled = self.optimizer.scale_loss(loss)
        gradients = [tf.clip_by_norm(g, 0.1) for g in tape.gradient(scaled, self.weights)]
        self.optimizer.apply(gradients, self.weights)
        return self.compute_metrics(x, y, logits)


def test_a_step_with_labels_a_penalty_and_a_part_outside_its_tape():
    model = SelfTaught()
    model(X)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(loss_scale_factor=64.0), loss, metrics=["accuracy"])

    def own(x, y):
        return loss(y, model(x)) + tf.reduce_mean((model(x) - tf.stop_gradient(model(2 * x))) ** 2)

    result = gradscope.per_example(model, (X, Y), of="step")
    oracle.assert_all_close(result, rows(own, model.weights, X, Y))
    oracle.assert_close(result["penalty/net.dense.kernel"], 0.02 * model.weights[0])
    assert len(result.warnings) == 1 and "before that change" in result.warnings[0]
    assert "--of step" in gradscope.aggregate(model, (X, Y)).warnings[0]
    assert not model.optimizer.built and not model._compile_metrics.built


@pytest.mark.slow
def test_the_saved_vae_draws_for_each_row_and_every_command_runs(tmp_path):
    options = {"code": str(SAMPLES / "vae" / "vae.py"), "slice": "0:6"}
    result = gradscope.per_example(*VAE, **options)
    apart = gradscope.per_example(*VAE, **options, batch_size=2, weights="decoder")
    oracle.assert_all_close(apart, [result[name] for name in apart])
    assert all(t["method"].startswith("rule") for t in result.tensors if "method" in t)
    same_digit = np.load(VAE[1])["x"][[0] * 6]
    assert len(set(gradscope.rank(VAE[0], same_digit, **options)["examples/loss"])) == 6
    assert not gradscope.doctor(*VAE, **options).records["findings"][1:]
    losses = gradscope.track(*VAE, **options, steps=5)["history/loss"]
    assert losses[-1] < losses[0]


def test_the_logger_follows_a_step(tmp_path):
    model = gan(keras)
    want = rows(model.generator_loss, model.generator.weights[:1], X)[0].mean(0)
    model.fit(X, verbose=0, callbacks=[gradscope.GradientLogger(X, output=tmp_path / "h.h5")])
    with gradscope.open(tmp_path / "h.h5") as history:
        assert list(history["history/step"]) == [0, 1]
        oracle.assert_close(history["generator.dense.kernel"][0], np.linalg.norm(want))
