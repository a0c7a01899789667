"""A .npz archive, stored or compressed. Members are read in place, never whole."""

import io
import os
import struct
import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from gradscope.base.errors import GradscopeError, listing
from gradscope.data import limits
from gradscope.data.contents import Contents
from gradscope.data.formats.inflate import Inflated
from gradscope.data.npyfile import Bytes, FileBytes, damaged, read_header
from gradscope.data.options import DataOptions

LOCAL_HEADER = struct.Struct("<4s22xHH")
DEFLATE_RATIO = 1040  # the format cannot compress further
# Checksums cover whole members, so only this much is read just to verify them.
VERIFIED_BYTES = 64 * limits.MIB


class Capped(io.BufferedReader):
    """zipfile reads the list of members in one call: this refuses an absurd one beforehand."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > limits.DIRECTORY_BYTES:
            raise _too_many(self.name)
        return super().read(size)


def _too_many(name: object) -> GradscopeError:
    return GradscopeError(
        f"{name} lists more members than the limit ({limits.MEMBERS:,}, in 4 MiB of names).\n"
        "Stack the examples into one array for each input."
    )


def claims(path: Path, head: bytes | None) -> bool:
    return head is not None and head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def holds_data(path: Path) -> bool:
    with Capped(io.FileIO(path)) as file:
        return bool(_members(file, path))


def _members(file: Capped, path: Path) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error) as error:
        raise damaged(str(path), "its list of members is missing or unreadable") from error
    if len(entries) > limits.MEMBERS:
        raise _too_many(path)
    names = [entry.filename for entry in entries]
    if "config.json" in names and any(name.startswith("model.weights") for name in names):
        raise GradscopeError(f"{path} is a Keras model, not data. The order is MODEL DATA.")
    if "xl/workbook.xml" in names or "content.xml" in names:
        raise GradscopeError(f"{path} is a spreadsheet or a document. Save the table as CSV.")
    arrays = [
        entry
        for entry in entries
        if entry.filename.lower().endswith(".npy") and not entry.filename.startswith("__MACOSX/")
    ]
    if not arrays:
        held = f"It holds {listing(names, 4)}: unpack it first." if names else "It is empty."
        raise GradscopeError(f"{path} is a zip archive with no NumPy arrays.\n{held}")
    return arrays


def _bytes(file: Capped, entry: zipfile.ZipInfo, name: str, resources: ExitStack) -> Bytes:
    if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise GradscopeError(
            f"{name} is encrypted, or compressed in a way that NumPy does not write.\n"
            "Save it with numpy.savez or numpy.savez_compressed."
        )
    size = os.fstat(file.fileno()).st_size
    if not 0 <= entry.header_offset < size:
        raise damaged(name, "it lies outside the archive")
    header = FileBytes(file, name, entry.header_offset, size).read(0, LOCAL_HEADER.size)
    magic, *lengths = LOCAL_HEADER.unpack(header.tobytes())
    start = entry.header_offset + LOCAL_HEADER.size + sum(lengths)
    stored = entry.compress_type == zipfile.ZIP_STORED
    most = entry.compress_size * (1 if stored else DEFLATE_RATIO)
    if magic != b"PK\x03\x04" or start + entry.compress_size > size or entry.file_size > most:
        raise damaged(name, "the archive does not hold the bytes that it claims")
    packed = FileBytes(file, name, start, entry.compress_size)
    return packed if stored else Inflated(packed, entry.file_size, entry.CRC, resources)


def _verify(source: Bytes, entry: zipfile.ZipInfo, name: str) -> None:
    crc = 0
    for offset in range(0, source.size, limits.MIB):
        piece: np.ndarray = source.read(offset, min(limits.MIB, source.size - offset))
        crc = zlib.crc32(piece.data, crc)
    if crc != entry.CRC:
        raise damaged(name, "its checksum is wrong")


def read(path: Path, options: DataOptions, resources: ExitStack) -> Contents:
    file = resources.enter_context(Capped(io.FileIO(path)))
    contents, budget = Contents(str(path), options, resources), VERIFIED_BYTES
    for entry in _members(file, path):
        key = entry.filename[: -len(".npy")]
        name = f"'{key}' in {path}"
        source = _bytes(file, entry, name, resources)
        contents.arrays[key] = read_header(source, name)
        if source.size <= budget:
            budget -= source.size
            _verify(source, entry, name)
    return contents
