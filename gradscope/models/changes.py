"""Noticing that a live model no longer computes what a trace of it does.

A trace reads the variables afresh at each call. All else in it is fixed: the loss, which weights
are trainable, a layer's settings, and what `adapt` and `load_weights` derive from variables.
"""

import operator
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from gradscope.models import dialect, private

_PRIVATE = {"_trainable", "_compile_loss", "_dtype_policy", "_activity_regularizer"}
_VARIABLES = ("_trainable_variables", "_non_trainable_variables", "_trainable_weights")
# What `fit`, `evaluate` and `predict` keep on the model.
_BOOKKEEPING = {"built", "history", "optimizer", "supports_jit", "steps_per_execution"}


class Fingerprint:
    def __init__(self, layers: Sequence[keras.Layer]) -> None:
        for name in (*_PRIVATE, *_VARIABLES):
            private.known(name)
        self._layers = layers
        self._settings = list(self._read())
        self._attributes = self._everything()

    def has_changed(self) -> bool:
        now = self._everything()
        if len(now) == len(self._attributes) and all(map(operator.is_, now, self._attributes)):
            return False
        settings = list(self._read())
        if len(settings) == len(self._settings) and all(map(_same, settings, self._settings)):
            self._attributes = now
            return False
        return True

    def _everything(self) -> list[object]:
        """Quick to compare, and mostly enough to show that nothing has changed."""
        found: list[object] = []
        for layer in self._layers:
            found += vars(layer).values()
            found += _own_variables(layer)
        return found

    def _read(self) -> Iterator[object]:
        for layer in self._layers:
            # Users keep results such as attention maps on their layers, as tensors and lists.
            built_in = type(layer).__module__.startswith(("keras.", "tf_keras."))
            derived = built_in or dialect.is_a(layer, "Normalization")
            for name, value in vars(layer).items():
                if name in _BOOKKEEPING or name.endswith("_function") or name.startswith("stop_"):
                    continue
                plain = isinstance(value, bool | int | float | str | np.number) or callable(value)
                held = isinstance(value, tf.Tensor | np.ndarray | list) or name == "lookup_table"
                if name in _PRIVATE or (name[0] != "_" and (plain or (held and derived))):
                    yield value
            yield from _own_variables(layer)


def _own_variables(layer: keras.Layer) -> Iterator[object]:
    for name in _VARIABLES:
        for variable in vars(layer).get(name, ()):
            yield from (variable, variable.trainable)


def _same(new: object, old: object) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if isinstance(new, tf.Tensor | np.ndarray):
        return not tf.is_symbolic_tensor(new) and np.array_equal(new, np.asarray(old))
    return isinstance(new, int | float | str | np.number) and new == old
