"""Giving every random draw its seed from the row, whichever library makes it."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import keras
import tensorflow as tf
from tensorflow.python.ops import gen_random_ops

from gradscope.models import dialect, private
from gradscope.models.loops import beyond_control_flow
from gradscope.models.shadow import Shadows

Seed = Callable[[], tf.Tensor]  # gives two integers, and others each time
Draw = Callable[..., tf.Tensor]


def seed_draws(shadows: Shadows, layers: list[keras.Layer], seed: Seed) -> None:
    """Until `shadows` closes. `layers` starts with the model."""
    graph = tf.compat.v1.get_default_graph()

    def either(seeded: Draw, other: Draw) -> Draw:
        # A user's tf.function keeps its graph, which must therefore hold no tensor of ours.
        def draw(*args: object, **kwargs: object) -> tf.Tensor:
            if beyond_control_flow() is graph:
                return seeded(seed(), *args, **kwargs)
            return other(*args, **kwargs)

        return draw

    for name, stateless in _STATELESS.items():
        shadows.set(gen_random_ops, **{name: either(stateless, getattr(gen_random_ops, name))})
    shadows.set_on_class(tf.random.Generator, skip=either(_state, tf.random.Generator.skip))

    next_seed = either(
        lambda key, *_, **__: key, lambda *_, **__: tf.random.uniform([2], 0, 2**31 - 1, tf.int32)
    )
    if dialect.is_keras2(layers[0]):
        for layer in layers:
            if isinstance(layer, dialect.keras_of(layer).__internal__.layers.BaseRandomLayer):
                shadows.set(
                    layer._random_generator,
                    _built=True,
                    _rng_type="stateless",
                    make_seed_for_stateless_op=next_seed,
                )
        return
    from keras.src.backend.common import global_state

    for layer in layers:
        for generator in layer._seed_generators:
            shadows.set(generator, next=next_seed)
    name = private.known("global_seed_generator")
    put = partial(global_state.set_global_attribute, name)
    shadows.callback(put, global_state.get_global_attribute(name))
    put(SimpleNamespace(next=next_seed))


def _state(key: tf.Tensor, generator: tf.random.Generator, delta: object) -> tf.Tensor:
    """A Generator's counter and key, for any algorithm."""
    joined = tf.bitcast(key, tf.int64)
    return tf.stack([0, joined, joined])


def _plain(draw: Draw) -> Draw:
    return lambda key, shape, dtype, **_: draw(shape, key, dtype=dtype)


def _integers(
    key: tf.Tensor, shape: tf.Tensor, low: tf.Tensor, high: tf.Tensor, **_: object
) -> tf.Tensor:
    return tf.random.stateless_uniform(shape, key, low, high, low.dtype)


def _categories(
    key: tf.Tensor, logits: tf.Tensor, count: int, output_dtype: tf.DType, **_: object
) -> tf.Tensor:
    return tf.random.stateless_categorical(logits, count, key, output_dtype)


def _shuffled(key: tf.Tensor, value: tf.Tensor, **_: object) -> tf.Tensor:
    value = tf.convert_to_tensor(value)
    if value.shape.rank == 0:
        return value
    return tf.gather(value, tf.argsort(tf.random.stateless_uniform(tf.shape(value)[:1], key)))


def _gamma(key: tf.Tensor, shape: tf.Tensor, alpha: tf.Tensor, **_: object) -> tf.Tensor:
    whole = tf.concat([shape, tf.shape(alpha, shape.dtype)], 0)
    return tf.random.stateless_gamma(whole, key, alpha, dtype=alpha.dtype)


def _poisson(
    key: tf.Tensor, shape: tf.Tensor, rate: tf.Tensor, dtype: tf.DType, **_: object
) -> tf.Tensor:
    rate = tf.convert_to_tensor(rate)
    whole = tf.concat([shape, tf.shape(rate, shape.dtype)], 0)
    return tf.random.stateless_poisson(whole, key, rate, dtype)


# What tf.random, tf.nn.dropout and tf.image draw through. Where one is missed, `Structure.unseeded`
# still sees its operation.
_STATELESS: dict[str, Draw] = {
    "random_standard_normal": _plain(tf.random.stateless_normal),
    "random_uniform": _plain(tf.random.stateless_uniform),
    "truncated_normal": _plain(tf.random.stateless_truncated_normal),
    "random_uniform_int": _integers,
    "multinomial": _categories,
    "random_shuffle": _shuffled,
    "random_gamma": _gamma,
    "random_poisson_v2": _poisson,
}
