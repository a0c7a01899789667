"""The rows of a text table, split by `csv` a block at a time.

A reader cannot go back to a row, so each block's place in the file is kept here.
"""

import bisect
import csv
import threading
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.data import limits
from gradscope.data.formats.layout import Layout, is_blank
from gradscope.data.textfile import Text

BLOCK = 64 * 1024
FOOTER_ROWS = 40


class _Block(NamedTuple):
    rows: list[list[str]]  # of any width
    lines: list[int]  # where each starts
    empty: list[int]  # for each empty row, how many of `rows` are above it
    fault: str | None  # what ended the block
    following: tuple[int, int] | None  # the position in the file and the line


class Records:
    """Rows by number, as far as `scan` has come. Empty rows and a footer have no number."""

    def __init__(self, text: Text, layout: Layout) -> None:
        self.text, self.layout = text, layout
        text.file.seek(0)
        for _ in islice(text.lines(), layout.skipped_lines):
            pass
        self._places = [(text.file.tell(), layout.skipped_lines + 1)]
        self._firsts = [0]  # each block's first row
        self._lock = threading.Lock()
        self._block = lru_cache(32)(self._read_block)
        self._misfit: int | None = None  # the first row of another width
        self._ended = False
        self._after_gap: set[int] = set()
        self.fault: str | None = None  # what stands in place of the next row
        self.empty = self.footer = 0

    def __len__(self) -> int:
        found = self._firsts[-1] - self.footer
        return found if self._misfit is None else min(found, self._misfit)

    def scan(self, stop: int | None) -> None:
        """Find `stop` rows and some more, or all that there are before a fault."""
        while not self._ended and (stop is None or self._firsts[-1] <= stop + FOOTER_ROWS):
            block, first = self._block(*self._places[-1]), self._firsts[-1]
            self._firsts.append(first + len(block.rows))
            self.empty += len(block.empty)
            self._after_gap = {row for row in self._after_gap if row >= first - FOOTER_ROWS}
            self._after_gap |= {first + row for row in block.empty}
            if self._misfit is None:
                width = len(self.layout.names)
                odd = (n for n, row in enumerate(block.rows, first) if len(row) != width)
                self._misfit = next(odd, None)
            hopeless = self._misfit is not None and self._firsts[-1] > self._misfit + FOOTER_ROWS
            if block.following and not hopeless:
                self._places.append(block.following)
            else:
                self._end(block)

    def _end(self, block: _Block) -> None:
        self._ended, self.fault, total = True, block.fault, self._firsts[-1]
        if not (block.following or block.fault):
            start = max(0, total - FOOTER_ROWS)
            gaps = [row - start for row in self._after_gap if start < row < total]
            self.footer = self.layout.footer([*self.read(np.arange(start, total))], gaps)
        if self._misfit is not None and self._misfit < total - self.footer:
            width = len(self.layout.names)
            problem = f"has more or fewer cells than the table's {width} columns"
            self.fault = self._at(self.line(self._misfit), problem)

    def _find(self, row: int) -> tuple[_Block, int]:
        """The row's block, and the number of that block's first row."""
        number = bisect.bisect(self._firsts, row) - 1
        block, (first, stop) = self._block(*self._places[number]), self._firsts[number : number + 2]
        if len(block.rows) != stop - first:
            raise GradscopeError(f"{self.text.name} changed while it was being read. Run again.")
        return block, first

    def read(self, rows: np.ndarray) -> Iterator[list[str]]:
        """The rows' numbers are ascending."""
        first = stop = 0
        for row in rows.tolist():
            if row >= stop:
                block, first = self._find(row)
                stop = first + len(block.rows)
            yield block.rows[row - first]

    def line(self, row: int) -> int:
        block, first = self._find(row)
        return block.lines[row - first]

    def _at(self, line: int, problem: str) -> str:
        return (
            f"line {line} of {self.text.name} {problem}.\n"
            "Fix or remove it. If it is the last, the file may be truncated."
        )

    def _read_block(self, position: int, first: int) -> _Block:
        size, ended, zeros = 0, False, False

        def source() -> Iterator[str]:
            nonlocal size, ended, zeros
            for line in self.text.lines():
                size, zeros = size + len(line), "\0" in line or zeros
                yield line
                if size > BLOCK + limits.LINE_BYTES:
                    break
            ended = True

        reader, start = self.layout.reader(source()), first
        block = _Block([], [], [], None, None)
        with self._lock:
            self.text.file.seek(position)
            try:
                for row in reader:
                    if ended:  # the reader asked for more, to finish this row
                        raise csv.Error
                    if zeros:
                        return block._replace(
                            fault=self._at(start, "holds zero bytes, which no text does")
                        )
                    if is_blank(row):
                        block.empty.append(len(block.rows))
                    else:
                        block.rows.append(row)
                        block.lines.append(start)
                    start = first + reader.line_num
                    if size >= BLOCK:
                        return block._replace(following=(self.text.file.tell(), start))
            except csv.Error:
                problem = "has a quotation mark that is never closed"
                return block._replace(fault=self._at(start, problem))
        return block
