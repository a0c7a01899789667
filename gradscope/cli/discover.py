"""Finding MODEL and DATA when the command leaves them out."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from gradscope.base.errors import GradscopeError, listing, nearest
from gradscope.data import is_data
from gradscope.models.loading import is_architecture, is_model, is_weights
from gradscope.store.reader import is_result
from gradscope.views.export import is_export

# Used only for a file too damaged to be known by content, so that the right reader says why.
_DATA_SUFFIXES = {".npz", ".npy", ".csv", ".tsv"}


def discover(
    model: str | None,
    data: str | None,
    *,
    code: str | None,
    needs_data: bool,
    taken: Iterable[Path],
    query: str | None,
    note: Callable[[str], None],
) -> tuple[Path, Path | None]:
    """The model and the data. `taken` are files that options name, which cannot be either.

    Only the query may be the data too, where there is no other.
    """
    first = None if model is None else _existing(model, "file" if data is None else "model")
    second = None if data is None else _existing(data, "data")
    named_as_data = first and first.suffix.lower() in _DATA_SUFFIXES and not is_model(first)
    if (
        first
        and (named_as_data or _only_data(first))
        and (second is None or _is_model_or_weights(second))
    ):
        first, second = second, first
    used = {os.path.realpath(path) for path in (*taken, first, second) if path}

    first = first or _from_environment("model", note)
    if first is None:
        # With a class or a factory, MODEL is a weights file.
        named = re.search(r":\w+$", code or "")
        found = (named and _here(is_weights, used)) or _here(is_model, used)
        if not found and (weights := _here(is_weights, used)):
            raise GradscopeError(
                f"the current folder has no saved model, only weights: {listing(weights)}.\n"
                "Name the model's class or factory with --code FILE.py:Name."
            )
        first = _only(found, "model", note)

    second = second or _from_environment("data", note)
    if second is None:
        found = _here(_only_data, used)
        asked = [Path(query)] if query and Path(query).resolve().parent == Path.cwd() else []
        found = [path for path in found if not is_export(path)] or asked or found
        if needs_data or len(found) == 1:
            second = _only(found, "data", note)
        elif found:
            note(f"Using no data, as the current folder has several files: {listing(found)}.")
    for role, path in (("model", first), ("data", second)):
        if path and is_result(path):
            raise GradscopeError(
                f"{path} is a gradscope result, not the {role}.\nRead it with 'gradscope show'."
            )
    return first, second


def _is_model_or_weights(path: Path) -> bool:
    return is_model(path) or is_weights(path)


def _only_data(path: Path) -> bool:
    return is_data(path) and not (_is_model_or_weights(path) or is_architecture(path))


def _existing(name: str, role: str, origin: str = "") -> Path:
    path = Path(os.path.expanduser(name))
    # A TensorFlow checkpoint is named by the prefix that its files share.
    if name and (os.path.exists(path) or os.path.exists(f"{path}.index")):
        return path
    if "://" in name:
        hint = "gradscope reads only local files: download it first."
    elif os.path.isdir(path.parent) and (names := _visible(path.parent)):
        hint = f"Nearest names in that folder: {nearest(path.name, names)}."
    else:
        hint = "Check the path."
    raise GradscopeError(f"the {role} '{name}'{origin} does not exist.\n{hint}")


def _visible(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []


def _from_environment(role: str, note: Callable[[str], None]) -> Path | None:
    variable = f"GRADSCOPE_{role.upper()}"
    if not (name := os.environ.get(variable)):
        return None
    path = _existing(name, role, f" (from {variable})")
    note(f"Using the {role} {path}, from {variable}.")
    return path


def _here(test: Callable[[Path], bool], used: set[str]) -> list[Path]:
    return [
        path
        for path in map(Path, _visible(Path()))
        if (os.path.isfile(path) or os.path.isdir(path))  # reading a pipe would hang
        and os.path.realpath(path) not in used
        and test(path)
        and not is_result(path)
    ]


def _only(found: list[Path], role: str, note: Callable[[str], None]) -> Path:
    if len(found) == 1:
        note(f"Using the {role} {found[0]}, found in the current folder.")
        return found[0]
    problem = f"several: {listing(found)}" if found else "none"
    raise GradscopeError(
        f"no {role} was given, and the current folder has {problem}.\n"
        f"Give {role.upper()} as an argument, or set GRADSCOPE_{role.upper()}."
    )
