"""SmoothGrad (Smilkov et al., 2017): the mean gradient over noisy copies of each row."""

import numpy as np

from gradscope.analysis.attribution.moved import MovableBatch, Points, row_sums

_LEAST_ROWS = 8
_OTHER_UNITS = 5  # how many times a column's range a row's must be, to be in other units


def smoothgrad(
    movable: MovableBatch, samples: int, noise: float, seed: int, ranges: Points
) -> Points:
    """The noise's deviation is `noise` times `ranges`, or else the range of the row's values."""
    # A generator for each row, so that its noise depends on neither its batch nor its padding.
    randoms = [np.random.default_rng([seed, row]) for row in movable.batch.index]
    deviations = {
        name: noise * ranges.get(name, _range(x, movable.real[name], tuple(range(1, x.ndim))))
        for name, x in movable.points.items()
    }
    totals: Points = {}
    for _ in range(samples):
        noisy = {}
        for name, x in movable.points.items():
            draws, real = np.zeros(x.shape), movable.real[name]
            counts = zip(randoms, row_sums(real).astype(int), strict=True)
            draws[real] = np.concatenate([random.standard_normal(n) for random, n in counts])
            noisy[name] = x + deviations[name] * draws
        for name, gradient in movable.at(np.arange(len(randoms)), noisy)[1].items():
            totals[name] = np.add(totals.get(name, 0), gradient, dtype=np.float64)
    return {name: total / samples for name, total in totals.items()}


def column_ranges(x: np.ndarray, real: np.ndarray) -> np.ndarray | None:
    """Each column's range over these rows, if a row's own range would not do as their scale."""
    if x[0].size > 1 and (x.ndim > 2 or len(x) < _LEAST_ROWS):
        return None
    real = real & np.isfinite(x)
    columns = _range(x, real, (0,))
    if x[0].size == 1:
        return columns
    swamped = _OTHER_UNITS * columns[columns > 0] < np.median(_range(x, real, (1,)))
    return columns if swamped.size and swamped.mean() >= 1 / 4 else None


def _range(x: np.ndarray, real: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    highest = x.max(axes, where=real, initial=-np.inf, keepdims=True)
    return np.maximum(highest - x.min(axes, where=real, initial=np.inf, keepdims=True), 0)
