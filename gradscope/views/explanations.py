"""For a few rows of an attribution, the answer itself: features or words, with their scores."""

from collections.abc import Iterator

import numpy as np
from rich.console import RenderableType
from rich.style import Style
from rich.text import Text

from gradscope.base.messages import Message
from gradscope.base.text import labelled, plain, table
from gradscope.store import Stored
from gradscope.views.examples import Scored, explained, meaning, strength
from gradscope.views.pictures import strengths, tint
from gradscope.views.scores import caption, objective_name
from gradscope.views.summary import gradient_table

FEW_ROWS = 8
_FEATURES, _WORDS, _STRONGEST, _BAR = 16, 400, 6, 20


def input_table(result: Stored, width: int, full: bool) -> Iterator[RenderableType]:
    few = "examples/index" in result and len(result["examples/index"]) <= FEW_ROWS
    shown = list(explained(result)) if few else []
    for one in shown:
        yield plain(caption(result, one.record), "bold")
        if one.features:
            yield _features(one.features[:_FEATURES], width)
            if more := max(0, len(one.features) - _FEATURES):
                yield Text(f"and {more:,} weaker features", "dim")
        for words in one.texts.values():
            yield from _text(words)
        if one.features or one.texts:
            yield Text()
    if shown:
        pictured = any(one.maps for one in shown)
        yield plain("`gradscope report` draws the maps." if pictured else meaning(result))
        is_class = isinstance(shown[0].record.get("prediction"), str | int)
        if is_class and objective_name(result) == "loss":
            yield plain(Message("For what speaks for the prediction, use {--of class:predicted}."))
        yield Text()
    yield from gradient_table(result, width, full)


def _features(features: list[Scored], width: int) -> RenderableType:
    scores = np.array([feature.score for feature in features])
    lengths = np.nan_to_num(
        _BAR * scores / (np.abs(scores[np.isfinite(scores)]).max(initial=0) or 1),
        posinf=0,
        neginf=0,
    )
    columns: dict[str, list[str | Text]] = {
        "feature": [feature.name for feature in features],
        "value": [feature.value[:40] for feature in features],
        "score": [f"{feature.score:+.3g}" for feature in features],
        "": [Text("█" * round(abs(n)), "red" if n > 0 else "blue") for n in lengths],
    }
    return table({**columns}, width, right=["score"])


def _text(words: list[Scored]) -> Iterator[RenderableType]:
    levels = strengths(np.array([word.score for word in words]))
    styles = (Style(color="black", bgcolor=tint(level)) for level in levels)
    parts = [Text(plain(word.name).plain, style) for word, style in zip(words, styles, strict=True)]
    yield Text(" ").join(parts[:_WORDS] + [Text("…")] * (len(parts) > _WORDS))
    best = sorted(words, key=strength)[:_STRONGEST]
    yield labelled("Strongest:", ", ".join(f"{word.name} {word.score:+.3g}" for word in best))
