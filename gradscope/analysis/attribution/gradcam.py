"""Grad-CAM (Selvaraju et al., 2017), and the layer at which it is usually taken."""

import math
from typing import TYPE_CHECKING

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.engine import graphs
from gradscope.engine.trace.structure import Structure
from gradscope.models.dialect import is_float
from gradscope.models.naming import Names

if TYPE_CHECKING:
    import keras
    import tensorflow as tf


def class_map(
    activation: np.ndarray, gradient: np.ndarray, first: bool, real: np.ndarray | bool = True
) -> np.ndarray:
    """The channels, weighted by their mean gradients: the positive part, with each row's peak 1."""
    activation, gradient = np.where(real, activation, 0), np.where(real, gradient, 0)
    if first:
        activation, gradient = np.moveaxis(activation, 1, -1), np.moveaxis(gradient, 1, -1)
    positions = tuple(range(1, activation.ndim - 1))
    weights = gradient.sum(positions, dtype=np.float64)  # the peak divides the count out
    heat = np.maximum(np.einsum("n...c,nc->n...", activation, weights), 0)
    peak = heat.max(positions, keepdims=True)
    return heat / np.where(peak == 0, 1, peak)


def channels_first(names: Names, name: str) -> bool:
    """A layer that does not say where its channels are follows the model's convolutions."""
    own = names.layers.get(name) or names.layers[name.rpartition(":")[0]]
    layers = [own, *filter(_is_convolution, reversed(names.layers.values()))]
    return next((_is_first(x) for x in layers if hasattr(x, "data_format")), False)


def last_feature_map(structure: Structure) -> str:
    """The last convolution's output, after the normalisation, activation and sums that follow."""
    run = structure.run
    used = graphs.upstream(filter(is_float, run.outputs))
    calls = [
        (name, call)
        for name, layer_calls in run.calls.items()
        for call in layer_calls
        if call.outputs and is_float(call.outputs[0]) and call.outputs[0].op in used
    ]
    calls.sort(key=lambda item: (item[1].ops.stop, item[1].ops.start))
    maps = [
        call.outputs[0]
        for _, call in calls
        if _is_convolution(call.layer) and _positions(call.layer, call.outputs[0]) > 1
    ]
    if not maps:
        raise GradscopeError.of(
            "{--gradcam} found no convolution in the model.\n"
            "Name a layer whose output has positions and channels with {--layer=}, or use: "
            "gradscope input {--method integrated}"
        )
    after = graphs.downstream(maps[-1:])
    return next(
        name
        for name, call in reversed(calls)
        if call.outputs[0].op in after and tuple(call.outputs[0].shape) == tuple(maps[-1].shape)
    )


def _is_convolution(layer: "keras.Layer") -> bool:
    return all(hasattr(layer, name) for name in ("kernel_size", "strides", "data_format"))


def _is_first(layer: "keras.Layer") -> bool:
    return bool(layer.data_format == "channels_first")


def _positions(layer: "keras.Layer", output: "tf.Tensor") -> int:
    """A squeeze-and-excite block or a convolutional head has only one."""
    shape = tuple(output.shape)
    return math.prod(size or 2 for size in (shape[2:] if _is_first(layer) else shape[1:-1]))
