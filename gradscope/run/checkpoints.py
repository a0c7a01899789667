"""Finding saved models and weights files, in the order in which training wrote them."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradscope.base.errors import GradscopeError
from gradscope.store.reader import is_result

Pattern = str | os.PathLike[str]

# A TensorFlow checkpoint is several files with one prefix.
_PART = re.compile(r"(.+)\.(index|data-\d+-of-\d+)", re.DOTALL)


def find_checkpoints(pattern: Pattern | Sequence[Pattern]) -> list[Path]:
    """The matches of a glob in natural order (2 before 10). Several patterns keep their order.

    A TensorFlow checkpoint is given once, as its prefix.
    """
    patterns: Sequence[Any] = pattern if isinstance(pattern, list | tuple) else [pattern]
    if not patterns or not all(isinstance(one, str | os.PathLike) for one in patterns):
        raise GradscopeError.of(
            "{--checkpoints=} takes a pattern such as 'run/*.weights.h5', or a list of files."
        )
    return list(dict.fromkeys(path for one in patterns for path in _matches(os.fspath(one))))


def checkpoint_files(paths: Sequence[Path]) -> list[Path]:
    """The files behind these checkpoints, which a result must not overwrite."""
    return [file for path in paths for file in ([path] if path.exists() else _parts(path))]


def _matches(pattern: str) -> list[Path]:
    path = Path(os.path.expanduser(pattern))
    if _is_plain_folder(path):
        raise GradscopeError(
            f"{pattern} is a folder, not a checkpoint.\n"
            f"Give a pattern in quotes, such as '{path / '*.weights.h5'}'."
        )
    if path.exists() or _parts(path):  # a name such as run[1].keras is no pattern
        names = [str(path)]
    else:
        names = [*glob.glob(str(path), recursive=True), *glob.glob(f"{path}.index", recursive=True)]
    found = {_prefix(Path(name)) for name in names}
    # The file "checkpoint" is TensorFlow's list of the prefixes beside it.
    prefixes = {one for one in found if not one.exists()}
    found -= {one.with_name("checkpoint") for one in prefixes} - prefixes
    # A pattern such as *.h5 also matches the result of an earlier run.
    if found := {one for one in found if not _is_plain_folder(one) and not is_result(one)}:
        return sorted(found, key=_natural)
    raise GradscopeError(
        f"no checkpoint matches {pattern}.\n"
        "Give saved models or weights files by a pattern in quotes, such as 'run/*.weights.h5'."
    )


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not any((path / n).exists() for n in ("saved_model.pb", "config.json"))


def _parts(prefix: Path) -> list[Path]:
    files = map(Path, glob.glob(f"{glob.escape(str(prefix))}.*"))
    return [file for file in files if _prefix(file) == prefix]


def _prefix(path: Path) -> Path:
    match = _PART.fullmatch(path.name)
    return path.with_name(match[1]) if match else path


def _natural(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split(r"(\d+)", str(path).casefold())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], str(path)
