"""`loss-mismatch`: a last layer and a loss that do not belong together."""

from collections.abc import Iterator
from dataclasses import replace

import tensorflow as tf

from gradscope.analysis.doctor.anatomy import Anatomy, maker
from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding, Severity
from gradscope.base.messages import Message
from gradscope.data import Output
from gradscope.models.dialect import logits_of
from gradscope.run.reducers import Extent

_PROBABILITIES = ("Softmax", "Sigmoid")
_ENDINGS = {"binary": "sigmoid", "sparse": "softmax", "categorical": "softmax"}
_ROUNDING = 1e-3
_SQUEEZED = "Probabilities read as logits can never be confident, so the loss stalls."


def check(evidence: Evidence) -> Iterator[Finding]:
    for (group, *key), rows in evidence.totals.items():
        if group == "too long" and len(rows):
            message = (
                "CTC cannot align these rows' labels: each symbol takes a step, and a repeated one "
                "takes another for a blank. Their loss is huge or infinite, and teaches nothing."
            )
            advice = "Drop these rows, or give the output more steps."
            yield Finding("loss-mismatch", "warning", key, message, advice, rows)
    run = evidence.engine.structure.run
    anatomy = Anatomy(run)
    for spec, output in zip(evidence.engine.signature.outputs, run.outputs, strict=True):
        values = evidence.totals.get(("output", spec.name))
        if evidence.of_loss and spec.loss and values:
            op = maker(output)
            # Keras finds the logits only behind the very last operation.
            spec = spec if logits_of(output) is not None else replace(spec, activation=None)
            if found := _structure(anatomy, spec, op) or _pairing(spec, op, values):
                (severity, message, advice), where = found, anatomy.layer(op) or spec.name
                yield Finding("loss-mismatch", severity, [where], message, advice)


def _structure(
    anatomy: Anatomy, spec: Output, op: tf.Operation
) -> tuple[Severity, str, str] | None:
    two_classes = "For two classes, use one sigmoid unit with binary_crossentropy."
    if op.type == "Softmax" and op.outputs[0].shape[-1] == 1:
        return "error", "A softmax over one unit always gives 1, whatever the input.", two_classes
    if spec.loss in ("sparse", "categorical") and spec.shape[-1:] == (1,):
        return "error", "Categorical cross-entropy over one unit is always zero.", two_classes
    if op.type in _PROBABILITIES and (first := maker(op.inputs[0])).type in _PROBABILITIES:
        one, two = first.type.lower(), op.type.lower()
        what = f"{first.type} is applied twice" if one == two else f"A {two} follows a {one}"
        message = f"{what}: in {anatomy.place(first)}, then in {anatomy.place(op)}. {_SQUEEZED}"
        return "error", message, f"Remove the first {one}."
    return None


def _pairing(spec: Output, op: tf.Operation, values: Extent) -> tuple[Severity, str, str] | None:
    function = op.type.lower()
    if spec.from_logits and op.type in _PROBABILITIES:
        message = f"The loss has from_logits=True, but the output has been through a {function}"
        advice = f"Set from_logits=False, or remove the {function}."
        if not spec.activation:
            return "error", f"{message}, so it is applied twice. {_SQUEEZED}", advice
        rescue = "Keras finds the logits behind it here, but a cast or a reshape would hide them."
        return "warning", f"{message}. {rescue}", advice
    if spec.from_logits is False and not spec.activation:
        message = "The loss has from_logits=False, but the output ends in no softmax or sigmoid"
        advice = Message(
            "Compile the loss with from_logits=True. To try it here, add {--from-logits}."
        )
        if values.low < -_ROUNDING or values.high > 1 + _ROUNDING:
            span = f"{values.low:.3g} to {values.high:.3g}"
            return "error", f"{message}: its values, {span}, are clipped as probabilities.", advice
        if spec.unbounded:
            return "warning", f"{message}, so nothing keeps it between 0 and 1.", advice
    expected = _ENDINGS.get(spec.loss or "")
    if spec.activation and expected and spec.activation != expected:
        return (
            "note",
            f"The output ends in {spec.activation}, but this loss trains its logits as if for a "
            f"{expected}, so the predicted probabilities are not those that were trained.",
            "Pair softmax with a categorical loss, and sigmoid with a binary one.",
        )
    return None
