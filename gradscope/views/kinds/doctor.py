"""The findings of `doctor`."""

from collections.abc import Iterator

from gradscope.base.errors import listing
from gradscope.base.text import counted
from gradscope.views.drawing.blocks import Block, Group, Section, Text
from gradscope.views.drawing.spans import Span
from gradscope.views.reading import frames
from gradscope.views.reading.examples import Samples
from gradscope.views.reading.records import Record, card
from gradscope.views.reading.values import MOST_LISTED
from gradscope.views.view import View

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "cyan"}
_ROWS_SHOWN, _PICTURED_FINDINGS, _PICTURED_ROWS = 10, 8, 8


class Doctor(View):
    command, title = "doctor", "Diagnosis"

    def headline(self) -> Iterator[str]:
        found = self.result.records["findings"]
        if serious := [f"{f['code']} in {f['where']}" for f in found if f["severity"] != "note"]:
            yield f"{counted(len(serious), 'problem')}: {listing(serious, 4)}."
        else:
            yield "No problems found."

    def table(self, width: int, full: bool) -> Iterator[Block]:
        found = self.result.records["findings"]
        yield from (_box(finding, full) for finding in found)
        severities = [finding["severity"] for finding in found]
        counts = ", ".join(counted(severities.count(s), s) for s in _STYLES if s in severities)
        if set(severities) <= {"note"}:
            yield Text(Span(f"No problems found{f' ({counts})' if counts else ''}.", "bold green"))
        else:
            yield Text(Span(f"Found {counts}.", "bold"))

    def sections(self) -> Iterator[Block]:
        samples, boxes = Samples(self.result), []
        for place, finding in enumerate(self.result.records["findings"]):
            rows = finding["examples"][:MOST_LISTED] if place < _PICTURED_FINDINGS else []
            kept = [row for row in rows if row in samples.rows][:_PICTURED_ROWS]
            cards = [card(self.result, samples, {"row": row}, small=True) for row in kept]
            boxes.append(_box(finding, False, Group("cards", cards)))
        yield Section("Findings", "" if boxes else "Nothing was found.", boxes)
        yield from super().sections()

    def frame(self) -> Iterator[frames.Frame]:
        keys = "severity code where message advice example_count examples example_names"
        yield frames.of_records(self.result.records["findings"], keys.split())


def title_of(finding: Record) -> list[str]:
    label = Span(f"{finding['severity']}: {finding['code']}", _STYLES.get(finding["severity"], ""))
    return [label, " in ", Span(finding["where"], "bold")]


def _box(finding: Record, full: bool, *more: Block) -> Group:
    parts = [Text(finding["message"])]
    if shown := finding["examples"][: None if full else _ROWS_SHOWN]:
        others = finding.get("example_count", len(finding["examples"])) - len(shown)
        if names := finding.get("example_names"):
            shown = [f"{row} ({name})" for row, name in zip(shown, names, strict=False)]
        rows = ", ".join(map(str, shown)) + (f" and {others:,} more" if others else "")
        parts.append(Text(rows, Span("Rows:", "bold")))
    parts.append(Text(finding["advice"], Span("Try: ", "bold")))
    severity = finding["severity"] if finding["severity"] in _STYLES else "note"
    return Group(f"box.{severity}", [*parts, *more], title_of(finding))
