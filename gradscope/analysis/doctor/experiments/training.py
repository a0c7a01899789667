"""One draft in training: its own `train_step`, many times over in one graph."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import tensorflow as tf

from gradscope.analysis.doctor.experiments.draft import Draft
from gradscope.analysis.doctor.operations import OperationTrace
from gradscope.analysis.doctor.origins import Start, find_start
from gradscope.analysis.training.stepping import as_given_to_fit, own_optimizers
from gradscope.base import device
from gradscope.data import Batch
from gradscope.engine.engine import Engine
from gradscope.engine.graphs import map_tensors
from gradscope.models import dialect
from gradscope.models.forward import Feed, takes_training
from gradscope.models.isolation import without_noise
from gradscope.models.shadow import Shadows, autograph_on

Predicted = list[tuple[np.ndarray, np.ndarray]]  # each output, and which of its positions count


class Training:
    def __init__(
        self, engine: Engine, draft: Draft, rows: Batch, order: np.ndarray, xla_from: int
    ) -> None:
        """`order` holds the positions among `rows` of each step's batch."""
        self._engine, self.draft, self._order, self._xla_from = engine, draft, order, xla_from
        labels = (draft.relabel[n](y) if n in draft.relabel else y for n, y in enumerate(rows.y))
        self._feed = engine.feed(replace(rows, y=tuple(labels)))
        self._keras2 = dialect.is_keras2(draft.model)
        self._step = tf.function(draft.model.train_step, autograph=self._keras2)
        self._weights = list(map(dialect.tf_variable, draft.model.trainable_weights))
        self._loops, self._calls = cache(self._traced_loop), cache(self._traced_call)
        self._saved: list[tuple[tf.Variable, tf.Tensor | None]] = []

    def begin(self) -> None:
        """Trace the step, and note where each variable starts. Adam's zeros need no copy."""
        starts = ((v, v.read_value()) for v in self._loops(not self._xla_from).variables)
        self._saved = [(v, start if np.any(start) else None) for v, start in starts]

    def rewind(self) -> None:
        """This restores the user's own too, where the copy shares a variable with a function."""
        for variable, value in self._saved:
            variable.assign(tf.zeros_like(variable) if value is None else value)

    def advance(self, start: int, stop: int) -> int | None:
        """Take these steps. Returns the one that made a weight NaN or infinite, if any did."""
        middle = min(max(start, self._xla_from), stop)
        for xla, first, last in ((False, start, middle), (True, middle, stop)):
            if first < last:
                with device.full_precision():
                    reached, finite = self._loops(xla)(tf.constant(first), tf.constant(last))
                if not finite:
                    return int(reached) - 1
        return None

    def predicted(self, positions: np.ndarray, as_in_fit: bool = True) -> Predicted:
        """Without dropout. Moving statistics lag, so `as_in_fit` takes each batch's own."""
        call = self._calls(as_in_fit)
        batches = [call(tf.constant(chosen, tf.int64)) for chosen in self._batches(positions)]
        return [
            (np.concatenate(out)[: len(positions)], np.concatenate(real)[: len(positions)])
            for out, real in (zip(*output, strict=True) for output in zip(*batches, strict=True))
        ]

    def loss(self, positions: np.ndarray, as_in_fit: bool = True) -> float:
        """Without the penalty, and with the same dropout each time."""
        feeds = (self._rows(chosen) for chosen in self._batches(positions))
        losses = [self._own.as_one_batch((), feed, False, not as_in_fit).loss for feed in feeds]
        return float(np.asarray(losses, float).mean())

    def autopsy(self, step: int) -> Start | None:
        """Of the step that comes next."""
        feed, names = self._rows(self._order[step]), self._own.names
        weights = [name for name, weight in names.weights.items() if weight.trainable]
        xla = step >= self._xla_from  # which draws other numbers from the same seeds
        trace = OperationTrace(self._own.objective, weights, feed, as_step=True, xla=xla)
        return find_start(trace(feed), weights)

    @cached_property
    def _own(self) -> Engine:
        network = self._engine.network
        return Engine(self.draft.model, network.example, replace(network.settings, training=True))

    def _rows(self, positions: np.ndarray | tf.Tensor) -> Feed:
        return map_tensors(lambda rows: tf.gather(rows, positions), self._feed)

    def _batches(self, positions: np.ndarray) -> np.ndarray:
        """The last is filled up, since a model may take one size only."""
        size = self._order.shape[1]
        return np.resize(positions, (-(-len(positions) // size), size))

    def _traced_loop(self, xla: bool) -> tf.types.experimental.ConcreteFunction:
        loop = tf.function(self._loop, autograph=False, jit_compile=xla or None)
        with own_optimizers(self.draft.model):
            return loop.get_concrete_function(*[tf.TensorSpec((), tf.int32)] * 2)

    def _loop(self, start: tf.Tensor, stop: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        order = tf.constant(self._order)

        def body(step: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            self._step(as_given_to_fit(self._engine, self._rows(order[step])))
            sums = [tf.cast(tf.reduce_sum(w.read_value()), tf.float32) for w in self._weights]
            return step + 1, tf.math.is_finite(tf.add_n(sums))

        return tf.while_loop(lambda n, ok: (n < stop) & ok, body, (start, tf.constant(True)))

    def _traced_call(self, as_in_fit: bool) -> tf.types.experimental.ConcreteFunction:
        model, layers = self.draft.model, self.draft.names.layers.values()
        normalises = any(dialect.is_a(x, "BatchNormalization") and x.trainable for x in layers)
        unpack = self.draft.library.utils.unpack_x_y_sample_weight

        def call(positions: tf.Tensor) -> list[tuple[tf.Tensor, tf.Tensor]]:
            x = unpack(as_given_to_fit(self._engine, self._rows(positions)))[0]
            with autograph_on() if self._keras2 else nullcontext():
                outputs = model(x, training=as_in_fit and normalises and takes_training(model))
            return [(out, _real(out)) for out in dialect.tree_of(model).flatten(outputs)]

        with Shadows() as shadows:
            without_noise(shadows, layers if normalises else ())
            positions = tf.TensorSpec(self._order.shape[1:], tf.int64)
            return tf.function(call, autograph=False).get_concrete_function(positions)


def _real(output: tf.Tensor) -> tf.Tensor:
    mask, positions = dialect.mask_of(output), tf.shape(output)[: max(1, output.shape.rank - 1)]
    fits = mask is not None and mask.shape.rank == output.shape.rank - 1
    return tf.cast(mask, tf.float32) if fits else tf.ones(positions)
