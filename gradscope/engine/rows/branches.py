"""A branch on many rows: every side is computed, and each row takes the result of its own."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.rows.batching import RULES, Batched, NotVectorizable
from gradscope.engine.rows.lists import NOTHING, Count, Item, Listed, has_rows, packed, unpacked
from gradscope.engine.rows.scan import Rebuild

# A branch may be there to keep a row away from these, from a bad index or divisor, or from any
# operation that has no rule, and so is not known to take all floats.
_MAY_FAIL = {
    *("CheckNumerics", "Cholesky", "Eig", "Lu", "MatrixInverse", "MatrixSolve", "MatrixSolveLs"),
    *("MatrixSquareRoot", "MatrixTriangularSolve", "SelfAdjointEigV2", "Svd", *graphs.PYTHON_OPS),
}
_TAKE_ANY_INTEGER = {
    *("Abs", "AddV2", "Bitcast", "Cast", "Equal", "Greater", "GreaterEqual", "Less", "LessEqual"),
    *("Max", "Maximum", "Min", "Minimum", "Mul", "Neg", "NotEqual", "OneHot", "Pack", "SelectV2"),
    *("ConcatV2", "StatelessRandomGetKeyCounter", "StatelessRandomNormalV2", "Sub", "Sum"),
    *("StatelessRandomUniformV2", *graphs.RESHAPING_OPS, *graphs.SHAPE_OPS),
}


def branch(
    op: tf.Operation, inputs: Sequence[Item], wanted: Sequence[int], count: Count, rebuild: Rebuild
) -> list[Item]:
    choice, *given = inputs
    sides = graphs.inside(op)  # of an If, the one for False comes first

    def side(number: int, untaken: bool = True) -> list[Item]:
        graph = sides[number]
        return rebuild.graph(graph, given, [graph.outputs[n] for n in wanted], count, untaken)

    if isinstance(choice, Listed) or np.prod(choice.shape) != 1:
        raise NotImplementedError
    is_case = "Case" in op.type
    if isinstance(choice, np.ndarray):
        number = int(choice.item()) if is_case else int(bool(choice.item()))
        return side(number if 0 <= number < len(sides) else -1, untaken=False)
    chosen = choice.view() if isinstance(choice, Batched) else tf.reshape(choice, ())
    chosen = chosen if is_case else tf.cast(tf.cast(chosen, tf.bool), tf.int32)
    results = side(-1)  # which also serves a number that is out of range
    for number in range(len(sides) - 1):
        taken = tf.equal(chosen, number)
        pairs = zip(side(number), results, strict=True)
        results = [_either(op, taken, own, other, count) for own, other in pairs]
    return results


def check_untaken(op: tf.Operation, inputs: Sequence[Item | None]) -> None:
    """For an operation of a side, which will also get the rows that do not take that side."""
    varying = [
        tensor.dtype
        for tensor, value in list(zip(op.inputs, inputs, strict=True))[op.type == "StridedSlice" :]
        if not isinstance(value, np.ndarray)
    ]
    picky = any(dtype.is_integer or dtype == tf.string for dtype in varying)
    unknown = op.type not in RULES and any(dtype.is_floating for dtype in varying)
    if op.type in _MAY_FAIL or ((picky or unknown) and op.type not in _TAKE_ANY_INTEGER):
        raise NotVectorizable(op, f"a branch around the operation {op.type}, which may fail")


def _either(op: tf.Operation, taken: tf.Tensor, own: Item, other: Item, count: Count) -> Item:
    """What only one side keeps for the way back is read by that side alone."""
    if own is NOTHING or other is NOTHING or own is other:
        return other if own is NOTHING else own
    if isinstance(own, Listed) or isinstance(other, Listed):
        raise NotVectorizable(op, "a branch that changes a list")
    if (shape := tuple(own.shape)) != tuple(other.shape) or None in shape:
        raise NotVectorizable(op, "a branch whose sides give different shapes")
    if isinstance(own, np.ndarray) and isinstance(other, np.ndarray) and (own == other).all():
        return own
    count = count if taken.shape.rank or has_rows(own) or has_rows(other) else None
    a, b = packed(own, count), packed(other, count)
    if taken.shape.rank:
        taken = tf.reshape(taken, (-1, *[1] * (a.shape.rank - 1)))
    return unpacked(tf.where(taken, a, b), shape, count)
