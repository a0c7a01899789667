"""Opening saved models. Importing this does not import TensorFlow."""

import hashlib
import os
import zipfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from gradscope.errors import GradscopeError
from gradscope.models.runtime import import_tensorflow


@dataclass
class Opened:
    model: Any
    files: tuple[Path, ...] = ()
    notes: list[str] = field(default_factory=list)
    loss_problem: str | None = None
    optimizer_problem: str | None = None

    @cached_property
    def digest(self) -> str | None:
        return hashlib.sha256(self.files[0].read_bytes()).hexdigest() if self.files else None

    def finish(self, example: Any) -> None:
        if not self.model.built:
            self.model(example)


def is_model(path: str | os.PathLike[str]) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "config.json" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def open_model(
    model: Any, *, code: str | None = None, trust: bool = False, optimizer: bool = False
) -> Opened:
    if not isinstance(model, str | os.PathLike):
        return Opened(model)
    if not is_model(model):
        raise GradscopeError(f"{model} is not a Keras model file.")
    import_tensorflow()
    import keras

    return Opened(keras.saving.load_model(model, safe_mode=not trust), (Path(model),))
