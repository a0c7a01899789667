"""A weight's per-example gradient, in the cheapest form that its layer offers."""

import math
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf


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
        product = tf.matmul(self.left, self.right, transpose_a=True)
        return tf.reshape(product, (-1, *self.shape))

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
        rows = tf.shape(self.ids, tf.int64)[0]
        table = tf.math.unsorted_segment_sum(self.values, self._places(), rows * self.size)
        return tf.reshape(table, (-1, self.size, self.values.shape[2]))

    def squared_norms(self) -> Any:
        places, groups = tf.unique(tf.reshape(self._places(), [-1]))
        values = tf.reshape(self.values, (-1, self.values.shape[2]))
        touched = tf.math.unsorted_segment_sum(values, groups, tf.size(places))
        rows = tf.shape(self.ids)[0]
        return tf.math.unsorted_segment_sum(squared_norms(touched), places // self.size, rows)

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

    def _places(self) -> Any:
        """Each id's place in the N tables laid end to end."""
        rows = tf.range(tf.shape(self.ids, tf.int64)[0])
        return tf.cast(self.ids, tf.int64) + rows[:, None] * self.size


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
