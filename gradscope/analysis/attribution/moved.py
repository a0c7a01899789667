"""The objective and its input gradients at points other than the data's own."""

from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from gradscope.data import Batch
from gradscope.engine.engine import Engine
from gradscope.engine.request import Request
from gradscope.run.job import as_arrays

REQUEST = Request(inputs=True, values=True)

Points = dict[str, np.ndarray]  # by input; for token ids, the embedding's output


@dataclass
class Mover:
    """Moves a batch's inputs. Each row keeps its labels, class, masks and dropout."""

    engine: Engine
    request: Request
    batch: Batch
    points: Points  # the batch's own
    classes: np.ndarray | None
    size: int  # the most rows to evaluate at once

    def at(self, rows: np.ndarray, points: Points) -> tuple[np.ndarray, Points]:
        """The objective and its gradients, for these positions in the batch moved to `points`."""
        dtype = self.engine.network.dtype.name
        feed = self.engine.feed(
            self.batch.take(rows), {n: x.astype(dtype) for n, x in points.items()}
        )
        if self.classes is not None:
            feed = replace(feed, classes=tf.constant(self.classes[rows]))
        results = as_arrays(self.engine.run(self.request, feed))
        gradients = {place.label: value for place, value in results.sites.items()}
        return results.loss.astype(np.float64), gradients


def by_row(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """One number a row, shaped to multiply the rows of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def row_sums(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).sum(axis=1, dtype=np.float64)
