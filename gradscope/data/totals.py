"""Rows at the end of a table that sum up the others."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gradscope.data.cells import SUMMARY
from gradscope.data.grid import Grid

LAST_ROWS = 4  # the most that may be summaries
_COLUMNS = 16
_STEP = 10_000
# How seldom a row of data would match the sums as well as this one does.
_SUSPECT, _CERTAIN = 3e-4, 1e-6


class Summary(NamedTuple):
    start: int  # its first row
    sign: str
    certain: bool


def find_summary(grid: Grid, length: int) -> Summary | None:
    numeric = [column for column, kind in enumerate(grid.kinds) if kind == "number"]
    if length < 3 or not numeric:
        return None
    words = _summary_words(grid, length)
    start = length - max(1, len(words))
    columns = numeric if len(numeric) <= _COLUMNS else numeric[:: len(numeric) // _COLUMNS]
    last = grid.numbers(columns, np.arange(start, length), strict=False)
    chance = min(_chance_of_sums(grid, columns, start, row) for row in last)
    if words:
        return Summary(start, f"is called {words[0]!r}", certain=chance < 1)
    if chance < _SUSPECT and start > 2:
        return Summary(start, "holds the sums of the rows above", chance < _CERTAIN)
    return None


def _summary_words(grid: Grid, length: int) -> list[str]:
    """The titles of the last rows, while they are such as "Total", and no row of data has them."""
    first = max(2, length - LAST_ROWS)
    rows = np.union1d(grid.sample[grid.sample < first], np.arange(first, length))
    titles = grid.cells(list(range(min(3, len(grid.names)))), rows).astype(object)
    if names := grid.own_names(length):
        titles = np.column_stack([names.array.take(rows), titles])
    for column in titles.T:
        texts = [cell.strip().rstrip(":") if isinstance(cell, str) else "" for cell in column]
        words: list[str] = []
        while len(words) < length - first and SUMMARY.fullmatch(texts[-1]):
            words.insert(0, texts.pop())
        if words and len(set(words)) == len(words) and not set(words) & set(texts):
            return words
    return []


def _chance_of_sums(grid: Grid, columns: list[int], count: int, row: np.ndarray) -> float:
    """Roughly how likely a row of data is to lie as near the sums of the first `count` rows."""
    sums, sizes, squares, filled = np.zeros((4, len(columns)))
    whole, positive = np.ones((2, len(columns)), bool)
    first = min(count, len(grid.sample))
    edges = [0, *range(first, count, _STEP), count]
    with np.errstate(all="ignore"):
        for start, stop in pairwise(edges):
            values = grid.numbers(columns, np.arange(start, stop), strict=False)
            values = np.where(np.isfinite(values), values, 0)
            sums, sizes = sums + values.sum(0), sizes + abs(values).sum(0)
            squares, filled = squares + (values**2).sum(0), filled + (values != 0).sum(0)
            whole, positive = whole & (values % 1 == 0).all(0), positive & (values >= 0).all(0)
            # A total stands out from a long table, so most need not be read to the end.
            passed = positive & (sums > 1.01 * row)
            usual = (count > 50 * first) & (abs(row) <= 5 * np.sqrt(squares / stop))
            if (passed | usual | np.isnan(row)).all():
                return 1
        mean = sums / count
        slack = 1e-3 * abs(sums) + 0.02 * sizes / count  # the cells may be rounded
        told = np.isfinite(row) & (filled > 1)
        near = told & (abs(row - sums) <= slack)
        window = np.maximum(np.fmax(abs(row - sums), slack / 20), 0.5 * whole)
        spread = np.maximum(np.sqrt(abs(squares / count - mean**2)), window)
        each = 0.8 * window / spread / (1 + ((sums - mean) / spread) ** 2)
    return min(1, float(each[near].prod()) * math.comb(int(told.sum()), int(near.sum())))
