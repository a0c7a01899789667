"""What to draw for a result: the figure of `Result.plot`, whose panels the report shares."""

import math

import numpy as np
from matplotlib.axes import Axes

from gradscope.base.errors import GradscopeError
from gradscope.base.text import safe
from gradscope.store import Stored
from gradscope.views import charts, flow
from gradscope.views.curvature import traces
from gradscope.views.examples import Explained, Scored, explained, strength
from gradscope.views.groups import by_weight, pairs
from gradscope.views.pictures import overlay
from gradscope.views.scores import facts, objective_name, row_title
from gradscope.views.summary import MOST_ROWS
from gradscope.views.values import entries, spaced

OVERALL = {"history/loss": "mean loss", "history/global_norm": "global gradient norm"}
_MOST_BARS, _MOST_LINES, _MOST_PANELS, _SIDE = 14, 24, 12, 256


def plot(result: Stored) -> charts.Chart:
    with charts.styled():
        for draw in (
            _attributions,
            _history,
            _top,
            _influence,
            _curvature,
            _groups,
            _flow,
            _shapes,
        ):
            if figure := draw(result):
                return figure
    raise GradscopeError("this result holds no gradient to draw.")


def bars_height(scored: list[Scored]) -> float:
    return 0.45 + 0.21 * min(len(scored), _MOST_BARS)


def scored_bars(axes: Axes, scored: list[Scored]) -> None:
    """The strongest, and one bar for the sum of the others."""
    shown = sorted(scored, key=strength)
    if len(shown) > _MOST_BARS:
        rest = shown[_MOST_BARS - 1 :]
        shown[_MOST_BARS - 1 :] = [Scored(f"{len(rest):,} others", "", sum(s.score for s in rest))]
    charts.bars(axes, [one.label for one in shown], np.array([one.score for one in shown]), "score")


def flow_height(rows: list[flow.Norms]) -> float:
    return 0.75 + 0.25 * len(rows) if len(rows) <= MOST_ROWS else 2.8


def draw_flow(axes: Axes, rows: list[flow.Norms]) -> None:
    names, spread = [row.entry["name"] for row in rows], np.array([row.spread for row in rows])
    bad = np.array([row.bad > 0 for row in rows])
    if len(rows) <= MOST_ROWS:
        return charts.spreads(axes, names, spread, bad)
    x = np.arange(1.0, len(rows) + 1)
    charts.dots(
        axes,
        x,
        spread[:, 1],
        f"in model order, from {names[0]} to {names[-1]}",
        "norm",
        counted=True,
    )
    charts.alarms(axes, x[bad])


def draw_curve(axes: Axes, result: Stored, path: str) -> np.ndarray:
    """Gives the steps at which it is not finite."""
    steps, values = (np.asarray(result[name], float) for name in ("history/step", path))
    charts.lines(axes, steps, {OVERALL[path]: values}, "step", OVERALL[path])
    charts.alarms(axes, bad := steps[~np.isfinite(values)])
    return bad


def weight_curves(result: Stored, statistic: str) -> dict[str, np.ndarray]:
    """For some weights, spread along the model."""
    shown = spaced(entries(result, f"history/{statistic}"), _MOST_LINES)
    return {entry["name"]: np.asarray(result[entry["path"]], float) for entry in shown}


def _attributions(result: Stored) -> charts.Chart | None:
    shown: list[tuple[Explained, str | None]] = []
    for one in explained(result):
        shown += [(one, name) for name in [*one.maps, *one.texts, *[None] * bool(one.features)]]
    if not (shown := shown[:_MOST_PANELS]):
        return None
    bars = [
        one.texts[name] if name else one.features for one, name in shown if name not in one.maps
    ]
    size = (5.0, 0.5 + max(map(bars_height, bars)), 2) if bars else (2.5, 2.8, 4)
    figure, panels = charts.panels(len(shown), *size)
    for axes, (one, name) in zip(panels, shown, strict=True):
        if name is not None and name in one.maps:
            charts.picture(axes, overlay(*one.maps[name], _SIDE))
        else:
            scored_bars(axes, one.texts[name] if name else one.features)
        said = [
            " ".join(f) for f in facts(result, one.record).items() if f[0] != objective_name(result)
        ]
        axes.set_title(f"{safe(row_title(one.record))}\n{safe(', '.join(said))}")
    return figure


