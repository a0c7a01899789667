"""The data and slice options."""

import builtins
import math
import operator
from dataclasses import dataclass

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.base.options import ClassWeight, Keys, Rows


@dataclass(frozen=True)
class DataOptions:
    """Which arrays and rows of the data to use."""

    x: tuple[str, ...] = ()
    y: tuple[str, ...] = ()
    sample_weight: str | None = None
    split: str | None = None
    scale: float | str | None = None
    slice: str | builtins.slice | None = None
    sample: int | None = None
    seed: int = 0
    encoding: str | None = None
    header: bool | None = None
    class_weight: ClassWeight | None = None
    id: str | None = None
    group: str | None = None  # a column or array that sorts the rows into groups
    classes: Keys | None = None
    vocabulary: Keys | None = None
    rows: Rows | None = None
    about_training: bool = False  # so the training split is meant, where there are several
    # The user's slice, which says whether a doubtful last row is data, whatever else is read.
    stated_slice: str | builtins.slice | None = None
    # For a query: the training table's columns, in the order used.
    known_inputs: tuple[str, ...] = ()
    known_labels: tuple[str, ...] = ()


def parse_scale(scale: float | str | None) -> float | None:
    """The factor that a number, or a fraction such as "1/255", stands for."""
    if scale is None:
        return None
    top, divided, bottom = str(scale).partition("/")
    try:
        factor = float(top) / (float(bottom) if divided else 1)
    except (ValueError, ZeroDivisionError):
        factor = math.nan
    if not math.isfinite(factor) or factor == 0:
        fix = "Give a number other than 0, or a fraction: 1/255."
        raise GradscopeError(Message("{--scale {!r}} is not a factor. ", scale) + fix)
    return factor


def parse_slice(given: str | slice | None) -> slice:
    """A slice with whole bounds and a positive step."""
    if given is None:
        return slice(None)
    try:
        if isinstance(given, slice):
            parts = (given.start, given.stop, given.step)
            bounds = [None if part is None else operator.index(part) for part in parts]
        else:
            bounds = [int(part) if part.strip() else None for part in str(given).split(":")]
    except (TypeError, ValueError):
        bounds = []
    if len(bounds) not in (2, 3):
        raise GradscopeError(
            Message("{--slice {!r}} is not START:STOP or START:STOP:STEP.\n", given)
            + "For the first 100 rows write 0:100, and for row 7 alone 7:8."
        )
    chosen = slice(*bounds)
    if chosen.step is not None and chosen.step < 1:
        raise GradscopeError.of("the step of {--slice=} must be 1 or more, not {}.", chosen.step)
    return chosen


def rows_needed(options: DataOptions) -> int | None:
    """How many leading rows settle the slice, or None if it takes them all."""
    wanted = parse_slice(options.slice)
    start, stop = wanted.start or 0, wanted.stop
    return stop if stop is not None and 0 <= start < stop else None
