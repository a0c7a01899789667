"""Lists of names that an option gives: classes, a vocabulary, rows."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from gradscope.base.errors import GradscopeError
from gradscope.base.options import Keys
from gradscope.data.arrays import as_text
from gradscope.data.npyfile import reading
from gradscope.data.textfile import Text, not_unicode


def read_list(given: Keys, encoding: str | None = None) -> tuple[str, ...]:
    """A list itself, or a file with one entry on each line. An empty line keeps its place."""
    if not isinstance(given, str | os.PathLike):
        return tuple(as_text(str(item)) for item in given)
    path = Path(given).expanduser()
    with reading(path), ExitStack() as resources:
        text = Text(path, encoding, resources)
        lines = [line.removesuffix("\n") for line in text.lines()]
    for number, line in enumerate(lines, 1):
        if not text.is_valid(line):
            raise text.invalid(f"line {number} of {path}")
        if text.guessed and not line.isascii():
            raise not_unicode(str(path), f"line {number} may not be {line[:40]!r}")
    while lines and not lines[-1].strip() and lines[-1] != " ":
        lines.pop()
    # A space alone is a token, and one after a word is a slip.
    return tuple(as_text(line.rstrip(" \t") or line) for line in lines)


def class_names(given: Keys | None, encoding: str | None = None) -> tuple[str, ...] | None:
    if given is None:
        return None
    inline = isinstance(given, str) and "," in given and not os.path.isfile(given)
    found: Iterable[str] = read_list(str(given).split(",") if inline else given, encoding)
    names = [name.strip() for name in found]
    if isinstance(given, str | os.PathLike) and not inline:
        names = [name for name in names if name]
    while names and not names[-1]:
        names.pop()
    if len(names) < 2 or "" in names:
        raise GradscopeError.of(
            "{--classes=} needs a name for each class: a,b,c, or one on each line."
        )
    return tuple(names)
