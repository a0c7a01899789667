"""One tensor's statistics and histograms, for `gradscope show RESULT NAME`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from gradscope.base.text import counted, safe, shape_text
from gradscope.views.drawing.blocks import Block, Table, Text
from gradscope.views.drawing.spans import Span, number

_MOMENTS = ("min", "max", "mean", "std", "mean_abs", "norm")
MOST_DECADES = 10


def tensor(name: str, found: dict[str, Any], width: int) -> Iterator[Block]:
    """What `statistics` found."""
    count = found["count"]
    yield Text(Span(name, "bold"))
    facts = [shape_text(found["shape"]), found["dtype"], counted(count, "value")]
    if found.get("zeros"):
        facts.append(f"{found['zeros']:,} zero ({found['zeros'] / count:.1%})")
    yield Text(", ".join(facts))
    if bad := found.get("non_finite"):
        yield Text(
            Span(f"NaN or infinite, and left out below: {counted(bad, 'value')}", "bold red")
        )

    if found.get("most_common"):
        yield from _bars("most common", found["most_common"], width)
    if "histogram" not in found:
        return
    yield Text()
    yield Table({key.replace("_abs", " |x|"): [number(found[key], 4)] for key in _MOMENTS})
    yield from _bars("value", _bins(found), width)
    # Most gradients crowd round zero, where a histogram of values shows a single spike.
    if found["dtype"].startswith("float") and len(found["decades"]) > 2:
        yield from _bars("magnitude", _decades(found), width)


def _bins(found: dict[str, Any]) -> list[tuple[str, int]]:
    edges, counts = found["histogram"]["edges"], found["histogram"]["counts"]
    if found["dtype"].startswith("float"):
        digits = next((d for d in range(3, 17) if _distinct(edges, d)), 3)
        ends = [(f"{low:.{digits}g}", f"{high:.{digits}g}") for low, high in pairwise(edges)]
    else:
        ends = [(f"{low:.0f}", f"{max(low, high - 1):.0f}") for low, high in pairwise(edges)]
    pad = max(len(end) for pair in ends for end in pair)
    labels = [low if low == high else f"{low:>{pad}} to {high:>{pad}}" for low, high in ends]
    return list(zip(labels, counts, strict=True))


def _distinct(edges: list[float], digits: int) -> bool:
    return len({f"{edge:.{digits}g}" for edge in edges}) == len(edges)


def _decades(found: dict[str, Any]) -> list[tuple[str, int]]:
    counts = dict(found["decades"])
    lowest = max(min(counts), max(counts) - MOST_DECADES + 1)
    smaller = sum(count for power, count in counts.items() if power < lowest)
    rows = [("zero", found["zeros"]), (f"below 1e{lowest:+03}", smaller)]
    return [row for row in rows if row[1]] + [
        (f"1e{power:+03} to 1e{power + 1:+03}", counts.get(power, 0))
        for power in range(lowest, max(counts) + 1)
    ]


def _bars(heading: str, rows: Sequence[tuple[str, int]], width: int) -> Iterator[Block]:
    labels, counts = zip(*rows, strict=True)
    most = max(counts)
    taken = max(len(heading), *(len(safe(label)) for label in labels)) + len(f"{most:5,}") + 4
    room = min(max(width - taken, 10), 50)
    # A bin that holds anything shows at least a sliver.
    bars = [Span("█" * round(room * n / most) or "▏", "cyan") if n else "" for n in counts]
    columns = {heading: labels, "count": [f"{count:,}" for count in counts], "": bars}
    yield from (Text(), Table(columns, right=["count"]))
