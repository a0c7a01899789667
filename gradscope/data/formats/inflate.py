"""Random access to a deflated stream, in flat memory."""

import bisect
import tempfile
import threading
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradscope.data.limits import MIB
from gradscope.data.npyfile import FileBytes, damaged

MARKS = 256  # at most, of about 100 KB each


@dataclass
class Cursor:
    """A decompressor, and how far it has come."""

    inflater: Any
    position: int = 0  # in the output
    consumed: int = 0  # of the input
    crc: int = 0

    def copy(self) -> "Cursor":
        return replace(self, inflater=self.inflater.copy())


class Inflated:
    """Inflates forwards, and keeps marks along the way so that going back is cheap."""

    def __init__(self, packed: FileBytes, size: int, crc: int, resources: ExitStack) -> None:
        self.packed, self.size, self.crc, self.resources = packed, size, crc, resources
        self.spacing = max(4 * MIB, size // MARKS)
        self.marks = [Cursor(zlib.decompressobj(-zlib.MAX_WBITS))]
        self.cursor = self.marks[0].copy()
        self.lock = threading.RLock()
        self.unpacked: FileBytes | None = None

    def read(self, offset: int, count: int) -> np.ndarray:
        buffer = np.empty(count, np.uint8)
        with self.lock:
            mark = self.marks[bisect.bisect(self.marks, offset, key=lambda m: m.position) - 1]
            if not mark.position <= self.cursor.position <= offset:
                self.cursor = mark.copy()
            while self.cursor.position < offset:
                self._next(offset - self.cursor.position)
            while (done := self.cursor.position - offset) < count:
                piece = self._next(count - done)
                buffer[done : done + len(piece)] = np.frombuffer(piece, np.uint8)
        return buffer

    def _next(self, most: int) -> bytes:
        at, name = self.cursor, self.packed.name
        packed = self.packed.read(at.consumed, min(64 * 1024, self.packed.size - at.consumed))
        try:
            piece = at.inflater.decompress(packed.data, min(most, MIB))
        except zlib.error as error:
            raise damaged(name, "it cannot be decompressed") from error
        used = len(packed) - len(at.inflater.unconsumed_tail)
        if not piece and (not used or at.inflater.eof):
            raise damaged(name, "it ends early")
        at.consumed += used
        at.position += len(piece)
        at.crc = zlib.crc32(piece, at.crc)
        if at.position == self.size and at.crc != self.crc:
            raise damaged(name, "its checksum is wrong")
        if at.position >= self.marks[-1].position + self.spacing:
            self.marks.append(at.copy())
        return piece

    def seekable(self) -> FileBytes:
        """Unpack once to a temporary file: in Fortran order each row spans the whole stream."""
        with self.lock:
            if self.unpacked is None:
                file = self.resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                for offset in range(0, self.size, MIB):
                    file.write(self.read(offset, min(MIB, self.size - offset)).data)
                self.unpacked = FileBytes(file, self.packed.name, 0, self.size)
            return self.unpacked
