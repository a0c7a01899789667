"""Blocks as HTML. What a notebook shows carries its own style, as only a report has a sheet."""

from collections.abc import Iterable

from gradscope.views.drawing.blocks import (
    Block,
    Card,
    Chart,
    Code,
    Folded,
    Group,
    Legend,
    Section,
    Table,
    Text,
)
from gradscope.views.drawing.spans import Inline, Span
from gradscope.views.render import cards
from gradscope.views.render.markup import Html, join, tag

# A terminal's colours would be too dark or too light on one of the two themes.
_STYLES = {
    "bold": "font-weight:600",
    "dim": "opacity:.65",
    "black": "color:black",
    "red": "color:var(--error,#e5484d)",
    "yellow": "color:var(--warning,#c27c0e)",
    "cyan": "color:#1596b0",
    "blue": "color:#3b7bf2",
    "green": "color:#2f9e57",
}


def draw(blocks: Iterable[Block]) -> Html:
    return join(map(_block, blocks))


def _block(block: Block) -> Html:
    match block:
        case Text(content, label, kind):
            first, *others = (
                content.split("\n") if label and isinstance(content, str) else [content]
            )
            lines = _inline(first), [(tag("br"), line) for line in others]
            lead = (_inline(label), " ") if label else None
            return tag(f"div.text.{kind}", lead, lines, style="min-height:.6em")
        case Code(lines):
            return tag("pre.scroll", tag("code", [(line, tag("br")) for line in lines.split("\n")]))
        case Table(columns, right, kind):
            sides = [f"text-align:{'right' if name in right else 'left'}" for name in columns]
            head = _row("th", columns, sides)
            body = (_row("td", row, sides) for row in zip(*columns.values(), strict=True))
            return tag("div.scroll", tag(f"table.{kind}", tag("thead", head), tag("tbody", body)))
        case Chart(_, _, title, caption):
            from gradscope.views.render.figures import svg  # a notebook's table needs no matplotlib

            above, below = title and tag("h4", title), caption and tag("figcaption", caption)
            return tag("figure", above, svg(block), below)
        case Legend(colours):
            keys = (tag("li", tag("i", style=f"background:{c}"), n) for n, c in colours.items())
            return tag("ul.legend", keys)
        case Card(title, row, facts, shown, small):
            name = tag("b", title, title=f"row {row}")
            caption = tag("div.caption", name, (tag("div", _inline(fact)) for fact in facts))
            if isinstance(shown, list):
                kind = "div.card.small" if small else "div.card"
                return tag(kind, caption, cards.inputs(shown, small))
            return tag("div.card.explained", caption, tag("div.parts", cards.attributions(shown)))
        case Group(kind, blocks, title):
            return tag(f"div.{kind}", title and tag("h4", _inline(title)), draw(blocks))
        case Section(title, lead, blocks):
            return tag("section", tag("h3", title), lead and tag("p.lead", lead), draw(blocks))
        case Folded(summary, blocks):
            return tag("details", tag("summary", summary), draw(blocks))


def _row(name: str, cells: Iterable[Inline], sides: list[str]) -> Html:
    return tag("tr", (tag(name, _inline(c), style=s) for c, s in zip(cells, sides, strict=True)))


def _inline(content: Inline) -> Html:
    if isinstance(content, list):
        return join(map(_inline, content))
    if not isinstance(content, Span) or not content.style:
        return join(content)
    if content.style == "code":
        return tag("code", content)
    words, _, background = content.style.partition(" on ")
    rules = [_STYLES[word] for word in words.split()]
    rules += [f"background:{background}"] if background else []
    return tag("span", content, style=";".join(rules))
