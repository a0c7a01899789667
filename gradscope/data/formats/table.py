"""CSV and TSV files, as programs, people and spreadsheets save them."""

import io
import re
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import TextIO

import numpy as np

from gradscope.data import limits
from gradscope.data.arrays import Array
from gradscope.data.columns import Columns
from gradscope.data.formats.cells import number
from gradscope.data.formats.layout import SEPARATORS, find_layout
from gradscope.data.log import Log
from gradscope.data.options import DataOptions, rows_needed
from gradscope.data.textfile import BLOCK, encoding_of, open_text, read_lines, sample_of
from gradscope.errors import GradscopeError

CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
MARKUP = re.compile(r"\s*[(\[{<|]")  # a literal in code, or a table in Markdown
SUMMARY = re.compile(r'[\s"]*((?:grand )?totals?|sum|mean|average):?[\s"]*(?:[,;|\t]|$)', re.I)
UNDECODED = re.compile("[\udc80-\udcff]")
CELLS_AT_ONCE = 1_000_000


class Cells(Array):
    """Some columns of a text table, parsed as their rows are asked for."""

    def __init__(
        self, table: "Table", columns: list[int], shape: tuple[int, ...], dtype: str, log: Log
    ) -> None:
        self.table, self.records, self.columns, self.log = table, table.records, columns, log
        self.shape, self.dtype = (len(self.records), *shape), np.dtype(dtype)

    def take(self, rows: np.ndarray) -> np.ndarray:
        step = max(32, CELLS_AT_ONCE // len(self.table.names))
        parse = self._texts if self.dtype == object else self._numbers
        parts = [parse(rows[start : start + step]) for start in range(0, len(rows), step)]
        with np.errstate(over="ignore"):  # reported as non-finite
            return np.concatenate(parts).astype(self.dtype).reshape(len(rows), *self.shape[1:])

    def _cells(self, rows: np.ndarray, as_text: bool) -> np.ndarray:
        lines = [record.text for record in self.records.read(rows)]
        return self.records.parse(lines, self.columns, as_text).to_numpy()

    def _texts(self, rows: np.ndarray) -> np.ndarray:
        cells, table = np.frompyfunc(str.strip, 1, 1)(self._cells(rows, True)), self.table
        for place, cell in np.ndenumerate(cells):
            if cell.isascii():
                continue
            if UNDECODED.search(cell):
                raise GradscopeError(
                    f"{self._where(rows, place, cell)} is not valid {table.encoding}.\n"
                    "Name the table's encoding with --encoding, or save it as UTF-8."
                )
            if not (table.options.encoding or table.encoding.startswith("utf")):
                self.log.warn(
                    f"{table.name} is not Unicode, so it is read as {table.encoding}, which gives "
                    f"{cell[:40]!r}. If that is garbled, the text and the order of the classes "
                    "are wrong: name the encoding with --encoding.",
                    topic="encoding",
                )
        return cells

    def _numbers(self, rows: np.ndarray) -> np.ndarray:
        layout = self.records.layout
        points = layout.separator != ";"
        if layout.mark == "." or (points and layout.mark is None):
            cells = self._cells(rows, as_text=False)
            if cells.dtype != object:
                return cells.astype(float)
        # pandas knows one spelling of a number, and does not refuse an ambiguous one.
        cells, value = (
            self._cells(rows, True),
            cache(partial(number, mark=layout.mark, points=points)),
        )
        values = np.empty(cells.shape)
        for place, cell in np.ndenumerate(cells):
            try:
                values[place] = value(cell)
            except ValueError as error:
                raise GradscopeError(
                    f"{self._where(rows, place, cell)} {error}.\n"
                    "Fix the cell, or choose other columns with --x and --y."
                ) from error
        return values

    def _where(self, rows: np.ndarray, place: tuple[int, ...], cell: str) -> str:
        [record], column = self.records.read(rows[[place[0]]]), self.columns[place[1]]
        return (
            f"row {rows[place[0]]} of {self.table.name} (line {record.line}) holds {cell[:40]!r} "
            f"in column {self.table.names[column]!r}, which"
        )


class Table(Columns):
    is_text = True

    def __init__(self, path: Path, options: DataOptions, resources: ExitStack) -> None:
        from gradscope.data.formats.records import Records  # pandas takes a while to import

        super().__init__(str(path), options, resources)
        self.encoding = options.encoding or encoding_of(sample_of(path))
        with open_text(path, self.encoding) as file:
            layout = find_layout(_first_lines(file), options.header)
        if layout is None:
            raise GradscopeError(f"{path} is empty: it holds only blank lines.")
        self.names, self.kinds, self.has_header = layout.names, layout.kinds, layout.has_header
        self.records = Records(resources.enter_context(open_text(path, self.encoding)), layout)
        self.records.scan(1)
        if not len(self.records):
            raise GradscopeError(f"{path} has a header but no rows of data.")
        for happened, text in (
            (self.encoding != "utf_8", f"read as {self.encoding.replace('_', '-').upper()}"),
            (layout.separator not in ",\t", f"{SEPARATORS[layout.separator]} separate the columns"),
            (layout.mark == ",", "commas are read as decimal marks"),
            (layout.titles, f"skipped {layout.titles} line(s) of title above the table"),
            (not layout.has_header, "no header, so the columns are named 0, 1, 2 and so on"),
        ):
            if happened:
                self.log.note(f"{path}: {text}")

    def prepare(self, every_row: bool, log: Log) -> None:
        needed = rows_needed(self.options)
        self.records.scan(None if every_row else needed)
        last = min(len(self.records), needed or len(self.records)) - 1
        if total := SUMMARY.match(next(self.records.read(np.array([last]))).text):
            log.warn(
                f"row {last} of {self.name} starts with {total[1]!r}. If it sums up the table, "
                f"leave it out with --slice 0:{last}."
            )
        if self.records.empty:
            log.note(f"{self.name}: skipped {self.records.empty} empty row(s), which get no number")

    def array(self, columns: list[int], shape: tuple[int, ...], dtype: str, log: Log) -> Array:
        return Cells(self, columns, shape, dtype, log)


def _first_lines(file: TextIO) -> list[str]:
    """Enough to tell the layout."""
    lines = read_lines(file)[:2000]
    while len(lines) < 12 and (more := read_lines(file, 0)):
        lines += more
    for line in lines:
        if max(map(line.count, ",;\t|")) >= limits.COLUMNS or line.count(" ") > 4 * limits.COLUMNS:
            raise GradscopeError(
                f"{file.name} has more columns than the limit of {limits.COLUMNS:,}. "
                "Save it as .npz."
            )
    return lines


def _looks_tabular(lines: list[str]) -> bool:
    """Prose and code have commas too, but not the same number on each line, around numbers."""
    if 2 * sum(bool(MARKUP.match(line)) for line in lines) > len(lines):
        return False
    layout = find_layout(lines)
    if layout is None or layout.titles > 8:
        return False
    return layout.regularity >= 0.8 and "number" in layout.kinds


def _named_so(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".tab")


def _lines(path: Path) -> list[str]:
    """The first whole lines."""
    with path.open("rb") as file:
        head = file.read(BLOCK)
    lines = io.StringIO(_decoded(head).removeprefix("\ufeff"), newline=None).readlines()
    return (lines[:-1] if len(head) == BLOCK else lines)[:200]


def _decoded(head: bytes) -> str:
    return head.decode(encoding_of(head), "replace")


def claims(path: Path, head: bytes | None) -> bool:
    if head is None:
        return False
    if CONTROL.search(_decoded(head[:4096])):
        return False
    if re.match(rb"\s*(<!doctype|<html|<\?xml|[\[{]\s*[\"{\[])", head, re.IGNORECASE):
        return False
    # A table of text alone cannot be told from prose, so there the name decides.
    return _named_so(path) or _looks_tabular(_lines(path))


def holds_data(path: Path) -> bool:
    layout = find_layout(_lines(path))
    if layout is None:  # a header longer than the sample, or blank lines
        return path.stat().st_size > BLOCK
    # `show --csv` exports a table too, but a result is not data.
    exported = layout.names[:2] == ["index", "loss"]
    return not exported and (_named_so(path) or (len(layout.names) > 1 and layout.separator != " "))


def read(path: Path, options: DataOptions, resources: ExitStack) -> Table:
    return Table(path, options, resources)
