"""Handing the loop of a built-in recurrent layer to another function, in Keras 3 and Keras 2."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import keras
import tensorflow as tf

from gradscope.models import dialect
from gradscope.models.shadow import Shadows

_GATES = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}
_LIBRARIES = ("keras.", "tf_keras.", "tensorflow.")

Activation = Callable[[tf.Tensor], tf.Tensor]


@dataclass(frozen=True)
class Cell:
    kind: str
    units: int
    activation: Activation
    gate: Activation
    reset_after: bool

    @property
    def gates(self) -> int:
        return _GATES[self.kind]


@dataclass(frozen=True)
class Sequences:
    """One call of the layer, in the dtype that it computes in."""

    x: tf.Tensor  # (N, T, features)
    mask: tf.Tensor | None  # (N, T)
    states: list[tf.Tensor]
    kernel: tf.Tensor
    recurrent_kernel: tf.Tensor
    bias: tf.Tensor | None
    recurrent_bias: tf.Tensor | None
    dropout: list[tf.Tensor]  # no mask, one, or one for each gate
    recurrent_dropout: list[tf.Tensor]
    backwards: bool
    all_steps: bool
    zero_masked: bool


# Gives the outputs, (N, T or 1, units), and the last states.
Loop = Callable[[Cell, Sequences], tuple[tf.Tensor, list[tf.Tensor]]]


def replace_loop(shadows: Shadows, layer: keras.Layer, loop: Loop) -> None:
    """Do nothing unless the layer computes just what one of Keras's three cells does."""
    cell = _plain_cell(layer)
    if cell is None:
        return
    if dialect.is_keras2(layer):
        shadows.wrap_call(layer, partial(_keras2_call, layer, partial(loop, cell)))
    else:
        shadows.set(layer, inner_loop=partial(_keras3_loop, layer, partial(loop, cell)))


def _plain_cell(layer: keras.Layer) -> Cell | None:
    if not dialect.is_a(layer, "RNN") or getattr(layer, "time_major", False):
        return None
    cell, method = layer.cell, "call" if dialect.is_keras2(layer) else "inner_loop"
    kind = (dialect.plain_type(cell) or "").removesuffix("Cell")
    if kind not in _GATES:
        return None
    # The cell is never called, so nothing may hang on its call.
    own = vars(cell).keys() - {"build", "quantize"}  # Keras wraps these two on every layer
    patched = any(inspect.isroutine(getattr(type(cell), name, None)) for name in own)
    if patched or cell.activity_regularizer is not None:
        return None
    activations = cell.activation, getattr(cell, "recurrent_activation", cell.activation)
    functions = (*activations, getattr(layer, method))
    if not all(inspect.isroutine(f) and f.__module__.startswith(_LIBRARIES) for f in functions):
        return None
    if any(f.__name__ in ("softmax", "log_softmax") for f in activations):  # not entry by entry
        return None
    return Cell(kind, cell.units, *activations, getattr(cell, "reset_after", False))


def _keras3_loop(
    layer: keras.Layer,
    loop: Callable[[Sequences], tuple[tf.Tensor, list[tf.Tensor]]],
    sequences: tf.Tensor,
    initial_state: list[tf.Tensor],
    mask: tf.Tensor | None,
    training: bool = False,
) -> object:
    if not sequences.shape.is_fully_defined():
        return type(layer).inner_loop(layer, sequences, initial_state, mask, training)
    cell = layer.cell
    masks = (
        cell.get_dropout_mask(sequences[:, 0]),
        cell.get_recurrent_dropout_mask(initial_state[0]),
    )
    outputs, states = loop(_sequences(layer, sequences, mask, initial_state, masks, training))
    return outputs[:, -1], outputs, states


def _keras2_call(
    layer: keras.Layer,
    loop: Callable[[Sequences], tuple[tf.Tensor, list[tf.Tensor]]],
    call: Callable[..., object],
    *args: object,
    **kwargs: object,
) -> object:
    given = inspect.signature(call).bind(*args, **kwargs).arguments
    x, *states = tf.nest.flatten(next(iter(given.values())))  # the states may come beside x
    if not (isinstance(x, tf.Tensor) and x.shape.is_fully_defined()):
        return call(*args, **kwargs)
    states = states or [s for s in tf.nest.flatten(given.get("initial_state")) if s is not None]
    states = states or layer.get_initial_state(x)
    cell, training = layer.cell, bool(given.get("training"))
    count = _GATES[type(cell).__name__.removesuffix("Cell")]
    count = count if getattr(cell, "implementation", 2) == 1 else 1
    masks = (
        cell._create_dropout_mask(x[:, 0], True, count) if training and cell.dropout else None,
        cell._create_recurrent_dropout_mask(states[0], True, count)
        if training and cell.recurrent_dropout
        else None,
    )
    outputs, states = loop(_sequences(layer, x, given.get("mask"), states, masks, training))
    outputs = outputs if layer.return_sequences else outputs[:, -1]
    return [outputs, *states] if layer.return_state else outputs


def _sequences(
    layer: keras.Layer,
    x: tf.Tensor,
    mask: object,
    states: Sequence[tf.Tensor],
    masks: tuple[object, object],
    training: bool,
) -> Sequences:
    cell = layer.cell

    def tensor(value: object) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(value), cell.compute_dtype)

    biases = [tensor(cell.bias) if cell.use_bias else None, None]
    if cell.use_bias and len(cell.bias.shape) == 2:
        biases = tf.unstack(biases[0])
    mask = tf.nest.flatten(mask)[0]
    dropout = [
        [tensor(part) for part in tf.nest.flatten(drawn)] if training and 0 < rate < 1 else []
        for drawn, rate in zip(masks, (cell.dropout, cell.recurrent_dropout), strict=True)
    ]
    return Sequences(
        tensor(x),
        None if mask is None else tf.reshape(tf.cast(mask, tf.bool), x.shape[:2]),
        [tensor(state) for state in tf.nest.flatten(states)],
        tensor(cell.kernel),
        tensor(cell.recurrent_kernel),
        biases[0],
        biases[1],
        dropout[0],
        dropout[1],
        layer.go_backwards,
        layer.return_sequences,
        layer.zero_output_for_mask,
    )
