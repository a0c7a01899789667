"""A SavedModel from `model.export()`, as a Keras model with weights and no layers to look at."""

from collections.abc import Sequence
from pathlib import Path

import keras
import tensorflow as tf

from gradscope.base.errors import GradscopeError, listing
from gradscope.models.failures import reading


class Exported(keras.Model):
    sealed = "an exported SavedModel keeps only a graph, with no layers to look at"

    def __init__(self, path: Path) -> None:
        super().__init__(name="exported")
        with reading(path):
            loaded = tf.saved_model.load(str(path.resolve()))
        function = _endpoint(path, loaded)
        args, kwargs = function.structured_input_signature
        specs = args[0] if len(args) == 1 and not kwargs else kwargs or list(args)
        flat = tf.nest.flatten(specs)
        if not all(
            isinstance(s, tf.TensorSpec) and s.shape.rank and s.shape[0] in (None, 1) for s in flat
        ):
            raise GradscopeError(
                f"{path} must take dense tensors whose first axis has any number of rows, but it "
                f"takes {listing(flat)}."
            )
        ports = [keras.Input(s.shape[1:], dtype=s.dtype.name, name=_name(s)) for s in flat]
        # Past Keras's tracking, which would take these for parts of the model.
        inputs = tf.nest.pack_sequence_as(specs, ports)
        self.__dict__.update(_loaded=loaded, _function=function, _inputs_struct=inputs)
        self.holders = _holders(function.variables)
        self.built = True

    def call(self, x: object, training: bool = False) -> object:
        function = self._function
        captured = map(tf.compat.v1.get_default_graph().capture, function.captured_inputs)
        outputs = _inlined(function.graph, [*tf.nest.flatten(x), *captured])
        return tf.nest.pack_sequence_as(function.structured_outputs, outputs)


def _endpoint(path: Path, loaded: tf.Module) -> tf.types.experimental.ConcreteFunction:
    served = getattr(getattr(loaded, "serve", None), "concrete_functions", [])
    signatures = dict(loaded.signatures)
    if len(served) == 1:
        return served[0]
    if "serving_default" in signatures or len(signatures) == 1:
        return signatures.get("serving_default") or next(iter(signatures.values()))
    raise GradscopeError(
        f"{path} has no endpoint 'serve' or 'serving_default'. It has: "
        f"{listing(signatures) or 'none'}."
    )


def _name(spec: tf.TensorSpec) -> str | None:
    return spec.name and spec.name.replace("/", ".")


def _holders(variables: Sequence[tf.Variable]) -> list[keras.Layer]:
    """A stand-in for each layer in the variables' names, so that weights keep theirs."""
    held: dict[str, list[keras.Variable]] = {}
    paths = [variable.name.removesuffix(":0").split("/") for variable in variables]
    in_model = len({path[0] for path in paths}) == 1 and min(map(len, paths)) > 2
    for variable, path in zip(variables, paths, strict=True):
        *layer, name = (part for part in path[in_model:] if not part.endswith("_cell"))
        if variable.dtype.is_floating:
            weight = keras.Variable(
                "zeros", variable.shape, variable.dtype.name, variable.trainable, name=name
            )
            weight._value = variable
            assert weight.value is variable
            held.setdefault(".".join(layer) or "model", []).append(weight)
    holders = [keras.Layer(name=name) for name in held]
    for holder, weights in zip(holders, held.values(), strict=True):
        holder.held, holder.built = weights, True
    return holders


def _inlined(source: tf.Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Copy a function's operations into the current graph, where its logits and factors show."""
    graph = tf.compat.v1.get_default_graph()
    for function in source._functions.values():
        graph._add_function_recursive(function)
    copies = {id(tensor): given for tensor, given in zip(source.inputs, inputs, strict=True)}
    for op in source.get_operations():
        if op.type in ("Placeholder", "NoOp"):
            continue
        given, attrs = [copies[id(tensor)] for tensor in op.inputs], dict(op.node_def.attr)
        attrs = {
            name: value for name, value in attrs.items() if name not in ("_output_shapes", "_class")
        }
        compiled = "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b
        if op.type == "Identity":
            results = given
        elif op.type.endswith("PartitionedCall") and not compiled:
            results = _inlined(source._get_function(op.get_attr("f").name).graph, given)
        else:
            dtypes = [tensor.dtype for tensor in op.outputs]
            results = graph.create_op(op.type, given, dtypes, attrs=attrs).outputs
        copies.update(zip(map(id, op.outputs), results, strict=False))
    return [copies[id(tensor)] for tensor in source.outputs]
