"""Opening saved models. Importing this does not import TensorFlow."""

import os
from typing import Any

from gradscope.errors import GradscopeError
from gradscope.models.loading.copying import copy_model
from gradscope.models.loading.layouts import identify
from gradscope.models.loading.opening import Opened, open_model
from gradscope.models.loading.saved import read_saved
from gradscope.models.loading.weights import load_weights

__all__ = ["Opened", "copy_model", "is_model", "is_weights", "load_weights_into", "open_model"]


def is_model(path: str | os.PathLike[str]) -> bool:
    """Whether a file or folder holds a whole model, judged by its content."""
    return _is_whole(path) is True


def is_weights(path: str | os.PathLike[str]) -> bool:
    """Whether a path is a weights file or a checkpoint, judged by its content."""
    return _is_whole(path) is False


def _is_whole(path: str | os.PathLike[str]) -> bool | None:
    try:
        return identify(path)[1].whole
    except GradscopeError:
        return None


def load_weights_into(model: Any, path: str | os.PathLike[str]) -> None:
    """Set every weight of a built model from a saved model, weights file or checkpoint."""
    load_weights(model, read_saved(path))
