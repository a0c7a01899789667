"""The page: a part for each result, made of its view's sections."""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import numpy as np

from gradscope.base.text import counted
from gradscope.store import Stored
from gradscope.store.reader import intact
from gradscope.store.result import holds_samples
from gradscope.version import __version__
from gradscope.views.drawing.blocks import Folded, Table, Text
from gradscope.views.kinds import view_of
from gradscope.views.render.html import draw
from gradscope.views.render.markup import Html, tag
from gradscope.views.report import saving
from gradscope.views.report.repeats import without_repeats
from gradscope.views.report.sharing import shareable
from gradscope.views.view import View

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write(results: list[Stored], path: Path, force: bool, samples: bool) -> None:
    saving.check(path, results, force)
    saving.save(path, _page([shareable(result, samples) for result in results]))


def _page(results: list[Stored]) -> Html:
    style = resources.files(__package__).joinpath("style.css").read_text("utf-8")
    head = [
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", "gradscope report"),
        tag("style", Html(style)),
    ]
    found, parts, drawn = [], [], set[str]()
    for n, result in enumerate(results, 1):
        with intact(result), np.errstate(all="ignore"):  # what is not finite is drawn
            view = view_of(result)
            found.append(
                tag("li", tag("a", view.title, href=f"#result-{n}"), ": ", _headline(view))
            )
            parts.append(tag("article", _part(view, drawn), id=f"result-{n}"))
    private = None
    if any(map(holds_samples, results)):
        private = tag("p.lead", "This page holds rows of the data. Share it as you would those.")
    body = [
        tag("header", tag("h1", "gradscope report"), tag("ul", found), private),
        tag("main", parts),
        tag("footer", f"Made by gradscope {__version__}. Row numbers count from 0 in the data."),
    ]
    return Html(f"{saving.OPENING}{''.join(head)}</head>{tag('body', body)}</html>\n")


def _headline(view: View) -> str:
    said, warnings = " ".join(view.headline()) or "No gradient.", view.result.warnings
    return f"{said} See its {counted(len(warnings), 'warning')}." if warnings else said


def _part(view: View, drawn: set[str]) -> Iterator[Html]:
    result, (title, facts) = view.result, view.heading()
    yield tag("h2", title)
    yield tag("p.lead", " · ".join([*facts, result.path.name] if result.path else facts))
    yield from (tag("p.box.warning", text) for text in result.warnings)
    yield draw(without_repeats(view.sections(), drawn))
    notes = [Text(text, kind="remark") for text in result.notes]
    values = [str(value)[:2000] for value in result.attrs.values()]
    attributes = Table({"attribute": list(result.attrs), "value": values}, kind="prose")
    yield draw([Folded("How it was computed", [*notes, attributes])])
