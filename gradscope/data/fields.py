"""Chosen columns of a table, in the shape and type that an input or a loss takes."""

import math
from dataclasses import replace

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.spec import Input, Output
from gradscope.data.arrays import Array, Field
from gradscope.data.grid import Cells, Coded, Grid, ModelText, nested
from gradscope.data.log import Log
from gradscope.data.roles import ordered_by_encoding
from gradscope.data.textfile import not_unicode
from gradscope.data.uneven import rows_of


def size_of(spec: Input) -> int | None:
    if spec.shape is None or None in spec.shape:
        return None
    return math.prod(filter(None, spec.shape))


def input_field(grid: Grid, columns: list[int], rows: int, spec: Input, log: Log) -> Field:
    label, kinds = grid.label(columns), [grid.kinds[column] for column in columns]
    text = spec.dtype == "string" or (not spec.dtype and kinds[0] == "text")
    if text and {"list", "other"} & set(kinds):
        raise GradscopeError(f"{label} holds lists, and the model takes plain text.")
    if kinds == ["list"] and size_of(spec) is None:
        return Field(label, _sequences(grid, columns, rows), flat=True)
    shape = given = _row_shape(grid, columns) or (1,)
    if spec.shape is not None and given == (size_of(spec),):
        shape = tuple(filter(None, spec.shape))
    if len(shape) > len(given):
        log.note(f"{label}: read row by row into shape {shape}")
    single = spec.dtype in (None, "float32") and spec.vocabulary is None
    dtype = "object" if text else "float32" if single else "float64"
    array = (ModelText if text else Cells)(grid, columns, (rows, *shape), dtype)
    return Field(label, array, flat=True, columns=_value_names(grid, columns))


def number_field(grid: Grid, columns: list[int], rows: int) -> Field:
    array = Cells(grid, columns, (rows, *_row_shape(grid, columns)), "float64")
    return Field(grid.label(columns), array, flat=True, columns=_value_names(grid, columns))


def label_field(grid: Grid, columns: list[int], rows: int, spec: Output, listed: bool) -> Field:
    """`listed`: the user has given the classes in their order."""
    field, kind = number_field(grid, columns, rows), grid.kinds[columns[0]]
    if len(columns) > 1:
        return field
    if kind == "list":
        return (
            replace(field, array=_sequences(grid, columns, rows)) if None in spec.shape else field
        )
    texts = Cells(grid, columns, (rows,), "object")
    if classes := grid.categories(columns[0]):
        return replace(
            field, array=Coded(texts, classes, field.label), classes=classes, ordered=True
        )
    if kind != "text" and not (columns[0] in grid.quoted and _are_names(texts, spec, listed)):
        return field
    if grid.guessed_encoding and not listed and (pair := ordered_by_encoding(texts.distinct())):
        why = f"its encoding decides the order of the classes {pair[0]!r} and {pair[1]!r}"
        raise not_unicode(grid.name, why)
    return replace(field, array=texts)


def _are_names(texts: Cells, spec: Output, listed: bool) -> bool:
    """Whether digits that the source holds as text name classes, and cannot number them."""
    classes = spec.classes
    if spec.loss in ("sparse", "categorical", "binary") and spec.shape:
        classes = max(2, spec.shape[-1] or 0)
    if (spec.shape and not classes) or not all(map(str.isdecimal, names := texts.distinct())):
        return False
    return listed or max(map(int, names)) >= (classes or len(names))


def _row_shape(grid: Grid, columns: list[int]) -> tuple[int, ...]:
    return grid.cell_shape(columns[0]) if len(columns) == 1 else (grid.width(columns),)


def _value_names(grid: Grid, columns: list[int]) -> tuple[str, ...] | None:
    if not grid.has_header or [grid.kinds[column] for column in columns] == ["list"]:
        return None
    return tuple(
        f"{grid.names[column]}[{place}]" if grid.kinds[column] == "list" else grid.names[column]
        for column in columns
        for place in range(grid.width([column]))
    )


def _sequences(grid: Grid, columns: list[int], rows: int) -> Array:
    """Lists that may differ in length, which takes reading them all."""
    lists = [*map(nested, grid.cells(columns, np.arange(rows))[:, 0])]
    try:
        steps = np.concatenate([values for values in lists if values.size])
        return rows_of(steps, np.array([len(values) for values in lists]))
    except (TypeError, ValueError) as error:
        raise GradscopeError(
            f"the rows of {grid.label(columns)} differ in more than their length."
        ) from error
