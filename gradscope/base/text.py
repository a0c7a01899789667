"""Printing: users' text stays text, and numbers and shapes read the same everywhere."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

# Control characters, those that reorder or break a line, and bytes that were not valid text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_GAP = 2


class Terminal(Console):
    """A console that interprets nothing in what it prints, and outlives its reader."""

    def __init__(self, stderr: bool = False, file: TextIO | None = None):
        super().__init__(
            stderr=stderr,
            file=file,
            width=100 if file else None,
            force_jupyter=False if file else None,
            color_system=None if file else "auto",
            markup=False,
            emoji=False,
            highlight=False,
        )

    def on_broken_pipe(self) -> None:
        self.quiet = True


def safe(value: object) -> str:
    """One line of text that a terminal will only print."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def safe_lines(value: object) -> str:
    return "\n".join(map(safe, str(value).split("\n")))


def plain(value: object, style: str = "") -> Text:
    return Text(safe(value), style)


def shape_text(shape: Sequence[int | None] | None) -> str:
    if shape is None:
        return ""
    return "×".join("?" if size is None else str(size) for size in shape) or "scalar"


def number(value: float | None, digits: int = 3) -> Text:
    if value is None:
        return Text()
    if 999.5 <= abs(value) < 999_999.5:
        return Text(f"{value:,.0f}")
    return Text(f"{value:.{digits}g}", "" if math.isfinite(value) else "bold red")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def labelled(label: str, text: str, style: str = "") -> RenderableType:
    """A paragraph that hangs from its label."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(plain(label, style), Text(safe_lines(text)))
    return grid


def table(
    columns: dict[str, Sequence[str | Text]], width: int, right: Iterable[str] = ()
) -> RenderableType:
    """A table from its columns, by heading. Empty columns are left out.

    Nothing is ever cut short: the first column holds names, which break at their dots to fit.
    """
    cells = {
        heading: [cell if isinstance(cell, Text) else plain(cell) for cell in column]
        for heading, column in columns.items()
        if any(column)
    }
    if not cells:
        return Text()
    first, *others = cells
    taken = sum(max(map(cell_len, [h, *map(str, cells[h])])) + _GAP for h in others)
    room = max(width - taken, 12)
    cells[first] = [Text(_broken(name.plain, room), name.style) for name in cells[first]]

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, _GAP - 1, 0, 0))
    for heading in cells:
        justify = "right" if heading in right else "left"
        grid.add_column(plain(heading), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in zip(*cells.values(), strict=True):
        grid.add_row(*row)
    return grid


def _broken(name: str, room: int) -> str:
    lines = [""]
    for part in re.split(r"(?=\.)", name):
        if lines[-1].strip() and cell_len(lines[-1] + part) > room:
            lines.append(" ")
        for character in part:
            if cell_len(lines[-1] + character) > room:
                lines.append(" ")
            lines[-1] += character
    return "\n".join(lines)
