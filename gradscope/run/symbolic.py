"""Rows that are tensors inside a tf.function, whose shapes are known and whose values are not."""

import keras
import numpy as np
import tensorflow as tf

from gradscope.base import device
from gradscope.base.errors import GradscopeError
from gradscope.data import Signature, check_batch
from gradscope.data.arrays import Field, MemoryArray
from gradscope.data.live import to_selection
from gradscope.data.matching import match
from gradscope.models.forward import Feed


def as_symbolic(given: tuple[object, ...]) -> tuple[object, ...] | None:
    """x, y and the sample weights, if any gets its values only when the caller's graph runs."""

    def tensor(value: object) -> object:
        if isinstance(value, tf.Variable | keras.Variable):
            return tf.convert_to_tensor(value)
        if isinstance(value, tf.SparseTensor):
            return tf.sparse.to_dense(tf.sparse.reorder(value))
        return value

    if tf.executing_eagerly():
        return None
    given = tf.nest.map_structure(tensor, given)
    parts = tf.nest.flatten(given, expand_composites=True)
    return given if any(map(tf.is_symbolic_tensor, parts)) else None


def check_precision() -> None:
    """A kernel reads the TF32 switch as it runs, which is after we have traced and returned."""
    if not tf.executing_eagerly() and device.uses_tf32():
        raise GradscopeError(
            "inside a tf.function, a Scope cannot turn off TF32, in which this GPU keeps only 10 "
            "bits of some products.\nCall tf.config.experimental."
            "enable_tensor_float_32_execution(False) first, or call the Scope outside the function."
        )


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
        return tf.reshape(tensors[id(field.array)], (-1, *like.shape[1:]))

    def cast(tensor: tf.Tensor | None, like: np.ndarray | None) -> tf.Tensor | None:
        return tensor if like is None or like.dtype == object else tf.cast(tensor, like.dtype)

    likes = checked.x, checked.y, checked.sample_weight
    roles = zip(match(to_selection(*arrays), signature), likes, strict=True)
    x, y, weights = (tuple(map(adapted, *role)) for role in roles)
    for port, ids in zip(signature.inputs, x, strict=True):
        if port.vocabulary:
            _require_whole(ids, port.vocabulary, f"the ids for input '{port.name}'")
    for output, labels in zip(signature.outputs, y, strict=True):
        if labels is not None and output.loss == "sparse" and (classes := output.shape[-1]):
            _require_whole(labels, classes, f"the labels for '{output.name}'", output.ignore_class)
    pairs = zip((x, y, weights), likes, strict=True)
    x, y, weights = (tuple(map(cast, *pair)) for pair in pairs)
    return Feed(tf.range(tf.shape(x[0], tf.int64)[0]), x, y, weights)


def _require_whole(values: tf.Tensor, count: int, what: str, ignored: int | None = None) -> None:
    """Keras would truncate a fraction and wrap -1 round, and a GPU gives zeros past the end."""
    values = tf.cast(values, tf.float64)
    valid = (values >= 0) & (values < count) & (values == tf.floor(values))
    valid = valid if ignored is None else valid | (values == ignored)
    message = f"{what} must be whole numbers from 0 to {count - 1}"
    tf.raw_ops.Assert(condition=tf.reduce_all(valid), data=[message])


def _stand_in(tensor: tf.Tensor | None) -> np.ndarray | None:
    if tensor is None:
        return None
    shape = tf.TensorShape(tensor.shape)
    if isinstance(tensor, tf.RaggedTensor) or not shape.rank or not shape[1:].is_fully_defined():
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
