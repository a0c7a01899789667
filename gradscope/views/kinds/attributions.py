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
from gradscope.views.drawing.pictures import overlay, strengths, tint
from gradscope.views.drawing.spans import Span
from gradscope.views.reading import examples, frames, records
from gradscope.views.reading.examples import Explained, Scored, explained, strength
from gradscope.views.reading.records import is_wrong, objective_name, row_title, value_text
from gradscope.views.reading.values import entries
from gradscope.views.sections import gradients
from gradscope.views.view import View

_METHODS = {
    "gradient": "the gradient",
    "times-input": "the gradient times the input",
    "smoothgrad": "SmoothGrad",
    "integrated": "integrated gradients",
    "gradcam": "Grad-CAM",
}
_FEW_ROWS, _FEATURES, _WORDS, _STRONGEST, _BAR = 8, 16, 400, 6, 20  # in a terminal
_MOST_PICTURES, _MOST_PANELS, _SIDE, _MOST_COLUMNS = 40, 12, 256, 1000


class Intermediate(View):
    command, title = "intermediate", "Intermediate gradients"
    headings = "layer", "output"

    @cached_property
    def shown(self) -> list[Explained]:
        return list(explained(self.result))

    def headline(self) -> Iterator[str]:
        if not (shown := self.shown):
            yield from super().headline()
        subject = " for its loss" if objective_name(self.result) == "loss" else ""
        yield from (_example(one, subject) for one in shown[:2])
        if len(shown) > 2 and (wrong := sum(is_wrong(one.record) for one in shown)):
            yield f"The model misclassifies {wrong} of the {len(shown)} examples shown."

    def table(self, width: int, full: bool) -> Iterator[Block]:
        result = self.result
        few = "examples/index" in result and len(result["examples/index"]) <= _FEW_ROWS
        for one in (shown := self.shown if few else []):
            yield Text(Span(f"Row {records.caption(result, one.record)}", "bold"))
            if one.features:
                yield _features(one.features[:_FEATURES])
            if weaker := one.features[_FEATURES:]:
                yield Text(Span(f"and {len(weaker):,} weaker features", "dim"))
            for words in one.texts.values():
                yield from _text(words)
            if one.features or one.texts:
                yield Text()
        if shown:
            pictured = any(one.maps for one in shown)
            yield Text("`gradscope report` draws the maps." if pictured else _meaning(result))
            is_class = isinstance(shown[0].record.get("prediction"), str | int)
            if is_class and objective_name(result) == "loss":
                yield Text(
                    Message("For what speaks for the prediction, use {--of class:predicted}.")
                )
            yield Text()
        yield from gradients.table(result, full, *self.headings)

    def sections(self) -> Iterator[Block]:
        result, cards, pictures = self.result, [], 0
        for one in self.shown:
            if (pictures := pictures + len(one.maps) + 1) <= _MOST_PICTURES:
                cards.append(records.card(result, one, one.record))
        if not cards:  # beside attributions, the spread of the gradients' sizes says nothing
            yield from super().sections()
            return
        method = _METHODS.get(examples.method_of(result), examples.method_of(result))
        first = f", for the first {len(cards)}" if len(cards) < len(result["examples/loss"]) else ""
        lead = f"By {method}{first}. {_meaning(result)} Each example has its own scale."
        yield Section("Attributions", lead, [Group("cards", cards)])

    def plot(self) -> list[Chart]:
        panels = []
        for one in self.shown:
            facts = records.facts(self.result, one.record)
            said = ", ".join(
                f"{k} {v}" for k, v in facts.items() if k != objective_name(self.result)
            )
            title = f"{safe(row_title(one.record))}\n{safe(said)}"
            for image, heat in one.maps.values():
                draw = partial(charts.picture, colours=overlay(image, heat, _SIDE))
                panels.append(Chart(draw, (2.5, 2.3), title))
            for scored in filter(None, [*one.texts.values(), one.features]):
                panels.append(replace(charts.strongest(scored), title=title))
        return panels[:_MOST_PANELS] or super().plot()


class Input(Intermediate):
    command, title = "input", "Input gradients"
    headings = "input", "shape"

    def frame(self) -> Iterator[frames.Frame]:
        """A column for each feature; or for a lone text, a row for each word."""
        result, samples = self.result, examples.Samples(self.result)
        columns = frames.of_examples(result)
        found = examples.attributions(result)
        lone_text = len(found) == 1 and examples.is_sequence(found[0])
        if lone_text and (words := examples.words_of(result, found[0])):
            return _by_words(frames.by_rows(result, columns), result, (words, found[0]["path"]))
        kept = {s.entry["name"]: s.entry for row in samples.rows[:1] for s in samples.inputs(row)}
        for entry in found:
            if math.prod(shape := tuple(entry["shape"][1:])) <= _MOST_COLUMNS and len(shape) < 2:
                own = kept.get(entry["name"], entry)
                columns[entry["path"]] = examples.feature_names(own, shape)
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
    method, target = examples.method_of(result), f"the objective, {result.attrs.get('objective')}"
    if objective_name(result) == "score":
        target = "that class's score"
    if method == "gradcam":
        return "Red marks the places that count in favour."
    if method in examples.ADDING_UP:
        return f"A positive score (red) adds to {target}, and a negative one (blue) takes from it."
    said = f"Raising a value with a positive score (red) raises {target}."
    if entries(result, "tokens"):
        said += " For a word or a category, the score is the size of the gradient."
    return said


def _example(one: Explained, subject: str) -> str:
    said = row_title(record := one.record)
    if record.get("prediction") is not None:
        said += f" is predicted as {value_text(record['prediction'])}"
        if is_wrong(record):
            said += f", though labelled {value_text(record['label'])}"
    scored = [*one.features, *(word for words in one.texts.values() for word in words)]
    strongest = listing(f"{s.label} ({s.score:+.2g})" for s in sorted(scored, key=strength)[:3])
    return f"{said}; the strongest scores{subject} are {strongest}." if strongest else f"{said}."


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
