"""The section on gradient flow."""

from collections.abc import Iterator

from gradscope.base.errors import listing
from gradscope.base.text import shape_text
from gradscope.store import Stored
from gradscope.store.result import missing_tensors
from gradscope.views import charts, flow, plots
from gradscope.views.markup import Html, digits, folded, section, table, tag
from gradscope.views.values import Entry, sampling, spaced

_MOST_LISTED = 1000
_LEADS = {
    "aggregate": "The L2 norm of each gradient, in model order.",
    "history/norm": "The L2 norm of each gradient in the last record, in model order.",
}
_BY_EXAMPLE = (
    "The L2 norm for one example, in model order. A dot is the median, a bar spans the middle 90% "
    "of the examples, and its line ends at the largest."
)


def gradient_flow(result: Stored) -> Iterator[Html]:
    if not (rows := flow.flow(result)):
        return
    found, group = [row.entry for row in rows], rows[0].entry["group"]
    subject, listed = flow.SUBJECTS[group], spaced(rows, _MOST_LISTED)
    plots.draw_flow(axes := charts.panel(10.4, plots.flow_height(rows)), rows)
    headings = [subject, "shape", "norm" if group in _LEADS else "median", ""]
    figures = folded(
        f"List {len(listed):,} of {len(rows):,}" if len(listed) < len(rows) else "List the norms",
        table(headings, map(_cells, listed), "flow"),
    )
    lead = _LEADS.get(group) or _BY_EXAMPLE + sampling(found)
    lead += " Red marks what is not finite." * any(row.bad for row in rows)
    lead += " Zero is drawn at the axis." * any(row.spread[1] == 0 for row in rows)
    chart = tag("div.scroll", tag("figure.wide", charts.svg(axes)))
    yield section("Gradient flow", lead, chart, _remarks(result, found), figures)


def _cells(row: flow.Norms) -> list[object]:
    share = f" in {row.bad:,} of {row.count:,}" * (row.count > 1)
    return [
        tag("code", row.entry["name"]),
        shape_text(row.entry.get("source_shape")),
        digits(row.spread[1]) if row.bad < row.count else None,
        tag("span.bad", f"not finite{share}") if row.bad else None,
    ]


def _remarks(result: Stored, found: list[Entry]) -> Iterator[Html]:
    names: dict[str, list[str]] = {}
    for entry in found:
        if entry.get("note"):
            names.setdefault(entry["note"], []).append(entry["name"])
    for entry in missing_tensors(result):
        names.setdefault(f"no gradient: {entry['reason'].partition('; use --')[0]}", []).append(
            entry["name"]
        )
    for remark, concerned in names.items():
        yield tag("p.remark", tag("code", listing(concerned, most=6)), " ", remark)
