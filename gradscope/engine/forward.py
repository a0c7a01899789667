"""One forward pass, with every layer call recorded. The model is not rebuilt."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf

from gradscope.engine.graphs import Tensors, current_graph
from gradscope.engine.subject import Subject
from gradscope.models import dialect, ports
from gradscope.models.isolation import isolate
from gradscope.models.shadow import Shadows


@dataclass
class Call:
    """One call of a layer."""

    layer: Any
    function: Callable[..., Any]  # the layer's own `call`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Any] = field(default_factory=list)
    activated: list[Any] = field(default_factory=list)  # what went into layer.activation
    ops: range = range(0)  # positions of its operations in the graph
    kept: dict[str, Any] = field(default_factory=dict)  # left by a rule's own forward pass

    @property
    def input(self) -> Any:
        return self.args[0] if self.args else next(iter(self.kwargs.values()))

    @property
    def pre_activation(self) -> Any:
        return self.activated[0] if len(self.activated) == 1 else None


@dataclass
class Taps:
    """How a pass departs from a plain call of the model."""

    # Layers whose outputs get a tensor of their own: Dropout returns its input itself.
    fresh: Collection[str] = ()
    # Layers that a rule runs in its own way, by name.
    substitutes: Mapping[str, Callable[[Call], Any]] = field(default_factory=dict)
    # Values that replace the output of (layer, call number).
    replaced: Mapping[tuple[str, int], Any] = field(default_factory=dict)
    # Positions among the add_loss terms of those that do not depend on the data.
    constant_terms: Collection[int] = ()
    with_penalty: bool = False
    batch_statistics: bool = False


class Forward:
    """What one pass recorded. It also answers the layers, as an isolation Listener."""

    def __init__(self, subject: Subject, feed: Tensors, taps: Taps) -> None:
        self.subject, self.feed, self.taps = subject, feed, taps
        self.graph = current_graph()
        self.x = [value for key, value in feed.items() if key[0] == "x"]
        self.inputs = ports.pack_inputs(subject.model, subject.example, self.x)
        self.structure: Any = None  # the outputs, as the model returns them
        self.outputs: list[Any] = []
        self.calls: dict[str, list[Call]] = defaultdict(list)
        self.hidden: set[str] = set()  # layers called inside a loop or another graph
        self.terms: list[Any] = []
        self.activities: list[tuple[Callable[[Any], Any], Any]] = []
        self.penalties: list[Any] = []
        self._seeds_drawn = 0
        self._open: list[Call] = []

    def term(self, value: Any) -> Any:
        value = tf.reduce_sum(tf.cast(value, self.subject.dtype))
        self.terms.append(value)
        if len(self.terms) - 1 in self.taps.constant_terms:
            return self.penalty(lambda: value)
        return value

    def activity(self, regularizer: Callable[[Any], Any], output: Any) -> Any:
        self.activities.append((regularizer, output))
        return regularizer(output)

    def penalty(self, compute: Callable[[], Any]) -> Any:
        value = compute() if self.taps.with_penalty else None
        if value is None:
            return tf.zeros((), self.subject.dtype)
        self.penalties.append(tf.reduce_sum(tf.cast(value, self.subject.dtype)))
        return self.penalties[-1]

    def seed(self) -> Any:
        """A seed from the row's number, so that a row's mask does not depend on its batch."""
        self._seeds_drawn += 1
        draw = zlib.crc32(f"{self.subject.settings.seed} {self._seeds_drawn}".encode()) >> 1
        return tf.stack([tf.cast(self.feed["index",][0], tf.int32), draw])

    def layer_at(self, position: int) -> str | None:
        """The innermost layer that made the graph's operation at this position."""
        around = [
            (len(call.ops), name)
            for name, calls in self.calls.items()
            for call in calls
            if position in call.ops
        ]
        return min(around)[1] if around else None

    def record(self, name: str, layer: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if current_graph() is not self.graph:
            self.hidden.add(name)
            return function(*args, **kwargs)
        call = Call(layer, function, args, kwargs)
        start = self.graph.version
        self._open.append(call)
        try:
            substitute = self.taps.substitutes.get(name)
            result = substitute(call) if substitute else function(*args, **kwargs)
        finally:
            self._open.pop()
        replacement = self.taps.replaced.get((name, len(self.calls[name])))
        if replacement is not None:
            result = tf.cast(tf.reshape(replacement, tf.shape(result)), result.dtype)
        tree = dialect.tree_of(layer)
        if name in self.taps.fresh:
            result = tree.map_structure(_fresh, result)
        call.outputs = tree.flatten(result)
        call.ops = range(start, self.graph.version)
        self.calls[name].append(call)
        return result

    def activate(self, name: str, layer: Any, activation: Any, x: Any, /, **kwargs: Any) -> Any:
        if current_graph() is self.graph and self._open and self._open[-1].layer is layer:
            x = _fresh(x) if name in self.taps.fresh else x
            self._open[-1].activated.append(x)
        return activation(x, **kwargs)


@contextmanager
def forward(subject: Subject, feed: Tensors, taps: Taps) -> Iterator[Forward]:
    """Call the model inside a traced function. It stays isolated until the block ends."""
    run = Forward(subject, feed, taps)
    with Shadows() as shadows:
        shadows.wrap_call(subject.model, lambda call, *args, **kwargs: call(*args, **kwargs))
        for name, layer in subject.names.layers.items():
            shadows.wrap_call(layer, partial(run.record, name, layer))
            if callable(vars(layer).get("activation")):
                shadows.set(layer, activation=partial(run.activate, name, layer, layer.activation))
        # In inference, BatchNormalization is left as the model calls it, even with training=True.
        moving = subject.settings.training and not taps.batch_statistics
        isolate(shadows, subject.names.everything, run, moving_statistics=moving)
        run.structure = subject.model(run.inputs, training=subject.settings.training)
        run.outputs = dialect.tree_of(subject.model).flatten(run.structure)
        yield run


def is_float(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def _fresh(value: Any) -> Any:
    if not is_float(value):
        return value
    return dialect.annotated(tf.identity(value), dialect.mask_of(value), dialect.logits_of(value))
