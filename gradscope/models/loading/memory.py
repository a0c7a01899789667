"""Refusing a model that cannot fit in memory, before that memory is asked for."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING
from unittest.mock import patch

from gradscope.base.errors import GradscopeError, size_text
from gradscope.base.machine import available_memory
from gradscope.models.loading.libraries import is_traced
from gradscope.models.loading.limits import MAX_EXPANSION, config_nodes
from gradscope.models.loading.saved import Saved
from gradscope.models.runtime import import_tensorflow

if TYPE_CHECKING:
    import keras

_ALWAYS_FITS = 64 << 20
_INPUT_KEYS = ("batch_shape", "batch_input_shape", "input_shape")


@contextlib.contextmanager
def weights_within_memory(
    saved: Saved, library: ModuleType, by_code: bool = False
) -> Iterator[None]:
    """Check each weight that a layer of any class asks for in this block.

    The user's code may build far more than was saved, as when it keeps one block of a backbone.
    """
    tf, add_weight = import_tensorflow(), library.layers.Layer.add_weight
    stored = sum(file.stat().st_size for file in saved.files)
    total, refusals = 0, []

    def checked(layer: "keras.Layer", *args: object, **kwargs: object) -> object:
        nonlocal total
        shapes = (a for a in (kwargs.get("shape"), *args) if isinstance(a, Iterable))
        shape = tuple(next((a for a in shapes if not isinstance(a, str)), ()))
        width = 4
        with contextlib.suppress(TypeError):
            width = tf.as_dtype(kwargs.get("dtype") or layer.variable_dtype).size
        total += (size := _count(shape) * width)
        what = f"a weight of shape {shape} in the layer {layer.name!r}"
        try:
            _check(saved, what, size)
            # Many weights that each fit would otherwise fill the memory before one is refused.
            if not by_code and total > max(4 * _ALWAYS_FITS, MAX_EXPANSION * stored):
                raise GradscopeError(
                    f"the model of {saved.path} asks for {what}, which makes {size_text(total)} "
                    f"of weights, but only {size_text(stored)} were saved.\n"
                    "The model must have the sizes that it had when it was saved."
                )
        except GradscopeError as error:
            refusals.append(error)
            raise
        return add_weight(layer, *args, **kwargs)

    try:
        with patch.object(library.layers.Layer, "add_weight", checked):
            yield
    finally:
        if refusals:  # Keras rewords some errors in `build`, and swallows others
            raise refusals[0] from None


def check_inputs(saved: Saved) -> None:
    for node in config_nodes(saved.config):
        for shape in (node[key] for key in _INPUT_KEYS if key in node):
            shape = shape.get("items") if isinstance(shape, dict) else shape  # Keras 2's tuple
            if isinstance(shape, list):
                _check(saved, f"an input of shape {tuple(shape)}", 4 * _count(shape[1:]))


def check_outputs(saved: Saved, model: "keras.Model") -> None:
    """The layers' outputs for one row, which are still symbolic."""
    for layer in model._flatten_layers():
        for node in [] if is_traced(layer) else layer._inbound_nodes:
            for tensor in import_tensorflow().nest.flatten(node.output_tensors):
                with contextlib.suppress(ValueError, AttributeError):  # it has no known rank
                    shape = tuple(tensor.shape)
                    what = f"an output of shape {shape} from the layer {layer.name!r}"
                    _check(saved, what, 4 * _count(shape[1:]))


def _count(shape: Iterable[object]) -> int:
    return math.prod(int(size) for size in shape if hasattr(size, "__index__"))


def _check(saved: Saved, what: str, size: int) -> None:
    if size > _ALWAYS_FITS and size > (free := available_memory()):
        raise GradscopeError(
            f"the model of {saved.path} asks for {what}, which takes {size_text(size)}, but only "
            f"{size_text(free)} of memory is free.\n"
            "If that shape is right, the model needs a larger machine."
        )
