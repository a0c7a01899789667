"""The file of `--factors`: EK-FAC's factors at each snapshot, with their origin.

It is a line that names the format, and then a zip of arrays, whose checksums show any damage. With
that line in front, it is never taken for data or for weights.
"""

import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from gradscope.analysis.influence.origin import Origin
from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.base.options import File
from gradscope.run.job import Arrays
from gradscope.store.target import replacing, writing

_FIRST_LINE = b"\x89gradscope factors\0\n"
_DAMAGE = zipfile.BadZipFile, EOFError, KeyError, OSError, RuntimeError, ValueError
_REMAKE = Message("Delete it to compute them again, or give another name with {--factors=}.")


class FactorsFile:
    def __init__(self, path: File) -> None:
        self.path = Path(os.path.expanduser(path))
        self._real = Path(os.path.realpath(self.path))

    def check(self, output: File | None) -> None:
        """Refuse a place where factors can be neither read nor written."""
        if output is not None and self._real == FactorsFile(output)._real:
            raise GradscopeError.of(
                "{--factors=} and {-o=} both name {}. Give each a file of its own.", self.path
            )
        if os.path.exists(self._real):
            with self._reading():
                return
        if not os.path.isdir(self._real.parent):
            raise GradscopeError(
                f"cannot write {self.path}: the folder {self._real.parent} does not exist.\n"
                + Message("Create it, or choose another place with {--factors=}.")
            )
        with self._writing():
            self._real.exists()  # which fails for too long a name
            tempfile.TemporaryFile(dir=self._real.parent).close()

    def read(self, now: Origin) -> list[Arrays] | None:
        """None, if there is no file yet."""
        if not os.path.exists(self._real):
            return None
        with self._reading() as file:
            # A damaged shape could stop a read short of its checksum.
            if file.zip is None or file.zip.testzip():
                raise zipfile.BadZipFile
            facts, keys = json.loads(file["header"].tobytes())

            def part(number: int) -> Arrays:
                return {tuple(key): file[f"{number}.{i}"] for i, key in enumerate(keys[number])}

            if other := Origin(facts, part(0)).differences(now):
                text = "the factors in {} were made for " + "; ".join("{}" for _ in other) + ".\n"
                raise GradscopeError(Message(text, self.path, *other) + _REMAKE)
            return [part(number) for number in range(1, len(keys))]

    def write(self, origin: Origin, factors: list[Arrays]) -> bool:
        """False, if a file has taken the name meanwhile. That one stays."""
        parts = [origin.witness, *factors]
        header = json.dumps([origin.facts, [list(part) for part in parts]]).encode()
        arrays = {f"{n}.{i}": a for n, p in enumerate(parts) for i, a in enumerate(p.values())}
        arrays["header"] = np.frombuffer(header, np.uint8)
        placed = False

        def place(draft: Path) -> None:
            nonlocal placed
            if placed := not os.path.lexists(self._real):
                os.replace(draft, self._real)

        with self._writing(), replacing(self._real, True, place) as file:
            file.write(_FIRST_LINE)
            np.savez(file, **arrays)  # type: ignore[arg-type]
        return placed

    @contextmanager
    def _reading(self) -> Iterator[np.lib.npyio.NpzFile]:
        foreign = GradscopeError(
            f"{self.path} exists and is not a file of EK-FAC's factors.\n"
            + Message("It is never overwritten: give another name with {--factors=}.")
        )
        if not self._real.is_file():
            raise foreign
        try:
            stream = self._real.open("rb")
        except OSError as error:
            text = "cannot read {}: {}.\nGive another file with {--factors=}."
            raise GradscopeError.of(text, self.path, error.strerror) from error
        with stream:
            if stream.read(len(_FIRST_LINE)) != _FIRST_LINE:
                raise foreign
            try:
                with np.lib.npyio.NpzFile(stream) as file:
                    yield file
            except _DAMAGE as error:
                seen = f"the factors in {self.path} are cut short or damaged.\n"
                raise GradscopeError(seen + _REMAKE) from error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with writing(self.path):
                yield
        except GradscopeError as error:
            error.args = (error.message.renamed({"output": "factors"}),)
            raise
