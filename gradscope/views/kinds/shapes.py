"""The kind and shape of each weight's gradient, from `shapes`."""

import math
from collections.abc import Iterator

from gradscope.base.errors import size_text
from gradscope.base.messages import Message
from gradscope.base.text import counted, shape_text
from gradscope.views.drawing import charts
from gradscope.views.drawing.blocks import Block, Chart, Section, Table, Text
from gradscope.views.drawing.spans import Span
from gradscope.views.reading import frames
from gradscope.views.reading.values import MOST_ROWS, Entry, spaced
from gradscope.views.view import View

_KINDS = {
    "dense": "dense",
    "indexed_slices": Span("IndexedSlices", "cyan"),
    "none": Span("None", "yellow"),
}


class Shapes(View):
    command, title = "shapes", "Gradient shapes"

    def headline(self) -> Iterator[str]:
        kinds = [entry["kind"] for entry in self.result.records["shapes"]]
        counts = (f"{kinds.count(kind)} {name}" for kind, name in _KINDS.items() if kind in kinds)
        yield f"The gradients of {counted(len(kinds), 'weight')}: {', '.join(counts)}."

    def table(self, width: int = 0, full: bool = True) -> Iterator[Block]:
        weights = self.result.records["shapes"]
        reasons = [_explanation(entry) for entry in weights]
        marks = {text: f"[{i}]" for i, text in enumerate(dict.fromkeys(filter(None, reasons)), 1)}
        columns = {
            "weight": [entry["name"] for entry in weights],
            "shape": [shape_text(entry["shape"]) for entry in weights],
            "gradient": [_KINDS[entry["kind"]] for entry in weights],
            "values": [shape_text(entry.get("values_shape")) for entry in weights],
            "rows touched": [_touched(entry) for entry in weights],
            "note": [marks.get(text, "") for text in reasons],
        }
        yield from (Table(columns), Text())
        yield from (Text(text, Span(mark, "cyan")) for text, mark in marks.items())
        if marks:
            yield Text()
        if sizes := self.result.records.get("sizes"):
            said = f"Per-example gradients of {counted(sizes['rows'], 'example')} would take "
            taken = size_text(sizes["full_bytes"]), size_text(sizes["norms_bytes"])
            yield Text(said + Message("{}, or {} with {--store norms}.", *taken))

    def sections(self) -> Iterator[Block]:
        yield Section("Shapes", "", list(self.table()))

    def plot(self) -> list[Chart]:
        weights = spaced(self.result.records["shapes"], MOST_ROWS)
        sizes = [(entry["name"], math.prod(entry["shape"])) for entry in weights]
        return [Chart(charts.bars(sizes, "values in the gradient"), (6.5, 0.6 + 0.23 * len(sizes)))]

    def frame(self) -> Iterator[frames.Frame]:
        keys = ("name", "shape", "kind", "values_shape", "reason")
        yield frames.of_records(self.result.records["shapes"], keys)


def _touched(entry: Entry) -> str:
    unique = entry.get("unique_rows")
    return "" if unique is None else f"{unique} of {entry['shape'][0]}"


def _explanation(entry: Entry) -> str:
    sentences = entry.get("explanation") or entry.get("reason") or ""
    return sentences if isinstance(sentences, str) else "\n".join(sentences)
