"""Finding a batch's rows in the training data, which `fit` has shuffled and perhaps augmented."""

from contextlib import closing
from typing import NamedTuple

import numpy as np

from gradscope.base.messages import as_message
from gradscope.data import Batch, DataOptions, open_source
from gradscope.data.arrays import as_text
from gradscope.engine.engine import Engine
from gradscope.run.binding import preprocessor_of
from gradscope.run.loop import Loop, data_rows

_ROWS = 256
_CLEARLY = 0.1  # of the squared distance to the next nearest row


class Found(NamedTuple):
    row: int
    name: str | None


def find_rows(data: object, engine: Engine, rows: Batch) -> tuple[list[Found | None], list[str]]:
    """For each, the row of `data` that is the same or clearly nearest. Then the reader's notes."""
    with closing(open_source(data, DataOptions(about_training=True))) as source:
        source.preprocess(preprocessor_of(engine.network.model))
        bound = source.bind(engine.signature.unchecked())

        def nearest(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
            distances = np.array(
                [_distances(rows.take(np.array([n])), batch) for n in range(len(rows))]
            )
            return _two(distances, np.broadcast_to(batch.index, distances.shape))

        distances, numbers = Loop(_ROWS).fold(
            nearest, data_rows(bound), lambda a, b: _two(*map(np.hstack, zip(a, b, strict=True)))
        )
        found: list[Found | None] = []
        for (best, *others), row in zip(distances, numbers[:, 0], strict=True):
            names = bound.names(np.array([row]))
            is_clear = best == 0 or best < _CLEARLY * min(others, default=0)
            found.append(Found(int(row), None if names is None else names[0]) if is_clear else None)
        return found, [note for note in bound.notes if as_message(note).code == "one-pass"]


def _two(distances: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = distances.argsort(axis=1, kind="stable")[:, :2]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(numbers, order, 1)


def _distances(row: Batch, batch: Batch) -> np.ndarray:
    total = np.zeros(len(batch))
    for one, many in zip((*row.x, *row.y), (*batch.x, *batch.y), strict=True):
        if one is None or one.size * len(many) != many.size:
            continue  # cropped, or labels in another form
        one, many = one.reshape(1, -1), many.reshape(len(many), -1)
        if one.dtype == object:
            total += (np.vectorize(as_text)(one) != np.vectorize(as_text)(many)).sum(axis=1)
        else:
            # As in training, so that a rounded copy is at no distance. NaN is a value like others.
            a, b = (
                np.nan_to_num(v.astype(np.float32), nan=-3e38).astype(float) for v in (one, many)
            )
            total += ((a - b) ** 2).sum(axis=1)
    return total
