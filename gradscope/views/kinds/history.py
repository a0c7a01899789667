"""How each weight's gradient changes over training, from the callback or `track`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from gradscope.base.errors import listing
from gradscope.base.text import counted
from gradscope.store import Stored
from gradscope.store.result import main_tensors, missing_tensors
from gradscope.views.drawing import charts
from gradscope.views.drawing.blocks import Block, Chart, Folded, Group, Legend, Section, Table, Text
from gradscope.views.drawing.spans import Inline, Span, number
from gradscope.views.reading import frames
from gradscope.views.reading.values import MOST_ROWS, entries, spaced
from gradscope.views.view import View

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BARS = "▁▂▃▄▅▆▇"  # an odd number, so that a flat line lies within the middle one
_BESIDE_TREND = 84  # columns that the rest of a row usually takes
_LEAST_SPAN = math.log(2)  # so that a change of a few percent looks as small as it is
_OVERALL = {"history/loss": "mean loss", "history/global_norm": "global gradient norm"}
_MOST_LABELS = 200
_BY_WEIGHT = {
    "norm": "gradient norm",
    "mean_abs": "mean absolute gradient",
    "update_ratio": "update ÷ weight",
}


class History(View):
    command, title = "history", "Gradient history"

    @property
    def steps(self) -> np.ndarray:
        return np.asarray(self.result["history/step"], float)

    def headline(self) -> Iterator[str]:
        if len(self.steps) < 2:
            yield from super().headline()
        for path, name in zip(_OVERALL, ("mean loss", "gradient's norm"), strict=True):
            if path in self.result and len(values := np.asarray(self.result[path], float)) > 1:
                moved = change(values[0], values[-1])
                ends = f"from {number(values[0])} to {number(values[-1])}"
                yield f"The {name} went {ends}{moved and f' ({moved})'}."

    def table(self, width: int, full: bool) -> Iterator[Block]:
        result = self.result
        overall = np.asarray(result["history/global_norm"])
        norms = {}
        for entry in main_tensors(result):
            values = np.asarray(result[entry["path"]], np.float64)
            # A NaN that the global norm does not share marks a record with the weight frozen.
            norms[entry["name"]] = values[~(np.isnan(values) & np.isfinite(overall))]
        shown = list(norms) if full else _worth_showing(norms)
        room = max(8, min(40, width - _BESIDE_TREND))

        rows: list[list[Inline]] = []
        for name in shown:
            paths = (f"history/{statistic}/{name}" for statistic in ("mean_abs", "update_ratio"))
            mean_abs, ratio = (float(result[p][-1]) if p in result else None for p in paths)
            frozen = len(norms[name]) < len(overall) and math.isnan(mean_abs or 0)
            size = "" if frozen else number(mean_abs)
            update = "" if math.isnan(ratio or 0) else number(ratio, 2)
            rows.append([name, *_cells(norms[name], room), size, update])
        for name, path in (("all weights", "history/global_norm"), ("mean loss", "history/loss")):
            if path in result:
                rows.append([Span(name, "bold"), *_cells(result[path][:], room), "", ""])
        last = "last" if len(overall) > 1 else "norm"
        headings = ["weight", "first", "peak", last, "change", "trend", "mean |g|", "update"]
        yield from (Text(_span(result)), Text())
        yield Table.of(headings, rows, right=set(headings) - {"weight", "trend"})
        if remarks := list(_remarks(result, len(shown), len(norms))):
            yield Text()
            yield from remarks

    def sections(self) -> Iterator[Block]:
        if len(self.steps) > 1:
            curves = [self._curve(path) for path in _OVERALL if path in self.result]
            yield Section("Over training", "", [Group("grid", curves), *self._labels()])
            yield from self._each_weight()
        yield from super().sections()

    def plot(self) -> list[Chart]:
        norms = self._by_weight("norm")

        def draw(axes: "Axes") -> None:
            charts.lines(axes, self.steps, norms, "step", "gradient norm")
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=7)

        return [replace(self._curve("history/loss"), title=""), Chart(draw, (5.4, 3.6))]

    def frame(self) -> Iterator[frames.Frame]:
        vectors = (entry for entry in self.result.tensors if len(entry["shape"]) == 1)
        found = [entry for entry in vectors if entry["group"].startswith("history")]
        found.sort(key=lambda e: (e["group"] != "history", e["name"] != "step"))
        columns = {e["path"]: [f"{e['group']}/{e['name']}".removeprefix("history/")] for e in found}
        labels = self.result.records.get("labels")
        for rows, frame in frames.placed(frames.by_rows(self.result, columns)):
            yield frame | {"record": np.array(labels[rows], object)} if labels else frame

    def _curve(self, path: str) -> Chart:
        title, steps, values = _OVERALL[path], self.steps, np.asarray(self.result[path], float)
        bad = steps[~np.isfinite(values)]

        def draw(axes: "Axes") -> None:
            charts.lines(axes, steps, {title: values}, "step", title)
            charts.alarms(axes, bad)

        caption = f"Not finite at the red marks, first at step {bad[0]:,.0f}." if len(bad) else ""
        return Chart(draw, (5.1, 2.7), title, caption)

    def _labels(self) -> Iterator[Folded]:
        pairs = zip(self.steps, self.result.records.get("labels") or [], strict=False)
        if rows := spaced([(str(int(step)), label) for step, label in pairs], _MOST_LABELS):
            yield Folded("What each step is", [Table.of(["step", "record"], rows)])

    def _by_weight(self, statistic: str) -> dict[str, np.ndarray]:
        """For some weights, spread along the model."""
        shown = spaced(entries(self.result, f"history/{statistic}"), charts.MOST_WEIGHTS)
        return {entry["name"]: np.asarray(self.result[entry["path"]], float) for entry in shown}

    def _each_weight(self) -> Iterator[Section]:
        figures = []
        for statistic, title in _BY_WEIGHT.items():
            lines = self._by_weight(statistic)
            if any(np.isfinite(values).any() for values in lines.values()):
                draw = partial(charts.lines, x=self.steps, series=lines, across="step", up=title)
                figures.append(Chart(draw, (3.4, 2.9), title))
        names, total = self._by_weight("norm"), len(entries(self.result, "history/norm"))
        lead = (
            "A gap is a value that is unknown or not finite. On a log scale, zero is at the axis."
        )
        if len(names) < total:
            lead += f" {len(names)} of {total:,} weights are shown, spread along the model."
        legend = Legend(dict(zip(names, charts.shades(len(names)), strict=True)))
        if figures:
            yield Section("Each weight", lead, [Group("grid.small", figures), legend])


class Track(History):
    command = "track"


def _span(result: Stored) -> str:
    steps = result["history/step"]
    first, last = f"step {steps[0]:,}", f"step {steps[-1]:,}"
    if labels := result.records.get("labels"):
        first, last = labels[0], labels[-1]
    if len(steps) == 1:
        return f"Gradient norms at {first}."
    return (
        f"Gradient norms in {len(steps):,} records, from {first} to {last}. Mean |g| and the "
        "update, as a share of the weight, are the last record's."
    )


def _cells(values: np.ndarray, room: int) -> list[Inline]:
    first, last = float(values[0]), float(values[-1])
    if len(values) == 1:
        return ["", "", number(last), "", ""]
    peak = number(float(np.max(values))) if len(values) > 2 else ""
    return [number(first), peak, number(last), change(first, last), sparkline(values, room)]


def change(first: float, last: float) -> str:
    """A percentage, or a factor where that is easier to read."""
    if not first or not math.isfinite(first) or not math.isfinite(last):
        return ""
    ratio = last / first
    if first > 0 and (ratio >= 10 or 0 < ratio <= 0.1):
        return f"×{ratio:.3g}" if 10 <= ratio < 999.5 else f"×{ratio:.2g}"
    percent = 100 * (last - first) / abs(first)
    return f"{percent:+.1f}%" if abs(percent) < 9.95 else f"{percent:+.0f}%"


def sparkline(values: np.ndarray, room: int) -> list[str]:
    """On a log scale. A bar is the largest of its records, and ! one that is not finite."""
    values = np.where(np.isfinite(values), values, np.nan)
    peaks = np.array([part.max() for part in np.array_split(values, min(room, len(values)))])
    finite = peaks[np.isfinite(peaks)]
    signed = bool((finite < 0).any())  # a loss may be negative, and has no logarithm then
    with np.errstate(all="ignore"):
        heights = peaks if signed else np.log(peaks)
    known = heights[np.isfinite(heights)]
    low, high = (known.min(), known.max()) if known.size else (0.0, 0.0)
    span = max(high - low, np.abs(known).max() / 2 if signed else _LEAST_SPAN)
    levels = np.clip(((heights - (low + high) / 2) / span + 0.5) * len(_BARS), 0, len(_BARS) - 1)
    return [Span("!", "bold red") if np.isnan(n) else _BARS[int(n)] for n in levels]


def _worth_showing(norms: dict[str, np.ndarray]) -> list[str]:
    """Both ends of a long table, what changed most, and the extremes of what is not finite."""
    names = list(norms)
    if len(names) <= MOST_ROWS:
        return names
    bad = [name for name in names if not np.isfinite(norms[name]).all()]
    with np.errstate(all="ignore"):
        growth = {name: np.nan_to_num(v[-1] / v[0], nan=1.0) for name, v in norms.items()}
    by_growth = sorted(names, key=growth.__getitem__)
    by_size = sorted(names, key=lambda name: np.nan_to_num(norms[name][-1]))
    picks = ((names, 8), (by_growth, 3), (by_size, 2), (bad, 2))
    chosen = {name for order, count in picks for name in order[:count] + order[-count:]}
    return [name for name in names if name in chosen]


def _remarks(result: Stored, shown: int, total: int) -> Iterator[Text]:
    by_reason: dict[str, list[str]] = {}
    for entry in missing_tensors(result):
        by_reason.setdefault(entry["reason"], []).append(entry["name"])
    for reason, names in by_reason.items():
        yield Text(f"{listing(names, most=4)}: {reason}", Span("No gradient:", "yellow"))
    if shown < total:
        yield Text(
            f"{shown} of {counted(total, 'weight')} shown: the first, the last and those that "
            "stand out. 'gradscope show' lists all."
        )
