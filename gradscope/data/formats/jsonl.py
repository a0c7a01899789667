"""JSON Lines: an object on each line, whose keys are the columns."""

import json
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from gradscope.base.errors import GradscopeError
from gradscope.data.frames import Frame
from gradscope.data.options import DataOptions
from gradscope.data.textfile import Text, first_lines, suffix_of


def _record(line: str) -> dict[str, object]:
    record = json.loads(line)
    if not isinstance(record, dict):
        raise ValueError("its value is not in braces")
    return record


def _flat(record: dict[str, object], prefix: str = "") -> dict[str, object]:
    """pandas's json_normalize would move the nested keys behind the others."""
    cells: dict[str, object] = {}
    for key, value in record.items():
        name = prefix + key
        cells |= _flat(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return cells


class JsonLines(Frame):
    is_text = True

    def __init__(self, path: Path, options: DataOptions, resources: ExitStack) -> None:
        import pandas as pd  # it takes a while to import

        text, records = Text(path, options.encoding, resources), []
        for number, line in enumerate(text.lines(), 1):
            if not text.is_valid(line):
                raise text.invalid(f"line {number} of {path}")
            try:
                records += [_flat(_record(line))] if line.strip() else []
            except (ValueError, RecursionError) as error:
                raise GradscopeError(
                    f"line {number} of {path} is not a JSON object: "
                    f"{getattr(error, 'msg', error)}.\n"
                    'JSON Lines has one on each line, such as {"age": 31, "y": 0}.'
                ) from error
        # Some writers omit the key of a missing value, so the fullest line gives the order.
        fullest: dict[str, object] = max(records, key=len, default={})
        names = list(dict.fromkeys(chain(fullest, *records)))
        super().__init__(pd.DataFrame(records, columns=names), options, resources, str(path))
        self.guessed_encoding = text.guessed


def claims(path: Path, head: bytes | None) -> bool:
    if head is None:
        return False
    if suffix_of(path) in (".jsonl", ".ndjson"):
        return True
    try:  # one object alone is likelier a configuration
        first, second = map(_record, [line for line in first_lines(path) if line.strip()][:2])
    except (ValueError, RecursionError):
        return False
    return first.keys() == second.keys()


def holds_data(path: Path) -> bool:
    return True


read = JsonLines
