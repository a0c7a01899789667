"""Running the graph of one row on many rows, so that no row can see another.

The graph is rebuilt operation by operation, with one more axis. The common operations have a rule
in batching.py, and each of the others runs once for each row. tf.vectorized_map is never used: it
is slow to trace, and some of its own rules mix rows, such as Roll's on a negative axis.

With no count of rows, the same walk gives the graph of one row again, but flat: calls and branches
are opened, and a loop no longer adds up its weights' gradients. So that graph can be factored.

A graph that is read here may be the user's own, so nothing is ever written to one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph
from tensorflow.python.ops.resource_variable_ops import variable_shape

from gradscope.engine import graphs
from gradscope.engine.graphs import Out, Traced, Tree, tensors_in, with_tensors
from gradscope.engine.rows import lists
from gradscope.engine.rows.batching import RULES, Batched, NotVectorizable, Value, alone, batched
from gradscope.engine.rows.branches import branch, check_untaken
from gradscope.engine.rows.lists import Count, Item
from gradscope.engine.rows.scan import Scan

_ROWWISE = "gradscope_rowwise"
_LARGEST_EVALUATED = 64  # entries: enough for any shape or list of paddings

Values = Mapping[int, Item | None]  # by the ids of the tensors that they stand for


def vectorized(row: Traced[Tree, Out], inputs: Tree) -> Out:
    """`row` on each row of `inputs`. Every input and output of `row` has a first axis of 1."""
    given, graph = tensors_in(inputs), row.graph
    count = tf.shape(given[0])[0]
    values = [Batched(tensor, (1, *tensor.shape[1:]), count) for tensor in given]
    wanted = tensors_in(row.outputs)
    results = _Walk().graph(graph, [*values, *graph.external_captures], wanted, count)
    return with_tensors(row.outputs, (batched(value, count).folded for value in results))


def flattened(graph: tf.Graph, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]) -> Values:
    """The outputs for one row, and whatever was computed on the way."""
    return _Walk().checked(graph, [*inputs, *graph.external_captures], outputs, None)


def recomputed(tensor: tf.Tensor) -> tf.Tensor:
    """A tensor of another graph that depends on none of that graph's arguments."""
    given = {id(inner): outer for outer, inner in tensor.graph.captures}
    return tf.convert_to_tensor(_Walk().tensors([tensor], given, None)[0])


def steps_of(loop: tf.Operation) -> int | None:
    """If constants decide how many it takes."""
    known = [
        graphs.constant(x) if x.shape.rank == 0 and x.dtype.is_numeric else None
        for x in loop.inputs
    ]
    with suppress(NotVectorizable):
        return Scan(loop, known, _Walk()).steps
    return None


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


def singly(row: Traced[Tree, Out], inputs: Tree) -> Out:
    """The same again, at once: nothing is traced or optimised."""
    count = len(tensors_in(inputs)[0])
    results = [tensors_in(row.unoptimised(graphs.rows_of(inputs, n, n + 1))) for n in range(count)]
    columns = zip(*results, strict=True)
    return with_tensors(row.outputs, (tf.concat(c, 0) if count > 1 else c[0] for c in columns))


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


def is_nested(graph: tf.Graph) -> bool:
    """Whether flattening would change it."""
    whole, guards = rowwise_ops(graph), set(map(id, graphs.assertions(graph)))
    return any(
        graphs.inside(op) and op not in whole and not _is_compiled(op)
        for op in graph.get_operations()
        if not (op.type == "If" and id(op.inputs[0]) in guards)
    )


