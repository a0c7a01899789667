"""CSV and TSV files, as programs, people and spreadsheets save them."""

import re
from contextlib import ExitStack
from operator import itemgetter
from pathlib import Path

import numpy as np

from gradscope.base.errors import Doubt, GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.data import limits
from gradscope.data.columns import Columns
from gradscope.data.formats.layout import SEPARATORS, find_layout
from gradscope.data.formats.records import Records
from gradscope.data.grid import SAMPLE_ROWS
from gradscope.data.log import Log
from gradscope.data.options import DataOptions
from gradscope.data.textfile import BLOCK, Text, first_lines, suffix_of

CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
MARKUP = re.compile(r"\s*[(\[{<|]")  # a literal in code, or a table in Markdown
DOCUMENT = re.compile(r"\s*(<!doctype|<html|<\?xml|[\[{]\s*[\"{\[])", re.IGNORECASE)


class Table(Columns):
    is_text = True

    def __init__(self, path: Path, options: DataOptions, resources: ExitStack) -> None:
        super().__init__(str(path), options, resources)
        self.text = Text(path, options.encoding, resources)
        layout = find_layout(_opening(self.text), options.header)
        if layout is None:
            raise GradscopeError(f"{path} is empty: it holds only blank lines.")
        if layout.doubtful:
            shown = listing((repr(cell[:20]) for cell in layout.doubtful), most=5)
            raise Doubt(
                f"the first row of {path} may be the columns' names, or data: {shown}.\n"
                + Message("Say which with {--header} or {--no-header}.")
            )
        self.names = [name.encode(errors="replace").decode() for name in layout.names]
        self.kinds, self.has_header = layout.kinds, layout.has_header
        self.mark, self.points = layout.mark, layout.separator != ";"
        self.guessed_encoding = self.text.guessed
        self.records = Records(self.text, layout)
        self.sample = np.arange(min(self.length(1), SAMPLE_ROWS))
        if not len(self.sample):
            raise GradscopeError(f"{path} has a header but no rows of data.")
        encoding = self.text.encoding.upper().replace("_", "-")
        for happened, text in (
            (not encoding.startswith("UTF-8"), f"read as {encoding}"),
            (layout.separator not in ",\t", f"{SEPARATORS[layout.separator]} separate the columns"),
            (layout.mark == ",", "commas are read as decimal marks"),
            (layout.titles, f"skipped {layout.titles} line(s) of title above the table"),
            (layout.units, "skipped a row of units under the header"),
            (not layout.has_header, "no header, so the columns are named 0, 1, 2 and so on"),
        ):
            if happened:
                self.log.note(f"{path}: {text}")

    def length(self, needed: int | None) -> int:
        self.records.scan(needed)
        if self.records.fault and (needed is None or len(self.records) < needed):
            raise GradscopeError(self.records.fault)
        return len(self.records)

    def note_skipped(self, log: Log) -> None:
        if self.records.empty:
            log.note(f"{self.name}: skipped {self.records.empty} empty row(s), which get no number")
        if self.records.footer:
            log.note(f"{self.name}: skipped {self.records.footer} line(s) of notes under the table")

    def row_label(self, row: int) -> str:
        return f"row {row} of {self.name} (line {self.records.line(row)})"

    def cells(self, columns: list[int], rows: np.ndarray) -> np.ndarray:
        chosen = [*map(itemgetter(*columns), self.records.read(rows))]
        return np.array(chosen, object).reshape(len(rows), len(columns))

    def texts(self, columns: list[int], rows: np.ndarray) -> np.ndarray:
        cells = self.cells(columns, rows)
        if not self.text.is_valid("".join(cells.ravel().tolist())):
            row, column = next(p for p, c in np.ndenumerate(cells) if not self.text.is_valid(c))
            name = self.names[columns[column]]
            raise self.text.invalid(f"column {name!r} in {self.row_label(rows[row])}")
        return np.asarray(np.frompyfunc(str.strip, 1, 1)(cells))


def _opening(text: Text) -> list[str]:
    """Enough lines to tell the layout."""
    lines, size = [], 0
    for line in text.lines():
        if max(map(line.count, ",;\t|")) >= limits.COLUMNS or line.count(" ") > 4 * limits.COLUMNS:
            raise GradscopeError(
                f"{text.name} has more columns than the limit of {limits.COLUMNS:,}. "
                "Save it as .npz."
            )
        lines.append(line.removesuffix("\n"))
        size += len(line)
        if len(lines) >= (12 if size > BLOCK else 2000):
            break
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
    return suffix_of(path) in (".csv", ".tsv", ".tab")


def _lines(path: Path) -> list[str]:
    """The first whole lines."""
    lines = first_lines(path)
    return lines[:-1] if lines and sum(map(len, lines)) > BLOCK // 4 else lines


def claims(path: Path, head: bytes | None) -> bool:
    if head is None:
        return False
    start = "".join(first_lines(path))[:4096]
    if len(CONTROL.findall(start)) > (4 if _named_so(path) else 0) or DOCUMENT.match(start):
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


read = Table
