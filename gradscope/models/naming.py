"""Dotted names for layers and weights that are unique, and the same on every load."""

import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from gradscope.models import dialect, private

if TYPE_CHECKING:
    import keras

_STATISTICS = {"mean", "variance", "count", "total", "vector_u"}


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    layer: str  # empty for a weight of the model itself
    index: int  # position in model.weights
    source: Any  # the object in model.weights
    trainable: bool

    @property
    def is_state(self) -> bool:
        """A statistic that training updates, though never by its gradient."""
        short = self.name.rsplit(".", 1)[-1]
        return not self.trainable and (short.startswith("moving_") or short in _STATISTICS)

    @property
    def variable(self) -> tf.Variable:
        return dialect.tf_variable(self.source)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape)


class Names:
    """A model's layers and weights by name, in model order."""

    def __init__(self, model: "keras.Model") -> None:
        self.layers: dict[str, Any] = {}
        # Also holds the model, and the recurrent cells, which share their layer's name.
        self.everything: list[Any] = [model]
        self.called: list[str] = []  # layers in the order in which they run, once that is known
        self.sealed: str | None = getattr(type(model), "sealed", None)  # why no layer can be seen
        self._seen = {id(model)}
        self._owners: dict[int, tuple[str, str]] = {}
        self._visit(model, "", rebuilt=False)

        trainable = {id(weight) for weight in model.trainable_weights}
        self.weights: dict[str, Weight] = {}
        for index, source in enumerate(model.weights):
            layer, short = self._owners.get(id(source), ("", f"weight_{index}"))
            name = _unique(_join(layer, short), self.weights)
            self.weights[name] = Weight(name, layer, index, source, id(source) in trainable)

    @property
    def cells(self) -> list[str]:
        return [f"{name}.cell" for name, layer in self.layers.items() if dialect.is_a(layer, "RNN")]

    def _visit(self, parent: Any, path: str, rebuilt: bool) -> None:
        """`rebuilt`: some constructor above makes these layers anew, so generated names drift."""
        attributes = dict(reversed(list(_attributes(parent))))
        for position, weight in enumerate(dialect.own_weights(parent)):
            short = weight.name.rsplit("/", 1)[-1].removesuffix(":0")
            if re.fullmatch(r"variable(_\d+)?", short, re.IGNORECASE):
                short = attributes.get(id(weight), f"weight_{position}")
            self._owners.setdefault(id(weight), (path, short))

        by_name = dialect.is_graph_model(parent)
        counts: Counter[str] = Counter()
        found = []
        for child in dialect.children(parent):
            if id(child) in self._seen or dialect.is_a(child, "InputLayer"):
                continue
            self._seen.add(id(child))
            if not by_name and id(child) in attributes:
                short = attributes[id(child)]
            else:
                short = _renumbered(child, counts) if rebuilt or not by_name else child.name
            found.append((child, short))
        # All children are claimed before any is entered, so a shared layer gets its shortest path.
        for child, short in found:
            self.everything.append(child)
            name = path
            if not (dialect.is_a(parent, "RNN") and child is parent.cell):
                name = _unique(_join(path, short), self.layers)
                self.layers[name] = child
            self._visit(child, name, rebuilt or not by_name)


def _attributes(layer: "keras.Layer") -> Iterator[tuple[int, str]]:
    """The attribute path of each object that the layer holds, public attributes first."""
    lists = {*map(private.known, _BOOKKEEPING), *_CHECKPOINTING}
    for key, value in sorted(vars(layer).items(), key=lambda item: item[0].startswith("_")):
        if key not in lists:
            yield from _contents(value, key.lstrip("_"), depth=4)


_BOOKKEEPING = {
    "_layers",
    "_non_trainable_variables",
    "_non_trainable_weights",
    "_self_tracked_trackables",
    "_trainable_variables",
    "_trainable_weights",
}
_CHECKPOINTING = {
    "_self_unconditional_checkpoint_dependencies",
    "_self_unconditional_dependency_names",
}


def _contents(value: Any, path: str, depth: int) -> Iterator[tuple[int, str]]:
    yield id(value), path
    if depth and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _contents(item, f"{path}.{key}", depth - 1)


def _renumbered(layer: "keras.Layer", counts: Counter[str]) -> str:
    """Count a generated name such as dense_7 from the start of its own container."""
    stem = re.sub(r"_\d+$", "", layer.name)
    if stem.replace("_", "") != type(layer).__name__.replace("_", "").lower():
        return str(layer.name)
    counts[stem] += 1
    return stem if counts[stem] == 1 else f"{stem}_{counts[stem] - 1}"


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _unique(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
