"""Reading a traced pass: which layer an operation belongs to, and what comes before it."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from gradscope.engine import graphs
from gradscope.models.forward import Forward

RELUS = ("Relu", "Relu6")
SQUASHES = ("Sigmoid", "Tanh")
_COPIES = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape")


class Anatomy:
    """Made once the model has been called, and before the objective is."""

    def __init__(self, run: Forward) -> None:
        self.run = run
        self.positions = {op: n for n, op in enumerate(run.graph.get_operations())}

    def layer(self, op: tf.Operation) -> str | None:
        return self.run.layer_of(op) if op in self.positions else None

    def place(self, op: tf.Operation) -> str:
        """The operation's layer. An activation between layers goes by the one that it follows."""
        if op not in self.positions:
            return "the loss"
        layer = self.layer(op)
        if op.type == "Cast" and layer is None:  # Keras casts a layer's input before its call
            layer = next(filter(None, map(self.layer, op.outputs[0].consumers())), None)
        if op.type in RELUS + SQUASHES:
            source = self.layer(op.inputs[0].op)
            if source and (layer is None or source.startswith(f"{layer}.")):
                return source
        return layer or "the model's own code"

    def ancestors(self, tensors: Mapping[Any, Any]) -> dict[Any, set[Any]]:
        """For each of these tensors, the keys of the others that it is computed from."""
        bits: dict[Any, int] = {}
        for number, tensor in enumerate(tensors.values()):
            bits[tensor.op] = bits.get(tensor.op, 0) | 1 << number
        behind: dict[Any, int] = {}
        for op in self.positions:  # in the order of their making, so inputs come first
            behind[op] = 0
            for tensor in () if op.type in graphs.SHAPE_OPS else op.inputs:
                behind[op] |= behind.get(tensor.op, 0) | bits.get(tensor.op, 0)
        return {
            key: {other for number, other in enumerate(tensors) if behind[tensor.op] >> number & 1}
            for key, tensor in tensors.items()
        }


def maker(tensor: tf.Tensor) -> Any:
    """The operation that computed these values, before any copy, cast or reshape."""
    while tensor.op.type in _COPIES:
        tensor = tensor.op.inputs[0]
    return tensor.op


def last_op(output: tf.Tensor) -> tf.Operation:
    """As `maker`, and inside a TimeDistributed, which stacks its steps."""
    op = maker(output)
    while op.type in ("Transpose", "Pack"):
        op = maker(op.inputs[0])
    return op
