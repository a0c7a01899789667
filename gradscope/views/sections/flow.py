"""Gradient flow: the size of the gradient at each weight or layer, in model order."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from gradscope.base.errors import listing
from gradscope.base.text import shape_text
from gradscope.store import Stored
from gradscope.store.result import missing_tensors
from gradscope.views.drawing import charts
from gradscope.views.drawing.blocks import Chart, Folded, Group, Section, Table, Text
from gradscope.views.drawing.spans import Span, number
from gradscope.views.reading.values import (
    MOST_LISTED,
    MOST_ROWS,
    Entry,
    entries,
    sampling,
    some_rows,
    spaced,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Where norms are taken from: the first group that a result has, with what its names are.
_SUBJECTS = {
    "norms": "weight",
    "aggregate": "weight",
    "history/norm": "weight",
    "intermediate": "layer",
    "input": "input",
}
_LEADS = {
    "aggregate": "The L2 norm of each gradient, in model order.",
    "history/norm": "The L2 norm of each gradient in the last record, in model order.",
}
_BY_EXAMPLE = (
    "The L2 norm for one example, in model order. A dot is the median, a bar spans the middle 90% "
    "of the examples, and its line ends at the largest."
)


@dataclass(frozen=True)
class Norms:
    entry: Entry
    spread: np.ndarray  # of the finite ones: the 5th, 50th, 95th and 100th percentile
    bad: int
    count: int


def flow(result: Stored) -> list[Norms]:
    group = next((group for group in _SUBJECTS if entries(result, group)), "norms")
    rows = [_measure(result, entry) for entry in entries(result, group)]
    if group == "history/norm" and np.isfinite(result["history/global_norm"][-1]):
        return [row for row in rows if not row.bad]  # those were frozen by then
    return rows


def _measure(result: Stored, entry: Entry) -> Norms:
    if entry["group"] == "aggregate":
        norms = np.array([entry["norm"]], float)
    elif entry["group"] == "history/norm":
        norms = np.asarray(result[entry["path"]][-1:], float)
    else:
        parts = [np.linalg.norm(block, axis=1) for block in some_rows(result[entry["path"]])]
        norms = np.concatenate(parts)
    finite = norms[np.isfinite(norms)]
    spread = np.percentile(finite, [5, 50, 95, 100]) if finite.size else np.full(4, np.nan)
    return Norms(entry, spread, norms.size - finite.size, norms.size)


def headline(result: Stored) -> Iterator[str]:
    rows = flow(result)
    if bad := [row.entry["name"] for row in rows if row.bad]:
        yield f"The gradient is not finite at {listing(bad, 3)}."
    sized = sorted((row.spread[1], row.entry["name"]) for row in rows if row.bad < row.count)
    ends = [f"{number(size)} at {name}" for size, name in dict.fromkeys(sized[:1] + sized[-1:])]
    if ends:
        what = "median gradient norm" if rows[0].count > 1 else "gradient's norm"
        yield f"The {what} {'runs from' if ends[1:] else 'is'} {' to '.join(ends)}."


def plot(result: Stored) -> list[Chart]:
    return [_chart(rows, 7.5)] if (rows := flow(result)) else []


def section(result: Stored, listed: bool = True) -> Iterator[Section]:
    if not (rows := flow(result)):
        return
    found, group = [row.entry for row in rows], rows[0].entry["group"]
    lead = _LEADS.get(group) or _BY_EXAMPLE + sampling(found)
    if any(row.bad for row in rows):
        lead += " Red marks what is not finite."
    if any(row.spread[1] == 0 for row in rows):
        lead += " Zero is drawn at the axis."
    cells = [_cells(row) for row in spaced(rows, MOST_LISTED)]
    headings = [_SUBJECTS[group], "shape", "norm" if group in _LEADS else "median", ""]
    summary = f"List {len(cells):,} of {len(rows):,}" if rows[MOST_LISTED:] else "List the norms"
    norms = Folded(summary, [Table.of(headings, cells)])
    chart = Group("scroll.wide", [_chart(rows, 10.4)])
    yield Section("Gradient flow", lead, [chart, *_remarks(result, found), *[norms] * listed])


def _chart(rows: list[Norms], width: float) -> Chart:
    names, spread = [row.entry["name"] for row in rows], np.array([row.spread for row in rows])
    bad, places = np.array([row.bad > 0 for row in rows]), np.arange(1.0, len(rows) + 1)
    if len(rows) <= MOST_ROWS:
        size = width, 0.75 + 0.25 * len(rows)
        return Chart(lambda axes: charts.spreads(axes, names, spread, bad), size)

    def draw(axes: "Axes") -> None:
        across = f"in model order, from {names[0]} to {names[-1]}"
        charts.dots(axes, places, spread[:, 1], across, "norm", counted=True)
        charts.alarms(axes, places[bad])

    return Chart(draw, (width, 2.8))


def _cells(row: Norms) -> list[str]:
    share = f" in {row.bad:,} of {row.count:,}" if row.count > 1 else ""
    return [
        Span(row.entry["name"], "code"),
        shape_text(row.entry.get("source_shape")),
        number(row.spread[1]) if row.bad < row.count else "",
        Span(f"not finite{share}", "red") if row.bad else "",
    ]


def _remarks(result: Stored, found: list[Entry]) -> Iterator[Text]:
    names: dict[str, list[str]] = {}
    for entry in found:
        if entry.get("note"):
            names.setdefault(entry["note"], []).append(entry["name"])
    for entry in missing_tensors(result):
        names.setdefault(f"no gradient: {entry['reason']}", []).append(entry["name"])
    for remark, concerned in names.items():
        yield Text(remark, Span(listing(concerned, most=6), "code"), "remark")
