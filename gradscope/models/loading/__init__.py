"""Opening saved models. Importing this does not import TensorFlow."""

import os
from pathlib import Path
from typing import Any

from gradscope.base.errors import GradscopeError
from gradscope.models.loading.copying import copy_model
from gradscope.models.loading.layouts import Layout, identify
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
    layout = _layout(path)
    return bool(weights_for(Path(path)) if layout is Layout.JSON else layout and layout.whole)


def is_weights(path: str | os.PathLike[str]) -> bool:
    """Whether a path is a weights file or a checkpoint, judged by its content."""
    layout = _layout(path)
    return layout is not None and layout is not Layout.JSON and not layout.whole


def is_architecture(path: str | os.PathLike[str]) -> bool:
    """Whether a file is a model's JSON, with or without weights beside it."""
    return _layout(path) is Layout.JSON


def _layout(path: str | os.PathLike[str]) -> Layout | None:
    try:
        return identify(path)[1]
    except GradscopeError:
        return None


def load_weights_into(model: Any, path: str | os.PathLike[str]) -> None:
    """Set every weight of a built model from a saved model, weights file or checkpoint."""
    load_weights(model, read_saved(path))
