"""A weight's per-example gradient, in the cheapest form that its layer offers."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tensorflow as tf

from gradscope.engine import cpu

_LEAST_DEFERRED = 8192  # entries of a weight
_LEAST_COMPILED_PRODUCT = 2**15  # multiplications a row
_LEAST_COMPILED_ROWS = 16


class Factors:
    """Axis 0 of every tensor is the row."""

    def dense(self) -> Any:
        """(N, *weight's shape)."""
        raise NotImplementedError

    def squared_norms(self) -> Any:
        """(N,), without forming the gradient where that is cheaper."""
        return squared_norms(self.dense())

    def compact(self) -> dict[str, Any] | None:
        """Lossless parts, if they are smaller than the gradient."""
        return None

    def deferred(self) -> dict[str, Any] | None:
        """Parts that assembly.py expands faster than the graph would."""
        return None

    def regrouped(self, size: int) -> "Factors":
        """Add up each `size` rows, for a layer that was given each example as several rows."""
        dense = self.dense()
        return Dense(tf.reduce_sum(tf.reshape(dense, (-1, size, *dense.shape[1:])), axis=1))

    def plus(self, other: "Factors") -> "Factors":
        """The sum with another call's share."""
        return Dense(self.dense() + other.dense())


@dataclass
class Dense(Factors):
    value: Any

    def dense(self) -> Any:
        return self.value


@dataclass
class Outer(Factors):
    """The sum over T positions of left (N, T, I) ⊗ right (N, T, O), reshaped to `shape`."""

    left: Any
    right: Any
    shape: tuple[int, ...]

    def dense(self) -> Any:
        return tf.reshape(_products(self.left, self.right), (-1, *self.shape))

    def deferred(self) -> dict[str, Any] | None:
        if self.left.shape[1] > 1 or math.prod(self.shape) < _LEAST_DEFERRED:
            return None
        return {"left": self.left[:, 0], "right": self.right[:, 0]}

    def squared_norms(self) -> Any:
        if self.left.shape[1] == 1:
            return squared_norms(self.left) * squared_norms(self.right)
        if not self._is_smaller():
            return super().squared_norms()
        left, right = (tf.matmul(part, part, transpose_b=True) for part in (self.left, self.right))
        return tf.maximum(tf.reduce_sum(left * right, axis=(1, 2)), 0)  # rounding can go below 0

    def compact(self) -> dict[str, Any] | None:
        return {"left": self.left, "right": self.right} if self._is_smaller() else None

    def regrouped(self, size: int) -> Factors:
        return replace(self, left=_regrouped(self.left, size), right=_regrouped(self.right, size))

    def plus(self, other: Factors) -> Factors:
        if not isinstance(other, Outer):
            return super().plus(other)
        left, right = tf.concat([self.left, other.left], 1), tf.concat([self.right, other.right], 1)
        return replace(self, left=left, right=right)

    def _is_smaller(self) -> bool:
        """The same test says when two T × T Gram matrices cost less than the product."""
        _, positions, width = self.left.shape
        return bool(positions * (width + self.right.shape[2]) < math.prod(self.shape))


@dataclass
class Scattered(Factors):
    """Rows of values (N, T, D), added into a table of `size` rows at ids (N, T)."""

    ids: Any
    values: Any
    size: int

    def dense(self) -> Any:
        return _summed_by(self.ids, self.values, self.size)

    def squared_norms(self) -> Any:
        return squared_norms(self.deferred()["values"])

    def deferred(self) -> dict[str, Any]:
        """Each id once, with the sum of its values. The places of repeats hold -1 and zeros."""
        ids = tf.sort(self.ids)
        repeats = tf.pad(ids[:, 1:] == ids[:, :-1], [(0, 0), (1, 0)])
        values = _summed_by(tf.searchsorted(ids, self.ids), self.values, ids.shape[1])
        return {"ids": tf.where(repeats, -1, ids), "values": values}

    def compact(self) -> dict[str, Any] | None:
        _, positions, width = self.values.shape
        smaller = positions * (width + 1) < self.size * width
        return {"ids": self.ids, "values": self.values} if smaller else None

    def regrouped(self, size: int) -> Factors:
        return replace(self, ids=_regrouped(self.ids, size), values=_regrouped(self.values, size))

    def plus(self, other: Factors) -> Factors:
        if not isinstance(other, Scattered):
            return super().plus(other)
        ids, values = tf.concat([self.ids, other.ids], 1), tf.concat([self.values, other.values], 1)
        return replace(self, ids=ids, values=values)


def squared_norms(rows: Any) -> Any:
    flat = tf.reshape(rows, (-1, math.prod(rows.shape[1:])))
    return tf.reduce_sum(tf.square(flat), axis=1)


def by_position(tensor: Any, feature_axes: int = 1) -> Any:
    """Reshape (N, *positions, *features) to (N, T, F)."""
    split = tensor.shape.rank - feature_axes
    return tf.reshape(
        tensor, (-1, math.prod(tensor.shape[1:split]), math.prod(tensor.shape[split:]))
    )


def summed_to(shape: Any, gradient: Any) -> Dense:
    """The gradient of a weight that was broadcast over the last axes of `gradient`."""
    aligned = (1,) * (gradient.shape.rank - len(shape)) + tuple(shape)
    axes = [axis for axis in range(1, len(aligned)) if aligned[axis] == 1]
    return Dense(tf.reshape(tf.reduce_sum(gradient, axes) if axes else gradient, (-1, *shape)))


def _regrouped(tensor: Any, size: int) -> Any:
    return tf.reshape(tensor, (-1, size * tensor.shape[1], *tensor.shape[2:]))


def _summed_by(places: Any, values: Any, size: int) -> Any:
    """Add values (N, T, D) into zeros (N, size, D) at places (N, T)."""
    rows = tf.shape(places, tf.int64)[0]
    places = tf.cast(places, tf.int64) + tf.range(rows)[:, None] * size
    table = tf.math.unsorted_segment_sum(values, places, rows * size)
    return tf.reshape(table, (-1, size, values.shape[2]))


def _products(left: Any, right: Any) -> Any:
    """leftᵀ right for each row. On a CPU, XLA does small matrices 2 to 4 times faster."""
    _, positions, width = left.shape
    if positions == 1:
        return tf.reshape(left, (-1, width, 1)) * right
    plain = partial(tf.matmul, left, right, transpose_a=True)
    if not cpu.on_cpu() or positions * width * right.shape[2] < _LEAST_COMPILED_PRODUCT:
        return plain()
    # XLA compiles for each number of rows, which the few rows of a verification would not repay.
    return tf.cond(tf.shape(left)[0] < _LEAST_COMPILED_ROWS, plain, lambda: _compiled(left, right))


@tf.function(jit_compile=True, autograph=False)
def _compiled(left: Any, right: Any) -> Any:
    return tf.matmul(left, right, transpose_a=True)
