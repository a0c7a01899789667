"""A result's attributions, in the user's terms: words, features, series and maps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gradscope.store import Stored
from gradscope.views.drawing.pictures import as_image
from gradscope.views.reading.examples import Sample, Samples, Series, feature_names
from gradscope.views.reading.values import Entry, entries, spaced

ADDING_UP = ("times-input", "integrated")
_MOST_MAPS = 8  # for one example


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
    series: dict[str, Series] = field(default_factory=dict)
    region: np.ndarray | None = None  # the part of the output that was explained, as a picture

    def scored(self) -> list[Scored]:
        """Whatever has a name, strongest first."""
        steps = [
            Scored(f"{name} at step {series.steps[row]}", "", float(series.scores[row, column]))
            for series in self.series.values()
            if series.scores is not None and len(series.steps)
            for column, name in enumerate(series.names)
            for row in [np.abs(series.scores[:, column]).argmax()]
        ]
        words = (word for text in self.texts.values() for word in text)
        return sorted([*self.features, *words, *steps], key=strength)


def method_of(result: Stored) -> str:
    return str(result.attrs.get("options", {}).get("method", "gradient"))


def attributions(result: Stored) -> list[Entry]:
    """The tensor to show for each input or map: for ids and categories, that of their scores."""
    tokens = {entry["name"]: entry for entry in entries(result, "tokens")}
    inputs = [entry for entry in entries(result, "input") if entry.get("layout") != "mask"]
    return entries(result, "gradcam") or [tokens.get(entry["name"], entry) for entry in inputs]


def beside(result: Stored, group: str, entry: Entry) -> str | None:
    """The path of this tensor's `words`, or of the flags for its `real` steps."""
    return next((e["path"] for e in entries(result, group) if e["name"] == entry["name"]), None)


def explained(result: Stored) -> Iterator[Explained]:
    """The first examples, with their inputs where those are kept."""
    samples, found = Samples(result), attributions(result)
    pictured = [entry for entry in found if len(entry["shape"]) > 2]
    shown = [e for e in found if e not in pictured or e in spaced(pictured, _MOST_MAPS)]
    records = {record["row"]: record for record in result.records.get("explained", [])}
    region = as_image(np.abs(result["region"][:])) if "region" in result else None
    region = None if region is None else np.asarray(region.any(axis=-1))
    places = zip(samples.rows or records, samples.positions or range(len(records)), strict=True)
    for row, position in places if found else ():
        record = {"row": row, "loss": float(result["examples/loss"][position])}
        record |= records.get(row, {}) | _classes(result, position)
        one, inputs = Explained(record, region=region), samples.inputs(row)
        for entry in shown:
            scores = np.asarray(result[entry["path"]][position], float)
            paths = (beside(result, group, entry) for group in ("words", "real"))
            words, real = (None if path is None else result[path][position] for path in paths)
            _add(one, entry, scores, input_of(entry, inputs), words, real, method_of(result))
        one.features.sort(key=strength)
        yield one


def _classes(result: Stored, position: int) -> Entry:
    """The class that was explained in this row, if it is one, and where."""
    if "examples/class" not in result:
        return {}
    classes, names = np.asarray(result["examples/class"][position]), result.attrs.get("classes", ())
    found: Entry = {}
    if classes.ndim == 1 and len(places := np.flatnonzero(classes >= 0)) == 1:
        found["position"] = int(places[0])
    if "examples/token" in result and (token := result["examples/token"][position]):
        return found | {"class": repr(token)}
    if len(numbers := np.unique(classes[classes >= 0]).tolist()) == 1:
        found["class"] = names[numbers[0]] if numbers[0] < len(names) else numbers[0]
    return found


def strength(one: Scored) -> float:
    """A key that sorts the strongest first, and what is not finite before those."""
    return -abs(one.score) if math.isfinite(one.score) else -math.inf


def input_of(entry: Entry, inputs: list[Sample]) -> Sample:
    """The input that a tensor belongs to. A layer's map goes with the first of a like shape."""
    if entry["group"] == "gradcam":
        suited = [
            s
            for s in inputs
            if s.values.size > 1 and (s.image is not None) == (len(entry["shape"]) > 2)
        ]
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
    one: Explained,
    entry: Entry,
    scores: np.ndarray,
    sample: Sample,
    words: np.ndarray | None,
    real: np.ndarray | None,
    method: str,
) -> None:
    name, flat = entry["name"], scores.ravel().tolist()
    matched, steps = sample.values.size == scores.size, ... if real is None else real
    counts = np.zeros(scores.shape, bool)
    counts[steps] = True
    if entry.get("layout") == "series":
        one.series[name] = Series.of(entry, sample.values if matched else None, scores, steps)
    elif entry["group"] == "gradcam" and scores.ndim == 1 and sample.is_series:
        values = sample.values.reshape(len(sample.values), -1)
        axis = 1 if sample.entry.get("steps_last") else 0
        places = np.linspace(0, len(scores), values.shape[axis], endpoint=False).astype(int)
        stretched = np.broadcast_to(np.expand_dims(scores[places], 1 - axis), values.shape)
        steps = steps if len(scores) == len(places) else ...
        one.series[name] = Series.of(sample.entry, values, stretched, steps)
    elif is_sequence(entry):
        if words is None and matched and sample.is_ids:
            ids = zip(sample.values.ravel(), flat, strict=True)
            numbers = np.array([str(int(n)) if n or score else "" for n, score in ids])
            words = numbers if sample.words is None else sample.words
        spelled = [f"#{n}" for n in range(len(flat))] if words is None else words.ravel()
        triples = zip(spelled, flat, counts.ravel(), strict=True)
        one.texts[name] = [Scored(str(w), "", score) for w, score, kept in triples if w and kept]
    elif entry["group"] == "gradcam":
        one.maps[name] = sample.image, scores.reshape(-1, *scores.shape[-2:]).max(axis=0)
    elif (channels := as_image(scores)) is not None:
        strongest = np.take_along_axis(channels, np.abs(channels).argmax(-1, keepdims=True), -1)
        one.maps[name] = sample.image, (channels if method in ADDING_UP else strongest).sum(-1)
    else:
        own = sample.entry if name == sample.entry["name"] else entry
        names, known = feature_names(own, scores.shape), matched or sample.values.size == 1
        for place in np.flatnonzero(counts).tolist():
            value = sample.value(place if matched else 0) if known else ""
            one.features.append(Scored(names[place], value, flat[place]))
