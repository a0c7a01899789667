"""Data passed from Python: arrays, tensors and frames, alone or in tuples, lists and dicts."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.spec import Output
from gradscope.data import keys
from gradscope.data.arrays import Array, Field, Group, MemoryArray
from gradscope.data.contents import NOT_INPUTS, Contents, Inputs
from gradscope.data.frames import index_of, is_frame, ordered_categories, texts_of
from gradscope.data.grid import Coded
from gradscope.data.log import Log
from gradscope.data.matching import Selection
from gradscope.data.options import DataOptions
from gradscope.data.uneven import is_ragged, uneven

ROLES = ("x", "y", "sample_weight")


def to_numpy(value: Any, label: str) -> np.ndarray:
    """A plain array of numbers or of text, sharing memory where it can."""
    if getattr(value, "ragged_rank", 0) > 1:
        raise GradscopeError(f"{label} is ragged along several axes. Pad all but the first.")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise GradscopeError(f"{label} has masked values. Fill them, or drop their rows.")
    try:
        values = np.asarray(value)
    except NotImplementedError as error:
        raise GradscopeError(
            f"{label} is a symbolic tensor. Call gradscope outside tf.function, with real values."
        ) from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise GradscopeError(
            f"{label} is not a regular array ({error}).\nPad its rows to one length."
        ) from error
    if values.dtype != object:
        return values
    if not values.ndim and not isinstance(value, str | bytes):
        raise GradscopeError(
            f"{label} is a {type(value).__name__}, not an array.\nPass arrays, tensors, a "
            "tf.data.Dataset, a keras.utils.PyDataset or the path of a data file."
        )
    odd = next((i for i, item in enumerate(values.flat) if not isinstance(item, str | bytes)), None)
    if odd is None:
        return values
    # Decimals, and a frame that mixes booleans and numbers, become objects.
    cells = value.to_numpy(object, na_value=np.nan) if hasattr(value, "iloc") else values
    if all(isinstance(item, Real | Decimal | np.bool_) for item in cells.flat):
        whole = all(isinstance(item, Integral) for item in cells.flat)
        return np.array(cells.tolist(), None if whole else np.float64)
    raise GradscopeError(
        f"{label} is an array of Python objects: row {np.unravel_index(odd, values.shape)[0]} "
        f"holds a {type(values.flat[odd]).__name__}.\n"
        "Pass numbers, with rows padded to one length, or text alone."
    )


def to_array(value: Any, label: str) -> Array:
    if isinstance(value, Array):
        return value
    # An h5py dataset may be larger than memory, so it is read by rows.
    if type(value).__module__.startswith("h5py") and hasattr(value, "dtype"):
        return MemoryArray(value)
    try:
        array = uneven(value)
    except ValueError as error:
        raise GradscopeError(f"the rows of {label} differ in more than their length.") from error
    return array or MemoryArray(to_numpy(value, label))


def is_several(value: Any) -> bool:
    """A list of arrays is several inputs; a list of numbers, texts or lists is one array."""
    if not isinstance(value, list | tuple) or is_ragged(value):
        return False
    return any(getattr(item, "shape", ()) != () for item in value[:8])


def _ordered(value: Any, label: str) -> Field | None:
    """Labels in an ordered Categorical: alone, in a Series or as a frame's only column."""
    column = value.iloc[:, 0] if is_frame(value) and value.shape[1] == 1 else value
    if not (classes := ordered_categories(getattr(column, "dtype", None))):
        return None
    array = Coded(MemoryArray(texts_of(column)), classes, label)
    return Field(label, array, classes=classes, ordered=True)