def _history(result: Stored) -> charts.Chart | None:
    if "history/step" not in result:
        return None
    figure, (loss, norms) = charts.panels(2, 5.4, 3.6, 2)
    draw_curve(loss, result, "history/loss")
    steps = np.asarray(result["history/step"], float)
    charts.lines(norms, steps, weight_curves(result, "norm"), "step", "gradient norm")
    norms.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=7)
    return figure


def _top(result: Stored) -> charts.Chart | None:
    if not (top := result.records.get("top", [])[:MOST_ROWS]):
        return None
    figure, [axes] = charts.panels(1, 6.5, 0.6 + 0.23 * len(top))
    scores, by = np.array([r["score"] for r in top]), result.attrs.get("options", {}).get("by", "")
    charts.bars(axes, [row_title(record) for record in top], scores, by, signed=False)
    return figure


def _influence(result: Stored) -> charts.Chart | None:
    if not (queries := result.records.get("queries", [])[:6]):
        return None
    sides = [query["helps"][:8] + query["hurts"][:8][::-1] for query in queries]
    figure, panels = charts.panels(len(queries), 5.0, 0.9 + 0.22 * max(map(len, sides)), 2)
    for axes, query, records in zip(panels, queries, sides, strict=True):
        scores = np.array([record["score"] for record in records])
        charts.bars(
            axes, [row_title(r) for r in records], scores, "influence: red helps, blue hurts"
        )
        axes.set_title(safe(f"query {row_title(query)}"))
    return figure


def draw_eigenvalues(axes: Axes, result: Stored) -> None:
    values = np.asarray(result["eigenvalues"], float)[:MOST_ROWS]
    charts.bars(axes, [f"λ{n + 1}" for n in range(len(values))], values, "eigenvalue", signed=False)


def draw_traces(axes: Axes, result: Stored) -> None:
    found = traces(result)
    shown = [e for e in found if e in sorted(found, key=lambda e: -abs(e["trace"]))[:_MOST_LINES]]
    charts.bars(
        axes, [e["name"] for e in shown], np.array([e["trace"] for e in shown]), "trace", False
    )


def curvature_height(result: Stored) -> float:
    return 0.6 + 0.22 * min(_MOST_LINES, max(len(result["eigenvalues"]), len(traces(result))))


def _curvature(result: Stored) -> charts.Chart | None:
    if result.attrs.get("command") != "curvature":
        return None
    figure, (left, right) = charts.panels(2, 5.0, curvature_height(result), 2)
    draw_eigenvalues(left, result)
    draw_traces(right, result)
    return figure


def draw_cosines(axes: Axes, result: Stored) -> None:
    charts.cosines(axes, list(result["groups/name"][:]), result["groups/cosine"][:])


def draw_conflict(axes: Axes, result: Stored) -> None:
    """The most opposed pair, weight by weight."""
    names, (first, second) = result["groups/name"][:], (side[0] for side in pairs(result))
    shown = dict(spaced(list(by_weight(result, first, second).items()), _MOST_LINES))
    label = f"cosine of {names[first]} and {names[second]}"
    charts.bars(axes, list(shown), np.array(list(shown.values())), label, signed=False)


def _groups(result: Stored) -> charts.Chart | None:
    if "groups/cosine" not in result:
        return None
    figure, (left, right) = charts.panels(2, 5.1, 4.6, 2)
    draw_cosines(left, result)
    draw_conflict(right, result)
    return figure


def _flow(result: Stored) -> charts.Chart | None:
    if not (rows := flow.flow(result)):
        return None
    figure, [axes] = charts.panels(1, 7.5, flow_height(rows))
    draw_flow(axes, rows)
    return figure


def _shapes(result: Stored) -> charts.Chart | None:
    if not (weights := spaced(result.records.get("shapes", []), MOST_ROWS)):
        return None
    figure, [axes] = charts.panels(1, 6.5, 0.6 + 0.23 * len(weights))
    sizes = np.array([math.prod(entry["shape"]) for entry in weights], float)
    charts.bars(axes, [entry["name"] for entry in weights], sizes, "values in the gradient", False)
    return figure
