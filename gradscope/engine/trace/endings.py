"""How an output ends: in a softmax or sigmoid, however it is moved about afterwards, or in none."""

from dataclasses import dataclass
from typing import Literal

import tensorflow as tf

from gradscope.engine import graphs
from gradscope.models import dialect

_MOVING = graphs.RESHAPING_OPS | {"Cast", "ConcatV2", "Pack", "StridedSlice", "Transpose"}
_WEIGHING = ("MatMul", "BatchMatMul", "Einsum", "Conv", "Depthwise")
_SCALING = (
    "Add",
    "BiasAdd",
    "Const",
    "FusedBatchNorm",
    "Mean",
    "Mul",
    "Read",
    "Relu",
    "Rsqrt",
    "Sub",
    "Tanh",
    "Placeholder",
)


@dataclass(frozen=True)
class Ending:
    activation: Literal["softmax", "sigmoid"]
    logits: tf.Tensor  # in the output's layout
    axis: int  # of the classes, counted from the end
    sources: list[tf.Tensor]  # the logits as the model has them, in one piece or several, each once


def ending(output: tf.Tensor) -> Ending | None:
    """The first call for a tensor adds operations to its graph."""
    if dialect.is_float(output) and "_ending" not in vars(output):
        output._ending = _ending(output)
    return getattr(output, "_ending", None)


def _ending(output: tf.Tensor) -> Ending | None:
    if output.shape.rank is None:
        return None
    op = output.op
    if op.type in ("Softmax", "Sigmoid"):
        return Ending(
            "softmax" if op.type == "Softmax" else "sigmoid", op.inputs[0], -1, [op.inputs[0]]
        )
    parts = {
        n: ending(x) for n, x in enumerate(op.inputs) if op.type in _MOVING and dialect.is_float(x)
    }
    found = [part for part in parts.values() if part]
    if not found or len(found) < len(parts) or len({(e.activation, e.axis) for e in found}) > 1:
        logits = dialect.logits_of(output)  # of a softmax that Keras writes out in full
        return None if logits is None else Ending("softmax", logits, -1, [logits])
    axis, rank = found[0].axis, output.shape.rank
    if op.type == "Transpose" and (order := graphs.constant(op.inputs[1])) is not None:
        axis = (order % rank).tolist().index(axis % rank) - rank
    elif found[0].activation == "softmax" and op.inputs[0].shape[axis:] != output.shape[axis:]:
        return None  # the classes are cut or joined
    logits = dict(zip(parts, found, strict=True))
    inputs = [logits[n].logits if n in logits else x for n, x in enumerate(op.inputs)]
    attrs = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
    moved = op.graph.create_op(op.type, inputs, [output.dtype], attrs=attrs).outputs[0]
    moved.set_shape(output.shape)
    sources = {id(z): z for part in found for z in part.sources}
    return Ending(found[0].activation, moved, axis, list(sources.values()))


def is_unbounded(output: tf.Tensor) -> bool:
    """Whether nothing since the last weights could have made probabilities of it."""
    ops = graphs.upstream([output])
    last = {op for op in ops if op.type.startswith(_WEIGHING)}
    since = graphs.upstream([output], without=last)
    floats = (op for op in since if dialect.is_float(op.outputs[0]))
    return bool(last) and all(op.type in _MOVING or op.type.startswith(_SCALING) for op in floats)
