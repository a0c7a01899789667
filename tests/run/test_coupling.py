"""Where a row alone does not stand for that row in a batch, and where it does."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import gradscope
from tests import oracle
from tests.building import classes, classifier, floats, shaken

ROWS = 8
X, Y = floats(4, rows=ROWS), classes(rows=ROWS)
entropy = keras.losses.sparse_categorical_crossentropy


def part(outputs):
    stack = [layers.Dense(6, "tanh"), layers.Dropout(0.2), layers.Dense(outputs)]
    return shaken(keras.Sequential([keras.Input((4,)), *stack]))


class Own(keras.Model):
    """Its step descends `loss_of(self, x)`."""

    def __init__(self, loss_of):
        super().__init__()
        self.net, self.critic, self.loss_of = part(4), part(1), loss_of

    def view(self, x, rows=None):
        noise = tf.random.normal((rows or tf.shape(x)[0], 4))
        return self.net(x + 0.1 * noise, training=True)

    def error(self, x, rows=None):
        return tf.reduce_mean((self.view(x, rows) - x) ** 2, 1)

    def adversarial(self, x, reduce):
        fake = self.critic(self.net(keras.random.normal((ROWS, 4))))
        return reduce(tf.nn.softplus(fake)) + reduce(tf.nn.softplus(-self.critic(x)))

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = self.loss_of(self, x)
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
        return {}


def contrast(a, b):
    return tf.reduce_mean(entropy(tf.range(tf.shape(a)[0]), a @ tf.transpose(b), from_logits=True))


def next_is_negative(z):
    return tf.nn.softplus(-tf.reduce_sum((z - tf.roll(z, 1, 0)) ** 2, 1))


def step(loss_of):
    model = Own(loss_of)
    model.compile()
    return model, X


def beside(term):
    model = classifier(X, lambda L, x: L.Dropout(0.3)(L.Dense(6)(x)))
    model.compile(loss=lambda y, z: entropy(y, z) + 0.01 * term(z))
    return model, (X, Y)


def keras_mean(losses):
    return keras.losses.MeanSquaredError()(0 * losses, losses)


def masked_mean(z):
    mask = ops.cast(z > 0.3, z.dtype)
    return ops.sum(z * (mask / ops.mean(mask)), 1)


REFUSED = {
    "augmented": lambda: step(lambda m, x: contrast(m.view(x), m.view(x)) + m.error(x)),
    "next row": lambda: beside(next_is_negative),
    "in a function": lambda: beside(tf.function(next_is_negative)),
    "neighbours": lambda: beside(lambda z: tf.reduce_sum((z[1:] - z[:-1]) ** 2)),
    "spread of a column": lambda: beside(lambda z: tf.math.reduce_variance(z[:, 0])),
    "fixed noise": lambda: step(lambda m, x: m.error(x, ROWS)),
    "fixed weights": lambda: beside(lambda z: z[:, 0] * tf.ones(ROWS)),
    "summed fakes": lambda: step(lambda m, x: m.adversarial(x, tf.reduce_sum)),
}
ORDINARY = {
    "mean of fakes": lambda: step(lambda m, x: m.adversarial(x, keras_mean)),
    "dice": lambda: beside(lambda z: ops.sum(z[:, 0] * z[:, 1]) / ops.sum(z)),
    "masked mean": lambda: beside(masked_mean),
    "diagonal": lambda: beside(lambda z: tf.linalg.diag_part(z @ tf.transpose(z))),
}


@pytest.mark.parametrize("case", REFUSED)
def test_rows_are_refused_where_only_a_batch_has_a_gradient(case):
    with pytest.raises(gradscope.GradscopeError, match=r"reduction.*batch") as refusal:
        gradscope.per_example(*REFUSED[case](), training=True)
    assert (f"exactly {ROWS} rows" in str(refusal.value)) == case.startswith(("fixed", "summed"))


@pytest.mark.parametrize("case", ORDINARY)
def test_pooling_and_draws_are_no_reason_to_refuse(case):
    result = gradscope.rank(*ORDINARY[case](), training=True)
    assert np.isfinite(result["examples/loss"]).all() and not result.warnings


def worst_half(errors):
    flat = tf.reshape(errors, [-1])
    return tf.reduce_mean(tf.math.top_k(flat, tf.size(flat) // 2).values)


@pytest.mark.parametrize("statistic", [tf.math.reduce_std, worst_half])
def test_a_statistic_of_all_entries_is_taken_over_a_rows_own(statistic):
    model = part(4)
    model.compile(loss=lambda y, z: statistic((y - z) ** 2))
    got = gradscope.Scope(model).per_example(X, X)
    oracle.assert_all_close(got, oracle.per_example(model, X, X))


def test_a_model_that_rejects_altered_rows_is_not_taken_for_one_of_fixed_size():
    def gated(x):
        tf.debugging.assert_equal(x, tf.round(x))
        return x * x[:, :1]

    x = np.sign(X)
    model = classifier(x, lambda L, x: L.Dense(6)(L.Lambda(gated, output_shape=(4,))(x)))
    model.compile(loss=lambda y, z: tf.reduce_mean(entropy(y, z)))
    got = gradscope.Scope(model).per_example(x[:4], Y[:4])
    oracle.assert_all_close(got, oracle.per_example(model, x[:4], Y[:4]))


def test_one_row_is_enough_to_refuse():
    with pytest.raises(gradscope.GradscopeError, match="needs a batch"):
        gradscope.input_gradients(*beside(next_is_negative), slice="2:3")


def test_a_fixed_size_is_judged_by_batches_of_that_size():
    def error(model, x):
        return tf.reduce_mean((model.net(x + tf.zeros((4, 4))) - x) ** 2, 1)

    model, _ = step(error)
    result = gradscope.doctor(model, X)
    [found] = [f for f in result.records["findings"] if f["code"] == "batch-loss"]
    assert "2 batches of 4 rows" in found["message"] and "examples/grad_norm" not in result
    assert "batch-loss" in str(result)
    with tf.GradientTape() as tape:
        loss = error(model, X[:4])
    got = gradscope.aggregate(model, X[:4], reduction="batch")
    oracle.assert_all_close(got, tape.gradient(loss, model.net.weights))
    history = gradscope.track(model, X[:4], steps=0, reduction="batch")
    oracle.assert_close(history["history/loss"], [np.sum(loss)])
