"""The two places where a writer's arrays go: memory, or a file."""

import json
import math
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gradscope.base.errors import GradscopeError, size_text
from gradscope.base.machine import available_memory
from gradscope.base.messages import Message
from gradscope.store import reader
from gradscope.store.checkpoint import Checkpoint
from gradscope.store.container import Container
from gradscope.store.layout import BY_COLUMN, About, Key
from gradscope.store.result import Stored, sources
from gradscope.store.target import Partial, Stopped, check_target, writing

# Only a power cut loses data that was not synced, and syncing a gigabyte takes seconds. So the
# wait is paid where it is short, or where the run took long enough to be worth protecting.
SYNC_BELOW_BYTES = 16_000_000
SYNC_AFTER_SECONDS = 30.0


class MemorySink:
    def __init__(self, rows: int):
        self._rows = rows
        self._arrays: dict[Key, np.ndarray] = {}

    def check_space(self, nbytes: int, advice: str) -> None:
        if nbytes > (free := available_memory()):
            raise GradscopeError(
                f"the result would take {size_text(nbytes)}, but only {size_text(free)} of memory "
                + Message("is free. Write it to a file with {-o=}.\n")
                + advice
            )

    def write(self, key: Key, start: int, array: np.ndarray) -> None:
        if key not in self._arrays and len(array) == self._rows:
            self._arrays[key] = array
            return
        if key not in self._arrays:
            self._arrays[key] = np.empty((self._rows, *array.shape[1:]), array.dtype)
        self._arrays[key][start : start + len(array)] = array

    def commit(self, order: list[Key], whole: dict[Key, np.ndarray], about: About) -> Stored:
        arrays = {key: a.T if key in BY_COLUMN else a for key, a in self._arrays.items()} | whole
        return Stored({key: arrays[key] for key in order}, about)


class FileSink:
    def __init__(
        self, path: Path, rows: int, command: str, protect: list[Path], force: bool, resuming: bool
    ) -> None:
        self._path, self._rows = path, rows
        self._check = lambda: check_target(path, protect, force, command)
        self._positions: dict[Key, int] = {}
        self._container: Container | None = None
        self._sync_from = time.monotonic() + SYNC_AFTER_SECONDS
        with writing(path):
            self._check()
            self.partial = Partial(path, resuming)

    @property
    def _file(self) -> Container:
        self._container = self._container or Container(self.partial.data)
        return self._container

    def check_space(self, nbytes: int, advice: str) -> None:
        free = shutil.disk_usage(self.partial.folder).free
        with suppress(FileNotFoundError, AttributeError):
            free += self.partial.data.stat().st_blocks * 512  # rows that a resumed run has
        if nbytes > free:
            raise Stopped(
                f"the result would take {size_text(nbytes)}, but the disk that holds {self._path} "
                f"has only {size_text(free)} free.\n" + advice
            )

    def write(self, key: Key, start: int, array: np.ndarray) -> None:
        with writing(self._path):
            if array.dtype == object:
                # Text has no fixed size, so it waits in a journal until the end.
                line = json.dumps([key, start, array.shape[1:], array.ravel().tolist()])
                with self.partial.text.open("a") as journal:
                    journal.write(line + "\n")
                return
            if key not in self._positions:
                self._reserve(key, array.shape[1:], array.dtype)
            if key in BY_COLUMN:
                for number, values in enumerate(array.T):
                    offset = (number * self._rows + start) * array.itemsize
                    self._file.write(self._positions[key] + offset, values)
                return
            row_bytes = math.prod(array.shape[1:]) * array.itemsize
            self._file.write(self._positions[key] + start * row_bytes, array)

    def _reserve(self, key: Key, row_shape: tuple[int, ...], dtype: np.dtype) -> None:
        shape = (*row_shape, self._rows) if key in BY_COLUMN else (self._rows, *row_shape)
        self._positions[key] = self._file.reserve(key, shape, dtype)

    def save(self, header: dict[str, Any], state: dict[Key, np.ndarray]) -> None:
        synced = time.monotonic() >= self._sync_from
        with writing(self._path):
            container = self._file
            with self.partial.text.open("a") as journal:
                if synced:
                    container.sync()
                    os.fsync(journal.fileno())
            sizes = [file.stat().st_size for file in (self.partial.data, self.partial.text)]
            own = {"positions": list(self._positions.values()), "sizes": sizes}
            Checkpoint(header | own, state, synced).save(self.partial)

    def restore(self, saved: Checkpoint, types: dict[Key, tuple[tuple[int, ...], str]]) -> None:
        """Find again where the rows of an interrupted run lie."""
        if saved.synced:
            self._sync_from = time.monotonic()
        with writing(self._path):
            files = zip((self.partial.data, self.partial.text), saved.header["sizes"], strict=True)
            whole = all(file.exists() and file.stat().st_size >= size for file, size in files)
            for key, (row_shape, dtype) in types.items():
                if whole and dtype != "object":
                    self._reserve(key, row_shape, np.dtype(dtype))
            if not whole or list(self._positions.values()) != saved.header["positions"]:
                raise GradscopeError(
                    f"cannot resume: {self.partial.folder} is damaged, or from another version of "
                    "HDF5.\n" + Message("Leave out {--resume} to start afresh.")
                )
            os.truncate(self.partial.text, saved.header["sizes"][1])

    def commit(self, order: list[Key], whole: dict[Key, np.ndarray], about: About) -> Stored:
        with writing(self._path):
            for key, array in whole.items():
                if array.dtype != object:
                    self._file.write(self._file.reserve(key, array.shape, array.dtype), array)
            for key, array in whole.items():
                if array.dtype == object:
                    self._file.write_text(key, len(array) if array.ndim else 0, 0, array)
            with suppress(FileNotFoundError), self.partial.text.open() as journal:
                for parts, start, row_shape, values in map(json.loads, journal):
                    text = np.array(values, object).reshape(-1, *row_shape)
                    self._file.write_text(tuple(parts), self._rows, start, text)
            size = self._file.finish(order, about)
            if size < SYNC_BELOW_BYTES or time.monotonic() >= self._sync_from:
                self._file.sync()
            self._file.close()
            try:  # a file may have appeared under the final name since the run began
                self._check()
            except GradscopeError as error:
                raise Stopped(error.message) from None
            os.replace(self.partial.data, self.partial.final)
        return reader.open(self._path)

    def close(self, keep: bool) -> None:
        with suppress(OSError):
            if self._container:
                self._container.close()
        self.partial.release(keep and self.partial.checkpoint.exists())


def save(result: Stored, path: Path, force: bool) -> None:
    command = result.attrs.get("command", "")
    sink = FileSink(path, 0, command, sources(result.attrs), force, resuming=False)
    try:
        with writing(path):
            sink.partial.clear()
            if result.path:
                shutil.copyfile(result.path, sink.partial.data)
                os.replace(sink.partial.data, sink.partial.final)
        if not result.path:
            sink.commit(list(result._stored), result._stored, result._about).close()
    finally:
        sink.close(keep=False)
