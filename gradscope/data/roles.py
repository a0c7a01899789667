"""Signs that a column is not what its name or its place suggests."""

import re
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from gradscope.data.cells import is_missing
from gradscope.data.grid import Grid

INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|index", re.IGNORECASE)
_ID = re.compile(
    r"(?i:(^|[\W_])(u?u?id|idx|key|no|nr|row|row_?(num|number|names?)|serial)\.?$|^id[\W_]|^#$)"
    r"|[a-z](Id|ID)$"
)
# Features that may well count the rows: a time, or one of a, b, c or x1, x2.
_STEP = re.compile(
    r".*(time|second|minute|hour|day|week|month|quarter|year|period|step|epoch|cycle|trend).*"
    r"|age|[a-ftx-z]|\D*\d+",
    re.IGNORECASE,
)
# Such as 7.25 kg, USD 7, <5 or (3.2), but no date and no code.
_MEASURE = re.compile(r"([A-Z]{3} |\W{1,2})?\d[\d.,: ]*([^\d ]{0,12}|\D\D?\d+\D?)")
_FEW = 5  # rows, below which numbers differ or rise by chance


def _first(grid: Grid, columns: list[int]) -> np.ndarray:
    # The table's last row may be a total.
    rows = grid.sample[:-1] if len(grid.sample) > _FEW else grid.sample
    return grid.numbers(columns, rows, strict=False)


def plain_ids(grid: Grid, columns: list[int]) -> list[int]:
    """Those called `id`, and those called like it that count the rows."""
    return [
        column
        for column in columns
        if grid.names[column].casefold() == "id"
        or (_ID.search(grid.names[column]) and _counts(_first(grid, [column]).ravel()))
    ]


def codes(grid: Grid, columns: list[int]) -> list[int]:
    """Those that hold digits as text, as ids and postcodes are kept."""
    quoted = [column for column in columns if column in grid.quoted]
    return [n for n in quoted if all(map(str.isdecimal, grid.texts([n], grid.sample)[:, 0]))]


def _counts(values: np.ndarray) -> bool:
    return len(values) >= _FEW and bool((np.diff(values) == 1).all())


def stand_ins(grid: Grid, columns: list[int], left: list[int]) -> list[int]:
    """The inputs that may be row ids. It takes less to suspect one if a feature is missing."""
    columns = [column for column in columns if grid.kinds[column] == "number"]
    left = [column for column in left if not INDEX.fullmatch(grid.names[column])]
    others = {_likeness(grid, column) for column in left}
    leading = next((n for n, name in enumerate(grid.names) if not INDEX.fullmatch(name)), None)
    found = []
    for column, values in zip(columns, _first(grid, columns).T if columns else (), strict=True):
        name, many = grid.names[column], len(values) >= _FEW
        with np.errstate(invalid="ignore"):
            distinct = (values % 1 == 0).all() and len(set(values)) == len(values)
            crowded = len(values) ** 2 > 10 * np.ptp(values) > 80  # where a feature would repeat
            serial = many and ((np.diff(values) > 0).all() or values.min() >= 1000 or crowded)
        first = many and column == leading
        counter = _counts(values) and values[0] in (0, 1) and not _STEP.fullmatch(name)
        signs = (
            _ID.search(name) and (many or others),
            "measure" in others and (serial or first),
            "category" in others and (_counts(values) or (serial and first)),
            counter and (others or (first and len(columns) > 1)),
        )
        named = name.casefold() == "id" or (_ID.search(name) and "measure" in others)
        if named or (distinct and any(signs)):
            found.append(column)
    return found


def _likeness(grid: Grid, column: int) -> str:
    """What a column that was left out holds: a "measure", a "category", or the rows' "names"."""
    cells = [str(cell).strip() for cell in grid.cells([column], grid.sample)[:, 0]]
    present = [cell for cell in cells if not is_missing(cell)]
    if _ID.search(grid.names[column]):
        return "names"
    measures = sum(bool(_MEASURE.fullmatch(cell)) for cell in present)
    if 4 * measures > len(present) and not codes(grid, [column]):
        return "measure"
    return "names" if len(set(present)) == len(present) > 0 else "category"


def may_be_coordinate(grid: Grid, x: int, y: int) -> bool:
    """Whether neither its values nor its place shows that the column `y` holds labels."""
    if not grid.kinds[x] == grid.kinds[y] == "number":
        return False
    last = max(column for column, kind in enumerate(grid.kinds) if kind == "number")
    if y == last and x < y - 1:
        return False
    across, up = _first(grid, [x, y]).T
    binary = [np.isin(values, (0, 1)).all() for values in (across, up)]
    classes = [np.isin(values, range(100)).all() for values in (across, up)]
    repeated = 2 * len(set(up)) <= len(up)
    return not ((binary[1] and not binary[0]) or (classes[1] and repeated and not classes[0]))


def ordered_by_encoding(names: Iterable[str]) -> tuple[str, str] | None:
    """Two names that another encoding could swap. All encodings put ASCII first."""
    for first, second in pairwise(sorted(names)):
        shared = next((n for n, letter in enumerate(first) if letter != second[n]), len(first))
        # In Shift-JIS, the second byte of a character may be an ASCII letter.
        if shared < len(first) and not first[max(0, shared - 1) : shared + 1].isascii():
            return first, second
    return None
