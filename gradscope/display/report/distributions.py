"""How the values of each gradient, and the examples' losses and norms, are spread."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradscope.display.report.charts import Chart
from gradscope.display.report.markup import Html, digits, figure, folded, section, table, tag
from gradscope.display.report.scales import Scale
from gradscope.display.report.values import entries, largest, sampling, some_rows, spaced
from gradscope.display.scores import objective_name
from gradscope.store import Result
from gradscope.store.result import unexpanded

_PER_DECADE = 4
_LEAST = -324  # float64's smallest exponent, and more than its largest in size
_EDGES = np.arange(_LEAST * _PER_DECADE, -_LEAST * _PER_DECADE + 1) / _PER_DECADE
_MOST_TENSORS = 12
_MOST_DOTS = 2000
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


def distributions(result: Result) -> Iterator[Html]:
    found = [entry for entry in result.tensors if entry["group"] in _GRADIENTS]
    found.sort(key=lambda entry: entry.get("weight_index", 0))
    if not (shown := spaced(found, _MOST_TENSORS)):
        return
    sizes = [Sizes.of(unexpanded(result, entry["path"])) for entry in shown]
    scale = _size_scale("absolute value", sizes)
    lead = "The sizes of the single values, on one scale." + sampling(shown)
    if len(shown) < len(found):
        lead += f" {len(shown)} of {len(found):,} tensors are shown, spread along the model."
    pairs = zip(shown, sizes, strict=True)
    figures = (_histogram(entry["name"], one, scale, "values", 330, 190) for entry, one in pairs)
    yield section("Distributions", lead, tag("div.grid.small", figures))


def examples(result: Result) -> Iterator[Html]:
    if "examples/loss" not in result:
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
            index = result["examples/index"]
            rows = ([index[i], digits(scores[i]), digits(losses[i])] for i in best)
            top = folded("The largest gradients", table(["row", name, objective], rows))
    lead = sampling([known["examples/loss"]]).strip() or None
    yield section("Examples", lead, tag("div.grid.small", figures), top)


def _spread(name: str, array: Any) -> Html:
    values = np.concatenate([block.ravel() for block in some_rows(array)])
    if Scale.fitting(name, values).log:
        sizes = Sizes.of(array)
        return _histogram(name, sizes, _size_scale(name, [sizes]), "examples", 330, 230)
    finite, scale = values[np.isfinite(values)], Scale.linear(name, values)
    counts, edges = np.histogram(finite, np.linspace(scale.low, scale.high, 31))
    shares = 100 * counts / len(values)
    chart = Chart(scale, _share_scale("examples", shares), 330, 230)
    caption = _shares({"not finite": len(values) - len(finite)}, len(values))
    return figure(name, chart.draw(chart.bars(edges, shares)), caption)


def _size_scale(label: str, sizes: list[Sizes]) -> Scale:
    """Wide enough for all but the smallest hundredth of each tensor."""
    ends = []
    for counts in (one.counts.cumsum() for one in sizes if one.counts.any()):
        ends.append(_EDGES[np.searchsorted(counts, [counts[-1] / 100, counts[-1]])])
    return Scale.logarithmic(label, 10 ** np.add(ends or [np.zeros(2)], [0.01, 0.24]))


def _histogram(title: str, sizes: Sizes, scale: Scale, what: str, width: int, height: int) -> Html:
    total = max(1, int(sizes.counts.sum()) + sizes.zeros + sizes.bad)
    first, last = np.searchsorted(_EDGES, [scale.low, scale.high])
    shares = 100 * sizes.counts[first:last] / total
    chart = Chart(scale, _share_scale(what, shares), width, height)
    unseen = {
        "zero": sizes.zeros,
        "below the axis": int(sizes.counts[:first].sum()),
        "not finite": sizes.bad,
    }
    bars = chart.bars(10 ** _EDGES[first : last + 1], shares)
    return figure(title, chart.draw(bars), _shares(unseen, total))


def _share_scale(what: str, shares: np.ndarray) -> Scale:
    return Scale(f"% of {what}", 0, 1.05 * float(shares.max()) or 100)


def _shares(counts: dict[str, int], total: int) -> str | None:
    def percent(count: int) -> str:
        share = 100 * count / total
        return "under 0.1" if share < 0.1 else "over 99.9" if 99.9 < share < 100 else f"{share:.3g}"

    return ", ".join(f"{percent(n)}% {what}" for what, n in counts.items() if n) or None


def _cloud(objective: str, losses: Any, name: str, scores: Any, best: np.ndarray) -> Html:
    step = -(-len(losses) // _MOST_DOTS)
    x, y = (np.concatenate([a[best], a[::step]]).astype(float) for a in (losses, scores))
    chart = Chart(Scale.fitting(objective, x), Scale.fitting(name, y), 330, 230)
    caption = f"One example in {step:,}, and the largest. " * (step > 1)
    if (chart.x.log and not x.all()) or (chart.y.log and not y.all()):
        caption += "Zero is drawn on the axis."
    return figure(f"{name} against {objective}", chart.draw(chart.dots(x, y)), caption)
