"""Limits on what a model file may declare, checked before any memory is spent on it."""

import json
import os
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from gradscope.base.errors import GradscopeError

MAX_MEMBERS = 10_000
MAX_CONFIG_BYTES = 32 << 20
MAX_CONFIG_VALUES = 4_000_000
MAX_CONFIG_DEPTH = 128
MAX_HDF5_OBJECTS = 200_000
MAX_EXPANSION = 100
FREE_EXPANSION_BYTES = 64 << 20
_MAX_DIRECTORY_BYTES = MAX_MEMBERS * 1000


def _refuse(path: Path, what: str) -> GradscopeError:
    return GradscopeError(
        f"{path} is past a limit on model files: {what}.\n"
        "Keras writes no such file, so it is damaged or hand-made. Save the model again."
    )


def _check_expansion(path: Path, declared: int, stored: int) -> None:
    if declared > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored):
        raise _refuse(path, f"it would expand to over {MAX_EXPANSION} times its size")


def open_archive(path: Path) -> zipfile.ZipFile:
    """Open a zip file whose member count and expanded size are within the limits."""
    too_many = _refuse(path, f"it has over {MAX_MEMBERS:,} members")
    with path.open("rb") as file:  # zipfile would read the whole directory before we could count
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - (1 << 16) - 22))
        _, found, record = file.read().rpartition(b"PK\x05\x06")
    if found and len(record) >= 18:
        members, directory_bytes = struct.unpack_from("<HI", record, 6)
        if members > MAX_MEMBERS or directory_bytes > _MAX_DIRECTORY_BYTES:
            raise too_many
    archive = zipfile.ZipFile(path)
    try:
        if len(archive.infolist()) > MAX_MEMBERS:
            raise too_many
        _check_expansion(path, sum(member.file_size for member in archive.infolist()), size)
    except GradscopeError:
        archive.close()
        raise
    return archive


def check_hdf5(path: Path, file: h5py.File) -> None:
    """Refuse HDF5 that reaches into other files, or declares far more than it stores."""
    objects = declared = 0

    def check(name: str, link: Any) -> str | None:
        nonlocal objects, declared
        objects += 1
        if objects > MAX_HDF5_OBJECTS:
            return f"it has over {MAX_HDF5_OBJECTS:,} groups and arrays"
        if not isinstance(link, h5py.HardLink):
            return f"{name!r} is a link"
        item = file[name]
        if isinstance(item, h5py.Dataset):
            if item.external or item.is_virtual:
                return f"{name!r} is stored in another file"
            declared += (item.size or 0) * item.dtype.itemsize
        return None

    if problem := file.visititems_links(check):
        raise _refuse(path, problem)
    _check_expansion(path, declared, file.id.get_filesize())


def check_config_size(path: Path, size: int) -> None:
    if size > MAX_CONFIG_BYTES:
        raise _refuse(path, f"its config is over {MAX_CONFIG_BYTES >> 20} MiB")


def parse_config(path: Path, text: str | bytes) -> dict[str, Any]:
    """Parse a JSON object that is within the limits on size and nesting."""
    check_config_size(path, len(text))
    raw = text.encode() if isinstance(text, str) else bytes(text)
    if sum(map(raw.count, (b",", b"[", b"{"))) > MAX_CONFIG_VALUES:
        raise _refuse(path, f"its config has over {MAX_CONFIG_VALUES:,} values")
    too_deep = _refuse(path, f"its config is nested over {MAX_CONFIG_DEPTH} deep")
    try:
        config = json.loads(raw)
    except RecursionError:
        raise too_deep from None
    if any(depth > MAX_CONFIG_DEPTH for depth, _ in _containers(config)):
        raise too_deep
    if not isinstance(config, dict):
        raise ValueError("its config is not a JSON object")
    return config


def config_nodes(config: Any) -> list[dict[str, Any]]:
    """Every JSON object inside a config."""
    return [node for _, node in _containers(config) if isinstance(node, dict)]


def _containers(config: Any) -> Iterator[tuple[int, Any]]:
    stack = [(1, config)] if isinstance(config, dict | list) else []
    while stack:
        depth, node = stack.pop()
        yield depth, node
        children = node.values() if isinstance(node, dict) else node
        stack += [(depth + 1, child) for child in children if isinstance(child, dict | list)]
