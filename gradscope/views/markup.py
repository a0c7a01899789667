"""HTML, built so that whatever is not made by `tag` is escaped."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from gradscope.base.text import number, safe

_EMPTY = {"br", "img", "meta", "link"}


class Html(str):
    """Markup that is safe to place in a page."""


def tag(name: str, /, *children: Any, **attributes: object) -> Html:
    """An element; "p.note" has the class note. Children may be nested, and None is left out."""
    name, *classes = name.split(".")
    attributes["class"] = " ".join(filter(None, classes)) or None
    written = "".join(
        f' {key.replace("_", "-")}="{html.escape(_attribute(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>" + ("" if name in _EMPTY else f"{join(children)}</{name}>"))


def join(children: Any) -> Html:
    if isinstance(children, Html):
        return children
    if isinstance(children, Iterable) and not isinstance(children, str):
        return Html("".join(map(join, children)))
    return Html("" if children is None else html.escape(safe(children)))


def _attribute(value: Any) -> str:
    return f"{value:.1f}" if isinstance(value, float) else safe(value)


def digits(value: float | None) -> str:
    return number(value).plain


def section(title: str, lead: str | None, *children: Any) -> Html:
    return tag("section", tag("h3", title), lead and tag("p.lead", lead), children)


def figure(title: str, picture: Any, caption: Any = None) -> Html:
    return tag("figure", tag("h4", title), picture, caption and tag("figcaption", caption))


def table(headings: Sequence[Any], rows: Iterable[Sequence[Any]], kind: str = "") -> Html:
    head = tag("thead", tag("tr", (tag("th", heading) for heading in headings)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scroll", tag(f"table.{kind}", head, body))


def folded(summary: str, *children: Any) -> Html:
    return tag("details", tag("summary", summary), children)
