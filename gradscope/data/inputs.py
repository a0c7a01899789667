"""Adapt rows to one input of the model, or refuse them."""

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.base.spec import Input
from gradscope.data.arrays import is_float, is_text
from gradscope.data.log import Excerpt

Shape = tuple[int | None, ...]


def matches(shape: tuple[int, ...], wanted: Shape) -> bool:
    return len(shape) == len(wanted) and all(
        want is None or want == size for size, want in zip(shape, wanted, strict=True)
    )


def fitted(shape: tuple[int, ...], wanted: Shape | None) -> tuple[int, ...] | None:
    """The row shape that suits `wanted`, with at most one axis of size 1 added or dropped."""
    if wanted is None or matches(shape, wanted):
        return shape
    choices = []
    if wanted[-1:] == (1,):
        choices.append((*shape, 1))
    if wanted[:1] == (1,):
        choices.append((1, *shape))
    if shape[-1:] == (1,):
        choices.append(shape[:-1])
    return next((choice for choice in choices if matches(choice, wanted)), None)


def reshaped(values: np.ndarray, shape: tuple[int, ...], excerpt: Excerpt) -> np.ndarray:
    if values.shape[1:] == shape:
        return values
    if excerpt.typed:
        excerpt.log.note(f"{excerpt.label}: rows of shape {values.shape[1:]} are read as {shape}")
    return values.reshape(len(values), *shape)


def cast(values: np.ndarray, dtype: np.dtype, excerpt: Excerpt) -> np.ndarray:
    if values.dtype == dtype:
        return values
    if not values.dtype.isnative:
        excerpt.log.note(f"{excerpt.label}: byte order changed to this machine's")
    # Between integer types nothing changes that a user could care about.
    integers = {values.dtype.kind, dtype.kind} <= {"i", "u"}
    if excerpt.typed and values.dtype.name != dtype.name and not integers:
        excerpt.log.note(f"{excerpt.label}: {values.dtype.name} values are read as {dtype.name}")
    with np.errstate(over="ignore", invalid="ignore"):  # reported as non-finite
        return values.astype(dtype)


def require_numbers(values: np.ndarray, excerpt: Excerpt, user: str) -> None:
    if values.dtype.kind not in "biu" and not is_float(values.dtype):
        held = "text" if is_text(values.dtype) else f"{values.dtype.name} values"
        raise excerpt.wrong_shape(f"{excerpt.label} holds {held}, but {user} needs real numbers.")


def require_whole(values: np.ndarray, low: int, high: int, excerpt: Excerpt, rule: str) -> None:
    """Refuse values that a cast or a lookup would silently change."""
    if values.dtype.kind in "biu":
        if not values.size or (low <= int(values.min()) and int(values.max()) <= high):
            return
        wide = values.astype(np.int64) if values.dtype.kind == "b" else values
        excerpt.refuse((wide < low) | (wide > high), values, rule)
    else:
        with np.errstate(invalid="ignore"):
            wide = values.astype(np.float64)
            good = (wide >= low) & (wide < high + 1) & (wide == np.floor(wide))
        excerpt.refuse(~good, values, rule)


def takes_scale(spec: Input, held: np.dtype, alone: bool) -> bool:
    """Ids and strings are never scaled. Among several undeclared inputs, integers may be ids."""
    if spec.vocabulary is not None or is_text(held):
        return False
    if spec.dtype is not None:
        return "float" in spec.dtype or spec.dtype == "uint8"
    return alone or is_float(held) or held == np.uint8


def adapt_input(
    values: np.ndarray, spec: Input, excerpt: Excerpt, scale: float | None = None
) -> np.ndarray:
    """Rows in the input's shape and dtype; the same array when it is right already."""
    shape = fitted(values.shape[1:], spec.shape)
    if shape is None:
        raise excerpt.wrong_shape(
            f"the model's input '{spec.name}' expects rows of shape {spec.shape}, "
            f"but {excerpt.label} has {values.shape[1:]}."
        )
    values = reshaped(values, shape, excerpt)
    if spec.dtype == "string" or (spec.dtype is None and is_text(values.dtype)):
        if not is_text(values.dtype):
            raise excerpt.wrong_shape(
                f"the model's input '{spec.name}' takes text, but {excerpt.label} holds numbers."
            )
        return values.astype(object, copy=False)
    require_numbers(values, excerpt, f"the model's input '{spec.name}'")
    dtype = np.dtype(spec.dtype) if spec.dtype else values.dtype.newbyteorder("=")
    if scale is not None:
        if spec.dtype is None and not is_float(dtype):
            dtype = np.dtype(np.float32)
        values = _scaled(values, scale, dtype, excerpt)
    if spec.vocabulary is not None:
        rule = (
            f"but ids for input '{spec.name}' must be whole numbers from 0 to "
            f"{spec.vocabulary - 1}.\nEncode the data with the model's own vocabulary."
        )
        require_whole(values, 0, spec.vocabulary - 1, excerpt, rule)
    if dtype.kind in "biu" and not np.can_cast(values.dtype, dtype):
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        rule = f"but input '{spec.name}' is {dtype.name}: whole numbers from {low} to {high}."
        require_whole(values, low, high, excerpt, rule)
    return cast(values, dtype, excerpt)


def _scaled(values: np.ndarray, scale: float, dtype: np.dtype, excerpt: Excerpt) -> np.ndarray:
    if not is_float(dtype):
        raise GradscopeError(
            Message("{--scale=} would make fractions of {}, ", excerpt.label)
            + Message("but the model takes it as {}. Leave {--scale=} out.", dtype.name)
        )
    excerpt.log.note(Message("{}: multiplied by {:.6g} ({--scale=})", excerpt.label, scale))
    with np.errstate(over="ignore", invalid="ignore"):
        return np.multiply(values, scale, dtype=np.float64).astype(dtype, copy=False)
