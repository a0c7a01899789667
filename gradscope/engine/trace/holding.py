"""Moving a model's input while its masks stay those of the real input.

A mask comes from a comparison, and not only inside a Masking layer: a Functional model repeats it
in its own graph, and users write their own. So the model runs on the real input first, and those
comparisons keep their answers when it runs on the moved one.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
import tensorflow as tf

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.engine import graphs
from gradscope.models import dialect
from gradscope.models.dialect import is_float
from gradscope.models.forward import Feed, Forward, Hooks, Rewrite, forward
from gradscope.models.network import Network

_EXACT = ("Equal", "NotEqual")
_COMPARISONS = (*_EXACT, "Greater", "GreaterEqual", "Less", "LessEqual")
# What a mask of floats may go through between its comparison and its layer.
_CARRYING = graphs.RESHAPING_OPS | {
    *("BroadcastTo", "Cast", "ConcatV2", "Maximum", "Minimum", "Mul", "StridedSlice", "Sub", "Tile")
}


def mask_tests(run: Forward) -> list[tf.Operation]:
    """The comparisons of the input, or of what it becomes, that decide masks."""
    from_data = graphs.downstream(run.feed.x)
    declared = mask_sources(run)
    tests = []
    for op in run.graph.get_operations():
        if op in from_data and _decides(op):
            reads_mask = op.type == "Cast" and op.inputs[0].op in declared
            by_hand = _counts_steps(op) or _finds_padding(op, from_data)
            if op in declared or reads_mask or (by_hand and _gates(op.outputs[0], from_data)):
                tests.append(op)
    return tests


def is_length(run: Forward, x: tf.Tensor) -> bool:
    """Whether this input is the number of real steps, from which the model makes a mask."""
    limits = {id(op.inputs[n]) for op in mask_tests(run) if _counts_steps(op) for n in (0, 1)}
    return any(id(copy) in limits for copy in graphs.copies(x))


def mask_sources(run: Forward) -> set[tf.Operation]:
    """The operations behind the masks that layers give and take, back to their comparisons."""
    calls = [call for calls in run.calls.values() for call in calls]
    masks = [mask for _, mask in run.masks], [list(call.masks.values()) for call in calls]
    ends = [dialect.mask_of(output) for call in calls for output in call.outputs]
    waiting = [mask for mask in tf.nest.flatten([masks, ends]) if tf.is_symbolic_tensor(mask)]
    found = set()
    while waiting:
        mask = waiting.pop()
        if (op := mask.op) not in found and op.type not in graphs.SHAPE_OPS:
            found.add(op)
            if not _decides(op) and (op.type in _CARRYING or not is_float(mask)):
                waiting += op.inputs
    return found


def has_hidden_mask(run: Forward) -> bool:
    """Whether a loop or an inner tf.function does what a Masking layer does, out of our reach."""
    for function in run.graph.as_graph_def().library.function:
        tests = {
            node.name
            for node in function.node_def
            if node.op in _EXACT and tf.as_dtype(node.attr["T"].type).is_floating
        }
        reduced = (node.input[0] for node in function.node_def if node.op in ("Any", "All"))
        if any(name.partition(":")[0] in tests for name in reduced):
            return True
    return False


def holding(network: Network, feed: Feed, hooks: Hooks, lookups: Collection[str]) -> Rewrite:
    """Trace the model on `feed.real`. Ids that `lookups` take from floats are held too."""
    made: list[tf.Tensor] = []

    def note(output: tf.Tensor) -> tf.Tensor:
        made.extend([output] * _decides(output.op))
        return output

    hooks = replace(hooks, replaced={}, rewrites=(note,))
    # The moved pass must keep its usual names: TensorFlow registers the gradient of an exported
    # loop under one name, and refuses a second definition that differs.
    with tf.name_scope("real"), forward(network, replace(feed, x=feed.real), hooks) as real:
        ids = [call.input for name in lookups for call in real.calls[name]]
        held = {*mask_tests(real), *graphs.upstream(graphs.tensors_in(ids))}
    answers = iter(made)

    def hold(output: tf.Tensor) -> tf.Tensor:
        if not _decides(output.op):
            return output
        answer = next(answers, None)
        if answer is None or answer.op.type != output.op.type:
            raise GradscopeError(
                "the model runs other operations at each call, so its mask cannot be held "
                "fixed.\n" + Message("Use {--method gradient} or times-input.")
            )
        return answer if answer.op in held else output

    return hold


def shifting(moved: Iterable[tuple[tf.Tensor, tf.Tensor]]) -> Rewrite:
    """Integer inputs, each with a point that takes its place wherever it is cast to floats."""
    points: dict[int, tf.Tensor] = {id(x): point for x, point in moved}

    def shift(output: tf.Tensor) -> tf.Tensor:
        op = output.op
        copies = op.type in graphs.RESHAPING_OPS or op.type == "Cast"
        if not copies or (point := points.get(id(op.inputs[0]))) is None:
            return output
        if not is_float(output):
            points[id(output)] = point
            return output
        point = tf.cast(tf.reshape(point, tf.shape(output)), output.dtype)
        return point + (output - tf.stop_gradient(output))  # the gradient is read at the cast

    return shift


def _decides(op: tf.Operation) -> bool:
    """Whether it makes truth values or whole numbers of numbers."""
    if op.type == "Cast":
        given, result = op.inputs[0].dtype, op.outputs[0].dtype
        return given != result and (result.is_bool or (given.is_floating and result.is_integer))
    return op.type == "Sign" or (op.type in _COMPARISONS and op.inputs[0].dtype != tf.bool)


def _counts_steps(op: tf.Operation) -> bool:
    """As in tf.sequence_mask."""
    return op.type in _COMPARISONS and any(graphs.origin(x).op.type == "Range" for x in op.inputs)


def _finds_padding(op: tf.Operation, from_data: Collection[tf.Operation]) -> bool:
    """For a mask that the model applies by hand: whether this finds steps of one exact value."""
    if op.type not in (*_EXACT, "Greater") or op.inputs[1].op in from_data:
        return False
    answer, source = op.outputs[0], op.inputs[0].op
    value = tf.get_static_value(graphs.origin(op.inputs[1]))
    is_zero = value is not None and not np.any(value)
    if op.type == "Greater":  # as in sum(abs(x)) > 0
        sums = source.type in ("Sum", "Max", "Mean")
        if not (is_zero and sums and source.inputs[0].op.type in ("Abs", "Square")):
            return False
    elif is_zero and all(user.type.startswith("Select") for user in answer.consumers()):
        return False  # where(x == 0, 1, x) guards a division, and must follow x
    has_steps = (answer.shape.rank or 0) > 1 and answer.shape[1] != 1
    is_choice = any(x.type in ("ArgMax", "ArgMin", "TopKV2") for x in graphs.upstream([answer]))
    return has_steps and not is_choice


def _gates(answer: tf.Tensor, from_data: Collection[tf.Operation]) -> bool:
    """Whether it is laid over other values of the row, and is no feature in its own right."""
    if any(op.type in ("Any", "All") for op in answer.consumers()):  # as in a Masking layer
        return True
    carried = {id(answer): answer}
    for tensor in (waiting := [answer]):
        for op in tensor.consumers():
            others = [x for x in op.inputs if x.op in from_data and id(x) not in carried]
            if op.type in ("Mul", "AddV2", "Sub", "Select", "SelectV2") and any(
                map(is_float, others)
            ):
                return True
            output = next(iter(op.outputs), answer)
            passes = op.type in _CARRYING | {"Select", "SelectV2"} or output.dtype == tf.bool
            if passes and id(output) not in carried and not any(map(is_float, others)):
                waiting.append(carried.setdefault(id(output), output))
    return False
