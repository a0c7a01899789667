"""Tracing a function of tensors, and walking the graph that results."""

import inspect
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import is_dataclass
from functools import cache, partial
from typing import Generic, TypeVar, cast

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context

from gradscope.base import device
from gradscope.engine.tracing import own_traces, quickly

Tree = TypeVar("Tree")  # dicts, tuples, lists and dataclasses, with tensors among their leaves
Out = TypeVar("Out")
Shape = tuple[int, ...]

# Operations that read only a tensor's shape, that only reshape it, and that run other graphs.
SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
RESHAPING_OPS = frozenset({"Identity", "Reshape", "ExpandDims", "Squeeze", "EnsureShape"})
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
LOOPS = frozenset({"While", "StatelessWhile"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
NESTING = CALLS | LOOPS | BRANCHES
_CUTTING = frozenset(
    {"StopGradient", "Round", "Rint", "Floor", "Ceil", "FloorDiv", "PyFunc", "PyFuncStateless"}
)
LOOKUPS = frozenset({"GatherV2", "GatherNd", "ResourceGather", "ResourceGatherNd"})
PYTHON_OPS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})


def map_tensors(function: Callable[[tf.Tensor], object], tree: Tree) -> Tree:
    """Like tf.nest.map_structure, which does not enter dataclasses."""
    found: object = tree
    if isinstance(tree, tf.Tensor | np.ndarray):
        found = function(tree)
    elif isinstance(tree, dict):
        found = {key: map_tensors(function, item) for key, item in tree.items()}
    elif isinstance(tree, list | tuple):
        found = type(tree)(map_tensors(function, item) for item in tree)
    elif is_dataclass(tree) and not isinstance(tree, type):
        found = type(tree)(**map_tensors(function, vars(tree)))
    return cast(Tree, found)


def tensors_in(tree: object) -> list[tf.Tensor]:
    found: list[tf.Tensor] = []
    map_tensors(found.append, tree)
    return found


def rows_of(tree: Tree, start: int, stop: int) -> Tree:
    return map_tensors(lambda tensor: tensor[start:stop], tree)


def with_tensors(tree: Tree, tensors: Iterable[object]) -> Tree:
    given = iter(tensors)
    return map_tensors(lambda _: next(given), tree)


class Traced(Generic[Tree, Out]):
    """A function traced once, for a number of rows or for any. Axis 0 of each input is the row.

    `ours` says that the function runs none of the user's Python.
    """

    def __init__(
        self,
        function: Callable[[Tree], Out],
        like: Tree,
        rows: int | None,
        xla: bool = False,
        ours: bool = False,
    ) -> None:
        def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
            self.inputs = with_tensors(like, tensors)
            with nullcontext() if ours else own_traces():
                self.outputs = function(self.inputs)
            if not device.on_cpu():
                _check_lookups(tensors_in(self.outputs))
            return tensors_in(self.outputs)

        specs = [tf.TensorSpec((rows, *t.shape[1:]), t.dtype) for t in tensors_in(like)]
        traced = tf.function(flat, autograph=False, jit_compile=xla or None)
        with quickly():
            self.function = outermost(partial(traced.get_concrete_function, *specs))
        self.graph = self.function.graph

    def __call__(self, inputs: Tree) -> Out:
        return with_tensors(self.outputs, self.function(*tensors_in(inputs)))

    def unoptimised(self, inputs: Tree) -> Out:
        """For a graph that runs once or twice: optimising it would take longer than it saves."""
        thread = context.context()
        before = thread.function_call_options
        config = tf.compat.v1.ConfigProto.FromString(before.config_proto_serialized)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        thread.function_call_options = context.FunctionCallOptions(config_proto=config)
        try:
            return self(inputs)
        finally:
            thread.function_call_options = before


def _check_lookups(results: Sequence[tf.Tensor]) -> None:
    """For an id out of range, a CPU raises an error and a GPU gives zeros."""
    lookups = (op for op in upstream(results) if op.type in LOOKUPS)
    if checks := [ids_in_range(op) for op in sorted(lookups, key=lambda op: op.name)]:
        message = "an id is not in [0, the size of its table)"
        tf.raw_ops.Assert(condition=tf.reduce_all(checks), data=[message])


