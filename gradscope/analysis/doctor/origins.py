"""Where a NaN or an infinity starts in a traced row or step, in the user's words."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from gradscope.analysis.doctor.operations import Case
from gradscope.engine import graphs

_ROOT = "a square root", "Keep its argument above zero, as in sqrt(maximum(x, 0) + 1e-12)."
_LOG = "a logarithm", "Keep its argument above zero, as in log(maximum(x, 1e-7))."
_DIVISION = "a division", "Keep the divisor away from zero, or use divide_no_nan."
_SINGULAR = {
    "Sqrt": _ROOT,
    "Rsqrt": _ROOT,
    "Log": _LOG,
    "Log1p": _LOG,
    "RealDiv": _DIVISION,
    "Reciprocal": _DIVISION,
    "Pow": ("a power", "Keep its base above zero when the exponent is fractional."),
}
_EXP = "an exponential", "Bound its argument, or use softplus, softmax or logsumexp."
_OVERFLOW = "Values overflow: check the scale of the inputs and weights."
_HALF = "Compute it in float32, as with dtype='float32' on the layer, or use mixed_bfloat16."
_CTC = (
    "CTC is infinite for a label that needs more steps than the output has: one for each symbol, "
    "and one more for each repeat. Check the lengths of these rows."
)
RESTORE = "If training made them so, go back to an earlier checkpoint and examine that."
_FLOAT32_EXP, _FLOAT16_MOST = 88.0, 65504.0


@dataclass(frozen=True)
class Start:
    where: str
    message: str
    advice: str
    code: str = "non-finite"
    overflow: bool = False  # sheer size, and no value that an operation cannot take
    positions: list[int] = field(default_factory=list, compare=False)  # in the batch
    weights: list[str] = field(default_factory=list, compare=False)  # that the operation rests on


def find_start(case: Case, weights: Iterable[str]) -> Start | None:
    """None if the loss and these weights' gradients are finite."""
    if case.is_bad(case.loss):
        return _forward(case, case.first_bad(case.loss))
    op, _ = case.culprit(weights, lambda peak: not np.isfinite(peak))
    if op is None:
        return None
    place, (what, advice) = case.anatomy.place(op), _described(case, op)
    if bad := list(filter(case.is_bad, op.inputs)):  # a later step hid it from the loss
        start = _forward(case, first := case.first_bad(bad[0]))
        if first.type != "Placeholder" or not _is_discarded(case, op):
            return start
        why, advice = (
            f"is given the NaN in {start.where}, and a `where` discards only its result",
            "Replace the NaN before the arithmetic, as by where(isnan(y), 0, y), and mask after.",
        )
    elif any(map(case.is_bad, op.outputs)):
        why = "gives NaN or infinity in values that are then discarded, as by `where`"
    elif op.type in _SINGULAR:
        why = "has an infinite slope, as it does at zero"
    else:
        why = "gives a gradient that is NaN or infinite"
    message = (
        f"It starts only in the backward pass: the loss is finite, but {what} in {place} {why}."
    )
    return _at(case, op, message, advice)


def _forward(case: Case, op: tf.Operation) -> Start:
    if weight := case.weight_read_by(op):
        return Start(weight, f"It starts in the weights: {weight} holds NaN or infinity.", RESTORE)
    rows, place = case.bad_rows(op), case.anatomy.place(op)
    if array := _array(case, op):
        message = f"It starts in the data: these rows hold NaN or infinity in {array}."
        return Start(array, message, "Drop these rows, or fill in the values.", positions=rows)
    what, advice = _described(case, op)
    inside = f"the forward pass of {place}" if op in case.anatomy.positions else "the loss"
    if _only_in_half(case, op):
        gives = f"passes float16's largest number, {_FLOAT16_MOST:,.0f}. float32 would hold it"
        advice = _HALF
    else:
        gives = "gives NaN or infinity from finite values"
    message = f"It starts in {inside}, where {what} {gives}."
    return _at(case, op, message, advice)


def _at(case: Case, op: tf.Operation, message: str, advice: str) -> Start:
    found = _overflows(case, op), case.bad_rows(op), case.weights_behind(op)
    return Start(case.anatomy.place(op), message, advice, "non-finite", *found)


def _array(case: Case, op: tf.Operation) -> str | None:
    feed, signature = case.anatomy.run.feed, case.signature
    outputs = [port.name for port in signature.outputs]
    for role, names, arrays in (
        ("input", [port.name for port in signature.inputs], feed.x),
        ("the labels of", outputs, feed.y),
        ("the sample weights of", outputs, feed.sample_weight),
    ):
        for name, array in zip(names, arrays, strict=False):
            if isinstance(array, tf.Tensor) and array.op is op:
                return f"{role} '{name}'"
    return None


def _is_discarded(case: Case, op: tf.Operation) -> bool:
    """Whether it is a `where` that keeps this operation's NaN from the loss."""
    return any(
        later.type in ("Select", "SelectV2")
        and any(map(case.is_bad, later.inputs))
        and not case.is_bad(later.outputs[0])
        for later in graphs.downstream(op.outputs)
    )


def _sizes(case: Case, op: tf.Operation) -> list[tuple[float, tf.DType]]:
    return [(case.value(x) or 0, x.dtype) for x in op.inputs if x.dtype.is_floating]


def _overflows(case: Case, op: tf.Operation) -> bool:
    if op.type not in _SINGULAR:
        return True
    return any(size > float(dtype.max) ** 0.25 for size, dtype in _sizes(case, op))


def _only_in_half(case: Case, op: tf.Operation) -> bool:
    """Sums and products of float16 values cannot overflow float32."""
    if op.outputs[0].dtype != tf.float16 or op.type in _SINGULAR or not _sizes(case, op):
        return False
    largest = max(size for size, _ in _sizes(case, op))
    return largest < _FLOAT32_EXP if op.type == "Exp" else bool(np.isfinite(largest))


def _described(case: Case, op: tf.Operation) -> tuple[str, str]:
    if op.type == "Exp":
        return _EXP
    if op.type in _SINGULAR:
        what, advice = _SINGULAR[op.type]
        half = " It is in float16, where a constant under 3e-8 is zero."
        return what, advice + (half if op.outputs[0].dtype == tf.float16 else "")
    if "ctc" in op.name.lower():
        return "CTC", _CTC
    if op.type.startswith("TensorList") or op.type in graphs.LOOPS:
        return "the loop over steps", "Look at how its state changes over the steps of these rows."
    name, sizes = f"the operation {op.type}", _sizes(case, op)
    if any(size > float(dtype.max) ** 0.5 for size, dtype in sizes):
        return name, _OVERFLOW
    largest = f"Its inputs are at most {max(size for size, _ in sizes):.3g}. " if sizes else ""
    return name, f"{largest}Look at what that operation is given for one of these rows."
