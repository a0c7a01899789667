"""Printing a whole result: a heading, its command's table, then notes and warnings."""

import io
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from gradscope.base.errors import size_text
from gradscope.base.text import Terminal, counted, labelled, plain
from gradscope.store import Stored
from gradscope.store.lazy import blocks
from gradscope.store.result import main_tensors
from gradscope.views.curvature import curvature_table
from gradscope.views.explanations import input_table
from gradscope.views.findings import findings_table
from gradscope.views.groups import groups_table
from gradscope.views.history import history_table
from gradscope.views.scores import influence_table, rank_table
from gradscope.views.shapes import shapes_table
from gradscope.views.summary import gradient_table

# A renderer takes the result, the terminal's width, and whether to list every row.
Renderer = Callable[[Stored, int, bool], Iterable[RenderableType]]

# The title and the table of each command.
RENDERERS: dict[str, tuple[str, Renderer]] = {
    "aggregate": ("Aggregate gradients", gradient_table),
    "per-example": ("Per-example gradients", gradient_table),
    "intermediate": ("Intermediate gradients", input_table),
    "input": ("Input gradients", input_table),
    "shapes": ("Gradient shapes", shapes_table),
    "track": ("Gradient history", history_table),
    "history": ("Gradient history", history_table),
    "doctor": ("Diagnosis", findings_table),
    "curvature": ("Curvature", curvature_table),
    "compare": ("Comparison", groups_table),
    "rank": ("Top examples", rank_table),
    "influence": ("Influence", influence_table),
}


def sections(
    result: Stored, width: int, full: bool = False, said: Collection[str] = ()
) -> list[list[RenderableType]]:
    """Without the notes that the reader has just seen."""
    command = result.attrs.get("command", "")
    title, renderer = RENDERERS.get(command, (command, gradient_table))
    notes = [labelled("Note:", note, "cyan") for note in result.notes if note not in said]
    parts = heading(result, title), renderer(result, width, full), notes, warnings(result)
    return [section for part in parts if (section := list[RenderableType](part))]


def as_text(result: Stored) -> str:
    _print(Terminal(file=(text := io.StringIO())), result)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _print(
    terminal: Terminal, result: Stored, full: bool = False, said: Collection[str] = ()
) -> None:
    for i, section in enumerate(sections(result, terminal.width, full, said)):
        if i:
            terminal.print()
        for part in section:
            terminal.print(part)


def print_result(result: Stored, full: bool = False, said: Collection[str] = ()) -> None:
    _print(terminal := Terminal(), result, full, said)
    if result.path:
        size = size_text(result.path.stat().st_size)
        terminal.print()
        # Unwrapped, so that the path can be copied.
        terminal.print(plain(f"Result: {result.path} ({size})", "bold"), soft_wrap=True)
        if others := _other_tensors(result):
            terminal.print(labelled("Also holds:", ", ".join(others)))


def warnings(result: Stored) -> list[RenderableType]:
    return [labelled("Warning:", warning, "bold yellow") for warning in result.warnings]


def heading(result: Stored, title: str) -> Iterator[Text]:
    model, data, objective = (result.attrs.get(name) for name in ("model", "data", "objective"))
    if isinstance(model, str):
        title += f" of {Path(model).name}"
    if isinstance(data, str):
        title += f" on {Path(data).name}"
    yield plain(title, "bold")

    facts = []
    if "examples/index" in result:
        facts.append(counted(len(result["examples/index"]), "example"))
    if isinstance(objective, str):
        facts.append(f"objective: {objective}")
    if "examples/loss" in result and (losses := result["examples/loss"]).size:
        with np.errstate(all="ignore"):
            total = sum(block.sum(dtype=np.float64) for block in blocks(losses))
        facts.append(f"mean {total / losses.size:.4g}")
    if facts:
        yield plain(", ".join(facts))


def _other_tensors(result: Stored) -> list[str]:
    main = {entry["path"] for entry in main_tensors(result)}
    groups: dict[str, list[str]] = {}
    for entry in result.tensors:
        if entry["path"] not in main:
            groups.setdefault(entry["group"] or entry["path"], []).append(entry["path"])
    return [f"{group}/*" if len(paths) > 1 else paths[0] for group, paths in groups.items()]
