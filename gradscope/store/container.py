"""An HDF5 file whose numbers bypass the HDF5 library.

HDF5 only chooses where each contiguous dataset lies; the values go there with plain writes. Names
and attributes are added at the very end. So writing is as fast as the disk, and an unfinished file
needs no valid metadata: reserving the same datasets again gives the same places.
"""

import io
import json
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gradscope.store.layout import RECORDS, About, Key, to_path, write_attrs


class Container:
    def __init__(self, path: Path):
        path.touch()
        self._raw = io.FileIO(path, "r+")
        self._shield = _Shield(self._raw)
        self._datasets: dict[Key, h5py.Dataset] = {}
        with _uninterrupted():
            self._file = h5py.File(self._shield, "w", track_order=True)

    def reserve(self, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> int:
        """Make room for a numeric dataset, and give its position in the file."""
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        with _uninterrupted():
            space = h5py.h5s.create_simple(shape)
            kind = h5py.h5t.py_create(dtype, logical=True)
            dataset = h5py.h5d.create(self._file.id, None, kind, space, dcpl=properties)
            self._datasets[key] = h5py.Dataset(dataset)
            return dataset.get_offset() or 0

    def write(self, position: int, array: np.ndarray) -> None:
        _write_at(self._raw, position, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def sync(self) -> None:
        os.fsync(self._raw.fileno())

    def write_text(self, key: Key, rows: int, start: int, values: np.ndarray) -> None:
        """Only once every numeric dataset has its place."""
        with _uninterrupted():
            if key not in self._datasets:
                shape = (rows, *values.shape[1:]) if values.ndim else ()
                self._datasets[key] = self._file.create_dataset(None, shape, h5py.string_dtype())
            if values.size:
                self._datasets[key][slice(start, start + len(values)) if values.ndim else ()] = (
                    values
                )
        if self._shield.error:
            raise self._shield.error

    def finish(self, order: list[Key], about: About) -> int:
        """Write the names, attributes and records, and give the file's size."""
        records: dict[Key, str] = {
            (RECORDS, name): json.dumps(value) for name, value in about.records.items()
        }
        missing = {to_path(key): entry for key, entry in about.missing.items()}
        lists = {"warnings": about.warnings, "notes": about.notes, "missing": missing}
        with _uninterrupted():
            for key, value in records.items():
                self._datasets[key] = self._file.create_dataset(
                    None, data=value, dtype=h5py.string_dtype()
                )
            nodes: dict[Key, Any] = {(): self._file}
            for key in [*order, *records]:
                for group in (key[:depth] for depth in range(1, len(key))):
                    if group not in nodes:
                        nodes[group] = self._file.create_group(to_path(group), track_order=True)
                self._file[to_path(key)] = nodes[key] = self._datasets[key]
            for key, node in nodes.items():
                write_attrs(node, about.described.get(key, {}) if key else about.attrs | lists)
            self._file.close()
        if self._shield.error:
            raise self._shield.error
        self._raw.truncate(self._shield.size)
        return self._shield.size

    def close(self) -> None:
        # HDF5 frees datasets that have no name yet, and must not reuse the place of their rows.
        self._shield.error = OSError("the file is closed")
        with _uninterrupted():
            self._file.close()
        self._raw.close()


def _write_at(file: io.FileIO, position: int, data: memoryview) -> None:
    file.seek(position)
    while data.nbytes:
        data = data[file.write(data) :]


class _Shield(io.RawIOBase):
    """The file as HDF5 sees it: empty at first, and never failing.

    HDF5 can crash the process after a failed write, so the error is kept for later.
    """

    def __init__(self, raw: io.FileIO):
        self._raw, self._position = raw, 0
        self._unwritten: list[tuple[int, bytes]] = []
        self.size = 0
        self.error: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, buffer: Any) -> int:
        data = bytes(buffer)
        try:
            if not self.error:
                _write_at(self._raw, self._position, memoryview(data))
        except OSError as error:
            self.error = error
        if self.error:
            self._unwritten.append((self._position, data))
        self._position += len(data)
        self.size = max(self.size, self._position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, self._position + len(buffer)
        self._raw.seek(start)
        found = bytearray(self._raw.read(stop - start).ljust(stop - start, b"\0"))
        for position, data in self._unwritten:
            low, high = max(start, position), min(stop, position + len(data))
            if low < high:
                found[low - start : high - start] = data[low - position : high - position]
        memoryview(buffer).cast("B")[:] = found
        self._position = stop
        return len(found)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back, since HDF5 would take it for a failed write."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
