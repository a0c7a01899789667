"""Rows that are tensors inside a tf.function, whose shapes are known and whose values are not."""

import numpy as np
import tensorflow as tf

from gradscope.data import Signature, check_batch
from gradscope.data.arrays import Field, MemoryArray
from gradscope.data.live import to_selection
from gradscope.data.matching import match
from gradscope.errors import GradscopeError
from gradscope.models.forward import Feed


def stand_ins(given: tuple[object, ...]) -> tuple[object, ...]:
    """One row of each, with values that every input and loss accepts."""
    return tuple(tf.nest.map_structure(_stand_in, given))


def symbolic_feed(signature: Signature, *given: object) -> Feed:
    """Match, reshape and cast x, y and the sample weights as their stand-ins would be."""
    rows = stand_ins(given)
    checked = check_batch(signature, *rows)
    arrays = tf.nest.map_structure(lambda row: None if row is None else MemoryArray(row), rows)
    tensors = dict(zip(map(id, tf.nest.flatten(arrays)), tf.nest.flatten(given), strict=True))

    def adapted(field: Field | None, like: np.ndarray | None) -> tf.Tensor | None:
        if field is None or like is None:
            return None
        tensor = tf.reshape(tensors[id(field.array)], (-1, *like.shape[1:]))
        return tensor if like.dtype == object else tf.cast(tensor, like.dtype)

    roles = zip(
        match(to_selection(*arrays), signature),
        (checked.x, checked.y, checked.sample_weight),
        strict=True,
    )
    x, y, weights = (tuple(map(adapted, fields, likes)) for fields, likes in roles)
    return Feed(tf.range(tf.shape(x[0], tf.int64)[0]), x, y, weights)


def _stand_in(tensor: tf.Tensor | None) -> np.ndarray | None:
    if tensor is None:
        return None
    shape = tf.TensorShape(tensor.shape)
    if not shape.rank or not shape[1:].is_fully_defined():
        raise GradscopeError(
            "inside a tf.function, a Scope needs every size but the number of rows to be known, "
            f"and one tensor has shape {shape}.\nPad the rows to a fixed length, or call the Scope "
            "outside the function."
        )
    if tensor.dtype == tf.string:
        return np.full((1, *shape[1:]), "a", object)
    row = np.zeros((1, *shape[1:]), tf.as_dtype(tensor.dtype).as_numpy_dtype)
    if shape.rank > 1 and shape[-1] > 1:
        row[..., 0] = 1  # one-hot labels must not be all zero
    return row
