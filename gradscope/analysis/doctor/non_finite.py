"""`non-finite`: the rows with a NaN or an infinity, and where it starts."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding
from gradscope.analysis.doctor.operations import Case

_ROOT = "a square root", "Keep its argument above zero, as in sqrt(maximum(x, 0) + 1e-12)."
_LOG = "a logarithm", "Keep its argument above zero, as in log(maximum(x, 1e-7))."
_DIVISION = "a division", "Keep the divisor away from zero, or use divide_no_nan."
_OPERATIONS = {
    "Sqrt": _ROOT,
    "Rsqrt": _ROOT,
    "Log": _LOG,
    "Log1p": _LOG,
    "RealDiv": _DIVISION,
    "Reciprocal": _DIVISION,
    "Exp": ("an exponential", "Bound its argument, or use softplus, softmax or logsumexp."),
    "Pow": ("a power", "Keep its base above zero when the exponent is fractional."),
}
_OVERFLOW = "Values overflow: check the scale of the inputs and weights, and any float16 layers."
_CTC = (
    "CTC is infinite for a label that needs more steps than the output has: one for each symbol, "
    "and one more for each repeat. Check the lengths of these rows."
)
_RESTORE = "If training made them so, go back to an earlier checkpoint and examine that."


class _Start(NamedTuple):
    where: str
    message: str
    advice: str
    code: str = "non-finite"


def in_data(evidence: Evidence) -> Iterator[Finding]:
    for (group, *key), rows in evidence.totals.items():
        if group == "bad data" and len(rows):
            role, name = key
            array = f"input '{name}'" if role == "input" else f"the {role} of '{name}'"
            yield Finding(
                "non-finite",
                "error",
                [name],
                f"It starts in the data: these rows hold NaN or infinity in {array}. "
                "One such row spoils the gradient of its whole batch.",
                "Drop these rows, or fill in the missing values.",
                rows,
            )


def check(evidence: Evidence) -> Iterator[Finding]:
    found = evidence.by_cause(evidence.totals["bad",], partial(_start, evidence))
    for (where, message, advice, code), rows, remark in found:
        yield Finding(code, "error", [where], message + remark, advice, rows)
    yield from _weights(evidence, {start.where for start, _, _ in found})


def _weights(evidence: Evidence, named: set[str]) -> Iterator[Finding]:
    """What no row need show: a weight that these rows do not read, and the penalty."""
    engine, chosen = evidence.engine, evidence.program.request.weights
    spoilt = [name for name in chosen if not np.isfinite(engine.names.weights[name].variable).all()]
    if others := [name for name in spoilt if name not in named]:
        yield Finding(
            "non-finite", "error", others, "These weights hold NaN or infinity.", _RESTORE
        )
    penalties = engine.penalty(chosen, evidence.setup.like())
    if names := [n for n, g in penalties.items() if n not in spoilt and not np.isfinite(g).all()]:
        yield Finding(
            "non-finite",
            "error",
            names,
            "It starts in the weight penalty: the regulariser's gradient is NaN or infinite.",
            "If it takes a square root, as a norm does, add a small constant inside.",
        )


def _start(evidence: Evidence, case: Case) -> _Start:
    if case.is_bad(case.loss):
        return _forward(case, case.first_bad(case.loss))
    op, _ = case.culprit(evidence.weights, lambda peak: not np.isfinite(peak))
    if op is None:
        return _Start(
            "the model",
            "The gradient is finite, but so large that its norm overflows.",
            "Check the scale of the inputs, the labels and the weights.",
            "exploding",
        )
    if bad := list(filter(case.is_bad, op.inputs)):  # a later step hid it from the loss
        return _forward(case, case.first_bad(bad[0]))
    place = case.anatomy.place(op)
    what, advice = _described(case, op)
    if any(map(case.is_bad, op.outputs)):
        why = "gives NaN or infinity in values that are then discarded, as by `where`"
    elif op.type in _OPERATIONS:
        why = "has an infinite slope, as it does at zero"
    else:
        why = "gives a gradient that is NaN or infinite"
    message = (
        f"It starts only in the backward pass: the loss is finite, but {what} in {place} {why}."
    )
    return _Start(place, message, advice)


def _forward(case: Case, op: tf.Operation) -> _Start:
    if weight := case.weight_read_by(op):
        return _Start(
            weight, f"It starts in the weights: {weight} holds NaN or infinity.", _RESTORE
        )
    place = case.anatomy.place(op)
    what, advice = _described(case, op)
    if op not in case.anatomy.positions:
        message = f"It starts in the loss, where {what} gives NaN or infinity from finite values."
    else:
        message = f"It starts in the forward pass of {place}, where {what} gives NaN or infinity."
    return _Start(place, message, advice)


def _described(case: Case, op: tf.Operation) -> tuple[str, str]:
    if op.type in _OPERATIONS:
        return _OPERATIONS[op.type]
    if "ctc" in op.name.lower():
        return "CTC", _CTC
    name = "the loop" if op.type.startswith("TensorList") else f"the operation {op.type}"
    sizes = [(case.value(x) or 0, x.dtype) for x in op.inputs if x.dtype.is_floating]
    if any(size > float(dtype.max) ** 0.5 for size, dtype in sizes):
        return name, _OVERFLOW
    largest = f"Its inputs are at most {max(size for size, _ in sizes):.3g}. " if sizes else ""
    return name, f"{largest}Look at what that operation is given for one of these rows."
