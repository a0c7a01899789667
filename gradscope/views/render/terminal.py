"""Blocks in a terminal."""

import re
from collections.abc import Iterable

from rich import box, table, text
from rich.cells import cell_len
from rich.console import RenderableType
from rich.padding import Padding

from gradscope.base.text import Terminal, safe, safe_lines
from gradscope.views.drawing.blocks import Block, Code, Group, Table, Text
from gradscope.views.drawing.spans import Inline, Span

_GAP = 2


def draw(terminal: Terminal, blocks: Iterable[Block], indent: int = 0) -> None:
    for block in blocks:
        if isinstance(block, Group):
            terminal.print(inline(block.title))
            draw(terminal, block.blocks, indent + 2)
            terminal.print()
        elif isinstance(block, Code):
            for line in block.text.split("\n"):
                terminal.print(text.Text(" " * (indent + 2) + safe(line), "cyan"), soft_wrap=True)
        elif isinstance(block, Text | Table):
            drawn = _text(block) if isinstance(block, Text) else _table(block, terminal.width)
            terminal.print(Padding.indent(drawn, indent) if indent else drawn)


def inline(content: Inline) -> text.Text:
    if isinstance(content, list):
        return text.Text.assemble(*map(inline, content))
    return text.Text(safe(content), content.style if isinstance(content, Span) else "")


def _text(block: Text) -> RenderableType:
    if not block.label:
        return inline(block.content)
    grid = table.Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(inline(block.label), text.Text(safe_lines("".join(block.content))))
    return grid


def _table(block: Table, width: int) -> RenderableType:
    """Nothing is ever cut short: the first column holds names, which break at their dots to fit."""
    if not (cells := {heading: list(map(inline, c)) for heading, c in block.columns.items()}):
        return ""
    first, *others = cells
    taken = sum(max(map(cell_len, [h, *map(str, cells[h])])) + _GAP for h in others)
    room = max(width - taken, 12)
    cells[first] = [text.Text(_broken(name.plain, room), name.style) for name in cells[first]]

    grid = table.Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, _GAP - 1, 0, 0)
    )
    for heading in cells:
        grid.add_column(
            inline(heading), justify="right" if heading in block.right else "left", overflow="fold"
        )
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
