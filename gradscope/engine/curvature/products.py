"""Curvature, as numbers whose gradient it is, so that the engine gives it like any other.

For a direction v, the gradient of ⟨∇ℓ, v⟩ is Hv. With z the outputs, J their Jacobian and Λ the
loss's Hessian in z, the gradient of ⟨z, ΛJv⟩ is the Gauss-Newton product JᵀΛJv, and that of
⟨z, √Λ e⟩ is a column of its square root. In both, the second factor is held fixed.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from weakref import WeakKeyDictionary

import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.curvature.parts import parts_of, size, summed
from gradscope.engine.curvature.second_order import twice_differentiable as twice_differentiable
from gradscope.engine.curvature.second_order import use_rules
from gradscope.engine.trace.objectives import Objective
from gradscope.models.failures import explained
from gradscope.models.forward import Feed, Forward, forward
from gradscope.models.step import GradientTask

Direction = Mapping[str, tf.Variable]

MOST_COLUMNS = 16  # of √Λ that are each taken. Beyond that, one random mixture of them is.
_widths = WeakKeyDictionary[Objective, dict[str, float]]()  # by the shapes of a row


def width(objective: Objective, like: Feed) -> float:
    """The side of a row's Λ. With none, the outer product of the row's gradient stands in."""

    def measure(feed: Feed) -> tuple[float]:
        with forward(objective.network, feed, objective.structure.hooks) as run:
            objective.values(run)
        with twice_differentiable():
            return (size(parts_of(run, objective)),)

    known = _widths.setdefault(objective, {})
    if (key := repr([t.shape[1:] for t in graphs.tensors_in(like)])) not in known:
        with explained("the gradient cannot be computed"):
            [known[key]] = graphs.Traced(measure, like, rows=1).outputs
    return known[key]


def columns(side: float) -> int:
    """How many columns of the square root a row has. One stands for a random mixture too."""
    return int(side) if 0 < side <= MOST_COLUMNS else 1


def hessian_product(run: Forward, task: GradientTask, direction: Direction) -> GradientTask:
    """It leaves the rules for a second derivative in force, for the caller to take that."""
    slope = _slope(run, task, direction)
    use_rules(second=True)
    return slope


def gauss_newton_product(
    run: Forward, objective: Objective, task: GradientTask, direction: Direction
) -> GradientTask:
    if not (parts := parts_of(run, objective)):
        slope = _slope(run, task, direction).loss
        with task.tape._ensure_recording() if task.tape else nullcontext():
            return replace(task, loss=task.loss * tf.stop_gradient(slope))
    outputs = [z for part in parts for z in part.outputs]
    # Jv is the gradient, at any u, of ⟨Jᵀu, v⟩.
    anys = [tf.identity(tf.zeros_like(z)) for z in outputs]
    pulled = _inner(outputs, anys, task.loss.dtype)
    along = hessian_product(run, GradientTask(pulled, task.weights), direction).loss
    pushed = iter(tf.gradients(along, anys, unconnected_gradients="zero"))
    use_rules(second=False)
    curved = [v for part in parts for v in part.curved([next(pushed) for _ in part.outputs])]
    return _pulling(outputs, curved, task)


def root_column(run: Forward, objective: Objective, task: GradientTask) -> GradientTask:
    """That which `run.feed.column` numbers."""
    if not (parts := parts_of(run, objective)):
        return task
    start, outputs, roots = 0, [], []
    for part in parts:
        vectors = []
        for z in part.outputs:
            if columns(size(parts)) > 1:
                count = z.shape.num_elements()
                chosen = tf.one_hot(tf.subtract(run.feed.column, start), count, dtype=z.dtype)
                vectors.append(tf.reshape(chosen, z.shape))
                start += count
            else:
                drawn = tf.random.stateless_uniform(tf.shape(z), run.seed())
                vectors.append(tf.cast(2 * tf.floor(2 * drawn) - 1, z.dtype))
        outputs += part.outputs
        roots += part.rooted(vectors)
    return _pulling(outputs, roots, task)


def balanced(run: Forward, objective: Objective, task: GradientTask) -> GradientTask:
    """The loss, with a gradient at a softmax's logits that sums to zero, as it does on paper.

    For a confident row, p - 1 is rounded as coarsely as the other classes' p are large. That
    spoils the direction of its tiny gradient, which the inverse of the curvature then magnifies.
    """
    logits, mends = [], []
    for part in parts_of(run, objective):
        for z, slope in zip(part.outputs, part.slopes(), strict=True):
            if part.form == "softmax" and z.dtype == tf.float32:
                error = summed(slope)
                mend = tf.where(tf.abs(error) < 1e-5, -error, 0.0)
                logits.append(z)
                mends.append(tf.one_hot(tf.argmax(z, -1), z.shape[-1]) * mend)
    if not logits:
        return task
    return replace(task, loss=task.loss + _pulling(logits, mends, task).loss)


def _slope(run: Forward, task: GradientTask, direction: Direction) -> GradientTask:
    """⟨∇ℓ, v⟩, for the weights that have a gradient. Training holds the others fixed."""
    use_rules(second=False)
    handles = _handles(run, task.weights)
    sources = [run.network.names.weights[name].variable for name in task.weights]
    found = (
        task.tape.gradient(task.loss, sources) if task.tape else tf.gradients(task.loss, handles)
    )
    pairs = zip(task.weights, found, strict=True)
    along = {name: _along(g, direction[name]) for name, g in pairs if g is not None}
    return GradientTask(tf.add_n(list(along.values())) if along else task.loss, tuple(along))


def _pulling(
    outputs: Sequence[tf.Tensor], vectors: Sequence[tf.Tensor], task: GradientTask
) -> GradientTask:
    fixed = [tf.stop_gradient(vector) for vector in vectors]
    return GradientTask(_inner(outputs, fixed, task.loss.dtype), task.weights)


def _inner(a: Sequence[tf.Tensor], b: Sequence[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    return tf.add_n([tf.cast(tf.reduce_sum(x * y), dtype) for x, y in zip(a, b, strict=True)])


def _along(gradient: tf.Tensor | tf.IndexedSlices, v: tf.Variable) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        gradient, v = gradient.values, tf.gather(v, gradient.indices)
    return tf.reduce_sum(tf.cast(gradient, v.dtype) * v)


def _handles(run: Forward, names: Sequence[str]) -> list[tf.Tensor]:
    return [graphs.handle_of(run.network.names.weights[name].variable) for name in names]
