"""Curvature, as numbers whose gradient it is, so that the engine gives it like any other.

For a direction v, the gradient of ⟨∇ℓ, v⟩ is Hv. With z the outputs, J their Jacobian and Λ the
loss's Hessian in z, the gradient of ⟨z, ΛJv⟩ is the Gauss-Newton product JᵀΛJv, and that of
⟨z, √Λ e⟩ is a column of its square root. In both, the second factor is held fixed.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.endings import ending
from gradscope.engine.objectives import Loss, Objective
from gradscope.engine.second_order import twice_differentiable as twice_differentiable
from gradscope.engine.second_order import use_rules
from gradscope.models import dialect
from gradscope.models.forward import Forward
from gradscope.models.losses import OutputLoss
from gradscope.models.step import Descent

Direction = Mapping[str, tf.Variable]

MOST_COLUMNS = 16  # of √Λ that are each taken. Beyond that, one random mixture of them is.
_SOFTMAX = ("categorical_crossentropy", "sparse_categorical_crossentropy")
_DIAGONAL = ("binary_crossentropy", "huber", "log_cosh", "mean_squared_error", "poisson")


@dataclass(frozen=True)
class _Part:
    """A term of the loss, and the tensors in which it is convex. Λ is the sum of the parts'."""

    loss: tf.Tensor
    outputs: list[tf.Tensor]
    softmax: bool = False


def has_gauss_newton(objective: Objective) -> bool:
    """Otherwise the mean outer product of the examples' gradients stands in."""
    if not (isinstance(objective, Loss) and objective.is_by_row):
        return False
    for loss, found in zip(objective.losses, objective.structure.endings, strict=True):
        if loss and loss.name not in _DIAGONAL:
            from_scores = loss.argument("from_logits") or (found and found.activation == "softmax")
            if not (loss.name in _SOFTMAX and from_scores):
                return False
    run = objective.structure.run
    return len(_regularised(run)) == run.activities


def width(objective: Objective) -> float:
    """The side of a row's Λ."""
    run = objective.structure.run
    pairs = zip(objective.losses, run.outputs, strict=True)
    outputs = [z for loss, output in pairs if loss for z in _convex_in(loss, output)]
    return sum(z.shape.num_elements() or math.inf for z in [*outputs, *_regularised(run)])


def columns(objective: Objective) -> int:
    """How many columns of the square root a row has. One stands for a random mixture too."""
    count = width(objective) if has_gauss_newton(objective) else 1
    return int(count) if count <= MOST_COLUMNS else 1


def hessian_product(run: Forward, descent: Descent, direction: Direction) -> Descent:
    """It leaves the rules for a second derivative in force, for the caller to take that."""
    slope = _slope(run, descent, direction)
    use_rules(second=True)
    return slope


def gauss_newton_product(
    run: Forward, objective: Objective, descent: Descent, direction: Direction
) -> Descent:
    if not has_gauss_newton(objective):
        slope = _slope(run, descent, direction).loss
        with descent.tape._ensure_recording() if descent.tape else nullcontext():
            return replace(descent, loss=descent.loss * tf.stop_gradient(slope))
    parts = _parts(run, objective)
    outputs = [z for part in parts for z in part.outputs]
    # Jv is the gradient, at any u, of ⟨Jᵀu, v⟩.
    anys = [tf.identity(tf.zeros_like(z)) for z in outputs]
    pulled = _inner(outputs, anys, descent.loss.dtype)
    along = hessian_product(run, Descent(pulled, descent.weights), direction).loss
    pushed = iter(tf.gradients(along, anys, unconnected_gradients="zero"))
    use_rules(second=False)
    curved = [v for part in parts for v in _curved(part, [next(pushed) for _ in part.outputs])]
    return _pulling(outputs, curved, descent)


def root_column(run: Forward, objective: Objective, descent: Descent) -> Descent:
    """That which `run.feed.column` numbers. It rests on the model's predictions, not the labels."""
    if not has_gauss_newton(objective):
        return descent
    start, outputs, roots = 0, [], []
    for part in _parts(run, objective):
        # Λ is known but for a factor at each position, from weights, masks and means: measure that.
        trials = [
            tf.ones_like(z) * tf.cast(tf.range(z.shape[-1]) if part.softmax else 1, z.dtype)
            for z in part.outputs
        ]
        for z, trial, curved in zip(part.outputs, trials, _curved(part, trials), strict=True):
            if columns(objective) > 1:
                size = z.shape.num_elements()
                chosen = tf.one_hot(tf.subtract(run.feed.column, start), size, dtype=z.dtype)
                e, start = tf.reshape(chosen, z.shape), start + size
            else:
                drawn = tf.random.stateless_uniform(tf.shape(z), run.seed())
                e = tf.cast(2 * tf.floor(2 * drawn) - 1, z.dtype)
            if part.softmax:
                p = tf.nn.softmax(z)
                plain = p * (trial - _summed(p * trial))
                curved = tf.math.divide_no_nan(_summed(tf.abs(curved)), _summed(tf.abs(plain)))
                e = tf.sqrt(p) * e - p * _summed(tf.sqrt(p) * e)
            outputs.append(z)
            roots.append(tf.sqrt(tf.maximum(curved, 0)) * e)
    return _pulling(outputs, roots, descent)


