"""One row followed through every operation, to see where a NaN or a zero begins.

It is traced only once a fault has been seen, and run on a few rows.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gradscope.analysis.doctor.anatomy import Anatomy
from gradscope.engine import graphs
from gradscope.engine.graphs import Traced
from gradscope.engine.program import Program
from gradscope.engine.trace.backward import backward
from gradscope.models.dialect import is_float
from gradscope.models.failures import explained
from gradscope.models.forward import Feed, forward

# These hand a gradient on as it is, so another reader of the same tensor is the better suspect.
_HARMLESS = {"AddV2", "AddN", "Sub", "BiasAdd", "Identity", "Reshape", "ConcatV2", "Mean", "Sum"}


class OperationTrace:
    def __init__(self, program: Program, like: Feed) -> None:
        self._objective, self._weights = program.objective, program.request.weights
        self.signature = program.objective.signature()
        with explained("the gradient cannot be computed"):
            self._traced = Traced(self._trace, like, rows=1)
            self._objective.structure.protect(self._traced)

    def __call__(self, feed: Feed) -> "Case":
        with explained("the model failed on this data"), self._objective.structure.guarded():
            peaks = np.maximum(self._traced(feed), 0).tolist()
        values = dict(zip(map(id, self._valued), peaks, strict=False))
        return Case(
            self, values, dict(zip(map(id, self._graded), peaks[len(values) :], strict=True))
        )

    def _trace(self, feed: Feed) -> tf.Tensor:
        objective, network = self._objective, self._objective.network
        hooks = replace(objective.structure.hooks, loop=None, tokenise=None)
        with forward(network, feed, hooks) as run:
            self.anatomy = Anatomy(run)
            self.loss = tf.add_n(list(objective.values(run).values()))
        weights = network.names.weights
        self.handles = {name: graphs.handle_of(w.variable) for name, w in weights.items()}
        live = graphs.upstream([self.loss])
        self.order = {op: n for n, op in enumerate(run.graph.get_operations()) if op in live}
        tensors = [tensor for op in self.order for tensor in op.outputs]
        self._valued = [t for t in tensors if is_float(t) or t.dtype == tf.bool]
        handles = [self.handles[name] for name in self._weights]
        training = graphs.downstream(handles)
        sources = handles + [t for t in tensors if is_float(t) and t.op in training]
        gradients = backward(run, self.loss, sources)
        self._graded = [t for t, g in zip(sources, gradients, strict=True) if g is not None]
        measured = self._valued + [g for g in gradients if g is not None]
        return tf.stack([_peak(tensor) for tensor in measured])


class Case:
    """The largest magnitude of each tensor, and of its gradient, for one row."""

    def __init__(
        self, operations: OperationTrace, values: dict[int, float], gradients: dict[int, float]
    ):
        self._operations, self._values, self._gradients = operations, values, gradients
        self.anatomy, self.loss = operations.anatomy, operations.loss
        self.signature = operations.signature

    def value(self, tensor: tf.Tensor) -> float | None:
        return self._values.get(id(tensor))

    def is_bad(self, tensor: tf.Tensor) -> bool:
        return not np.isfinite(self.value(tensor) or 0)

    def weight_read_by(self, op: tf.Operation) -> str | None:
        if op.type not in ("ReadVariableOp", "ResourceGather"):
            return None
        return next(
            (n for n, handle in self._operations.handles.items() if handle is op.inputs[0]), None
        )

    def first_bad(self, tensor: tf.Tensor) -> Any:
        """The earliest operation in the unbroken chain of non-finite values that ends here."""
        chain = _spread([tensor], lambda t: t.op.inputs, lambda t: self.is_bad(t) or _is_list(t))
        return min((t.op for t in chain if self.is_bad(t)), key=self._operations.order.__getitem__)

    def culprit(self, weights: Iterable[str], ill: Callable[[float], bool]) -> tuple[Any, Any]:
        """The operation at which these weights' gradient turns ill, and its input that suffers.

        Both are None if the gradient is sound.
        """
        order = self._operations.order

        def is_ill(tensor: tf.Tensor) -> bool:
            return id(tensor) in self._gradients and ill(self._gradients[id(tensor)])

        def results(tensor: tf.Tensor) -> list[Any]:
            return [t for op in tensor.consumers() if op in order for t in op.outputs]

        starts = filter(is_ill, (self._operations.handles[name] for name in weights))
        chain = _spread(starts, results, lambda t: is_ill(t) or _is_list(t))
        # A weight is captured when first read, so its place in the graph is right too.
        for tensor in sorted(chain, key=lambda t: order[t.op], reverse=True):
            users = [t.op for t in results(tensor) if id(t) in self._gradients and not is_ill(t)]
            if users:
                return min(users, key=lambda op: (op.type in _HARMLESS, order[op])), tensor
        return None, None


def _spread(
    starts: Iterable[Any], neighbours: Callable[[Any], Any], passes: Callable[[Any], bool]
) -> list[Any]:
    found = list(starts)
    seen = set(map(id, found))
    for tensor in found:
        for other in neighbours(tensor):
            if id(other) not in seen and passes(other):
                seen.add(id(other))
                found.append(other)
    return found


def _is_list(tensor: tf.Tensor) -> bool:
    """The sequences that enter and leave a recurrent layer's loop cannot be measured."""
    return bool(tensor.dtype == tf.variant)


def _peak(tensor: tf.Tensor) -> Any:
    values = tensor.values if isinstance(tensor, tf.IndexedSlices) else tensor
    values = values if values.dtype.is_floating else tf.cast(values, tf.float32)
    return tf.cast(tf.reduce_max(tf.abs(values)), tf.float64)
