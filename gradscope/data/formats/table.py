"""CSV and TSV files, as programs, people and spreadsheets save them."""

import io
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from gradscope.data.arrays import Array
from gradscope.data.columns import Columns
from gradscope.data.formats.cells import number, plain_numbers
from gradscope.data.formats.layout import SEPARATORS, find_layout
from gradscope.data.formats.records import Records, decode, first_lines, open_text, wide_encoding
from gradscope.data.log import Log
from gradscope.data.options import DataOptions, rows_needed
from gradscope.errors import GradscopeError

CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
MARKUP = re.compile(r"\s*[(\[{<|]")  # a literal in code, or a table in Markdown
SUMMARY = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)
HEAD_BYTES = 256 * 1024
CELLS_AT_ONCE = 100_000


class Cells(Array):
    """Some columns of a text table, parsed as their rows are asked for."""

    def __init__(
        self, records: Records, columns: list[int], shape: tuple[int, ...], dtype: str
    ) -> None:
        self.records, self.columns = records, columns
        self.shape, self.dtype = (len(records.starts), *shape), np.dtype(dtype)

    def take(self, rows: np.ndarray) -> np.ndarray:
        step = max(1, CELLS_AT_ONCE // len(self.columns))
        parts = [self._parse(rows[start : start + step]) for start in range(0, len(rows), step)]
        with np.errstate(over="ignore"):  # reported as non-finite
            return np.concatenate(parts).astype(self.dtype).reshape(len(rows), *self.shape[1:])

    def _parse(self, rows: np.ndarray) -> np.ndarray:
        layout = self.records.layout
        cells = [record[column] for record in self.records.read(rows) for column in self.columns]
        if self.dtype == object:
            return np.array([cell.strip().replace("\r\n", "\n") for cell in cells], object)
        points = layout.separator != ";"
        values = plain_numbers(cells, layout.mark, points)
        if values is None:
            values = np.empty(len(cells))
            for position, cell in enumerate(cells):
                try:
                    values[position] = number(cell, layout.mark, points)
                except ValueError as error:
                    row, column = divmod(position, len(self.columns))
                    raise GradscopeError(
                        f"row {rows[row]} of {self.records.name} (line "
                        f"{self.records.lines[rows[row]]}) holds {cell[:40]!r} in column "
                        f"{layout.names[self.columns[column]]!r}, which {error}.\n"
                        "Fix the cell, or choose other columns with --x and --y."
                    ) from error
        return values


class Table(Columns):
    def __init__(self, path: Path, options: DataOptions, resources: ExitStack) -> None:
        super().__init__(str(path), options, resources)
        file = open_text(path, resources, self.log)
        layout = find_layout(first_lines(file, self.name))
        if layout is None:
            raise GradscopeError(f"{path} is empty: it holds only blank lines.")
        self.names, self.kinds = layout.names, layout.kinds
        self.records = Records(file, self.name, layout)
        if not self.records.scan(1):
            raise GradscopeError(f"{path} has a header but no rows of data.")
        for happened, text in (
            (layout.separator not in ",\t", f"{SEPARATORS[layout.separator]} separate the columns"),
            (layout.mark == ",", "commas are read as decimal marks"),
            (layout.titles, f"skipped {layout.titles} line(s) of title above the table"),
            (not layout.has_header, "no header, so the columns are named 0, 1, 2 and so on"),
        ):
            if happened:
                self.log.note(f"{path}: {text}")

    def prepare(self, every_row: bool, log: Log) -> None:
        last = self.records.scan(None if every_row else rows_needed(self.options)) - 1
        if SUMMARY.fullmatch(cell := next(self.records.read(np.array([last])))[0].strip()):
            log.warn(
                f"row {last} of {self.name} starts with {cell!r}. If it sums up the table, "
                f"leave it out with --slice 0:{last}."
            )
        if self.records.empty:
            log.note(f"{self.name}: skipped {self.records.empty} empty row(s), which get no number")

    def array(self, columns: list[int], shape: tuple[int, ...], dtype: str) -> Array:
        return Cells(self.records, columns, shape, dtype)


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
        head = file.read(HEAD_BYTES)
    encoding = wide_encoding(head)
    text = head.decode(encoding, "replace") if encoding else decode(head)
    lines = io.StringIO(text.removeprefix("\ufeff"), newline=None).readlines()
    return (lines[:-1] if len(head) == HEAD_BYTES else lines)[:200]


def claims(path: Path, head: bytes | None) -> bool:
    if head is None:
        return False
    if CONTROL.search(head[:4096].decode(wide_encoding(head) or "latin-1", "replace")):
        return False
    if re.match(rb"\s*(<!doctype|<html|<\?xml|[\[{]\s*[\"{\[])", head, re.IGNORECASE):
        return False
    # A table of text alone cannot be told from prose, so there the name decides.
    return _named_so(path) or _looks_tabular(_lines(path))


def holds_data(path: Path) -> bool:
    layout = find_layout(_lines(path))
    if layout is None:  # a header longer than the sample, or blank lines
        return path.stat().st_size > HEAD_BYTES
    # `show --csv` exports a table too, but a result is not data.
    exported = layout.names[:2] == ["index", "loss"]
    return not exported and (_named_so(path) or (len(layout.names) > 1 and layout.separator != " "))


def read(path: Path, options: DataOptions, resources: ExitStack) -> Table:
    return Table(path, options, resources)
