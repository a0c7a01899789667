"""A row's loss in parts, each with its Hessian Λ in the outputs that it reads, and Λ's root."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import tensorflow as tf

from gradscope.base.errors import GradscopeError
from gradscope.engine import graphs
from gradscope.engine.curvature.second_order import use_rules
from gradscope.engine.trace.endings import ending
from gradscope.engine.trace.objectives import Loss, Objective
from gradscope.models import dialect
from gradscope.models.forward import Forward
from gradscope.models.losses import OutputLoss

_SOFTMAX = ("categorical_crossentropy", "sparse_categorical_crossentropy")
_DIAGONAL = ("binary_crossentropy", "huber", "log_cosh", "mean_squared_error", "poisson")
_MOST_STEPS = 16  # of Lanczos's method


@dataclass(frozen=True)
class Part:
    loss: tf.Tensor
    outputs: list[tf.Tensor]
    form: Literal["softmax", "diagonal", "any"]  # of Λ

    def slopes(self) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(slope) for slope in self._at_outputs([self.loss])]

    def curved(self, vectors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Λ times the vectors."""
        slopes = self.slopes()
        use_rules(second=self.form != "diagonal")
        try:
            return [tf.convert_to_tensor(v) for v in self._at_outputs(slopes, vectors)]
        finally:
            use_rules(second=False)

    def rooted(self, vectors: list[tf.Tensor]) -> list[tf.Tensor]:
        """A square root of Λ times the vectors. A direction that curves down counts as flat."""
        if self.form == "any":
            return self._by_lanczos(vectors)
        # Λ is known but for a factor at each position, from weights, masks and means: measure that.
        if self.form == "diagonal":
            factors = self.curved([tf.ones_like(z) for z in self.outputs])
            return [tf.sqrt(tf.maximum(f, 0)) * e for f, e in zip(factors, vectors, strict=True)]
        # A trial is zero at the likeliest class, so that a confident row loses no digits.
        trials = [
            tf.cast(tf.range(z.shape[-1]) - tf.argmax(z, -1, tf.int32)[..., None], z.dtype)
            for z in self.outputs
        ]
        found = []
        for z, trial, seen, e in zip(
            self.outputs, trials, self.curved(trials), vectors, strict=True
        ):
            p = tf.nn.softmax(z)
            plain = p * (trial - summed(p * trial))
            factor = tf.math.divide_no_nan(summed(tf.abs(seen)), summed(tf.abs(plain)))
            found.append(tf.sqrt(factor) * (tf.sqrt(p) * e - p * summed(tf.sqrt(p) * e)))
        return found

    def _by_lanczos(self, vectors: list[tf.Tensor]) -> list[tf.Tensor]:
        """The root within the span of e, Λe, Λ²e and so on, which for few outputs is exact."""

        def joined(parts: list[tf.Tensor]) -> tf.Tensor:
            return tf.concat([tf.cast(tf.reshape(v, (1, -1)), tf.float64) for v in parts], 1)

        def parted(row: tf.Tensor) -> list[tf.Tensor]:
            found, start = [], 0
            for z in self.outputs:
                stop = start + (z.shape.num_elements() or tf.size(z))
                found.append(tf.cast(tf.reshape(row[:, start:stop], tf.shape(z)), z.dtype))
                start = stop
            return found

        e = joined(vectors)
        basis, products = [tf.math.divide_no_nan(e, tf.norm(e))], list[tf.Tensor]()
        while len(products) < min(size([self]), _MOST_STEPS):
            products.append(rest := joined(self.curved(parted(basis[-1]))))
            span = tf.concat(basis, 0)
            for _ in range(2):  # once leaves rounding that is not orthogonal
                rest -= tf.matmul(rest, span, transpose_b=True) @ span
            is_new = tf.cast((length := tf.norm(rest)) > 1e-7 * tf.norm(products[-1]), tf.float64)
            basis.append(tf.math.divide_no_nan(rest, is_new * length))
        small = tf.matmul(span, tf.concat(products, 0), transpose_b=True)
        values, axes = tf.linalg.eigh(
            tf.where(tf.math.is_finite(small), small, tf.zeros_like(small))
        )
        root = tf.matmul(axes[:1] * tf.sqrt(tf.maximum(values, 0)), axes, transpose_b=True)
        return parted(tf.norm(e) * root @ span + 0 * tf.reduce_sum(small))  # which keeps a NaN

    def _at_outputs(
        self, values: list[tf.Tensor], seeds: list[tf.Tensor] | None = None
    ) -> list[tf.Tensor]:
        options = {"stop_gradients": self.outputs, "unconnected_gradients": "zero"}
        return list(tf.gradients(values, self.outputs, seeds, **options))


def parts_of(run: Forward, objective: Objective) -> list[Part]:
    """Each output's loss by itself, since outputs may share logits or feed one another.

    There are none where the loss reads more than the outputs, or has no Hessian in them but zero.
    """
    if not isinstance(objective, Loss) or objective.own or objective.structure.has_own_terms:
        return []
    parts = [
        _of_output(loss, run.outputs[n], objective.of_output(run, n))
        for n, loss in enumerate(objective.losses)
        if loss
    ]
    activities = [_of_activities(run)] if run.activities else []
    if activities and len(activities[0].outputs) != run.activities:
        return []
    try:
        parts, activities = (list(filter(_bends, some)) for some in (parts, activities))
    except GradscopeError:
        return []
    return parts + activities if parts or not any(objective.losses) else []


def size(parts: Sequence[Part]) -> float:
    """The side of their Λ."""
    return sum(z.shape.num_elements() or math.inf for part in parts for z in part.outputs)


def summed(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, axis=-1, keepdims=True)


def _of_output(loss: OutputLoss, output: tf.Tensor, value: tf.Tensor) -> Part:
    """A loss that takes the logarithm of probabilities is a function of their logits."""
    name, found = loss.name if loss.kind != "other" else "", ending(output)
    own = dialect.logits_of(output)  # which Keras reads in the output's place
    logits = [own] if own is not None else found.sources if found else [output]
    activation = found.activation if found else None
    if name in _SOFTMAX and (loss.argument("from_logits") or activation == "softmax"):
        return Part(value, logits, "softmax")
    if name == "binary_crossentropy":
        return Part(value, logits, "any" if activation == "softmax" else "diagonal")
    if name in _DIAGONAL:
        return Part(value, [output], "diagonal")
    read = graphs.upstream([value], without={output.op}) & graphs.downstream(logits)
    kinds = {op.type for op in read}
    for op in (op for op in read if op.type in graphs.CALLS):
        kinds |= {node.op for node in graphs.nodes(graphs.called(op))}
    in_logits = kinds & {"Log", "Xlogy"} or any(z.op in read for z in logits)
    return Part(value, logits if in_logits else [output], "any")


def _of_activities(run: Forward) -> Part:
    library = dialect.keras_of(run.network.model).regularizers
    calls = [c for calls in run.calls.values() for c in calls if c.layer.activity_regularizer]
    outputs = {id(z): z for call in calls for z in filter(dialect.is_float, call.outputs)}
    kinds = {type(call.layer.activity_regularizer) for call in calls}
    is_plain = kinds <= {library.L1, library.L2, library.L1L2}
    return Part(tf.add_n(run.terms), list(outputs.values()), "diagonal" if is_plain else "any")


def _bends(part: Part) -> bool:
    """Absolute error and the hinge are straight in pieces."""
    if part.form != "any":
        return True
    trials = [tf.identity(tf.ones_like(z)) for z in part.outputs]
    curved = part.curved(trials)
    return any(graphs.has_gradient_path(trial, curved) for trial in trials)
