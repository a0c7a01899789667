"""Pair the arrays that the user gave with the model's inputs and outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.spec import Input, Output, Signature
from gradscope.data import limits
from gradscope.data.arrays import Field, Group

T = TypeVar("T")


@dataclass(frozen=True)
class Selection:
    """The arrays chosen for each role."""

    x: Group
    y: Group | None = None
    weights: Group | None = None
    no_labels: str = "the data has none. Pass it as (x, y)."  # ends "the loss needs labels, but"
    names: Field | None = None  # of the rows
    groups: Field | None = None
    split: str = ""


def _slots(group: Group | None) -> list[Field | None]:
    if isinstance(group, dict):
        return list(group.values())
    return [group] if isinstance(group, Field) else list(group or ())


def members(group: Group) -> list[Field]:
    return [field for field in _slots(group) if field]


def named(items: Mapping[str, T], name: str) -> T | None:
    """The item of this name, or the only one that differs from it in letter case."""
    if name in items:
        return items[name]
    alike = [item for key, item in items.items() if key.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def match_inputs(group: Group, inputs: Sequence[Input]) -> list[Field]:
    fields, names = members(group), [spec.name for spec in inputs]
    if isinstance(group, dict) and not len(fields) == len(inputs) == 1:
        found = [named(group, name) for name in names]
        if None in found:
            raise GradscopeError(
                f"the data has nothing for the model's input '{names[found.index(None)]}'.\n"
                f"The inputs are {listing(names)}, and the data names {listing(group)}."
            )
        return [field for field in found if field]
    if len(fields) != len(inputs):
        raise GradscopeError(
            f"the model has {len(inputs)} input(s) ({listing(names)}), but {len(fields)} array(s) "
            "are given for them.\n"
            + Message("Give one for each: {--x INPUT=KEY}, ")
            + "or in Python a tuple (x, y) whose x is an array, a list or a dict."
        )
    return fields


def match_outputs(
    group: Group | None, outputs: Sequence[Output], role: str, shared: bool = False
) -> list[Field | None]:
    """A field or None for each output. With `shared`, a lone array serves them all."""
    labelled = [spec.name for spec in outputs if spec.loss]
    names, fields = [spec.name for spec in outputs], _slots(group)
    if group is None or not labelled:
        return [None] * len(outputs)
    by_name: dict[str, Field | None]
    if isinstance(group, dict) and not len(fields) == len(outputs) == 1:
        by_name = {name: field for name in names if (field := named(group, name))}
        if len(by_name) < len(group) and not set(labelled) <= set(by_name):
            raise GradscopeError(
                f"the {role} are named {listing(group)}, "
                f"but the model's outputs are {listing(names)}."
            )
    elif shared and len(fields) == 1:
        by_name = dict.fromkeys(labelled, fields[0])
    elif len(fields) in (len(names), len(labelled)):
        by_name = dict(zip(names if len(fields) == len(names) else labelled, fields, strict=True))
    else:
        raise GradscopeError(
            f"the model has a loss on {len(labelled)} output(s) ({listing(labelled)}), but "
            f"{len(fields)} array(s) of {role} are given.\n"
            + Message("Give one for each: {--y OUTPUT=KEY}, or in Python a list or a dict.")
        )
    return [by_name.get(spec.name) if spec.loss else None for spec in outputs]


def match(selection: Selection, signature: Signature) -> tuple[list[Any], list[Any], list[Any]]:
    """Fields for the inputs, and a field or None for each output's labels and weights."""
    outputs, x = signature.outputs, match_inputs(selection.x, signature.inputs)
    if signature.labels == "unused":
        return x, [None] * len(outputs), [None] * len(outputs)
    y = match_outputs(selection.y, outputs, "labels")
    lacking = [spec.name for spec, field in zip(outputs, y, strict=True) if spec.loss and not field]
    if lacking and signature.labels == "required":
        which = f" for {listing(lacking)}" if len(outputs) > 1 else ""
        raise GradscopeError(
            Message("labels are needed{}, but {}\n", which, selection.no_labels)
            + Message("{--of class:predicted} and {--of output} need no labels.")
        )
    return x, y, match_outputs(selection.weights, outputs, "sample weights", shared=True)


def count_rows(fields: Sequence[Field]) -> int:
    """The number of rows that the fields share."""
    for field in fields:
        shape = field.array.shape
        if not shape:
            raise GradscopeError(f"{field.label} is a single value, not an array of rows.")
        if not math.prod(shape):
            raise GradscopeError(f"{field.label} is empty: its shape is {shape}.")
        if field.array.row_bytes > limits.ROW_BYTES:
            raise GradscopeError(
                f"{field.label} has shape {shape}, so one row is over the limit of "
                f"{limits.ROW_BYTES // limits.MIB} MiB. The first axis must count the examples."
            )
        if shape[0] != (rows := fields[0].array.shape[0]):
            raise GradscopeError(
                f"{fields[0].label} has {rows:,} rows, but {field.label} has {shape[0]:,}, so row "
                f"{min(rows, shape[0])} is the first with no partner.\n"
                "Give arrays of equal length, with the examples along the first axis."
            )
    return fields[0].array.shape[0]
