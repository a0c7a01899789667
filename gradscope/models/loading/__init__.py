"""Opening saved models. Importing this does not import TensorFlow."""

import os
from pathlib import Path
from typing import Any

from gradscope.base.errors import GradscopeError
from gradscope.models.loading.copying import copy_model
from gradscope.models.loading.formats import SaveFormat, identify
from gradscope.models.loading.opening import Opened, open_model
from gradscope.models.loading.pairs import weights_for
from gradscope.models.loading.saved import read_saved
from gradscope.models.loading.weights import load_weights

__all__ = [
    "Opened",
    "copy_model",
    "is_architecture",
    "is_model",
    "is_weights",
    "load_weights_into",
    "open_model",
]


def is_model(path: str | os.PathLike[str]) -> bool:
    """Whether a file or folder holds a whole model, or is a model's JSON beside its weights."""
    found = _format_of(path)
    if found is SaveFormat.JSON:
        return bool(weights_for(Path(path)))
    return found is not None and found.whole


def is_weights(path: str | os.PathLike[str]) -> bool:
    """Whether a path is a weights file or a checkpoint, judged by its content."""
    found = _format_of(path)
    return found is not None and found is not SaveFormat.JSON and not found.whole


def is_architecture(path: str | os.PathLike[str]) -> bool:
    """Whether a file is a model's JSON, with or without weights beside it."""
    return _format_of(path) is SaveFormat.JSON


def _format_of(path: str | os.PathLike[str]) -> SaveFormat | None:
    try:
        return identify(path)[1]
    except GradscopeError:
        return None


def load_weights_into(model: Any, path: str | os.PathLike[str]) -> None:
    """Set every weight of a built model from a saved model, weights file or checkpoint."""
    load_weights(model, read_saved(path))
