"""Curvature, as numbers whose gradient it is, so that the engine gives it like any other.

For a direction v, the gradient of ⟨∇ℓ, v⟩ is Hv. With z the outputs, J their Jacobian and Λ the
loss's Hessian in z, the gradient of ⟨z, ΛJv⟩ is the Gauss-Newton product JᵀΛJv, and that of
⟨z, √Λ e⟩ is a column of its square root. In both, the second factor is held fixed.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.endings import ending
from gradscope.engine.objectives import Loss, Objective
from gradscope.errors import GradscopeError
from gradscope.models.forward import Forward
from gradscope.models.step import Descent

Direction = Mapping[str, tf.Variable]

MOST_COLUMNS = 16  # of √Λ that are each taken. Beyond that, one random mixture of them is.
_SOFTMAX = ("categorical_crossentropy", "sparse_categorical_crossentropy")
_DIAGONAL = ("binary_crossentropy", "huber", "log_cosh", "mean_squared_error", "poisson")


def has_gauss_newton(objective: Objective) -> bool:
    """Otherwise the mean outer product of the examples' gradients stands in."""
    if not (isinstance(objective, Loss) and objective.is_by_row):
        return False
    for loss, found in zip(objective.losses, objective.structure.endings, strict=True):
        if loss and loss.name not in _DIAGONAL:
            from_scores = loss.argument("from_logits") or (found and found.activation == "softmax")
            if not (loss.name in _SOFTMAX and from_scores):
                return False
    return True


def columns(objective: Objective) -> int:
    """How many columns of the square root a row has. One stands for a random mixture too."""
    pairs = zip(objective.losses, objective.structure.run.outputs, strict=True)
    count = sum(output.shape.num_elements() or math.inf for loss, output in pairs if loss)
    return int(count) if has_gauss_newton(objective) and count <= MOST_COLUMNS else 1


def hessian_product(run: Forward, descent: Descent, direction: Direction) -> Descent:
    handles = _handles(run, descent.weights)
    sources = [run.network.names.weights[name].variable for name in descent.weights]
    found = (
        descent.tape.gradient(descent.loss, sources)
        if descent.tape
        else tf.gradients(descent.loss, handles)
    )
    along = [
        _along(g, direction[n])
        for n, g in zip(descent.weights, found, strict=True)
        if g is not None
    ]
    return Descent(tf.add_n(along) if along else descent.loss, descent.weights)


def gauss_newton_product(
    run: Forward, objective: Objective, descent: Descent, direction: Direction
) -> Descent:
    if not has_gauss_newton(objective):
        slope = hessian_product(run, descent, direction).loss
        with descent.tape._ensure_recording() if descent.tape else nullcontext():
            return replace(descent, loss=descent.loss * tf.stop_gradient(slope))
    outputs = [z for z, _ in _outputs(run, objective, descent.loss)]
    # Jv is the gradient, at any u, of ⟨Jᵀu, v⟩.
    anys = [tf.identity(tf.zeros_like(z)) for z in outputs]
    pulled = tf.add_n([tf.reduce_sum(z * u) for z, u in zip(outputs, anys, strict=True)])
    along = hessian_product(run, Descent(pulled, descent.weights), direction).loss
    pushed = tf.gradients(along, anys, unconnected_gradients="zero")
    return _pulling(outputs, _curved(descent.loss, outputs, pushed), descent)


