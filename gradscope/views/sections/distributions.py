"""How the values of each gradient, and the examples' losses and norms, are spread."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradscope.store import Stored
from gradscope.store.result import unexpanded
from gradscope.views.drawing import charts
from gradscope.views.drawing.blocks import Block, Chart, Folded, Group, Section, Table, Text
from gradscope.views.drawing.spans import number
from gradscope.views.reading.records import objective_name
from gradscope.views.reading.values import entries, largest, sampling, some_rows, spaced

_PER_DECADE = 4
_LEAST = -324  # float64's smallest exponent, and more than its largest in size
_EDGES = np.arange(_LEAST * _PER_DECADE, -_LEAST * _PER_DECADE + 1) / _PER_DECADE
_MOST_TENSORS = 12
_MOST_DOTS = 2000
_SIZE = 3.4, 2.2
FEWEST = 30  # values that are worth a histogram
_GRADIENTS = ("aggregate", "per_example", "compact", "intermediate", "input")
_SCORES = {
    "scores/norm": "gradient norm",
    "scores/self_influence": "self-influence",
    "examples/grad_norm": "gradient norm",
}


@dataclass
class Sizes:
    """A tensor's absolute values, counted between the powers of ten in _EDGES."""

    counts: np.ndarray
    zeros: int = 0
    bad: int = 0

    @classmethod
    def of(cls, array: Any) -> "Sizes":
        sizes = cls(np.zeros(len(_EDGES) - 1, np.int64))
        for block in some_rows(array):
            finite = block[np.isfinite(block)]
            bins = np.floor(np.log10(np.abs(finite[finite != 0])) * _PER_DECADE).astype(int)
            sizes.counts += np.bincount(bins - _LEAST * _PER_DECADE, minlength=len(sizes.counts))
            sizes.zeros += finite.size - bins.size
            sizes.bad += block.size - finite.size
        return sizes


def of_gradients(result: Stored) -> Iterator[Section]:
    gradients = (entry for entry in result.tensors if entry["group"] in _GRADIENTS)
    found = [entry for entry in gradients if math.prod(entry["shape"]) >= FEWEST]
    found.sort(key=lambda entry: entry.get("weight_index", 0))
    if not (shown := spaced(found, _MOST_TENSORS)):
        return
    sizes = [Sizes.of(unexpanded(result, entry["path"])) for entry in shown]
    span = _span(sizes)
    lead = "The sizes of the single values, on one scale." + sampling(shown)
    if len(shown) < len(found):
        lead += f" {len(shown)} of {len(found):,} tensors are shown, spread along the model."
    pairs = zip(shown, sizes, strict=True)
    figures = [_histogram(e["name"], one, span, "absolute value", "values") for e, one in pairs]
    yield Section("Distributions", lead, [Group("grid.small", figures)])


def of_examples(result: Stored) -> Iterator[Section]:
    if "examples/loss" not in result or len(result["examples/loss"]) < FEWEST:
        return
    objective = objective_name(result)
    known = {entry["path"]: entry for entry in result.tensors}
    losses = result["examples/loss"]
    figures = [_spread(objective, losses)]
    top = []
    if path := next((path for path in known if path in _SCORES), None):
        name, scores = _SCORES[path], result[path]
        best = largest(scores, 10)
        figures += [_spread(name, scores), _cloud(objective, losses, name, scores, best)]
        if not entries(result, "scores"):  # which lists its own
            index = result["examples/name" if "examples/name" in result else "examples/index"]
            rows = [[str(index[i]), number(scores[i]), number(losses[i])] for i in best]
            top = [Folded("The largest gradients", [Table.of(["row", name, objective], rows)])]
    lead = sampling([known["examples/loss"]]).strip()
    yield Section("Examples", lead, [Group("grid.small", figures), *top])


def _spread(name: str, array: Any) -> Block:
    values = np.concatenate([block.ravel() for block in some_rows(array)])
    if charts.is_wide(values):
        sizes = Sizes.of(array)
        return _histogram(name, sizes, _span([sizes]), name, "examples")
    finite = np.clip(values[np.isfinite(values)], -1e100, 1e100)
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    if high - low <= max(1e-6 * abs(high), 1e-100):
        return Group("", [Text(f"{number(high)} for all" if finite.size else "not finite")], name)
    counts, edges = np.histogram(finite, 30)
    shares = 100 * counts / len(values)
    caption = _shares({"not finite": len(values) - len(finite)}, len(values))
    return Chart(charts.histogram(edges, shares, name, "examples", log=False), _SIZE, name, caption)


def _span(sizes: list[Sizes]) -> slice:
    """The bins for all but the smallest hundredth of each tensor."""
    running = [one.counts.cumsum() for one in sizes if one.counts.any()]
    ends = [np.searchsorted(counts, [counts[-1] / 100, counts[-1]]) for counts in running]
    return slice(np.min(ends), np.max(ends) + 1) if ends else slice(0)


def _histogram(title: str, sizes: Sizes, span: slice, across: str, what: str) -> Block:
    total = max(1, int(sizes.counts.sum()) + sizes.zeros + sizes.bad)
    below = int(sizes.counts[: span.start].sum())
    caption = _shares(
        {"zero": sizes.zeros, "below the axis": below, "not finite": sizes.bad}, total
    )
    if not sizes.counts.any():
        return Group("", [Text(caption, kind="lead")], title)
    edges = 10 ** np.minimum(_EDGES[span.start : span.stop + 1], 300)
    shares = 100 * sizes.counts[span] / total
    return Chart(charts.histogram(edges, shares, across, what, log=True), _SIZE, title, caption)


def _shares(counts: dict[str, int], total: int) -> str:
    def percent(count: int) -> str:
        share = 100 * count / total
        return "under 0.1" if share < 0.1 else "over 99.9" if 99.9 < share < 100 else f"{share:.3g}"

    return ", ".join(f"{percent(n)}% {what}" for what, n in counts.items() if n)


def _cloud(objective: str, losses: Any, name: str, scores: Any, best: np.ndarray) -> Block:
    step = -(-len(losses) // _MOST_DOTS)
    x, y = (np.concatenate([a[best], a[::step]]).astype(float) for a in (losses, scores))
    caption = f"One example in {step:,}, and the largest. " if step > 1 else ""
    if any(charts.is_wide(values) and not values.all() for values in (x, y)):
        caption += "Zero is drawn on the axis."
    title = f"{name} against {objective}"
    return Chart(lambda axes: charts.dots(axes, x, y, objective, name), _SIZE, title, caption)
