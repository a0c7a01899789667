"""Keras 3 and Keras 2 (the tf-keras package), side by side in one process."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from gradscope.base.errors import GradscopeError
from gradscope.models.runtime import import_tensorflow, version_numbers

if TYPE_CHECKING:
    import keras


def keras_library(version: int) -> Any:
    """The module `keras` or, for version 2, `tf_keras`."""
    if version == 2 and not has_keras2():
        raise GradscopeError(
            f"a model saved by Keras 2 needs the package tf-keras.\nInstall it: {keras2_install()}"
        )
    import_tensorflow()
    return importlib.import_module("tf_keras" if version == 2 else "keras")


def keras2_install() -> str:
    """Any other version of tf-keras would replace the user's TensorFlow."""
    major, minor, *_ = version_numbers(import_tensorflow().__version__)
    return f"pip install 'tf-keras=={major}.{minor}.*'"


def has_keras2() -> bool:
    return importlib.util.find_spec("tf_keras") is not None


def library_of(model: "keras.Model") -> Any:
    """The Keras that a model belongs to, or None if it is no Keras model."""
    imported = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    return next((lib for lib in imported if lib and isinstance(model, lib.Model)), None)


def is_keras2(library: ModuleType) -> bool:
    return library.__name__ == "tf_keras"


def private(library: ModuleType, module: str) -> Any:
    """One of a library's internal modules."""
    return importlib.import_module(f"{library.__name__}.src.{module}")


def hdf5_format(library: ModuleType) -> Any:
    """The internal module that reads .h5 files."""
    if is_keras2(library):
        return private(library, "saving.legacy.hdf5_format")
    return private(library, "legacy.saving.legacy_h5_format")


@contextlib.contextmanager
def fresh_names(library: ModuleType) -> Iterator[None]:
    """Number generated layer names from zero, whatever else the process has built."""
    if is_keras2(library):
        counts = private(library, "backend").get_default_graph_uid_map()
    else:
        private(library, "utils.naming").uniquify("gradscope")  # creates the counter
        state = private(library, "backend.common.global_state")
        counts = state.get_global_attribute("object_name_uids")
    before = dict(counts)
    counts.clear()
    try:
        yield
    finally:
        for name, count in before.items():
            counts[name] = max(count, counts.get(name, 0))


def archive_format(library: ModuleType) -> contextlib.AbstractContextManager[object]:
    """Tell Keras 2 that it is reading a .keras file: some of its layers ask."""
    if not is_keras2(library):
        return contextlib.nullcontext()
    flag = private(library, "saving.saving_lib")._SAVING_V3_ENABLED
    return patch.object(flag, "value", True, create=True)


def is_traced(layer: "keras.Layer") -> bool:
    """Whether a layer stands in for a class that a SavedModel holds only as a graph."""
    return any(kind.__name__.startswith("Revived") for kind in type(layer).__mro__)