def balanced(run: Forward, objective: Objective, descent: Descent) -> Descent:
    """The loss, with a gradient at a softmax's logits that sums to zero, as it does on paper.

    For a confident row, p - 1 is rounded as coarsely as the other classes' p are large. That
    spoils the direction of its tiny gradient, which the inverse of the curvature then magnifies.
    """
    logits, mends = [], []
    for part in _parts(run, objective) if has_gauss_newton(objective) else []:
        for z, slope in zip(part.outputs, _slopes(part), strict=True):
            if part.softmax and z.dtype == tf.float32:
                error = _summed(slope)
                mend = tf.where(tf.abs(error) < 1e-5, -error, 0.0)
                logits.append(z)
                mends.append(tf.one_hot(tf.argmax(z, -1), z.shape[-1]) * mend)
    if not logits:
        return descent
    return replace(descent, loss=descent.loss + _pulling(logits, mends, descent).loss)


def _slope(run: Forward, descent: Descent, direction: Direction) -> Descent:
    """⟨∇ℓ, v⟩, for the weights that have a gradient. Training holds the others fixed."""
    use_rules(second=False)
    handles = _handles(run, descent.weights)
    sources = [run.network.names.weights[name].variable for name in descent.weights]
    found = (
        descent.tape.gradient(descent.loss, sources)
        if descent.tape
        else tf.gradients(descent.loss, handles)
    )
    pairs = zip(descent.weights, found, strict=True)
    along = {name: _along(g, direction[name]) for name, g in pairs if g is not None}
    return Descent(tf.add_n(list(along.values())) if along else descent.loss, tuple(along))


def _parts(run: Forward, objective: Objective) -> list[_Part]:
    """Each output's loss by itself, since outputs may share logits or feed one another."""
    parts = [
        _Part(objective.of_output(run, n), _convex_in(loss, run.outputs[n]), loss.name in _SOFTMAX)
        for n, loss in enumerate(objective.losses)
        if loss
    ]
    return [*parts, _Part(tf.add_n(run.terms), _regularised(run))] if run.activities else parts


def _convex_in(loss: OutputLoss, output: tf.Tensor) -> list[tf.Tensor]:
    if not loss.name.endswith("crossentropy"):
        return [output]
    if (logits := dialect.logits_of(output)) is not None:  # which Keras reads in its place
        return [logits]
    return found.sources if (found := ending(output)) else [output]


def _regularised(run: Forward) -> list[tf.Tensor]:
    """The outputs under one of Keras's own activity regularisers, whose Hessians are diagonal."""
    library = dialect.keras_of(run.network.model).regularizers
    found = [
        output
        for calls in run.calls.values()
        for call in calls
        if type(call.layer.activity_regularizer) in (library.L1, library.L2, library.L1L2)
        for output in filter(dialect.is_float, call.outputs)
    ]
    return list({id(output): output for output in found}.values())


def _slopes(part: _Part) -> list[tf.Tensor]:
    outputs = part.outputs
    found = tf.gradients(part.loss, outputs, stop_gradients=outputs, unconnected_gradients="zero")
    return [tf.convert_to_tensor(slope) for slope in found]


def _curved(part: _Part, vectors: list[tf.Tensor]) -> list[tf.Tensor]:
    """The part's Λ times the vectors."""
    outputs, slopes = part.outputs, _slopes(part)
    return list(
        tf.gradients(slopes, outputs, vectors, stop_gradients=outputs, unconnected_gradients="zero")
    )


def _pulling(
    outputs: Sequence[tf.Tensor], vectors: Sequence[tf.Tensor], descent: Descent
) -> Descent:
    fixed = [tf.stop_gradient(vector) for vector in vectors]
    return Descent(_inner(outputs, fixed, descent.loss.dtype), descent.weights)


def _inner(a: Sequence[tf.Tensor], b: Sequence[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    return tf.add_n([tf.cast(tf.reduce_sum(x * y), dtype) for x, y in zip(a, b, strict=True)])


def _along(gradient: tf.Tensor | tf.IndexedSlices, v: tf.Variable) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        gradient, v = gradient.values, tf.gather(v, gradient.indices)
    return tf.reduce_sum(tf.cast(gradient, v.dtype) * v)


def _handles(run: Forward, names: Sequence[str]) -> list[tf.Tensor]:
    return [graphs.handle_of(run.network.names.weights[name].variable) for name in names]


def _summed(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, axis=-1, keepdims=True)
