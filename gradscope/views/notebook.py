"""What a command prints, as HTML for a notebook."""

from rich.console import RenderableType
from rich.padding import Padding
from rich.style import Style
from rich.table import Table
from rich.text import Text

from gradscope.store import Stored
from gradscope.views.markup import Html, tag
from gradscope.views.results import sections

_WIDTH = 1000  # a browser wraps for itself
# Those of a terminal would be too dark or too light on one of the two themes.
_COLOURS = {
    "red": "#e5484d",
    "yellow": "#c27c0e",
    "cyan": "#1596b0",
    "blue": "#3b7bf2",
    "green": "#2f9e57",
}


def as_html(result: Stored) -> str:
    parts = (
        tag("div", map(_block, part), style="margin:.5em 0") for part in sections(result, _WIDTH)
    )
    return str(tag("div", parts))


def _block(part: RenderableType) -> Html:
    if isinstance(part, Padding):
        return tag("div", _block(part.renderable), style="margin-left:1.5em")
    if not isinstance(part, Table):
        return tag("div", _inline(part), style="min-height:.6em")
    rows = list(zip(*(column.cells for column in part.columns), strict=True))
    if not part.show_header:
        return tag("div", ([_inline(cell), " "] for row in rows for cell in row))
    sides = [f"text-align:{column.justify}" for column in part.columns]

    def line(name: str, cells: list[RenderableType]) -> Html:
        return tag(
            "tr", (tag(name, _inline(c), style=s) for c, s in zip(cells, sides, strict=True))
        )

    head = line("th", [column.header for column in part.columns])
    return tag("table", tag("thead", head), tag("tbody", (line("td", list(row)) for row in rows)))


def _inline(text: RenderableType) -> Html:
    assert isinstance(text, Text)
    if text.spans:
        edges = sorted({edge for span in text.spans for edge in span[:2]})
        pieces = [p for p in text.divide(edges) if p]
        inner = [_inline(Text(p.plain, p.spans[0].style if p.spans else "")) for p in pieces]
    else:
        inner = [tag("span", line, tag("br") if n else None) for n, line in _lines(text.plain)]
    return tag("span", inner, style=_css(text.style) or None)


def _lines(text: str) -> list[tuple[int, str]]:
    """Each with the number of those that follow it."""
    lines = text.split("\n")
    return list(zip(range(len(lines) - 1, -1, -1), lines, strict=True))


def _css(given: str | Style) -> str:
    style = Style.parse(given) if isinstance(given, str) else given
    rules = ["font-weight:600"] * bool(style.bold) + ["opacity:.65"] * bool(style.dim)
    rules += [f"color:{_COLOURS.get(style.color.name, style.color.name)}"] if style.color else []
    rules += [f"background:{style.bgcolor.name}"] if style.bgcolor else []
    return ";".join(rules)
