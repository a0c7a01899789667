"""The cosines between groups' gradients, from `compare`."""

from collections.abc import Iterator

import numpy as np

from gradscope.store import Stored
from gradscope.views.drawing import charts
from gradscope.views.drawing.blocks import Block, Chart, Group, Section, Table, Text
from gradscope.views.drawing.spans import Span, number
from gradscope.views.reading import frames
from gradscope.views.reading.values import MOST_ROWS, entries, spaced
from gradscope.views.view import View

_MOST_COLUMNS, _MOST_PAIRS = 12, 10


class Compare(View):
    command, title = "compare", "Comparison"

    def __init__(self, result: Stored) -> None:
        super().__init__(result)
        self.names, self.cosines = result["groups/name"][:], result["groups/cosine"][:]
        pairs = np.column_stack(np.triu_indices(len(self.cosines), 1))
        # The two groups of each pair, the most opposed first.
        self.pairs = pairs[np.argsort(self.cosines[*pairs.T], kind="stable")]

    def headline(self) -> Iterator[str]:
        if not (cosine := self.cosines[*(pair := self.pairs[0])]) < 0:
            yield "No two groups pull against each other."
            return
        name, lowest = min(self._by_weight(pair), key=lambda weight: weight[1])
        yield (
            f"{' and '.join(self.names[pair])} pull against each other most, with a cosine of "
            f"{cosine:.2f}, and above all in {name} ({lowest:.2f})."
        )

    def table(self, width: int, full: bool) -> Iterator[Block]:
        names, shown = list(self.names), slice(None if full else MOST_ROWS)
        columns = {
            "group": names[shown],
            "rows": [f"{count:,}" for count in self.result["groups/count"][shown]],
            "norm": [number(float(norm)) for norm in self.result["groups/norm"][shown]],
        }
        headings = [name if name not in columns and name else f"'{name}'" for name in names]
        if len(names) <= _MOST_COLUMNS and sum(max(5, len(h)) + 2 for h in headings) + 22 <= width:
            columns |= {h: list(map(_cell, c)) for h, c in zip(headings, self.cosines, strict=True)}
        yield Table(columns, right=list(columns)[1:])
        if len(columns["group"]) < len(names):
            yield Text(f"{MOST_ROWS} of {len(names):,} groups shown: 'gradscope show' lists all.")
        rows = []
        for pair in self.pairs[:_MOST_PAIRS]:
            weights = sorted(self._by_weight(pair), key=lambda weight: weight[1])
            lowest = ", ".join(f"{name} {cosine:+.2f}" for name, cosine in weights[:2])
            rows.append([", ".join(self.names[pair]), _cell(self.cosines[*pair]), lowest])
        yield from (Text(), Table.of(["pair", "cosine", "lowest in"], rows, ["cosine"]))
        yield from (Text(), Text(" ".join([*self.headline(), self._meaning()])))

    def sections(self) -> Iterator[Block]:
        yield Section("Cosines", self._meaning(), [Group("grid", self.plot())])
        yield from super().sections()

    def plot(self) -> list[Chart]:
        pair, names, size = self.pairs[0], list(self.names), (5.1, 4.6)
        weights = spaced(self._by_weight(pair), charts.MOST_WEIGHTS)
        bars = charts.bars(weights, f"cosine of {' and '.join(self.names[pair])}")
        return [
            Chart(lambda a: charts.cosines(a, names, self.cosines), size, "Between mean gradients"),
            Chart(bars, size, "The lowest pair, by weight"),
        ]

    def frame(self) -> Iterator[frames.Frame]:
        result, (first, second) = self.result, self.pairs.T
        paths = {"cosine": "groups/cosine"} | {
            e["name"]: e["path"] for e in entries(result, "cosine")
        }
        cosines = {heading: result[path][:][first, second] for heading, path in paths.items()}
        yield {"first": self.names[first], "second": self.names[second], **cosines}

    def _by_weight(self, pair: np.ndarray) -> list[tuple[str, float]]:
        """Of the weights that both groups have a gradient for."""
        result = self.result
        found = [(e["name"], float(result[e["path"]][*pair])) for e in entries(result, "cosine")]
        return [(name, cosine) for name, cosine in found if np.isfinite(cosine)]

    def _meaning(self) -> str:
        return (
            "Below 0, a small step for one group raises the other's loss. At a minimum the groups' "
            f"gradients cancel, so {-1 / (len(self.names) - 1):.2f} is typical there."
        )


def _cell(cosine: float) -> str:
    return Span(f"{cosine:+.2f}", "red" if cosine < 0 else "") if np.isfinite(cosine) else "-"
