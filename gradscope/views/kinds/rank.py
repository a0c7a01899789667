"""The examples that `rank` scores highest."""

from collections.abc import Iterator

import numpy as np

from gradscope.base.errors import listing
from gradscope.views.drawing import charts
from gradscope.views.drawing.blocks import Block, Chart, Folded, Group, Section, Table, Text
from gradscope.views.drawing.spans import Span, number
from gradscope.views.reading import frames, records
from gradscope.views.reading.examples import Samples
from gradscope.views.reading.records import Record, row_title, value_text
from gradscope.views.reading.values import MOST_LISTED, MOST_ROWS
from gradscope.views.view import View

_MOST_CARDS, _EXCERPT = 24, 80


class Rank(View):
    command, title = "rank", "Top examples"

    @property
    def top(self) -> list[Record]:
        return list(self.result.records.get("top", []))

    @property
    def by(self) -> str:
        return str(self.result.attrs.get("options", {}).get("by", "score"))

    def headline(self) -> Iterator[str]:
        split = f" in the {name} split" if (name := self.result.attrs.get("split")) else ""
        yield f"Highest by {self.by}{split}: {listing(map(row_title, self.top[:3]))}."
        if wrong := sum(map(records.is_wrong, self.top)):
            yield f"The model disagrees with the label of {wrong} of the top {len(self.top)}."

    def table(self, width: int, full: bool) -> Iterator[Block]:
        yield self._listed(self.top)
        if "inverse" in self.result.records:
            yield Text()
            yield Text(
                f"Self-influence is a row's gradient times itself, {records.THROUGH_CURVATURE}"
            )

    def sections(self) -> Iterator[Block]:
        samples, cards, top = Samples(self.result), [], self.top[:MOST_LISTED]
        for record in top[:_MOST_CARDS]:
            score = "" if self.by == "loss" else f"{self.by} {number(record['score'])}"
            cards.append(records.card(self.result, samples, record, score))
        blocks: list[Block] = [Group("cards", cards)]
        if len(top) > len(cards):
            blocks.append(Folded(f"List the top {len(top):,}", [self._listed(top)]))
        lead = f"By {self.by}, highest first. Wrong labels and unusual inputs tend to gather here."
        yield Section("Top examples", lead, blocks)
        yield from super().sections()

    def plot(self) -> list[Chart]:
        scores = [(row_title(record), record["score"]) for record in self.top[:MOST_ROWS]]
        return [Chart(charts.bars(scores, self.by), (6.5, 0.6 + 0.23 * len(scores)))]

    def frame(self) -> Iterator[frames.Frame]:
        top = {record["row"]: record | {"rank": n} for n, record in enumerate(self.top, 1)}
        for frame in super().frame():
            found = [top.get(row, {}) for row in frame["index"].tolist()]
            ranks = np.array([record.get("rank") for record in found], float)
            yield frame | {"rank": ranks} | frames.of_records(found, ("label", "prediction"))

    def _listed(self, top: list[Record]) -> Table:
        objective, samples = records.objective_name(self.result), Samples(self.result)
        columns: dict[str, list[str]] = {
            "rank": [str(place) for place in range(1, len(top) + 1)],
            "row": [str(record["row"]) for record in top],
            "name": [record.get("name") or "" for record in top],
            self.by: [number(record["score"]) for record in top],
            objective: [number(record["loss"]) for record in top],
            "label": [value_text(record["label"]) for record in top],
            "prediction": [
                Span(value_text(r["prediction"]), "yellow" if records.is_wrong(r) else "")
                for r in top
            ],
            "text": [samples.excerpt(record["row"], _EXCERPT) for record in top],
        }
        return Table(columns, right=("rank", "row", self.by, objective))
