"""Each operation and its gradient, vectorised, against the graph of one row run row by row."""

import numpy as np
import pytest
import tensorflow as tf

from gradscope.engine.graphs import Traced
from gradscope.engine.vectorize import NotVectorizable, vectorized
from tests import oracle
from tests.building import floats

X = floats(4, 6, 2, rows=3)
MATRIX, KERNEL = tf.constant(floats(2, rows=2)), tf.constant(floats(2, 2, 4, rows=3))


def order(x):
    return tf.argsort(x[0, :, 0, 0])


def twice(x):
    """A row that is two images."""
    return tf.concat([x, x**2], 0)


def seed(x):
    return tf.cast(100 * x[0, 0, 0], tf.int32)


OPERATIONS = {
    "broadcasting": lambda x: x[0, :, :1] * x[0, 0] + tf.ones((3, 1, 1, 1)) * tf.reduce_sum(x),
    "where": lambda x: tf.where(x[..., :1] > 0, x, MATRIX[0]) + tf.clip_by_value(x, -0.5, 0.5),
    "old where": lambda x: tf.compat.v1.where(x[0, :, 0, 0] > 0, x[0], 2 * x[0]),
    "sum with a constant": lambda x: tf.add_n([x, tf.ones_like(x), x**2]),
    "reductions": lambda x: tf.reduce_max(x, (0, -1), True) * tf.reduce_prod(twice(x), 0),
    "mean of all": lambda x: (
        tf.reduce_mean(x) * tf.reduce_min(x[0], 1) + tf.reduce_sum(x, [])[0, :, 0]
    ),
    "transposes": lambda x: (
        tf.transpose(x, (2, 0, 3, 1))[:, 0] + tf.transpose(x, (1, 0, 2, 3))[0, 0, :, :, None]
    ),
    "slices": lambda x: x[..., None, ::-1][0, 1:, -2] * tf.slice(x, (0, 1, 0, 0), (1, -1, 1, 2))[0],
    "slice by the data": lambda x: x[0, order(x)[0]],
    "stack and split": lambda x: (
        tf.stack(tf.unstack(x, axis=2)[::3], -1) * tf.split(x, [1, -1], 2)[0]
    ),
    "pads": lambda x: tf.pad(tf.pad(x[0], [(1, 0), (0, 2), (0, 0)]), [(1, 1)] * 3, "REFLECT"),
    "tile": lambda x: tf.tile(x, (2, 1, 2, 1)) * tf.broadcast_to(x[0, 0, :1], (2, 4, 12, 2)),
    "scans": lambda x: tf.cumsum(tf.reverse(twice(x), [0, -1]), 0) + tf.math.cumprod(x, -2),
    "gathers": lambda x: tf.gather(x, order(x), axis=1) + tf.gather(x, [1, 0], axis=-1),
    "gather along": lambda x: (
        tf.gather(x, tf.argmax(x, -1), batch_dims=3) + tf.math.top_k(x)[0][..., 0]
    ),
    "gather from a constant": lambda x: tf.gather(floats(2), order(x)) * x[0, :, 0],
    "one-hot": lambda x: tf.one_hot(tf.argmin(x, 1), 4, axis=1) * x,
    "products": lambda x: MATRIX @ tf.matmul(x, x @ MATRIX, transpose_a=True) @ x[0, 0, :2],
    "einsums": lambda x: (
        tf.einsum("...i,...j->...ij", x, x[0, :1]) + tf.einsum("abcd,abce->de", x, x)
    ),
    "softmax": lambda x: tf.nn.softmax(x, 1) + tf.nn.log_softmax(x[0, 0, 0]),
    "bias": lambda x: tf.nn.bias_add(twice(x), MATRIX[0]) * tf.nn.bias_add(x, x[0, 0, 0]),
    "convolution": lambda x: tf.nn.conv2d(
        twice(x), KERNEL, (1, 2), [(0, 0), (2, 0), (1, 1), (0, 0)]
    ),
    "kernel from the data": lambda x: tf.nn.conv2d(x, tf.reshape(x, (2, 3, 2, 4)), 2, "SAME"),
    "depthwise from the data": lambda x: tf.nn.depthwise_conv2d(
        twice(x), x[0, :2, :2, :, None], [1] * 4, "SAME"
    ),
    "pools": lambda x: tf.nn.max_pool2d(twice(x), 2, 2, "SAME") * tf.nn.avg_pool2d(x, 3, 2, "SAME"),
    "resizing": lambda x: tf.image.resize(twice(x), (5, 7)) + tf.image.resize(x, (5, 7), "nearest"),
    "seeded draws": lambda x: (
        x
        * tf.random.stateless_normal(x.shape, seed(x))
        * tf.random.stateless_uniform((), seed(x) + 1)
    ),
    "no rule": lambda x: tf.linalg.det(x[0, :, :2]) * tf.math.lgamma(2 + x**2)[0, :, 0, 0],
    "nested function": tf.function(lambda x: tf.sin(x) @ MATRIX),
}


def both(function):
    def with_gradient(x):
        y = function(x)
        weights = np.cos(np.arange(y.shape.num_elements(), dtype="float32")).reshape(y.shape)
        return [y[None], tf.convert_to_tensor(tf.gradients(y * weights, x)[0])]

    row = Traced(with_gradient, X, rows=1)
    return row, Traced(lambda x: vectorized(row, x), X, rows=None)


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_keeps_rows_apart(name):
    row, batch = both(OPERATIONS[name])
    alone = zip(*(row(tf.constant(x[None])) for x in X), strict=True)
    for got, want in zip(batch(tf.constant(X)), alone, strict=True):
        oracle.assert_close(got, np.concatenate(want), 1e-5)


def test_unseeded_draws_differ_from_row_to_row():
    _, batch = both(lambda x: x * tf.random.normal((2,)))
    assert len(np.unique(batch(tf.ones_like(X))[0])) == 2 * len(X)


def test_assertions_still_hold():
    def checked(x):
        tf.debugging.assert_less(x, 10.0)
        return x

    _, batch = both(checked)
    oracle.assert_close(batch(tf.constant(X))[0][:, 0], X)
    with pytest.raises(tf.errors.InvalidArgumentError, match="assertions"):
        batch(tf.constant(X * np.float32([1, 1, 100])[:, None, None, None]))


def test_a_branch_is_left_to_the_loop():
    with pytest.raises(NotVectorizable, match="branch"):
        both(lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: -x))