def root_column(run: Forward, objective: Objective, descent: Descent) -> Descent:
    """That which `run.feed.column` numbers. It rests on the model's predictions, not the labels."""
    if not has_gauss_newton(objective):
        return descent
    outputs, softmaxes = zip(*_outputs(run, objective, descent.loss), strict=True)
    # Λ is known but for a factor at each position, from weights, masks and means: measure that.
    trials = [
        tf.ones_like(z) * tf.cast(tf.range(z.shape[-1]) if s else 1, z.dtype)
        for z, s in zip(outputs, softmaxes, strict=True)
    ]
    measured, start, roots = _curved(descent.loss, outputs, trials), 0, []
    for z, softmax, trial, curved in zip(outputs, softmaxes, trials, measured, strict=True):
        if columns(objective) > 1:
            size = z.shape.num_elements()
            chosen = tf.one_hot(tf.subtract(run.feed.column, start), size, dtype=z.dtype)
            e, start = tf.reshape(chosen, z.shape), start + size
        else:
            e = tf.cast(
                2 * tf.floor(2 * tf.random.stateless_uniform(tf.shape(z), run.seed())) - 1, z.dtype
            )
        if softmax:
            p = tf.nn.softmax(z)
            plain = p * (trial - _summed(p * trial))
            curved = tf.math.divide_no_nan(_summed(tf.abs(curved)), _summed(tf.abs(plain)))
            e = tf.sqrt(p) * e - p * _summed(tf.sqrt(p) * e)
        roots.append(tf.sqrt(tf.maximum(curved, 0)) * e)
    return _pulling(outputs, roots, descent)


def balanced(run: Forward, objective: Objective, descent: Descent) -> Descent:
    """The loss, with a gradient at a softmax's logits that sums to zero, as it does on paper.

    For a confident row, p - 1 is rounded as coarsely as the other classes' p are large. That
    spoils the direction of its tiny gradient, which the inverse of the curvature then magnifies.
    """
    found = _outputs(run, objective, descent.loss) if has_gauss_newton(objective) else []
    if not (logits := [z for z, softmax in found if softmax and z.dtype == tf.float32]):
        return descent
    errors = map(_summed, tf.gradients(descent.loss, logits, stop_gradients=logits))
    mends = [
        tf.one_hot(tf.argmax(z, -1), z.shape[-1]) * tf.where(tf.abs(error) < 1e-5, -error, 0.0)
        for z, error in zip(logits, errors, strict=True)
    ]
    return replace(descent, loss=descent.loss + _pulling(logits, mends, descent).loss)


@contextmanager
def twice_differentiable() -> Iterator[None]:
    try:
        yield
    except LookupError as error:
        if not (found := re.search(r"op type: (\w+)", str(error))):
            raise
        raise GradscopeError(
            f"TensorFlow has no derivative of the operation {found[1]}, which the model's gradient "
            "passes through, so there is no curvature.\nChoose --weights that come after it."
        ) from error


def _outputs(run: Forward, objective: Objective, loss: tf.Tensor) -> list[tuple[tf.Tensor, bool]]:
    """The tensors in which the loss is convex, each with whether it takes a softmax of them."""
    found, read = [], graphs.upstream([loss])
    for own, output in zip(objective.losses, run.outputs, strict=True):
        if own:
            end = ending(output) if own.name.endswith("crossentropy") else None
            found += [
                (z, own.name in _SOFTMAX)
                for z in (end.sources if end else [output])
                if z.op in read
            ]
    return found


def _curved(
    loss: tf.Tensor, outputs: Sequence[tf.Tensor], vectors: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Λ times the vectors. One output may feed another, and each counts only for its own loss."""
    outputs = list(outputs)
    slopes = tf.gradients(loss, outputs, stop_gradients=outputs)
    return list(
        tf.gradients(
            slopes, outputs, list(vectors), stop_gradients=outputs, unconnected_gradients="zero"
        )
    )


def _pulling(
    outputs: Sequence[tf.Tensor], vectors: Sequence[tf.Tensor], descent: Descent
) -> Descent:
    pairs = zip(outputs, vectors, strict=True)
    sums = [tf.cast(tf.reduce_sum(z * tf.stop_gradient(v)), descent.loss.dtype) for z, v in pairs]
    return Descent(tf.add_n(sums), descent.weights)


def _along(gradient: tf.Tensor | tf.IndexedSlices, v: tf.Variable) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        gradient, v = gradient.values, tf.gather(v, gradient.indices)
    return tf.reduce_sum(tf.cast(gradient, v.dtype) * v)


def _handles(run: Forward, names: Sequence[str]) -> list[tf.Tensor]:
    return [graphs.handle_of(run.network.names.weights[name].variable) for name in names]


def _summed(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, axis=-1, keepdims=True)
