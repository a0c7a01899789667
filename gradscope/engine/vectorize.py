"""Running the graph of one row on many rows, so that no row can see another.

The graph is rebuilt operation by operation, with one more axis. tf.vectorized_map does that for a
whole graph, but is slow to trace and cannot take a recurrent layer. So the common operations have a
rule in batching.py, and each of the others goes through tf.vectorized_map alone.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.batching import RULES, Batched, Value, batched
from gradscope.engine.graphs import Out, Traced, Tree, tensors_in, with_tensors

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
            except (ValueError, TypeError, NotImplementedError) as error:
                raise NotVectorizable(
                    op, f"an operation {op.type} that cannot take rows"
                ) from error
            for tensor, result in zip(op.outputs, results, strict=True):
                if isinstance(result, Batched):
                    tensor.set_shape(result.shape)  # we may know more than TensorFlow inferred
                values[id(tensor)] = result
    for check in checks:
        passed = tf.reduce_all(batched(values[id(check)], count).tensor)
        tf.raw_ops.Assert(condition=passed, data=["one of the model's assertions failed"])
    return [values[id(tensor)] for tensor in outputs]


def _convert_op(op: tf.Operation, inputs: list[Value], count: tf.Tensor) -> Sequence[Value]:
    if op.type == "Const":
        return [np.asarray(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype.as_numpy_dtype)]
    if op.type in graphs.SHAPE_OPS and _known(op.inputs):
        return [_from_shape(op, tuple(tensor.shape)) for tensor in op.inputs]
    if op.type in ("Identity", "IdentityN", "PreventGradient", "StopGradient"):
        return inputs
    if op.type in graphs.CALLS:
        return _call(op, inputs, count)
    _check(op)
    rows = [value for value in inputs if isinstance(value, Batched)]
    # An operation with state but no resource, such as tf.random's, gives each row its own result.
    if not rows and not (op.op_def.is_stateful and tf.resource not in _dtypes(op)):
        return _shared(op, inputs)
    rule = RULES.get(op.type) if rows else None
    results = rule(op, *inputs) if rule else None
    results = _mapped(op, inputs, count) if results is None else tf.nest.flatten(results)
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


def _mapped(op: tf.Operation, inputs: list[Value], count: tf.Tensor) -> list[tf.Tensor]:
    def one(row: dict[int, tf.Tensor]) -> list[tf.Tensor]:
        return graphs.remake(op, [row.get(n, value) for n, value in enumerate(inputs)])

    rows = {n: value.stacked for n, value in enumerate(inputs) if isinstance(value, Batched)}
    if not _known(op.outputs):
        raise NotVectorizable(op, "a shape that depends on the row's values")
    return list(tf.vectorized_map(one, rows or {-1: tf.range(count)}, warn=False))


def _call(op: tf.Operation, inputs: list[Value], count: tf.Tensor) -> Sequence[Value]:
    """A nested tf.function. Keras has XLA compile the convolutions that a CPU has no kernel for."""
    graph = graphs.called(op)
    outputs = graph.outputs[: len(op.outputs)]

    def convert() -> list[Value]:
        try:
            return _convert(graph, inputs, outputs, count)
        except NotVectorizable as error:
            raise NotVectorizable(op, error.what) from error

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
    return [
        Batched(result, tuple(tensor.shape), count) if result.shape[0] is None else result
        for result, tensor in zip(function(*arguments), op.outputs, strict=True)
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
