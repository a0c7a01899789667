"""Arrays that are read, or expanded from their compact form, only where they are indexed."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.factors import outer_rows, scattered_rows

BLOCK_VALUES = 1 << 21


class LazyArray:
    """A read-only array with NumPy's indexing. `np.asarray` reads all of it."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, read: Callable[[Any], Any]):
        """`read` takes `()` for everything, or a slice or increasing indices of the first axis."""
        self.shape, self.dtype, self._read = shape, dtype, read
        self.ndim, self.size = len(shape), math.prod(shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        for block in blocks(self):
            yield from block

    def __repr__(self) -> str:
        return f"<lazy array of shape {self.shape}, {self.dtype}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a stored array cannot be read without a copy")
        return np.asarray(self._read(()), dtype=dtype or self.dtype)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if not self.size or not self.shape or not parts:
            return np.asarray(self)[index]
        first, rest = parts[0], parts[1:]
        basic = all(map(_is_basic, rest))
        if first is Ellipsis and basic and sum(part is not None for part in rest) < self.ndim:
            first, rest = slice(None), parts
        if isinstance(first, slice):
            rows = range(len(self))[first]
            if not rest or not basic:
                return self._rows(rows)[:, *rest]
            # In blocks, so that one column of a huge tensor costs little memory.
            step = _block_rows(self)
            starts = range(0, max(len(rows), 1), step)
            return np.concatenate([self._rows(rows[i : i + step])[:, *rest].copy() for i in starts])
        if _is_integer(first):
            if not -len(self) <= first < len(self):
                raise IndexError(f"index {first} is out of bounds for {len(self)} rows")
            row = int(first) % len(self)
            return self._read(slice(row, row + 1))[0, *rest]
        if _is_basic(first) or (np.asarray(first).dtype == bool and np.ndim(first) != 1):
            return np.asarray(self)[index]
        chosen = np.arange(len(self))[np.asarray(first) if np.size(first) else first]
        unique, inverse = np.unique(chosen, return_inverse=True)
        return self._read(unique if unique.size else slice(0))[inverse.reshape(chosen.shape), *rest]

    def _rows(self, rows: range) -> np.ndarray:
        if not rows:
            return np.empty((0, *self.shape[1:]), self.dtype)
        if rows.step < 0:
            return self._rows(rows[::-1])[::-1]
        return self._read(slice(rows[0], rows[-1] + 1, rows.step))


def _is_integer(part: Any) -> bool:
    return isinstance(part, int | np.integer) and not isinstance(part, bool)


def _is_basic(part: Any) -> bool:
    return part is None or part is Ellipsis or isinstance(part, slice) or _is_integer(part)


def _block_rows(array: Any) -> int:
    return max(1, BLOCK_VALUES // max(1, math.prod(array.shape[1:])))


def blocks(array: Any, every: int = 1) -> Iterator[np.ndarray]:
    """An array's rows, or one in `every`, a few megabytes at a time."""
    if not array.shape:
        yield np.asarray(array)
        return
    span = every * _block_rows(array)
    for start in range(0, len(array), span):
        yield array[start : start + span : every]


def expand(parts: dict[str, Any], source_shape: list[int]) -> LazyArray:
    """The dense per-example gradient of a weight that is stored as factors or as touched rows."""
    shape = tuple(source_shape)

    def from_factors(rows: Any) -> np.ndarray:
        dense = outer_rows(parts["left"][rows], parts["right"][rows])
        dense += 0  # so that no zero shows a minus sign
        return dense.reshape(len(dense), *shape)

    def from_touched_rows(rows: Any) -> np.ndarray:
        dense = scattered_rows(parts["ids"][rows], parts["values"][rows], shape[0])
        return dense.reshape(len(dense), *shape)

    for names, read in ((("left", "right"), from_factors), (("ids", "values"), from_touched_rows)):
        if set(parts) == set(names):
            floats = parts[names[1]]
            return LazyArray((len(floats), *shape), floats.dtype, read)
    raise GradscopeError(f"the result holds an unknown compact form: {', '.join(parts)}.")
