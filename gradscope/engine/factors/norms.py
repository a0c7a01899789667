"""The L2 norm of each row's gradient, from its factors.

Norms come from squares, which in float32 vanish below 1e-19 and overflow above 1e19, and Gram
matrices can cancel. So each sum comes with the least value at which it can be trusted, and rows
that fall short take theirs from a second sum in float64.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain, combinations_with_replacement

import tensorflow as tf

from gradscope.engine.factors.terms import Gradient, Outer, Scattered, Weighted

_FEW_ENTRIES = 512  # up to here, float64 costs less than finding out whether it is needed
_UNDERFLOW = 1e-27  # a sum this large has lost nothing that matters to squares under 1e-38
_CANCELLED = 2e-3  # of the sum without cross terms: leaves an error of about 1e-4

Squares = Callable[..., tuple[tf.Tensor, tf.Tensor]]


def norms(gradient: Gradient) -> tf.Tensor:
    """(N,) in float64, for a simplified gradient."""
    match gradient.terms:
        case (Scattered() as table,):
            return _length(table.merged().values)
        case (Outer() as outer,) if outer.sizes[0] == 1:
            return _length(outer.left) * _length(outer.right)
        case (Outer() as outer,):
            return _checked(_gram_squares, outer.left, outer.right)
        case (Outer() as outer, Scattered() as table):
            return _checked(_tied_squares, outer.left, outer.right, table.ids, table.values)
    if groups := [term for term in gradient.terms if isinstance(term, Weighted)]:
        parts = [(term.outer.left, term.outer.right, term.matrix()) for term in groups]
        return _checked(_weighted_squares, *chain(*parts))
    return _length(gradient.terms[0].dense())


def _length(rows: tf.Tensor) -> tf.Tensor:
    flat = tf.reshape(rows, (-1, math.prod(rows.shape[1:])))
    if flat.shape[1] <= _FEW_ENTRIES:
        return tf.sqrt(tf.reduce_sum(tf.square(tf.cast(flat, tf.float64)), axis=1))
    return _checked(_plain_squares, flat)


def _checked(squares: Squares, *tensors: tf.Tensor) -> tf.Tensor:
    if tf.executing_eagerly():
        return _root.python_function(squares, *tensors)
    # Without their sizes, so that weights of every shape share one trace.
    specs = [tf.TensorSpec([None] * tensor.shape.rank, tensor.dtype) for tensor in tensors]
    return _root.get_concrete_function(squares, *specs)(squares, *tensors)


@partial(tf.function, autograph=False)
def _root(squares: Squares, *tensors: tf.Tensor) -> tf.Tensor:
    quick, least = squares(*tensors)
    trusted = (quick > least) & tf.math.is_finite(quick)
    quick = tf.cast(quick, tf.float64)

    def careful() -> tf.Tensor:
        doubles = [tf.cast(t, tf.float64) if t.dtype.is_floating else t for t in tensors]
        exact = squares(*doubles)[0]
        return tf.where(trusted, quick, tf.where(exact < 0, tf.zeros_like(exact), exact))

    return tf.sqrt(tf.cond(tf.reduce_all(trusted), lambda: quick, careful))


def _plain_squares(flat: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.math.reduce_euclidean_norm(flat, 1) ** 2, tf.constant(_UNDERFLOW, flat.dtype)


def _gram_squares(left: tf.Tensor, right: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return _from_grams(_gram(left, left), _gram(right, right))


def _tied_squares(
    left: tf.Tensor, right: tf.Tensor, ids: tf.Tensor, values: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """A lookup is an `Outer` whose left factor is one-hot, so its Gram matrices need no product."""
    outer, outer_least = _gram_squares(left, right)
    same = tf.cast(ids[:, :, None] == ids[:, None, :], values.dtype)
    table, table_least = _from_grams(same, _gram(values, values))
    cross = tf.reduce_sum(tf.gather(left, ids, axis=2, batch_dims=1) * _gram(right, values), (1, 2))
    return outer + table + 2 * cross, outer_least + table_least


def _weighted_squares(*tensors: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Of a left factor, a right one and a matrix for each term: ⟨a ⊗ g ⊙ M, b ⊗ h ⊙ N⟩ by pairs."""
    terms = list(zip(tensors[::3], tensors[1::3], tensors[2::3], strict=True))
    total = least = 0.0
    for one, other in combinations_with_replacement(terms, 2):
        left, right = (one[n][:, :, None] * other[n][:, None] for n in (0, 1))
        matrix = one[2] * other[2]
        if matrix.shape.rank:
            pairs = tf.reduce_sum(tf.tensordot(left, matrix, 1) * right, axis=3)
        else:
            pairs = tf.reduce_sum(left, axis=3) * tf.reduce_sum(right, axis=3)
        total += tf.reduce_sum(pairs, axis=(1, 2)) * (1 if one is other else 2)
        if one is other:
            lefts, rights = (1 + tf.reduce_sum(x * x, axis=(1, 2)) for x in one[:2])
            least += _CANCELLED * tf.linalg.trace(pairs) + _UNDERFLOW * lefts * rights
    return total, least


def _from_grams(left: tf.Tensor, right: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    lefts, rights = tf.linalg.diag_part(left), tf.linalg.diag_part(right)
    least = _CANCELLED * lefts * rights + _UNDERFLOW * (lefts + rights + 1)
    return tf.reduce_sum(left * right, axis=(1, 2)), tf.reduce_sum(least, axis=1)


def _gram(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.matmul(a, b, transpose_b=True)
