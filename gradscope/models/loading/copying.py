"""Copying a live model object by object.

Keras copies a model by saving and loading it. That fails without get_config, and silently drops
whatever a get_config forgets, so this copies the objects themselves.
"""

import enum
import functools
import threading
import types
import weakref
from types import ModuleType
from typing import TYPE_CHECKING, Any

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.models.loading.libraries import is_keras2, is_traced, library_of, private
from gradscope.models.runtime import import_tensorflow

if TYPE_CHECKING:
    import keras

# Traced for the original, or about its past.
_CLEARED = {"train_function", "test_function", "predict_function", "train_tf_function", "history"}
_REBUILT_ON_DEMAND = {"_obj_reference_counts_dict", "_checkpoint"}


def copy_model(model: "keras.Model") -> Any:
    """An independent copy of a built model, with its weights, loss and optimiser state."""
    if any(is_traced(layer) for layer in model._flatten_layers()):
        raise GradscopeError(
            "the model runs from a SavedModel's graph, so it cannot be copied.\n"
            + Message("Give its classes with {--code=}.")
        )
    return _Copier(library_of(model)).run(model)


def _closed_over(function: types.FunctionType) -> list[object]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a name that was never assigned
        return []


class _Copier:
    """Copies variables and all that can lead to one. Tensors, tables and the rest are shared."""

    def __init__(self, library: ModuleType) -> None:
        self.tf = import_tensorflow()
        self.library = library
        self.copies: dict[int, tuple[Any, Any]] = {}  # holds originals too, so ids stay unique
        self.unfilled: list[tuple[Any, Any]] = []  # a queue, as a chain of layers is too deep
        self.keys: dict[Any, Any] = {}  # Keras indexes objects by id, and variables by name

    def run(self, model: "keras.Model") -> Any:
        result = self.copy(model)
        while self.unfilled:
            original, blank = self.unfilled.pop()
            for name, value in vars(original).items():
                cleared = name in _CLEARED and library_of(original)
                if name not in _REBUILT_ON_DEMAND:
                    vars(blank)[name] = None if cleared else self.copy(value)
        for _, copied in self.copies.values():
            self._rekey(copied)
        return result

    def copy(self, value: Any) -> Any:
        if id(value) not in self.copies:
            copied = self._make(value)
            if copied is value:
                return value
            self.copies[id(value)] = value, copied
            self.keys[id(value)] = id(copied)
        return self.copies[id(value)][1]

    def _make(self, value: Any) -> Any:
        tracking = self.tf.__internal__.tracking
        if isinstance(value, self.tf.Variable):
            return self._variable(value)
        if isinstance(value, list | tuple | dict | set):
            return self._container(value)
        if self._is_stateful(value):
            blank = object.__new__(type(value))
            self.unfilled.append((value, blank))
            return blank
        if isinstance(value, tracking.TrackableReference):
            return tracking.TrackableReference(value.name, self.copy(value.ref))
        if isinstance(value, weakref.WeakKeyDictionary):  # what Keras 2 found trainable at compile
            return type(value)({self.copy(key): item for key, item in value.items()})
        if isinstance(value, threading.local):
            return type(value)()
        return self._callable(value)

    def _is_stateful(self, value: Any) -> bool:
        kind = type(value)
        if isinstance(value, type | enum.Enum) or not hasattr(value, "__dict__"):
            return False
        if is_keras2(self.library) and kind.__name__.endswith("KerasTensor"):
            return False  # its graphs refer to these by id, in too many places to rewrite
        packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
        trackable = isinstance(value, self.tf.__internal__.tracking.AutoTrackable)
        return trackable or self.library.__name__ in packages

    def _variable(self, value: Any) -> Any:
        if type(value).__name__ == "AutoCastVariable":
            autocast = private(self.library, "mixed_precision.autocast_variable")
            return autocast.create_autocast_variable(self.copy(value._variable))
        copied = self.tf.Variable(
            value.read_value(),
            trainable=value.trainable,
            name=value.name.partition(":")[0],
            constraint=value.constraint,
            aggregation=value.aggregation,
        )
        self.keys[value._unique_id] = copied._unique_id
        return copied

    def _container(self, value: Any) -> Any:
        tracking = self.tf.__internal__.tracking
        if isinstance(value, tracking.TrackableDataStructure):
            plain = list(value) if isinstance(value, list) else value.__wrapped__
            return tracking.wrap(self._container(plain))
        if isinstance(value, tuple):
            items = [self.copy(item) for item in value]
            return value._make(items) if hasattr(value, "_make") else tuple(items)
        kind: Any = type(value)
        copied = kind.__new__(kind)
        # Fill through the built-in base, past the hooks with which Keras tracks what is added.
        base = next(c for c in kind.__mro__ if c.__module__ in ("builtins", "collections"))
        if isinstance(value, dict):
            for key, item in value.items():
                base.__setitem__(copied, self.copy(key), self.copy(item))
            if hasattr(value, "default_factory"):
                copied.default_factory = value.default_factory
        else:
            base.__init__(copied, map(self.copy, value))
        if hasattr(value, "__dict__"):
            self.unfilled.append((value, copied))
        return copied

    def _callable(self, value: Any) -> Any:
        """Rebind a function that holds on to a part of the model."""
        if isinstance(value, types.MethodType):
            # Keras 2 gives each metric methods of its own, which close over it.
            return types.MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if isinstance(value, functools.partial):
            keywords = self.copy(value.keywords)
            return functools.partial(self.copy(value.func), *self.copy(value.args), **keywords)
        if isinstance(value, self.tf.types.experimental.PolymorphicFunction):
            inner = self.copy(value.python_function)
            return value if inner is value.python_function else self.tf.function(inner)
        if not isinstance(value, types.FunctionType) or not value.__closure__:
            return value
        if not any(map(self._holds_state, held := _closed_over(value))):
            return value  # keeps `layer.activation is keras.activations.relu` true
        cells = tuple(types.CellType() for _ in held)
        copied = types.FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
        copied.__defaults__, copied.__kwdefaults__ = value.__defaults__, value.__kwdefaults__
        self.copies[id(value)] = value, copied  # it may hold itself
        self.unfilled.append((value, copied))
        for cell, item in zip(cells, held, strict=True):
            cell.cell_contents = self.copy(item)
        return copied

    def _holds_state(self, value: Any, depth: int = 3) -> bool:
        if isinstance(value, types.FunctionType):
            return bool(depth) and any(self._holds_state(x, depth - 1) for x in _closed_over(value))
        if isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            return any(self._holds_state(item, depth) for item in items)
        owner = value.__self__ if isinstance(value, types.MethodType) else value
        return isinstance(owner, self.tf.Variable) or self._is_stateful(owner)

    def _rekey(self, copied: Any) -> None:
        def renamed(key: Any) -> Any:
            if isinstance(key, str) and (parts := key.partition("_ib-"))[0].isdigit() and parts[1]:
                return f"{self.keys.get(int(parts[0]))}_ib-{parts[2]}"  # a node of a graph
            return self.keys.get(key, key) if isinstance(key, int | str) else key

        if isinstance(copied, dict | set) and any(renamed(key) is not key for key in copied):
            pairs = dict(copied) if isinstance(copied, dict) else dict.fromkeys(copied)
            plain = getattr(copied, "__wrapped__", copied)
            plain.clear()
            plain.update({renamed(key): item for key, item in pairs.items()})
            if isinstance(copied, self.tf.__internal__.tracking.TrackableDataStructure):
                copied._update_snapshot()  # or checkpoints see an untracked change
