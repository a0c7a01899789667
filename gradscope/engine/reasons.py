"""Why a gradient is None, read from the traced graph."""

from typing import Any

from gradscope.engine import graphs
from gradscope.engine.forward import Forward

_CUTS = {
    "StopGradient": "stop_gradient",
    "ArgMax": "argmax",
    "ArgMin": "argmin",
    "Cast": "a cast to integers",
    **dict.fromkeys(["Round", "Rint", "Floor", "Ceil", "FloorDiv"], "rounding"),
    **dict.fromkeys(
        ["Greater", "GreaterEqual", "Less", "LessEqual", "Equal", "NotEqual"], "a comparison"
    ),
}

FROZEN = "frozen (trainable=False); use --include-frozen for its gradient"


def why_none(run: Forward, sources: list[Any], value: Any) -> str:
    if not any(source.consumers() or any(source is o for o in run.outputs) for source in sources):
        return "unused: the forward pass never reads it"
    between = graphs.downstream(sources) & graphs.upstream([value])
    if not between:
        return "unused: nothing that it feeds reaches the objective"
    own = {source.op for source in sources}
    blocking = {op for op in between - own if graphs.blocks_gradient(op)}
    # The last one that the gradient would reach: Keras's argmax begins with a comparison.
    for position, op in reversed(list(enumerate(run.graph.get_operations()))):
        if op in blocking and own & graphs.upstream(op.inputs, without=blocking):
            layer = run.layer_at(position)
            where = f"in {layer}" if layer else "in the model's own code or its loss"
            return f"cut by {_CUTS.get(op.type, f'the operation {op.type}')} {where}"
    return "cut by an operation that TensorFlow cannot differentiate"
