"""What a linear operation on a gradient does to its terms. None: they do not survive it."""

import math
from dataclasses import replace

import numpy as np
import tensorflow as tf

from gradscope.engine.factors.einsums import PART, POSITION, Axes
from gradscope.engine.factors.terms import (
    FEW_POSITIONS,
    Dense,
    Outer,
    Scattered,
    Shared,
    Term,
    Weighted,
    Windowed,
)
from gradscope.engine.graphs import map_tensors


def _split(first: str, second: str, target: str) -> tuple[str, str] | None:
    """The target's labels as those of one operand followed by those of the other, if they are."""
    own = ["".join(label for label in target if label in labels) for labels in (first, second)]
    return (own[0], own[1]) if target in (own[0] + own[1], own[1] + own[0]) else None


def outer_of(a: Axes, b: Axes, target: str) -> Outer | None:
    if (split := _split(a.labels, b.labels, target)) is None:
        return None
    positions = "".join(label for label in a.labels if label in b.labels)
    left, right = a.matrix(positions, split[0]), b.matrix(positions, split[1])
    return Outer(left, right) if target == "".join(split) else Outer(right, left)


def carried(term: Term, whole: Axes, others: list[Axes], target: str) -> Term | None:
    """The term of an einsum's result, from a term of its operand `whole`."""
    if isinstance(term, Dense):
        value = replace(whole, tensor=term.value).times(others, target)
        return Dense(value.matrix("", target))
    if isinstance(term, Scattered):
        return _carried_table(term, whole, others, target)
    if isinstance(term, Weighted):
        return _carried_weighted(term, whole, others, target)
    term = term.outer() if isinstance(term, Windowed) else term
    positions, inputs, _ = term.sizes
    before = 1
    for label, size in whole.sizes.items():
        if before < inputs < before * size and not (inputs % before or before * size % inputs):
            # A reshape has joined an axis of the left factor to one of the right.
            whole, *others = (x.divided(label, inputs // before) for x in (whole, *others))
            target = target.replace(label, label + PART)
        before *= size
    items = list(whole.sizes.items())
    cuts = [n for n in range(len(items) + 1) if math.prod(dict(items[:n]).values()) == inputs]
    if not cuts:
        return None
    first = {POSITION: positions} if positions > 1 else {}
    left = Axes(term.left, first | dict(items[: cuts[0]]))
    right = Axes(term.right, first | dict(items[cuts[0] :]))
    extra = others[0].sizes if others else {}

    def grown(side: Axes, rest: Axes) -> dict[str, int]:
        return {n: s for n, s in (side.sizes | extra).items() if n in target or n in rest.sizes}

    # The other operand joins one side: whichever ends smaller, of those that leave two factors.
    choices = [(left, right), (right, left)]
    choices = [pair for pair in choices if _split("".join(grown(*pair)), pair[1].labels, target)]
    if not choices:
        return None
    side, rest = min(choices, key=lambda pair: math.prod(grown(*pair).values()))
    return outer_of(side.times(others, target + rest.labels), rest, target)


def _carried_table(term: Scattered, whole: Axes, others: list[Axes], target: str) -> Term | None:
    (word, size), *rest = list(whole.sizes.items()) or [("", 0)]
    if size != term.size:
        return None
    first = {POSITION: term.ids.shape[1]} if term.ids.shape[1] > 1 else {}
    values = Axes(term.values, first | dict(rest))
    if others and word in others[0].sizes:
        remaining = {label: size for label, size in others[0].sizes.items() if label != word}
        table = others[0].matrix(word, "".join(remaining))[0]
        others = [Axes(tf.gather(table, term.ids), first | remaining)]
        if word not in target:
            return outer_of(others[0], values, target)
    if target[:1] != word:
        return None
    product = values.times(others, POSITION + target)
    return replace(term, values=product.matrix("".join(first), target[1:]))


def _carried_weighted(term: Weighted, whole: Axes, others: list[Axes], target: str) -> Term | None:
    if tuple(whole.sizes.values()) != term.sizes[1:]:
        return None
    if target == whole.labels and not (others and others[0].sizes.keys() - set(target)):
        inner = carried(term.outer, whole, others, target)
        return replace(term, outer=inner) if isinstance(inner, Outer) else None
    if others or len(target) > 1:
        return None
    left, right, by = term.outer.left, term.outer.right, term.matrix()
    if target == whole.labels[0]:
        return Dense(tf.reduce_sum(left * tf.matmul(right, by, transpose_b=True), axis=1))
    return Dense(tf.reduce_sum(right * tf.matmul(left, by), axis=1 if target else (1, 2)))


def weighted(term: Term, whole: Axes, matrix: Axes, by: Shared) -> Weighted | None:
    """The term's product, entry by entry, with a matrix that is the same for every row."""
    if isinstance(term, Dense) and len(whole.sizes) < 2:
        term = spread(replace(whole, tensor=term.value), matrix) or term
    elif whole.sizes != matrix.sizes:
        return None
    before = term if isinstance(term, Weighted) else None
    outer = before.outer if before else term
    if not (isinstance(outer, Outer) and is_tiny(outer) and outer.sizes[0] <= FEW_POSITIONS):
        return None
    fits = outer.sizes[1:] == tuple(matrix.sizes.values())
    return Weighted(outer, (*(before.by if before else ()), by)) if fits else None


def spread(vector: Axes, matrix: Axes) -> Outer | None:
    """A vector or a number that is repeated to fill the matrix."""
    if len(matrix.sizes) != 2 or not vector.sizes.items() < matrix.sizes.items():
        return None
    own = vector.labels or matrix.labels[1]
    sides = (
        tf.ones((1, 1, size), vector.tensor.dtype)
        * (vector.matrix("", vector.labels) if n == own else 1)
        for n, size in matrix.sizes.items()
    )
    return Outer(*sides)


def chosen(term: Term, taken: tf.Tensor) -> Term:
    """The term, or zero if not `taken`: even where its factors hold NaN."""

    def kept(tensor: tf.Tensor) -> tf.Tensor:
        return tf.where(taken, tensor, tf.zeros((), tensor.dtype))

    return map_tensors(kept, term)


def padded(
    terms: list[Term] | None, block: tf.TensorShape, starts: np.ndarray, shape: tf.TensorShape
) -> list[Term] | None:
    """The terms of a block of a matrix, as terms of the matrix."""
    found: list[Term] = []
    for term in terms or ():
        if not (isinstance(term, Outer) and block == term.sizes[1:] and is_tiny(term)):
            return None
        axes = zip((term.left, term.right), starts.tolist(), shape, strict=True)
        parts = (tf.pad(x, [(0, 0), (0, 0), (at, size - at - x.shape[2])]) for x, at, size in axes)
        found.append(Outer(*parts))
    return found or None


def is_tiny(term: Term) -> bool:
    """Whether forming the term would cost several times what its factors do."""
    if not isinstance(term, Outer | Weighted | Windowed):
        return isinstance(term, Scattered) and 4 * term.ids.shape[1] < term.size
    positions, inputs, outputs = term.sizes
    return 4 * positions * (inputs + outputs) < inputs * outputs
