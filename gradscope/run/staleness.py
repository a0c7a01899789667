"""Moving statistics that are far from a batch's, so that `evaluate` and `fit` disagree."""

from contextlib import suppress
from dataclasses import dataclass, replace

import keras
import numpy as np
import tensorflow as tf

from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.data import Data
from gradscope.engine.engine import Engine
from gradscope.engine.graphs import Traced
from gradscope.engine.trace.objectives import Loss
from gradscope.models.dialect import is_a
from gradscope.models.failures import explained
from gradscope.models.forward import Call, Feed, Hooks, forward

ROWS, LEAST_ROWS = 32, 16
# In the batch's deviations. Without a loss to confirm it, only a wide gap is told.
_SUSPECT, _BLATANT = 1.0, 4.0
_WORSE, _LEAST_LOSS = 2.0, 0.25  # a classifier with a smaller loss is sound either way


@dataclass(frozen=True)
class Stale:
    layers: list[str]
    seen: str

    @property
    def warning(self) -> Message:
        return Message(
            "{} These results use the moving statistics. `gradscope doctor` tries new ones.",
            self.seen,
            code="stale",
        )


def stale_statistics(engine: Engine, data: Data) -> Stale | None:
    """Of the layers that have learnt some, and that `fit` runs on a batch's own."""
    layers = {
        name: layer
        for name, layer in engine.names.layers.items()
        if is_a(layer, "BatchNormalization") and layer.trainable and layer.built
        if np.any(layer.moving_mean.numpy())
    }
    if layers and len(data) >= LEAST_ROWS:
        with suppress(GradscopeError):  # the run itself says what is wrong with a model that fails
            rows = data.spread(ROWS)
            # Rows of one kind have statistics of their own, which a loss would tell from a fault.
            labels = data.truth.array.take(rows.index) if data.truth else np.zeros(1)
            if isinstance(engine.objective, Loss) or (labels != labels[0]).any():
                return _compared(engine, layers, engine.feed(rows))
    return None


def _compared(engine: Engine, layers: dict[str, keras.Layer], feed: Feed) -> Stale | None:
    of_loss = isinstance(engine.objective, Loss)
    gaps = _gaps(engine, layers, feed)
    far = [name for name, gap in gaps.items() if gap > (_SUSPECT if of_loss else _BLATANT)]
    if not far:
        return None
    network = engine.network
    fit = Engine(network.model, network.example, replace(network.settings, training=True))
    if not (far := [name for name in far if name in _gaps(fit, layers, feed, as_in_fit=True)]):
        return None
    seen = (
        f"The moving statistics of {listing(far, 3)} are far from those of {len(feed)} rows, "
        f"by up to {max(gaps[name] for name in far):.2g} deviations"
    )
    if not of_loss:
        return Stale(far, f"{seen}.")
    moving = np.asarray(engine.as_one_batch((), feed, as_rows=True).loss).item()
    own = np.asarray(fit.as_one_batch((), feed, penalty=False).loss).item()
    least = _LEAST_LOSS if any(output.classes for output in engine.signature.outputs) else 0
    if not 0 <= _WORSE * own < moving or moving < least:
        return None
    return Stale(
        far,
        f"{seen}: the loss is {own:.3g} with a batch's own, as in `fit`, and {moving:.3g} with the "
        "moving ones, as in `evaluate`.",
    )


def _gaps(
    engine: Engine, layers: dict[str, keras.Layer], feed: Feed, as_in_fit: bool = False
) -> dict[str, float]:
    """`as_in_fit` keeps only the layers that the model then calls in training mode."""
    hooks = Hooks(composites=engine.structure.hooks.composites, batch_statistics=as_in_fit)

    def trace(feed: Feed) -> dict[str, tf.Tensor]:
        with forward(engine.network, feed, hooks) as run:
            first = {name: run.calls[name][0] for name in layers if run.calls.get(name)}
        return {n: _gap(c) for n, c in first.items() if not as_in_fit or c.kwargs.get("training")}

    with explained("the model failed with the rows as one batch"), engine.structure.guarded():
        traced = Traced(trace, feed, rows=len(feed))
        engine.structure.protect(traced)
        return {name: float(np.median(gap)) for name, gap in traced.unoptimised(feed).items()}


def _gap(call: Call) -> tf.Tensor:
    """For each channel, how far the moving mean and deviation are from the batch's."""
    layer, x = call.layer, tf.cast(call.input, tf.float32)
    kept = np.ravel(layer.axis) % x.shape.rank
    real = tf.ones_like(x)
    if (mask := call.kwargs.get("mask")) is not None:
        real *= tf.cast(mask, x.dtype)[(..., *[None] * (x.shape.rank - mask.shape.rank))]
    own = tf.nn.weighted_moments(x, [n for n in range(x.shape.rank) if n not in kept], real)
    mean, variance, moving_mean, moving_variance = (
        tf.reshape(tf.cast(values, x.dtype), [-1])
        for values in (*own, layer.moving_mean, layer.moving_variance)
    )
    deviation, moving = tf.sqrt(variance + layer.epsilon), tf.sqrt(moving_variance + layer.epsilon)
    spread = tf.maximum(deviation / moving, moving / deviation) - 1
    return tf.maximum(tf.abs(mean - moving_mean) / deviation, spread)
