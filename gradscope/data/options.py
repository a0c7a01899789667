"""The data and slice options, and the rows that they choose."""

import builtins
import math
import operator
from dataclasses import dataclass, replace

import numpy as np

from gradscope.data import limits
from gradscope.data.arrays import Array, as_text
from gradscope.data.log import Log
from gradscope.errors import GradscopeError
from gradscope.options import ClassWeight, Keys, Rows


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
        raise GradscopeError(
            f"--scale {scale!r} is not a factor. Give a number other than 0, or a fraction: 1/255."
        )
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
            f"--slice {given!r} is not START:STOP or START:STOP:STEP.\n"
            "For the first 100 rows write 0:100, and for row 7 alone 7:8."
        )
    chosen = slice(*bounds)
    if chosen.step is not None and chosen.step < 1:
        raise GradscopeError(f"the step of --slice must be 1 or more, not {chosen.step}.")
    return chosen


def rows_needed(options: DataOptions) -> int | None:
    """How many leading rows settle the slice, or None if it takes them all."""
    wanted = parse_slice(options.slice)
    start, stop = wanted.start or 0, wanted.stop
    return stop if stop is not None and 0 <= start < stop else None


def check_options(options: DataOptions) -> None:
    """Refuse a bad option before any file is read."""
    parse_scale(options.scale)
    parse_slice(options.slice)
    for name, value, least in (("sample", options.sample, 1), ("seed", options.seed, 0)):
        if value is not None and not (isinstance(value, int | np.integer) and value >= least):
            raise GradscopeError(f"--{name} must be a whole number from {least} up, not {value!r}.")


def wants_wrong(options: DataOptions) -> bool:
    return isinstance(options.rows, str) and options.rows == "wrong"


def sampled(rows: np.ndarray, options: DataOptions) -> np.ndarray:
    count = min(len(rows), options.sample or len(rows))
    return rows[np.sort(np.random.default_rng(options.seed).choice(len(rows), count, False))]


def _listed(given: Rows, among: range, names: Array | None, name: str) -> np.ndarray:
    items = given.split(",") if isinstance(given, str) else np.ravel(given).tolist()
    items = [as_text(str(item)).strip() for item in items]
    numbers = {int(item) for item in items if item.isdecimal()}
    unknown = {item for item in items if not item.isdecimal()}
    for rows, values in names.blocks(among) if names and unknown else ():
        found = {
            row: text for row, text in zip(rows.tolist(), values, strict=True) if text in unknown
        }
        numbers, items = numbers | found.keys(), [n for n in items if n not in found.values()]
    if wrong := [n for n in items if not n.isdecimal() or int(n) not in among] or (
        [""] if not numbers else []
    ):
        span = f"the rows of {name} to choose from are {among[0]:,} to {among[-1]:,}"
        raise GradscopeError(
            f"--rows cannot hold {wrong[0]!r}: {span}.\n"
            "Give row numbers or names with commas between them, or --rows wrong."
        )
    return np.array(sorted(numbers))


def choose_rows(
    total: int, options: DataOptions, name: str, names: Array | None, log: Log
) -> np.ndarray:
    """Row numbers in ascending order: the slice, those of it that are listed, then a sample.

    Which rows are wrong takes the model, so that choice and its sample come later.
    """
    wanted = parse_slice(options.slice)
    rows = range(total)[wanted]
    if not rows:
        raise GradscopeError(
            f"--slice {options.slice} chooses no rows: {name} has {total:,}, numbered from 0."
        )
    if wanted.stop is not None and wanted.stop > total:
        log.note(f"{name} has only {total:,} rows, so the slice ends there")
    if wants_wrong(options):
        options = replace(options, sample=None)
    elif options.rows is not None:
        return sampled(_listed(options.rows, rows, names, name), options)
    count = min(len(rows), options.sample or len(rows))
    if count > limits.ROWS:
        raise GradscopeError(
            f"{count:,} rows of {name} are chosen, and the limit is {limits.ROWS:,} a run.\n"
            "Choose fewer with --slice or --sample."
        )
    if count < len(rows):
        picks = np.random.default_rng(options.seed).choice(len(rows), count, replace=False)
        return rows.start + np.sort(picks).astype(np.int64) * rows.step
    if options.sample is not None and options.sample > count:
        log.note(f"--sample {options.sample} asks for more than the {count:,} rows: using them all")
    return np.fromiter(rows, np.int64, count)
