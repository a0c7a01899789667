"""The table of a result's gradients."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from gradscope.base.errors import listing, size_text
from gradscope.base.text import counted, labelled, number, plain, shape_text, table
from gradscope.store import Stored
from gradscope.store.result import main_tensors, missing_tensors
from gradscope.views.tuning import tuning_lines

Entry = dict[str, Any]

MOST_ROWS = 40
_SUBJECTS = {"intermediate": ("layer", "output"), "input": ("input", "shape")}


def gradient_table(result: Stored, width: int, full: bool) -> Iterator[RenderableType]:
    entries = main_tensors(result) + missing_tensors(result)
    if not entries:
        return
    entries.sort(key=lambda entry: entry.get("weight_index", math.inf))
    subject, source = _SUBJECTS.get(result.attrs.get("command", ""), ("weight", "shape"))
    stored = "norms" if any(entry.get("group") == "norms" for entry in entries) else "gradient"
    remarks = dict.fromkeys(remark for entry in entries for remark in _remarks(entry))
    marks = {remark: f"[{i}]" for i, remark in enumerate(remarks, 1)}
    shown = set(range(len(entries))) if full else _worth_showing(entries)

    rows: list[list[str | Text]] = []
    for i, entry in enumerate(entries):
        if i in shown:
            rows.append([*_cells(entry), "".join(marks[remark] for remark in _remarks(entry))])
        elif i - 1 in shown:
            hidden = min(j for j in shown if j > i) - i
            rows.append([Text(f"… {hidden} more", "dim"), *[""] * 7])
    headings = [subject, source, stored, "norm", "SNR", "size", "method", "note"]
    columns = dict(zip(headings, zip(*rows, strict=True), strict=True))
    yield table({**columns}, width, right=("norm", "SNR", "size"))

    if marks or len(shown) < len(entries):
        yield Text()
    for remark, mark in marks.items():
        concerned = [i for i, entry in enumerate(entries) if remark in _remarks(entry)]
        if shown.issuperset(concerned):
            yield labelled(mark, remark, "cyan")
        elif shown.intersection(concerned):
            yield labelled(mark, f"{remark} ({counted(len(concerned), subject)})", "cyan")
        else:
            names = listing((entries[i]["name"] for i in concerned), most=3)
            yield labelled(mark, f"{names}: {remark}", "cyan")
    if len(shown) < len(entries):
        methods = Counter(_method(entry) for entry in entries if "method" in entry)
        ways = ", ".join(f"{count} by {method}" for method, count in methods.items())
        yield plain(
            f"{len(shown)} of {counted(len(entries), subject)} shown{ways and f' ({ways})'}: "
            "the first, the last and those that stand out. 'gradscope show' lists all."
        )
    for line in tuning_lines(result):
        yield from (Text(), Text(line))


def _cells(entry: Entry) -> list[str | Text]:
    source = shape_text(entry.get("source_shape"))
    if "reason" in entry:
        return [plain(entry["name"], "dim"), source, Text("none", "yellow"), "", "", "", ""]
    return [
        entry["name"],
        source,
        shape_text(entry["shape"]),
        number(entry.get("norm")),
        number(entry.get("snr")),
        size_text(entry["bytes"]),
        _method(entry),
    ]


def _method(entry: Entry) -> str:
    """The method without its detail: "rule" for "rule: Dense"."""
    return entry.get("method", "").partition(":")[0]


def _remarks(entry: Entry) -> list[str]:
    remarks = [f"No gradient: {entry['reason']}"] if "reason" in entry else []
    if entry.get("group") == "compact":
        remarks.append("Stored in a smaller, lossless form; gradscope.open reads it back dense.")
    return remarks + ([entry["note"]] if entry.get("note") else [])


def _worth_showing(entries: list[Entry]) -> set[int]:
    """Both ends of a long table, the extreme norms, and a few rows of each unusual kind."""
    count = len(entries)
    if count <= MOST_ROWS:
        return set(range(count))
    norms = {i: entry["norm"] for i, entry in enumerate(entries) if "norm" in entry}
    finite = sorted((i for i in norms if math.isfinite(norms[i])), key=norms.__getitem__)
    non_finite = [i for i in norms if not math.isfinite(norms[i])]
    first_of_kind: dict[tuple[str, ...], int] = {}
    for i, entry in enumerate(entries):
        first_of_kind.setdefault((_method(entry), *_remarks(entry)), i)
    ends = [*range(8), *range(count - 8, count)]
    unusual = [*non_finite[:2], *non_finite[-2:], *list(first_of_kind.values())[:6]]
    return {*ends, *finite[:2], *finite[-2:], *unusual}
