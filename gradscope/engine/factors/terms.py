"""A weight's per-example gradient, as a sum of factors: one term for each use of the weight.

Axis 0 of every tensor is the row. A term stands for the weight's entries in their flat order, so
reshaping a weight leaves its terms as they are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import cast

import tensorflow as tf

from gradscope.engine.factors.convolution import Convolution
from gradscope.engine.graphs import Shape

FEW_POSITIONS = 4  # the norm of a `Weighted` takes a product for each pair of them


@dataclass(frozen=True)
class Dense:
    value: tf.Tensor

    def dense(self) -> tf.Tensor:
        return self.value

    def total(self) -> tf.Tensor:
        return tf.reduce_sum(self.value, axis=0)


@dataclass(frozen=True)
class Outer:
    """The sum over T positions of left (N, T, I) ⊗ right (N, T, O)."""

    left: tf.Tensor
    right: tf.Tensor

    @property
    def sizes(self) -> Shape:
        """T, I and O."""
        return (*self.left.shape[1:], self.right.shape[2])

    @property
    def is_small(self) -> bool:
        """Smaller than the gradient. Just then, two T × T Gram matrices cost less than it, too."""
        positions, inputs, outputs = self.sizes
        return positions * (inputs + outputs) < inputs * outputs

    def dense(self) -> tf.Tensor:
        if self.sizes[0] == 1:
            return tf.reshape(self.left, (-1, self.sizes[1], 1)) * self.right
        return tf.matmul(self.left, self.right, transpose_a=True)

    def total(self) -> tf.Tensor:
        left, right = (tf.reshape(part, (-1, part.shape[2])) for part in (self.left, self.right))
        return tf.matmul(left, right, transpose_a=True)


@dataclass(frozen=True)
class Windowed:
    """An `Outer` whose left factor, the windows of x, is made only if it is needed."""

    x: tf.Tensor
    g: tf.Tensor
    convolution: Convolution

    @property
    def sizes(self) -> Shape:
        shape = self.convolution.shape
        return self.convolution.positions, math.prod(shape[:-1]), shape[-1]

    def outer(self) -> Outer:
        return Outer(*self.convolution.factors(self.x, self.g))

    def dense(self) -> tf.Tensor:
        return self.convolution.dense(self.x, self.g)

    def total(self) -> tf.Tensor:
        return self.convolution.total(self.x, self.g)


@dataclass(frozen=True)
class Scattered:
    """Rows of values (N, T, D), added into a table of `size` rows at ids (N, T). -1 is no id."""

    ids: tf.Tensor
    values: tf.Tensor
    size: int

    @property
    def is_small(self) -> bool:
        _, positions, width = self.values.shape
        return bool(positions * (width + 1) < self.size * width)

    def dense(self) -> tf.Tensor:
        return summed_by(self.ids, self.values, self.size)

    def total(self) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(self.values, self.ids, self.size)

    def merged(self) -> "Scattered":
        """Each id once, with the sum of its values. The places of repeats hold -1 and zeros."""
        ids = tf.sort(self.ids)
        repeats = tf.pad(ids[:, 1:] == ids[:, :-1], [(0, 0), (1, 0)])
        values = summed_by(tf.searchsorted(ids, self.ids), self.values, ids.shape[1])
        return Scattered(tf.where(repeats, -1, ids), values, self.size)


Shared = Callable[[], tf.Tensor]  # computes a matrix that is the same for every row


@dataclass(frozen=True)
class Weighted:
    """An `Outer` times matrices, entry by entry: a mask, or the weight under its own norm."""

    outer: Outer
    by: tuple[Shared, ...]

    @property
    def sizes(self) -> Shape:
        return self.outer.sizes

    def matrix(self) -> tf.Tensor:
        parts = (tf.cast(tf.reshape(by(), self.sizes[1:]), self.outer.left.dtype) for by in self.by)
        return reduce(tf.multiply, parts) if self.by else tf.ones((), self.outer.left.dtype)

    def dense(self) -> tf.Tensor:
        return self.outer.dense() * self.matrix()

    def total(self) -> tf.Tensor:
        return self.outer.total() * self.matrix()


Term = Dense | Outer | Windowed | Scattered | Weighted


@dataclass(frozen=True)
class Gradient:
    terms: tuple[Term, ...]
    shape: Shape  # the weight's

    def dense(self) -> tf.Tensor:
        """(N, *shape)."""
        return _added([tf.reshape(term.dense(), (-1, *self.shape)) for term in self.terms])

    def total(self) -> tf.Tensor:
        """The sum over rows."""
        return _added([tf.reshape(term.total(), self.shape) for term in self.terms])

    def scaled(self, by: tf.Tensor) -> "Gradient":
        """Each row times its own number."""
        return Gradient(tuple(scaled(term, by) for term in self.terms), self.shape)

    def simplified(self, factored: bool = False) -> "Gradient":
        """One `Dense`, or an `Outer`, a `Scattered` or both: the cheapest, unless `factored`.

        Or else a `Weighted` for each matrix, where the gradient has some.
        """
        if not factored and (groups := self._by_matrix()):
            return Gradient(groups, self.shape)
        products = [term for term in self.terms if isinstance(term, Outer | Windowed)]
        tables = [term for term in self.terms if isinstance(term, Scattered)]
        widths = {term.sizes[2] for term in products} | {term.values.shape[2] for term in tables}
        held = sum(term.sizes[0] * sum(term.sizes[1:]) for term in products)
        all_factors = len(products + tables) == len(self.terms)
        if not all_factors or len(widths) > 1 or (held >= math.prod(self.shape) and not factored):
            return Gradient((Dense(self.dense()),), self.shape)
        terms: list[Term] = []
        if outers := [term.outer() if isinstance(term, Windowed) else term for term in products]:
            terms.append(_stacked(outers))
        if tables:
            ids, values = [term.ids for term in tables], [term.values for term in tables]
            terms.append(Scattered(_joined(ids), _joined(values), tables[0].size))
        return Gradient(tuple(terms), self.shape)

    def _by_matrix(self) -> tuple[Weighted, ...]:
        groups: dict[tuple[Shared, ...], list[Outer]] = {}
        for term in self.terms:
            if not isinstance(term, Outer | Weighted):
                return ()
            by, outer = (term.by, term.outer) if isinstance(term, Weighted) else ((), term)
            groups.setdefault(by, []).append(outer)
        sizes = [outer.sizes for outers in groups.values() for outer in outers]
        is_few = sum(size[0] for size in sizes) <= 2 * FEW_POSITIONS
        if not (any(groups) and is_few and len({size[1:] for size in sizes}) == 1):
            return ()
        return tuple(Weighted(_stacked(outers), by) for by, outers in groups.items())


def scaled(term: Term, by: tf.Tensor) -> Term:
    """Each row times its own number."""
    if isinstance(term, Weighted):
        return replace(term, outer=cast(Outer, scaled(term.outer, by)))
    part = {Dense: "value", Outer: "right", Windowed: "g", Scattered: "values"}[type(term)]
    values = getattr(term, part)
    factor = tf.reshape(tf.cast(by, values.dtype), [-1] + [1] * (values.shape.rank - 1))
    return replace(term, **{part: values * factor})


def _stacked(outers: list[Outer]) -> Outer:
    return Outer(_joined([term.left for term in outers]), _joined([term.right for term in outers]))


def summed_by(places: tf.Tensor, values: tf.Tensor, size: int) -> tf.Tensor:
    """Add values (N, T, ...) into zeros (N, size, ...) at places (N, T). -1 is no place."""
    rows, places = tf.shape(places, tf.int64)[0], tf.cast(places, tf.int64)
    places = tf.where(places < 0, places, places + tf.range(rows)[:, None] * size)
    table = tf.math.unsorted_segment_sum(values, places, rows * size)
    return tf.reshape(table, (-1, size, *values.shape[2:]))


def _added(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.add_n(tensors) if len(tensors) > 1 else tensors[0]


def _joined(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat(tensors, axis=1) if len(tensors) > 1 else tensors[0]
