"""Charts as inline SVG. Their colours come from the style sheet."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gradscope.display.report.markup import Html, tag
from gradscope.display.report.scales import Scale

_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 20, 12, 44
_BUCKETS = 80  # a longer line keeps the lowest and the highest point of each
_MARKED_POINTS = 24


class Chart:
    def __init__(self, x: Scale, y: Scale, width: int = 480, height: int = 260) -> None:
        self.x, self.y, self._width, self._height = x, y, width, height
        self._floor = height - _BOTTOM

    def draw(self, *marks: Any) -> Html:
        return tag(
            "svg.chart",
            self._axes(),
            marks,
            viewBox=f"0 0 {self._width} {self._height}",
            role="img",
            aria_label=f"{self.y.label} against {self.x.label}",
        )

    def bars(self, edges: np.ndarray, heights: np.ndarray) -> Html:
        left, tops = self._across(self.x.at(edges)), self._up(self.y.at(heights))
        steps = (
            f"M{a:.1f} {self._floor}V{min(top, self._floor - 1):.1f}H{b - 0.6:.1f}V{self._floor}"
            for a, b, top, height in zip(left[:-1], left[1:], tops, heights, strict=True)
            if height
        )
        return tag("path.bars", d="".join(steps))

    def dots(self, x: np.ndarray, y: np.ndarray, kind: str = "cloud") -> Html:
        places = zip(self._across(self.x.at(x)), self._up(self.y.at(y)), strict=True)
        path = "".join(f"M{a:.1f} {b:.1f}h0" for a, b in places if np.isfinite(a + b))
        return tag(f"path.dots.{kind}", d=path)

    def line(self, x: np.ndarray, y: np.ndarray, name: str, colour: str | None = None) -> Html:
        """Broken where a value is not finite."""
        kept = _outline(y)
        places = np.column_stack([self._across(self.x.at(x[kept])), self._up(self.y.at(y[kept]))])
        path, joined = "", False
        for a, b in places:
            if known := np.isfinite(a + b):
                path += f"L{a:.1f} {b:.1f}" if joined else f"M{a:.1f} {b:.1f}h0"
            joined = known
        dots = self.dots(x, y, "points") if len(x) <= _MARKED_POINTS else None
        style = colour and f"color:{colour}"
        return tag("g.series", tag("title", name), tag("path.line", d=path), dots, style=style)

    def alarms(self, x: np.ndarray) -> Html | None:
        """Marks along the top, for values that are not finite."""
        path = "".join(f"M{a:.0f} 1v9" for a in np.unique(self._across(self.x.at(x)).round()))
        return tag("path.alarm", tag("title", "NaN or infinite"), d=path) if path else None

    def _across(self, share: Any) -> Any:
        return _LEFT + share * (self._width - _LEFT - _RIGHT)

    def _up(self, share: Any) -> Any:
        return self._floor - share * (self._floor - _TOP)

    def _axes(self) -> Iterator[Html]:
        end = self._width - _RIGHT
        for share, text in self.y.ticks():
            yield tag("path.grid", d=f"M{_LEFT} {self._up(share):.1f}H{end}")
            yield tag("text.end", text, x=_LEFT - 6, y=self._up(share) + 4)
        for share, text in self.x.ticks():
            yield tag("path.axis", d=f"M{self._across(share):.1f} {self._floor}v4")
            yield tag("text", text, x=self._across(share), y=self._floor + 18)
        yield tag("path.axis", d=f"M{_LEFT} {self._floor}H{end}")
        yield tag("text.label", self.x.label, x=self._across(0.5), y=self._height - 6)
        yield tag("text.label", self.y.label, transform=f"translate(12 {self._up(0.5)})rotate(-90)")


def _outline(y: np.ndarray) -> Any:
    """The positions that keep a line's spikes and gaps."""
    if len(y) <= 2 * _BUCKETS:
        return slice(None)
    buckets = np.array_split(np.arange(len(y)), _BUCKETS)
    extremes = [part[pick(y[part])] for part in buckets for pick in (np.argmin, np.argmax)]
    return np.unique([0, *extremes, len(y) - 1])


def shades(names: list[str]) -> dict[str, str]:
    """A colour for each name, from blue for the first to orange for the last."""
    hues = np.linspace(265, 55, len(names))
    return {n: f"oklch(var(--tone) .15 {hue:.0f})" for n, hue in zip(names, hues, strict=True)}


def legend(colours: Mapping[str, str]) -> Html:
    keys = (tag("li", tag("i", style=f"background:{c}"), name) for name, c in colours.items())
    return tag("ul.legend", keys)
