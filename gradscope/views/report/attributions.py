"""Attributions: over the images or words that they explain, or as bars for features."""

from collections.abc import Iterator

import numpy as np

from gradscope.store import Stored
from gradscope.views import charts
from gradscope.views.examples import METHODS, Explained, Scored, explained, meaning, method_of
from gradscope.views.markup import Html, digits, section, tag
from gradscope.views.pictures import coloured, element, overlay, strengths
from gradscope.views.plots import bars_height, scored_bars
from gradscope.views.report.cards import LARGE, caption

_MOST_PICTURES, _MOST_WORDS = 40, 512


def attributions(result: Stored) -> Iterator[Html]:
    cards, pictures = [], 0
    for one in explained(result):
        if (pictures := pictures + len(one.maps) + 1) <= _MOST_PICTURES:
            parts = tag("div.parts", _parts(one))
            cards.append(tag("div.card.explained", caption(result, one.record), parts))
    if cards:
        method = METHODS.get(method_of(result), method_of(result))
        first = f", for the first {len(cards)}" * (len(cards) < len(result["examples/loss"]))
        lead = f"By {method}{first}. {meaning(result)} Each example has its own scale."
        yield section("Attributions", lead, tag("div.cards", cards))


def _parts(one: Explained) -> Iterator[Html]:
    shown = None
    for name, (image, heat) in one.maps.items():
        if image is not None and not np.array_equal(image, shown):  # type: ignore[arg-type]
            yield tag("figure", element(coloured(shown := image, LARGE), "the input"))
        title = tag("figcaption", name) if len(one.maps) > 1 else None
        yield tag("figure", element(overlay(image, heat, LARGE), name), title)
    for name, words in one.texts.items():
        yield tag("figure", _words(words), tag("figcaption", name) if len(one.texts) > 1 else None)
    if one.features:
        scored_bars(axes := charts.panel(4.9, bars_height(one.features)), one.features)
        yield tag("figure.features", charts.svg(axes))


def _words(words: list[Scored]) -> Html:
    levels = strengths(np.array([word.score for word in words]))
    marks = [(_tinted(word, level), " ") for word, level in zip(words, levels, strict=True)]
    more = len(words) - _MOST_WORDS
    return tag("p.tokens", marks[:_MOST_WORDS], f"… and {more:,} more" * (more > 0))


def _tinted(word: Scored, level: float) -> Html:
    if not np.isfinite(word.score):
        return tag("mark.bad", word.name, title=digits(word.score))
    colour = f"rgb(var(--{'up' if level > 0 else 'down'})/{0.7 * abs(level):.2f})"
    return tag("mark", word.name, title=digits(word.score), style=f"background:{colour}")
