"""Why a gradient is exactly zero for one row, read from the operation that makes it so."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from gradscope.analysis.doctor.anatomy import RELUS, SQUASHES
from gradscope.analysis.doctor.operations import Case

_CLIPS = ("Minimum", "Maximum", "ClipByValue")
_SELECTS = ("Select", "SelectV2")
_SUMS = ("BiasAdd", "AddV2", "Sub", "BroadcastTo", "Tile")
_PRODUCTS = ("Mul", "MatMul", "BatchMatMul", "Einsum", "Conv", "Depthwise", "FusedBatchNorm")

# What each kind of blockage is, and what to try.
_WORDING = {
    "dead": (
        "the ReLU units of {} are dead: none is active",
        "leaky_relu and gelu keep a slope below zero. Look at the biases and the inputs' scale.",
    ),
    "saturated": (
        "{} is saturated: its inputs lie where the activation is flat",
        "Scale the inputs, start from smaller weights, or normalise before it.",
    ),
    "one unit": (
        "{} takes a softmax over one unit, which always gives 1",
        "Use a sigmoid for one unit, or check the softmax's axis.",
    ),
    "zero weights": (
        "{} is all zero, as in a zero-initialised layer",
        "Unless it is meant, use a random initialiser such as glorot_uniform.",
    ),
    "zero input": ("input '{}' is all zero", "Check how this input is prepared."),
    "zero constant": ("{} multiplies by zero", "Check its constant factors, and any loss_weights."),
    "unweighted": ("the sample weights of '{}' are zero", "Check the sample weights."),
    "masked": (
        "every value is masked in {}",
        "Check the padding, mask_zero, ignore_class and any mask that the model builds.",
    ),
    "clipped": (
        "clipping in {} holds the values at a bound, where the slope is zero",
        "Keep values inside the bounds. For cross-entropy, end the model in softmax or sigmoid "
        "with nothing after it, or give logits with from_logits=True.",
    ),
    "loop": (
        "nothing passes through the loop of {}: its gates are saturated, or it has only one step",
        "Scale its inputs, and check which axis is time.",
    ),
    "python": (
        "the Python code in {} (tf.py_function) hands no gradient back, as happens after .numpy()",
        "Write that code with keras.ops, or give it a gradient with tf.custom_gradient.",
    ),
    "state": (
        "the stateful {} starts each row from a zero state here, where `fit` carries one over",
        "Nothing: this says nothing of its gradient in training.",
    ),
    "flat": ("{} has a slope of zero", "Use a smooth function in its place."),
    "cancels": (
        "its terms cancel in {}, as for a bias before a softmax or a normalisation",
        "Nothing: such a weight is redundant, and harmless.",
    ),
    "tiny": ("it is too small to measure", "Look for a `vanishing` finding, or a loss near zero."),
}


class Blockage(NamedTuple):
    kind: str
    place: str = ""

    @property
    def reason(self) -> str:
        return _WORDING[self.kind][0].format(self.place)

    @property
    def advice(self) -> str:
        return _WORDING[self.kind][1]


def find_blockage(case: Case, weights: Iterable[str]) -> Blockage:
    op, victim = case.culprit(weights, lambda peak: peak == 0)
    if op is None:
        return Blockage("tiny")
    place = case.anatomy.place(op)
    if _is_masked(case, op) or op.type in _SELECTS:
        return Blockage("masked", place)
    if op.type in RELUS:
        active = not _zeros(case, op.outputs)  # a ReLU6 at its ceiling
        return Blockage("saturated", place) if active else _zero_source(case, op.outputs[0])
    if op.type == "Softmax" and op.outputs[0].shape[-1] == 1:
        return Blockage("one unit", place)
    if op.type in (*SQUASHES, "Softmax"):
        return Blockage("saturated", place)
    if op.type in _CLIPS:
        return Blockage("clipped", place)
    if op.type in _SUMS:
        return Blockage("cancels", place)
    if op.type == "EagerPyFunc":
        return Blockage("python", place)
    if op.type.startswith("TensorList") or op.type.endswith("While"):
        return Blockage("loop", place)
    if zeros := _zeros(case, (tensor for tensor in op.inputs if tensor is not victim)):
        return _zero_source(case, zeros[0])
    if op.type.startswith(_PRODUCTS):
        return Blockage("cancels", place)
    return Blockage("flat", f"the operation {op.type} in {place}")


def _zero_source(case: Case, tensor: tf.Tensor) -> Blockage:
    """Follow a tensor of zeros back to where they come from."""
    while tensor.dtype != tf.bool and not _is_masked(case, tensor.op):
        zeros = _zeros(case, tensor.op.inputs)
        if not zeros:
            break
        tensor = zeros[0]
    op, place = tensor.op, case.anatomy.place(tensor.op)
    feed, signature = case.anatomy.run.feed, case.signature
    for port, x in zip(signature.inputs, feed.x, strict=True):
        if x is tensor:
            return Blockage("zero input", port.name)
    for output, weights in zip(signature.outputs, feed.sample_weight, strict=True):
        if weights is tensor:
            return Blockage("unweighted", output.name)
    if tensor.dtype == tf.bool or _is_masked(case, op):
        return Blockage("masked", place)
    if weight := case.weight_read_by(op):
        return Blockage("zero weights", weight)
    if op.type in RELUS + SQUASHES:
        return Blockage("dead" if op.type in RELUS else "saturated", place)
    return Blockage("zero constant", place)


def _zeros(case: Case, tensors: Iterable[Any]) -> list[Any]:
    return [tensor for tensor in tensors if case.value(tensor) == 0]


def _is_masked(case: Case, op: tf.Operation) -> bool:
    """Whether the operation's layer was given a mask that keeps nothing."""
    calls = case.anatomy.run.calls.get(case.anatomy.layer(op) or "", [])
    return any(case.value(call.kwargs.get("mask")) == 0 for call in calls)
