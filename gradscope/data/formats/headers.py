"""Whether the first rows of a text table are names and units, or data."""

import re
from collections.abc import Sequence

import numpy as np

from gradscope.data import keys
from gradscope.data.cells import is_fraction, is_number, is_word, readings

Row = list[str]
_UNIT = re.compile(r"(?![#<>~]|[+-]?[\d.]|(?i:unknown|missing|error|pending)).+|1/.+|10\^.+")


def names_labels(row: Row) -> bool:
    return any(keys.plain(cell) in map(keys.plain, ("y", *keys.LABELS)) for cell in row)


def _recurs(cell: str, column: int, body: Sequence[Row]) -> bool:
    return any(row[column].strip() == cell.strip() for row in body)


def is_header(row: Row, kinds: list[str], body: list[Row]) -> bool | None:
    """None where the row shows signs of both."""
    numeric = [column for column, kind in enumerate(kinds) if kind == "number"]
    words = [column for column in numeric if is_word(row[column])]
    numbers = [column for column in numeric if is_number(row[column])]
    fresh = [cell for n, cell in enumerate(row) if cell.strip() and not _recurs(cell, n, body)]
    if names_labels(fresh) or (words and len(words) >= len(numbers)):
        # A word that comes again below marks missing values, unless the whole row comes again.
        gaps = words and row not in body and all(_recurs(row[n], n, body) for n in words)
        return None if gaps else True
    if not numeric:
        recurs = len(fresh) < sum(bool(cell.strip()) for cell in row) and row not in body
        return None if recurs or any(len(cell.split()) > 4 for cell in row) else True
    if not (numbers and body):
        return False
    if not row[0].strip() and _is_index([other[0] for other in body]):
        return True
    verdict = _numbers_are_names([row[n] for n in numbers], [[r[n] for n in numbers] for r in body])
    if words and not verdict:  # names that are mostly numbers, or data with a slip in it
        return None if verdict is None or not any(map(is_fraction, row)) else False
    return verdict


def _is_index(cells: list[str]) -> bool:
    """pandas leaves the cell above its index empty."""
    plain = all(cell.strip().isdecimal() or is_word(cell) for cell in cells)
    counted = cells == [str(number) for number in range(len(cells))]
    return plain and len(set(cells)) == len(cells) and (counted or all(map(is_word, cells)))


def _value(cell: str) -> float:
    return next(iter(readings(cell).values()), np.nan)


def _evenly_spaced(values: np.ndarray) -> np.ndarray:
    steps = np.diff(values)
    return np.asarray(np.isclose(steps, steps[..., :1], atol=0).all(-1) & steps.all(-1))


def _in_series(rows: np.ndarray) -> np.ndarray:
    """Which rows run as years, wavelengths or pandas's 0, 1, 2 do."""
    count = rows.shape[1]
    if count < 3:
        return np.asarray((rows == np.arange(count)).all(1))
    rising, falling = (np.diff(rows) > 0).all(1), (np.diff(rows) < 0).all(1)
    return np.asarray(rising | falling if count > 7 else _evenly_spaced(rows))


def _are_years(rows: np.ndarray) -> np.ndarray:
    steps = np.diff(rows)
    ordered = (steps > 0).all(1) | (steps < 0).all(1)
    return np.asarray(np.isin(rows, range(1950, 2051)).all(1) & ordered)


def _numbers_are_names(cells: Row, body: list[Row]) -> bool | None:
    first, below = np.array([*map(_value, cells)]), np.array([[*map(_value, r)] for r in body])
    if len(set(first)) < len(first):
        return False
    with np.errstate(all="ignore"):
        # A column of times or ids that runs through the first row.
        trend = _evenly_spaced(np.vstack([first, below[:8]]).T) & (len(below) > 1)
        low, high = np.fmin.reduce(below), np.fmax.reduce(below)
        beyond = np.maximum(low - first, first - high)
        far = (beyond > 3 * (high - low)) & (len(below) > 3)
        alike = _in_series(below).mean()
        series = _in_series(first[None])[0] and alike < 0.1
        years = _are_years(first[None])[0] and _are_years(below).mean() < 0.1
    if trend.all():
        return False
    # Whole numbers above columns that never have one.
    bare = [
        cell.strip().isdecimal() and not any(row[n].strip().lstrip("-").isdecimal() for row in body)
        for n, cell in enumerate(cells)
    ]
    count, many = len(cells), len(below) > 3
    unlike, outside = (far | bare).mean() > 0.6, many and (beyond > 0).mean() > 0.6
    counting = [cell.strip() for cell in cells] == [str(number) for number in range(count)]
    if count == 1:
        return None if counting and unlike and many else False
    if ((series or counting) and unlike) or (counting and outside and count > 3):
        return None if trend.any() else True
    if counting:
        usual = alike > 0.5 or (count == 2 and (alike > 0.1 or np.isin(below, (0, 1)).all()))
        return False if usual else None
    return None if years or (series and (outside or count > 3)) or (unlike and many) else False


def is_second_header(row: Row, kinds: list[str], body: list[Row]) -> bool:
    """Whether the row under the names holds units, or more names, where the numbers should be."""
    if not "".join(row).strip(" -–"):
        return True
    numeric = [column for column, kind in enumerate(kinds) if kind == "number"]
    words = [column for column in numeric if is_word(row[column])]
    ones = [row[column].strip() for column in numeric if is_number(row[column])]
    if not words or set(ones) - {"1"} or len(ones) >= len(words):  # a pure number's unit is 1
        return False
    units = [n for n in words if _UNIT.fullmatch(row[n].strip()) and not _recurs(row[n], n, body)]
    if 2 * len(units) <= len(words):
        return False
    return len(words) > 1 or names_labels(row) or sum(map(is_word, row)) == 1
