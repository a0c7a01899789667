"""What a result holds, and how its names and attributes are spelled in HDF5."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import numpy as np

from gradscope.base.messages import Message

FORMAT = "gradscope"
FORMAT_VERSION = 1
RECORDS = "records"
# Lists which of an object's attributes hold JSON, so that no user's text is parsed by mistake.
_JSON_NAMES = "json_attributes"

Key = tuple[str, ...]

# Written as rows, like every other tensor, but stored with a column for each example.
BY_COLUMN: frozenset[Key] = frozenset({("influence", "scores")})

# The groups that hold the user's own inputs, and what a result says if it has any.
SAMPLES = ("samples", "query_samples", "words")
HOLDS_SAMPLES = Message(
    "This result holds some rows of the data. To leave them out, use {--no-samples}."
)

_UNSAFE_IN_NAME = re.compile("[%/\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_UNSAFE_IN_TEXT = re.compile("[\x00\ud800-\udfff]")


@dataclass
class About:
    """Everything in a result that is not an array."""

    attrs: dict[str, Any] = field(default_factory=dict)
    described: dict[Key, dict[str, Any]] = field(default_factory=dict)
    missing: dict[Key, dict[str, Any]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    records: dict[str, Any] = field(default_factory=dict)


def to_path(key: Key) -> str:
    """The HDF5 path of a key. Each part stays one level, whatever it holds."""
    return "/".join(map(_escape, key))


def to_key(path: str) -> Key:
    return tuple(
        "" if part == "%" else unquote(part, errors="surrogatepass") for part in path.split("/")
    )


def _escape(part: str) -> str:
    def percent(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))

    return {"": "%", ".": "%2E"}.get(part) or _UNSAFE_IN_NAME.sub(percent, part)


def plain(value: Any) -> Any:
    """A copy made of JSON's types alone, so that a result reads the same in memory and on disk."""
    return json.loads(json.dumps(value, default=_simplify))


def _simplify(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def storable(values: Any) -> np.ndarray:
    """An array of a type that every HDF5 reader knows. Text becomes an object array of str."""
    array = np.asarray(values)
    if array.dtype.kind in "USOT":
        return np.array([_text(item) for item in array.flat], dtype=object).reshape(array.shape)
    if array.dtype.kind == "V" or array.dtype == np.float16:  # bfloat16 is of kind V
        return array.astype(np.float32)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _text(item: Any) -> str:
    text = item.decode(errors="replace") if isinstance(item, bytes) else str(item)
    return _UNSAFE_IN_TEXT.sub("\ufffd", text)


def write_attrs(node: Any, attrs: dict[str, Any]) -> None:
    as_json = []
    for name, value in attrs.items():
        if name == "source_shape" and isinstance(value, list) and all(map(_is_int64, value)):
            value = np.array(value, dtype=np.int64)
        elif not _is_scalar(value):
            value = json.dumps(value)
            as_json.append(name)
        node.attrs[name] = value
    if as_json:
        node.attrs[_JSON_NAMES] = json.dumps(as_json)


def read_attrs(node: Any) -> dict[str, Any]:
    attrs = plain(dict(node.attrs))
    for name in json.loads(attrs.pop(_JSON_NAMES, "[]")):
        attrs[name] = json.loads(attrs[name])
    return attrs


def _is_int64(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < 2**63


def _is_scalar(value: Any) -> bool:
    if isinstance(value, str):
        return not _UNSAFE_IN_TEXT.search(value)
    return isinstance(value, float) or _is_int64(value)
