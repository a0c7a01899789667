"""Moving a weight's gradient out of the backward loop that adds it up.

Each step multiplies an input by a gradient, and passes the product through operations that are
linear and the same at every step. So the loop only puts the two factors aside. One product over all
the steps follows, and then those operations, once. That product has factors like any other.
"""

import math
import string
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.factors.convolution import FILTER_GRADIENTS
from gradscope.engine.factors.einsums import MATRIX_PRODUCTS, Axes, as_einsum
from gradscope.engine.rows.lists import Item

ADDING = frozenset({"AddN", "AddV2", "ConcatV2", "Pack", "Sub"})
_SCALING = frozenset({*MATRIX_PRODUCTS, "Mul"})  # linear in either operand
_LINEAR = frozenset(  # in their floating-point operand, or the first of two
    {"Cast", "Neg", "Pad", "RealDiv", "Slice", "StridedSlice", "StridedSliceGrad", "Sum"}
    | {"BroadcastTo", "Mean", "ReverseV2", "Tile", "Transpose", *graphs.RESHAPING_OPS}
)

Rebuild = Callable[[Sequence[tf.Tensor], Mapping[int, Item | None], None], list[Item]]


class Sums:
    """`added` holds what a step adds to each sum. `state` is what differs between the steps."""

    def __init__(self, added: Mapping[int, list[tf.Tensor]], state: Sequence[tf.Tensor]) -> None:
        self._graph = graphs.current_graph()
        drawn = [op.outputs[0] for op in self._graph.get_operations() if graphs.is_unrepeatable(op)]
        self._varying = graphs.downstream([*state, *drawn]) if added else set()
        self.terms: dict[int, list[tf.Tensor]] = {}  # of the sums that are moved
        self._leaves: dict[int, tf.Tensor] = {}
        for number, terms in added.items():
            if not all(tf.is_symbolic_tensor(term) and term.op in self._varying for term in terms):
                continue
            leaves = self._leaves_of(terms)
            kept = sum(_size(x) for leaf in leaves for x in self._kept_for(leaf))
            convolves = any(leaf.op.type in FILTER_GRADIENTS for leaf in leaves)
            if kept < _size(terms[0]) or (convolves and kept < math.inf):
                self.terms[number] = terms
                self._leaves |= {id(leaf): leaf for leaf in leaves}
        kept_by_id = {id(x): x for leaf in self._leaves.values() for x in self._kept_for(leaf)}
        self.kept = list(kept_by_id.values())

    def totals(self, stacks: Sequence[tf.Tensor], rebuild: Rebuild) -> dict[int, tf.Tensor]:
        """After the loop, from each of `kept` over all the steps."""
        over_steps = dict(zip(map(id, self.kept), stacks, strict=True))
        given: dict[int, Item | None] = {id(own): outer for outer, own in self._graph.captures}
        for leaf in self._leaves.values():
            given[id(leaf)] = _summed(leaf, [over_steps[id(x)] for x in self._kept_for(leaf)])
        return {
            number: tf.add_n(list(map(tf.convert_to_tensor, rebuild(terms, given, None))))
            for number, terms in self.terms.items()
        }

    def _leaves_of(self, terms: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The tensors in which the terms are linear."""
        leaves, waiting, seen = [], list(terms), set[int]()
        while waiting:
            if id(tensor := waiting.pop()) not in seen:
                seen.add(id(tensor))
                operands = self._linear_in(tensor.op)
                waiting += operands
                leaves += [] if operands else [tensor]
        return leaves

    def _linear_in(self, op: tf.Operation) -> list[tf.Tensor]:
        floats = [x for x in op.inputs if x.dtype.is_floating]
        varying = [x for x in op.inputs if x.op in self._varying]
        if not all(x.dtype.is_floating for x in varying):
            return []
        if op.type in ADDING:  # a fixed term would have to count once for each step
            outside = {id(own): outer for outer, own in self._graph.captures}
            fixed = [outside.get(id(x), x) for x in floats if x.op not in self._varying]
            return varying if all(map(graphs.is_zero, fixed)) else []
        is_linear = op.type in _SCALING or (
            op.type in _LINEAR and varying[:1] and varying[0] is floats[0]
        )
        return varying if is_linear and len(varying) == 1 else []

    def _kept_for(self, leaf: tf.Tensor) -> list[tf.Tensor]:
        op = leaf.op
        if op.type in FILTER_GRADIENTS:
            return [op.inputs[0], op.inputs[2]]
        if op.type == "UnsortedSegmentSum":
            return list(op.inputs[:2])
        is_product = op.type in MATRIX_PRODUCTS and len(op.inputs) == 2
        return list(op.inputs) if is_product and as_einsum(op) else [leaf]


def _summed(leaf: tf.Tensor, stacks: Sequence[tf.Tensor]) -> tf.Tensor:
    if len(stacks) == 1:
        return tf.reduce_sum(stacks[0], axis=0)
    if einsum := as_einsum(leaf.op):
        step = min(set(string.ascii_letters).difference(*einsum.labels))
        a, b = (Axes.of(x, step + own) for x, own in zip(stacks, einsum.labels, strict=True))
        target = "".join(label for label in einsum.target if label in a.labels + b.labels)
        product = tf.einsum(f"{a.labels},{b.labels}->{target}", a.squeezed(), b.squeezed())
        return tf.reshape(product, leaf.shape)
    if leaf.op.type == "UnsortedSegmentSum":
        return graphs.remake(leaf.op, [*stacks, leaf.shape[0]])[0]
    x, g = (tf.reshape(stack, (-1, *stack.shape[2:])) for stack in stacks)
    return graphs.remake(leaf.op, [x, tuple(leaf.shape), g])[0]


def _size(tensor: tf.Tensor) -> float:
    return float(tensor.shape.num_elements() or math.inf)
