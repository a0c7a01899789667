"""`--class-weight`: sample weights from the labels, as `fit` makes them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.options import ClassWeight
from gradscope.base.spec import Output
from gradscope.data.arrays import Array, Derived, Field, as_text
from gradscope.data.log import Log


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

    def take(rows: np.ndarray) -> np.ndarray:
        classes = _classes(field.array.take(rows))
        own = np.ones(classes.shape)
        for number in np.unique(classes).tolist():
            own[classes == number] = table.get(number, 1)
        return (own.T * given.array.take(rows).T).T if given else own

    array = Derived.like_first(field.array.shape[0], take)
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
    counts: Counter[int] = Counter()
    for _, values in labels.blocks(range(labels.shape[0])):
        counts.update(_classes(values).ravel().tolist())
    return {number: counts.total() / (len(counts) * count) for number, count in counts.items()}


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
