"""Curves over training."""

from collections.abc import Iterator

import numpy as np

from gradscope.display.report.charts import Chart, legend, shades
from gradscope.display.report.markup import Html, figure, folded, section, table, tag
from gradscope.display.report.scales import Scale
from gradscope.display.report.values import entries, spaced
from gradscope.store import Result

_MOST_LINES = 24
_MOST_LABELS = 200
_OVERALL = {"history/loss": "mean loss", "history/global_norm": "global gradient norm"}
_BY_WEIGHT = {
    "norm": "gradient norm",
    "mean_abs": "mean absolute gradient",
    "update_ratio": "update ÷ weight",
}


def curves(result: Result) -> Iterator[Html]:
    if "history/step" not in result or not len(steps := np.asarray(result["history/step"], float)):
        return
    x = Scale.linear("step", steps, whole=True)
    figures = []
    for path, title in _OVERALL.items():
        if path in result:
            values = np.asarray(result[path], float)
            chart, bad = Chart(x, Scale.fitting(title, values)), steps[~np.isfinite(values)]
            drawn = chart.draw(chart.line(steps, values, title), chart.alarms(bad))
            caption = (
                f"Not finite at the red marks, first at step {bad[0]:,.0f}." if len(bad) else None
            )
            figures.append(figure(title, drawn, caption))
    yield section("Over training", None, tag("div.grid", figures), _labels(result, steps))

    names = [entry["name"] for entry in entries(result, "history/norm")]
    colours = shades(spaced(names, _MOST_LINES))
    figures = []
    for statistic, title in _BY_WEIGHT.items():
        lines = {
            entry["name"]: np.asarray(result[entry["path"]], float)
            for entry in entries(result, f"history/{statistic}")
            if entry["name"] in colours
        }
        if any(np.isfinite(values).any() for values in lines.values()):
            chart = Chart(x, Scale.fitting(title, np.concatenate(list(lines.values()))), 330, 280)
            drawn = chart.draw(chart.line(steps, y, n, colours[n]) for n, y in lines.items())
            figures.append(figure(title, drawn))
    lead = (
        "Point at a line for its name. A gap is a value that is unknown or not finite. On a log "
        "scale, zero is drawn on the axis."
    )
    if len(colours) < len(names):
        lead += f" {len(colours)} of {len(names):,} weights are shown, spread along the model."
    if figures:
        yield section("Each weight", lead, tag("div.grid.small", figures), legend(colours))


def _labels(result: Result, steps: np.ndarray) -> Html | None:
    pairs = list(zip(steps.astype(int), result.records.get("labels") or [], strict=False))
    rows = spaced(pairs, _MOST_LABELS)
    return folded("What each step is", table(["step", "record"], rows)) if rows else None
