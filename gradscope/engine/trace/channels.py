"""Where a tensor has its channels."""

import tensorflow as tf

from gradscope.engine import graphs
from gradscope.models.dialect import is_float
from gradscope.models.forward import Forward


def channels_first(run: Forward, tensor: tf.Tensor) -> bool:
    """As the last layer with a `data_format` made it; or for an input, as the first takes it."""
    calls = [c for calls in run.calls.values() for c in calls if hasattr(c.layer, "data_format")]
    calls = sorted((c for c in calls if is_float(c.outputs[0])), key=lambda call: call.ops.stop)
    if any(tensor is x for x in run.feed.x):
        after = graphs.downstream([tensor])
        near = [(c, c.input) for c in calls if c.outputs[0].op in after][:1]
    else:
        before = graphs.upstream([tensor])
        near = [(c, c.outputs[0]) for c in calls if c.outputs[0].op in before][-1:]
    return any(
        call.layer.data_format == "channels_first"
        and own.shape.rank == tensor.shape.rank > 2
        and own.shape[1] == tensor.shape[1]
        for call, own in near
    )
