"""The findings of `doctor`."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gradscope.base.errors import listing
from gradscope.base.text import counted, scored
from gradscope.views.drawing import charts
from gradscope.views.drawing.blocks import Block, Chart, Code, Folded, Group, Section, Text
from gradscope.views.drawing.spans import BARS, Span
from gradscope.views.reading import frames
from gradscope.views.reading.examples import Samples
from gradscope.views.reading.records import Record, card
from gradscope.views.reading.values import MOST_LISTED
from gradscope.views.sections import distributions, flow
from gradscope.views.view import View

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "cyan"}
_ROWS_SHOWN, _PICTURED_FINDINGS, _PICTURED_ROWS = 10, 8, 8


class Doctor(View):
    command, title = "doctor", "Diagnosis"

    @property
    def findings(self) -> list[Record]:
        return list(self.result.records["findings"])

    def headline(self) -> Iterator[str]:
        serious = [f for f in self.findings if f["severity"] != "note" and not f.get("cause")]
        if serious:
            named = (f"{finding['code']} in {finding['where']}" for finding in serious)
            yield f"{counted(len(serious), 'problem')}: {listing(named, 4)}."
        else:
            yield "No problems found."
        if repair := next(filter(None, (f.get("repair") for f in serious)), None):
            yield f"The repair: {repair['change']}. {_effect(repair)}"

    def table(self, width: int, full: bool) -> Iterator[Block]:
        yield from boxes(self, full)
        severities = [finding["severity"] for finding in self.findings if not finding.get("cause")]
        counts = ", ".join(counted(severities.count(s), s) for s in _STYLES if s in severities)
        if set(severities) <= {"note"}:
            yield Text(Span(f"No problems found{f' ({counts})' if counts else ''}.", "bold green"))
        else:
            yield Text(Span(f"Found {counts}.", "bold"))

    def sections(self) -> Iterator[Block]:
        found = self.pictured()
        yield Section("Findings", "" if found else "Nothing was found.", found)
        yield from flow.section(self.result, listed=False)
        yield from distributions.of_examples(self.result)

    def pictured(self) -> list[Group]:
        """The findings for a report, with their rows and curves drawn."""
        samples, pictured = Samples(self.result), self.findings[:_PICTURED_FINDINGS]

        def cards(finding: Record) -> Block:
            rows = self.pictured_rows(finding)[:MOST_LISTED] if finding in pictured else []
            kept = [row for row in rows if row["row"] in samples.rows][:_PICTURED_ROWS]
            return Group("cards", [card(self.result, samples, row, small=True) for row in kept])

        return list(boxes(self, False, cards))

    def pictured_rows(self, finding: Record) -> list[Record]:
        return [{"row": row} for row in finding["examples"]]

    def rows_line(self, finding: Record, full: bool) -> str:
        shown = finding["examples"][: None if full else _ROWS_SHOWN]
        others = finding.get("example_count", len(finding["examples"])) - len(shown)
        if names := finding.get("example_names"):
            shown = [f"{row} ({name})" for row, name in zip(shown, names, strict=False)]
        return ", ".join(map(str, shown)) + (f" and {others:,} more" if others else "")

    def frame(self) -> Iterator[frames.Frame]:
        keys = "severity code where message advice example_count examples example_names"
        yield frames.of_records(self.findings, keys.split())


def title_of(finding: Record) -> list[str]:
    label = Span(f"{finding['severity']}: {finding['code']}", _STYLES.get(finding["severity"], ""))
    return [label, " in ", Span(finding["where"], "bold")]


def boxes(
    view: Doctor, full: bool, cards: Callable[[Record], Block] | None = None
) -> Iterator[Group]:
    """Findings that share a repair show it once. Only a page has `cards`."""
    causes = [finding for finding in view.findings if not finding.get("cause")]
    symptoms = [finding for finding in view.findings if finding.get("cause")]
    for number, finding in enumerate(causes):
        parts, repair = _parts(view, finding, full), finding.get("repair")
        if not repair:
            parts.append(Text(finding["advice"], Span("Try: ", "bold")))
        elif any(repair == earlier.get("repair") for earlier in causes[:number]):
            parts.append(Text("A part of the one above.", Span("Repair:", "bold green")))
        else:
            parts += _repair(repair, drawn=bool(cards))
        parts += [cards(finding)] if cards else []
        if own := [s for s in symptoms if s["cause"] == finding["code"] and repair]:
            symptoms = [s for s in symptoms if s not in own]
            parts.append(_symptoms(view, own, full, cards))
        yield _box(finding, parts)


def _symptoms(
    view: Doctor, found: list[Record], full: bool, cards: Callable[[Record], Block] | None
) -> Block:
    if cards:
        inner = [_box(f, [*_parts(view, f, full), cards(f)]) for f in found]
        return Folded(f"{counted(len(found), 'symptom')} that the repair ends", inner)
    lines = (f"{f['code']} in {f['where']}" + (f": {f['message']}" if full else "") for f in found)
    return Text("\n".join(lines), Span("It ends:", "bold"))


def _box(finding: Record, parts: list[Block]) -> Group:
    severity = finding["severity"] if finding["severity"] in _STYLES else "note"
    return Group(f"box.{severity}", parts, title_of(finding))


def _parts(view: Doctor, finding: Record, full: bool) -> list[Block]:
    rows = view.rows_line(finding, full)
    return [Text(finding["message"]), *([Text(rows, Span("Rows:", "bold"))] if rows else [])]


def _repair(repair: Record, drawn: bool) -> list[Block]:
    parts: list[Block] = [
        Text(
            f"{repair['change'][0].upper()}{repair['change'][1:]}.", Span("Repair:", "bold green")
        ),
        Code(repair["code"]),
    ]
    curve, measure = repair["curve"], repair["measure"]
    series = {name: np.array(curve[name], float) for name in ("before", "after")}
    if len(curve["steps"]) < 2:
        return [*parts, Text(_effect(repair))]
    if drawn:
        draw = partial(charts.curves, steps=np.array(curve["steps"]), series=series, up=measure)
        return [*parts, Group("grid", [Chart(draw, (4.9, 2.3), caption=_effect(repair))])]
    finite = np.concatenate([values[np.isfinite(values)] for values in series.values()])
    low, high = (finite.min(), finite.max()) if measure == "loss" else (0, 1)
    for name, values in series.items():
        levels = (values - low) / (high - low or 1) * (len(BARS) - 1)
        bars = "".join(BARS[round(level)] if np.isfinite(level) else "!" for level in levels)
        text = f"{bars}  {scored(measure, repair[name])} after {repair['steps']:,} steps"
        parts.append(Text(text, Span(f"{name.capitalize() + ':':7}", "bold")))
    return parts


def _effect(repair: Record) -> str:
    before, after = (scored(repair["measure"], repair[name]) for name in ("before", "after"))
    when = f"After {repair['steps']:,} steps, the" if repair["steps"] else "The"
    return f"{when} model has {before} as it is, and {after} with the repair."
