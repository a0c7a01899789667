"""What kind of thing each input is, and what its parts are called, so that a view can show it."""

import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.trace.channels import channels_first
from gradscope.engine.trace.holding import mask_sources
from gradscope.engine.trace.masks import MASK_NAMES
from gradscope.models.dialect import is_a, is_float
from gradscope.run.setup import Setup

_OVER_STEPS = "RNN Bidirectional Conv1D SeparableConv1D DepthwiseConv1D Masking MultiHeadAttention"
_OVER_PIXELS = ("Conv2D", "DepthwiseConv2dNative", "ExtractImagePatches")
_FEW_SERIES, _MOST_SERIES = 16, 64


def described(setup: Setup, number: int) -> dict[str, object]:
    """The attributes of this input's tensors. No number depends on them."""
    field, x = setup.data.fields[0][number], setup.engine.structure.run.feed.x[number]
    found: dict[str, object] = {"layout": (layout := _layout(setup, number, x))}
    if layout == "series":
        first = channels_first(setup.engine.structure.run, x)
        count, columns = x.shape[1 if first else 2] if x.shape.rank > 2 else 1, field.columns or ()
        by_series = (
            np.reshape(columns, (count, -1)) if first else np.reshape(columns, (-1, count)).T
        )
        names = None if first or x.shape.rank < 3 else field.names
        found |= {"series_names": names or _stems(by_series.tolist()), "steps_last": first or None}
    return found | {"feature_names": field.columns or (field.names if x.shape.rank == 2 else None)}


def _layout(setup: Setup, number: int, x: tf.Tensor) -> str | None:
    run, ports = setup.engine.structure.run, setup.engine.signature.inputs
    after, sizes = graphs.downstream([x]), tuple(x.shape[1:])
    layers = [
        call.layer
        for calls in run.calls.values()
        for call in calls
        if any(given.op in after for given in graphs.tensors_in(call.args[:1]))
    ]
    if x.dtype == tf.string:
        return "text" if any(is_a(layer, "TextVectorization") for layer in layers) else None
    if ports[number].vocabulary or not sizes or sizes[0] == 1:
        return None
    named = x.op in mask_sources(run) or ports[number].name in MASK_NAMES
    if named and ports[1:] and len(sizes) == 1 and np.isin(setup.first().x[number], (0, 1)).all():
        return "mask"
    if (
        len(sizes) > 2
        or not is_float(x)
        or any(op.type in _OVER_PIXELS and _is_spatial(op) for op in after)
    ):
        return None
    over_steps = any(is_a(layer, *_OVER_STEPS.split()) for layer in layers)
    if len(sizes) == 1:
        return "series" if over_steps and sizes[0] > _FEW_SERIES else None
    sizes = sizes[::-1] if channels_first(run, x) else sizes
    is_square = sizes[0] == sizes[1]
    is_few = sizes[1] <= _FEW_SERIES and (over_steps or not is_square)
    return (
        "series" if is_few or (over_steps and not is_square and sizes[1] <= _MOST_SERIES) else None
    )


def _is_spatial(op: tf.Operation) -> bool:
    """TensorFlow runs a convolution over steps as one over a picture of height 1."""
    return 1 not in tuple(op.inputs[0].shape[1:3])


def _stems(columns: Sequence[Sequence[str]]) -> list[str] | None:
    """`temp` for the columns temp_0, temp_1 and so on, or for t0_temp, t1_temp."""
    stems = []
    for names in columns:
        parts = zip(*(re.split(r"[\W_]+", name) for name in names), strict=False)
        stems.append("_".join(part[0] for part in parts if len(set(part)) == 1).strip("_"))
    return stems if all(stems) and len(set(stems)) == len(stems) else None
