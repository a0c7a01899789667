"""The examples that a result keeps, in the user's terms."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gradscope.store import Stored
from gradscope.views.drawing.pictures import as_image
from gradscope.views.drawing.spans import number
from gradscope.views.reading.values import Entry, entries


@dataclass(frozen=True)
class Sample:
    """One input of one example."""

    entry: Entry
    values: np.ndarray
    words: np.ndarray | None = None
    joined: np.ndarray | None = None  # those words as one text

    @property
    def is_ids(self) -> bool:
        return self.entry.get("vocabulary") is not None and self.values.dtype != object

    @property
    def image(self) -> np.ndarray | None:
        return None if self.is_ids or self.is_series else as_image(self.values)

    @property
    def is_series(self) -> bool:
        return self.entry.get("layout") == "series"

    @property
    def text(self) -> str | None:
        """If it is a text or a sequence of ids, and no mere category."""
        flat = self.values.ravel()
        if self.words is not None and flat.size > 1:
            joined = self.words if self.joined is None else self.joined
            return " ".join(filter(None, joined.ravel()))
        if self.is_ids and flat.size > 1:
            return "ids " + " ".join(str(int(n)) for n in np.trim_zeros(flat))
        text = " ".join(flat) if flat.dtype == object else ""
        return text if text.count(" ") > 2 or self.entry.get("layout") == "text" else None

    def value(self, place: int) -> str:
        value = self.values.flat[place]
        return value if isinstance(value, str) else number(float(value), 4)


class Samples:
    """The kept examples, by row number. An input that only marks the padding is left out."""

    def __init__(self, result: Stored, group: str = "samples") -> None:
        self._result = result
        self._entries = [e for e in entries(result, f"{group}/x") if e.get("layout") != "mask"]
        self._spelled = [
            {entry["name"]: entry["path"] for entry in entries(result, f"{group}/{form}")}
            for form in ("words", "text")
        ]
        self.split: str | None = result.attrs.get(group.replace("samples", "split"))
        self.rows: list[int] = result[f"{group}/index"][:].tolist() if self._entries else []
        self.positions: list[int] = result[f"{group}/position"][:].tolist() if self.rows else []
        names = result[f"{group}/name"][:] if f"{group}/name" in result else ()
        self.names: dict[int, str] = dict(zip(self.rows, names, strict=False))

    def inputs(self, row: int) -> list[Sample]:
        def kept(path: str | None) -> np.ndarray | None:
            at = self.rows.index(row)
            return path and self._result[path][at : at + 1][0, ...]  # type: ignore[return-value]

        shown = self._entries if row in self.rows else []
        return [
            Sample(e, np.asarray(kept(e["path"])), *(kept(s.get(e["name"])) for s in self._spelled))
            for e in shown
        ]

    def excerpt(self, row: int, most: int) -> str:
        """The start of the row's text, if it has words."""
        worded = (s for s in self.inputs(row) if s.words is not None or not s.is_ids)
        text = " ".join(" | ".join(filter(None, (sample.text for sample in worded))).split())
        return text if len(text) <= most else f"{text[: most - 1]}…"


def feature_names(entry: Entry, shape: tuple[int, ...]) -> list[str]:
    """For each value of a row of this input."""
    size, names = math.prod(shape), entry.get("feature_names") or ()
    if len(names) == size:
        return list(names)
    if entry.get("series_names"):
        own, series = entry["series_names"], 0 if entry.get("steps_last") else -1
        places = np.ndindex(*shape, *[1] * (len(shape) == 1))
        return [f"{own[at[series]]}[{at[~series]}]" for at in places]
    return (
        [entry["name"]] if size == 1 else [f"{entry['name']}{list(i)}" for i in np.ndindex(shape)]
    )


class Series(NamedTuple):
    """Values and scores have a row for each step, and a column for each name."""

    names: list[str]
    steps: np.ndarray  # their numbers, without the padding
    values: np.ndarray | None
    scores: np.ndarray | None = None

    @classmethod
    def of(
        cls, entry: Entry, values: np.ndarray | None, scores: np.ndarray | None, real: object = ...
    ) -> Self:
        """`real` indexes the steps."""
        if entry.get("steps_last"):
            values, scores = (a if a is None else a.T for a in (values, scores))
        like = np.asarray(scores if values is None else values)
        name, count, length = entry["name"], like[0].size, len(like)
        numbered = [f"{name}[{n}]" for n in range(count)] if count > 1 else [name]
        steps = np.arange(length)[real]  # type: ignore[call-overload]
        parts = (a if a is None else a.reshape(length, count)[steps] for a in (values, scores))
        return cls(list(entry.get("series_names") or numbered), steps, *parts)
