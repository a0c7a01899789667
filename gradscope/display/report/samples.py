"""The inputs that a result keeps, shown as pictures, tokens, text or features."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradscope.display.report.markup import Html, digits, table, tag
from gradscope.display.report.pictures import as_image, overlay, strengths, thumbnail
from gradscope.display.report.values import Entry, entries
from gradscope.store import Result

_MOST_INPUTS = 3
_MOST_TOKENS = 256
_MOST_CHARACTERS = 200
_MOST_FEATURES = 8
_OVERLAY_SIDE = 112


@dataclass(frozen=True)
class Sample:
    """One input of one example."""

    entry: Entry
    values: np.ndarray

    @property
    def is_ids(self) -> bool:
        return self.entry.get("vocabulary") is not None and self.values.dtype != object

    @property
    def image(self) -> np.ndarray | None:
        return None if self.is_ids else as_image(self.values)

    def show(self, side: int) -> Html:
        if (image := self.image) is not None:
            return thumbnail(image, side, self.entry["name"])
        flat = self.values.ravel()
        if flat.dtype == object:
            text = " ".join(flat[:_MOST_CHARACTERS])
            return tag("p.excerpt", text[:_MOST_CHARACTERS], "…" * (len(text) > _MOST_CHARACTERS))
        if self.is_ids:
            words = [str(int(n)) for n in np.trim_zeros(flat)[: 2 * _MOST_FEATURES + 1]]
            more = len(words) > 2 * _MOST_FEATURES
            return tag("p.excerpt", "ids ", " ".join(words[: 2 * _MOST_FEATURES]), " …" * more)
        names = self.entry.get("feature_names")
        words = [
            f"{names[i]} {digits(float(value))}" if names else digits(float(value))
            for i, value in enumerate(flat[:_MOST_FEATURES])
        ]
        return tag("p.excerpt", ", ".join(words), ", …" * (flat.size > _MOST_FEATURES))

    def under(self, heat: np.ndarray, text: str) -> Html:
        """A (height, width) map over this picture, or over a blank."""
        image = self.image
        return overlay(heat[..., None] * 0 if image is None else image, heat, _OVERLAY_SIDE, text)

    def tokens(self, scores: np.ndarray) -> Html:
        """Each id, coloured by its score; or each position, where the ids are not known."""
        scores = scores.ravel()
        known = self.is_ids and self.values.size == scores.size
        words = self.values.ravel() if known else np.arange(scores.size)
        # Padding that is masked has no score, and would hide the rest.
        used = np.flatnonzero((scores != 0) | (known & (words != 0)))
        kept = np.arange(used[0], used[-1] + 1) if used.size else np.arange(scores.size)
        levels = strengths(scores)
        marks = (
            (_tinted(f"{'' if known else '#'}{int(words[i])}", scores[i], levels[i]), " ")
            for i in kept[:_MOST_TOKENS]
        )
        more = len(kept) - _MOST_TOKENS
        return tag("p.tokens", marks, f"… and {more:,} more" * (more > 0))

    def features(self, scores: np.ndarray) -> Html:
        """The entries of this input with the largest scores."""
        names, flat, levels = self.entry.get("feature_names"), scores.ravel(), strengths(scores)
        rows = []
        for i in np.argsort(-np.nan_to_num(np.abs(flat), nan=np.inf))[:_MOST_FEATURES]:
            place = tuple(map(int, np.unravel_index(i, scores.shape)))
            name = names[i] if names and len(names) == flat.size else str(list(place))
            known = self.values.shape == scores.shape and self.values.dtype != object
            value = digits(float(self.values[place])) if known else None
            rows.append([name, value, _tinted(digits(flat[i]), flat[i], levels[place])])
        return table(["feature", "value", "score"], rows, "features")


def _tinted(text: str, score: float, level: float) -> Html:
    if not np.isfinite(score):
        return tag("mark.bad", text, title=digits(score))
    colour = f"rgb(var(--{'up' if level > 0 else 'down'})/{0.7 * abs(level):.2f})"
    return tag("mark", text, title=digits(score), style=f"background:{colour}")


class Samples:
    """The kept examples, by row number."""

    def __init__(self, result: Result, group: str = "samples") -> None:
        self._result, self._entries = result, entries(result, f"{group}/x")
        self.rows: list[int] = result[f"{group}/index"][:].tolist() if self._entries else []
        self.positions: list[int] = result[f"{group}/position"][:].tolist() if self.rows else []

    def inputs(self, row: int) -> list[Sample]:
        if row not in self.rows:
            return []
        at = self.rows.index(row)
        return [Sample(e, self._result[e["path"]][at : at + 1][0, ...]) for e in self._entries]

    def card(self, row: int, side: int, *facts: Any) -> Html:
        shown = [sample.show(side) for sample in self.inputs(row)[:_MOST_INPUTS]]
        return tag("div.card", shown, tag("b", f"row {row}"), (tag("div", f) for f in facts if f))
