"""What belongs to a batch and to no row: the weight penalty, and Keras's own batch loss."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradscope.engine.failures import explained
from gradscope.engine.forward import Taps, forward
from gradscope.engine.graphs import Tensors, Traced, handle_of
from gradscope.engine.objectives import Loss, Objective


def penalty_program(objective: Objective, weights: Sequence[str], like: Tensors) -> Traced | None:
    """("penalty", weight) from one row, for the weights that have one. None if none has."""
    if not isinstance(objective, Loss) or not objective.survey.has_penalty:
        return None

    def trace(feed: Tensors) -> Tensors:
        taps = Taps(constant_terms=objective.survey.constant_terms, with_penalty=True)
        with forward(objective.subject, feed, taps) as run:
            value = objective.as_one_batch(run)
        # A model's own compute_loss may scale the penalty, or leave it out.
        scales = tf.gradients(value, run.penalties) if run.penalties else []
        terms = [
            p * tf.stop_gradient(s)
            for p, s in zip(run.penalties, scales, strict=True)
            if s is not None
        ]
        return _gradients(objective, "penalty", terms, weights)

    with explained("the weight penalty cannot be computed"):
        return Traced(trace, like, rows=1)


def batch_program(
    objective: Objective, weights: Sequence[str], like: Tensors, with_penalty: bool
) -> Traced:
    """("batch", "loss") and ("aggregate", weight), as a training step would compute them.

    A gradient that TensorFlow gives as IndexedSlices also has ("indices", weight).
    """
    taps = Taps(
        constant_terms=objective.survey.constant_terms,
        with_penalty=with_penalty,
        batch_statistics=objective.subject.settings.training,
    )

    def trace(feed: Tensors) -> Tensors:
        with forward(objective.subject, feed, taps) as run:
            value = objective.as_one_batch(run)
        return {("batch", "loss"): value, **_gradients(objective, "aggregate", [value], weights)}

    return Traced(trace, like, rows=len(like["index",]))


def _gradients(objective: Objective, group: str, values: Any, weights: Sequence[str]) -> Tensors:
    subject = objective.subject
    handles = [handle_of(subject.names.weights[name].variable) for name in weights]
    gradients = tf.gradients(values, handles) if values and handles else []
    results: Tensors = {}
    for name, gradient in zip(weights, gradients, strict=False):
        if isinstance(gradient, tf.IndexedSlices):
            results["indices", name] = gradient.indices
        if gradient is not None:
            results[group, name] = tf.cast(tf.convert_to_tensor(gradient), subject.dtype)
    return results
