"""Printing: users' text stays text, and counts and shapes read the same everywhere."""

import re
from collections.abc import Sequence
from typing import TextIO

from rich.console import Console

# Control characters, those that reorder or break a line, and bytes that were not valid text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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


def shape_text(shape: Sequence[int | None] | None) -> str:
    if shape is None:
        return ""
    return "×".join("?" if size is None else str(size) for size in shape) or "scalar"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def scored(measure: str, value: float) -> str:
    """A trial's measure, as in "an accuracy of 93%". R² is never given below 0."""
    if measure == "accuracy":
        return f"an accuracy of {value:.0%}"
    if measure == "loss":
        return f"a loss of {value:.3g}"
    shown = f"{value:.2f}" if value else "0 or less"
    return f"{'an' if measure == 'R²' else 'a'} {measure} of {shown}"
