"""Embedding: each position's gradient belongs to the row of its id."""

from typing import Any

import tensorflow as tf

from gradscope.engine.factors import Scattered, by_position
from gradscope.engine.forward import Call
from gradscope.engine.rules.base import Rule, Shares


def embedding(call: Call, ids: Any, g: Any) -> Shares:
    size = call.layer.input_dim
    values = by_position(g)
    ids = tf.reshape(tf.cast(ids, tf.int32), (-1, values.shape[1]))
    yield call.layer.embeddings, Scattered(ids % size, values, size)  # Keras wraps negative ids


RULES = {"Embedding": Rule(embedding)}
