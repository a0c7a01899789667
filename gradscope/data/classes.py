"""Labels given as class names, turned into what the loss takes."""

from dataclasses import replace

import numpy as np

from gradscope.data import limits
from gradscope.data.arrays import Array, Field, as_text, is_text
from gradscope.data.inputs import fitted, require_whole
from gradscope.data.log import Log, Place
from gradscope.errors import GradscopeError, listing
from gradscope.spec import Output


class Numbered(Array):
    """Text labels as their positions among the sorted names."""

    def __init__(self, field: Field) -> None:
        self.texts, self.shape, self.dtype = field.array, field.array.shape, np.dtype(np.int32)
        seen: set[str | bytes] = set()
        # Every row counts, so that a class keeps its number whatever the slice.
        for _, values in self.texts.blocks(range(self.shape[0])):
            seen.update(values.ravel().tolist())
            if len(seen) > limits.CLASSES:
                raise GradscopeError(
                    f"{field.label} holds over {limits.CLASSES:,} different texts, the limit for "
                    "class names. Choose the labels with --y."
                )
        self.label, self.names = field.label, tuple(sorted({as_text(name) for name in seen} - {""}))
        numbers = {name: number for number, name in enumerate(self.names)}
        self.numbers = {text: numbers.get(as_text(text), -1) for text in seen}

    def take(self, rows: np.ndarray) -> np.ndarray:
        texts = self.texts.take(rows)
        numbers = np.array([self.numbers[text] for text in texts.ravel().tolist()], self.dtype)
        if (blank := numbers.reshape(texts.shape) < 0).any():
            row = Place(self.label, rows, Log()).first(blank)
            raise GradscopeError(
                f"row {row} of {self.label} has no label. Fill it, or drop the row."
            )
        return numbers.reshape(texts.shape)


class OneHot(Array):
    """One class number a row, as a one-hot row."""

    def __init__(self, field: Field, classes: int) -> None:
        self.field = field
        self.shape, self.dtype = (field.array.shape[0], classes), np.dtype(np.float32)

    def take(self, rows: np.ndarray) -> np.ndarray:
        numbers, classes = self.field.array.take(rows).reshape(-1, 1), self.shape[1]
        rule = f"but labels must be whole class numbers from 0 to {classes - 1}."
        require_whole(numbers, 0, classes - 1, Place(self.field.label, rows, Log()), rule)
        return (numbers == np.arange(classes)).astype(self.dtype)


class Renumbered(Array):
    def __init__(self, array: Array, numbers: list[int]) -> None:
        self.array, self.numbers, self.shape, self.dtype = (
            array,
            np.array(numbers),
            array.shape,
            array.dtype,
        )

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.numbers[self.array.take(rows)].astype(self.dtype)


def _in_order(field: Field, names: tuple[str, ...]) -> Field:
    """Labels that go by name, numbered as these names are. Folders may be named by number."""
    own, numbers = [*map(as_text, field.classes or ())], []
    for name in own:
        if name not in names and not (name.isdecimal() and int(name) < len(names)):
            raise GradscopeError(
                f"the class {name!r} of {field.label} is not among {listing(names)}.\n"
                "Spell the classes alike, or list them all with --classes."
            )
        numbers.append(names.index(name) if name in names else int(name))
    return replace(field, array=Renumbered(field.array, numbers), classes=names, ordered=True)


def with_classes(field: Field, spec: Output, names: tuple[str, ...] | None, log: Log) -> Field:
    """Number text labels, and make one-hot rows where the source could not hold them."""
    if is_text(field.array.dtype) and (field.flat or spec.loss != "other"):
        numbered = Numbered(field)
        field = replace(field, array=numbered, classes=numbered.names)
    width = spec.shape[-1] if spec.shape else 1
    if field.classes and names:
        field = _in_order(field, names)
    elif field.classes:
        numbering = listing(f"{name!r} = {number}" for number, name in enumerate(field.classes))
        order = "their own" if field.ordered else "sorted"
        log.note(f"{field.label}: classes are numbered in {order} order: {numbering}")
        if gaps := {"NA", "N/A", "#N/A", "n/a", "nan", "NaN", "?"} & set(field.classes):
            log.warn(
                f"{field.label}: {min(gaps)!r} counts as a class, but may mark a missing label."
            )
        if expected := spec.classes if spec.loss == "other" else width and max(width, 2):
            check_classes(field.label, field.classes, expected)
    single = fitted(field.array.shape[1:], ()) is not None and len(spec.shape) == 1
    wants_rows = bool(field.classes) or (field.flat and spec.loss == "categorical")
    if single and wants_rows and width and width > 1 and spec.loss not in ("sparse", "other"):
        log.note(f"{field.label}: class numbers are read as one-hot rows")
        field = replace(field, array=OneHot(field, width))
    return replace(field, classes=field.classes or names, ordered=field.ordered or bool(names))


def check_classes(label: str, names: tuple[str, ...], expected: int) -> None:
    counts = f"{label} names {len(names)} classes, but the model has {expected}"
    if len(names) > expected:
        raise GradscopeError(
            f"{counts}: {listing(map(repr, names))}.\n"
            "Look for a misspelt name, or give class numbers as labels."
        )
