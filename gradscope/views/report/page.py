"""The page: a part for each result, made of the sections that its contents allow."""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from gradscope.store import Stored
from gradscope.store.reader import intact
from gradscope.store.result import holds_samples
from gradscope.version import __version__
from gradscope.views import charts
from gradscope.views.markup import Html, folded, table, tag
from gradscope.views.report import answers, saving
from gradscope.views.report.attributions import attributions
from gradscope.views.report.curves import curves
from gradscope.views.report.distributions import distributions, examples
from gradscope.views.report.flow import gradient_flow
from gradscope.views.report.headlines import headline
from gradscope.views.report.sharing import shareable
from gradscope.views.results import RENDERERS, heading

_ANSWERS = (
    answers.findings,
    answers.top_examples,
    answers.influences,
    answers.shapes,
    answers.curvature,
    answers.comparison,
    curves,
)
_STATISTICS = (gradient_flow, examples, distributions)
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_REMARKS = 50


def write(results: list[Stored], path: Path, force: bool, samples: bool) -> None:
    saving.check(path, results, force)
    with charts.styled():
        page = _page([shareable(result, samples) for result in results])
    saving.save(path, page)


def _page(results: list[Stored]) -> Html:
    style = resources.files(__package__).joinpath("style.css").read_text("utf-8")
    head = [
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", "gradscope report"),
        tag("style", Html(style)),
    ]
    found = []
    for n, result in enumerate(results, 1):
        with intact(result):
            found.append(
                tag("li", tag("a", _title(result), href=f"#result-{n}"), ": ", headline(result))
            )
    parts = (tag("article", _part(r), id=f"result-{n}") for n, r in enumerate(results, 1))
    private = None
    if any(map(holds_samples, results)):
        private = tag("p.lead", "This page holds rows of the data. Share it as you would those.")
    body = [
        tag("header", tag("h1", "gradscope report"), tag("ul", found), private),
        tag("main", parts),
        tag("footer", f"Made by gradscope {__version__}. Row numbers count from 0 in the data."),
    ]
    return Html(f"{saving.OPENING}{''.join(head)}</head>{tag('body', body)}</html>\n")


def _title(result: Stored) -> str:
    command = str(result.attrs.get("command", "Result"))
    return RENDERERS[command][0] if command in RENDERERS else command


def _part(result: Stored) -> Iterator[Html]:
    title, *facts = (line.plain for line in heading(result, _title(result)))
    yield tag("h2", title)
    yield tag("p.lead", " · ".join([*facts, *([result.path.name] if result.path else [])]))
    yield from (tag("p.box.warning", text) for text in result.warnings[:_MOST_REMARKS])
    with intact(result):
        yield from (explained := list(attributions(result)))
        # Beside attributions, the spread of the gradients' sizes says nothing.
        for sections in _ANSWERS if explained else _ANSWERS + _STATISTICS:
            yield from sections(result)
    notes = [tag("p.remark", text) for text in result.notes[:_MOST_REMARKS]]
    rows = ([name, str(value)[:2000]] for name, value in result.attrs.items())
    yield folded("How it was computed", notes, table(["attribute", "value"], rows, "prose"))
