"""Attributions, laid over the images or tokens that they explain."""

from collections.abc import Iterator

import numpy as np

from gradscope.display.report.markup import Html, digits, section, tag
from gradscope.display.report.pictures import as_image
from gradscope.display.report.samples import Sample, Samples
from gradscope.display.report.values import Entry, entries, spaced
from gradscope.display.scores import objective_name
from gradscope.store import Result

_MOST_MAPS = 8  # for one example
_MOST_PICTURES = 48
_SIDE = 112
_METHODS = {
    "gradient": "The gradient at each input",
    "times-input": "The gradient times the input",
    "smoothgrad": "SmoothGrad",
    "integrated": "Integrated gradients",
    "gradcam": "Grad-CAM",
}
_ADDING_UP = ("times-input", "integrated")


def attributions(result: Result) -> Iterator[Html]:
    samples = Samples(result)
    tokens = {entry["name"]: entry for entry in entries(result, "tokens")}
    found = entries(result, "gradcam") or [
        tokens.get(entry["name"], entry) for entry in entries(result, "input")
    ]
    if not found or not samples.rows:
        return
    method = result.attrs.get("options", {}).get("method", "gradient")
    shown = spaced(found, _MOST_MAPS)
    places = list(zip(samples.rows, samples.positions, strict=True))
    cards = []
    for row, position in places[: _MOST_PICTURES // (len(shown) + 1)]:
        inputs = samples.inputs(row)
        parts, seen = [], set()
        for entry in shown:
            scores = np.asarray(result[entry["path"]][position], float)
            sample = _explained(entry, scores, inputs)
            name = sample.entry["name"]
            if name not in seen and (sample.image is not None or sample.values.dtype == object):
                parts.append(tag("figure", sample.show(_SIDE)))
            seen.add(name)
            caption = tag("figcaption", entry["name"]) if len(shown) > 1 else None
            parts.append(tag("figure", _drawn(entry, scores, sample, method), caption))
        facts = tag("div", tag("b", f"row {row}"), _facts(result, position))
        cards.append(tag("div.card.explained", tag("div.parts", parts), facts))
    lead = f"{_METHODS.get(method, method)}, for the first examples. {_key(method, bool(tokens))}"
    if len(shown) < len(found):
        lead += f" {len(shown)} of {len(found):,} maps are shown."
    yield section("Attributions", lead, tag("div.cards", cards))


def _key(method: str, has_tokens: bool) -> str:
    if method == "gradcam":
        return "Red marks the places that count in favour."
    if method in _ADDING_UP:
        key = "Red adds to the objective and blue takes from it, on each map's own scale."
    else:
        key = "Raising a red value raises the objective, and a blue one lowers it."
        key += " For a token, red is the size of its gradient." * has_tokens
    return key


def _facts(result: Result, position: int) -> str:
    facts = f" · {objective_name(result)} {digits(result['examples/loss'][position])}"
    if "examples/class" in result:
        facts = f" · class {result['examples/class'][position]}{facts}"
    return facts


def _explained(entry: Entry, scores: np.ndarray, inputs: list[Sample]) -> Sample:
    """The input that a map belongs to. A layer's map goes with the first that suits its shape."""
    if entry["group"] == "gradcam":
        suited = [s for s in inputs if (s.image is not None) == (scores.ndim > 1)]
    else:
        names = [entry["name"], *(entry["name"].rpartition(sign)[0] for sign in "@:")]
        suited = [s for name in names for s in inputs if s.entry["name"] == name]
    return (suited or inputs)[0]


def _drawn(entry: Entry, scores: np.ndarray, sample: Sample, method: str) -> Html:
    if entry["group"] == "tokens" or (entry["group"] == "gradcam" and scores.ndim == 1):
        return sample.tokens(scores)
    if entry["group"] == "gradcam":
        return sample.under(scores.reshape(-1, *scores.shape[-2:]).max(axis=0), entry["name"])
    if (channels := as_image(scores)) is None:
        return sample.features(scores)
    if method in _ADDING_UP:
        return sample.under(channels.sum(axis=-1), entry["name"])
    strongest = np.abs(channels).argmax(axis=-1, keepdims=True)
    return sample.under(np.take_along_axis(channels, strongest, -1)[..., 0], entry["name"])
