"""NumPy's array format, read by rows from a file or from a member of an archive."""

import io
import itertools
import math
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Protocol

import numpy as np
from numpy.lib import format as npy

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.data import limits
from gradscope.data.arrays import BLOCK_BYTES, GAP_BYTES, SpanArray

MAGIC = npy.MAGIC_PREFIX
# Version 3 differs only in the names of records, which are refused.
_PARSERS = {(1, 0): npy.read_array_header_1_0} | dict.fromkeys(
    [(2, 0), (3, 0)], npy.read_array_header_2_0
)


def damaged(name: str, detail: object) -> GradscopeError:
    return GradscopeError(f"{name} is truncated or damaged: {detail}.\nCopy or save it again.")


@contextmanager
def reading(source: Path | str) -> Iterator[None]:
    """Report a missing file, a failing disk or a lack of memory as the user's to fix."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileNotFoundError) and isinstance(source, Path):
            text = f"the data file {source} does not exist. Check the path."
            raise GradscopeError(text) from error
        raise GradscopeError(f"cannot read {source}: {error.strerror or error}.") from error
    except MemoryError as error:
        fix = Message("Try a smaller {--batch-size=} or {--slice=}.")
        raise GradscopeError(f"there is not enough memory to read {source}. " + fix) from error


class Bytes(Protocol):
    """A run of bytes with random access, safe to share between threads."""

    size: int

    def read(self, offset: int, count: int) -> np.ndarray:
        """Exactly `count` bytes, or an error."""

    def seekable(self) -> "Bytes":
        """The same bytes, in a form where jumping about is cheap."""


class FileBytes:
    """Part of an open file. It is read, not mapped: mapped pages would count as memory in use."""

    _lock = threading.Lock()  # members of an archive share one file position

    def __init__(self, file: IO[bytes], name: str, start: int, size: int) -> None:
        self.file, self.name, self.start, self.size = file, name, start, size

    def read(self, offset: int, count: int) -> np.ndarray:
        buffer = np.empty(count, np.uint8)
        with self._lock:
            self.file.seek(self.start + offset)
            got = self.file.readinto(buffer.data)  # type: ignore[attr-defined]
        if got != count:
            raise damaged(self.name, "it ends early")
        return buffer

    def seekable(self) -> "FileBytes":
        return self


class RawArray(SpanArray):
    """Values laid end to end, in C or Fortran order."""

    def __init__(
        self,
        source: Bytes,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        start: int = 0,
        fortran: bool = False,
    ) -> None:
        self.source, self.name, self.start = source, name, start
        self.shape, self.dtype = shape, dtype
        self.fortran = fortran and len(shape) > 1

    def _values(self, source: Bytes, first: int, count: int) -> np.ndarray:
        # Refused here and not on opening, since an archive may hold such an array unused.
        if self.dtype.hasobject or self.dtype.names or not self.dtype.itemsize:
            kind = (
                "Python objects, which are never unpickled" if self.dtype.hasobject else "records"
            )
            raise GradscopeError(
                f"{self.name} is an array of {kind} (dtype {self.dtype}).\nSave plain arrays: "
                "numbers with rows padded to one length, or text as array.astype(str)."
            )
        size = self.dtype.itemsize
        raw = source.read(self.start + first * size, count * size)
        if self.dtype.kind == "U" and raw.view(f"{self.dtype.byteorder}u4").max() > 0x10FFFF:
            raise damaged(self.name, "its text is not Unicode")
        return raw.view(self.dtype)

    def span(self, start: int, stop: int) -> np.ndarray:
        width = math.prod(self.shape[1:])
        values = self._values(self.source, start * width, (stop - start) * width)
        return values.reshape(stop - start, *self.shape[1:])

    def take(self, rows: np.ndarray) -> np.ndarray:
        if not self.fortran or self.dtype.hasobject:
            return super().take(rows)
        # Each value of a row lies in a column of its own.
        source, length, width = self.source.seekable(), self.shape[0], math.prod(self.shape[1:])
        size = max(1, self.dtype.itemsize)
        columns = np.empty((width, len(rows)), self.dtype)
        if length * size <= GAP_BYTES:
            step = BLOCK_BYTES // (length * size)
            for first in range(0, width, step):
                count = min(step, width - first)
                block = self._values(source, first * length, count * length)
                columns[first : first + count] = block.reshape(count, length)[:, rows]
        else:
            blocks = rows // (BLOCK_BYTES // size or 1)
            cuts = [0, *(np.flatnonzero(np.diff(blocks)) + 1), len(rows)]
            for low, high in itertools.pairwise(cuts):
                first, picks = int(rows[low]), rows[low:high] - rows[low]
                for column in range(width):
                    values = self._values(source, column * length + first, int(picks[-1]) + 1)
                    columns[column, low:high] = values[picks]
        return np.ascontiguousarray(columns.reshape(*self.shape[:0:-1], len(rows)).T)


def read_header(source: Bytes, name: str) -> RawArray:
    """Check an array's header against the bytes that follow it, reading none of them."""
    head = source.read(0, min(source.size, 12 + limits.HEADER_BYTES)).tobytes()
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise GradscopeError(f"{name} is not a NumPy array. Save it with numpy.save.")
    header = io.BytesIO(head)
    try:
        with warnings.catch_warnings(action="ignore"):
            parse = _PARSERS[npy.read_magic(header)]
            shape, fortran, dtype = parse(header, max_header_size=limits.HEADER_BYTES)
    except Exception as error:  # the parser lets through whatever Python's own raises
        raise damaged(name, "its header cannot be read within the limit of 64 KiB") from error
    if len(shape) > 32 or dtype.shape or any(type(n) is not int or n < 0 for n in shape):
        raise damaged(name, "its header holds an impossible shape")
    needed, held = math.prod(shape) * dtype.itemsize, source.size - header.tell()
    if needed > held and not dtype.hasobject:
        raise damaged(name, f"its header promises shape {shape}, but only {held:,} bytes follow")
    return RawArray(source, name, shape, dtype, header.tell(), fortran)


def open_npy(path: Path, resources: ExitStack) -> RawArray:
    with reading(path):
        file = resources.enter_context(path.open("rb"))
        size = os.fstat(file.fileno()).st_size
    if not size:
        raise GradscopeError(f"{path} is empty (0 bytes). Copy or save it again.")
    return read_header(FileBytes(file, str(path), 0, size), str(path))
