"""A weight's Kronecker basis: the eigenvectors of a covariance for each side of its gradient."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.linalg
import tensorflow as tf

from gradscope.analysis.influence.inner import RowGradients
from gradscope.engine.factors.terms import Outer, Scattered
from gradscope.run.operators import not_finite
from gradscope.run.reducers import Reducer
from gradscope.store import Key

SIDES = ("left", "right")
MOST_ENTRIES = 5000  # along a side of a covariance: 200 MB, and half a minute to decompose
_MOST_WAITING = 1024  # vectors


@dataclass(frozen=True)
class Covariance(Reducer):
    """The sum of vvᵀ over vectors v."""

    value: np.ndarray  # a single 0, until some have been multiplied
    # For a few long vectors, adding up the matrix would cost far more than their products.
    waiting: tuple[np.ndarray, ...] = ()

    @classmethod
    def of(cls, factor: tf.Tensor) -> Self:
        vectors = tf.reshape(factor, (-1, factor.shape[-1]))
        if _are_enough(*vectors.shape):
            return cls(_products(vectors))
        return cls(np.zeros(()), (np.asarray(vectors),))

    def merge(self, other: Self) -> Self:
        value = np.add(self.value, other.value, dtype=float) if other.value.ndim else self.value
        joined = type(self)(value, waiting := self.waiting + other.waiting)
        due = waiting and _are_enough(sum(map(len, waiting)), waiting[0].shape[1])
        return joined.settled() if due else joined

    def settled(self) -> Self:
        if not self.waiting:
            return self
        with np.errstate(all="ignore"):  # `eigenvectors` reports what is not finite
            products = _products(np.concatenate(self.waiting))
            return type(self)(np.add(self.value, products, dtype=float))

    def eigenvectors(self) -> np.ndarray:
        """In float64. Float32 takes half the time, but moves scores by 10% at a small damping."""
        matrix = self.settled().value
        if not np.isfinite(matrix).all():
            raise not_finite()
        if len(matrix) == 1:  # SciPy 1.12 fails on that
            return np.ones((1, 1))
        matrix = matrix.astype(float, order="F")
        return np.asarray(scipy.linalg.eigh(matrix, overwrite_a=True, driver="evd")[1])


def rotated(
    form: RowGradients, bases: Mapping[Key, np.ndarray], name: str, back: bool = False
) -> RowGradients:
    left, right = (bases.get((side, name)) for side in SIDES)

    def turned(values: np.ndarray, basis: np.ndarray | None) -> np.ndarray:
        if basis is None:
            return values
        return (values.reshape(-1, len(basis)) @ (basis.T if back else basis)).reshape(values.shape)

    if isinstance(form, Outer):
        return Outer(turned(form.left, left), turned(form.right, right))
    if isinstance(form, Scattered):
        return replace(form, values=turned(form.values, right))
    if left is not None:
        form = (left if back else left.T) @ form
    return turned(form, right)


def _are_enough(count: int, length: int) -> bool:
    return count >= min(length, _MOST_WAITING)


def _products(vectors: np.ndarray | tf.Tensor) -> np.ndarray:
    with tf.device("CPU"):
        vectors = tf.convert_to_tensor(vectors)
        return np.asarray(tf.matmul(vectors, vectors, transpose_a=True))
