"""Summaries of rows. They are immutable and they merge, so they can be saved and shared out."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gradscope.store import Key

MOST_ROWS = 100  # that a RowSet lists


@dataclass(frozen=True)
class Reducer:
    """Once settled, it holds nothing but arrays."""

    def merge(self, other: Self) -> Self:
        raise NotImplementedError

    def settled(self) -> Self:
        return self


Totals = dict[Key, Any]  # of Reducers


@dataclass(frozen=True)
class Sum(Reducer):
    value: np.ndarray

    def merge(self, other: Self) -> Self:
        return type(self)(np.add(self.value, other.value, dtype=np.float64))


@dataclass(frozen=True)
class Joined(Reducer):
    values: np.ndarray

    def merge(self, other: Self) -> Self:
        return type(self)(np.concatenate([self.values, other.values]))


@dataclass(frozen=True)
class Spread(Reducer):
    """Merged by the pairwise update of Chan, Golub and LeVeque, which does not cancel."""

    count: np.ndarray
    total: np.ndarray
    deviations: np.ndarray  # the summed squared distances from the mean

    def merge(self, other: Self) -> Self:
        count = self.count + other.count
        mine, theirs = self.total.astype(np.float64), other.total.astype(np.float64)
        gap = theirs / np.maximum(other.count, 1) - mine / np.maximum(self.count, 1)
        added = gap**2 * (self.count / count * other.count)
        return type(self)(count, mine + theirs, added + self.deviations + other.deviations)


@dataclass(frozen=True)
class TableSpread(Reducer):
    """Spread for some rows of a table, each over the examples that touch it."""

    ids: np.ndarray
    count: np.ndarray
    total: np.ndarray
    deviations: np.ndarray
    # Batches wait until they hold as many ids as we do, so that each costs only its own size.
    waiting: tuple["TableSpread", ...] = ()

    def merge(self, other: Self) -> Self:
        joined = replace(self, waiting=(*self.waiting, other.settled()))
        due = sum(len(batch.ids) for batch in joined.waiting) > len(self.ids)
        return joined.settled() if due else joined

    def settled(self) -> Self:
        if not self.waiting:
            return self
        batches: list[TableSpread] = [self, *self.waiting]
        ids = np.unique(np.concatenate([batch.ids for batch in batches]))
        arrays = [np.zeros((len(ids), a.shape[1])) for a in self._arrays()]
        for batch in batches:
            at = np.searchsorted(ids, batch.ids)
            found = Spread(*(array[at] for array in arrays)).merge(Spread(*batch._arrays()))
            for array, values in zip(arrays, vars(found).values(), strict=True):
                array[at] = values
        return type(self)(ids, arrays[0], arrays[1], arrays[2])

    def over(self, examples: int, shape: tuple[int, ...]) -> Spread:
        """For the whole table, counting zeros for the examples that do not touch a row."""
        table = self.settled()
        zeros = np.zeros_like(table.total)
        found = Spread(*table._arrays()).merge(Spread(examples - table.count, zeros, zeros))
        total, deviations = np.zeros(shape), np.zeros(shape)
        total.reshape(-1, zeros.shape[1])[table.ids] = found.total
        deviations.reshape(-1, zeros.shape[1])[table.ids] = found.deviations
        return Spread(np.asarray(float(examples)), total, deviations)

    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.count, self.total, self.deviations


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


@dataclass(frozen=True)
class Top(Reducer):
    """For each of several lists, the `count` highest scores, best first. Ties go by row."""

    count: np.ndarray
    scores: np.ndarray  # (lists, at most count)
    rows: np.ndarray

    @classmethod
    def of(cls, count: int | np.ndarray, scores: np.ndarray, rows: np.ndarray) -> Self:
        scores = np.where(np.isfinite(scores), scores, -np.inf)
        rows = np.broadcast_to(rows, scores.shape)
        best = np.lexsort((rows, -scores))[:, : int(count)]
        return cls(np.asarray(count), *(np.take_along_axis(a, best, 1) for a in (scores, rows)))

    def merge(self, other: Self) -> Self:
        scores, rows = np.hstack([self.scores, other.scores]), np.hstack([self.rows, other.rows])
        return self.of(self.count, scores, rows)

    def above(self, floor: float, number: int = 0) -> list[tuple[int, float]]:
        """The rows and scores of one list."""
        pairs = zip(self.rows[number].tolist(), self.scores[number].tolist(), strict=True)
        return [(row, score) for row, score in pairs if score > floor]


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


def merged(totals: Totals, more: Totals) -> Totals:
    with np.errstate(all="ignore"):  # non-finite gradients are reported, not warned of
        return totals | {k: totals[k].merge(v) if k in totals else v for k, v in more.items()}


def to_state(totals: Totals) -> dict[Key, np.ndarray]:
    return {
        (type(reducer).__name__, field, *key): np.asarray(value)
        for key, reducer in totals.items()
        for field, value in vars(reducer.settled()).items()
        if field != "waiting"
    }


def from_state(state: dict[Key, np.ndarray]) -> Totals:
    kinds = {kind.__name__: kind for kind in Reducer.__subclasses__()}
    parts: dict[tuple[str, Key], dict[str, np.ndarray]] = {}
    for (kind, field, *key), value in state.items():
        parts.setdefault((kind, tuple(key)), {})[field] = value
    return {key: kinds[kind](**values) for (kind, key), values in parts.items()}
