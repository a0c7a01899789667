"""The limit on the learning rate, against descent itself and against finite differences."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.optimizers import SGD
from scipy.sparse.linalg import aslinearoperator

import gradscope
from gradscope.analysis.curvature import eigenvalues
from gradscope.models.optimizers import schedule_of
from tests.building import floats, shaken
from tests.engine.curvature.test_second_derivatives import difference, slope

X, Y = floats(2, rows=8), floats(1, rows=8, seed=1)


def line(optimizer, loss="mse"):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1, kernel_regularizer="l2")])
    model.compile(optimizer, loss)
    return model


@pytest.mark.parametrize(
    ("options", "reduction"),
    [
        ({"momentum": 0.5, "gradient_accumulation_steps": 2}, "sum"),
        ({"momentum": 0.5, "nesterov": True, "weight_decay": 0.8}, "sum_over_batch_size"),
    ],
)
def test_descent_settles_just_under_the_limit_and_grows_just_over(options, reduction):
    model = line(SGD(0.01, **options), keras.losses.MeanSquaredError(reduction))
    result = gradscope.curvature(model, (X, Y), top=1, matrix="ggn")
    limit, losses = result.records["rate_limit"], []
    assert f"above a learning rate of {limit:.3g}" in " ".join(repr(result).split())
    step = tf.function(model.train_step)
    for share in (0.97, 1.03):
        shaken(model).optimizer.learning_rate = share * limit
        for _ in range(300):
            step((X, Y))
        losses.append(np.mean((model(X) - Y) ** 2))
    assert losses[0] < np.mean(Y**2) and losses[1] > 1000


def test_the_limit_is_that_of_batch_statistics():
    stack = [layers.Dense(2, use_bias=False), layers.BatchNormalization(), layers.Dense(1)]
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), *stack])
    stack[0].kernel.assign(stack[0].kernel / 4)
    before = model.get_weights()
    limit = gradscope.curvature(model, (X, Y), loss="mse", top=1).records["rate_limit"]
    np.testing.assert_equal(model.get_weights(), before)

    def gradient():
        return slope(model, lambda: tf.reduce_mean((model(X, training=True) - Y) ** 2))

    hessian = [difference(model, gradient, unit) for unit in np.eye(11)]
    assert limit == pytest.approx(2 / np.linalg.eigvalsh(hessian)[-1], 1e-2)


@pytest.mark.parametrize(
    ("optimizer", "weights", "reason"),
    [
        (lambda: "adam", None, "Adam"),
        (lambda: SGD(clipnorm=1.0), None, "clipnorm"),
        (SGD, "*.bias", "leaves out"),
    ],
)
def test_no_limit_is_given_where_it_does_not_bind(optimizer, weights, reason):
    result = gradscope.curvature(line(optimizer()), (X, Y), top=1, weights=weights)
    assert result.records["rate_limit"] is None
    assert reason in repr(result) and "unstable" not in repr(result)


def test_no_limit_is_given_under_a_constraint():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1, kernel_constraint="unit_norm")])
    result = gradscope.curvature(model, (X, Y), loss="mse", top=1)
    assert result.records["rate_limit"] is None and "constraint" in repr(result)


def test_a_schedule_counts_batches():
    schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    optimizer, weight = SGD(schedule, gradient_accumulation_steps=3), keras.Variable(0.0)
    rates = []
    for _ in range(3):
        rates.append((schedule_of(optimizer), float(optimizer.learning_rate)))
        for _ in range(3):
            optimizer.apply([tf.constant(1.0)], [weight])
    assert [rates[1][0](0), rates[1][0](1)] == pytest.approx([rates[1][1], rates[2][1]])


@pytest.mark.parametrize(
    "spectrum",
    [
        np.repeat(np.linspace(0, 5, 20), 10),
        np.r_[np.linspace(-9, 1, 193), 2, 2, 2, 3, 3, 3, 3],
        np.r_[np.zeros(197), 1, 1, 4],
        np.repeat([-3.0, -2.0, -1.0, -0.5], [190, 4, 3, 3]),
        np.ones(200),
    ],
)
def test_an_eigenvalue_is_listed_as_often_as_it_occurs(spectrum):
    found = eigenvalues(aslinearoperator(np.diag(spectrum.astype("float32"))), 8, 0)
    np.testing.assert_allclose(found, np.sort(spectrum)[::-1][:8], rtol=1e-3, atol=1e-4)
