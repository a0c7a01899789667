"""`no-gradient`: weights for which TensorFlow has no gradient at all."""

from collections import defaultdict
from collections.abc import Iterator

from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding, Severity
from gradscope.analysis.doctor.updates import updated_by_fit
from gradscope.base.messages import Message, as_message
from gradscope.base.text import counted
from gradscope.engine.trace.writes import Writes
from gradscope.run.programs import no_gradient

ADVICE = {  # by the code of the engine's reason
    "unused": "Connect the layer to an output that has a loss, or remove it.",
    "assigned": "`fit` gets no gradient either. If the loss calls a keras.metrics object, use the "
    "one from keras.losses. Otherwise use the value itself, not the variable's.",
    "stop-gradient": "Remove the stop_gradient. If it is meant, set trainable=False on these "
    "layers.",
    "numpy": "Write that code with keras.ops, or give it a gradient with tf.custom_gradient.",
    "step": "Use a smooth stand-in, such as softmax for argmax, or pass the gradient straight "
    "through: x + stop_gradient(f(x) - x).",
}


def check(evidence: Evidence) -> Iterator[Finding]:
    assigned = _assigned(evidence)
    yield from _frozen(evidence, assigned)
    if assigned:
        yield Finding(
            "no-gradient",
            "note",
            evidence.layers(assigned),
            f"The model sets {counted(len(assigned), 'weight')} by assignment and not by a "
            "gradient, as for a moving average.",
            "Nothing, if that is meant.",
        )
    known = evidence.engine.names.weights
    groups = defaultdict(list)
    for name, reason in no_gradient(evidence.program).items():
        if known[name].trainable and name not in assigned:
            groups[as_message(reason)].append(name)
    for reason, weights in groups.items():
        severity: Severity = "warning" if reason.code == "unused" and evidence.weights else "error"
        # An unused weight's reason is a label and then the cause.
        why = Message.of(["unused, as ", *reason.parts[1:]]) if reason.code == "unused" else reason
        yield Finding(
            "no-gradient",
            severity if evidence.of_loss else "note",
            evidence.layers(weights),
            f"No gradient reaches {counted(len(weights), 'trainable weight')}: {why}.",
            ADVICE.get(reason.code, ADVICE["step"]),
        )


def _assigned(evidence: Evidence) -> list[str]:
    """Weights that have no gradient, and that the model or its step assigns to."""
    plan, weights = evidence.program.plan, evidence.engine.names.weights
    writes = Writes(plan.row.graph)
    if not (writes and evidence.weights):  # with nothing to follow, the cause lies elsewhere
        return []
    return [
        name
        for name, weight in weights.items()
        if name not in evidence.weights
        and weight.variable.dtype.is_floating
        and not weight.is_state
        and writes.assigns(weight.variable)
    ]


def _frozen(evidence: Evidence, assigned: list[str]) -> Iterator[Finding]:
    names = evidence.engine.names
    moving = [*assigned, *(updated_by_fit(evidence.engine.network.model, names) or ())]
    weights = [w for w in names.weights.values() if w.trainable or w.name not in moving]
    frozen = [
        w for w in weights if w.variable.dtype.is_floating and not (w.trainable or w.is_state)
    ]
    if not frozen:
        return
    thawed = {weight.layer for weight in weights if weight.trainable}
    yield Finding(
        "no-gradient",
        "note" if thawed or evidence.setup.options["include_frozen"] else "error",
        [w.name if w.layer in thawed else w.layer or w.name for w in frozen],
        f"Training does not change {counted(len(frozen), 'frozen weight')} (trainable=False)."
        if thawed
        else "Every weight is frozen (trainable=False), so training changes nothing.",
        "To train a layer, set trainable=True on it and on the models around it; compile again.",
    )
