"""Tracing a function of named arrays, and walking the graph that results."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import tensorflow as tf

from gradscope.store import Key

Tensors = dict[Key, Any]

# Operations that read only a tensor's shape, and those that keep its values in order.
SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
_COPY_OPS = frozenset({"Identity", "Reshape", "ExpandDims", "Squeeze", "Cast", "EnsureShape"})


class Traced:
    """A function from named tensors to named tensors, traced once for a number of rows."""

    def __init__(
        self, function: Callable[[Tensors], Tensors], like: Tensors, rows: int | None
    ) -> None:
        self._inputs = list(like)
        self.keys: list[Key] = []

        def flat(*tensors: Any) -> list[Any]:
            results = function(dict(zip(self._inputs, tensors, strict=True)))
            self.keys = list(results)
            return list(results.values())

        specs = [tf.TensorSpec((rows, *value.shape[1:]), value.dtype) for value in like.values()]
        self.function = tf.function(flat, autograph=False).get_concrete_function(*specs)

    def __call__(self, feed: Tensors) -> Tensors:
        results = self.function(*(feed[key] for key in self._inputs))
        return dict(zip(self.keys, results, strict=True))


def take(feed: Tensors, rows: Any) -> Tensors:
    return {key: tf.gather(value, rows) for key, value in feed.items()}


def current_graph() -> Any:
    return tf.compat.v1.get_default_graph()


def handle_of(variable: tf.Variable) -> Any:
    """The tensor through which the graph being traced reads a variable."""
    return current_graph().capture(variable.handle)


def upstream(tensors: Iterable[Any], without: Collection[Any] = ()) -> set[Any]:
    """The operations whose values these tensors depend on, not looking behind `without`."""
    found: set[Any] = set()
    waiting = [tensor.op for tensor in tensors]
    while waiting:
        op = waiting.pop()
        if op not in found and op not in without and op.type not in SHAPE_OPS:
            found.add(op)
            waiting.extend(tensor.op for tensor in op.inputs)
    return found


def downstream(tensors: Iterable[Any]) -> set[Any]:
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


def copies(tensor: Any) -> list[Any]:
    """The tensor, and every reshaped or cast copy of it."""
    found = [tensor]
    for copy in found:
        found += [
            op.outputs[0]
            for op in copy.consumers()
            if op.type in _COPY_OPS and op.inputs[0] is copy
        ]
    return found


def origin(tensor: Any) -> Any:
    """The tensor before any `tf.identity` or cast."""
    while tensor.op.type in ("Identity", "Cast"):
        tensor = tensor.op.inputs[0]
    return tensor


def op_types(graph: Any) -> set[str]:
    """Every kind of operation in the graph and in the loops and functions that it calls."""
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    return {node.op for body in bodies for node in body}


def blocks_gradient(op: Any) -> bool:
    return op.type in ("StopGradient", "Round", "Rint", "Floor", "Ceil", "FloorDiv") or not any(
        tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype == tf.variant
        for tensor in op.outputs
    )


def has_gradient_path(source: Any, targets: Iterable[Any]) -> bool:
    targets = [target for target in targets if isinstance(target, tf.Tensor)]
    blocked = {op for op in upstream(targets) if blocks_gradient(op)}
    return source.op in upstream(targets, without=blocked)
