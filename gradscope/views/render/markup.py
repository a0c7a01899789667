"""HTML, built so that whatever is not made by `tag` is escaped."""

import html
from collections.abc import Iterable
from typing import Any

from gradscope.base.text import safe

_EMPTY = {"br", "img", "meta", "link"}


class Html(str):
    """Markup that is safe to place in a page."""


def tag(name: str, /, *children: Any, **attributes: object) -> Html:
    """An element; "p.note" has the class note. Children may be nested, and None is left out."""
    name, *classes = name.split(".")
    attributes["class"] = " ".join(filter(None, classes)) or None
    written = "".join(
        f' {key.replace("_", "-")}="{html.escape(safe(value))}"'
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
