"""Running a model so that rows stay apart and nothing in the model changes."""

import re
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import tensorflow as tf

from gradscope.models import dialect, private
from gradscope.models.shadow import Shadows

if TYPE_CHECKING:
    import keras


class Listener(Protocol):
    """Sees, and may replace, what layers contribute beside their outputs."""

    def term(self, value: Any) -> Any:
        """A value given to `add_loss`, by a layer or by its activity regulariser."""

    def activity(self, regularizer: Callable[[Any], Any], output: tf.Tensor) -> Any:
        """Apply an activity regulariser."""

    def penalty(self, compute: Callable[[], Any]) -> Any:
        """Apply a weight regulariser."""


def isolate(
    shadows: Shadows, layers: "list[keras.Layer]", listener: Listener, moving_statistics: bool
) -> None:
    """Prepare `layers`, the model first, until `shadows` closes."""
    keras2 = dialect.is_keras2(layers[0])
    if not keras2:
        shadows.enter_context(_scope())
    for layer in layers:
        (_isolate_keras2 if keras2 else _isolate_keras3)(shadows, layer, listener)
        shadows.set(layer, add_loss=partial(_add_loss, layer.add_loss, listener))
        if layer.activity_regularizer is not None:
            attribute = "_activity_regularizer" if keras2 else "activity_regularizer"
            shadows.set(
                layer, **{attribute: partial(listener.activity, layer.activity_regularizer)}
            )
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", layer.name):
            shadows.set(layer, **{"_name" if keras2 else "name": "layer"})  # graphs refuse the rest
        if dialect.is_a(layer, "RNN", "Bidirectional"):
            (_plain_keras2_loop if keras2 else _plain_keras3_loop)(shadows, layer)
        if dialect.is_a(layer, "BatchNormalization") and moving_statistics:
            shadows.wrap_call(layer, _in_inference)
        elif dialect.is_a(layer, "BatchNormalization") and keras2:
            shadows.set(layer, add_update=_ignore)


def without_noise(shadows: Shadows, layers: "Iterable[keras.Layer]") -> None:
    """In training mode, leave only BatchNormalization to act as it does in `fit`."""

    def quiet(call: Callable[..., object], *args: object, **kwargs: object) -> object:
        return call(*args, **(kwargs | {"training": False} if "training" in kwargs else kwargs))

    for layer in layers:
        if not any(dialect.is_a(inner, "BatchNormalization") for inner in layer._flatten_layers()):
            shadows.wrap_call(layer, quiet)


def is_stateful(layer: "keras.Layer") -> bool:
    return dialect.is_a(layer, "RNN", "Bidirectional") and bool(layer.stateful)


def _scope() -> "keras.StatelessScope":
    """It keeps added losses off the layers. Assignments enter the graph, as they do in `fit`.

    The engine then runs that graph on copies of the variables.
    """
    import keras

    def assign(change: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = change
        variable._direct_assign(value)

    scope = keras.StatelessScope(collect_losses=True, initialize_variables=False)
    private.require(scope, "add_update")
    scope.add_update = assign
    return scope


def _plain_keras3_loop(shadows: Shadows, layer: "keras.Layer") -> None:
    """From a zero state, and without cuDNN, which treats padding otherwise or refuses it."""
    shadows.set(layer, stateful=False)
    if dialect.is_a(layer, "LSTM", "GRU"):
        shadows.set(layer, use_cudnn=False)


def _plain_keras2_loop(shadows: Shadows, layer: "keras.Layer") -> None:
    if layer.stateful:  # its input spec fixes the batch size
        shadows.set(layer, _stateful=False, _input_spec=None)
    if dialect.is_a(layer, "LSTM", "GRU") and layer._could_use_gpu_kernel:
        shadows.set(layer, _could_use_gpu_kernel=False)
        shadows.set(layer.cell, _activity_regularizer=None)  # `fit` never calls this cell


def _isolate_keras3(shadows: Shadows, layer: "keras.Layer", listener: Listener) -> None:
    def penalties() -> list[Any]:
        weights = [w for w in layer.trainable_weights if w.regularizer is not None]
        return [listener.penalty(partial(w.regularizer, w)) for w in weights]

    shadows.set(
        layer,
        _losses=[],
        _loss_ids=set(),
        _get_regularization_losses=penalties,
        _remat_mode=None,  # same numbers, but it would hide the layer's tensors
    )


def _isolate_keras2(shadows: Shadows, layer: "keras.Layer", listener: Listener) -> None:
    shadows.set(
        layer,
        _thread_local=threading.local(),
        _callable_losses=[partial(listener.penalty, compute) for compute in layer._callable_losses],
        _set_save_spec=_ignore,
        add_metric=_ignore,
    )
    # The same numbers, by plain operations.
    if dialect.is_a(layer, "LayerNormalization") and layer.built:
        shadows.set(layer, _fused=False)
    if dialect.is_a(layer, "BatchNormalization"):
        shadows.set(layer, fused=False)


def _add_loss(add_loss: Callable[..., None], listener: Listener, losses: Any, **_: object) -> None:
    values = [loss() if callable(loss) else loss for loss in tf.nest.flatten(losses)]
    add_loss([listener.term(value) for value in values if value is not None])


def _in_inference(call: Callable[..., Any], inputs: Any, *_: object, **kwargs: object) -> Any:
    return call(inputs, **{**kwargs, "training": False})


def _ignore(*args: object, **kwargs: object) -> None:
    return None