def ids_in_range(lookup: tf.Operation) -> tf.Tensor:
    table, ids, *axis = lookup.inputs
    if table.dtype == tf.resource:
        shape = tf.raw_ops.VariableShape(input=table, out_type=tf.int64)
    else:
        shape = tf.shape(table, tf.int64)
    if lookup.type.endswith("Nd"):
        sizes = shape[: tf.shape(ids)[-1]]
    else:
        sizes = shape[axis[0] if axis else lookup.get_attr("batch_dims")]
    ids = tf.cast(ids, tf.int64)
    return tf.reduce_all((ids >= 0) & (ids < sizes))


def outermost(function: Callable[[], Out]) -> Out:
    """Call it outside any tf.function, and any strategy, which would scale losses."""
    if tf.distribute.has_strategy():  # a scope cannot be left, but it belongs to one thread
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function).result()
    with tf.init_scope():
        # The scope stops every tape until it ends, and a model may open tapes of its own.
        pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
        return function()


def current_graph() -> tf.Graph:
    return tf.compat.v1.get_default_graph()


def handle_of(variable: tf.Variable) -> tf.Tensor:
    """The tensor through which the graph being traced reads a variable."""
    return current_graph().capture(variable.handle)


def remake(op: tf.Operation, inputs: Sequence[object], **changes: object) -> list[tf.Tensor]:
    """The same operation on other inputs, and with some attributes changed."""
    names, given = _parameters(op.type), iter(inputs)
    arguments: dict[str, object] = {}
    for name, argument in zip(names, op.op_def.input_arg, strict=False):
        if argument.number_attr:
            arguments[name] = [next(given) for _ in range(op.get_attr(argument.number_attr))]
        elif argument.type_list_attr:
            arguments[name] = [next(given) for _ in op.get_attr(argument.type_list_attr)]
        else:
            arguments[name] = next(given)
    for name in names[len(arguments) :]:
        arguments[name] = changes[name] if name in changes else op.get_attr(name)
    return list(tf.nest.flatten(getattr(tf.raw_ops, op.type)(**arguments)))


@cache
def _parameters(kind: str) -> list[str]:
    return list(inspect.signature(getattr(tf.raw_ops, kind)).parameters)[:-1]  # all but `name`


def evaluate(op: tf.Operation, inputs: Sequence[object]) -> list[np.ndarray]:
    with tf.init_scope():
        return [np.asarray(value) for value in remake(op, [tf.constant(x) for x in inputs])]


def constant(tensor: tf.Tensor) -> np.ndarray | None:
    """The value of an axis, shape or the like. tf.get_static_value knows too few operations."""
    op, value = tensor.op, tf.get_static_value(tensor)
    if value is not None or not op.inputs or op.op_def.is_stateful or op.type in NESTING:
        return None if value is None else np.asarray(value)
    inputs = [constant(x) if x.dtype.is_integer else None for x in op.inputs]
    return None if any(x is None for x in inputs) else evaluate(op, inputs)[tensor.value_index]


def upstream(
    tensors: Iterable[tf.Tensor], without: Collection[tf.Operation] = (), shapes: bool = False
) -> set[tf.Operation]:
    """The operations whose values (or `shapes`) these tensors depend on, short of `without`."""
    found: set[tf.Operation] = set()
    waiting = [tensor.op for tensor in tensors]
    while waiting:
        op = waiting.pop()
        if op not in found and op not in without and (shapes or op.type not in SHAPE_OPS):
            found.add(op)
            waiting.extend(tensor.op for tensor in op.inputs)
    return found


