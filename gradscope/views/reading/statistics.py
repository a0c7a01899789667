"""Statistics of a tensor of any size, a block at a time."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradscope.store.lazy import BLOCK_VALUES, blocks

BINS = 15


def statistics(array: Any) -> dict[str, Any]:
    """Counts of every value; moments and histograms of the finite ones."""
    found = {"shape": list(array.shape), "dtype": array.dtype.name, "count": array.size}
    if array.dtype == object:
        counts = Counter(text for block in blocks(array) for text in block.flat)
        return found | {"dtype": "str", "most_common": counts.most_common(BINS)}

    low, high, finite, zeros, mean = math.inf, -math.inf, 0, 0, 0.0
    for values in _finite(array):
        low, high = min(low, float(values.min())), max(high, float(values.max()))
        finite += values.size
        zeros += values.size - int(np.count_nonzero(values))
        mean += float((values / array.size).sum())
    found |= {"zeros": zeros, "non_finite": array.size - finite}
    if not finite:
        return found
    mean *= array.size / finite

    # In units of the largest value, so that neither huge nor tiny squares leave float64's range.
    unit = max(-low, high) or 1.0
    edges = _edges(low, high, whole=array.dtype.kind in "iub")
    histogram = np.zeros(len(edges) - 1, np.int64)
    decades: Counter[int] = Counter()
    absolute = squares = deviations = 0.0
    for values in _finite(array):
        histogram += np.histogram(values, edges)[0]
        powers = np.floor(np.log10(np.abs(values[values != 0]))).astype(int)
        decades.update(dict(np.column_stack(np.unique(powers, return_counts=True)).tolist()))
        values /= unit
        absolute += float(np.abs(values).sum())
        squares += float(values @ values)
        values -= mean / unit
        deviations += float(values @ values)
    return found | {
        "min": low,
        "max": high,
        "mean": mean,
        "std": unit * math.sqrt(deviations / finite),
        "mean_abs": unit * (absolute / finite),
        "norm": unit * math.sqrt(squares),
        "histogram": {"edges": edges.tolist(), "counts": histogram.tolist()},
        "decades": sorted(decades.items()),
    }


def _finite(array: Any) -> Iterator[np.ndarray]:
    for block in blocks(array):
        flat = block.reshape(-1)
        for start in range(0, flat.size, BLOCK_VALUES):
            values = flat[start : start + BLOCK_VALUES]
            if (values := values[np.isfinite(values)]).size:
                yield values.astype(np.float64)


def _edges(low: float, high: float, whole: bool) -> np.ndarray:
    if low == high:
        return np.array([low, high])
    if whole:  # bins of equal numbers of integers
        step = math.ceil((high - low + 1) / BINS)
        return low + step * np.arange(math.ceil((high - low + 1) / step) + 1.0)
    share = np.linspace(0, 1, BINS + 1)
    return np.maximum.accumulate(low * (1 - share) + high * share)
