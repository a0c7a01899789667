"""The records of a text table: found in one pass, then read by row number."""

import array
import codecs
import csv
import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from gradscope.data import limits
from gradscope.data.formats.layout import Layout
from gradscope.data.log import Log
from gradscope.data.npyfile import FileBytes, damaged
from gradscope.errors import GradscopeError

SAMPLE_BYTES = 256 * 1024


def wide_encoding(head: bytes) -> str | None:
    """Excel's "Unicode text" and PowerShell write UTF-16."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, high, low in (("utf-16-le", 1, 0), ("utf-16-be", 0, 1)):
        if len(head) > 7 and not any(head[high:8:2]) and all(head[low:8:2]):
            return encoding
    return None


def decode(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def open_text(path: Path, resources: ExitStack, log: Log) -> IO[bytes]:
    """The file from its first character, with one-byte line ends that hold a line feed."""
    file = resources.enter_context(path.open("rb"))
    head = file.read(SAMPLE_BYTES)
    encoding, marked = wide_encoding(head), head.startswith(codecs.BOM_UTF8)
    if encoding or marked:
        log.note(f"{path}: read as {(encoding or 'utf-8 with a byte-order mark').upper()}")
    file.seek(len(codecs.BOM_UTF8) if marked else 0)
    if not encoding and head.count(b"\r") <= 2 * head.count(b"\n"):
        return file
    copy = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    # Latin-1 passes any bytes through unchanged.
    with io.TextIOWrapper(file, encoding or "latin-1") as text:
        try:
            while piece := text.read(limits.MIB):
                copy.write(piece.encode("utf-8" if encoding else "latin-1"))
        except UnicodeError as error:
            raise damaged(str(path), f"it is not valid {encoding}") from error
    copy.seek(0)
    return copy


def _line(file: IO[bytes], name: str) -> bytes:
    line = file.readline(limits.LINE_BYTES + 1)
    if len(line) > limits.LINE_BYTES:
        raise GradscopeError(f"{name} has a line over the limit of 16 MiB. Save arrays as .npz.")
    return line


def first_lines(file: IO[bytes], name: str) -> list[str]:
    """Enough whole lines to tell the layout. The file's position is kept."""
    start, lines = file.tell(), list[str]()
    while len(lines) < 2000 and (file.tell() < SAMPLE_BYTES or len(lines) < 12):
        if not (line := _line(file, name)):
            break
        if (
            max(map(line.count, b",;\t|")) >= limits.COLUMNS
            or line.count(b" ") > 4 * limits.COLUMNS
        ):
            raise GradscopeError(
                f"{name} has more columns than the limit of {limits.COLUMNS:,}. Save it as .npz."
            )
        lines.append(decode(line))
    file.seek(start)
    return lines


class Records:
    """Where each row of data starts. Empty rows have no number."""

    def __init__(self, file: IO[bytes], name: str, layout: Layout) -> None:
        self.file, self.name, self.layout = file, name, layout
        self.bytes = FileBytes(file, name, 0, os.fstat(file.fileno()).st_size)
        self.line = self.empty = 0
        for _ in range(layout.skipped_lines):
            self._next_line()
        self.starts, self.lines, self.end = array.array("q"), array.array("q"), file.tell()

    def _next_line(self) -> bytes:
        self.line += 1
        return _line(self.file, self.name)

    def _parse(self, lines: Iterator[str]) -> list[str]:
        return next(csv.reader(lines, delimiter=self.layout.separator, skipinitialspace=True))

    def _quoted(self, line: bytes, start: int) -> list[str]:
        """A record with quotes, which may run over several lines."""

        def lines() -> Iterator[str]:
            yield decode(line)
            while self.file.tell() - start <= limits.LINE_BYTES and (more := self._next_line()):
                yield decode(more)
            raise csv.Error("a quotation mark is never closed")

        first = self.line
        try:
            return self._parse(lines())
        except csv.Error as error:
            raise GradscopeError(f"line {first} of {self.name} cannot be read: {error}.") from error

    def scan(self, stop: int | None) -> int:
        """Find rows until there are `stop` of them, and give their number."""
        separator, width = self.layout.separator.encode(), len(self.layout.names)
        blank = separator + b" \t\r\n\x1a"
        self.file.seek(self.end)
        while (stop is None or len(self.starts) < stop) and (line := self._next_line()):
            start, number = self.end, self.line
            if b'"' in line or separator == b" " or b"\r" in line.rstrip(b"\r\n"):
                cells = self._quoted(line, start)
                count, filled = len(cells), any(cell.strip() for cell in cells)
                self.end = self.file.tell()
            else:
                count, filled = line.count(separator) + 1, bool(line.strip(blank))
                self.end += len(line)
            if not filled:
                self.empty += 1
                continue
            if count != width:
                raise GradscopeError(
                    f"line {number} of {self.name} has {count} cell(s), but the table has {width} "
                    "columns.\nFix or remove it. If it is the last, the file may be truncated."
                )
            self.starts.append(start)
            self.lines.append(number)
        return len(self.starts)

    def read(self, rows: np.ndarray) -> Iterator[list[str]]:
        for row in rows.tolist():
            start = self.starts[row]
            stop = self.starts[row + 1] if row + 1 < len(self.starts) else self.end
            text = decode(
                self.bytes.read(start, min(stop - start, 2 * limits.LINE_BYTES)).tobytes()
            )
            if '"' in text or self.layout.separator == " ":
                cells = self._parse(io.StringIO(text))
            else:
                cells = text.partition("\n")[0].rstrip("\r").split(self.layout.separator)
            if len(cells) != len(self.layout.names):
                raise GradscopeError(f"{self.name} changed while it was being read. Run again.")
            yield cells
