"""Quantiles from counts, so that memory does not grow with the data."""

import numpy as np

from gradscope.run.reducers import Sum

_EDGES = np.logspace(-46, 46, 92 * 32 + 1)  # 7% apart, over the whole range of float32


def histogram(values: np.ndarray) -> Sum:
    """Counts of the positive, finite values, on a logarithmic scale."""
    kept = values[np.isfinite(values) & (values > 0)].astype(np.float64)
    return Sum(np.histogram(kept.clip(_EDGES[0], _EDGES[-1]), _EDGES)[0])


def quantile(counts: Sum, fraction: float) -> float:
    """NaN if nothing was counted."""
    running = counts.value.cumsum()
    if not running[-1]:
        return np.nan
    position = np.searchsorted(running, fraction * running[-1])
    return float(np.sqrt(_EDGES[position] * _EDGES[position + 1]))
