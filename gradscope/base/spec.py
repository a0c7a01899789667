"""What a model expects of its data, and the batch in which data reaches the engine."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from gradscope.base.errors import GradscopeError, check_choice
from gradscope.base.options import Reduction

LossKind = Literal["sparse", "categorical", "binary", "elementwise", "other"]
CROSSENTROPY = ("crossentropy", "ce")  # names that leave the choice to the labels' shape


@dataclass(frozen=True)
class Input:
    """One input of a model. Shapes leave out the row axis; None stands for unknown."""

    name: str
    shape: tuple[int | None, ...] | None = None
    dtype: str | None = None
    # The size of the table, when the values go straight into an Embedding as ids.
    vocabulary: int | None = None
    # The model scales or normalises this input itself, so raw pixels are right.
    rescales: bool = False


@dataclass(frozen=True)
class Output:
    """One output of a model, with what its loss requires of the labels."""

    name: str
    shape: tuple[int | None, ...]
    # sparse: class numbers. categorical: one-hot or soft rows. binary: values in 0-1.
    # elementwise: the output's own shape. other: unknown, so unchecked. None: takes no labels.
    loss: LossKind | None = None
    from_logits: bool | None = None
    ignore_class: int | None = None
    activation: Literal["softmax", "sigmoid"] | None = None
    unbounded: bool = False  # nothing after its last weights could make probabilities
    ctc: bool = False  # the loss is Keras's CTC
    classes: int | None = None  # how many, if it is known to be a classifier's


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs, flattened, in the model's order."""

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    # required: no labels is an error. optional: read if present. unused: never read.
    labels: Literal["required", "optional", "unused"] = "required"
    head: int | None = None  # the output that the user chose, which the classes' names belong to

    def unchecked(self) -> "Signature":
        """With no demands on the labels."""
        outputs = (replace(o, loss=o.loss and "other", classes=None) for o in self.outputs)
        return replace(self, outputs=tuple(outputs))


@dataclass(frozen=True)
class Batch:
    """Checked rows, in the dtypes and shapes that the model takes."""

    index: np.ndarray  # row numbers in the data
    x: tuple[Any, ...]  # an array for each input
    y: tuple[Any, ...]  # an array or None for each output
    sample_weight: tuple[Any, ...]  # an array or None for each output
    # If any rows are padded: their lengths or None, for each of x, y and sample_weight in turn.
    lengths: tuple[np.ndarray | None, ...] = ()

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: slice | np.ndarray) -> "Batch":
        roles = self.x, self.y, self.sample_weight, self.lengths
        return Batch(
            self.index[rows], *(tuple(a if a is None else a[rows] for a in r) for r in roles)
        )


def check_reduction(reduction: str, clipped: bool = False) -> None:
    check_choice("reduction", reduction, get_args(Reduction))
    if clipped and reduction == "batch":
        raise GradscopeError.of(
            "{--clip=} needs the examples' own gradients. Use {--reduction mean} or sum."
        )
