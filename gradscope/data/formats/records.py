"""The records of a text table, split and parsed by pandas a block at a time.

pandas cannot go back to a row, so each block's place in the file is kept here.
"""

import bisect
import io
import re
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd

from gradscope.data import limits
from gradscope.data.formats.layout import Layout
from gradscope.data.textfile import BLOCK, read_lines
from gradscope.errors import GradscopeError

# pandas pads a short line, and counts no lines. So each gets one more cell: this and its number.
_END = "\x01"
_UNCLOSED = "\x02"
_EMPTY_QUOTES = re.compile(r'"\s*"')


class Record(NamedTuple):
    line: int
    text: str


class _Block(NamedTuple):
    records: list[Record]  # up to the first that is at fault
    fault: str | None
    empty: int
    following: tuple[int, int]  # the position in the file and the line


class Records:
    """Rows by number, as far as `scan` has come. Empty rows have no number."""

    def __init__(self, file: TextIO, layout: Layout) -> None:
        self.file, self.name, self.layout = file, file.name, layout
        for _ in range(layout.skipped_lines):
            file.readline()
        self._places = [(file.tell(), layout.skipped_lines + 1)]
        self._firsts = [0]  # each block's first row
        self._lock = threading.Lock()
        self._block = lru_cache(4)(self._read_block)
        self._fault: str | None = None
        self.empty = 0

    def __len__(self) -> int:
        return self._firsts[-1]

    def scan(self, stop: int | None) -> None:
        """Find at least `stop` rows, or all that there are. A fault beyond them is no error."""
        while stop is None or len(self) < stop:
            if self._fault:
                raise GradscopeError(self._fault)
            block = self._block(*self._places[-1])
            if block.following == self._places[-1]:
                return
            self._places.append(block.following)
            self._firsts.append(len(self) + len(block.records))
            self._fault, self.empty = block.fault, self.empty + block.empty

    def read(self, rows: np.ndarray) -> Iterator[Record]:
        for row in rows.tolist():
            number = bisect.bisect(self._firsts, row) - 1
            records = self._block(*self._places[number]).records
            if len(records) != self._firsts[number + 1] - self._firsts[number]:
                raise GradscopeError(f"{self.name} changed while it was being read. Run again.")
            yield records[row - self._firsts[number]]

    def parse(self, lines: Sequence[str], columns: Sequence[int], as_text: bool) -> pd.DataFrame:
        """Without `as_text`, a column of plain numbers comes as numbers."""
        spare = f"{self.layout.separator}{_END}" * (len(self.layout.names) + 1)
        table = pd.read_csv(
            io.StringIO("\n".join([_END + spare, *lines, ""])),
            sep=self.layout.separator,
            header=0,
            names=range(len(self.layout.names) + 2),
            usecols=sorted(set(columns)),
            index_col=False,
            dtype=object if as_text else None,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
            encoding_errors="surrogatepass",
        )
        return table[list(columns)]

    def _read_block(self, position: int, first: int) -> _Block:
        with self._lock:
            self.file.seek(position)
            lines, ends = self._split()
            following = self.file.tell(), first + len(lines)
        records, empty, start, blank = [], 0, 0, f"{self.layout.separator} \t\xa0\x1a"
        for end in ends:
            whole = end.startswith(_END) and end[1:].isdecimal()
            stop = int(end[1:]) + 1 if whole else start + 1
            text = "\n".join(lines[start:stop])
            if end != _UNCLOSED and not _EMPTY_QUOTES.sub("", text).strip(blank):
                empty += 1
            elif whole and "\0" not in text:
                records.append(Record(first + start, text))
            else:
                fault = (
                    f"line {first + start} of {self.name} {_fault(end, text, self.layout)}.\n"
                    "Fix or remove it. If it is the last, the file may be truncated."
                )
                return _Block(records, fault, empty, following)
            start = stop
        return _Block(records, None, empty, following)

    def _split(self) -> tuple[list[str], list[str]]:
        """The next lines, and for each record the cell that follows its last."""
        separator, width = self.layout.separator, len(self.layout.names)
        lines = read_lines(self.file, max(BLOCK, 8 * width))
        while lines:
            marked = [f"{line}{separator}{_END}{n}" for n, line in enumerate(lines)]
            try:
                return lines, self.parse(marked, [width], as_text=True)[width].tolist()
            except pd.errors.ParserError:  # the block ends inside quotation marks
                size = sum(map(len, lines))
                if size > limits.LINE_BYTES + BLOCK or not (more := read_lines(self.file, size)):
                    marked[-1] += f'"{separator * (width + 1)}'
                    return lines, [*self.parse(marked, [width], True)[width].iloc[:-1], _UNCLOSED]
                lines += more
        return [], []


def _fault(end: str, text: str, layout: Layout) -> str:
    if end == _UNCLOSED:
        return "has a quotation mark that is never closed"
    if "\0" in text:
        return "holds zero bytes, which no text does"
    return f"has more or fewer cells than the table's {len(layout.names)} columns"
