"""Opening a result file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.store.layout import FORMAT, FORMAT_VERSION, RECORDS, About, Key, read_attrs, to_key
from gradscope.store.lazy import LazyArray
from gradscope.store.result import Stored

_MAX_DEPTH = 8
_BY_ROW = (
    "examples",
    "per_example",
    "compact",
    "norms",
    "intermediate",
    "input",
    "scores",
    "tokens",
    "words",
)
_DAMAGE = (OSError, RuntimeError, KeyError, ValueError, TypeError, AttributeError, IndexError)


def open(path: str | os.PathLike[str]) -> Stored:
    """Open a result file. Tensors are read only when indexed; TensorFlow is not imported."""
    path = Path(path).expanduser()
    file = _open_hdf5(path)
    try:
        try:
            return _read(file, path)
        except _DAMAGE as error:
            raise _damaged(path, error) from error
    except BaseException:
        file.close()
        raise


@contextmanager
def intact(result: Stored, asked: str | None = None) -> Iterator[None]:
    """Around code that counts on what a command writes. `asked` is a name that the user chose."""
    try:
        yield
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        if result.path is None or (asked and isinstance(error, GradscopeError)):
            raise
        seen = f"{type(error).__name__}: {error}".splitlines()[0]
        raise GradscopeError(
            f"{result.path} looks damaged: it is not as gradscope writes it ({seen}).\n"
            "If it was edited, repeat the run that made it. GRADSCOPE_DEBUG=1 shows more."
        ) from error


def is_result(path: Path) -> bool:
    """Whether gradscope wrote this file, in any version of the format."""
    return command_of(path) is not None


def command_of(path: Path) -> str | None:
    """The command that wrote this file, or None if it is no result."""
    try:
        with _open_hdf5(path) as file:
            return str(file.attrs.get("command", "")) if _is_ours(file) else None
    except (GradscopeError, *_DAMAGE):
        return None


def _is_ours(file: h5py.File) -> bool:
    return str(file.attrs.get("format")) == FORMAT


def _damaged(path: Path, error: Exception) -> GradscopeError:
    state = "truncated" if "truncated" in str(error) else f"damaged ({error})"
    return GradscopeError(f"{path} is {state}.\nCopy it again, or repeat the run that made it.")


def _foreign(path: Path, what: str) -> GradscopeError:
    return GradscopeError(
        f"{path} is {what}, not a gradscope result.\n"
        "Give the .h5 file that a command such as 'gradscope aggregate' wrote."
    )


def _open_hdf5(path: Path) -> h5py.File:
    try:
        if path.is_dir():
            raise _foreign(path, "a folder")
        if not path.stat().st_size:
            raise _foreign(path, "empty")
        path.open("rb").close()
    except FileNotFoundError:
        raise GradscopeError(f"the result file {path} does not exist. Check the path.") from None
    except OSError as error:
        raise GradscopeError(f"cannot read {path}: {error.strerror}.") from error
    try:
        if not h5py.is_hdf5(path):
            raise _foreign(path, "another kind of file")
        return h5py.File(path, "r")
    except BlockingIOError as error:
        raise GradscopeError(f"another program has {path} open to write. Close it.") from error
    except _DAMAGE as error:
        raise _damaged(path, error) from error


def _read(file: h5py.File, path: Path) -> Stored:
    if not _is_ours(file):
        raise _foreign(path, "another program's HDF5 file")
    version = int(file.attrs["format_version"])
    if version > FORMAT_VERSION:
        raise GradscopeError(
            f"{path} has format version {version}, from a newer gradscope; this one reads "
            f"version {FORMAT_VERSION}.\nUpgrade gradscope to open it."
        )
    attrs = read_attrs(file)
    about = About(attrs, warnings=attrs.pop("warnings", []), notes=attrs.pop("notes", []))
    about.missing = {to_key(name): entry for name, entry in attrs.pop("missing", {}).items()}
    arrays = {}
    for key, node in _walk(file, ()):
        about.described[key] = read_attrs(node)
        if isinstance(node, h5py.Dataset):
            if key[0] == RECORDS:
                about.records[key[1]] = json.loads(node[()])
            else:
                arrays[key] = _lazy(node, path)
    _check_rows(arrays)
    return Stored(arrays, about, path, file.close)


def _check_rows(arrays: dict[Key, LazyArray]) -> None:
    """After an edit, a row's values could be shown under another row's number."""
    rows = {array.shape[:1]: "/".join(key) for key, array in arrays.items() if key[0] in _BY_ROW}
    if len(rows) > 1:
        raise ValueError(f"{' and '.join(rows.values())} differ in their number of rows")


def _walk(group: h5py.Group, parent: Key) -> Iterator[tuple[Key, Any]]:
    """Every object in creation order. Nothing may lead out of the file, or round in a circle."""
    for name in group["."]:  # a File itself iterates by name
        key = parent + to_key(name)
        if not isinstance(group.get(name, getlink=True), h5py.HardLink) or len(key) > _MAX_DEPTH:
            raise ValueError(f"'{name}' is a link")
        node = group[name]
        if isinstance(node, h5py.Dataset) and (node.external or node.is_virtual):
            raise ValueError(f"'{name}' is stored in another file")
        yield key, node
        if isinstance(node, h5py.Group):
            yield from _walk(node, key)


def _lazy(dataset: h5py.Dataset, path: Path) -> LazyArray:
    text = h5py.check_string_dtype(dataset.dtype) is not None
    source = dataset.asstr(errors="replace") if text else dataset

    def read(rows: Any) -> Any:
        if not dataset.id.valid:
            raise GradscopeError(
                f"{path} is closed. Read tensors inside the 'with' block, as in result[name][:]."
            )
        try:
            return source[rows]
        except OSError as error:
            raise _damaged(path, error) from error

    return LazyArray(dataset.shape, np.dtype(object) if text else dataset.dtype, read)
