"""The rules by which a gradient is differentiated again.

TensorFlow's own rules drop terms in silence: some operations of a backward pass are registered as
constants, and `stop_gradient` and custom gradients, which say what the gradient is, are obeyed a
second time. Here the second pass takes the true derivative of the first, or refuses.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import ops

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.engine import graphs
from gradscope.models.dialect import is_float
from gradscope.models.shadow import Shadows

Gradients = Sequence[tf.Tensor | None]
Rule = Callable[..., Gradients]

# Their gradients pretend that they do not round.
_ROUNDING = ("FakeQuant", "QuantizeAndDequantize")
_NONLINEAR = {"Abs", "ClipByValue", "Maximum", "Minimum", "Rsqrt", "Sign", "Sqrt", "Square", "Tanh"}
_lookup = ops.get_gradient_function
_Derivatives = concrete_function._DelayedRewriteGradientFunctions


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Around the tracing of any curvature. It begins with the rules for a first derivative."""
    with Shadows() as shadows:
        shadows.set(ops, get_gradient_function=_first)
        yield


def use_rules(second: bool) -> None:
    """Until they are changed again, or `twice_differentiable` ends."""
    assert ops.get_gradient_function in (_first, _second)
    ops.get_gradient_function = _second if second else _first


def _first(op: tf.Operation) -> Rule | None:
    rule = _registered(op)
    return partial(_if_linear, rule) if rule and op.type == "IdentityN" else rule


def _second(op: tf.Operation) -> Rule | None:
    if op.type in ("StopGradient", "IdentityN"):  # the latter carries a custom gradient
        return lambda _, *gradients: gradients
    if op.type in _MENDED:
        return _MENDED[op.type]
    rule = _registered(op)
    varies = op.type not in graphs.SHAPE_OPS and any(map(is_float, op.outputs))
    if op.type.startswith(_ROUNDING) or (rule is None and varies and op.inputs):
        raise _refusal(op)
    return partial(_uncached, rule) if rule and op.type in graphs.CALLS else rule


def _registered(op: tf.Operation) -> Rule | None:
    try:
        rule: Rule | None = _lookup(op)
    except LookupError as error:
        if op.type in graphs.CALLS:  # TensorFlow then looks at the function
            raise
        raise _refusal(op) from error
    return rule


def _refusal(op: tf.Operation) -> GradscopeError:
    return GradscopeError(
        f"TensorFlow has no true derivative of the operation {op.type}, which the model's "
        "gradient passes through, so the curvature is unknown.\n"
        + Message("Choose {--weights=} that come after it.")
    )


def _if_linear(rule: Rule, op: tf.Operation, *gradients: tf.Tensor | None) -> Gradients:
    """A custom gradient that clips what it is given is no product with a Jacobian."""
    found, given = rule(op, *gradients), [g for g in gradients if isinstance(g, tf.Tensor)]
    kinds = {
        step.type
        for step in graphs.downstream(given) - {tensor.op for tensor in given}
        if step.type in _NONLINEAR
        and graphs.has_gradient_path(step.outputs[0], found)
        and any(graphs.has_gradient_path(tensor, step.outputs) for tensor in given)
    }
    if kinds:
        raise GradscopeError(
            f"a custom gradient changes the gradient by the operation {min(kinds)}, so the model "
            "has no curvature.\n" + Message("Choose {--weights=} that come after it.")
        )
    return found


def _uncached(rule: Rule, op: tf.Operation, *gradients: tf.Tensor | None) -> Gradients:
    """A tf.function keeps its derivatives, and those by our rules must not mix with the user's."""
    with Shadows() as shadows:
        if isinstance(owner := getattr(rule, "__self__", None), _Derivatives):
            shadows.set(owner, _cached_function_pairs=type(owner._cached_function_pairs)())
        return rule(op, *gradients)


def _resized(op: tf.Operation, gradient: tf.Tensor) -> Gradients:
    """Resizing is linear, so the transpose of its backward operation is the resizing itself."""
    kind, given = op.type.removesuffix("Grad"), op.inputs[0]
    options = {name: op.get_attr(name) for name in op.node_def.attr if name[0] not in "T_"}
    if kind == "ScaleAndTranslate":
        options |= {"scale": op.inputs[2], "translation": op.inputs[3]}
    found = getattr(tf.raw_ops, kind)(images=gradient, size=tf.shape(given)[1:3], **options)
    return [tf.cast(found, given.dtype), *[None] * (len(op.inputs) - 1)]


def _masked(op: tf.Operation, gradient: tf.Tensor, *at_ends: tf.Tensor) -> Gradients:
    """Fake quantisation passes a gradient on inside its range, and to the range's end outside."""
    given, x, *ends = op.inputs
    inside = graphs.remake(op, [tf.ones_like(given), x, *ends])[0]
    outside = tf.where(x < 0, *at_ends) if ends else 0.0  # the range always holds zero
    return [inside * gradient + (1 - inside) * outside, *[None] * (len(op.inputs) - 1)]


def _cross_entropy(op: tf.Operation, at_loss: tf.Tensor, at_slope: tf.Tensor | None) -> Gradients:
    """Its second output is the softmax less the labels, which a model may compute itself."""
    if at_slope is None:
        return list(_lookup(op)(op, at_loss, at_slope))
    # A constant changes nothing here. Taking off the likeliest class's entry avoids 1 - p, which
    # is all rounding in a confident row, and which large inputs would magnify.
    z = op.inputs[0]
    top = tf.cast(z == tf.reduce_max(z, -1, keepdims=True), z.dtype)
    shift = tf.reduce_sum(top * at_slope, -1, keepdims=True) / tf.reduce_sum(top, -1, keepdims=True)
    logits, labels = _lookup(op)(op, at_loss, at_slope - shift)
    return [logits, None if labels is None else labels - at_slope]


_MENDED: dict[str, Rule] = {
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
    "ResizeBicubicGrad": _resized,
    "ResizeBilinearGrad": _resized,
    "ResizeNearestNeighborGrad": _resized,
    "ScaleAndTranslateGrad": _resized,
    "FakeQuantWithMinMaxArgsGradient": _masked,
    "FakeQuantWithMinMaxVarsGradient": _masked,
    "FakeQuantWithMinMaxVarsPerChannelGradient": _masked,
}
