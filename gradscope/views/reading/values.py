"""Reading tensors of any size in bounded time and memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from gradscope.store import Stored
from gradscope.store.lazy import blocks

Entry = dict[str, Any]
T = TypeVar("T")

MOST_VALUES = 4_000_000  # read from one tensor
MOST_ROWS, MOST_LISTED = 40, 1000  # in a short table, and in a report's list


def entries(result: Stored, group: str) -> list[Entry]:
    return [entry for entry in result.tensors if entry["group"] == group]


def spaced(items: Sequence[T], most: int) -> list[T]:
    """At most so many items, evenly spaced, with the first and the last."""
    return [items[i] for i in np.linspace(0, len(items) - 1, min(most, len(items)), dtype=int)]


def stride(shape: Sequence[int]) -> int:
    """One row in how many is read."""
    return max(1, math.ceil(math.prod(shape) / MOST_VALUES))


def some_rows(array: Any) -> Iterator[np.ndarray]:
    """Blocks of evenly spaced rows, each row flat and in float64."""
    for block in map(np.atleast_1d, blocks(array, stride(array.shape))):
        yield block.reshape(len(block), -1).astype(np.float64)


def sampling(shown: Sequence[Entry]) -> str:
    """A sentence for a figure that does not rest on every row."""
    most = max(min(stride(entry["shape"]), (entry["shape"] or [1])[0]) for entry in shown)
    said = f" Large tensors are read at even steps, down to one row in {most:,}."
    return said if most > 1 else ""


def largest(array: Any, count: int) -> np.ndarray:
    """The positions of a vector's largest values, those that are not finite first."""
    positions, values, start = np.empty(0, int), np.empty(0), 0
    for block in blocks(array):
        values = np.concatenate([values, np.where(np.isnan(block), np.inf, block)])
        positions = np.concatenate([positions, start + np.arange(len(block))])
        best = np.argsort(-values, kind="stable")[:count]
        positions, values, start = positions[best], values[best], start + len(block)
    return positions
