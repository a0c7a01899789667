"""Finding a batch's rows in the training data, which `fit` has shuffled and perhaps augmented."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from gradscope.base.errors import listing
from gradscope.data import Batch, Data, DataOptions, Signature, open_source
from gradscope.data.arrays import as_text
from gradscope.data.preprocessed import Preprocessor
from gradscope.run.loop import Loop, data_rows

_ROWS = 256
_CLEARLY = 0.1  # of the squared distance to the next nearest row
_TIE_BREAK = 1e-30


@dataclass(frozen=True)
class Guilty:
    """Some rows of a batch, and what it takes to read the data as they were read."""

    positions: np.ndarray
    rows: Batch
    signature: Signature
    preprocessor: Preprocessor | None

    def found_in(self, data: object) -> tuple[dict[str, object], list[str]]:
        """A finding's fields for the rows that are the same or clearly nearest, and any doubts."""
        with closing(open_source(data, DataOptions(about_training=True))) as source:
            source.preprocess(self.preprocessor)
            bound = source.bind(self.signature.unchecked())
            source.by_number()
            (best, second), numbers = self._nearest(bound)
            clear = (best == 0) | (best < _CLEARLY * second)
            rows, order = np.unique(numbers[clear], return_inverse=True)
            names = bound.names(rows) if len(rows) else None
        doubts = []
        if len(lost := self.positions[~clear]):
            doubts.append(
                f"No row of the data matches position {listing(lost)} of the batch, as happens "
                "where it is augmented or scaled on its way to `fit`."
            )
        if len(twins := numbers[second == 0]):
            doubts.append(f"Row {listing(twins)} is the first of several that are identical.")
        return {
            "positions": [*self.positions[clear].tolist(), *lost.tolist()],
            "examples": numbers[clear].tolist(),
            "example_names": None if names is None else names[order].tolist(),
        }, doubts

    def _nearest(self, data: Data) -> tuple[np.ndarray, np.ndarray]:
        """Each row's two least distances, as (2, rows), and the number of the nearest."""
        own = [self.rows.take(np.array([n])) for n in range(len(self.rows))]

        def step(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
            distances = np.array([[*_distances(row, batch), np.inf] for row in own])
            return _two(distances, np.broadcast_to([*batch.index, -1], distances.shape))

        distances, numbers = Loop(_ROWS).fold(
            step, data_rows(data), lambda a, b: _two(*map(np.hstack, zip(a, b, strict=True)))
        )
        return distances.T, numbers[:, 0]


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
    # `fit` folds class weights into these, so they only part rows that are otherwise the same.
    for one, many in zip(row.sample_weight, batch.sample_weight, strict=True):
        if one is not None and many is not None and one.shape[1:] == many.shape[1:]:
            total += _TIE_BREAK * np.abs(many - one).reshape(len(many), -1).sum(axis=1)
    return total
