"""Rows that are sparse, or of different lengths, read as dense rows of one shape."""

from collections.abc import Sequence

import numpy as np

from gradscope.data.arrays import Array, MemoryArray, is_text


class Padded(Array):
    """Rows padded with zeros to the longest. The engine cuts each back to its own length."""

    def __init__(self, steps: Array, lengths: np.ndarray) -> None:
        self.steps, self.lengths, self._starts = steps, lengths, np.cumsum(lengths) - lengths
        self.shape, self.dtype = (len(lengths), int(lengths.max()), *steps.shape[1:]), steps.dtype

    def take(self, rows: np.ndarray) -> np.ndarray:
        values = np.full((len(rows), *self.shape[1:]), "" if is_text(self.dtype) else 0, self.dtype)
        real = np.arange(self.shape[1]) < self.lengths[rows, None]
        if real.any():
            values[real] = self.steps.take(
                (self._starts[rows, None] + np.arange(self.shape[1]))[real]
            )
        return values


class Sparse(Array):
    def __init__(self, places: np.ndarray, values: np.ndarray, shape: Sequence[int]) -> None:
        order = np.argsort(places[:, 0], kind="stable")
        self._places, self._values = places[order], values[order]
        self.shape, self.dtype = tuple(map(int, shape)), values.dtype

    def take(self, rows: np.ndarray) -> np.ndarray:
        dense = np.zeros((len(rows), *self.shape[1:]), self.dtype)
        starts, stops = np.searchsorted(self._places[:, 0], [rows, rows + 1])
        for row, start, stop in zip(dense, starts, stops, strict=True):
            np.add.at(row, tuple(self._places[start:stop, 1:].T), self._values[start:stop])
        return dense


def rows_of(steps: np.ndarray, lengths: np.ndarray) -> Array:
    if (lengths == lengths[0]).all():
        return MemoryArray(steps.reshape(len(lengths), lengths[0], *steps.shape[1:]))
    return Padded(MemoryArray(steps), lengths)


def is_ragged(value: object) -> bool:
    """A list, or an array of objects, of sequences that differ in length and in nothing else."""
    objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    if not isinstance(value, list | np.ndarray) or not (objects or isinstance(value, list)):
        return False
    if not all(isinstance(row, list | tuple | np.ndarray) and np.iterable(row) for row in value):
        return False
    # Two arrays of unequal length are likelier two inputs that do not match.
    arrays = not objects and len(value) > 0 and isinstance(value[0], np.ndarray)
    several = arrays and (len(value) == 2 or len({np.shape(row)[1:] for row in value}) > 1)
    return not several and len({len(row) for row in value}) > 1 - objects


def uneven(value: object) -> Array | None:
    """For a ragged or sparse tensor, a SciPy matrix, or a ragged list."""
    match value:
        case object(row_splits=splits, values=steps, ragged_rank=1):
            return rows_of(np.asarray(steps), np.diff(splits))
        case object(dense_shape=shape, indices=places, values=values):
            return Sparse(np.asarray(places), np.asarray(values), np.asarray(shape).tolist())
        case object(tocoo=as_places):
            matrix = as_places()
            return Sparse(np.stack([matrix.row, matrix.col], axis=1), matrix.data, matrix.shape)
        case list() | np.ndarray() if is_ragged(value):
            rows = [np.asarray(row) for row in value]
            return rows_of(
                np.concatenate([r for r in rows if len(r)]), np.array([len(r) for r in rows])
            )
    return None
