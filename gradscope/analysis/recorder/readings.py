"""The loss of one call of the step. What `fit` logs is its running mean over the epoch."""

import math

import keras
import numpy as np
import tensorflow as tf

from gradscope.analysis.recorder.intake import Logs
from gradscope.analysis.recorder.tape import read
from gradscope.models.dialect import tf_variable

_RESOLUTION = 1e-5  # of the running total, which is float32


class LossReader:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._counts: dict[str, tf.Variable | None] | None = None  # of each logged loss's tracker
        self._before: dict[str, tuple[float, float]] = {}

    def reset(self) -> None:
        """When the metrics have been."""
        self._before = {}

    def __call__(self, logs: Logs) -> float | None:
        """None if the step logs no loss, or if an earlier huge one has drowned it."""
        if self._counts is None:
            keys = ["loss"] if "loss" in logs else [key for key in logs if "loss" in key.lower()]
            self._counts = {key: self._count_of(_mean(logs[key])) for key in keys}
        parts = [self._part(key, _mean(logs[key]), count) for key, count in self._counts.items()]
        known = [part for part in parts if part is not None]
        return sum(known) if parts and len(known) == len(parts) else None

    def _part(self, key: str, mean: float, counter: tf.Variable | None) -> float | None:
        if counter is None or not math.isfinite(mean):
            return mean
        count = float(read(counter))
        total, before = self._before.get(key, (0.0, 0.0))
        self._before[key] = mean * count, count
        added = mean * count - total
        return (
            added / (count - before)
            if count > before and abs(added) >= _RESOLUTION * abs(total)
            else None
        )

    def _count_of(self, logged: float) -> tf.Variable | None:
        """A step of the user's own may log a plain value, or a tracker under another name."""
        for metric in self._model.metrics:
            is_mean = hasattr(metric, "total") and hasattr(metric, "count") and metric.count.numpy()
            if is_mean and np.isclose(_mean(metric.result()), logged, 1e-6, 0, equal_nan=True):
                return tf_variable(metric.count)
        return None


def _mean(value: tf.Tensor) -> float:
    values = np.asarray(value)
    return float(values.mean() if values.ndim else values)
