"""A result for other programs: JSON and CSV."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gradscope.base.text import safe
from gradscope.store import Stored
from gradscope.store.result import main_tensors
from gradscope.views.kinds import view_of
from gradscope.views.reading import frames

# Where a spreadsheet would start a formula. Some split cells at semicolons, even inside quotes.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[=+\-@＝＋－＠])')

# How each table that `frames_of` gives begins, and the JSON, whatever saved or re-saved them.
_EXPORT = re.compile(
    r"""(\d*,)?( index,(name,)?loss\b | step,(epoch,)?loss,global_norm | severity,code,where,
    | name,shape,(kind|trace|norm)\b | first,second,cosine\b
    | (?P<tensor>[^,\n]+?)(\[0\])+(,(?P=tensor)(\[\d+\])+)+(\n|$) | [^,\s]+\n([-+\d.e]+|nan|inf)\n )
    | \{\s*output:[^\n]*\s*command: | \{\s*name:[^\n]*\s*shape:""",
    re.VERBOSE,
)


def is_export(path: Path) -> bool:
    """Whether a file holds what --csv, --json or `to_pandas` gave."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return bool(_EXPORT.match(file.read(2**20).replace('"', "").replace(";", ",")))


def summary(result: Stored) -> dict[str, Any]:
    """The object that --json prints. Each record, such as `findings`, is a key of its own."""
    main = main_tensors(result)
    paths = {entry["path"] for entry in main}
    others = [
        entry | {"name": "/".join(filter(None, (entry["group"], entry["name"])))}
        for entry in result.tensors
        if entry["path"] not in paths
    ]
    records = dict(result.records)
    records |= {key: result.attrs[key] for key in ("classes", "noise_scale") if key in result.attrs}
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
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2)


def frames_of(result: Stored, name: str | None = None) -> Iterator[frames.Frame]:
    """The command's table, one tensor's, or by the name "examples" a row for each example."""
    if name is None:
        return view_of(result).frame()
    if name == "examples" and name not in result:
        return frames.by_rows(result, frames.of_examples(result))
    return frames.of_tensor(result, name)


def csv_lines(result: Stored, name: str | None = None) -> Iterator[str]:
    """The table that `Result.to_pandas` gives."""
    for number, frame in enumerate(frames_of(result, name)):
        if not number:
            yield ",".join(map(_text_cell, frame)) + "\n"
        cells = [_cells(column) for column in frame.values()]
        yield "".join(",".join(row) + "\n" for row in zip(*cells, strict=True))


def _cells(column: np.ndarray) -> list[str]:
    if column.dtype != object:
        return list(column.astype(str).tolist())
    return [_text_cell(v) if isinstance(v, str) else "" if v is None else str(v) for v in column]


def _text_cell(text: str) -> str:
    text = _FORMULA.sub(r"\1'", safe(text))
    return '"' + text.replace('"', '""') + '"' if re.search('[",;]', text) else text
