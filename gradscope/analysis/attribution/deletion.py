"""--check: delete what an attribution ranks highest, and as much at random, and compare.

A feature is a pixel with all its channels, a token or a category, or else a single value.
"""

import math

import numpy as np

from gradscope.analysis.attribution.baseline import Start, zero_warnings
from gradscope.analysis.attribution.moved import MovableBatch, Mover, Points
from gradscope.base.errors import GradscopeError, listing
from gradscope.engine.trace.channels import channels_first
from gradscope.run.job import BatchResult
from gradscope.run.reducers import Sum, Totals
from gradscope.store import Writer

_SHARE = 10  # one feature in this many is deleted
_WANTED_DRAWS, _MOST_DRAWS = 64, 20  # over all the rows, and for one
_SURE, _AHEAD = 1.645, 0.75  # standard errors above a half; a share that more rows may bear out


class Deletion:
    """`sign` is -1 for an attribution that marks what lowers the objective."""

    def __init__(self, mover: Mover, start: Start, sign: int = 1) -> None:
        objective = mover.setup.engine.objective
        if objective.layers[1:]:
            raise GradscopeError.of(
                "{--check} judges one objective, but {--of=} matches {}.\nName one layer.",
                listing(objective.layers),
            )
        self._mover, self._sign, self._start = mover, sign, start
        self._draws = min(_MOST_DRAWS, math.ceil(_WANTED_DRAWS / len(mover.setup.data)))
        structure, encoded = mover.setup.engine.structure, objective.encodings.sites
        inputs = zip(structure.inputs, structure.run.feed.x, strict=True)
        self._first = {port.name for port, x in inputs if channels_first(structure.run, x)}
        self._channels = {
            site: (1 if site in self._first else -1,) * (site in encoded or x.ndim > 3)
            for site, x in mover.trial.points.items()
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each input's features."""
        points = self._mover.trial.points
        return {site: self.by_feature(site, x).shape[1:] for site, x in points.items()}

    def by_feature(self, site: str, values: np.ndarray) -> np.ndarray:
        return np.asarray(values.sum(self._channels[site]))

    def stretched(self, site: str, maps: np.ndarray) -> np.ndarray:
        """Maps of any resolution, over this input's features. One over steps covers all series."""
        from scipy.ndimage import zoom  # which takes a while to import

        shape = self.shapes()[site]
        if maps.ndim == len(shape):
            maps = np.expand_dims(maps, 1 if site in self._first else -1)
        factors = np.divide(shape, maps.shape[1:])
        return np.stack([zoom(m, factors, order=1, mode="nearest", grid_mode=True) for m in maps])

    def measure(self, movable: MovableBatch, scores: Points, out: BatchResult) -> None:
        """`scores` has one for each feature of the inputs that may be deleted."""
        rows, before = np.arange(len(movable.batch)), out.rows["examples", "loss"]
        flat = np.hstack([values.reshape(len(rows), -1) for values in scores.values()])
        real = np.hstack(
            [self.by_feature(s, movable.real[s]).reshape(len(rows), -1) for s in scores]
        )
        # The first deletion is the attribution's own.
        deleted = np.zeros((1 + self._draws, *flat.shape), bool)
        for row, number in enumerate(movable.batch.index):
            random = np.random.default_rng([self._mover.setup.options["seed"], number, 1])
            places = np.flatnonzero(real[row])
            count, ties = max(1, len(places) // _SHARE), random.permutation(len(places))
            deleted[0, row, places[np.lexsort((ties, -flat[row, places]))[:count]]] = True
            for draw in deleted[1:]:
                draw[row, random.permutation(places)[:count]] = True
        changes = np.array(
            [before - movable.at(rows, self._without(movable, scores, d))[0] for d in deleted]
        )
        changes[0, ~np.isfinite(flat).all(axis=1)] = np.nan
        out.rows["examples", "deleted_change"] = changes[0].astype(before.dtype)
        out.rows["examples", "random_change"] = changes[1].astype(before.dtype)
        own, *others = changes = changes[:, np.isfinite(changes).all(axis=0)]
        beaten = (1 + self._sign * np.sign(own - np.array(others))).mean(axis=0) / 2
        sums = len(own), own.sum(), np.mean(others, axis=0).sum(), beaten.sum()
        out.totals["check",] = Sum(np.array(sums, float))

    def _without(self, movable: MovableBatch, scores: Points, deleted: np.ndarray) -> Points:
        points, ends = dict(movable.points), np.cumsum([s[0].size for s in scores.values()])
        for (site, values), part in zip(scores.items(), np.hsplit(deleted, ends), strict=False):
            gone = np.expand_dims(part.reshape(values.shape), self._channels[site])
            points[site] = np.where(gone, self._start.points[site], points[site])
        return points

    def finish(self, writer: Writer, totals: Totals) -> None:
        rows, *sums = totals["check",].value
        deleted, random, beaten = (total / rows if rows else math.nan for total in sums)
        # By chance, a row's share is that of a uniform rank among its draws.
        error = math.sqrt((self._draws + 2) / (12 * self._draws * max(rows, 1)))
        is_sure, leads = beaten >= 0.5 + _SURE * error, self._sign * (deleted - random) > 0
        record = {"rows": int(rows), "deleted_change": deleted, "random_change": random}
        record |= {"draws": self._draws, "beaten": beaten, "baseline": self._start.name}
        record["better"] = (
            None if leads and beaten >= _AHEAD and not is_sure else bool(leads and is_sure)
        )
        writer.record("check", record)
        writer.warn(*zero_warnings(self._mover, self._start))
