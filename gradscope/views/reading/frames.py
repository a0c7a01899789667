"""Tables for `to_pandas` and `show --csv`. There is always a frame, though it may have no rows."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.text import shape_text
from gradscope.store import Stored
from gradscope.views.reading.records import value_text
from gradscope.views.reading.values import Entry, entries

Frame = dict[str, np.ndarray]  # some rows, by column

_SPREADSHEET_COLUMNS, _CELLS_AT_ONCE = 16_384, 100_000


def of_tensor(result: Stored, name: str) -> Iterator[Frame]:
    shape = result[name].shape[1:]
    if (count := math.prod(shape)) > _SPREADSHEET_COLUMNS:
        raise GradscopeError(
            f"'{name}' would need {count:,} columns, and a spreadsheet has "
            f"{_SPREADSHEET_COLUMNS:,}.\nLeave out the name for the command's table, or read "
            "the tensor with gradscope.open."
        )
    headings = [name + "".join(f"[{i}]" for i in at) for at in np.ndindex(shape)]
    return by_rows(result, {name: headings})


def of_examples(result: Stored) -> dict[str, list[str]]:
    columns = {
        entry["path"]: [entry["name"] if group == "examples" else f"{group}/{entry['name']}"]
        for group in ("examples", "scores", "norms")
        for entry in entries(result, group)
        if len(entry["shape"]) == 1
    }
    if not columns:
        raise GradscopeError(f"{result.path or 'the result'} has no per-example table.")
    first = ("examples/index", "examples/name")
    return dict(sorted(columns.items(), key=lambda column: (*first, column[0]).index(column[0])))


def by_rows(result: Stored, columns: Mapping[str, list[str]]) -> Iterator[Frame]:
    """`columns` has a heading for each value in a row of each tensor."""
    arrays = {path: a if (a := result[path]).shape else np.asarray(a)[None] for path in columns}
    rows, names = len(next(iter(arrays.values()))), result.attrs.get("classes")
    step = max(64, _CELLS_AT_ONCE // max(1, sum(map(len, columns.values()))))
    for start in range(0, rows, step):
        frame: Frame = {}
        for path, headings in columns.items():
            values = arrays[path][start : start + step].reshape(-1, len(headings))
            if path == "examples/class" and names:
                values = np.array([*names, ""], object)[np.minimum(values, len(names))]
            for heading, column in zip(headings, values.T, strict=True):
                frame[f"{path}/{heading}" if heading in frame else heading] = column
        yield frame


def placed(frames: Iterator[Frame]) -> Iterator[tuple[slice, Frame]]:
    """Each with the rows of the whole table that it holds."""
    start = 0
    for frame in frames:
        yield slice(start, start := start + len(next(iter(frame.values())))), frame


def of_records(records: list[Entry], keys: Sequence[str]) -> Frame:
    return {
        key.removeprefix("source_"): _column(key, [r.get(key) for r in records]) for key in keys
    }


def _column(key: str, values: list[object]) -> np.ndarray:
    if key in ("norm", "snr", "trace", "standard_error"):
        return np.array(values, float)
    if key.endswith("shape"):
        return np.array([shape_text(value) for value in values], object)  # type: ignore[arg-type]
    joined = [", ".join(map(value_text, v)) if isinstance(v, list) else v for v in values]
    return np.array(joined, object)
