"""Every chart, drawn on matplotlib's axes. Importing this does not import matplotlib."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from gradscope.base.text import safe
from gradscope.views.drawing.blocks import Chart, Draw
from gradscope.views.drawing.pictures import strengths, washed
from gradscope.views.drawing.spans import number
from gradscope.views.reading.attributions import Scored, strength
from gradscope.views.reading.examples import Series

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

INK, SOFT, RULE, ACCENT = "#1b2130", "#5a6375", "#e0e3e9", "#2a62d4"
_UP, _DOWN, _ALARM = "#eb4014", "#1a6bf2", "#d63a3a"
MOST_WEIGHTS = 24  # in one chart
_LIMIT = 1e100  # matplotlib's arithmetic on limits overflows near float64's own
_BUCKETS, _MARKED_POINTS, _LONGEST_NAME, _MOST_BARS, _MOST_SERIES = 80, 24, 44, 14, 8


def is_wide(values: np.ndarray) -> bool:
    """Whether these are sizes that span over a decade, and so want a logarithmic axis."""
    finite = values[np.isfinite(values)]
    positive = finite[finite > 0]
    return bool(positive.size and finite.min() >= 0 and positive.max() / 20 > positive.min())


def bars(scores: Sequence[tuple[str, float]], label: str, signed: bool = False) -> Draw:
    """What draws a bar for each name, downwards, on one scale."""
    values = np.array([value for _, value in scores], float)
    colours = np.where(values > 0, _UP, _DOWN).tolist() if signed else ACCENT

    def draw(axes: Axes) -> None:
        drawn = axes.barh(range(len(values)), np.nan_to_num(_drawable(values)), 0.72, color=colours)
        axes.bar_label(drawn, list(map(number, values.tolist())), padding=3, color=SOFT)
        axes.axvline(0, color=SOFT, linewidth=0.8)
        axes.use_sticky_edges = False
        axes.margins(x=0.3)
        axes.set_xlim(left=None if (values < 0).any() else 0)
        axes.set_xticks([])
        axes.spines[["left", "bottom"]].set_visible(False)
        _name_rows(axes, [name for name, _ in scores])
        axes.set_xlabel(safe(label))

    return draw


def strongest(scored: list[Scored]) -> Chart:
    """Bars for the strongest features or words, and one for the sum of the others."""
    shown = [(one.label, one.score) for one in sorted(scored, key=strength)]
    if len(rest := shown[_MOST_BARS - 1 :]) > 1:
        shown[_MOST_BARS - 1 :] = [(f"{len(rest):,} others", sum(score for _, score in rest))]
    return Chart(bars(shown, "score", signed=True), (4.9, 0.45 + 0.21 * len(shown)))


def over_time(series: Series, small: bool = False) -> Chart:
    """A line for each of the strongest series, in a band of its own that its scores colour."""
    scores, values, steps = series.scores, series.values, series.steps
    sizes = np.zeros(len(series.names)) if scores is None else np.abs(scores).sum(axis=0)
    shown = np.sort(np.argsort(-sizes, kind="stable")[: 4 if small else _MOST_SERIES])
    rest = len(series.names) - len(shown)

    def draw(axes: Axes) -> None:
        left, right = (steps.min() - 0.5, steps.max() + 0.5) if len(steps) else (0, 1)
        if scores is not None and len(steps):
            levels = np.zeros((len(shown), np.ptp(steps) + 1))
            levels[:, steps - steps.min()] = strengths(scores)[:, shown].T
            extent = (left, right, len(shown) - 0.5, -0.5)
            axes.imshow(washed(levels), aspect="auto", interpolation="none", extent=extent)
        for band, y in enumerate(() if values is None else _drawable(values[:, shown].T)):
            finite = y[np.isfinite(y)]
            low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
            height = (y - (low + high) / 2) / (high - low or 1)
            axes.plot(steps, band - 0.75 * height, color=INK, linewidth=1)
        axes.hlines(np.arange(1, len(shown)) - 0.5, left, right, RULE, linewidth=1)
        _name_rows(axes, [series.names[n] for n in shown])
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        axes.set(
            xlim=(left, right),
            xlabel="step" + (f" ({rest:,} more series not shown)" if rest else ""),
        )
        axes.spines["left"].set_visible(False)

    band = 0.25 if small else 0.45
    return Chart(draw, (2.5 if small else 4.9, 0.55 + band * max(2, len(shown))))


def spreads(axes: Axes, names: Sequence[str], spread: np.ndarray, bad: np.ndarray) -> None:
    """For each name a dot in a bar, on a line. `spread` holds the low, middle, high and largest."""
    low, middle, high, most = _placed(axes.xaxis, "norm", spread, log=True).T
    rows = np.arange(len(names))
    axes.hlines(rows, low, most, ACCENT, linewidth=1, alpha=0.6)
    axes.hlines(rows, low, high, ACCENT, linewidth=8, alpha=0.3)
    axes.plot(middle, rows, "o", color=ACCENT, markersize=5, clip_on=False, gid="dots")
    _name_rows(axes, names)
    for text, is_bad in zip(axes.get_yticklabels(), bad, strict=True):
        text.set_color(_ALARM if is_bad else INK)
    axes.grid(axis="x")


def dots(
    axes: Axes, x: np.ndarray, y: np.ndarray, across: str, up: str, counted: bool = False
) -> None:
    x, y = _placed(axes.xaxis, across, x, False if counted else None), _placed(axes.yaxis, up, y)
    axes.plot(x, y, "o", color=ACCENT, markersize=3, markeredgewidth=0, alpha=0.7, clip_on=False)
    axes.grid(axis="y")


def lines(
    axes: Axes, x: np.ndarray, series: Mapping[str, np.ndarray], across: str, up: str
) -> None:
    """Broken where a value is not finite. A long line keeps its spikes."""
    from matplotlib import ticker

    placed = _placed(axes.yaxis, up, np.array(list(series.values()), float))
    marker = "o" if len(x) <= _MARKED_POINTS else None
    for name, y, colour in zip(series, placed, shades(len(series)), strict=True):
        parts = np.array_split(np.arange(len(y)), min(_BUCKETS, len(y)))
        kept = np.unique(
            [0, len(y) - 1, *(p[f(y[p])] for p in parts for f in (np.argmin, np.argmax))]
        )
        axes.plot(x[kept], y[kept], color=colour, marker=marker, markersize=3, label=_short(name))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.set_xlabel(across)
    axes.grid(axis="y")


def curves(axes: Axes, steps: np.ndarray, series: Mapping[str, np.ndarray], up: str) -> None:
    """Learning curves, over the logarithm of the steps."""
    placed = _placed(axes.yaxis, up, np.array(list(series.values()), float), up == "loss" and None)
    for name, y, colour in zip(series, placed, (SOFT, ACCENT), strict=True):
        axes.plot(steps, y, "o-", color=colour, markersize=3, label=name, clip_on=False)
    axes.set_xscale("symlog", linthresh=steps[1], linscale=0.5)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="steps", xlim=(0, steps[-1]), **({} if up == "loss" else {"ylim": (0, 1)}))
    axes.legend(frameon=False)
    axes.grid(axis="y")


def alarms(axes: Axes, x: np.ndarray) -> None:
    """Marks along the top, for values that are not finite."""
    x = x[:: len(x) // 200 + 1]
    axes.plot(x, np.ones(len(x)), "|", color=_ALARM, transform=axes.get_xaxis_transform())


def histogram(edges: np.ndarray, shares: np.ndarray, across: str, what: str, log: bool) -> Draw:
    def draw(axes: Axes) -> None:
        axes.stairs(shares, _placed(axes.xaxis, across, edges, log), fill=True, color=ACCENT)
        axes.set(ylabel=f"% of {what}", ylim=(0, 1.05 * shares.max(initial=0) or 100))
        axes.grid(axis="y")

    return draw


def cosines(axes: Axes, names: Sequence[str], values: np.ndarray) -> None:
    """A heat map from -1 in red to 1 in blue."""
    axes.imshow(values, "RdBu", vmin=-1, vmax=1, interpolation="none")
    places = range(0, len(names), len(names) // 25 + 1)
    shown = [_short(names[place]) for place in places]
    axes.set_xticks(places, shown, rotation=90 if max(map(len, shown)) > 3 else 0)
    axes.set_yticks(places, shown)
    axes.tick_params(length=0, labelcolor=INK)
    axes.spines[:].set_visible(False)
    for (row, column), value in np.ndenumerate(values) if len(names) <= 12 else ():
        if np.isfinite(value):
            colour = "white" if abs(value) > 0.6 else "black"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, size=8)


def picture(axes: Axes, colours: np.ndarray) -> None:
    axes.imshow(colours)
    axes.set_axis_off()


def shades(count: int) -> list[str]:
    """From blue for the first to orange for the last."""
    import matplotlib

    places = matplotlib.colormaps["turbo"](np.linspace(0.12, 0.82, count))
    return [ACCENT] if count == 1 else [matplotlib.colors.to_hex(c) for c in 0.88 * places[:, :3]]


def _placed(axis: Axis, label: str, values: np.ndarray, log: bool | None = None) -> np.ndarray:
    """Set the axis up for these values, and give them as it can show them: zero at a log's foot."""
    from matplotlib import ticker

    values = _drawable(values)
    positive = values[values > 0]
    log = bool(positive.size) and (is_wide(values) if log is None else log)
    axis.set_label_text(f"{safe(label)} (log scale)" if log else safe(label))
    if not log:
        axis.set_major_locator(ticker.MaxNLocator(5))
        return values
    low = np.floor(np.log10(positive.min()) - (0.3 if (values == 0).any() else 0))
    high = max(np.ceil(np.log10(positive.max())), low + 1)
    name = "x" if axis is axis.axes.xaxis else "y"
    axis.axes.set(**{f"{name}scale": "log", f"{name}lim": (10**low, 10**high)})
    axis.set_ticks(10 ** np.arange(low, high + 1, (high - low) // 6 + 1))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(ticker.NullLocator())
    return np.where(values == 0, 10**low, values)


def _drawable(values: np.ndarray) -> np.ndarray:
    sizes = np.clip(np.abs(np.asarray(values, float)), 1 / _LIMIT, _LIMIT)
    return np.where(np.isfinite(values), np.sign(values) * sizes, np.nan)


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(np.arange(len(names)), [_short(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def _short(name: str) -> str:
    name, half = safe(name), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"
