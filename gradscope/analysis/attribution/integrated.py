"""Integrated gradients (Sundararajan et al., 2017), by the midpoint rule with adaptive steps.

Over any piece of the path, the attributions should add up to the objective's change between the
piece's ends. That gives each piece's error, so only those that need it are halved. Every decision
rests on the row's own numbers, and no gradient is kept beyond its batch.
"""

from collections.abc import Iterator

import numpy as np

from gradscope.analysis.attribution.moved import MovableBatch, Points, by_row, row_sums
from gradscope.run.loop import Rows

TOLERANCE = 0.01
# A row that misses the aim starts again with the next of these: the pieces to begin with, and the
# error allowed in one piece as a share of the whole change.
_ATTEMPTS = ((32, 2e-3), (64, 2e-4), (256, 2e-5))
_AIM = TOLERANCE / 2
_CANCELLING = 1e-3  # a miss that is this share of the attributions' total size is harmless
_MOST_POINTS = 2048  # for a row in one attempt: where the objective jumps, halving never ends
_MOST_HALVINGS = 20
_ROUNDING = {2: 1e-3, 4: 2e-7, 8: 4e-16}  # by the size in bytes of the model's coarsest floats


class Path:
    """The straight lines from a baseline, at 0, to the rows of a batch, at 1."""

    def __init__(self, movable: MovableBatch, baseline: Points, values: np.ndarray) -> None:
        self._movable, self._baseline = movable, baseline
        self._spans = {
            name: np.where(movable.real[name], x - baseline[name], 0)
            for name, x in movable.points.items()
        }
        self._rows = np.arange(len(values))
        self.start = self._values(self._rows, np.zeros(len(values)))
        self._end = values.astype(np.float64)
        self._change = self._end - self.start
        self._scale = np.maximum(abs(self.start), abs(self._end))
        self.attributions = {name: np.zeros(x.shape) for name, x in self._spans.items()}

    def integrate(self, steps: int | None) -> None:
        """Fill `attributions`, in exactly `steps` equal steps if that is given."""
        if steps:
            rows, middles = _grid(self._rows, (np.arange(steps) + 0.5) / steps)
            for part, _, slopes in self._walk(rows, middles):
                self._add(rows[part], slopes, 1 / steps)
            return
        rows = self._rows
        for pieces, share in _ATTEMPTS:
            self._refine(rows, pieces, share)
            if not len(rows := np.flatnonzero(self.errors() > _AIM)):
                break

    def errors(self) -> np.ndarray:
        """How far each row's attributions are from adding up, as a share of the change."""
        gap = self._gaps()
        rounding = _ROUNDING[self._movable.engine.network.dtype.size] * self._scale
        return np.where(gap <= rounding, 0, gap / abs(self._change))

    def fails(self) -> np.ndarray:
        """The rows whose miss is due to neither rounding nor large attributions that cancel."""
        size = sum(row_sums(abs(values)) for values in self.attributions.values())
        rounding = _ROUNDING[self._movable.engine.structure.precision] * np.maximum(
            self._scale, size
        )
        harmless = self._gaps() <= np.maximum(_CANCELLING * size, 16 * rounding)
        # A row that holds a NaN has no path, even if the model fills the value in.
        has_path = np.isfinite(self._end + sum(map(row_sums, self._spans.values())))
        return has_path & ~(self.errors() <= TOLERANCE) & ~harmless

    def _gaps(self) -> np.ndarray:
        return np.asarray(abs(sum(map(row_sums, self.attributions.values())) - self._change))

    def _refine(self, chosen: np.ndarray, pieces: int, share: float) -> None:
        for total in self.attributions.values():
            total[chosen] = 0
        rounding = _ROUNDING[self._movable.engine.structure.precision] * self._scale
        allowed = np.maximum(share * abs(self._change), 4 * rounding)
        inner = self._values(*_grid(chosen, np.arange(1, pieces) / pieces)).reshape(len(chosen), -1)
        edges = np.column_stack([self.start[chosen], inner, self._end[chosen]])
        # Each piece has a row, a middle, and the objective's value at either end.
        rows, middles = _grid(chosen, (np.arange(pieces) + 0.5) / pieces)
        left, right, width = edges[:, :-1].ravel(), edges[:, 1:].ravel(), 1 / pieces
        spent = np.zeros(len(self._rows), int)
        for halvings in range(_MOST_HALVINGS + 1):
            spent += np.bincount(rows, minlength=len(spent))
            halve = (spent[rows] < _MOST_POINTS) & (halvings < _MOST_HALVINGS)
            centre = np.empty(len(rows))
            for part, values, slopes in self._walk(rows, middles):
                rise = width * sum(map(row_sums, slopes.values()))
                halve[part] &= abs(rise - (right[part] - left[part])) > allowed[rows[part]]
                centre[part], done = values, ~halve[part]
                self._add(rows[part][done], {n: s[done] for n, s in slopes.items()}, width)
            if not halve.any():
                return
            width /= 2
            rows = np.repeat(rows[halve], 2)
            middles = np.add.outer(middles[halve], [-width / 2, width / 2]).ravel()
            edges = np.column_stack([left, centre, right])[halve]
            left, right = edges[:, :-1].ravel(), edges[:, 1:].ravel()

    def _walk(
        self, rows: np.ndarray, places: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray, Points]]:
        """The objective and each input value's share of its slope, a batch of points at a time."""

        def step(part: slice) -> tuple[slice, np.ndarray, Points]:
            spans = {name: span[rows[part]] for name, span in self._spans.items()}
            points = {
                name: self._baseline[name] + by_row(places[part].astype(span.dtype), span) * span
                for name, span in spans.items()
            }
            values, gradients = self._movable.at(rows[part], points)
            return part, values, {name: gradients[name] * span for name, span in spans.items()}

        return (found for _, _, found in self._movable.loop.steps(step, Rows(len(rows), slice)))

    def _values(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        return np.concatenate([values for _, values, _ in self._walk(rows, places)])

    def _add(self, rows: np.ndarray, slopes: Points, width: float) -> None:
        """`rows` is in ascending order."""
        present, starts = np.unique(rows, return_index=True)
        for name, slope in slopes.items():
            self.attributions[name][present] += width * np.add.reduceat(slope, starts, dtype=float)


def _grid(rows: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(rows, len(places)), np.tile(places, len(rows))
