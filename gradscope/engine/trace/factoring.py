"""Reading a weight's factors from TensorFlow's own expression for its gradient, on one row.

Where a weight meets data, that expression has a product of the operation's input a with the
gradient g at its output. The product is left undone, and carried through the reshapes, sums and
products that lead back to the weight. Anything else is computed as TensorFlow wrote it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.factors.carrying import (
    carried,
    chosen,
    is_tiny,
    outer_of,
    padded,
    spread,
    weighted,
)
from gradscope.engine.factors.convolution import FILTER_GRADIENTS, Convolution
from gradscope.engine.factors.einsums import MATRIX_PRODUCTS, Axes, Einsum, as_einsum
from gradscope.engine.factors.terms import (
    Dense,
    Gradient,
    Outer,
    Scattered,
    Shared,
    Term,
    Weighted,
    Windowed,
    scaled,
)
from gradscope.engine.graphs import constant
from gradscope.engine.rows.sums import ADDING
from gradscope.engine.rows.vectorize import recomputed
from gradscope.engine.trace.writes import READS
from gradscope.models.dialect import is_float

_OF_ACTIVATIONS = {"BiasAddGrad", "UnsortedSegmentSum", *FILTER_GRADIENTS}

Terms = list[Term] | None  # None where a tensor has nothing but its own value


class Factoring:
    """`row` is the graph's inputs. `at_uses` holds g for operations where a weight meets data."""

    def __init__(
        self, row: Sequence[tf.Tensor], at_uses: Iterable[tf.Tensor], dtype: tf.DType
    ) -> None:
        self._dtype, self._ends = dtype, {g.op for g in at_uses}
        self._varying = graphs.downstream(row)
        self._found: dict[int, Terms] = {}
        self._formed: dict[int, str] = {}
        self._matrices: dict[int, Shared | None] = {}

    def gradient(self, tensor: tf.Tensor, shape: graphs.Shape) -> tuple[Gradient, str | None]:
        """The gradient, and what made us form it where factors would have been cheaper."""
        terms = self._terms(tensor) or [self._dense(tensor, shape)]
        return Gradient(tuple(terms), shape), self._formed.get(id(tensor))

    def _terms(self, tensor: tf.Tensor) -> Terms:
        op = tensor.op
        if not (self._is_open(op) and tensor.dtype.is_floating):
            return None
        if id(tensor) not in self._found:
            einsum = as_einsum(op, self._is_open)
            inputs = einsum.operands if einsum else list(op.inputs)
            inputs = [inputs[tensor.value_index]] if op.type == "IdentityN" else inputs
            given = [self._terms(x) for x in inputs] if self._passes(op, inputs) else []
            given = given or [None] * len(inputs)
            terms = None
            if all(x.shape.is_fully_defined() for x in [*inputs, tensor] if is_float(x)):
                terms = self._einsum(einsum, given) if einsum else self._match(op, given)
                terms = terms or (None if einsum else self._remade(op, given))
            self._found[id(tensor)] = terms
            causes = [self._formed[id(x)] for x in inputs if id(x) in self._formed]
            if terms is None and any(is_tiny(term) for part in given for term in part or ()):
                causes.append(f"its gradient passes through the operation {op.type}")
            if _hides_factors(tensor):
                kind = "loop" if op.type in graphs.LOOPS else "branch or a tf.function"
                causes.append(f"its gradient is formed inside a {kind}")
            if causes:
                self._formed[id(tensor)] = causes[0]
        return self._found[id(tensor)]

    def _is_open(self, op: tf.Operation) -> bool:
        return op in self._varying and op not in self._ends

    def _passes(self, op: tf.Operation, inputs: Sequence[tf.Tensor]) -> bool:
        """Whether the gradient was a weight's before this operation too, and not g or a."""
        varying = [x for x in inputs if x.op in self._varying and x.shape.num_elements() != 1]
        is_sum = op.type in ADDING or (op.type == "SelectV2" and not inputs[0].shape.rank)
        return is_sum or (len(varying) < 2 and op.type not in _OF_ACTIVATIONS)

    def _match(self, op: tf.Operation, given: list[Terms]) -> Terms:
        result = op.outputs[0]
        if op.type in graphs.RESHAPING_OPS or op.type in ("Cast", "IdentityN"):
            return given[0]
        if op.type in ("AddN", "AddV2", "Neg", "Sub", "SelectV2"):
            return self._sum(op, given)
        if op.type in ("RealDiv", "DivNoNan") and given[0]:
            inverse = graphs.remake(op, [tf.ones((), result.dtype), op.inputs[1]])[0]
            if op.inputs[1].op in self._varying:
                self._varying.add(inverse.op)
            return self._einsum(Einsum.product(op.inputs[0], inverse), [given[0], None])
        if op.type in ("BroadcastTo", "Tile") and given[0] and _is_vector(given[0]):
            both = Einsum.product(self._value(op.inputs[0], given[0], self._dtype), result)
            return [term] if (term := spread(*map(Axes.of, both.operands, both.labels))) else None
        if op.type in FILTER_GRADIENTS and (convolution := Convolution.of(op)):
            x, g = (self._cast(op.inputs[n])[None] for n in (0, 2))
            return [Windowed(x, g, convolution)] if convolution.is_plain else None
        if op.type == "UnsortedSegmentSum" and op.inputs[1].shape.is_fully_defined():
            return [self._scattered(op.inputs[1], op.inputs[0], result.shape)]
        if op.type in ("Pad", "StridedSliceGrad"):
            return self._slice(op)
        if op.type == "ConcatV2" and (axis := constant(op.inputs[-1])) is not None:
            starts = np.cumsum([0, *(x.shape[int(axis)] for x in op.inputs[:-2])])
            parts = [
                padded(terms, x.shape, np.eye(2, dtype=int)[axis % 2] * start, result.shape)
                for terms, x, start in zip(given, op.inputs, starts, strict=False)
            ]
            return [term for part in parts for term in part or ()] if all(parts) else None
        return None

    def _sum(self, op: tf.Operation, given: list[Terms]) -> Terms:
        """Or a difference, or the choice between a branch's two sides."""
        is_choice, last = op.type == "SelectV2", len(op.inputs) - 1
        if not any(given) or (is_choice and op.inputs[0].shape.rank):
            return None
        found: list[Term] = []
        for place, (terms, x) in list(enumerate(zip(given, op.inputs, strict=True)))[is_choice:]:
            if graphs.is_zero(x):
                continue
            if x.shape != op.outputs[0].shape:
                return None
            for term in terms or [self._dense(x, x.shape)]:
                if is_choice and isinstance(term, Weighted):  # its matrix may be NaN
                    return None
                if is_choice:
                    found.append(chosen(term, ~op.inputs[0] if place == last else op.inputs[0]))
                elif op.type in ("Neg", "Sub") and place == last:
                    found.append(scaled(term, tf.constant(-1)))
                else:
                    found.append(term)
        return found

    def _slice(self, op: tf.Operation) -> list[Term] | None:
        """The gradient of a block of the weight: some columns, or a table's first positions."""
        g, shape = op.inputs[0 if op.type == "Pad" else 4], op.outputs[0].shape
        if (starts := constant(op.inputs[1])) is None or shape.rank < 2:
            return None
        if op.type == "Pad":
            starts = starts[:, 0]
        else:
            masks = ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
            if any(map(op.get_attr, masks)) or not np.all(constant(op.inputs[3]) == 1):
                return None
            begins = [0 if op.get_attr("begin_mask") >> n & 1 else s for n, s in enumerate(starts)]
            pairs = zip([*begins, *[0] * shape.rank], shape, strict=False)
            starts = np.array([slice(begin, None).indices(size)[0] for begin, size in pairs])
        if terms := self._terms(g):
            return padded(terms, g.shape, starts, shape)
        if g.shape[1:] != shape[1:] or g.shape == shape:
            return None
        return [self._scattered(tf.range(starts[0], starts[0] + g.shape[0]), g, shape)]

    def _scattered(self, ids: tf.Tensor, values: tf.Tensor, shape: tf.TensorShape) -> Scattered:
        ids = tf.reshape(tf.cast(ids, tf.int32), (1, -1))
        values = tf.reshape(self._cast(values), (1, ids.shape[1], -1))
        # A GPU ignores an id out of range, where a CPU has raised an error by now.
        inside = tf.clip_by_value(ids, 0, shape[0] - 1)
        return Scattered(inside, tf.where(tf.expand_dims(inside == ids, 2), values, 0), shape[0])

    def _einsum(self, einsum: Einsum, given: list[Terms]) -> Terms:
        """A product, transpose or sum: of a and g, or of terms and one more tensor."""
        operands = list(map(Axes.of, einsum.operands, einsum.labels))
        target = "".join(n for n in einsum.target if any(n in x.labels for x in operands))
        lazy = [(x, terms) for x, terms in zip(operands, given, strict=True) if terms]
        plain = [x for x, terms in zip(operands, given, strict=True) if not terms]
        others = [replace(x, tensor=self._cast(x.tensor)) for x in plain]
        if not lazy and einsum.kind != "Mul" and len(others) == 2:
            return [outer] if (outer := outer_of(others[0], others[1], target)) else None
        if len(lazy) != 1:
            return None
        [(whole, terms)], found = lazy, []
        is_matrix = einsum.kind == "Mul" and len(others[0].sizes) == 2
        by = self._matrix(plain[0].tensor) if is_matrix else None
        if by and _is_vector(terms):
            terms = [Dense(self._value(whole.tensor, terms, self._dtype))]
        for term in terms:
            found.append(
                (by and weighted(term, whole, others[0], by))
                or carried(term, whole, others, target)
            )
        return [term for term in found if term] if all(found) else None

    def _remade(self, op: tf.Operation, given: list[Terms]) -> Terms:
        """TensorFlow's own value for a vector may come from a gradient that we never form."""
        if not any(given) or not all(_is_vector(terms) for terms in given if terms):
            return None
        if len(op.outputs) > 1 or op.op_def.is_stateful or graphs.inside(op):
            return None
        pairs = zip(op.inputs, given, strict=True)
        inputs = [self._value(x, terms, x.dtype) if terms else x for x, terms in pairs]
        return [self._dense(graphs.remake(op, inputs)[0], op.outputs[0].shape)]

    def _matrix(self, tensor: tf.Tensor) -> Shared | None:
        """If it comes from constants, and from variables that nothing assigns to."""
        tensor = graphs.source(tensor)
        if id(tensor) not in self._matrices:
            steps = graphs.needed([tensor])
            handles = [x for op in steps for x in op.outputs if x.dtype == tf.resource]
            is_fixed = all(user.type in READS for x in handles for user in x.consumers())
            varies = any(op in self._varying or graphs.is_unrepeatable(op) for op in steps)
            is_shared = is_fixed and not varies and not any(map(graphs.inside, steps))
            self._matrices[id(tensor)] = partial(recomputed, tensor) if is_shared else None
        return self._matrices[id(tensor)]

    def _value(self, like: tf.Tensor, terms: list[Term], dtype: tf.DType) -> tf.Tensor:
        return tf.cast(Gradient(tuple(terms), tuple(like.shape)).dense()[0], dtype)

    def _dense(self, tensor: tf.Tensor, shape: Sequence[int]) -> Dense:
        return Dense(tf.reshape(self._cast(tensor), (1, *shape)))

    def _cast(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tensor, self._dtype)


def _hides_factors(tensor: tf.Tensor) -> bool:
    """Whether it comes out of another graph, where it is a product of much smaller tensors."""
    size = tensor.shape.num_elements()
    for graph in graphs.inside(tensor.op)[tensor.op.type in graphs.LOOPS :]:
        for op, numbers in graphs.needed([graph.outputs[tensor.value_index]]).items():
            sizes = [x.shape.num_elements() or 0 for x in (*op.inputs, op.outputs[0])]
            if op.type in MATRIX_PRODUCTS and 4 * sum(sizes[:-1]) < sizes[-1] == size:
                return True
            inner = (op.outputs[n] for n in numbers)
            if any(x.shape.num_elements() == size and _hides_factors(x) for x in inner):
                return True
    return False


def _is_vector(terms: list[Term]) -> bool:
    return all(
        1 in term.sizes[1:] if isinstance(term, Outer) else isinstance(term, Dense)
        for term in terms
    )
