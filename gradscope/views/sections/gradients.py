"""The table of a result's gradients."""

import math
from collections import Counter
from collections.abc import Iterator

from gradscope.base.errors import listing, size_text
from gradscope.base.text import counted, shape_text
from gradscope.store import Stored
from gradscope.store.result import main_tensors, missing_tensors
from gradscope.views.drawing.blocks import Block, Table, Text
from gradscope.views.drawing.spans import Span, number
from gradscope.views.reading.values import MOST_ROWS, Entry


def table(
    result: Stored, full: bool, subject: str = "weight", source: str = "shape"
) -> Iterator[Block]:
    entries = main_tensors(result) + missing_tensors(result)
    if not entries:
        return
    entries.sort(key=lambda entry: entry.get("weight_index", math.inf))
    stored = "norms" if any(entry.get("group") == "norms" for entry in entries) else "gradient"
    remarks = dict.fromkeys(remark for entry in entries for remark in _remarks(entry))
    marks = {remark: f"[{i}]" for i, remark in enumerate(remarks, 1)}
    shown = set(range(len(entries))) if full else _worth_showing(entries)

    rows: list[list[str]] = []
    for i, entry in enumerate(entries):
        if i in shown:
            rows.append([*_cells(entry), "".join(marks[remark] for remark in _remarks(entry))])
        elif i - 1 in shown:
            hidden = min(j for j in shown if j > i) - i
            rows.append([Span(f"… {hidden} more", "dim"), *[""] * 7])
    headings = [subject, source, stored, "norm", "SNR", "size", "method", "note"]
    yield Table.of(headings, rows, right=("norm", "SNR", "size"))

    if marks or len(shown) < len(entries):
        yield Text()
    for remark, mark in marks.items():
        concerned = [i for i, entry in enumerate(entries) if remark in _remarks(entry)]
        if shown.issuperset(concerned):
            yield Text(remark, Span(mark, "cyan"))
        elif shown.intersection(concerned):
            yield Text(f"{remark} ({counted(len(concerned), subject)})", Span(mark, "cyan"))
        else:
            names = listing((entries[i]["name"] for i in concerned), most=3)
            yield Text(f"{names}: {remark}", Span(mark, "cyan"))
    if len(shown) < len(entries):
        methods = Counter(_method(entry) for entry in entries if "method" in entry)
        ways = ", ".join(f"{count} by {method}" for method, count in methods.items())
        yield Text(
            f"{len(shown)} of {counted(len(entries), subject)} shown{ways and f' ({ways})'}: "
            "the first, the last and those that stand out. 'gradscope show' lists all."
        )
    for line in tuning(result):
        yield from (Text(), Text(line))


def remarks(result: Stored) -> Iterator[Text]:
    """In place of the table: the gradients that are absent, zero or not finite."""
    for entry in main_tensors(result) + missing_tensors(result):
        is_odd = "reason" in entry or not 0 < entry.get("norm", 1) < math.inf
        if is_odd and entry.get("layout") != "mask":
            yield from (
                Text(remark, Span(f"{entry['name']}:", "cyan")) for remark in _remarks(entry)
            )


def _cells(entry: Entry) -> list[str]:
    source = shape_text(entry.get("source_shape"))
    if "reason" in entry:
        return [Span(entry["name"], "dim"), source, Span("none", "yellow"), "", "", "", ""]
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


def tuning(result: Stored) -> Iterator[str]:
    """What a result says about clipping and the batch size."""
    if clipped := result.records.get("clipped"):
        yield (
            f"{clipped['share']:.1%} of the examples were clipped to a norm of {clipped['norm']:g}."
        )
    if found := result.records.get("norm_percentiles"):
        listed = ", ".join(f"{percent}% {number(norm)}" for percent, norm in found.items())
        yield f"Percentiles of the examples' norms: {listed}."
    if not math.isnan(scale := result.attrs.get("noise_scale", math.nan)):
        yield _noise(scale, len(result["examples/index"]))


def _noise(scale: float, rows: int) -> str:
    if scale >= rows:
        size = "" if math.isinf(scale) else f" (roughly {scale:,.0f})"
        return (
            f"The gradient noise scale{size} is too large to measure on {rows:,} rows, so it "
            "suggests a batch size above that. At a minimum it has no bound."
        )
    return (
        f"The gradient noise scale is {number(scale)}, which suggests a batch size of about "
        f"{2 ** max(0, round(math.log2(scale or 1))):,}: in larger batches, more rows gain little."
    )
