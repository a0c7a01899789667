"""What a caller asks of the engine, and what comes back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import tensorflow as tf

from gradscope.engine.factors.terms import Gradient, Outer, Scattered
from gradscope.engine.graphs import Shape

Form = Literal["sum", "moments", "full", "compact", "inner", "kronecker", "norms"]
# In place of the gradient: a matrix times the engine's direction, or a column of G's square root.
# Or the gradient itself, balanced so that it can be divided by G.
Curvature = Literal["hessian", "ggn", "root", "balanced"]


@dataclass(frozen=True)
class Request:
    weights: tuple[str, ...] = ()
    # compact and inner give factors where those are cheaper, to store or for inner products, and
    # else the full gradient. kronecker gives them wherever there are any.
    forms: frozenset[Form] = frozenset()
    curvature: Curvature | None = None
    output: int | None = None  # the one whose loss alone is differentiated
    project: int | None = None
    layers: tuple[str, ...] = ()
    pre_activation: bool = False
    inputs: bool = False
    values: bool = False  # where the gradients at layers and inputs were taken, and the classes
    outputs: bool = False
    # For each place whose shape differs from row to row, the shape to pad it to.
    sizes: tuple[tuple["Place", Shape], ...] = ()


class Place(NamedTuple):
    """A layer's output or an input. `of` is the layer, where the objective is several layers."""

    kind: Literal["intermediate", "input"]
    name: str
    of: str = ""

    @property
    def label(self) -> str:
        return f"{self.name}@{self.of}" if self.of else self.name


@dataclass(frozen=True)
class Moments:
    """Over a batch. With `ids`, for those rows of a table, over the examples that touch each."""

    count: tf.Tensor
    total: tf.Tensor
    deviations: tf.Tensor  # the summed squared distances from the mean
    ids: tf.Tensor | None = None


@dataclass(frozen=True)
class Results:
    """Axis 0 is the row, except in `sums` and `moments`."""

    loss: tf.Tensor
    gradients: dict[str, Gradient] = field(default_factory=dict)  # before they take their forms
    per_example: dict[str, tf.Tensor] = field(default_factory=dict)
    factors: dict[str, Outer | Scattered] = field(default_factory=dict)
    norms: dict[str, tf.Tensor] = field(default_factory=dict)
    sums: dict[str, tf.Tensor] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)
    clip: tf.Tensor | None = None  # the feed's; once reduced, whether it shortened the gradient
    projected: tf.Tensor | None = None
    sites: dict[Place, tf.Tensor] = field(default_factory=dict)
    values: dict[Place, tf.Tensor] = field(default_factory=dict)
    ids: dict[Place, tf.Tensor] = field(default_factory=dict)  # behind the values at embeddings
    classes: dict[str, tf.Tensor] = field(default_factory=dict)  # "class", and any "against"
    outputs: dict[str, tf.Tensor] = field(default_factory=dict)
    # Until the request has `sizes`, the shapes at those places are all that is computed.
    shapes: dict[Place, tf.Tensor] = field(default_factory=dict)
