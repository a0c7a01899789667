"""Which weights belong to which `model.to_json()` in a folder."""

import contextlib
import re
from pathlib import Path

from gradscope.base.errors import Doubt, GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.models.loading.formats import SaveFormat, identify

_SUFFIXES = (".json", ".h5", ".hdf5", ".index", ".weights")
_ROLE = re.compile(r"[._-]?(weights|architecture|arch|config)$")


def weights_for(architecture: Path) -> list[Path]:
    """The weights files beside a model's JSON that have its name, or else that no JSON claims."""
    architectures, weights = _beside(architecture)
    return _partners(architecture, weights, architectures)


def only_weights_for(architecture: Path) -> Path:
    found = weights_for(architecture)
    if not found:
        raise GradscopeError(
            f"{architecture} describes a model's layers, but no weights file lies beside it.\n"
            + Message("Give what save_weights() wrote as the model, with {--code {}}", architecture)
        )
    if len(found) > 1:
        raise Doubt(
            f"{architecture} describes a model's layers, and several weights files lie beside it: "
            f"{listing(path.name for path in found)}.\nGive the one that you mean as the model."
        )
    return found[0]


def architecture_for(path: Path) -> Path | None:
    architectures, weights = _beside(path)
    found = _partners(path, architectures, weights)
    if len(found) == 1:
        return found[0]
    if architectures:
        raise Doubt(
            f"{path} holds weights, and its name does not say which model they belong to. Beside "
            f"it: {listing(path.name for path in architectures)}.\n"
            + Message("Name the model with {--code FILE.json}, or with {--code FILE.py:Name}.")
        )
    return None


def _partners(path: Path, others: list[Path], rivals: list[Path]) -> list[Path]:
    named = [other for other in others if _stem(other) == _stem(path)]
    return named or [other for other in others if _stem(other) not in map(_stem, rivals)]


def _stem(path: Path) -> str:
    return _ROLE.sub("", path.stem)


def _beside(path: Path) -> tuple[list[Path], list[Path]]:
    """The JSON models and the weights files in a file's folder."""
    architectures: list[Path] = []
    weights: list[Path] = []
    for file in sorted(path.parent.glob("[!.]*")):
        with contextlib.suppress(GradscopeError):
            if file.suffix.lower() in _SUFFIXES and file.is_file():
                found = identify(file)[1]
                if not found.whole:
                    (architectures if found is SaveFormat.JSON else weights).append(file)
    shards = tuple(f"{_stem(file)}_" for file in weights if file.suffix == ".json")
    return architectures, [file for file in weights if not file.name.startswith(shards)]
