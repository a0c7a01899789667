"""A history as TensorBoard events.

They are built as plain messages: `tf.summary` would run an eager operation for each tensor, which
costs more than the gradient does.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from gradscope.analysis.training.history import History, Row
from gradscope.analysis.training.probe import Reading
from gradscope.base.errors import GradscopeError

_BUCKETS = 30
# TensorBoard groups tags by their first part, and opens the groups that sort first.
_TAGS = {
    "global_norm": "all_weights/gradient_norm",
    "loss": "all_weights/loss",
    "mean_abs": "gradient_mean_abs/{}",
    "norm": "gradient_norm/{}",
    "entry_gradient": "single_gradient/{}",
    "entry_value": "single_value/{}",
    "update_ratio": "update_ratio/{}",
}


class Events:
    """One event file, flushed after every record."""

    def __init__(self, folder: str, history: History) -> None:
        self._folder, self._history = folder, history
        self._suffixes: dict[str, list[str]] = {}
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}.gradscope"
        with self._writing():
            tf.io.gfile.makedirs(folder)
            self._file = tf.io.TFRecordWriter(tf.io.gfile.join(folder, name))
        self._write(tf.compat.v1.Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, row: Row, reading: Reading) -> None:
        event = tf.compat.v1.Event(wall_time=time.time(), step=int(row["history", "step"]))
        add = event.summary.value.add
        for (_, statistic, *name), values in row.items():
            if statistic not in _TAGS or (statistic == "update_ratio" and np.isnan(values)):
                continue
            tag = _printable(_TAGS[statistic].format(*name))
            suffixes = self._entry_suffixes(name[0], reading) if values.ndim else [""]
            for suffix, value in zip(suffixes, values.reshape(-1).tolist(), strict=True):
                add(tag=tag + suffix, simple_value=value)
        for group, arrays in (("gradient", reading.gradients), ("weight", reading.weights)):
            for weight, values in arrays.items():
                if fields := _histogram(values):
                    add(tag=_printable(f"{group}_histogram/{weight}"), histo=fields)
        self._write(event)

    def restart(self, step: int) -> None:
        """Have TensorBoard hide what an interrupted run logged from this step on."""
        start = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
        for _ in range(2):  # it takes the first that it meets for the beginning of the run
            self._write(tf.compat.v1.Event(wall_time=time.time(), step=step, session_log=start))

    def close(self) -> None:
        with self._writing():
            self._file.close()

    def _entry_suffixes(self, name: str, reading: Reading) -> list[str]:
        if name not in self._suffixes:
            places = self._history.places(name, reading.weights[name].shape)
            self._suffixes[name] = [f"[{','.join(map(str, place))}]" for place in places]
        return self._suffixes[name]

    def _write(self, event: tf.compat.v1.Event) -> None:
        with self._writing():
            self._file.write(event.SerializeToString())
            self._file.flush()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            raise GradscopeError(
                f"cannot write events to {self._folder}: {error.message}.\nChoose another log_dir."
            ) from error


def _printable(tag: str) -> str:
    return tag if tag.isprintable() else ascii(tag)[1:-1]


def _histogram(values: np.ndarray) -> dict[str, object] | None:
    """Equal buckets over the finite values, or None if there are none."""
    flat = values.astype(np.float64).reshape(-1)
    if not np.isfinite(flat).all():
        flat = flat[np.isfinite(flat)]
    if not flat.size:
        return None
    low, high = float(flat.min()), float(flat.max())
    width = high / _BUCKETS - low / _BUCKETS
    fields = {"min": low, "max": high, "num": flat.size}
    with np.errstate(all="ignore"):
        fields |= {"sum": flat.sum(), "sum_squares": np.einsum("i,i->", flat, flat)}
        if not width:
            return fields | {"bucket_limit": [high], "bucket": [flat.size]}
        flat -= low  # in place, and no np.histogram, which takes several times as long
        flat /= width
    counts = np.bincount(np.minimum(flat, _BUCKETS - 1, out=flat).astype(np.intp))
    limits = [low + width * bucket for bucket in range(1, len(counts))]
    return fields | {"bucket_limit": [*limits, high], "bucket": counts.tolist()}
