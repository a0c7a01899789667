"""The tables of `compare`."""

from collections.abc import Iterator

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from gradscope.base.text import number, plain, table
from gradscope.store import Stored
from gradscope.views.summary import MOST_ROWS
from gradscope.views.values import entries

_MOST_COLUMNS, _MOST_PAIRS = 12, 10


def pairs(result: Stored) -> tuple[np.ndarray, np.ndarray]:
    """The two groups of each pair, the most opposed first."""
    cosines = result["groups/cosine"][:]
    first, second = np.triu_indices(len(cosines), 1)
    order = np.argsort(cosines[first, second], kind="stable")
    return first[order], second[order]


def by_weight(result: Stored, first: int, second: int) -> dict[str, float]:
    """Of the weights that both groups have a gradient for."""
    found = {e["name"]: float(result[e["path"]][first][second]) for e in entries(result, "cosine")}
    return {name: cosine for name, cosine in found.items() if np.isfinite(cosine)}


def conflict(result: Stored) -> str:
    names, (first, second) = result["groups/name"][:], (side[0] for side in pairs(result))
    cosine, pair = result["groups/cosine"][first][second], f"{names[first]} and {names[second]}"
    if not cosine < 0:
        return "No two groups pull against each other."
    weights = by_weight(result, first, second)
    worst = min(weights, key=weights.__getitem__)
    return (
        f"{pair} pull against each other most, with a cosine of {cosine:.2f}, and above all in "
        f"{worst} ({weights[worst]:.2f})."
    )


def meaning(result: Stored) -> str:
    return (
        "Below 0, a small step for one group raises the other's loss. At a minimum the groups' "
        f"gradients cancel, so {-1 / (len(result['groups/name']) - 1):.2f} is typical there."
    )


def groups_table(result: Stored, width: int, full: bool) -> Iterator[RenderableType]:
    names, cosines = list(result["groups/name"][:]), result["groups/cosine"][:]
    shown = slice(None if full else MOST_ROWS)
    columns: dict[str, list[str | Text]] = {
        "group": names[shown],
        "rows": [f"{count:,}" for count in result["groups/count"][shown]],
        "norm": [number(float(norm)) for norm in result["groups/norm"][shown]],
    }
    headings = [name if name not in columns and name else f"'{name}'" for name in names]
    if len(names) <= _MOST_COLUMNS and sum(max(5, len(h)) + 2 for h in headings) + 22 <= width:
        columns |= {h: list(map(_cell, c)) for h, c in zip(headings, cosines, strict=True)}
    yield table({**columns}, width, right=list(columns)[1:])
    if len(columns["group"]) < len(names):
        yield Text(f"{MOST_ROWS} of {len(names):,} groups shown: 'gradscope show' lists all.")
    rows = []
    for first, second in zip(*(side[:_MOST_PAIRS] for side in pairs(result)), strict=True):
        weights = by_weight(result, first, second)
        lowest = ", ".join(
            f"{n} {weights[n]:+.2f}" for n in sorted(weights, key=weights.__getitem__)[:2]
        )
        rows.append([f"{names[first]}, {names[second]}", _cell(cosines[first, second]), lowest])
    yield Text()
    yield table(
        dict(zip(["pair", "cosine", "lowest in"], zip(*rows, strict=True), strict=True)),
        width,
        right=["cosine"],
    )
    yield Text()
    yield plain(f"{conflict(result)} {meaning(result)}")


def _cell(cosine: float) -> Text:
    return Text(f"{cosine:+.2f}", "red" if cosine < 0 else "") if np.isfinite(cosine) else Text("-")
