"""The loss of a model that has learnt nothing, as a scale to judge losses by."""

import numpy as np
import tensorflow as tf

from gradscope.data import Batch
from gradscope.engine.trace.objectives import Loss
from gradscope.run.setup import Setup

_ROWS = 256
_BY_DISTANCE = ("huber", "log_cosh", "mean_absolute_error", "mean_squared_error")
LEARNT = 0.8  # of the chance loss: a model below it has learnt something


def chance_loss(setup: Setup, rows: Batch | None = None) -> float | None:
    """Of an even guess among the classes, or of the labels' mean. None for other losses."""
    objective, total = setup.engine.objective, 0.0
    if not (isinstance(objective, Loss) and objective.is_by_row):
        return None
    batch = rows or setup.data.spread(_ROWS)
    outputs = setup.engine.signature.outputs
    for loss, output, y, weight in zip(
        objective.losses, outputs, batch.y, batch.sample_weight, strict=True
    ):
        if not loss:
            continue
        if output.classes and loss.name.endswith("crossentropy"):
            one_hot = *y.shape[: len(output.shape)], output.classes
            shape = one_hot if loss.kind == "sparse" else y.shape
            guess = np.full(shape, 0.5 if loss.kind == "binary" else 1 / output.classes)
            guess *= not loss.argument("from_logits")
        elif loss.name in _BY_DISTANCE:
            with np.errstate(all="ignore"):
                guess = np.broadcast_to(y.mean(axis=0), y.shape)
        else:
            return None
        total += float(loss(tf.constant(y), tf.constant(guess, loss.dtype), weight))
    return total if 0 < total < np.inf else None
