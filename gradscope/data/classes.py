"""Labels given as class names, turned into what the loss takes."""

from dataclasses import replace

import numpy as np

from gradscope.base.errors import Doubt, GradscopeError, listing
from gradscope.base.messages import Message, Option
from gradscope.base.spec import Output
from gradscope.data import limits
from gradscope.data.arrays import Array, Derived, Field, as_text, is_text
from gradscope.data.grid import Coded
from gradscope.data.inputs import fitted, require_whole
from gradscope.data.labels import refusing
from gradscope.data.log import Excerpt, Log

_GAPS = {"NA", "N/A", "#N/A", "n/a", "<NA>", "nan", "NaN", "NULL", "?"}


def _numbered(field: Field) -> Field:
    """Text labels as their positions among the sorted names."""
    seen: set[str | bytes] = set()
    # Every row counts, so that a class keeps its number whatever the slice.
    for _, values in field.array.blocks(range(field.array.shape[0])):
        seen.update(values.ravel().tolist())
        if len(seen) > limits.CLASSES:
            raise GradscopeError(
                f"{field.label} holds over {limits.CLASSES:,} different texts, the limit for class "
                + Message("names. Choose the labels with {--y=}.")
            )
    names = tuple(sorted({as_text(name) for name in seen} - {""}))
    return replace(field, array=Coded(field.array, names, field.label), classes=names)


def _refuse_gaps(label: str, names: tuple[str, ...]) -> None:
    """A mark for a missing label would shift the numbers of the classes that follow it."""
    gaps = _GAPS & set(names)
    if all(name.isupper() and 1 < len(name) < 6 for name in names):
        gaps -= {"NA"}  # a code among codes, as for North America
    if all(len(name) == 1 for name in names):
        gaps -= {"?"}
    if gaps:
        raise Doubt(
            f"{min(gaps)!r} in {label} may be a class, or may mark a missing label.\n"
            + Message("Fill or drop those rows, or list it among the classes with {--classes=}.")
        )


def _one_hot(field: Field, spec: Output, classes: int) -> Array:
    """One class number a row, as a one-hot row."""

    def take(rows: np.ndarray) -> np.ndarray:
        numbers = field.array.take(rows).reshape(-1, 1)
        rule = f"but labels must be whole class numbers from 0 to {classes - 1}."
        with refusing(spec):
            require_whole(numbers, 0, classes - 1, Excerpt(field.label, rows, Log()), rule)
        return (numbers == np.arange(classes)).astype(np.float32)

    return Derived((field.array.shape[0], classes), np.float32, take)


def _in_order(field: Field, names: tuple[str, ...]) -> Field:
    """Labels that go by name, numbered as these names are. Folders may be named by number."""
    own, numbers = [*map(as_text, field.classes or ())], []
    for name in own:
        if name not in names and not (name.isdecimal() and int(name) < len(names)):
            raise GradscopeError(
                f"the class {name!r} of {field.label} is not among {listing(names)}.\n"
                + Message("Spell the classes alike, or list them all with {--classes=}.")
            )
        numbers.append(names.index(name) if name in names else int(name))
    old, table = field.array, np.array(numbers, field.array.dtype)
    array = Derived(old.shape, old.dtype, lambda rows: table[old.take(rows)])
    return replace(field, array=array, classes=names, ordered=True)


def with_classes(field: Field, spec: Output, names: tuple[str, ...] | None, log: Log) -> Field:
    """Number text labels, and make one-hot rows where the source could not hold them."""
    if is_text(field.array.dtype) and (field.flat or spec.loss != "other"):
        field = _numbered(field)
        if not names:
            _refuse_gaps(field.label, field.classes or ())
    width = spec.shape[-1] if spec.shape else 1
    if field.classes and names:
        field = _in_order(field, names)
    elif field.classes:
        numbering = listing(f"{name!r} = {number}" for number, name in enumerate(field.classes))
        order = "their own" if field.ordered else "sorted"
        log.note(f"{field.label}: classes are numbered in {order} order: {numbering}")
        if expected := spec.classes if spec.loss == "other" else width and max(width, 2):
            with refusing(spec):
                check_classes(field.label, field.classes, expected)
    single = fitted(field.array.shape[1:], ()) is not None and len(spec.shape) == 1
    wants_rows = bool(field.classes) or (field.flat and spec.loss == "categorical")
    if single and wants_rows and width and width > 1 and spec.loss not in ("sparse", "other"):
        log.note(f"{field.label}: class numbers are read as one-hot rows")
        field = replace(field, array=_one_hot(field, spec, width))
    return replace(field, classes=field.classes or names, ordered=field.ordered or bool(names))


def check_classes(label: str | Option, names: tuple[str, ...], expected: int) -> None:
    if len(names) > expected:
        raise GradscopeError(
            Message("{} names {} classes, but the model has {}: ", label, len(names), expected)
            + f"{listing(map(repr, names))}.\n"
            "Look for a misspelt name, or give class numbers as labels."
        )
