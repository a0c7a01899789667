"""Putting one table's columns in the order of another's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

import numpy as np

from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.data import keys
from gradscope.data.arrays import Array, Derived, Field, as_text
from gradscope.data.log import Log

Fields: TypeAlias = Sequence[Field | None]
Slot = TypeVar("Slot", Field, Field | None)


def aligned(fields: list[Slot], like: Fields, log: Log) -> list[Slot]:
    found = list(fields)
    for number, (field, other) in enumerate(zip(fields, like, strict=False)):
        if field is None or other is None or field.columns == other.columns:
            continue
        if field.columns is None or other.columns is None:
            if field.flat and other.flat:
                log.note(f"{field.label}: matched by position, as only one table has a header")
            continue
        array = _reordered(field.array, _order(field, other))
        found[number] = replace(field, array=array, columns=other.columns, guessed=())
        log.note(f"{field.label}: matched by name to the training data's")
    return found


def _reordered(array: Array, order: list[int]) -> Array:
    def take(rows: np.ndarray) -> np.ndarray:
        return array.take(rows).reshape(len(rows), -1)[:, order].reshape(-1, *array.shape[1:])

    return Derived(array.shape, array.dtype, take)


def _order(field: Field, other: Field) -> list[int]:
    own, wanted = field.columns or (), other.columns or ()
    for fold in (as_text, keys.plain):
        places = {fold(name): place for place, name in enumerate(own)}
        if len(places) == len(own) and sorted(places) == sorted(map(fold, wanted)):
            return [places[fold(name)] for name in wanted]
    lacking, more = ([repr(n) for n in a if n not in b] for a, b in ((wanted, own), (own, wanted)))
    raise GradscopeError(
        f"{field.label}: the training data has other columns. It alone has "
        f"{listing(lacking) or 'none'}, and the query alone has {listing(more) or 'none'}.\n"
        "Name the columns alike, each once, "
        + Message("or give them in order with {--query-x=} or {--query-y=}.")
    )
