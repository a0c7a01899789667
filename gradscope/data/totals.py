"""Rows of a table that sum up the others."""

import math
import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gradscope.data.grid import Grid

LAST_ROWS = 4  # the most that may be summaries
_COLUMNS = 16
_STEP = 10_000
# How seldom a row of data would match the sums as well as this one does.
_SUSPECT, _CERTAIN = 3e-4, 1e-6
# What a spreadsheet or pandas calls such a row.
_SUMMARY = re.compile(
    r"(grand |sub ?)?(totals?|sum|mean|average|avg|median)|totaa?le?|summe|(ins)?gesamt(summe)?"
    r"|suma|somme|mittelwert|durchschnitt|moyenne|promedio|итого|всего|合計|合计|总计|합계",
    re.IGNORECASE,
)
# These say nothing alone, since Max is a name.
_STATISTIC = re.compile(r"min(imum)?|max(imum)?|std?\.? ?dev|std|sd|count", re.IGNORECASE)


class Summary(NamedTuple):
    start: int  # its first row
    sign: str
    certain: bool


def find_summary(grid: Grid, length: int) -> Summary | None:
    """The rows at the end."""
    if length < 3 or "number" not in grid.kinds:
        return None
    if words := _summary_words(grid, length):
        start = length - len(words)
        chance = min(_chance_of_sums(grid, row, range(start)) for row in range(start, length))
        return Summary(start, f"is called {words[0]!r}", certain=chance < 1)
    sign = "holds the sums of the rows above"
    if length > 3 and (chance := _chance_of_sums(grid, length - 1, range(length - 1))) < _SUSPECT:
        return Summary(length - 1, sign, chance < _CERTAIN)
    for row in range(max(3, length - LAST_ROWS), length - 1):  # other summaries may follow it
        if _chance_of_sums(grid, row, range(row), large=True) < _CERTAIN:
            return Summary(row, sign, certain=False)
    return None


def find_subtotal(grid: Grid, length: int) -> int | None:
    """An early row that is called a total, and is that of all the rows above it or below it."""
    for titles in _titles(grid, grid.sample[grid.sample < length], length):
        row = next((n for n, title in enumerate(titles) if _SUMMARY.fullmatch(title)), None)
        if row is not None and "number" in grid.kinds:
            others = range(row) if row else range(1, length)
            if len(others) > 1 and _chance_of_sums(grid, row, others) < _SUSPECT:
                return row
    return None


def _titles(grid: Grid, rows: np.ndarray, length: int) -> list[list[str]]:
    """The texts of each column that may name these rows."""
    titles = grid.cells(list(range(min(3, len(grid.names)))), rows).astype(object)
    if names := grid.own_names(length):
        titles = np.column_stack([names.array.take(rows), titles])
    return [[c.strip().rstrip(":") if isinstance(c, str) else "" for c in own] for own in titles.T]


def _summary_words(grid: Grid, length: int) -> list[str]:
    """The titles of the last rows, while they are such as "Total", and no row of data has them."""
    first = max(2, length - LAST_ROWS)
    rows = np.union1d(grid.sample[grid.sample < first], np.arange(first, length))
    for texts in _titles(grid, rows, length):
        words: list[str] = []
        while len(words) < length - first and (
            _SUMMARY.fullmatch(texts[-1]) or _STATISTIC.fullmatch(texts[-1])
        ):
            words.insert(0, texts.pop())
        if [word for word in words if _STATISTIC.fullmatch(word)] == words[:1]:
            words = words[1:]
        if words and len(set(words)) == len(words) and not set(words) & set(texts):
            return words
    return []


def _chance_of_sums(grid: Grid, total: int, rows: range, large: bool = False) -> float:
    """Roughly how likely a row of data is to lie as near the sums of `rows` as row `total` does.

    With `large`, a row of the usual size is taken for data at once.
    """
    numeric = [column for column, kind in enumerate(grid.kinds) if kind == "number"]
    columns, count = numeric[:: max(1, len(numeric) // _COLUMNS)], len(rows)
    [row] = grid.numbers(columns, np.array([total]), strict=False)
    sums, sizes, squares, filled = np.zeros((4, len(columns)))
    whole, positive = np.ones((2, len(columns)), bool)
    first = min(count, len(grid.sample))
    edges = [0, *range(first, count, _STEP), count]
    with np.errstate(all="ignore"):
        for start, stop in pairwise(edges):
            values = grid.numbers(columns, rows.start + np.arange(start, stop), strict=False)
            values = np.where(np.isfinite(values), values, 0)
            sums, sizes = sums + values.sum(0), sizes + abs(values).sum(0)
            squares, filled = squares + (values**2).sum(0), filled + (values != 0).sum(0)
            whole, positive = whole & (values % 1 == 0).all(0), positive & (values >= 0).all(0)
            # A total stands out from a long table, so most need not be read to the end.
            passed = positive & (sums >= 1.01 * row)
            usual = (large or count > 50 * first) & (abs(row) <= 5 * np.sqrt(squares / stop))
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
