"""What an argument that a file did not save can change, found by trying other values for it.

Each trial builds the model with a neighbouring value. If its weights then have other shapes, the
saved weights rule that value out. Otherwise its graphs show which parts the argument reaches.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import TYPE_CHECKING

from gradscope.base.errors import GradscopeError
from gradscope.models.failures import loading
from gradscope.models.loading.arguments import Argument
from gradscope.models.loading.building import as_given_or_as_floats, has_graph
from gradscope.models.loading.libraries import library_of
from gradscope.models.loading.origin import Use
from gradscope.models.runtime import import_tensorflow

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

Rebuild = Callable[[dict[Argument, object]], "keras.Model"]


class Effects:
    def __init__(self, model: "keras.Model", rebuild: Rebuild, example: object) -> None:
        self._model, self._rebuild, self._example = model, rebuild, example
        # Of a second model: tracing leaves symbolic tensors behind in the layers.
        self._usual = cache(lambda: _graphs(rebuild({}), example))

    def of(self, argument: Argument) -> set[Use]:
        library = library_of(self._model)
        belongs_to = partial(issubclass, argument.kind)
        if belongs_to((library.initializers.Initializer, library.metrics.Metric)):
            return set()
        if belongs_to(library.constraints.Constraint) or argument.name.endswith("constraint"):
            return {Use.UPDATE}
        if belongs_to(library.regularizers.Regularizer) or argument.name.endswith("regularizer"):
            return {Use.PENALTY}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trials = [self._trial(argument, value) for value in _neighbours(argument.default)]
        built = [uses for uses in trials if uses is not None]
        return set().union(*built) if built else {Use.CALL}

    def _trial(self, argument: Argument, value: object) -> set[Use] | None:
        """None if the model cannot be built with that value."""
        try:
            other = self._rebuild({argument: value})
        except GradscopeError:
            return None
        if _shapes(other) != _shapes(self._model):
            return set()
        with contextlib.suppress(GradscopeError):
            usual, graphs = self._usual(), _graphs(other, self._example)
            return {use for use in usual if graphs[use] != usual[use]} | self._untraced()
        return {Use.CALL}

    def _untraced(self) -> set[Use]:
        """The model's own methods may read any argument."""
        kind, base = type(self._model), library_of(self._model).Model
        methods = {Use.COMPUTE_LOSS: "compute_loss", Use.TRAIN_STEP: "train_step"}
        return {use for use, m in methods.items() if getattr(kind, m) is not getattr(base, m)}


def _neighbours(value: object) -> list[object]:
    """Values close enough that, if any other gives the same shapes, one of these should."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [*{value - 1, value + 1, value // 2, value * 2} - {value}]
    if isinstance(value, float):
        return [value / 2, value * 2] if value else [0.25]
    if isinstance(value, list | tuple):
        items = [_neighbours(item) for item in value]
        return [
            type(value)([*value[:place], other, *value[place + 1 :]])
            for place, others in enumerate(items if all(items) else [])
            for other in others
        ]
    return []


def _shapes(model: "keras.Model") -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in model.weights]


def _graphs(model: "keras.Model", example: object) -> dict[Use, list[object]]:
    tf = import_tensorflow()
    from gradscope.models.dialect import mask_of
    from gradscope.models.shadow import as_in_fit

    variables = [w if isinstance(w, tf.Variable) else w.value for w in model.weights]
    positions = {id(variable.handle): position for position, variable in enumerate(variables)}
    if has_graph(model):
        inputs = model.input if len(model.inputs) > 1 else model.inputs[0]
        example = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs)

    def trace(training: bool, penalty: bool, convert: Callable[[object], object]) -> list[object]:
        def call(x: object) -> object:
            outputs = as_in_fit(model, model)(x, training=training)
            tensors = [t for t in tf.nest.flatten(outputs) if tf.is_tensor(t)]
            tensors += [mask for mask in map(mask_of, tensors) if mask is not None]
            # An operation for each, so that their order shows.
            return [tf.stop_gradient(t) for t in (model.losses if penalty else tensors)]

        with loading("the model cannot be traced", ""):
            x = example if has_graph(model) else tf.nest.map_structure(convert, example)
            graph = tf.function(call, autograph=False).get_concrete_function(x).graph
        definition = graph.as_graph_def()
        bodies = [function.node_def for function in definition.library.function]
        # Only what the results need: a call computes its add_loss terms as well.
        ops, needed = [tensor.op for tensor in graph.outputs], set()
        while ops:
            if (op := ops.pop()).name not in needed:
                needed.add(op.name)
                ops += [tensor.op for tensor in op.inputs]
        held = [t for t, inner in graph.captures if inner.op.name in needed]
        # Keras 3 does not save a plain tf.Variable. The integer ones are the states of seeds.
        loose = [
            v for v in graph.variables if id(v.handle) not in positions and v.dtype.is_floating
        ]
        return [
            [v.numpy().tobytes() for v in loose if any(v.handle is t for t in held)],
            _described([node for node in definition.node if node.name in needed]),
            sorted(map(_described, bodies)) if needed else [],
            [positions.get(id(t)) if t.dtype == tf.resource else t.numpy().tobytes() for t in held],
        ]

    modes = {
        Use.CALL: (False, False),
        Use.TRAINING_MODE: (True, False),
        Use.PENALTY: (False, True),
    }
    library = library_of(model)
    return {use: as_given_or_as_floats(partial(trace, *m), library) for use, m in modes.items()}


def _described(nodes: Iterable["tf.compat.v1.NodeDef"]) -> list[str]:
    """Operations with their wiring and constants, and without the names that TensorFlow makes up.

    Keras 2 turns dropout into an Identity in inference, so those are looked through.
    """
    places: dict[str, object] = {}
    described: list[str] = []
    for node in nodes:
        sources = [name.lstrip("^").partition(":") for name in node.input]
        wiring = [(places.get(name), port) for name, _, port in sources]
        if node.op == "Identity":
            places[node.name] = wiring[0] if wiring[0][1] else wiring[0][0]
            continue
        places[node.name] = len(described)
        attributes = [
            (name, value.SerializeToString(deterministic=True))
            for name, value in sorted(node.attr.items())
            if not name.startswith("_") and not value.HasField("func")
        ]
        described.append(repr((node.op, wiring, attributes)))
    return described
