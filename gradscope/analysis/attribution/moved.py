"""The objective and its input gradients at points other than the data's own."""

from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from gradscope.data import Batch
from gradscope.engine.engine import Engine
from gradscope.engine.request import Request
from gradscope.models.dialect import is_float
from gradscope.run.loop import Loop
from gradscope.run.programs import as_arrays

REQUEST = Request(inputs=True, values=True)

Points = dict[str, np.ndarray]  # by input; for token ids, the embedding's output


@dataclass
class MovableBatch:
    """A batch whose inputs can be moved. Each row keeps its labels, class, masks and dropout."""

    engine: Engine
    request: Request
    batch: Batch
    points: Points  # the batch's own
    real: Points  # which of their values are no padding, and so may move
    classes: np.ndarray | None
    loop: Loop  # for more points than the batch has rows
    holds: bool  # whether moving could change a mask

    def at(self, rows: np.ndarray, points: Points) -> tuple[np.ndarray, Points]:
        """The objective and its gradients, for these positions in the batch moved to `points`."""
        feed = self.engine.feed(self.batch.take(rows))
        x, embedded = list(feed.x), {}
        floats = {
            port.name: number
            for number, port in enumerate(self.engine.signature.inputs)
            if port.name in self.engine.objective.encodings.plain and is_float(x[number])
        }
        for name, point in points.items():
            own = self.points[name][rows]
            point = np.where(self.real[name][rows], point, own).astype(own.dtype)
            if name in floats:
                x[floats[name]] = tf.cast(point, x[floats[name]].dtype)
            else:
                embedded[name] = tf.constant(point)
        feed = replace(
            feed,
            x=tuple(x),
            embedded=embedded,
            real=feed.x if self.holds else (),
            classes=None if self.classes is None else tf.constant(self.classes[rows]),
        )
        results = as_arrays(self.engine.run(self.request, feed))
        gradients = {
            place.label: np.where(self.real[place.name][rows], gradient, 0)
            for place, gradient in results.sites.items()
        }
        return results.loss.astype(np.float64), gradients


def by_row(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """One number a row, shaped to multiply the rows of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def row_sums(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).sum(axis=1, dtype=np.float64)
