"""A whole result in a terminal or a notebook: its heading and table, then notes and warnings."""

import io
from collections.abc import Collection, Iterator

from gradscope.base.errors import size_text
from gradscope.base.text import Terminal
from gradscope.store import Stored
from gradscope.store.result import main_tensors
from gradscope.views.drawing.blocks import Block, Text
from gradscope.views.drawing.spans import Span
from gradscope.views.kinds import view_of
from gradscope.views.render import html
from gradscope.views.render.markup import tag
from gradscope.views.render.terminal import draw, inline


def print_result(result: Stored, full: bool = False, said: Collection[str] = ()) -> None:
    """Without the notes that the reader has just seen, which are `said`."""
    draw(terminal := Terminal(), _blocks(result, terminal.width, full, said))
    if result.path:
        line = Span(f"Result: {result.path} ({size_text(result.path.stat().st_size)})", "bold")
        terminal.print()
        terminal.print(inline(line), soft_wrap=True)  # so that the path can be copied
        if others := _other_tensors(result):
            draw(terminal, [Text(", ".join(others), "Also holds:")])


def as_text(result: Stored) -> str:
    draw(terminal := Terminal(file=(text := io.StringIO())), _blocks(result, terminal.width))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def as_html(result: Stored) -> str:
    return str(tag("div", html.draw(_blocks(result, width=1000))))  # a browser wraps for itself


def warnings(result: Stored) -> list[Text]:
    return [Text(warning, Span("Warning:", "bold yellow")) for warning in result.warnings]


def _blocks(
    result: Stored, width: int, full: bool = False, said: Collection[str] = ()
) -> Iterator[Block]:
    view = view_of(result)
    title, facts = view.heading()
    table = list(view.table(width, full))  # a damaged file fails before anything is printed
    notes = [Text(note, Span("Note:", "cyan")) for note in result.notes if note not in said]
    yield from map(Text, [Span(title, "bold"), *facts])
    for part in (table, notes, warnings(result)):
        if part:
            yield from (Text(), *part)


def _other_tensors(result: Stored) -> list[str]:
    main = {entry["path"] for entry in main_tensors(result)}
    groups: dict[str, list[str]] = {}
    for entry in result.tensors:
        if entry["path"] not in main:
            groups.setdefault(entry["group"] or entry["path"], []).append(entry["path"])
    return [f"{group}/*" if len(paths) > 1 else paths[0] for group, paths in groups.items()]
