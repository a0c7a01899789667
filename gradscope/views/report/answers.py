"""What `doctor`, `rank`, `influence` and `shapes` found."""

from collections.abc import Iterator
from typing import Any

from gradscope.base.text import shape_text
from gradscope.store import Stored
from gradscope.views import charts, groups, plots
from gradscope.views.curvature import stability, traces
from gradscope.views.examples import Samples
from gradscope.views.findings import rows_text
from gradscope.views.markup import Html, digits, figure, folded, section, table, tag
from gradscope.views.report.cards import LARGE, SMALL, card
from gradscope.views.scores import influence_meaning, objective_name, row_title, value_text

Record = dict[str, Any]

_SEVERITIES = ("error", "warning", "note")
_MOST_FINDINGS = 200
_PICTURED_FINDINGS = 8
_MOST_CARDS = 24
_MOST_LISTED = 1000
_MOST_QUERIES = 6
_EACH_SIDE = 5


def findings(result: Stored) -> Iterator[Html]:
    if (found := result.records.get("findings")) is None:
        return
    samples, boxes = Samples(result), []
    for number, finding in enumerate(found[:_MOST_FINDINGS]):
        rows, where = finding.get("examples") or [], finding.get("where")
        kept = [row for row in rows[:_MOST_LISTED] if row in samples.rows]
        cards = [
            card(result, samples, {"row": row}, SMALL)
            for row in kept[: 8 * (number < _PICTURED_FINDINGS)]
        ]
        severity = finding["severity"] if finding["severity"] in _SEVERITIES else "note"
        title = tag("span.badge", severity), " ", finding["code"], " ", where and tag("code", where)
        boxes.append(
            tag(
                f"div.box.{severity}",
                tag("h4", title),
                tag("p", finding["message"]),
                tag("p", tag("b", "Try: "), finding["advice"]) if finding.get("advice") else None,
                tag("p.lead", f"Rows: {rows_text(finding, full=False)}") if rows else None,
                tag("div.cards.tight", cards) if cards else None,
            )
        )
    lead = _cut(len(boxes), len(found), "findings") if found else "Nothing was found."
    yield section("Findings", lead, boxes)


def top_examples(result: Stored) -> Iterator[Html]:
    if not (top := result.records.get("top")):
        return
    by, samples = result.attrs.get("options", {}).get("by", "score"), Samples(result)
    cards = [
        card(result, samples, r, LARGE, *[f"{by} {digits(r['score'])}"] * (by != "loss"))
        for r in top[:_MOST_CARDS]
    ]
    rows = [
        [row_title(r), digits(r["score"]), digits(r["loss"])]
        + [value_text(r[name]) for name in ("label", "prediction")]
        for r in top[:_MOST_LISTED]
    ]
    listed = table(["example", by, objective_name(result), "label", "prediction"], rows)
    yield section(
        "Top examples",
        f"By {by}, highest first. Wrong labels and unusual inputs tend to gather here.",
        tag("div.cards", cards),
        folded(f"List the top {len(rows):,}", listed) if len(top) > len(cards) else None,
    )


def influences(result: Stored) -> Iterator[Html]:
    if not (queries := result.records.get("queries")):
        return
    samples, asked = Samples(result), Samples(result, "query_samples")

    def side(title: str, records: list[Record]) -> Html:
        cards = [
            card(result, samples, r, SMALL, f"score {digits(r['score'])}")
            for r in records[:_EACH_SIDE]
        ]
        return tag("div", tag("h4", title), tag("div.cards.tight", cards or tag("p.lead", "none")))

    boxes = [
        tag(
            "div.query",
            tag("div", tag("h4", "query"), card(result, asked, q, LARGE)),
            tag("div.sides", side("helps", q["helps"]), side("hurts", q["hurts"])),
        )
        for q in queries[:_MOST_QUERIES]
    ]
    lead = f"{influence_meaning(result)} "
    yield section("Influence", lead + _cut(len(boxes), len(queries), "queries"), boxes)


def curvature(result: Stored) -> Iterator[Html]:
    if result.attrs.get("command") == "curvature":
        figures = []
        for title, draw in (
            ("Largest eigenvalues", plots.draw_eigenvalues),
            ("Each weight's trace", plots.draw_traces),
        ):
            draw(axes := charts.panel(5.1, plots.curvature_height(result)), result)
            figures.append(figure(title, charts.svg(axes)))
        errors = [
            [e["name"], digits(e["trace"]), digits(e["standard_error"])] for e in traces(result)
        ]
        listed = folded(
            "List the traces", table(["weight", "trace", "standard error"], errors[:_MOST_LISTED])
        )
        yield section("Eigenvalues and traces", stability(result), tag("div.grid", figures), listed)


def comparison(result: Stored) -> Iterator[Html]:
    if "groups/cosine" in result:
        figures = []
        for title, draw in (
            ("Between mean gradients", plots.draw_cosines),
            ("The lowest pair, by weight", plots.draw_conflict),
        ):
            draw(axes := charts.panel(5.1, 4.6), result)
            figures.append(figure(title, charts.svg(axes)))
        yield section("Cosines", groups.meaning(result), tag("div.grid", figures))


def shapes(result: Stored) -> Iterator[Html]:
    if not (found := result.records.get("shapes")):
        return
    rows = [
        [
            tag("code", entry["name"]),
            shape_text(entry["shape"]),
            entry["kind"].replace("indexed_slices", "IndexedSlices"),
            entry.get("reason") or " ".join(entry.get("explanation", [])),
        ]
        for entry in found[:_MOST_LISTED]
    ]
    listed = table(["weight", "shape", "gradient", "why"], rows, "prose")
    yield section("Shapes", _cut(len(rows), len(found), "weights"), listed)


def _cut(shown: int, total: int, what: str) -> str:
    return f"{shown:,} of {total:,} {what} are shown: `gradscope show` lists all." * (shown < total)
