"""Lists of names that an option gives: classes, a vocabulary, rows."""

import os
from collections.abc import Iterable
from pathlib import Path

from gradscope.data.arrays import as_text
from gradscope.data.npyfile import unreadable
from gradscope.data.textfile import encoding_of, open_text, sample_of
from gradscope.errors import GradscopeError
from gradscope.options import Keys


def read_list(given: Keys, encoding: str | None = None) -> tuple[str, ...]:
    """A list itself, or a file with one entry on each line. An empty line keeps its place."""
    if not isinstance(given, str | os.PathLike):
        return tuple(as_text(str(item)) for item in given)
    path = Path(given).expanduser()
    try:
        with open_text(path, encoding or encoding_of(sample_of(path))) as file:
            return tuple(as_text(line.removesuffix("\n")) for line in file)
    except OSError as error:
        raise unreadable(path, error) from error


def class_names(given: Keys | None, encoding: str | None = None) -> tuple[str, ...] | None:
    if given is None:
        return None
    inline = isinstance(given, str) and "," in given and not os.path.isfile(given)
    found: Iterable[str] = read_list(str(given).split(",") if inline else given, encoding)
    names = [name.strip() for name in found]
    while names and not names[-1]:
        names.pop()
    if len(names) < 2 or "" in names:
        raise GradscopeError("--classes needs a name for each class: a,b,c, or one on each line.")
    return tuple(names)
