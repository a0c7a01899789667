"""Gradient flow: the size of the gradient at each weight or layer, in model order."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradscope.display.report.charts import Chart
from gradscope.display.report.markup import Html, digits, folded, section, table, tag
from gradscope.display.report.scales import Scale
from gradscope.display.report.values import Entry, entries, sampling, some_rows, spaced
from gradscope.display.summary import MOST_ROWS
from gradscope.display.text import shape_text
from gradscope.errors import listing
from gradscope.store import Result
from gradscope.store.result import missing_tensors

_MOST_LISTED = 1000
# Where norms are taken from: the first group that a result has, with what its names are.
_GROUPS = {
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


def flow(result: Result) -> Iterator[Html]:
    group = next((group for group in _GROUPS if entries(result, group)), None)
    if group is None:
        return
    subject, found = _GROUPS[group], entries(result, group)
    rows = [_measure(result, entry) for entry in found]
    if group == "history/norm" and np.isfinite(result["history/global_norm"][-1]):
        rows = [row for row in rows if not row.bad]  # those were frozen by then
    scale = Scale.logarithmic("norm", [row.spread for row in rows])
    listed = spaced(rows, _MOST_LISTED)
    headings = [subject, "shape", _axis(scale), "norm" if group in _LEADS else "median"]
    body: Any = table(headings, (_cells(row, scale) for row in listed), "flow")
    if len(rows) > MOST_ROWS:
        summary = f"List {len(listed):,} of the {len(rows):,} {subject}s"
        body = _overview(rows, scale, subject), folded(summary, body)
    lead = _LEADS.get(group) or _BY_EXAMPLE + sampling(found)
    yield section("Gradient flow", lead, body, _remarks(result, found))


def _measure(result: Result, entry: Entry) -> Norms:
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


def _axis(scale: Scale) -> Html:
    ticks = (tag("text", text, x=f"{share:.1%}", y=30) for share, text in scale.ticks())
    return tag("svg", tag("text.label", scale.label, x="50%", y=12), ticks, height=34)


def _cells(row: Norms, scale: Scale) -> list[Any]:
    low, median, high, most = (f"{share:.1%}" for share in scale.at(row.spread))
    places = (f"{share:.1%}" for share, _ in scale.ticks())
    marks = [tag("line.grid", x1=x, x2=x, y1=0, y2="100%") for x in places]
    if row.spread[-1] > 0:
        start = low if row.count > 1 else 0
        marks += [
            tag("line.reach", x1=start, x2=most, y1="50%", y2="50%"),
            tag("line.span", x1=start, x2=high, y1="50%", y2="50%"),
            tag("circle", cx=median, cy="50%", r=4.5),
        ]
    value: Any = digits(row.spread[1]) if row.bad < row.count else None
    if row.bad:
        share = f" in {row.bad:,} of {row.count:,}" * (row.count > 1)
        value = tag("span.bad", f"not finite{share}"), value and f" · {value}"
    shape = shape_text(row.entry.get("source_shape"))
    return [tag("code", row.entry["name"]), shape, tag("svg", marks, height=26), value]


def _overview(rows: list[Norms], scale: Scale, subject: str) -> Html:
    x = np.arange(1.0, len(rows) + 1)
    chart = Chart(Scale.linear(f"{subject}, in model order", x, whole=True), scale, width=980)
    bad = np.array([row.bad > 0 for row in rows])
    middle = np.array([row.spread[1] for row in rows])
    caption = (
        f"From {rows[0].entry['name']} to {rows[-1].entry['name']}. Zero is drawn at the foot."
    )
    if bad.any():
        caption += " Red marks show where a gradient is not finite."
    drawn = chart.draw(chart.dots(x, middle, "points"), chart.alarms(x[bad]))
    return tag("figure.wide", drawn, tag("figcaption", caption))


def _remarks(result: Result, found: list[Entry]) -> Iterator[Html]:
    names: dict[str, list[str]] = {}
    for entry in found:
        if entry.get("note"):
            names.setdefault(entry["note"], []).append(entry["name"])
    for entry in missing_tensors(result):
        names.setdefault(f"no gradient: {entry['reason']}", []).append(entry["name"])
    for remark, concerned in names.items():
        yield tag("p.remark", tag("code", listing(concerned, most=6)), " ", remark)
