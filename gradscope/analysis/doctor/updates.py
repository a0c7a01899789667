"""`not-updated`, `still-updated`, `untracked`: `fit` and `trainable` disagree."""

import gc
from collections.abc import Callable, Iterator
from types import FunctionType

import keras
import tensorflow as tf

from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding, Severity
from gradscope.base.errors import listing
from gradscope.base.text import counted
from gradscope.engine import graphs
from gradscope.engine.trace.writes import Writes
from gradscope.models import dialect, private
from gradscope.models.losses import overrides
from gradscope.models.naming import Names

_COMPILE = "Call compile again, with a new optimiser, after changing `trainable`."


def check(evidence: Evidence) -> Iterator[Finding]:
    known, model = evidence.engine.names.weights, evidence.engine.network.model
    if (updated := updated_by_fit(model, evidence.engine.names)) is not None:
        if idle := [n for n in evidence.weights if known[n].trainable and n not in updated]:
            message = (
                f"`fit` does not update {counted(len(idle), 'trainable weight')}: it goes by what "
                "was trainable when the model was compiled and first trained."
            )
            yield Finding("not-updated", "warning", evidence.layers(idle), message, _COMPILE)
        if moved := [name for name in updated if not known[name].trainable]:
            # A GAN in Keras 2 compiles its discriminator, and then freezes it for the generator.
            meant = dialect.is_keras2(model) and not model.trainable_weights
            severity: Severity = "note" if meant else "warning"
            message = (
                f"`fit` still updates {counted(len(moved), 'frozen weight')}: they were trainable "
                "when the model was compiled."
            )
            advice = f"Nothing, if that is meant. Otherwise: {_COMPILE}" if meant else _COMPILE
            layers = [known[name].layer or name for name in moved]
            yield Finding("still-updated", severity, layers, message, advice)
    yield from _untracked(evidence)


def updated_by_fit(model: keras.Model, names: Names) -> list[str] | None:
    """None where `fit` will go by `trainable` as it is now, or by a step of the model's own."""
    if overrides(model, "train_step"):
        return None
    if dialect.is_keras2(model):
        return _as_compiled(model, names)
    steps = list(_traced(model.train_function))
    if not steps:
        return None
    held = {id(v) for v in model.optimizer._trainable_variables}
    writes = [Writes(step.graph) for step in steps]
    return [
        name
        for name, weight in names.weights.items()
        if id(weight.source) in held and any(found.assigns(weight.variable) for found in writes)
    ]


def _as_compiled(model: keras.Model, names: Names) -> list[str] | None:
    state = private.optional(model, "_compiled_trainable_state")
    if not (state and model.optimizer):
        return None
    owners = {name: names.layers.get(w.layer, model) for name, w in names.weights.items()}
    return [
        name
        for name, owner in owners.items()
        if state.get(owner, owner.trainable) and names.weights[name].source.trainable
    ]


def _traced(function: Callable[..., object] | None) -> Iterator[tf.types.experimental.Callable]:
    """The graphs that Keras 3 has traced for its step, and keeps in its functions' closures."""
    if isinstance(function, tf.types.experimental.PolymorphicFunction):
        yield from function._list_all_concrete_functions()
    elif isinstance(function, FunctionType):
        for cell in function.__closure__ or ():
            yield from _traced(cell.cell_contents)


def _untracked(evidence: Evidence) -> Iterator[Finding]:
    """Variables that shape the model's output, and that are not among its weights."""
    run = evidence.engine.structure.run
    own = {id(weight.variable.handle) for weight in evidence.engine.names.weights.values()}
    inner, found = {id(outer): tensor for outer, tensor in run.graph.captures}, {}
    for variable in run.graph.variables:
        handle = inner.get(id(variable.handle))
        if id(variable.handle) in own or handle is None or not _is_trainable(variable):
            continue
        readers = [op for op in handle.consumers() if op.outputs]
        if any(graphs.has_gradient_path(op.outputs[0], run.outputs) for op in readers):
            found[variable.name.removesuffix(":0")] = run.layer_of(readers[0]) or "the model"
    if found:
        yield Finding(
            "untracked",
            "warning",
            list(found.values()),
            f"`fit` never updates {listing(found, 4)}: the output depends on "
            f"{'them' if len(found) > 1 else 'it'}, but Keras tracks no such weight in this model.",
            "Create a variable with self.add_weight, and make a layer an attribute of a Layer "
            "rather than calling it in a Lambda. If it is meant to stay, set trainable=False.",
        )


def _is_trainable(variable: tf.Variable) -> bool:
    """Keras 3 freezes only its own wrapper, to which no path leads from the model."""
    wrappers = (found for found in gc.get_objects() if issubclass(type(found), keras.Variable))
    return variable.trainable and all(w.trainable for w in wrappers if w._value is variable)
