"""Charts as a matplotlib figure, or as SVG for a page."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from gradscope.base.text import safe_lines
from gradscope.views.drawing.blocks import Chart
from gradscope.views.drawing.charts import ACCENT, INK, RULE, SOFT
from gradscope.views.render.markup import Html

# In a page, these give way to the style sheet's colours, which follow light and dark.
_THEME = {"ink": INK, "soft": SOFT, "rule": RULE, "accent": ACCENT}
_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": SOFT,
    "axes.facecolor": "none",
    "axes.labelcolor": INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.color": RULE,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "gradscope",
    "text.color": INK,
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
    "xtick.color": SOFT,
    "ytick.color": SOFT,
    "ytick.labelcolor": INK,
}
_WIDEST = 11  # inches


class Plot(Figure):
    """A figure that a notebook shows even where pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        with _styled():
            self.savefig(png := io.BytesIO(), format="png", dpi=110)
        return png.getvalue()


@contextmanager
def _styled() -> Iterator[None]:
    """Around making or saving a figure. What is not finite is drawn, not warned of."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(), np.errstate(all="ignore"):  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # in a page, the browser's fonts draw the text
        yield


def figure(charts: Sequence[Chart]) -> Plot:
    """Panels of the widest chart's size, as many in a row as fit, with room for their titles."""
    width, height = max(chart.size for chart in charts)
    height += 0.25 * max(chart.title.count("\n") + 1 if chart.title else 0 for chart in charts)
    columns = min(int(_WIDEST // width), len(charts))
    rows = -(-len(charts) // columns)
    with _styled():
        plot = Plot((width * columns, height * rows), layout="constrained")
        for place, chart in enumerate(charts, 1):
            chart.draw(axes := plot.add_subplot(rows, columns, place))
            axes.set_title(safe_lines(chart.title))
    return plot


@lru_cache(128)  # a page looks at its charts before it draws them
def svg(chart: Chart) -> Html:
    """Without its title, which a page sets as text."""
    with _styled():
        plot = figure([replace(chart, title="")])
        plot.savefig(text := io.StringIO(), format="svg", transparent=True)
    body = re.sub(r"(?s)^.*?<svg|<(metadata|style)\b.*?</\1>", "", text.getvalue())
    for name, colour in _THEME.items():
        body = re.sub(rf"(fill|stroke): {colour}(?=[^<>]*>)", rf"\1: var(--{name})", body)
    return Html(f'<svg class="chart" role="img"{body}')
