"""What --at says: the positions of a row's output that count, and how much."""

import ast
import os
from functools import reduce
from numbers import Integral
from pathlib import Path
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message

LAST = "last"
Sizes: TypeAlias = tuple[int | None, ...]
_Item: TypeAlias = int | slice | list[int] | str


class At:
    """An index, or else an array of weights."""

    def __init__(self, given: object) -> None:
        self._weights: np.ndarray | None = None
        self._index: list[_Item] = []
        if isinstance(given, os.PathLike) or str(given).lower().endswith(".npy"):
            self._weights, self.text = _checked(_loaded(Path(str(given)))), Path(str(given)).name
        elif isinstance(given, list) and all(type(item) is int for item in given):
            raise GradscopeError.of(
                "{--at=} cannot tell whether the list {} is an index or weights.\n"
                "Give a tuple for an index, or a NumPy array for weights.",
                given,
            )
        elif isinstance(given, list) or len(getattr(given, "shape", ())):
            self._weights, self.text = _checked(given), "the given positions"
        else:
            self._index = _parsed(given)
            self.text = ",".join(map(_spelled, self._index))

    @property
    def is_whole(self) -> bool:
        return self._weights is None and all(item in ("...", slice(None)) for item in self._index)

    def check(self, sizes: Sizes, what: str) -> None:
        """`what` describes the positions, with the output's shape."""
        try:
            self._by_axis(sizes) if self._weights is None else self._fitted(sizes)
        except IndexError as error:
            raise GradscopeError.of("{--at {}} {}: {}.", self.text, error, what) from error

    def fixed(self, sizes: Sizes) -> np.ndarray | None:
        """The weights, if they are the same for every row. `last` counts as the final position."""
        if None in sizes:
            return None
        if self._weights is not None:
            return np.broadcast_to(self._fitted(sizes), tuple(size or 0 for size in sizes))
        pairs = zip(self._by_axis(sizes), sizes, strict=True)
        along = (_counts(item, size or 0) for item, size in pairs)
        return np.asarray(reduce(np.multiply.outer, along, np.ones(())))

    @property
    def has_last(self) -> bool:
        return LAST in self._index

    def over(self, values: tf.Tensor, real: tf.Tensor | None) -> tf.Tensor:
        """The weights, to multiply a batch of values. `real` has the values' shape."""
        sizes, dtype = tuple(values.shape[1:]), values.dtype
        if self._weights is not None:
            return tf.constant(self._fitted(sizes)[None], dtype)
        weights = tf.ones((), dtype)
        for axis, (item, size) in enumerate(zip(self._by_axis(sizes), sizes, strict=True), 1):
            others = [n for n in range(1, len(sizes) + 1) if n != axis]
            length = size or tf.shape(values)[axis]
            if item == LAST and real is not None:
                last = tf.reduce_max(tf.where(tf.reduce_any(real, others), tf.range(length), -1), 1)
                along = tf.one_hot(last, length, dtype=dtype)
            elif size:
                along = tf.constant(_counts(item, size)[None], dtype)
            else:
                along = self._by_length(item, length, dtype)[None]
            weights *= reduce(tf.expand_dims, others, along)
        return weights

    def _by_length(self, item: _Item, length: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """Along an axis whose size differs from row to row."""
        if isinstance(item, slice):
            places = tf.range(length)[item]
        else:
            places = tf.reshape(-1 if item == LAST else item, [-1])
            inside = tf.reduce_all((places < length) & (places >= -length))
            tf.raw_ops.Assert(condition=inside, data=[f"a row's output has no place {self.text}"])
        return tf.reduce_sum(tf.one_hot(places % tf.maximum(length, 1), length, dtype=dtype), 0)

    def _by_axis(self, sizes: Sizes) -> list[_Item]:
        items = self._index if "..." in self._index else [*self._index, "..."]
        if (spare := len(sizes) - len(items) + 1) < 0:
            raise IndexError("has too many axes")
        dots = items.index("...")
        items = [*items[:dots], *[slice(None)] * spare, *items[dots + 1 :]]
        for item, size in zip(items, sizes, strict=True):
            if size and not _counts(item, size).any():
                raise IndexError("chooses nothing")
        return items

    def _fitted(self, sizes: Sizes) -> np.ndarray:
        """Like a NumPy mask, it covers the first axes. Axes of size 1 may be spare or missing."""
        assert self._weights is not None
        own = [size for size in self._weights.shape if size != 1]
        for axes in range(len(sizes), 0, -1):
            if [size for size in sizes[:axes] if size != 1] == own:
                return self._weights.reshape(
                    [size or 0 for size in sizes[:axes]] + [1] * (len(sizes) - axes)
                )
        raise IndexError(f"has the shape {self._weights.shape}")


def _counts(item: _Item, size: int) -> np.ndarray:
    counts = np.zeros(size)
    try:
        np.add.at(counts, -1 if isinstance(item, str) else item, 1)  # type: ignore[arg-type]
    except IndexError:
        raise IndexError("is out of range") from None
    return counts


def _parsed(given: object) -> list[_Item]:
    try:
        index = _read(ast.parse(f"_[{given}]", mode="eval").body) if type(given) is str else given
        items = list(map(_item, index if isinstance(index, tuple) else [index]))
        if items.count("...") > 1 or sum(isinstance(item, list) for item in items) > 1:
            raise ValueError
    except (SyntaxError, ValueError, TypeError) as error:
        raise GradscopeError(
            Message("{--at=} cannot be {!r}.\n", given)
            + "Give an index such as 3,2 or 10:20,30:40 or last, or a .npy file with a mask."
        ) from error
    return items


def _read(node: ast.expr | None) -> object:
    match node:
        case ast.Subscript(ast.Name("_"), index):
            return _read(index)
        case ast.Tuple(items):
            return tuple(map(_read, items))
        case ast.Slice(start, stop, step):
            return slice(_read(start), _read(stop), _read(step))
        case ast.Name(name):
            return name
    return node and ast.literal_eval(node)


def _item(item: object) -> _Item:
    if isinstance(item, slice) and item.step != 0:
        return slice(*(n if n is None else _whole(n) for n in (item.start, item.stop, item.step)))
    if isinstance(item, list | np.ndarray) and np.ndim(item):
        return list(map(_whole, item))
    return "..." if item is ... else LAST if item == LAST else _whole(item)


def _whole(number: object) -> int:
    if not isinstance(number, Integral) or isinstance(number, bool):
        raise TypeError
    return int(number)


def _spelled(item: _Item) -> str:
    if not isinstance(item, slice):
        return str(item).replace(" ", "")
    parts = (item.start, item.stop, item.step)[: 2 + (item.step is not None)]
    return ":".join("" if n is None else str(n) for n in parts)


def _loaded(path: Path) -> object:
    try:
        return np.load(path.expanduser(), allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        why = getattr(error, "strerror", None) or "it is no .npy file of numbers"
        raise GradscopeError.of("cannot read {--at {}}: {}.", path, why) from error


def _checked(given: object) -> np.ndarray:
    weights = np.asarray(given)
    if weights.dtype.kind not in "biuf" or not np.isfinite(weights).all() or not weights.any():
        raise GradscopeError.of("the array for {--at=} must hold finite numbers, and not all 0.")
    return weights.astype(float)
