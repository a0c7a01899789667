"""Adapt labels and sample weights to one output's loss, or refuse them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gradscope.base.errors import BadLabels, GradscopeError
from gradscope.base.messages import Message
from gradscope.base.spec import Output, Signature
from gradscope.data.advice import too_long_for_ctc
from gradscope.data.arrays import Field, is_text
from gradscope.data.inputs import (
    Shape,
    cast,
    fitted,
    matches,
    require_numbers,
    require_whole,
    reshaped,
)
from gradscope.data.log import Excerpt

INT32 = np.dtype(np.int32)
# Soft labels that were rounded, or kept in half precision, miss by about this much.
ROUNDING = 1e-2


def adapt_labels(values: np.ndarray, spec: Output, real: np.dtype, excerpt: Excerpt) -> np.ndarray:
    """Labels in the shape and dtype that the loss takes. `real` is the model's float type."""
    with refusing(spec):
        return _adapted(values, spec, real, excerpt)


@contextmanager
def refusing(spec: Output) -> Iterator[None]:
    """Mark a refusal as one of labels that do not suit this output, which `doctor` looks into."""
    try:
        yield
    except GradscopeError as error:
        raise BadLabels(error.message, spec.name) from None


def _adapted(values: np.ndarray, spec: Output, real: np.dtype, excerpt: Excerpt) -> np.ndarray:
    if spec.loss == "other":
        if is_text(values.dtype):
            return values.astype(object, copy=False)
        require_numbers(values, excerpt, "the loss")
        if (long := too_long_for_ctc(values, spec)).any():
            excerpt.log.warn(
                f"row {excerpt.first(long)} of {excerpt.label} needs more than the output's "
                f"{spec.shape[0]} steps, so its CTC loss and gradient mean nothing. "
                "`gradscope doctor` lists such rows.",
                topic=f"ctc {excerpt.label}",
            )
        return cast(values, values.dtype.newbyteorder("="), excerpt)
    require_numbers(values, excerpt, "the loss")
    wanted = _wanted(spec)
    # One whole number a row is the usual form for a single unit, so it gets no note.
    if wanted == (1,) and values.ndim == 1:
        values = values[:, None]
    if spec.loss == "binary" and values.dtype.kind in "biu":
        values = values.astype(real)
    shape = fitted(values.shape[1:], wanted)
    if shape is None:
        raise excerpt.wrong_shape(_mismatch(values.shape[1:], wanted, spec, excerpt))
    values = reshaped(values, shape, excerpt)
    if spec.loss == "sparse":
        _check_classes(values, spec, excerpt)
        return cast(values, INT32, excerpt)
    if spec.loss in ("binary", "categorical"):
        rule = f"but labels for a {spec.loss} loss must lie between 0 and 1."
        outside = (values < -1e-6) | (values > 1 + 1e-6)
        excerpt.refuse(outside & np.isfinite(values), values, rule)
    if spec.loss == "categorical" and values.ndim > 1:
        _check_one_hot(values, excerpt)
    return cast(values, real, excerpt)


def refuse_broadcast(signature: Signature, x: Sequence[Field], y: Sequence[Field | None]) -> None:
    """One label a row fits an output of any length, but would be spread over all its steps."""
    for field, spec in zip(y, signature.outputs, strict=True):
        wanted = _wanted(spec)
        if field is None or spec.loss == "other" or None not in wanted:
            continue
        steps = [
            size
            for given, declared in zip(x, signature.inputs, strict=True)
            for size in _open_sizes(given, declared.shape)
        ]
        if set(_open_sizes(field, wanted)) == {1} and min(steps, default=1) > 1:
            raise GradscopeError(
                f"{field.label} has rows of shape {field.array.shape[1:]}, which would be "
                f"broadcast over output '{spec.name}', of shape {spec.shape}.\n"
                "Give a label for each step."
            )


def _open_sizes(field: Field, wanted: Shape | None) -> list[int]:
    """The field's sizes along the axes that the model leaves open."""
    shape = fitted(field.array.shape[1:], wanted) or ()
    return [size for size, want in zip(shape, wanted or (), strict=False) if want is None]


def _wanted(spec: Output) -> Shape:
    return spec.shape[:-1] if spec.loss == "sparse" else spec.shape


def _mismatch(shape: tuple[int, ...], wanted: Shape, spec: Output, excerpt: Excerpt) -> str:
    message = (
        f"the loss of output '{spec.name}' needs labels of shape {wanted} for each row, "
        f"but {excerpt.label} has {shape}."
    )
    if spec.loss == "sparse" and matches(shape, spec.shape):
        return message + Message("\nIf they are one-hot, use {--loss categorical_crossentropy}.")
    if fitted(shape, spec.shape[:-1]) is None:
        return message
    if spec.loss == "categorical":
        fix = Message("If they are class numbers, use {--loss sparse_categorical_crossentropy}.")
        return f"{message}\n" + fix
    return f"{message}\nOne label would be broadcast over the whole output: give one for each unit."


def _check_classes(values: np.ndarray, spec: Output, excerpt: Excerpt) -> None:
    classes = spec.shape[-1] if spec.shape else None
    last = (classes or 2**31) - 1
    if spec.ignore_class is not None:
        values = np.where(values == spec.ignore_class, 0, values)
    rule = f"but labels for output '{spec.name}' must be whole class numbers from 0 to {last}."
    require_whole(values, 0, last, excerpt, rule)


def _check_one_hot(values: np.ndarray, excerpt: Excerpt) -> None:
    sums = values.sum(axis=-1, dtype=np.float64).reshape(len(values), -1)
    # Single steps of a sequence may be all zero: that is how padding is written.
    empty = (sums == 0).all(axis=1)
    rule = "in every class, so it has no label.\nA one-hot row needs one 1: fix or drop the row."
    excerpt.refuse(empty, sums[:, 0], rule)
    odd = (np.abs(sums - 1) > ROUNDING) & (sums != 0)
    if odd.any():
        excerpt.log.warn(
            f"row {excerpt.first(odd)} of {excerpt.label} does not sum to 1, as labels for a "
            "categorical loss should. For several classes a row, the loss is binary_crossentropy.",
            topic=f"sum {excerpt.label}",
        )


def adapt_weights(values: np.ndarray, spec: Output, real: np.dtype, excerpt: Excerpt) -> np.ndarray:
    """One weight a row, or one for each step or position of the output."""
    require_numbers(values, excerpt, "a sample weight")
    shape = values.shape[1:]
    if shape[-1:] == (1,):
        shape = shape[:-1]
    steps = spec.shape[:-1]
    if shape and not matches(shape, steps[: len(shape)]) and spec.loss != "other":
        either = f", or {steps} for each row" if steps else ""
        raise excerpt.wrong_shape(
            f"sample weights for output '{spec.name}' must be one number a row{either}, "
            f"but {excerpt.label} has rows of shape {values.shape[1:]}."
        )
    if (negative := values < 0).any():
        excerpt.log.warn(
            f"{excerpt.label} holds negative sample weights, first seen in row "
            f"{excerpt.first(negative)}. They reverse those rows' gradients.",
            topic=f"negative {excerpt.label}",
        )
    return cast(reshaped(values, shape, excerpt), real, excerpt)
