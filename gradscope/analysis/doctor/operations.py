"""A row or a training step followed through every operation, to see where a NaN or a zero begins.

It is traced only once a fault has been seen.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gradscope.analysis.doctor.anatomy import Anatomy
from gradscope.engine import graphs
from gradscope.engine.graphs import Traced
from gradscope.engine.trace.backward import backward
from gradscope.engine.trace.objectives import Objective
from gradscope.models.dialect import is_float
from gradscope.models.failures import explained
from gradscope.models.forward import Feed, forward

# These hand a gradient on as it is, so another reader of the same tensor is the better suspect.
_HARMLESS = {"AddV2", "AddN", "Sub", "BiasAdd", "Identity", "Reshape", "ConcatV2", "Mean", "Sum"}
Peaks = dict[int, np.ndarray]  # by a tensor's id, one for each row


class OperationTrace:
    """`as_step` takes the rows as the model's next training step would, with its own draws."""

    def __init__(
        self,
        objective: Objective,
        weights: Sequence[str],
        like: Feed,
        as_step: bool = False,
        xla: bool = False,
    ) -> None:
        self._objective, self._weights, self._as_step = objective, weights, as_step
        self.signature = objective.signature()
        with explained("the gradient cannot be computed"):
            self._traced = Traced(self._trace, like, rows=len(like), xla=xla)
            self._objective.structure.protect(self._traced)

    def __call__(self, feed: Feed) -> "Case":
        with explained("the model failed on this data"), self._objective.structure.guarded():
            peaks = np.maximum(self._traced(feed), 0)
        values = dict(zip(map(id, self._valued), peaks, strict=False))
        return Case(
            self, values, dict(zip(map(id, self._graded), peaks[len(values) :], strict=True))
        )

    def _trace(self, feed: Feed) -> tf.Tensor:
        objective, network = self._objective, self._objective.network
        hooks = replace(objective.structure.hooks, tokenise=None)
        if self._as_step:
            hooks = replace(hooks, with_penalty=True, batch_statistics=True, own_draws=True)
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
        rows, from_data = len(feed), graphs.downstream(graphs.tensors_in(feed))
        self.by_row = {id(t) for t in tensors if t.op in from_data and _has_rows(t, rows)}
        pairs = zip(measured, self._valued + self._graded, strict=True)
        return tf.stack([_peaks(t, rows, id(of) in self.by_row) for t, of in pairs])


class Case:
    """The largest magnitude of each tensor, and of its gradient, for each row."""

    def __init__(self, operations: OperationTrace, values: Peaks, gradients: Peaks):
        self._operations, self._rows = operations, (values, gradients)
        self._values, self._gradients = (
            {key: float(rows.max()) for key, rows in found.items()} for found in self._rows
        )
        self.anatomy, self.loss = operations.anatomy, operations.loss
        self.signature = operations.signature

    def value(self, tensor: tf.Tensor) -> float | None:
        return self._values.get(id(tensor))

    def is_bad(self, tensor: tf.Tensor) -> bool:
        return not np.isfinite(self.value(tensor) or 0)

    def bad_rows(self, op: tf.Operation) -> list[int]:
        """The positions in the batch that are spoilt where this operation begins it."""
        by_row, (values, gradients) = self._operations.by_row, self._rows
        onward = _spread(
            op.outputs,
            lambda t: [o for user in t.consumers() if id(t) not in by_row for o in user.outputs],
            lambda t: self.is_bad(t) or _is_list(t),
        )
        seen = [values.get(id(t)) for t in onward if id(t) in by_row]
        seen += [gradients.get(id(t)) for t in op.inputs if id(t) in by_row]
        found = (np.flatnonzero(~np.isfinite(rows)).tolist() for rows in seen if rows is not None)
        return next(filter(None, found), [])

    def weights_behind(self, op: tf.Operation) -> list[str]:
        found = map(self.weight_read_by, sorted(graphs.upstream(op.inputs), key=lambda o: o.name))
        return list(dict.fromkeys(filter(None, found)))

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


def _has_rows(tensor: tf.Tensor, rows: int) -> bool:
    """A recurrent layer puts time first, until it turns its result round."""
    ops = [tensor.op, *tensor.consumers()]
    in_loop = any(op.type.startswith("TensorList") for op in ops)
    return bool(tensor.shape.rank) and tensor.shape[0] == rows and not in_loop


def _peaks(tensor: tf.Tensor, rows: int, by_row: bool) -> tf.Tensor:
    if isinstance(tensor, tf.IndexedSlices):
        tensor, by_row = tensor.values, False
    sizes = tf.abs(tensor if tensor.dtype.is_floating else tf.cast(tensor, tf.float32))
    sizes = tf.reshape(sizes, (rows if by_row else 1, -1))
    peaks = tf.cast(tf.reduce_max(sizes, axis=1), tf.float64)
    has_nan = tf.reduce_any(tf.math.is_nan(sizes), axis=1)  # XLA's maximum passes over it
    return tf.broadcast_to(tf.where(has_nan, tf.constant(np.nan, tf.float64), peaks), [rows])
