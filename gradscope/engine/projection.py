"""A seeded random projection that keeps inner products, without a K × parameters matrix."""

import math
import zlib
from typing import Any

import numpy as np
import tensorflow as tf


def project(gradients: Any, size: int, seed: int, name: str) -> Any:
    """A count sketch: each parameter is added, with a random sign, to one of `size` buckets.

    The buckets depend on the seed and the weight's name alone, so the sketches of several weights
    add up, and those of separate runs can be compared.
    """
    count = math.prod(gradients.shape[1:])
    depth = -(-count // size)
    random = np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace"))])
    order = random.permutation(depth * size).astype(np.int32)
    signs = random.integers(0, 2, len(order), dtype=np.int8) * 2 - 1
    signs[order >= count] = 0  # places that only pad the last bucket
    shuffled = tf.gather(tf.reshape(gradients, (-1, count)), _held(order % count), axis=1)
    signed = shuffled * tf.cast(_held(signs), gradients.dtype)
    return tf.reduce_sum(tf.reshape(signed, (-1, depth, size)), axis=1)


def _held(array: np.ndarray) -> Any:
    """Keep a large array out of the graph's definition, which is limited to 2 GB."""
    with tf.init_scope():
        return tf.constant(array)
