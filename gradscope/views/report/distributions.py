"""How the values of each gradient, and the examples' losses and norms, are spread."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradscope.store import Stored
from gradscope.store.result import unexpanded
from gradscope.views import charts
from gradscope.views.markup import Html, digits, figure, folded, section, table, tag
from gradscope.views.scores import objective_name
from gradscope.views.values import entries, largest, sampling, some_rows, spaced

_PER_DECADE = 4
_LEAST = -324  # float64's smallest exponent, and more than its largest in size
_EDGES = np.arange(_LEAST * _PER_DECADE, -_LEAST * _PER_DECADE + 1) / _PER_DECADE
_MOST_TENSORS = 12
_MOST_DOTS = 2000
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


def distributions(result: Stored) -> Iterator[Html]:
    found = [
        entry
        for entry in result.tensors
        if entry["group"] in _GRADIENTS and math.prod(entry["shape"]) >= FEWEST
    ]
    found.sort(key=lambda entry: entry.get("weight_index", 0))
    if not (shown := spaced(found, _MOST_TENSORS)):
        return
    sizes = [Sizes.of(unexpanded(result, entry["path"])) for entry in shown]
    span = _span(sizes)
    lead = "The sizes of the single values, on one scale." + sampling(shown)
    if len(shown) < len(found):
        lead += f" {len(shown)} of {len(found):,} tensors are shown, spread along the model."
    pairs = zip(shown, sizes, strict=True)
    figures = (
        _histogram(entry["name"], one, span, "absolute value", "values") for entry, one in pairs
    )
    yield section("Distributions", lead, tag("div.grid.small", figures))


def examples(result: Stored) -> Iterator[Html]:
    if "examples/loss" not in result or len(result["examples/loss"]) < FEWEST:
        return
    objective = objective_name(result)
    known = {entry["path"]: entry for entry in result.tensors}
    losses = result["examples/loss"]
    figures = [_spread(objective, losses)]
    top = None
    if path := next((path for path in known if path in _SCORES), None):
        name, scores = _SCORES[path], result[path]
        best = largest(scores, 10)
        figures += [_spread(name, scores), _cloud(objective, losses, name, scores, best)]
        if not entries(result, "scores"):  # which lists its own
            index = result["examples/name" if "examples/name" in result else "examples/index"]
            rows = ([index[i], digits(scores[i]), digits(losses[i])] for i in best)
            top = folded("The largest gradients", table(["row", name, objective], rows))
    lead = sampling([known["examples/loss"]]).strip() or None
    yield section("Examples", lead, tag("div.grid.small", figures), top)


def _spread(name: str, array: Any) -> Html:
    values = np.concatenate([block.ravel() for block in some_rows(array)])
    if charts.is_wide(values):
        sizes = Sizes.of(array)
        return _histogram(name, sizes, _span([sizes]), name, "examples")
    finite = np.clip(values[np.isfinite(values)], -1e100, 1e100)
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    if high - low <= max(1e-6 * abs(high), 1e-100):
        return figure(name, tag("p", f"{digits(high)} for all" if finite.size else "not finite"))
    counts, edges = np.histogram(finite, 30)
    axes = charts.panel(3.4, 2.2)
    charts.histogram(axes, edges, 100 * counts / len(values), name, "% of examples", log=False)
    return figure(
        name, charts.svg(axes), _shares({"not finite": len(values) - len(finite)}, len(values))
    )


def _span(sizes: list[Sizes]) -> slice:
    """The bins for all but the smallest hundredth of each tensor."""
    running = [one.counts.cumsum() for one in sizes if one.counts.any()]
    ends = [np.searchsorted(counts, [counts[-1] / 100, counts[-1]]) for counts in running]
    return slice(np.min(ends), np.max(ends) + 1) if ends else slice(0)


def _histogram(title: str, sizes: Sizes, span: slice, across: str, what: str) -> Html:
    total = max(1, int(sizes.counts.sum()) + sizes.zeros + sizes.bad)
    below = int(sizes.counts[: span.start].sum())
    caption = _shares(
        {"zero": sizes.zeros, "below the axis": below, "not finite": sizes.bad}, total
    )
    if not sizes.counts.any():
        return figure(title, None, caption)
    axes, edges = charts.panel(3.4, 2.2), 10 ** np.minimum(_EDGES[span.start : span.stop + 1], 300)
    charts.histogram(
        axes, edges, 100 * sizes.counts[span] / total, across, f"% of {what}", log=True
    )
    return figure(title, charts.svg(axes), caption)


def _shares(counts: dict[str, int], total: int) -> str | None:
    def percent(count: int) -> str:
        share = 100 * count / total
        return "under 0.1" if share < 0.1 else "over 99.9" if 99.9 < share < 100 else f"{share:.3g}"

    return ", ".join(f"{percent(n)}% {what}" for what, n in counts.items() if n) or None


def _cloud(objective: str, losses: Any, name: str, scores: Any, best: np.ndarray) -> Html:
    step = -(-len(losses) // _MOST_DOTS)
    x, y = (np.concatenate([a[best], a[::step]]).astype(float) for a in (losses, scores))
    charts.dots(axes := charts.panel(3.4, 2.2), x, y, objective, name)
    caption = f"One example in {step:,}, and the largest. " * (step > 1)
    if any(charts.is_wide(values) and not values.all() for values in (x, y)):
        caption += "Zero is drawn on the axis."
    return figure(f"{name} against {objective}", charts.svg(axes), caption)
