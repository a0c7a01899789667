"""The table of `gradscope shapes`."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from gradscope.base.errors import size_text
from gradscope.base.messages import Message
from gradscope.base.text import counted, labelled, plain, shape_text, table
from gradscope.store import Stored

_KINDS = {
    "dense": Text("dense"),
    "indexed_slices": Text("IndexedSlices", "cyan"),
    "none": Text("None", "yellow"),
}


def shapes_table(result: Stored, width: int, full: bool) -> Iterator[RenderableType]:
    entries = result.records["shapes"]
    explanations = [_explanation(entry) for entry in entries]
    marks = {text: f"[{i}]" for i, text in enumerate(dict.fromkeys(filter(None, explanations)), 1)}
    yield table(
        {
            "weight": [entry["name"] for entry in entries],
            "shape": [shape_text(entry["shape"]) for entry in entries],
            "gradient": [_KINDS[entry["kind"]] for entry in entries],
            "values": [shape_text(entry.get("values_shape")) for entry in entries],
            "rows touched": [_touched(entry) for entry in entries],
            "note": [marks.get(text, "") for text in explanations],
        },
        width,
    )
    yield Text()
    for text, mark in marks.items():
        yield labelled(mark, text, "cyan")
    if marks:
        yield Text()
    if sizes := result.records.get("sizes"):
        yield plain(
            Message(
                "Per-example gradients of {} would take {}, or {} with {--store norms}.",
                counted(sizes["rows"], "example"),
                size_text(sizes["full_bytes"]),
                size_text(sizes["norms_bytes"]),
            )
        )


def _touched(entry: dict[str, Any]) -> str:
    unique = entry.get("unique_rows")
    return "" if unique is None else f"{unique} of {entry['shape'][0]}"


def _explanation(entry: dict[str, Any]) -> str:
    sentences = entry.get("explanation") or entry.get("reason") or ""
    return sentences if isinstance(sentences, str) else "\n".join(sentences)
