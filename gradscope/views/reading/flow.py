"""Gradient flow: the size of the gradient at each weight or layer, in model order."""

from dataclasses import dataclass

import numpy as np

from gradscope.store import Stored
from gradscope.views.reading.values import Entry, entries, some_rows

# Where norms are taken from: the first group that a result has, with what its names are.
SUBJECTS = {
    "norms": "weight",
    "aggregate": "weight",
    "history/norm": "weight",
    "intermediate": "layer",
    "input": "input",
}


@dataclass(frozen=True)
class Norms:
    entry: Entry
    spread: np.ndarray  # of the finite ones: the 5th, 50th, 95th and 100th percentile
    bad: int
    count: int


def flow(result: Stored) -> list[Norms]:
    group = next((group for group in SUBJECTS if entries(result, group)), "norms")
    rows = [_measure(result, entry) for entry in entries(result, group)]
    if group == "history/norm" and np.isfinite(result["history/global_norm"][-1]):
        return [row for row in rows if not row.bad]  # those were frozen by then
    return rows


def _measure(result: Stored, entry: Entry) -> Norms:
    if entry["group"] == "aggregate":
        norms = np.array([entry["norm"]], float)
    elif entry["group"] == "history/norm":
        norms = np.asarray(result[entry["path"]][-1:], float)
    else:
        parts = [np.linalg.norm(block, axis=1) for block in some_rows(result[entry["path"]])]
        norms = np.concatenate(parts)
    finite = norms[np.isfinite(norms)]
    spread = np.percentile(finite, [5, 50, 95, 100]) if finite.size else np.full(4, np.nan)
    return Norms(entry, spread, norms.size - finite.size, norms.size)
