"""The backward pass, with loss scaling where the model computes in float16."""

from collections.abc import Sequence

import tensorflow as tf

from gradscope.engine import graphs
from gradscope.models.forward import Forward

Gradients = list[tf.Tensor | tf.IndexedSlices | None]

# Powers of two: the largest gradient's size once scaled, and the scale that `fit` starts from.
_AIM, _FIRST = 10.0, 15.0


def backward(
    run: Forward,
    value: tf.Tensor,
    sources: Sequence[tf.Tensor | tf.Variable],
    tape: tf.GradientTape | None = None,
    beside: Sequence[tf.Tensor] = (),
) -> Gradients:
    """The gradients at `sources`, then those at `beside`, which are left scaled."""
    if not sources:
        return []
    scale = _scale(run, value)
    seed = None if scale is None else tf.cast(scale, value.dtype) * tf.ones_like(value)
    if tape:
        found = tape.gradient(value, [*sources, *beside], seed)
    else:
        tensors = [graphs.handle_of(x) if isinstance(x, tf.Variable) else x for x in sources]
        found = tf.gradients(value, [*tensors, *beside], seed)

    def unscaled(g: tf.Tensor | tf.IndexedSlices) -> tf.Tensor | tf.IndexedSlices:
        assert scale is not None
        if isinstance(g, tf.IndexedSlices):
            return tf.IndexedSlices(unscaled(g.values), g.indices, g.dense_shape)
        return tf.cast(g, run.network.dtype) * tf.cast(1 / scale, run.network.dtype)

    count = 0 if scale is None else len(sources)
    return [None if g is None else unscaled(g) for g in found[:count]] + found[count:]


def _scale(run: Forward, value: tf.Tensor) -> tf.Tensor | None:
    """`fit` finds its scale by trial. One unscaled pass finds the row's own."""
    if not run.computes_in_half:
        return None
    from_data, ops = graphs.downstream(run.feed.x), graphs.upstream([value])
    halves = [
        t
        for op in run.graph.get_operations()
        if op in ops
        for t in op.outputs
        # A gradient that underflows wholly shows only just before it is cast to float16.
        if t.dtype == tf.float16 or (op.type == "Cast" and op.inputs[0].dtype == tf.float16)
    ]
    # A kernel's gradient is left out: it is formed from its factors, in float32.
    found = tf.gradients(
        value, [t for t in halves if t.op in from_data or t.shape.rank == 1] or [value]
    )
    peaks = [tf.reduce_max(tf.abs(getattr(g, "values", g))) for g in found if g is not None]
    peak = tf.reduce_max([0.0, *(tf.cast(peak, tf.float32) for peak in peaks)])
    power = tf.where(peak == 0, _FIRST, tf.floor(_AIM - tf.math.log(peak) / tf.math.log(2.0)))
    power = tf.where(tf.math.is_finite(peak), power, -_AIM)
    return tf.stop_gradient(
        2.0 ** (tf.minimum(power, _FIRST) if value.dtype == tf.float16 else power)
    )
