"""Dense and EinsumDense, and through the latter MultiHeadAttention."""

import string
from typing import Any

import tensorflow as tf

from gradscope.engine.factors import Dense, Factors, Outer, by_position, summed_to
from gradscope.engine.forward import Call
from gradscope.engine.rules.base import Rule, Shares


def dense(call: Call, x: Any, g: Any) -> Shares:
    layer = call.layer
    yield layer.kernel, Outer(by_position(x), by_position(g), tuple(layer.kernel.shape))
    yield from bias(layer, g)


def einsum_dense(call: Call, x: Any, g: Any) -> Shares:
    yield call.layer.kernel, _einsum_kernel(call.layer, x, g)
    yield from bias(call.layer, g)


def bias(layer: Any, g: Any) -> Shares:
    if layer.bias is not None:
        yield layer.bias, summed_to(layer.bias.shape, g)


def _einsum_kernel(layer: Any, x: Any, g: Any) -> Factors:
    source, kernel, target = _subscripts(layer.equation, x.shape.rank)
    summed = "".join(axis for axis in kernel if axis not in target)
    made = "".join(axis for axis in kernel if axis not in source)
    positions = "".join(axis for axis in source if axis not in kernel)
    if kernel != summed + made or sorted(target) != sorted(positions + made):
        return Dense(tf.einsum(f"{source},{target}->{source[0]}{kernel}", x, g))
    left = tf.transpose(x, [source.index(axis) for axis in positions + summed])
    right = tf.transpose(g, [target.index(axis) for axis in positions + made])
    shape = tuple(layer.kernel.shape)
    return Outer(by_position(left, len(summed)), by_position(right, len(made)), shape)


def _subscripts(equation: str, rank: int) -> list[str]:
    """The input's, kernel's and output's axes, with any ellipsis spelled out."""
    parts = equation.replace(" ", "").replace("->", ",").split(",")
    unused = "".join(letter for letter in string.ascii_letters if letter not in equation)
    elided = unused[: rank - len(parts[0].replace("...", ""))]
    return [part.replace("...", elided) for part in parts]


RULES = {"Dense": Rule(dense), "EinsumDense": Rule(einsum_dense)}