def to_group(value: Any, label: str) -> Group:
    def field(item: Any, name: str) -> Field:
        if label == "y" and (ordered := _ordered(item, name)):
            return ordered
        names = tuple(getattr(item, "columns", ()))
        named = bool(names) and all(isinstance(column, str) for column in names)
        columns = names if named else None
        return Field(name, to_array(item, name), columns=columns, guessed=columns or ())

    if isinstance(value, Mapping):
        present = {str(key): item for key, item in value.items() if item is not None}
        return {key: field(item, f"{label}[{key!r}]") for key, item in present.items()}
    if is_several(value):
        return [None if v is None else field(v, f"{label}[{i}]") for i, v in enumerate(value)]
    return field(value, label)


def to_selection(x: Any, y: Any = None, sample_weight: Any = None) -> Selection:
    return Selection(
        to_group(x, "x"),
        None if y is None else to_group(y, "y"),
        None if sample_weight is None else to_group(sample_weight, "sample_weight"),
    )


class Arranged(Contents):
    """x alone, or a tuple of up to x, y and sample_weight."""

    def __init__(self, data: object, options: DataOptions, resources: ExitStack) -> None:
        super().__init__("the data", options, resources)
        parts = data if isinstance(data, tuple) else (data,)
        if not 1 <= len(parts) <= len(ROLES):
            raise GradscopeError(
                f"the data is a tuple of {len(parts)} items, not (x,), (x, y) or "
                "(x, y, sample_weight).\nPut several inputs in a list or a dict: ([a, b], y)."
            )
        if options.x or options.y or options.sample_weight or options.split or options.id:
            raise GradscopeError(
                "x=, y=, id=, sample_weight= and split= choose among named arrays, and this data "
                "has none.\n"
                "Pass a dict or a file, or leave them out and pass (x, y, sample_weight)."
            )
        names = index_of(parts[0], "x") if is_frame(parts[0]) else None
        self.selection = replace(to_selection(*parts), names=names)

    def select(self, inputs: Inputs, outputs: Sequence[Output], log: Log) -> Selection:
        return self.selection


class Keyed(Contents):
    """A dict: keyed like an .npz, or else the inputs of a model that takes a dict."""

    def __init__(self, data: Mapping[Any, Any], options: DataOptions, resources: ExitStack) -> None:
        super().__init__("the data", options, resources)
        for key, value in data.items():
            if isinstance(value, Mapping):
                self.arrays |= {f"{key}/{k}": to_array(v, f"'{key}/{k}'") for k, v in value.items()}
            elif is_several(value):
                self.arrays |= {f"{key}_{i}": to_array(v, f"'{key}'") for i, v in enumerate(value)}
            elif value is not None:
                self.arrays[str(key)] = to_array(value, f"'{key}'")
        if not self.arrays:
            raise GradscopeError("the data is an empty dict.")
        self._given = {str(key): value for key, value in data.items()}

    def label_array(self, key: str) -> Field:
        field = self.field(key)
        given = (v for k, v in self._given.items() if self.arrays.get(k) is field.array)
        return _ordered(next(given, None), field.label) or field

    def select(self, inputs: Inputs, outputs: Sequence[Output], log: Log) -> Selection:
        options = self.options
        if inputs is None and not options.x and not options.split:
            taken = (*options.y, options.sample_weight, options.id, options.group)
            rest = [k for k in self.arrays if k not in taken and not keys.has_role(k, NOT_INPUTS)]
            labelled = len(rest) < len(self.arrays)
            usual = ("x", "arr_0", *(keys.INPUTS if labelled and len(rest) == 1 else ()))
            if rest and not any(
                keys.has_role(key, usual) or keys.qualifier(key) in keys.SPLIT_NAMES for key in rest
            ):
                names = self.field(options.id) if options.id else None
                return Selection({k.removeprefix("x/"): self.field(k) for k in rest}, names=names)
        return super().select(inputs, outputs, log)


def open_live(data: object, options: DataOptions, resources: ExitStack) -> Contents:
    if isinstance(data, Mapping) and is_several(data.get("x")) and set(data) <= set(ROLES):
        data = tuple(data.get(role) for role in ROLES)
    if isinstance(data, Mapping):
        return Keyed(data, options, resources)
    return Arranged(data, options, resources)
