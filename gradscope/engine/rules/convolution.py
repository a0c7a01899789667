"""Convolutions: a Dense over the windows of the input."""

import math
from typing import Any

import tensorflow as tf

from gradscope.engine.factors import Dense, Outer, by_position
from gradscope.engine.forward import Call
from gradscope.engine.rules.base import Rule, Shares
from gradscope.engine.rules.dense import bias
from gradscope.engine.rules.tiling import Tiled, is_thin
from gradscope.engine.rules.windows import Windows


def convolution(call: Call, x: Any, g: Any) -> Shares:
    layer = call.layer
    windows, g = _prepared(layer, x, g)
    shape = tuple(layer.kernel.shape)
    if layer.groups == 1:
        yield layer.kernel, Outer(windows.patches(), by_position(g), shape)
    else:
        right = by_position(g)
        positions, groups = right.shape[1], layer.groups
        entries = math.prod(windows.kernel)
        left = tf.reshape(windows.patches(), (-1, positions, entries, groups, shape[-2]))
        right = tf.reshape(right, (-1, positions, groups, shape[-1] // groups))
        product = tf.einsum("ntkgi,ntgo->nkigo", left, right)
        yield layer.kernel, Dense(tf.reshape(product, (-1, *shape)))
    yield from bias(layer, g)


def conv2d(call: Call, x: Any, g: Any) -> Shares:
    if not is_thin(call.layer):
        yield from convolution(call, x, g)
        return
    yield call.layer.kernel, Tiled(call.layer, x).kernel_gradients(g)
    yield from bias(call.layer, g)


def run_conv2d(call: Call) -> Any:
    layer = call.layer
    if not is_thin(layer) or not call.input.shape[1:].is_fully_defined():
        return call.function(*call.args, **call.kwargs)
    x = tf.cast(call.input, layer.compute_dtype)
    return layer.activation(Tiled(layer, x).convolve(layer.kernel, layer.bias))


def depthwise(call: Call, x: Any, g: Any) -> Shares:
    layer = call.layer
    windows, g = _prepared(layer, x, g)
    kernel = layer.depthwise_kernel if hasattr(layer, "depthwise_kernel") else layer.kernel
    yield kernel, _depthwise_kernel(windows, g, kernel)
    yield from bias(layer, g)


def separable(call: Call, x: Any, g: Any) -> Shares:
    layer = call.layer
    windows, g = _prepared(layer, x, g)
    first, second = layer.depthwise_kernel, layer.pointwise_kernel
    entries = tf.unstack(tf.reshape(tf.cast(first, g.dtype), (-1, *first.shape[-2:])))
    between = tf.add_n(
        [part[..., None] * entry for part, entry in zip(windows.shifted(), entries, strict=True)]
    )
    yield second, Outer(by_position(between, 2), by_position(g), tuple(second.shape))
    pointwise = tf.reshape(tf.cast(second, g.dtype), second.shape[-2:])
    g_between = tf.matmul(by_position(g), pointwise, transpose_b=True)
    yield first, _depthwise_kernel(windows, g_between, first)
    yield from bias(layer, g)


def _depthwise_kernel(windows: Windows, g: Any, kernel: Any) -> Dense:
    g = tf.reshape(g, (-1, by_position(g).shape[1], *kernel.shape[-2:]))
    entries = [tf.reduce_sum(by_position(part)[..., None] * g, 1) for part in windows.shifted()]
    return Dense(tf.reshape(tf.stack(entries, axis=1), (-1, *kernel.shape)))


def _prepared(layer: Any, x: Any, g: Any) -> tuple[Windows, Any]:
    if layer.data_format == "channels_first":
        order = [0, *range(2, x.shape.rank), 1]
        x, g = tf.transpose(x, order), tf.transpose(g, order)
    return Windows(layer, x, g.shape[1:-1]), g


RULES = {
    **dict.fromkeys(["Conv1D", "Conv3D"], Rule(convolution)),
    "Conv2D": Rule(conv2d, forward=run_conv2d),
    **dict.fromkeys(["DepthwiseConv1D", "DepthwiseConv2D"], Rule(depthwise)),
    **dict.fromkeys(["SeparableConv1D", "SeparableConv2D"], Rule(separable)),
}
