"""Batch, Layer, Group and RMS normalisation: a scale and a shift of the normalised input."""

from functools import partial
from typing import Any

import tensorflow as tf

from gradscope.engine.factors import Dense
from gradscope.engine.forward import Call
from gradscope.engine.rules.base import Rule, Shares
from gradscope.models.shadow import Shadows


def normalization(scale: str, shift: str, call: Call, x: Any, g: Any) -> Shares:
    layer = call.layer
    gamma, beta = getattr(layer, scale, None), getattr(layer, shift, None)
    kept = [axis % g.shape.rank for axis in tf.nest.flatten(layer.axis)]
    others = [axis for axis in range(1, g.shape.rank) if axis not in kept]

    def summed(values: Any, weight: Any) -> Dense:
        return Dense(tf.reshape(tf.reduce_sum(values, others), (-1, *weight.shape)))

    if gamma is not None:
        # The layer itself normalises, with a scale of 1 and no shift; the graph optimiser then
        # shares the statistics with the forward pass.
        with Shadows() as shadows:
            shadows.set(layer, **{scale: tf.ones(gamma.shape, x.dtype)})
            if beta is not None:
                shadows.set(layer, **{shift: tf.zeros(beta.shape, x.dtype)})
            normalized = tf.cast(call.function(x), g.dtype)
        yield gamma, summed(g * normalized, gamma)
    if beta is not None:
        yield beta, summed(g, beta)


_AFFINE = Rule(partial(normalization, "gamma", "beta"))

RULES = {
    "BatchNormalization": _AFFINE,
    "GroupNormalization": _AFFINE,
    "LayerNormalization": _AFFINE,
    "RMSNormalization": Rule(partial(normalization, "scale", "")),
}
