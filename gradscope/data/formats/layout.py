"""Work out a text table's separator, header and kinds of column from its first lines."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradscope.data import limits
from gradscope.data.cells import decimal_mark, is_fraction, is_number, is_word, kind_of
from gradscope.data.formats.headers import Row, is_header, is_second_header, names_labels

if TYPE_CHECKING:
    from _csv import Reader

# In order of preference: a comma may be a decimal mark, and the others may not.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
SAMPLE_CELLS = 40_000
Rows = list[tuple[int, Row]]  # each with the number of lines before it
_SPACE = " \t\n\xa0\x1a"  # DOS ends a file with the last of these
_NOTE = re.compile(r"\s*(# |[*(©†`]|--|[^\W\d]+( \w+){0,2} ?:( |$))")


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]  # "" for a column that the header leaves unnamed
    has_header: bool
    doubtful: Row | None  # the first row, if it may be names and may be data
    titles: int  # rows above the header
    units: bool  # a row of them lies under the header
    skipped_lines: int  # before the first row of data
    kinds: list[str]  # "number", "text" or "empty"
    mark: str | None  # the decimal mark, where a cell shows it
    regularity: float  # the share of rows that have every column

    def reader(self, lines: Iterable[str]) -> "Reader":
        return _reader(lines, self.separator)

    def footer(self, last: list[Row], gaps: Collection[int]) -> int:
        """How many of the file's last rows are notes. Those in `gaps` follow an empty row."""
        start = len(last)
        while start > 1 and not self._may_be_data(last[start - 1]):
            start -= 1
        apart = gaps if 2 * len(gaps) <= len(last) else ()  # some files are double-spaced
        opens = (n for n in range(start, len(last)) if n in apart or self._opens_footer(last[n]))
        return len(last) - next(opens, len(last))

    def _may_be_data(self, row: Row) -> bool:
        numeric = [cell for cell, kind in zip(row, self.kinds, strict=False) if kind == "number"]
        if not is_word(next(cell for cell in row if cell.strip())):
            return True
        if len(row) != len(self.names):
            return any(map(is_fraction, numeric))
        if numeric:
            return any(map(is_number, numeric))
        # Among text alone, a note has only its first cell filled.
        return "text" not in self.kinds[1:] or not is_blank(row[1:])

    def _opens_footer(self, row: Row) -> bool:
        """Whether it is surely no row that was cut short, or whose numbers are missing."""
        alone = len(self.names) > 1 and is_blank(row[1:])
        phrase = " " in row[0].strip() and self.kinds.count("number") > 1
        short = len(row) < len(self.names)
        numeric = self.kinds[0] == "number"
        labelled = _NOTE.match(row[0]) and (short or "number" in self.kinds)
        return bool(labelled or (numeric and (alone or short)) or (phrase and len(row) == 1))


def is_blank(row: Row) -> bool:
    return not (row and row[0].strip(_SPACE)) and not "".join(row).strip(_SPACE)


def _reader(lines: Iterable[str], separator: str) -> "Reader":
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))  # it has no local limit
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _rows(lines: list[str], separator: str) -> Rows:
    reader = _reader(lines, separator)
    rows, before, cells = [], 0, 0
    try:
        for row in reader:
            if not is_blank(row):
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


def _kinds(rows: list[Row]) -> list[str]:
    return [kind_of(column) for column in zip(*rows, strict=True)]


def _is_title(row: Row, width: int, used: int) -> bool:
    filled = sum(bool(cell.strip()) for cell in row)
    sparse = bool(row[0].strip()) and 2 * filled <= used
    # A row of data with empty cells starts with a number, or has one among few words.
    return is_word(row[0]) and (len(row) != width or (sparse and not any(map(is_fraction, row))))


def _holds_data(row: Row, kinds: list[str]) -> bool:
    return len(row) == len(kinds) and any(
        kind == "number" and is_number(cell) for cell, kind in zip(row, kinds, strict=True)
    )


def _naming(row: Row) -> tuple[bool, bool]:
    """Of two rows above the data, the greater holds the columns' names."""
    return names_labels(row), all(cell.strip() for cell in row[1:]) and len(set(row)) == len(row)


def find_layout(lines: list[str], header: bool | None = None) -> Layout | None:
    """None when the lines hold no cells at all. `header` is what the user has stated."""
    separator, rows = _split(lines) if lines else (",", [])
    if not rows:
        return None
    width, _ = _width(rows)
    used = max(sum(bool(cell.strip()) for cell in row) for _, row in rows if len(row) == width)
    titles = len(list(itertools.takewhile(lambda r: _is_title(r[1], width, used), rows[:-1])))
    # The scan of the whole file refuses a first row of another width.
    first = [*rows[titles][1], *[""] * width][:width]
    body = [row for _, row in rows[titles + 1 :] if len(row) == width]
    kinds = _kinds(body or [first])
    verdict = is_header(first, kinds, body)
    names, start, units = first, titles + 1, False
    short = rows[titles - 1][1] if titles else []
    if len(short) == width - 1 > 1 and header is not False and not verdict:
        # The header lacks a cell: for a closing separator, or for R's row names.
        names = [*short, ""] if kinds[-1] == "empty" else ["", *short]
        verdict, start, titles = True, titles, titles - 1
    elif (verdict := verdict if header is None else header) is False:
        while titles and _holds_data(rows[titles - 1][1], kinds):  # it only has empty cells
            titles -= 1
        names, start = [str(i) for i in range(width)], titles
    elif body[1:] and rows[start][1] is body[0] and is_second_header(body[0], kinds, body[1:]):
        second, start, kinds = body[0], start + 1, _kinds(body[1:])
        if _naming(second) > _naming(first):
            names, titles = second, titles + 1
        else:
            units = True
    data = [row for _, row in rows[start:] if len(row) == width]
    numeric = [i for i, kind in enumerate(kinds) if kind == "number"]
    return Layout(
        separator,
        [names[0].removeprefix("# ").strip(), *(name.strip() for name in names[1:])],
        verdict is not False,
        first if verdict is None else None,
        titles,
        units,
        rows[start][0] if start < len(rows) else len(lines),
        kinds,
        decimal_mark(row[i] for row in data for i in numeric),
        _width(rows[start:] or rows)[1],
    )
