"""What is on an example's card in a page: pictures, texts, named values and attributions."""

import base64
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

from gradscope.views.drawing import charts
from gradscope.views.drawing.blocks import Chart
from gradscope.views.drawing.pictures import coloured, outlined, overlay, strengths
from gradscope.views.drawing.spans import number
from gradscope.views.reading.attributions import Explained, Scored
from gradscope.views.reading.examples import Sample, Series, feature_names
from gradscope.views.render.markup import Html, tag

_LARGE, _SMALL = 160, 104  # pixels
_MOST_PICTURES, _MOST_CHARACTERS, _MOST_VALUES, _MOST_WORDS = 3, 400, 30, 512


def inputs(samples: list[Sample], small: bool) -> Iterator[Html]:
    pictures, pairs, count = 0, [], 0
    for sample in samples:
        if (image := sample.image) is not None:
            if (pictures := pictures + 1) <= _MOST_PICTURES:
                yield _image(coloured(image, _SMALL if small else _LARGE), sample.entry["name"])
        elif sample.is_series:
            yield _chart(charts.over_time(Series.of(sample.entry, sample.values, None), small=True))
        elif (text := sample.text) is not None:
            yield tag(
                "p.excerpt", text[:_MOST_CHARACTERS], "…" if text[_MOST_CHARACTERS:] else None
            )
        else:
            count += sample.values.size
            names = feature_names(sample.entry, sample.values.shape)[:_MOST_VALUES]
            pairs += [[tag("dt", n), tag("dd", sample.value(i)[:80])] for i, n in enumerate(names)]
    if pairs:
        more = count - _MOST_VALUES
        yield tag("dl", pairs[:_MOST_VALUES], tag("dt", f"and {more:,} more") if more > 0 else None)


def attributions(one: Explained) -> Iterator[Html]:
    shown = None
    for name, (image, heat) in one.maps.items():
        if image is not None and not np.array_equal(image, shown):  # type: ignore[arg-type]
            colours = outlined(coloured(shown := image, _LARGE), one.region)
            yield tag("figure", _image(colours, "the input"))
        title = tag("figcaption", name) if len(one.maps) > 1 else None
        yield tag("figure", _image(outlined(overlay(image, heat, _LARGE), one.region), name), title)
    for name, words in one.texts.items():
        yield tag("figure", _words(words), tag("figcaption", name) if len(one.texts) > 1 else None)
    yield from (_chart(charts.over_time(series)) for series in one.series.values())
    if one.features:
        yield _chart(charts.strongest(one.features))


def _chart(chart: Chart) -> Html:
    from gradscope.views.render.figures import svg  # a notebook's table needs no matplotlib

    return tag("figure.features", svg(chart))


def _words(words: list[Scored]) -> Html:
    levels = strengths(np.array([word.score for word in words]))
    marks = [(_tinted(word, level), " ") for word, level in zip(words, levels, strict=True)]
    more = len(words) - _MOST_WORDS
    return tag("p.tokens", marks[:_MOST_WORDS], f"… and {more:,} more" if more > 0 else None)


def _tinted(word: Scored, level: float) -> Html:
    if not np.isfinite(word.score):
        return tag("mark.bad", word.name, title=number(word.score))
    colour = f"rgb(var(--{'up' if level > 0 else 'down'})/{0.7 * abs(level):.2f})"
    return tag("mark", word.name, title=number(word.score), style=f"background:{colour}")


def _image(colours: np.ndarray, text: str) -> Html:
    png = io.BytesIO()
    Image.fromarray((np.nan_to_num(colours) * 255).round().astype(np.uint8)).save(png, "PNG")
    data = base64.b64encode(png.getvalue()).decode()
    return tag("img", src=f"data:image/png;base64,{data}", alt=text)
