"""The examples that a result keeps, and their attributions, in the user's terms."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gradscope.store import Stored
from gradscope.views.drawing.pictures import as_image
from gradscope.views.drawing.spans import number
from gradscope.views.reading.values import Entry, entries, spaced

ADDING_UP = ("times-input", "integrated")
_MOST_MAPS = 8  # for one example


@dataclass(frozen=True)
class Sample:
    """One input of one example."""

    entry: Entry
    values: np.ndarray
    words: np.ndarray | None = None

    @property
    def is_ids(self) -> bool:
        return self.entry.get("vocabulary") is not None and self.values.dtype != object

    @property
    def image(self) -> np.ndarray | None:
        return None if self.is_ids else as_image(self.values)

    @property
    def text(self) -> str | None:
        """If it is a text or a sequence of ids, and no mere category."""
        flat = self.values.ravel()
        if self.words is not None and flat.size > 1:
            return " ".join(filter(None, self.words.ravel()))
        if self.is_ids and flat.size > 1:
            return "ids " + " ".join(str(int(n)) for n in np.trim_zeros(flat))
        text = " ".join(flat) if flat.dtype == object else ""
        return text if text.count(" ") > 2 else None

    def value(self, place: int) -> str:
        value = self.values.flat[place]
        return value if isinstance(value, str) else number(float(value), 4)


class Samples:
    """The kept examples, by row number."""

    def __init__(self, result: Stored, group: str = "samples") -> None:
        self._result, self._entries = result, entries(result, f"{group}/x")
        self._words = {entry["name"]: entry["path"] for entry in entries(result, f"{group}/words")}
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
            Sample(e, np.asarray(kept(e["path"])), kept(self._words.get(e["name"]))) for e in shown
        ]


def feature_names(entry: Entry, shape: tuple[int, ...]) -> list[str]:
    """For each value of a row of this input."""
    size, names = math.prod(shape), entry.get("feature_names") or ()
    if len(names) == size:
        return list(names)
    return (
        [entry["name"]] if size == 1 else [f"{entry['name']}{list(i)}" for i in np.ndindex(shape)]
    )


class Scored(NamedTuple):
    """A feature with its value, or a word."""

    name: str
    value: str
    score: float

    @property
    def label(self) -> str:
        return f"{self.name} = {self.value}" if self.value else self.name


@dataclass(frozen=True)
class Explained:
    record: Entry
    features: list[Scored] = field(default_factory=list)  # of all the inputs, strongest first
    texts: dict[str, list[Scored]] = field(default_factory=dict)  # in order, without padding
    # Each is a picture and its heat.
    maps: dict[str, tuple[np.ndarray | None, np.ndarray]] = field(default_factory=dict)


def method_of(result: Stored) -> str:
    return str(result.attrs.get("options", {}).get("method", "gradient"))


def attributions(result: Stored) -> list[Entry]:
    """The tensor to show for each input or map: for ids and categories, that of their scores."""
    tokens = {entry["name"]: entry for entry in entries(result, "tokens")}
    return entries(result, "gradcam") or [
        tokens.get(e["name"], e) for e in entries(result, "input")
    ]


def words_of(result: Stored, entry: Entry) -> str | None:
    return next((e["path"] for e in entries(result, "words") if e["name"] == entry["name"]), None)


def explained(result: Stored) -> Iterator[Explained]:
    """The first examples, with their inputs where those are kept."""
    samples, found = Samples(result), attributions(result)
    pictured = [entry for entry in found if len(entry["shape"]) > 2]
    shown = [e for e in found if e not in pictured or e in spaced(pictured, _MOST_MAPS)]
    records = {record["row"]: record for record in result.records.get("explained", [])}
    places = zip(samples.rows or records, samples.positions or range(len(records)), strict=True)
    for row, position in places if found else ():
        record = {"row": row, "loss": float(result["examples/loss"][position])}
        record |= records.get(row, {})
        if "examples/class" in result and result["examples/class"].ndim == 1:
            record["class"] = class_name(result, int(result["examples/class"][position]))
        one, inputs = Explained(record), samples.inputs(row)
        for entry in shown:
            scores = np.asarray(result[entry["path"]][position], float)
            words, sample = words_of(result, entry), input_of(entry, inputs)
            _add(one, entry, scores, sample, words and result[words][position], method_of(result))
        one.features.sort(key=strength)
        yield one


def class_name(result: Stored, number: int) -> str | int:
    names = result.attrs.get("classes") or ()
    return names[number] if 0 <= number < len(names) else number


def strength(one: Scored) -> float:
    """A key that sorts the strongest first, and what is not finite before those."""
    return -abs(one.score) if math.isfinite(one.score) else -math.inf


def input_of(entry: Entry, inputs: list[Sample]) -> Sample:
    """The input that a tensor belongs to. A layer's map goes with the first of a like shape."""
    if entry["group"] == "gradcam":
        suited = [s for s in inputs if (s.image is not None) == (len(entry["shape"]) > 2)]
    else:
        names = [entry["name"], *(entry["name"].rpartition(sign)[0] for sign in "@:")]
        suited = [s for name in names for s in inputs if s.entry["name"] == name]
        crossed = [s for name in names for s in inputs if s.entry["name"] in name.split("+")]
        if crossed and not suited:
            return _cross(entry, list({id(sample): sample for sample in crossed}.values()))
    return (suited or inputs or [Sample(entry, np.empty(0))])[0]


def _cross(entry: Entry, parts: list[Sample]) -> Sample:
    single = all(part.values.size == 1 for part in parts)
    values = [", ".join(part.value(0) for part in parts)] if single else []
    return Sample(entry, np.array(values, object))


def is_sequence(entry: Entry) -> bool:
    along = entry["group"] == "tokens" or (entry["group"] == "gradcam" and len(entry["shape"]) == 2)
    return along and math.prod(entry["shape"][1:]) > 1


def _add(
    one: Explained, entry: Entry, scores: np.ndarray, sample: Sample, words: object, method: str
) -> None:
    name, flat = entry["name"], scores.ravel().tolist()
    matched = sample.values.size == scores.size
    if is_sequence(entry):
        if words is None and matched and sample.is_ids:
            ids = zip(sample.values.ravel(), flat, strict=True)
            numbers = [str(int(n)) if n or score else "" for n, score in ids]
            words = numbers if sample.words is None else sample.words
        spelled = [f"#{n}" for n in range(len(flat))] if words is None else np.ravel(words)  # type: ignore[call-overload]
        one.texts[name] = [Scored(w, "", s) for w, s in zip(spelled, flat, strict=True) if w]
    elif entry["group"] == "gradcam":
        one.maps[name] = sample.image, scores.reshape(-1, *scores.shape[-2:]).max(axis=0)
    elif (channels := as_image(scores)) is not None:
        strongest = np.take_along_axis(channels, np.abs(channels).argmax(-1, keepdims=True), -1)
        one.maps[name] = sample.image, (channels if method in ADDING_UP else strongest).sum(-1)
    else:
        own = sample.entry if name == sample.entry["name"] else entry
        for place, feature in enumerate(feature_names(own, scores.shape)):
            known = matched or sample.values.size == 1
            value = sample.value(place if matched else 0) if known else ""
            one.features.append(Scored(feature, value, flat[place]))
