"""The examples that help and hurt each query."""

from collections.abc import Iterator
from itertools import zip_longest

from gradscope.views.drawing import charts
from gradscope.views.drawing.blocks import Block, Chart, Group, Section, Table, Text
from gradscope.views.drawing.spans import Span, number
from gradscope.views.reading import frames
from gradscope.views.reading.examples import Samples
from gradscope.views.reading.records import (
    THROUGH_CURVATURE,
    Record,
    caption,
    card,
    row_title,
    value_text,
)
from gradscope.views.view import View

_PLAIN = "A small step on a row that helps lowers the query's loss; one that hurts raises it."
_SIDES = ("helps", "hurts")
_MOST_PRINTED, _MOST_DRAWN, _CARDS_A_SIDE, _BARS_A_SIDE, _EXCERPT = 8, 6, 5, 8, 80


class Influence(View):
    command, title = "influence", "Influence"

    @property
    def queries(self) -> list[Record]:
        return list(self.result.records.get("queries", []))

    def headline(self) -> Iterator[str]:
        split, own = (self.result.attrs.get(name) for name in ("split", "query_split"))
        for query in self.queries[:2]:
            sides = [f"{row_title(query[s][0], split)} {s} most" for s in _SIDES if query[s]]
            said = " and ".join(sides) or "nothing helps or hurts"
            yield f"For the query {row_title(query, own)}, {said}."

    def table(self, width: int, full: bool) -> Iterator[Block]:
        shown = self.queries[: None if full else _MOST_PRINTED]
        samples, asked = Samples(self.result), Samples(self.result, "query_samples")
        for query in shown:
            yield Text(Span(f"Query row {caption(self.result, query)}", "bold"))
            if text := asked.excerpt(query["row"], 3 * _EXCERPT):
                yield Text(text)
            if text and (query["helps"] or query["hurts"]):
                yield _with_texts(query, samples)
            elif pairs := list(zip_longest(query["helps"], query["hurts"])):
                helps, hurts = zip(*pairs, strict=True)
                # A space keeps the two sides' headings distinct.
                columns = _side("helps", helps, "") | _side("   hurts", hurts, " ")
                yield Table(columns, [h for h in columns if h.strip() not in ("label", "name")])
            else:
                yield Text("No example helps or hurts it: its scores are all zero or not finite.")
            yield Text()
        if len(shown) < (total := len(self.queries)):
            yield Text(f"{len(shown)} of {total:,} queries shown: 'gradscope show' lists all.")
        yield Text(self._meaning())

    def sections(self) -> Iterator[Block]:
        result, boxes, lead = self.result, [], self._meaning()
        samples, asked = Samples(result), Samples(result, "query_samples")
        for query in self.queries[:_MOST_DRAWN]:
            sides = []
            for side in _SIDES:
                cards: list[Block] = [
                    card(result, samples, record, f"score {number(record['score'])}", small=True)
                    for record in query[side][:_CARDS_A_SIDE]
                ]
                sides.append(
                    Group("", [Group("cards", cards or [Text("none", kind="lead")])], side)
                )
            own = Group("", [card(result, asked, query)], "query")
            boxes.append(Group("query", [own, Group("sides", sides)]))
        if len(boxes) < (total := len(self.queries)):
            lead += f" {len(boxes)} of {total:,} queries are shown: `gradscope show` lists all."
        yield Section("Influence", lead, boxes)
        yield from super().sections()

    def plot(self) -> list[Chart]:
        drawn = []
        for query in self.queries[:_MOST_DRAWN]:
            both = query["helps"][:_BARS_A_SIDE] + query["hurts"][:_BARS_A_SIDE][::-1]
            scores = [(row_title(record), record["score"]) for record in both]
            bars = charts.bars(scores, "influence: red helps, blue hurts", signed=True)
            drawn.append(Chart(bars, (5.0, 0.65 + 0.22 * len(both)), f"query {row_title(query)}"))
        return drawn

    def frame(self) -> Iterator[frames.Frame]:
        headings = [f"query {row_title(query)}" for query in self.queries]
        for rows, frame in frames.placed(super().frame()):
            yield frame | dict(zip(headings, self.result["influence/scores"][:, rows], strict=True))

    def _meaning(self) -> str:
        if not (inverse := self.result.records.get("inverse")):
            return _PLAIN
        summed = ", summed over the checkpoints" if len(inverse["damping"]) > 1 else ""
        return (
            "A score is positive where the row helps the query, and negative where it hurts"
            f"{summed}. It is the product of their gradients, {THROUGH_CURVATURE}"
        )


def _with_texts(query: Record, samples: Samples) -> Table:
    """One side above the other, which leaves room for the texts."""
    rows = [
        [
            "" if place else side,
            str(record["row"]),
            record.get("name") or "",
            number(record["score"]),
            value_text(record["label"]),
            samples.excerpt(record["row"], _EXCERPT),
        ]
        for side in _SIDES
        for place, record in enumerate(query[side])
    ]
    return Table.of(["", "row", "name", "score", "label", "text"], rows, right=("row", "score"))


def _side(title: str, records: tuple[Record | None, ...], pad: str) -> dict[str, list[str]]:
    return {
        f"{title}: row": [str(record["row"]) if record else "" for record in records],
        f"name{pad}": [(record or {}).get("name") or "" for record in records],
        f"{pad}score": [number(record["score"]) if record else "" for record in records],
        f"label{pad}": [value_text(record["label"]) if record else "" for record in records],
    }
