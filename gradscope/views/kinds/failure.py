"""What the flight recorder found."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from gradscope.base.errors import listing
from gradscope.store import Stored
from gradscope.views.drawing import charts
from gradscope.views.drawing.blocks import Block, Chart, Group, Section, Text
from gradscope.views.drawing.spans import Span, number
from gradscope.views.kinds.doctor import Doctor, boxes
from gradscope.views.kinds.history import sparkline
from gradscope.views.reading.examples import Sample, Samples, feature_names
from gradscope.views.reading.records import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_KINDS = {"non-finite": "NaN or infinity", "spike": "A spike", "collapse": "A collapse"}
_TREND, _ROWS, _VALUES, _CHARACTERS, _CLOSE = 60, 4, 8, 160, 60
_SHADES = " ░▒▓█"


def summary(result: Stored) -> str:
    """For a warning."""
    finding, failure = result.records["findings"][0], result.records["failure"]
    rows = f" Guilty: {_listed(finding, 8)}." if finding["positions"] else ""
    where = f" See `gradscope show {result.path}`." if result.path else ""
    return f"{_what(failure)} {finding['message']}{rows} {finding['advice']}{where}"


def _what(failure: Record) -> str:
    return f"{_KINDS[failure['kind']]}, from step {failure['step']:,} in epoch {failure['epoch']}."


def _listed(finding: Record, most: int) -> str:
    if (finding["in_data"] and finding["examples"]) or len(finding["positions"]) < 2:
        return listing(_titles(finding).values(), most)
    return f"positions {listing(finding['positions'], most)} of the batch"


def _titles(finding: Record) -> dict[int, str]:
    """By position in the batch."""
    titles = {position: f"position {position} of the batch" for position in finding["positions"]}
    names = finding["example_names"] or [None] * len(finding["examples"])
    for position, row, name in zip(titles, finding["examples"], names, strict=False):
        if finding["in_data"]:
            titles[position] = f"row {row} ({name})" if name else f"row {row}"
    return titles


class Failure(Doctor):
    command, title = "failure", "A failed training run"

    def heading(self) -> tuple[str, list[str]]:
        return self.title, [_what(self.result.records["failure"])]

    def headline(self) -> Iterator[str]:
        yield f"{_what(self.result.records['failure'])} {self.findings[0]['message']}"

    def rows_line(self, finding: Record, full: bool) -> str:
        if finding["in_data"] and finding["examples"]:
            return super().rows_line(finding, full)
        return _listed(finding, len(finding["positions"]) if full else 10)

    def pictured_rows(self, finding: Record) -> list[Record]:
        return [{"row": position, "name": title} for position, title in _titles(finding).items()]

    def table(self, width: int, full: bool) -> Iterator[Block]:
        yield from boxes(self, full)
        samples = Samples(self.result)
        for row in [r for r in self.pictured_rows(self.findings[0]) if r["row"] in samples.rows][
            :_ROWS
        ]:
            for sample in samples.inputs(row["row"]):
                yield Text(
                    _in_text(sample), Span(f"{row['name'][0].upper()}{row['name'][1:]}:", "bold")
                )
        steps, losses = self.result["history/step"][:], self.result["history/loss"][:]
        if len(steps):
            ends = (
                f" {number(losses[0])} at step {steps[0]:,}, {number(losses[-1])} at {steps[-1]:,}"
            )
            trend = sparkline(losses, max(8, min(_TREND, width - len(ends) - 8)))
            yield Text([Span("Loss: ", "bold"), *trend, ends])

    def sections(self) -> Iterator[Block]:
        yield Section("Findings", "", self.pictured())
        if curves := self.plot():
            lead = "The dashed line is the guilty step, and a red mark is NaN or infinity."
            yield Section("Up to the failure", lead, [Group("grid", curves)])

    def plot(self) -> list[Chart]:
        steps, guilty = self.result["history/step"][:], self.result.records["failure"]["step"]

        def chart(name: str, shown: np.ndarray, title: str) -> Chart:
            x, y = steps[shown], np.asarray(self.result[f"history/{name}"], float)[shown]

            def draw(axes: "Axes") -> None:
                charts.lines(axes, x, {name: y}, "step", name.replace("_", " "))
                charts.alarms(axes, x[~np.isfinite(y)])
                axes.axvline(guilty, color=charts.SOFT, linestyle="--", linewidth=1)

            return Chart(draw, (4.9, 2.5), title)

        if not len(steps):
            return []
        every, near = np.ones(len(steps), bool), steps >= guilty - _CLOSE // 2
        found = [chart("loss", every, "each batch's loss")]
        found += [chart("loss", near, "around the guilty step")] if near.mean() < 0.25 else []
        if "history/learning_rate" in self.result and np.ptp(
            self.result["history/learning_rate"][:]
        ):
            found.append(chart("learning_rate", every, "the learning rate"))
        return found


def _in_text(sample: Sample) -> str:
    """A row for a terminal: its words, a small picture, or its largest values."""
    if (text := sample.text) is not None:
        return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}…"
    flat, picture = sample.values.ravel(), ""
    if (image := sample.image) is not None:
        grey = np.asarray(image, float).reshape(*image.shape[:2], -1).mean(axis=-1)
        stride = -(-max(grey.shape) // 28)
        grey = np.nan_to_num(grey[:: 2 * stride, ::stride])
        levels = (grey - grey.min()) / (np.ptp(grey) or 1) * (len(_SHADES) - 1)
        picture = "".join("\n|" + "".join(_SHADES[round(n)] for n in line) + "|" for line in levels)
    sizes = np.zeros(flat.size) if flat.dtype == object else np.nan_to_num(np.abs(flat), nan=np.inf)
    places = sorted(np.argsort(-sizes, kind="stable")[: 1 if picture else _VALUES])
    names = feature_names(sample.entry, sample.values.shape)
    shown = ", ".join(f"{names[place]} = {sample.value(place)}" for place in places)
    return f"{'largest: ' if len(places) < flat.size else ''}{shown}{picture}"
