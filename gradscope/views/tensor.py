"""One tensor's statistics and histograms, for `gradscope show RESULT NAME`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from rich.text import Text

from gradscope.base.text import Terminal, counted, number, plain, safe, shape_text, table

_MOMENTS = {
    "min": "min",
    "max": "max",
    "mean": "mean",
    "std": "std",
    "mean_abs": "mean |x|",
    "norm": "norm",
}
MOST_DECADES = 10


def print_tensor(name: str, found: dict[str, Any]) -> None:
    """Print what `statistics` found."""
    terminal = Terminal()
    count = found["count"]
    terminal.print(plain(name, "bold"))
    facts = [shape_text(found["shape"]), found["dtype"], counted(count, "value")]
    if found.get("zeros"):
        facts.append(f"{found['zeros']:,} zero ({found['zeros'] / count:.1%})")
    terminal.print(", ".join(facts))
    if found.get("non_finite"):
        left_out = f"NaN or infinite, and left out below: {counted(found['non_finite'], 'value')}"
        terminal.print(left_out, style="bold red")

    if found.get("most_common"):
        _print_bars(terminal, "most common", found["most_common"])
    if "histogram" not in found:
        return
    moments = {heading: [number(found[key], 4)] for key, heading in _MOMENTS.items()}
    terminal.print()
    terminal.print(table({**moments}, terminal.width))
    _print_bars(terminal, "value", _bins(found))
    # Most gradients crowd round zero, where a histogram of values shows a single spike.
    if found["dtype"].startswith("float") and len(found["decades"]) > 2:
        _print_bars(terminal, "magnitude", _decades(found))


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


def _print_bars(terminal: Terminal, heading: str, rows: Sequence[tuple[str, int]]) -> None:
    labels, counts = zip(*rows, strict=True)
    most = max(counts)
    taken = max(len(heading), *(len(safe(label)) for label in labels)) + len(f"{most:5,}") + 4
    room = min(max(terminal.width - taken, 10), 50)
    # A bin that holds anything shows at least a sliver.
    bars = [Text("█" * round(room * count / most) or "▏" * bool(count), "cyan") for count in counts]
    columns = {heading: labels, "count": [f"{count:,}" for count in counts], "": bars}
    terminal.print()
    terminal.print(table(columns, terminal.width, right=["count"]))
