"""Running a model so that rows stay apart and nothing in the model changes."""

import re
import threading
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

import tensorflow as tf

from gradscope.models import dialect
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

    def seed(self) -> Any:
        """The next seed for a stateless random operation: two integers."""


def isolate(
    shadows: Shadows, layers: "list[keras.Layer]", listener: Listener, moving_statistics: bool
) -> None:
    """Prepare `layers`, the model first, until `shadows` closes."""
    keras2 = dialect.is_keras2(layers[0])
    if not keras2:
        _isolate_keras3_globals(shadows, listener)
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
        if is_stateful(layer):
            # Keras 2 also fixes the batch size in the layer's input spec.
            shadows.set(layer, stateful=False, _stateful=False, _input_spec=None)
        if dialect.is_a(layer, "LSTM", "GRU"):  # cuDNN treats padding otherwise, or refuses it
            shadows.set(layer, use_cudnn=False, _could_use_gpu_kernel=False)
        if dialect.is_a(layer, "BatchNormalization") and moving_statistics:
            shadows.wrap_call(layer, _in_inference)
        elif dialect.is_a(layer, "BatchNormalization") and keras2:
            shadows.set(layer, add_update=_ignore)


def loop_counters(outermost: tf.Graph) -> list[tf.Tensor]:
    """The step of each tf.while_loop whose body is being traced inside this graph."""
    graph, counters = tf.compat.v1.get_default_graph(), []
    while graph is not outermost and hasattr(graph, "outer_graph"):
        if type(graph).__name__ == "WhileBodyFuncGraph":
            counters.append(tf.cast(graph.get_operations()[0].outputs[0], tf.int32))
        graph = graph.outer_graph
    return counters


def is_stateful(layer: "keras.Layer") -> bool:
    return dialect.is_a(layer, "RNN", "Bidirectional") and bool(layer.stateful)


def _isolate_keras3_globals(shadows: Shadows, listener: Listener) -> None:
    import keras
    from keras.src.backend.common import global_state

    scope = keras.StatelessScope(collect_losses=True, initialize_variables=False)
    update = scope.add_update

    def assign(change: tuple[keras.Variable, tf.Tensor]) -> None:
        """Training differentiates a weight at its new value, not through what computed that."""
        variable, value = change
        if variable.trainable and dialect.is_float(value):
            old = tf.convert_to_tensor(dialect.tf_variable(variable))
            value = tf.stop_gradient(value) + (old - tf.stop_gradient(old))
        update((variable, value))

    scope.add_update = assign
    shadows.enter_context(scope)
    name = "global_seed_generator"
    shadows.callback(
        global_state.set_global_attribute, name, global_state.get_global_attribute(name)
    )
    global_state.set_global_attribute(name, SimpleNamespace(next=partial(_keras3_seed, listener)))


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
    for generator in layer._seed_generators:
        shadows.set(generator, next=partial(_keras3_seed, listener))
    if dialect.is_a(layer, "Bidirectional"):  # the fused GPU path skips both inner layers
        shadows.set(layer, _can_attempt_fused_lstm=_ignore, _can_attempt_fused_gru=_ignore)


def _keras3_seed(listener: Listener, ordered: bool = True) -> Any:
    return listener.seed()


def _isolate_keras2(shadows: Shadows, layer: "keras.Layer", listener: Listener) -> None:
    shadows.set(
        layer,
        _thread_local=threading.local(),
        _callable_losses=[partial(listener.penalty, compute) for compute in layer._callable_losses],
        _set_save_spec=_ignore,
        add_metric=_ignore,
    )
    if dialect.is_a(layer, "LayerNormalization", "BatchNormalization"):
        shadows.set(layer, _fused=False, fused=False)  # the same numbers, by plain operations
    for metric in layer._metrics:
        shadows.set(metric, update_state=_ignore)
    generator = vars(layer).get("_random_generator")
    if generator is not None:
        shadows.set(
            generator, _built=True, _rng_type="stateless", make_seed_for_stateless_op=listener.seed
        )


def _add_loss(add_loss: Callable[..., None], listener: Listener, losses: Any, **_: object) -> None:
    values = [loss() if callable(loss) else loss for loss in tf.nest.flatten(losses)]
    add_loss([listener.term(value) for value in values if value is not None])


def _in_inference(call: Callable[..., Any], inputs: Any, *_: object, **kwargs: object) -> Any:
    return call(inputs, **{**kwargs, "training": False})


def _ignore(*args: object, **kwargs: object) -> None:
    return None