def downstream(tensors: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """The operations that depend on the values of these tensors, and the tensors' own."""
    tensors = list(tensors)
    found = {tensor.op for tensor in tensors}
    waiting = [op for tensor in tensors for op in tensor.consumers()]
    while waiting:
        op = waiting.pop()
        if op not in found and op.type not in SHAPE_OPS:
            found.add(op)
            waiting.extend(user for tensor in op.outputs for user in tensor.consumers())
    return found


def copies(tensor: tf.Tensor) -> list[tf.Tensor]:
    """The tensor, and every reshaped or cast copy of it."""
    found = [tensor]
    for copy in found:
        found += [
            op.outputs[0]
            for op in copy.consumers()
            if (op.type in RESHAPING_OPS or op.type == "Cast") and op.inputs[0] is copy
        ]
    return found


def origin(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor before any `tf.identity` or cast."""
    while tensor.op.type in ("Identity", "Cast"):
        tensor = tensor.op.inputs[0]
    return tensor


def source(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor before any `tf.identity`."""
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def is_zero(value: object) -> bool:
    """Whether it was made as zeros."""
    if isinstance(value, np.ndarray):
        return not value.any()
    if not tf.is_symbolic_tensor(value):
        return False
    op = cast(tf.Tensor, value).op
    if op.type in ("Cast", "Fill", *RESHAPING_OPS):
        return is_zero(op.inputs[op.type == "Fill"])
    return op.type == "ZerosLike" or (op.type == "Const" and is_zero(constant(op.outputs[0])))


def is_unrepeatable(op: tf.Operation) -> bool:
    """It has a state that is no variable's, as tf.random's draws do."""
    holds = op.type in NESTING or any(x.dtype == tf.resource for x in op.inputs)
    return bool(op.op_def.is_stateful and op.outputs and not holds)


def called(op: tf.Operation) -> tf.Graph:
    """The graph of the tf.function that this operation calls."""
    return inside(op)[0]


def inside(op: tf.Operation) -> list[tf.Graph]:
    """A call's graph, a loop's test and body, or a branch's sides, with that for False first."""
    if op.type not in NESTING:
        return []
    if op.type in CALLS | LOOPS:
        functions = [
            op.get_attr(name) for name in (["f"] if op.type in CALLS else ["cond", "body"])
        ]
    elif op.type.endswith("If"):
        functions = [op.get_attr("else_branch"), op.get_attr("then_branch")]
    else:
        functions = op.get_attr("branches")
    found = [_graph_of(op.graph, function.name) for function in functions]
    return found if all(found) else []  # an older kind of function, as in the CTC loss, has none


def _graph_of(graph: tf.Graph, name: str) -> tf.Graph | None:
    while (function := graph._get_function(name)) is None:
        graph = graph.outer_graph
    return getattr(function, "graph", None)


def operations(*graphs: tf.Graph) -> Iterator[tf.Operation]:
    """Those of the graphs, and of all that they call."""
    for graph in graphs:
        for op in graph.get_operations():
            yield op
            yield from operations(*inside(op))


def assertions(graph: tf.Graph) -> list[tf.Tensor]:
    """What the graph asserts. tf.debugging puts an assertion that shows tensors in a branch."""
    return [
        op.inputs[0]
        for op in graph.get_operations()
        if op.type == "Assert" or (op.type == "If" and op.name.endswith("/AssertGuard"))
    ]


def needed(
    tensors: Iterable[tf.Tensor], given: Container[int] = ()
) -> dict[tf.Operation, set[int]]:
    """The outputs, by operation, that make these tensors from those whose ids are `given`."""
    found: dict[tf.Operation, set[int]] = {}
    waiting = list(tensors)
    while waiting:
        if id(tensor := waiting.pop()) not in given:
            if (op := tensor.op) not in found and not reads_known_shapes(op):
                waiting.extend(op.inputs)
            found.setdefault(op, set()).add(tensor.value_index)
    return found


def reads_known_shapes(op: tf.Operation) -> bool:
    return op.type in SHAPE_OPS and all(
        x.dtype != tf.variant and x.shape.is_fully_defined() for x in op.inputs
    )


def nodes(graph: tf.Graph) -> Iterator[tf.compat.v1.NodeDef]:
    """Every operation in the graph and in the loops and functions that it calls."""
    definition = graph.as_graph_def()
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def


def blocks_gradient(op: tf.Operation) -> bool:
    used = [tensor for tensor in op.outputs if tensor.consumers()] or op.outputs
    return op.type in _CUTTING or not any(
        tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype == tf.variant
        for tensor in used
    )


def has_gradient_path(source: tf.Tensor, targets: Iterable[object]) -> bool:
    tensors = [target for target in targets if isinstance(target, tf.Tensor)]
    blocked = {op for op in upstream(tensors) if blocks_gradient(op)}
    return source.op in upstream(tensors, without=blocked)
