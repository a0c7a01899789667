"""Replacing attributes of a user's objects for the length of a `with` block."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from gradscope.models import dialect, private

if TYPE_CHECKING:
    import keras


class Shadows(ExitStack):
    """Restores every attribute on exit, so the model ends as it began."""

    def set(self, owner: Any, **attributes: object) -> None:
        """The owner must have each already."""
        # Straight into the instance's dict: Keras's __setattr__ would track the values.
        own = vars(owner)
        for name, value in attributes.items():
            private.require(owner, name)
            if name in own:
                self.callback(own.__setitem__, name, own[name])
            else:
                self.callback(own.pop, name, None)
            own[name] = value

    def set_on_class(self, kind: type, **attributes: object) -> None:
        """The class must define each itself."""
        for name, value in attributes.items():
            self.callback(setattr, kind, name, vars(kind)[name])
            setattr(kind, name, value)

    def wrap_call(self, layer: "keras.Layer", wrapper: Callable[..., Any]) -> None:
        """Run `wrapper(call, *args, **kwargs)` in place of the layer's `call`."""
        method = "quantized_call" if private.optional(layer, "quantization_mode") else "call"
        original = getattr(layer, method)
        inner = original if method in vars(layer) else as_in_fit(layer, original)

        @tf.autograph.experimental.do_not_convert
        def call(*args: object, **kwargs: object) -> Any:
            return wrapper(inner, *args, **kwargs)

        # Wrapping layers read the signature to decide whether to pass a mask.
        call.__signature__ = inspect.signature(original)
        self.set(layer, **{method: call})


def as_in_fit(layer: "keras.Layer", call: Any) -> Any:
    """Open a method that is a tf.function, whose cached graph would hide the layers inside."""
    decorated = hasattr(call, "python_function")
    if decorated:
        call = call.python_function
    # These are the two cases in which `fit` converts Python control flow on tensors.
    if decorated or (dialect.is_keras2(layer) and not call.__module__.startswith("tf_keras.")):
        return tf.__internal__.autograph.tf_convert(call, autograph_on())
    return call


def autograph_on() -> Any:
    current = tf.__internal__.autograph.control_status_ctx()
    return type(current)(type(current.status).ENABLED)
