"""The rows that --slice, --rows and --sample choose."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from gradscope.base.errors import Doubt, GradscopeError
from gradscope.base.messages import Message
from gradscope.base.options import Rows
from gradscope.data import limits
from gradscope.data.arrays import Array, as_text
from gradscope.data.contents import Contents
from gradscope.data.log import Log
from gradscope.data.options import DataOptions, parse_slice

_WORD = re.compile(r"(?:(name|row):)?(.*)", re.DOTALL)


def wants_wrong(options: DataOptions) -> bool:
    return isinstance(options.rows, str) and options.rows == "wrong"


def sampled(rows: np.ndarray, options: DataOptions) -> np.ndarray:
    return rows[_picks(len(rows), options)]


def _picks(total: int, options: DataOptions) -> np.ndarray:
    count = min(total, options.sample or total)
    return np.sort(np.random.default_rng(options.seed).choice(total, count, replace=False))


def _words(given: Rows) -> list[tuple[str, str]]:
    """Each item, after what it is known to be: "name", "row" or neither."""
    items = given.split(",") if isinstance(given, str) else np.asarray(given, object).ravel()
    found = []
    for item in items:
        word = as_text(item).strip()
        [(kind, text)] = _WORD.findall(word)[:1]
        found.append(("row" if isinstance(item, int | np.integer) else kind, text))
    return found or [("", "")]


def _listed(given: Rows, among: range, contents: Contents, names: Array | None) -> np.ndarray:
    name, words, named = contents.name, _words(given), defaultdict[str, list[int]](list)
    wanted = {text for kind, text in words if kind != "row"}
    for rows, values in names.blocks(range(names.shape[0])) if names and wanted else ():
        for row, text in zip(rows.tolist(), values, strict=True):
            if text in wanted:
                named[text].append(row)
    chosen, numbers = set[int](), set[int]()
    for kind, text in words:
        number = int(text) if text.isdecimal() and kind != "name" else -1
        if names and not kind and text != str(number):  # 007 can only be a name
            number = -1
        own = [] if kind == "row" else named[text]
        if own and number in among and own != [number]:
            raise Doubt(
                f"{text} is the name of row {own[0]:,} of {name}, and the number of another.\n"
                + Message("Write {--rows name:{}} for the first, ", text)
                + Message("or {--rows row:{}} for the other.", text)
            )
        if not (found := [row for row in own or [number] if row in among]):
            span = f"the rows of {name} to choose from are {among[0]:,} to {among[-1]:,}"
            if names and kind != "row":
                span += f", and row {own[0]:,} has that name" if own else ", and none has that name"
            fix = Message("Give row numbers or names with commas between them, or {--rows wrong}.")
            if names and kind == "row":
                fix = Message("Write a name of digits as {--rows name:{}}.", text)
            raise GradscopeError(Message("{--rows=} cannot hold {!r}: {}.\n", text, span) + fix)
        (chosen if own else numbers).update(found)
    if numbers:
        contents.by_number()
    return np.array(sorted(chosen | numbers))


def choose_rows(total: int, contents: Contents, names: Array | None, log: Log) -> np.ndarray:
    """Row numbers in ascending order: the slice, those of it that are listed, then a sample.

    Which rows are wrong takes the model, so that choice and its sample come later.
    """
    options, name = contents.options, contents.name
    wanted = parse_slice(options.slice)
    rows = range(total)[wanted]
    if not rows:
        held = f"{name} has {total:,}, numbered from 0"
        raise GradscopeError.of("{--slice {}} chooses no rows: {}.", options.slice, held)
    if wanted.stop is not None and wanted.stop > total:
        log.note(f"{name} has only {total:,} rows, so the slice ends there")
    if rows.start:
        contents.by_number()
    if wants_wrong(options):
        options = replace(options, sample=None)
    elif options.rows is not None:
        return sampled(_listed(options.rows, rows, contents, names), options)
    count = min(len(rows), options.sample or len(rows))
    if count > limits.ROWS:
        raise GradscopeError(
            f"{count:,} rows of {name} are chosen, and the limit is {limits.ROWS:,} a run.\n"
            + Message("Choose fewer with {--slice=} or {--sample=}.")
        )
    if count < len(rows):
        return rows.start + _picks(len(rows), options).astype(np.int64) * rows.step
    if options.sample is not None and options.sample > count:
        asked = Message("{--sample {}} asks for more", options.sample)
        log.note(asked + f" than the {count:,} rows: using them all")
    return np.fromiter(rows, np.int64, count)
