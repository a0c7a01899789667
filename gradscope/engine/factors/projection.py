"""A seeded random projection that keeps inner products, without a K × parameters matrix."""

import math
import zlib

import numpy as np
import tensorflow as tf

from gradscope.engine.factors.terms import Gradient, Scattered, summed_by


def project(gradient: Gradient, size: int, seed: int, name: str) -> tf.Tensor:
    """A count sketch: each parameter is added, with a random sign, to one of `size` buckets.

    The buckets depend on the seed and the weight's name alone, so the sketches of several weights
    add up, and those of separate runs can be compared.
    """
    count = math.prod(gradient.shape)
    depth = -(-count // size)
    random = np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace"))])
    order = random.permutation(depth * size).astype(np.int32)
    signs = random.integers(0, 2, len(order), dtype=np.int8) * 2 - 1
    signs[order >= count] = 0  # places that only pad the last bucket

    match gradient.terms:
        case (Scattered() as table,):
            places = np.empty_like(order)
            places[order] = np.arange(len(order))
            places = places[:count].reshape(table.size, -1)
            buckets = tf.gather(_held(places % size), table.ids)
            signed = table.values * tf.cast(
                tf.gather(_held(signs[places]), table.ids), table.values.dtype
            )
            flat = (-1, math.prod(signed.shape[1:]))
            return summed_by(tf.reshape(buckets, flat), tf.reshape(signed, flat), size)
    shuffled = tf.gather(tf.reshape(gradient.dense(), (-1, count)), _held(order % count), axis=1)
    signed = shuffled * tf.cast(_held(signs), shuffled.dtype)
    return tf.reduce_sum(tf.reshape(signed, (-1, depth, size)), axis=1)


def _held(array: np.ndarray) -> tf.Tensor:
    """Keep a large array out of the graph's definition, which is limited to 2 GB."""
    with tf.init_scope():
        return tf.constant(array)
