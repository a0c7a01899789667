"""Where one logger's file lies. No logger writes over a history that is not its own."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gradscope.store.target import writing


class Destination:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = self.asked = Path(path).expanduser().absolute()
        self._mark: tuple[int, ...] | None = None  # of the file as this logger left it

    def set_aside(self) -> Path:
        """Give the file that is there now a free name."""
        with writing(self.path):
            free = self._free_name()
            os.replace(self.path.resolve(), free)
        return free

    def written(self) -> None:
        self._mark = _mark(self.path)

    def replace_with(self, file: Path) -> None:
        mark = _mark(file)
        self.follow()
        os.replace(file, self.path.resolve())
        self._mark = mark

    def follow(self) -> None:
        """Go on under another name if another run has taken this one."""
        if self._mark in (None, found := _mark(self.path)):
            return
        taken = itertools.takewhile(os.path.lexists, self._other_names())
        moved = next((path for path in taken if _mark(path) == self._mark), None)
        if moved or found:
            self.path = moved or self._free_name()

    def _other_names(self) -> Iterator[Path]:
        real = self.asked.resolve()
        return (real.with_name(f"{real.stem}-{n}{real.suffix}") for n in itertools.count(1))

    def _free_name(self) -> Path:
        return next(itertools.filterfalse(os.path.lexists, self._other_names()))


def _mark(path: Path) -> tuple[int, ...] | None:
    """What a rename keeps, and another writer does not."""
    with suppress(OSError):
        found = path.stat()
        return found.st_ino, found.st_size, found.st_mtime_ns
    return None
