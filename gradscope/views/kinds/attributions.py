"""The gradients of inputs and layers. For a few rows, the answer itself: maps, words, features."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from gradscope.base.errors import listing
from gradscope.base.messages import Message
from gradscope.base.text import safe
from gradscope.store import Stored
from gradscope.views.drawing import charts
from gradscope.views.drawing.blocks import Block, Chart, Group, Section, Table, Text
from gradscope.views.drawing.pictures import (
    lies_over,
    outlined,
    overlay,
    strengths,
    strongest_part,
    tint,
)
from gradscope.views.drawing.spans import BARS, Inline, Span
from gradscope.views.reading import attributions, frames, records
from gradscope.views.reading.attributions import Explained, Scored, explained, method_of, strength
from gradscope.views.reading.examples import Samples, Series, feature_names
from gradscope.views.reading.records import is_wrong, objective_name, row_title, value_text
from gradscope.views.reading.values import entries
from gradscope.views.sections import checks, gradients
from gradscope.views.view import View

_METHODS = {
    "gradient": "the gradient",
    "times-input": "the gradient times the input",
    "smoothgrad": "SmoothGrad",
    "integrated": "integrated gradients",
    "gradcam": "Grad-CAM",
}
_FEW_ROWS, _FEATURES, _WORDS, _STRONGEST, _BAR = 8, 16, 400, 6, 20  # in a terminal
_FIRST_ROWS = 3
_MOST_PICTURES, _MOST_PANELS, _SIDE, _MOST_COLUMNS = 40, 12, 256, 1000


class Intermediate(View):
    command, title = "intermediate", "Intermediate gradients"
    headings = "layer", "output"

    @cached_property
    def shown(self) -> list[Explained]:
        return list(explained(self.result))

    @property
    def is_attribution(self) -> bool:
        """Whether the user asked what matters, and not for the gradients themselves."""
        of = self.result.attrs.get("options", {}).get("of", "loss")
        asked = method_of(self.result) != "gradient" or "check" in self.result.records
        return asked or (self._is_few and of.partition(":")[0] in ("class", "output", "function"))

    @property
    def _is_few(self) -> bool:
        return "examples/index" in self.result and len(self.result["examples/index"]) <= _FEW_ROWS

    def headline(self) -> Iterator[str]:
        if not (shown := self.shown):
            yield from super().headline()
        yield from (_example(one, self.result) for one in shown[:2])
        if len(shown) > 2 and (wrong := sum(is_wrong(one.record) for one in shown)):
            yield f"The model misclassifies {wrong} of the {len(shown)} examples shown."
        if verdict := checks.verdict(self.result):
            yield verdict

    def table(self, width: int, full: bool) -> Iterator[Block]:
        result = self.result
        shown = self.shown if self._is_few else self.shown[:_FIRST_ROWS] * self.is_attribution
        for one in shown:
            yield Text(Span(f"Row {records.caption(result, one.record)}", "bold"))
            yield from _answer(one)
            yield Text()
        if verdict := checks.verdict(result):
            yield from (Text(Span(verdict, "bold")), Text(checks.figures(result)), Text())
        if shown:
            if not self._is_few:
                yield Text(f"These are the first {len(shown)} rows. The result holds them all.")
            pictured = any(one.maps for one in shown)
            yield Text("`gradscope report` draws the maps." if pictured else _meaning(result))
            is_class = isinstance(shown[0].record.get("prediction"), str | int)
            if is_class and objective_name(result) == "loss":
                yield Text(
                    Message("For what speaks for the prediction, use {--of class:predicted}.")
                )
        if shown and self.is_attribution and not full:
            yield from gradients.remarks(result)
        else:
            yield from [Text()] if shown else []
            yield from gradients.table(result, full, *self.headings)

    def sections(self) -> Iterator[Block]:
        result, cards, pictures = self.result, [], 0
        for one in self.shown:
            if (pictures := pictures + len(one.maps) + 1) <= _MOST_PICTURES:
                cards.append(records.card(result, one, one.record))
        if not cards:  # beside attributions, the spread of the gradients' sizes says nothing
            yield from super().sections()
            return
        method = _METHODS.get(method_of(result), method_of(result))
        first = f", for the first {len(cards)}" if len(cards) < len(result["examples/loss"]) else ""
        lead = f"By {method}{first}. {_meaning(result)} Each example has its own scale."
        if any(
            lies_over(one.region, heat if image is None else image)
            for one in self.shown[:1]
            for image, heat in one.maps.values()
        ):
            lead += " The green line marks the part of the output that is explained."
        remarks = [replace(text, kind="remark") for text in gradients.remarks(result)]
        yield Section("Attributions", lead, [Group("cards", cards), *remarks])
        if verdict := checks.verdict(result):
            yield Section("Check", "", [Text(Span(verdict, "bold")), Text(checks.figures(result))])

    def plot(self) -> list[Chart]:
        panels = []
        for one in self.shown:
            facts = records.facts(self.result, one.record)
            said = ", ".join(
                f"{k} {v}" for k, v in facts.items() if k != objective_name(self.result)
            )
            title = f"{safe(row_title(one.record))}\n{safe(said)}"
            for image, heat in one.maps.values():
                colours = outlined(overlay(image, heat, _SIDE), one.region)
                panels.append(Chart(partial(charts.picture, colours=colours), (2.5, 2.3), title))
            drawn = [*map(charts.over_time, one.series.values())]
            drawn += map(charts.strongest, filter(None, [*one.texts.values(), one.features]))
            panels += (replace(chart, title=title) for chart in drawn)
        return panels[:_MOST_PANELS] or super().plot()


class Input(Intermediate):
    command, title = "input", "Input gradients"
    headings = "input", "shape"

    def frame(self) -> Iterator[frames.Frame]:
        """A column for each feature or step; or for a lone text, a row for each word."""
        result, samples = self.result, Samples(self.result)
        columns = frames.of_examples(result)
        found = attributions.attributions(result)
        lone_text = len(found) == 1 and attributions.is_sequence(found[0])
        if lone_text and (words := attributions.beside(result, "words", found[0])):
            return _by_words(frames.by_rows(result, columns), result, (words, found[0]["path"]))
        kept = {s.entry["name"]: s.entry for row in samples.rows[:1] for s in samples.inputs(row)}
        for entry in found:
            size = math.prod(shape := tuple(entry["shape"][1:]))
            if entry.get("layout") == "series" or (size <= _MOST_COLUMNS and len(shape) < 2):
                columns[entry["path"]] = feature_names(kept.get(entry["name"], entry), shape)
        return frames.by_rows(result, columns)


def _by_words(
    by_rows: Iterator[frames.Frame], result: Stored, paths: tuple[str, str]
) -> Iterator[frames.Frame]:
    for part, frame in frames.placed(by_rows):
        words, scores = (result[path][part].reshape(len(frame["index"]), -1) for path in paths)
        rows, places = np.nonzero(words != "")
        own = {"position": places, "word": words[rows, places], "score": scores[rows, places]}
        yield {heading: values[rows] for heading, values in frame.items()} | own


def _meaning(result: Stored) -> str:
    """What the sign of a score says."""
    method, target = method_of(result), f"the objective, {result.attrs.get('objective')}"
    if objective_name(result) == "score":
        target = "that class's score" + (
            f" over that of {rival}" if (rival := _rival(result)) else ""
        )
    if method == "gradcam":
        return "Red marks the places that count in favour."
    if method in attributions.ADDING_UP:
        return f"A positive score (red) adds to {target}, and a negative one (blue) takes from it."
    said = f"Raising a value with a positive score (red) raises {target}."
    if entries(result, "tokens"):
        said += " For a word or a category, the score is the size of the gradient."
    return said


def _rival(result: Stored) -> str | None:
    rival = result.attrs.get("options", {}).get("against")
    return f"class {rival!r}" if "examples/against" in result else None


def _example(one: Explained, result: Stored) -> str:
    record, split = one.record, result.attrs.get("split")
    subject = " for its loss" if objective_name(result) == "loss" else ""
    said = [f"In {row_title(record, split)}"]
    if record.get("prediction") is not None:
        wrong = f" though labelled {value_text(record['label'])}" if is_wrong(record) else ""
        said.append(f"predicted as {value_text(record['prediction'])}{wrong}")
    if record.get("class", record.get("prediction")) != record.get("prediction"):
        subject = (
            f" for {record['class']}"
            if isinstance(record["class"], str)
            else f" for class {record['class']}"
        )
    subject += f" against {rival}" if (rival := _rival(result)) else ""
    found = [f"{s.label} ({s.score:+.2g})" for s in one.scored()[:3] if s.score]
    places = filter(None, (strongest_part(heat) for _, heat in list(one.maps.values())[:1]))
    found += [f"at the {place} of the picture" for place in places]
    answer = (
        f"the strongest scores{subject} are {listing(found)}"
        if found
        else f"nothing counts in favour{subject}"
    )
    return f"{', '.join(said)}, {answer}."


def _answer(one: Explained) -> Iterator[Block]:
    if one.features:
        yield _features(one.features[:_FEATURES])
    if weaker := one.features[_FEATURES:]:
        yield Text(Span(f"and {len(weaker):,} weaker features", "dim"))
    yield from map(_series, one.series.values())
    for words in one.texts.values():
        yield from _text(words)
    for name, (_, heat) in one.maps.items():
        place = strongest_part(heat)
        yield Text(f"{name}: " + (f"strongest at the {place}" if place else "no positive score"))


def _series(series: Series) -> Table:
    """Each series' total and its strongest step, with a bar for every few steps."""
    assert series.scores is not None
    scores = series.scores if len(series.steps) else np.zeros((1, len(series.names)))
    parts = np.array([p.sum(axis=0) for p in np.array_split(scores, min(len(scores), _BAR + 4))])
    rows: list[list[Inline]] = []
    for column in np.argsort(-np.abs(scores).sum(axis=0), kind="stable")[:_FEATURES]:
        own, levels = scores[:, column], strengths(parts)[:, column]
        at = np.abs(own).argmax()
        peak = f"{own[at]:+.3g} at step {series.steps[at]}" if own[at] else ""
        bars: list[str] = [
            Span(BARS[round(7 * abs(n))], "red" if n > 0 else "blue") for n in levels
        ]
        rows.append([series.names[column], f"{own.sum():+.3g}", peak, bars])
    return Table.of(["series", "total", "strongest", "over time"], rows, right=["total"])


def _features(features: list[Scored]) -> Table:
    scores = np.nan_to_num([feature.score for feature in features], posinf=0, neginf=0)
    lengths = _BAR * scores / (np.abs(scores).max() or 1)
    columns: dict[str, list[str]] = {
        "feature": [feature.name for feature in features],
        "value": [feature.value[:40] for feature in features],
        "score": [f"{feature.score:+.3g}" for feature in features],
        "": [Span("█" * round(abs(n)), "red" if n > 0 else "blue") for n in lengths],
    }
    return Table(columns, right=["score"])


def _text(words: list[Scored]) -> Iterator[Text]:
    levels, parts = strengths(np.array([word.score for word in words])), list[str]()
    for word, level in zip(words[:_WORDS], levels, strict=False):
        parts += [Span(word.name, f"black on {tint(level)}"), " "]
    yield Text([*parts, "…"] if words[_WORDS:] else parts[:-1])
    best = sorted(words, key=strength)[:_STRONGEST]
    yield Text(", ".join(f"{word.name} {word.score:+.3g}" for word in best), "Strongest:")
