"""The table of a history: how each weight's gradient changes."""

import math
from collections.abc import Iterator

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from gradscope.base.errors import listing
from gradscope.base.text import counted, labelled, number, plain, table
from gradscope.store import Stored
from gradscope.store.result import main_tensors, missing_tensors
from gradscope.views.summary import MOST_ROWS

_BARS = "▁▂▃▄▅▆▇"  # an odd number, so that a flat line lies within the middle one
_BESIDE_TREND = 84  # columns that the rest of a row usually takes
_LEAST_SPAN = math.log(2)  # so that a change of a few percent looks as small as it is


def history_table(result: Stored, width: int, full: bool) -> Iterator[RenderableType]:
    overall = np.asarray(result["history/global_norm"])
    norms = {}
    for entry in main_tensors(result):
        values = np.asarray(result[entry["path"]], np.float64)
        # A NaN that the global norm does not share marks a record in which the weight was frozen.
        norms[entry["name"]] = values[~(np.isnan(values) & np.isfinite(overall))]
    shown = list(norms) if full else _worth_showing(norms)
    room = max(8, min(40, width - _BESIDE_TREND))

    rows = []
    for name in shown:
        path = f"history/mean_abs/{name}"
        mean_abs = float(result[path][-1]) if path in result else None
        frozen = len(norms[name]) < len(overall) and math.isnan(mean_abs or 0)
        path = f"history/update_ratio/{name}"
        ratio = float(result[path][-1]) if path in result else math.nan
        ends = number(None if frozen else mean_abs), number(None if math.isnan(ratio) else ratio, 2)
        rows.append([plain(name), *_cells(norms[name], room), *ends])
    rows.append([Text("all weights", "bold"), *_cells(overall, room), Text(), Text()])
    if "history/loss" in result:
        rows.append(
            [Text("mean loss", "bold"), *_cells(result["history/loss"][:], room), Text(), Text()]
        )
    several = len(overall) > 1
    headings = [
        "weight",
        "first",
        "peak",
        "last" if several else "norm",
        "change",
        "trend",
        "mean |g|",
        "update",
    ]
    yield plain(_span(result))
    yield Text()
    columns = dict(zip(headings, zip(*rows, strict=True), strict=True))
    yield table({**columns}, width, right=set(headings) - {"weight", "trend"})
    if remarks := list(_remarks(result, len(shown), len(norms))):
        yield Text()
        yield from remarks


def _span(result: Stored) -> str:
    steps = result["history/step"]
    first, last = f"step {steps[0]:,}", f"step {steps[-1]:,}"
    if labels := result.records.get("labels"):
        first, last = labels[0], labels[-1]
    if len(steps) == 1:
        return f"Gradient norms at {first}."
    return (
        f"Gradient norms in {len(steps):,} records, from {first} to {last}. Mean |g| and the "
        "update, as a share of the weight, are the last record's."
    )


def _cells(values: np.ndarray, room: int) -> list[Text]:
    first, last = float(values[0]), float(values[-1])
    if len(values) == 1:
        return [Text(), Text(), number(last), Text(), Text()]
    peak = number(float(np.max(values))) if len(values) > 2 else Text()
    return [number(first), peak, number(last), Text(change(first, last)), sparkline(values, room)]


def change(first: float, last: float) -> str:
    """A percentage, or a factor where that is easier to read."""
    if not first or not math.isfinite(first) or not math.isfinite(last):
        return ""
    ratio = last / first
    if first > 0 and (ratio >= 10 or 0 < ratio <= 0.1):
        return f"×{ratio:.3g}" if 10 <= ratio < 999.5 else f"×{ratio:.2g}"
    percent = 100 * (last - first) / abs(first)
    return f"{percent:+.1f}%" if abs(percent) < 9.95 else f"{percent:+.0f}%"


def sparkline(values: np.ndarray, room: int) -> Text:
    """On a log scale. A bar is the largest of its records, and ! one that is not finite."""
    values = np.where(np.isfinite(values), values, np.nan)
    peaks = np.array([part.max() for part in np.array_split(values, min(room, len(values)))])
    finite = peaks[np.isfinite(peaks)]
    signed = bool((finite < 0).any())  # a loss may be negative, and has no logarithm then
    with np.errstate(all="ignore"):
        heights = peaks if signed else np.log(peaks)
    known = heights[np.isfinite(heights)]
    low, high = (known.min(), known.max()) if known.size else (0.0, 0.0)
    span = max(high - low, np.abs(known).max() / 2 if signed else _LEAST_SPAN)
    levels = np.clip(((heights - (low + high) / 2) / span + 0.5) * len(_BARS), 0, len(_BARS) - 1)
    return Text.assemble(*(("!", "bold red") if np.isnan(n) else _BARS[int(n)] for n in levels))


def _worth_showing(norms: dict[str, np.ndarray]) -> list[str]:
    """Both ends of a long table, what changed most, and the extremes of what is not finite."""
    names = list(norms)
    if len(names) <= MOST_ROWS:
        return names
    bad = [name for name in names if not np.isfinite(norms[name]).all()]
    with np.errstate(all="ignore"):
        growth = {name: np.nan_to_num(v[-1] / v[0], nan=1.0) for name, v in norms.items()}
    by_growth = sorted(names, key=growth.__getitem__)
    by_size = sorted(names, key=lambda name: np.nan_to_num(norms[name][-1]))
    picks = ((names, 8), (by_growth, 3), (by_size, 2), (bad, 2))
    chosen = {name for order, count in picks for name in order[:count] + order[-count:]}
    return [name for name in names if name in chosen]


def _remarks(result: Stored, shown: int, total: int) -> Iterator[RenderableType]:
    by_reason: dict[str, list[str]] = {}
    for entry in missing_tensors(result):
        by_reason.setdefault(entry["reason"], []).append(entry["name"])
    for reason, names in by_reason.items():
        yield labelled("No gradient:", f"{listing(names, most=4)}: {reason}", "yellow")
    if shown < total:
        yield plain(
            f"{shown} of {counted(total, 'weight')} shown: the first, the last and those that "
            "stand out. 'gradscope show' lists all."
        )
