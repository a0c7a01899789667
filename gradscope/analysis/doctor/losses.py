"""`loss-mismatch`: a last layer, a loss and labels that do not belong together."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import tensorflow as tf

from gradscope.analysis.doctor.anatomy import Anatomy, last_op, maker
from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding, Severity
from gradscope.analysis.doctor.tasks import HINGES, POSITIVE, Task
from gradscope.base.messages import Message
from gradscope.data import Output
from gradscope.engine.engine import Engine
from gradscope.models.dialect import is_a, logits_of
from gradscope.models.losses import OutputLoss
from gradscope.run.reducers import Extent

_PROBABILITIES = ("Softmax", "Sigmoid")
_ENDINGS = {"binary": "sigmoid", "sparse": "softmax", "categorical": "softmax"}
_RANGES: dict[str, tuple[float, float]] = {
    "softmax": (0, 1),
    "sigmoid": (0, 1),
    "tanh": (-1, 1),
    "softsign": (-1, 1),
    "relu6": (0, 6),
    **dict.fromkeys(["relu", "softplus", "exp"], (0, np.inf)),
    "elu": (-1, np.inf),
    "selu": (-1.76, np.inf),
}
_WITHIN_REACH, _HOPELESS = 0.95, 0.25  # of the best R²
_EACH_ITS_OWN = "Give each label a sigmoid unit, with binary_crossentropy."
_PERCENTAGE = "mean_absolute_percentage_error"
_NO_ACTIVATION = "End the model with no activation."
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
    for position, spec in enumerate(evidence.engine.signature.outputs):
        output, values = run.outputs[position], evidence.totals.get(("output", spec.name))
        if evidence.of_loss and spec.loss and values:
            op, task = last_op(output), evidence.sample.tasks[position]
            loss = evidence.engine.objective.losses[position]
            # Keras finds the logits only behind the very last operation.
            spec = spec if logits_of(output) is not None else replace(spec, activation=None)
            found = (
                _structure(anatomy, spec, op, task)
                or (
                    task
                    and _is_aimed_at(task, loss)
                    and _reach(anatomy, spec, op, task, evidence.sample.rows.y[position])
                )
                or _pairing(spec, op, values)
            )
            if found:
                severity, message, advice = found
                where = place_of(evidence.engine, position)
                yield Finding("loss-mismatch", severity, [where], message, advice)


def place_of(engine: Engine, position: int) -> str:
    """The layer that an output ends in."""
    run = engine.structure.run
    return run.layer_of(last_op(run.outputs[position])) or engine.signature.outputs[position].name


def _is_aimed_at(task: Task, loss: OutputLoss | None) -> bool:
    """Whether the loss is least at the labels themselves. A hinge asks only for a side."""
    name = loss.name if loss and loss.kind != "other" else None
    return (task.measured and name not in HINGES) or name in (*POSITIVE, _PERCENTAGE)


def _reach(
    anatomy: Anatomy, spec: Output, op: tf.Operation, task: Task, y: np.ndarray
) -> tuple[Severity, str, str] | None:
    """The best R² that any output in the last activation's range could have."""
    if spec.loss == "categorical" and task.kind == "bits":
        message = (
            f"{np.mean(y.sum(-1) != 1):.0%} of the labels mark several classes or none, but "
            "categorical cross-entropy makes the classes compete for one."
        )
        return "warning", message, _EACH_ITS_OWN
    layer = anatomy.run.network.names.layers.get(anatomy.layer(op) or "")
    function, advice = op.type.lower(), _NO_ACTIVATION
    if layer and is_a(layer, "RNN"):
        advice = "Add a Dense layer after the recurrent one."
        function = getattr(getattr(layer.cell, "activation", None), "__name__", "")
    if function not in _RANGES or spec.loss in ("sparse", "categorical") or spec.from_logits:
        return None
    (low, high), y = _RANGES[function], y[np.isfinite(y).reshape(len(y), -1).all(axis=1)]
    if not len(y):
        return None
    y = y.astype(float)
    missed, off_sum = np.mean((y - y.clip(low, high)) ** 2), 0.0
    if function == "softmax":
        off_sum = float(np.mean((y.sum(-1) - 1) ** 2)) / y.shape[-1] ** 2
    best = 1 - max(missed, off_sum) / (y.var(axis=0).mean() or np.inf)
    if best > _WITHIN_REACH:
        return None
    if off_sum > missed:
        sums = y.sum(-1)
        gives = (
            f"always adds up to 1, but the labels add up to {sums.min():.3g} to {sums.max():.3g}"
        )
    else:
        span = f"at least {low:g}" if high == np.inf else f"{low:g} to {high:g}"
        gives = f"gives {span}, but the labels run from {y.min():.3g} to {y.max():.3g}"
    return (
        "error" if best < _HOPELESS else "warning",
        f"The output cannot reach its labels: a {function} {gives}.",
        _EACH_ITS_OWN if task.kind == "bits" else advice,
    )


def _structure(
    anatomy: Anatomy, spec: Output, op: tf.Operation, task: Task | None
) -> tuple[Severity, str, str] | None:
    advice = {
        "numbers": "The labels are amounts: end with no activation, and use a loss such as mse.",
        "classes": "Give each class a unit, with a softmax and a categorical loss.",
    }.get(
        task.kind if task else "", "For two classes, use one sigmoid unit with binary_crossentropy."
    )
    if op.type == "Softmax" and op.outputs[0].shape[-1] == 1:
        return "error", "A softmax over one unit always gives 1, whatever the input.", advice
    if spec.loss in ("sparse", "categorical") and spec.shape[-1:] == (1,):
        return "error", "Categorical cross-entropy over one unit is always zero.", advice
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
        if function in _RANGES and op.type not in _PROBABILITIES:  # it would bound logits too
            advice = Message(
                "Replace the {} with a {}.", function, _ENDINGS.get(spec.loss or "", "sigmoid")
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
