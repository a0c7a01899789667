"""Creating a subclassed model's weights, which exist only once it has been called."""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.models.failures import loading
from gradscope.models.loading.libraries import fresh_names, library_of
from gradscope.models.loading.user_code import Code
from gradscope.models.runtime import import_tensorflow

if TYPE_CHECKING:
    import keras

Outcome = TypeVar("Outcome")


def needs_data() -> GradscopeError:
    return GradscopeError(
        "the model creates its weights when it is first called, so it needs data.\n"
        "Give a data file too."
    )


def has_graph(model: "keras.Model") -> bool:
    """Whether a model was built from symbolic inputs, and so has all its weights."""
    return bool(model.built and getattr(model, "inputs", None))


def is_whole(model: "keras.Model") -> bool:
    """Whether a model that cannot be called, having only a `train_step`, has all its weights."""
    parts = model._flatten_layers(include_self=False, recursive=False)
    return not _has_call(model) and all(part.built for part in parts)


def _has_call(model: "keras.Model") -> bool:
    return type(model).call is not library_of(model).Model.call


def build(
    create: Callable[[], Any], example: object, library: ModuleType, code: Code | None
) -> Any:
    """Create a model and call it."""
    tf = import_tensorflow()
    running = code.running if code else loading

    def attempt(convert: Callable[[object], object]) -> Any:
        shapes = ", ".join(str(np.shape(array)[1:]) for array in tf.nest.flatten(example))
        fix = f"It was given rows of shape {shapes}."
        with fresh_names(library), running("the model failed on the data", fix):
            model = create()
            x = tf.nest.map_structure(convert, example)
            if _has_call(model):
                model(x, training=False)
            else:
                from gradscope.models.step import build_by_step

                build_by_step(model, x)
        for layer in model._flatten_layers(include_self=False):
            if getattr(layer, "stateful", False) and hasattr(layer, "cell"):
                layer.reset_states()
        return model

    return as_given_or_as_floats(attempt, library)


def as_given_or_as_floats(
    attempt: Callable[[Callable[[object], object]], Outcome], library: ModuleType
) -> Outcome:
    """Integers go in as they are and, failing that, as floats. `attempt` gets the conversion."""
    tf = import_tensorflow()

    def as_float(values: Any) -> Any:
        tensor = tf.convert_to_tensor(values)
        return tensor if tensor.dtype == tf.string else tf.cast(tensor, library.backend.floatx())

    try:
        return attempt(tf.convert_to_tensor)
    except GradscopeError:
        with contextlib.suppress(GradscopeError):
            return attempt(as_float)
        raise


def zeros_like_input(config: dict[str, Any]) -> np.ndarray | None:
    """A row shaped like the one input that a saved model was built on, if the file says."""
    shape = (config.get("build_config") or {}).get("input_shape")
    if isinstance(shape, list) and shape and all(isinstance(size, int) for size in shape[1:]):
        return np.zeros([1, *shape[1:]], "float32")
    return None
