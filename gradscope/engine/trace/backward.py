"""The backward pass, with loss scaling where the model computes in float16."""

from collections.abc import Callable, Sequence
from functools import partial

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import gen_math_ops

from gradscope.engine import graphs
from gradscope.models.forward import Forward
from gradscope.models.shadow import Shadows

Gradients = list[tf.Tensor | tf.IndexedSlices | None]
Rule = Callable[..., list[tf.Tensor]]

# Powers of two: the largest gradient's size in the trial and once scaled, and `fit`'s first scale.
_TRIAL, _AIM, _FIRST = -8.0, 10.0, 15.0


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
    with Shadows() as shadows:
        if run.computes_in_half:
            shadows.set(gen_math_ops, _sum=_sum)
        shadows.set(ops, get_gradient_function=partial(_rule, ops.get_gradient_function))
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


def _rule(usual: Callable[[tf.Operation], Rule], op: tf.Operation) -> Rule:
    """Where a tf.py_function finds no gradient, it gives one bare zero in place of an array."""
    rule = usual(op)

    def shaped(op: tf.Operation, *given: tf.Tensor) -> list[tf.Tensor]:
        pairs = zip(rule(op, *given), op.inputs, strict=True)
        return [tf.broadcast_to(g, tf.shape(x)) if x.dtype.is_floating else g for g, x in pairs]

    return shaped if op.type == "EagerPyFunc" else rule


def _sum(x: tf.Tensor, axes: tf.Tensor, keep: bool = False, name: str | None = None) -> tf.Tensor:
    """A GPU adds float16 in float32. A CPU does not, and a long sum then stops growing."""
    x = tf.convert_to_tensor(x)
    wide = tf.cast(x, tf.float32) if x.dtype == tf.float16 else x
    return tf.cast(tf.raw_ops.Sum(input=wide, axis=axes, keep_dims=keep, name=name), x.dtype)


def _scale(run: Forward, value: tf.Tensor) -> tf.Tensor | None:
    """`fit` finds its scale by trial. One trial pass finds the row's own."""
    if not run.computes_in_half:
        return None
    from_data, reached = graphs.downstream(run.feed.x), graphs.upstream([value])
    used = [op for op in run.graph.get_operations() if op in reached]
    halves = [t for op in used for t in op.outputs if t.dtype == tf.float16]
    # Where the gradient first becomes float16, and might underflow wholly in the trial itself.
    inside = graphs.upstream(halves)
    ends = [
        op.outputs[0]
        for op in used
        if op.type == "Cast" and op.inputs[0].dtype == tf.float16 and op not in inside
    ]
    trial = _power(tf.gradients(value, ends), _TRIAL) if ends else 0.0
    # A kernel's gradient is left out: it is formed from its factors, in float32.
    watched = [t for t in halves if t.op in from_data or t.shape.rank == 1] or [value]
    seed = tf.cast(tf.stop_gradient(2.0**trial), value.dtype) * tf.ones_like(value)
    power = trial + _power(tf.gradients(value, watched, seed), _AIM)
    most = _FIRST if value.dtype == tf.float16 else 120.0
    return tf.stop_gradient(2.0 ** tf.minimum(power, most))


def _power(gradients: Gradients, aim: float) -> tf.Tensor:
    """The power of two that brings the largest value to 2^aim."""
    peaks = [tf.reduce_max(tf.abs(getattr(g, "values", g))) for g in gradients if g is not None]
    peak = tf.reduce_max([0.0, *(tf.cast(peak, tf.float32) for peak in peaks)])
    power = tf.where(peak == 0, _FIRST, tf.floor(aim - tf.math.log(peak) / tf.math.log(2.0)))
    return tf.where(tf.math.is_finite(peak), power, -_AIM)
