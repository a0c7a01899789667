"""Taking each batch from `fit`'s iterator, and handing it on to `fit`'s own compiled step."""

from collections.abc import Callable, Mapping
from functools import partial

import keras
import tensorflow as tf

from gradscope.models import dialect

Logs = Mapping[str, tf.Tensor]
TrainFunction = Callable[[object], Logs]


class Intake:
    """The step is never traced again, so its numbers and its random draws stay as they were."""

    def __init__(self, model: keras.Model, iterator: tf.data.Iterator) -> None:
        self._model, self.spec = model, iterator.element_spec
        # Keras 3 takes a list, and runs it a step at a time. Otherwise a queue feeds an iterator.
        self._takes_list = not dialect.is_keras2(model) and dialect.steps_per_execution(model) == 1
        if self._takes_list:
            return
        self._queue = queue = tf.queue.FIFOQueue(-1, [tf.variant], [()])
        spec = tf.OptionalSpec(self.spec)

        def dequeued(_: tf.Tensor) -> object:
            return tf.nest.pack_sequence_as(spec, [queue.dequeue()], True).get_value()

        options = tf.data.Options()  # to read ahead would be to wait on an empty queue
        options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
        options.experimental_optimization.apply_default_optimizations = False
        self._dataset = tf.data.Dataset.from_tensors(0).repeat().map(dequeued).with_options(options)
        self._queued = iter(self._dataset)

    def draw(
        self, iterator: tf.data.Iterator, step: TrainFunction
    ) -> tuple[list[object], Callable[[], Logs]]:
        """The batches of one call, and that call. The data's end is met as `fit` would meet it."""
        if self._takes_list:
            batches = [next(iterator)]
            return batches, partial(step, batches)
        batches, wanted = [], dialect.steps_per_execution(self._model)
        while len(batches) < wanted and (given := iterator.get_next_as_optional()).has_value():
            self._queue.enqueue(tf.nest.flatten(given, expand_composites=True))
            batches.append(given.get_value())
        whole = len(batches) == wanted
        return batches, partial(
            step, self._queued if whole else iter(self._dataset.take(len(batches)))
        )
