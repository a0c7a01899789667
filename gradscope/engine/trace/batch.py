"""What belongs to a batch and to no row: the weight penalty, and Keras's own batch loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import tensorflow as tf

from gradscope.engine.curvature.products import Direction, hessian_product
from gradscope.engine.graphs import Traced
from gradscope.engine.trace.backward import backward
from gradscope.engine.trace.objectives import Objective
from gradscope.models.forward import Feed, Forward, Hooks, forward
from gradscope.models.step import GradientTask


@dataclass(frozen=True)
class BatchGradients:
    loss: tf.Tensor | None = None
    gradients: dict[str, tf.Tensor] = field(default_factory=dict)
    indices: dict[str, tf.Tensor] = field(default_factory=dict)  # where those were IndexedSlices


def trace_penalty(
    objective: Objective, weights: Sequence[str], like: Feed, direction: Direction | None
) -> Traced[Feed, BatchGradients]:
    """The penalty's gradient from one row, for the weights that have one."""

    def trace(feed: Feed) -> BatchGradients:
        hooks = replace(objective.structure.hooks, with_penalty=True)
        with forward(objective.network, feed, hooks) as run:
            value = objective.as_one_batch(run)
        found = BatchGradients()
        for task in objective.tasks(run, value, weights) if run.penalties else ():
            # A model's own compute_loss may scale the penalty, or leave it out.
            pairs = zip(run.penalties, tf.gradients(task.loss, run.penalties), strict=True)
            if terms := [p * tf.stop_gradient(scale) for p, scale in pairs if scale is not None]:
                penalty = GradientTask(tf.add_n(terms), task.weights)
                _differentiate(
                    run, hessian_product(run, penalty, direction) if direction else penalty, found
                )
        return found

    traced = Traced(trace, like, rows=1)
    objective.structure.protect(traced)
    return traced


def trace_batch(
    objective: Objective, weights: Sequence[str], like: Feed, with_penalty: bool, statistics: bool
) -> Traced[Feed, BatchGradients]:
    """The loss and its gradients, as a training step would compute them."""
    hooks = Hooks(
        constant_terms=objective.structure.constant_terms,
        composites=objective.structure.hooks.composites,
        with_penalty=with_penalty,
        batch_statistics=statistics and objective.network.settings.training,
    )

    def trace(feed: Feed) -> BatchGradients:
        with forward(objective.network, feed, hooks) as run:
            value = objective.as_one_batch(run)
        found = BatchGradients(value)
        for task in objective.tasks(run, value, weights):
            _differentiate(run, task, found)
        return replace(
            found, gradients={n: found.gradients[n] for n in weights if n in found.gradients}
        )

    traced = Traced(trace, like, rows=like.index.shape[0])
    objective.structure.protect(traced)
    return traced


def _differentiate(run: Forward, task: GradientTask, found: BatchGradients) -> None:
    variables = [run.network.names.weights[name].variable for name in task.weights]
    gradients = backward(run, task.loss, variables, task.tape)
    for name, gradient in zip(task.weights, gradients, strict=True):
        if isinstance(gradient, tf.IndexedSlices):
            found.indices[name] = gradient.indices
        if gradient is not None:
            found.gradients[name] = tf.cast(tf.convert_to_tensor(gradient), run.network.dtype)
