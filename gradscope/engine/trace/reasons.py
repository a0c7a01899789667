"""Why a gradient is None, read from the traced graph."""

import tensorflow as tf

from gradscope.base.messages import Message
from gradscope.engine import graphs
from gradscope.engine.trace.writes import Writes
from gradscope.models.dialect import is_float
from gradscope.models.forward import Forward

_CUTS = {
    "StopGradient": "stop_gradient",
    "ArgMax": "argmax",
    "ArgMin": "argmin",
    "Cast": "a cast to integers",
    "TopKV2": "the indices of a sort or a top_k",
    **dict.fromkeys(["PyFunc", "PyFuncStateless"], "NumPy code (tf.numpy_function)"),
    **dict.fromkeys(["Round", "Rint", "Floor", "Ceil", "FloorDiv"], "rounding"),
    **dict.fromkeys(
        ["Greater", "GreaterEqual", "Less", "LessEqual", "Equal", "NotEqual"], "a comparison"
    ),
}
_CODES = {"StopGradient": "stop-gradient", "PyFunc": "numpy", "PyFuncStateless": "numpy"}


def why_none(
    run: Forward, sources: list[tf.Tensor], value: tf.Tensor, tape: tf.GradientTape | None = None
) -> Message:
    """Its code is "unused", "assigned", "stop-gradient", "numpy" or, for any other cut, "step"."""
    if not any(source.consumers() or any(source is o for o in run.outputs) for source in sources):
        return unused("the forward pass never reads it")
    between = graphs.downstream(sources) & graphs.upstream([value])
    if not between and (op := _assignment_between(run, sources, value)):
        cause = f"an assignment to a variable, such as a metric's, {_where(run, op)}"
        return _cut(cause, "assigned")
    if not between:
        return unused("nothing that it feeds reaches the objective")
    if op := cutting(sources, value):
        return _cut(described_cut(run, op), _CODES.get(op.type, "step"))
    if tape and tf.gradients(value, sources)[0] is not None:
        return _cut("the train_step, whose tape does not record all the way from it to the loss")
    return _cut("an operation that TensorFlow cannot differentiate")


def cutting(sources: list[tf.Tensor], value: tf.Tensor) -> tf.Operation | None:
    """The last cut that the sources reach uncut: Keras's argmax begins with a comparison."""
    own = {source.op for source in sources}
    between = graphs.downstream(sources) & graphs.upstream([value])
    blocking = {op for op in between - own if graphs.blocks_gradient(op)}
    for op in reversed(value.graph.get_operations()):
        if op in blocking and own & graphs.upstream(filter(_carries, op.inputs), without=blocking):
            return op
    return None


def _carries(tensor: tf.Tensor) -> bool:
    return not (tensor.dtype.is_integer or tensor.dtype == tf.bool)


def described_cut(run: Forward, op: tf.Operation) -> str:
    return f"{_CUTS.get(op.type, f'the operation {op.type}')} {_where(run, op)}"


def unused(why: str) -> Message:
    return Message("unused: {}", why, code="unused")


def _cut(cause: str, code: str = "step") -> Message:
    return Message("cut by {}", cause, code=code)


def _assignment_between(
    run: Forward, sources: list[tf.Tensor], value: tf.Tensor
) -> tf.Operation | None:
    """One that takes what the sources feed, and whose variable is then read for the value."""
    fed, read = graphs.downstream(sources), graphs.upstream([value])
    readers = _readers(run)
    return next((w for op, ws in readers.items() if op in read for w in ws if w in fed), None)


def _readers(run: Forward) -> dict[tf.Operation, list[tf.Operation]]:
    """Kept with the graph, since many weights may ask."""
    if not run.graph.get_collection(__name__):
        run.graph.add_to_collection(__name__, Writes(run.graph).readers)
    return dict(run.graph.get_collection(__name__)[0])


def _where(run: Forward, op: tf.Operation) -> str:
    layer = run.layer_of(op)
    return f"in {layer}" if layer else "in the model's own code or its loss"


def why_shape_varies(run: Forward, tensor: tf.Tensor) -> str | None:
    """If an operation sizes its result by the row's values, as tf.boolean_mask does."""
    if tensor.shape.is_fully_defined():
        return None
    from_data = graphs.downstream(run.feed.x)
    between = graphs.upstream([tensor]) & from_data
    for op in sorted(between, key=lambda op: run.positions.get(op, 0)):
        hidden = op.type in graphs.LOOPS | graphs.BRANCHES or op.op_def.is_stateful
        by_values = any(x.op in from_data and not is_float(x) for x in op.inputs)
        if by_values and not hidden and _first_unknown(op):
            layer = run.layer_of(op) or "the model's own code"
            return f"its shape differs from row to row, because {layer} selects by the row's values"
    return None


def _first_unknown(op: tf.Operation) -> bool:
    known = all(x.shape.is_fully_defined() for x in op.inputs)
    return known and any(
        t.dtype != tf.variant and None in tuple(t.shape or [None]) for t in op.outputs
    )
