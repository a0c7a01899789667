"""Styled text, and numbers that read the same everywhere."""

import math
from typing import Self

Inline = str | list[str]
BARS = "▁▂▃▄▅▆▇█"


class Span(str):
    """Text with a style: any of bold, dim, code, a colour's name, and `on #rrggbb`."""

    style: str

    def __new__(cls, text: str, style: str = "") -> Self:
        span = str.__new__(cls, text)
        span.style = style
        return span


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return ""
    if 999.5 <= abs(value) < 999_999.5:
        return f"{value:,.0f}"
    return Span(f"{value:.{digits}g}", "" if math.isfinite(value) else "bold red")
