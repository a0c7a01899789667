"""Curves over training."""

from collections.abc import Iterator

import numpy as np

from gradscope.store import Stored
from gradscope.views import charts, plots
from gradscope.views.markup import Html, figure, folded, section, table, tag
from gradscope.views.values import entries, spaced

_MOST_LABELS = 200
_BY_WEIGHT = {
    "norm": "gradient norm",
    "mean_abs": "mean absolute gradient",
    "update_ratio": "update ÷ weight",
}


def curves(result: Stored) -> Iterator[Html]:
    if "history/step" not in result or len(steps := np.asarray(result["history/step"], float)) < 2:
        return
    figures = []
    for path in filter(result.__contains__, plots.OVERALL):
        bad = plots.draw_curve(axes := charts.panel(5.1, 2.7), result, path)
        caption = f"Not finite at the red marks, first at step {bad[0]:,.0f}." if len(bad) else None
        figures.append(figure(plots.OVERALL[path], charts.svg(axes), caption))
    yield section("Over training", None, tag("div.grid", figures), _labels(result, steps))

    figures = []
    for statistic, title in _BY_WEIGHT.items():
        lines = plots.weight_curves(result, statistic)
        if any(np.isfinite(values).any() for values in lines.values()):
            charts.lines(axes := charts.panel(3.4, 2.9), steps, lines, "step", title)
            figures.append(figure(title, charts.svg(axes)))
    names, total = plots.weight_curves(result, "norm"), len(entries(result, "history/norm"))
    lead = "A gap is a value that is unknown or not finite. On a log scale, zero is at the axis."
    if len(names) < total:
        lead += f" {len(names)} of {total:,} weights are shown, spread along the model."
    keys = zip(names, charts.shades(len(names)), strict=True)
    legend = tag("ul.legend", (tag("li", tag("i", style=f"background:{c}"), n) for n, c in keys))
    if figures:
        yield section("Each weight", lead, tag("div.grid.small", figures), legend)


def _labels(result: Stored, steps: np.ndarray) -> Html | None:
    pairs = list(zip(steps.astype(int), result.records.get("labels") or [], strict=False))
    rows = spaced(pairs, _MOST_LABELS)
    return folded("What each step is", table(["step", "record"], rows)) if rows else None
