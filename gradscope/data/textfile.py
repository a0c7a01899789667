"""A text file's encoding, and its lines."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from gradscope.data import limits
from gradscope.data.npyfile import damaged
from gradscope.errors import GradscopeError

BLOCK = 256 * 1024
# By preference: the library's own first choice misreads about one valid UTF-8 table in twenty.
_ENCODINGS = {
    "utf_8": 0,
    "utf_16": 0,
    "utf_32": 0,
    "cp1252": 1,
    "latin_1": 2,
    "utf_16_le": 3,
    "utf_16_be": 3,
}


def encoding_of(sample: bytes) -> str:
    fitting = from_bytes(sample, cp_isolation=list(_ENCODINGS), threshold=float("inf"))
    return min(fitting, key=lambda m: ("\0" in str(m)[:64], _ENCODINGS[m.encoding])).encoding


def sample_of(path: Path) -> bytes:
    """The first block that is not plain ASCII, in whole characters; or else the first."""

    def blocks() -> Iterator[bytes]:
        with path.open("rb") as file:
            while block := bytearray(file.read(BLOCK)):
                while block[-1] > 127 and len(block) < 2 * BLOCK and (more := file.read(4)):
                    block += more
                yield bytes(block)

    return next((b for b in blocks() if not b.isascii()), None) or next(blocks(), b"")


def open_text(path: Path, encoding: str) -> TextIO:
    """From the first character. Bytes that the encoding lacks matter only in a cell in use."""
    try:
        file = path.open(encoding=encoding, errors="surrogateescape")
    except LookupError:
        raise GradscopeError(
            f"--encoding {encoding!r} is no text encoding. Examples: utf-8, cp1251, shift_jis."
        ) from None
    try:
        if file.read(1) != "\ufeff":
            file.seek(0)
    except UnicodeError as error:
        file.close()
        raise GradscopeError(f"{path} is not {encoding} text. Choose with --encoding.") from error
    return file


def read_lines(file: TextIO, size: int = BLOCK) -> list[str]:
    """About `size` characters in whole lines, without their ends. None are left at the end."""
    try:
        text = file.read(size) + (last := file.readline(limits.LINE_BYTES + 1))
    except UnicodeError as error:
        raise damaged(file.name, f"it is not valid {file.encoding}") from error
    if len(last) > limits.LINE_BYTES:
        raise GradscopeError(f"{file.name} has a line over the limit of 16 MiB. Save it as .npz.")
    return [line.removesuffix("\n") for line in io.StringIO(text)]
