"""Summaries of a fixed size, so that memory does not grow with the data."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gradscope.run.reducers import Reducer, Sum

MOST_ROWS = 100
_EDGES = np.logspace(-46, 46, 92 * 32 + 1)  # 7% apart, over the whole range of float32


@dataclass(frozen=True)
class RowSet(Reducer):
    """How many rows there are, and the numbers of the first few."""

    count: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray | list[int]) -> Self:
        return cls(np.asarray(len(rows)), np.asarray(rows, np.int64)[:MOST_ROWS])

    def merge(self, other: Self) -> Self:
        rows = np.concatenate([self.rows, other.rows])
        return type(self)(self.count + other.count, rows[:MOST_ROWS])

    def __len__(self) -> int:
        return int(self.count)


NO_ROWS = RowSet.of([])


@dataclass(frozen=True)
class Extent(Reducer):
    low: np.ndarray
    high: np.ndarray

    def merge(self, other: Self) -> Self:
        return type(self)(np.minimum(self.low, other.low), np.maximum(self.high, other.high))


def histogram(values: np.ndarray) -> Sum:
    """Counts of the positive, finite values, on a logarithmic scale."""
    kept = values[np.isfinite(values) & (values > 0)].astype(np.float64)
    return Sum(np.histogram(kept.clip(_EDGES[0], _EDGES[-1]), _EDGES)[0])


def quantile(counts: Sum, fraction: float) -> float:
    """NaN if nothing was counted."""
    running = counts.value.cumsum()
    if not running[-1]:
        return np.nan
    position = np.searchsorted(running, fraction * running[-1])
    return float(np.sqrt(_EDGES[position] * _EDGES[position + 1]))
