"""Summaries of rows. They are immutable and they merge, so they can be saved and shared out."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from gradscope.store import Key


@dataclass(frozen=True)
class Reducer:
    """Every field is an array."""

    def merge(self, other: Self) -> Self:
        raise NotImplementedError


Totals = dict[Key, Any]  # of Reducers


@dataclass(frozen=True)
class Sum(Reducer):
    value: np.ndarray

    def merge(self, other: Self) -> Self:
        return type(self)(np.add(self.value, other.value, dtype=np.float64))


@dataclass(frozen=True)
class Moments(Reducer):
    """Merged by the pairwise update of Chan, Golub and LeVeque, which does not cancel."""

    count: np.ndarray
    total: np.ndarray
    spread: np.ndarray  # the summed squared distances from the mean

    def merge(self, other: Self) -> Self:
        count = self.count + other.count
        mine, theirs = self.total.astype(np.float64), other.total.astype(np.float64)
        gap = theirs / other.count - mine / self.count
        spread = gap**2 * (self.count / count * other.count) + self.spread + other.spread
        return type(self)(count, mine + theirs, spread)


@dataclass(frozen=True)
class Size(Reducer):
    """A tensor's squared norm, with its rows that are zero or not finite."""

    squares: np.ndarray
    zero_rows: np.ndarray
    bad_rows: np.ndarray
    first_bad: np.ndarray  # a few row numbers

    @classmethod
    def of(cls, squares: np.ndarray, index: np.ndarray) -> Self:
        bad = ~np.isfinite(squares)
        counts = np.asarray((squares == 0).sum()), np.asarray(bad.sum())
        return cls(np.asarray(squares.sum(dtype=np.float64)), *counts, index[bad][:5])

    def merge(self, other: Self) -> Self:
        return type(self)(
            self.squares + other.squares,
            self.zero_rows + other.zero_rows,
            self.bad_rows + other.bad_rows,
            np.sort(np.concatenate([self.first_bad, other.first_bad]))[:5],
        )


def merged(totals: Totals, more: Totals) -> Totals:
    with np.errstate(all="ignore"):  # non-finite gradients are reported, not warned of
        return totals | {k: totals[k].merge(v) if k in totals else v for k, v in more.items()}


def to_state(totals: Totals) -> dict[Key, np.ndarray]:
    return {
        (type(reducer).__name__, field.name, *key): np.asarray(getattr(reducer, field.name))
        for key, reducer in totals.items()
        for field in fields(reducer)
    }


def from_state(state: dict[Key, np.ndarray]) -> Totals:
    kinds = {kind.__name__: kind for kind in Reducer.__subclasses__()}
    parts: dict[tuple[str, Key], dict[str, np.ndarray]] = {}
    for (kind, field, *key), value in state.items():
        parts.setdefault((kind, tuple(key)), {})[field] = value
    return {key: kinds[kind](**values) for (kind, key), values in parts.items()}
