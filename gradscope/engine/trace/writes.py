"""What a traced model assigns to, and running it on copies so that the user's variables stay."""

from collections.abc import Iterable
from functools import cache

import tensorflow as tf
from tensorflow.python.eager.context import anonymous_name
from tensorflow.python.framework import op_def_registry

from gradscope.base.errors import GradscopeError
from gradscope.engine import graphs
from gradscope.engine.graphs import Out, Traced, Tree

# Any other operation that takes a resource is held to change it.
READS = {
    "LookupTableExportV2",
    "LookupTableFindV2",
    "LookupTableSizeV2",
    "ReadVariableOp",
    "ResourceGather",
    "ResourceGatherNd",
    "VarIsInitializedOp",
    "VariableShape",
    "_ReadVariablesOp",
}
_TABLE_WRITES = {"LookupTableImportV2", "LookupTableInsertV2", "LookupTableRemoveV2"}


class Writes:
    def __init__(self, graph: tf.Graph) -> None:
        library = graph.as_graph_def().library.function
        inside = {node.op for function in library for node in function.node_def}
        operations = graph.get_operations()
        self.op_types = inside | {op.type for op in operations}
        nested = any(map(_writes, inside))
        # For each operation that may read what was written, those that wrote it.
        self.readers: dict[tf.Operation, list[tf.Operation]] = {}
        self._inner = {id(outer): inner for outer, inner in graph.captures}
        self._writers: dict[int, list[tf.Operation]] = {}
        for op in operations if any(map(_writes, self.op_types)) else ():
            # Which variable a branch, a loop or a function assigns to is not followed.
            hides = nested and op.type in graphs.NESTING
            for handle in (_source(x) for x in op.inputs if x.dtype == tf.resource):
                if hides or _writes(op.type):
                    self._writers.setdefault(id(handle), []).append(op)
                if writers := self._writers.get(id(handle)):
                    self.readers.setdefault(op, []).extend(writers)

    def __bool__(self) -> bool:
        return any(map(_writes, self.op_types))

    def assigns(self, variable: tf.Variable) -> bool:
        return bool(self._writers) and id(self._inner.get(id(variable.handle))) in self._writers

    def reach(self, tensors: Iterable[tf.Tensor]) -> bool:
        """Whether these tensors may depend on an assignment. Most, as to a metric, are not read."""
        return bool(self.readers and self.readers.keys() & graphs.upstream(tensors, shapes=True))

    def downstream(self, tensors: Iterable[tf.Tensor]) -> set[tf.Operation]:
        """As `graphs.downstream`, and through the variables too."""
        found = graphs.downstream(tensors)
        for op, writers in self.readers.items():
            if op not in found and found.intersection(writers):
                found |= graphs.downstream(op.outputs)
        return found


def run_on_copies(traced: Traced[Tree, Out]) -> Writes:
    """If it assigns, let each call begin by copying the variables, and use only those.

    A row then sees its own assignments and no other's, and nothing needs to be put back. A copy
    shares its variable's memory until it is written to.
    """
    writes, function = Writes(traced.graph), traced.function
    if writes.op_types & _TABLE_WRITES:
        raise GradscopeError(
            "the model changes a lookup table as it runs, so one row would see what another "
            "wrote.\nFill the table beforehand, and only look up in it."
        )

    def on_copies(*tensors: tf.Tensor) -> list[tf.Tensor]:
        return list(function._call_flat(list(tensors), list(map(_copy, function.captured_inputs))))

    if writes:
        specs = function.structured_input_signature[0]
        outer = tf.function(on_copies, autograph=False)
        traced.function = graphs.outermost(lambda: outer.get_concrete_function(*specs))
    return writes


def _copy(captured: tf.Tensor) -> tf.Tensor:
    if captured.dtype != tf.resource or not captured._handle_data:  # only a variable has that
        return captured
    held = captured._handle_data.shape_and_type[0]
    dtype, shape = tf.as_dtype(held.dtype), tf.TensorShape(held.shape)
    value = tf.raw_ops.ReadVariableOp(resource=captured, dtype=dtype)
    # An anonymous variable is new at each call, and freed after it.
    copy = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=anonymous_name())
    tf.raw_ops.AssignVariableOp(resource=copy, value=value)
    return copy


def _source(handle: tf.Tensor) -> tf.Tensor:
    """These operations hand a resource on, at the position at which they took it."""
    while handle.op.type in {"Identity", "IdentityN", *graphs.LOOPS}:
        handle = handle.op.inputs[handle.value_index]
    return handle


@cache
def _writes(kind: str) -> bool:
    definition = op_def_registry.get(kind)  # a function has none, and its body is read too
    arguments = definition.input_arg if definition and kind not in READS else ()
    return any(argument.type == tf.resource.as_datatype_enum for argument in arguments)
