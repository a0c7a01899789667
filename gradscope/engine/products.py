"""leftᵀ right for each row."""

import tensorflow as tf


def products(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """(N, I, O) from (N, T, I) and (N, T, O)."""
    if left.shape[1] == 1:
        return tf.reshape(left, (-1, left.shape[2], 1)) * right
    return tf.matmul(left, right, transpose_a=True)
