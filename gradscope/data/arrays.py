"""Arrays that are read by rows, wherever they are kept."""

import math
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gradscope.data.limits import MIB

GAP_BYTES = 32 * 1024  # reading through a shorter gap costs less than another read
BLOCK_BYTES = 8 * MIB


class Array(ABC):
    """A shape, a dtype and a way to get rows. `take` may be called from several threads."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abstractmethod
    def take(self, rows: np.ndarray) -> np.ndarray:
        """The given rows, which are distinct, ascending and at least one."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def blocks(self, rows: np.ndarray | range) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Row numbers and their values, a few megabytes at a time."""
        step = max(1, BLOCK_BYTES // max(32, self.row_bytes))
        for start in range(0, len(rows), step):
            part = np.asarray(rows[start : start + step])
            yield part, self.take(part)


class MemoryArray(Array):
    """A NumPy array, or anything else that takes a slice or a list of rows."""

    def __init__(self, values: Any) -> None:
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def take(self, rows: np.ndarray) -> np.ndarray:
        if rows[-1] - rows[0] + 1 == len(rows):
            return np.asarray(self.values[rows[0] : rows[-1] + 1])
        return np.asarray(self.values[rows])


class Derived(Array):
    """Rows that a function makes as they are asked for."""

    def __init__(
        self, shape: tuple[int, ...], dtype: DTypeLike, take: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self.shape, self.dtype, self._take = shape, np.dtype(dtype), take

    @classmethod
    def like_first(cls, rows: int, take: Callable[[np.ndarray], np.ndarray]) -> "Derived":
        first = take(np.arange(1))
        return cls((rows, *first.shape[1:]), first.dtype, take)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self._take(rows)


class SpanArray(Array):
    """An array on disk, where neighbouring rows are cheapest to read together."""

    @abstractmethod
    def span(self, start: int, stop: int) -> np.ndarray:
        """Rows start to stop."""

    def take(self, rows: np.ndarray) -> np.ndarray:
        if rows[-1] - rows[0] + 1 == len(rows):
            return self.span(int(rows[0]), int(rows[-1]) + 1)
        size = max(1, self.row_bytes)
        far = np.diff(rows) - 1 > GAP_BYTES // size
        new_block = np.diff(rows // max(1, BLOCK_BYTES // size)) > 0
        parts = np.split(rows, np.flatnonzero(far | new_block) + 1)
        return np.concatenate([self.span(int(p[0]), int(p[-1]) + 1)[p - p[0]] for p in parts])


@dataclass(frozen=True)
class Field:
    """An array chosen as an input, as labels or as weights."""

    label: str  # how messages name it
    array: Array
    hint: str = ""  # what else the user could choose
    # From a table or a folder, which can hold neither a shape nor one-hot rows.
    flat: bool = False
    classes: tuple[str, ...] | None = None  # the names behind class numbers
    columns: tuple[str, ...] | None = None  # the names of a row's values, in a table
    names: tuple[str, ...] | None = None  # along its last axis, only to be shown
    guessed: tuple[str, ...] = ()  # the keys of its columns, where no option chose them
    ordered: bool = False  # the source itself states the order of `classes`


# Fields as the user arranged them: alone, by position or by name.
Group = Field | Sequence[Field | None] | dict[str, Field]


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name == "bfloat16")


def is_text(dtype: np.dtype) -> bool:
    """Readers refuse every array of objects but those of strings."""
    return dtype.kind in "OSUT"


def as_text(value: object) -> str:
    """One spelling for accents, which macOS and Windows encode differently."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text)
