"""The file formats, known by content. Adding one is a module here and its name in FORMATS."""

import os
import stat
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from gradscope.base.errors import GradscopeError
from gradscope.base.foreign import foreign_kind
from gradscope.data.contents import Contents
from gradscope.data.formats import hdf5, images, jsonl, npy, npz, parquet, table
from gradscope.data.npyfile import reading
from gradscope.data.options import DataOptions
from gradscope.data.textfile import is_packed

HEAD_BYTES = 64 * 1024


class Format(Protocol):
    """What a format's module defines. `head` is a file's first bytes, or None for a folder."""

    def claims(self, path: Path, head: bytes | None) -> bool:
        """Whether the path is of this format, sound or not."""

    def holds_data(self, path: Path) -> bool:
        """Whether a claimed path is worth offering as DATA. Quick; it may raise."""

    def read(self, path: Path, options: DataOptions, resources: ExitStack) -> Contents:
        """Open it, leaving whatever must be closed with `resources`."""


FORMATS: tuple[Format, ...] = (npy, npz, hdf5, parquet, images, jsonl, table)


def _format_of(path: Path) -> Format:
    mode, head = path.stat().st_mode, None
    if stat.S_ISREG(mode):
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    elif not stat.S_ISDIR(mode):
        raise GradscopeError(f"{path} is a pipe or a device. Save the data to a file first.")
    if head == b"":
        raise GradscopeError(f"{path} is empty (0 bytes). Copy or save it again.")
    what = foreign_kind(head or b"")
    for candidate in () if what else FORMATS:
        if candidate.claims(path, head):
            return candidate
    if head and is_packed(head):
        what = "compressed, and not a text table: unpack it first"
    raise GradscopeError(
        f"{path} is {what or 'not a data file of any known format'}.\n"
        "Data can be .npz, .npy, HDF5, CSV, TSV, JSON Lines, Parquet, or images in a folder."
    )


def open_file(path: Path, options: DataOptions, resources: ExitStack) -> Contents:
    with reading(path):
        contents = _format_of(path).read(path, options, resources)
    contents.files.insert(0, path)
    contents.is_live = False
    return contents


def is_data(path: str | os.PathLike[str]) -> bool:
    """Whether a file or folder looks like data, and not a model, a result, code or prose."""
    try:
        return _format_of(Path(path)).holds_data(Path(path))
    except Exception:  # whatever cannot be read is not a candidate
        return False
