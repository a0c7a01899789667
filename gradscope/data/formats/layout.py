"""Work out a text table's separator, header and kinds of column from its first lines."""

import csv
import itertools
import re
from collections import Counter
from dataclasses import dataclass

from gradscope.data import keys
from gradscope.data.formats.cells import decimal_mark, is_missing, is_number, is_word

# In order of preference: a comma may be a decimal mark, and the others may not.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
SAMPLE_CELLS = 40_000
Rows = list[tuple[int, list[str]]]  # each with the number of lines before it


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]  # "" for a column that the header leaves unnamed
    has_header: bool
    titles: int  # rows above the header
    skipped_lines: int  # before the first row of data
    kinds: list[str]  # "number", "text" or "empty"
    mark: str | None  # the decimal mark, where a cell shows it
    regularity: float  # the share of rows that have every column


def _rows(lines: list[str], separator: str) -> Rows:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, before, cells = [], 0, 0
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                rows.append((before, row))
                cells += len(row)
            before = reader.line_num
            if cells > SAMPLE_CELLS and len(rows) > 8:
                break
    except csv.Error:
        pass  # the scan of the whole file names the line
    return rows


def _width(rows: Rows) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it."""
    counts = Counter(len(row) for _, row in rows)
    width = max(counts, key=lambda size: (counts[size], size), default=0)
    return width, counts[width] / max(1, len(rows))


def _split(lines: list[str]) -> tuple[str, Rows]:
    if declared := re.fullmatch(r'"?sep=([\t;|,])"?\s*', lines[0]):  # Excel's hint
        return declared[1], _rows(["", *lines[1:]], declared[1])
    splits = {separator: _rows(lines, separator) for separator in SEPARATORS}
    if not splits[" "] or not all(is_number(cell) for cell in splits[" "][-1][1] if cell):
        del splits[" "]  # spaces separate only bare numbers, as numpy.savetxt writes them
    shapes = {separator: _width(rows) for separator, rows in splits.items()}
    # One column of decimal commas under a header is not two columns.
    rows = splits[","]
    if shapes[","][0] == 2 and len(rows[0][1]) == 1 and len(rows) > 1:
        joined = [",".join(row) for _, row in rows[1:]]
        if all(map(is_number, joined)):
            return ";", splits[";"]
    wide = [separator for separator, (width, _) in shapes.items() if width > 1]
    spaces_last = [separator for separator in wide if separator != " "] or wide
    best = max(spaces_last, key=lambda separator: shapes[separator][1], default=",")
    return best, splits[best]


def _kind(cells: tuple[str, ...]) -> str:
    present = [cell for cell in cells if not is_missing(cell)]
    if not present:
        return "empty"
    return "number" if 2 * sum(map(is_number, present)) >= len(present) else "text"


def _is_title(row: list[str], width: int, used: int) -> bool:
    filled = sum(bool(cell.strip()) for cell in row)
    sparse = bool(row[0].strip()) and 2 * filled <= used
    # A row of data with empty cells starts with a number, or has one among few words.
    return is_word(row[0]) and (len(row) != width or (sparse and not any(map(_fraction, row))))


def _fraction(cell: str) -> bool:
    return ("." in cell or "," in cell) and is_number(cell)


def _is_header(row: list[str], kinds: list[str], body: list[list[str]]) -> bool:
    over_numbers = [cell.strip() for cell, k in zip(row, kinds, strict=True) if k == "number"]
    words = sum(map(is_word, over_numbers))
    if words:  # unless this is a row of data with a slip in it
        return 2 * words >= len(over_numbers) or not any(map(_fraction, row))
    if not over_numbers or any(keys.has_role(cell, ("y", *keys.LABELS)) for cell in row):
        return True
    # pandas names columns 0, 1, 2 when it has nothing better.
    counted = [cell for cell in over_numbers if cell]
    counting = len(counted) > 1 and counted == [str(i) for i in range(len(counted))]
    return counting and (not row[0] or (bool(body) and all(map(_fraction, body[0][:2]))))


def find_layout(lines: list[str], header: bool | None = None) -> Layout | None:
    """None when the lines hold no cells at all."""
    separator, rows = _split(lines) if lines else (",", [])
    if not rows:
        return None
    width, _ = _width(rows)
    used = max(sum(bool(cell.strip()) for cell in row) for _, row in rows if len(row) == width)
    titles = len(list(itertools.takewhile(lambda r: _is_title(r[1], width, used), rows[:-1])))
    above, rows = rows[:titles], rows[titles:]
    first, body = rows[0][1], [row for _, row in rows[1:] if len(row) == width]
    if len(first) != width:
        first = [*first, *[""] * width][:width]  # the scan of the whole file refuses it
    kinds = [_kind(column) for column in zip(*(body or [first]), strict=True)]
    has_header = _is_header(first, kinds, body) if header is None else header
    names = first if has_header else [str(i) for i in range(width)]
    data = rows[1:] if has_header else rows
    if not has_header and above and width > 2 and len(short := above[-1][1]) == width - 1:
        # The header lacks a cell: for a closing separator, or for R's row names.
        names = [*short, ""] if kinds[-1] == "empty" else ["", *short]
        has_header, titles = True, titles - 1
    numeric = [i for i, kind in enumerate(kinds) if kind == "number"]
    return Layout(
        separator,
        [names[0].removeprefix("# ").strip(), *(name.strip() for name in names[1:])],
        has_header,
        titles,
        data[0][0] if data else len(lines),
        kinds,
        decimal_mark(row[i] for _, row in data if len(row) == width for i in numeric),
        _width(rows)[1],
    )
