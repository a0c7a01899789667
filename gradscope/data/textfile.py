"""A text file's lines, whether or not it is compressed, and its encoding."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

from gradscope.base.errors import Doubt, GradscopeError
from gradscope.base.messages import Message
from gradscope.data import limits
from gradscope.data.npyfile import damaged

BLOCK = 256 * 1024
_LEGACY = "cp1252"
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_UNDECODED = re.compile("[\udc80-\udcff]")
_PACKED = {b"\x1f\x8b": gzip, b"\xfd7zXZ": lzma} | {b"BZh%d1AY" % n: bz2 for n in range(1, 10)}


def is_packed(head: bytes) -> bool:
    return head.startswith(tuple(_PACKED))


@contextmanager
def _unpacking(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        module = next((m for magic, m in _PACKED.items() if file.peek().startswith(magic)), None)
        try:
            yield cast(IO[bytes], module.open(file)) if module else file
        except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
            raise damaged(str(path), error) from error


def first_lines(path: Path) -> list[str]:
    """Enough to tell a file's format. The last line may be cut."""
    with _unpacking(path) as file:
        head = file.read(BLOCK)
    text = head.decode(json.detect_encoding(head), "replace")
    return io.StringIO(text, newline=None).readlines()[:200]


def suffix_of(path: Path) -> str:
    """`.csv` for table.csv.gz too."""
    return Path(path.stem if path.suffix.lower() in (".gz", ".bz2", ".xz") else path).suffix.lower()


def _is_utf8(file: IO[bytes]) -> bool:
    try:
        for _ in codecs.iterdecode(iter(lambda: file.read(BLOCK), b""), "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


class Text:
    """An open file that can seek. Bytes that its encoding lacks matter only where they are used."""

    def __init__(self, path: Path, encoding: str | None, resources: ExitStack) -> None:
        self.name = str(path)
        raw: IO[bytes] = resources.enter_context(path.open("rb"))
        if is_packed(raw.read(8)):  # to go back in a compressed file is to start again
            raw = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            with _unpacking(path) as packed:
                shutil.copyfileobj(packed, raw)
        raw.seek(0)
        shown = json.detect_encoding(raw.read(4))  # tells the UTFs apart, in any text
        raw.seek(0)
        self.guessed = not encoding and shown == "utf-8" and not _is_utf8(raw)
        self.encoding = (
            _LEGACY if self.guessed else shown if shown in _MARKED else encoding or shown
        )
        raw.seek(0)
        try:
            self.file = io.TextIOWrapper(raw, self.encoding, "surrogateescape")
        except LookupError:
            problem = Message("{--encoding {!r}} is no text encoding. ", encoding)
            raise GradscopeError(problem + "Examples: utf-8, cp1251, shift_jis.") from None
        resources.enter_context(self.file)

    def lines(self) -> Iterator[str]:
        """From the file's position on, each with its end."""
        try:
            while line := self.file.readline(limits.LINE_BYTES + 1):
                if len(line) > limits.LINE_BYTES:
                    raise GradscopeError(
                        f"{self.name} has a line over the limit of 16 MiB. Save it as .npz."
                    )
                yield line
        except UnicodeError as error:
            raise self.invalid(self.name) from error

    def is_valid(self, text: str) -> bool:
        return text.isascii() or not _UNDECODED.search(text)

    def invalid(self, where: str) -> GradscopeError:
        if self.guessed:
            return not_unicode(self.name, f"{where} is not Windows-1252 either")
        return GradscopeError(
            f"{where} is not valid {self.encoding}.\n"
            + Message("Name the file's encoding with {--encoding=}, or save it as UTF-8.")
        )


def not_unicode(name: str, why: str) -> Doubt:
    return Doubt(
        f"{name} is not Unicode, and {why}.\n"
        + Message("Name its encoding, such as {--encoding 'cp1252'} (Western), ")
        + "'cp1251' (Cyrillic) or 'shift_jis', or save it as UTF-8."
    )
