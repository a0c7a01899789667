"""`--class-weight`: sample weights from the labels, as `fit` makes them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.options import ClassWeight
from gradscope.base.spec import Output
from gradscope.data.arrays import Array, Field, as_text
from gradscope.data.log import Log


class Weighted(Array):
    def __init__(self, labels: Array, table: Mapping[int, float], given: Array | None) -> None:
        self.labels, self.table, self.given = labels, table, given
        self.dtype = np.dtype(float)
        self.shape = (labels.shape[0], *self.take(np.arange(1)).shape[1:])

    def take(self, rows: np.ndarray) -> np.ndarray:
        classes = _classes(self.labels.take(rows))
        weights = np.ones(classes.shape)
        for number in np.unique(classes).tolist():
            weights[classes == number] = self.table.get(number, 1)
        return weights if self.given is None else (weights.T * self.given.take(rows).T).T


def class_weighted(
    wanted: ClassWeight,
    labels: Sequence[Field | None],
    weights: Sequence[Field | None],
    outputs: Sequence[Output],
    log: Log,
) -> list[Field | None]:
    """The sample weights of each output, times those of its classes."""
    labelled = [(n, field) for n, field in enumerate(labels) if field]
    if len(labelled) != 1:
        raise _refused(
            f"needs labels for one output, as in fit, and {len(labelled)} have them.\n"
            + Message("Give {--sample-weight=} in its place.")
        )
    [(position, field)], found = labelled, list(weights)
    spec, given = outputs[position], found[position]
    if spec.loss == "sparse" and math.prod(field.array.shape[1:]) > 1:
        raise _refused(
            f"needs one class a row, and {field.label} has several.\n"
            + Message("Give a weight for each step with {--sample-weight=}.")
        )
    table = _balanced(field.array) if wanted == "balanced" else _given(wanted, field, spec)
    names = field.classes or ()
    shown = (f"{names[n] if n < len(names) else n} = {w:.3g}" for n, w in sorted(table.items()))
    log.note(f"class weights: {listing(shown)}")
    array = Weighted(field.array, table, given.array if given else None)
    found[position] = Field("the class weights", array, flat=True)
    return found


def _refused(why: str) -> GradscopeError:
    return GradscopeError.of("{--class-weight=} {}", why)


def _classes(labels: np.ndarray) -> np.ndarray:
    if labels.ndim > 1:
        labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(axis=-1)
    return np.round(np.nan_to_num(labels.astype(float))).astype(int)


def _balanced(labels: Array) -> dict[int, float]:
    """Over all the rows, so that a weight does not depend on the slice."""
    counts: dict[int, int] = {}
    for _, values in labels.blocks(range(labels.shape[0])):
        for number, count in zip(*np.unique(_classes(values), return_counts=True), strict=True):
            counts[int(number)] = counts.get(int(number), 0) + int(count)
    total = sum(counts.values())
    return {number: total / (len(counts) * count) for number, count in counts.items()}


def _given(wanted: ClassWeight, labels: Field, spec: Output) -> dict[int, float]:
    pairs: Sequence[tuple[object, ...]]
    if isinstance(wanted, Mapping):
        pairs = list(wanted.items())
    else:
        pairs = [part.rpartition("=")[::2] for part in str(wanted).split(",")]
    names, table = labels.classes or (), {}
    count = max(2, spec.shape[-1] or 0) if spec.shape and spec.loss != "other" else math.inf
    for key, value in pairs:
        try:
            name, weight = as_text(str(key).strip()), float(str(value))
        except ValueError:
            name, weight = "", math.nan
        if not (name and 0 <= weight < math.inf):
            raise _refused(
                f"cannot be {wanted!r}.\n"
                "Give 'balanced', or classes with weights from 0 up, as in '0=0.5,2=7'."
            )
        if name not in names and not (name.isdecimal() and int(name) < count):
            known = f" The classes are {listing(names)}." if names else ""
            raise _refused(f"names {name!r}, which is no class.{known}")
        table[names.index(name) if name in names and isinstance(key, str) else int(name)] = weight
    return table
