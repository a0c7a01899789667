"""Every chart, drawn by matplotlib, for `Result.plot` and for the report."""

import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from gradscope.base.text import number, safe
from gradscope.views.markup import Html

# In a page, these give way to the style sheet's colours, which follow light and dark.
_THEME = {"ink": "#1b2130", "soft": "#5a6375", "rule": "#e0e3e9", "accent": "#2a62d4"}
_INK, _SOFT, _RULE, _ACCENT = _THEME.values()
UP, DOWN, _ALARM = "#eb4014", "#1a6bf2", "#d63a3a"
_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": _SOFT,
    "axes.facecolor": "none",
    "axes.labelcolor": _INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.color": _RULE,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "gradscope",
    "text.color": _INK,
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
    "xtick.color": _SOFT,
    "ytick.color": _SOFT,
    "ytick.labelcolor": _INK,
}
_LIMIT = 1e100  # matplotlib's arithmetic on limits overflows near float64's own
_BUCKETS, _MARKED_POINTS, _LONGEST_NAME = 80, 24, 44


class Chart(Figure):
    """A figure that a notebook shows even where pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        with styled():
            self.savefig(png := io.BytesIO(), format="png", dpi=110)
        return png.getvalue()


@contextmanager
def styled() -> Iterator[None]:
    """Around making or saving a figure. What is not finite is drawn, not warned of."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(), np.errstate(all="ignore"):  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # in a page, the browser's fonts draw the text
        yield


def panels(count: int, width: float, height: float, columns: int = 1) -> tuple[Chart, list[Axes]]:
    """Each panel has this size in inches."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Chart((width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, n + 1) for n in range(count)]


def panel(width: float, height: float) -> Axes:
    return panels(1, width, height)[1][0]


def svg(axes: Axes) -> Html:
    """The axes' figure, to stand inside a page."""
    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    figure.savefig(text := io.StringIO(), format="svg", transparent=True)
    body = re.sub(r"(?s)^.*?<svg|<(metadata|style)\b.*?</\1>", "", text.getvalue())
    for name, colour in _THEME.items():
        body = re.sub(rf"(fill|stroke): {colour}(?=[^<>]*>)", rf"\1: var(--{name})", body)
    return Html(f'<svg class="chart" role="img"{body}')


def is_wide(values: np.ndarray) -> bool:
    """Whether these are sizes that span over a decade, and so want a logarithmic axis."""
    finite = values[np.isfinite(values)]
    positive = finite[finite > 0]
    return bool(positive.size and finite.min() >= 0 and positive.max() / 20 > positive.min())


def bars(
    axes: Axes, names: Sequence[str], values: np.ndarray, label: str, signed: bool = True
) -> None:
    """A bar for each name, downwards, on one scale."""
    colours = np.where(values > 0, UP, DOWN).tolist() if signed else _ACCENT
    drawn = axes.barh(np.arange(len(names)), np.nan_to_num(_drawable(values)), 0.72, color=colours)
    axes.bar_label(
        drawn, [number(value).plain for value in values.tolist()], padding=3, color=_SOFT
    )
    axes.axvline(0, color=_SOFT, linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.3)
    axes.set_xlim(left=None if (values < 0).any() else 0)
    axes.set_xticks([])
    axes.spines[["left", "bottom"]].set_visible(False)
    _name_rows(axes, names)
    axes.set_xlabel(safe(label))


def spreads(axes: Axes, names: Sequence[str], spread: np.ndarray, bad: np.ndarray) -> None:
    """For each name a dot in a bar, on a line. `spread` holds the low, middle, high and largest."""
    low, middle, high, most = _placed(axes.xaxis, "norm", spread, log=True).T
    rows = np.arange(len(names))
    axes.hlines(rows, low, most, _ACCENT, linewidth=1, alpha=0.6)
    axes.hlines(rows, low, high, _ACCENT, linewidth=8, alpha=0.3)
    axes.plot(middle, rows, "o", color=_ACCENT, markersize=5, clip_on=False, gid="dots")
    _name_rows(axes, names)
    for text, is_bad in zip(axes.get_yticklabels(), bad, strict=True):
        text.set_color(_ALARM if is_bad else _INK)
    axes.grid(axis="x")


def dots(
    axes: Axes, x: np.ndarray, y: np.ndarray, across: str, up: str, counted: bool = False
) -> None:
    x, y = _placed(axes.xaxis, across, x, False if counted else None), _placed(axes.yaxis, up, y)
    axes.plot(x, y, "o", color=_ACCENT, markersize=3, markeredgewidth=0, alpha=0.7, clip_on=False)
    axes.grid(axis="y")


def lines(
    axes: Axes, x: np.ndarray, series: Mapping[str, np.ndarray], across: str, up: str
) -> None:
    """Broken where a value is not finite. A long line keeps its spikes."""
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


def alarms(axes: Axes, x: np.ndarray) -> None:
    """Marks along the top, for values that are not finite."""
    x = x[:: len(x) // 200 + 1]
    axes.plot(x, np.ones(len(x)), "|", color=_ALARM, transform=axes.get_xaxis_transform())


def histogram(
    axes: Axes, edges: np.ndarray, shares: np.ndarray, across: str, up: str, log: bool
) -> None:
    axes.stairs(shares, _placed(axes.xaxis, across, edges, log), fill=True, color=_ACCENT)
    axes.set(ylabel=up, ylim=(0, 1.05 * shares.max(initial=0) or 100))
    axes.grid(axis="y")


def cosines(axes: Axes, names: Sequence[str], values: np.ndarray) -> None:
    """A heat map from -1 in red to 1 in blue."""
    axes.imshow(values, "RdBu", vmin=-1, vmax=1, interpolation="none")
    places = range(0, len(names), len(names) // 25 + 1)
    shown = [_short(names[place]) for place in places]
    axes.set_xticks(places, shown, rotation=90 * (max(map(len, shown)) > 3))
    axes.set_yticks(places, shown)
    axes.tick_params(length=0, labelcolor=_INK)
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
    places = matplotlib.colormaps["turbo"](np.linspace(0.12, 0.82, count))
    return (
        [matplotlib.colors.to_hex(c) for c in 0.88 * places[:, :3]]
        if count > 1
        else [_ACCENT] * count
    )


def _placed(axis: Axis, label: str, values: np.ndarray, log: bool | None = None) -> np.ndarray:
    """Set the axis up for these values, and give them as it can show them: zero at a log's foot."""
    values = _drawable(values)
    positive = values[values > 0]
    log = bool(positive.size) and (is_wide(values) if log is None else log)
    axis.set_label_text(safe(label) + " (log scale)" * log)
    if not log:
        axis.set_major_locator(ticker.MaxNLocator(5))
        return values
    low = np.floor(np.log10(positive.min()) - 0.3 * (values == 0).any())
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
