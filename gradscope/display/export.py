"""A result for other programs: JSON and CSV."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradscope.display.text import safe
from gradscope.errors import GradscopeError
from gradscope.store import Result
from gradscope.store.result import main_tensors

SPREADSHEET_COLUMNS = 16_384
_CELLS_AT_ONCE = 100_000
# Where a spreadsheet would start a formula. Some split cells at semicolons, even inside quotes.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[=+\-@＝＋－＠])')


def summary(result: Result) -> dict[str, Any]:
    """The object that --json prints. Each record, such as `findings`, is a key of its own."""
    main = main_tensors(result)
    paths = {entry["path"] for entry in main}
    others = [
        entry | {"name": "/".join(filter(None, (entry["group"], entry["name"])))}
        for entry in result.tensors
        if entry["path"] not in paths
    ]
    records = dict(result.records)
    fixed = {
        "output": str(result.path) if result.path else None,
        "command": result.attrs.get("command"),
        "tensors": records.pop("shapes", main + others),
        "missing": result.missing,
        "notes": result.notes,
        "warnings": result.warnings,
    }
    return fixed | {name: value for name, value in records.items() if name not in fixed}


def to_json(value: Any) -> str:
    """Strict JSON, where a NaN or an infinity is null."""
    return json.dumps(_finite(value), indent=2, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def csv_lines(result: Result, name: str | None = None) -> Iterator[str]:
    """The per-example table, or one tensor with a line for each index of its first axis."""
    columns = _example_columns(result) if name is None else _tensor_columns(result, name)
    headings = [
        heading + "".join(f"[{i}]" for i in index)
        for heading, array in columns.items()
        for index in np.ndindex(array.shape[1:])
    ]
    yield ",".join(map(_text_cell, headings)) + "\n"
    rows = len(next(iter(columns.values())))
    step = max(64, _CELLS_AT_ONCE // max(1, len(headings)))
    for start in range(0, rows, step):
        cells = np.hstack([_cells(array[start : start + step]) for array in columns.values()])
        yield "".join(",".join(row) + "\n" for row in cells.tolist())


def _example_columns(result: Result) -> dict[str, Any]:
    columns = {
        entry["name"] if group == "examples" else f"{group}/{entry['name']}": result[entry["path"]]
        for group in ("examples", "scores", "norms")
        for entry in result.tensors
        if entry["group"] == group and len(entry["shape"]) == 1
    }
    if not columns:
        raise GradscopeError(
            f"{result.path} has no per-example table.\n"
            "Name a tensor to export, as in: gradscope show RESULT NAME --csv"
        )
    return dict(sorted(columns.items(), key=lambda column: column[0] != "index"))


def _tensor_columns(result: Result, name: str) -> dict[str, Any]:
    array = result[name]
    if (count := math.prod(array.shape[1:])) > SPREADSHEET_COLUMNS:
        raise GradscopeError(
            f"'{name}' would need {count:,} columns, and a spreadsheet has "
            f"{SPREADSHEET_COLUMNS:,}.\nLeave out the name for the per-example table, or read the "
            "tensor with gradscope.open."
        )
    return {name: array if array.shape else np.asarray(array)[None]}


def _cells(block: np.ndarray) -> np.ndarray:
    block = block.reshape(len(block), -1)
    if block.dtype == object:
        return np.frompyfunc(_text_cell, 1, 1)(block)
    return block.astype(str).astype(object)


def _text_cell(text: str) -> str:
    text = _FORMULA.sub(r"\1'", safe(text))
    return '"' + text.replace('"', '""') + '"' if re.search('[",;]', text) else text