@dataclass(frozen=True)
class _Walk:
    untaken: bool = False  # inside a side of a branch, which some rows may not take

    def graph(
        self,
        graph: tf.Graph,
        inputs: Sequence[Item | None],
        outputs: Sequence[tf.Tensor],
        count: Count,
        untaken: bool = False,
    ) -> list[Item]:
        walk = replace(self, untaken=self.untaken or untaken)
        values = walk.checked(graph, inputs, outputs, count)
        return [values[id(tensor)] for tensor in outputs]

    def checked(
        self,
        graph: tf.Graph,
        inputs: Sequence[Item | None],
        outputs: Sequence[tf.Tensor],
        count: Count,
    ) -> Values:
        checks = graphs.assertions(graph)
        given = {id(tensor): value for tensor, value in zip(graph.inputs, inputs, strict=True)}
        values = self._values([*outputs, *checks], given, count)
        for check in checks:
            if isinstance(passed := values[id(check)], np.ndarray) and passed.all():
                continue
            if self.untaken:
                raise NotVectorizable(check.op, "a branch around an assertion, which may fail")
            passed = tf.reduce_all(passed.tensor if isinstance(passed, Batched) else passed)
            tf.raw_ops.Assert(condition=passed, data=["one of the model's assertions failed"])
        return values

    def tensors(self, outputs: Sequence[tf.Tensor], given: Values, count: Count) -> list[Item]:
        values = self._values(outputs, given, count)
        return [values[id(tensor)] for tensor in outputs]

    def _values(self, outputs: Sequence[tf.Tensor], given: Values, count: Count) -> Values:
        values, needed = dict(given), graphs.needed(outputs, given)

        def convert(op: tf.Operation) -> None:
            wanted = sorted(needed.pop(op))
            for tensor in op.inputs:  # taking a loop's gradient gives it inputs that are younger
                if tensor.op in needed:
                    convert(tensor.op)
            inputs = [values.get(id(tensor)) for tensor in op.inputs]
            try:
                results = self._op(op, inputs, wanted, count)
            except NotVectorizable as error:  # about a copy of it, or what it calls
                raise NotVectorizable(op, error.what) from error
            except (ValueError, TypeError, NotImplementedError) as error:
                what = f"an operation {op.type} that cannot take rows"
                raise NotVectorizable(op, what) from error
            values.update(zip((id(op.outputs[n]) for n in wanted), results, strict=True))

        for op in outputs[0].graph.get_operations() if needed else ():
            if op in needed:
                convert(op)
        return values

    def _op(
        self, op: tf.Operation, inputs: list[Item], wanted: list[int], count: Count
    ) -> Sequence[Item]:
        if op.type in graphs.NESTING and not graphs.inside(op):
            raise NotVectorizable(op, f"the operation {op.type}")
        if op.type in graphs.LOOPS:
            return Scan(op, inputs, self).results(wanted, count)
        if op.type in graphs.BRANCHES:
            return branch(op, inputs, wanted, count, self)
        if op.type in graphs.CALLS and op not in rowwise_ops(op.graph):
            graph = graphs.called(op)
            call = partial(self.graph, graph, inputs, [graph.outputs[n] for n in wanted], count)
            return _compiled(call, count) if _is_compiled(op) else call()
        results: Sequence[Item]
        if op.type in ("Identity", "IdentityN", "PreventGradient", "StopGradient"):
            results = inputs
        elif op.type in graphs.CALLS:
            results = _call_rowwise(op, inputs, count)
        elif lists.takes(op):
            results = lists.converted(op, inputs, count)
        else:
            if self.untaken:
                check_untaken(op, inputs)
            graph = _outermost_for(op, inputs)
            with graph.as_default() if graph else nullcontext():
                results = _convert_op(op, inputs, count)
        return [results[n] for n in wanted]


def _outermost_for(op: tf.Operation, inputs: Sequence[Item | None]) -> tf.Graph | None:
    """Where to compute, just once, what is the same at every step of the loops being built."""
    graph = first = graphs.current_graph()
    if isinstance(graph, WhileBodyFuncGraph) and not (
        tf.executing_eagerly() or graphs.is_unrepeatable(op)
    ):
        homes = {tensor.graph for tensor in map(lists.tensor_of, inputs) if tensor is not None}
        while isinstance(graph, WhileBodyFuncGraph) and graph not in homes:
            graph = graph.outer_graph
    return None if graph is first else graph


def _convert_op(op: tf.Operation, inputs: list[Value], count: Count) -> Sequence[Value]:
    if op.type == "Const":
        return [np.asarray(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype.as_numpy_dtype)]
    if op.type == "VariableShape":
        return [np.asarray(tf.get_static_value(variable_shape(inputs[0], op.outputs[0].dtype)))]
    if not hasattr(tf.raw_ops, op.type) or any(a.type == "func" for a in op.op_def.attr):
        raise NotVectorizable(op, f"the operation {op.type}")
    if not _known(op.inputs if op.type in graphs.SHAPE_OPS else [*op.inputs, *op.outputs]):
        op = _with_shapes(op, inputs)
    if op.type in graphs.SHAPE_OPS and _known(op.inputs):
        return [_from_shape(op, tuple(tensor.shape)) for tensor in op.inputs]
    rows = [value for value in inputs if isinstance(value, Batched)]
    if count is None or not (rows or graphs.is_unrepeatable(op)):  # each row draws for itself
        shared = _shared(op, inputs)
        if count is None and not all(tf.TensorShape(x.shape).is_fully_defined() for x in shared):
            raise NotVectorizable(op, "a shape that depends on values")
        return shared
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


def _is_compiled(op: tf.Operation) -> bool:
    """Keras has XLA compile the convolutions that a CPU has no kernel for. The rest needs none."""
    asked = "_XlaMustCompile" in op.node_def.attr and op.get_attr("_XlaMustCompile")
    return bool(asked) and any("Conv" in one.type for one in graphs.operations(*graphs.inside(op)))


def _compiled(convert: Callable[[], list[Value]], count: Count) -> list[Value]:
    found: list[Value] = []

    @tf.function(jit_compile=True, autograph=False)
    def compiled() -> list[tf.Tensor]:
        found[:] = convert()
        return [x.tensor if isinstance(x, Batched) else tf.convert_to_tensor(x) for x in found]

    pairs = zip(compiled(), found, strict=True)
    return [Batched(t, x.shape, count) if isinstance(x, Batched) else t for t, x in pairs]


def _call_rowwise(
    op: tf.Operation,
    inputs: list[Value],
    count: Count,
) -> Sequence[Value]:
    function = rowwise_ops(op.graph)[op]
    specs = function.structured_input_signature[0]
    if count is None:
        return rowwise(function, *map(tf.convert_to_tensor, inputs[: len(specs)]))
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


def _known(tensors: Sequence[tf.Tensor]) -> bool:
    return all(tensor.shape.is_fully_defined() for tensor in tensors)
