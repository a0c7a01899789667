"""Running the graph of one row on many rows, so that no row can see another.

The graph is rebuilt operation by operation, with one more axis. The common operations have a rule
in batching.py, and each of the others runs once for each row. tf.vectorized_map is never used: it
is slow to trace, and some of its own rules mix rows, such as Roll's on a negative axis.

A graph that is read here may be the user's own, so nothing is ever written to one.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.graphs import Out, Traced, Tree, tensors_in, with_tensors
from gradscope.engine.rows.batching import RULES, Batched, Value, alone, batched

_ROWWISE = "gradscope_rowwise"
_LARGEST_EVALUATED = 64  # entries: enough for any shape or list of paddings


class NotVectorizable(Exception):
    def __init__(self, op: tf.Operation, what: str) -> None:
        super().__init__(what)
        self.op, self.what = op, what


def vectorized(row: Traced[Tree, Out], inputs: Tree) -> Out:
    """`row` on each row of `inputs`. Every input and output of `row` has a first axis of 1."""
    given, graph = tensors_in(inputs), row.graph
    count = tf.shape(given[0])[0]
    values = [Batched(tensor, (1, *tensor.shape[1:]), count) for tensor in given]
    results = _convert(graph, [*values, *graph.external_captures], tensors_in(row.outputs), count)
    return with_tensors(row.outputs, (batched(value, count).folded for value in results))


def looped(row: Traced[Tree, Out], inputs: Tree) -> Out:
    """The same as `vectorized`, for any graph, one row after another."""
    outputs = tensors_in(row.outputs)
    results = tf.map_fn(
        lambda values: [result[0] for result in row.function(*(x[None] for x in values))],
        tensors_in(inputs),
        fn_output_signature=[tf.TensorSpec(t.shape[1:], t.dtype) for t in outputs],
        parallel_iterations=4,
    )
    return with_tensors(row.outputs, results)


def rowwise(function: tf.types.experimental.ConcreteFunction, *inputs: object) -> list[tf.Tensor]:
    """Call a function of ours that keeps rows apart, so that `vectorized` can give it them all.

    Its arguments and results hold rows where their first axis has no fixed size.
    """
    results = function(*inputs)
    graphs.current_graph().add_to_collection(_ROWWISE, (results[0].op, function))
    rows = results[0].op.inputs[0].shape[0]
    for result in results:
        if result.shape[0] is None:
            result.set_shape((rows, *result.shape[1:]))
    return list(results)


def rowwise_ops(graph: tf.Graph) -> dict[tf.Operation, tf.types.experimental.ConcreteFunction]:
    return dict(graph.get_collection(_ROWWISE))


def _convert(
    graph: tf.Graph, inputs: Sequence[Value], outputs: Sequence[tf.Tensor], count: tf.Tensor
) -> list[Value]:
    values = {id(tensor): value for tensor, value in zip(graph.inputs, inputs, strict=True)}
    whole = rowwise_ops(graph)
    operations = graph.get_operations()
    checks = [op.inputs[0] for op in operations if _is_assertion(op)]
    from_shapes = {op for op in operations if op.type in graphs.SHAPE_OPS and _known(op.inputs)}
    needed = from_shapes | graphs.upstream([*outputs, *checks], without=from_shapes, shapes=True)
    for op in operations:
        if op in needed and id(op.outputs[0]) not in values:
            given = [values.get(id(tensor)) for tensor in op.inputs]
            convert = partial(_call_rowwise, whole[op]) if op in whole else _convert_op
            try:
                results = convert(op, given, count)
            except NotVectorizable as error:  # about a copy of it, or what it calls
                raise NotVectorizable(op, error.what) from error
            except (ValueError, TypeError, NotImplementedError) as error:
                raise NotVectorizable(
                    op, f"an operation {op.type} that cannot take rows"
                ) from error
            values.update(zip(map(id, op.outputs), results, strict=True))
    for check in checks:
        passed = tf.reduce_all(batched(values[id(check)], count).tensor)
        tf.raw_ops.Assert(condition=passed, data=["one of the model's assertions failed"])
    return [values[id(tensor)] for tensor in outputs]


def _convert_op(op: tf.Operation, inputs: list[Value], count: tf.Tensor) -> Sequence[Value]:
    if op.type == "Const":
        return [np.asarray(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype.as_numpy_dtype)]
    if op.type in ("Identity", "IdentityN", "PreventGradient", "StopGradient"):
        return inputs
    if op.type in graphs.CALLS:
        return _call(op, inputs, count)
    if op.type not in graphs.SHAPE_OPS:
        _check(op)
    if not _known(op.inputs if op.type in graphs.SHAPE_OPS else [*op.inputs, *op.outputs]):
        op = _with_shapes(op, inputs)
    if op.type in graphs.SHAPE_OPS and _known(op.inputs):
        return [_from_shape(op, tuple(tensor.shape)) for tensor in op.inputs]
    rows = [value for value in inputs if isinstance(value, Batched)]
    # An operation with state but no resource, such as tf.random's, gives each row its own result.
    if not rows and not (op.op_def.is_stateful and tf.resource not in _dtypes(op)):
        return _shared(op, inputs)
    rule = RULES.get(op.type) if rows else None
    results = rule(op, *inputs) if rule else None
    if results is None and not _known(op.outputs):
        raise NotVectorizable(op, "a shape that depends on the row's values")
    results = alone(op, inputs, count) if results is None else tf.nest.flatten(results)
    for number, (result, tensor) in enumerate(zip(results, op.outputs, strict=True)):
        if not isinstance(result, Batched):
            result.set_shape(tf.TensorShape([None]).concatenate(tensor.shape))
            results[number] = Batched(result, tuple(result.shape[1:]), count)
    if not all(None not in result.shape and math.prod(result.shape) for result in results):
        raise NotVectorizable(op, "a tensor that is empty or of unknown shape")
    return results


def _check(op: tf.Operation) -> None:
    if op.type in graphs.BRANCHES:
        raise NotVectorizable(op, "a branch")
    if op.type in graphs.LOOPS or tf.variant in [tensor.dtype for tensor in op.outputs]:
        raise NotVectorizable(op, "a loop")
    if not hasattr(tf.raw_ops, op.type) or any(a.type == "func" for a in op.op_def.attr):
        raise NotVectorizable(op, f"the operation {op.type}")


def _shared(op: tf.Operation, inputs: list[Value]) -> Sequence[Value]:
    """An operation that is the same for every row. Arithmetic on shapes is done here and now."""
    if op.type == "Squeeze":  # tf.raw_ops has another name for its attribute
        return [tf.squeeze(inputs[0], op.get_attr("squeeze_dims") or None)]
    if all(isinstance(x, np.ndarray) for x in inputs) and not op.op_def.is_stateful:
        sizes = [tensor.shape.num_elements() or 0 for tensor in op.outputs]
        if max(sizes) <= _LARGEST_EVALUATED:
            return graphs.evaluate(op, inputs)
    results = graphs.remake(op, inputs)
    for result, tensor in zip(results, op.outputs, strict=True):
        result.set_shape(tensor.shape)
    return results


def _with_shapes(op: tf.Operation, inputs: Sequence[Value | None]) -> tf.Operation:
    """A copy in a graph of its own, with the shapes that follow from the inputs of one row."""

    def stand_in(value: Value | None, tensor: tf.Tensor) -> tf.Tensor:
        if isinstance(value, np.ndarray) and value.size <= _LARGEST_EVALUATED:
            return tf.constant(value, tensor.dtype)
        shape = tensor.shape.merge_with(None if value is None else value.shape)
        return tf.raw_ops.Placeholder(dtype=tensor.dtype, shape=shape)

    attributes = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
    with tf.Graph().as_default() as graph:
        given = list(map(stand_in, inputs, op.inputs))
        copy = graph.create_op(op.type, given, [t.dtype for t in op.outputs], attrs=attributes)
    for own, tensor in zip(copy.outputs, op.outputs, strict=True):
        own.set_shape(tensor.shape)
    return copy


def _call(op: tf.Operation, inputs: list[Value], count: tf.Tensor) -> Sequence[Value]:
    """A nested tf.function. Keras has XLA compile the convolutions that a CPU has no kernel for."""
    graph = graphs.called(op)
    convert = partial(_convert, graph, inputs, graph.outputs[: len(op.outputs)], count)
    if not ("_XlaMustCompile" in op.node_def.attr and op.get_attr("_XlaMustCompile")):
        return convert()
    return _compiled(convert, count)


def _compiled(convert: Callable[[], list[Value]], count: tf.Tensor) -> list[Value]:
    found: list[Value] = []

    @tf.function(jit_compile=True, autograph=False)
    def compiled() -> list[tf.Tensor]:
        found[:] = convert()
        return [x.tensor if isinstance(x, Batched) else tf.convert_to_tensor(x) for x in found]

    pairs = zip(compiled(), found, strict=True)
    return [Batched(t, x.shape, count) if isinstance(x, Batched) else t for t, x in pairs]


def _call_rowwise(
    function: tf.types.experimental.ConcreteFunction,
    op: tf.Operation,
    inputs: list[Value],
    count: tf.Tensor,
) -> Sequence[Value]:
    specs = function.structured_input_signature[0]
    if any(isinstance(x, Batched) and s.shape[0] for x, s in zip(inputs, specs, strict=False)):
        raise NotVectorizable(op, "weights that differ from row to row")
    arguments = [
        batched(value, count).folded if spec.shape[0] is None else tf.convert_to_tensor(value)
        for value, spec in zip(inputs, specs, strict=False)
    ]
    own = inputs[0].shape[0]  # a layer may see a row as several
    return [
        Batched(result, (own, *result.shape[1:]), count) if result.shape[0] is None else result
        for result in function(*arguments)
    ]


def _from_shape(op: tf.Operation, shape: graphs.Shape) -> Value:
    dtype = op.outputs[0].dtype
    if op.type in ("ZerosLike", "OnesLike"):
        return (tf.zeros if op.type == "ZerosLike" else tf.ones)(shape, dtype)
    value = {"Size": math.prod(shape), "Rank": len(shape)}.get(op.type, shape)
    return np.asarray(value, dtype.as_numpy_dtype)


def _is_assertion(op: tf.Operation) -> bool:
    """tf.debugging puts an assertion that shows tensors inside a branch of this name."""
    return bool(op.type == "Assert" or (op.type == "If" and op.name.endswith("/AssertGuard")))


def _known(tensors: Sequence[tf.Tensor]) -> bool:
    return all(tensor.shape.is_fully_defined() for tensor in tensors)


def _dtypes(op: tf.Operation) -> list[tf.DType]:
    return [tensor.dtype for tensor in op.inputs]
