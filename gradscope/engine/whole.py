"""What belongs to a batch and to no row: the weight penalty, and Keras's own batch loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import tensorflow as tf

from gradscope.engine.graphs import Traced, handle_of
from gradscope.engine.objectives import Objective
from gradscope.models.forward import Feed, Hooks, forward
from gradscope.models.network import Network


@dataclass(frozen=True)
class Whole:
    loss: tf.Tensor | None = None
    gradients: dict[str, tf.Tensor] = field(default_factory=dict)
    indices: dict[str, tf.Tensor] = field(default_factory=dict)  # where those were IndexedSlices


def trace_penalty(objective: Objective, weights: Sequence[str], like: Feed) -> Traced[Feed, Whole]:
    """The penalty's gradient from one row, for the weights that have one."""

    def trace(feed: Feed) -> Whole:
        hooks = replace(objective.structure.hooks, with_penalty=True)
        with forward(objective.network, feed, hooks) as run:
            value = objective.as_one_batch(run)
        # A model's own compute_loss may scale the penalty, or leave it out.
        scales = tf.gradients(value, run.penalties) if run.penalties else []
        pairs = zip(run.penalties, scales, strict=True)
        terms = [p * tf.stop_gradient(scale) for p, scale in pairs if scale is not None]
        return _differentiated(objective.network, terms, weights, Whole())

    return Traced(trace, like, rows=1)


def trace_batch(
    objective: Objective, weights: Sequence[str], like: Feed, with_penalty: bool
) -> Traced[Feed, Whole]:
    """The loss and its gradients, as a training step would compute them."""
    hooks = Hooks(
        constant_terms=objective.structure.constant_terms,
        with_penalty=with_penalty,
        batch_statistics=objective.network.settings.training,
    )

    def trace(feed: Feed) -> Whole:
        with forward(objective.network, feed, hooks) as run:
            value = objective.as_one_batch(run)
        return _differentiated(objective.network, [value], weights, Whole(value))

    return Traced(trace, like, rows=like.index.shape[0])


def _differentiated(
    network: Network, values: list[tf.Tensor], weights: Sequence[str], whole: Whole
) -> Whole:
    handles = [handle_of(network.names.weights[name].variable) for name in weights]
    gradients = tf.gradients(values, handles) if values and handles else []
    for name, gradient in zip(weights, gradients, strict=False):
        if isinstance(gradient, tf.IndexedSlices):
            whole.indices[name] = gradient.indices
        if gradient is not None:
            whole.gradients[name] = tf.cast(tf.convert_to_tensor(gradient), network.dtype)
    return whole
